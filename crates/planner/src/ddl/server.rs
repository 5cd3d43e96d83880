//! Statements about servers, databases and roles. Shards may share a server, and their databases have other names.

use super::{Action, Change, Scope, Text};
use crate::Context;
use shardwire_base::error::{Error, Result};
use shardwire_catalog::CodeBody;
use shardwire_catalog::phrases::Phrases;
use shardwire_sql::lexer::Statement;

/// Statements that would not mean the same on several shards, and what to do instead.
const UNSUPPORTED: &[(&str, &str)] = &[
    ("create database", "Create a database on each shard's server, and list them in the router's config."),
    ("drop database", "Remove it from the router's config, and drop each shard's database on its own server."),
    ("alter system", "Run it on each shard's server directly."),
    ("create tablespace", "Run it on each shard's server directly."),
    ("drop tablespace", "Run it on each shard's server directly."),
    ("create subscription", "It would put every row on every shard. Load the rows with COPY through the router."),
    ("alter subscription", "Run it on the shard that has the subscription directly."),
    ("drop subscription", "Run it on the shard that has the subscription directly."),
    ("load", "Add the library to session_preload_libraries on each shard."),
];

/// `None` for a statement about objects inside the database.
pub fn plan(statement: &Statement, context: &Context) -> Result<Option<Action>> {
    if let Some((phrase, hint)) = UNSUPPORTED.iter().find(|(phrase, _)| statement.after(0, phrase).is_some()) {
        return Err(Error::refused(format!("{} is not supported through the router", phrase.to_uppercase()), *hint));
    }
    if statement.after(0, "create event trigger").is_some() {
        check_event_trigger(statement, context)?;
    }
    let text = database_position(statement).map(|at| naming_database(statement, at)).transpose()?;
    Ok(match text {
        Some(text) if statement.is_word(0, "reindex") => Some(Action::Maintain { text, in_transaction: None }),
        Some(text) => Some(Action::Change(Change::new(Scope::EveryShard, text))),
        None => is_server_wide(statement).then(|| Action::Change(Change::new(Scope::EveryServer, Text::of(statement)))),
    })
}

/// Whether the statement changes something that all databases of a server share.
fn is_server_wide(statement: &Statement) -> bool {
    const SHARED: &str = "role user group database tablespace parameter";
    if statement.is_any(0, "grant revoke comment security") {
        let on = statement.find_outer(0..usize::MAX, |at| statement.is_word(at, "on"));
        // These words can also name a table.
        let has_name = statement.name(on + 2).is_some() && !statement.is_any(on + 2, "to from");
        return !statement.is_word(on, "on") || statement.is_any(on + 1, SHARED) && has_name;
    }
    statement.is_any(0, "create alter drop")
        && statement.is_any(1, SHARED)
        && statement.after(1, "user mapping").is_none()
}

/// Where the statement names a database.
fn database_position(statement: &Statement) -> Option<usize> {
    let end = statement.tokens.len();
    let keyword = match statement.name(0).as_deref()? {
        "reindex" => statement.inside(1).map_or(1, |options| options.end + 1),
        "alter" if statement.is_any(1, "role user") && statement.is_word(3, "in") => 4,
        "alter" => 1,
        _ if is_server_wide(statement) => statement.find_outer(0..end, |at| statement.is_word(at, "on")) + 1,
        _ => return None,
    };
    let is_database = statement.is_word(keyword, "database")
        || statement.is_word(0, "reindex") && statement.is_word(keyword, "system");
    Some(statement.skip(keyword + 1, "concurrently")).filter(|&at| is_database && at < end)
}

fn naming_database(statement: &Statement, at: usize) -> Result<Text> {
    if statement.is_symbol(at + 1, ",")
        || statement.is_word(at + 1, "rename")
        || statement.after(at + 1, "set tablespace").is_some()
    {
        let message = "renaming or moving a database, or naming several, is not supported through the router";
        return Err(Error::refused(message, "Run it on each shard's server directly."));
    }
    Ok(Text::NamesDatabase {
        before: statement.slice(0..at).into(),
        name: statement.name(at).unwrap_or_default().into(),
        after: statement.slice(at + 1..statement.tokens.len()).into(),
    })
}

/// An event trigger fires on every shard.
fn check_event_trigger(statement: &Statement, context: &Context) -> Result<()> {
    let end = statement.tokens.len();
    let call = statement.find_outer(0..end, |at| statement.is_word(at, "execute")) + 2;
    if context.catalog.summary(&CodeBody::of_tokens(statement, call..end)).behavior.reach.writes.is_empty() {
        return Ok(());
    }
    let message = "an event trigger that may write tables would store its rows once on every shard";
    Err(Error::refused(message, "Create it directly on the home shard, and have it write only unsharded tables."))
}
