//! `DO`, `CALL`, and a lone call of a function that changes the schema.
//!
//! This plans the code that the router does not step through: code that the home shard can run alone, code in another
//! language, and code that writes a system catalog. It runs inside one Postgres, out of the router's sight. It is exact
//! on every shard if it changes the schema and touches no rows that differ between them.

use super::{Action, Change, Ddl, Scope, Text};
use crate::Context;
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_catalog::CodeBody;
use shardwire_catalog::phrases::Phrases;
use shardwire_sql::lexer::Statement;
use shardwire_sql::parse::Name;
use shardwire_sql::utility::Kind;

/// Whether the query starts with a call of a function that may change the schema.
pub fn may_call(statement: &Statement, context: &Context) -> bool {
    let at = if statement.is_symbol(1, "*") { 3 } else { 1 };
    statement.qualified_name(at).is_some_and(|(called, next)| {
        statement.is_symbol(next, "(") && changes_schema(&Name { schema: called.schema, name: called.name }, context)
    })
}

pub fn changes_schema(called: &Name, context: &Context) -> bool {
    let overloads = context.catalog.functions(called.schema.as_deref(), &called.name, context.search_path);
    overloads.iter().any(|function| function.reach.changes_schema)
}

pub fn plan(statement: &Statement, kind: &Kind, context: &Context) -> Result<Ddl> {
    let is_block = matches!(kind, Kind::Do { .. });
    let (what, body) = match kind {
        Kind::Do { language, code } => ("DO block", block(statement, language.as_deref(), *code)),
        _ => ("routine", CodeBody::of_tokens(statement, 1..statement.tokens.len())),
    };
    let summary = context.catalog.summary(&body);
    let (reach, mut effects) = (summary.behavior.reach, summary.behavior.effects);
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
        let may_diverge = body.catches_errors || is_opaque || !is_block;
        let scope = Scope::Observed { is_opaque, converts_columns: true, may_diverge };
        Action::Change(Change::new(scope, Text::of(statement)))
    } else {
        Action::AtHome(Access::Write)
    };
    // A name in a block that the catalog lacks may be a variable, or a table that is too new.
    let unknown_names = match kind {
        Kind::Call(called) => {
            context.catalog.functions(called.schema.as_deref(), &called.name, context.search_path).is_empty()
        }
        _ => is_block,
    };
    Ok(Ddl { effects, unknown_names, ..action.into() })
}

fn block(statement: &Statement, language: Option<&str>, code: usize) -> CodeBody {
    match statement.string(code).filter(|_| language.is_none_or(|language| language == "plpgsql")) {
        Some(code) => CodeBody::of_text(&String::from_utf8_lossy(&code)),
        None => CodeBody { is_opaque: true, ..CodeBody::default() },
    }
}
