//! The collations of the columns that a `WITH` query hands to later ones, which its rows do not carry by themselves.

use super::Planner;
use super::text::Parsed;
use crate::bind::Analysis;
use shardwire_base::error::{Error, Result};
use shardwire_catalog::{Collation, Oid};
use shardwire_sql::parse::{Body, Cte, ExprKind, Span};
use shardwire_sql::quote;

/// The names of the statement's columns that have a collation of their own.
pub(super) struct Collated(Vec<String>);

impl Collated {
    pub fn of(analysis: &Analysis) -> Self {
        let columns = analysis.notes.tables.values().flat_map(|note| &note.relation.columns);
        Self(columns.filter(|column| is_own(column.collation)).map(|column| column.name.clone()).collect())
    }

    fn is_named_in(&self, parsed: &Parsed, span: Span) -> bool {
        let statement = parsed.statement();
        let is_collated = |at| statement.name(at).is_some_and(|name| self.0.iter().any(|known| *known == name));
        span.range().any(|at| statement.is_word(at, "collate") || is_collated(at))
    }
}

fn is_own(collation: Option<Oid>) -> bool {
    collation.is_some_and(|oid| oid != Collation::DEFAULT_OID)
}

impl Planner<'_, '_> {
    /// For each column a `COLLATE` clause, or nothing. Postgres tells which table's column each one copies.
    pub(super) fn collations(&mut self, parsed: &Parsed, cte: &Cte, collated: &mut Collated) -> Result<Vec<String>> {
        if collated.0.is_empty() && !collated.is_named_in(parsed, cte.span) {
            return Ok(Vec::new());
        }
        let catalog = self.context.catalog;
        let items = match &cte.query.body {
            Body::Select(select) => &select.items[..],
            Body::Change(change) => &change.returning[..],
            _ => &[],
        };
        let has_star = items.iter().any(|item| matches!(item.expr.kind, ExprKind::Star(..) | ExprKind::Field(None)));
        let sql = format!("{} SELECT * FROM {}", parsed.between(0, cte.span.end), quote::name(&cte.name));
        let mut clauses = Vec::new();
        for (at, column) in self.columns(&sql)?.iter().enumerate() {
            let table = catalog.relation_by_oid(column.table);
            let copied = table.and_then(|table| table.columns.get(table.position_of_number(column.attribute)?));
            let span = items.get(at).filter(|_| !has_star).map_or(cte.query.span, |item| item.expr.span);
            let is_text = catalog.type_by_oid(column.type_oid).is_some_and(|of| of.collation.is_some());
            if copied.is_none() && is_text && collated.is_named_in(parsed, span) {
                return Err(Error::refused(
                    format!("cannot tell the collation of column \"{}\" of WITH query \"{}\"", column.name, cte.name),
                    "Return the table's own column, and compute the value in the query that uses it.",
                ));
            }
            let collation = copied.and_then(|copied| copied.collation).filter(|&oid| is_own(Some(oid)));
            let collation = collation.and_then(|oid| catalog.collation(oid));
            collated.0.extend(collation.map(|_| column.name.clone()));
            clauses.push(collation.map_or(String::new(), |collation| format!("COLLATE {}", collation.sql)));
        }
        Ok(clauses)
    }
}
