//! Row counts. One shard's Postgres estimates them from its statistics, and the other shards are taken to be like it.

use super::rows::Rows;
use super::{Planner, Site};
use crate::bind::Var;
use crate::read::plan::{Delivery, Extent, Number};
use crate::read::sql::{Sql, sql};
use shardwire_base::error::{Error, Result};

impl Planner<'_, '_> {
    pub(super) fn estimate(&mut self, rows: &mut Rows) -> Result<f64> {
        if let Some(known) = rows.estimate {
            return Ok(known);
        }
        let extent = if let Site::Split { extent, .. } = &rows.site { Some(extent) } else { None };
        let sql = self.with_ctes(&rows.select(Sql::default()))?;
        Ok(*rows.estimate.insert(self.explain(&sql)? * self.shard_count(extent)))
    }

    /// How many different values a column has. Unless it is the key, each shard is taken to have them all.
    pub(super) fn distinct_values(&mut self, rows: &Rows, var: Var) -> Result<f64> {
        let column = self.column(var, &rows.site)?;
        let sql = self.with_ctes(&rows.select(sql!["DISTINCT ", column]))?;
        let shards = if self.keys_of(&rows.site, var).next().is_some() { self.context.map.shard_count() } else { 1 };
        Ok(self.explain(&sql)?.max(1.0) * shards as f64)
    }

    /// Makes sure that the first `count` exchanges have estimates.
    pub(super) fn estimate_exchanges(&mut self, count: usize) -> Result<()> {
        for at in 0..count {
            let source = &self.exchanges[at].source;
            if source.estimated_rows.is_some() {
                continue;
            }
            let (sql, shards) = (source.sql.clone(), self.shard_count(source.extent.as_ref()));
            let limit = match source.merge.as_ref().and_then(|merge| merge.limit) {
                Some(Number::Constant(limit)) => limit as f64,
                _ => f64::INFINITY,
            };
            let role = std::mem::replace(&mut self.role, source.role.clone());
            let rows = self.explain_sample(&sql);
            self.role = role;
            self.exchanges[at].source.estimated_rows = Some((rows? * shards).min(limit));
        }
        Ok(())
    }

    /// By how much one shard's rows are multiplied. A shard takes every key that a statement names for its own.
    pub(super) fn shard_count(&self, extent: Option<&Extent>) -> f64 {
        if extent.is_some_and(|extent| !extent.is_keyed()) { self.context.map.shard_count() as f64 } else { 1.0 }
    }

    /// Whether a shard finds the first row of this query without sorting, as it does with an index.
    pub(super) fn needs_no_sort(&mut self, sql: &Sql) -> Result<bool> {
        let sql = self.sample(sql)?;
        let lines = self.ask(&format!("EXPLAIN {sql}"))?;
        Ok(!lines.iter().flatten().flatten().any(|line| line.contains("Sort Key:")))
    }

    fn explain(&mut self, sql: &Sql) -> Result<f64> {
        self.estimate_exchanges(sql.inputs().max().map_or(0, |last| last + 1))?;
        self.explain_sample(sql)
    }

    fn explain_sample(&mut self, sql: &Sql) -> Result<f64> {
        let lines = self.ask(&format!("EXPLAIN {}", self.print_sample(sql)))?;
        let top = lines.first().and_then(|line| line.first()?.as_deref());
        let rows = top.and_then(|top| top.rsplit_once(" rows=")?.1.split(' ').next()?.parse().ok());
        rows.ok_or_else(|| Error::protocol("a shard's plan has no row count"))
    }

    /// SQL that Postgres can describe and plan, but that is never run.
    pub(super) fn sample(&mut self, sql: &Sql) -> Result<String> {
        let sql = self.with_ctes(sql)?;
        Ok(self.print_sample(&sql))
    }

    /// Each input becomes as many rows of NULLs as one shard would get.
    fn print_sample(&self, sql: &Sql) -> String {
        sql.print("1", |at, _| {
            let exchange = &self.exchanges[at];
            let shards = if exchange.delivery == Delivery::All { 1 } else { self.context.map.shard_count() };
            let rows = (exchange.source.estimated_rows.unwrap_or(1.0) / shards as f64).ceil().min(i32::MAX.into());
            let nulls: Vec<String> = exchange
                .transport
                .element_names()
                .zip(1..)
                .map(|(name, number)| format!("NULL::{name} AS c{number}"))
                .collect();
            // The `OFFSET` keeps Postgres from folding the NULLs into the query around them.
            format!("(SELECT {} FROM pg_catalog.generate_series(1, {rows}) OFFSET 0)", nulls.join(", "))
        })
    }
}
