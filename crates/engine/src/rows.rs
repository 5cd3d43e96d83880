//! The rows of a running plan, whatever its root. They are pulled, and borrow nothing between calls.

use bytes::Bytes;

use super::Execution;
use super::read::{self, Binding, ReadRows};
use super::write::{self, LockedRows, MoveCounts, Written};
use shardwire_base::error::{Error, Result};
use shardwire_planner::Node;
use shardwire_txn::transaction::Transaction;

pub enum Rows {
    Read(ReadRows),
    Written(Written),
    Locked(Box<LockedRows>),
    /// Rows that are all at hand, and a command tag.
    Made(std::vec::IntoIter<Bytes>, String),
}

/// Starts a read or a write. `EXPLAIN` and schema changes run such plans inside their own.
pub(crate) async fn open_query(node: &Node, execution: &mut Execution<'_>) -> Result<Rows> {
    match MoveCounts::of(node, execution) {
        Some(counts) => Box::pin(counts.open(node, execution)).await,
        None => open_once(node, execution).await,
    }
}

pub(crate) async fn open_once(node: &Node, execution: &mut Execution<'_>) -> Result<Rows> {
    let rows = match node {
        Node::Read(read) => {
            let binding = Binding::of(execution);
            read::open_available(read, execution.txn, binding).await.map(Rows::Read)
        }
        Node::Write(change) => Box::pin(write::open(change, execution, None)).await.map(Rows::Written),
        _ => Err(Error::refused(
            "a query inside a schema change cannot itself change the schema",
            "Run the two as separate statements.",
        )),
    };
    // Every query has been opened by now, and has its own reference to the statement's snapshot.
    rows.inspect(|_| execution.txn.release_snapshots())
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
