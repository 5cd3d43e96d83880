//! Transactions over shards: commit, recovery, deadlocks, snapshots.

pub mod cancel;
pub mod commit;
pub mod deadlock;
pub mod participant;
pub mod recovery;
pub mod settings;
pub mod snapshot;
pub mod transaction;
