//! Inserts that give each shard its own share of the rows, and put what they return back in the client's order.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use super::returned::{Returned, ReturningReader};
use super::{WrittenRows, row_count};
use crate::read::ShardStatement;
use crate::row_store::RowStore;
use crate::shard_rows::ShardRows;
use shardwire_base::access::Access;
use shardwire_base::error::Result;
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::wire::Format;
use shardwire_planner::write::Returning;
use shardwire_txn::transaction::Transaction;

/// The order of any further rows is forgotten.
const MOST_DEALT: usize = 1 << 20;

pub(super) struct Share {
    pub shard: ShardId,
    pub statement: ShardStatement,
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

/// The rows that one shard returned, whose ranks ascend.
struct RankedRows {
    rows: RowStore,
    ranks: VecDeque<usize>,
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

    /// The shares must be in shard order, and their rows must follow those of any earlier call.
    pub(super) async fn run(&mut self, shares: &[Share], txn: &mut Transaction) -> Result<()> {
        txn.join(&shares.iter().map(|share| share.shard).collect::<ShardSet>(), Access::Write).await?;
        let at_once = if self.timing == Timing::Together { shares.len().max(1) } else { 1 };
        let mut ranks: Vec<_> = shares.iter().flat_map(|it| it.ranks.iter().map(|&rank| (rank, it.shard))).collect();
        ranks.sort_unstable();
        let dealt = &mut self.reader.tally.dealt;
        dealt.extend(ranks.into_iter().map(|(_, shard)| shard).take(MOST_DEALT.saturating_sub(dealt.len())));
        let mut runs = Vec::new();
        for group in shares.chunks(at_once) {
            txn.cancel_handle().check()?;
            let mut streams = VecDeque::new();
            for share in group {
                let request = share.statement.request(&self.reader.formats);
                streams.push_back(ShardRows::open(txn, share.shard, &request, false).await?);
            }
            for (share, rows) in group.iter().zip(streams) {
                runs.push(self.read(share, rows, txn).await.map_err(|error| self.reader.explain(error))?);
            }
        }
        self.merge(runs).await
    }

    /// Rows of equal rank stay in the order of their shards.
    async fn merge(&mut self, mut runs: Vec<RankedRows>) -> Result<()> {
        let head = |at: usize, run: &mut RankedRows| Some(Reverse((run.ranks.pop_front()?, at)));
        let mut heads: BinaryHeap<_> = runs.iter_mut().enumerate().filter_map(|(at, run)| head(at, run)).collect();
        while let Some(Reverse((_, at))) = heads.pop() {
            self.returned.keep(&runs[at].rows.next().await?.unwrap_or_default()).await?;
            heads.extend(head(at, &mut runs[at]));
        }
        Ok(())
    }

    async fn read(&mut self, share: &Share, mut rows: ShardRows, txn: &mut Transaction) -> Result<RankedRows> {
        let mut run = RankedRows { rows: RowStore::new(txn), ranks: VecDeque::new() };
        while let Some(frame) = rows.next(txn).await? {
            let row = self.reader.read(frame, share.shard, &txn.topology().map)?;
            if let Some(shown) = row.shown {
                let rank = share.ranks.get(row.position.unwrap_or(run.ranks.len()));
                run.ranks.push_back(rank.copied().unwrap_or(usize::MAX));
                run.rows.push(&shown).await?;
            }
        }
        self.reader.tally.count += row_count(&rows.finish(txn).await?);
        Ok(run)
    }

    pub(super) fn done(self) -> WrittenRows {
        self.returned.done(self.reader.tally)
    }
}
