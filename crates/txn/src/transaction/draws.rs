//! Lets `currval` and `lastval` give the client's own last value, and never another client's or an outdated one.
//!
//! A connection remembers the values that were drawn on it, and carries the mark of the transaction that drew them.
//! Before a statement uses a sequence there, the values are discarded unless the mark is that of the client's last draw.

use super::Transaction;
use crate::link::Link;
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::sqlstate;
use shardwire_catalog::Effects;
use shardwire_cluster::connection::Drawn;

pub(super) struct Draws {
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
    draws: bool,
    recalls: bool,
    is_sharded: bool,
    /// Discarding would throw away the values that a sequence with `CACHE` has reserved, and nobody reads them back.
    keeps_caches: bool,
}

impl Draws {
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
        (self.has_recalled || self.statement.draws).then_some(self.mark)
    }

    #[inline]
    pub fn end_statement(&mut self) {
        self.statement = Use::default();
    }

    /// Readies a connection for the running statement. This adds no round trip.
    #[inline]
    pub fn prepare(&mut self, link: &mut Link) {
        let Use { draws, recalls, is_sharded, keeps_caches } = self.statement;
        if !draws && !recalls {
            return;
        }
        if link.drawn != Drawn::By(self.mark) {
            self.has_lost |= self.last != Last::Never || link.drew;
            if recalls || (link.drawn != Drawn::Nothing && !keeps_caches) {
                link.discard_sequences();
            }
            if draws {
                link.drawn = if link.drawn == Drawn::Nothing { Drawn::By(self.mark) } else { Drawn::Unknown };
            }
        }
        link.drew |= draws;
        if draws && is_sharded {
            self.latest_sharded = Some(link.shard);
        }
    }

    /// At the end of a transaction.
    #[inline]
    pub fn note(&mut self, links: &mut [Link]) {
        let earlier = Drawn::By(self.mark);
        (self.statement, self.latest_sharded) = (Use::default(), None);
        for (at, link) in links.iter_mut().filter(|link| link.drew).enumerate() {
            (self.mark, self.last) = match at {
                0 => (self.mark.wrapping_add(1), Last::On(link.shard)),
                _ => (self.mark, Last::OnSeveral),
            };
            if link.drawn == earlier {
                link.drawn = Drawn::By(self.mark);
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
        self.draws = Draws::new();
        self.links.iter_mut().for_each(|link| link.drew = false);
    }

    /// Says what the statement that is about to join its shards may do with sequences.
    #[inline]
    pub fn expect_draws(&mut self, effects: &Effects, is_sharded: bool) {
        let Effects { draws, recalls, .. } = *effects;
        if recalls {
            self.draws.has_recalled = true;
            self.topology.shards.iter().for_each(|shard| shard.pools.note_recall());
        }
        let is_recalled = || self.topology.shards.iter().any(|shard| shard.pools.has_recalls());
        let keeps_caches = draws && self.catalog().has_cached_sequences && !is_recalled();
        self.draws.statement = Use { draws, recalls, is_sharded, keeps_caches };
    }

    /// Joins `shard`, or else that of the last draw, for a statement that calls `currval` or `lastval`.
    pub async fn recall_draws(&mut self, shard: Option<ShardId>) -> Result<()> {
        let is_outdated = self.draws.latest_sharded.zip(shard).is_some_and(|(latest, asked)| latest != asked);
        if is_outdated && self.draws.statement.is_sharded && !self.draws.statement.draws {
            return Err(out_of_reach());
        }
        let last = match self.draws.last {
            Last::On(shard) if self.links.is_empty() && shard.index() < self.topology.shards.len() => Some(shard),
            Last::Never if self.links.is_empty() => Some(ShardId::HOME),
            _ => None,
        };
        if let Some(shard) = shard.or(last) {
            self.join_one(shard, Access::Read).await?;
        }
        Ok(())
    }
}
