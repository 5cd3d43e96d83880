//! Whether Postgres would make a statement's calls as often as the router does, and at the same time.

use super::calls::{Calls, varies};
use super::items::refers_to_rows;
use crate::routine::BoundSql;
use crate::routine::machine::Machine;
use shardwire_base::error::{Error, Result};
use shardwire_catalog::phrases::Phrases;
use shardwire_sql::parse::{Count, Expr, ExprKind, From};

/// The volatile routines of a query whose rows are fetched bit by bit. Postgres calls them only as rows are fetched, but
/// the router makes all calls at once.
pub struct VolatileCalls {
    title: String,
    /// Postgres too makes them all for the first row.
    pub are_for_first_row: bool,
    pub have_effects: bool,
    pub reads_tables: bool,
}

impl VolatileCalls {
    pub fn refusal(&self, reader: &str) -> Error {
        Error::refused(
            format!("volatile function {} needs several shards, and would run ahead of {reader}", self.title),
            "Declare it STABLE if it only reads and need not see later changes. Or call it once the row is fetched.",
        )
    }
}

impl Calls {
    /// Refuses the calls that would be made in another way than in Postgres.
    pub fn check_exact(&self) -> Result<()> {
        if let Some(obstacle) = self.sites.iter().find_map(|site| site.obstacle.as_ref()) {
            return Err(obstacle.clone());
        }
        let statement = self.statement();
        let is_tested = |expr: &&Expr| statement.is_word(statement.skip(expr.span.end, "not"), "between");
        let mut tested = self.root().exprs().filter(is_tested).flat_map(|expr| self.within(expr.span));
        tested.find(|site| !site.is_repeatable).map_or(Ok(()), |site| {
            let title = &site.definition().title;
            let message = format!("function {title} needs several shards, and BETWEEN would call it twice");
            Err(Error::refused(message, "Write the two comparisons, or call it once in a subquery."))
        })
    }
}

impl Machine<'_> {
    /// `None` if it has none that need steps.
    pub async fn volatile_calls(&mut self, query: &BoundSql) -> Result<Option<VolatileCalls>> {
        let Some(calls) = Box::pin(self.read_calls(query)).await? else { return Ok(None) };
        let volatile: Vec<_> = calls.sites.iter().filter(|site| site.definition().is_volatile).collect();
        let (select, txn) = (calls.tree.select(), &*self.txn());
        let functions = calls.root().sources().flat_map(|from| match from {
            From::Functions { calls, .. } => &calls[..],
            _ => &[],
        });
        let constant: Vec<_> = functions.filter(|call| !refers_to_rows(call, txn)).collect();
        let has_no_rows = calls.root().sources().next().is_none() && select.is_some();
        let is_early = |span| has_no_rows || constant.iter().any(|call| call.span.contains(span));
        Ok(volatile.first().map(|first| VolatileCalls {
            title: first.definition().title.clone(),
            are_for_first_row: volatile.iter().all(|site| is_early(site.span)),
            have_effects: volatile.iter().any(|site| !site.is_repeatable),
            reads_tables: calls.root().tables().next().is_some(),
        }))
    }

    /// Whether a `LIMIT` of 0 or a constant condition keeps the query from reading any row, as when a tool asks only for
    /// its columns.
    pub(super) async fn reads_no_row(&mut self, calls: &Calls) -> Result<bool> {
        let (statement, txn) = (calls.statement(), &*self.txn());
        let is_constant = |expr: &&Expr| {
            let is_open = |part: &Expr| matches!(part.kind, ExprKind::Subquery(..)) || varies(part, txn);
            !calls.has_any(expr.span) && !refers_to_rows(expr, txn) && !expr.any(&is_open)
        };
        let filter = calls.tree.select().into_iter().flat_map(|select| &select.filter).flat_map(Expr::conjuncts);
        let conditions: Vec<_> = filter.filter(is_constant).map(|expr| statement.slice(expr.span.range())).collect();
        let limit = if let Some(Count::Of(count)) = &calls.tree.limit.count { Some(count) } else { None };
        let limit = limit.filter(is_constant).map(|count| statement.slice(count.span.range()));
        let limit = limit.filter(|count| !count.parse::<u64>().is_ok_and(|count| count > 0));
        if calls.root().changes().next().is_some() || conditions.is_empty() && limit.is_none() {
            return Ok(false);
        }
        let condition = conditions.into_iter().chain(["true"]).map(|it| format!("({it})")).collect::<Vec<_>>();
        let sql = format!("SELECT 1 WHERE {} LIMIT {}", condition.join(" AND "), limit.unwrap_or("ALL"));
        Ok(self.run_as_it_is(&calls.arguments.with(sql), 0).await?.rows.is_empty())
    }
}
