//! `pg_export_snapshot` and `SET TRANSACTION SNAPSHOT`, as `pg_dump --jobs` uses them.
//!
//! The client knows the home shard's identifier only. On each other shard the exporter takes an advisory lock whose key
//! follows from that, so an importer on any router finds the exporter in `pg_locks`, and from it the identifier there.

use super::Transaction;
use crate::snapshot::BeforeSnapshot;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::sqlstate;
use shardwire_sql::quote;
use tokio_postgres::types::Type;

/// An identifier is the exporter's virtual transaction id, as two hexadecimal numbers, and a count of its exports.
const FIND: &str = "SELECT upper(format('%s-%s-1', lpad(to_hex(split_part(virtualtransaction, '/', 1)::int8), 8, '0'), \
        lpad(to_hex(split_part(virtualtransaction, '/', 2)::int8), 8, '0'))) \
    FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 1 AND granted \
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) \
        AND classid::int8 << 32 | objid::int8 = hashtextextended($1, 0)";

/// The text whose hash is the lock's key. All of a transaction's exports are of the same snapshot.
fn lock_name(id: &str) -> String {
    format!("shardwire snapshot {}", id.rsplit_once('-').map_or(id, |(exporter, _)| exporter))
}

impl Transaction {
    /// Runs before a statement on the home shard that may export the transaction's snapshot.
    pub async fn export_snapshots(&mut self) -> Result<()> {
        let all = self.topology().map.all_shards().clone();
        self.use_shards(&all, Default::default()).await?;
        let at_home = self.query(ShardId::HOME, "SELECT pg_catalog.pg_export_snapshot()", &[]).await?;
        let sql = format!(
            "SELECT pg_catalog.pg_export_snapshot(), \
             pg_catalog.pg_advisory_xact_lock_shared(pg_catalog.hashtextextended({}, 0))",
            quote::literal(&lock_name(at_home.value().unwrap_or_default()))
        );
        for participant in self.participants.iter_mut().filter(|participant| participant.shard() != ShardId::HOME) {
            participant.run(&sql);
            participant.unpreparable = true;
        }
        self.note_shared_snapshots();
        self.participants.settle().await
    }

    pub async fn import_snapshots(&mut self, id: &str) -> Result<()> {
        let topology = self.topology().clone();
        self.join_before_snapshot(&ShardSet::one(ShardId::HOME)).await?;
        self.query(ShardId::HOME, &format!("SET TRANSACTION SNAPSHOT {}", quote::literal(id)), &[]).await?;
        let all = topology.map.all_shards();
        self.join_before_snapshot(all).await?;
        for shard in topology.shards.iter().skip(1) {
            let found = shard.control().await?.query_typed_opt(FIND, &[(&lock_name(id), Type::TEXT)]).await;
            let own: String =
                found.map_err(|error| shard.tag_error(error))?.ok_or_else(|| not_on(id, shard.id))?.try_get(0)?;
            self.query(shard.id, &format!("SET TRANSACTION SNAPSHOT {}", quote::literal(&own)), &[]).await?;
        }
        self.snapshot.taken = all.clone();
        self.snapshot.before = BeforeSnapshot::Ended;
        self.note_shared_snapshots();
        Ok(())
    }

    fn note_shared_snapshots(&mut self) {
        for participant in self.participants.iter_mut() {
            participant.shares_snapshot = true;
            participant.set_unused(true);
        }
    }
}

fn not_on(id: &str, shard: ShardId) -> Error {
    Error::new(sqlstate::FEATURE_NOT_SUPPORTED, format!("snapshot \"{id}\" was not exported on shard {shard}"))
        .with_hint("Export it from a REPEATABLE READ or SERIALIZABLE transaction, with shardwire.consistent_reads on.")
}
