//! Keeps a statement from running a plan that is older than the schema which it locked.
//!
//! A migration locks its tables on every shard, and changes each shard's schema stamp before it commits. So a statement
//! that has its locks on one shard, and then finds the stamp there unchanged, was planned for the present schema.

use std::sync::Arc;

use futures_util::future::try_join_all;

use super::Transaction;
use crate::snapshot::Stamps;
use crate::timeouts::in_time;
use shardwire_base::access::Access;
use shardwire_base::error::Result;
use shardwire_base::placement::ShardId;
use shardwire_cluster::shard::Health;
use shardwire_cluster::store::AdvisoryLock;

impl Transaction {
    /// Takes a statement's table locks on one shard. Returns false if it must be planned again.
    pub async fn lock_schema(&mut self, sql: &str, types: &[u32], shard: ShardId) -> Result<bool> {
        let participant = self.join_for(shard, Access::Read).await?;
        participant.keep_for_transaction();
        participant.lock_tables(sql, types);
        Stamps::ask(participant);
        let stamps = Stamps::read(participant).await?;
        self.is_schema_current(Some(&stamps)).await
    }

    /// Takes over any newer catalog, and returns whether there was none.
    pub(super) async fn is_schema_current(&mut self, stamps: Option<&Stamps>) -> Result<bool> {
        let (topology, generation) = (Arc::clone(self.topology()), self.catalog().generation);
        let home = topology.home()?;
        // No migration can commit while the home shard is down, and the other shards must go on serving.
        if let Some(stamps) = stamps.filter(|stamps| !self.snapshots.stamps.has_schema(stamps))
            && home.health() == Health::Up
        {
            let wait =
                format!("SET LOCAL lock_timeout = '2s'; SELECT pg_advisory_xact_lock({})", AdvisoryLock::SchemaCommit);
            let refreshed = async {
                in_time(async { Ok(home.control().await?.batch_execute(&wait).await?) }).await?;
                self.database().refresh_catalog(&[]).await
            };
            match self.cancel_handle().unless_cancelled(refreshed).await? {
                Ok(_) => self.snapshots.stamps.note_schema(stamps),
                Err(error) if stamps.schema.is_none() => tracing::debug!(%error, "cannot refresh the catalog"),
                Err(error) => return Err(error),
            }
        }
        self.refresh_view().await?;
        Ok(self.catalog().generation == generation)
    }

    /// Runs before a schema change commits. The lock lets whoever sees a new stamp wait until the home shard's log has
    /// the change.
    pub(super) async fn stamp_schema(&mut self) -> Result<()> {
        let lock = format!("SELECT pg_catalog.pg_advisory_xact_lock_shared({})", AdvisoryLock::SchemaCommit);
        self.query(ShardId::HOME, &lock, &[]).await?;
        let sql = format!("SELECT setval('shardwire.schema_stamp', {})", rand::random_range(0..i64::MAX));
        let stamped = self.topology().shards.iter().map(async |shard| {
            shard.control().await?.batch_execute(&sql).await.map_err(|error| shard.tag_error(error))
        });
        try_join_all(stamped.collect::<Vec<_>>()).await.map(drop)
    }
}
