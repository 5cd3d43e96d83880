//! Runs a statement that names its rows by unique values on the shard that is likely to have them. Its replies are
//! held back until they are known to be the whole answer. If they are not, it runs again elsewhere.

use std::ops::ControlFlow;
use std::sync::Arc;

use super::Session;
use super::relay::{Held, PortalSource, Sent};
use super::rewriting::Running;
use crate::guards;
use crate::portal::{BoundStatement, PlanRun, PortalState, Relayed};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_cluster::connection::ReplyAction;
use shardwire_engine::look_up::{Attempt, Located, Search};
use shardwire_engine::row_count;
use shardwire_planner::look_up::Guard;
use shardwire_planner::{Arguments, Destination, Route};
use shardwire_sql::lexer::{OwnedStatement, Statement};
use shardwire_txn::transaction::Transaction;

pub(super) struct LookUpRun {
    search: Search,
    route: Arc<Route>,
    /// Nothing has used the transaction before, so a wrong guess can be taken back completely.
    is_first: bool,
    /// One shard will not do.
    must_plan: bool,
}

/// A look-up that is bound to the unnamed portal of a shard.
pub(super) struct BoundLookUp {
    run: LookUpRun,
    /// The client's statement, and what the shard was sent for it.
    given: PortalSource,
    sent: PortalSource,
}

/// The result of an attempt: the command tag, as far as the shard does not send it itself. `None` if it was not exact.
type Answered = Option<Option<String>>;

impl Session {
    #[inline]
    pub(super) fn look_up_run(&self, route: &Arc<Route>, arguments: &Arguments<'_>) -> Option<LookUpRun> {
        let search = Search::new(route.look_up.as_ref()?, arguments, &self.txn)?;
        Some(LookUpRun { search, route: Arc::clone(route), is_first: self.txn.is_untouched(), must_plan: false })
    }

    /// Runs a simple query. If it needs a plan after all, this returns what is known of its rows instead of its tag.
    pub(super) async fn query_look_up(
        &mut self,
        mut run: LookUpRun,
        statement: &Statement<'_>,
        sql: &str,
    ) -> Result<ControlFlow<Option<String>, Option<Located>>> {
        let arguments = Arguments { statement, parameters: &[], types: &[] };
        loop {
            let shard = match self.next_attempt(&mut run, &arguments).await? {
                Attempt::Relay(shard) => shard,
                Attempt::Plan(located) => return Ok(ControlFlow::Continue(located)),
            };
            let guarded = run.guarded(statement)?;
            let statement = &guarded.as_ref().map_or(*statement, OwnedStatement::statement);
            let sql = if guarded.is_some() { statement.text } else { sql };
            let rewritten =
                self.rewrite(&run.route, &Arguments { statement, ..arguments }, Running::Relayed(shard)).await?;
            let sql = rewritten.as_ref().map_or(sql, |it| it.source.statement().text);
            match self.attempt(&mut run, shard, Sent::Query { sql, shape: statement.shape }).await {
                Ok(Some(tag)) => return Ok(ControlFlow::Break(tag)),
                Ok(None) => {}
                Err(error) => return Err(if rewritten.is_some() { error.without_field(b'P') } else { error }),
            }
        }
    }

    /// Makes the state of the unnamed portal.
    pub(super) async fn bind_look_up(
        &mut self,
        mut run: LookUpRun,
        given: PortalSource,
        action: ReplyAction,
    ) -> Result<PortalState> {
        // The replies to earlier statements must not be held with this one's.
        self.drain().await?;
        let statement = given.bound.prepared.statement();
        let shard = match self.next_attempt(&mut run, &given.bound.arguments(&statement)).await? {
            Attempt::Relay(shard) => shard,
            Attempt::Plan(located) => {
                return Ok(PortalState::Distributed(
                    Box::pin(self.plan_located(given.bound, run.route, located)).await?,
                ));
            }
        };
        let (mut bound, mut key) = (given.bound.clone(), given.key);
        let running = if key.is_some() { Running::Prepared(shard) } else { Running::Relayed(shard) };
        if let Some(guarded) = run.guarded(&statement)? {
            bound.replace(guarded, given.bound.parameters.clone());
        }
        if let Some(rewritten) =
            self.rewrite(&run.route, &bound.arguments(&bound.prepared.statement()), running).await?
        {
            bound.replace(rewritten.source, rewritten.parameters);
        }
        if !Arc::ptr_eq(&bound.prepared, &given.bound.prepared) {
            key = bound.prepared.remember_route(Arc::clone(&run.route), &self.txn).key;
        }
        let relayed = self.relay_bind(shard, b"", &bound, key, action).await?;
        self.batch.look_up = Some(Box::new(BoundLookUp { run, given, sent: PortalSource { bound, key } }));
        Ok(PortalState::Relayed(relayed))
    }

    /// Runs the unnamed portal for the first time.
    pub(super) async fn execute_look_up(
        &mut self,
        mut bound: Box<BoundLookUp>,
        max_rows: u32,
    ) -> Result<Option<String>> {
        if self.portals.has_named() {
            // One of them may have been executed since the Bind.
            self.drain().await?;
        }
        loop {
            let Some(PortalState::Relayed(Relayed { shard, formats, .. })) = self.portals.get(b"").map(|it| &it.state)
            else {
                return Box::pin(self.run_own_portal(b"", max_rows)).await;
            };
            let (shard, formats) = (*shard, formats.clone());
            let sent = Sent::Portal { name: b"", max_rows, formats: &formats, source: Some(&bound.sent) };
            if let Some(tag) = self.attempt(&mut bound.run, shard, sent).await? {
                return Ok(tag);
            }
            // Its shard may have left the transaction, so the portal must no longer refer to it.
            let mut portal = self.portals.take(b"").ok_or_else(|| Error::internal("a look-up has lost its portal"))?;
            if let Ok(participant) = self.txn.participant(shard) {
                participant.abandon_unnamed_portal();
            }
            portal.state = Box::pin(self.bind_look_up(bound.run, bound.given, ReplyAction::Swallow)).await?;
            self.portals.put(b"", portal);
            match self.batch.look_up.take() {
                Some(again) => bound = again,
                None => return Box::pin(self.run_own_portal(b"", max_rows)).await,
            }
        }
    }

    pub(super) async fn plan_located(
        &mut self,
        bound: BoundStatement,
        route: Arc<Route>,
        located: Option<Located>,
    ) -> Result<Box<PlanRun>> {
        self.txn.confine(located.as_ref().map(|located| located.shards().clone()));
        let planned = self.plan_run(bound, route).await;
        self.txn.confine(None);
        let mut run = planned?;
        run.located = located;
        Ok(run)
    }

    /// The shard of a relay has joined the transaction when this returns.
    async fn next_attempt(&mut self, run: &mut LookUpRun, arguments: &Arguments<'_>) -> Result<Attempt> {
        while !run.must_plan {
            let guess = run.search.guess(&self.service.row_locations, &self.txn);
            let attempt = match guess {
                Some(shard) => Ok(Attempt::Relay(shard)),
                None => Box::pin(self.locate(run, arguments.statement)).await,
            };
            let is_claim_at_fault = attempt.is_err();
            let error = match attempt {
                Ok(Attempt::Relay(shard)) => match self.join_for_look_up(&run.route, arguments, shard).await {
                    Ok(()) => return Ok(Attempt::Relay(shard)),
                    Err(error) => error,
                },
                Ok(plan) => return Ok(plan),
                Err(error) => error,
            };
            // The rows may well be on a shard that is up.
            let is_whole =
                run.is_first || self.txn.participants().iter().all(|it| it.loss().is_none() && !it.is_busy());
            let has_more = guess.is_some() || is_claim_at_fault && run.search.start_probing();
            if !(Transaction::is_unreachable(&error) && is_whole && has_more) {
                return Err(error);
            }
            Box::pin(self.forget_wrong_shard(run)).await?;
        }
        Ok(Attempt::Plan(None))
    }

    async fn locate(&mut self, run: &mut LookUpRun, statement: &Statement<'_>) -> Result<Attempt> {
        self.drain().await?;
        self.batch.relaying = None;
        if self.txn.keeps_snapshots() {
            // Claims and rows must be read under snapshots that agree, and it is not known yet where the rows are.
            self.txn.begin_implicit();
            self.use_shards(&run.search.owners(&self.txn), statement, None).await?;
        }
        self.socket.unless_gone(run.search.locate(&self.service.row_locations, &mut self.txn)).await
    }

    async fn join_for_look_up(&mut self, route: &Route, arguments: &Arguments<'_>, shard: ShardId) -> Result<()> {
        let destination = Destination::Shard(shard);
        self.meter.routed(route, arguments, destination, &self.txn.topology().map);
        guards::check_colos(route.colos, &self.txn, &mut self.socket)?;
        if self.txn.keeps_snapshots() {
            Box::pin(self.prepare_relay(route, arguments, destination)).await?;
        }
        self.txn.expect_sequence_use(&route.effects, route.needs.currval, true);
        self.relay_to(Some(shard), route.access).await?.expect(&route.effects);
        Ok(())
    }

    async fn attempt(&mut self, run: &mut LookUpRun, shard: ShardId, sent: Sent<'_>) -> Result<Answered> {
        let (mut held, has_savepoint) = (Held::default(), run.search.needs_savepoint());
        if has_savepoint {
            self.txn.begin_attempt();
        }
        let answered = self.run_and_check(run, shard, sent, &mut held).await;
        if matches!(answered, Ok(None)) {
            held.retract(sent);
        }
        self.release(&mut held);
        match &answered {
            Ok(Some(_)) => self.drain().await?,
            Ok(None) if has_savepoint => Box::pin(self.txn.undo_attempt()).await?,
            Ok(None) | Err(_) => {}
        }
        match &answered {
            Ok(None) => Box::pin(self.forget_wrong_shard(run)).await?,
            Ok(Some(_)) if has_savepoint => self.txn.keep_attempt()?,
            Err(_) if has_savepoint => self.txn.forget_attempt()?,
            _ => {}
        }
        answered.map_err(|error| run.with_own_position(error))
    }

    async fn run_and_check(
        &mut self,
        run: &mut LookUpRun,
        shard: ShardId,
        sent: Sent<'_>,
        held: &mut Held,
    ) -> Result<Answered> {
        let tag = match &run.route.effects {
            effects if effects.changes_keys => Box::pin(self.hold_checked(shard, sent, effects, held)).await,
            _ => self.hold_unchecked(shard, sent, held).await,
        };
        run.must_plan = held.has_failed_guard();
        if let Some(backoff) = run.search.look_up().backoff.as_ref().filter(|_| run.must_plan) {
            backoff.note_failure();
        }
        let tag = match tag {
            // The error may be due to the rows that this shard lacks. Any other comes again.
            Err(error) if run.must_plan && run.search.needs_savepoint() && is_about_data(&error) => {
                _ = self.txn.connection(shard)?.settle().await;
                return Ok(None);
            }
            tag => tag?,
        };
        let returned = held.frames.iter().filter(|frame| frame[0] == b'D').count();
        let rows = returned.max(tag.as_deref().map_or(0, row_count) as usize);
        if self.is_owed_replies() && !run.search.is_proved_by(rows) {
            // The result is too large to hold until it has been checked.
            run.must_plan = true;
            self.socket.unless_gone(self.txn.connection(shard)?.settle()).await?;
        }
        let is_exact = !run.must_plan && self.socket.unless_gone(run.search.is_exact(rows, &mut self.txn)).await?;
        Ok(is_exact.then_some(tag))
    }

    async fn forget_wrong_shard(&mut self, run: &LookUpRun) -> Result<()> {
        self.batch.relaying = None;
        if run.is_first { self.txn.start_over().await } else { Ok(()) }
    }
}

impl LookUpRun {
    fn guarded(&self, statement: &Statement<'_>) -> Result<Option<OwnedStatement>> {
        self.search.look_up().guard.as_ref().map(|guard| OwnedStatement::new(&guard.apply(statement))).transpose()
    }

    /// Makes an error's position refer to the client's text.
    fn with_own_position(&self, error: Error) -> Error {
        let position = error.field(b'P').and_then(|position| position.parse::<usize>().ok());
        match position.zip(self.search.look_up().guard.as_ref().map(Guard::offset)) {
            Some((position, Some(offset))) => error.with_field(b'P', position.saturating_sub(offset).to_string()),
            Some((_, None)) => error.without_field(b'P'),
            None => error,
        }
    }
}

/// Whether other rows could have spared the statement this error, unlike a cancel, a timeout or a lost connection.
fn is_about_data(error: &Error) -> bool {
    !error.is_fatal() && !["08", "40", "53", "55", "57", "58"].iter().any(|class| error.code().starts_with(class))
}
