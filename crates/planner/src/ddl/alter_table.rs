//! What `ALTER TABLE` does that its result does not show: the values that it computes, and the rows that it checks.

use std::ops::Range;

use super::resolve;
use crate::Context;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{Distribution, KeyType};
use shardwire_catalog::phrases::Phrases;
use shardwire_catalog::{CodeBody, Oid, Relation, Volatility, foreign_key_fault};
use shardwire_sql::lexer::Statement;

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
    let (column, type_at) = retyped_column(statement, command.start)?;
    let using = statement.find_outer(type_at..command.end, |at| statement.is_word(at, "using"));
    let expression = using + 1..command.end;
    if expression.is_empty() {
        return None;
    }
    let behavior = context.catalog.summary(&CodeBody::of_tokens(statement, expression.clone())).behavior;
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

/// Whether the expression is the key itself, under any casts that could only cut it short.
fn keeps_key(statement: &Statement, expression: Range<usize>, table: &Relation) -> bool {
    let Some((_, key)) = table.key() else { return false };
    let types = match table.key_type {
        Some(KeyType::Integer) => "smallint int integer bigint int2 int4 int8",
        Some(KeyType::Uuid) => "uuid",
        _ => "text varchar varying",
    };
    let is_key = |at| statement.name(at).is_some_and(|name| name == key.name);
    let is_cast = |at: usize| {
        statement.is_any(at, types)
            || statement.is_any(at, "cast as")
            || statement.after(at, "character varying").is_some()
            || matches!(statement.spelling(at), "(" | ")" | "::")
            || length_at(statement, at).is_some()
    };
    expression.clone().filter(|&at| is_key(at)).count() == 1
        && expression.into_iter().all(|at| is_key(at) || is_cast(at))
}

/// The `n` of `varchar(n)`, if it stands here.
fn length_at(statement: &Statement, at: usize) -> Option<usize> {
    let is_length = statement.is_any(at.wrapping_sub(2), "varchar varying") && statement.is_symbol(at - 1, "(");
    statement.spelling(at).parse().ok().filter(|_| is_length)
}

/// The table and the length that its keys are cut to, if a stored key could be longer. Even without a cast, a
/// `varchar(n)` drops the spaces that do not fit.
pub fn key_limit(statement: &Statement, context: &Context) -> Option<(Oid, usize)> {
    const LENGTH_HEADER: i32 = 4;
    let (table, start) = target(statement, context)?;
    let (_, key) = table.key()?;
    let converts_key =
        |command: &Range<usize>| retyped_column(statement, command.start).is_some_and(|(column, _)| column == key.name);
    let tokens = statement.items(start..statement.tokens.len()).into_iter().filter(converts_key).flatten();
    let limit = tokens.filter_map(|at| length_at(statement, at)).min()?;
    let fits = usize::try_from(key.typmod - LENGTH_HEADER).is_ok_and(|longest| longest <= limit);
    (!fits).then_some((table.oid, limit))
}

/// The column of an `ALTER COLUMN ... TYPE`, and the position of its new type.
fn retyped_column(statement: &Statement, at: usize) -> Option<(String, usize)> {
    let column_at = statement.skip(statement.after(at, "alter")?, "column");
    let type_at = statement.after(statement.skip(column_at + 1, "set data"), "type")?;
    Some((statement.name(column_at)?.into_owned(), type_at))
}
