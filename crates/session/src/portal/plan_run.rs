//! A portal over several shards: runs its plan in the engine, and streams the rows to the client.

use std::sync::Arc;

use bytes::{BufMut, Bytes};

use super::BoundStatement;
use super::cursor::History;
use super::position::Positioning;
use crate::prepared::changed_result;
use crate::session_effects::SessionEffects;
use crate::socket::{FULL_BYTES, Socket};
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::wire::{Column, backend};
use shardwire_engine::look_up::Located;
use shardwire_engine::plan_cache::DescribedPlan;
use shardwire_engine::row_store::RowStore;
use shardwire_engine::rows::Rows;
use shardwire_engine::{self as engine, CursorRow, Execution};
use shardwire_planner::{Arguments, Node, Plan, Route};
use shardwire_txn::snapshot::EarlyRun;
use shardwire_txn::transaction::Transaction;

pub struct PlanRun {
    pub bound: BoundStatement,
    route: Arc<Route>,
    described: Arc<DescribedPlan>,
    pub(super) state: RunState,
    /// How many rows have been passed.
    pub(super) position: i64,
    pub(super) history: History,
    /// A `BINARY` cursor, which answers even a simple query in binary.
    pub declared_binary: bool,
    /// A cursor that stores all its rows as soon as it moves.
    pub(super) stores_rows: bool,
    pub(super) positioning: Positioning,
    /// For a write with `WHERE CURRENT OF`.
    pub cursor_row: Option<CursorRow>,
    /// What the command tag of a query starts with.
    pub verb: &'static str,
    /// Where the rows of its unique values are.
    pub located: Option<Located>,
}

pub(super) enum RunState {
    Pending,
    Open(Box<Rows>),
    /// All rows of a cursor that can scroll, or that outlives its transaction.
    /// Until the transaction ends, the run is kept open for its snapshot, which keeps the rows' `ctid`s in use.
    Stored(Box<RowStore>, Option<Box<Rows>>),
    /// A cursor whose query has failed, with the error for the next `FETCH`.
    Failed(Error),
    Done,
}

/// What a run borrows from its session. No shard may owe the client a relayed reply meanwhile.
pub struct RunContext<'a> {
    pub txn: &'a mut Transaction,
    pub socket: &'a mut Socket,
}

impl<'a> RunContext<'a> {
    pub fn new(txn: &'a mut Transaction, socket: &'a mut Socket) -> Self {
        Self { txn, socket }
    }

    fn pass_notices(&mut self) {
        self.socket.pass(self.txn.take_notices());
    }
}

impl PlanRun {
    pub fn new(bound: BoundStatement, route: Arc<Route>, described: Arc<DescribedPlan>) -> Box<Self> {
        let (state, history) = (RunState::Pending, History::Forbidden);
        Box::new(Self {
            bound,
            route,
            described,
            state,
            position: 0,
            history,
            declared_binary: false,
            stores_rows: false,
            positioning: Positioning::default(),
            cursor_row: None,
            verb: "SELECT",
            located: None,
        })
    }

    /// Those that the client sees.
    pub fn columns(&self) -> Option<&[Column]> {
        let all = self.all_columns()?;
        all.get(..all.len().saturating_sub(self.positioning.hidden_columns()))
    }

    pub fn plan(&self) -> &Plan {
        &self.described.plan
    }

    pub(super) fn all_columns(&self) -> Option<&[Column]> {
        self.described.description.as_ref()?.columns.as_deref()
    }

    pub fn route(&self) -> &Route {
        &self.route
    }

    /// Ends a run that has not started.
    pub fn skip(&mut self) {
        self.state = RunState::Done;
    }

    pub fn parameter_types(&self) -> &[u32] {
        self.described.description.as_ref().map_or(self.bound.prepared.types(), |told| &told.parameter_types)
    }

    pub fn with_arguments<T>(&self, take: impl FnOnce(&Plan, &Arguments<'_>) -> T) -> T {
        let statement = &self.bound.prepared.statement();
        take(
            &self.described.plan,
            &Arguments { statement, parameters: &self.bound.parameters, types: self.parameter_types() },
        )
    }

    pub fn is_pending(&self) -> bool {
        matches!(self.state, RunState::Pending)
    }

    /// Whether the session must step through its routines before it can give rows.
    pub fn awaits_routines(&self) -> bool {
        self.is_pending() && matches!(self.plan().root, Node::Routine)
    }

    /// Takes the result of its routines.
    pub fn supply(&mut self, rows: RowStore, tag: String) {
        let end = Box::new(Rows::Made(Default::default(), tag));
        self.state =
            if self.columns().is_some() { RunState::Stored(Box::new(rows), Some(end)) } else { RunState::Open(end) };
    }

    /// The shard of each row of an `INSERT` that has ended, in order, if that is known.
    pub fn take_dealt(&mut self) -> Vec<ShardId> {
        let RunState::Open(rows) = &mut self.state else { return Vec::new() };
        if let Rows::Written(written) = &mut **rows { written.take_dealt() } else { Vec::new() }
    }

    pub(super) fn is_read(&self) -> bool {
        self.route.describable && self.route.access == Access::Read
    }

    pub(super) fn is_unfinished_write(&self) -> bool {
        self.route.access == Access::Write && matches!(self.state, RunState::Open(_))
    }

    /// Postgres lets a portal that returns rows be executed past its end, and no other.
    pub fn is_spent(&self) -> bool {
        matches!(self.state, RunState::Done) && self.columns().is_none()
    }

    /// The shards see the parameters only at Execute, but Postgres reports bad ones at Bind.
    pub async fn check_parameters(&self, cx: &mut RunContext<'_>) -> Result<()> {
        let (types, parameters) = (self.parameter_types(), &self.bound.parameters);
        self.bound.check_counts(types.len(), self.columns())?;
        if types.iter().zip(parameters).any(|(&oid, parameter)| parameter.looks_invalid(oid)) {
            cx.socket.unless_gone(cx.txn.ask(|connection| connection.check_values(types, parameters))).await?;
        }
        Ok(())
    }

    /// Returns the command tag, or suspends the portal after `max_rows`.
    pub async fn execute(&mut self, max_rows: u32, cx: &mut RunContext<'_>) -> Result<Option<String>> {
        if self.is_pending() && max_rows == 0 && self.can_run_twice() {
            self.start_early(EarlyRun::InTransaction, cx).await?;
        } else if self.is_pending() {
            self.start(max_rows > 0, cx).await?;
        }
        let wanted = if max_rows == 0 { i64::MAX } else { max_rows.into() };
        let sent = self.pass_rows(wanted, true, cx).await?;
        if sent == wanted {
            self.pause(cx).await?;
            cx.socket.out().put_slice(backend::PORTAL_SUSPENDED);
            return Ok(None);
        }
        Ok(Some(match self.finish(cx).await? {
            None => format!("{} {sent}", self.verb),
            // When a write's rows are fetched in batches, Postgres's command tag counts only the last batch.
            Some(tag) if self.position > sent => {
                format!("{}{sent}", tag.trim_end_matches(|c: char| c.is_ascii_digit()))
            }
            Some(tag) => tag,
        }))
    }

    /// Whether it is one query on each shard, which leaves nothing behind there.
    pub fn can_run_twice(&self) -> bool {
        let (Node::Read(read), effects) = (&self.plan().root, &self.route.effects) else { return false };
        let steps = &read.steps;
        let is_one_query = steps.exchanges.is_empty() && steps.checks.is_empty() && !steps.reads_clock;
        let has_effects =
            !effects.is_empty() || effects.advances_sequence || effects.reads_currval || effects.stages_policies;
        is_one_query && !has_effects && self.is_read() && !self.bound.prepared.statement().locks_rows()
    }

    /// Returns whether the engine made use of `early_run`.
    pub async fn start_early(&mut self, early_run: EarlyRun, cx: &mut RunContext<'_>) -> Result<bool> {
        cx.txn.allow_early_run(early_run);
        let started = self.start(false, cx).await;
        let unused = cx.txn.allow_early_run(EarlyRun::Never);
        started.map(|()| unused == EarlyRun::Never)
    }

    /// `paced` says that the client fetches the rows in batches, and may run other statements in between.
    pub async fn start(&mut self, paced: bool, cx: &mut RunContext<'_>) -> Result<()> {
        if matches!(self.plan().root, Node::Routine) {
            return Ok(());
        }
        let mut execution = Execution {
            txn: cx.txn,
            statement: self.bound.prepared.statement(),
            parameters: &self.bound.parameters,
            parameter_types: self.parameter_types(),
            columns: self.all_columns(),
            result_formats: &self.bound.formats,
            paced: paced && self.route.access == Access::Read,
            cursor_row: self.cursor_row.as_ref(),
        };
        let (route, plan) = (&self.route, &self.described.plan);
        let started = match &self.located {
            Some(located) => Box::pin(located.start(route, plan, &mut execution, cx.socket)).await,
            None => engine::start(route, plan, &mut execution, cx.socket).await,
        };
        self.state = RunState::Open(Box::new(started.map_err(|error| self.without_position(error))?));
        cx.pass_notices();
        Ok(())
    }

    pub(super) async fn next_row(&mut self, cx: &mut RunContext<'_>) -> Result<Option<Bytes>> {
        let row = match &mut self.state {
            RunState::Open(rows) => cx.socket.unless_gone(rows.next(cx.txn)).await,
            RunState::Stored(rows, _) => rows.get(self.position as usize).await,
            RunState::Failed(error) => Err(error.clone()),
            RunState::Pending | RunState::Done => Ok(None),
        };
        let row = row.map_err(|error| self.without_position(error))?;
        self.history.note(row.as_ref());
        self.positioning.current.clone_from(&row);
        let Some(row) = row else { return Ok(None) };
        // Another router has changed the table, and this router's catalog is out of date.
        if Some(backend::row_values(&row)?.len()) != self.all_columns().map(<[_]>::len) {
            cx.txn.database().reload_catalog().await?;
            return Err(changed_result());
        }
        self.position += 1;
        Ok(Some(row))
    }

    /// Passes up to `wanted` rows, sending them if `send` is set, and returns how many there were.
    pub(super) async fn pass_rows(&mut self, wanted: i64, send: bool, cx: &mut RunContext<'_>) -> Result<i64> {
        for passed in 0..wanted {
            let Some(row) = self.next_row(cx).await? else { return Ok(passed) };
            if send {
                self.positioning.put_visible(&row, cx.socket.out())?;
            }
            if cx.socket.out().len() >= FULL_BYTES {
                cx.pass_notices();
                cx.socket.flush().await?;
                cx.txn.cancel_handle().check()?;
            }
        }
        Ok(wanted)
    }

    /// Frees the connections for other statements of the transaction.
    pub async fn pause(&mut self, cx: &mut RunContext<'_>) -> Result<()> {
        if let RunState::Open(rows) = &mut self.state {
            cx.socket.unless_gone(rows.pause(cx.txn)).await.map_err(|error| self.without_position(error))?;
        }
        cx.pass_notices();
        Ok(())
    }

    /// Returns the command tag, unless it is that of a `SELECT`.
    pub async fn finish(&mut self, cx: &mut RunContext<'_>) -> Result<Option<String>> {
        let rows = match std::mem::replace(&mut self.state, RunState::Done) {
            RunState::Open(rows) => rows,
            RunState::Stored(stored, rows) => {
                self.state = RunState::Stored(stored, None);
                let Some(rows) = rows else { return Ok(None) };
                rows
            }
            RunState::Pending | RunState::Failed(_) | RunState::Done => return Ok(None),
        };
        let tag = cx.socket.unless_gone(rows.finish(cx.txn)).await.map_err(|error| self.without_position(error))?;
        cx.pass_notices();
        if let Some(effects) = self.with_arguments(|_, arguments| SessionEffects::of(&self.route, arguments)) {
            Box::pin(effects.follow_distributed(cx.txn)).await?;
        }
        Ok(tag)
    }

    /// Removes an error's position, which refers to SQL that the router wrote and not to the client's statement.
    fn without_position(&self, error: Error) -> Error {
        if self.route.describable { error.without_field(b'P') } else { error }
    }
}
