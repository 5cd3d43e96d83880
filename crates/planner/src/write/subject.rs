//! One data change with all that is known of it, and the parts of an `INSERT` that its tree does not spell out.

use super::text::Parsed;
use crate::bind::Analysis;
use shardwire_catalog::{Relation, WriteCommand};
use shardwire_sql::parse::{Action, Body, Change, Expr, ExprKind, From, Query, Span};

pub struct Subject<'s, 'a> {
    pub parsed: &'s Parsed,
    pub change: &'s Change,
    pub analysis: &'s Analysis<'a>,
    /// A table or a view.
    pub target: &'a Relation,
}

impl<'s> Subject<'s, '_> {
    pub fn source(&self) -> Option<&'s Query> {
        match &self.change.action {
            Action::Insert { source, .. } => source.as_ref(),
            _ => None,
        }
    }

    pub fn source_span(&self) -> Span {
        self.source().map_or_else(
            || {
                let statement = self.parsed.statement();
                let at = (self.change.target.span.end..self.parsed.end()).find(|&at| statement.is_word(at, "default"));
                at.map_or(Span::default(), |at| Span::new(at, at + 2))
            },
            |source| source.span,
        )
    }

    /// The source as a query of its own.
    pub fn source_sql(&self) -> String {
        let (with, source) = (self.parsed.with(), self.parsed.text(self.source_span()));
        match self.source().and_then(|source| source.with.as_ref()) {
            Some(_) if !with.is_empty() => format!("{with} SELECT * FROM ({source}) AS given"),
            _ => format!("{with} {source}"),
        }
    }

    /// The rows of a plain `VALUES`, in which each item is one column's.
    pub fn rows(&self) -> Option<&'s [Vec<Expr>]> {
        let source = self
            .source()
            .filter(|source| source.with.is_none() && source.order.is_empty() && !source.limit.is_set())?;
        let expands = |item: &Expr| matches!(item.kind, ExprKind::Star(..) | ExprKind::Field(None));
        match &source.body {
            Body::Values(rows) if !rows.iter().flatten().any(expands) => Some(rows),
            _ => None,
        }
    }

    /// The names of the columns that the source's values go to, and maybe more after them.
    pub fn inserted(&self) -> impl Iterator<Item = &str> {
        let listed = match &self.change.action {
            Action::Insert { columns, .. } => &columns[..],
            _ => &[],
        };
        let all = self.target.columns.iter().map(|column| &column.name).filter(|_| listed.is_empty());
        listed.iter().chain(all).map(String::as_str)
    }

    /// Whether any shard can evaluate this part of the text by itself.
    pub fn is_self_contained(&self, span: Span) -> bool {
        let footprint = self.analysis.footprint(span);
        let needs_home = self.analysis.home.iter().any(|at| span.range().contains(at));
        footprint.scans.is_empty() && !needs_home && self.analysis.notes.cte_uses_in(span).is_empty()
    }

    /// Whether the client can see the order in which the source gives its rows.
    pub fn returns_in_order(&self) -> bool {
        !self.change.returning.is_empty() && self.source().is_some_and(|source| !source.order.is_empty())
    }

    /// Whether it joins a volatile function that Postgres would call once for all rows.
    pub fn joins_volatile_call(&self) -> bool {
        let notes = &self.analysis.notes;
        let mut pending: Vec<&From> = match &self.change.action {
            Action::Update { from: list, .. } | Action::Delete { using: list, .. } => list.iter().collect(),
            Action::Merge { source, .. } => vec![source],
            Action::Insert { .. } => Vec::new(),
        };
        let is_drawn_once = |call: &Expr| !notes.is_repeatable(call.span) && notes.uses_in(call.span).is_empty();
        while let Some(from) = pending.pop() {
            match from {
                From::Functions { calls, .. } if calls.iter().any(is_drawn_once) => return true,
                From::Join(join) => pending.extend([&join.left, &join.right]),
                _ => {}
            }
        }
        false
    }

    pub fn has_conflict_clause(&self) -> bool {
        self.parsed.statement().is_word(self.source_span().end, "on")
    }

    pub fn may_skip_rows(&self) -> bool {
        self.has_conflict_clause() || self.target.has_triggers(WriteCommand::Insert)
    }
}
