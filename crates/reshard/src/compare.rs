//! Proves that the targets hold what the sources hold, without holding any client up.

use std::collections::{HashMap, HashSet};

use futures_util::future::{try_join, try_join_all};

use super::ReshardPlan;
use super::feed::{Feeds, Goal};
use super::monitor::Monitor;
use super::slot::ReplicationSlot;
use super::snapshot::{CopySnapshot, Reading};
use super::table::{MovedTable, RowDestination};
use shardwire_base::error::{Error, Result};
use shardwire_base::fail_point;
use shardwire_base::sqlstate;
use shardwire_catalog::{Generated, Oid, TableColumn};
use shardwire_cluster::shard::Shard;
use shardwire_cluster::store::mismatch;
use shardwire_cluster::verify::{self, Checksum};

#[derive(Default)]
struct Checksums {
    by_table: HashMap<Oid, Checksum>,
    emptied: HashSet<Oid>,
}

pub const NO_OTHER_WRITERS: &str =
    "Make sure that nothing else writes to the new databases, and run the command again.";
/// Each round compares only the tables that the last could not, which leaves less time for a `TRUNCATE` to interfere.
const MOST_ROUNDS: usize = 30;

/// Compares every table's checksums. A table that was truncated before its source's snapshot could read it is compared
/// again.
pub async fn rows(plan: &ReshardPlan, feeds: &Feeds, monitor: &Monitor) -> Result<()> {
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
    plan: &ReshardPlan,
    tables: &HashMap<Oid, &MovedTable>,
    feeds: &Feeds,
    monitor: &Monitor,
) -> Result<(Vec<Checksums>, Vec<Checksums>)> {
    // The feeds must have finished every earlier request, or they could apply changes beyond the snapshots.
    feeds.catch_up().await?;
    let (mut goals, mut sources, mut targets) = (Vec::new(), Vec::new(), Vec::new());
    for source in &plan.sources {
        let (slot, snapshot) = ReplicationSlot::create(plan, &source.shard, monitor).await?;
        goals.push(Goal::Exactly(slot.start));
        slot.discard().await?;
        let own = source.tables.iter().filter(|table| tables.contains_key(&table.relation.oid));
        sources.push(checksums(&source.shard, snapshot, own.collect()));
    }
    feeds.reach(goals).await?;
    fail_point::reach("reshard.comparing").await;
    for shard in plan.targets() {
        let with_waiting = tables.values().flat_map(|&table| [table].into_iter().chain(table.waiting.as_deref()));
        targets.push(checksums(shard, CopySnapshot::now(shard).await?, with_waiting.collect()));
    }
    feeds.alongside(try_join(try_join_all(sources), try_join_all(targets))).await
}

async fn checksums(shard: &Shard, snapshot: CopySnapshot, tables: Vec<&MovedTable>) -> Result<Checksums> {
    let mut checksums = Checksums::default();
    for table in tables {
        let checksum =
            Checksum::of(snapshot.client(), &table.relation).await.map_err(|error| shard.tag_error(error))?;
        *checksums.by_table.entry(table.relation.oid).or_default() += checksum;
        if snapshot.unlock_table(table).await.map_err(|error| shard.tag_error(error))? == Reading::MaybeEmptied {
            checksums.emptied.insert(table.relation.oid);
        }
    }
    Ok(checksums)
}

fn check(table: &MovedTable, sources: &[Checksums], targets: &[Checksums]) -> Result<()> {
    let total = |shards: &[Checksums]| {
        let mut total = Checksum::default();
        shards
            .iter()
            .filter_map(|shard| shard.by_table.get(&table.relation.oid))
            .for_each(|checksum| total += *checksum);
        total
    };
    let (expected, per_copy) =
        (total(sources), if table.destination == RowDestination::Everywhere { 1 } else { targets.len() });
    let Some(found) = targets.chunks(per_copy).map(total).find(|found| *found != expected) else { return Ok(()) };
    let name = verify::name_of(&table.relation);
    let is_computed = |column: &TableColumn| column.generated == Generated::Expression;
    let hint = match table.relation.columns.iter().any(is_computed) {
        true => "If a generated column's function has changed, update the rows that it made before. Then run again.",
        false => NO_OTHER_WRITERS,
    };
    Err(Error::new(sqlstate::DATA_CORRUPTED, format!("the copy of {name} differs from the original"))
        .with_detail(format!("It has {} rows and the original {}; their checksums differ.", found.rows, expected.rows))
        .with_hint(hint))
}
