//! An `INSERT` that calls a volatile function which reads its table, such as one that gives out the next number.
//!
//! In Postgres each call sees the rows that the statement has stored so far, so here each row has a statement of its own.

use super::calls::Calls;
use super::expression::Draft;
use super::items::{ItemPlan, sees_own_rows};
use super::sources::with_untyped_items;
use crate::routine::BoundSql;
use crate::routine::machine::Machine;
use crate::routine::value::Table;
use shardwire_base::error::Result;
use shardwire_sql::parse::{Action, Body, Query};

impl Calls {
    /// The query of an `INSERT`.
    pub fn inserted(&self) -> Option<&Query> {
        if let Action::Insert { source, .. } = &self.tree.change()?.action { source.as_ref() } else { None }
    }
}

impl Machine<'_> {
    pub(super) fn calls_read_targets(&mut self, calls: &Calls) -> bool {
        self.catalog().may_see_writes(&calls.volatile(), &calls.targets(self.txn()))
    }

    /// `None` for any other statement.
    pub(super) async fn insert_row_by_row(&mut self, calls: &Calls) -> Result<Option<Table>> {
        let is_whole =
            |source: &&Query| calls.within(source.span).len() == calls.sites.len() && calls.tree.with.is_none();
        let Some(source) = calls.inserted().filter(is_whole).filter(|_| self.calls_read_targets(calls)) else {
            return Ok(None);
        };
        let (catalog, mut draft) = (self.catalog(), Draft::new(calls, self.host.state()));
        let mut result = Table::new(calls.columns.clone(), self.txn());
        (result.tag, result.returns_rows) = ("INSERT 0 0".into(), !calls.columns.is_empty());
        if let Body::Values(rows) = &source.body {
            if rows.len() == 1 || source.span != source.body_span {
                return Ok(None);
            }
            self.check_row_by_row(calls, rows.len(), true)?;
            for row in rows {
                draft.clear();
                for expr in row {
                    self.reduce(&mut draft, expr).await?;
                }
                let values: Vec<_> = row.iter().map(|expr| draft.sql(expr.span)).collect();
                draft.replace(source.span, format!("VALUES ({})", values.join(", ")));
                self.add_inserted(&draft.statement(), &mut result).await?;
            }
            return Ok(Some(result));
        }
        let Some(inner) = self.read_calls(&calls.arguments.with(draft.sql(source.span))).await? else {
            return Ok(None);
        };
        let Some(plan) = ItemPlan::of(&inner, self.txn()) else { return Ok(None) };
        let mut inner_draft = Draft::new(&inner, self.host.state());
        let staged = self.stage(&mut inner_draft, &plan).await?;
        self.check_row_by_row(calls, staged.table.rows.len(), false)?;
        inner_draft.writers.extend(calls.targets(self.txn()));
        for row in &staged.table.rows {
            let mut rows = Table::new(inner.columns.clone(), self.txn());
            self.add_rows(&mut inner_draft, &plan, &staged, row, &mut rows).await?;
            draft.clear();
            let sql = with_untyped_items(&mut draft, source, &rows, &catalog)?;
            draft.replace(source.span, sql);
            self.add_inserted(&draft.statement(), &mut result).await?;
        }
        Ok(Some(result))
    }

    /// Refuses what would show that there are several statements: triggers, and subqueries that read the table.
    fn check_row_by_row(&mut self, calls: &Calls, rows: usize, reruns_source: bool) -> Result<()> {
        let (catalog, targets) = (self.catalog(), calls.targets(self.txn()));
        let is_rerun = |span| reruns_source || calls.inserted().is_none_or(|source| !source.span.contains(span));
        let has_triggers = targets.iter().filter_map(|&oid| catalog.relation_by_oid(oid)).any(|it| it.has_own_triggers);
        let reads_target = catalog.may_see_writes(&calls.readers(self.txn(), is_rerun), &targets);
        if rows > 1 && (has_triggers || reads_target) { Err(sees_own_rows()) } else { Ok(()) }
    }

    async fn add_inserted(&mut self, insert: &BoundSql, result: &mut Table) -> Result<()> {
        let inserted = self.run(insert, 0).await?;
        result.tag = format!("INSERT 0 {}", result.row_count() + inserted.row_count());
        inserted.rows.into_iter().try_for_each(|row| result.push(row))
    }
}
