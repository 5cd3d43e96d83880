//! Runs one statement on every copy of a reference table, and fails unless all of them wrote as many rows.

use super::reference::{Rights, compare_copies, diverged};
use super::returned::{Returned, Tally};
use super::source::SourceReader;
use super::{Surroundings, WriteParameters, WrittenRows, row_count};
use crate::read::Arrays;
use crate::shard_rows::ShardRows;
use shardwire_base::access::Access;
use shardwire_base::error::Result;
use shardwire_base::placement::ShardId;
use shardwire_base::wire::Format;
use shardwire_planner::write::Replay;
use shardwire_txn::transaction::Transaction;

pub(super) async fn run(
    replay: &Replay,
    around: Surroundings<'_>,
    txn: &mut Transaction,
    values: &WriteParameters,
    formats: Vec<Format>,
) -> Result<WrittenRows> {
    let shards = txn.topology().map.all_shards().clone();
    txn.join(&shards, Access::Write).await?;
    for copies in &replay.tables {
        if let Some(refusal) = &replay.audit
            && !Rights::on(copies, txn).await?.sees_all_rows()
        {
            return Err(values.prefer_denial(around.sql, txn, refusal).await);
        }
        txn.query(ShardId::HOME, &copies.advisory_lock, &[]).await?;
    }
    let (mut extended, mut _charged) = (values.clone(), None);
    if let Some(source) = &replay.source {
        let mut arrays = Arrays::new(&source.transport, txn).await?;
        let mut rows = SourceReader::open(source, false, values, txn).await?;
        while rows.has_more() {
            rows.batch(txn).await?.iter().try_for_each(|row| arrays.push(row))?;
        }
        extended.parameters.extend(arrays.take());
        extended.types.extend(source.transport.array_types());
        _charged = Some(arrays);
    }
    let (statement, mut returned) = (extended.statement(&replay.sql)?, Returned::new(txn));
    let request = statement.request(&formats);
    let mut rows = ShardRows::open(txn, ShardId::HOME, &request, false).await?;
    while let Some(row) = rows.next(txn).await? {
        returned.keep(&row).await?;
    }
    let count = row_count(&rows.finish(txn).await?);
    // Only the writer that holds the home shard gets here, so these can run at once without deadlock.
    let mut followers = Vec::new();
    for shard in shards.iter().filter(|&shard| shard != ShardId::HOME) {
        let connection = txn.connection(shard)?;
        replay.tables.iter().for_each(|copies| connection.run(&copies.advisory_lock));
        followers.push((shard, ShardRows::open(txn, shard, &request, false).await?));
    }
    for (shard, rows) in followers {
        let differs = row_count(&rows.finish(txn).await?) != count;
        // The client gets the same notices from the home shard.
        txn.connection(shard)?.take_notices();
        if let Some(copies) = replay.tables.first().filter(|_| differs) {
            return Err(diverged(copies, shard, false));
        }
    }
    for copies in replay.tables.iter().filter(|_| replay.audit.is_some()) {
        compare_copies(copies, txn).await?;
    }
    Ok(returned.done(Tally { count, ..Tally::default() }))
}
