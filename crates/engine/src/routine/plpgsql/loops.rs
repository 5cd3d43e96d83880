//! `LOOP`, `WHILE`, `FOR` and `FOREACH`.

use super::commands::Prepared;
use super::{DATATYPE_MISMATCH, Flow, Frame, NULL_NOT_ALLOWED};
use crate::routine::binding::element_of;
use crate::routine::convert::{literal, snippet};
use crate::routine::machine::Machine;
use crate::routine::statement::VolatileCalls;
use crate::routine::value::{DataType, Row, Table, Value};
use crate::routine::{Arguments, Reading, postgres_error};
use shardwire_base::error::Result;
use shardwire_base::wire::backend;
use shardwire_base::{sqlstate, type_oid};
use shardwire_sql::plpgsql::{Loop, Path, Step};

/// As in Postgres, so that a loop which ends early has computed and locked the same rows.
const FIRST_BATCH_ROWS: u32 = 10;
const BATCH_ROWS: u32 = 50;

/// The rows that a `FOR` loop has yet to see.
pub struct OpenRows {
    batch: Table,
    taken: usize,
    rest: Option<MoreRows>,
    early: Option<EarlyCalls>,
}

/// Volatile calls that have been made for rows which Postgres would compute only as the loop reaches them.
struct EarlyCalls {
    first_row: usize,
    /// How many statements had written by then.
    writes: u64,
    calls: VolatileCalls,
}

#[derive(Clone)]
enum MoreRows {
    Portal(String),
    /// Its quoted name. It is fetched row by row, for `WHERE CURRENT OF`.
    Cursor(String),
}

/// What gives a loop's variables their next values.
enum Driver<'p> {
    Forever,
    While(&'p str),
    Range {
        slot: usize,
        next: i64,
        last: i64,
        step: i64,
    },
    /// The rows are the last of [`Machine::loops`].
    Rows(Vec<Path>),
    Elements(&'p [Path], std::vec::IntoIter<Value>),
}

impl Machine<'_> {
    pub(super) async fn run_loop<'p>(
        &mut self,
        frame: &mut Frame<'_>,
        label: Option<&'p str>,
        kind: &'p Loop,
        steps: &'p [Step],
    ) -> Result<Flow<'p>> {
        let (depth, context) = (frame.variables.scopes.len(), self.host.state().context.last().cloned());
        let unnamed_cursor = match kind {
            Loop::Cursor { cursor, .. } if frame.variables.get(cursor)?.text.is_none() => {
                Some(frame.variables.require(cursor)?.0)
            }
            _ => None,
        };
        frame.variables.open(label);
        let (mut driver, mut has_run) = (Box::pin(self.start_loop(frame, kind)).await?, false);
        let flow = loop {
            self.set_context(context.clone().unwrap_or_default());
            self.check_interrupts().await?;
            if !Box::pin(self.advance(frame, &mut driver)).await? {
                break Flow::Next;
            }
            has_run = true;
            match self.steps(frame, steps).await? {
                Flow::Next | Flow::Continue(None) => {}
                Flow::Continue(target) if target == label => {}
                Flow::Exit(target) if target.is_none() || target == label => break Flow::Next,
                other => break other,
            }
        };
        if let Driver::Rows(_) = driver {
            match self.loops.pop().and_then(|rows| rows.rest) {
                Some(MoreRows::Portal(name)) => self.host.close(&name).await?,
                Some(MoreRows::Cursor(name)) => drop(self.run_text(format!("CLOSE {name}")).await?),
                None => {}
            }
        }
        unnamed_cursor.into_iter().for_each(|slot| frame.variables.slots[slot].value.text = None);
        if !matches!(kind, Loop::Forever | Loop::While(_)) {
            frame.set_found(has_run);
        }
        frame.variables.close_to(depth);
        Ok(flow)
    }

    async fn start_loop<'p>(&mut self, frame: &mut Frame<'_>, kind: &'p Loop) -> Result<Driver<'p>> {
        Ok(match kind {
            Loop::Forever => Driver::Forever,
            Loop::While(condition) => Driver::While(condition),
            Loop::Range { name, is_reverse, first, last, step } => {
                let (next, last) =
                    (self.bound(frame, first, "lower bound").await?, self.bound(frame, last, "upper bound").await?);
                let step = self.bound(frame, step.as_deref().unwrap_or("1"), "BY value").await?;
                if step <= 0 {
                    return Err(postgres_error(
                        sqlstate::INVALID_PARAMETER_VALUE,
                        "BY value of FOR loop must be greater than zero",
                    ));
                }
                let slot = frame.variables.declare(name, Value::new(type_oid::INT4, next));
                Driver::Range { slot, next, last, step: if *is_reverse { -step } else { step } }
            }
            Loop::Rows { targets, command } => {
                let prepared = self.prepare_query(frame, command).await?;
                let rows = self.open_rows(&prepared).await?;
                self.loops.push(rows);
                Driver::Rows(targets.clone())
            }
            Loop::Cursor { name, cursor, arguments } => {
                let rest = Some(MoreRows::Cursor(self.open_cursor(frame, cursor, None, None, arguments).await?));
                let batch = Table::new(Vec::new(), self.txn());
                self.loops.push(OpenRows { batch, taken: 0, rest, early: None });
                frame.variables.declare(name, Value::null(DataType::of(type_oid::RECORD)));
                Driver::Rows(vec![vec![name.clone()]])
            }
            Loop::Array { targets, slice, array } => {
                let array = self.evaluate(frame, array).await?;
                let target = frame.variables.get(targets.first().map_or(&[], Vec::as_slice))?.data_type;
                Driver::Elements(targets, self.elements(array, *slice, &target).await?.into_iter())
            }
        })
    }

    async fn bound(&mut self, frame: &Frame<'_>, expression: &str, what: &str) -> Result<i64> {
        let number = self.evaluate_as(frame, expression, type_oid::INT4).await?.text.and_then(|text| text.parse().ok());
        number.ok_or_else(|| postgres_error(NULL_NOT_ALLOWED, format!("{what} of FOR loop cannot be null")))
    }

    async fn open_rows(&mut self, prepared: &Prepared) -> Result<OpenRows> {
        let has_calls = !prepared.changes_rows && self.needs_steps(&prepared.query).await?;
        let calls = if has_calls { Box::pin(self.volatile_calls(&prepared.query)).await? } else { None };
        let (batch, rest) = match prepared.changes_rows || has_calls {
            true => (self.run_prepared(prepared, 0).await?, None),
            false => {
                let first =
                    self.open(&prepared.query, Reading { max_rows: FIRST_BATCH_ROWS, ..Reading::default() }).await?;
                (self.table_of(&first)?, first.portal.map(MoreRows::Portal))
            }
        };
        // Where a loop may commit, Postgres fetches one row at a time.
        let first_row = if self.may_commit { 1 } else { FIRST_BATCH_ROWS as usize };
        let early = match calls.filter(|calls| !calls.are_for_first_row && batch.rows.len() > first_row) {
            Some(calls) if calls.have_effects => return Err(calls.refusal("a FOR loop")),
            calls => calls.map(|calls| EarlyCalls { first_row, writes: self.host.state().writes, calls }),
        };
        match batch.returns_rows {
            true => Ok(OpenRows { batch, taken: 0, rest, early }),
            false => Err(postgres_error("42P11", "cannot open a query that returns no rows as cursor")),
        }
    }

    async fn elements(&mut self, array: Value, slice: usize, target: &DataType) -> Result<Vec<Value>> {
        let (catalog, mut arguments) = (self.catalog(), Arguments::default());
        let is_array = |data_type: &DataType| element_of(catalog.base_type(data_type.oid), &catalog).is_some();
        if array.text.is_none() {
            return Err(postgres_error(NULL_NOT_ALLOWED, "FOREACH expression must not be null"));
        }
        if !is_array(&array.data_type) {
            return Err(postgres_error(DATATYPE_MISMATCH, "FOREACH expression must yield an array"));
        }
        if slice == 0 {
            if is_array(target) {
                return Err(postgres_error(DATATYPE_MISMATCH, "FOREACH loop variable must not be of an array type"));
            }
            let sql = format!("SELECT pg_catalog.unnest({})", arguments.value(&array, &catalog)?);
            return Ok(self.run_as_it_is(&arguments.with(sql), 0).await?.values().collect());
        }
        let declarations = format!("v {}; slices pg_catalog.text[] := '{{}}';", self.type_with_modifier(target).await?);
        let steps = format!(
            "FOREACH v SLICE {slice} IN ARRAY {} LOOP slices := pg_catalog.array_append(slices, v::pg_catalog.text); END LOOP;",
            literal(&array, &catalog)?
        );
        let slices =
            self.compute(&snippet(&declarations, &steps, "pg_catalog.to_json(slices)::pg_catalog.text")).await?;
        let slices: Row = serde_json::from_str(&slices).unwrap_or_default();
        Ok(slices.into_iter().map(|text| Value { data_type: target.clone(), text }).collect())
    }

    /// Returns whether the body runs once more.
    async fn advance(&mut self, frame: &mut Frame<'_>, driver: &mut Driver<'_>) -> Result<bool> {
        match driver {
            Driver::Forever => {}
            Driver::While(condition) => return self.holds(frame, condition).await,
            Driver::Range { next, last, step, .. } if (*next - *last) * step.signum() > 0 => return Ok(false),
            Driver::Range { slot, next, step, .. } => {
                frame.variables.slots[*slot].value = Value::new(type_oid::INT4, *next);
                *next += *step;
            }
            Driver::Rows(targets) => {
                let Some(mut rows) = self.loops.pop() else { return Ok(false) };
                let is_first = rows.taken == 0;
                if let Some(early) = &rows.early
                    && (early.first_row..rows.batch.rows.len()).contains(&rows.taken)
                    && early.writes != self.host.state().writes
                {
                    return Err(early.calls.refusal("a FOR loop that writes"));
                }
                if rows.taken == rows.batch.rows.len() {
                    self.refill(&mut rows, false).await?;
                }
                let (row, columns) =
                    (rows.batch.rows.get_mut(rows.taken).map(std::mem::take), rows.batch.columns.clone());
                let has_row = row.is_some();
                rows.taken += usize::from(has_row);
                self.loops.push(rows);
                // A query without rows still sets the variables, to NULL.
                if has_row || is_first {
                    self.assign_row(frame, targets, &columns, row.unwrap_or_default()).await?;
                }
                return Ok(has_row);
            }
            Driver::Elements(targets, values) => match (values.next(), *targets) {
                (None, _) => return Ok(false),
                (Some(value), [only]) => self.assign(frame, only, value).await?,
                (Some(value), _) => {
                    let value = Value { data_type: self.with_fields(value.data_type).await?, ..value };
                    self.assign_each(frame, targets, value.fields()).await?;
                }
            },
        }
        Ok(true)
    }

    /// Adds the next rows, or all that are left.
    async fn refill(&mut self, rows: &mut OpenRows, takes_all: bool) -> Result<()> {
        let mut batch = Table::new(rows.batch.columns.clone(), self.txn());
        rows.batch.rows.drain(rows.taken..).try_for_each(|row| batch.push(row))?;
        match rows.rest.take() {
            None => {}
            Some(MoreRows::Portal(name)) => {
                let more = self.host.fetch(&name, if takes_all { 0 } else { BATCH_ROWS }).await?;
                more.rows.iter().try_for_each(|row| batch.push(backend::row_text(row)?))?;
                rows.rest = more.portal.map(MoreRows::Portal);
            }
            Some(MoreRows::Cursor(name)) => {
                let more =
                    self.run_text(format!("FETCH {} FROM {name}", if takes_all { "ALL" } else { "NEXT" })).await?;
                batch.columns = more.columns;
                more.rows.into_iter().try_for_each(|row| batch.push(row))?;
                rows.rest = (!takes_all).then_some(MoreRows::Cursor(name));
            }
        }
        if !batch.rows.is_empty() || rows.taken == 0 {
            (rows.batch, rows.taken) = (batch, 0);
        }
        Ok(())
    }

    /// Reads the rows of every running loop to their end, before the transaction ends and takes their portals along.
    pub(super) async fn hold_loops(&mut self) -> Result<()> {
        let mut loops = std::mem::take(&mut self.loops);
        for rows in loops.iter_mut().filter(|rows| rows.rest.is_some()) {
            self.refill(rows, true).await?;
        }
        self.loops = loops;
        Ok(())
    }
}
