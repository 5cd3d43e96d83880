//! Reads from the shards which backends wait for a lock, and which transactions they belong to.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::future::join_all;

use super::TAG_MARK;
use super::graph::{Wait, WaitGraph};
use shardwire_base::error::Result;
use shardwire_base::placement::ShardId;
use shardwire_cluster::pool::Backend;
use shardwire_cluster::shard::Shard;
use shardwire_cluster::topology::Topology;

/// Lists a shard's tags and lock waits. A wait for a row names no database in `pg_locks`, so the database is taken from
/// `pg_stat_activity`.
const LOCKS: &str = "SELECT l.pid, l.granted, l.classid::int8, l.objid::int8, \
        (extract(epoch FROM l.waitstart) * 1000000)::int8, CASE WHEN NOT l.granted THEN pg_blocking_pids(l.pid) END, \
        (extract(epoch FROM clock_timestamp() - l.waitstart) * 1000)::int8 \
    FROM pg_catalog.pg_locks l JOIN pg_catalog.pg_stat_activity a USING (pid) \
    WHERE a.datname = current_database() AND CASE \
        WHEN l.granted THEN l.locktype = 'advisory' AND l.objsubid = 2 AND l.classid::int8 >> 16 = $1::int4 \
        ELSE l.waitstart IS NOT NULL END";

#[derive(Default)]
pub struct LockWaits {
    /// The first connection of the transaction that each later one belongs to.
    tags: HashMap<Backend, Backend>,
    pub waits: Vec<LockWait>,
}

pub struct LockWait {
    pub waiter: Backend,
    pub blockers: Vec<Backend>,
    pub age: Duration,
    since: i64,
}

/// Gives a shard that seems to hang less time, so that it does not delay the work on the others.
pub async fn ask<T>(shard: &Shard, question: impl Future<Output = Result<T>>) -> Option<T> {
    let limit = Duration::from_millis(if shard.is_probe_overdue() { 300 } else { 3000 });
    let answer = tokio::time::timeout(limit, question).await.ok()?;
    answer.inspect_err(|error| tracing::debug!(%error, "cannot read a shard's activity")).ok()
}

impl LockWaits {
    /// A shard that does not answer adds nothing, which can hide a cycle but never invent one.
    pub async fn read(topology: &Topology) -> Self {
        let mut whole = Self::default();
        let parts = join_all(topology.shards.iter().map(|shard| ask(shard, Self::read_on(shard)))).await;
        for part in parts.into_iter().flatten() {
            whole.tags.extend(part.tags);
            whole.waits.extend(part.waits);
        }
        whole
    }

    async fn read_on(shard: &Shard) -> Result<Self> {
        let (control, mut found) = (shard.control().await?, Self::default());
        let backend = |pid| Backend { shard: shard.id, pid };
        for row in control.query(&control.prepare_cached(LOCKS).await?, &[&TAG_MARK]).await? {
            let this = backend(row.try_get(0)?);
            if row.try_get(1)? {
                let (key, first_pid): (i64, i64) = (row.try_get(2)?, row.try_get(3)?);
                found.tags.insert(this, Backend { shard: ShardId(key as u16), pid: first_pid as i32 });
            } else {
                let blockers = row.try_get::<_, Vec<i32>>(5)?.into_iter().map(backend).collect();
                let age = Duration::from_millis(row.try_get::<_, i64>(6)?.try_into().unwrap_or(0));
                found.waits.push(LockWait { waiter: this, blockers, age, since: row.try_get(4)? });
            }
        }
        Ok(found)
    }

    /// The first connection of the backend's transaction.
    pub fn transaction(&self, backend: Backend) -> Backend {
        self.tags.get(&backend).copied().unwrap_or(backend)
    }

    /// The waits between transactions that have lasted at least this long.
    pub fn graph(&self, age: Duration) -> WaitGraph {
        let edges = self.waits.iter().filter(|wait| wait.age >= age).flat_map(|wait| {
            let (waiter, shard, since) = (self.transaction(wait.waiter), wait.waiter.shard, wait.since);
            wait.blockers.iter().map(move |&blocker| Wait { waiter, blocker: self.transaction(blocker), shard, since })
        });
        WaitGraph { waits: edges.collect(), spanning: self.tags.values().copied().collect() }
    }
}
