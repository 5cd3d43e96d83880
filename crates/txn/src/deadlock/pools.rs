//! Finds out why the connections of a pool with a long queue do not come back, so that the pool can make room.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;

use super::Deadlocks;
use super::locks::{LockWaits, ask};
use shardwire_base::error::Result;
use shardwire_cluster::database::Database;
use shardwire_cluster::pool::{Backend, Holdups, Pool};
use shardwire_cluster::shard::Shard;

/// While all waits for locks are shorter, the locks change hands quickly, and more connections would only join their
/// queues.
const LONG_LOCK_WAIT: Duration = Duration::from_millis(200);

/// How many more connections a server takes before four fifths of them are in use. The rest are left for transactions
/// that hold locks, for the routers' own queries and for operators.
const ROOM: &str = "SELECT greatest(current_setting('max_connections')::int8 * 4 / 5 - count(datid), 0) \
    FROM pg_catalog.pg_stat_activity";

impl Deadlocks {
    /// Tends all pools of the database, and relieves those that need it. `unread` gives the connections of the clients
    /// that do not read their results. Returns whether that served a waiting client.
    pub async fn relieve_pools(&self, database: &Database, unread: impl FnOnce() -> Vec<Backend>) -> bool {
        let topology = database.topology();
        let pools_of = |shard: &Shard| shard.pools.all().into_iter().map(|(_, pool)| pool);
        let mut crowded: Vec<(&Arc<Shard>, Vec<Arc<Pool>>)> =
            topology.shards.iter().map(|shard| (shard, pools_of(shard).filter(Pool::tend).collect())).collect();
        crowded.retain(|(_, pools)| !pools.is_empty());
        if crowded.is_empty() {
            return false;
        }
        let rooms = join_all(crowded.iter().map(|(shard, _)| ask(shard, room(shard)))).await;
        let locks = LockWaits::read(&topology).await;
        let mut holdups = Holdups::default();
        if locks.waits.iter().any(|wait| wait.age >= LONG_LOCK_WAIT) {
            holdups.blocked.extend(locks.waits.iter().flat_map(|wait| self.backends(locks.transaction(wait.waiter))));
        }
        holdups.awaited.extend(locks.waits.iter().flat_map(|wait| &wait.blockers));
        holdups.unread.extend(unread());
        let all_pools = topology.shards.iter().flat_map(|shard| pools_of(shard));
        holdups.queued.extend(all_pools.flat_map(|pool| pool.held_by_waiters()));

        let (most, mut served) = (database.config().pool_overflow, false);
        for ((_, pools), room) in crowded.iter().zip(rooms) {
            let room = room.unwrap_or(0) / pools.len();
            pools.iter().for_each(|pool| served |= pool.relieve(&holdups, most, room));
        }
        served
    }

    /// The connections of the transaction that began on this one, if that is a client of this router.
    fn backends(&self, first: Backend) -> Vec<Backend> {
        self.watched.lock().get(&first).map_or(vec![first], |watched| watched.cancel.backends())
    }
}

async fn room(shard: &Shard) -> Result<usize> {
    let control = shard.control().await?;
    let room: i64 = control.query_one(&control.prepare_cached(ROOM).await?, &[]).await?.try_get(0)?;
    Ok(room.try_into().unwrap_or(0))
}
