//! Runs a query or an `INSERT` of the router's own making through the planner, as if the client had sent it.

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::DdlOutcome;
use crate::row_store::RowStore;
use crate::{Execution, planning, rows};
use shardwire_base::error::Result;
use shardwire_sql::lexer::OwnedStatement;

/// Runs `sql` with the client's parameters, and returns its rows as text. The future is boxed because the call is
/// recursive.
pub fn run<'a>(sql: &'a str, outer: &'a mut Execution<'_>) -> BoxFuture<'a, Result<DdlOutcome>> {
    run_into(sql, outer, None)
}

/// The same, but with a `store` the rows go there.
pub fn run_into<'a>(
    sql: &'a str,
    outer: &'a mut Execution<'_>,
    mut store: Option<&'a mut RowStore>,
) -> BoxFuture<'a, Result<DdlOutcome>> {
    let (txn, parameters, parameter_types) = (&mut *outer.txn, outer.parameters, outer.parameter_types);
    async move {
        let owned = OwnedStatement::new(sql)?;
        let (statement, description) = (owned.statement(), txn.describe(sql, parameter_types).await?);
        let columns = description.columns.as_deref();
        let plan = planning::plan_uncached(&statement, parameters, parameter_types, txn).await?;
        let mut execution = Execution {
            txn,
            statement,
            parameters,
            parameter_types,
            columns,
            result_formats: &[],
            paced: false,
            cursor_row: None,
        };
        let mut stream = rows::open_query(rows::Query::of(&plan.root)?, &mut execution, None).await?;
        let mut outcome = DdlOutcome::default();
        while let Some(row) = stream.next(execution.txn).await? {
            match &mut store {
                Some(store) => store.push(&row).await?,
                None => outcome.rows.push(row),
            }
        }
        outcome.tag = stream.finish(execution.txn).await?.unwrap_or_default();
        Ok(outcome)
    }
    .boxed()
}
