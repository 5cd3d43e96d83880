//! What routers and the command that moves partitions agree on.
//!
//! The command announces the next [`Batch`] in the stored map. From then on, a transaction needs a permit before it may
//! touch the batch's rows, and nothing else waits. The command can stop the routers from giving out permits, and wait
//! until they are all back, as a [hold](crate::hold) does for whole transactions. It then moves the rows and changes
//! the map in one commit.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use tokio_postgres::types::Type;

use crate::admission::{Admission, Permit, Reason};
use crate::store::AdvisoryLock;
use crate::topology::Topology;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ColoId, ShardId, Unit};
use shardwire_base::sqlstate;

/// A router shares the advisory lock (`READY_LOCK_CLASS`, revision) once it obeys holds of the batch of that revision,
/// and has no transaction left that began under an earlier one.
pub const READY_LOCK_CLASS: i32 = AdvisoryLock::CLASS + 2;

/// The rows that are about to move.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Batch {
    pub colo: ColoId,
    pub units: Vec<Unit>,
    /// Set once the map has them on their new shard.
    pub commit: Option<BatchCommit>,
}

/// The two-phase commit of a batch. The home shard decides it, so the other shards may have yet to follow.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BatchCommit {
    pub id: String,
    pub shards: Vec<ShardId>,
}

impl BatchCommit {
    pub async fn is_finished(&self, topology: &Topology) -> Result<bool> {
        let sql = "SELECT FROM pg_prepared_xacts WHERE database = current_database() AND strpos(gid, $1) > 0";
        for &shard in &self.shards {
            let control = topology.shard(shard)?.control().await?;
            if !control.query_typed(sql, &[(&self.id, Type::TEXT)]).await?.is_empty() {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Who asks for a permit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Users {
    /// Lone reads, which can go on while rows are copied.
    Readers,
    /// All other transactions. Their permit covers reads too.
    Writers,
}

impl Users {
    pub const ALL: [Self; 2] = [Self::Readers, Self::Writers];

    /// The command holds this lock for as long as it wants no permits given out.
    pub fn hold_lock(self) -> AdvisoryLock {
        match self {
            Self::Readers => AdvisoryLock::HoldBatchReaders,
            Self::Writers => AdvisoryLock::HoldBatchWriters,
        }
    }

    /// A router shares this lock for as long as it may have permits out.
    pub fn running_lock(self) -> AdvisoryLock {
        match self {
            Self::Readers => AdvisoryLock::RunningBatchReaders,
            Self::Writers => AdvisoryLock::RunningBatchWriters,
        }
    }
}

/// Gives out a router's permits. It is closed until the router knows that no hold is in force.
pub struct BatchAdmission {
    admissions: [Arc<Admission>; 2],
    /// The router cannot find out where the batch's rows are, because a shard is down.
    pub(crate) is_cut_off: AtomicBool,
}

impl Default for BatchAdmission {
    fn default() -> Self {
        let closed = Self { admissions: Default::default(), is_cut_off: AtomicBool::new(false) };
        closed.close();
        closed
    }
}

impl BatchAdmission {
    pub(crate) fn of(&self, users: Users) -> &Arc<Admission> {
        &self.admissions[users as usize]
    }

    pub(crate) fn close(&self) {
        self.admissions.iter().for_each(|admission| admission.close(Reason::Held));
    }

    /// Waits for as long as a hold lasts, but only for `patience` if the router is cut off.
    pub async fn admit(&self, users: Users, patience: Duration) -> Result<Permit> {
        loop {
            match timeout(patience, self.of(users).admit()).await {
                Ok(permit) => return Ok(permit),
                Err(_) if self.is_cut_off.load(SeqCst) => {
                    let message = "the rows may be moving between shards, and a shard that knows more is down";
                    return Err(Error::new(sqlstate::CONNECTION_FAILURE, message));
                }
                Err(_) => {}
            }
        }
    }
}
