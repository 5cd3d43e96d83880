//! Repartitions the rows of a query: reads them, and inserts each on the shard that owns its key.

use std::collections::BTreeMap;

use super::shares::{Share, Shares, Timing};
use super::source::SourceReader;
use super::{Surroundings, WriteParameters, WrittenRows};
use crate::read::Arrays;
use shardwire_base::error::Result;
use shardwire_base::placement::ShardId;
use shardwire_base::wire::{Format, backend};
use shardwire_planner::write::{Anchored, Dealt, Repartition};
use shardwire_txn::transaction::Transaction;

/// Rows that have yet to be sent.
struct PendingRows<'r> {
    around: Surroundings<'r>,
    sql: String,
    /// With empty arrays for the inputs, from `first_array` on.
    values: WriteParameters,
    first_array: usize,
    empty: Vec<Arrays>,
    /// The arrays of each input, and the ranks of the rows.
    by_shard: BTreeMap<ShardId, (Vec<Arrays>, Vec<usize>)>,
}

pub(super) async fn run(
    repartition: &Repartition,
    around: Surroundings<'_>,
    txn: &mut Transaction,
    values: &WriteParameters,
    formats: Vec<Format>,
) -> Result<WrittenRows> {
    let timing = if repartition.locks_rows { Timing::InTurn } else { Timing::Together };
    let mut shares = Shares::new(&repartition.returning, formats, timing, txn);
    let (mut empty, mut extended) = (Vec::new(), values.clone());
    for Dealt { rows, .. } in &repartition.inputs {
        let mut arrays = Arrays::new(&rows.transport, txn).await?;
        extended.parameters.extend(arrays.take());
        extended.types.extend(rows.transport.array_types());
        empty.push(arrays);
    }
    let (sql, extended, gathered) = extended.completed(&repartition.statement, txn).await?;
    let first_array = values.parameters.len();
    let mut pending = PendingRows { around, sql, values: extended, first_array, empty, by_shard: BTreeMap::new() };
    let (mut rank, mut unplaced) = (0, None);
    for (number, Dealt { rows, key, key_position }) in repartition.inputs.iter().enumerate() {
        let key_format = Format::at(&rows.transport.formats(), *key_position);
        let mut source = SourceReader::open(rows, repartition.in_batches, values, txn).await?;
        while source.has_more() && unplaced.is_none() {
            if repartition.in_batches {
                shares.run(&pending.take()?, txn).await?;
            }
            for row in source.batch(txn).await? {
                let (value, map) = (backend::row_values(&row)?.nth(*key_position).transpose()?, &txn.topology().map);
                let shard = value.flatten().and_then(|value| key.shard_of_value(value, key_format, map));
                unplaced = unplaced.or(shard.is_none().then_some(key));
                let (arrays, ranks) = pending.of(shard.unwrap_or_else(|| key.judge(map)), txn);
                arrays[number].push(&row)?;
                ranks.extend((repartition.ordered_by == Some(number)).then_some(rank));
                rank += 1;
            }
        }
        source.close(txn).await?;
    }
    if let Anchored::Local { footprint, .. } = &repartition.statement {
        for shard in footprint.possible_shards(&pending.values.arguments(), &txn.topology().map).iter() {
            pending.of(shard, txn);
        }
    }
    // Without any row, one shard must still check privileges and fire statement triggers.
    if rank == 0 && pending.by_shard.is_empty() {
        pending.of(txn.any_shard(), txn);
    }
    shares.run(&pending.take()?, txn).await?;
    gathered.map_or(Ok(()), |gathered| gathered.finish(txn))?;
    unplaced.map_or_else(|| Ok(shares.done()), |key| Err(key.unplaced()))
}

impl PendingRows<'_> {
    fn of(&mut self, shard: ShardId, txn: &Transaction) -> &mut (Vec<Arrays>, Vec<usize>) {
        let empty = || (self.empty.iter().map(|arrays| arrays.another(txn)).collect(), Vec::new());
        self.by_shard.entry(shard).or_insert_with(empty)
    }

    fn take(&mut self) -> Result<Vec<Share>> {
        let by_shard = std::mem::take(&mut self.by_shard);
        let share = |(shard, (mut arrays, ranks)): (ShardId, (Vec<Arrays>, Vec<usize>))| {
            let mut values = self.values.clone();
            let slots = values.parameters.iter_mut().skip(self.first_array);
            slots.zip(arrays.iter_mut().flat_map(Arrays::take)).for_each(|(slot, array)| *slot = array);
            Ok(Share { shard, sql: self.around.sql_for(shard, &self.sql)?, values, ranks })
        };
        by_shard.into_iter().map(share).collect()
    }
}
