//! Estimates how many rows each partition or placed key of a colo has.

use std::collections::HashMap;
use std::pin::pin;

use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use tokio_postgres::types::Type;

use super::table::ShardedTable;
use shardwire_base::error::Result;
use shardwire_base::placement::{Layout, Unit};
use shardwire_cluster::shard::Shard;
use shardwire_cluster::topology::Topology;

/// For each table and shard.
const SAMPLED_ROWS: f64 = 200_000.0;
const TUPLE_HEADER_BYTES: f64 = 28.0;
/// The width of a row of a table that was never analyzed.
const UNKNOWN_WIDTH: f64 = 100.0;

/// The size of a table's file says little, because it does not shrink when rows move away.
const STATISTICS: &str = "SELECT coalesce(nullif(pg_stat_get_live_tuples(c.oid), 0), greatest(reltuples, 0))::float8,
        (SELECT sum(avg_width) FROM pg_stats WHERE (schemaname, tablename, inherited) = (nspname, relname, false))::float8
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = $1::regclass";

#[derive(Clone, Copy, Default)]
pub struct Size {
    pub rows: f64,
    pub bytes: f64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Estimate {
    /// All partitions of a shard are taken to be alike.
    FromStatistics,
    FromSample,
}

#[derive(Default)]
pub struct Sizes(HashMap<Unit, Size>);

impl Sizes {
    pub async fn read(topology: &Topology, layout: &Layout, tables: &[ShardedTable], how: Estimate) -> Result<Self> {
        let shards = layout.shards().iter().map(|id| topology.shard(id)).collect::<Result<Vec<_>>>()?;
        let mut sizes = Self::default();
        for table in tables {
            let statistics = try_join_all(shards.iter().map(|shard| statistics(shard, table))).await?;
            let width = statistics.iter().filter_map(|(_, width)| *width).reduce(f64::max).unwrap_or(UNKNOWN_WIDTH);
            let count = async |(shard, (rows, _)): (&&std::sync::Arc<Shard>, &(f64, _))| match how {
                Estimate::FromSample => sample(shard, layout, table, *rows).await.map_err(|it| shard.tag_error(it)),
                Estimate::FromStatistics => {
                    let units = layout.units_on(shard.id);
                    Ok(units.iter().map(|&unit| (unit, rows / units.len() as f64)).collect())
                }
            };
            for (unit, rows) in try_join_all(shards.iter().zip(&statistics).map(count)).await?.into_iter().flatten() {
                let size = sizes.0.entry(unit).or_default();
                (size.rows, size.bytes) = (size.rows + rows, size.bytes + rows * (width + TUPLE_HEADER_BYTES));
            }
        }
        Ok(sizes)
    }

    pub fn of(&self, units: &[Unit]) -> Size {
        let sizes = units.iter().filter_map(|unit| self.0.get(unit));
        sizes.fold(Size::default(), |sum, size| Size { rows: sum.rows + size.rows, bytes: sum.bytes + size.bytes })
    }
}

/// The number of rows, and their width.
async fn statistics(shard: &Shard, table: &ShardedTable) -> Result<(f64, Option<f64>)> {
    let row = shard.control().await?.query_typed_one(STATISTICS, &[(&table.sql, Type::TEXT)]).await;
    let row = row.map_err(|error| shard.tag_error(error))?;
    Ok((row.try_get(0)?, row.try_get(1)?))
}

async fn sample(shard: &Shard, layout: &Layout, table: &ShardedTable, rows: f64) -> Result<HashMap<Unit, f64>> {
    let (share, session) = ((SAMPLED_ROWS / rows.max(1.0)).min(1.0), shard.session().await?);
    let ShardedTable { key, sql, .. } = table;
    let sql = format!(
        "SELECT {key}::text, count(*) FROM ONLY {sql} TABLESAMPLE BERNOULLI ({}) GROUP BY {key}",
        share * 100.0
    );
    let (mut keys, mut counts) = (pin!(session.query_raw(&sql, [0; 0]).await?), HashMap::new());
    while let Some(row) = keys.try_next().await? {
        let unit = table.unit_of(layout, row.try_get::<_, Option<&str>>(0)?.map(str::as_bytes));
        *counts.entry(unit).or_default() += row.try_get::<_, i64>(1)? as f64 / share;
    }
    Ok(counts)
}
