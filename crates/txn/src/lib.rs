//! Transactions over shards: participants, commit, snapshots, recovery and deadlocks.

pub mod block;
pub mod cancel;
mod client_state;
pub mod clock;
mod cluster_view;
pub mod commit;
pub mod deadlock;
pub mod decision;
pub mod participant;
mod participants;
mod pinning;
pub mod recovery;
pub mod restore_point;
pub mod row_usage;
mod sequence_values;
pub mod settings;
pub mod snapshot;
mod timeouts;
pub mod transaction;
