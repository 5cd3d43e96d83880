//! Key to partition to shard. No I/O.
