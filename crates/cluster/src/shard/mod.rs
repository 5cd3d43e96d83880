//! One shard. Every connection that it hands out has been checked to reach the right, writable database.

mod control_pool;
mod gate;
mod login;
pub(crate) mod standbys;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::{Notify, OnceCell};
use tokio_util::sync::CancellationToken;

pub use self::gate::Gate;
use self::gate::GateSession;
pub use self::standbys::{Standby, StandbyTurn, Standbys};
use crate::config::{Login, ServerConfig, ShardUrl};
use crate::connection::{self, Connection};
use crate::control::{self, ControlSession};
use crate::dial::{Dialed, Endpoint, Opened};
use crate::pool::{Lane, Pool, Pools};
use crate::store::ShardIdentity;
use crate::target::{ServerRole, Target};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::sqlstate;

/// Asks whether the server is writable, and which shard it is. A read-only default that is set on the database or on a
/// role does not mean that the server was demoted.
const IDENTIFY: &str = "SELECT pg_catalog.pg_is_in_recovery(),
        CASE WHEN pg_catalog.current_setting('default_transaction_read_only') = 'on' THEN (
            SELECT setting FROM pg_catalog.pg_settings WHERE name = 'default_transaction_read_only'
                AND source NOT IN ('database', 'user', 'database user', 'global', 'client')) END,
        token, retired_by FROM shardwire.identify()";

const FENCE: &str = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SELECT shardwire.oldest_revision()";

/// What the router's probes last saw.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Health {
    #[default]
    Up,
    /// Connections fail, but quickly, so each statement tries for itself.
    Down(Error),
    /// Silent for longer than the shard timeout. Statements fail at once, until a probe gets through.
    Hung(Error),
}

pub struct Shard {
    pub id: ShardId,
    pub pools: Pools,
    pub standbys: Standbys,
    /// The token that the database's `shardwire.identity` must hold. `None` accepts any database, for one that is not a
    /// shard yet.
    token: Option<String>,
    /// Whether control connections open even if the shard is retired, as a crashed cutover may have left it. Set for
    /// commands that only read.
    admits_retired: bool,
    endpoint: ArcSwap<Endpoint>,
    control: deadpool_postgres::Pool,
    health: Mutex<Health>,
    /// Its probe is overdue or has failed. A hang shows here long before it shows in `health`.
    pub(crate) doubtful: AtomicBool,
    last_failure: Mutex<Option<Error>>,
    /// Cancelling this closes the control connections. It is then replaced by a new token.
    severed: Mutex<CancellationToken>,
    /// The timeline of the primary that the open connections lead to.
    timeline: Mutex<Option<u32>>,
    /// Notified to run the next probe at once.
    pub(crate) suspect: Notify,
    migrated: OnceCell<()>,
    gates: GateSession,
    oldest_revision: AtomicI64,
}

impl Shard {
    pub fn new(id: ShardId, url: ShardUrl, token: Option<String>, server: &ServerConfig) -> Result<Arc<Self>> {
        Ok(Self::at(id, Arc::new(Endpoint::new(url, server.connect_timeout)?), token, false))
    }

    /// A copy of the shard whose control connections open even if it is retired.
    pub(crate) fn for_inspection(&self) -> Arc<Self> {
        Self::at(self.id, self.endpoint(), self.token.clone(), true)
    }

    fn at(id: ShardId, endpoint: Arc<Endpoint>, token: Option<String>, admits_retired: bool) -> Arc<Self> {
        Arc::new_cyclic(|shard| Self {
            id,
            pools: Pools::default(),
            standbys: Standbys::default(),
            token,
            admits_retired,
            endpoint: ArcSwap::new(endpoint),
            control: control_pool::new(shard.clone()),
            health: Mutex::default(),
            doubtful: AtomicBool::new(false),
            last_failure: Mutex::default(),
            severed: Mutex::default(),
            timeline: Mutex::default(),
            suspect: Notify::new(),
            migrated: OnceCell::new(),
            gates: GateSession::default(),
            oldest_revision: AtomicI64::new(0),
        })
    }

    /// A shard for each URL, numbered by position, whose identity is not checked.
    pub fn unclaimed(urls: &[ShardUrl], server: &ServerConfig) -> Result<Vec<Arc<Self>>> {
        urls.iter().zip(0..=u16::MAX).map(|(url, id)| Self::new(ShardId(id), url.clone(), None, server)).collect()
    }

    /// Brings its `shardwire` schema up to date. This waits for its first use, so that a shard
    /// which is down when the router starts is migrated too.
    pub async fn migrate(&self) -> Result<()> {
        let migrate = async || {
            let client = self.control().await?;
            Ok::<_, Error>(crate::store::migrate(&**client).await?)
        };
        self.migrated.get_or_try_init(migrate).await.map_err(|error| self.tag_error(error)).copied()
    }

    pub fn url(&self) -> ShardUrl {
        self.endpoint.load().url.clone()
    }

    /// The URL with only the primary's host, for other programs, which could not tell a former primary from the present
    /// one.
    pub async fn url_of_primary(&self) -> Result<ShardUrl> {
        self.session().await?;
        let endpoint = self.endpoint();
        Ok(ShardUrl { hosts: endpoint.current_host().into_iter().cloned().collect(), ..endpoint.url.clone() })
    }

    pub fn health(&self) -> Health {
        self.health.lock().clone()
    }

    pub fn is_probe_overdue(&self) -> bool {
        self.doubtful.load(Ordering::Relaxed)
    }

    pub fn token(&self) -> Option<&str> {
        self.token.as_deref()
    }

    /// The oldest revision of the map by which the shard may be used, as far as new connections have told.
    #[inline]
    pub fn oldest_revision(&self) -> i64 {
        self.oldest_revision.load(Ordering::SeqCst)
    }

    /// A new connection for clients' statements. `None` logs in as the URL says.
    pub async fn connect(&self, role: ServerRole, login: Option<&Login>) -> Result<Connection> {
        let startup = connection::STARTUP.map(|(name, value)| (name.to_owned(), value.to_owned()));
        if self.token.is_some() {
            self.migrate().await?;
        }
        let mut dialed = match role {
            ServerRole::Primary => self.dial(login, &startup).await?,
        };
        if self.token.is_some() {
            let revision = dialed.text(FENCE).await.map_err(|error| self.unreachable(&error))?;
            self.oldest_revision.fetch_max(revision.parse().unwrap_or(i64::MAX), Ordering::SeqCst);
        }
        Ok(Connection::new(Target { shard: self.id, role }, self.to_string(), dialed))
    }

    /// The pool of one login's connections to the servers of this role.
    pub fn pool(&self, role: ServerRole, login: Option<&Login>, lane: Lane) -> Arc<Pool> {
        match role {
            ServerRole::Primary => self.pools.get(login, lane),
        }
    }

    /// Runs `open`, and starts again if a failover happens meanwhile, since the former primary may never answer.
    async fn open_on_primary<T, F>(&self, open: impl Fn(Arc<Endpoint>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        loop {
            let (timeline, endpoint) = (self.leave_former_primary(), self.endpoint());
            tokio::select! {
                outcome = open(Arc::clone(&endpoint)) => if endpoint.timeline() == timeline {
                    return outcome.map_err(|error| self.unreachable(&error));
                },
                () = endpoint.leaves_timeline(timeline) => {}
            }
        }
    }

    /// Closes every connection if there has been a failover since the last call. Returns the primary's timeline.
    ///
    /// This is called before each new connection is opened, so no connection to the new primary is closed.
    pub(crate) fn leave_former_primary(&self) -> Option<u32> {
        let mut timeline = self.timeline.lock();
        let present = self.endpoint.load().timeline();
        if std::mem::replace(&mut *timeline, present).is_some_and(|former| Some(former) != present) {
            self.sever();
            self.set_health(Health::Up);
            self.suspect.notify_one();
        }
        present
    }

    /// Resolves once a connection that is opened after this call may lead to a former primary.
    pub fn failover(&self) -> impl Future<Output = ()> + use<> {
        let endpoint = self.endpoint();
        let timeline = endpoint.timeline();
        async move { endpoint.leaves_timeline(timeline).await }
    }

    /// Checks that the connection reaches this shard, and may write. Returns whether the shard is retired.
    pub(crate) async fn identify(&self, dialed: &mut Dialed, login: Option<&Login>) -> Result<bool> {
        if self.token.is_none() {
            return Ok(false);
        }
        let row = dialed.ask(IDENTIFY).await?;
        let column = |position: usize| row.get(position).and_then(Option::as_deref);
        // A user's own role may well be read-only by default, on a server that is not.
        if column(0) == Some("t") || (login.is_none() && column(1) == Some("on")) {
            return Err(control::not_writable());
        }
        self.check_token(column(2))?;
        Ok(column(3).is_some())
    }

    /// A pooled connection for the router's own queries. Leave no state on it.
    pub async fn control(&self) -> Result<deadpool_postgres::Object> {
        self.fail_if_hung()?;
        let failure = || self.last_failure.lock().clone().unwrap_or_else(|| self.tag_error(retired()));
        self.control.get().await.map_err(|_| failure())
    }

    /// A dedicated control connection, logged in as the URL's role.
    pub async fn session(&self) -> Result<ControlSession> {
        match self.session_even_if_retired().await? {
            (_, Some(_)) if !self.admits_retired => Err(self.unreachable(&retired())),
            (session, _) => Ok(session),
        }
    }

    /// Like [`Self::session`], but also opens on a retired shard, and returns the id of the cutover that retired it.
    pub async fn session_even_if_retired(&self) -> Result<(ControlSession, Option<String>)> {
        let open = |endpoint: Arc<Endpoint>| async move {
            let session = ControlSession::open(&endpoint, &self.severed()).await?;
            if self.token.is_none() {
                return Ok((session, None));
            }
            let identity = tokio::time::timeout(endpoint.connect_timeout, ShardIdentity::read(&session)).await;
            let identity = identity.map_err(|_| {
                Error::new(sqlstate::SQLCLIENT_UNABLE_TO_ESTABLISH_SQLCONNECTION, "the server stopped answering")
            })??;
            self.check_token(identity.as_ref().map(|identity| identity.token.as_str()))?;
            Ok((session, identity.and_then(|identity| identity.retired_by)))
        };
        self.open_on_primary(open).await
    }

    /// The database's row of `shardwire.identity`, if it has one.
    pub async fn identity(&self) -> Result<Option<ShardIdentity>> {
        let control = self.control().await?;
        ShardIdentity::read(&control).await.map_err(|error| self.tag_error(error))
    }

    /// Puts the shard's name before the error's message.
    pub fn tag_error(&self, error: impl Into<Error>) -> Error {
        let (error, name) = (error.into(), self.to_string());
        let message = error.message().into_owned();
        if message.contains(&name) { error } else { error.with_field(b'M', format!("{name}: {message}")) }
    }

    pub(crate) fn endpoint(&self) -> Arc<Endpoint> {
        self.endpoint.load_full()
    }

    /// Fails if the new URL does not work while the present one does, so that a mistyped address or password cannot
    /// take a working shard out of service.
    pub(crate) async fn check_readdress(&self, other: &Self) -> Result<()> {
        if self.url() != other.url()
            && let Err(error) = other.session_even_if_retired().await
            && self.session_even_if_retired().await.is_ok()
        {
            return Err(error.with_hint("The shard still answers to its present URL, which stays in force."));
        }
        Ok(())
    }

    /// Switches to the address and certificates of `other`. Open transactions finish on their present connections.
    pub(crate) fn readdress(&self, other: &Self) {
        let mut timeline = self.timeline.lock();
        if self.endpoint.swap(other.endpoint()).url != other.url() {
            *timeline = None;
            self.pools.discard_all();
            self.sever_control();
            self.set_health(Health::Up);
            self.suspect.notify_one();
        }
    }

    /// Returns the earlier value.
    pub(crate) fn set_health(&self, health: Health) -> Health {
        std::mem::replace(&mut self.health.lock(), health)
    }

    /// Fails everything that waits for this shard.
    pub(crate) fn sever(&self) {
        self.pools.sever_all();
        self.sever_control();
    }

    /// A token that is cancelled when the control connections are next closed by [`Self::sever_control`].
    pub(crate) fn severed(&self) -> CancellationToken {
        self.severed.lock().clone()
    }

    pub(crate) fn sever_control(&self) {
        std::mem::take(&mut *self.severed.lock()).cancel();
        self.control.retain(|_, _| false);
    }

    fn check_token(&self, found: Option<&str>) -> Result<()> {
        if found == self.token.as_deref() {
            return Ok(());
        }
        Err(Error::new(
            sqlstate::SQLCLIENT_UNABLE_TO_ESTABLISH_SQLCONNECTION,
            "the database at this address is not that shard",
        ))
    }

    fn fail_if_hung(&self) -> Result<()> {
        match &*self.health.lock() {
            Health::Hung(error) => Err(error.clone()),
            Health::Up | Health::Down(_) => Ok(()),
        }
    }

    fn unreachable(&self, cause: &Error) -> Error {
        let message = format!("cannot connect to {self}: {}", cause.message());
        let error = if cause.code() == sqlstate::TOO_MANY_CONNECTIONS {
            Error::new(sqlstate::TOO_MANY_CONNECTIONS, message)
                .with_hint("Raise the shard's max_connections, or lower pool_size and pool_overflow.")
        } else {
            Error::new(sqlstate::SQLCLIENT_UNABLE_TO_ESTABLISH_SQLCONNECTION, message)
        };
        *self.last_failure.lock() = Some(error.clone());
        if *cause == retired() {
            self.suspect.notify_one();
        }
        error
    }
}

pub(crate) fn retired() -> Error {
    Error::new(sqlstate::SQLCLIENT_UNABLE_TO_ESTABLISH_SQLCONNECTION, "a reshard has retired it; try again")
}

impl fmt::Display for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "shard {} ({})", self.id, self.endpoint.load().url)
    }
}
