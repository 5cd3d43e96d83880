//! Runs procedural code on the home shard, and learns from Postgres's statistics counters what it did.
//!
//! Code that changed the schema is then run on the other shards too, and must have written no rows. Any other code runs
//! only there, so it must have used no sharded table and written no reference table.

use foldhash::HashMap;

use super::change::{announce, one_shard_per_server};
use super::{DdlOutcome, all_shards, on_each, value};
use crate::Execution;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{Distribution, ShardId, ShardSet};
use shardwire_catalog::{Catalog, Oid};
use shardwire_cluster::connection::Request;
use shardwire_planner::ddl::Text;
use shardwire_txn::transaction::Transaction;

const COUNTERS: &str = include_str!("observe.sql");
const DIGEST: &str = include_str!("digest.sql");
const ONE_BY_ONE: &str = "Send its statements to the router one by one, in a transaction.";

pub enum Changed {
    Nothing,
    Schema,
}

/// What a run did on one shard.
#[derive(Default)]
struct ObservedChanges {
    changed_schema: bool,
    changed_server: bool,
    made_temporary: bool,
    /// How much the run changed the schema's digest, if that was measured.
    difference: i64,
    written: Vec<Oid>,
    scanned: Vec<Oid>,
}

struct Counts {
    owner: String,
    written: u64,
    scans: u64,
}

pub async fn run(
    text: &Text,
    is_opaque: bool,
    may_diverge: bool,
    execution: &mut Execution<'_>,
) -> Result<(DdlOutcome, Changed)> {
    if value(execution.txn, ShardId::HOME, "SHOW track_counts", &[]).await? != "on" {
        let message = "procedural code that may change the schema needs track_counts, by which the router checks it";
        return Err(Error::refused(message, "Turn track_counts on, as it is by default."));
    }
    let catalog = execution.txn.catalog().clone();
    let (outcome, home) = traced(ShardId::HOME, text, may_diverge, execution).await?;
    if is_opaque && !home.changed_schema && !home.changed_server {
        return home.check_rows(&catalog).map(|()| (outcome, Changed::Nothing));
    }
    home.check_schema_change(&catalog, is_opaque)?;
    announce(execution.txn).await?;
    let mut shards = all_shards(execution.txn);
    if home.changed_server {
        let servers = one_shard_per_server(execution.txn).await?;
        if home.changed_schema && servers.len() < shards.len() {
            let message = "procedural code cannot change both roles and the schema when shards share a server";
            return Err(Error::refused(message, "Change the roles in a transaction of their own."));
        }
        shards = servers;
    }
    for shard in shards.iter().filter(|&shard| shard != ShardId::HOME) {
        let (_, trace) = traced(shard, text, may_diverge, execution).await?;
        trace.check_schema_change(&catalog, false)?;
        if trace.difference != home.difference {
            let message = format!("procedural code changed the schema of shards 0 and {shard} in different ways");
            return Err(Error::refused(message, ONE_BY_ONE)
                .with_detail("It may have caught an error that only some shards' rows raise."));
        }
    }
    Ok((outcome, Changed::Schema))
}

async fn traced(
    shard: ShardId,
    text: &Text,
    digests: bool,
    execution: &mut Execution<'_>,
) -> Result<(DdlOutcome, ObservedChanges)> {
    let digest_before = if digests { digest(execution.txn, shard).await? } else { 0 };
    let before = counts(execution.txn, shard).await?;
    let outcome = on_each(execution, &ShardSet::one(shard), text).await?;
    let mut trace = ObservedChanges::default();
    for (oid, after) in counts(execution.txn, shard).await? {
        let (written, scans) = before.get(&oid).map_or((0, 0), |counts| (counts.written, counts.scans));
        match after.owner.as_str() {
            "schema" => trace.changed_schema |= after.written > written,
            "server" => trace.changed_server |= after.written > written,
            owner => {
                trace.made_temporary |= owner == "session" && !before.contains_key(&oid);
                trace.written.extend((after.written > written).then_some(oid));
                trace.scanned.extend((after.scans > scans).then_some(oid));
            }
        }
    }
    if digests && trace.changed_schema {
        trace.difference = digest(execution.txn, shard).await?.wrapping_sub(digest_before);
    }
    Ok((outcome, trace))
}

async fn digest(txn: &mut Transaction, shard: ShardId) -> Result<i64> {
    let answer = txn.connection(shard)?.read_catalog(&Request::new(DIGEST)).await?;
    answer.value().and_then(|text| text.parse().ok()).ok_or_else(|| Error::internal("unexpected digest of a schema"))
}

async fn counts(txn: &mut Transaction, shard: ShardId) -> Result<HashMap<Oid, Counts>> {
    let parse = |row: Vec<Option<String>>| {
        let [oid, owner, written, scans] = <[_; 4]>::try_from(row).ok()?;
        Some((
            oid?.parse().ok()?,
            Counts { owner: owner?, written: written?.parse().ok()?, scans: scans?.parse().ok()? },
        ))
    };
    let rows = txn.connection(shard)?.read_catalog(&Request::new(COUNTERS)).await?.rows;
    rows.into_iter().map(parse).collect::<Option<_>>().ok_or_else(|| Error::internal("unexpected table counters"))
}

impl ObservedChanges {
    fn check_rows(&self, catalog: &Catalog) -> Result<()> {
        let written = self.written.iter().filter_map(|&oid| catalog.relation_by_oid(oid));
        let scanned = self.scanned.iter().filter_map(|&oid| catalog.relation_by_oid(oid));
        let mut beyond_home = written
            .filter(|table| table.distribution != Distribution::Unsharded)
            .chain(scanned.filter(|table| table.key().is_some()));
        beyond_home.next().map_or(Ok(()), |table| {
            Err(Error::refused(
                format!("dynamic SQL used {table}, but can reach only one shard's part of it"),
                ONE_BY_ONE,
            ))
        })
    }

    /// Refuses code that changed the schema and also used rows. Building an index scans a table too, so scans count
    /// only if the router could not read the code.
    fn check_schema_change(&self, catalog: &Catalog, is_opaque: bool) -> Result<()> {
        let differs = |&oid: &Oid| {
            catalog.relation_by_oid(oid).is_some_and(|table| table.distribution != Distribution::Reference)
        };
        if self.made_temporary || !self.written.is_empty() || is_opaque && self.scanned.iter().any(differs) {
            let message = "procedural code that changes the schema runs on every shard, so it cannot also use rows";
            return Err(Error::refused(message, ONE_BY_ONE));
        }
        Ok(())
    }
}
