//! Breaks deadlocks that span shards, which no single Postgres can see.
//!
//! A transaction tags its second and later connections with a lock that names its first. Any router can thus join the
//! shards' lock waits into one graph. All routers pick the same victim from it, and only its own router cancels it.
//! A router with no slow transaction on several shards asks the shards nothing.

mod graph;
mod locks;
mod pools;

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use parking_lot::Mutex;

use self::locks::LockWaits;
use super::cancel::CancelHandle;
use shardwire_base::error::Error;
use shardwire_base::placement::ShardId;
use shardwire_base::sqlstate;
use shardwire_base::wire::Parameter;
use shardwire_cluster::connection::{Connection, ReplyAction};
use shardwire_cluster::database::Database;
use shardwire_cluster::pool::Backend;
use shardwire_cluster::topology::Topology;

/// The time between checks, and how old a transaction must be to cause one.
const LOOK_EVERY: Duration = Duration::from_millis(250);
/// The upper half of a tag's first key. The lower half is the shard, and the second key is the pid.
const TAG_MARK: i32 = i16::from_be_bytes(*b"sw") as i32;
/// A shorter wait for a lock may be one that the router gives up by itself, to take the locks in another order.
pub const SHORTEST_DEADLOCK: Duration = Duration::from_millis(400);

/// This router's transactions that hold several shards, by their first connection.
#[derive(Default)]
pub struct Deadlocks {
    watched: Mutex<HashMap<Backend, Watched>>,
}

struct Watched {
    since: Instant,
    cancel: CancelHandle,
}

/// The transaction can be chosen as a victim until this is dropped.
pub struct Watch {
    deadlocks: Arc<Deadlocks>,
    first: Backend,
    since: Instant,
    /// The random part of the id that a two-phase commit will have.
    pub owner_key: u128,
}

impl Watch {
    /// Marks a further connection as part of the transaction. It also takes the owner lock, which saves a round trip if it
    /// comes to coordinate the commit.
    pub fn tag(&self, connection: &mut Connection) {
        let class = TAG_MARK << 16 | i32::from(self.first.shard.0);
        let keys = [class.to_string(), self.first.pid.to_string(), format!("{:032x}", self.owner_key)];
        let sql = "SELECT pg_catalog.pg_advisory_xact_lock_shared($1, $2), \
            pg_catalog.pg_advisory_xact_lock_shared(pg_catalog.hashtextextended($3, 0))";
        connection.send_prepared(sql, &keys.map(Parameter::text), ReplyAction::Swallow);
    }
}

impl Deadlocks {
    pub fn spawn(database: &Arc<Database>) -> Arc<Self> {
        let deadlocks = Arc::new(Self::default());
        tokio::spawn(Arc::clone(&deadlocks).run(Arc::downgrade(database)));
        deadlocks
    }

    pub fn watch(self: &Arc<Self>, first_shard: ShardId, first_pid: i32, cancel: CancelHandle) -> Watch {
        let (first, since) = (Backend { shard: first_shard, pid: first_pid }, Instant::now());
        self.watched.lock().insert(first, Watched { since, cancel });
        Watch { deadlocks: Arc::clone(self), first, since, owner_key: rand::random() }
    }

    async fn run(self: Arc<Self>, database: Weak<Database>) {
        while let Some(topology) = database.upgrade().map(|database| database.topology()) {
            if self.watched.lock().values().any(|watched| watched.since.elapsed() >= LOOK_EVERY) {
                self.break_cycles(&topology).await;
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }

    async fn break_cycles(&self, topology: &Topology) {
        let started = Instant::now();
        let graph = LockWaits::read(topology).await.graph(SHORTEST_DEADLOCK);
        if !graph.victims().iter().any(|victim| self.watched.lock().contains_key(&victim.transaction)) {
            return;
        }
        // Shards answer at different moments, so one reading may show a cycle that never existed. Waits that are in
        // both readings did all exist at once.
        let confirmed = graph.common_with(&LockWaits::read(topology).await.graph(SHORTEST_DEADLOCK));
        let cancels = confirmed.victims().into_iter().filter_map(|victim| {
            let watched = self.watched.lock();
            let cancel = watched.get(&victim.transaction).filter(|watched| watched.since < started)?.cancel.clone();
            tracing::info!(cycle = ?victim.to_string(), "cancelled a transaction to break a deadlock");
            let reason =
                Error::new(sqlstate::T_R_DEADLOCK_DETECTED, "deadlock detected").with_detail(victim.to_string());
            Some(async move { cancel.cancel_as(reason).await })
        });
        join_all(cancels).await;
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let mut watched = self.deadlocks.watched.lock();
        // The connection may already be in use by another transaction, whose entry must stay.
        if watched.get(&self.first).is_some_and(|watched| watched.since == self.since) {
            watched.remove(&self.first);
        }
    }
}
