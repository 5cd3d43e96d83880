//! Inserts that give each shard its own share of the rows, and put what they return back in the client's order.

use std::collections::VecDeque;

use super::returned::{Returned, ReturningReader};
use super::{WriteParameters, WrittenRows, row_count};
use crate::shard_rows::ShardRows;
use shardwire_base::access::Access;
use shardwire_base::error::Result;
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::wire::Format;
use shardwire_planner::write::Returning;
use shardwire_txn::transaction::Transaction;

pub(super) struct Share {
    pub shard: ShardId,
    pub sql: String,
    pub values: WriteParameters,
    /// The position of each of its rows among all the rows of the insert.
    pub ranks: Vec<usize>,
}

/// Whether the shards run at once or one after the other. Statements that lock existing rows run in shard order, so
/// that two of them cannot deadlock across shards.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Timing {
    Together,
    InTurn,
}

pub struct Shares {
    reader: ReturningReader,
    timing: Timing,
    returned: Returned,
}

impl Shares {
    pub fn new(returning: &Returning, formats: Vec<Format>, timing: Timing, txn: &Transaction) -> Self {
        Self { reader: ReturningReader::new(returning, formats, txn), timing, returned: Returned::new(txn) }
    }

    /// The shares must be in shard order.
    pub(super) async fn run(&mut self, shares: &[Share], txn: &mut Transaction) -> Result<()> {
        txn.join(&shares.iter().map(|share| share.shard).collect::<ShardSet>(), Access::Write).await?;
        let at_once = if self.timing == Timing::Together { shares.len().max(1) } else { 1 };
        for group in shares.chunks(at_once) {
            txn.cancel_handle().check()?;
            let mut streams = VecDeque::new();
            for share in group {
                let request = share.values.request(&share.sql, &self.reader.formats)?;
                streams.push_back(ShardRows::open(txn, share.shard, &request, false).await?);
            }
            for (share, rows) in group.iter().zip(streams) {
                self.read(share, rows, txn).await.map_err(|error| self.reader.explain(error))?;
            }
        }
        Ok(())
    }

    async fn read(&mut self, share: &Share, mut rows: ShardRows, txn: &mut Transaction) -> Result<()> {
        let mut seen = 0;
        while let Some(frame) = rows.next(txn).await? {
            let row = self.reader.read(frame, share.shard, &txn.topology().map)?;
            let rank = share.ranks.get(row.position.unwrap_or(seen)).copied().unwrap_or(usize::MAX);
            row.shown.map_or(Ok(()), |shown| self.returned.keep(rank, shown))?;
            seen += 1;
        }
        self.reader.tally.count += row_count(&rows.finish(txn).await?);
        Ok(())
    }

    pub(super) fn done(self) -> WrittenRows {
        self.returned.done(self.reader.tally)
    }
}
