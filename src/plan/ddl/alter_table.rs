//! What `ALTER TABLE` does that its result does not show: the values that it computes, and the rows that it checks.

use std::ops::Range;

use super::resolve;
use crate::catalog::phrases::Phrases;
use crate::catalog::{Body, Oid, Relation, Volatility, foreign_key_fault};
use crate::error::{Error, Result};
use crate::placement::{Distribution, KeyType};
use crate::plan::Context;
use crate::sql::lexer::Statement;

/// The table that an `ALTER TABLE` names, and the position after its name.
pub fn target<'a>(statement: &Statement, context: &Context<'a>) -> Option<(&'a Relation, usize)> {
    let at = statement.skip(statement.skip(statement.after(0, "alter table")?, "if exists"), "only");
    let (name, next) = statement.qualified_name(at)?;
    Some((resolve(&name, context)?, next + usize::from(statement.is_symbol(next, "*"))))
}

/// Gives the table, if the statement is sound only while that is empty.
pub fn check(statement: &Statement, context: &Context) -> Result<Option<(Oid, Error)>> {
    let Some((table, start)) = target(statement, context) else { return Ok(None) };
    let commands = statement.items(start..statement.tokens.len());
    // A shard would otherwise reject the rows whose partners lie elsewhere, as if they had none.
    if let Some(fault) = commands.iter().find_map(|command| added_foreign_key(statement, command.start, table, context))
    {
        return Err(fault);
    }
    let unsound = commands.into_iter().find_map(|command| conversion(statement, command, table, context));
    Ok(unsound.map(|error| (table.oid, error)))
}

fn added_foreign_key(statement: &Statement, at: usize, table: &Relation, context: &Context) -> Option<Error> {
    let at = statement.after(at, "add")?;
    let at = statement.after(at, "constraint").map_or(at, |name| name + 1);
    let list = statement.inside(statement.after(at, "foreign key")?)?;
    let (name, next) = statement.qualified_name(statement.after(list.end + 1, "references")?)?;
    let target = resolve(&name, context)?;
    let positions = |of: &Relation, list| {
        statement.leading_names(list).iter().map(|name| of.column_position(name)).collect::<Option<Vec<_>>>()
    };
    let target_columns = match statement.inside(next) {
        Some(list) => positions(target, list)?,
        None => Some(target.primary_key.clone()).filter(|key| !key.is_empty())?,
    };
    foreign_key_fault("a foreign key", (table, &positions(table, list)?), (target, &target_columns))
}

/// Why an `ALTER COLUMN ... TYPE ... USING` could not be applied to existing rows.
fn conversion(statement: &Statement, command: Range<usize>, table: &Relation, context: &Context) -> Option<Error> {
    let column_at = statement.skip(statement.after(command.start, "alter")?, "column");
    let type_at = statement.after(statement.skip(column_at + 1, "set data"), "type")?;
    let using = statement.find_outer(type_at..command.end, |at| statement.is_word(at, "using"));
    let (column, expression) = (statement.name(column_at)?, using + 1..command.end);
    if expression.is_empty() {
        return None;
    }
    let behavior = context.catalog.potential(&Body::of_tokens(statement, expression.clone())).behavior;
    let reads = behavior.reach.touches();
    let problem = match table.distribution {
        _ if table.key().is_some_and(|(_, key)| key.name == column) && !keeps_key(statement, expression, table) => {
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

/// Whether the expression is the key itself, or a cast of it that cannot cut it short.
fn keeps_key(statement: &Statement, expression: Range<usize>, table: &Relation) -> bool {
    let is_key =
        table.key().is_some_and(|(_, key)| statement.name(expression.start).is_some_and(|name| name == key.name));
    let types = match table.key_type {
        Some(KeyType::Integer) => "smallint int integer bigint int2 int4 int8",
        Some(KeyType::Uuid) => "uuid",
        _ => "text varchar",
    };
    let is_cast = statement.is_symbol(expression.start + 1, "::") && statement.is_any(expression.start + 2, types);
    is_key && (expression.len() == 1 || expression.len() == 3 && is_cast)
}
