//! Runs the plan of a read. All its shards are joined first and in order, so that two reads cannot each hold a
//! connection that the other waits for.

mod arrays;
mod exact_text;
mod fan_out;
mod gather;
pub mod heads;
mod inputs;
mod lock;
mod merge;
mod sort_key;
pub(crate) mod trace;

use std::sync::Arc;

use bytes::Bytes;
use rand::seq::IteratorRandom;

pub use self::arrays::Arrays;
use self::fan_out::FanOut;
pub use self::gather::{Gathered, clock, gather};
use self::merge::Merger;
use self::trace::Trace;
use super::Execution;
use crate::budget::Budget;
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::wire::{Format, Parameter, Parameters};
use shardwire_cluster::connection::Request;
use shardwire_planner::read::Step;
use shardwire_planner::{Arguments, Footprint, Read};
use shardwire_sql::lexer::Statement;
use shardwire_txn::transaction::Transaction;

#[derive(Clone, Copy)]
pub struct Binding<'a> {
    pub parameters: &'a Parameters,
    pub types: &'a [u32],
    pub formats: &'a [Format],
    pub paced: bool,
}

pub struct ReadRows {
    source: RowSource,
    /// Rows that the offset has yet to skip, and rows that the limit still allows.
    skip: u64,
    take: u64,
    /// Keeps the rows that `source` holds charged to the budget until they are dropped.
    _budget: Budget,
}

enum RowSource {
    AsTheyCome(FanOut),
    InOrder(Merger),
    Held(std::vec::IntoIter<Bytes>),
}

/// The parameters of one read, which grow as its earlier parts are answered.
#[derive(Clone)]
struct Run {
    parameters: Vec<Parameter>,
    types: Vec<u32>,
    budget: Budget,
    trace: Option<Arc<Trace>>,
}

impl<'a> Binding<'a> {
    pub fn of(execution: &Execution<'a>) -> Self {
        let Execution { parameters, parameter_types, result_formats, paced, .. } = *execution;
        Self { parameters, types: parameter_types, formats: result_formats, paced }
    }
}

/// Opens a read for `EXPLAIN`, which learns from `trace` what the shards were sent.
pub(crate) async fn open_traced(
    read: &Arc<Read>,
    txn: &mut Transaction,
    arguments: &Arguments<'_>,
    trace: Arc<Trace>,
) -> Result<ReadRows> {
    let run = Run { trace: Some(trace), ..Run::new(txn, arguments.parameters, arguments.types) };
    run.open(read, txn, &[], false).await
}

pub async fn open(read: &Arc<Read>, txn: &mut Transaction, binding: Binding<'_>) -> Result<ReadRows> {
    Run::new(txn, binding.parameters, binding.types).open(read, txn, binding.formats, binding.paced).await
}

impl Run {
    fn new(txn: &Transaction, parameters: &Parameters, types: &[u32]) -> Self {
        Self { parameters: parameters.to_vec(), types: types.to_vec(), budget: Budget::new(txn), trace: None }
    }

    /// A read's plan holds the values of its literals, so it needs no statement.
    fn arguments(&self) -> Arguments<'_> {
        const NO_STATEMENT: Statement = Statement { text: "", tokens: &[], shape: 0 };
        Arguments { statement: &NO_STATEMENT, parameters: &self.parameters, types: &self.types }
    }

    fn request<'r>(&'r self, sql: &'r str, result_formats: &'r [Format]) -> Request<'r> {
        Request { sql, types: &self.types, parameters: &self.parameters, result_formats }
    }

    /// The shards to read, never none: if no row can match, some shard still runs the query to give the empty result.
    fn shards(&self, footprint: &Footprint, txn: &Transaction) -> ShardSet {
        let shards = footprint.possible_shards(&self.arguments(), &txn.topology().map);
        if shards.is_empty() { ShardSet::one(txn.any_shard()) } else { shards }
    }

    async fn open(mut self, read: &Read, txn: &mut Transaction, formats: &[Format], paced: bool) -> Result<ReadRows> {
        let mut shards = read.shards(&self.arguments(), &txn.topology().map);
        if read.recalls_sequence && (shards.len() > 1 || (shards.is_empty() && txn.held().len() != 1)) {
            return Err(Error::refused(
                "currval and lastval cannot tell which shard called nextval",
                "Read the value with RETURNING, or call them in a transaction that has used one shard.",
            ));
        }
        if shards.is_empty() {
            shards.insert(txn.join_any(Access::Read).await?);
        }
        txn.join(&shards, Access::Read).await?;
        if shards.len() == 1 {
            let streams = FanOut::open(txn, &shards, &self, &read.sql, formats, paced).await?;
            return Ok(self.rows(RowSource::AsTheyCome(streams)));
        }
        self.prelude(&read.prelude, txn).await?;
        match &read.step {
            Step::Merge(merge) => self.merge(merge, txn, formats, paced).await,
            Step::Finish(last) => {
                self.inputs(&last.inputs, txn).await?;
                let site = shards.iter().choose(&mut rand::rng()).filter(|_| !last.footprint.needs_home);
                let site = ShardSet::one(site.unwrap_or(ShardId::HOME));
                let streams = FanOut::open(txn, &site, &self, &last.sql, formats, paced).await?;
                Ok(self.rows(RowSource::AsTheyCome(streams)))
            }
        }
    }

    fn rows(self, source: RowSource) -> ReadRows {
        ReadRows { source, skip: 0, take: u64::MAX, _budget: self.budget }
    }
}

impl ReadRows {
    /// The next whole `DataRow` frame.
    pub async fn next(&mut self, txn: &mut Transaction) -> Result<Option<Bytes>> {
        while self.take > 0 {
            let row = match &mut self.source {
                RowSource::AsTheyCome(streams) => streams.next(txn).await?,
                RowSource::InOrder(merger) => merger.next(txn).await?,
                RowSource::Held(rows) => rows.next(),
            };
            if row.is_none() || self.skip == 0 {
                self.take -= 1;
                return Ok(row);
            }
            self.skip -= 1;
        }
        Ok(None)
    }

    pub async fn pause(&mut self, txn: &mut Transaction) -> Result<()> {
        match &mut self.source {
            RowSource::AsTheyCome(streams) | RowSource::InOrder(Merger { streams, .. }) => streams.pause(txn).await,
            RowSource::Held(_) => Ok(()),
        }
    }

    pub async fn finish(self, txn: &mut Transaction) -> Result<()> {
        match self.source {
            RowSource::AsTheyCome(streams) | RowSource::InOrder(Merger { streams, .. }) => streams.finish(txn).await,
            RowSource::Held(_) => Ok(()),
        }
    }
}
