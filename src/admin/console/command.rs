//! The console's commands, in PgBouncer's words where it has them.

use std::sync::Arc;

use futures_util::future::{join, join_all};

use super::table::ResultTable;
use super::{PGBOUNCER, connections, lists, settings, traffic};
use crate::router::Router;
use crate::router::reload::reload;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_session::client_handle::ClientHandle;
use shardwire_session::service::Service;
use shardwire_sql::lexer::Statement;

type ConsoleView = fn(&Router) -> ResultTable;

const VIEWS: [(&str, &str, ConsoleView); 16] = [
    ("SHARD_POOLS", "connections and waiting clients, by shard and role", connections::shard_pools),
    ("CLIENTS", "every client, and what it is running", connections::clients),
    ("SERVERS", "every pooled connection to a shard", connections::servers),
    ("STATS", "totals and recent averages, by database", traffic::stats),
    ("STATS_TOTALS", "the totals alone", traffic::totals),
    ("LISTS", "how many clients, connections and pools there are", lists::lists),
    ("HOT_KEYS", "the shard keys used most in the last minute or two", traffic::hot_keys),
    ("FANOUT", "the statements that reach the most shards", traffic::fan_outs),
    ("SHARDS", "each shard's address and health", settings::shards),
    ("SHARD_MAP", "which shard owns which partitions", settings::shard_map),
    ("DATABASES", "the databases that clients can connect to", settings::databases),
    ("USERS", "the users that can log in", settings::users),
    ("CONFIG", "the [server] settings in force", settings::config),
    ("STATE", "whether the router is paused or draining", settings::state),
    ("VERSION", "the router's version", settings::version),
    ("HELP", "this list", help),
];

const ACTIONS: [(&str, &str); 8] = [
    ("SHOW POOLS", "SHOW SHARD_POOLS, but added up over the shards in the database pgbouncer"),
    ("PAUSE [database]", "hold new transactions, and wait for the open ones to end"),
    ("RESUME [database]", "let them go on"),
    ("RELOAD", "read the config file again"),
    ("RECONNECT [database]", "close each shard connection as soon as it is not in use"),
    ("KILL [database]", "close all its clients and pooled connections, and pause it"),
    ("KILL_CLIENT id", "close one client, rolling back its transaction"),
    ("SHUTDOWN", "drain and exit, as on SIGTERM"),
];

#[derive(Clone)]
pub enum ConsoleCommand {
    Show(ConsoleView),
    ShowPools,
    Pause(Option<String>),
    Resume(Option<String>),
    Reload,
    Reconnect(Option<String>),
    Kill(Option<String>),
    KillClient(i32),
    Shutdown,
    /// A statement that drivers send by themselves, such as `SET`. It does nothing, and is answered with this tag.
    Ignored(&'static str),
}

impl ConsoleCommand {
    pub fn parse(statement: &Statement<'_>) -> Result<Self> {
        Self::read(statement).ok_or_else(|| {
            Error::new(sqlstate::SYNTAX_ERROR, "the admin console has no such command")
                .with_hint("SHOW HELP lists the commands.")
        })
    }

    fn read(statement: &Statement<'_>) -> Option<Self> {
        let length = statement.tokens.len();
        let database = || match length {
            1 => Some(None),
            2 => statement.name(1).map(|name| Some(name.into_owned())),
            _ => None,
        };
        match (&*statement.name(0)?, length) {
            ("show", 2) if statement.is_word(1, "pools") => Some(Self::ShowPools),
            ("show", 2 | 3) => {
                // `SHOW HOT KEYS` is `SHOW HOT_KEYS`.
                let asked: String = (1..length).map(|at| statement.spelling(at).replace('_', "")).collect();
                let known = VIEWS.iter().find(|(name, ..)| name.replace('_', "").eq_ignore_ascii_case(&asked));
                known.map(|(.., view)| Self::Show(*view))
            }
            ("pause", _) => database().map(Self::Pause),
            ("resume", _) => database().map(Self::Resume),
            ("reconnect", _) => database().map(Self::Reconnect),
            ("reload", 1) => Some(Self::Reload),
            ("kill", _) => database().map(Self::Kill),
            ("kill_client", 2) => statement.spelling(1).parse().ok().map(Self::KillClient),
            ("shutdown", 1) => Some(Self::Shutdown),
            // In PgBouncer this changes a setting, so it must not seem to work.
            ("set", _) if settings::is_setting(&statement.name(1)?) => None,
            ("set", _) => Some(Self::Ignored("SET")),
            ("begin", _) => Some(Self::Ignored("BEGIN")),
            ("commit", _) => Some(Self::Ignored("COMMIT")),
            ("rollback", _) => Some(Self::Ignored("ROLLBACK")),
            _ => None,
        }
    }

    /// The rows, if it returns any. This changes nothing.
    pub fn table(&self, router: &Router, admin: &ClientHandle) -> Option<ResultTable> {
        match self {
            Self::Show(view) => Some(view(router)),
            // PgBouncer's exporters fail if two rows have the same database and user.
            Self::ShowPools if admin.identity.database == PGBOUNCER => Some(connections::summed_pools(router)),
            Self::ShowPools => Some(connections::shard_pools(router)),
            _ => None,
        }
    }

    /// Returns the command tag, and perhaps a warning.
    pub async fn run(&self, router: &Arc<Router>, admin: &ClientHandle) -> Result<(&'static str, Option<Error>)> {
        let tag = match self {
            Self::Show(_) | Self::ShowPools => return Ok(("SHOW", None)),
            Self::Ignored(tag) => return Ok((tag, None)),
            Self::Pause(name) => pause(chosen(router, name)?, admin).await.map(|()| "PAUSE")?,
            Self::Resume(name) => {
                chosen(router, name)?.iter().for_each(|service| service.database.resume());
                "RESUME"
            }
            Self::Reload => {
                let fixed = reload(router).await.map_err(|error| error.with_severity("ERROR"))?;
                let warning =
                    || Error::new(sqlstate::WARNING, format!("a restart is needed to change {}", fixed.join(", ")));
                return Ok(("RELOAD", (!fixed.is_empty()).then(warning)));
            }
            Self::Reconnect(name) => {
                discard_connections(&chosen(router, name)?);
                "RECONNECT"
            }
            Self::Kill(name) => {
                let services = chosen(router, name)?;
                let clients = services.iter().flat_map(|service| router.clients.of(service.database.name()));
                // The pause begins first, so that no client can connect again and start a transaction in between.
                let closing = async { clients.for_each(|client| client.terminate()) };
                join(pause(services.clone(), admin), closing).await.0?;
                discard_connections(&services);
                "KILL"
            }
            Self::KillClient(id) => {
                let client = router.clients.all().into_iter().find(|client| client.pid == *id);
                client
                    .ok_or_else(|| Error::new(sqlstate::UNDEFINED_OBJECT, format!("there is no client {id}")))?
                    .terminate();
                "KILL_CLIENT"
            }
            Self::Shutdown => {
                router.stopping.cancel();
                "SHUTDOWN"
            }
        };
        tracing::info!(command = tag, target = self.target(), admin = admin.identity.user, "ran an admin's command");
        Ok((tag, None))
    }

    fn target(&self) -> Option<String> {
        match self {
            Self::Pause(name) | Self::Resume(name) | Self::Reconnect(name) | Self::Kill(name) => name.clone(),
            Self::KillClient(id) => Some(id.to_string()),
            _ => None,
        }
    }
}

fn chosen(router: &Router, name: &Option<String>) -> Result<Vec<Arc<Service>>> {
    let Some(name) = name else { return Ok(router.services()) };
    let missing = || Error::new(sqlstate::INVALID_CATALOG_NAME, format!("database \"{name}\" does not exist"));
    Ok(vec![router.service(name).ok_or_else(missing)?])
}

fn discard_connections(services: &[Arc<Service>]) {
    for service in services {
        service.database.topology().shards.iter().for_each(|shard| shard.pools.discard_all());
    }
}

/// Resumes its databases when it is dropped, so that a `PAUSE` that is cancelled or abandoned leaves nothing held.
struct Unconfirmed(Vec<Arc<Service>>);

impl Drop for Unconfirmed {
    fn drop(&mut self) {
        self.0.iter().for_each(|service| service.database.resume());
    }
}

async fn pause(services: Vec<Arc<Service>>, admin: &ClientHandle) -> Result<()> {
    let mut unconfirmed =
        Unconfirmed(services.iter().filter(|service| !service.database.is_paused()).cloned().collect());
    admin.cancel.take_reason();
    admin.cancel.unless_cancelled(join_all(services.iter().map(|service| service.database.pause()))).await?;
    if !services.iter().all(|service| service.database.is_paused()) {
        return Err(Error::new(
            sqlstate::QUERY_CANCELED,
            "another admin resumed before the open transactions had ended",
        ));
    }
    unconfirmed.0.clear();
    Ok(())
}

fn help(_: &Router) -> ResultTable {
    let views = VIEWS.iter().map(|(name, meaning, _)| (format!("SHOW {name}"), *meaning));
    ResultTable::of(views.chain(ACTIONS.map(|(usage, meaning)| (usage.to_owned(), meaning))))
        .text("command", |(usage, _)| usage.clone())
        .text("description", |(_, meaning)| (*meaning).to_owned())
        .done()
}
