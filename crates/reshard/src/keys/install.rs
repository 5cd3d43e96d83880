//! Gives the targets what the router adds to a schema when it has several shards: the triggers and claims of keys, and
//! the function bodies that hold notifications back.

use futures_util::future::try_join_all;
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use crate::{ReshardPlan, target};
use shardwire_base::error::Result;
use shardwire_base::placement::ShardId;
use shardwire_cluster::shard::Shard;
use shardwire_sql::lexer::Statement;
use shardwire_sql::quote;

/// A dump has the stand-ins of foreign keys, but not their comments.
const STAND_IN_COMMENTS: &str =
    "SELECT format('COMMENT ON CONSTRAINT %I ON %s IS %L', conname, conrelid::regclass, description)
    FROM pg_constraint c JOIN pg_description ON (classoid, objoid) = (c.tableoid, c.oid) WHERE contype = 't'";

/// Whether a statement of a dump creates or enables one of the router's own triggers.
pub fn is_for_own_trigger(statement: &Statement) -> bool {
    let is_own = |name: &str| {
        let id = name.trim_start_matches('~').strip_prefix("shardwire_").and_then(|rest| rest.get(..16));
        id.is_some_and(|id| id.bytes().all(|byte| byte.is_ascii_hexdigit()))
    };
    (0..statement.tokens.len())
        .any(|at| statement.is_word(at, "trigger") && statement.name(at + 1).is_some_and(|name| is_own(&name)))
}

/// Fails, before any row is copied, if the target cannot enforce a key.
pub async fn try_out(plan: &ReshardPlan, shard: ShardId, session: &Client) -> Result<()> {
    for key in plan.keys() {
        session.batch_execute("BEGIN").await?;
        call(plan, session, key.installation(shard, plan.to.map.claim_shards, false)).await?;
        session.batch_execute("ROLLBACK").await?;
    }
    Ok(())
}

/// Installs the keys, and claims the values of the rows that were copied.
pub async fn all(plan: &ReshardPlan) -> Result<()> {
    let comments = plan.first_source()?.control().await?.query_typed(STAND_IN_COMMENTS, &[]).await?;
    let install = async |shard: &Shard| {
        let session = target::writer(shard).await?;
        for key in plan.keys() {
            let installation = key.installation(shard.id, plan.to.map.claim_shards, false);
            call(plan, &session, installation).await.map_err(|error| shard.tag_error(error))?;
        }
        for row in &comments {
            session.batch_execute(row.try_get(0)?).await.map_err(|error| shard.tag_error(error))?;
        }
        // A single shard enforces every key itself.
        let tables = plan.catalog.relations().filter(|_| plan.to.shards.len() == 1);
        for key in tables.flat_map(|table| plan.catalog.cross_shard_keys(table)).filter(|key| key.has_stand_in()) {
            let values = [&*key.table.schema, &key.table.name, key.name, "true"].map(str::to_owned);
            call(plan, &session, ("restore_foreign_key", values.into()))
                .await
                .map_err(|error| shard.tag_error(error))?;
        }
        for it in plan.catalog.adaptations(None).into_iter().filter(|it| it.is_update || plan.to.shards.len() > 1) {
            call(plan, &session, (it.function, it.arguments)).await.map_err(|error| shard.tag_error(error))?;
        }
        super::waiting::create_tables(plan, &session).await.map_err(|error| shard.tag_error(error))
    };
    try_join_all(plan.targets().map(install)).await?;
    super::claims::fill(plan).await
}

async fn call(plan: &ReshardPlan, session: &Client, (function, values): (&str, Vec<String>)) -> Result<()> {
    let values: Vec<_> = values.iter().map(|value| quote::literal(value)).collect();
    let sql = format!("SELECT shardwire.{function}($1, {})", values.join(", "));
    Ok(session.query_typed(&sql, &[(&plan.to.secret.expose(), Type::TEXT)]).await.map(drop)?)
}
