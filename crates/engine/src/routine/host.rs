//! What stepping through a routine needs of the client's session.

use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::{BoundSql, RoutineState};
use crate::copy::CopyStream;
use shardwire_base::error::Result;
use shardwire_base::wire::{Column, Format};
use shardwire_txn::transaction::Transaction;

pub trait Host: Send {
    fn parts(&mut self) -> (&mut Transaction, &mut dyn CopyStream);

    fn txn(&mut self) -> &mut Transaction {
        self.parts().0
    }

    fn state(&mut self) -> &mut RoutineState;

    fn routing<'a>(&'a mut self, query: &'a BoundSql) -> BoxFuture<'a, Result<Routing>>;

    /// Runs a statement as it stands. If that calls a routine which needs several shards, it is refused.
    fn open<'a>(&'a mut self, query: &'a BoundSql, reading: Reading<'a>) -> BoxFuture<'a, Result<Batch>>;

    /// More rows of a portal that [`Batch::portal`] named.
    fn fetch<'a>(&'a mut self, portal: &'a str, max_rows: u32) -> BoxFuture<'a, Result<Batch>>;

    fn close<'a>(&'a mut self, portal: &'a str) -> BoxFuture<'a, Result<()>>;

    /// Forgets the portals that the rollback to a savepoint with this serial has closed.
    fn forget_portals_since(&mut self, serial: u64);

    fn end_transaction(&mut self, commits: bool) -> BoxFuture<'_, Result<()>>;
}

#[derive(Clone, Copy, Default)]
pub struct Routing {
    /// The statement calls a routine that no one shard can run.
    pub needs_steps: bool,
    pub may_write: bool,
    /// It may read the setting `role`.
    pub reads_role: bool,
}

/// How a statement's replies are taken.
#[derive(Default)]
pub struct Reading<'a> {
    pub formats: &'a [Format],
    /// 0 is all.
    pub max_rows: u32,
    /// Receives the notices in place of the client, even if the statement fails.
    pub notices: Option<&'a mut Vec<Bytes>>,
}

#[derive(Default)]
pub struct Batch {
    /// `None` for a statement that returns no rows, and in all but the first batch.
    pub columns: Option<Vec<Column>>,
    /// Whole `DataRow` frames.
    pub rows: Vec<Bytes>,
    pub tag: String,
    /// Set if there may be more rows. The portal must then be closed, or fetched to its end.
    pub portal: Option<String>,
}
