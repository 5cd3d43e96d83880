//! Follows a schema change with what its functions and policies need to run on a shard, in the same transaction.

use super::all_shards;
use crate::keys::calls::call;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_catalog::{Adaptation, Catalog};
use shardwire_txn::transaction::Transaction;

/// Postgres may print a policy in another way once it has read it again, so that takes a second round.
const MOST_ROUNDS: usize = 3;

pub async fn follow(txn: &mut Transaction, before: &Catalog) -> Result<()> {
    let (shards, mut made) = (all_shards(txn), Vec::new());
    for _ in 0..MOST_ROUNDS {
        let mut needed = txn.catalog().adaptations(Some(before));
        // One that is still needed was passed over, for lack of rights.
        needed.retain(|it| (it.is_update || shards.len() > 1) && !made.contains(it));
        if needed.is_empty() {
            break;
        }
        let counters = txn.catalog_counters().await?;
        for shard in shards.iter() {
            txn.topology().shard(shard)?.clone().migrate().await?;
            for adaptation in &needed {
                let arguments: Vec<_> = adaptation.arguments.iter().map(String::as_str).collect();
                call(txn, shard, adaptation.function, &arguments).await.map_err(|error| explain(error, adaptation))?;
            }
        }
        txn.schema_changed(Some(&counters)).await?;
        made.extend(needed);
    }
    Ok(())
}

fn explain(error: Error, adaptation: &Adaptation) -> Error {
    if error.code() != sqlstate::INSUFFICIENT_PRIVILEGE {
        return error;
    }
    Error::refused(
        format!("{} must be made ready for the router: {}", adaptation.subject, error.message()),
        "Make this change as a role that owns it.",
    )
}
