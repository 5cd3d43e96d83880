//! Keeps all routers' commits over several shards from becoming visible while snapshots are taken.
//!
//! Such a commit holds a shared advisory lock on its coordinator, from its commit point until every shard has
//! committed. While that lock is held exclusively on all shards, no commit is half done. One task of a router takes the
//! locks for all the readers that are waiting, so readers share the barrier.

use std::sync::Arc;
use std::time::Duration;

use deadpool_postgres::{ClientWrapper, Object};
use futures_util::future::{join_all, try_join_all};
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};
use tokio::time::timeout;
use tokio_postgres::SimpleQueryMessage;

use super::{SnapshotManager, random_id};
use crate::decision::Decision;
use crate::recovery::{PreparedPart, replicated};
use crate::timeouts::{SILENCE_LIMIT, in_time};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::sqlstate;
use shardwire_cluster::config::Login;
use shardwire_cluster::database::Database;
use shardwire_cluster::shard::{Health, Shard};
use shardwire_cluster::store::AdvisoryLock;
use shardwire_cluster::topology::Topology;

/// The key of the advisory lock.
pub const BARRIER_LOCK: i64 = i64::from_be_bytes(*b"shardwir");
/// How long one closing waits for the commits in progress on a shard, while it holds up those on the others.
const LOCK_PATIENCE: Duration = Duration::from_millis(500);

/// The key that a commit over three or more shards locks on each prepared shard. A reader who cannot reach the
/// coordinator, and so cannot hold the commit up there, locks this instead.
pub fn wide_commit_lock(coordinator: ShardId) -> [i32; 2] {
    [AdvisoryLock::CLASS, -1 - i32::from(coordinator.0)]
}

#[derive(Default)]
pub struct ShardBarrier(Mutex<Waiting>);

#[derive(Default)]
struct Waiting {
    readers: Vec<Reader>,
    is_served: bool,
}

struct Reader {
    lease: Duration,
    grant: oneshot::Sender<Grant>,
}

/// While this lives, snapshots of `shards` agree. That is certain only once [`Self::release`] has said so.
pub struct Grant {
    pub shards: Arc<ShardSet>,
    /// The barrier opens when all of these are dropped.
    in_use: watch::Receiver<()>,
    was_held: watch::Receiver<Option<bool>>,
}

/// The connections that hold the lock, in shard order.
pub struct ClosedBarrier(Vec<Locked>);

struct Locked {
    shard: ShardId,
    /// `None` once the lock is released.
    connection: Option<Object>,
}

impl Grant {
    /// Whether the barrier stayed closed until now.
    pub async fn release(self) -> bool {
        let Self { in_use, mut was_held, .. } = self;
        let is_in_time = in_use.has_changed().is_ok();
        drop(in_use);
        is_in_time && was_held.wait_for(Option::is_some).await.is_ok_and(|was_held| *was_held == Some(true))
    }
}

impl ShardBarrier {
    /// Waits until the barrier is closed. It then stays so for `lease` at least.
    pub async fn close(manager: &Arc<SnapshotManager>, database: &Arc<Database>, lease: Duration) -> Result<Grant> {
        let (grant, granted) = oneshot::channel();
        let is_served = {
            let mut waiting = manager.shard_barrier.0.lock();
            waiting.readers.push(Reader { lease, grant });
            std::mem::replace(&mut waiting.is_served, true)
        };
        if !is_served {
            tokio::spawn(serve(Arc::clone(manager), Arc::clone(database)));
        }
        granted.await.map_err(|_| Error::internal("the commit barrier stopped"))
    }

    fn has_readers(&self) -> bool {
        let mut waiting = self.0.lock();
        waiting.readers.retain(|reader| !reader.grant.is_closed());
        waiting.is_served = !waiting.readers.is_empty();
        waiting.is_served
    }
}

async fn serve(manager: Arc<SnapshotManager>, database: Arc<Database>) {
    while manager.shard_barrier.has_readers() {
        let (topology, router_id) = (database.topology(), manager.router_id());
        let closed = ClosedBarrier::on_reachable(&topology).await;
        let stamps = closed.settle(&topology, &database.config().logins, router_id).await;
        let shards = Arc::new(stamps.iter().map(|&(shard, _)| shard).collect());

        let ((users, in_use), (report, was_held)) = (watch::channel(()), watch::channel(None));
        let readers = std::mem::take(&mut manager.shard_barrier.0.lock().readers);
        let lease = readers.iter().map(|reader| reader.lease).max().unwrap_or_default();
        for reader in readers {
            _ = reader.grant.send(Grant {
                shards: Arc::clone(&shards),
                in_use: in_use.clone(),
                was_held: was_held.clone(),
            });
        }
        drop(in_use);
        _ = timeout(lease, users.closed()).await;
        drop(users);

        let is_intact = closed.open().await.is_ok();
        if is_intact {
            manager.stamps.settle((topology.map.epoch, router_id), stamps);
        }
        report.send_replace(Some(is_intact));
    }
}

impl ClosedBarrier {
    /// Fails unless every shard is locked, and no commit is half done on any.
    pub async fn on_all(topology: &Topology, logins: &[Login]) -> Result<Self> {
        let closed = Self::on_reachable(topology).await;
        let settled = closed.settle(topology, logins, 0).await;
        match topology.shards.iter().find(|shard| settled.iter().all(|&(id, _)| id != shard.id)) {
            None => Ok(closed),
            Some(shard) => Err(Error::new(sqlstate::LOCK_NOT_AVAILABLE, format!("cannot hold up commits on {shard}"))
                .with_hint("It does not answer, or a commit over several shards is stuck there. Try again.")),
        }
    }

    /// Routers queue on the first shard, so that they cannot deadlock on the others, which are locked all at once.
    async fn on_reachable(topology: &Topology) -> Self {
        let mut shards =
            topology.shards.iter().filter(|shard| shard.health() == Health::Up && !shard.is_probe_overdue());
        let mut locked = Vec::new();
        for shard in shards.by_ref() {
            locked.extend(Locked::take(shard, 4 * LOCK_PATIENCE).await);
            if !locked.is_empty() {
                break;
            }
        }
        locked.extend(join_all(shards.map(|shard| Locked::take(shard, LOCK_PATIENCE))).await.into_iter().flatten());
        Self(locked)
    }

    /// Returns the commit stamps of the shards on which no commit is half done.
    async fn settle(&self, topology: &Topology, logins: &[Login], router_id: u64) -> Vec<(ShardId, i64)> {
        let unlocked = topology.shards.iter().filter(|shard| self.connection(shard.id).is_none());
        let keys = unlocked.map(|shard| wide_commit_lock(shard.id));
        let stand_ins: String = keys.map(|[class, key]| format!("SELECT pg_advisory_lock({class}, {key});")).collect();
        // A stamp changes only for a new committer, so another router must not stay the last one.
        let sql = format!(
            "SET LOCAL lock_timeout = 50; {stand_ins} \
             SELECT setval('shardwire.last_committer', 0) \
               WHERE pg_sequence_last_value('shardwire.last_committer') NOT IN (0, {router_id}); \
             SELECT coalesce(pg_sequence_last_value('shardwire.commit_stamp'), setval('shardwire.commit_stamp', {}))",
            random_id()
        );
        let on_one_shard = async |locked: &Locked| {
            let Some(connection) = self.connection(locked.shard) else { return Ok(None) };
            self.finish_decided(topology, logins, topology.shard(locked.shard)?, connection).await?;
            let replies = connection.simple_query(&sql).await?;
            let stamp = replies.iter().rev().find_map(|reply| match reply {
                SimpleQueryMessage::Row(row) => row.get(0)?.parse().ok(),
                _ => None,
            });
            Ok(stamp.map(|stamp| (locked.shard, stamp)))
        };
        let stamps = join_all(self.0.iter().map(|locked| in_time(on_one_shard(locked)))).await;
        stamps.into_iter().flatten().flatten().collect()
    }

    /// Commits the prepared parts of transactions that are already decided. A router that died after its commit point
    /// no longer holds the lock, but its commit may still be half done.
    async fn finish_decided(
        &self,
        topology: &Topology,
        logins: &[Login],
        shard: &Shard,
        connection: &ClientWrapper,
    ) -> Result<()> {
        let found = PreparedPart::scan(connection, topology, shard.id).await?;
        let decided = try_join_all(found.iter().map(|prepared| self.is_decided(topology, prepared))).await?;
        for (prepared, _) in found.iter().zip(decided).filter(|&(_, decided)| decided) {
            prepared.finish(Decision::Commit, connection, shard, logins).await?;
        }
        Ok(())
    }

    async fn is_decided(&self, topology: &Topology, prepared: &PreparedPart) -> Result<bool> {
        let name = &prepared.name;
        let Some(coordinator) = self.connection(name.coordinator) else { return Ok(false) };
        let lookup = coordinator.prepare_cached("SELECT FROM shardwire.decisions WHERE id = $1").await?;
        Ok(coordinator.query_opt(&lookup, &[&name.id]).await?.is_some()
            && replicated::is_decided(topology.shard(name.coordinator)?, coordinator, &name.id).await?)
    }

    pub fn connection(&self, shard: ShardId) -> Option<&ClientWrapper> {
        let at = self.0.binary_search_by_key(&shard, |locked| locked.shard).ok()?;
        self.0[at].connection.as_deref()
    }

    /// Fails if a shard has dropped the lock meanwhile, in which case the snapshots may disagree.
    pub async fn open(self) -> Result<()> {
        join_all(self.0.into_iter().map(|locked| in_time(locked.release()))).await.into_iter().collect()
    }
}

impl Locked {
    async fn take(shard: &Shard, patience: Duration) -> Option<Self> {
        let sql = format!(
            "SET idle_session_timeout = {}; SET LOCAL lock_timeout = {}; SELECT pg_advisory_lock({BARRIER_LOCK})",
            SILENCE_LIMIT.as_millis(),
            patience.as_millis()
        );
        let taking = async {
            shard.migrate().await?;
            // The connection is stored before the lock is requested, so that `Drop` closes it if the wait is abandoned.
            let mut locked = Self { shard: shard.id, connection: None };
            locked.connection.insert(shard.control().await?).batch_execute(&sql).await?;
            Ok(locked)
        };
        in_time(taking).await.inspect_err(|error| tracing::debug!(%error, "cannot close the commit barrier")).ok()
    }

    async fn release(mut self) -> Result<()> {
        if let Some(connection) = &self.connection {
            connection.batch_execute("SELECT pg_advisory_unlock_all(); SET idle_session_timeout = 0").await?;
        }
        self.connection = None;
        Ok(())
    }
}

impl Drop for Locked {
    /// Closing a connection frees its lock; returning it to the pool would not.
    fn drop(&mut self) {
        drop(self.connection.take().map(Object::take));
    }
}
