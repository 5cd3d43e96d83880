//! Keeps a statement over several shards from missing a row that another transaction moves meanwhile.
//!
//! Under `READ COMMITTED`, a statement that locks or changes a row follows it to its latest version. If that is on
//! another shard, the statement finds the row gone from the old one, and too new for its snapshot of the other. So it
//! counts the moves from its shards before and after it runs, and runs again if there was one.

use std::collections::VecDeque;

use bytes::Bytes;

use crate::Execution;
use crate::budget::Budget;
use crate::rows::{self, Rows};
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardSet;
use shardwire_base::sqlstate;
use shardwire_base::wire::{Format, Parameter};
use shardwire_cluster::connection::ReplyAction;
use shardwire_planner::write::{Stage, Step};
use shardwire_planner::{Arguments, Footprint, Node};
use shardwire_txn::transaction::Transaction;

const COUNT: &str = "SELECT shardwire.count_moves($1)";
const MOST_ATTEMPTS: usize = 30;
/// A locking read that returns more cannot run again.
const MOST_HELD_BYTES: usize = 16 << 20;

pub struct MoveCounts {
    shards: ShardSet,
    /// A JSON array of the names of the statement's tables, or NULL for all.
    tables: Parameter,
    before: Vec<Option<String>>,
}

/// The rows of a locking read that has been read ahead.
pub struct LockedRows {
    ahead: VecDeque<Bytes>,
    rest: Rows,
    /// Set if the read has yet to end, and so to be checked.
    counts: Option<MoveCounts>,
    budget: Budget,
}

impl MoveCounts {
    /// `None` if the statement cannot miss a row.
    pub fn of(node: &Node, execution: &Execution<'_>) -> Option<Self> {
        let Execution { txn, statement, parameters, parameter_types: types, .. } = execution;
        // The claims of a confined statement tell of moves already.
        if !txn.needs_statement_snapshot() || txn.confinement().is_some() {
            return None;
        }
        let (arguments, map) = (Arguments { statement, parameters, types }, &txn.topology().map);
        let has_verb = || {
            let changes =
                |at: usize| statement.is_any(at, "update delete merge") && !statement.is_word(at.wrapping_sub(1), "do");
            (0..statement.tokens.len()).any(changes)
        };
        let (shards, footprints): (_, Option<Vec<&Footprint>>) = match node {
            Node::Read(read) if statement.locks_rows() => (read.shards(&arguments, map), Some(vec![&read.footprint])),
            Node::Write(write) if !write.stores_plain_values() && (has_verb() || statement.locks_rows()) => {
                (write.shards(&arguments, map), write.stages.iter().map(footprint).collect())
            }
            _ => return None,
        };
        let names = footprints
            .map(|all| all.iter().flat_map(|it| &it.scans).map(|scan| scan.table.as_str()).collect::<Vec<_>>());
        let has_sharded_table = names.as_ref().is_none_or(|names| !names.is_empty());
        let value = names.map(|names| serde_json::Value::from(names).to_string().into());
        let tables = Parameter { value, format: Format::Text };
        (shards.len() > 1 && has_sharded_table).then_some(Self { shards, tables, before: Vec::new() })
    }

    pub async fn open(mut self, node: &Node, execution: &mut Execution<'_>) -> Result<Rows> {
        execution.txn.begin_implicit();
        self.before = self.count(execution.txn).await?;
        if execution.paced {
            let rest = rows::open_once(node, execution).await?;
            return Ok(LockedRows::new(rest, self, execution.txn).into());
        }
        for _ in 0..MOST_ATTEMPTS {
            execution.txn.begin_attempt();
            match self.attempt(node, execution).await {
                Ok(Some(rows)) => return execution.txn.keep_attempt().map(|()| rows),
                Ok(None) => execution.txn.undo_attempt().await?,
                Err(error) => return execution.txn.forget_attempt().and(Err(error)),
            }
        }
        Err(moved())
    }

    /// `None` if it must run again.
    async fn attempt(&mut self, node: &Node, execution: &mut Execution<'_>) -> Result<Option<Rows>> {
        let (mut rows, txn) = (rows::open_once(node, execution).await?, &mut *execution.txn);
        if let Node::Read(_) = node {
            let counts = Self { shards: self.shards.clone(), tables: self.tables.clone(), before: self.before.clone() };
            let mut locked = LockedRows::new(rows, counts, txn);
            if !locked.read_ahead(txn).await? {
                return Ok(Some(locked.into()));
            }
            rows = locked.into();
        }
        rows.pause(txn).await?;
        let now = self.count(txn).await?;
        if std::mem::replace(&mut self.before, now) == self.before {
            return Ok(Some(rows));
        }
        rows.finish(txn).await.map(|_| None)
    }

    async fn count(&self, txn: &mut Transaction) -> Result<Vec<Option<String>>> {
        txn.join(&self.shards, Access::Read).await?;
        for shard in self.shards.iter() {
            let connection = txn.connection(shard)?;
            connection.send_prepared(COUNT, std::slice::from_ref(&self.tables), ReplyAction::Keep);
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
    fn new(rest: Rows, counts: MoveCounts, txn: &Transaction) -> Self {
        Self { ahead: VecDeque::new(), rest, counts: Some(counts), budget: Budget::new(txn) }
    }

    /// Returns whether that was all of them.
    async fn read_ahead(&mut self, txn: &mut Transaction) -> Result<bool> {
        while let Some(row) = self.rest.next(txn).await? {
            let fits = self.budget.charge_if_spare(row.len(), MOST_HELD_BYTES);
            self.ahead.push_back(row);
            if !fits {
                return Ok(false);
            }
        }
        self.counts = None;
        Ok(true)
    }

    pub async fn next(&mut self, txn: &mut Transaction) -> Result<Option<Bytes>> {
        if let Some(row) = self.ahead.pop_front() {
            return Ok(Some(row));
        }
        let row = self.rest.next(txn).await?;
        if let Some(counts) = self.counts.take_if(|_| row.is_none()) {
            self.rest.pause(txn).await?;
            if counts.count(txn).await? != counts.before {
                return Err(moved());
            }
        }
        Ok(row)
    }

    pub async fn pause(&mut self, txn: &mut Transaction) -> Result<()> {
        self.rest.pause(txn).await
    }

    pub async fn finish(self, txn: &mut Transaction) -> Result<Option<String>> {
        self.rest.finish(txn).await
    }
}

/// The sharded tables whose rows a stage may lock. `None` if they are not known.
fn footprint(stage: &Stage) -> Option<&Footprint> {
    static NONE: Footprint = Footprint { needs_home: false, scans: Vec::new() };
    match &stage.step {
        Step::Read(read) => Some(&read.footprint),
        Step::Spread(spread) => Some(spread.statement.footprint()),
        Step::Split(_) | Step::Reference(_) => Some(&NONE),
        _ => None,
    }
}

fn moved() -> Error {
    Error::new(sqlstate::T_R_SERIALIZATION_FAILURE, "a row to be locked may have been moved to another shard")
        .with_detail("Other transactions changed the shard keys of rows of its tables while the statement ran.")
        .with_hint("The transaction might succeed if retried.")
}
