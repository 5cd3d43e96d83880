//! Materialized views, whose changes cannot be followed. The new home shard computes their rows again, or is given them
//! if they come from sharded tables.

use tokio_postgres::Client;
use tokio_postgres::types::Type;

use super::ReshardPlan;
use super::feed::Feeds;
use super::target::writer;
use shardwire_base::error::Result;
use shardwire_base::placement::ShardId;

/// A query whose result changes with each `REFRESH`; after a concurrent one, only once its statistics are flushed.
const VERSION: &str = "SELECT coalesce(string_agg(concat_ws(' ', relfilenode, pg_stat_get_tuples_inserted(oid),
        pg_stat_get_tuples_deleted(oid)), ',' ORDER BY oid), '')
    FROM pg_class WHERE relkind = 'm'";

/// A refresh reads no value as text, so it runs under the rest of the database's settings too.
const SETTINGS: &str = "RESET lc_monetary; RESET xmloption; RESET array_nulls; RESET standard_conforming_strings;
    RESET backslash_quote; RESET transform_null_equals; RESET row_security";

#[derive(Default)]
pub struct MaterializedViews {
    /// The old home shard's result of [`VERSION`] when the new one's views were last refreshed. Empty if there are no
    /// views.
    version: String,
}

impl MaterializedViews {
    /// Refreshes the new home shard's views if the old ones have changed. A cutover may be delayed for long, and must
    /// not take a view back to before the application's last `REFRESH`.
    pub async fn keep_up(&mut self, plan: &ReshardPlan, feeds: &Feeds) -> Result<()> {
        let version = version(plan).await?;
        if version != self.version {
            feeds.catch_up().await?;
            feeds.alongside(refresh(plan)).await?;
            self.version = version;
        }
        Ok(())
    }

    pub async fn are_behind(&self, plan: &ReshardPlan) -> Result<bool> {
        Ok(version(plan).await? != self.version)
    }
}

async fn version(plan: &ReshardPlan) -> Result<String> {
    if !plan.moved.contains(ShardId::HOME) {
        return Ok(String::new());
    }
    Ok(plan.from.home()?.control().await?.query_typed_one(VERSION, &[]).await?.try_get(0)?)
}

async fn refresh(plan: &ReshardPlan) -> Result<()> {
    let populated =
        "SELECT oid::regclass::text AS name, oid FROM pg_class WHERE relkind = 'm' AND relispopulated ORDER BY oid";
    let rows = plan.from.home()?.control().await?.query_typed(populated, &[]).await?;
    let (home, mut views, mut failure) = (writer(plan.to.home()?).await?, Vec::<&str>::new(), None);
    for row in &rows {
        let view = plan.catalog.relation_by_oid(row.try_get(1)?);
        match view.filter(|view| plan.to.shards.len() > 1 && plan.catalog.is_filled_by_router(view)) {
            Some(view) => copy(plan, &view.sql(), &home).await?,
            None => views.push(row.try_get(0)?),
        }
    }
    home.batch_execute(SETTINGS).await?;
    // A view that reads another fails until that one is populated, so failures are retried while any view succeeds.
    while !views.is_empty() {
        let mut waiting = Vec::new();
        for &view in &views {
            if let Err(error) = home.batch_execute(&format!("REFRESH MATERIALIZED VIEW {view}")).await {
                waiting.push(view);
                failure = Some(error);
            }
        }
        if let Some(error) = failure.take().filter(|_| waiting.len() == views.len()) {
            return Err(plan.to.home()?.tag_error(error));
        }
        views = waiting;
    }
    Ok(())
}

async fn copy(plan: &ReshardPlan, view: &str, home: &Client) -> Result<()> {
    let (source, secret) = (plan.from.home()?.session().await?, plan.to.secret.expose());
    source
        .batch_execute(&format!("BEGIN; DECLARE rows CURSOR FOR SELECT shardwire.portable_text(v.*) FROM {view} v"))
        .await?;
    home.batch_execute("BEGIN").await?;
    for number in 0_i32.. {
        let rows = source.query_typed("FETCH 2000 FROM rows", &[]).await?;
        let rows = rows.iter().map(|row| row.try_get(0)).collect::<Result<Vec<&str>, _>>()?;
        if rows.is_empty() {
            break;
        }
        let stage = "SELECT shardwire.stage_view_rows($1, $2, array_to_json($3))";
        home.query_typed(stage, &[(&secret, Type::TEXT), (&number, Type::INT4), (&rows, Type::TEXT_ARRAY)]).await?;
    }
    home.query_typed("SELECT shardwire.refresh_view($1, $2, false)", &[(&secret, Type::TEXT), (&view, Type::TEXT)])
        .await?;
    Ok(home.batch_execute("COMMIT").await?)
}
