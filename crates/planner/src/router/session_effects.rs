//! What a statement may leave on its connection, from the names in it. It may list too much, never too little.
//!
//! The binder follows the calls of a query. This adds the code that runs without such a call: in a view that the router
//! expands, in a schema change that evaluates expressions, and in domain checks, casts and event triggers.

use crate::{Context, Route};
use shardwire_base::access::Access;
use shardwire_catalog::phrases::Phrases;
use shardwire_catalog::{Effects, RelationKind};
use shardwire_sql::lexer::Statement;

const SERIAL_WORDS: &str = "serial bigserial smallserial serial2 serial4 serial8 identity";

pub fn of(statement: &Statement, route: &Route, context: &Context) -> Effects {
    let Context { catalog, search_path, .. } = context;
    let mut effects = catalog.conversion_effects.clone();
    if !route.describable && route.access == Access::Write && !statement.is_word(0, "copy") {
        effects.merge(&catalog.event_trigger_effects);
    }
    if statement.is_any(0, "do call") {
        // Code that could not be read may draw as well.
        effects.advances_sequence |= route.effects.unknown_settings;
    }
    effects.advances_sequence |= statement.is_word(0, "refresh");
    if !evaluates_expressions(statement) {
        return effects.left_on_connection();
    }
    let is_bound = route.footprint().is_some();
    for at in 0..statement.tokens.len() {
        let Some(name) = statement.name(at) else { continue };
        let schema = statement.qualifier(at);
        if statement.is_symbol(at + 1, "(") {
            for function in catalog.functions(schema.as_deref(), &name, search_path) {
                if is_bound {
                    // The binder reads the arguments of `set_config`, and leaves the sequence functions to this.
                    effects.advances_sequence |= function.effects.advances_sequence && function.is_built_in();
                    effects.reads_currval |= function.effects.reads_currval && function.is_built_in();
                } else {
                    effects.merge(&function.effects);
                }
            }
        }
        if let Some(relation) = catalog.relation(schema.as_deref(), &name, search_path)
            && (!is_bound || matches!(relation.kind, RelationKind::View { .. }))
        {
            effects.merge(&relation.on_read.effects);
        }
        effects.advances_sequence |= statement.is_word(0, "alter") && statement.is_any(at, SERIAL_WORDS);
        effects.unknown_settings |= statement.is_word(at, "update") && names_settings_view(statement, at + 1);
    }
    effects.left_on_connection()
}

/// Other utility statements only store the code that they name, or have had it read already.
fn evaluates_expressions(statement: &Statement) -> bool {
    let end = statement.tokens.len();
    if statement.is_word(0, "create") {
        let has_query = statement.find_outer(0..end, |at| statement.is_word(at, "as")) < end;
        has_query && (1..4).any(|at| statement.is_any(at, "table materialized"))
    } else if statement.is_word(0, "alter") {
        statement.is_any(1, "table domain")
    } else {
        !statement.is_any(0, "drop grant revoke comment security lock truncate do")
    }
}

/// `UPDATE pg_settings` is a `SET` of any name.
fn names_settings_view(statement: &Statement, start: usize) -> bool {
    (start..start + 4).any(|at| statement.name(at).is_some_and(|name| name == "pg_settings"))
}
