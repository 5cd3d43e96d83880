//! Proves that the targets hold what the sources hold, without holding any client up.

use std::collections::{HashMap, HashSet};

use futures_util::future::{try_join, try_join_all};

use super::feed::{Feeds, Goal};
use super::monitor::Monitor;
use super::slot::Slot;
use super::snapshot::{Reading, Snapshot};
use super::table::{Destination, Table};
use super::{Plan, preflight};
use crate::catalog::{Column, Generated, Oid};
use crate::error::{Error, Result};
use crate::shard::database::{Shard, schema_fingerprint};
use crate::shard::store::mismatch;
use crate::shard::verify::schema::{self, Outline};
use crate::shard::verify::{self, Checksum};
use crate::txn::fail_point;

#[derive(Default)]
struct Checksums {
    by_table: HashMap<Oid, Checksum>,
    emptied: HashSet<Oid>,
}

pub const NO_OTHER_WRITERS: &str =
    "Make sure that nothing else writes to the new databases, and run the command again.";
/// Each has fewer tables than the last, and so less time in which one can be emptied.
const MOST_ROUNDS: usize = 30;

/// A table that was emptied before its source's snapshot could read it is compared again.
pub async fn rows(plan: &Plan, feeds: &Feeds, monitor: &Monitor) -> Result<()> {
    let mut unproven: HashMap<_, _> =
        plan.sources.iter().flat_map(|source| &source.tables).map(|table| (table.relation.oid, table)).collect();
    for _ in 0..MOST_ROUNDS {
        let (sources, targets) = round(plan, &unproven, feeds, monitor).await?;
        for (oid, table) in std::mem::take(&mut unproven) {
            match check(table, &sources, &targets) {
                Err(_) if sources.iter().any(|source| source.emptied.contains(&oid)) => _ = unproven.insert(oid, table),
                outcome => outcome?,
            }
        }
        if unproven.is_empty() {
            return Ok(());
        }
    }
    let names: Vec<_> = unproven.values().map(|table| verify::name_of(&table.relation)).collect();
    let message = format!("TRUNCATE comes too often to compare {} with the copy", names.join(", "));
    Err(mismatch(message, "Use DELETE until the reshard is done."))
}

/// A new slot ties a snapshot of a source to a position in its stream. With the changes applied up to there and no
/// further, snapshots of the targets must add up to the same.
async fn round(
    plan: &Plan,
    tables: &HashMap<Oid, &Table>,
    feeds: &Feeds,
    monitor: &Monitor,
) -> Result<(Vec<Checksums>, Vec<Checksums>)> {
    // No earlier order may still be running when the snapshots are taken.
    feeds.catch_up().await?;
    let (mut goals, mut sources, mut targets) = (Vec::new(), Vec::new(), Vec::new());
    for source in &plan.sources {
        let (slot, snapshot) = Slot::create(plan, &source.shard, monitor).await?;
        goals.push(Goal::Exactly(slot.start));
        slot.discard().await?;
        let own = source.tables.iter().filter(|table| tables.contains_key(&table.relation.oid));
        sources.push(checksums(&source.shard, snapshot, own.collect()));
    }
    feeds.reach(goals).await?;
    fail_point::reach("reshard.comparing").await;
    for shard in plan.targets() {
        targets.push(checksums(shard, Snapshot::now(shard).await?, tables.values().copied().collect()));
    }
    feeds.alongside(try_join(try_join_all(sources), try_join_all(targets))).await
}

async fn checksums(shard: &Shard, snapshot: Snapshot, tables: Vec<&Table>) -> Result<Checksums> {
    let mut checksums = Checksums::default();
    for table in tables {
        let checksum = Checksum::of(snapshot.client(), &table.relation).await.map_err(|error| shard.blame(error))?;
        checksums.by_table.insert(table.relation.oid, checksum);
        if snapshot.let_go(table).await.map_err(|error| shard.blame(error))? == Reading::MaybeEmptied {
            checksums.emptied.insert(table.relation.oid);
        }
    }
    Ok(checksums)
}

fn check(table: &Table, sources: &[Checksums], targets: &[Checksums]) -> Result<()> {
    let total = |shards: &[Checksums]| {
        let mut total = Checksum::default();
        shards
            .iter()
            .filter_map(|shard| shard.by_table.get(&table.relation.oid))
            .for_each(|checksum| total += *checksum);
        total
    };
    let (expected, per_copy) =
        (total(sources), if table.destination == Destination::Everywhere { 1 } else { targets.len() });
    let Some(found) = targets.chunks(per_copy).map(total).find(|found| *found != expected) else { return Ok(()) };
    let name = verify::name_of(&table.relation);
    let is_computed = |column: &Column| column.generated == Generated::Expression;
    let hint = match table.relation.columns.iter().any(is_computed) {
        true => "If a generated column's function has changed, update the rows that it made before. Then run again.",
        false => NO_OTHER_WRITERS,
    };
    Err(Error::new("XX001", format!("the copy of {name} differs from the original"))
        .with_detail(format!("It has {} rows and the original {}; their checksums differ.", found.rows, expected.rows))
        .with_hint(hint))
}

/// The sources' schemas, by source, from before they were copied.
pub struct Schemas(Vec<Outline>);

/// A table that is made again under its name, or rewritten by `ALTER TYPE`, looks the same but has other rows.
const TABLE_VERSIONS: &str = "SELECT 'storage of ' || c.oid::regclass, concat_ws(' ', 'OID', c.oid, 'with columns of',
        (SELECT sum(xmin::text::int8) FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0))
    FROM pg_class c WHERE relkind = 'r' AND relpersistence <> 't' AND oid >= 16384";

impl Schemas {
    pub async fn read(plan: &Plan) -> Result<Self> {
        let outline = async |shard: &Shard| {
            let control = shard.control().await?;
            let mut outline = schema::outline(&control).await?;
            for row in control.query_typed(TABLE_VERSIONS, &[]).await? {
                outline.insert(row.try_get(0)?, row.try_get(1)?);
            }
            Ok::<_, Error>(outline)
        };
        try_join_all(plan.sources.iter().map(|source| outline(&source.shard))).await.map(Self)
    }

    /// Routers refuse schema changes, but one can be made directly on a shard. Large objects need none.
    pub async fn check_unchanged(&self, plan: &Plan) -> Result<()> {
        for ((then, now), source) in self.0.iter().zip(&Self::read(plan).await?.0).zip(&plan.sources) {
            if let Some(difference) = schema::compare(("the copy", then), ("the source", now)).first() {
                return Err(schema_changed(&source.shard).with_detail(difference.to_string()));
            }
            preflight::obstacles(&source.shard).await?.into_iter().next().map_or(Ok(()), Err)?;
        }
        Ok(())
    }
}

/// Quicker than `Schemas`, but also changed by much that does not matter.
pub async fn fingerprints(plan: &Plan) -> Result<Vec<String>> {
    let fingerprint = async |shard: &Shard| {
        let schema = schema_fingerprint(shard).await?;
        let sql = "SELECT FROM pg_largeobject_metadata LIMIT 1";
        let large_object = shard.control().await?.query_typed_opt(sql, &[]).await?;
        Ok(format!("{schema} {}", large_object.is_some()))
    };
    try_join_all(plan.sources.iter().map(|source| fingerprint(&source.shard))).await
}

pub fn schema_changed(source: &Shard) -> Error {
    source.blame(mismatch("its schema was changed during the reshard", "Run the command again."))
}
