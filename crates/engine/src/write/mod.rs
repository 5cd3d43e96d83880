//! Runs a write over several shards. It only ever writes inside a block, so an error anywhere undoes all of it.

mod reference;
mod repartition;
mod returned;
mod shares;
mod split;
mod spread;

use std::collections::VecDeque;

use bytes::Bytes;

pub use self::reference::compare_copies;
use self::returned::Returned;
use self::spread::InTurn;
use super::Execution;
use super::read::{self, Arrays, Binding, ReadRows};
use crate::budget::Budget;
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_base::wire::{Format, Parameter};
use shardwire_cluster::connection::{Reply, Request};
use shardwire_planner::write::{Anchored, Step, Write};
use shardwire_planner::{Arguments, clock};
use shardwire_sql::lexer::Statement;
use shardwire_txn::transaction::Transaction;

const MOST_PARAMETERS: usize = u16::MAX as usize;

pub struct Written {
    source: WrittenRows,
    verb: Option<&'static str>,
    /// The rows that earlier stages returned, which stay charged to the budget while the last step uses them.
    _kept: Vec<Arrays>,
}

enum WrittenRows {
    Read(ReadRows),
    InTurn(Box<InTurn>),
    Done { rows: VecDeque<Bytes>, count: u64, _budget: Budget },
}

/// The parameters that a write's SQL takes.
#[derive(Clone)]
struct WriteParameters {
    parameters: Vec<Parameter>,
    types: Vec<u32>,
    /// The position of the parameters for the current time, if the write needs them and they have not been read yet.
    unread_clock: Option<usize>,
}

pub async fn open(write: &Write, execution: &mut Execution<'_>) -> Result<Written> {
    let width = execution.columns.map_or(0, <[_]>::len);
    let formats: Vec<Format> = (0..width).map(|at| Format::at(execution.result_formats, at)).collect();
    let mut values = WriteParameters::new(write, execution);
    write.check(&values.arguments())?;
    let txn = &mut *execution.txn;
    for blind in &write.blind_writes {
        let (_, replies) = txn.ask(|connection| connection.send(&Request::new(&blind.is_restricted))).await?;
        if Reply::text_rows(&replies)?.into_iter().flatten().flatten().any(|value| value == "t") {
            return Err(blind.refusal.clone());
        }
    }
    // A plain `INSERT .. VALUES` joins only its keys' shards, once it knows them. Any other write joins all of its
    // shards now, so that they are joined in order.
    if !(write.stages.is_empty() && matches!(write.last, Step::Split(_))) {
        txn.join(&write.shards(&values.arguments(), &txn.topology().map), Access::Read).await?;
        values.read_clock(txn).await?;
    }
    let mut kept = Vec::new();
    for stage in &write.stages {
        let mut arrays = match &stage.kept {
            Some(transport) => Some(Arrays::new(transport, txn).await?),
            None => None,
        };
        let formats = stage.kept.as_ref().map(|transport| transport.formats());
        let mut source =
            WrittenRows::open(&stage.step, txn, &mut values, formats.unwrap_or(vec![Format::Text; stage.width]))
                .await?;
        while let Some(row) = source.next(txn).await? {
            arrays.iter_mut().try_for_each(|arrays| arrays.push(&row))?;
        }
        source.finish(txn).await?;
        values.parameters.extend(arrays.iter_mut().flat_map(Arrays::take));
        values.types.extend(stage.kept.iter().flat_map(|transport| transport.array_types()));
        kept.extend(arrays);
    }
    Ok(Written {
        source: WrittenRows::open(&write.last, txn, &mut values, formats).await?,
        verb: write.verb,
        _kept: kept,
    })
}

impl From<ReadRows> for Written {
    fn from(rows: ReadRows) -> Self {
        Self { source: WrittenRows::Read(rows), verb: None, _kept: Vec::new() }
    }
}

impl Written {
    /// The next whole `DataRow` frame of `RETURNING`.
    pub async fn next(&mut self, txn: &mut Transaction) -> Result<Option<Bytes>> {
        self.source.next(txn).await
    }

    /// Runs the write to its end, as Postgres does before it returns any row.
    pub async fn pause(&mut self, txn: &mut Transaction) -> Result<()> {
        match &mut self.source {
            WrittenRows::Read(rows) => rows.pause(txn).await?,
            WrittenRows::InTurn(shards) => {
                let mut returned = Returned::new(txn);
                while let Some(row) = shards.next(txn).await? {
                    returned.keep(0, row)?;
                }
                self.source = returned.done(shards.count());
            }
            WrittenRows::Done { .. } => {}
        }
        Ok(())
    }

    pub async fn finish(self, txn: &mut Transaction) -> Result<Option<String>> {
        let count = self.source.finish(txn).await?;
        Ok(self.verb.map(|verb| format!("{verb} {count}")))
    }
}

impl WrittenRows {
    /// `formats` has one entry for each column that the step returns to its caller.
    async fn open(
        step: &Step,
        txn: &mut Transaction,
        values: &mut WriteParameters,
        formats: Vec<Format>,
    ) -> Result<Self> {
        match step {
            Step::Read(read) => read::open(read, txn, values.binding(&formats, false)).await.map(Self::Read),
            Step::Spread(spread) => Ok(Self::InTurn(Box::new(InTurn::open(spread, txn, values, formats).await?))),
            Step::Split(split) => split::run(split, txn, values, formats).await,
            Step::Repartition(repartition) => repartition::run(repartition, txn, values, formats).await,
            Step::Reference(reference) => reference::run(reference, txn, values, formats).await,
        }
    }

    async fn next(&mut self, txn: &mut Transaction) -> Result<Option<Bytes>> {
        match self {
            Self::Read(rows) => rows.next(txn).await,
            Self::InTurn(shards) => shards.next(txn).await,
            Self::Done { rows, .. } => Ok(rows.pop_front()),
        }
    }

    /// Returns how many rows were written.
    async fn finish(self, txn: &mut Transaction) -> Result<u64> {
        match self {
            Self::Read(rows) => rows.finish(txn).await.map(|()| 0),
            Self::InTurn(mut shards) => {
                while shards.next(txn).await?.is_some() {}
                Ok(shards.count())
            }
            Self::Done { count, .. } => Ok(count),
        }
    }
}

impl WriteParameters {
    fn new(write: &Write, execution: &Execution) -> Self {
        let (mut parameters, mut types) = (execution.parameters.to_vec(), execution.parameter_types.to_vec());
        let unread_clock = write.uses_clock.then_some(parameters.len());
        // A client may already use all 65,535 parameters, so the clock's are left out if they are unused and do not
        // fit.
        if write.uses_clock || parameters.len() + clock::TYPES.len() <= MOST_PARAMETERS {
            parameters.extend(clock::TYPES.map(|_| Parameter { value: None, format: Format::Binary }));
            types.extend(clock::TYPES);
        }
        Self { parameters, types, unread_clock }
    }

    /// A write's plan holds the values of its literals, so it needs no statement.
    fn arguments(&self) -> Arguments<'_> {
        const NO_STATEMENT: Statement = Statement { text: "", tokens: &[], shape: 0 };
        Arguments { statement: &NO_STATEMENT, parameters: &self.parameters, types: &self.types }
    }

    fn binding<'a>(&'a self, formats: &'a [Format], paced: bool) -> Binding<'a> {
        Binding { parameters: &self.parameters, types: &self.types, formats, paced }
    }

    fn request<'a>(&'a self, sql: &'a str, result_formats: &'a [Format]) -> Result<Request<'a>> {
        if self.parameters.len() > MOST_PARAMETERS {
            let message = format!("with those that the router adds, the write has over {MOST_PARAMETERS} parameters");
            return Err(Error::new(sqlstate::PROGRAM_LIMIT_EXCEEDED, message)
                .with_hint("Pass lists as arrays, or write fewer rows at a time."));
        }
        Ok(Request { sql, types: &self.types, parameters: &self.parameters, result_formats })
    }

    async fn read_clock(&mut self, txn: &mut Transaction) -> Result<()> {
        if let Some(at) = self.unread_clock.take() {
            let clock = read::clock(txn).await?;
            self.parameters.iter_mut().skip(at).zip(clock).for_each(|(parameter, time)| *parameter = time);
        }
        Ok(())
    }

    /// These parameters plus the rows that the statement needs from other shards. The rows stay charged to the budget
    /// until the returned `Gathered` is dropped.
    async fn completed(&self, statement: &Anchored, txn: &mut Transaction) -> Result<(Self, Option<read::Gathered>)> {
        let Anchored::Gathering(finish) = statement else { return Ok((self.clone(), None)) };
        let gathered = read::gather(finish, txn, &self.parameters, &self.types).await?;
        Ok((
            Self { parameters: gathered.parameters.clone(), types: gathered.types.clone(), unread_clock: None },
            Some(gathered),
        ))
    }
}

/// The number that a command tag ends with.
pub fn row_count(tag: &str) -> u64 {
    tag.rsplit(' ').next().and_then(|count| count.parse().ok()).unwrap_or(0)
}
