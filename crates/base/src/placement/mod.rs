//! Maps a key to a partition, and the partition to a shard. Stored rows depend on the result, so changing it needs a
//! data migration.

mod hash;
mod hash_part;
mod key;
mod map;
mod rules;
mod shard_set;
mod unit;

pub use hash::HashFunction;
pub use hash_part::HashPart;
pub use key::{Key, KeyType};
pub use map::{ColoId, Epoch, Layout, ShardMap};
pub use rules::{Distribution, Rule, Rules, TableName};
pub use shard_set::{ShardId, ShardSet};
pub use unit::{PlacedKey, Unit};
