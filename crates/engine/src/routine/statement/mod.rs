//! Runs a statement that calls routines which need several shards, by taking the calls out of it.
//!
//! The first of these that fits is used, and what it leaves is run as a new statement:
//!
//! 1. [`inline`]: a SQL function's query is written in place of its call.
//! 2. [`insert`]: an `INSERT` whose calls read its table stores each row before it computes the next.
//! 3. [`sources`]: calls and subqueries that depend on no outer row are replaced by their results.
//! 4. [`items`]: a query is run without the calls in its select list, which are then made for each of its rows.
//! 5. [`trial`]: any other statement is run and undone to learn its calls' arguments, and run again with their results.

mod arguments;
mod calls;
mod expression;
mod inline;
mod insert;
mod items;
mod snapshot;
mod sources;
mod timing;
mod trial;
mod utility;

use futures_util::future::BoxFuture;

use self::calls::Calls;
use self::expression::Draft;
use self::items::ItemPlan;
pub use self::timing::VolatileCalls;
use super::BoundSql;
use super::machine::Machine;
use super::value::Table;
use shardwire_base::error::{Error, Result};
use shardwire_sql::lexer::OwnedStatement;

impl Machine<'_> {
    /// `max_rows` says that no more rows are needed, and 0 is all.
    pub fn step<'a>(&'a mut self, query: &'a BoundSql, max_rows: u32) -> BoxFuture<'a, Result<Table>> {
        Box::pin(async move {
            self.check_depth()?;
            let text = OwnedStatement::new(&query.sql)?;
            if text.statement().is_word(0, "do") {
                return Box::pin(self.run_block(&text.statement(), query)).await;
            }
            if let Some(table) = Box::pin(self.create_table_as(&text.statement(), query)).await? {
                return Ok(table);
            }
            if let Some(expanded) = Box::pin(self.expand_views(&text.statement(), query)).await? {
                return self.run(&expanded, max_rows).await;
            }
            let Some(calls) = Box::pin(self.read_calls(query)).await?.filter(|calls| !calls.sites.is_empty()) else {
                // The call is in a default, a policy or other stored code. The planner says which, and refuses it.
                return Box::pin(self.run_as_it_is(query, max_rows)).await;
            };
            if calls.is_procedure {
                return Box::pin(self.call_procedure(&calls)).await;
            }
            let mut table = Box::pin(self.run_with_calls(&calls, max_rows)).await?;
            for (column, described) in table.columns.iter_mut().zip(&calls.columns) {
                column.name.clone_from(&described.name);
            }
            Ok(table)
        })
    }

    async fn run_with_calls(&mut self, calls: &Calls, max_rows: u32) -> Result<Table> {
        if let Some(query) = calls.with_fields_spelled_out() {
            return self.run(&query, max_rows).await;
        }
        if ItemPlan::of(calls, self.txn()).is_none_or(|plan| !plan.is_one_row)
            && let Some(table) = Box::pin(self.run_inlined(calls, max_rows)).await?
        {
            return Ok(table);
        }
        calls.check_exact()?;
        Box::pin(self.run_with_one_snapshot(calls, max_rows)).await
    }

    async fn run_in_parts(&mut self, calls: &Calls, max_rows: u32) -> Result<Table> {
        let plan = ItemPlan::of(calls, self.txn());
        if plan.is_none() && Box::pin(self.reads_no_row(calls)).await? {
            return Box::pin(self.run_by_trial(calls, true)).await;
        }
        if plan.as_ref().is_none_or(|plan| !plan.is_one_row) {
            if let Some(table) = Box::pin(self.insert_row_by_row(calls)).await? {
                return Ok(table);
            }
            if let Some(query) = Box::pin(self.replace_sources(calls)).await? {
                return self.run(&query, max_rows).await;
            }
        }
        match plan {
            Some(plan) => Box::pin(self.run_items(calls, &plan, max_rows)).await,
            None => Box::pin(self.run_by_trial(calls, false)).await,
        }
    }

    /// Runs a `CALL` or a `DO` of a routine's. Also returns which argument stands for each output, if one does.
    pub async fn call_from_routine(&mut self, query: &BoundSql, is_block: bool) -> Result<(Table, Vec<Option<usize>>)> {
        // A shard is in a transaction block by now, where its own `COMMIT` would fail.
        let needs_steps = self.needs_steps(query).await? || self.may_commit;
        let calls = if is_block { None } else { self.read_calls(query).await? };
        let overload = calls.as_ref().and_then(|calls| calls.sites.first()).map(|site| &site.binding.overload);
        let outputs = overload.into_iter().flat_map(|overload| {
            let outputs =
                overload.definition.parameters.iter().enumerate().filter(|(_, parameter)| parameter.is_output);
            outputs.map(|(at, _)| overload.positions.iter().position(|&given| given == at))
        });
        let outputs = outputs.collect();
        let table = if needs_steps { self.step(query, 0).await? } else { self.run_as_it_is(query, 0).await? };
        Ok((table, outputs))
    }

    async fn call_procedure(&mut self, calls: &Calls) -> Result<Table> {
        let (Some(item), Some(site)) = (calls.tree.items().first(), calls.sites.first()) else {
            return Err(Error::internal("a CALL lost its procedure"));
        };
        calls.check_exact()?;
        let mut draft = Draft::new(calls, self.host.state());
        let result = self.call_site(&mut draft, &item.expr, site).await?.value();
        let mut table = Table::new(result.data_type.field_list().to_vec(), self.txn());
        (table.tag, table.returns_rows) = ("CALL".into(), !table.columns.is_empty());
        if table.returns_rows {
            table.push(result.fields().into_iter().map(|field| field.text).collect())?;
        }
        Ok(table)
    }
}
