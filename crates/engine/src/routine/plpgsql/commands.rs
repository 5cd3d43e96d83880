//! The steps that run SQL: plain statements, `EXECUTE`, `PERFORM`, `CALL`, `COMMIT` and `ROLLBACK`.

use super::assign::as_path;
use super::{Frame, NULL_NOT_ALLOWED};
use crate::routine::machine::Machine;
use crate::routine::sql_function::{changes_rows, check_allowed};
use crate::routine::value::{Table, Value};
use crate::routine::variables::Variables;
use crate::routine::{BoundSql, postgres_error};
use shardwire_base::access::Access;
use shardwire_base::error::Result;
use shardwire_base::{sqlstate, type_oid};
use shardwire_catalog::phrases::Phrases;
use shardwire_sql::lexer::{Lexed, OwnedStatement};
use shardwire_sql::plpgsql::{Command, Path};

const INVALID_TRANSACTION_TERMINATION: &str = "2D000";

/// A statement with its values.
pub struct Prepared {
    /// As the routine has it, for the context of an error.
    pub text: String,
    pub query: BoundSql,
    pub changes_rows: bool,
}

/// A command's statements, and the variables of `USING` if it is an `EXECUTE`.
struct Script {
    statements: Vec<String>,
    using: Option<Variables>,
}

impl Machine<'_> {
    async fn script(&mut self, frame: &Frame<'_>, command: &Command) -> Result<Script> {
        let (text, using) = match command {
            Command::Static(sql) => return Ok(Script { statements: vec![sql.clone()], using: None }),
            Command::Dynamic { text, using } => (text, using),
        };
        let is_null = || postgres_error(NULL_NOT_ALLOWED, "query string argument of EXECUTE is null");
        let text = self.evaluate(frame, text).await?.text.ok_or_else(is_null)?;
        let mut variables = Variables::new("");
        for (at, expression) in using.iter().enumerate() {
            let value = self.evaluate(frame, expression).await?;
            variables.declare(&format!("${}", at + 1), value);
        }
        let statements = Lexed::new(&text)?.statements().map(|statement| statement.sql().to_owned()).collect();
        Ok(Script { statements, using: Some(variables) })
    }

    /// `using` stands in for the routine's own variables.
    pub(super) async fn prepare(
        &mut self,
        frame: &mut Frame<'_>,
        sql: &str,
        using: Option<&mut Variables>,
    ) -> Result<Prepared> {
        let text = OwnedStatement::new(sql)?;
        check_allowed(&text.statement(), frame.definition)?;
        let query = match using {
            None => self.substitute(sql, &frame.variables).await,
            Some(using) => {
                std::mem::swap(&mut using.transition_tables, &mut frame.variables.transition_tables);
                let query = self.substitute(sql, using).await;
                std::mem::swap(&mut using.transition_tables, &mut frame.variables.transition_tables);
                query
            }
        };
        Ok(Prepared { text: sql.to_owned(), query: query?, changes_rows: changes_rows(&text.statement()) })
    }

    /// For a command whose rows are read, which must be one statement.
    pub(super) async fn prepare_query(&mut self, frame: &mut Frame<'_>, command: &Command) -> Result<Prepared> {
        let Script { statements, mut using } = self.script(frame, command).await?;
        match &statements[..] {
            [only] => self.prepare(frame, only, using.as_mut()).await,
            _ => Err(postgres_error("42P11", "cannot open multi-query plan as cursor")),
        }
    }

    pub(super) async fn run_prepared(&mut self, prepared: &Prepared, max_rows: u32) -> Result<Table> {
        self.host.state().context.push(format!("SQL statement \"{}\"", prepared.text));
        let may_commit = std::mem::take(&mut self.may_commit);
        let outcome = self.run(&prepared.query, if prepared.changes_rows { 0 } else { max_rows }).await;
        self.may_commit = may_commit;
        // For a mistake in the statement's text, Postgres gives that text in a field of its own.
        if let Err(error) = &outcome
            && error.field(b'P').is_some()
        {
            self.host.state().context.pop();
            return Err(error.clone().without_field(b'P').with_field(b'q', prepared.text.clone()));
        }
        self.leave_context(outcome)
    }

    pub(super) async fn run_command(
        &mut self,
        frame: &mut Frame<'_>,
        command: &Command,
        targets: &[Path],
        is_strict: bool,
    ) -> Result<()> {
        let Script { statements, mut using } = self.script(frame, command).await?;
        let is_static = using.is_none();
        let wants_one = is_strict || (is_static && self.has_extra_check("too_many_rows"));
        let max_rows = if is_static && !targets.is_empty() { 1 + u32::from(wants_one) } else { 0 };
        let mut last = None;
        for sql in &statements {
            let prepared = self.prepare(frame, sql, using.as_mut()).await?;
            last = Some((self.run_prepared(&prepared, max_rows).await?, prepared.changes_rows));
        }
        let Some((mut table, changes_rows)) = last else { return Ok(()) };
        frame.row_count = table.row_count();
        if is_static && (table.returns_rows || changes_rows) {
            frame.set_found(frame.row_count > 0);
        }
        let is_change = changes_rows && !table.tag.starts_with("SELECT");
        match (table.returns_rows, table.rows.len()) {
            (true, _) if targets.is_empty() && is_static => {
                let error = postgres_error(sqlstate::SYNTAX_ERROR, "query has no destination for result data");
                Err(error.with_hint("If you want to discard the results of a SELECT, use PERFORM instead."))
            }
            _ if targets.is_empty() => Ok(()),
            (false, _) => {
                Err(postgres_error(sqlstate::SYNTAX_ERROR, "INTO used with a command that cannot return data"))
            }
            (_, 0) if is_strict => Err(postgres_error("P0002", "query returned no rows")),
            (_, 2..) if wants_one || (is_static && is_change) => {
                Err(postgres_error("P0003", "query returned more than one row")
                    .with_hint("Make sure the query returns a single row, or use LIMIT 1."))
            }
            _ => {
                let row = table.rows.drain(..).next().unwrap_or_default();
                self.assign_row(frame, targets, &table.columns, row).await
            }
        }
    }

    pub(super) async fn perform(&mut self, frame: &mut Frame<'_>, sql: &str) -> Result<()> {
        let prepared = self.prepare(frame, sql, None).await?;
        frame.row_count = self.run_prepared(&prepared, 0).await?.row_count();
        frame.set_found(frame.row_count > 0);
        Ok(())
    }

    /// `CALL` or `DO`, whose code may end the transaction if this routine may.
    pub(super) async fn call(&mut self, frame: &mut Frame<'_>, sql: &str) -> Result<()> {
        let (Prepared { query, .. }, text) = (self.prepare(frame, sql, None).await?, OwnedStatement::new(sql)?);
        self.host.state().context.push(format!("SQL statement \"{sql}\""));
        let may_commit = self.may_commit;
        self.may_commit &= self.subtransactions == 0;
        let outcome = self.call_from_routine(&query, text.statement().is_word(0, "do")).await;
        self.may_commit = may_commit;
        let (mut table, outputs) = self.leave_context(outcome)?;
        let statement = text.statement();
        let list = statement.qualified_name(1).and_then(|(_, next)| statement.inside(next));
        let arguments = list.map(|list| statement.items(list)).unwrap_or_default();
        let values = Value::all_of(&table.columns, table.rows.pop().unwrap_or_default());
        for (argument, value) in outputs.into_iter().zip(values) {
            let target = argument.and_then(|at| arguments.get(at)).and_then(|range| {
                let is_named = matches!(statement.spelling(range.start + 1), "=>" | ":=");
                as_path(statement.slice(range.start + if is_named { 2 } else { 0 }..range.end))
            });
            let message = "procedure parameter is an output parameter but corresponding argument is not writable";
            self.assign(frame, &target.ok_or_else(|| postgres_error(sqlstate::SYNTAX_ERROR, message))?, value).await?;
        }
        Ok(())
    }

    pub(super) async fn end_transaction(&mut self, commits: bool, chains: bool) -> Result<()> {
        if !self.may_commit {
            return Err(postgres_error(INVALID_TRANSACTION_TERMINATION, "invalid transaction termination"));
        }
        if self.subtransactions > 0 {
            let verb = if commits { "commit" } else { "roll back" };
            let message = format!("cannot {verb} while a subtransaction is active");
            return Err(postgres_error(INVALID_TRANSACTION_TERMINATION, message));
        }
        self.hold_loops().await?;
        let modes = chains.then(|| self.txn().modes());
        let statement = self.txn().clock().statement;
        let outcome = self.host.end_transaction(commits).await;
        self.txn().clock().statement = statement;
        self.txn().begin_next_in_procedure(modes);
        outcome?;
        Box::pin(self.txn().enter()).await?;
        // The next statement may take snapshots before it is known which rows it uses.
        if self.txn().map_without_batch().is_some() {
            Box::pin(self.txn().use_batch(Access::Write)).await?;
        }
        Ok(())
    }

    pub(super) async fn diagnostics(
        &mut self,
        frame: &mut Frame<'_>,
        is_stacked: bool,
        items: &[(Path, String)],
    ) -> Result<()> {
        let error = frame.handled.as_ref().map(|(error, _)| error.clone());
        if is_stacked && error.is_none() {
            return Err(postgres_error("0Z002", "GET STACKED DIAGNOSTICS cannot be used outside an exception handler"));
        }
        for (target, item) in items {
            let field =
                |tag| Value::new(type_oid::TEXT, error.as_ref().and_then(|it| it.field(tag)).unwrap_or_default());
            let value = match item.as_str() {
                "row_count" => Value::new(type_oid::INT8, frame.row_count),
                "pg_routine_oid" => Value::new(type_oid::OID, frame.definition.oid),
                "pg_context" => Value::new(type_oid::TEXT, self.context()),
                "returned_sqlstate" => field(b'C'),
                "pg_exception_context" => field(b'W'),
                other => {
                    field(super::errors::field_tag(other.trim_start_matches("pg_exception_").trim_start_matches("pg_")))
                }
            };
            self.assign(frame, target, value).await?;
        }
        Ok(())
    }
}
