//! What `ALTER TABLE` does that its result does not show: the values that it computes.

use crate::Context;
use shardwire_base::error::Error;
use shardwire_base::placement::{Distribution, KeyType};
use shardwire_catalog::{CodeBody, Oid, Relation, Volatility};
use shardwire_sql::lexer::Statement;
use shardwire_sql::utility::{CastType, TableAction};

/// Gives the table, if the statement is sound only while that is empty.
pub fn check(
    statement: &Statement,
    table: &Relation,
    actions: &[TableAction],
    context: &Context,
) -> Option<(Oid, Error)> {
    Some((table.oid, actions.iter().find_map(|action| conversion(statement, action, table, context))?))
}

/// Why an `ALTER COLUMN ... TYPE ... USING` could not be applied to existing rows.
fn conversion(statement: &Statement, action: &TableAction, table: &Relation, context: &Context) -> Option<Error> {
    let TableAction::SetType { column, using: Some(using), casts, .. } = action else { return None };
    let behavior = context.catalog.summary(&CodeBody::of_tokens(statement, using.range())).behavior;
    let reads = behavior.reach.touches();
    let keeps_key = casts.as_ref().is_some_and(|casts| casts.iter().all(|to| keeps_key(to, table)));
    let problem = match table.distribution {
        _ if table.key().is_some_and(|(_, key)| key.name == *column) && !keeps_key => {
            "may change shard keys, which would leave rows on the wrong shard"
        }
        Distribution::Reference if behavior.volatility != Volatility::Immutable => {
            "would give each shard's copy other values"
        }
        _ if reads.sharded || reads.unsharded && table.distribution != Distribution::Unsharded => {
            "reads rows of other shards"
        }
        _ => return None,
    };
    let message = format!("the USING expression for column \"{column}\" of {table} {problem}");
    Some(Error::refused(message, "Leave USING out, or set the new values with UPDATE."))
}

/// Whether a cast of the key could only cut it short.
fn keeps_key(to: &CastType, table: &Relation) -> bool {
    let types: &[&str] = match table.key_type {
        Some(KeyType::Integer) => &["smallint", "int", "integer", "bigint", "int2", "int4", "int8"],
        Some(KeyType::Uuid) => &["uuid"],
        _ => &["text"],
    };
    match to {
        CastType::Varchar(_) => table.key_type == Some(KeyType::Text),
        CastType::Named(name) => types.iter().any(|kept| name.is_built_in(kept)),
        CastType::Other => false,
    }
}

/// The table and the length that its keys are cut to, if a stored key could be longer. Even without a cast, a
/// `varchar(n)` drops the spaces that do not fit.
pub fn key_limit(table: &Relation, actions: &[TableAction]) -> Option<(Oid, usize)> {
    const LENGTH_HEADER: i32 = 4;
    let (_, key) = table.key()?;
    let types = actions.iter().filter_map(|action| match action {
        TableAction::SetType { column, to, casts, .. } if *column == key.name => {
            Some(casts.iter().flatten().chain([to]))
        }
        _ => None,
    });
    let limit =
        types.flatten().filter_map(|to| if let CastType::Varchar(length) = to { *length } else { None }).min()?;
    let fits = usize::try_from(key.typmod - LENGTH_HEADER).is_ok_and(|longest| longest <= limit);
    (!fits).then_some((table.oid, limit))
}
