//! Breaks deadlocks that span shards, which no single Postgres can see.
//!
//! A transaction tags its second and later connections with a lock that names its first. Any router can thus join the
//! shards' lock waits into one graph. All routers pick the same victim from it, and only its own router cancels it.
//! A router with no slow transaction on several shards asks the shards nothing.

mod graph;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use parking_lot::Mutex;

use self::graph::{Backend, Wait, WaitGraph};
use super::cancel::CancelHandle;
use super::timeouts::in_time;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::sqlstate;
use shardwire_cluster::database::Database;
use shardwire_cluster::shard::Shard;
use shardwire_cluster::topology::Topology;

/// The time between checks, and how old a transaction must be to cause one.
const LOOK_EVERY: Duration = Duration::from_millis(250);
/// The upper half of a tag's first key. The lower half is the shard, and the second key is the pid.
const TAG_MARK: i32 = i16::from_be_bytes(*b"sw") as i32;

/// Lists a shard's tags and lock waits. A wait for a row names no database in `pg_locks`, so the database is taken from
/// `pg_stat_activity`.
const LOCKS: &str = "SELECT l.pid, l.granted, l.classid::int8, l.objid::int8, \
        (extract(epoch FROM l.waitstart) * 1000000)::int8, CASE WHEN NOT l.granted THEN pg_blocking_pids(l.pid) END \
    FROM pg_catalog.pg_locks l JOIN pg_catalog.pg_stat_activity a USING (pid) \
    WHERE a.datname = current_database() AND CASE \
        WHEN l.granted THEN l.locktype = 'advisory' AND l.objsubid = 2 AND l.classid::int8 >> 16 = $1::int4 \
        ELSE l.waitstart IS NOT NULL END";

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
}

/// The statement that marks a connection as part of the transaction which began on `first_shard` with that pid.
pub fn tag(first_shard: ShardId, first_pid: i32) -> String {
    let key = TAG_MARK << 16 | i32::from(first_shard.0);
    format!("SELECT pg_catalog.pg_advisory_xact_lock_shared({key}, {first_pid})")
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
        Watch { deadlocks: Arc::clone(self), first, since }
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
        let graph = look(topology).await;
        if !graph.victims().iter().any(|victim| self.watched.lock().contains_key(&victim.transaction)) {
            return;
        }
        // Shards answer at different moments, so one reading may show a cycle that never existed. Waits that are in
        // both readings did all exist at once.
        let confirmed = graph.common_with(&look(topology).await);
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

/// Reads the lock waits of all shards. One that does not answer adds nothing, which can hide a cycle but never invent
/// one.
async fn look(topology: &Topology) -> WaitGraph {
    let mut whole = WaitGraph::default();
    for part in join_all(topology.shards.iter().map(|shard| in_time(look_at(shard)))).await {
        match part {
            Ok(part) => whole.extend(part),
            Err(error) => tracing::debug!(%error, "cannot read a shard's lock waits"),
        }
    }
    whole
}

async fn look_at(shard: &Shard) -> Result<WaitGraph> {
    let control = shard.control().await?;
    let mut tags = HashMap::new();
    let mut blocked: Vec<(i32, i64, Vec<i32>)> = Vec::new();
    for row in control.query(&control.prepare_cached(LOCKS).await?, &[&TAG_MARK]).await? {
        let pid: i32 = row.try_get(0)?;
        if row.try_get(1)? {
            let (key, first_pid): (i64, i64) = (row.try_get(2)?, row.try_get(3)?);
            tags.insert(pid, Backend { shard: ShardId(key as u16), pid: first_pid as i32 });
        } else {
            blocked.push((pid, row.try_get(4)?, row.try_get(5)?));
        }
    }
    let transaction = &|pid| tags.get(&pid).copied().unwrap_or(Backend { shard: shard.id, pid });
    let waits: HashSet<Wait> = (blocked.into_iter())
        .flat_map(|(pid, since, blockers)| {
            let wait =
                move |blocker| Wait { waiter: transaction(pid), blocker: transaction(blocker), shard: shard.id, since };
            blockers.into_iter().map(wait)
        })
        .collect();
    Ok(WaitGraph { waits, spanning: tags.values().copied().collect() })
}
