//! Runs a plan over several shards, and streams its rows to the client.

use std::sync::Arc;

use bytes::{BufMut, Bytes};

use super::Session;
use crate::portal::{Bound, History, Portal, Progress, Run, SessionEffects, State};
use crate::prepared::changed_result;
use crate::socket::FULL_BYTES;
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::wire::backend;
use shardwire_engine::{self as engine, Execution};
use shardwire_planner::{Arguments, Node, Route};
use shardwire_txn::transaction::Transaction;

impl Run {
    fn parameter_types(&self) -> &[u32] {
        self.distribution.description.as_ref().map_or(self.bound.prepared.types(), |told| &told.parameter_types)
    }

    fn execution<'a>(&'a self, txn: &'a mut Transaction, paced: bool) -> Execution<'a> {
        Execution {
            txn,
            statement: self.bound.prepared.statement(),
            parameters: &self.bound.parameters,
            parameter_types: self.parameter_types(),
            columns: self.columns(),
            result_formats: &self.bound.formats,
            paced: paced && self.route.access == Access::Read,
        }
    }

    fn with_arguments<T>(&self, take: impl FnOnce(&Arguments<'_>) -> T) -> T {
        let statement = &self.bound.prepared.statement();
        take(&Arguments { statement, parameters: &self.bound.parameters, types: self.parameter_types() })
    }

    /// A position in a statement that the router wrote would point at nothing in the client's.
    fn unplace(&self, error: Error) -> Error {
        if self.route.describable { error.without_field(b'P') } else { error }
    }
}

impl Session {
    pub(super) async fn plan_run(&mut self, bound: Bound, route: Arc<Route>) -> Result<Box<Run>> {
        self.drain().await?;
        self.relaying = None;
        let distribution = self.distribute(&bound.prepared, &route).await?;
        if let Some(description) = &distribution.description {
            bound.prepared.check_unchanged(description)?;
        }
        if std::mem::take(&mut self.parse_owed) {
            self.reply(backend::PARSE_COMPLETE)?;
        }
        let run = Box::new(Run {
            bound,
            route,
            distribution,
            progress: Progress::Pending,
            position: 0,
            declared_binary: false,
            history: History::Forbidden,
        });
        run.bound.check_counts(run.parameter_types().len(), run.columns())?;
        // The shards see the values only at Execute, but a bad one is an error of the Bind.
        let (types, parameters) = (run.parameter_types(), &run.bound.parameters);
        if types.iter().zip(parameters).any(|(&oid, parameter)| parameter.looks_invalid(oid)) {
            self.socket.unless_gone(self.txn.ask(|connection| connection.check_values(types, parameters))).await?;
        }
        self.guard_colos(run.route.colos)?;
        if run.route.describable {
            self.guard_shards(self.shard_count(&run))?;
        }
        run.with_arguments(|values| self.meter.distributed(&run.distribution.plan, values, &self.txn.topology().map));
        Ok(run)
    }

    fn shard_count(&self, run: &Run) -> usize {
        run.with_arguments(|arguments| run.distribution.plan.shards(arguments, &self.txn.topology().map).len())
    }

    /// Returns the command tag, or suspends the portal after `max_rows`.
    pub(super) async fn execute_run(&mut self, run: &mut Run, max_rows: u32) -> Result<Option<String>> {
        self.relaying = None;
        if matches!(run.progress, Progress::Pending) {
            self.txn.expect_draws(&run.route.effects, run.route.colos > 0);
            let copied = Box::pin(self.copy(run)).await;
            if !matches!(copied, Ok(None)) {
                self.expect_of_utility(&run.route);
            }
            if let Some(tag) = copied? {
                run.progress = Progress::Done;
                self.pass_notices();
                self.follow_run(run).await?;
                return Ok(Some(tag));
            }
            self.start_run(run, max_rows > 0).await?;
        }
        let wanted = if max_rows == 0 { i64::MAX } else { max_rows.into() };
        let sent = self.pass_rows(run, wanted, true).await?;
        if sent == wanted {
            self.pause_run(run).await?;
            self.socket.out().put_slice(backend::PORTAL_SUSPENDED);
            return Ok(None);
        }
        Ok(Some(match self.finish_run(run).await? {
            None => format!("SELECT {sent}"),
            // Postgres counts only the last piece of what a write returned.
            Some(tag) if run.position > sent => format!("{}{sent}", tag.trim_end_matches(|c: char| c.is_ascii_digit())),
            Some(tag) => tag,
        }))
    }

    /// Runs the plan if it is a COPY, which talks to the client itself.
    async fn copy(&mut self, run: &Run) -> Result<Option<String>> {
        let mut execution = run.execution(&mut self.txn, false);
        match &run.distribution.plan.root {
            Node::CopyIn(node) => engine::copy::load(node, &mut execution, &mut self.socket).await.map(Some),
            Node::CopyOut(node) => engine::copy::unload(node, &mut execution, &mut self.socket).await.map(Some),
            _ => Ok(None),
        }
    }

    pub(super) async fn start_run(&mut self, run: &mut Run, paced: bool) -> Result<()> {
        self.txn.expect_draws(&run.route.effects, run.route.colos > 0);
        let is_read = run.route.describable && run.route.access == Access::Read;
        if is_read && self.txn.wants_consistent_reads() && self.shard_count(run) > 1 {
            self.socket.unless_gone(self.txn.join_consistently()).await?;
        }
        let mut execution = run.execution(&mut self.txn, paced);
        let opened =
            self.socket.unless_gone(shardwire_engine::rows::open(&run.distribution.plan, &mut execution)).await;
        let effects = &run.route.effects;
        // Which shards ran it is the plan's business, so every one is assumed to have.
        if run.route.describable {
            for participant in self.txn.participants_mut() {
                let was_unpreparable = participant.unpreparable;
                participant.expect(effects);
                // The client's temporary tables are on the home shard, which can then still decide the commit.
                participant.unpreparable &= was_unpreparable || effects.notifies || participant.shard == ShardId::HOME;
            }
        } else {
            self.expect_of_utility(&run.route);
        }
        run.progress = Progress::Open(Box::new(opened.map_err(|error| run.unplace(error))?));
        self.pass_notices();
        Ok(())
    }

    /// Notes on every link what a COPY or a schema change may have left there.
    fn expect_of_utility(&mut self, route: &Route) {
        let effects = route.effects.clone().left_on_connection();
        if !effects.is_empty() {
            self.txn.participants_mut().for_each(|participant| participant.expect(&effects));
        }
    }

    /// A portal sees the data as of its Bind, so it starts before any other statement runs.
    pub(super) async fn start_pending_runs(&mut self) -> Result<()> {
        for name in self.portals.take_pending() {
            let Some(mut portal) = self.portals.take(&name) else { continue };
            if let Portal { state: State::Distributed(run), .. } = &mut portal
                && matches!(run.progress, Progress::Pending)
                && run.route.describable
                && run.route.access == Access::Read
            {
                self.drain().await?;
                self.start_run(run, true).await?;
                self.pause_run(run).await?;
            }
            self.portals.put(&name, portal);
        }
        Ok(())
    }

    pub(super) async fn next_row(&mut self, run: &mut Run) -> Result<Option<Bytes>> {
        let row = match &mut run.progress {
            Progress::Open(rows) => self.socket.unless_gone(rows.next(&mut self.txn)).await,
            Progress::Stored(rows) => rows.get(run.position as usize).await,
            Progress::Pending | Progress::Done => Ok(None),
        };
        let row = row.map_err(|error| run.unplace(error))?;
        run.history.note(row.as_ref());
        let Some(row) = row else { return Ok(None) };
        // Another router has changed the table, and this one has yet to hear of it.
        if Some(backend::row_values(&row)?.len()) != run.columns().map(<[_]>::len) {
            self.txn.database().reload_catalog().await?;
            return Err(changed_result());
        }
        run.position += 1;
        Ok(Some(row))
    }

    /// Passes up to `wanted` rows, sending them if `send` is set, and returns how many there were.
    pub(super) async fn pass_rows(&mut self, run: &mut Run, wanted: i64, send: bool) -> Result<i64> {
        for passed in 0..wanted {
            let Some(row) = self.next_row(run).await? else { return Ok(passed) };
            if send {
                self.socket.out().put_slice(&row);
            }
            if self.socket.out().len() >= FULL_BYTES {
                self.pass_notices();
                self.socket.flush().await?;
                self.txn.cancel_handle().check()?;
            }
        }
        Ok(wanted)
    }

    pub(super) async fn pause_run(&mut self, run: &mut Run) -> Result<()> {
        if let Progress::Open(rows) = &mut run.progress {
            self.socket.unless_gone(rows.pause(&mut self.txn)).await.map_err(|error| run.unplace(error))?;
        }
        self.pass_notices();
        Ok(())
    }

    /// Returns the command tag, unless it is that of a `SELECT`.
    pub(super) async fn finish_run(&mut self, run: &mut Run) -> Result<Option<String>> {
        let rows = match std::mem::replace(&mut run.progress, Progress::Done) {
            Progress::Open(rows) => rows,
            stored @ Progress::Stored(_) => {
                run.progress = stored;
                return Ok(None);
            }
            Progress::Pending | Progress::Done => return Ok(None),
        };
        self.drain().await?;
        let tag = self.socket.unless_gone(rows.finish(&mut self.txn)).await.map_err(|error| run.unplace(error))?;
        self.pass_notices();
        self.follow_run(run).await.map(|()| tag)
    }

    async fn follow_run(&mut self, run: &mut Run) -> Result<()> {
        match run.with_arguments(|arguments| SessionEffects::of(&run.route, arguments)) {
            Some(session_effects) => Box::pin(self.follow_distributed(&session_effects)).await,
            None => Ok(()),
        }
    }

    /// Runs every open plan to its end: a write must be whole even if the client read only some of what it returned.
    pub(super) async fn finish_runs(&mut self) -> Result<()> {
        for name in self.portals.names().into_iter().chain([Box::default()]) {
            if let Some(mut portal) = self.portals.take(&name) {
                if let State::Distributed(run) = &mut portal.state {
                    self.finish_run(run).await?;
                }
                self.portals.put(&name, portal);
            }
        }
        Ok(())
    }
}
