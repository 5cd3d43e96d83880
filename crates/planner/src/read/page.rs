//! Passes a `LIMIT` down to the first item of `FROM`, when each of its rows gives at least one row of the answer. A page
//! of workflows with their parents then moves a page of each, and not two tables.

use super::finish::Finisher;
use super::ordered::pushed_limit;
use super::walk;
use crate::bind::{QueryNote, TableNote, UseKind};
use shardwire_sql::parse::{Body, Distinct, Expr, ExprKind, From, JoinKind, Query, Select, Sort, Table};
use shardwire_sql::quote;

impl Finisher<'_, '_, '_> {
    pub fn note_page(&mut self, query: &Query) -> Option<()> {
        let (text, Body::Select(select)) = (self.text, &query.body) else { return None };
        let (note, limit) = (text.note(query).ok()?, pushed_limit(text, &query.limit));
        let is_window = |expr: &Expr| matches!(&expr.kind, ExprKind::Call(call) if call.over.is_some());
        let mut exprs = walk::select_exprs(select).chain(query.order.iter().map(|sort| &sort.expr));
        let keeps_rows = !note.is_grouped
            && matches!(select.distinct, Distinct::No)
            && !exprs.any(|expr| expr.any(&is_window) || text.analysis.notes.may_return_set(expr.span));
        if limit.is_empty() || query.limit.with_ties || note.is_correlated || !keeps_rows {
            return None;
        }
        let [mut first] = <&[From; 1]>::try_from(&select.from[..]).ok()?.each_ref();
        while let From::Join(join) = first {
            first = (join.kind == JoinKind::Left && join.alias.is_none()).then_some(&join.left)?;
        }
        let (span, clauses) = match first {
            From::Subquery { query: inner, .. } => {
                let is_passed_on = select.filter.is_none() && query.order.is_empty() && !inner.limit.is_set();
                is_passed_on.then_some((inner.span, limit))?
            }
            From::Table(table) => (table.span, self.order_of(table, query, select, note)? + &limit),
            _ => return None,
        };
        self.pages.insert(span, clauses);
        Some(())
    }

    /// The query's `ORDER BY` for the table alone, if no other table has a say in which rows are kept or come first.
    fn order_of(&self, table: &Table, query: &Query, select: &Select, note: &QueryNote) -> Option<String> {
        let known = self.text.analysis.notes.tables.get(&table.name_span.start)?;
        let is_own =
            |condition: &Expr| known.filters.binary_search_by_key(&condition.span.start, |own| own.start).is_ok();
        if note.fields.has_unknown_names() || !select.filter.iter().flat_map(Expr::conjuncts).all(is_own) {
            return None;
        }
        let sort = |sort: &Sort| {
            let value = self.sorted_value(&sort.expr, select, note, table, known)?;
            Some(format!("{value} {}", self.text.slice(sort.options)).trim_end().to_owned())
        };
        let sorts: Vec<String> = query.order.iter().map(sort).collect::<Option<_>>()?;
        Some(if sorts.is_empty() { String::new() } else { format!("ORDER BY {} ", sorts.join(", ")) })
    }

    fn sorted_value(
        &self,
        expr: &Expr,
        select: &Select,
        note: &QueryNote,
        table: &Table,
        known: &TableNote,
    ) -> Option<String> {
        let notes = &self.text.analysis.notes;
        let expr = match notes.output_references.get(&expr.span.start).and_then(|&output| note.origins.get(output)) {
            Some(&(item, var)) => match &select.items.get(item)?.expr {
                Expr { kind: ExprKind::Star(..), .. } => return known.column_name(table, var?).map(quote::name),
                other => other,
            },
            None => expr,
        };
        let uses = notes.uses_in(expr.span);
        let is_own = !uses.is_empty()
            && uses.iter().all(|used| used.kind == UseKind::Value && used.var.is_some_and(|v| known.vars.contains(&v)))
            && notes.is_repeatable(expr.span)
            && !expr.any(&|inner| matches!(inner.kind, ExprKind::Subquery(..)));
        is_own.then(|| self.text.slice(expr.span).to_owned())
    }
}
