//! Whoever has seen a commit on one shard, or has waited for its lock there, sees it on all.
//!
//! A commit that is visible anywhere is at least prepared everywhere. So before a transaction turns from one shard to
//! another, it waits for the commits that are prepared there: in memory for this router's, and on the shard for others'.

use std::sync::Arc;

use super::Transaction;
use crate::decision::PreparedName;
use crate::snapshot::{Isolation, shard_bit};
use shardwire_base::error::Result;
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::wire::Parameter;
use shardwire_cluster::connection::ReplyAction;

const AWAIT_COMMITS: &str = "SELECT shardwire.await_commit(gid, prepared, $3) FROM pg_catalog.pg_prepared_xact() \
    WHERE pg_catalog.textlike(gid, $1) AND pg_catalog.textnlike(gid, $2)";

/// Where a transaction may have seen commits.
#[derive(Default)]
pub(super) struct Seen {
    /// A [`shard_bit`] for each shard that it has used.
    mask: u64,
    /// The shards that lack no commit which it has seen.
    current: ShardSet,
}

impl Seen {
    /// A statement that ran on several shards may have seen later commits on each than on the others.
    #[inline]
    pub fn end_statement(&mut self) {
        if self.current.len() > 1 {
            self.current = ShardSet::default();
        }
    }

    /// Whether it has used no shard, or only the one that `shards` holds.
    pub fn is_only_on(&self, shards: &ShardSet, shard_count: usize) -> bool {
        self.mask == 0 || (shard_count <= 64 && shards.only().is_some_and(|shard| self.mask == shard_bit(shard)))
    }

    pub fn note_standbys(&mut self, shards: &ShardSet) {
        self.mask |= shards.iter().fold(0, |mask, shard| mask | shard_bit(shard));
    }

    #[inline]
    pub fn is_current(&self, shard: ShardId) -> bool {
        self.current.contains(shard)
    }
}

impl Transaction {
    /// Readies a shard that has joined for a statement, or a step of one, that follows work on other shards.
    #[inline]
    pub async fn turn_to(&mut self, shard: ShardId) -> Result<()> {
        if self.seen.current.only() != Some(shard) {
            self.seen.current = ShardSet::one(shard);
            if self.seen.mask != 0 || self.snapshot.taken.len() > 1 || self.snapshots.router_barrier.has_commits() {
                Box::pin(self.await_commits(&ShardSet::one(shard))).await?;
            }
            self.seen.mask |= shard_bit(shard);
        }
        Ok(())
    }

    /// Like [`Self::turn_to`], for shards that run a statement side by side.
    pub(super) async fn turn_to_all(&mut self, shards: &ShardSet) -> Result<()> {
        let behind: ShardSet = shards.iter().filter(|&shard| !self.seen.is_current(shard)).collect();
        if !behind.is_empty() {
            self.await_commits(&behind).await?;
            self.seen.current.extend(behind.iter());
            self.seen.mask |= behind.iter().fold(0, |mask, shard| mask | shard_bit(shard));
        }
        Ok(())
    }

    async fn await_commits(&mut self, shards: &ShardSet) -> Result<()> {
        // Snapshots that were taken together agree as they are.
        if self.snapshot.taken.len() > 1 {
            self.participants.iter().filter(|one| shards.contains(one.shard())).for_each(|one| one.set_unused(false));
            return Ok(());
        }
        let (manager, topology) = (Arc::clone(&self.snapshots), Arc::clone(self.topology()));
        let barrier = &manager.router_barrier;
        let own_are_done =
            !barrier.has_commits() || self.cancel_handle().unless_cancelled(barrier.await_commits(shards)).await?;
        if self.seen.mask == 0 || self.isolation() != Isolation::ReadCommitted {
            return Ok(());
        }
        let done = if own_are_done { PreparedName::pattern_of_router(manager.router_id()) } else { String::new() };
        for shard in shards.iter() {
            let elsewhere = self.seen.mask & !if topology.shards.len() > 64 { 0 } else { shard_bit(shard) };
            let values = [PreparedName::pattern(&topology, shard), done.clone(), elsewhere.cast_signed().to_string()];
            let participant = self.participants.get(shard)?;
            participant.send_prepared(AWAIT_COMMITS, &values.map(Parameter::text), ReplyAction::Swallow);
        }
        Ok(())
    }
}
