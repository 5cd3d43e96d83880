//! Connections for the router's own queries. Their settings are fixed, whatever the role or the server prefers.

use std::future::poll_fn;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio_postgres::config::{self as client_config, SslMode, SslNegotiation};
use tokio_postgres::{AsyncMessage, Client, SimpleQueryMessage};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::config::ChannelBinding;
use super::dial::{Credential, Endpoint, Negotiated, Opened, Stream};
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;

const HEARTBEAT: Duration = Duration::from_secs(1);

/// Distinguishes this process's control connections from those of other routers in `pg_stat_activity`.
pub static APPLICATION_NAME: LazyLock<String> = LazyLock::new(|| {
    let kind = if IS_COMMAND.get().is_some() { " command" } else { "" };
    format!("shardwire{kind} {:08x}", rand::random::<u32>())
});
static IS_COMMAND: OnceLock<()> = OnceLock::new();

/// For a process that is no router, before it connects. A reshard would otherwise take it for a router that has frozen
/// whenever it is quiet.
pub fn identify_as_command() {
    IS_COMMAND.get_or_init(|| ());
}

/// The settings of every control connection. Values as text must read back exactly, and be the same on every shard.
/// Writes must survive a failover.
///
/// A server that is read-only by its own configuration counts as demoted, but a database's or role's default does not.
pub const SETTINGS: &str = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    SET search_path = pg_catalog, pg_temp; SET standard_conforming_strings = on;
    SET default_transaction_isolation = 'read committed'; SET statement_timeout = 0; SET lock_timeout = 0;
    SET idle_in_transaction_session_timeout = 0; SET idle_session_timeout = 0; SET jit = off;
    SET client_min_messages = warning; SET DateStyle = 'ISO, YMD'; SET IntervalStyle = postgres; SET TimeZone = 'UTC';
    SET extra_float_digits = 3; SET bytea_output = hex; SET xmloption = content; SET array_nulls = on;
    SET lc_monetary = 'C'; SET client_connection_check_interval = '1s';
    SET default_transaction_deferrable = off; SET quote_all_identifiers = off;
    SET exit_on_error = off; SET transform_null_equals = off; SET backslash_quote = safe_encoding;
    SET enable_nestloop = on; SET enable_hashjoin = on; SET enable_mergejoin = on; SET enable_seqscan = on;
    SET enable_indexscan = on; SET enable_sort = on; SET enable_material = on; SET max_parallel_workers_per_gather = 0;
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') <> 'remote_apply';
    SELECT set_config('transaction_timeout', '0', false) WHERE current_setting('transaction_timeout', true) IS NOT NULL;
    SELECT set_config(name, 'off', false) FROM pg_settings
    WHERE current_setting('default_transaction_read_only') = 'on' AND name = 'default_transaction_read_only'
        AND source IN ('database', 'user', 'database user', 'global', 'client')";

/// A dedicated control connection, for work that leaves state on it. Dropping it closes it, and so frees its locks.
pub struct ControlSession {
    client: Client,
    notified: Arc<Notify>,
    warnings: Arc<AtomicUsize>,
    task: JoinHandle<()>,
    closes: DropGuard,
}

impl ControlSession {
    /// Connects to the shard's writable host. Cancelling `severed` closes the connection.
    pub(super) async fn open(endpoint: &Endpoint, severed: &CancellationToken) -> Result<Self> {
        let url = &endpoint.url;
        let mut config = tokio_postgres::Config::new();
        config.user(&url.login.role).dbname(&url.database).application_name(&*APPLICATION_NAME);
        // tokio-postgres gets a stream that is already encrypted, if the URL asks for that. With these settings it
        // sends no request for TLS of its own.
        config.ssl_mode(SslMode::Require).ssl_negotiation(SslNegotiation::Direct);
        config.channel_binding(match url.channel_binding {
            ChannelBinding::Disable => client_config::ChannelBinding::Disable,
            ChannelBinding::Prefer => client_config::ChannelBinding::Prefer,
            ChannelBinding::Require => client_config::ChannelBinding::Require,
        });
        if let Some(options) = &url.options {
            config.options(options);
        }
        let start = |stream, _, credential| {
            let mut config = config.clone();
            if let Credential::Password(password) = credential {
                config.password(password.expose());
            }
            Self::start(config, stream, severed.child_token())
        };
        endpoint.connect(&url.login, start).await
    }

    async fn start(config: tokio_postgres::Config, stream: Stream, closed: CancellationToken) -> Result<Self> {
        let (client, mut connection) = config.connect_raw(stream, Negotiated).await?;
        check_server(connection.parameter("server_version"), connection.parameter("server_encoding"))?;
        let (notified, warnings) = (Arc::new(Notify::new()), Arc::<AtomicUsize>::default());
        let (notify, warned) = (Arc::clone(&notified), Arc::clone(&warnings));
        let drive = async move {
            while let Some(Ok(message)) = poll_fn(|cx| connection.poll_message(cx)).await {
                match message {
                    AsyncMessage::Notification(_) => notify.notify_one(),
                    AsyncMessage::Notice(_) => _ = warned.fetch_add(1, Ordering::SeqCst),
                    _ => {}
                }
            }
            notify.notify_one();
        };
        let closes = closed.clone().drop_guard();
        let task = tokio::spawn(async move { closed.run_until_cancelled(drive).await.unwrap_or_default() });
        let session = Self { client, notified, warnings, task, closes };
        session.batch_execute(SETTINGS).await?;
        let read_only = session.query_typed_one("SELECT current_setting('transaction_read_only') = 'on'", &[]).await?;
        if read_only.try_get(0)? { Err(not_writable()) } else { Ok(session) }
    }

    /// Returns when a notification has come since the last call, or the connection has ended.
    pub async fn notified(&self) {
        self.notified.notified().await;
    }

    /// How many warnings the server has sent. One that a statement raised is counted before that statement returns.
    pub fn warnings(&self) -> usize {
        self.warnings.load(Ordering::SeqCst)
    }

    /// Runs statements that commit and raise no warning of their own. Fails if the wait for a synchronous standby was
    /// canceled, which Postgres reports as a success with a warning.
    pub async fn commit_replicated(&self, sql: &str) -> Result<Vec<SimpleQueryMessage>> {
        let warnings = self.warnings();
        let answers = self.simple_query(sql).await?;
        if self.warnings() > warnings {
            return Err(Error::new(sqlstate::QUERY_CANCELED, "the wait for a synchronous standby was canceled"));
        }
        Ok(answers)
    }

    /// Has the server end this session, and free its locks, if it stays idle for so long.
    pub async fn expire_after(&self, silence: Duration) -> Result<()> {
        let millis = silence.as_millis();
        let sql = format!("SET idle_session_timeout = {millis}; SET idle_in_transaction_session_timeout = {millis}");
        Ok(self.batch_execute(&sql).await?)
    }

    /// Hands the connection over to a pool, which then decides when it closes.
    pub(crate) fn into_parts(self) -> (Client, JoinHandle<()>) {
        self.closes.disarm();
        (self.client, self.task)
    }

    /// Keeps the session from expiring for as long as it is in use and this process runs.
    pub fn kept_alive(self) -> Arc<Self> {
        let session = Arc::new(self);
        let weak = Arc::downgrade(&session);
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(HEARTBEAT).await;
                let Some(session) = weak.upgrade() else { return };
                if session.batch_execute("").await.is_err() {
                    return;
                }
            }
        });
        session
    }
}

impl Opened for ControlSession {
    async fn text(&mut self, sql: &str) -> Result<String> {
        Ok(self.query_typed_one(sql, &[]).await?.try_get(0)?)
    }
}

impl Deref for ControlSession {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl DerefMut for ControlSession {
    fn deref_mut(&mut self) -> &mut Client {
        &mut self.client
    }
}

/// The catalog queries need Postgres 15. Keys are hashed, and rows merged, as UTF-8.
fn check_server(version: Option<&str>, encoding: Option<&str>) -> Result<()> {
    let major = version.and_then(|text| text.split(|c: char| !c.is_ascii_digit()).next()?.parse::<u32>().ok());
    let problem = match (major, encoding) {
        (Some(major @ ..15), _) => format!("it runs Postgres {major}, and shardwire needs Postgres 15 or later"),
        (_, Some(other)) if other != "UTF8" => format!("its database has encoding {other}, and shardwire needs UTF8"),
        _ => return Ok(()),
    };
    Err(Error::new(sqlstate::CONFIG_FILE_ERROR, problem))
}

pub(super) fn not_writable() -> Error {
    Error::new(sqlstate::SQLCLIENT_UNABLE_TO_ESTABLISH_SQLCONNECTION, "the server is read-only")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn servers_before_postgres_15_are_refused_by_version() {
        assert!(
            check_server(Some("14.13 (Debian 14.13-1)"), Some("UTF8")).unwrap_err().message().contains("Postgres 14")
        );
        assert!(
            check_server(Some("15.0"), Some("UTF8")).is_ok() && check_server(Some("18beta1"), Some("UTF8")).is_ok()
        );
    }
}
