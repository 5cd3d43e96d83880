//! The SQL by which a shard searches an exchange's rows, once for each run of a correlated subquery.
//!
//! Postgres evaluates the uncorrelated parts once. They sort the rows, and pack them into an array of blocks, with all
//! the rows of a key in one block. `width_bucket` then finds a value's block by binary search, and only that is unpacked.

use super::staging::{Input, each_column};
use shardwire_planner::Transport;
use shardwire_planner::read::{Matching, Search};

/// Fewer rows are as quick to scan.
const FEWEST_ROWS: u64 = 48;
/// Postgres holds the blocks in memory as one value, which may have 1 GB.
const MOST_BYTES: u64 = 256 << 20;
/// Postgres steps over the blocks before the one that it wants, and this many steps cost as much as unpacking one row.
const STEPS_PER_ROW: u64 = 32;

/// `rows` is a parenthesized query for all the input's rows.
pub fn searched(rows: String, input: &Input, transport: &Transport, search: &Search) -> String {
    if input.rows < FEWEST_ROWS || input.bytes > MOST_BYTES {
        return rows;
    }
    let (Search { key, value, matching, .. }, block_rows) = (search, (input.rows / STEPS_PER_ROW).isqrt());
    let ranked = format!(
        "SELECT *, {key} AS key, pg_catalog.rank() OVER (ORDER BY {key}) / {block_rows} AS n FROM {rows} AS u \
         WHERE {key} IS NOT NULL"
    );
    let blocks = format!(
        "SELECT n, (pg_catalog.array_agg(key ORDER BY key))[1] AS first, ROW({}) AS block FROM ({ranked}) AS u GROUP BY n",
        each_column(transport, |number, _| format!("pg_catalog.array_agg(c{number})"))
    );
    let found = format!("pg_catalog.width_bucket({value}, (SELECT firsts FROM \"#index\"))");
    let wanted = match matching {
        Matching::Equal => format!("{found} : {found}"),
        Matching::Next => format!("{found} : {found} + 1"),
        Matching::Previous => format!("{found} - 1 : {found}"),
    };
    format!(
        "(WITH \"#index\" AS MATERIALIZED (SELECT pg_catalog.array_agg(first ORDER BY n) AS firsts, \
         pg_catalog.array_agg(block ORDER BY n) AS blocks FROM ({blocks}) AS u) \
         SELECT {} FROM pg_catalog.unnest((SELECT blocks FROM \"#index\")[{wanted}]) AS block({}))",
        each_column(transport, |number, _| format!("pg_catalog.unnest(c{number}) AS c{number}")),
        each_column(transport, |number, element| format!("c{number} {element}[]")),
    )
}
