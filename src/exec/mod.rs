//! Runs plans, one file per node.

pub mod copy;
pub mod ddl;
pub mod planning;
pub mod read;
pub mod rows;
pub mod shard_rows;
pub mod write;
