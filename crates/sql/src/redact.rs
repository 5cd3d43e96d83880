//! Redacts a statement for logs and statistics: every literal and comment is removed, and the length is bounded.

use crate::lexer::{Kind, Statement};

pub const LONGEST_TEXT: usize = 2 << 10;

/// The longest run of whole tokens, from the first, that fits in `bytes`.
pub fn head<'a>(statement: &Statement<'a>, bytes: usize) -> &'a str {
    let start = statement.tokens.first().map_or(0, |token| token.span().start);
    statement.slice(0..statement.tokens.partition_point(|token| token.span().end - start <= bytes))
}

/// Each value becomes `?`, and a list of values `?, ...`, so that lists of all lengths read the same.
pub fn without_values(statement: &Statement<'_>) -> String {
    let first_setting_value = first_setting_value(statement);
    let is_value = |at: usize| match statement.kind(at) {
        Some(Kind::Word | Kind::QuotedName) => at >= first_setting_value,
        kind => kind.is_some_and(Kind::is_literal),
    };
    // The first token of a list's item is a value, or a minus before one.
    let item = |at: usize| Some(at + usize::from(statement.is_symbol(at, "-"))).filter(|&at| is_value(at));
    let (mut text, mut at, mut end_of_last) = (String::new(), 0, None);
    while let Some(token) = statement.tokens.get(at) {
        if end_of_last.is_some_and(|end| end < token.start) {
            text.push(' ');
        }
        if at > 0 && (statement.is_symbol(at - 1, "(") || statement.is_symbol(at - 1, "[")) {
            at = item(at).unwrap_or(at);
        }
        let first = at;
        while let Some(next) = item(at + 2).filter(|_| is_value(at) && statement.is_symbol(at + 1, ",")) {
            at = next;
        }
        let shown = if at > first {
            "?, ..."
        } else if is_value(at) {
            "?"
        } else {
            statement.spelling(at)
        };
        if text.len() + shown.len() > LONGEST_TEXT {
            return text + "...";
        }
        text += shown;
        end_of_last = statement.tokens.get(at).map(|token| token.end);
        at += 1;
    }
    text
}

/// The position from which words and quoted names are values, as in `SET x TO word` or `ALTER .. SET x TO word`.
fn first_setting_value(statement: &Statement<'_>) -> usize {
    let may_set = statement.is_word(0, "set") || statement.is_word(0, "alter");
    let tokens = if may_set { statement.tokens.len() } else { 0 };
    let mut from_set = (0..tokens).skip_while(|&at| !statement.is_word(at, "set"));
    from_set.find(|&at| statement.is_word(at, "to") || statement.is_symbol(at, "=")).map_or(usize::MAX, |at| at + 1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lexer::OwnedStatement;

    fn redacted(sql: &str) -> String {
        without_values(&OwnedStatement::new(sql).unwrap().statement())
    }

    #[test]
    fn no_spelling_of_a_value_is_left() {
        let sql =
            "SELECT a, /* pin */ f(E'p\\'in')\n  FROM t WHERE b IN (1,2.5, $x$pin$x$) AND c=x'0f' AND d = $1 -- pin";
        assert_eq!(redacted(sql), "SELECT a, f(?) FROM t WHERE b IN (?, ...) AND c=? AND d = $1");
        assert_eq!(redacted("SELECT a -1 IN (-1, 2,-3), f(-a)"), "SELECT a -? IN (?, ...), f(-a)");
        assert_eq!(redacted("ALTER ROLE r PASSWORD U&'pin'"), "ALTER ROLE r PASSWORD ?");
        assert_eq!(redacted("SET LOCAL app.token TO pin"), "SET LOCAL app.token TO ?");
        assert_eq!(redacted("ALTER ROLE r SET app.token TO pin"), "ALTER ROLE r SET app.token TO ?");
        assert_eq!(redacted("set app.token = \"pin\", pin"), "set app.token = ?, ...");
    }

    #[test]
    fn a_long_statement_is_cut_between_tokens() {
        let sql = format!("SELECT 'short', '{}'", "é".repeat(LONGEST_TEXT));
        assert_eq!(head(&OwnedStatement::new(&sql).unwrap().statement(), LONGEST_TEXT), "SELECT 'short',");
        assert!(redacted(&format!("SELECT {}a", "a, ".repeat(LONGEST_TEXT))).len() <= LONGEST_TEXT + 4);
    }
}
