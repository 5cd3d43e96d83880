//! Decides where a statement runs. Simple queries, Binds and cursors all come through here.
//!
//! [`Session::route`] finds the statement's route, which depends on its shape alone and is nearly always cached.
//! [`Session::dispatch`] applies the route to the statement's values, which gives one shard or the need for a plan.

use std::sync::Arc;

use super::rewriting::Running;
use super::{Purpose, Session};
use crate::guards;
use crate::portal::{BoundStatement, PlanRun};
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardMap};
use shardwire_base::wire::backend;
use shardwire_engine::plan_cache::PlanScope;
use shardwire_engine::planning;
use shardwire_planner::{Arguments, Destination, Route};
use shardwire_sql::lexer::Statement;

pub(super) enum Dispatch {
    /// This shard has joined the transaction, and is ready to be sent the statement as it is.
    /// If the client's settings chose the shard, their fingerprint comes with it.
    Relay(ShardId, Option<u128>),
    /// The statement needs [`Session::plan_run`].
    Distribute,
}

/// When the statement will run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Timing {
    Next,
    /// As a cursor or a named portal, so the client may change its settings first.
    Later,
}

impl Session {
    /// Fixes the shard map and the catalog for a statement, so it must be called before the statement is routed.
    #[inline]
    pub(super) async fn enter(&mut self) -> Result<()> {
        if self.txn.must_reload() {
            Box::pin(self.drain()).await?;
        }
        self.socket.unless_gone(self.txn.enter()).await
    }

    #[inline]
    pub(super) async fn route(&mut self, statement: &Statement<'_>, types: &[u32]) -> Result<Arc<Route>> {
        match self.service.common.plans.route(statement, types, PlanScope::of(&self.txn)) {
            Some(route) => Ok(route),
            None => Box::pin(self.plan_route(statement, types)).await,
        }
    }

    async fn plan_route(&mut self, statement: &Statement<'_>, types: &[u32]) -> Result<Arc<Route>> {
        self.meter.planning();
        self.drain().await?;
        self.socket.unless_gone(planning::route(statement, types, &mut self.txn, &self.service.common.plans)).await
    }

    #[inline]
    pub(super) async fn dispatch(
        &mut self,
        route: &Route,
        arguments: &Arguments<'_>,
        timing: Timing,
    ) -> Result<Dispatch> {
        if self.txn.map_without_batch().is_some() {
            Box::pin(self.await_moving_rows(route, arguments)).await?;
        }
        let destination = self.destination(route, arguments)?;
        let mut destination = self.hints.follow(route, destination, arguments, &self.txn)?;
        let mut chosen_by = None;
        if route.effects.stages_policies {
            let catalog = Arc::clone(self.txn.catalog());
            if !Box::pin(self.lookups(arguments.statement, &catalog)).await?.is_empty() {
                // The look-ups and the statement are one transaction.
                self.txn.begin_implicit();
                self.suspend_idle_timers().await?;
                return Ok(Dispatch::Distribute);
            }
        }
        if destination == Destination::Distributed && route.by_settings.is_some() && timing == Timing::Next {
            destination = Box::pin(self.destination_by_settings(route, arguments)).await?;
            chosen_by = Some(self.txn.settings().fingerprint);
        }
        if destination != Destination::Distributed {
            guards::check_colos(route.colos, &self.txn, &mut self.socket)?;
        }
        self.suspend_idle_timers().await?;
        if self.txn.expect_only_settings(route.only_settings) {
            Box::pin(self.release_incidental()).await?;
        }
        if destination != Destination::Distributed
            && (route.uses_view || self.txn.keeps_snapshots())
            && !Box::pin(self.prepare_relay(route, arguments, destination)).await?
        {
            return Ok(Dispatch::Distribute);
        }
        let shard = match destination {
            // Code that calls `currval` sees only the values of its own connection.
            Destination::Anywhere if route.effects.reads_currval && !route.needs.currval => {
                self.txn.shard_of_last_nextval()
            }
            Destination::Anywhere if route.needs.clock => self.txn.clock().shard(),
            Destination::Anywhere => None,
            Destination::Shard(shard) => Some(shard),
            Destination::Distributed => return Ok(Dispatch::Distribute),
        };
        self.txn.expect_sequence_use(&route.effects, route.needs.currval, true);
        let participant = self.relay_to(shard, route.access).await?;
        if route.effects.unknown_settings {
            participant.expect_settings(route.set_config_calls(arguments).into_iter().filter_map(|(name, _)| name));
        }
        if route.only_settings {
            // Settings can be replayed elsewhere, so the transaction need not keep the connection for them.
            participant.settings = None;
        } else {
            participant.expect(&route.effects);
        }
        Ok(Dispatch::Relay(participant.shard(), chosen_by))
    }

    /// Waits while rows are being moved between shards, unless the statement's keys prove that it uses none of them.
    pub(super) async fn await_moving_rows(&mut self, route: &Route, arguments: &Arguments<'_>) -> Result<()> {
        let Some(map) = self.txn.map_without_batch() else { return Ok(()) };
        let spares_them = match route.destination(arguments, map) {
            Destination::Anywhere => true,
            Destination::Shard(shard) => shard != ShardMap::NOWHERE && route.footprint().is_some(),
            Destination::Distributed => false,
        };
        // Keys across shards and policies reach rows of other keys.
        if spares_them && !route.effects.changes_keys && !route.effects.stages_policies {
            return Ok(());
        }
        self.drain().await?;
        self.socket.unless_gone(self.txn.use_batch(route.access)).await
    }

    /// Where the statement's own keys send it.
    #[inline]
    pub(super) fn destination(&mut self, route: &Route, arguments: &Arguments<'_>) -> Result<Destination> {
        let destination = match route.destination(arguments, &self.txn.topology().map) {
            // `pg_notify` runs on the home shard, as NOTIFY does, so that one client's notifications keep their order.
            Destination::Anywhere if route.effects.exports_snapshot => Destination::Shard(ShardId::HOME),
            Destination::Anywhere if route.effects.notifies && self.txn.participants().is_empty() => {
                Destination::Shard(ShardId::HOME)
            }
            destination => destination,
        };
        self.meter.routed(route, arguments, destination, &self.txn.topology().map);
        if self.databases.purpose == Purpose::Maintenance
            && (route.access == Access::Write || route.colos > 0 || destination == Destination::Distributed)
        {
            let hint = "Connect to one of the databases in the router's config; new ones are added there.";
            return Err(Error::refused("database \"postgres\" only serves to read the system catalogs", hint));
        }
        Ok(destination)
    }

    /// Where the client's settings send a statement that its own keys do not confine. Every connection is given these
    /// settings before it runs a statement, so the shard sees the same values.
    pub(super) async fn destination_by_settings(
        &mut self,
        route: &Route,
        arguments: &Arguments<'_>,
    ) -> Result<Destination> {
        let (settings, topology) = (Arc::clone(self.txn.settings()), Arc::clone(self.txn.topology()));
        let by_settings = route.by_settings.as_ref();
        let Some(keys) =
            by_settings.and_then(|by| by.keys(|name| settings.get(name), &route.effects, arguments, &topology.map))
        else {
            return Ok(Destination::Distributed);
        };
        if keys.checks.is_some() || self.batch.relaying != Some(keys.likely) {
            self.drain().await?;
            self.batch.relaying = None;
            self.keep_participants_of_portals()?;
            self.txn.release_incidental(keys.likely).await?;
        }
        let destination =
            self.socket.unless_gone(planning::destination_by_settings(&keys, arguments, &mut self.txn)).await?;
        self.meter.routed(route, arguments, destination, &topology.map);
        Ok(destination)
    }

    async fn release_incidental(&mut self) -> Result<()> {
        self.drain().await?;
        self.batch.relaying = None;
        self.keep_participants_of_portals()?;
        self.txn.end_batch().await
    }

    /// Plans a statement over several shards, and makes the checks that Postgres makes at Bind.
    pub(super) async fn plan_run(&mut self, bound: BoundStatement, mut route: Arc<Route>) -> Result<Box<PlanRun>> {
        self.drain().await?;
        self.batch.relaying = None;
        if route.uses_view {
            route = self.route(&bound.prepared.statement(), bound.prepared.types()).await?;
        }
        if self.steps_through(&route) {
            return Box::pin(self.routine_run(bound, &route)).await;
        }
        let mut run = self.planned(&bound, Arc::clone(&route)).await?;
        // The first check may give up its locks. After the second they are held, so the next plan stays right.
        for is_retry in [false, true] {
            if self.prepare_plan(&run, &route, is_retry).await? {
                break;
            }
            route = self.route(&bound.prepared.statement(), bound.prepared.types()).await?;
            run = self.planned(&bound, Arc::clone(&route)).await?;
        }
        if std::mem::take(&mut self.batch.parse_owed) {
            self.reply(backend::PARSE_COMPLETE)?;
        }
        run.check_parameters(&mut self.run_context()).await?;
        guards::check_colos(route.colos, &self.txn, &mut self.socket)?;
        run.with_arguments(|plan, arguments| {
            let shards = self.txn.confined(plan.shards(arguments, &self.txn.topology().map));
            if route.describable {
                guards::check_shards(shards.len(), &self.txn, &mut self.socket)?;
            }
            self.meter.distributed(plan, arguments, &shards);
            Ok::<_, Error>(())
        })?;
        Ok(run)
    }

    pub(super) async fn planned(&mut self, given: &BoundStatement, route: Arc<Route>) -> Result<Box<PlanRun>> {
        let (mut bound, statement) = (given.clone(), given.prepared.statement());
        if let Some(rewritten) = self.rewrite(&route, &given.arguments(&statement), Running::Planned).await? {
            bound.replace(rewritten.source, rewritten.parameters);
        }
        let (statement, types, cache) =
            (bound.prepared.statement(), bound.prepared.types(), &self.service.common.plans);
        let described = match cache.plan(&statement, types, PlanScope::of(&self.txn)) {
            Some(described) => described,
            None => {
                self.meter.planning();
                self.socket
                    .unless_gone(planning::plan(&statement, &bound.parameters, types, &route, &mut self.txn, cache))
                    .await?
            }
        };
        if let Some(description) = &described.description {
            bound.prepared.check_unchanged(description)?;
        }
        Ok(PlanRun::new(bound, route, described))
    }
}
