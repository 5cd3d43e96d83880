//! The rows of a running plan, whatever its root. They are pulled, and borrow nothing between calls.

use std::sync::Arc;

use bytes::Bytes;

use super::Execution;
use super::keys::upsert;
use super::read::trace::Trace;
use super::read::{self, Binding, ReadRows};
use super::write::{self, LockedRows, Written, key_update, moving_rows};
use shardwire_base::error::{Error, Result};
use shardwire_planner::write::Write;
use shardwire_planner::{Node, Read};
use shardwire_txn::transaction::Transaction;

pub enum Rows {
    Read(ReadRows),
    Written(Written),
    Locked(Box<LockedRows>),
    /// Rows that are all at hand, and a command tag.
    Made(std::vec::IntoIter<Bytes>, String),
}

/// The plan of a read or a write. `COPY`, `EXPLAIN` and schema changes run such plans inside their own.
#[derive(Clone, Copy)]
pub(crate) enum Query<'a> {
    Read(&'a Read),
    Write(&'a Write),
}

/// Starts a query, and runs it again as often as the rows of other shards call for.
pub(crate) async fn open_query(
    query: Query<'_>,
    execution: &mut Execution<'_>,
    trace: Option<&Arc<Trace>>,
) -> Result<Rows> {
    match query {
        Query::Write(write @ Write { upsert: Some(upsert), .. }) => {
            Box::pin(upsert::run(upsert, write, execution, trace)).await
        }
        Query::Write(write) => match write::movable_key(write, &execution.statement) {
            Some(key) => Box::pin(key_update::open(write, key, execution, trace)).await,
            None => moving_rows::open(query, execution, trace).await,
        },
        Query::Read(_) => moving_rows::open(query, execution, trace).await,
    }
}

impl<'a> Query<'a> {
    pub fn of(node: &'a Node) -> Result<Self> {
        match node {
            Node::Read(read) => Ok(Self::Read(read)),
            Node::Write(write) => Ok(Self::Write(write)),
            _ => Err(Error::refused(
                "a query inside a schema change cannot itself change the schema",
                "Run the two as separate statements.",
            )),
        }
    }

    /// Starts one run of it.
    pub async fn open(self, execution: &mut Execution<'_>, trace: Option<&Arc<Trace>>) -> Result<Rows> {
        let rows = match self {
            Self::Read(read) => {
                let binding = Binding { trace, ..Binding::of(execution) };
                read::open_available(read, execution.txn, binding).await.map(Rows::Read)
            }
            Self::Write(change) => Box::pin(write::open(change, execution, trace)).await.map(Rows::Written),
        };
        // Every query has been opened by now, and has its own reference to the statement's snapshot.
        rows.inspect(|_| execution.txn.release_snapshots())
    }
}

impl Rows {
    /// The next whole `DataRow` frame, in the client's formats.
    pub async fn next(&mut self, txn: &mut Transaction) -> Result<Option<Bytes>> {
        match self {
            Self::Read(rows) => rows.next(txn).await,
            Self::Written(rows) => rows.next(txn).await,
            Self::Locked(rows) => Box::pin(rows.next(txn)).await,
            Self::Made(rows, _) => Ok(rows.next()),
        }
    }

    /// Leaves no reply in flight.
    pub async fn pause(&mut self, txn: &mut Transaction) -> Result<()> {
        match self {
            Self::Read(rows) => rows.pause(txn).await,
            Self::Written(rows) => rows.pause(txn).await,
            Self::Locked(rows) => Box::pin(rows.pause(txn)).await,
            Self::Made(..) => Ok(()),
        }
    }

    /// Returns the command tag, unless it is that of a `SELECT`.
    pub async fn finish(self, txn: &mut Transaction) -> Result<Option<String>> {
        match self {
            Self::Read(rows) => rows.finish(txn).await.map(|()| None),
            Self::Written(rows) => rows.finish(txn).await,
            Self::Locked(rows) => Box::pin(rows.finish(txn)).await,
            Self::Made(_, tag) => Ok(Some(tag)),
        }
    }
}
