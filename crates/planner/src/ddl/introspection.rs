//! Keeps the triggers that enforce keys across shards out of what psql, pg_dump and ORMs read from the catalog.

use super::{DumpQuery, splice};
use crate::Context;
use shardwire_catalog::CodeBody;
use shardwire_sql::lexer::{Kind, Statement};
use shardwire_sql::parse::Span;

const OWN_NAMES: &str = "'^(~?shardwire_[0-9a-f]{16}|outbox_is_drained$)'";

/// The words that can follow a table in `FROM` without being its alias.
const NOT_AN_ALIAS: &str = "where join inner left right full cross natural on using group having order limit offset \
    fetch union intersect except window for";

/// The query with each list of triggers replaced by one of the user's own, if it reads any.
pub fn without_key_triggers(statement: &Statement, context: &Context) -> Option<DumpQuery> {
    if !context.catalog.has_key_triggers() || !statement.is_word(0, "select") {
        return None;
    }
    let edits: Vec<_> = (2..statement.tokens.len()).filter_map(|at| replacement(statement, at)).collect();
    let is_plain = || {
        let behavior = context.catalog.summary(&CodeBody::of_tokens(statement, 0..statement.tokens.len())).behavior;
        !behavior.reach.reads.sharded && behavior.reach.writes.is_empty() && behavior.effects.is_empty()
    };
    (!edits.is_empty() && is_plain()).then(|| {
        let edits: Vec<_> = edits.iter().map(|(span, text)| (*span, text.as_str())).collect();
        DumpQuery { sql: splice(statement, &edits), positions: Vec::new() }
    })
}

fn replacement(statement: &Statement, at: usize) -> Option<(Span, String)> {
    let is_in = |schema| statement.is_symbol(at - 1, ".") && statement.is_word(at - 2, schema);
    let (start, rows) = if statement.is_word(at, "pg_trigger") {
        let is_mentioned = |column: &&str| (0..statement.tokens.len()).any(|at| statement.is_word(at, column));
        let system: String =
            ["tableoid", "xmin"].into_iter().filter(is_mentioned).map(|it| format!("{it}, ")).collect();
        // A foreign key across shards has its own triggers disabled.
        let own = format!("tgname ~ {OWN_NAMES} OR tgisinternal AND tgenabled = 'D'");
        (
            if is_in("pg_catalog") { at - 2 } else { at },
            format!("{system}* FROM pg_catalog.pg_trigger WHERE NOT ({own})"),
        )
    } else if statement.is_word(at, "triggers") && is_in("information_schema") {
        (at - 2, format!("* FROM information_schema.triggers WHERE trigger_name !~ {OWN_NAMES}"))
    } else {
        return None;
    };
    let before = start.checked_sub(1)?;
    let is_table =
        statement.is_any(before, "from join") || statement.is_symbol(before, ",") || statement.is_symbol(before, "(");
    let has_alias = matches!(statement.kind(at + 1), Some(Kind::Word | Kind::QuotedName))
        && !statement.is_any(at + 1, NOT_AN_ALIAS);
    let alias = if has_alias { "" } else { statement.spelling(at) };
    (is_table && !statement.is_symbol(at + 1, "."))
        .then(|| (Span::new(start, at + 1), format!("(SELECT {rows}) {alias}")))
}
