//! Which statements a standby answers as its primary does, from the names in them. It may reject too many, never too few.

use shardwire_base::access::Access;
use shardwire_catalog::{Behavior, Catalog, Function, Relation, RelationKind, Volatility};
use shardwire_planner::clock::words;
use shardwire_planner::{Arguments, Route};
use shardwire_sql::lexer::Statement;

/// Built-in functions that are allowed although they are volatile, or are named like those that describe the server.
const HARMLESS: [&str; 9] = [
    "gen_random_uuid",
    "pg_collation_for",
    "pg_column_size",
    "pg_is_in_recovery",
    "pg_size_pretty",
    "pg_sleep",
    "pg_sleep_for",
    "pg_typeof",
    "random",
];

pub fn suits_standby(route: &Route, arguments: &Arguments<'_>, catalog: &Catalog, search_path: &[String]) -> bool {
    let (statement, effects) = (arguments.statement, &route.effects);
    let only_reads = route.describable && route.access == Access::Read && !route.unknown_names && !route.calls_routines;
    let has_effects = !effects.is_empty() || effects.advances_sequence || effects.reads_currval;
    if !only_reads
        || has_effects
        || route.needs.system_views
        || statement.is_word(0, "explain")
        || statement.locks_rows()
    {
        return false;
    }
    // A standby's clock may be behind the one that stamped the rows.
    if route.needs.clock || !words::find(statement, arguments.parameters).is_empty() {
        return false;
    }
    let mut reads_table = false;
    for at in 0..statement.tokens.len() {
        let Some(name) = statement.name(at) else { continue };
        let schema = statement.qualifier(at);
        let relation = catalog.relation(schema.as_deref(), &name, search_path);
        reads_table |= relation.is_some();
        let is_call = statement.is_symbol(at + 1, "(");
        let functions = if is_call { catalog.functions(schema.as_deref(), &name, search_path) } else { Vec::new() };
        if !relation.is_none_or(is_replicated) || !functions.iter().all(|function| may_call(function, statement, at)) {
            return false;
        }
    }
    reads_table
}

/// Sequences run ahead on a standby, and system views describe the standby itself.
fn is_replicated(relation: &Relation) -> bool {
    matches!(relation.kind, RelationKind::Table | RelationKind::View { .. } | RelationKind::MaterializedView)
        && is_pure(&relation.on_read)
}

/// System views count as unsharded tables, so code that reads any of those is ruled out.
fn is_pure(code: &Behavior) -> bool {
    code.volatility != Volatility::Volatile && code.reach.writes.is_empty() && !code.reach.reads.unsharded
}

fn may_call(function: &Function, statement: &Statement<'_>, at: usize) -> bool {
    match function.name.as_str() {
        _ if !function.is_built_in() => is_pure(&function.behavior()),
        // Some of Postgres's own settings differ on a standby. An application's have a dot.
        "current_setting" => statement.string(at + 2).is_some_and(|name| name.contains(&b'.')),
        name if HARMLESS.contains(&name) => true,
        name => !name.starts_with("pg_") && !name.starts_with("txid_") && is_pure(&function.behavior()),
    }
}
