//! Collects, from the connections that a client has used, the values for its `currval` and `lastval`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Transaction;
use crate::sequence_values::{PendingDraws, SequenceValues};
use crate::settings::SettingsSync;
use shardwire_base::error::Result;
use shardwire_base::placement::ShardId;
use shardwire_catalog::Effects;
use shardwire_cluster::connection::{Connection, Drawn};
use shardwire_cluster::pool::Lane;

/// How long to wait for another client that has taken the connection to read the values from it.
const HANDOVER_LIMIT: Duration = Duration::from_secs(5);
const HANDOVER_POLL: Duration = Duration::from_millis(1);

impl Transaction {
    /// Notes what the statement that is about to join its shards may do with sequences. `reads_in_text` says that it
    /// calls `currval` or `lastval` itself.
    #[inline]
    pub fn expect_sequence_use(&mut self, effects: &Effects, reads_in_text: bool, is_relayed: bool) {
        self.client.sequences.end_statement();
        if effects.advances_sequence || effects.reads_currval {
            let catalog = Arc::clone(self.catalog());
            self.client.sequences.expect(effects, reads_in_text, is_relayed, &catalog);
        }
    }

    /// The shard on which Postgres's own `currval` has the client's latest value.
    pub fn shard_of_last_nextval(&self) -> Option<ShardId> {
        let shard = self.client.sequences.latest_target()?.shard;
        (shard.index() < self.topology().shards.len()).then_some(shard)
    }

    /// The arguments for `shardwire.currval` and `shardwire.lastval`. No shard may owe the client a reply.
    pub async fn sequence_values(&mut self) -> Result<(String, String)> {
        for participant in self.participants.iter_mut().filter(|participant| participant.is_closing_draws()) {
            participant.settle().await?;
        }
        let catalog = Arc::clone(self.catalog());
        for pending in self.client.sequences.merge_closed(&catalog).to_vec() {
            let drawn = self.drawn(&pending).await?;
            self.client.sequences.merge(&pending, &drawn, &catalog);
        }
        let sequences = &mut self.client.sequences;
        sequences.forget_older_draws();
        Ok((sequences.currvals(&catalog), sequences.lastval(&catalog).unwrap_or_default()))
    }

    /// Reads the values from their connection, wherever that is now.
    async fn drawn(&mut self, pending: &PendingDraws) -> Result<Drawn> {
        let (PendingDraws { draws, target, .. }, started) = (pending, Instant::now());
        let has_them = |connection: &Connection| connection.draws().is_some_and(|open| Arc::ptr_eq(open, draws));
        if let Some(participant) = self.participants.iter_mut().find(|participant| has_them(participant)) {
            return participant.read_draws().await;
        }
        if self.participants.pinned_shards().contains(target.shard) && self.participants.position(*target).is_err() {
            let mut pinned =
                self.participants.take(&self.cluster, &self.client, *target, Lane::Main, SettingsSync::Any).await?;
            let drawn = if has_them(&pinned) { Some(pinned.read_draws().await) } else { None };
            self.participants.park_or_release(pinned)?;
            if let Some(drawn) = drawn {
                return drawn;
            }
        }
        loop {
            if let Some(drawn) = draws.outcome() {
                return Ok(drawn.clone());
            }
            for lane in [Lane::Main, Lane::Spare] {
                let Ok(pool) = self.participants.pool(&self.cluster, *target, lane) else { return Ok(draws.lost()) };
                if let Some(mut lease) = pool.take_idle(0, Some(draws.mark), true).filter(|lease| has_them(lease)) {
                    return Ok(lease.read_draws().await.unwrap_or_else(|_| draws.lost()));
                }
            }
            if started.elapsed() > HANDOVER_LIMIT {
                return Ok(draws.lost());
            }
            self.cancel_handle().unless_cancelled(tokio::time::sleep(HANDOVER_POLL)).await?;
        }
    }

    /// Forgets the values for `currval` and `lastval`, for `DISCARD SEQUENCES` and `DISCARD ALL`.
    pub fn forget_sequence_values(&mut self) {
        self.client.sequences = SequenceValues::new();
    }
}
