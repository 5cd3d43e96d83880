//! Runs the plans of statements that need several shards: reads, writes, `COPY`, schema changes and `EXPLAIN`.

pub mod budget;
pub mod copy;
mod ddl;
mod explain;
pub mod keys;
pub mod local_writes;
mod lock_wait;
pub mod look_up;
pub mod plan_cache;
pub mod planner_thread;
pub mod planning;
pub mod policies;
pub mod read;
pub mod routine;
pub mod row_store;
pub mod rows;
mod shard_rows;
mod start;
pub mod triggers;
mod write;

pub use self::start::start;
pub use self::write::{CursorRow, row_count};
use shardwire_base::wire::{Column, Format, Parameters};
use shardwire_sql::lexer::Statement;
use shardwire_txn::transaction::Transaction;

/// One run of a plan.
pub struct Execution<'a> {
    pub txn: &'a mut Transaction,
    pub statement: Statement<'a>,
    pub parameters: &'a Parameters,
    /// The parameters' types as Postgres resolved them.
    pub parameter_types: &'a [u32],
    /// What the client was told that the statement returns.
    pub columns: Option<&'a [Column]>,
    pub result_formats: &'a [Format],
    /// The client fetches the rows in batches, and may run other statements in between.
    pub paced: bool,
    /// Where the cursor of a `WHERE CURRENT OF` stands.
    pub cursor_row: Option<&'a CursorRow>,
}
