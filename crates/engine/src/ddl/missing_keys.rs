//! Keeps a table unsharded for as long as it lacks the key column that its rule names, as it does between two migrations.
//!
//! `review` then checks, as for any change of a table's distribution, that no row is left on the wrong shard.

use super::all_shards;
use shardwire_base::error::Result;
use shardwire_base::placement::ShardId;
use shardwire_catalog::{AWAITS_KEY, Catalog};
use shardwire_sql::quote;
use shardwire_txn::transaction::Transaction;

pub async fn follow(txn: &mut Transaction, before: &Catalog) -> Result<()> {
    let (after, topology) = (txn.catalog().clone(), txn.topology().clone());
    let (mut changes, mut warnings) = (Vec::new(), Vec::new());
    for table in after.relations_beyond(before) {
        // Where the rows of a table with a fault lie is not known.
        let was_sound = before.relation_by_oid(table.oid).is_none_or(|old| old.fault.is_none());
        match (table.missing_key(&topology.rules), table.awaits_key) {
            (Some(key), false) if was_sound => {
                changes.push(format!(
                    "CREATE TRIGGER {AWAITS_KEY} AFTER TRUNCATE ON {} FOR EACH STATEMENT WHEN (false) \
                     EXECUTE FUNCTION pg_catalog.suppress_redundant_updates_trigger()",
                    table.sql()
                ));
                warnings.push(format!(
                    "{table} is not sharded, because it has no column \"{key}\", its configured shard key"
                ));
            }
            (None, true) => changes.push(format!("DROP TRIGGER {AWAITS_KEY} ON {}", table.sql())),
            _ => {}
        }
    }
    if changes.is_empty() {
        return Ok(());
    }
    let counters = txn.catalog_counters().await?;
    for shard in all_shards(txn).iter() {
        for sql in &changes {
            txn.query(shard, sql, &[]).await?;
        }
    }
    for warning in warnings {
        let code = format!(
            "BEGIN RAISE WARNING USING MESSAGE = {}, HINT = 'Add the column while the table is empty, or correct its \
             [[sharded_tables]] rule.'; END",
            quote::literal(&warning)
        );
        txn.query(ShardId::HOME, &format!("DO {}", quote::literal(&code)), &[]).await?;
    }
    txn.schema_changed(Some(&counters)).await
}
