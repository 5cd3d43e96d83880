//! Consistent reads: snapshots of all shards that see each transaction wholly or not at all.
//!
//! A commit over several shards holds the gate, a shared advisory lock on its coordinator, from its commit point until
//! every shard has followed. While a reader holds all gates exclusively, no commit is in between.

use deadpool_postgres::{ClientWrapper, Object};
use futures_util::future::try_join_all;

use super::commit::decision::{Outcome, SILENCE_LIMIT};
use super::recovery::{Prepared, replicated};
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_cluster::config::Login;
use shardwire_cluster::database::{Database, Shard, Topology};

/// The key of the advisory lock.
pub const BARRIER_LOCK: i64 = i64::from_be_bytes(*b"shardwir");

/// While this is held, snapshots taken on any shards agree. That is certain only once `open` has succeeded.
pub struct CommitBarrier {
    /// One for each shard, in order.
    posts: Vec<Object>,
}

pub fn needs_repeatable_read() -> Error {
    Error::refused(
        "a consistent read over several shards cannot run inside a READ COMMITTED transaction",
        "Begin the transaction with ISOLATION LEVEL REPEATABLE READ, or SET shardwire.consistent_reads = off.",
    )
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
        let mut gate = Self { posts: Vec::new() };
        let closing = async {
            for shard in &topology.shards {
                gate.hold(shard).await?;
            }
            gate.finish_decided(&topology, &database.config().logins).await
        };
        tokio::time::timeout(SILENCE_LIMIT, closing).await.map_err(|_| timed_out())??;
        Ok(gate)
    }

    /// Fails if a shard has dropped the lock meanwhile, in which case the snapshots may disagree.
    pub async fn open(mut self) -> Result<()> {
        let sql = format!("SELECT pg_catalog.pg_advisory_unlock({BARRIER_LOCK}); SET idle_session_timeout = 0");
        super::recovery::in_time(async {
            Ok(try_join_all(self.posts.iter().map(|post| post.batch_execute(&sql))).await?)
        })
        .await?;
        self.posts.clear();
        Ok(())
    }

    async fn hold(&mut self, shard: &Shard) -> Result<()> {
        // Kept before the lock is asked for, so that a wait which is abandoned closes the connection too.
        self.posts.push(shard.control().await?);
        let limit = SILENCE_LIMIT.as_millis();
        let sql = format!(
            "SET idle_session_timeout = {limit}; SET LOCAL lock_timeout = {limit}; \
             SELECT pg_catalog.pg_advisory_lock({BARRIER_LOCK})"
        );
        Ok(self.post(self.posts.len() - 1)?.batch_execute(&sql).await?)
    }

    /// A router that died past its commit point has left the gate, but not finished.
    async fn finish_decided(&self, topology: &Topology, logins: &[Login]) -> Result<()> {
        let on_one_shard = async |shard: &Shard| {
            let post = self.post(shard.id.index())?;
            let found = Prepared::scan(post, topology, shard.id).await?;
            let decided = try_join_all(found.iter().map(|prepared| self.is_decided(topology, prepared))).await?;
            for (prepared, _) in found.iter().zip(decided).filter(|&(_, decided)| decided) {
                prepared.finish(Outcome::Commit, post, shard, logins).await?;
            }
            Ok(())
        };
        try_join_all(topology.shards.iter().map(|shard| on_one_shard(shard))).await.map(drop)
    }

    async fn is_decided(&self, topology: &Topology, prepared: &Prepared) -> Result<bool> {
        let coordinator = self.post(prepared.name.coordinator.index())?;
        let lookup = coordinator.prepare_cached("SELECT FROM shardwire.decisions WHERE id = $1").await?;
        let name = &prepared.name;
        Ok(coordinator.query_opt(&lookup, &[&name.id]).await?.is_some()
            && replicated::is_decided(topology.shard(name.coordinator)?, coordinator, &name.id).await?)
    }

    fn post(&self, position: usize) -> Result<&ClientWrapper> {
        let post = self.posts.get(position).map(|post| &**post);
        post.ok_or_else(|| Error::internal(format!("no gate is held on shard {position}")))
    }
}

impl Drop for CommitBarrier {
    /// Closing a connection frees its lock; returning it to the pool would not.
    fn drop(&mut self) {
        self.posts.drain(..).for_each(|post| drop(Object::take(post)));
    }
}
