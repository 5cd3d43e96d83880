//! The snapshots of a transaction under `REPEATABLE READ` or `SERIALIZABLE`, which are taken at its first statement.
//!
//! Taking them on all shards is always right. Only one is taken if transactions that start with this statement have
//! always stayed on its shard; should this one leave it after all, it fails with `40001`.

use std::sync::Arc;

use futures_util::future::join_all;

use super::Transaction;
use super::joining::is_connection_failure;
use crate::participant::Participant;
use crate::snapshot::{BeforeSnapshot, Isolation, Snapshot, Stamps, Window};
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::sqlstate;
use shardwire_cluster::connection::ReplyAction;
use shardwire_cluster::shard::{Health, Shard};

/// What is known of a statement that is about to run.
#[derive(Clone, Copy, Default)]
pub struct Upcoming {
    /// The shape of a statement whose keys chose its shards.
    pub shape: Option<u128>,
    /// It is the only statement of its transaction.
    pub is_alone: bool,
}

impl Transaction {
    #[inline]
    pub(super) fn isolation(&self) -> Isolation {
        self.snapshot.isolation.unwrap_or(self.client.settings_at_begin().isolation)
    }

    /// Whether statements must call [`Self::use_shards`].
    #[inline]
    pub fn keeps_snapshots(&self) -> bool {
        match self.isolation() {
            Isolation::ReadCommitted => false,
            Isolation::RepeatableRead => self.settings().wants_consistent_reads(),
            Isolation::Serializable => true,
        }
    }

    pub fn has_snapshots(&self) -> bool {
        !self.snapshot.taken.is_empty()
    }

    /// Whether the transaction began with `LOCK`, and has yet to take its snapshots.
    #[inline]
    pub fn owes_snapshots(&self) -> bool {
        self.snapshot.before == BeforeSnapshot::Ended && !self.has_snapshots()
    }

    /// Sees to it that a statement finds the transaction's snapshot on its shards, which are none if any will do.
    pub async fn use_shards(&mut self, needed: &ShardSet, statement: Upcoming) -> Result<()> {
        if !self.has_snapshots() {
            let shape = statement.shape.filter(|_| needed.len() == 1 && !statement.is_alone);
            self.snapshot.first_statement = shape;
            let stays = shape.is_some_and(|shape| self.snapshots.first_statements.stays_on_one_shard(shape));
            if (stays && self.can_restart()) || (statement.is_alone && needed.len() <= 1) {
                if !statement.is_alone {
                    self.restart_participants().await?;
                }
                self.snapshot.taken = needed.clone();
            } else {
                let shards = if statement.is_alone { needed.clone() } else { self.reachable_shards(needed) };
                self.snapshot.begin = statement.is_alone.then_some("BEGIN");
                self.take_snapshots(shards, needed, None).await?;
            }
        }
        self.snapshot.used.extend(needed.iter());
        match needed.iter().find(|&shard| !self.snapshot.taken.contains(shard)) {
            None => Ok(()),
            Some(shard) => Err(missing_snapshot(shard)),
        }
    }

    /// Has a lone read under `READ COMMITTED` run as a `REPEATABLE READ` transaction, which is the cheapest way to give
    /// all its steps one snapshot. Returns false, having undone that, if the schema has changed since it was planned.
    pub async fn read_alone(&mut self, sql: &str, types: &[u32], shards: &ShardSet) -> Result<bool> {
        self.snapshot.begin = Some("BEGIN ISOLATION LEVEL REPEATABLE READ");
        let stamps = self.take_snapshots(shards.clone(), shards, Some((sql, types))).await?;
        if self.is_schema_current(stamps.first()).await? {
            return Ok(true);
        }
        self.snapshot = Snapshot::default();
        self.restart_participants().await.map(|()| false)
    }

    /// Those that are up, and those that are `needed` or have joined.
    pub fn reachable_shards(&self, needed: &ShardSet) -> ShardSet {
        let is_up = |shard: &&Arc<Shard>| shard.health() == Health::Up && !shard.is_probe_overdue();
        let up = self.topology().shards.iter().filter(is_up).map(|shard| shard.id);
        up.chain(needed.iter()).chain(self.held().iter()).collect()
    }

    /// Whether the shards' transactions can be rolled back and begun again without the client noticing.
    pub(super) fn can_restart(&self) -> bool {
        self.participants.is_empty() || (self.participants.are_incidental() && self.client.unsure_settings.is_empty())
    }

    /// Shards that are not `needed` are left out if they fail. `locking` is a statement whose tables the first shard
    /// locks, so that no migration commits unnoticed after the stamps that are returned.
    pub(super) async fn take_snapshots(
        &mut self,
        mut shards: ShardSet,
        needed: &ShardSet,
        locking: Option<(&str, &[u32])>,
    ) -> Result<Vec<Stamps>> {
        let (manager, can_restart) = (Arc::clone(&self.snapshots), self.can_restart());
        let mut attempt = if can_restart { 0 } else { Window::LAST_ATTEMPT };
        let may_drop = |shard, error: &Error| can_restart && !needed.contains(shard) && is_connection_failure(error);
        loop {
            if can_restart {
                self.restart_participants().await?;
            }
            // All connections are taken before the window opens, so that commits never wait for a pool.
            for shard in shards.clone().iter() {
                match self.join_for(shard, Access::Read).await {
                    Ok(participant) => participant.keep_for_transaction(),
                    Err(error) if may_drop(shard, &error) && shards.len() > 1 => shards.remove(shard),
                    Err(error) => return Err(error),
                }
            }
            let opening = Window::open(&manager, &self.cluster, &shards, attempt);
            let window = self.cancel_handle().unless_cancelled(opening).await??;
            if let Some(((sql, types), first)) = locking.zip(self.participants.first_mut()) {
                first.lock_tables(sql, types);
            }
            self.participants.iter_mut().for_each(|participant| Stamps::ask(participant));
            let answers = join_all(self.participants.iter_mut().map(Stamps::read)).await;
            let (mut stamps, mut is_whole) = (Vec::new(), true);
            for (shard, answer) in self.held().iter().zip(answers) {
                match answer {
                    Ok(found) => stamps.push(found),
                    Err(error) if may_drop(shard, &error) && shards.len() > 1 => {
                        shards.remove(shard);
                        is_whole = false;
                    }
                    Err(error) => return Err(error),
                }
            }
            if is_whole && window.close(&stamps).await {
                self.participants.iter().for_each(|one| one.set_unused(!needed.contains(one.shard())));
                (self.snapshot.taken, self.seen) = (shards, Default::default());
                return Ok(stamps);
            }
            attempt += 1;
        }
    }

    pub(super) async fn restart_participants(&mut self) -> Result<()> {
        self.participants.roll_back().await;
        self.participants.stop_watching();
        self.participants.take_joined().into_iter().try_for_each(|one| self.participants.park_or_release(one))
    }

    /// Remembers whether a transaction that began with this statement needed one shard only.
    #[inline]
    pub(super) fn learn_from_first_statement(&mut self, has_committed: bool) {
        let stayed = self.snapshot.used.len() == 1;
        if let Some(shape) = self.snapshot.first_statement.take().filter(|_| has_committed || !stayed) {
            self.snapshots.first_statements.learn(shape, stayed);
        }
    }
}

impl Participant {
    /// Queues what takes the table locks of a statement without running it.
    pub(super) fn lock_tables(&mut self, sql: &str, types: &[u32]) {
        self.parse_unnamed(sql, types, None, ReplyAction::Swallow);
    }
}

pub(super) fn missing_snapshot(shard: ShardId) -> Error {
    Error::new(sqlstate::T_R_SERIALIZATION_FAILURE, "could not serialize access to a further shard")
        .with_detail(format!(
            "The transaction has no snapshot of shard {shard}. Either that was down when the transaction began, or \
             transactions with this first statement had always stayed on one shard."
        ))
        .with_hint("The transaction might succeed if retried.")
}
