//! Runs a function or a procedure in SQL, one statement after another. The last one gives the result.

use super::definition::{Definition, RoutineKind};
use super::machine::Machine;
use super::postgres_error;
use super::value::{DataType, Table, Value};
use super::variables::Variables;
use shardwire_base::error::Result;
use shardwire_base::{sqlstate, type_oid};
use shardwire_sql::command::Command;
use shardwire_sql::lexer::{Lexed, Statement};
use shardwire_sql::plpgsql::VariableConflict;

/// Gives Postgres's error for a statement that cannot run inside this routine.
pub fn check_allowed(statement: &Statement, definition: &Definition) -> Result<()> {
    let unsupported = |message: String| Err(postgres_error(sqlstate::FEATURE_NOT_SUPPORTED, message));
    let has_any = |words| (0..statement.tokens.len()).any(|at| statement.is_any(at, words));
    let word = statement.spelling(0).to_ascii_uppercase();
    let is_query = statement.is_any(0, "select values table with call show fetch explain") || word == "(";
    match Command::parse(statement) {
        Some(
            Command::Begin { .. }
            | Command::Commit { .. }
            | Command::Rollback { .. }
            | Command::Savepoint(_)
            | Command::Release(_)
            | Command::RollbackTo(_)
            | Command::TwoPhase,
        ) => unsupported(format!("{word} is not allowed in a function")),
        None if word == "COPY" && has_any("stdin stdout") => {
            unsupported("cannot COPY to/from client in a function".into())
        }
        _ if definition.is_volatile => Ok(()),
        _ if !is_query => unsupported(format!("{word} is not allowed in a non-volatile function")),
        _ if statement.locks_rows() || changes_rows(statement) => {
            unsupported("a statement that locks or changes rows is not allowed in a non-volatile function".into())
        }
        _ => Ok(()),
    }
}

/// Whether the statement is a data change, or has one in its `WITH`.
pub fn changes_rows(statement: &Statement) -> bool {
    let is_start = |at: usize| at == 0 || matches!(statement.spelling(at - 1), "(" | ")");
    let is_change = |at| statement.is_any(at, "insert update delete merge") && statement.name(at + 1).is_some();
    statement.is_any(0, "with insert update delete merge")
        && (0..statement.tokens.len()).any(|at| is_start(at) && is_change(at))
}

impl Machine<'_> {
    pub async fn run_sql_function(
        &mut self,
        definition: &Definition,
        mut variables: Variables,
        result: &DataType,
    ) -> Result<Table> {
        variables.conflict = VariableConflict::UseColumn;
        let (lexed, mut last) = (Lexed::new(&definition.source)?, None);
        let statements: Vec<_> = lexed.statements().collect();
        for (at, statement) in statements.iter().enumerate() {
            let line = format!("SQL function \"{}\" statement {}", definition.name, at + 1);
            self.host.state().context.last_mut().into_iter().for_each(|last| last.clone_from(&line));
            check_allowed(statement, definition)?;
            let needs_one_row = at + 1 == statements.len()
                && !definition.returns_set
                && result.oid != type_oid::VOID
                && !changes_rows(statement);
            let query = self.substitute(statement.sql(), &variables).await?;
            last = Some(self.run(&query, needs_one_row.into()).await?);
        }
        let (catalog, mut values) = (self.catalog(), self.result_of(definition, result));
        if let Some(last) = last.filter(|last| result.oid != type_oid::VOID || returns_void(last)) {
            let is_whole = definition.kind == RoutineKind::Function
                && matches!(&last.columns[..], [only] if !result.is_composite(&catalog) || is_whole_row(&only.data_type, result));
            for row in last.rows.into_iter().take(if definition.returns_set { usize::MAX } else { 1 }) {
                let value = match is_whole {
                    true => Value::all_of(&last.columns, row).swap_remove(0),
                    false => Value::record(&last.columns, &row),
                };
                let value = self.convert(value, result).await?;
                values.columns[0].data_type = value.data_type;
                values.push(vec![value.text])?;
            }
        }
        if values.rows.is_empty() && !definition.returns_set {
            values.push(vec![None])?;
        }
        Ok(values)
    }
}

fn returns_void(table: &Table) -> bool {
    matches!(&table.columns[..], [only] if only.data_type.oid == type_oid::VOID)
}

/// Whether a lone column is the composite result itself, rather than its one field.
fn is_whole_row(column: &DataType, result: &DataType) -> bool {
    column.is_anonymous() || column.oid == result.oid
}
