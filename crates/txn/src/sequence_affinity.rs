//! Lets `currval` and `lastval` give the client's own last value, and never another client's or an outdated one.
//!
//! Postgres keeps those values in the connection that called `nextval`. So the router marks that connection, and
//! looks for the mark when the client comes back. Before a statement uses a sequence on a connection with any other
//! mark, the values there are discarded.

use super::participant::Participant;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::sqlstate;
use shardwire_catalog::Effects;
use shardwire_cluster::connection::SequenceOwner;
use shardwire_cluster::topology::Topology;

pub struct SequenceAffinity {
    /// The mark on the connections of the client's last `nextval`. It starts at random, so that clients differ.
    mark: u64,
    last: LastNextval,
    /// The client has called `currval` or `lastval`, so it is worth looking for its connection.
    has_read_currval: bool,
    /// The client has called `nextval` on a connection that it no longer has, so `currval` may miss a value.
    has_lost: bool,
    statement: SequenceUse,
    /// Where this transaction last called `nextval` for a sharded table.
    latest_sharded: Option<ShardId>,
}

/// Where the last transaction that called `nextval` did so.
#[derive(Clone, Copy, PartialEq, Eq)]
enum LastNextval {
    Never,
    On(ShardId),
    OnSeveral,
}

/// What the running statement may do with sequences.
#[derive(Clone, Copy, Default)]
struct SequenceUse {
    advances: bool,
    reads_currval: bool,
    is_sharded: bool,
    /// Whether to skip `DISCARD SEQUENCES`, which would waste the values that a sequence with `CACHE` has reserved.
    /// This is safe only while no client calls `currval`.
    keeps_caches: bool,
}

impl SequenceAffinity {
    pub fn new() -> Self {
        Self {
            mark: rand::random(),
            last: LastNextval::Never,
            has_read_currval: false,
            has_lost: false,
            statement: SequenceUse::default(),
            latest_sharded: None,
        }
    }

    /// The mark to look for when taking a connection from the pool, if the client uses sequences.
    #[inline]
    pub fn wanted(&self) -> Option<u64> {
        (self.has_read_currval || self.statement.advances).then_some(self.mark)
    }

    /// Notes what the statement that is about to join its shards may do with sequences.
    #[inline]
    pub fn expect(&mut self, effects: &Effects, is_sharded: bool, has_cached_sequences: bool, topology: &Topology) {
        let Effects { advances_sequence: advances, reads_currval, .. } = *effects;
        if reads_currval {
            self.has_read_currval = true;
            topology.shards.iter().for_each(|shard| shard.pools.note_currval());
        }
        let is_currval_used = || topology.shards.iter().any(|shard| shard.pools.has_seen_currval());
        let keeps_caches = has_cached_sequences && !is_currval_used();
        self.statement = SequenceUse { advances, reads_currval, is_sharded, keeps_caches };
    }

    /// The shard for a statement that calls `currval`: `routed` if its keys pick one, or else the shard of the last
    /// `nextval`. With `None`, it runs on a shard that the transaction already holds.
    pub fn shard_for_currval(
        &self,
        routed: Option<ShardId>,
        holds_any: bool,
        shard_count: usize,
    ) -> Result<Option<ShardId>> {
        let is_outdated = self.latest_sharded.zip(routed).is_some_and(|(latest, routed)| latest != routed);
        if is_outdated && self.statement.is_sharded && !self.statement.advances {
            return Err(out_of_reach());
        }
        Ok(routed.or(match self.last {
            LastNextval::On(shard) if !holds_any && shard.index() < shard_count => Some(shard),
            LastNextval::Never if !holds_any => Some(ShardId::HOME),
            _ => None,
        }))
    }

    /// Readies a connection for the running statement. This adds no round trip.
    #[inline]
    pub fn prepare(&mut self, participant: &mut Participant) {
        let SequenceUse { advances, reads_currval, is_sharded, keeps_caches } = self.statement;
        if !advances && !reads_currval {
            return;
        }
        if participant.sequence_owner != SequenceOwner::Marked(self.mark) {
            self.has_lost |= self.last != LastNextval::Never || participant.used_sequence;
            if reads_currval || (participant.sequence_owner != SequenceOwner::Nobody && !keeps_caches) {
                participant.discard_sequences();
            }
            if advances {
                participant.sequence_owner = match participant.sequence_owner {
                    SequenceOwner::Nobody => SequenceOwner::Marked(self.mark),
                    _ => SequenceOwner::Unknown,
                };
            }
        }
        participant.used_sequence |= advances;
        if advances && is_sharded {
            self.latest_sharded = Some(participant.shard());
        }
    }

    #[inline]
    pub fn end_statement(&mut self) {
        self.statement = SequenceUse::default();
    }

    /// Gives a new mark to the connections that called `nextval`, so that the values on earlier ones no longer count.
    #[inline]
    pub fn end_transaction(&mut self, participants: &mut [Participant]) {
        let earlier = SequenceOwner::Marked(self.mark);
        (self.statement, self.latest_sharded) = (SequenceUse::default(), None);
        for (at, participant) in participants.iter_mut().filter(|participant| participant.used_sequence).enumerate() {
            (self.mark, self.last) = match at {
                0 => (self.mark.wrapping_add(1), LastNextval::On(participant.shard())),
                _ => (self.mark, LastNextval::OnSeveral),
            };
            if participant.sequence_owner == earlier {
                participant.sequence_owner = SequenceOwner::Marked(self.mark);
            }
        }
    }

    /// Replaces Postgres's "currval is not yet defined in this session", where that holds only for the connection.
    pub fn explain(&self, error: Error) -> Error {
        let is_undefined = error.code() == sqlstate::OBJECT_NOT_IN_PREREQUISITE_STATE
            && ["currval", "lastval"].iter().any(|function| error.message().contains(function));
        if is_undefined && self.has_lost { out_of_reach() } else { error }
    }
}

fn out_of_reach() -> Error {
    Error::refused(
        "currval and lastval cannot reach the connection that called nextval",
        "Read the value with RETURNING, or call them in the transaction that called nextval, on the same shard.",
    )
}
