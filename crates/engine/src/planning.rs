//! Plans what the plan cache lacks. The planner does no I/O, so what it needs to know is asked of a shard here.

use std::sync::Arc;

use super::plan_cache::{DescribedPlan, PlanCache, PlanScope};
use shardwire_base::error::{Error, Result};
use shardwire_planner::{self as planner, Context, Plan, Probes, Route};
use shardwire_sql::lexer::Statement;
use shardwire_txn::transaction::Transaction;

/// What the planner needs to know of the client and the cluster.
pub fn context<'a>(txn: &'a Transaction, parameter_types: &'a [u32]) -> Context<'a> {
    Context {
        catalog: txn.catalog(),
        map: &txn.topology().map,
        search_path: &txn.settings().search_path,
        parameter_types,
    }
}

/// Works out how a statement's shards follow from its values, and caches that.
pub async fn route(
    statement: &Statement<'_>,
    types: &[u32],
    txn: &mut Transaction,
    cache: &PlanCache,
) -> Result<Arc<Route>> {
    let mut planned = planner::route(statement, &context(txn, types));
    // An unknown name may mean that the catalog is out of date, and neither a route nor a refusal may be based on that.
    if planned.as_ref().is_ok_and(|route| route.unknown_names) {
        txn.refresh_catalog(&shardwire_catalog::names_in(statement)).await?;
        planned = planner::route(statement, &context(txn, types));
    }
    let mut route = match planned {
        Ok(route) => route,
        Err(refusal) => return Err(prefer_server_error(statement.sql(), types, txn, refusal).await),
    };
    if route.assumes_types() {
        route.confirm_types(&txn.describe(statement.text, types).await?.parameter_types);
    }
    let route = Arc::new(route);
    if !route.unknown_names {
        cache.keep_route(statement, types, PlanScope::of(txn), &route);
    }
    Ok(route)
}

/// Plans a statement that needs several shards, and caches the plan.
pub async fn plan(
    statement: &Statement<'_>,
    types: &[u32],
    route: &Route,
    txn: &mut Transaction,
    cache: &PlanCache,
) -> Result<Arc<DescribedPlan>> {
    let mut description = None;
    if route.describable {
        description = Some(Arc::new(txn.describe(statement.text, types).await?));
    }
    let parameter_types = description.as_ref().map_or(types, |description| &description.parameter_types);
    let plan = match plan_uncached(statement, parameter_types, txn).await {
        Ok(plan) => plan,
        Err(refusal) if route.describable => return Err(refusal),
        Err(refusal) => return Err(prefer_server_error(statement.text, types, txn, refusal).await),
    };
    let described = Arc::new(DescribedPlan { plan, description });
    if described.plan.cacheable() && !route.unknown_names {
        cache.keep_plan(statement, types, PlanScope::of(txn), &described);
    }
    Ok(described)
}

/// Postgres's own error if the statement is not valid, or else the router's refusal.
pub async fn prefer_server_error(sql: &str, types: &[u32], txn: &mut Transaction, refusal: Error) -> Error {
    if !refusal.is_refusal() {
        return refusal;
    }
    txn.describe(sql, types).await.err().unwrap_or(refusal)
}

/// Runs the planner, and describes on a shard the queries that it asks about, until it has all that it needs.
pub(crate) async fn plan_uncached(
    statement: &Statement<'_>,
    parameter_types: &[u32],
    txn: &mut Transaction,
) -> Result<Plan> {
    let (catalog, topology, settings) =
        (Arc::clone(txn.catalog()), Arc::clone(txn.topology()), Arc::clone(txn.settings()));
    let context =
        Context { catalog: &catalog, map: &topology.map, search_path: &settings.search_path, parameter_types };
    let mut probes = Probes::default();
    loop {
        let planned = planner::plan(statement, &context, &mut probes);
        let wanted = probes.take_wanted()?;
        if wanted.is_empty() {
            return planned;
        }
        for (sql, types) in wanted {
            txn.cancel_handle().check()?;
            // An error position in this generated query would mean nothing in the client's statement.
            let description = txn.describe(&sql, &types).await.map_err(|error| error.without_field(b'P'))?;
            probes.answer((sql, types), description.columns.unwrap_or_default());
        }
    }
}
