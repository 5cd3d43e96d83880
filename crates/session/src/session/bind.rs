//! Bind: makes a portal of a statement and its parameters, on one shard or in the router.

use std::sync::Arc;

use super::Session;
use super::dispatch::{Dispatch, Timing};
use super::relay::PortalSource;
use super::rewriting::Running;
use crate::long_statements::LONG_TOKENS;
use crate::portal::{BoundStatement, PlanRun, Portal, PortalLife, PortalState, Relayed, RunContext};
use crate::prepared::{Prepared, changed_result};
use crate::session_effects::SessionEffects;
use shardwire_base::access::Access;
use shardwire_base::error::Result;
use shardwire_base::wire::backend;
use shardwire_base::wire::frontend::Bind;
use shardwire_cluster::connection::ReplyAction;
use shardwire_planner::Arguments;
use shardwire_sql::command::Command;

impl Session {
    #[inline]
    pub(super) async fn bind(&mut self, bind: Bind<'_>) -> Result<()> {
        let prepared = self.statements.get(bind.statement)?;
        self.meter.statement(&prepared.statement());
        self.check_not_failed(prepared.command.as_ref())?;
        if let tokens @ LONG_TOKENS.. = prepared.statement().tokens.len() {
            Box::pin(self.wait_for_turn(tokens)).await?;
        }
        self.free_portal_name(bind.portal).await?;
        self.hints.commented = prepared.commented_hint()?;
        let bound = BoundStatement { prepared, parameters: bind.parameters, formats: bind.result_formats };
        self.open_portal(bind.portal, bound, ReplyAction::Keep).await
    }

    /// Readies the session for a new portal of this name: closes the old unnamed portal, or checks that the name is
    /// free.
    #[inline]
    pub(super) async fn free_portal_name(&mut self, name: &[u8]) -> Result<()> {
        if self.portals.has_pending() {
            Box::pin(self.start_pending_runs()).await?;
        }
        if !name.is_empty() {
            return self.portals.check_free(name, self.txn.database().server().max_prepared_statements);
        }
        (self.batch.look_up, self.batch.checked_write) = (None, None);
        match self.portals.take(name).map(|portal| portal.state) {
            Some(PortalState::Relayed(relayed)) => self.txn.participant(relayed.shard)?.abandon_unnamed_portal(),
            Some(PortalState::Distributed(mut run)) => Box::pin(self.finish_run(&mut run)).await?,
            _ => {}
        }
        Ok(())
    }

    async fn start_pending_runs(&mut self) -> Result<()> {
        self.drain().await?;
        self.portals.start_pending(&mut RunContext::new(&mut self.txn, &mut self.socket)).await
    }

    pub(super) async fn finish_run(&mut self, run: &mut PlanRun) -> Result<()> {
        self.drain().await?;
        run.finish(&mut self.run_context()).await.map(drop)
    }

    #[inline]
    pub(super) fn add_portal(&mut self, name: &[u8], life: PortalLife, state: PortalState) {
        self.portals.put(name, Portal { serial: self.txn.next_serial(), life, state });
    }

    /// `action` says whether the client gets a `BindComplete`.
    #[inline]
    pub(super) async fn open_portal(
        &mut self,
        name: &[u8],
        mut bound: BoundStatement,
        action: ReplyAction,
    ) -> Result<()> {
        if let Some(Command::Execute { .. }) = bound.prepared.command {
            bound = Box::pin(self.resolve_execute(bound)).await?;
        }
        let state = match &bound.prepared.command {
            None if !bound.prepared.is_empty() => self.bind_statement(name, bound, action).await?,
            Some(Command::Show | Command::Fetch { .. }) => {
                Box::pin(self.bind_reading_command(name, bound, action)).await?
            }
            _ => self.bind_command(bound).await?,
        };
        if action == ReplyAction::Keep && !matches!(state, PortalState::Relayed(_)) {
            self.reply(backend::BIND_COMPLETE)?;
        }
        self.add_portal(name, PortalLife::Transaction, state);
        Ok(())
    }

    #[inline]
    async fn bind_statement(
        &mut self,
        name: &[u8],
        mut bound: BoundStatement,
        action: ReplyAction,
    ) -> Result<PortalState> {
        self.enter().await?;
        let routed = match bound.prepared.remembered_route(&self.txn) {
            Some(routed) => routed,
            None => {
                if let Some(successor) = bound.prepared.successor(self.txn.topology().map.epoch) {
                    Box::pin(self.replace_statement(&mut bound.prepared, successor)).await?;
                }
                let route = self.route(&bound.prepared.statement(), bound.prepared.types()).await?;
                bound.prepared.remember_route(route, &self.txn)
            }
        };
        let prepared = &*bound.prepared;
        let (statement, types) = (prepared.statement(), prepared.types());
        let route = &routed.route;
        let arguments = Arguments { statement: &statement, parameters: &bound.parameters, types };
        let timing = if name.is_empty() { Timing::Next } else { Timing::Later };
        let Dispatch::Relay(shard, chosen_by) = self.dispatch(route, &arguments, timing).await? else {
            if let Some(run) = self.look_up_run(route, &arguments).filter(|_| timing == Timing::Next) {
                return Box::pin(self.bind_look_up(run, PortalSource { bound, key: routed.key }, action)).await;
            }
            if timing == Timing::Next
                && let Some(run) = Box::pin(self.start_lone_read(&bound, route)).await?
            {
                return Ok(PortalState::Distributed(run));
            }
            return Ok(PortalState::Distributed(Box::pin(self.plan_run(bound, routed.route)).await?));
        };
        let (session_effects, mut key) = (SessionEffects::of(route, &arguments), routed.key);
        let running = if key.is_some() { Running::Prepared(shard) } else { Running::Relayed(shard) };
        if let Some(rewritten) = self.rewrite(route, &arguments, running).await? {
            bound.replace(rewritten.source, rewritten.parameters);
            key = bound.prepared.remember_route(Arc::clone(route), &self.txn).key;
        }
        let relayed = self.relay_bind(shard, name, &bound, key, action).await?;
        if route.effects.changes_keys && name.is_empty() {
            self.batch.checked_write = Some(Box::new(PortalSource { bound, key }));
        }
        Ok(PortalState::Relayed(Relayed { session_effects, incidental: route.only_settings, chosen_by, ..relayed }))
    }

    async fn replace_statement(&mut self, prepared: &mut Arc<Prepared>, successor: Arc<Prepared>) -> Result<()> {
        self.description_of(&successor).await?;
        if !successor.can_replace(prepared) {
            return Err(changed_result());
        }
        self.statements.replace(prepared, &successor);
        *prepared = successor;
        Ok(())
    }

    async fn bind_reading_command(
        &mut self,
        name: &[u8],
        bound: BoundStatement,
        action: ReplyAction,
    ) -> Result<PortalState> {
        let shard = match &bound.prepared.command {
            Some(Command::Fetch { cursor, .. })
                if self.is_distributed(cursor) || self.cursor_shard(cursor).is_err() =>
            {
                return self.bind_command(bound).await;
            }
            Some(Command::Fetch { cursor, .. }) => Some(self.cursor_shard(cursor)?),
            _ => None,
        };
        self.enter().await?;
        let joined = self.relay_to(shard, Access::Read).await?.shard();
        let relayed = self.relay_bind(joined, name, &bound, None, action).await?;
        Ok(PortalState::Relayed(Relayed { incidental: shard.is_none(), ..relayed }))
    }

    async fn bind_command(&mut self, bound: BoundStatement) -> Result<PortalState> {
        if self.batch.parse_owed {
            Box::pin(self.answer_parse()).await?;
        }
        if !matches!(bound.prepared.command, Some(Command::Declare(_))) {
            bound.check_counts(bound.prepared.types().len(), None)?;
        }
        Ok(PortalState::Command(Box::new(bound)))
    }
}
