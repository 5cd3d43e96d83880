//! What a statement needs that finds its shards by unique values, and may guess wrong.

use super::Transaction;
use super::joining::is_connection_failure;
use crate::clock::Clock;
use crate::snapshot::Snapshot;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardSet;

impl Transaction {
    /// Whether no statement of the transaction has left anything on a shard, or has read its time.
    pub fn is_untouched(&self) -> bool {
        self.participants.is_empty() && !self.has_snapshots() && self.client.clock.shard().is_none()
    }

    /// Makes the transaction untouched again, after a first statement of which the client has been told nothing.
    pub async fn start_over(&mut self) -> Result<()> {
        self.snapshot = Snapshot { isolation: self.snapshot.isolation, ..Snapshot::default() };
        self.client.clock = Clock::default();
        self.restart_participants().await
    }

    /// Says that only these shards have rows for the plan that is about to be opened.
    pub fn confine(&mut self, shards: Option<ShardSet>) {
        self.confinement = shards;
    }

    pub fn confinement(&self) -> Option<&ShardSet> {
        self.confinement.as_ref()
    }

    /// Leaves out the shards that are known to have no rows for the plan.
    pub fn confined(&self, shards: ShardSet) -> ShardSet {
        match &self.confinement {
            Some(allowed) => shards.iter().filter(|&shard| allowed.contains(shard)).collect(),
            None => shards,
        }
    }

    /// Whether a shard, and not the statement, was at fault.
    pub fn is_unreachable(error: &Error) -> bool {
        is_connection_failure(error)
    }
}
