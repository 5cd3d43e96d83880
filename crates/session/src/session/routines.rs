//! Lends the session to the routines that the engine steps through. Each of their statements goes through a portal, as
//! a client's does, and its replies are captured.

use std::sync::Arc;
use std::time::Instant;

use futures_util::future::BoxFuture;

use super::Session;
use super::dispatch::{Dispatch, Timing};
use super::rewriting::Running;
use crate::portal::{BoundStatement, PlanRun, PortalLife, PortalState, Relayed, RunContext};
use crate::prepared::{Naming, Prepared};
use crate::session_effects::SessionEffects;
use shardwire_base::access::Access;
use shardwire_base::error::Result;
use shardwire_base::wire::{Format, HEADER_BYTES, Parameter, Reader, backend, utf8};
use shardwire_cluster::connection::{ReplyAction, Request};
use shardwire_engine::budget::Budget;
use shardwire_engine::copy::CopyStream;
use shardwire_engine::plan_cache::DescribedPlan;
use shardwire_engine::routine::{
    self, Batch, BoundSql, Host, Reading, RoutineState, Routing, ShardRows, Table, TriggerCall,
};
use shardwire_planner::{Arguments, Destination, Node, Plan, Route};
use shardwire_sql::command::Command;
use shardwire_sql::lexer::OwnedStatement;
use shardwire_txn::settings::ROLE;
use shardwire_txn::transaction::Transaction;

#[derive(Default)]
pub(super) struct Routines {
    pub state: RoutineState,
    /// The statement that is being bound has had its calls taken out, so those that are left are refused.
    is_reduced: bool,
}

impl Session {
    pub(super) fn steps_through(&self, route: &Route) -> bool {
        route.calls_routines && !self.routines.is_reduced
    }

    /// A portal for a statement that calls routines. Nothing runs until [`Self::run_routines`].
    pub(super) async fn routine_run(&mut self, bound: BoundStatement, route: &Route) -> Result<Box<PlanRun>> {
        let mut description = None;
        if route.describable {
            let describing = self.txn.describe(bound.prepared.statement().text, bound.prepared.types());
            let described = self.socket.unless_gone(describing).await?;
            bound.prepared.check_unchanged(&described)?;
            description = Some(Arc::new(described));
        }
        if std::mem::take(&mut self.batch.parse_owed) {
            self.reply(backend::PARSE_COMPLETE)?;
        }
        // Each statement that the routines run follows up its own effects.
        let mut own = Route::fixed(Destination::Distributed, Access::Write);
        own.describable = route.describable;
        let plan = Plan { root: Node::Routine, is_perishable: false };
        let run =
            PlanRun::new(bound, Arc::new(own), Arc::new(DescribedPlan { plan, description, made: Instant::now() }));
        run.check_parameters(&mut self.run_context()).await.map(|()| run)
    }

    /// Runs the statement to its end, and leaves its rows in the portal.
    pub(super) async fn run_routines(&mut self, run: &mut PlanRun, is_alone: bool) -> Result<()> {
        self.start_nesting().await?;
        let (rows, tag) = routine::run_client_statement(self, &query_of(run), &run.bound.formats, is_alone).await?;
        run.supply(rows, tag);
        Ok(())
    }

    /// Runs a cursor's query now, unless that is for its first `FETCH` to do.
    pub(super) async fn declare_routines(&mut self, run: &mut PlanRun, is_held: bool) -> Result<()> {
        self.start_nesting().await?;
        // Outside a block, Postgres too computes all rows at once.
        if self.txn.in_block() && routine::waits_for_fetch(self, &query_of(run), is_held).await? {
            return Ok(());
        }
        self.run_routines(run, false).await
    }

    /// Comes before the router runs any code for a statement.
    pub(super) async fn start_nesting(&mut self) -> Result<()> {
        self.routines.state.start_statement();
        // A portal that the client has bound would otherwise start with a routine's first statement, and with its role.
        if self.portals.has_pending() {
            self.drain().await?;
            self.portals.start_pending(&mut RunContext::new(&mut self.txn, &mut self.socket)).await?;
        }
        Ok(())
    }

    /// Runs a trigger's function, and returns the row that it returns. No shard may owe the client a reply.
    pub(super) fn run_trigger<'a>(&'a mut self, call: &'a TriggerCall) -> BoxFuture<'a, Result<Option<String>>> {
        Box::pin(routine::run_trigger(self, call))
    }

    /// Runs a statement with text parameters as if the client had sent it, and returns its rows.
    pub(super) fn run_nested(
        &mut self,
        sql: &str,
        types: &[u32],
        values: &[Option<String>],
    ) -> BoxFuture<'_, Result<Table>> {
        let parameter =
            |value: &Option<String>| Parameter { value: value.clone().map(Into::into), format: Format::Text };
        let query = BoundSql::new(sql, types, values.iter().map(parameter).collect());
        Box::pin(async move { routine::run_nested(self, &query).await })
    }

    /// The same, for a statement with a client's parameters.
    pub(super) fn run_bound(&mut self, bound: BoundStatement) -> BoxFuture<'_, Result<Table>> {
        let query = BoundSql::new(bound.prepared.statement().sql(), bound.prepared.types(), bound.parameters);
        Box::pin(async move { routine::run_nested(self, &query).await })
    }

    /// Binds the portal first if a statement is given, and closes it after its last row.
    async fn capture_portal(
        &mut self,
        name: &str,
        bound: Option<BoundStatement>,
        reading: Reading<'_>,
    ) -> Result<Batch> {
        self.socket.begin_capture(reading.notices.is_some(), Budget::new(&self.txn));
        let outcome = self.execute_captured(name, bound, reading.max_rows).await;
        (self.batch.relaying, self.routines.is_reduced) = (None, false);
        self.socket.pass(self.txn.take_notices());
        let (frames, notices, sorted) = self.socket.end_capture();
        reading.notices.into_iter().zip([notices]).for_each(|(kept, notices)| *kept = notices);
        let mut batch = Batch { tag: outcome?.unwrap_or_default(), ..Batch::default() };
        sorted?;
        for frame in frames {
            match frame[0] {
                b'T' => batch.columns = Some(backend::columns(&frame[HEADER_BYTES..])?),
                b'D' => batch.rows.push(frame),
                b'C' => batch.tag = utf8(Reader(&frame[HEADER_BYTES..]).cstr()?)?.to_owned(),
                b's' => batch.portal = Some(name.to_owned()),
                _ => {}
            }
        }
        if batch.portal.is_none() {
            self.close_portal(name.as_bytes()).await?;
        }
        Ok(batch)
    }

    async fn execute_captured(
        &mut self,
        name: &str,
        bound: Option<BoundStatement>,
        max_rows: u32,
    ) -> Result<Option<String>> {
        if let Some(bound) = bound {
            self.free_portal_name(name.as_bytes()).await?;
            // The query of a `DECLARE` has not been looked at.
            (self.hints.commented, self.routines.is_reduced) = (None, bound.prepared.command.is_none());
            match self.txn.caller_snapshot().filter(|_| can_borrow_snapshot(&bound)).map(str::to_owned) {
                Some(lender) => Box::pin(self.open_with_snapshot(&lender, name, bound)).await?,
                None => Box::pin(self.open_portal(name.as_bytes(), bound, ReplyAction::Swallow)).await?,
            }
            self.routines.is_reduced = false;
            self.describe_portal(name.as_bytes(), ReplyAction::Keep).await?;
        }
        let tag = Box::pin(self.run_portal(name.as_bytes(), max_rows)).await?;
        self.drain().await.map(|()| tag)
    }

    /// Opens a portal with the snapshot of the portals named `lender`. A plan finds those by itself.
    async fn open_with_snapshot(&mut self, lender: &str, name: &str, mut bound: BoundStatement) -> Result<()> {
        self.enter().await?;
        let prepared = Arc::clone(&bound.prepared);
        let (statement, types) = (prepared.statement(), prepared.types());
        let route = self.route(&statement, types).await?;
        if route.only_settings {
            return self.open_portal(name.as_bytes(), bound, ReplyAction::Swallow).await;
        }
        let arguments = Arguments { statement: &statement, parameters: &bound.parameters, types };
        // Only a plan can keep a data change to the rows of an earlier snapshot.
        let dispatch = match routine::changes_rows(&statement) {
            true => Dispatch::Distribute,
            false => self.dispatch(&route, &arguments, Timing::Later).await?,
        };
        let state = match dispatch {
            Dispatch::Distribute => PortalState::Distributed(self.plan_run(bound, route).await?),
            Dispatch::Relay(shard, _) => {
                let session_effects = SessionEffects::of(&route, &arguments);
                if let Some(rewritten) = self.rewrite(&route, &arguments, Running::Relayed(shard)).await? {
                    bound.replace(rewritten.source, rewritten.parameters);
                }
                let query = bound.prepared.statement();
                let request = Request { types, parameters: &bound.parameters, ..Request::new(query.text) };
                ShardRows::borrow_snapshot(lender, name, None, &query, &request, self.txn.connection(shard)?);
                let formats = Default::default();
                PortalState::Relayed(Relayed { shard, formats, session_effects, incidental: false, chosen_by: None })
            }
        };
        self.add_portal(name.as_bytes(), PortalLife::Transaction, state);
        Ok(())
    }
}

fn query_of(run: &PlanRun) -> BoundSql {
    run.with_arguments(|_, it| BoundSql::new(it.statement.sql(), it.types, it.parameters.to_vec()))
}

/// An `INSERT` reads what it needs in queries of its own, and Postgres lets none that locks rows borrow a snapshot.
fn can_borrow_snapshot(bound: &BoundStatement) -> bool {
    let statement = bound.prepared.statement();
    let is_apt = statement.is_any(0, "select with values table update delete merge") || statement.is_symbol(0, "(");
    is_apt && !statement.locks_rows() && bound.formats.is_empty()
}

impl Host for Session {
    fn parts(&mut self) -> (&mut Transaction, &mut dyn CopyStream) {
        (&mut self.txn, &mut self.socket)
    }

    fn state(&mut self) -> &mut RoutineState {
        &mut self.routines.state
    }

    fn routing<'a>(&'a mut self, query: &'a BoundSql) -> BoxFuture<'a, Result<Routing>> {
        Box::pin(async move {
            let (text, types) = (OwnedStatement::new(&query.sql)?, &query.arguments.types);
            let statement = &text.statement();
            if statement.tokens.is_empty() || Command::parse(statement).is_some() {
                return Ok(Routing::default());
            }
            self.enter().await?;
            let (route, arguments) = (
                self.route(statement, types).await?,
                Arguments { statement, parameters: &query.arguments.values, types },
            );
            let is_distributed = || route.destination(&arguments, &self.txn.topology().map) == Destination::Distributed;
            Ok(Routing {
                needs_steps: route.calls_routines && is_distributed(),
                may_write: route.access == Access::Write,
                reads_role: route.effects.settings_read.iter().any(|name| name == ROLE),
            })
        })
    }

    fn open<'a>(&'a mut self, query: &'a BoundSql, reading: Reading<'a>) -> BoxFuture<'a, Result<Batch>> {
        Box::pin(async move {
            let prepared =
                Prepared::new(OwnedStatement::new(&query.sql)?, query.arguments.types.clone(), Naming::Unnamed);
            let bound = BoundStatement {
                prepared,
                parameters: query.arguments.values.clone(),
                formats: reading.formats.into(),
            };
            let name = self.txn.new_portal_name();
            self.capture_portal(&name, Some(bound), reading).await
        })
    }

    fn fetch<'a>(&'a mut self, portal: &'a str, max_rows: u32) -> BoxFuture<'a, Result<Batch>> {
        Box::pin(self.capture_portal(portal, None, Reading { max_rows, ..Reading::default() }))
    }

    fn close<'a>(&'a mut self, portal: &'a str) -> BoxFuture<'a, Result<()>> {
        Box::pin(self.close_portal(portal.as_bytes()))
    }

    fn forget_portals_since(&mut self, serial: u64) {
        self.portals.retain(|portal| portal.serial < serial);
    }

    fn end_transaction(&mut self, commits: bool) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move { if commits { self.commit().await } else { self.roll_back().await } })
    }
}
