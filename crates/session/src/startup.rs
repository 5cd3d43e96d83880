//! Takes an authenticated client to its first statement: picks its database and applies its startup settings.

use std::sync::{Arc, Weak};

use bytes::BytesMut;
use tokio::io::AsyncWriteExt;

use super::client_handle::{ClientIdentity, Clients, Registration};
use super::login::AuthenticatedClient;
use super::reservation::MemoryReservation;
use super::service::Service;
use super::session::{DatabaseChoice, ListedDatabase, Purpose, Session};
use super::socket::Socket;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_base::wire::backend;
use shardwire_cluster::config::Config;
use shardwire_txn::settings::{self, SettingValues, encoding};
use shardwire_txn::transaction::Transaction;

/// Tools connect here to ask whether their own database exists.
pub(crate) const MAINTENANCE_DATABASE: &str = "postgres";

/// Serves the client until it leaves. `service` finds a database by its name.
pub async fn serve(
    mut arrival: Box<AuthenticatedClient>,
    config: Arc<Config>,
    clients: &Clients,
    service: impl Fn(&str) -> Option<Arc<Service>>,
) {
    let (admitted, registration) = match Box::pin(admit(&arrival, &config, clients, service)).await {
        Ok(admitted) => admitted,
        Err(error) => return Box::pin(reject(&mut arrival, error)).await,
    };
    // This keeps the role's keys for as long as the client stays.
    let _role = arrival.role.take();
    admitted.into_session(*arrival, &registration, config).run().await;
}

/// Tells a client that has logged in why it cannot stay.
pub async fn reject(arrival: &mut AuthenticatedClient, error: Error) {
    tracing::debug!(user = ?arrival.user, database = ?arrival.database, %error, "turned a client away");
    let mut out = BytesMut::new();
    backend::error(&mut out, &error.with_severity("FATAL"));
    _ = arrival.stream.write_all(&out).await;
    _ = arrival.stream.shutdown().await;
}

struct Admitted {
    service: Arc<Service>,
    txn: Transaction,
    databases: DatabaseChoice,
}

impl Admitted {
    fn into_session(
        self,
        arrival: AuthenticatedClient,
        registration: &Registration<'_>,
        config: Arc<Config>,
    ) -> Box<Session> {
        let client_handle = Arc::clone(&registration.client_handle);
        let reservation =
            MemoryReservation::new(Arc::clone(&self.service.common.message_bytes), config.server.max_message_bytes);
        let socket = Socket::new(arrival.stream, &arrival.unread, reservation, client_handle);
        Box::new(Session::new(socket, self.service, self.txn, self.databases))
    }
}

async fn admit<'a>(
    arrival: &AuthenticatedClient,
    config: &Config,
    clients: &'a Clients,
    service: impl Fn(&str) -> Option<Arc<Service>>,
) -> Result<(Box<Admitted>, Registration<'a>)> {
    let (login, (name, purpose)) = match (&arrival.role, config.user(&arrival.user)) {
        (Some(role), _) => {
            (Some(role.login.clone()), choose_database(&arrival.database, |name| name == role.database, config)?)
        }
        (None, Some(user)) => {
            (user.shard_login.clone(), choose_database(&arrival.database, |name| user.may_use(name), config)?)
        }
        (None, None) => {
            return Err(Error::new(sqlstate::INVALID_AUTHORIZATION_SPECIFICATION, "the user has just been removed"));
        }
    };
    let may_use = |listed: &str| match &arrival.role {
        Some(role) => listed == role.database,
        None => config.user(&arrival.user).is_some_and(|user| user.may_use(listed)),
    };
    let list = |name: &str, may_use| ListedDatabase {
        name: name.to_owned(),
        may_use,
        database: service(name).map_or_else(Weak::new, |service| Arc::downgrade(&service.database)),
    };
    let mut listed: Vec<_> = config.databases.iter().map(|it| list(&it.name, may_use(&it.name))).collect();
    listed.extend(config.database(MAINTENANCE_DATABASE).is_none().then(|| list(MAINTENANCE_DATABASE, true)));
    let service = service(name)
        .ok_or_else(|| Error::new(sqlstate::CANNOT_CONNECT_NOW, format!("database \"{name}\" is starting up")))?;
    let startup = startup_settings(&arrival.parameters)?;
    let (database, deadlocks) = (Arc::clone(&service.database), Arc::clone(&service.deadlocks));
    let mut txn = Transaction::new(
        database,
        deadlocks,
        Arc::clone(&service.snapshots),
        Arc::clone(&service.common.row_usage),
        login,
    );
    let role = txn.login().cloned().unwrap_or(txn.topology().home()?.url().login).role;
    let identity = ClientIdentity { role, ..ClientIdentity::of(arrival, name, startup.get("application_name")) };
    let registration = clients.register(identity, txn.cancel_handle().clone(), config.server.max_clients)?;
    txn.log_in(&arrival.user, startup, Arc::clone(&service.common.encodings)).await?;
    Ok((Box::new(Admitted { service, txn, databases: DatabaseChoice { purpose, listed } }), registration))
}

fn choose_database<'a>(asked: &str, may_use: impl Fn(&str) -> bool, config: &'a Config) -> Result<(&'a str, Purpose)> {
    let denied = || Error::new(sqlstate::INSUFFICIENT_PRIVILEGE, format!("permission denied for database \"{asked}\""));
    match config.database(asked) {
        Some(database) if may_use(asked) => Ok((&database.name, Purpose::Application)),
        Some(_) => Err(denied()),
        None if asked == MAINTENANCE_DATABASE => {
            let first = config.databases.iter().find(|database| may_use(&database.name));
            Ok((&first.ok_or_else(denied)?.name, Purpose::Maintenance))
        }
        None => Err(Error::new(sqlstate::INVALID_CATALOG_NAME, format!("database \"{asked}\" does not exist"))),
    }
}

/// The settings in a startup message. As in Postgres, a separate parameter wins over the same one in `options`.
fn startup_settings(parameters: &[(String, String)]) -> Result<SettingValues> {
    let mut settings = SettingValues::new();
    for (name, value) in parameters {
        match name.as_str() {
            "options" => read_options(value)?
                .into_iter()
                .rev()
                .for_each(|(name, value)| _ = settings.entry(name).or_insert(value)),
            "replication" if settings::boolean(value) == Some(false) => {}
            "replication" => {
                return Err(Error::refused("replication connections are not supported", "Connect to a shard itself."));
            }
            _ => _ = settings.insert(name.to_ascii_lowercase(), value.clone()),
        }
    }
    // Under this spelling, no shard has to be asked what it means. asyncpg sends the name in quotes.
    if let Some(name) = settings.get_mut(encoding::SETTING)
        && name.chars().filter(char::is_ascii_alphanumeric).collect::<String>().eq_ignore_ascii_case("utf8")
    {
        *name = "UTF8".into();
    }
    Ok(settings)
}

/// Reads `-c name=value` and `--name=value`. A backslash keeps the next character, such as a space.
fn read_options(options: &str) -> Result<Vec<(String, String)>> {
    let (mut words, mut characters) = (vec![String::new()], options.chars());
    while let Some(character) = characters.next() {
        match (character, words.last_mut()) {
            ('\\', Some(word)) => word.extend(characters.next()),
            (_, Some(word)) if !character.is_ascii_whitespace() => word.push(character),
            _ => words.push(String::new()),
        }
    }
    let mut words = words.iter().filter(|word| !word.is_empty());
    let mut settings = Vec::new();
    while let Some(word) = words.next() {
        let assignment = match word.as_str() {
            "-c" => words.next().map(String::as_str),
            _ => word.strip_prefix("--").or(word.strip_prefix("-c")),
        };
        let (name, value) = assignment.and_then(|assignment| assignment.split_once('=')).ok_or_else(|| {
            Error::new(sqlstate::SYNTAX_ERROR, format!("invalid command-line argument for server process: {word}"))
                .with_hint("Write each option as -c name=value.")
        })?;
        settings.push((name.replace('-', "_").to_ascii_lowercase(), value.to_owned()));
    }
    Ok(settings)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_are_split_as_postgres_splits_them() {
        let parameters = [("TimeZone", "UTC"), ("options", r"-c a=1  -cb=x\ y --work-mem=2MB -c a=2 -c timezone=CET")];
        let settings = startup_settings(&parameters.map(|(name, value)| (name.into(), value.into()))).unwrap();
        let pairs: Vec<_> = settings.iter().map(|(name, value)| format!("{name}={value}")).collect();
        assert_eq!(pairs, ["a=2", "b=x y", "timezone=UTC", "work_mem=2MB"]);
        assert_eq!(read_options("-c").unwrap_err().code(), "42601");
    }
}
