//! Plans what the plan cache lacks. The planner does no I/O, so what it needs to know is asked of a shard here.

use std::sync::Arc;

use super::plan_cache::{DescribedPlan, PlanCache, PlanScope};
use crate::planner_thread::Planning;
use crate::shard_rows::as_role;
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::wire::Parameters;
use shardwire_cluster::connection::{Connection, Reply, Request};
use shardwire_planner::{
    self as planner, Answer, Arguments, Context, Destination, Plan, Question, Route, SettingKeys, Wanted,
};
use shardwire_sql::lexer::Statement;
use shardwire_txn::transaction::Transaction;
use std::time::Instant;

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
    parameters: &Parameters,
    types: &[u32],
    route: &Route,
    txn: &mut Transaction,
    cache: &PlanCache,
) -> Result<Arc<DescribedPlan>> {
    let mut description = None;
    if route.describable {
        description = Some(Arc::new(txn.describe_for_plan(statement.text, types).await?));
    }
    let parameter_types = description.as_ref().map_or(types, |description| &description.parameter_types);
    let plan = match plan_uncached(statement, parameters, parameter_types, txn).await {
        Ok(plan) => plan,
        Err(refusal) if route.describable => return Err(refusal),
        Err(refusal) => return Err(prefer_server_error(statement.text, types, txn, refusal).await),
    };
    let described = Arc::new(DescribedPlan { plan, description, made: Instant::now() });
    if described.plan.cacheable() && !route.unknown_names {
        cache.keep_plan(statement, types, PlanScope::of(txn), &described);
    }
    Ok(described)
}

/// Where the client's settings send a statement. A shard is asked which policies apply, if that matters.
pub async fn destination_by_settings(
    keys: &SettingKeys<'_>,
    arguments: &Arguments<'_>,
    txn: &mut Transaction,
) -> Result<Destination> {
    let mut row = Vec::new();
    if let Some(sql) = keys.checks {
        let replies = txn.ask_near(keys.likely, |connection| connection.send(&Request::new(sql))).await?;
        row = Reply::text_rows(&replies)?.pop().unwrap_or_default();
    }
    let may_hold = |column: usize| row.get(column).and_then(Option::as_deref) != Some("f");
    Ok(keys.destination(may_hold, arguments, &txn.topology().map))
}

/// Postgres's own error if the statement is not valid, or else the router's refusal.
pub async fn prefer_server_error(sql: &str, types: &[u32], txn: &mut Transaction, refusal: Error) -> Error {
    if !refusal.is_refusal() {
        return refusal;
    }
    txn.describe(sql, types).await.err().unwrap_or(refusal)
}

/// Runs the planner, and puts its questions to the shards. `parameters` are the values that it estimates rows for.
pub(crate) async fn plan_uncached(
    statement: &Statement<'_>,
    parameters: &Parameters,
    types: &[u32],
    txn: &mut Transaction,
) -> Result<Plan> {
    let (catalog, map, search_path) =
        (Arc::clone(txn.catalog()), txn.topology().map.clone(), txn.settings().search_path.clone());
    let mut planning = Planning::start(statement, catalog, map, search_path, types.to_vec());
    while let Some(question) = planning.question().await {
        txn.cancel_handle().check()?;
        // An error position in a generated query would mean nothing in the client's statement.
        planning.answer(answer(&question, parameters, txn).await.map_err(|error| error.without_field(b'P'))?);
    }
    planning.finish().await
}

async fn answer(question: &Question, parameters: &Parameters, txn: &mut Transaction) -> Result<Answer> {
    let Question { sql, types, role, wanted } = question;
    let Wanted::Rows(footprint) = wanted else {
        let describe =
            |connection: &mut Connection| as_role(role.as_deref(), connection, |own| own.ask_description(sql, types));
        return match txn.ask(describe).await?.1.pop() {
            Some(Reply::Columns(columns)) => Ok(Answer { columns: columns.unwrap_or_default(), ..Answer::default() }),
            _ => Err(Error::protocol("a shard sent an unexpected description")),
        };
    };
    let parameters = &question.parameters(parameters);
    let statement = Statement { text: "", tokens: &[], shape: 0 };
    let shards =
        footprint.possible_shards(&Arguments { statement: &statement, parameters, types }, &txn.topology().map);
    let request = Request { sql, types, parameters, result_formats: &[] };
    let ask = |connection: &mut Connection| as_role(role.as_deref(), connection, |own| own.send(&request));
    // No other shard has what the question may be about, such as a temporary view.
    if footprint.needs_home && !txn.participants().is_empty() {
        txn.join_one(ShardId::HOME, Access::Read).await?;
    }
    let replies = match shards.iter().next() {
        Some(shard) => txn.ask_near(shard, ask).await?,
        None => txn.ask(ask).await?.1,
    };
    Ok(Answer { rows: Reply::text_rows(&replies)?, ..Answer::default() })
}
