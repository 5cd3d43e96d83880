//! Snapshots of several shards that see each transaction wholly or not at all.
//!
//! They agree if no commit over several shards becomes visible while they are taken. A [`Window`] is such a stretch of
//! time. The router keeps its own commits out of it in memory (`router_barrier`), and learns afterwards from the shards'
//! stamps whether another router committed. Only then does it pay for locks on the shards (`shard_barrier`).

mod first_statements;
mod router_barrier;
mod shard_barrier;
mod stamps;
mod window;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use self::first_statements::FirstStatements;
use self::router_barrier::{Pass, RouterBarrier};
use self::shard_barrier::ShardBarrier;
pub(crate) use self::shard_barrier::{BARRIER_LOCK, ClosedBarrier, wide_commit_lock};
use self::stamps::KnownStamps;
pub(crate) use self::stamps::Stamps;
pub(crate) use self::window::Window;
use shardwire_base::placement::{ShardId, ShardSet};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Isolation {
    #[default]
    ReadCommitted,
    RepeatableRead,
    Serializable,
}

impl Isolation {
    /// Reads an isolation level's name, or its first word.
    pub fn named(level: &str) -> Self {
        match level.as_bytes() {
            [b's' | b'S', ..] => Self::Serializable,
            [_, _, b'p' | b'P', ..] => Self::RepeatableRead,
            _ => Self::ReadCommitted,
        }
    }
}

/// What a router's transactions on one database share, so that their snapshots and commits stay apart.
pub struct SnapshotManager {
    /// Marks the commits that are in `router_barrier` for as long as they are half done.
    router_id: AtomicU64,
    pub(crate) router_barrier: RouterBarrier,
    shard_barrier: ShardBarrier,
    pub(crate) stamps: KnownStamps,
    pub(crate) first_statements: FirstStatements,
}

/// A commit that may be visible on some of its shards and not yet on the others.
pub(crate) struct Finishing<'a> {
    manager: &'a SnapshotManager,
    /// If this is unset at the end, recovery has the rest to do.
    pub is_complete: bool,
    _pass: Pass<'a>,
}

/// A positive `bigint`.
fn random_id() -> u64 {
    rand::random_range(1..1 << 63)
}

/// A bit for each shard, as `shardwire.await_commit` reads it. Shards may share one, which only causes needless waits.
pub(crate) fn shard_bit(shard: ShardId) -> u64 {
    1 << (shard.0 % 64)
}

impl SnapshotManager {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            router_id: AtomicU64::new(random_id()),
            router_barrier: RouterBarrier::default(),
            shard_barrier: ShardBarrier::default(),
            stamps: KnownStamps::default(),
            first_statements: FirstStatements::default(),
        })
    }

    pub(crate) fn router_id(&self) -> u64 {
        self.router_id.load(Ordering::SeqCst)
    }

    /// Waits for this router's open windows on these shards, and keeps new ones from opening.
    pub(crate) async fn start_finishing(&self, shards: ShardSet, coordinator: ShardId) -> Finishing<'_> {
        let pass = self.router_barrier.admit_commit(shards, coordinator).await;
        Finishing { manager: self, is_complete: false, _pass: pass }
    }
}

impl Drop for Finishing<'_> {
    /// Under a new id, the router treats what is left of the commit as another router's.
    fn drop(&mut self) {
        if !self.is_complete {
            self.manager.router_id.store(random_id(), Ordering::SeqCst);
        }
    }
}

/// One transaction's snapshots.
#[derive(Default)]
pub(crate) struct Snapshot {
    /// The level that the transaction named, if it named one.
    pub isolation: Option<Isolation>,
    /// The shards whose snapshots last as long as the transaction, and agree.
    pub taken: ShardSet,
    /// Those of them that a statement has needed.
    pub used: ShardSet,
    /// The shape of the first statement, if that needed one shard.
    pub first_statement: Option<u128>,
    /// What opens a block on each shard, for a lone statement that takes a transaction's snapshots.
    pub begin: Option<&'static str>,
    /// The name of the portals that keep the present statement's snapshots under `READ COMMITTED`, and their shards.
    pub held: Option<(String, ShardSet)>,
    /// The same for a statement whose routines read with its snapshots. It outlasts their plans.
    pub of_caller: Option<(String, ShardSet)>,
    /// The present statement needs no snapshots that agree.
    pub is_waived: bool,
    pub early_run: EarlyRun,
    pub before: BeforeSnapshot,
    /// The participants are standbys, so no other shard may join.
    pub is_on_standbys: bool,
}

/// Whether a read's one query may run before its snapshots are known to agree, since running it twice does no harm.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum EarlyRun {
    #[default]
    Never,
    InTransaction,
    /// It is a transaction by itself, which each shard commits at once. Its schema has not been checked either.
    Alone,
}

/// `LOCK` and `SET TRANSACTION SNAPSHOT` come before a transaction's snapshot, so their shards must not be sent a query.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum BeforeSnapshot {
    #[default]
    None,
    Running,
    /// The shards still lack the queries that were left out when they joined.
    Ended,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn levels_are_read_by_name_or_first_word() {
        let levels =
            ["READ", "read uncommitted", "Repeatable Read", "repeatable", "SERIALIZABLE"].map(Isolation::named);
        let (committed, repeatable) = (Isolation::ReadCommitted, Isolation::RepeatableRead);
        assert_eq!(levels, [committed, committed, repeatable, repeatable, Isolation::Serializable]);
    }
}
