//! A stretch of time in which no commit over several shards becomes visible on some shards.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::SnapshotManager;
use super::router_barrier::Pass;
use super::shard_barrier::{Grant, ShardBarrier};
use super::stamps::{ExpectedStamps, Stamps};
use crate::cluster_view::ClusterView;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardSet;
use shardwire_base::sqlstate;

/// How long commits wait for a reader's first attempt. Each later one may take twice as long, up to the limit.
const FIRST_LEASE: Duration = Duration::from_millis(50);
const LONGEST_LEASE: Duration = Duration::from_millis(1600);
const MOST_ATTEMPTS: u32 = 12;
/// How long a reader waits for a commit that is in doubt, or for a shard to close its barrier.
const WAIT_LIMIT: Duration = Duration::from_secs(5);
const RETRY_AFTER: Duration = Duration::from_millis(100);

pub struct Window<'a>(Barrier<'a>);

enum Barrier<'a> {
    Router(Pass<'a>, ExpectedStamps),
    Shards(Grant),
}

fn timed_out() -> Error {
    Error::new(sqlstate::LOCK_NOT_AVAILABLE, "timed out waiting for snapshots of several shards that agree").with_hint(
        "A shard or another router has stopped answering, or a DEFERRABLE read found no safe snapshot. Try again.",
    )
}

impl<'a> Window<'a> {
    /// The attempt that suits work which cannot be repeated: it takes the shard barrier, with the longest lease.
    pub const LAST_ATTEMPT: u32 = MOST_ATTEMPTS - 1;

    /// `attempt` counts from 0. Only the first relies on no other router committing.
    pub(crate) async fn open(
        manager: &'a Arc<SnapshotManager>,
        cluster: &ClusterView,
        shards: &ShardSet,
        attempt: u32,
    ) -> Result<Self> {
        if attempt >= MOST_ATTEMPTS {
            return Err(timed_out());
        }
        let lease = LONGEST_LEASE.min(FIRST_LEASE * (1 << attempt));
        let owner = || (cluster.topology().map.epoch, manager.router_id());
        let opening = async {
            if attempt == 0 && manager.stamps.expected(owner(), shards).is_some() {
                let pass = manager.router_barrier.admit_read(shards.clone(), lease).await;
                // A commit that was waited for may have been left half done, which changes the router's id.
                if let Some(expected) = manager.stamps.expected(owner(), shards) {
                    return Ok(Self(Barrier::Router(pass, expected)));
                }
            }
            loop {
                let grant = ShardBarrier::close(manager, cluster.database(), lease).await?;
                if shards.iter().all(|shard| grant.shards.contains(shard)) {
                    return Ok(Self(Barrier::Shards(grant)));
                }
                drop(grant);
                sleep(RETRY_AFTER).await;
            }
        };
        timeout(WAIT_LIMIT, opening).await.map_err(|_| timed_out())?
    }

    /// Whether a first attempt would leave other routers free to commit.
    pub(crate) fn is_uncontested(manager: &SnapshotManager, cluster: &ClusterView, shards: &ShardSet) -> bool {
        manager.stamps.expected((cluster.topology().map.epoch, manager.router_id()), shards).is_some()
    }

    pub(crate) fn needs_stamps(&self) -> bool {
        matches!(self.0, Barrier::Router(..))
    }

    /// Whether the snapshots that were taken meanwhile agree. Each shard's stamps must have been read after its snapshot.
    pub(crate) async fn close(self, stamps: &[Stamps]) -> bool {
        match self.0 {
            Barrier::Router(pass, expected) => pass.is_valid() && expected.matches(stamps),
            Barrier::Shards(grant) => grant.release().await,
        }
    }
}
