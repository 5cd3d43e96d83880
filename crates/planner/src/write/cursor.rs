//! `WHERE CURRENT OF` a cursor over several shards. The cursor's query is given hidden columns, from which the router
//! tells the shard and the `ctid` of the current row.

use super::text::{Parsed, list};
use crate::Context;
use crate::key_column::KeyColumn;
use crate::splice::Edits;
use shardwire_base::placement::Distribution;
use shardwire_catalog::{Oid, RelationKind};
use shardwire_sql::parse::{Body, Distinct, From};
use shardwire_sql::quote;

/// The cursor that a write names, and the table that it writes.
#[derive(Debug)]
pub struct CursorUse {
    pub name: String,
    pub table: Oid,
    pub table_name: String,
}

/// The tables of a cursor's query whose current row can be written.
#[derive(Debug, Default)]
pub struct Updatable {
    /// Each has [`Self::COLUMNS`] hidden columns, in this order.
    pub tables: Vec<UpdatableTable>,
    /// Postgres may know the current row of a table that is not listed.
    pub has_others: bool,
}

#[derive(Debug)]
pub struct UpdatableTable {
    pub oid: Oid,
    pub sql: String,
    /// `None` for an unsharded table.
    pub key: Option<KeyColumn>,
}

impl Updatable {
    /// The key, the name of the partition if the table has any, and the `ctid`.
    pub const COLUMNS: usize = 3;

    /// Also returns the query with the hidden columns, if there are any.
    pub fn of(sql: &str, context: &Context) -> (Self, Option<String>) {
        let mut this = Self::default();
        let Ok(parsed) = Parsed::new(sql) else { return (this, None) };
        let (query, Ok(analysis)) = (&parsed.query, parsed.analyze(context)) else { return (this, None) };
        let Body::Select(select) = &query.body else { return (this, None) };
        let is_grouped = analysis.notes.queries.get(&query.span).is_none_or(|note| note.is_grouped);
        let is_join = matches!(select.from[..], [From::Join(_)] | [_, _, ..]);
        if is_grouped || !matches!(select.distinct, Distinct::No) || is_join && query.locks.is_empty() {
            return (this, None);
        }
        let (mut pending, mut columns) = (select.from.iter().rev().collect::<Vec<_>>(), Vec::new());
        while let Some(from) = pending.pop() {
            let (table, note) = match from {
                From::Join(join) if join.alias.is_none() => {
                    pending.extend([&join.right, &join.left]);
                    continue;
                }
                From::Functions { .. } => continue,
                From::Table(table) => (Some(table), analysis.notes.tables.get(&table.name_span.start)),
                _ => (None, None),
            };
            let is_stored = |kind: &RelationKind| matches!(kind, RelationKind::Table | RelationKind::Temporary);
            let Some((table, note)) = table.zip(note).filter(|(_, note)| {
                is_stored(&note.relation.kind) && note.relation.distribution != Distribution::Reference
            }) else {
                this.has_others = true;
                continue;
            };
            let (relation, name) = (note.relation, note.name(table));
            let mut locked = query.locks.iter().map(|lock| &lock.tables);
            if !query.locks.is_empty() && !locked.any(|tables| tables.is_empty() || tables.iter().any(|it| it == name))
            {
                continue;
            }
            let (own, key) = (quote::name(name), KeyColumn::of(relation, context.catalog));
            let key_name = key.as_ref().and_then(|key| relation.column_position(&key.name));
            let key_name = key_name.and_then(|at| note.column_name(table, crate::bind::Var(note.vars.start.0 + at)));
            columns.extend([
                key_name.map_or("true".into(), |name| format!("{own}.{}", quote::name(name))),
                match relation.children[..] {
                    [] => "NULL::pg_catalog.text".into(),
                    _ => format!("{own}.tableoid::pg_catalog.regclass::pg_catalog.text"),
                },
                format!("{own}.ctid"),
            ]);
            this.tables.push(UpdatableTable { oid: relation.oid, sql: relation.sql(), key });
        }
        let columns = list(columns.iter().enumerate().map(|(at, column)| format!("{column} AS shardwire_{at}")));
        let mut edits = Edits::default();
        // `TABLE name` has no select list to add to.
        if columns.is_empty() || parsed.statement().is_word(query.body_span.start, "table") {
            return (Self { has_others: this.has_others || !columns.is_empty(), tables: Vec::new() }, None);
        }
        edits.insert(select.items_end, if select.items.is_empty() { columns } else { format!(", {columns}") });
        (this, Some(edits.apply(&parsed.statement())))
    }

    /// A query for whether the role may read the hidden columns.
    pub fn is_readable(&self) -> String {
        let each = self
            .tables
            .iter()
            .map(|it| format!("pg_catalog.has_table_privilege({}, 'SELECT')", quote::literal(&it.sql)));
        format!("SELECT {}", each.collect::<Vec<_>>().join(" AND "))
    }
}
