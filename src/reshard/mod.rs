//! Moving partitions to new shards under load.
