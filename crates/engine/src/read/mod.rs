//! Runs the plan of a read: each exchange to its end, and then the root, whose rows are pulled.
//!
//! All its shards are joined first and in order, so that two reads cannot each hold a connection that the other waits
//! for.

mod arrays;
mod available;
mod carried;
mod exact_text;
mod exchange;
mod fan_out;
mod gather;
pub mod heads;
mod lock;
mod merge;
mod on_demand;
mod run;
mod search;
mod sort_key;
mod staging;
pub mod trace;

use std::sync::Arc;

use bytes::Bytes;

pub use self::arrays::Arrays;
pub use self::available::{available_shards, open_available};
pub use self::carried::{Carrier, Staged};
pub use self::exact_text::check_settings;
use self::fan_out::{FanOut, ShardQuery};
pub use self::gather::{Gathered, gather};
use self::lock::LockingCursor;
use self::merge::Merger;
use self::run::Run;
pub use self::run::{MOST_PARAMETERS, ShardStatement};
use self::staging::Spools;
use self::trace::Trace;
use crate::Execution;
use crate::budget::Budget;
use crate::shard_rows::Pace;
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::wire::{Format, Parameters};
use shardwire_planner::Read;
use shardwire_txn::transaction::Transaction;

#[derive(Clone, Copy)]
pub struct Binding<'a> {
    pub parameters: &'a Parameters,
    pub types: &'a [u32],
    pub formats: &'a [Format],
    pub pace: Pace,
    pub staged: &'a [Staged],
    /// Set under `EXPLAIN`, which learns from it what the shards were sent.
    pub trace: Option<&'a Arc<Trace>>,
}

pub struct ReadRows {
    source: RowSource,
    /// Rows that the offset has yet to skip, and rows that the limit still allows.
    skip: u64,
    take: u64,
    /// The error if the rows end before the limit, since a shard that was left out may have more.
    shortfall: Option<Box<Error>>,
    /// What the shards hold for these rows, until they are finished.
    spools: Spools,
    /// Keeps the rows that `source` holds charged to the budget until they are dropped.
    _budget: Budget,
}

enum RowSource {
    AsTheyCome(FanOut),
    InOrder(Merger),
    Held(std::vec::IntoIter<Bytes>),
    Locking(Box<LockingCursor>),
}

impl<'a> Binding<'a> {
    pub fn of(execution: &Execution<'a>) -> Self {
        let Execution { parameters, parameter_types, result_formats, paced, .. } = *execution;
        let pace = if paced { Pace::Client } else { Pace::AtOnce };
        Self { parameters, types: parameter_types, formats: result_formats, pace, staged: &[], trace: None }
    }
}

pub async fn open(read: &Read, txn: &mut Transaction, binding: Binding<'_>) -> Result<ReadRows> {
    let (mut run, formats) = (Run::new(&read.steps, txn, binding), binding.formats);
    let pace = binding.pace;
    let mut shards = txn.confined(read.shards(&run.arguments(), &txn.topology().map));
    if read.recalls_sequence && (shards.len() > 1 || (shards.is_empty() && txn.held().len() != 1)) {
        return Err(Error::refused(
            "currval and lastval cannot tell which shard called nextval",
            "Read the value with RETURNING, or call them in a transaction that has used one shard.",
        ));
    }
    if shards.is_empty() {
        shards.insert(txn.join_any(Access::Read).await?);
    }
    if shards.len() == 1 {
        txn.join(&shards, Access::Read).await?;
        let streams = FanOut::open(txn, &shards, &run, ShardQuery::Whole(&read.sql), formats, pace).await?;
        return Ok(run.rows(RowSource::AsTheyCome(streams)));
    }
    run.exchanges(&shards, txn).await?;
    let rows = run.open(&read.steps.root, txn, formats, pace).await?;
    Ok(ReadRows { spools: run.into_spools(), ..rows })
}

impl ReadRows {
    /// The next whole `DataRow` frame.
    pub async fn next(&mut self, txn: &mut Transaction) -> Result<Option<Bytes>> {
        while self.take > 0 {
            let row = match &mut self.source {
                RowSource::AsTheyCome(streams) => streams.next(txn).await?,
                RowSource::InOrder(merger) => merger.next(txn).await?,
                RowSource::Held(rows) => rows.next(),
                RowSource::Locking(cursor) => Box::pin(cursor.next(txn)).await?,
            };
            if let Some(error) = self.shortfall.take_if(|_| row.is_none()) {
                return Err(*error);
            }
            if row.is_none() || self.skip == 0 {
                self.take -= 1;
                return Ok(row);
            }
            self.skip -= 1;
        }
        Ok(None)
    }

    /// The shard that gave the last row, unless the rows are merged.
    fn origin(&self) -> Option<ShardId> {
        if let RowSource::AsTheyCome(streams) = &self.source { streams.origin() } else { None }
    }

    pub async fn pause(&mut self, txn: &mut Transaction) -> Result<()> {
        match &mut self.source {
            RowSource::AsTheyCome(streams) | RowSource::InOrder(Merger { streams, .. }) => streams.pause(txn).await,
            RowSource::Held(_) | RowSource::Locking(_) => Ok(()),
        }
    }

    pub async fn finish(self, txn: &mut Transaction) -> Result<()> {
        match self.source {
            RowSource::AsTheyCome(streams) | RowSource::InOrder(Merger { streams, .. }) => streams.finish(txn).await?,
            RowSource::Locking(cursor) => Box::pin(cursor.finish(txn)).await?,
            RowSource::Held(_) => {}
        }
        self.spools.close(txn)
    }
}
