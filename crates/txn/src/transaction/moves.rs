//! Keeps a transaction away from rows that are being [moved between shards](shardwire_cluster::moves).

use super::Transaction;
use crate::snapshot::Isolation;
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardMap};
use shardwire_base::sqlstate;
use shardwire_cluster::moves::Users;

impl Transaction {
    /// The map in which no shard owns the rows that are about to move. `None` if there are no such rows, or the
    /// transaction may use them already.
    #[inline]
    pub fn map_without_batch(&self) -> Option<&ShardMap> {
        self.topology().without_batch.as_ref().filter(|_| self.cluster.batch_users() != Some(Users::Writers))
    }

    /// Waits until a statement may use the rows that are about to move. They may have moved by then, so its shards must
    /// be chosen afterwards.
    pub async fn use_batch(&mut self, access: Access) -> Result<()> {
        let is_lone_read = access == Access::Read && !self.in_block() && self.participants.is_empty();
        let users = if is_lone_read { Users::Readers } else { Users::Writers };
        if self.cluster.batch_users() >= Some(users) {
            return Ok(());
        }
        let database = self.database().clone();
        let admit = database.batch_admission.admit(users, database.server().shard_timeout);
        let permit = self.cancel_handle().unless_cancelled(admit).await??;
        let (old, new) = (&self.topology().map, database.topology());
        if old.epoch != new.map.epoch || self.has_snapshots() && *old != new.map {
            return Err(outdated_map());
        }
        self.cluster.enter_batch(users, permit, new);
        Ok(())
    }

    /// A snapshot that outlasts its statement shows rows where they were, so they must stay until the transaction ends.
    #[inline]
    pub(super) fn must_use_batch(&self) -> bool {
        self.map_without_batch().is_some() && self.isolation() != Isolation::ReadCommitted
    }

    /// Fails if rows have left the shard without this router's knowledge. Its connections to the shard were ended then,
    /// and a new one has told it.
    #[inline]
    pub(super) fn check_fence(&self, shard: ShardId) -> Result<()> {
        let topology = self.topology();
        let is_fenced = topology.shard(shard)?.oldest_revision() > topology.stored.revision;
        if is_fenced && self.cluster.is_admitted() { Err(outdated_map()) } else { Ok(()) }
    }
}

#[cold]
fn outdated_map() -> Error {
    let message = "rows have moved to another shard since this transaction's router read the shard map";
    Error::new(sqlstate::T_R_SERIALIZATION_FAILURE, message).with_hint("Run the transaction again.")
}
