//! Finds the rows of an `UPDATE` over several shards that exchange their values of a unique index.
//!
//! Postgres checks such an index row by row. `SET id = id + 1` passes if the rows happen to lie in the right order, but
//! an exchange fails in any order. Claims cannot tell, since all the old values are released first.

use foldhash::HashMap;

use super::calls::KeyFunction;
use super::drain::Batch;
use crate::budget::Budget;
use shardwire_base::error::{Error, Result};
use shardwire_sql::digest::Digest;
use shardwire_txn::transaction::Transaction;

/// Chains of rows in which each takes the old value of the next. Values are known by their digests.
#[derive(Default)]
pub struct Swaps {
    last_by_first: HashMap<u128, u128>,
    first_by_last: HashMap<u128, u128>,
}

impl Swaps {
    /// Each entry is a JSON array of a row's old value and its new one, which has been claimed by now.
    pub async fn check(&mut self, batch: &Batch, budget: &Budget, txn: &mut Transaction) -> Result<()> {
        let unreadable = || Error::protocol(format!("shard {} has an unreadable change in its outbox", batch.source));
        for entry in &batch.entries {
            let [old, new]: [String; 2] = serde_json::from_str(entry).map_err(|_| unreadable())?;
            let [from, to] = [&old, &new].map(|value| Digest::of((&batch.key, value)));
            // The values stay unique in any case, so a statement does not fail for having too many rows to compare.
            if from != to && budget.charge_if_spare(4 * size_of::<u128>(), usize::MAX) && self.closes_ring(from, to) {
                // A second claim fails with Postgres's error.
                let shards = (batch.source, batch.owner.ok_or_else(unreadable)?);
                KeyFunction::Apply(&batch.key).run(txn, shards, "claim", &[new]).await?;
            }
        }
        Ok(())
    }

    fn closes_ring(&mut self, from: u128, to: u128) -> bool {
        let first = self.first_by_last.remove(&from).unwrap_or(from);
        let last = self.last_by_first.remove(&to).unwrap_or(to);
        self.last_by_first.insert(first, last);
        self.first_by_last.insert(last, first);
        first == to
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_last_row_of_a_ring_closes_it() {
        let mut swaps = Swaps::default();
        let closed = [(1, 2), (3, 4), (7, 8), (2, 3), (6, 7), (4, 1)].map(|(from, to)| swaps.closes_ring(from, to));
        assert_eq!(closed, [false, false, false, false, false, true]);
    }
}
