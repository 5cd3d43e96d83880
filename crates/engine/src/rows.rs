//! The rows of a running plan, whatever its root. They are pulled, and borrow nothing between calls.

use std::sync::Arc;

use bytes::Bytes;

use super::read::{self, Binding, ReadRows};
use super::write::{self, Written};
use super::{Execution, ddl};
use shardwire_base::error::{Error, Result};
use shardwire_base::fail_point;
use shardwire_planner::{Node, Plan};
use shardwire_txn::transaction::Transaction;

pub enum Rows {
    Read(ReadRows),
    Written(Written),
    /// Rows that are all at hand, and a command tag.
    Made(std::vec::IntoIter<Bytes>, String),
}

pub async fn open(plan: &Arc<Plan>, execution: &mut Execution<'_>) -> Result<Rows> {
    let rows = open_node(&plan.root, execution).await?;
    fail_point::reach("plan.opened").await;
    Ok(rows)
}

pub(super) async fn open_node(node: &Node, execution: &mut Execution<'_>) -> Result<Rows> {
    Ok(match node {
        Node::Read(read) => {
            let binding = Binding::of(execution);
            Rows::Read(read::open(read, execution.txn, binding).await?)
        }
        Node::Explain(explain) => Rows::Made(read::explain(explain, execution).await?.into_iter(), "EXPLAIN".into()),
        Node::Write(change) => Rows::Written(Box::pin(write::open(change, execution)).await?),
        Node::CopyIn(_) | Node::CopyOut(_) => return Err(Error::internal("COPY needs the client's socket")),
        Node::Ddl(change) => {
            let ddl::Outcome { rows, tag } = Box::pin(ddl::run(change, execution)).await?;
            Rows::Made(rows.into_iter(), tag)
        }
    })
}

impl Rows {
    /// The next whole `DataRow` frame, in the client's formats.
    pub async fn next(&mut self, txn: &mut Transaction) -> Result<Option<Bytes>> {
        match self {
            Self::Read(rows) => rows.next(txn).await,
            Self::Written(rows) => rows.next(txn).await,
            Self::Made(rows, _) => Ok(rows.next()),
        }
    }

    /// Leaves no reply in flight.
    pub async fn pause(&mut self, txn: &mut Transaction) -> Result<()> {
        match self {
            Self::Read(rows) => rows.pause(txn).await,
            Self::Written(rows) => rows.pause(txn).await,
            Self::Made(..) => Ok(()),
        }
    }

    /// Returns the command tag, unless it is that of a `SELECT`.
    pub async fn finish(self, txn: &mut Transaction) -> Result<Option<String>> {
        match self {
            Self::Read(rows) => rows.finish(txn).await.map(|()| None),
            Self::Written(rows) => rows.finish(txn).await,
            Self::Made(_, tag) => Ok(Some(tag)),
        }
    }
}
