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
use shardwire_base::wire::Parameter;
use shardwire_catalog::{Catalog, Oid};
use shardwire_cluster::connection::{Answer, Request};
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
    let (outcome, home) = traced(ShardId::HOME, text, is_opaque, execution).await?;
    if is_opaque && !home.changed_schema && !home.changed_server {
        return home.check_rows(&catalog).map(|()| (outcome, Changed::Nothing));
    }
    home.check_schema_change(&catalog, is_opaque)?;
    announce(execution.txn, &[]).await?;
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
        let (_, trace) = traced(shard, text, false, execution).await?;
        trace.check_schema_change(&catalog, false)?;
        if may_diverge && (home.changed_schema || trace.changed_schema) && has_diverged(execution.txn, shard).await? {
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
    counts_scans: bool,
    execution: &mut Execution<'_>,
) -> Result<(DdlOutcome, ObservedChanges)> {
    let before = counts(execution.txn, shard, counts_scans).await?;
    let outcome = on_each(execution, &ShardSet::one(shard), text).await?;
    let mut trace = ObservedChanges::default();
    for (oid, after) in counts(execution.txn, shard, counts_scans).await? {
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
    Ok((outcome, trace))
}

/// Whether the transaction has left a shard with another schema than the home shard's. The whole schemas are compared
/// only if what it changed seems to differ, which a lock that only the home shard took is enough for.
async fn has_diverged(txn: &mut Transaction, shard: ShardId) -> Result<bool> {
    for is_whole in [false, true] {
        if read(txn, shard, DIGEST, is_whole).await?.rows == read(txn, ShardId::HOME, DIGEST, is_whole).await?.rows {
            return Ok(false);
        }
    }
    Ok(true)
}

async fn read(txn: &mut Transaction, shard: ShardId, sql: &str, is_whole: bool) -> Result<Answer> {
    let parameters = [Parameter::text(is_whole.to_string())];
    txn.connection(shard)?.read_catalog(&Request { parameters: &parameters, ..Request::new(sql) }).await
}

async fn counts(txn: &mut Transaction, shard: ShardId, counts_scans: bool) -> Result<HashMap<Oid, Counts>> {
    let parse = |row: Vec<Option<String>>| {
        let [oid, owner, written, scans] = <[_; 4]>::try_from(row).ok()?;
        Some((
            oid?.parse().ok()?,
            Counts { owner: owner?, written: written?.parse().ok()?, scans: scans?.parse().ok()? },
        ))
    };
    let rows = read(txn, shard, COUNTERS, counts_scans).await?.rows;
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
