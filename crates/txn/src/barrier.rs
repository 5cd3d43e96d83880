//! The commit barrier, which lets a reader take snapshots of all shards that see each transaction wholly or not at all.
//!
//! A commit over several shards holds a shared advisory lock on its coordinator, from its commit point until every
//! shard has committed. While a reader holds that lock exclusively on all shards, no commit is halfway.

use deadpool_postgres::{ClientWrapper, Object};
use futures_util::future::try_join_all;

use super::decision::Decision;
use super::recovery::{PreparedPart, replicated};
use super::timeouts::{SILENCE_LIMIT, in_time};
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_cluster::config::Login;
use shardwire_cluster::database::Database;
use shardwire_cluster::shard::Shard;
use shardwire_cluster::topology::Topology;

/// The key of the advisory lock.
pub const BARRIER_LOCK: i64 = i64::from_be_bytes(*b"shardwir");

/// While this is held, snapshots taken on any shards agree. That is certain only once `open` has succeeded.
pub struct CommitBarrier {
    /// The connections that hold the lock: one for each shard, in order.
    connections: Vec<Object>,
}

pub fn timed_out() -> Error {
    Error::new(sqlstate::LOCK_NOT_AVAILABLE, "a consistent read timed out waiting for transactions in progress")
        .with_hint(
            "A shard or another router has stopped answering, or a DEFERRABLE read found no safe snapshot. Try again.",
        )
}

impl CommitBarrier {
    pub async fn close(database: &Database) -> Result<Self> {
        let topology = database.topology();
        let mut barrier = Self { connections: Vec::new() };
        let closing = async {
            for shard in &topology.shards {
                barrier.hold(shard).await?;
            }
            barrier.finish_decided(&topology, &database.config().logins).await
        };
        tokio::time::timeout(SILENCE_LIMIT, closing).await.map_err(|_| timed_out())??;
        Ok(barrier)
    }

    /// Fails if a shard has dropped the lock meanwhile, in which case the snapshots may disagree.
    pub async fn open(mut self) -> Result<()> {
        let sql = format!("SELECT pg_catalog.pg_advisory_unlock({BARRIER_LOCK}); SET idle_session_timeout = 0");
        in_time(async {
            Ok(try_join_all(self.connections.iter().map(|connection| connection.batch_execute(&sql))).await?)
        })
        .await?;
        self.connections.clear();
        Ok(())
    }

    async fn hold(&mut self, shard: &Shard) -> Result<()> {
        // The connection is stored before the lock is requested, so that `Drop` closes it if the wait is abandoned.
        self.connections.push(shard.control().await?);
        let limit = SILENCE_LIMIT.as_millis();
        let sql = format!(
            "SET idle_session_timeout = {limit}; SET LOCAL lock_timeout = {limit}; \
             SELECT pg_catalog.pg_advisory_lock({BARRIER_LOCK})"
        );
        Ok(self.connection(self.connections.len() - 1)?.batch_execute(&sql).await?)
    }

    /// Commits the prepared parts of transactions that are already decided. A router that died after its commit point
    /// no longer holds the lock, but its commit may still be halfway.
    async fn finish_decided(&self, topology: &Topology, logins: &[Login]) -> Result<()> {
        let on_one_shard = async |shard: &Shard| {
            let connection = self.connection(shard.id.index())?;
            let found = PreparedPart::scan(connection, topology, shard.id).await?;
            let decided = try_join_all(found.iter().map(|prepared| self.is_decided(topology, prepared))).await?;
            for (prepared, _) in found.iter().zip(decided).filter(|&(_, decided)| decided) {
                prepared.finish(Decision::Commit, connection, shard, logins).await?;
            }
            Ok(())
        };
        try_join_all(topology.shards.iter().map(|shard| on_one_shard(shard))).await.map(drop)
    }

    async fn is_decided(&self, topology: &Topology, prepared: &PreparedPart) -> Result<bool> {
        let coordinator = self.connection(prepared.name.coordinator.index())?;
        let lookup = coordinator.prepare_cached("SELECT FROM shardwire.decisions WHERE id = $1").await?;
        let name = &prepared.name;
        Ok(coordinator.query_opt(&lookup, &[&name.id]).await?.is_some()
            && replicated::is_decided(topology.shard(name.coordinator)?, coordinator, &name.id).await?)
    }

    fn connection(&self, position: usize) -> Result<&ClientWrapper> {
        let connection = self.connections.get(position).map(|connection| &**connection);
        connection.ok_or_else(|| Error::internal(format!("the commit barrier is not held on shard {position}")))
    }
}

impl Drop for CommitBarrier {
    /// Closing a connection frees its lock; returning it to the pool would not.
    fn drop(&mut self) {
        self.connections.drain(..).for_each(|connection| drop(Object::take(connection)));
    }
}
