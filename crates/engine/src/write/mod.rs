//! Runs a write over several shards. It only ever writes inside a block, so an error anywhere undoes all of it.

mod as_of;
mod cursor;
mod identity;
pub(crate) mod key_update;
mod moves;
pub(crate) mod moving_rows;
mod preview;
mod reference;
mod repartition;
mod replay;
mod returned;
mod shares;
mod source;
mod split;
mod spread;

use std::sync::Arc;

use bytes::Bytes;

pub use self::cursor::CursorRow;
use self::cursor::Position;
pub use self::moves::{Moves, movable_key};
pub use self::moving_rows::LockedRows;
pub use self::preview::preview;
pub use self::reference::compare_copies;
use self::returned::{Returned, StoredRows, Tally};
use self::spread::SpreadRows;
use super::Execution;
use super::read::trace::Trace;
use super::read::{self, Binding, Carrier, MOST_PARAMETERS, ReadRows, ShardStatement, Staged};
use crate::row_store::RowStore;
use crate::shard_rows::Pace;
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::sqlstate;
use shardwire_base::wire::{Format, Parameter};
use shardwire_cluster::connection::{Reply, Request};
use shardwire_planner::read::NodeId;
use shardwire_planner::write::{Anchored, Stage, Step, Write};
use shardwire_planner::{Arguments, clock};
use shardwire_sql::lexer::Statement;
use shardwire_txn::transaction::Transaction;

pub struct Written {
    source: WrittenRows,
    verb: Option<&'static str>,
    /// Holds the rows that earlier stages returned while the last step uses them.
    carrier: Carrier,
    /// Under `EXPLAIN ANALYZE`, the step whose rows are counted.
    traced: Option<(Arc<Trace>, NodeId)>,
}

enum WrittenRows {
    Read(ReadRows),
    Spread(Box<SpreadRows>),
    Done { rows: Box<RowStore>, tally: Tally },
}

/// The parameters that a write's SQL takes.
#[derive(Clone, Default)]
struct WriteParameters {
    parameters: Vec<Parameter>,
    types: Vec<u32>,
    /// The position of the parameters for the current time, if the write needs them and they have not been read yet.
    unread_clock: Option<usize>,
    staged: Vec<Staged>,
    trace: Option<Arc<Trace>>,
}

/// What a step knows of the statement around it.
#[derive(Clone, Copy)]
struct Surroundings<'a> {
    /// The client's statement.
    sql: &'a str,
    /// The rows that it must leave alone.
    spared: Option<&'a StoredRows>,
    cursor: Option<Position>,
    locks_rows: bool,
    /// It may leave rows on the wrong shard, which are moved at the end of the statement.
    may_move: bool,
    /// It may change values of a unique index across shards.
    may_swap: bool,
}

pub async fn open(write: &Write, execution: &mut Execution<'_>, trace: Option<&Arc<Trace>>) -> Result<Written> {
    let width = execution.columns.map_or(0, <[_]>::len);
    let formats: Vec<Format> = (0..width).map(|at| Format::at(execution.result_formats, at)).collect();
    let mut values = WriteParameters { trace: trace.cloned(), ..WriteParameters::new(write, execution) };
    let (assigned_key, mut moves) = (moves::movable_key(write, &execution.statement), None);
    let (locks_rows, txn) = (execution.statement.locks_rows(), &mut *execution.txn);
    // A plain `INSERT .. VALUES` joins only its keys' shards, once it knows them. Any other write joins now those that
    // it is known to need, so that they are joined in order.
    if !write.stores_plain_values() {
        let shards = txn.confined(write.shards(&values.arguments(), &txn.topology().map));
        txn.join(&shards, Access::Read).await?;
        if write.stages.len() > 1 && shards.len() > 1 {
            txn.hold_snapshots(&shards).await?;
        }
        values.read_clock(txn).await?;
    }
    check_preconditions(write, &values, txn).await?;
    let cursor = cursor::position(write, execution.cursor_row, txn).await?;
    let (mut carrier, mut stored, mut result) = (Carrier::new(txn), StoredRows::default(), None);
    for (number, stage) in (1..).zip(&write.stages) {
        let (spared, may_move) = (stage.spares_rows.then_some(&stored), assigned_key.is_some());
        let may_swap = write.effects.changes_keys && !matches!(write.verb, Some("DELETE" | "INSERT 0"));
        let around = Surroundings { sql: &write.sql, spared, cursor, locks_rows, may_move, may_swap };
        let outcome = match stage.name {
            Some(_) => run_stage(stage, around, &mut values, &mut carrier, txn).await,
            None => {
                async {
                    let mut rows = WrittenRows::open(&stage.step, around, txn, &mut values, formats.clone()).await?;
                    if number < write.stages.len() || cursor.is_some() || may_move && write.verb.is_some() {
                        rows.pause(txn).await?;
                    }
                    Ok(result.insert(rows).take_tally_for_later())
                }
                .await
            }
        };
        let tally = outcome.map_err(|error| unless_mendable(error, stage))?;
        stored.extend(tally.stored);
        moves = moves.or(tally.moves);
    }
    if let (Some(moves), Some(key), Some(rows)) = (moves.filter(|it| !it.is_empty()), assigned_key, &mut result) {
        rows.pause(txn).await?;
        Box::pin(moves.run(key, txn)).await?;
    }
    cursor::release(write, execution.cursor_row, txn)?;
    let source = result.ok_or_else(|| Error::internal("a write has no main query"))?;
    let main = write.stages.iter().find(|stage| stage.name.is_none() && write.verb.is_some());
    let traced = values.trace.zip(main.map(|stage| NodeId::of(&stage.step)));
    Ok(Written { source, verb: write.verb, carrier, traced })
}

async fn check_preconditions(write: &Write, values: &WriteParameters, txn: &mut Transaction) -> Result<()> {
    for precondition in &write.preconditions {
        let sql = format!("SELECT {}", precondition.holds);
        let (_, replies) = txn.ask(|connection| connection.send(&Request::new(&sql))).await?;
        if Reply::text_rows(&replies)?.into_iter().flatten().flatten().all(|value| value != "t") {
            return Err(values.prefer_denial(&write.sql, txn, &precondition.refusal).await);
        }
    }
    Ok(())
}

/// Runs queries of the `WITH` clause, and adds the rows that later stages use to the parameters.
async fn run_stage(
    stage: &Stage,
    around: Surroundings<'_>,
    values: &mut WriteParameters,
    carrier: &mut Carrier,
    txn: &mut Transaction,
) -> Result<Tally> {
    let (mut outputs, is_numbered) = (Vec::new(), stage.kept.len() > 1);
    let mut formats = Vec::from_iter(is_numbered.then_some(Format::Text));
    for transport in &stage.kept {
        let start = formats.len();
        formats.extend(transport.formats());
        read::check_settings(transport, txn).await?;
        outputs.push((RowStore::new(txn), start..formats.len()));
    }
    formats.resize(formats.len().max(stage.width), Format::Text);
    let mut rows = WrittenRows::open(&stage.step, around, txn, values, formats).await?;
    let mut count = 0;
    while let Some(row) = rows.next(txn).await? {
        count += 1;
        if is_numbered {
            let row = returned::values(&row)?;
            let number = row.first().and_then(|&number| str::from_utf8(number?).ok()?.parse::<usize>().ok());
            let (kept, columns) = number.and_then(|at| outputs.get_mut(at)).ok_or_else(returned::other_columns)?;
            kept.push(&returned::data_row(row.get(columns.clone()).ok_or_else(returned::other_columns)?)).await?;
        } else if let Some((kept, _)) = outputs.first_mut() {
            kept.push(&row).await?;
        }
    }
    let tally = rows.finish(txn).await?;
    values.trace.iter().for_each(|trace| trace.note_rows(NodeId::of(&stage.step), tally.count.max(count)));
    // Which shards the later stages need is not known yet.
    let readers = txn.topology().map.all_shards().clone();
    for ((kept, _), transport) in outputs.into_iter().zip(&stage.kept) {
        let (arrays, staged) = carrier.carry(kept, transport, values.parameters.len(), &readers, txn).await?;
        values.parameters.extend(arrays);
        values.types.extend(transport.array_types());
        values.staged.extend(staged);
    }
    Ok(tally)
}

/// Postgres runs all the stages as one statement, so it might not have raised this error.
fn unless_mendable(error: Error, stage: &Stage) -> Error {
    if !stage.mendable.contains(&&*error.code()) {
        return error;
    }
    if error.code() == sqlstate::CARDINALITY_VIOLATION {
        return Error::refused(
            "ON CONFLICT DO UPDATE meets a row that is also written by a WITH query which it reads",
            "Write the row in only one of the two.",
        )
        .with_detail(error.message());
    }
    Error::refused(
        "a query of this WITH breaks a constraint that a later one may mend, and the two cannot run as one statement",
        "Reorder the queries, join them on the shard key, or defer the constraint with SET CONSTRAINTS.",
    )
    .with_detail(error.message())
}

impl Written {
    /// The next whole `DataRow` frame of `RETURNING`.
    pub async fn next(&mut self, txn: &mut Transaction) -> Result<Option<Bytes>> {
        self.source.next(txn).await
    }

    /// Runs the write to its end, as Postgres does before it returns any row.
    pub async fn pause(&mut self, txn: &mut Transaction) -> Result<()> {
        self.source.pause(txn).await
    }

    /// The shard of each row of an `INSERT` that has ended, in order, if the router has dealt out its rows.
    pub fn take_dealt(&mut self) -> Vec<ShardId> {
        match &mut self.source {
            WrittenRows::Done { tally, .. } => std::mem::take(&mut tally.dealt),
            _ => Vec::new(),
        }
    }

    pub async fn finish(self, txn: &mut Transaction) -> Result<Option<String>> {
        let count = self.source.finish(txn).await?.count;
        self.traced.iter().for_each(|(trace, step)| trace.note_rows(*step, count));
        self.carrier.finish(txn)?;
        Ok(self.verb.map(|verb| format!("{verb} {count}")))
    }
}

impl WrittenRows {
    /// `formats` has one entry for each column that the step returns to its caller.
    async fn open(
        step: &Step,
        around: Surroundings<'_>,
        txn: &mut Transaction,
        values: &mut WriteParameters,
        formats: Vec<Format>,
    ) -> Result<Self> {
        match step {
            Step::Read(read) => read::open(read, txn, values.binding(&formats, false)).await.map(Self::Read),
            Step::Spread(spread) => {
                Ok(Self::Spread(Box::new(SpreadRows::open(spread, around, txn, values, formats).await?)))
            }
            Step::Split(split) => split::run(split, around, txn, values, formats).await,
            Step::Repartition(repartition) => repartition::run(repartition, around, txn, values, formats).await,
            Step::Reference(reference) => reference::run(reference, around, txn, values, formats).await,
            Step::Replay(replay) => replay::run(replay, around, txn, values, formats).await,
        }
    }

    async fn next(&mut self, txn: &mut Transaction) -> Result<Option<Bytes>> {
        match self {
            Self::Read(rows) => rows.next(txn).await,
            Self::Spread(shards) => shards.next(txn).await,
            Self::Done { rows, .. } => rows.next().await,
        }
    }

    async fn pause(&mut self, txn: &mut Transaction) -> Result<()> {
        match self {
            Self::Read(rows) => rows.pause(txn).await?,
            Self::Spread(shards) => {
                let mut returned = Returned::new(txn);
                while let Some(row) = shards.next(txn).await? {
                    returned.keep(&row).await?;
                }
                *self = returned.done(shards.take_tally());
            }
            Self::Done { .. } => {}
        }
        Ok(())
    }

    /// The rows that a step has listed and those that must move, once it is paused.
    fn take_tally_for_later(&mut self) -> Tally {
        let Self::Done { tally, .. } = self else { return Tally::default() };
        Tally { stored: std::mem::take(&mut tally.stored), moves: tally.moves.take(), ..Tally::default() }
    }

    async fn finish(self, txn: &mut Transaction) -> Result<Tally> {
        match self {
            Self::Read(rows) => rows.finish(txn).await.map(|()| Tally::default()),
            Self::Spread(mut shards) => {
                while shards.next(txn).await?.is_some() {}
                Ok(shards.take_tally())
            }
            Self::Done { tally, .. } => Ok(tally),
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
        Self { parameters, types, unread_clock, ..Self::default() }
    }

    /// A write's plan holds the values of its literals, so it needs no statement.
    fn arguments(&self) -> Arguments<'_> {
        const NO_STATEMENT: Statement = Statement { text: "", tokens: &[], shape: 0 };
        Arguments { statement: &NO_STATEMENT, parameters: &self.parameters, types: &self.types }
    }

    fn binding<'a>(&'a self, formats: &'a [Format], paced: bool) -> Binding<'a> {
        let Self { parameters, types, staged, trace, .. } = self;
        let pace = if paced { Pace::Exchange } else { Pace::AtOnce };
        Binding { parameters, types, formats, pace, staged, trace: trace.as_ref() }
    }

    fn statement(&self, sql: &str) -> Result<ShardStatement> {
        let (parameters, types) = (self.parameters.clone(), self.types.clone());
        ShardStatement { sql: sql.to_owned(), parameters, types }.finished(&self.staged)
    }

    async fn read_clock(&mut self, txn: &mut Transaction) -> Result<()> {
        if let Some(at) = self.unread_clock.take() {
            let clock = txn.clock_parameters().await?;
            self.parameters.iter_mut().skip(at).zip(clock).for_each(|(parameter, time)| *parameter = time);
        }
        Ok(())
    }

    /// The SQL to run, and these parameters plus the rows that it needs from other shards. The rows stay charged to the
    /// budget until the returned `Gathered` is dropped.
    async fn completed(
        &self,
        statement: &Anchored,
        txn: &mut Transaction,
    ) -> Result<(String, Self, Option<read::Gathered>)> {
        let (finish, amendments) = match statement {
            Anchored::Local { sql, .. } => return Ok((sql.clone(), self.clone(), None)),
            Anchored::Gathering(finish, amendments) => (finish, amendments),
        };
        let gathered = read::gather(finish, txn, self.binding(&[], false)).await?;
        let ShardStatement { sql, parameters, types } = gathered.statement.clone();
        Ok((amendments.apply(&sql)?, Self { parameters, types, ..Self::default() }, Some(gathered)))
    }

    /// Postgres's own error if the role may not run the client's statement at all, or else the router's refusal.
    async fn prefer_denial(&self, sql: &str, txn: &mut Transaction, refusal: &Error) -> Error {
        let explain = format!("EXPLAIN {sql}");
        let Ok(explain) = self.statement(&explain) else { return refusal.clone() };
        txn.ask(|connection| connection.send(&explain.request(&[]))).await.err().unwrap_or_else(|| refusal.clone())
    }
}

/// The number that a command tag ends with.
pub fn row_count(tag: &str) -> u64 {
    tag.rsplit(' ').next().and_then(|count| count.parse().ok()).unwrap_or(0)
}
