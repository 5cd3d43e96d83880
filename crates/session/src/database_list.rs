//! Makes `pg_database` list the router's databases, since that is how tools ask whether theirs exists.

use shardwire_sql::lexer::{Kind, Lexed, Statement};
use shardwire_sql::quote;

/// A statement with one of these relates `pg_database` to the shard's own server, and must see that server's names.
const ABOUT_THE_SERVER: &str = "current_database current_catalog tableoid datid pg_database_size \
    has_database_privilege pg_locks";

/// The words that can follow a table in `FROM` without being its alias.
const NOT_AN_ALIAS: &str = "where join inner left right full cross natural on using group having order limit \
    offset fetch union intersect except";

const TABLE: &str = "pg_database";

/// The text with each `FROM pg_database` replaced by one row for each of `names`, or `None` if there is none.
#[inline]
pub fn rewrite(lexed: &Lexed<'_>, names: &[String]) -> Option<String> {
    if lexed.mentions_pg_database { replace(lexed, lexed.statements().next()?.text, names) } else { None }
}

#[cold]
fn replace(lexed: &Lexed<'_>, text: &str, names: &[String]) -> Option<String> {
    let names = names.iter().map(|name| quote::literal(name)).collect::<Vec<_>>().join(", ");
    let rows = format!(
        "(SELECT r.* FROM pg_catalog.pg_database d, pg_catalog.unnest(ARRAY[{names}]) n, \
         pg_catalog.jsonb_populate_record(d, pg_catalog.jsonb_build_object('datname', n)) r \
         WHERE d.datname = pg_catalog.current_database())"
    );
    let (mut rewritten, mut copied) = (String::new(), 0);
    for statement in lexed.statements().filter(lists_databases) {
        for at in (1..statement.tokens.len()).filter(|&at| statement.is_word(at, TABLE)) {
            let qualified = at > 2 && statement.is_symbol(at - 1, ".") && statement.is_word(at - 2, "pg_catalog");
            let first = if qualified { at - 2 } else { at };
            if !statement.is_word(first - 1, "from") || statement.is_symbol(at + 1, ".") {
                continue;
            }
            let has_alias = matches!(statement.kind(at + 1), Some(Kind::Word | Kind::QuotedName))
                && !statement.is_any(at + 1, NOT_AN_ALIAS);
            let before = &text[copied..statement.tokens[first].span().start];
            rewritten.extend([before, &rows, if has_alias { "" } else { " pg_database" }]);
            copied = statement.tokens[at].span().end;
        }
    }
    (copied > 0).then(|| rewritten + &text[copied..])
}

fn lists_databases(statement: &Statement<'_>) -> bool {
    let about_the_server = |at| statement.is_any(at, ABOUT_THE_SERVER);
    statement.is_word(0, "select") && !(0..statement.tokens.len()).any(about_the_server)
}
