//! Fetches what a write needs from other shards before it can run.

use super::Binding;
use super::run::{Run, ShardStatement};
use super::staging::Spools;
use crate::budget::Budget;
use shardwire_base::error::Result;
use shardwire_base::placement::ShardSet;
use shardwire_planner::Finish;
use shardwire_txn::transaction::Transaction;

/// A write with the rows that it reads. They stay charged to the budget until this is dropped.
pub struct Gathered {
    pub statement: ShardStatement,
    /// Those of the target's shards that may have rows to change.
    pub shards: ShardSet,
    spools: Spools,
    _budget: Budget,
}

impl Gathered {
    /// To be called once the statement has run.
    pub fn finish(self, txn: &mut Transaction) -> Result<()> {
        self.spools.close(txn)
    }
}

pub async fn gather(finish: &Finish, txn: &mut Transaction, binding: Binding<'_>) -> Result<Gathered> {
    let (steps, topology) = (&finish.steps, txn.topology().clone());
    let mut run = Run::new(steps, txn, binding);
    let mut shards = steps.shards(&run.arguments(), &topology.map);
    if shards.is_empty() {
        shards = ShardSet::one(txn.any_shard());
    }
    run.exchanges(&shards, txn).await?;
    let (statement, shards) = (run.statement(&steps.root, run.site, "ALL")?, run.shards(&steps.root, &topology.map));
    Ok(Gathered { statement, shards, _budget: run.budget.clone(), spools: run.into_spools() })
}
