//! Takes connections for a transaction: in shard order, and with a limit on every wait.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::{join_all, try_join_all};
use tokio::time::{sleep, timeout};

use super::block::Step;
use super::{Block, Isolation, Transaction, pins};
use crate::commit::decision::SILENCE_LIMIT;
use crate::participant::{Participant, PinLevel};
use crate::settings::{self, CONSISTENT_READS, Settings};
use crate::{deadlock, snapshot};
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::sqlstate;
use shardwire_base::wire::backend::Status;
use shardwire_cluster::database::Shard;
use shardwire_cluster::pool::{Lane, Lease, Pool};

/// How long commits are held up for snapshots that do not come, before they are let through for as long.
const SNAPSHOT_PATIENCE: Duration = Duration::from_millis(500);

/// Which settings a connection is given when it is taken.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SettingsSync {
    Current,
    /// Those under which it begins in the transaction's modes. It has to catch up afterwards.
    ToBegin,
    Any,
}

impl Transaction {
    /// Readies these shards for the router's own requests. Writing opens a block, so that all of it commits or none.
    pub async fn join(&mut self, shards: &ShardSet, access: Access) -> Result<()> {
        for shard in shards.iter() {
            let participant = self.join_one(shard, access).await?;
            participant.pin_level = participant.pin_level.max(PinLevel::Transaction);
            if access == Access::Write && participant.status() == Status::Idle {
                participant.begin("BEGIN");
            }
        }
        Ok(())
    }

    /// Takes these shards with no transaction open on them, for `VACUUM` and its kin. Use simple queries on them.
    pub async fn join_outside(&mut self, shards: &ShardSet) -> Result<()> {
        if self.in_block() || self.participants.iter().any(|participant| !participant.is_idle()) {
            return Err(Error::new(
                sqlstate::ACTIVE_SQL_TRANSACTION,
                "this statement cannot run inside a transaction block",
            ));
        }
        for shard in shards.iter() {
            if let Err(at) = self.position(shard) {
                let participant = self.take_participant(shard, Lane::Main, SettingsSync::Current).await?;
                self.participants.insert(at, participant);
            }
        }
        Ok(())
    }

    /// Readies one shard. Outside a block no `BEGIN` is sent, so a lone statement commits with its own Sync.
    #[inline]
    pub async fn join_one(&mut self, shard: ShardId, access: Access) -> Result<&mut Participant> {
        self.cancel.check()?;
        if self.participants.is_empty()
            && matches!(self.block, Block::Explicit | Block::Implicit)
            && self.wants_snapshot()
        {
            Box::pin(self.join_with_snapshot()).await?;
        }
        let at = match self.position(shard) {
            Ok(at) => at,
            Err(at) => {
                let mut participant = self.take_participant(shard, Lane::Main, SettingsSync::ToBegin).await?;
                self.introduce(&mut participant, None);
                self.participants.insert(at, participant);
                at
            }
        };
        let catalog = self.view.private_catalog.as_ref().map_or(&self.shared_catalog, |(catalog, _)| catalog);
        let participant = &mut self.participants[at];
        participant.translate_by(catalog);
        participant.catch_up(&self.view.effective);
        self.sequence_affinity.prepare(participant);
        participant.may_have_written |= access == Access::Write;
        Ok(participant)
    }

    /// Readies a shard for a statement that any can answer, passing over those that are down.
    pub async fn join_any(&mut self, access: Access) -> Result<ShardId> {
        let mut attempts = self.topology.shards.len();
        loop {
            let shard = self.any_shard();
            attempts = attempts.saturating_sub(1);
            match self.join_one(shard, access).await.map(|_| shard) {
                Err(error) if attempts > 0 && self.participants.is_empty() && is_connection_failure(&error) => {}
                joined => return joined,
            }
        }
    }

    /// A shard that is held already, or else a random one among those that can serve soonest.
    pub fn any_shard(&self) -> ShardId {
        if let Some(participant) = self
            .pinned
            .iter()
            .chain(&self.participants)
            .min_by_key(|participant| (!self.holds(participant), participant.shard))
        {
            return participant.shard;
        }
        let (shards, size) = (&self.topology.shards, self.database.config().pool_size);
        let from_random = shards.iter().cycle().skip(rand::random_range(0..shards.len().max(1))).take(shards.len());
        let delay = |shard: &&Arc<Shard>| {
            let pool = shard.pools.get(self.login(), Lane::Main);
            (shard.is_doubtful() || pool.is_unreachable(), pool.is_exhausted(size))
        };
        let mut candidates = from_random.clone();
        let best = candidates.find(|shard| delay(shard) == (false, false)).or_else(|| from_random.min_by_key(delay));
        best.map_or(ShardId::HOME, |shard| shard.id)
    }

    fn holds(&self, participant: &Participant) -> bool {
        self.position(participant.shard).is_ok()
    }

    pub(super) fn position(&self, shard: ShardId) -> Result<usize, usize> {
        self.participants.binary_search_by_key(&shard, |participant| participant.shard)
    }

    pub(super) fn pool(&self, shard: ShardId, lane: Lane) -> Result<(&Shard, Arc<Pool>)> {
        let known = self.topology.shards.get(shard.index());
        let shard = known.ok_or_else(|| Error::internal(format!("there is no shard {shard}")))?;
        Ok((shard, shard.pools.get(self.login(), lane)))
    }

    /// A change of the default modes holds only from the next transaction on.
    fn settings_for(&self, outfit: SettingsSync) -> &Settings {
        let (now, before) = (&self.view.effective, &self.committed.effective);
        let is_current =
            now.fingerprint == before.fingerprint || outfit != SettingsSync::ToBegin || now.begins_like(before);
        if is_current { now } else { before }
    }

    /// A connection with no transaction.
    pub(super) async fn take_participant(
        &mut self,
        shard: ShardId,
        lane: Lane,
        outfit: SettingsSync,
    ) -> Result<Participant> {
        let settings = self.settings_for(outfit).fingerprint;
        let mut participant = match self.pinned.iter().position(|participant| participant.shard == shard) {
            Some(at) => {
                let mut participant = self.pinned.swap_remove(at);
                if !participant.is_silent() {
                    return Err(pins::lost(&format!("{} closed it", participant.shard_name())));
                }
                participant
            }
            None => {
                let lease = match self.pool(shard, lane)?.1.take_idle(settings, self.sequence_affinity.wanted()) {
                    Some(lease) => lease,
                    None => Box::pin(self.wait_for_lease(shard, lane)).await?,
                };
                Participant::new(lease, &self.cancel)
            }
        };
        if participant.applied != Some(settings)
            && outfit != SettingsSync::Any
            && let Err(error) = Box::pin(participant.adopt(self.settings_for(outfit))).await
        {
            self.put_away(participant)?;
            return Err(error);
        }
        participant.translate_by(self.catalog());
        Ok(participant)
    }

    async fn wait_for_lease(&self, shard: ShardId, lane: Lane) -> Result<Lease> {
        let (shard, pool) = self.pool(shard, lane)?;
        let size = if lane == Lane::Main { self.database.config().pool_size } else { 1 };
        let limit = self.database.server().pool_timeout;
        self.cancel.unless_cancelled(timeout(limit, pool.lease(size, shard, self.login()))).await?.map_err(|_| {
            let message = format!("no connection to {shard} came free within {} ms", limit.as_millis());
            Error::new(sqlstate::TOO_MANY_CONNECTIONS, message)
                .with_hint("Shorten transactions, or raise pool_size or pool_timeout_ms.")
        })?
    }

    /// Queues what a new participant has missed. `begin` stands in for the client's `BEGIN`, where there is none.
    pub(super) fn introduce(&mut self, participant: &mut Participant, begin: Option<&str>) {
        let (opening, savepoints) = self.prologue.split_at(self.first_savepoint());
        match (opening.first(), begin.or(self.in_block().then_some("BEGIN"))) {
            (Some(Step::Begin(_)), _) | (_, None) => {}
            (_, Some(begin)) => participant.begin(begin),
        }
        opening.iter().for_each(|step| step.replay(participant));
        // A pinned connection holds locks too, so it counts as the first.
        if let Some(first) = self.pinned.first().or(self.participants.first()) {
            // Before the savepoints, so that no rollback to one of them drops the tag.
            let (_, tag) = self.watch.get_or_insert_with(|| {
                let watch = self.deadlocks.watch(first.shard, first.pid(), self.cancel.clone());
                (watch, deadlock::tag(first.shard, first.pid()))
            });
            participant.run(tag);
        }
        savepoints.iter().for_each(|step| step.replay(participant));
    }

    pub fn wants_consistent_reads(&self) -> bool {
        self.settings().get(CONSISTENT_READS).and_then(settings::boolean) == Some(true)
    }

    fn wants_snapshot(&self) -> bool {
        let by_default = || Isolation::named(self.committed.effective.default_isolation());
        self.wants_consistent_reads() && self.isolation.unwrap_or_else(by_default) == Isolation::PerTransaction
    }

    /// Readies a read over several shards that must see each transaction wholly or not at all.
    pub async fn join_consistently(&mut self) -> Result<()> {
        if self.has_snapshot {
            return Ok(());
        }
        if !self.participants.is_empty() || (self.block == Block::Explicit && !self.wants_snapshot()) {
            return Err(snapshot::needs_repeatable_read());
        }
        self.join_with_snapshot().await
    }

    /// Every connection is taken before commits are held up, so that they never wait on a pool.
    async fn join_with_snapshot(&mut self) -> Result<()> {
        for shard in ShardSet::all(self.topology.shards.len()).iter() {
            let participant = self.take_participant(shard, Lane::Main, SettingsSync::ToBegin).await?;
            self.participants.push(participant);
        }
        let begin = match Isolation::named(self.committed.effective.default_isolation()) {
            Isolation::PerStatement => "BEGIN ISOLATION LEVEL REPEATABLE READ",
            Isolation::PerTransaction => "BEGIN",
        };
        let deadline = Instant::now() + SILENCE_LIMIT;
        loop {
            let gate = snapshot::CommitBarrier::close(&self.database).await?;
            for mut participant in std::mem::take(&mut self.participants) {
                self.introduce(&mut participant, Some(begin));
                participant.pin_level = participant.pin_level.max(PinLevel::Transaction);
                participant.run("SELECT 1");
                self.participants.push(participant);
            }
            let snapshots = try_join_all(self.participants.iter_mut().map(|participant| participant.settle()));
            if let Ok(taken) = timeout(SNAPSHOT_PATIENCE, snapshots).await {
                taken?;
                self.has_snapshot = true;
                return gate.open().await;
            }
            // A DEFERRABLE snapshot waits for serializable writers to end, and their commits may wait at the gate.
            gate.open().await?;
            join_all(self.participants.iter_mut().map(Participant::roll_back)).await;
            if Instant::now() >= deadline {
                return Err(snapshot::timed_out());
            }
            self.cancel.unless_cancelled(sleep(SNAPSHOT_PATIENCE)).await?;
        }
    }
}

/// Whether the shard, not the statement, was at fault.
pub(super) fn is_connection_failure(error: &Error) -> bool {
    matches!(
        &*error.code(),
        sqlstate::SQLCLIENT_UNABLE_TO_ESTABLISH_SQLCONNECTION
            | sqlstate::CONNECTION_FAILURE
            | sqlstate::ADMIN_SHUTDOWN
            | sqlstate::CRASH_SHUTDOWN
            | sqlstate::CANNOT_CONNECT_NOW
    ) && !error.is_fatal()
}
