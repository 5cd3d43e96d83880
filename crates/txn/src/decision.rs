//! The records that a two-phase commit leaves on the shards, which are all that recovery has to work from.
//!
//! A transaction is committed if and only if its id is in `shardwire.decisions` on its coordinator. The row stays until
//! no shard holds the transaction prepared.

use std::fmt;

use crate::snapshot::shard_bit;
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_cluster::topology::Topology;

const PREFIX: &str = "shardwire";

/// The name given to `PREPARE TRANSACTION` on one shard. It includes the cluster and the shard, because names must be
/// unique on a server, and shards or clusters may share one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PreparedName {
    pub cluster: String,
    pub coordinator: ShardId,
    pub shard: ShardId,
    /// Any text without a colon. See [`Self::new_id`].
    pub id: String,
}

impl PreparedName {
    pub fn new(topology: &Topology, coordinator: ShardId, shard: ShardId, id: &str) -> Self {
        Self { cluster: topology.cluster_id.to_string(), coordinator, shard, id: id.to_owned() }
    }

    /// Starts with the router's id, so that it can tell its own commits, and ends with a mask of the shards. Between them
    /// is `owner_key`, whose lock an insert into `shardwire.decisions` waits for.
    pub fn new_id(router_id: u64, owner_key: u128, shards: &ShardSet) -> String {
        let mask = shards.iter().fold(0, |mask, shard| mask | shard_bit(shard));
        format!("{router_id:016x}{owner_key:032x}-{mask:016x}")
    }

    /// A `LIKE` pattern for the names on this shard.
    pub fn pattern(topology: &Topology, shard: ShardId) -> String {
        format!("{PREFIX}:{}:%:{shard}:%", topology.cluster_id)
    }

    pub fn pattern_of_router(router_id: u64) -> String {
        format!("%:{router_id:016x}%")
    }

    /// Accepts only what `Display` writes.
    pub fn parse(text: &str) -> Option<Self> {
        let [PREFIX, cluster, coordinator, shard, id] = text.split(':').collect::<Vec<_>>()[..] else { return None };
        let (coordinator, shard) = (ShardId(coordinator.parse().ok()?), ShardId(shard.parse().ok()?));
        Some(Self { cluster: cluster.to_owned(), coordinator, shard, id: id.to_owned() })
            .filter(|name| name.to_string() == text)
    }
}

impl fmt::Display for PreparedName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}:{}:{}:{}:{}", self.cluster, self.coordinator, self.shard, self.id)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    Commit,
    Rollback,
}

impl Decision {
    pub fn statement(self, name: &PreparedName) -> String {
        let verb = match self {
            Self::Commit => "COMMIT",
            Self::Rollback => "ROLLBACK",
        };
        format!("{verb} PREPARED {}", shardwire_sql::quote::literal(&name.to_string()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_keep_their_stored_form() {
        let name = PreparedName { cluster: "c1".into(), coordinator: ShardId(2), shard: ShardId(0), id: "ab12".into() };
        assert_eq!(name.to_string(), "shardwire:c1:2:0:ab12");
        assert_eq!(PreparedName::parse("shardwire:c1:2:0:ab12"), Some(name));
    }

    #[test]
    fn other_peoples_prepared_transactions_are_not_ours() {
        for text in ["", "xa:c1:2:0:ab", "shardwire:c1:2:ab", "shardwire:c1:+2:0:ab", "shardwire:c1:2:0:ab:cd"] {
            assert_eq!(PreparedName::parse(text), None, "{text}");
        }
    }
}
