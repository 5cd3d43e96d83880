//! Lets `currval` and `lastval` give the client's own last value, and never another client's or an outdated one.
//!
//! A connection remembers the values that were drawn on it, and carries the mark of the transaction that drew them.
//! Before a statement uses a sequence there, the values are discarded unless the mark is that of the client's last draw.

use super::Transaction;
use crate::participant::Participant;
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::sqlstate;
use shardwire_catalog::Effects;
use shardwire_cluster::connection::Drawn;

pub(super) struct SequenceAffinity {
    /// What the connections of the last draw were marked with. It starts at random, so clients differ.
    mark: u64,
    last: Last,
    /// The client has called `currval` or `lastval`, so it is worth looking for its connection.
    has_recalled: bool,
    /// Some of the client's values were on a connection that it no longer has.
    has_lost: bool,
    statement: Use,
    /// Where this transaction last drew for a sharded table.
    latest_sharded: Option<ShardId>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Last {
    Never,
    On(ShardId),
    OnSeveral,
}

/// What the running statement may do with sequences.
#[derive(Clone, Copy, Default)]
struct Use {
    sequence_affinity: bool,
    recalls: bool,
    is_sharded: bool,
    /// Discarding would throw away the values that a sequence with `CACHE` has reserved, and nobody reads them back.
    keeps_caches: bool,
}

impl SequenceAffinity {
    pub fn new() -> Self {
        Self {
            mark: rand::random(),
            last: Last::Never,
            has_recalled: false,
            has_lost: false,
            statement: Use::default(),
            latest_sharded: None,
        }
    }

    /// The mark of the connection that would serve the client best.
    pub fn wanted(&self) -> Option<u64> {
        (self.has_recalled || self.statement.sequence_affinity).then_some(self.mark)
    }

    #[inline]
    pub fn end_statement(&mut self) {
        self.statement = Use::default();
    }

    /// Readies a connection for the running statement. This adds no round trip.
    #[inline]
    pub fn prepare(&mut self, participant: &mut Participant) {
        let Use { sequence_affinity, recalls, is_sharded, keeps_caches } = self.statement;
        if !sequence_affinity && !recalls {
            return;
        }
        if participant.drawn != Drawn::By(self.mark) {
            self.has_lost |= self.last != Last::Never || participant.drew;
            if recalls || (participant.drawn != Drawn::Nothing && !keeps_caches) {
                participant.discard_sequences();
            }
            if sequence_affinity {
                participant.drawn =
                    if participant.drawn == Drawn::Nothing { Drawn::By(self.mark) } else { Drawn::Unknown };
            }
        }
        participant.drew |= sequence_affinity;
        if sequence_affinity && is_sharded {
            self.latest_sharded = Some(participant.shard);
        }
    }

    /// At the end of a transaction.
    #[inline]
    pub fn note(&mut self, participants: &mut [Participant]) {
        let earlier = Drawn::By(self.mark);
        (self.statement, self.latest_sharded) = (Use::default(), None);
        for (at, participant) in participants.iter_mut().filter(|participant| participant.drew).enumerate() {
            (self.mark, self.last) = match at {
                0 => (self.mark.wrapping_add(1), Last::On(participant.shard)),
                _ => (self.mark, Last::OnSeveral),
            };
            if participant.drawn == earlier {
                participant.drawn = Drawn::By(self.mark);
            }
        }
    }

    /// Postgres says that the session has drawn nothing, which may hold only for the connection.
    pub fn explain(&self, error: Error) -> Error {
        let is_of_recall = || matches!(error.field(b'R').as_deref(), Some("currval_oid" | "lastval"));
        if self.has_lost && error.code() == sqlstate::OBJECT_NOT_IN_PREREQUISITE_STATE && is_of_recall() {
            out_of_reach()
        } else {
            error
        }
    }
}

fn out_of_reach() -> Error {
    Error::refused(
        "currval and lastval cannot reach the connection that drew the value",
        "Read the value with RETURNING, or call them in the transaction that drew it, on the same shard.",
    )
}

impl Transaction {
    /// For `DISCARD`.
    pub fn forget_draws(&mut self) {
        self.sequence_affinity = SequenceAffinity::new();
        self.participants.iter_mut().for_each(|participant| participant.drew = false);
    }

    /// Says what the statement that is about to join its shards may do with sequences.
    #[inline]
    pub fn expect_draws(&mut self, effects: &Effects, is_sharded: bool) {
        let Effects { sequence_affinity, recalls, .. } = *effects;
        if recalls {
            self.sequence_affinity.has_recalled = true;
            self.topology.shards.iter().for_each(|shard| shard.pools.note_recall());
        }
        let is_recalled = || self.topology.shards.iter().any(|shard| shard.pools.has_recalls());
        let keeps_caches = sequence_affinity && self.catalog().has_cached_sequences && !is_recalled();
        self.sequence_affinity.statement = Use { sequence_affinity, recalls, is_sharded, keeps_caches };
    }

    /// Joins `shard`, or else that of the last draw, for a statement that calls `currval` or `lastval`.
    pub async fn recall_draws(&mut self, shard: Option<ShardId>) -> Result<()> {
        let is_outdated =
            self.sequence_affinity.latest_sharded.zip(shard).is_some_and(|(latest, asked)| latest != asked);
        if is_outdated
            && self.sequence_affinity.statement.is_sharded
            && !self.sequence_affinity.statement.sequence_affinity
        {
            return Err(out_of_reach());
        }
        let last = match self.sequence_affinity.last {
            Last::On(shard) if self.participants.is_empty() && shard.index() < self.topology.shards.len() => {
                Some(shard)
            }
            Last::Never if self.participants.is_empty() => Some(ShardId::HOME),
            _ => None,
        };
        if let Some(shard) = shard.or(last) {
            self.join_one(shard, Access::Read).await?;
        }
        Ok(())
    }
}
