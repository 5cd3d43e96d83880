//! Writes the claims of a unique index on the shards that own its values. The unique index of the claims then makes
//! racing writers wait, and fails the later one.

use std::collections::BTreeMap;

use super::calls::KeyFunction;
use super::drain::{Batch, Step};
use crate::budget::Budget;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_txn::transaction::Transaction;

/// By key: the values that could not be claimed, each with the shard that owns it.
pub type Conflicts = BTreeMap<String, Vec<(ShardId, String)>>;

/// A duplicate is an error, unless `conflicts` lists its key.
pub async fn apply(batch: &Batch, conflicts: &mut Conflicts, budget: &Budget, txn: &mut Transaction) -> Result<()> {
    let owner = batch.owner.ok_or_else(|| Error::protocol("a claim has no owner"))?;
    let (function, shards) = (KeyFunction::Apply(&batch.key), (batch.source, owner));
    let Some(found) = conflicts.get_mut(&batch.key).filter(|_| batch.step == Step::Claim) else {
        function.run(txn, shards, batch.step.name(), &batch.entries).await?;
        // No command tag says so, and it spares the commit a vote.
        txn.connection(owner)?.marks.has_changed_rows = true;
        return Ok(());
    };
    for entry in function.run(txn, shards, "try_claim", &batch.entries).await?.into_iter().flatten() {
        budget.charge(entry.len())?;
        found.push((owner, entry));
    }
    Ok(())
}
