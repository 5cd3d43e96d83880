//! Follows a schema change that made a function which notifies, with a body that holds its notifications.

use super::all_shards;
use crate::keys::calls::call;
use shardwire_base::error::Result;
use shardwire_catalog::{Catalog, NewBody};
use shardwire_txn::transaction::Transaction;

pub async fn follow(txn: &mut Transaction, before: &Catalog) -> Result<()> {
    let after = txn.catalog().clone();
    let bodies = after.unheld_notifications(Some(before));
    if bodies.is_empty() || all_shards(txn).len() == 1 {
        return Ok(());
    }
    let counters = txn.catalog_counters().await?;
    for shard in all_shards(txn).iter() {
        txn.topology().shard(shard)?.clone().migrate().await?;
        for NewBody { function, old, new } in &bodies {
            call(txn, shard, "replace_body", &[&function.schema, &function.name, old, new]).await?;
        }
    }
    txn.schema_changed(Some(&counters)).await
}
