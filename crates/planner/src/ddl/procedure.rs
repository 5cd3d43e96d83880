//! `DO`, `CALL`, and a lone call of a function that changes the schema.
//!
//! Such code runs inside one Postgres, out of the router's sight. It is exact on the home shard if it needs no other
//! shard's rows, and on every shard if it changes the schema and touches no rows that differ between them.

use super::{Action, Change, Ddl, Scope, Text};
use crate::Context;
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_catalog::phrases::Phrases;
use shardwire_catalog::{CodeBody, Relation};
use shardwire_sql::lexer::Statement;

/// Whether the query is just a call of a function that may change the schema.
pub fn changes_schema(statement: &Statement, context: &Context) -> bool {
    let at = if statement.is_symbol(1, "*") { statement.skip(2, "from") } else { 1 };
    let Some((name, next)) = statement.qualified_name(at) else { return false };
    let is_alone =
        |arguments: std::ops::Range<usize>| statement.skip(arguments.end + 1, "as") + 1 >= statement.tokens.len();
    statement.inside(next).is_some_and(is_alone)
        && context
            .catalog
            .functions(name.schema.as_deref(), &name.name, context.search_path)
            .iter()
            .any(|function| function.reach.changes_schema)
}

pub fn plan(statement: &Statement, context: &Context) -> Result<Ddl> {
    let is_block = statement.is_word(0, "do");
    let (what, body) = match is_block {
        true => ("DO block", block(statement)),
        false => ("routine", CodeBody::of_tokens(statement, 1..statement.tokens.len())),
    };
    let summary = context.catalog.summary(&body);
    let (reach, mut effects) = (summary.behavior.reach, summary.behavior.effects);
    if body.is_opaque && body.quotes_setval && context.catalog.relations().any(Relation::is_spread) {
        let message =
            format!("this {what} calls setval from dynamic SQL, which would move a sequence on one shard only");
        return Err(Error::refused(message, "Send SELECT setval('sequence', value) by itself, for each sequence."));
    }
    if reach.touches().sharded || reach.writes.reference {
        let problem = match summary.is_opaque {
            true => "runs dynamic SQL or code in another language, which may use rows of any shard",
            false if reach.touches().sharded => "uses a sharded table, but would see only one shard's rows",
            false => "writes a reference table, but would reach only one shard's copy",
        };
        return Err(Error::refused(
            format!("this {what} {problem}"),
            "Send its statements to the router one by one, in a transaction.",
        ));
    }
    if reach.changes_schema && !summary.is_opaque && (reach.touches().unsharded || effects.temporary) {
        let message =
            format!("this {what} changes the schema of every shard, but uses rows that only the home shard has");
        return Err(Error::refused(message, "Change the schema in one statement and the rows in another."));
    }
    let is_opaque = body.is_opaque || summary.is_opaque;
    effects.unknown_settings |= is_opaque;
    effects.session_lock |= is_opaque;
    let action = if reach.changes_schema || is_opaque {
        let is_unread = is_opaque || !is_block;
        let (converts_columns, may_diverge) = (body.converts_columns || is_unread, body.catches_errors || is_unread);
        let scope = Scope::Observed { is_opaque, converts_columns, may_diverge };
        Action::Change(Change::new(scope, Text::of(statement)))
    } else {
        Action::AtHome(Access::Write)
    };
    // A name in a block that the catalog lacks may be a variable, or a table that is too new.
    let is_unknown = || {
        statement.qualified_name(1).is_some_and(|(name, _)| {
            context.catalog.functions(name.schema.as_deref(), &name.name, context.search_path).is_empty()
        })
    };
    Ok(Ddl { action, effects, unknown_names: is_block || statement.is_word(0, "call") && is_unknown() })
}

fn block(statement: &Statement) -> CodeBody {
    let end = statement.tokens.len();
    let language = (1..end).find_map(|at| statement.after(at, "language"));
    let code = (1..end).filter(|&at| Some(at) != language).find_map(|at| statement.string(at));
    let is_plpgsql =
        language.is_none_or(|at| statement.spelling(at).trim_matches(['\'', '"']).eq_ignore_ascii_case("plpgsql"));
    match code.filter(|_| is_plpgsql) {
        Some(code) => CodeBody::of_text(&String::from_utf8_lossy(&code)),
        None => CodeBody { is_opaque: true, ..CodeBody::default() },
    }
}
