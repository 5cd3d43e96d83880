//! Runs one read on standbys, which take their primaries' places among the participants for that statement only.
//!
//! A read uses standbys for all its shards or for none. So it never holds a lock on a primary while it waits on a
//! standby, which no deadlock detector could see.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use tokio::time::timeout;

use super::Transaction;
use crate::block::BlockState;
use crate::clock::Clock;
use crate::participant::Participant;
use crate::snapshot::{Isolation, Snapshot, Stamps, Window};
use crate::timeouts::in_time;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardSet;
use shardwire_base::sqlstate;
use shardwire_cluster::shard::{Shard, Standby, StandbyTurn};

/// How long a standby gets to end the read's transaction, before its connection is closed instead.
const END_LIMIT: Duration = Duration::from_millis(200);

/// The standbys that were picked for one read. [`Transaction::leave_standbys`] must end it.
pub struct StandbyRead {
    shape: u128,
    shards: ShardSet,
    standbys: Vec<(Arc<Shard>, Arc<Standby>)>,
    turns: Vec<StandbyTurn>,
}

impl StandbyRead {
    /// Keeps statements like this one on the primaries for a while.
    pub fn avoid(&self) {
        self.standbys.iter().for_each(|(shard, _)| shard.standbys.avoid(self.shape));
    }
}

impl Transaction {
    /// Whether the next statement may go to standbys, if it only reads. It must not depend on earlier statements'
    /// connections, so that the primary can run it instead at any point.
    #[inline]
    pub fn may_use_standbys(&self) -> bool {
        self.database().has_standbys()
            && self.settings().replica_reads.unwrap_or_else(|| self.database().config().replica_reads)
            && self.participants.is_empty()
            && !self.participants.has_parked()
            && !self.client.has_private_catalog()
            && matches!(self.block.state, BlockState::None | BlockState::Explicit)
            && self.isolation() == Isolation::ReadCommitted
    }

    /// `None` if a shard has no usable standby, or the primaries have less to do.
    pub fn pick_standbys(&self, shards: &ShardSet, shape: u128) -> Option<StandbyRead> {
        // Only a primary can wait for the commits that the transaction has seen on other shards.
        if shards.is_empty() || !self.may_use_standbys() || !self.seen.is_only_on(shards, self.topology().shards.len())
        {
            return None;
        }
        let (mut read, mut excess) =
            (StandbyRead { shape, shards: shards.clone(), standbys: Vec::new(), turns: Vec::new() }, 0);
        // All shards are asked, since that also starts the watch on their standbys.
        for shard in shards.iter().filter_map(|id| self.topology().shard(id).ok()) {
            if let Some((turn, more)) = shard.pick_standby(self.login(), shape) {
                read.standbys.push((Arc::clone(shard), Arc::clone(turn.standby())));
                read.turns.push(turn);
                excess += more;
            }
        }
        (read.standbys.len() == shards.len() && excess <= 0).then_some(read)
    }

    /// Joins the standbys, once they have all that their primaries show. `locking` is a statement whose plan must be
    /// checked against the schema.
    pub async fn join_standbys(&mut self, read: &StandbyRead, locking: Option<(&str, &[u32])>) -> Result<()> {
        let (manager, cancel) = (Arc::clone(&self.snapshots), self.cancel_handle().clone());
        cancel.check()?;
        self.snapshot.is_on_standbys = true;
        let joining = async {
            if manager.router_barrier.has_commits() {
                manager.router_barrier.await_commits(&read.shards).await;
            }
            if let [(shard, standby)] = &read.standbys[..] {
                standby.catch_up(Instant::now()).await?;
                self.join_standby(shard, standby).await?;
                return Ok(true);
            }
            for (shard, standby) in &read.standbys {
                self.join_standby(shard, standby).await?;
            }
            self.take_standby_snapshots(read).await
        };
        let mut is_sound = cancel.unless_cancelled(joining).await??;
        if let Some(((sql, types), shard)) = locking.zip(read.shards.iter().next()).filter(|_| is_sound) {
            is_sound = self.lock_schema(sql, types, shard).await?;
        }
        if is_sound { Ok(()) } else { Err(Error::new(sqlstate::T_R_SERIALIZATION_FAILURE, "a commit came between")) }
    }

    async fn join_standby(&mut self, shard: &Shard, standby: &Standby) -> Result<()> {
        let (settings, size) = (Arc::clone(self.settings()), self.database().config().pool_size);
        let lease =
            standby.lease(shard, self.login(), size, settings.fingerprint, |connection| settings.suit(connection));
        let lease = timeout(self.database().server().pool_timeout, lease).await;
        let lease = lease.map_err(|_| Error::new(sqlstate::TOO_MANY_CONNECTIONS, "no connection came free"))??;
        let mut participant = Participant::new(lease, self.cancel_handle());
        if participant.applied != Some(settings.fingerprint) {
            Box::pin(participant.adopt(&settings)).await?;
        }
        participant.translate_by(self.catalog());
        self.participants.insert(participant);
        Ok(())
    }

    /// Returns whether the snapshots agree. No commit over several shards becomes visible in the window, so standbys
    /// that catch up inside it have each such commit wholly or not at all.
    async fn take_standby_snapshots(&mut self, read: &StandbyRead) -> Result<bool> {
        let manager = Arc::clone(&self.snapshots);
        let window = Window::open(&manager, &self.cluster, &read.shards, 0).await?;
        let (opened, needs_stamps) = (Instant::now(), window.needs_stamps());
        let mut snapshots = Vec::new();
        for (participant, (shard, standby)) in self.participants.iter_mut().zip(&read.standbys) {
            snapshots.push(async move {
                standby.catch_up(opened).await?;
                participant.begin("BEGIN ISOLATION LEVEL REPEATABLE READ");
                participant.run("SELECT");
                participant.settle().await?;
                // Commit stamps are not replicated.
                if needs_stamps { in_time(Stamps::of(shard)).await.map(Some) } else { Ok(None) }
            });
        }
        let stamps: Vec<Stamps> = try_join_all(snapshots).await?.into_iter().flatten().collect();
        self.snapshot.taken = read.shards.clone();
        Ok(window.close(&stamps).await)
    }

    /// Gives the connections back. If the read has succeeded so far, this waits until its answer may be used.
    pub async fn leave_standbys(&mut self, mut read: StandbyRead, outcome: Result<()>) -> Result<()> {
        let finished = Instant::now();
        if self.participants.iter().any(|participant| !participant.is_idle()) {
            _ = timeout(END_LIMIT, self.participants.roll_back()).await;
        }
        self.participants.release();
        read.turns.clear();
        self.snapshot = Snapshot { isolation: self.snapshot.isolation, ..Snapshot::default() };
        self.client.clock = Clock::default();

        let confirmed = async {
            outcome?;
            let confirmations = read.standbys.iter().map(|(_, standby)| standby.confirm(finished));
            self.cancel_handle().unless_cancelled(try_join_all(confirmations.collect::<Vec<_>>())).await?.map(drop)
        };
        let confirmed: Result<()> = confirmed.await;
        for (shard, _) in &read.standbys {
            let counter = if confirmed.is_ok() { &shard.standbys.reads } else { &shard.standbys.fallbacks };
            counter.add(1);
        }
        if confirmed.is_ok() {
            self.seen.note_standbys(&read.shards);
            self.client.has_run_query = true;
        }
        confirmed
    }
}
