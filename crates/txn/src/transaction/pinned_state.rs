//! Follows the state that pins a client to a connection, and discards it when the client asks.

use super::Transaction;
use crate::participant::PinLevel;
use shardwire_base::access::Access;
use shardwire_base::error::Result;
use shardwire_base::placement::ShardId;

impl Transaction {
    /// At the end of a transaction, keeps the connections that still hold state that pins them, and releases the
    /// others.
    pub(super) async fn review_pins(&mut self) -> Result<()> {
        for mut participant in self.participants.take_joined() {
            if participant.pin_level == PinLevel::MaybePinned && participant.is_idle() {
                let has_temporary_objects = participant.review_pin(&mut self.client.listened_channels).await;
                if participant.shard() == ShardId::HOME && !has_temporary_objects {
                    self.client.drop_private_catalog();
                } else if participant.shard() == ShardId::HOME && !self.client.has_private_catalog() {
                    self.client.invalidate_catalog(self.cluster.catalog());
                }
            }
            self.participants.park_or_release(participant)?;
        }
        Ok(())
    }

    /// The channels that functions have begun to listen to, if there are any.
    #[inline]
    pub fn take_listened_channels(&mut self) -> Option<Vec<String>> {
        (!self.client.listened_channels.is_empty()).then(|| std::mem::take(&mut self.client.listened_channels))
    }

    /// Runs `sql` on each pinned connection, for `DISCARD` and `CLOSE ALL`.
    pub async fn clear_pinned(&mut self, sql: &str) -> Result<()> {
        for shard in self.participants.pinned_shards().iter() {
            let participant = self.join_one(shard, Access::Read).await?;
            participant.pin_level = PinLevel::MaybePinned;
            participant.run(sql);
        }
        self.temporary_objects_changed();
        self.participants.settle().await
    }

    /// Has the connections with state that no query reveals closed, for `DISCARD ALL`.
    pub fn discard_hidden_state(&mut self) {
        self.participants.discard_hidden_state();
    }
}
