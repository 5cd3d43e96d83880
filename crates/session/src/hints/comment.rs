//! Finds hints such as `/* pgdog_shard: 1 */`. Only real comments count, and each only for its own statement.

use super::Hint;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_sql::lexer::Lexed;

const SHARD_NAMES: [&str; 3] = ["pgdog_shard", "shardwire_shard", "shardwire.shard"];
const KEY_NAMES: [&str; 3] = ["pgdog_sharding_key", "shardwire_sharding_key", "shardwire.sharding_key"];

/// The first hint of each statement of a message. It may be empty if there is none at all.
#[inline]
pub fn in_comments(text: &str) -> Result<Vec<Option<Hint>>> {
    let may_have_one =
        memchr::memchr(b':', text.as_bytes()).is_some() && (text.contains("pgdog_shard") || text.contains("shardwire"));
    if may_have_one { by_statement(text) } else { Ok(Vec::new()) }
}

fn by_statement(text: &str) -> Result<Vec<Option<Hint>>> {
    let lexed = Lexed::new(text)?;
    let offset = |part: &str| part.as_ptr().addr() - text.as_ptr().addr();
    let mut comments = lexed.comments().peekable();
    let mut hints = Vec::new();
    let mut statements = lexed.statements().peekable();
    while let Some(statement) = statements.next() {
        let (mut hint, mut end) = (None, offset(statement.sql()) + statement.sql().len());
        // A comment is this statement's up to the semicolon, and the last statement's even after that.
        let is_last = statements.peek().is_none();
        let is_own =
            |comment: &str, end| is_last || !text.get(end..offset(comment)).is_some_and(|gap| gap.contains(';'));
        while let Some(comment) = comments.next_if(|comment| is_own(comment, end)) {
            end = end.max(offset(comment) + comment.len());
            if hint.is_none() {
                hint = in_comment(comment)?;
            }
        }
        hints.push(hint);
    }
    Ok(hints)
}

fn in_comment(comment: &str) -> Result<Option<Hint>> {
    let body = comment.strip_prefix("/*").and_then(|rest| rest.strip_suffix("*/")).unwrap_or(comment);
    for (colon, _) in body.match_indices(':') {
        let (before, after) = (body[..colon].trim_end(), body[colon + 1..].trim_start());
        let name = before.rsplit(|c: char| !c.is_alphanumeric() && c != '_' && c != '.').next().unwrap_or_default();
        if SHARD_NAMES.contains(&name) {
            return Hint::shard(&value(after)?).map(Some);
        }
        if KEY_NAMES.contains(&name) {
            return Ok(Some(Hint::Key(value(after)?.into())));
        }
    }
    Ok(None)
}

/// Reads a hint's value, which ends at a space or a comma, or is in quotes with any inner quotes doubled.
fn value(text: &str) -> Result<String> {
    let missing =
        || Error::new(sqlstate::INVALID_PARAMETER_VALUE, "a routing hint has no value, or lacks its closing quote");
    let Some(quote @ ('\'' | '"')) = text.chars().next() else {
        let bare = text.split(|c: char| c.is_whitespace() || c == ',').next().filter(|bare| !bare.is_empty());
        return bare.map(str::to_owned).ok_or_else(missing);
    };
    let (mut value, mut rest) = (String::new(), &text[1..]);
    loop {
        let (piece, after) = rest.split_once(quote).ok_or_else(missing)?;
        value.push_str(piece);
        let Some(more) = after.strip_prefix(quote) else { return Ok(value) };
        value.push(quote);
        rest = more;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hints(text: &str) -> Vec<String> {
        let show = |hint| match hint {
            Some(Hint::Shard(shard)) => format!("#{shard}"),
            Some(Hint::Key(key)) => key.to_string(),
            None => "-".into(),
        };
        in_comments(text).unwrap().into_iter().map(show).collect()
    }

    #[test]
    fn a_hint_may_stand_anywhere_and_among_other_words() {
        assert_eq!(hints("/*pgdog_shard:1*/ SELECT 1"), ["#1"]);
        assert_eq!(hints("SELECT /* app:web,shardwire.shard : 2,x:y */ 1"), ["#2"]);
        assert_eq!(hints("SELECT 1; -- pgdog_sharding_key: us-east-1"), ["us-east-1"]);
        assert_eq!(hints("/* pgdog_role: primary */ /* shardwire_sharding_key: 'o''b, c' */ TABLE t"), ["o'b, c"]);
    }

    #[test]
    fn text_that_only_looks_like_a_hint_is_none() {
        assert_eq!(hints("SELECT '/* pgdog_shard: 1 */', $$ -- pgdog_shard: 1 $$ /* not_pgdog_shard: 1 */"), ["-"]);
    }

    #[test]
    fn each_statement_has_its_own_hint() {
        let text = "SELECT 1 /* ; */ /* pgdog_shard: 0 */; SELECT 2; /* pgdog_shard: 1 */ SELECT ';'; SELECT 4";
        assert_eq!(hints(text), ["#0", "-", "#1", "-"]);
    }

    #[test]
    fn a_malformed_hint_is_an_error() {
        for hint in ["pgdog_shard: one", "pgdog_shard: -1", "pgdog_sharding_key:", "pgdog_sharding_key: 'a"] {
            assert_eq!(in_comments(&format!("/* {hint} */ SELECT 1")).unwrap_err().code(), "22023", "{hint}");
        }
    }
}
