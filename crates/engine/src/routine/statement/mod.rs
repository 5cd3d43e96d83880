//! Runs a statement that calls routines which need several shards, by taking the calls out of it.
//!
//! The first of these that fits is used, and what it leaves is run as a new statement:
//!
//! 1. [`inline`]: a SQL function's query is written in place of its call.
//! 2. [`insert`]: an `INSERT` whose calls read its table stores each row before it computes the next.
//! 3. [`sources`]: calls and subqueries that depend on no outer row are replaced by their results.
//! 4. [`items`]: a query is run without the calls in its select list, which are then made for each of its rows.
//! 5. [`trial`]: any other statement is run and undone to learn its calls' arguments, and run again with their results.

mod calls;
mod expression;
mod inline;
mod insert;
mod items;
mod sources;
mod trial;
mod utility;

use futures_util::future::BoxFuture;

use self::calls::Calls;
use self::expression::Draft;
use self::items::ItemPlan;
use super::BoundSql;
use super::machine::Machine;
use super::value::Table;
use shardwire_base::error::{Error, Result};
use shardwire_catalog::Volatility;
use shardwire_sql::lexer::OwnedStatement;
use shardwire_sql::parse::{self, ExprKind, Part};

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
        let plan = ItemPlan::of(calls, self.txn());
        if plan.as_ref().is_none_or(|plan| !plan.is_one_row) {
            if let Some(table) = Box::pin(self.run_inlined(calls, max_rows)).await? {
                return Ok(table);
            }
            if let Some(table) = Box::pin(self.insert_row_by_row(calls)).await? {
                return Ok(table);
            }
            if let Some(query) = Box::pin(self.replace_sources(calls)).await? {
                return self.run(&query, max_rows).await;
            }
        }
        match plan {
            Some(plan) => Box::pin(self.run_items(calls, &plan, max_rows)).await,
            None => Box::pin(self.run_by_trial(calls)).await,
        }
    }

    /// A function that is not volatile reads with the snapshot of the query that calls it. So if that query is alone in
    /// its transaction, the transaction keeps one snapshot.
    pub async fn fix_snapshot(&mut self, query: &BoundSql) -> Result<()> {
        let (text, catalog) = (OwnedStatement::new(&query.sql)?, self.catalog());
        let Ok(tree) = parse::parse(&text.statement()) else { return Ok(()) };
        let path = &self.txn().settings().search_path;
        let called = Part::Query(&tree).exprs().flat_map(|expr| match &expr.kind {
            ExprKind::Call(call) => catalog.functions(call.name.schema.as_deref(), &call.name.name, path),
            _ => Vec::new(),
        });
        let is_stable = called.filter(|it| catalog.needs_steps(it)).all(|it| it.volatility != Volatility::Volatile);
        if is_stable && !text.statement().locks_rows() && !self.host.routing(query).await?.may_write {
            let (txn, client) = self.host.parts();
            crate::copy::unless_gone(client, txn.keep_one_snapshot(&query.sql, &query.arguments.types)).await?;
        }
        Ok(())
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
