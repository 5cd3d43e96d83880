//! What `status` suggests for a colo whose rows are unevenly spread. It goes by Postgres's statistics.

use std::collections::BTreeMap;

use tokio_postgres::Client;
use tokio_postgres::types::Type;

use super::figures::{share, skew};
use shardwire_base::error::Result;
use shardwire_base::placement::{Layout, ShardId};

/// Smaller colos are not worth a move, and their statistics are mostly chance.
const FEWEST_ROWS: u64 = 1000;
const HOT_SKEW: f64 = 1.2;
/// A key is hot if it has this much of an even share of the rows.
const HOT_KEY: f64 = 0.5;
/// A key with this much of its shard's rows has the shard to itself already.
const ALONE: f64 = 0.9;

const LARGEST_KEY: &str =
    "SELECT key, sum(frequency * coalesce(nullif(pg_stat_get_live_tuples(c.oid), 0), reltuples))::int8
    FROM unnest($1, $2) AS keyed (name, key_column)
    JOIN pg_class c ON c.oid = to_regclass(name) JOIN pg_namespace n ON n.oid = relnamespace
    JOIN pg_stats ON (schemaname, tablename, attname::text, inherited) = (nspname, relname, key_column, false),
    unnest(most_common_vals::text::text[], most_common_freqs) AS common (key, frequency)
    GROUP BY key ORDER BY 2 DESC LIMIT 1";

/// The rows of one colo on one shard.
pub struct ShardRows<'a> {
    pub rows: u64,
    pub largest_key: Option<&'a (String, u64)>,
}

/// The key with the most rows in these tables, each of which has its key in the column at the same position.
pub async fn largest_key(shard: &Client, tables: &[String], columns: &[String]) -> Result<Option<(String, u64)>> {
    let row = shard.query_typed_opt(LARGEST_KEY, &[(&tables, Type::TEXT_ARRAY), (&columns, Type::TEXT_ARRAY)]).await?;
    row.map(|row| Ok((row.try_get(0)?, row.try_get::<_, i64>(1)?.unsigned_abs()))).transpose()
}

/// `shards` are those that own partitions.
pub fn suggestion(database: &str, layout: &Layout, shards: &BTreeMap<ShardId, ShardRows>) -> Option<String> {
    let rows: Vec<_> = shards.values().map(|shard| shard.rows).collect();
    let (total, skew) = (rows.iter().sum::<u64>(), skew(&rows)?);
    let (id, fullest) =
        shards.iter().max_by_key(|(_, shard)| shard.rows).filter(|_| total >= FEWEST_ROWS && skew > HOT_SKEW)?;
    let database = shell_word(database);
    match fullest.largest_key.map(|(key, rows)| (key, *rows as f64)) {
        Some((_, rows)) if rows >= fullest.rows as f64 * ALONE => None,
        Some((key, rows)) if rows >= total as f64 / shards.len() as f64 * HOT_KEY => Some(format!(
            "key {key:?} on shard {id} has {:.0}% of the rows; give it a shard of its own with: \
             shardwire move --database {database} --colo {} --key {} --to URL",
            share(rows, total as f64) * 100.0,
            shell_word(&layout.name),
            shell_word(key)
        )),
        _ => Some(format!(
            "shard {id} has {skew:.2} times its share of the rows; even them out with: shardwire rebalance --database {database}"
        )),
    }
}

/// Keys are users' text, and the suggestion is there to be pasted into a shell.
fn shell_word(text: &str) -> String {
    if !text.is_empty() && text.chars().all(|it| it.is_ascii_alphanumeric() || "_-.".contains(it)) {
        return text.to_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''").replace(char::is_control, "?"))
}
