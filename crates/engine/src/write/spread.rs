//! Runs one write on several shards, one after the other. Two writes of the same rows then queue, as they would in one
//! Postgres. In parallel, each could lock the rows on a different shard first and wait for the other.

use bytes::Bytes;

use super::returned::ReturningReader;
use super::{WriteParameters, row_count};
use crate::read::Gathered;
use crate::shard_rows::ShardRows;
use shardwire_base::access::Access;
use shardwire_base::error::Result;
use shardwire_base::placement::ShardId;
use shardwire_base::wire::Format;
use shardwire_planner::write::Spread;
use shardwire_txn::transaction::Transaction;

pub struct InTurn {
    sql: String,
    values: WriteParameters,
    reader: ReturningReader,
    waiting: std::vec::IntoIter<ShardId>,
    running: Option<(ShardId, ShardRows)>,
    count: u64,
    _gathered: Option<Gathered>,
}

impl InTurn {
    pub(super) async fn open(
        spread: &Spread,
        txn: &mut Transaction,
        values: &WriteParameters,
        formats: Vec<Format>,
    ) -> Result<Self> {
        let (values, gathered) = values.completed(&spread.statement, txn).await?;
        let shards = spread.statement.footprint().shards(&values.arguments(), &txn.topology().map);
        txn.join(&shards, Access::Write).await?;
        Ok(Self {
            sql: spread.statement.sql().to_owned(),
            values,
            reader: ReturningReader::new(&spread.returning, formats),
            waiting: shards.iter().collect::<Vec<_>>().into_iter(),
            running: None,
            count: 0,
            _gathered: gathered,
        })
    }

    pub async fn next(&mut self, txn: &mut Transaction) -> Result<Option<Bytes>> {
        loop {
            let Some((shard, rows)) = &mut self.running else {
                let Some(shard) = self.waiting.next() else { return Ok(None) };
                txn.cancel_handle().check()?;
                let request = self.values.request(&self.sql, &self.reader.formats)?;
                self.running = Some((shard, ShardRows::open(txn, shard, &request, false).await?));
                continue;
            };
            if let Some(frame) = rows.next(txn).await? {
                if let Some(row) = self.reader.read(frame, *shard, &txn.topology().map)?.shown {
                    return Ok(Some(row));
                }
            } else if let Some((_, rows)) = self.running.take() {
                self.count += row_count(&rows.finish(txn).await?);
            }
        }
    }

    /// How many rows were written on the shards that are done.
    pub fn count(&self) -> u64 {
        self.count
    }
}
