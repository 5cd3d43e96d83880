//! Checks where one table's rows are. Memory does not grow with the table.

use std::pin::pin;

use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use tokio_postgres::Client;
use tokio_postgres::error::SqlState;

use super::name_of;
use crate::control::ControlSession;
use crate::shard::Shard;
use crate::topology::Topology;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{Distribution, ShardId};
use shardwire_catalog::Relation;
use shardwire_sql::quote;

const PROGRESS_STEP: u64 = 10_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Extent {
    Whole,
    UntilFirstProblem,
}

/// Called with the number of rows in each batch that has been checked.
type Progress<'a> = &'a (dyn Fn(u64) + Sync);

/// A checksum of a set of rows that does not depend on their order. The checksums of disjoint sets add up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Checksum {
    pub rows: i64,
    sum: i128,
}

impl std::ops::AddAssign for Checksum {
    fn add_assign(&mut self, other: Self) {
        (self.rows, self.sum) = (self.rows.wrapping_add(other.rows), self.sum.wrapping_add(other.sum));
    }
}

impl Checksum {
    pub async fn of(client: &Client, table: &Relation) -> Result<Self, tokio_postgres::Error> {
        let columns: Vec<_> = table.columns.iter().map(|column| quote::name(&column.name)).collect();
        let sql = format!(
            "SELECT count(*), coalesce(sum(hashtextextended(ROW({})::text COLLATE \"C\", 0)), 0)::text FROM ONLY {}",
            columns.join(", "),
            table.sql()
        );
        let row = client.query_typed_one(&sql, &[]).await?;
        Ok(Self { rows: row.try_get(0)?, sum: row.try_get::<_, &str>(1)?.parse().unwrap_or_default() })
    }
}

/// One sentence for each shard on which something is wrong.
pub async fn check_table(
    topology: &Topology,
    table: &Relation,
    extent: Extent,
    progress: Progress<'_>,
) -> Result<Vec<String>> {
    if table.distribution == Distribution::Reference {
        return compare_copies(topology, table, progress).await;
    }
    let check = async |shard: &Shard| {
        let session = open(shard).await?;
        let outcome = match table.distribution {
            Distribution::Sharded { .. } => misplaced_rows(topology, shard, &session, table, extent, progress).await,
            _ if shard.id == ShardId::HOME => Ok(None),
            _ => stray_rows(shard, &session, table).await,
        };
        outcome.or_else(|error| tolerate_missing(shard, error).map(|()| None))
    };
    let checks: Vec<_> = topology.shards.iter().map(|shard| check(shard)).collect();
    Ok(try_join_all(checks).await?.into_iter().flatten().collect())
}

async fn open(shard: &Shard) -> Result<ControlSession> {
    let session = shard.session().await?;
    // Makes a policy raise an error, instead of silently hiding rows from the check.
    session.batch_execute("SET row_security = off").await?;
    Ok(session)
}

/// Ignores a missing table or column, since the comparison of schemas reports those.
fn tolerate_missing(shard: &Shard, error: Error) -> Result<()> {
    let missing = [SqlState::UNDEFINED_TABLE, SqlState::UNDEFINED_COLUMN, SqlState::INVALID_SCHEMA_NAME];
    if missing.iter().any(|state| state.code() == error.code()) { Ok(()) } else { Err(shard.tag_error(error)) }
}

async fn misplaced_rows(
    topology: &Topology,
    shard: &Shard,
    session: &ControlSession,
    table: &Relation,
    extent: Extent,
    progress: Progress<'_>,
) -> Result<Option<String>> {
    let Some(((colo, column), key_type)) = table.key().zip(table.key_type) else { return Ok(None) };
    let sql = format!("SELECT {}::text FROM ONLY {}", quote::name(&column.name), table.sql());
    let mut rows = pin!(session.query_raw(&sql, std::iter::empty::<i32>()).await?);
    let (mut seen, mut misplaced, mut example) = (0, 0u64, None);
    while let Some(row) = rows.try_next().await? {
        seen += 1;
        if seen % PROGRESS_STEP == 0 {
            progress(PROGRESS_STEP);
        }
        let key = row.try_get::<_, Option<&str>>(0)?.and_then(|text| key_type.read_text(text.as_bytes()));
        let owner = key.as_ref().map_or(topology.map.shard_of_null(colo), |key| topology.map.shard_of(colo, key));
        if owner == shard.id {
            continue;
        }
        misplaced += 1;
        example.get_or_insert_with(|| match key {
            Some(key) => format!("{} = {key}, which belongs on shard {owner}", column.name),
            None => format!("one whose {} is NULL, which belongs on shard {owner}", column.name),
        });
        if extent == Extent::UntilFirstProblem {
            break;
        }
    }
    progress(seen % PROGRESS_STEP);
    let count = if extent == Extent::Whole { count(misplaced, "misplaced row") } else { "misplaced rows".into() };
    Ok(example.map(|example| format!("{} has {count} on {shard}, such as {example}", name_of(table))))
}

async fn stray_rows(shard: &Shard, session: &ControlSession, table: &Relation) -> Result<Option<String>> {
    let row = session.query_typed_opt(&format!("SELECT FROM ONLY {} LIMIT 1", table.sql()), &[]).await?;
    Ok(row.map(|_| format!("{} is unsharded, but has rows on {shard}", name_of(table))))
}

/// Compares a reference table's copies. They are locked in shard order, as writers lock them, so that none is read in
/// the middle of a commit.
async fn compare_copies(topology: &Topology, table: &Relation, progress: Progress<'_>) -> Result<Vec<String>> {
    let mut copies = Vec::new();
    for shard in &topology.shards {
        let session = open(shard).await?;
        let locked = session.batch_execute(&format!("BEGIN; LOCK TABLE ONLY {} IN SHARE MODE", table.sql())).await;
        let checksum = async { Checksum::of(locked.map(|()| &*session)?, table).await };
        match checksum.await {
            Ok(checksum) => {
                progress(checksum.rows.unsigned_abs());
                copies.push((shard, checksum, session));
            }
            Err(error) => tolerate_missing(shard, error.into())?,
        }
    }
    let Some((first, expected, _)) = copies.first() else { return Ok(Vec::new()) };
    let differing = copies.iter().filter(|(_, checksum, _)| checksum != expected);
    let describe = |(shard, checksum, _): &(_, Checksum, _)| {
        let (name, rows) = (name_of(table), count(checksum.rows.unsigned_abs(), "row"));
        format!("reference table {name} on {shard}, with {rows}, differs from {first}, with {}", expected.rows)
    };
    Ok(differing.map(describe).collect())
}

fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
