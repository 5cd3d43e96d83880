//! Repartitions the rows of a query: reads them, and inserts each on the shard that owns its key.

use std::collections::BTreeMap;

use super::shares::{Share, Shares, Timing};
use super::{WriteParameters, WrittenRows};
use crate::read::{self, Arrays};
use shardwire_base::error::Result;
use shardwire_base::placement::ShardId;
use shardwire_base::wire::{Format, backend};
use shardwire_planner::write::{Pace, Repartition};
use shardwire_txn::transaction::Transaction;

const BATCH_BYTES: usize = 4 << 20;

/// Rows that have yet to be sent.
struct PendingRows<'d> {
    repartition: &'d Repartition,
    empty: Arrays,
    by_shard: BTreeMap<ShardId, (Arrays, Vec<usize>)>,
    bytes: usize,
}

pub(super) async fn run(
    repartition: &Repartition,
    txn: &mut Transaction,
    values: &WriteParameters,
    formats: Vec<Format>,
) -> Result<WrittenRows> {
    let in_batches = repartition.pace == Pace::Batches;
    let batch_bytes = BATCH_BYTES.min(txn.database().server().gather_bytes_per_statement / 2);
    let timing = if repartition.locks_rows { Timing::InTurn } else { Timing::Together };
    let mut shares = Shares::new(&repartition.returning, formats, timing, txn);
    let source_formats = repartition.transport.formats();
    let key_format = Format::at(&source_formats, repartition.key_position);
    let empty = Arrays::new(&repartition.transport, txn).await?;
    // Each shard's portal has its snapshot from the start, so the source never sees the rows of an earlier batch.
    let mut source = read::open(&repartition.source, txn, values.binding(&source_formats, in_batches)).await?;
    let mut batch = PendingRows { repartition, empty, by_shard: BTreeMap::new(), bytes: 0 };
    let (mut rank, mut all_have_keys) = (0, true);
    while all_have_keys && let Some(row) = source.next(txn).await? {
        if in_batches && batch.bytes >= batch_bytes {
            source.pause(txn).await?;
            shares.run(&batch.take(values), txn).await?;
        }
        let (key, map) =
            (backend::row_values(&row)?.nth(repartition.key_position).transpose()?.flatten(), &txn.topology().map);
        let shard = key.and_then(|key| repartition.key.shard_of_value(key, key_format, map));
        all_have_keys = shard.is_some();
        let (arrays, ranks) = batch.of(shard.unwrap_or_else(|| repartition.key.judge(map)), txn);
        arrays.push(&row)?;
        ranks.push(rank);
        (rank, batch.bytes) = (rank + 1, batch.bytes + row.len());
    }
    source.finish(txn).await?;
    // Without any row, one shard must still check privileges and fire statement triggers.
    let idle = match repartition.pace {
        Pace::AllAtOnceEverywhere => usize::MAX,
        Pace::Batches | Pace::AllAtOnce => usize::from(rank == 0),
    };
    for shard in txn.topology().map.shards_of(repartition.key.colo).iter().take(idle) {
        batch.of(shard, txn);
    }
    shares.run(&batch.take(values), txn).await?;
    if all_have_keys { Ok(shares.done()) } else { Err(repartition.key.unplaced()) }
}

impl PendingRows<'_> {
    fn of(&mut self, shard: ShardId, txn: &Transaction) -> &mut (Arrays, Vec<usize>) {
        self.by_shard.entry(shard).or_insert_with(|| (self.empty.another(txn), Vec::new()))
    }

    fn take(&mut self, values: &WriteParameters) -> Vec<Share> {
        self.bytes = 0;
        let share = |(shard, (mut arrays, ranks)): (ShardId, (Arrays, Vec<usize>))| {
            let mut values = values.clone();
            values.parameters.extend(arrays.take());
            values.types.extend(self.repartition.transport.array_types());
            Share { shard, sql: self.repartition.sql.clone(), values, ranks }
        };
        std::mem::take(&mut self.by_shard).into_iter().map(share).collect()
    }
}
