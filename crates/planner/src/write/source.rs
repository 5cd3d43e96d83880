//! The source of an `INSERT` as a query that the router reads, and the query that hands its rows to a shard again.

use std::sync::Arc;

use super::defaults::default_sql;
use super::identity::Identity;
use super::subject::Subject;
use super::text::{Parsed, list, numbered};
use super::{Order, Planner, Returning};
use crate::key_column::{KeyColumn, base_type_sql};
use crate::splice::Edits;
use crate::{Read, Transport};
use shardwire_base::error::Result;
use shardwire_base::placement::KeyType;
use shardwire_base::type_oid;
use shardwire_base::wire::Column;
use shardwire_catalog::TableColumn;
use shardwire_sql::parse::{Body, Expr, ExprKind};

#[derive(Debug)]
pub struct SourceRows {
    pub read: Arc<Read>,
    pub transport: Transport,
    /// A `bigint` column that the router fills wherever the query leaves it NULL.
    pub identity: Option<(usize, Identity)>,
}

/// A source with what is needed to insert its rows.
pub(super) struct Source {
    pub rows: SourceRows,
    /// SQL for each inserted value, from the transport's columns.
    pub items: Vec<String>,
    /// The column that holds the key, which may follow the inserted ones.
    pub key_position: usize,
}

impl Planner<'_, '_> {
    pub(super) fn source(&mut self, subject: &Subject) -> Result<Source> {
        let targets = subject.typed_targets();
        let identity = subject.drawn_identity(&targets);
        let mut sql = match (subject.rows(), &identity) {
            (Some(rows), _) => self.typed_values(subject, rows, &targets, identity.as_ref().map(|(at, _)| *at)),
            (None, Some((at, _))) => self.without_identity(subject, *at)?,
            (None, None) if subject.source().is_none() => "SELECT".into(),
            (None, None) => subject.source_sql(),
        };
        let mut columns = self.columns(&sql)?;
        let (width, mut key_position) = (columns.len(), 0);
        if let Some(key) = &subject.key {
            let position = subject.key_position().filter(|&at| at < width);
            let value = match (position, subject.hidden_key) {
                (Some(at), _) => format!("c{}", at + 1),
                (None, Some(hidden)) => default_sql(hidden),
                (None, None) => return Err(key.unplaced()),
            };
            let is_usable = |at: &usize| KeyType::from_oid(columns[*at].type_oid) == Some(key.key_type);
            key_position = position.filter(is_usable).unwrap_or(width);
            if key_position == width {
                sql = with_key(&sql, width, &value, key);
                columns = self.columns(&sql)?;
            }
        }
        let item = |(at, column): (usize, &Column)| match targets.get(at) {
            _ if Some(at) == subject.key_position() => format!("c{}", key_position + 1),
            // By itself the query reads an untyped constant as text, and not as its column's type.
            Some(Some(target)) if column.type_oid == type_oid::TEXT => {
                format!("c{}::{}", at + 1, base_type_sql(target, self.context.catalog))
            }
            _ => format!("c{}", at + 1),
        };
        let items = columns.iter().take(width).enumerate().map(item).collect();
        let transport = self.carry(Transport::with_casts(&columns, self.context.catalog)?);
        let read = self.read(&transport.source(&sql))?;
        Ok(Source { rows: SourceRows { read, transport, identity }, items, key_position })
    }

    /// By itself `VALUES` gives a column one type for all its rows; in an insert each item has its column's.
    fn typed_values(
        &self,
        subject: &Subject,
        rows: &[Vec<Expr>],
        targets: &[Option<&TableColumn>],
        identity: Option<usize>,
    ) -> String {
        let item = |(at, item): (usize, &Expr)| match (targets.get(at).copied().flatten(), &item.kind) {
            _ if Some(at) == identity => UNDRAWN.into(),
            (Some(target), ExprKind::Default) => {
                format!("{}::{}", default_sql(target), base_type_sql(target, self.context.catalog))
            }
            (Some(target), _) => {
                format!("({})::{}", subject.parsed.text(item.span), base_type_sql(target, self.context.catalog))
            }
            (None, _) => subject.parsed.text(item.span).to_owned(),
        };
        let rows = rows.iter().map(|row| format!("({})", list(row.iter().enumerate().map(item))));
        format!("{} VALUES {}", subject.with, list(rows))
    }

    fn without_identity(&self, subject: &Subject, position: usize) -> Result<String> {
        let (mut edits, context) = (Edits::default(), self.context);
        subject.given(position).iter().for_each(|item| edits.replace(item.span, UNDRAWN));
        let parsed = Parsed::new(&edits.apply(&subject.parsed.statement()))?;
        let analysis = parsed.analyze(&context)?;
        let nth = subject.parsed.changes().position(|query| query.span == subject.query.span);
        let query = nth.and_then(|nth| parsed.changes().nth(nth)).unwrap_or(&parsed.query);
        Ok(Subject { with: subject.with, ..Subject::new(&parsed, &analysis, query, &context)? }.source_sql())
    }
}

const UNDRAWN: &str = "NULL::pg_catalog.int8";

fn with_key(sql: &str, width: usize, value: &str, key: &KeyColumn) -> String {
    let names = if width == 0 { String::new() } else { format!("({})", numbered(width)) };
    format!("SELECT *, {value}::{} FROM ({sql}) AS given {names}", key.type_sql)
}

impl Source {
    /// A query for the rows, from the arrays in `$first` and the parameters after it.
    pub fn select(&self, first: usize, returning: &Returning) -> String {
        let mut rows = format!("({}) AS dealt", self.rows.transport.select(first));
        if returning.order == Order::Marked {
            rows = format!("(SELECT *, pg_catalog.row_number() OVER () AS position FROM {rows}) AS dealt");
        }
        let item =
            |(at, item): (usize, &String)| if at == 0 { returning.marked(item, "position") } else { item.clone() };
        format!("SELECT {} FROM {rows}", list(self.items.iter().enumerate().map(item)))
    }
}

impl<'s> Subject<'s> {
    /// Where the key is among the inserted values.
    pub(super) fn key_position(&self) -> Option<usize> {
        let (_, key) = self.source().and(self.target.key())?;
        self.inserted().position(|name| name == key.name)
    }

    /// The column whose type each inserted value takes; none for an element or a field of a column.
    fn typed_targets(&self) -> Vec<Option<&TableColumn>> {
        let is_whole = |column: &&TableColumn| !self.change.clauses.partial_columns.contains(&column.name);
        let column = |name| self.target.columns.iter().find(|column| column.name == name).filter(is_whole);
        self.inserted().map(column).collect()
    }

    /// The expressions for an inserted column that was added after any `*`.
    fn given(&self, position: usize) -> Vec<&'s Expr> {
        match (self.rows(), self.source().map(|source| &source.body)) {
            (Some(rows), _) => rows.iter().filter_map(|row| row.get(position)).collect(),
            (None, Some(Body::Select(select))) => {
                let after = self.inserted().count().saturating_sub(position + 1);
                select.items.iter().rev().nth(after).map(|item| &item.expr).into_iter().collect()
            }
            _ => Vec::new(),
        }
    }

    /// An identity column that every row leaves to its default.
    fn drawn_identity(&self, targets: &[Option<&TableColumn>]) -> Option<(usize, Identity)> {
        targets.iter().enumerate().find_map(|(at, column)| {
            let (identity, given) = (Identity::of(&self.target, (*column)?)?, self.given(at));
            let is_drawn = !given.is_empty() && given.iter().all(|it| self.parsed.text(it.span) == identity.default);
            is_drawn.then_some((at, identity))
        })
    }
}
