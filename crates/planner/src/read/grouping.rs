//! Columns that a grouped primary key makes legal. Fetched rows have no primary key, so those join the `GROUP BY`.

use foldhash::HashMap;

use super::finish::Finisher;
use super::text::Text;
use super::walk;
use crate::bind::{QueryNote, Use, UseKind, Var};
use crate::transport::lacks_equality;
use shardwire_sql::parse::{Body, Expr, ExprKind, Query, Select, Span, Table};
use shardwire_sql::quote;

impl Text<'_> {
    /// The expression that an item of `GROUP BY` stands for.
    pub fn grouped_expr<'q>(&self, item: &'q Expr, select: &'q Select, note: &QueryNote) -> Option<&'q Expr> {
        match self.analysis.notes.output_references.get(&item.span.start) {
            Some(&output) => Some(&select.items.get(note.origins.get(output)?.0)?.expr),
            None => Some(item),
        }
    }

    /// The calls of this query's aggregates in an expression, short of subqueries.
    pub fn aggregates<'q>(&self, expr: &'q Expr, note: &QueryNote, found: &mut Vec<&'q Expr>) {
        let is_own =
            |at| self.analysis.notes.aggregates_in(Span::new(at, at + 1)).iter().any(|own| own.1 == note.level);
        match &expr.kind {
            ExprKind::Call(call) if is_own(call.span.start) && call.name.name != "grouping" => found.push(expr),
            _ => expr.children().for_each(|child| self.aggregates(child, note, found)),
        }
    }

    /// The columns that `exprs` use outside aggregates, of the tables whose whole primary key is grouped.
    pub fn dependent_columns<'q>(
        &self,
        select: &'q Select,
        exprs: &[&Expr],
        note: &QueryNote,
    ) -> Vec<(&'q Table, Var)> {
        let notes = &self.analysis.notes;
        let grouped_var = |item: &Expr| match (notes.output_references.get(&item.span.start), &item.kind) {
            (Some(&output), _) => note.origins.get(output)?.1,
            (None, ExprKind::Column(_, name)) => notes.columns.get(&name.start).copied(),
            _ => None,
        };
        let mut grouped: Vec<Var> =
            select.group.iter().flat_map(|group| &group.always).filter_map(grouped_var).collect();
        let common = select.group.iter().flat_map(|group| &group.common_columns);
        grouped.extend(common.filter_map(|at| notes.columns.get(at).copied()));
        let in_sets: Vec<Var> = select.group.iter().flat_map(|group| &group.in_sets).filter_map(grouped_var).collect();
        let mut used: Vec<Var> = Vec::new();
        for expr in exprs {
            let mut aggregates = Vec::new();
            self.aggregates(expr, note, &mut aggregates);
            let outside =
                notes.uses_in(expr.span).iter().filter(|u| !aggregates.iter().any(|call| call.span.contains(u.span)));
            used.extend(
                outside.filter_map(|used| used.var).filter(|var| !grouped.contains(var) && !in_sets.contains(var)),
            );
        }
        used.sort_unstable();
        used.dedup();
        let mut found = Vec::new();
        for table in walk::tables(&select.from) {
            let Some(known) = notes.tables.get(&table.name_span.start) else { continue };
            let key = &known.relation.primary_key;
            if !key.is_empty() && key.iter().all(|column| grouped.contains(&Var(known.vars.start.0 + column))) {
                found.extend(used.iter().filter(|var| known.vars.contains(var)).map(|&var| (table, var)));
            }
        }
        found
    }

    /// Whether `exprs` use the table's row as one value, outside aggregates.
    pub fn groups_row_value(&self, table: &Table, exprs: &[&Expr], note: &QueryNote) -> bool {
        let Some(known) = self.analysis.notes.tables.get(&table.name_span.start) else { return false };
        let mut aggregates = Vec::new();
        exprs.iter().for_each(|expr| self.aggregates(expr, note, &mut aggregates));
        let is_in = |exprs: &[&Expr], span: Span| exprs.iter().any(|expr| expr.span.contains(span));
        self.analysis.notes.row_values_of(table, known).iter().any(|&row| is_in(exprs, row) && !is_in(&aggregates, row))
    }
}

impl Finisher<'_, '_, '_> {
    /// For a query whose tables were replaced one by one.
    pub fn keep_grouping_legal(&mut self, query: &Query) {
        let (Body::Select(select), Ok(note)) = (&query.body, self.text.note(query)) else { return };
        let Some(group) = select.group.as_ref().filter(|_| !self.is_moved[select.items_end.min(query.span.end - 1)])
        else {
            return;
        };
        let exprs: Vec<&Expr> = walk::select_exprs(select).chain(query.order.iter().map(|sort| &sort.expr)).collect();
        let (text, dependent) = (self.text, self.text.dependent_columns(select, &exprs, note));
        for columns in dependent.chunk_by(|a, b| a.0.span == b.0.span) {
            let table = columns[0].0;
            let known = text.analysis.notes.tables.get(&table.name_span.start);
            let Some(known) = known.filter(|_| self.is_moved[table.span.start]) else { continue };
            let relation = quote::name(known.name(table));
            let name = |var| Some(format!("{relation}.{}", quote::name(known.column_name(table, var)?)));
            // A column that cannot be grouped is grouped as text, and read back from that.
            let mut casts = HashMap::default();
            for (var, name) in columns.iter().filter_map(|&(_, var)| Some((var, name(var)?))) {
                let column = &known.relation.columns[var.0 - known.vars.start.0];
                if lacks_equality(column.type_oid, self.planner.context.catalog) {
                    casts.insert(var, format!("({name}::pg_catalog.text::{})", column.type_name));
                    self.edits.insert(group.end, format!(", {name}::pg_catalog.text"));
                } else {
                    self.edits.insert(group.end, format!(", {name}"));
                }
            }
            if text.groups_row_value(table, &exprs, note) {
                self.edits.insert(group.end, format!(", {relation}.*"));
            }
            for expr in exprs.iter().filter(|_| !casts.is_empty()) {
                let uses = text.analysis.notes.uses_in(expr.span);
                let cast = |used: &Use| casts.get(&used.var?).cloned();
                if !matches!(expr.kind, ExprKind::Star(..)) {
                    let values = uses.iter().filter(|used| used.kind == UseKind::Value);
                    values.for_each(|used| cast(used).into_iter().for_each(|sql| self.edits.replace(used.span, sql)));
                } else if let Some(list) =
                    uses.iter().map(|used| cast(used).or_else(|| name(used.var?))).collect::<Option<Vec<_>>>()
                {
                    self.edits.replace(expr.span, list.join(", "));
                }
            }
        }
    }
}
