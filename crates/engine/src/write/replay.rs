//! Runs one statement on every copy of a reference table, and fails unless all of them wrote as many rows.

use super::reference::{Attempts, Rights, Sharing, compare_copies, diverged};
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
    }
    let sharing = if replay.audit.is_some() { Sharing::Alone } else { Sharing::Repeated };
    let mut attempts = Attempts::new(&replay.tables, sharing);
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
    let statement = extended.statement(&replay.sql)?;
    let request = statement.request(&formats);
    loop {
        attempts.begin(txn).await?;
        let (mut rows, mut returned) =
            (ShardRows::open(txn, ShardId::HOME, &request, false).await?, Returned::new(txn));
        while let Some(row) = rows.next(txn).await? {
            returned.keep(&row).await?;
        }
        let count = row_count(&rows.finish(txn).await?);
        let Some(tags) = attempts.follow(ShardId::HOME, &request, txn, |rows, txn| Box::pin(rows.finish(txn))).await?
        else {
            attempts.undo(txn).await?;
            continue;
        };
        let differing = tags.iter().find(|(_, tag)| row_count(tag) != count).map(|&(shard, _)| shard);
        if let Some((copies, shard)) = replay.tables.first().zip(differing) {
            if attempts.undo(txn).await? {
                continue;
            }
            return Err(diverged(copies, shard, false));
        }
        for copies in replay.tables.iter().filter(|_| replay.audit.is_some()) {
            compare_copies(copies, txn).await?;
        }
        attempts.keep(txn)?;
        return Ok(returned.done(Tally { count, ..Tally::default() }));
    }
}
