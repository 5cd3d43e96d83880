//! Learns which first statements start a transaction that stays on their shard, and so needs no other's snapshot.

use std::collections::HashMap;

use parking_lot::Mutex;

/// How many transactions must have stayed on one shard. A wrong guess costs the client a `40001`.
const ENOUGH: u8 = 8;
const MOST_SHAPES: usize = 50_000;

/// By shape: how many transactions stayed, or `None` once one did not.
#[derive(Default)]
pub struct FirstStatements(Mutex<HashMap<u128, Option<u8>>>);

impl FirstStatements {
    pub fn stays_on_one_shard(&self, shape: u128) -> bool {
        self.0.lock().get(&shape) == Some(&Some(ENOUGH))
    }

    pub fn learn(&self, shape: u128, stayed: bool) {
        let mut shapes = self.0.lock();
        if shapes.len() >= MOST_SHAPES {
            shapes.clear();
        }
        let count = shapes.entry(shape).or_insert(Some(0));
        *count = count.filter(|_| stayed).map(|count| ENOUGH.min(count + 1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_transaction_that_leaves_its_shard_outweighs_all_that_stay() {
        let known = FirstStatements::default();
        for _ in 0..ENOUGH {
            assert!(!known.stays_on_one_shard(1));
            known.learn(1, true);
        }
        assert!(known.stays_on_one_shard(1) && !known.stays_on_one_shard(2));
        known.learn(1, false);
        (0..100).for_each(|_| known.learn(1, true));
        assert!(!known.stays_on_one_shard(1));
    }
}
