//! Keeps a statement over several shards from missing a row that another transaction moves meanwhile.
//!
//! Under `READ COMMITTED`, a statement that locks or changes a row follows it to its latest version. If that is on
//! another shard, the statement finds the row gone from the old one, and too new for its snapshot of the other. So each
//! shard counts the moves from it before the statement, and again behind each request for rows. Both questions travel
//! with the statement's own requests. If the count has changed, the statement runs again.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;

use crate::Execution;
use crate::budget::Budget;
use crate::read::trace::Trace;
use crate::rows::{Query, Rows};
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardSet;
use shardwire_base::sqlstate;
use shardwire_base::wire::Parameter;
use shardwire_cluster::connection::{Connection, ReplyAction};
use shardwire_planner::Arguments;
use shardwire_txn::transaction::Transaction;

const MOVED: &str = "a row to be locked may have been moved to another shard";
const MOST_ATTEMPTS: usize = 30;
/// From this attempt on, new moves wait for the statement, which could otherwise chase a row for ever.
const FIRST_SHIELDED_ATTEMPT: usize = 2;
/// The advisory lock that says so.
const RERUN_GATE: i64 = i64::from_be_bytes(*b"swctmove");
/// A locking read that returns more cannot run again.
const MOST_HELD_BYTES: usize = 16 << 20;

/// The rows of a locking read that has been read ahead, or is fetched in batches.
pub struct LockedRows {
    ahead: VecDeque<Bytes>,
    rest: Rows,
    /// Set if it is fetched in batches. Other statements may run in between, so the shards cannot keep its counts.
    counts: Option<MoveCounts>,
    budget: Budget,
}

struct MoveCounts {
    shards: ShardSet,
    tables: Parameter,
    before: Vec<Option<String>>,
}

pub async fn open(query: Query<'_>, execution: &mut Execution<'_>, trace: Option<&Arc<Trace>>) -> Result<Rows> {
    let Some((shards, tables)) = watched(query, execution).filter(|_| trace.is_none_or(|trace| trace.runs())) else {
        return query.open(execution, trace).await;
    };
    if execution.paced {
        execution.txn.begin_implicit();
        let mut counts = MoveCounts { shards, tables, before: Vec::new() };
        counts.before = counts.read(execution.txn).await?;
        let rest = Box::pin(query.open(execution, trace)).await?;
        return Ok(LockedRows { counts: Some(counts), ..LockedRows::new(rest, execution.txn) }.into());
    }
    let mut gates = Vec::new();
    for number in 0..MOST_ATTEMPTS {
        if number == FIRST_SHIELDED_ATTEMPT {
            let topology = execution.txn.topology().clone();
            for shard in execution.txn.held().iter() {
                gates.push(topology.shard(shard)?.close_shared_gate(RERUN_GATE).boxed().await?);
            }
        }
        execution.txn.begin_attempt();
        execution.txn.watch_moves(tables.clone());
        let (outcome, txn) = (Box::pin(attempt(query, execution, trace)).await, &mut *execution.txn);
        match outcome {
            Ok(rows) => return txn.keep_attempt().map(|()| rows),
            Err(error) if !error.is_from_postgres() && error.message() == MOVED => abandon_attempt(txn).await?,
            Err(error) => return txn.forget_attempt().and(Err(error)),
        }
    }
    Err(moved())
}

/// Undoes an attempt that has failed on one shard, and may still be running on others.
pub(super) async fn abandon_attempt(txn: &mut Transaction) -> Result<()> {
    for participant in txn.participants_mut() {
        participant.interrupt().await;
    }
    txn.undo_attempt().await?;
    txn.release_snapshots();
    txn.cancel_handle().check()
}

/// Has a statement that may move rows from these shards wait for those that keep running again. It must not have
/// locked its rows yet.
pub(super) async fn yield_to_reruns(shards: &ShardSet, txn: &mut Transaction) -> Result<()> {
    txn.join(shards, Access::Read).await?;
    let key = [Parameter::text(RERUN_GATE.to_string())];
    for shard in shards.iter() {
        txn.connection(shard)?.send_prepared("SELECT shardwire.yield_to_reruns($1)", &key, ReplyAction::Swallow);
    }
    Ok(())
}

/// The shards that the query is known to use, and the tables whose moves matter. `None` if it cannot miss a row.
fn watched(query: Query<'_>, execution: &Execution<'_>) -> Option<(ShardSet, Parameter)> {
    let Execution { txn, statement, parameters, parameter_types: types, .. } = execution;
    let (arguments, map) = (Arguments { statement, parameters, types }, &txn.topology().map);
    // The claims of a confined statement tell of moves already.
    let may_miss =
        |tables: &[String]| !tables.is_empty() && txn.needs_statement_snapshot() && txn.confinement().is_none();
    let (tables, shards, may_find_more) = match query {
        Query::Read(read) if may_miss(&read.locked_tables) => {
            (&read.locked_tables, read.shards(&arguments, map), false)
        }
        Query::Write(write) if may_miss(&write.locked_tables) => {
            (&write.locked_tables, write.shards(&arguments, map), write.stages.len() > 1)
        }
        _ => return None,
    };
    (shards.len() > 1 || may_find_more).then(|| (shards, Parameter::text(crate::keys::calls::json(tables))))
}

/// Runs a write to its end, and a read as far as its rows can be held.
async fn attempt(query: Query<'_>, execution: &mut Execution<'_>, trace: Option<&Arc<Trace>>) -> Result<Rows> {
    let (mut rows, txn) = (query.open(execution, trace).await?, &mut *execution.txn);
    if let Query::Read(_) = query {
        let mut locked = LockedRows::new(rows, txn);
        locked.read_ahead(txn).await?;
        rows = locked.into();
    }
    rows.pause(txn).await.map(|()| rows)
}

/// Queues a query that has a row if a row has moved since [`Transaction::watch_moves`].
pub fn ask_about_moves(connection: &mut Connection) {
    connection.send_prepared("SELECT WHERE shardwire.has_new_moves()", &[], ReplyAction::Keep);
}

pub fn moved() -> Error {
    Error::new(sqlstate::T_R_SERIALIZATION_FAILURE, MOVED)
        .with_detail("Other transactions changed the shard keys of rows of its tables while the statement ran.")
        .with_hint("The transaction might succeed if retried.")
}

impl MoveCounts {
    async fn read(&self, txn: &mut Transaction) -> Result<Vec<Option<String>>> {
        txn.join(&self.shards, Access::Read).await?;
        for shard in self.shards.iter() {
            let (connection, tables) = (txn.connection(shard)?, std::slice::from_ref(&self.tables));
            connection.send_prepared("SELECT shardwire.count_moves($1)", tables, ReplyAction::Keep);
            connection.flush().await?;
        }
        let mut counts = Vec::new();
        for shard in self.shards.iter() {
            counts.extend(txn.connection(shard)?.answer().await?.rows.concat());
        }
        Ok(counts)
    }
}

impl From<LockedRows> for Rows {
    fn from(rows: LockedRows) -> Self {
        Self::Locked(Box::new(rows))
    }
}

impl LockedRows {
    fn new(rest: Rows, txn: &Transaction) -> Self {
        Self { ahead: VecDeque::new(), rest, counts: None, budget: Budget::new(txn) }
    }

    async fn read_ahead(&mut self, txn: &mut Transaction) -> Result<()> {
        while let Some(row) = self.rest.next(txn).await? {
            let fits = self.budget.charge_if_spare(row.len(), MOST_HELD_BYTES);
            self.ahead.push_back(row);
            if !fits {
                break;
            }
        }
        Ok(())
    }

    pub async fn next(&mut self, txn: &mut Transaction) -> Result<Option<Bytes>> {
        if let Some(row) = self.ahead.pop_front() {
            return Ok(Some(row));
        }
        let row = self.rest.next(txn).await?;
        if row.is_none() {
            self.pause(txn).await?;
            self.counts = None;
        }
        Ok(row)
    }

    /// The client may never fetch another batch, so the rows so far must be known to have no gap.
    pub async fn pause(&mut self, txn: &mut Transaction) -> Result<()> {
        self.rest.pause(txn).await?;
        match &self.counts {
            Some(counts) if counts.read(txn).await? != counts.before => Err(moved()),
            _ => Ok(()),
        }
    }

    pub async fn finish(self, txn: &mut Transaction) -> Result<Option<String>> {
        self.rest.finish(txn).await
    }
}
