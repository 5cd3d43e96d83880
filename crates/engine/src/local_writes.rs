//! Learns which writes to tables with keys across shards leave no work for other shards, such as an `INSERT` with a
//! drawn id. Those may commit without a look at the outbox first, since a shard refuses the commit if that was wrong.

use quick_cache::sync::Cache;

use shardwire_base::error::Error;

/// How many writes in a row must have left none. A wrong guess costs a second run, and an error in the shard's log.
const ENOUGH: u8 = 16;
const MOST_SHAPES: usize = 10_000;

/// By the statement's shape.
pub struct LocalWrites(Cache<u128, u8>);

impl Default for LocalWrites {
    fn default() -> Self {
        Self(Cache::new(MOST_SHAPES))
    }
}

impl LocalWrites {
    pub fn stays_local(&self, shape: u128) -> bool {
        self.0.get(&shape) == Some(ENOUGH)
    }

    pub fn learn(&self, shape: u128, stayed: bool) {
        self.0.insert(shape, if stayed { ENOUGH.min(self.0.get(&shape).unwrap_or(0) + 1) } else { 0 });
    }

    /// Whether this is a shard's refusal to commit while its outbox has a row.
    pub fn needs_other_shards(error: &Error) -> bool {
        error.field(b'W').is_some_and(|context| context.contains("shardwire.guard_outbox()"))
    }
}
