//! Repartitions the rows of a query: reads them, and inserts each on the shard that owns its key.

use std::collections::BTreeMap;

use super::shares::{Share, Shares, Timing};
use super::source::SourceReader;
use super::{Surroundings, WriteParameters, WrittenRows};
use crate::read::{self, Carrier};
use crate::row_store::RowStore;
use shardwire_base::access::Access;
use shardwire_base::error::Result;
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::wire::{Format, Parameter, backend};
use shardwire_planner::write::{Anchored, Dealt, Repartition};
use shardwire_txn::transaction::Transaction;

/// Rows that have yet to be sent.
struct PendingRows<'r> {
    around: Surroundings<'r>,
    inputs: &'r [Dealt],
    sql: String,
    /// With NULLs for the arrays of the inputs, from `first_array` on.
    values: WriteParameters,
    first_array: usize,
    /// The rows of each input, and their ranks if they have an order.
    by_shard: BTreeMap<ShardId, (Vec<RowStore>, Vec<usize>)>,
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
    let (inputs, mut extended) = (&repartition.inputs, values.clone());
    for Dealt { rows, .. } in inputs {
        read::check_settings(&rows.transport, txn).await?;
        extended.types.extend(rows.transport.array_types());
    }
    extended.parameters.resize(extended.types.len(), Parameter { value: None, format: Format::Binary });
    let (sql, extended, gathered) = extended.completed(&repartition.statement, txn).await?;
    let first_array = values.parameters.len();
    let mut pending = PendingRows { around, inputs, sql, values: extended, first_array, by_shard: BTreeMap::new() };
    let (mut rank, mut unplaced) = (0, None);
    for (number, Dealt { rows, key, key_position }) in repartition.inputs.iter().enumerate() {
        let key_format = Format::at(&rows.transport.formats(), *key_position);
        let mut source = SourceReader::open(rows, repartition.in_batches, values, txn).await?;
        while source.has_more() && unplaced.is_none() {
            if repartition.in_batches {
                pending.send(&mut shares, txn).await?;
            }
            for row in source.batch(txn).await? {
                let (value, map) = (backend::row_values(&row)?.nth(*key_position).transpose()?, &txn.topology().map);
                let shard = key.shard_of_field(value.flatten(), key_format, map);
                unplaced = unplaced.or(shard.is_none().then_some(key));
                let (stores, ranks) = pending.of(shard.unwrap_or_else(|| key.judge(map)), txn);
                stores[number].push(&row).await?;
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
    pending.send(&mut shares, txn).await?;
    gathered.map_or(Ok(()), |gathered| gathered.finish(txn))?;
    unplaced.map_or_else(|| Ok(shares.done()), |key| Err(key.unplaced()))
}

impl PendingRows<'_> {
    fn of(&mut self, shard: ShardId, txn: &Transaction) -> &mut (Vec<RowStore>, Vec<usize>) {
        let empty = || (self.inputs.iter().map(|_| RowStore::new(txn)).collect(), Vec::new());
        self.by_shard.entry(shard).or_insert_with(empty)
    }

    /// Has each shard store its rows with one statement.
    async fn send(&mut self, shares: &mut Shares, txn: &mut Transaction) -> Result<()> {
        txn.join(&self.by_shard.keys().copied().collect(), Access::Write).await?;
        let (mut carrier, mut ready) = (Carrier::new(txn), Vec::new());
        for (shard, (stores, ranks)) in std::mem::take(&mut self.by_shard) {
            let (mut values, mut first) = (self.values.clone(), self.first_array);
            for (rows, input) in stores.into_iter().zip(self.inputs) {
                let (arrays, staged) =
                    carrier.carry(rows, &input.rows.transport, first, &ShardSet::one(shard), txn).await?;
                values.staged.extend(staged);
                for array in arrays {
                    values.parameters[first] = array;
                    first += 1;
                }
            }
            ready.push(Share { shard, statement: values.statement(&self.around.sql_for(shard, &self.sql)?)?, ranks });
        }
        shares.run(&ready, txn).await?;
        carrier.finish(txn)
    }
}
