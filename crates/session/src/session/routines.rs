//! Lends the session to the routines that the engine steps through. Each of their statements goes through a portal, as
//! a client's does, and its replies are captured.

use std::sync::Arc;
use std::time::Instant;

use futures_util::future::BoxFuture;

use super::Session;
use crate::portal::{BoundStatement, PlanRun};
use crate::prepared::{Naming, Prepared};
use shardwire_base::access::Access;
use shardwire_base::error::Result;
use shardwire_base::wire::{Format, HEADER_BYTES, Parameter, Reader, backend, utf8};
use shardwire_cluster::connection::ReplyAction;
use shardwire_engine::budget::Budget;
use shardwire_engine::copy::CopyStream;
use shardwire_engine::plan_cache::DescribedPlan;
use shardwire_engine::routine::{self, Batch, BoundSql, Host, Reading, RoutineState, Routing, Table, TriggerCall};
use shardwire_planner::{Arguments, Destination, Node, Plan, Route};
use shardwire_sql::command::Command;
use shardwire_sql::lexer::OwnedStatement;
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
        let query = run.with_arguments(|_, it| BoundSql::new(it.statement.sql(), it.types, it.parameters.to_vec()));
        let (rows, tag) = routine::run_client_statement(self, &query, &run.bound.formats, is_alone).await?;
        run.supply(rows, tag);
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
        let outcome = self.execute_captured(name.as_bytes(), bound, reading.max_rows).await;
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
        name: &[u8],
        bound: Option<BoundStatement>,
        max_rows: u32,
    ) -> Result<Option<String>> {
        if let Some(bound) = bound {
            self.free_portal_name(name).await?;
            // The query of a `DECLARE` has not been looked at.
            (self.hints.commented, self.routines.is_reduced) = (None, bound.prepared.command.is_none());
            Box::pin(self.open_portal(name, bound, ReplyAction::Swallow)).await?;
            self.routines.is_reduced = false;
            self.describe_portal(name, ReplyAction::Keep).await?;
        }
        let tag = Box::pin(self.run_portal(name, max_rows)).await?;
        self.drain().await.map(|()| tag)
    }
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
