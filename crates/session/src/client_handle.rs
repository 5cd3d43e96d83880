//! What the rest of the router can see of a client, and do to it.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::Context;
use std::time::{Duration, SystemTime};

use foldhash::HashMap;
use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use pgwire::tokio::server::MaybeTls;

use super::login::AuthenticatedClient;
use super::progress::Progress;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_txn::cancel::CancelHandle;

/// How often [`ClientHandle::tick`] is called.
pub const TICK: Duration = Duration::from_millis(500);
/// Clients' process IDs start here, above those under which the shards' processes are listed.
pub(crate) const FIRST_PID: i32 = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    Idle,
    IdleInTransaction,
    Active,
    /// It has replies waiting, and does not read them.
    Stalled,
}

const ACTIVITIES: [Activity; 4] = [Activity::Idle, Activity::IdleInTransaction, Activity::Active, Activity::Stalled];

/// What operators are told of a client.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum ClientStatus {
    Idle,
    IdleInTransaction,
    Active,
    /// It has asked for something, and has no shard connection yet.
    Waiting,
    Stalled,
}

impl ClientStatus {
    pub const ALL: [Self; 5] = [Self::Idle, Self::IdleInTransaction, Self::Active, Self::Waiting, Self::Stalled];

    pub fn name(self) -> &'static str {
        ["idle", "idle in transaction", "active", "waiting", "stalled"][self as usize]
    }
}

pub struct ClientIdentity {
    pub user: String,
    /// The role that its statements run as on the shards.
    pub role: String,
    pub database: String,
    /// Differs from `database` for a client of the maintenance database.
    pub asked_database: String,
    pub application: String,
    pub address: SocketAddr,
    pub encrypted: bool,
}

impl ClientIdentity {
    pub fn of(arrival: &AuthenticatedClient, database: &str, application: Option<&String>) -> Self {
        Self {
            user: arrival.user.clone(),
            role: arrival.user.clone(),
            database: database.to_owned(),
            asked_database: arrival.database.clone(),
            application: application.cloned().unwrap_or_default(),
            address: arrival.address,
            encrypted: matches!(arrival.stream, MaybeTls::Tls(_)),
        }
    }
}

pub struct ClientHandle {
    pub pid: i32,
    pub secret: [u8; 4],
    pub identity: ClientIdentity,
    pub connected: SystemTime,
    pub cancel: CancelHandle,
    pub(crate) progress: Mutex<Progress>,
    /// The activity in the low two bits and its age in ticks above, so that one store sets both.
    activity: AtomicU32,
    leaves_when_idle: AtomicBool,
    dismissed: AtomicBool,
    dismissal: OnceLock<Error>,
    waker: AtomicWaker,
}

impl ClientHandle {
    #[inline]
    pub fn set_activity(&self, activity: Activity) {
        self.activity.store(activity as u32, Ordering::Relaxed);
    }

    pub fn progress(&self) -> Progress {
        self.progress.lock().clone()
    }

    pub fn state(&self) -> ClientStatus {
        match ACTIVITIES[self.activity.load(Ordering::Relaxed) as usize & 3] {
            Activity::Idle => ClientStatus::Idle,
            Activity::IdleInTransaction => ClientStatus::IdleInTransaction,
            Activity::Active if self.cancel.has_targets() => ClientStatus::Active,
            Activity::Active => ClientStatus::Waiting,
            Activity::Stalled => ClientStatus::Stalled,
        }
    }

    /// How long the activity has lasted.
    pub fn ticks(&self) -> u32 {
        self.activity.load(Ordering::Relaxed) >> 2
    }

    /// Ages the activity by one tick, and returns it with the whole ticks that it has lasted.
    pub fn tick(&self) -> (Activity, u32) {
        let packed = self.activity.fetch_add(4, Ordering::Relaxed);
        (ACTIVITIES[packed as usize & 3], packed >> 2)
    }

    /// Disconnects the client with this error, at the next point where its session waits for anything but a commit.
    pub fn dismiss(&self, code: &str, reason: &str) {
        self.dismissal.get_or_init(|| Error::new(code, reason).with_severity("FATAL"));
        self.dismissed.store(true, Ordering::SeqCst);
        self.waker.wake();
    }

    /// Dismisses the client with Postgres's own error for a shutdown or `pg_terminate_backend`.
    pub fn terminate(&self) {
        self.dismiss(sqlstate::ADMIN_SHUTDOWN, "terminating connection due to administrator command");
    }

    /// Asks the session to disconnect its client when it is next between transactions. Only the session's own task can
    /// know that without a race.
    pub fn terminate_when_idle(&self) {
        if !self.leaves_when_idle.swap(true, Ordering::SeqCst) {
            self.waker.wake();
        }
    }

    #[inline]
    pub(super) fn leaves_when_idle(&self) -> bool {
        self.leaves_when_idle.load(Ordering::SeqCst)
    }

    #[inline]
    pub(super) fn poll_dismissal(&self, cx: &Context<'_>) -> Result<()> {
        self.waker.register(cx.waker());
        match self.dismissed.load(Ordering::SeqCst).then(|| self.dismissal.get()).flatten() {
            Some(error) => Err(error.clone()),
            None => Ok(()),
        }
    }
}

/// Every client that has logged in, by the process ID that it was given.
#[derive(Default)]
pub struct Clients(Mutex<HashMap<i32, Arc<ClientHandle>>>);

/// Keeps a client in [`Clients`] until this is dropped.
pub struct Registration<'a> {
    clients: &'a Clients,
    pub client_handle: Arc<ClientHandle>,
}

impl Clients {
    pub fn register(&self, identity: ClientIdentity, cancel: CancelHandle, limit: usize) -> Result<Registration<'_>> {
        let mut clients = self.0.lock();
        if clients.len() >= limit {
            let error = Error::new(sqlstate::TOO_MANY_CONNECTIONS, "sorry, too many clients already");
            return Err(error.with_hint(format!("The router's max_clients is {limit}.")));
        }
        let mut pid = rand::random_range(FIRST_PID..i32::MAX);
        while clients.contains_key(&pid) {
            pid = rand::random_range(FIRST_PID..i32::MAX);
        }
        let client_handle = Arc::new(ClientHandle {
            pid,
            secret: rand::random(),
            progress: Mutex::new(Progress::new(identity.application.clone())),
            identity,
            connected: SystemTime::now(),
            cancel,
            activity: AtomicU32::new(Activity::Active as u32),
            leaves_when_idle: AtomicBool::new(false),
            dismissed: AtomicBool::new(false),
            dismissal: OnceLock::new(),
            waker: AtomicWaker::new(),
        });
        clients.insert(pid, Arc::clone(&client_handle));
        Ok(Registration { clients: self, client_handle })
    }

    pub fn all(&self) -> Vec<Arc<ClientHandle>> {
        self.0.lock().values().cloned().collect()
    }

    /// The clients of one database.
    pub fn of(&self, database: &str) -> Vec<Arc<ClientHandle>> {
        self.0.lock().values().filter(|client| client.identity.database == database).cloned().collect()
    }

    pub async fn cancel(&self, pid: i32, secret: &[u8]) {
        let client = self.0.lock().get(&pid).filter(|client| client.secret == secret).cloned();
        if let Some(client) = client {
            client.cancel.cancel().await;
        }
    }
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        self.clients.0.lock().remove(&self.client_handle.pid);
    }
}
