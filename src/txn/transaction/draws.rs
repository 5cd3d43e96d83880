//! Lets `currval` and `lastval` find the connection where the client last drew from a sequence, and no other's value.
//!
//! Any write counts as a draw, since a default or a trigger may make one.

use super::Transaction;
use crate::error::{Error, Result};
use crate::placement::ShardId;
use crate::plan::Access;
use crate::txn::link::Link;

pub(super) struct Draws {
    /// What the connections of the last draw were marked with. It starts at random, so clients differ.
    mark: u64,
    last: Last,
    /// The client has called `currval` or `lastval`, so it is worth looking for its connection.
    recalls: bool,
    /// In this transaction, the connection of the last draw was not to be had.
    missed: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Last {
    Never,
    On(ShardId),
    OnSeveral,
}

fn may_have_drawn(link: &Link) -> bool {
    link.may_have_written || link.drew
}

impl Draws {
    pub fn new() -> Self {
        Self { mark: rand::random(), last: Last::Never, recalls: false, missed: false }
    }

    pub fn wanted(&self) -> Option<u64> {
        self.recalls.then_some(self.mark)
    }

    /// At the end of a transaction.
    #[inline]
    pub fn note(&mut self, links: &mut [Link]) {
        self.missed = false;
        for (at, link) in links.iter_mut().filter(|link| may_have_drawn(link)).enumerate() {
            (self.mark, self.last) = match at {
                0 => (self.mark.wrapping_add(1), Last::On(link.shard)),
                _ => (self.mark, Last::OnSeveral),
            };
            link.draw = Some(self.mark);
        }
    }

    /// Postgres says that the session has drawn nothing, which may hold only for the connection.
    pub fn explain(&self, error: Error) -> Error {
        if !self.missed || error.code() != "55000" {
            return error;
        }
        Error::refused(
            "currval and lastval cannot reach the connection that drew the value",
            "Read the value with RETURNING, or call them in the transaction that drew it.",
        )
    }
}

impl Transaction {
    /// For `DISCARD`.
    pub fn forget_draws(&mut self) {
        self.draws = Draws::new();
        self.links.iter_mut().for_each(|link| link.drew = false);
    }

    /// Readies `shard`, or else that of the last draw, for a statement that calls `currval` or `lastval`.
    pub async fn recall_draws(&mut self, shard: Option<ShardId>) -> Result<()> {
        self.draws.recalls = true;
        let last = match self.draws.last {
            Last::On(shard) if self.links.is_empty() && shard.index() < self.topology.shards.len() => Some(shard),
            Last::Never if self.links.is_empty() => Some(ShardId::HOME),
            _ => None,
        };
        if let Some(shard) = shard.or(last) {
            self.join_one(shard, Access::Read).await?;
        }
        let asked = self.links.iter_mut().filter(|link| shard.is_none_or(|shard| link.shard == shard));
        for link in asked.filter(|link| !may_have_drawn(link) && link.draw != Some(self.draws.mark)) {
            link.run("DISCARD SEQUENCES");
            link.draw = None;
            self.draws.missed |= self.draws.last != Last::Never;
        }
        Ok(())
    }
}
