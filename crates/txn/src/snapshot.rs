//! A transaction's isolation level, and the snapshots of all shards that a consistent read takes together.

use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use tokio::time::{sleep, timeout};

use super::barrier::{self, CommitBarrier};
use super::block::Block;
use super::client_state::ClientState;
use super::cluster_view::ClusterView;
use super::participants::Participants;
use super::settings::SettingsSync;
use super::timeouts::SILENCE_LIMIT;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardSet;
use shardwire_cluster::pool::Lane;

/// How long commits are blocked while the snapshots are taken. If that is not enough, commits run for as long again
/// before the next attempt.
const SNAPSHOT_PATIENCE: Duration = Duration::from_millis(500);

/// How long a snapshot lasts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    PerStatement,
    PerTransaction,
}

impl Isolation {
    /// Reads an isolation level's name, or its first word.
    pub fn named(level: &str) -> Self {
        let is_read = level.get(..4).is_some_and(|start| start.eq_ignore_ascii_case("read"));
        if is_read { Self::PerStatement } else { Self::PerTransaction }
    }

    fn by_default(client: &ClientState) -> Self {
        Self::named(client.settings_at_begin().default_isolation())
    }
}

#[derive(Default)]
pub(crate) struct Snapshot {
    /// The level that the transaction named, if it named one.
    pub isolation: Option<Isolation>,
    /// Every shard has joined, with snapshots that agree.
    pub is_taken: bool,
}

impl Snapshot {
    /// Whether the transaction must take all shards' snapshots at its first statement.
    pub fn is_wanted(&self, client: &ClientState) -> bool {
        client.settings().wants_consistent_reads()
            && self.isolation.unwrap_or_else(|| Isolation::by_default(client)) == Isolation::PerTransaction
    }

    /// Joins every shard to a transaction that has joined none.
    pub async fn take(
        &mut self,
        participants: &mut Participants,
        cluster: &ClusterView,
        client: &ClientState,
        block: &Block,
    ) -> Result<()> {
        // All connections are taken before the barrier closes, so that commits are never blocked during a wait for a
        // pool.
        for shard in ShardSet::all(cluster.topology().shards.len()).iter() {
            let participant =
                participants.take(cluster, client, shard.into(), Lane::Main, SettingsSync::ToBegin).await?;
            participants.insert(participant);
        }
        let begin = match Isolation::by_default(client) {
            Isolation::PerStatement => "BEGIN ISOLATION LEVEL REPEATABLE READ",
            Isolation::PerTransaction => "BEGIN",
        };
        let deadline = Instant::now() + SILENCE_LIMIT;
        loop {
            let barrier = CommitBarrier::close(cluster.database()).await?;
            for mut participant in participants.take_joined() {
                participants.replay_block(&mut participant, block, Some(begin));
                participant.keep_for_transaction();
                participant.run("SELECT 1");
                participants.insert(participant);
            }
            let snapshots = try_join_all(participants.iter_mut().map(|participant| participant.settle()));
            if let Ok(taken) = timeout(SNAPSHOT_PATIENCE, snapshots).await {
                taken?;
                self.is_taken = true;
                return barrier.open().await;
            }
            // A DEFERRABLE snapshot waits for serializable writers to end, and their commits may wait at the barrier.
            barrier.open().await?;
            participants.roll_back().await;
            if Instant::now() >= deadline {
                return Err(barrier::timed_out());
            }
            participants.cancel_handle().unless_cancelled(sleep(SNAPSHOT_PATIENCE)).await?;
        }
    }
}

pub(crate) fn needs_repeatable_read() -> Error {
    Error::refused(
        "a consistent read over several shards cannot run inside a READ COMMITTED transaction",
        "Begin the transaction with ISOLATION LEVEL REPEATABLE READ, or SET shardwire.consistent_reads = off.",
    )
}
