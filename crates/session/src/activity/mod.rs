//! What the clients of a database are doing, on all its routers: the source of `pg_stat_activity` and of signals.

pub(crate) mod listing;
mod routers;

use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};

use self::routers::RouterId;
use crate::client_handle::{ClientHandle, ClientStatus, Clients, TICK};
use shardwire_base::error::{Error, Result};
use shardwire_cluster::database::Database;

/// A shard's position, and the ID of a process on it.
type BackendId = (u16, i32);

/// One router's account of its clients.
#[derive(Serialize, Deserialize)]
pub(crate) struct Report {
    router: RouterId,
    clients: Vec<ClientReport>,
    /// All connections of its pools.
    pooled: Vec<BackendId>,
}

#[derive(Serialize, Deserialize)]
struct ClientReport {
    pid: i32,
    database: String,
    role: String,
    application: String,
    address: SocketAddr,
    connected: SystemTime,
    state: String,
    state_changed: SystemTime,
    query: String,
    query_started: Option<SystemTime>,
    transaction_started: Option<SystemTime>,
    backends: Vec<BackendId>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Signal {
    Cancel,
    Terminate,
}

#[derive(Serialize, Deserialize)]
enum Request {
    Report,
    Signal(Signal, i32),
}

/// This router's part, for one database.
pub struct Activity {
    router: RouterId,
    database: Weak<Database>,
    clients: Arc<Clients>,
}

impl Activity {
    /// Answers the other routers for as long as the database is in use.
    pub fn start(database: &Arc<Database>, clients: &Arc<Clients>) -> Arc<Self> {
        let router = RouterId::random();
        let this = Arc::new(Self { router, database: Arc::downgrade(database), clients: Arc::clone(clients) });
        tokio::spawn(routers::serve(Arc::clone(&this)));
        this
    }

    pub(crate) fn own_report(&self, database: &Database) -> Report {
        let clients = self.clients.of(database.name()).iter().map(|client| ClientReport::of(client)).collect();
        let pools: Vec<_> = database.topology().shards.iter().flat_map(|shard| shard.pools.all()).collect();
        let pooled = pools.iter().flat_map(|(_, pool)| pool.remotes()).map(|(remote, _)| (remote.shard.0, remote.pid));
        Report { router: self.router, clients, pooled: pooled.collect() }
    }

    /// The reports of the routers that answer, and why the rest are missing.
    pub(crate) async fn reports(&self, database: &Database) -> (Vec<Report>, Option<Error>) {
        let (mut reports, failure) = match routers::ask(database, self.router, None, &Request::Report).await {
            Ok(answers) => (answers.given, answers.silence),
            Err(error) => (Vec::new(), Some(error)),
        };
        reports.push(self.own_report(database));
        (reports, failure)
    }

    /// Returns whether that router still has the client.
    pub(crate) async fn signal(&self, database: &Database, router: RouterId, signal: Signal, pid: i32) -> Result<bool> {
        if router == self.router {
            return Ok(self.signal_own(database, signal, pid).await);
        }
        let answers = routers::ask(database, self.router, Some(router), &Request::Signal(signal, pid)).await?;
        answers.silence.map_or(Ok(answers.given.contains(&true)), Err)
    }

    async fn signal_own(&self, database: &Database, signal: Signal, pid: i32) -> bool {
        let Some(client) = self.clients.of(database.name()).into_iter().find(|client| client.pid == pid) else {
            return false;
        };
        match signal {
            // A shard that is slow to take the request must not keep this router from answering others.
            Signal::Cancel => _ = tokio::time::timeout(Duration::from_secs(1), client.cancel.cancel()).await,
            Signal::Terminate => client.terminate(),
        }
        true
    }

    async fn answer(&self, database: &Database, request: Request) -> serde_json::Result<String> {
        match request {
            Request::Report => serde_json::to_string(&self.own_report(database)),
            Request::Signal(signal, pid) => serde_json::to_string(&self.signal_own(database, signal, pid).await),
        }
    }
}

impl ClientReport {
    fn of(client: &ClientHandle) -> Self {
        let (progress, status, now) = (client.progress(), client.state(), SystemTime::now());
        let time = |instant: Instant| now - instant.elapsed();
        let state = match status {
            ClientStatus::IdleInTransaction if progress.has_failed => "idle in transaction (aborted)",
            ClientStatus::Idle | ClientStatus::IdleInTransaction => status.name(),
            ClientStatus::Active | ClientStatus::Waiting | ClientStatus::Stalled => "active",
        };
        let query_started = progress.statement_started.map(time);
        let earliest_change = query_started.unwrap_or(client.connected);
        Self {
            pid: client.pid,
            database: client.identity.asked_database.clone(),
            role: client.identity.role.clone(),
            address: client.identity.address,
            connected: client.connected,
            state: state.to_owned(),
            state_changed: if state == "active" {
                earliest_change
            } else {
                earliest_change.max(now - TICK * client.ticks())
            },
            query: progress.without_passwords(),
            query_started,
            transaction_started: progress.transaction_started.filter(|_| status != ClientStatus::Idle).map(time),
            application: progress.application,
            backends: client.cancel.backends().iter().map(|backend| (backend.shard.0, backend.pid)).collect(),
        }
    }
}
