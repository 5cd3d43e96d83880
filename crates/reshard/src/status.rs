//! How far a reshard has got, as the command stores it on the home shard for anyone to read.

use std::fmt;

use indicatif::{HumanBytes, HumanCount};
use serde::{Deserialize, Serialize};

use shardwire_base::error::{Error, Result};
use shardwire_cluster::store::AdvisoryLock;
use shardwire_cluster::topology::Topology;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReshardStep {
    #[default]
    Preparing,
    Copying,
    Indexing,
    CatchingUp,
    Comparing,
    CuttingOver,
    /// Between shards that stay in service.
    Moving,
    Analyzing,
    /// The command has gone, and left its work unfinished.
    Interrupted,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ReshardStatus {
    pub step: ReshardStep,
    /// Hosts and databases.
    pub targets: Vec<String>,
    pub rows_copied: u64,
    /// An estimate, from the tables' statistics.
    pub rows_expected: u64,
    pub changes_applied: u64,
    /// The WAL that the source which is furthest behind has yet to send.
    pub lag_bytes: u64,
}

impl fmt::Display for ReshardStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Preparing => "preparing",
            Self::Copying => "copying",
            Self::Indexing => "building indexes",
            Self::CatchingUp => "catching up",
            Self::Comparing => "comparing checksums",
            Self::CuttingOver => "cutting over",
            Self::Moving => "moving",
            Self::Analyzing => "analyzing",
            Self::Interrupted => "interrupted",
        })
    }
}

impl fmt::Display for ReshardStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "to {}: {}", self.targets.join(", "), self.step)?;
        if self.step == ReshardStep::Interrupted {
            return f.write_str("; run the same command again, or undo it with --abort");
        }
        let (copied, expected) = (HumanCount(self.rows_copied), HumanCount(self.rows_expected));
        write!(f, ", {copied} of about {expected} rows, lag {}", HumanBytes(self.lag_bytes))
    }
}

/// The reshard that is running or was interrupted, if there is one.
pub async fn progress(topology: &Topology) -> Result<Option<ReshardStatus>> {
    if topology.stored.state == shardwire_cluster::store::ShardState::Pending {
        return Ok(None);
    }
    let sql = format!(
        "SELECT coalesce(progress, '{{}}')::text, EXISTS (
             SELECT FROM pg_locks JOIN pg_database d ON d.oid = database
             WHERE datname = current_database() AND locktype = 'advisory' AND (classid, objid) = ({}) AND granted
         ) FROM shardwire.reshard",
        AdvisoryLock::Reshard
    );
    let Some(row) = topology.home()?.control().await?.query_typed_opt(&sql, &[]).await? else { return Ok(None) };
    let status: ReshardStatus =
        serde_json::from_str(row.try_get(0)?).map_err(|error| Error::internal(error.to_string()))?;
    Ok(Some(if row.try_get(1)? { status } else { ReshardStatus { step: ReshardStep::Interrupted, ..status } }))
}
