//! Finds the relations that a utility statement acts on, to tell whether they are the session's temporary ones.

use super::resolve;
use crate::Context;
use shardwire_base::error::{Error, Result};
use shardwire_catalog::phrases::{Phrases, QualifiedName};
use shardwire_catalog::{CodeBody, RelationKind, TEMPORARY_SCHEMA};
use shardwire_sql::lexer::Statement;

const RELATION_KINDS: &str = "table view sequence index";
/// What may stand between a command and its first relation.
const OPTION_WORDS: &str = "table view sequence index concurrently only full freeze verbose analyze analyse";

/// The names in the list of relations that follows a command's options at `at`.
pub fn listed(statement: &Statement, mut at: usize) -> Vec<QualifiedName> {
    at = statement.inside(at).map_or(at, |options| options.end + 1);
    while statement.is_any(at, OPTION_WORDS) && statement.name(at + 1).is_some() {
        at += 1;
    }
    let items = statement.items(statement.skip(at, "if exists")..statement.tokens.len());
    items.into_iter().filter_map(|item| Some(statement.qualified_name(statement.skip(item.start, "only"))?.0)).collect()
}

/// Whether the statement is about temporary objects, which only the home shard has.
pub fn are_temporary(statement: &Statement, context: &Context) -> Result<bool> {
    let is_temporary = |name: &QualifiedName| match resolve(name, context) {
        Some(relation) => relation.kind == RelationKind::Temporary,
        None => name.schema.is_none() && context.catalog.is_temporary_index(&name.name) || is_in_temporary_schema(name),
    };
    if statement.is_word(0, "create") && creates_temporary(statement, context) {
        return Ok(true);
    }
    let names = acted_on(statement);
    if statement.is_word(0, "create") {
        return Ok(names.iter().any(is_temporary));
    }
    let (temporary, permanent): (Vec<_>, Vec<_>) = names.iter().partition(|name| is_temporary(name));
    if !temporary.is_empty() && permanent.iter().any(|name| resolve(name, context).is_some()) {
        let message = "one statement cannot act on both temporary and permanent relations";
        return Err(Error::refused(message, "Use one statement for the temporary relations and one for the others."));
    }
    Ok(!temporary.is_empty())
}

/// Whether a `CREATE` or `SELECT INTO` of this name makes a temporary object even without saying so.
pub fn is_implicitly_temporary(name: &QualifiedName, context: &Context) -> bool {
    let is_first = || context.search_path.first().is_some_and(|schema| schema == TEMPORARY_SCHEMA);
    is_in_temporary_schema(name) || name.schema.is_none() && is_first()
}

fn is_in_temporary_schema(name: &QualifiedName) -> bool {
    name.schema.as_deref().is_some_and(|schema| schema == TEMPORARY_SCHEMA || schema.starts_with("pg_temp_"))
}

fn creates_temporary(statement: &Statement, context: &Context) -> bool {
    let at = statement.skip(statement.skip(statement.skip(1, "or replace"), "local"), "global");
    let name = statement.qualified_name(statement.skip(at + 1, "if not exists"));
    statement.is_any(at, "temp temporary")
        || name.is_some_and(|(name, _)| {
            is_in_temporary_schema(&name)
                || statement.is_any(at, "table view sequence") && is_implicitly_temporary(&name, context)
        })
}

fn acted_on(statement: &Statement) -> Vec<QualifiedName> {
    let end = statement.tokens.len();
    let outer = |from, word| statement.find_outer(from..end, |at| statement.is_word(at, word));
    let first = |names: Vec<QualifiedName>| Vec::from_iter(names.into_iter().next());
    let kind = statement.skip(statement.skip(statement.skip(1, "or replace"), "unique"), "constraint");
    let on = outer(1, "on");
    match statement.name(0).as_deref().unwrap_or_default() {
        // A view of a temporary table is temporary itself.
        "create" if statement.is_any(kind, "view recursive") => {
            CodeBody::of_tokens(statement, outer(kind, "as")..end).reads
        }
        "create" if statement.is_word(kind, "rule") => first(listed(statement, outer(on, "to") + 1)),
        "create" if statement.is_word(kind, "statistics") => listed(statement, outer(on, "from") + 1),
        "create" if statement.is_any(kind, "index trigger policy") => first(listed(statement, on + 1)),
        "create" => Vec::new(),
        "alter" | "drop" if statement.is_any(1, "trigger policy rule") => first(listed(statement, on + 1)),
        "drop" if statement.is_any(1, RELATION_KINDS) => listed(statement, 2),
        "alter" if statement.is_any(1, RELATION_KINDS) => first(listed(statement, 2)),
        "alter" | "drop" => first(listed(statement, 2)).into_iter().filter(is_in_temporary_schema).collect(),
        "comment" if statement.is_word(2, "column") => {
            let table = Statement {
                tokens: statement.tokens.get(..outer(2, "is").saturating_sub(2)).unwrap_or_default(),
                ..*statement
            };
            listed(&table, 3)
        }
        "comment" if statement.is_any(2, RELATION_KINDS) => listed(statement, 3),
        "comment" => listed(statement, outer(2, "on") + 1),
        "grant" | "revoke" => {
            let to = statement.find_outer(on..end, |at| statement.is_any(at, "to from"));
            listed(&Statement { tokens: statement.tokens.get(..to).unwrap_or_default(), ..*statement }, on + 1)
        }
        "truncate" | "lock" | "vacuum" | "analyze" | "analyse" | "cluster" | "reindex" => listed(statement, 1),
        _ => Vec::new(),
    }
}
