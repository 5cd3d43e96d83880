//! Finds a statement's route and, if it needs several shards, its plan: from the cache, or else from the planner.

use std::sync::Arc;

use super::{Purpose, Session};
use crate::plan_cache::{Distribution, Scope};
use crate::prepared::Prepared;
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::sqlstate;
use shardwire_cluster::config::Guard;
use shardwire_engine::planning;
use shardwire_planner::{self as planner, Arguments, Context, Destination, Route};
use shardwire_sql::lexer::Statement;
use shardwire_txn::settings::{MULTI_COLO, MULTI_SHARD};

impl Session {
    #[inline]
    pub(super) async fn enter(&mut self) -> Result<()> {
        if self.txn.must_reload() {
            Box::pin(self.drain()).await?;
        }
        self.socket.unless_gone(self.txn.enter()).await
    }

    #[inline]
    pub(super) async fn route(&mut self, statement: &Statement<'_>, types: &[u32]) -> Result<Arc<Route>> {
        match self.service.common.plans.route(statement, types, Scope::of(&self.txn)) {
            Some(route) => Ok(route),
            None => Box::pin(self.plan_route(statement, types)).await,
        }
    }

    async fn plan_route(&mut self, statement: &Statement<'_>, types: &[u32]) -> Result<Arc<Route>> {
        self.meter.planning();
        self.drain().await?;
        let mut planned = self.ask_planner(statement, types);
        // No verdict, not even a refusal, may rest on a catalog that is behind the shards.
        if planned.as_ref().is_ok_and(|route| route.unknown_names) {
            self.socket.unless_gone(self.txn.reload_catalog()).await?;
            planned = self.ask_planner(statement, types);
        }
        let mut route = match planned {
            Ok(route) => route,
            Err(refusal) => return Err(self.prefer_server_error(statement.sql(), types, refusal).await),
        };
        if route.assumes_types() {
            let description = self.socket.unless_gone(self.txn.describe(statement.text, types)).await?;
            route.confirm_types(&description.parameter_types);
        }
        let route = Arc::new(route);
        if !route.unknown_names {
            self.service.common.plans.keep_route(statement, types, Scope::of(&self.txn), &route);
        }
        Ok(route)
    }

    fn ask_planner(&self, statement: &Statement<'_>, parameter_types: &[u32]) -> Result<Route> {
        let (catalog, map) = (self.txn.catalog(), &self.txn.topology().map);
        planner::route(
            statement,
            &Context { catalog, map, search_path: &self.txn.settings().search_path, parameter_types },
        )
    }

    /// Postgres's own error if the statement is not valid, or else the router's refusal.
    pub(super) async fn prefer_server_error(&mut self, sql: &str, types: &[u32], refusal: Error) -> Error {
        if !refusal.is_refusal() {
            return refusal;
        }
        self.socket.unless_gone(self.txn.describe(sql, types)).await.err().unwrap_or(refusal)
    }

    #[inline]
    pub(super) fn destination(&mut self, route: &Route, arguments: &Arguments<'_>) -> Result<Destination> {
        let destination = match route.destination(arguments, &self.txn.topology().map) {
            // Like NOTIFY, so that one client's notifications keep their order.
            Destination::Anywhere if route.effects.notifies && self.txn.participants().is_empty() => {
                Destination::Shard(ShardId::HOME)
            }
            destination => destination,
        };
        self.meter.routed(route, arguments, destination, &self.txn.topology().map);
        if self.purpose == Purpose::Maintenance
            && (route.access == Access::Write || route.colos > 0 || destination == Destination::Distributed)
        {
            let hint = "Connect to one of the databases in the router's config; new ones are added there.";
            return Err(Error::refused("database \"postgres\" only serves to read the system catalogs", hint));
        }
        Ok(destination)
    }

    pub(super) async fn distribute(&mut self, prepared: &Prepared, route: &Route) -> Result<Arc<Distribution>> {
        let (statement, types) = (prepared.statement(), prepared.types());
        if let Some(distribution) = self.service.common.plans.distribution(&statement, types, Scope::of(&self.txn)) {
            return Ok(distribution);
        }
        self.meter.planning();
        let mut description = None;
        if route.describable {
            description = Some(Arc::new(self.socket.unless_gone(self.txn.describe(statement.text, types)).await?));
        }
        let (catalog, topology, settings) =
            (Arc::clone(self.txn.catalog()), Arc::clone(self.txn.topology()), Arc::clone(self.txn.settings()));
        let parameter_types = description.as_ref().map_or(types, |description| &description.parameter_types);
        let context =
            Context { catalog: &catalog, map: &topology.map, search_path: &settings.search_path, parameter_types };
        let plan = match self.socket.unless_gone(planning::plan(&statement, &context, &mut self.txn)).await {
            Ok(plan) => Arc::new(plan),
            Err(refusal) if route.describable => return Err(refusal),
            Err(refusal) => return Err(self.prefer_server_error(statement.text, types, refusal).await),
        };
        let distribution = Arc::new(Distribution { plan, description });
        if distribution.plan.cacheable() && !route.unknown_names {
            self.service.common.plans.keep_distribution(&statement, types, Scope::of(&self.txn), &distribution);
        }
        Ok(distribution)
    }

    pub(super) fn guard_colos(&mut self, count: usize) -> Result<()> {
        if count > 1 {
            self.guard(MULTI_COLO, self.txn.database().config().multi_colo, &format!("{count} colos"))?;
        }
        Ok(())
    }

    pub(super) fn guard_shards(&mut self, count: usize) -> Result<()> {
        if count > 1 {
            self.guard(MULTI_SHARD, self.txn.database().config().multi_shard, &format!("{count} shards"))?;
        }
        Ok(())
    }

    /// The client's own setting wins over the database's.
    fn guard(&mut self, setting: &str, by_default: Guard, needed: &str) -> Result<()> {
        let chosen = match self.txn.settings().get(setting).map(str::to_ascii_lowercase).as_deref() {
            Some("allow") => Guard::Allow,
            Some("warn") => Guard::Warn,
            Some("refuse") => Guard::Refuse,
            _ => by_default,
        };
        let message = format!("the statement needs {needed}");
        let hint = format!("Confine it to one shard key, or SET {setting} = allow.");
        match chosen {
            Guard::Allow => {}
            Guard::Warn => self.warn(Error::new(sqlstate::WARNING, message).with_hint(hint)),
            Guard::Refuse => return Err(Error::refused(format!("{message}, and {setting} is set to refuse"), hint)),
        }
        Ok(())
    }
}
