//! Statements about servers, databases and roles. Shards may share a server, and their databases have other names.

use super::{Action, Change, Scope, Text};
use crate::Context;
use shardwire_base::error::{Error, Result};
use shardwire_catalog::CodeBody;
use shardwire_sql::lexer::Statement;
use shardwire_sql::parse::Span;
use shardwire_sql::utility::{Kind, Level, ServerCommand, Utility};

const ON_EACH_SERVER: &str = "Run it on each shard's server directly.";

/// `None` for a statement about objects inside the database.
pub fn plan(statement: &Statement, utility: &Utility, context: &Context) -> Result<Option<Action>> {
    match utility.kind {
        Kind::Server(command) => return Err(refusal(command)),
        Kind::CreateEventTrigger { call } => check_event_trigger(statement, call, context)?,
        _ => {}
    }
    let (scope, text) = match &utility.level {
        Level::Databases(names) => (Scope::EveryShard, naming_database(statement, &utility.kind, names)?),
        Level::Server => (Scope::EveryServer, Text::of(statement)),
        Level::InDatabase | Level::LargeObject => return Ok(None),
    };
    Ok(Some(match utility.kind {
        Kind::Maintain => Action::Maintain { text, in_transaction: None },
        _ => Action::Change(Change::new(scope, text)),
    }))
}

/// These would not mean the same on several shards.
fn refusal(command: ServerCommand) -> Error {
    const AT_SUBSCRIBER: &str = "Run it on the shard that has the subscription directly.";
    let (name, hint) = match command {
        ServerCommand::CreateDatabase => {
            ("CREATE DATABASE", "Create a database on each shard's server, and list them in the router's config.")
        }
        ServerCommand::DropDatabase => {
            ("DROP DATABASE", "Remove it from the router's config, and drop each shard's database on its own server.")
        }
        ServerCommand::AlterSystem => ("ALTER SYSTEM", ON_EACH_SERVER),
        ServerCommand::CreateTablespace => ("CREATE TABLESPACE", ON_EACH_SERVER),
        ServerCommand::DropTablespace => ("DROP TABLESPACE", ON_EACH_SERVER),
        ServerCommand::CreateSubscription => (
            "CREATE SUBSCRIPTION",
            "It would put every row on every shard. Load the rows with COPY through the router.",
        ),
        ServerCommand::AlterSubscription => ("ALTER SUBSCRIPTION", AT_SUBSCRIBER),
        ServerCommand::DropSubscription => ("DROP SUBSCRIPTION", AT_SUBSCRIBER),
        ServerCommand::Load => ("LOAD", "Add the library to session_preload_libraries on each shard."),
    };
    Error::refused(format!("{name} is not supported through the router"), hint)
}

fn naming_database(statement: &Statement, kind: &Kind, names: &[usize]) -> Result<Text> {
    let (&[at], false) = (names, matches!(kind, Kind::MoveDatabase)) else {
        let message = "renaming or moving a database, or naming several, is not supported through the router";
        return Err(Error::refused(message, ON_EACH_SERVER));
    };
    Ok(Text::NamesDatabase {
        before: statement.slice(0..at).into(),
        name: statement.name(at).unwrap_or_default().into(),
        after: statement.slice(at + 1..statement.tokens.len()).into(),
    })
}

/// An event trigger fires on every shard.
fn check_event_trigger(statement: &Statement, call: Span, context: &Context) -> Result<()> {
    if context.catalog.summary(&CodeBody::of_tokens(statement, call.range())).behavior.reach.writes.is_empty() {
        return Ok(());
    }
    let message = "an event trigger that may write tables would store its rows once on every shard";
    Err(Error::refused(message, "Create it directly on the home shard, and have it write only unsharded tables."))
}
