//! A SQL cursor over several shards. It streams while it only goes forward, and stores its rows if it must do more.

use std::ops::RangeInclusive;

use bytes::Bytes;

use super::plan_run::{PlanRun, RunContext, RunState};
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_base::wire::Format;
use shardwire_engine::budget::Budget;
use shardwire_engine::row_store::RowStore;
use shardwire_planner::Kind;
use shardwire_sql::command::{Declare, Direction};
use shardwire_sql::parse;
use shardwire_txn::block::BlockState;

/// The rows that a cursor has passed, which let it go back although it was not declared `SCROLL`.
pub(super) enum History {
    /// Going back is an error: this is a protocol-level portal, was declared `NO SCROLL`, or locks its rows.
    Forbidden,
    Kept {
        rows: Vec<Bytes>,
        budget: Budget,
        is_past_end: bool,
    },
    /// The rows that were passed are too many to keep, or are stored with all the others.
    NotKept,
}

impl History {
    const MOST_BYTES: usize = 1 << 20;

    /// Records a row that the cursor has passed. `None` is the end of the rows.
    pub fn note(&mut self, row: Option<&Bytes>) {
        let Self::Kept { rows, budget, is_past_end } = self else { return };
        *is_past_end = row.is_none();
        match row {
            Some(row) if budget.charge_if_spare(row.len() + size_of::<Bytes>(), Self::MOST_BYTES) => {
                rows.push(Bytes::copy_from_slice(row));
            }
            Some(_) => *self = Self::NotKept,
            None => {}
        }
    }
}

impl PlanRun {
    /// Takes the cursor's snapshot. As in Postgres, its query runs only when rows are asked for.
    pub async fn start_cursor(&mut self, declare: &Declare, cx: &mut RunContext<'_>) -> Result<()> {
        self.declared_binary = declare.binary;
        self.stores_rows = declare.hold || declare.scroll == Some(true);
        let locks_rows = parse::parse(&self.bound.prepared.statement()).is_ok_and(|query| !query.locks.is_empty());
        self.history = match declare.scroll.unwrap_or(!locks_rows) {
            false => History::Forbidden,
            true if self.stores_rows => History::NotKept,
            true => History::Kept { rows: Vec::new(), budget: Budget::new(cx.txn), is_past_end: false },
        };
        if !cx.txn.in_block() {
            self.start(false, cx).await?;
            return self.hold(cx).await;
        }
        if self.plan().kind() == Kind::Merge || cx.txn.block() != BlockState::Explicit {
            return self.take_snapshot(cx).await;
        }
        self.gather_inputs(cx).await
    }

    async fn take_snapshot(&mut self, cx: &mut RunContext<'_>) -> Result<()> {
        self.start(true, cx).await?;
        self.pause(cx).await?;
        for participant in cx.txn.participants_mut() {
            cx.socket.unless_gone(participant.settle()).await.map_err(|error| error.without_field(b'P'))?;
        }
        Ok(())
    }

    /// Rows that move between shards must be read now, to be those of the snapshot. An error in computing them is kept
    /// for the first `FETCH`.
    async fn gather_inputs(&mut self, cx: &mut RunContext<'_>) -> Result<()> {
        const SAVEPOINT: &str = "shardwire_declare";
        // Cardinality violations, data exceptions, and those of SQL and PL/pgSQL routines.
        const OF_ROWS: [&str; 4] = ["21", "22", "2F", "P0"];
        cx.txn.savepoint(SAVEPOINT).await?;
        match self.take_snapshot(cx).await {
            Ok(()) => cx.txn.release_savepoint(SAVEPOINT).await,
            Err(error) if error.is_fatal() => Err(error),
            Err(error) => {
                cx.txn.fail().await?;
                if cx.txn.roll_back_to(SAVEPOINT).await.is_err() {
                    return Err(error);
                }
                cx.txn.release_savepoint(SAVEPOINT).await?;
                if !OF_ROWS.iter().any(|class| error.code().starts_with(class)) {
                    return Err(error);
                }
                self.state = RunState::Failed(error);
                Ok(())
            }
        }
    }

    /// Makes the cursor independent of its transaction.
    pub(super) async fn hold(&mut self, cx: &mut RunContext<'_>) -> Result<()> {
        match &self.state {
            RunState::Stored(..) => {}
            // A `FETCH` has reported its error already.
            RunState::Failed(error) if error.code() == sqlstate::OBJECT_NOT_IN_PREREQUISITE_STATE => return Ok(()),
            _ => self.store_rest(&[], cx).await?,
        }
        self.finish(cx).await.map(drop)
    }

    /// After an error in a `FETCH`, a cursor keeps only its name.
    pub fn fail(&mut self, name: &[u8]) {
        self.state = RunState::Failed(super::cannot_run(name));
    }

    /// Stores all rows of a cursor that has so far only gone forward, so that it can move in any direction.
    async fn rewind(&mut self, cx: &mut RunContext<'_>) -> Result<()> {
        match std::mem::replace(&mut self.history, History::NotKept) {
            History::Kept { rows, is_past_end, .. } => {
                let position = self.position + i64::from(is_past_end);
                self.store_rest(&rows, cx).await.map(|()| self.position = position)
            }
            History::Forbidden => Err(only_forward()),
            History::NotKept => {
                Err(Error::refused("a cursor over several shards cannot go back this late", "Declare it with SCROLL."))
            }
        }
    }

    async fn store_rest(&mut self, passed: &[Bytes], cx: &mut RunContext<'_>) -> Result<()> {
        let mut rows = Box::new(RowStore::new(cx.txn));
        for row in passed {
            rows.push(row).await?;
        }
        while let Some(row) = self.next_row(cx).await? {
            rows.push(&row).await?;
        }
        rows.seal().await?;
        self.pause(cx).await?;
        let run = match std::mem::replace(&mut self.state, RunState::Done) {
            RunState::Open(run) => Some(run),
            _ => None,
        };
        (self.state, self.position) = (RunState::Stored(rows, run), 0);
        Ok(())
    }

    /// Moves the cursor, and returns how many rows it yields. They are sent to the client only if `formats` is given.
    pub async fn move_cursor(
        &mut self,
        direction: Direction,
        formats: Option<&[Format]>,
        cx: &mut RunContext<'_>,
    ) -> Result<i64> {
        if let RunState::Failed(error) = &self.state {
            return Err(error.clone());
        }
        if let Some(formats) = formats {
            self.use_formats(formats, cx).await?;
        }
        if self.stores_rows && !matches!(self.state, RunState::Stored(..)) {
            self.store_rest(&[], cx).await?;
        }
        if !matches!(self.state, RunState::Stored(..)) {
            if let Some((skipped, wanted)) = forward(self.position, direction) {
                self.pass_rows(skipped, false, cx).await?;
                let passed = self.pass_rows(wanted, formats.is_some(), cx).await?;
                return self.pause(cx).await.map(|()| passed);
            }
            self.rewind(cx).await?;
        } else if matches!(self.history, History::Forbidden) && forward(self.position, direction).is_none() {
            return Err(only_forward());
        }
        let RunState::Stored(rows, _) = &mut self.state else { return Err(Error::internal("a cursor lost its rows")) };
        let from = self.position;
        let mut visited = scroll(&mut self.position, rows.row_count() as i64, direction);
        let count = (visited.end() - visited.start() + 1).max(0);
        while formats.is_some()
            && let Some(position) = if self.position < from { visited.next_back() } else { visited.next() }
        {
            let row = rows.get(position as usize - 1).await?.unwrap_or_default();
            self.positioning.put_visible(&row, cx.socket.out())?;
            cx.socket.flush_if_full().await?;
        }
        self.positioning.current = match usize::try_from(self.position - 1) {
            Ok(row) if self.positioning.hidden_columns() > 0 => rows.get(row).await?,
            _ => None,
        };
        Ok(count)
    }

    /// Switches to the result formats of a `FETCH`. The shards were already asked for other formats, so this restarts
    /// the query, which is allowed only if the client cannot tell.
    async fn use_formats(&mut self, formats: &[Format], cx: &mut RunContext<'_>) -> Result<()> {
        let columns = self.columns().map_or(0, <[_]>::len);
        if (0..columns).all(|at| Format::at(formats, at) == Format::at(&self.bound.formats, at)) {
            return Ok(());
        }
        let wrote = cx.txn.participants().iter().any(|participant| participant.may_have_written);
        if self.position > 0 || wrote || !matches!(self.state, RunState::Open(_)) {
            let hint = "Fetch in the format that the cursor was declared with.";
            return Err(Error::refused("a cursor over several shards cannot change its result format", hint));
        }
        self.finish(cx).await?;
        let all = self.all_columns().map_or(0, <[_]>::len);
        self.bound.formats = (0..all).map(|at| Format::at(formats, at.min(columns.saturating_sub(1)))).collect();
        self.start(true, cx).await
    }
}

/// How many rows to skip and how many to yield, if the move needs none that were passed.
fn forward(position: i64, direction: Direction) -> Option<(i64, i64)> {
    match direction {
        Direction::Count(count @ 1..) => Some((0, count)),
        Direction::Relative(count @ 1..) => Some((count - 1, 1)),
        Direction::Absolute(target) if target > position => Some((target - position - 1, 1)),
        Direction::Count(0) | Direction::Absolute(0) if position == 0 => Some((0, 0)),
        _ => None,
    }
}

fn only_forward() -> Error {
    Error::new(sqlstate::OBJECT_NOT_IN_PREREQUISITE_STATE, "cursor can only scan forward")
        .with_hint("Declare it with SCROLL option to enable backward scan.")
}

/// Moves a cursor over `count` rows, where 0 is before the first and `count + 1` after the last. Returns the
/// positions of the rows that it yields, lowest first.
fn scroll(position: &mut i64, count: i64, direction: Direction) -> RangeInclusive<i64> {
    let from = *position;
    let target = match direction {
        Direction::Count(step) | Direction::Relative(step) => from.saturating_add(step),
        Direction::Absolute(at @ 0..) => at,
        Direction::Absolute(from_end) => count + 1 + from_end,
    };
    let to = target.clamp(0, count + 1);
    *position = to;
    let (first, last) = match direction {
        Direction::Count(1..) => (from + 1, to),
        Direction::Count(..=-1) => (to, from - 1),
        _ => (to, to),
    };
    first.max(1)..=last.min(count)
}
