//! Fetches a whole query's rows from the shards, and leaves only its `DISTINCT`, `ORDER BY` and `LIMIT` to be redone.

use super::finish::{Finisher, Size};
use super::ordered::{Ordered, pushed_limit};
use super::semi_join::Filterable;
use super::walk::Part;
use crate::bind::{QueryNote, Stage, Var};
use shardwire_sql::lexer::Kind;
use shardwire_sql::parse::{Body, Distinct, ExprKind, Query, SetKind, Span, Sublink};
use shardwire_sql::quote;

/// The name of fetched rows in the final statement.
pub const GATHERED: &str = "_gathered";

impl Finisher<'_, '_, '_> {
    /// Returns whether the query was of that kind.
    pub fn reduce(&mut self, role: Part, query: &Query) -> bool {
        let tested = match role {
            Part::Arm(..) if self.has_untyped_items(query) => return false,
            Part::Arm(SetKind::Distinct, _) => Some(Sublink::In),
            Part::Sublink(sublink @ (Sublink::Exists | Sublink::In), _) => Some(sublink),
            _ => None,
        };
        let open = self.planner.probes.open();
        tested.and_then(|sublink| self.reduce_tested(sublink, query)).is_some()
            || (!self.waits(open) && self.reduce_ordered(query).is_some())
    }

    fn has_untyped_items(&self, query: &Query) -> bool {
        let Body::Select(select) = &query.body else { return false };
        select.items.iter().any(|item| match item.expr.kind {
            ExprKind::Value(at) => self.text.statement().kind(at) == Some(Kind::String),
            ExprKind::Null => true,
            _ => false,
        })
    }

    /// For `EXISTS`, `IN` and an arm of `UNION`, neither order nor repeats matter.
    fn reduce_tested(&mut self, sublink: Sublink, query: &Query) -> Option<()> {
        let note = self.text.note(query).ok().filter(|note| note.spread.is_split() && !note.is_correlated)?;
        // `DISTINCT` needs a column.
        if sublink == Sublink::In && note.fields.list.is_empty() && !note.fields.is_open {
            return None;
        }
        let sql = self.planner.needed_rows(self.text, sublink, query)?;
        let (mut draft, _) = self.draft(query.span, sql, Size::Filtered)?;
        if sublink == Sublink::In && !note.fields.is_open {
            draft.provides = note.fields.vars().map(Some).collect();
            draft.filterable = self.filterable(query, note);
        }
        let rows = self.add(draft);
        // The query may be an arm, which must not be a bare `UNION ALL`.
        self.edits.replace(query.span, format!("SELECT * FROM ({rows}) AS {GATHERED}"));
        self.moved(query.span);
        Some(())
    }

    fn reduce_ordered(&mut self, query: &Query) -> Option<()> {
        let text = self.text;
        let (ordered, note) = (Ordered::new(text, query, self.planner)?, text.note(query).ok()?);
        if let (Body::Select(select), Stage::Items) = (&query.body, note.split_through) {
            // Postgres expands a set after `DISTINCT ON`, which could not be redone over the expanded rows.
            let returns_set = select.items.iter().any(|item| text.analysis.notes.may_return_set(item.expr.span));
            if returns_set && matches!(select.distinct, Distinct::On(_)) {
                return None;
            }
        }
        let limit = self.pages.remove(&query.span).unwrap_or_else(|| pushed_limit(text, &query.limit));
        let size = match &query.body {
            _ if !limit.is_empty() => Size::Limited,
            Body::Select(select) if select.filter.is_some() || note.is_grouped => Size::Filtered,
            _ => Size::Whole,
        };
        let (mut draft, columns) = self.draft(ordered.span, ordered.sql(text, &limit), size)?;
        draft.provides = (0..ordered.width).map(|at| note.fields.at(at)).collect();
        draft.filterable = self.filterable(query, note);

        let name = |at: &usize| format!("{GATHERED}._{}", at + 1);
        let names: Vec<String> = (1..=columns.len()).map(|number| format!("_{number}")).collect();
        let mut from = format!("({}) AS {GATHERED}({})", self.add(draft), names.join(", "));
        let distinct = match &query.body {
            Body::Select(select) if note.split_through == Stage::Items => &select.distinct,
            _ => &Distinct::No,
        };
        match distinct {
            Distinct::No => {}
            Distinct::Rows => from = format!("(SELECT DISTINCT * FROM {from}) AS {GATHERED}"),
            Distinct::On(_) => {
                let on = ordered.distinct_on.iter().map(name).collect::<Vec<_>>().join(", ");
                let sorts = query.order.iter().zip(&ordered.sorts).filter(|(_, at)| !ordered.distinct_on.contains(at));
                let sorts: String =
                    sorts.map(|(sort, at)| format!(", {} {}", name(at), text.slice(sort.options))).collect();
                from = format!("(SELECT DISTINCT ON ({on}) * FROM {from} ORDER BY {on}{sorts}) AS {GATHERED}");
            }
        }
        let outputs = columns.iter().take(ordered.width).enumerate();
        let outputs: Vec<String> =
            outputs.map(|(at, column)| format!("{} AS {}", name(&at), quote::name(&column.name))).collect();
        self.replace(query.body_span, format!("SELECT {} FROM {from}", outputs.join(", ")));
        for (sort, at) in query.order.iter().zip(&ordered.sorts) {
            self.replace(sort.expr.span, name(at));
        }
        query.locks.iter().for_each(|lock| self.replace(lock.span, String::new()));
        Some(())
    }

    /// Conditions on a query's outputs can be applied to each shard's rows, unless more is done to those afterwards.
    fn filterable(&self, query: &Query, note: &QueryNote) -> Option<Filterable> {
        if !note.spread.is_split() || note.fields.is_open || !self.text.analysis.notes.is_repeatable(query.span) {
            return None;
        }
        let column = |(at, var): (usize, Var)| (var, format!("_{}", at + 1), note.spread.key(var).map(|key| key.colo));
        let columns: Vec<_> = note.fields.vars().enumerate().map(column).collect();
        let names: Vec<&str> = columns.iter().map(|column| &*column.1).collect();
        Some(Filterable { around: ("SELECT * FROM (", format!(") AS part({}) WHERE", names.join(", "))), columns })
    }

    pub fn replace(&mut self, span: Span, sql: String) {
        self.edits.replace(span, sql);
        self.moved(span);
    }
}
