//! The address of a connection that runs clients' statements.

use shardwire_base::placement::ShardId;

/// Targets sort by shard first, which is the order in which a transaction takes its connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    pub shard: ShardId,
    pub role: ServerRole,
}

/// Which of a shard's servers is meant. A standby that answers a read is addressed as the primary that it stands in for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ServerRole {
    Primary,
}

/// A shard alone means its primary.
impl From<ShardId> for Target {
    #[inline]
    fn from(shard: ShardId) -> Self {
        Self { shard, role: ServerRole::Primary }
    }
}
