//! Key → partition → shard. Rows outlive the code, so nothing here changes without a migration.

mod hash;
mod key;
mod map;
mod rules;
mod shard_set;

pub use hash::HashFunction;
pub use key::{Key, KeyType};
pub use map::{ColoId, Epoch, Layout, ShardMap};
pub use rules::{Distribution, Rule, Rules, TableName};
pub use shard_set::{ShardId, ShardSet};
