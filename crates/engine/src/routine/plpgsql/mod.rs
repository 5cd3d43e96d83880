//! Steps through a PL/pgSQL body: blocks, conditions and the dispatch of each statement.

mod assign;
mod commands;
mod cursors;
mod errors;
mod loops;
mod results;

use std::sync::Arc;

use futures_util::future::BoxFuture;

pub use self::loops::OpenRows;
use super::definition::Definition;
use super::machine::Machine;
use super::postgres_error;
use super::value::{DataType, Table, Value};
use super::variables::Variables;
use crate::budget::Budget;
use shardwire_base::error::{Error, Result};
use shardwire_sql::plpgsql::{Arm, Block, Step, StepKind};

const NULL_NOT_ALLOWED: &str = "22004";
const DATATYPE_MISMATCH: &str = "42804";

/// One running call.
struct Frame<'d> {
    definition: &'d Definition,
    variables: Variables,
    result_type: &'d DataType,
    result: Table,
    /// The slot of `FOUND`.
    found: usize,
    row_count: usize,
    /// The error that a handler is running for, and the line of the context at which it was raised.
    handled: Option<(Error, String)>,
    budget: Budget,
    /// The most bytes that the variables have held.
    charged: usize,
}

/// Where control goes after a statement.
enum Flow<'p> {
    Next,
    Exit(Option<&'p str>),
    Continue(Option<&'p str>),
    Return,
}

impl Frame<'_> {
    fn charge_variables(&mut self) -> Result<()> {
        let bytes: usize =
            self.variables.slots.iter().filter_map(|slot| slot.value.text.as_ref()).map(String::len).sum();
        if bytes > self.charged {
            self.budget.charge(bytes - self.charged)?;
            self.charged = bytes;
        }
        Ok(())
    }

    fn set_found(&mut self, is_found: bool) {
        self.variables.slots[self.found].value = Value::boolean(is_found);
    }
}

impl Machine<'_> {
    pub async fn run_plpgsql(
        &mut self,
        definition: &Definition,
        mut variables: Variables,
        result_type: &DataType,
    ) -> Result<Table> {
        let program = definition.program()?;
        variables.conflict = program.conflict.unwrap_or(definition.conflict);
        let (found, result) =
            (variables.declare("found", Value::boolean(false)), self.result_of(definition, result_type));
        let budget = Budget::new(self.txn());
        let mut frame = Frame {
            definition,
            variables,
            result_type,
            result,
            found,
            row_count: 0,
            handled: None,
            budget,
            charged: 0,
        };
        if !matches!(self.block(&mut frame, &program.block).await?, Flow::Return) {
            self.set_context(format!("PL/pgSQL function {}", definition.title));
            self.fall_off_end(&mut frame).await?;
        }
        Ok(frame.result)
    }

    fn set_context(&mut self, line: String) {
        if let Some(last) = self.host.state().context.last_mut() {
            *last = line;
        }
    }

    async fn block<'p>(&mut self, frame: &mut Frame<'_>, block: &'p Block) -> Result<Flow<'p>> {
        let depth = frame.variables.scopes.len();
        frame.variables.open(block.label.as_deref());
        for declaration in &block.declarations {
            let (title, line) = (&frame.definition.title, declaration.line);
            self.set_context(format!(
                "PL/pgSQL function {title} line {line} during statement block local variable initialization"
            ));
            self.declare(frame, declaration).await?;
            frame.charge_variables()?;
        }
        let flow = match block.handlers.is_empty() {
            true => self.steps(frame, &block.steps).await?,
            false => Box::pin(self.steps_with_handlers(frame, block)).await?,
        };
        frame.variables.close_to(depth);
        Ok(match flow {
            Flow::Exit(Some(label)) if block.label.as_deref() == Some(label) => Flow::Next,
            other => other,
        })
    }

    fn steps<'a, 'p: 'a>(&'a mut self, frame: &'a mut Frame<'_>, steps: &'p [Step]) -> BoxFuture<'a, Result<Flow<'p>>> {
        Box::pin(async move {
            self.check_depth()?;
            for Step { line, kind } in steps {
                self.set_context(format!(
                    "PL/pgSQL function {} line {line} at {}",
                    frame.definition.title,
                    kind.title()
                ));
                frame.charge_variables()?;
                let settings = Arc::clone(self.txn().settings());
                match self.one_step(frame, kind).await? {
                    Flow::Next => self.check_still_readable(&frame.variables, &settings)?,
                    other => return Ok(other),
                }
            }
            Ok(Flow::Next)
        })
    }

    /// Each kind of step has a future of its own, so that a level of recursion takes little stack.
    fn one_step<'a, 'p: 'a>(
        &'a mut self,
        frame: &'a mut Frame<'_>,
        step: &'p StepKind,
    ) -> BoxFuture<'a, Result<Flow<'p>>> {
        fn then_next<'a, 'p: 'a>(
            work: impl Future<Output = Result<()>> + Send + 'a,
        ) -> BoxFuture<'a, Result<Flow<'p>>> {
            Box::pin(async move { work.await.map(|()| Flow::Next) })
        }
        match step {
            StepKind::Block(block) => Box::pin(self.block(frame, block)),
            StepKind::If { arms, otherwise } => Box::pin(self.choose(frame, None, arms, Some(otherwise))),
            StepKind::Case { subject, arms, otherwise } => {
                Box::pin(self.choose(frame, subject.as_deref(), arms, otherwise.as_deref()))
            }
            StepKind::Loop { label, kind, steps } => Box::pin(self.run_loop(frame, label.as_deref(), kind, steps)),
            StepKind::Exit { continues, label, condition } => Box::pin(async move {
                Ok(match condition {
                    Some(condition) if !self.holds(frame, condition).await? => Flow::Next,
                    _ if *continues => Flow::Continue(label.as_deref()),
                    _ => Flow::Exit(label.as_deref()),
                })
            }),
            StepKind::Return(value) => {
                Box::pin(async move { self.finish(frame, value.as_deref()).await.map(|()| Flow::Return) })
            }
            StepKind::ReturnNext(value) => then_next(self.add_result(frame, value.as_deref())),
            StepKind::ReturnQuery(command) => then_next(self.return_query(frame, command)),
            StepKind::Assign { target, selectors, value } => {
                then_next(self.assignment(frame, target, selectors, value))
            }
            StepKind::Raise(raise) => then_next(self.raise(frame, raise)),
            StepKind::Assert { condition, message } => then_next(self.assert(frame, condition, message.as_deref())),
            StepKind::Run { command, targets, is_strict } => {
                then_next(self.run_command(frame, command, targets, *is_strict))
            }
            StepKind::Perform(sql) => then_next(self.perform(frame, sql)),
            StepKind::Call(sql) => then_next(self.call(frame, sql)),
            StepKind::Diagnostics { is_stacked, items } => then_next(self.diagnostics(frame, *is_stacked, items)),
            StepKind::Open { cursor, scroll, command, arguments } => then_next(async move {
                self.open_cursor(frame, cursor, *scroll, command.as_ref(), arguments).await.map(drop)
            }),
            StepKind::Fetch { cursor, direction, count, targets } => {
                then_next(self.fetch(frame, cursor, direction, count.as_deref(), targets))
            }
            StepKind::Close(cursor) => then_next(self.close_cursor(frame, cursor)),
            StepKind::EndTransaction { commits, chains } => then_next(self.end_transaction(*commits, *chains)),
            StepKind::Null => then_next(async { Ok(()) }),
        }
    }

    /// `IF` or `CASE`.
    async fn choose<'p>(
        &mut self,
        frame: &mut Frame<'_>,
        subject: Option<&str>,
        arms: &'p [Arm],
        otherwise: Option<&'p [Step]>,
    ) -> Result<Flow<'p>> {
        const SUBJECT: &str = "shardwire.subject";
        let (depth, mut chosen) = (frame.variables.scopes.len(), otherwise);
        if let Some(subject) = subject {
            let value = self.evaluate(frame, subject).await?;
            frame.variables.open(None);
            frame.variables.declare(SUBJECT, value);
        }
        for Arm { condition, steps } in arms {
            let test = subject.map(|_| format!("\"{SUBJECT}\" IN ({condition})"));
            if self.holds(frame, test.as_ref().unwrap_or(condition)).await? {
                chosen = Some(steps);
                break;
            }
        }
        frame.variables.close_to(depth);
        let not_found = || postgres_error("20000", "case not found").with_hint("CASE statement is missing ELSE part.");
        self.steps(frame, chosen.ok_or_else(not_found)?).await
    }
}
