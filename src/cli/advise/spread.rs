//! How the rows that exist would lie on the shards. A large table is sampled, and memory does not grow with it.

use std::pin::pin;

use futures_util::TryStreamExt;
use serde::Serialize;
use tokio_postgres::types::Type;

use super::source::{MARKER, SourceDatabase};
use crate::cli::figures::{share, skew};
use shardwire_base::error::Result;
use shardwire_catalog::Relation;
use shardwire_sql::quote;

/// At most about this much of a table is read.
const SAMPLE_BYTES: f64 = (256 << 20) as f64;

#[derive(Serialize)]
pub struct ColoSpread {
    pub name: String,
    /// By shard.
    pub rows: Vec<u64>,
    /// The largest row count over the mean, among the shards that own the colo's partitions.
    pub skew: Option<f64>,
    pub tables: Vec<TableSpread>,
}

#[derive(Serialize)]
pub struct TableSpread {
    pub name: String,
    /// By shard.
    pub rows: Vec<u64>,
    /// The fraction of its pages that was read.
    pub sampled: f64,
    pub keys_seen: u64,
    /// The largest key's fraction of the rows. No number of shards can split one key's rows.
    pub largest_key_share: f64,
    /// The rows with a NULL or unreadable key, which no shard would accept.
    pub rows_without_key: u64,
}

pub async fn measure(source: &SourceDatabase) -> Result<Vec<ColoSpread>> {
    let mut colos = Vec::new();
    for (position, layout) in source.map.layouts().iter().enumerate() {
        let is_member = |table: &&Relation| table.key().is_some_and(|(colo, _)| usize::from(colo.0) == position);
        let mut tables = Vec::new();
        // A parent is read with its partitions and children.
        for table in source.catalog.relations().filter(is_member).filter(|table| table.parents.is_empty()) {
            tables.extend(measure_table(source, table).await?);
        }
        tables.sort_by(|a, b| a.name.cmp(&b.name));
        let on_shard = |shard: usize| tables.iter().filter_map(|table| table.rows.get(shard)).sum();
        let rows = (0..source.map.shard_count()).map(on_shard).collect();
        let owned: Vec<_> = layout.shards().iter().map(|shard| on_shard(shard.index())).collect();
        colos.push(ColoSpread { name: layout.name.clone(), rows, skew: skew(&owned), tables });
    }
    Ok(colos)
}

async fn measure_table(source: &SourceDatabase, table: &Relation) -> Result<Option<TableSpread>> {
    let Some(((colo, column), key_type)) = table.key().zip(table.key_type) else { return Ok(None) };
    let sampled = (SAMPLE_BYTES / size(source, table).await?).min(1.0);
    let (column, from, percent) = (quote::name(&column.name), table.sql(), sampled * 100.0);
    let sql = format!(
        "SELECT {column}::pg_catalog.text, pg_catalog.count(*)
         FROM {from} AS shardwire_advise TABLESAMPLE SYSTEM ({percent}) REPEATABLE (0) GROUP BY {column}{MARKER}"
    );
    let mut groups = pin!(source.session.query_raw(&sql, std::iter::empty::<i32>()).await?);
    let (mut rows, mut keys_seen, mut largest, mut without_key) = (vec![0; source.map.shard_count()], 0, 0, 0);
    while let Some(group) = groups.try_next().await? {
        let count = group.try_get::<_, i64>(1)?.unsigned_abs();
        let key = group.try_get::<_, Option<&str>>(0)?.and_then(|text| key_type.read_text(text.as_bytes()));
        match key.and_then(|key| rows.get_mut(source.map.shard_of(colo, &key).index())) {
            Some(on_shard) => (*on_shard, keys_seen, largest) = (*on_shard + count, keys_seen + 1, count.max(largest)),
            None => without_key += count,
        }
    }
    let scaled = |count: u64| (count as f64 / sampled).round() as u64;
    Ok(Some(TableSpread {
        name: format!("{}.{}", table.schema, table.name),
        largest_key_share: share(largest as f64, rows.iter().sum::<u64>() as f64),
        rows: rows.into_iter().map(scaled).collect(),
        sampled,
        keys_seen,
        rows_without_key: scaled(without_key),
    }))
}

/// In bytes, with its descendants.
async fn size(source: &SourceDatabase, table: &Relation) -> Result<f64> {
    let (mut family, mut next) = (vec![table.oid], 0);
    while let Some(member) = family.get(next).and_then(|&oid| source.catalog.relation_by_oid(oid)) {
        family.extend(&member.children);
        next += 1;
    }
    let sql = "SELECT coalesce(sum(pg_catalog.pg_relation_size(oid)), 0)::float8 FROM pg_catalog.unnest($1) oid";
    Ok(source.session.query_typed_one(&format!("{sql}{MARKER}"), &[(&family, Type::OID_ARRAY)]).await?.try_get(0)?)
}
