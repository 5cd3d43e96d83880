//! A write whose rows come from a query: the router reads them, and hands each to the shard that owns its key.

use std::sync::Arc;

use super::defaults::default_sql;
use super::subject::Subject;
use super::text::{list, numbered};
use super::{Order, Planner, Returning, Scene};
use crate::key_column::KeyColumn;
use crate::key_column::base_type_sql;
use crate::{Outline, Read, Transport};
use shardwire_base::error::Result;
use shardwire_base::placement::KeyType;
use shardwire_base::type_oid;
use shardwire_catalog::TableColumn;
use shardwire_sql::parse::{Action, Expr, ExprKind};

#[derive(Debug)]
pub struct Repartition {
    pub source: Arc<Read>,
    pub transport: Transport,
    pub key: KeyColumn,
    /// Among the columns of the source.
    pub key_position: usize,
    /// Takes the transport's arrays after the write's own parameters.
    pub sql: String,
    pub returning: Returning,
    pub pace: Pace,
    /// It may wait for rows that others have locked.
    pub locks_rows: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    /// Rows do not affect each other, so any number can go in batches.
    Batches,
    /// Postgres must see a shard's rows in one statement, to notice two that change the same row.
    AllAtOnce,
    /// The same, and a shard that gets no row has work too.
    AllAtOnceEverywhere,
}

impl Planner<'_, '_> {
    pub(super) fn repartition(
        &mut self,
        subject: &Subject,
        key: KeyColumn,
        position: usize,
        returning: Returning,
    ) -> Result<Repartition> {
        let (parsed, span) = (subject.parsed, subject.source_span());
        let targets = subject.typed_targets();
        let mut source =
            subject.rows().map_or_else(|| subject.source_sql(), |rows| self.typed_values(subject, rows, &targets));
        let mut columns = self.columns(&source)?;
        let (width, given_key) = (columns.len(), columns.get(position).ok_or_else(|| key.unplaced())?);
        let mut key_position = position;
        if KeyType::from_oid(given_key.type_oid) != Some(key.key_type) {
            source =
                format!("SELECT *, c{}::{} FROM ({source}) AS given ({})", position + 1, key.type_sql, numbered(width));
            (columns, key_position) = (self.columns(&source)?, width);
        }
        let item = |(at, column): (usize, &shardwire_base::wire::Column)| match targets.get(at) {
            _ if at == position => returning.marked(&key, &format!("c{}", key_position + 1), "position"),
            // By itself the query reads an untyped constant as text, and not as its column's type.
            Some(Some(target)) if column.type_oid == type_oid::TEXT => {
                format!("c{}::{}", at + 1, base_type_sql(target, self.context.catalog))
            }
            _ => format!("c{}", at + 1),
        };
        let items = list(columns.iter().take(width).enumerate().map(item));
        let transport = Transport::with_casts(&columns, self.context.catalog)?;
        let mut rows = format!("({}) AS dealt", transport.select(self.types.len() + 1));
        if returning.order == Order::Marked {
            rows = format!("(SELECT *, pg_catalog.row_number() OVER () AS position FROM {rows}) AS dealt");
        }
        let (head, tail) =
            (parsed.between(parsed.query.body_span.start, span.start), parsed.between(span.end, parsed.end()));
        let sql = format!("{head} SELECT {items} FROM {rows} {tail}{}", returning.sql(subject.change));
        let updates = matches!(subject.change.action, Action::Insert { upsert: Some(_), .. });
        let pace = if updates { Pace::AllAtOnce } else { Pace::Batches };
        Ok(Repartition {
            source: self.read(&transport.source(&source))?,
            transport,
            key,
            key_position,
            sql,
            returning,
            pace,
            locks_rows: subject.has_conflict_clause(),
        })
    }

    /// By itself `VALUES` gives a column one type for all its rows; in an insert each item has its column's.
    fn typed_values(&self, subject: &Subject, rows: &[Vec<Expr>], targets: &[Option<&TableColumn>]) -> String {
        let item = |(at, item): (usize, &Expr)| match (targets.get(at).copied().flatten(), &item.kind) {
            (Some(target), ExprKind::Default) => {
                format!("{}::{}", default_sql(target), base_type_sql(target, self.context.catalog))
            }
            (Some(target), _) => {
                format!("({})::{}", subject.parsed.text(item.span), base_type_sql(target, self.context.catalog))
            }
            (None, _) => subject.parsed.text(item.span).to_owned(),
        };
        let rows = rows.iter().map(|row| format!("({})", list(row.iter().enumerate().map(item))));
        format!("{} VALUES {}", subject.parsed.with(), list(rows))
    }
}

impl<'a> Subject<'_, 'a> {
    /// The column whose type each inserted value takes; none for an element or a field of a column.
    fn typed_targets(&self) -> Vec<Option<&'a TableColumn>> {
        let statement = self.parsed.statement();
        let is_part = |name: &str| {
            let mut list = self.change.target.span.end..self.source_span().start;
            list.any(|at| {
                matches!(statement.spelling(at + 1), "[" | ".") && statement.name(at).as_deref() == Some(name)
            })
        };
        let column = |name| self.target.columns.iter().find(|column| column.name == name).filter(|_| !is_part(name));
        self.inserted().map(column).collect()
    }
}

impl Repartition {
    pub(super) fn outline(&self, scene: &Scene) -> Outline {
        Outline::new(format!("Send rows to {} by {}", self.key.table, self.key.name))
            .detail("SQL", &self.sql)
            .child(scene.read(&self.source))
    }
}
