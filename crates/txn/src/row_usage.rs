//! What all the statements and cursors of a router hold of other shards' rows.

use std::sync::atomic::AtomicUsize;

#[derive(Default)]
pub struct RowUsage {
    /// Limited by `gather_bytes_per_router`.
    pub memory_bytes: AtomicUsize,
    pub files: AtomicUsize,
    /// Limited by `temp_file_bytes`.
    pub file_bytes: AtomicUsize,
}
