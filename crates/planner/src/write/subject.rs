//! One data change with all that is known of it.

use std::borrow::Cow;

use super::text::{Parsed, change_of};
use crate::Context;
use crate::bind::{Analysis, TableNote, Var};
use crate::key_column::KeyColumn;
use crate::write_target::Storage;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::Distribution;
use shardwire_base::sqlstate;
use shardwire_catalog::{Relation, TableColumn, WriteCommand};
use shardwire_sql::parse::{Action, Body, Change, Expr, ExprKind, From, Query, Span};

pub struct Subject<'s> {
    pub parsed: &'s Parsed,
    pub analysis: &'s Analysis<'s>,
    /// The whole statement, or a query of its `WITH`.
    pub query: &'s Query,
    pub change: &'s Change,
    /// The `WITH` clause that defines the queries which it can use, or nothing.
    pub with: &'s str,
    pub note: &'s TableNote<'s>,
    /// A table, or a view that is given the key and the defaults of the table under it.
    pub target: Cow<'s, Relation>,
    /// The table that stores the rows, or a view whose triggers do.
    pub table: &'s Relation,
    /// The columns of `table` that a view hides, each as the column whose default it gets.
    pub hidden: Vec<&'s TableColumn>,
    /// The one among them that is the key.
    pub hidden_key: Option<&'s TableColumn>,
    /// Under the name that the target gives it.
    pub key: Option<KeyColumn>,
}

impl<'s> Subject<'s> {
    pub fn new(
        parsed: &'s Parsed,
        analysis: &'s Analysis<'s>,
        query: &'s Query,
        context: &Context<'s>,
    ) -> Result<Self> {
        let change = change_of(query).ok_or_else(|| Error::internal("a query was planned as a write"))?;
        let note = analysis.notes.tables.get(&change.target.name_span.start).ok_or_else(|| {
            Error::new(sqlstate::UNDEFINED_TABLE, format!("relation \"{}\" does not exist", change.target.name.name))
        })?;
        let (with, target, table) = (parsed.with_before(query), Cow::Borrowed(note.relation), note.relation);
        let (hidden, hidden_key, key) = (Vec::new(), None, KeyColumn::of(table, context.catalog));
        let mut this = Self { parsed, analysis, query, change, with, note, target, table, hidden, hidden_key, key };
        if let Some(storage) = Storage::of(table, context.catalog).filter(|storage| storage.table.oid != table.oid) {
            this.key = KeyColumn::of(storage.table, context.catalog);
            this.see_through_view(&storage);
        }
        Ok(this)
    }

    fn see_through_view(&mut self, storage: &Storage<'s>) {
        self.table = storage.table;
        let view = self.target.to_mut();
        for (at, (stored, &filled)) in storage.table.columns.iter().zip(&storage.defaults).enumerate() {
            let shown = storage.shown(at).next().and_then(|position| Some((position, view.columns.get_mut(position)?)));
            let is_key = matches!(storage.table.distribution, Distribution::Sharded { column, .. } if column == at);
            let Some((position, column)) = shown else {
                self.hidden.push(filled);
                self.hidden_key = self.hidden_key.or(is_key.then_some(filled));
                continue;
            };
            *column = TableColumn { name: column.name.clone(), generated: stored.generated, ..filled.clone() };
            if let Some(key) = self.key.as_mut().filter(|_| is_key) {
                key.name.clone_from(&column.name);
                view.distribution = Distribution::Sharded { colo: key.colo, column: position };
            }
        }
    }

    pub fn is_view(&self) -> bool {
        self.target.oid != self.table.oid
    }

    pub fn commands(&self) -> &'static [WriteCommand] {
        match self.change.action {
            Action::Insert { upsert: None, .. } => &[WriteCommand::Insert],
            Action::Insert { .. } => &[WriteCommand::Insert, WriteCommand::Update],
            Action::Update { .. } => &[WriteCommand::Update],
            Action::Delete { .. } => &[WriteCommand::Delete],
            Action::Merge { .. } => &[WriteCommand::Insert, WriteCommand::Update, WriteCommand::Delete],
        }
    }

    pub fn source(&self) -> Option<&'s Query> {
        match &self.change.action {
            Action::Insert { source, .. } => source.as_ref(),
            _ => None,
        }
    }

    pub fn source_span(&self) -> Span {
        self.change.clauses.source
    }

    /// What follows the source of an `INSERT`.
    pub fn tail(&self) -> Span {
        Span::new(self.source_span().end, self.query.body_span.end)
    }

    /// The text of an `INSERT` with another source, and without `WITH`.
    pub fn with_source(&self, source: &str) -> String {
        let head = self.parsed.between(self.query.body_span.start, self.source_span().start);
        format!("{head} {source} {}", self.parsed.text(self.tail()))
    }

    /// The source as a query of its own.
    pub fn source_sql(&self) -> String {
        let mut sql = self.parsed.text(self.source_span()).to_owned();
        let mut has_with = self.source().is_some_and(|source| source.with.is_some());
        let own = self.query.with.as_ref().filter(|_| self.query.span != self.parsed.query.span);
        for with in [own.map_or("", |own| self.parsed.text(own.span)), self.with] {
            sql = match with {
                "" => continue,
                _ if has_with => format!("{with} SELECT * FROM ({sql}) AS given"),
                _ => format!("{with} {sql}"),
            };
            has_with = true;
        }
        sql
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

    /// The target's key, as the statement's expressions refer to it.
    pub fn key_var(&self) -> Option<Var> {
        let (_, key) = self.target.key()?;
        Some(Var(self.note.vars.start.0 + self.target.column_position(&key.name)?))
    }

    pub fn is_key(&self, expr: &Expr) -> bool {
        let ExprKind::Column(_, name) = &expr.kind else { return false };
        self.analysis.notes.columns.get(&name.start).is_some_and(|&var| Some(var) == self.key_var())
    }

    /// Whether it is an `UPDATE` or `DELETE` that finds its rows without reading a column, or an `INSERT` that reads
    /// none. Postgres then asks for no `SELECT` privilege and applies no `SELECT` policy.
    pub fn is_blind(&self) -> bool {
        let notes = &self.analysis.notes;
        let returned = Span::new(self.change.clauses.returning, self.query.body_span.end);
        !matches!(self.change.action, Action::Insert { upsert: Some(_), .. } | Action::Merge { .. })
            && notes.uses_of(&self.note.vars).next().is_none()
            && notes.uses_in(returned).is_empty()
    }

    /// Whether any shard can evaluate this part of the text by itself, given the queries of `WITH`.
    pub fn needs_no_shard(&self, span: Span) -> bool {
        self.analysis.scans_in(span).is_empty() && !self.analysis.home.iter().any(|at| span.range().contains(at))
    }

    /// Whether any shard can evaluate this part of the text by itself.
    pub fn is_self_contained(&self, span: Span) -> bool {
        self.needs_no_shard(span) && self.analysis.notes.cte_uses_in(span).is_empty()
    }

    /// Whether each shard can run it on its own rows.
    pub fn is_local(&self) -> bool {
        self.analysis.notes.queries.get(&self.query.span).is_some_and(|note| note.spread.is_split())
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

    pub fn may_skip_rows(&self) -> bool {
        self.change.clauses.has_conflict_clause || self.table.has_triggers(WriteCommand::Insert)
    }
}
