//! Answers first the subqueries that keep shards from working alone, and sends their rows to every shard as arrays.
//! The statement around them can then often be merged or split like any other.

use foldhash::HashMap;

use super::text::Text;
use super::walk::{self, Part};
use super::{Planner, Read};
use crate::catalog::Collation;
use crate::error::Result;
use crate::plan::Transport;
use crate::plan::bind::{Spread, Stage};
use crate::plan::splice::Edits;
use crate::sql::parse::{Body, Query, Sublink};
use crate::sql::quote;
use crate::wire::Column;

/// A subquery that is answered first, and whose rows every shard then gets.
#[derive(Debug)]
pub struct Subquery {
    pub read: Read,
    pub transport: Transport,
}

impl Planner<'_, '_> {
    /// Returns the statement that is left, unless it is the same.
    pub fn hoist_subqueries(&mut self, text: &Text, hoisted: &mut Vec<Subquery>) -> Result<Option<String>> {
        let candidates = candidates(text);
        let scans_in = |span| text.analysis.scans_in(span).len();
        let inside: usize = candidates.iter().map(|(query, _)| scans_in(query.span)).sum();
        // With no table left for the shards, finishing does as well, but only a read of its own locks no more rows
        // than it returns.
        let is_useless = scans_in(text.whole()) == inside && text.analysis.notes.locking.is_empty();
        if is_useless || text.note(&text.query)?.split_through >= Stage::Subqueries {
            return Ok(None);
        }
        let (mut edits, mut known) = (Edits::default(), HashMap::<String, String>::default());
        let (own_types, open) = (self.types.clone(), self.probes.open());
        for (query, sql) in candidates {
            let Some((sql, _)) = text.detach(query.span, sql) else { continue };
            // An expression in `GROUP BY` must still equal its twin in the select list.
            let twin = known.get(&sql).filter(|_| text.analysis.notes.is_repeatable(query.span)).cloned();
            let rows = if twin.is_some() { twin } else { self.hoist(text, query, &sql, &own_types, hoisted)? };
            if let Some(rows) = rows {
                edits.replace(query.span, &rows);
                known.insert(sql, rows);
            }
        }
        self.probes.await_answers(open)?;
        Ok((!edits.is_empty()).then(|| edits.apply(&text.statement())))
    }

    /// Returns the query that stands in for it, unless its rows cannot be carried as they are.
    fn hoist(
        &mut self,
        text: &Text,
        query: &Query,
        sql: &str,
        own_types: &[u32],
        hoisted: &mut Vec<Subquery>,
    ) -> Result<Option<String>> {
        let open = self.probes.open();
        let mut inner = Planner { types: own_types.to_vec(), probes: self.probes, ..*self };
        let (columns, read) = (inner.describe(sql), inner.read(sql));
        let (Some(columns), catalog) = (columns.filter(|_| self.probes.open() == open), self.context.catalog) else {
            return Ok(None);
        };
        let Ok(transport) = Transport::new(&columns, catalog) else { return Ok(None) };
        let fields = &text.note(query)?.fields;
        let suffix = |(at, column): (usize, &Column)| {
            let collation = match catalog.type_by_oid(column.type_oid)?.collation {
                Some(_) => text.collation(fields.at(at), query.span, &self.context)?,
                None => Collation::DEFAULT_OID,
            };
            let clause = match collation {
                Collation::DEFAULT_OID => String::new(),
                other => format!("COLLATE {} ", catalog.collation(other)?.sql),
            };
            Some(format!("{clause}AS {}", quote::name(&column.name)))
        };
        let suffixes: Option<Vec<String>> = columns.iter().enumerate().map(suffix).collect();
        let Some(suffixes) = suffixes.filter(|suffixes| !suffixes.is_empty()) else { return Ok(None) };
        let rows = transport.select_as(self.types.len() + 1, false, |at| suffixes[at].clone());
        self.types.extend(transport.array_types());
        hoisted.push(Subquery { read: read?, transport });
        // Outside its own query, a `COLLATE` clause is as weak as a column's collation.
        let is_collated = suffixes.iter().any(|suffix| suffix.starts_with("COLLATE"));
        Ok(Some(if is_collated { format!("SELECT * FROM ({rows}) AS part") } else { rows }))
    }
}

/// A query for as much of a subquery's rows as its expression can tell apart.
pub fn needed_rows(link: Sublink, sql: &str) -> String {
    match link {
        Sublink::Exists => format!("SELECT true FROM ({sql}) AS part LIMIT 1"),
        Sublink::In => format!("SELECT DISTINCT * FROM ({sql}) AS part"),
        _ => sql.to_owned(),
    }
}

/// The outermost subqueries that are worth answering first, each with a query for the rows that are needed of it.
fn candidates<'q>(text: &'q Text) -> Vec<(&'q Query, String)> {
    let (notes, mut found) = (&text.analysis.notes, Vec::new());
    walk::descend(&text.query, &mut |part| {
        let Some(query) = part.query() else { return false };
        let is_chosen = match part {
            Part::Sublink(..) => notes.loose_subqueries.contains(&query.span),
            Part::Cte(cte) => has_few_rows(text, query) && !notes.references(cte.span).is_empty(),
            // A `FOR UPDATE` around it would have to lock its rows.
            Part::Derived(_) => {
                has_few_rows(text, query) && notes.locking.iter().all(|at| query.span.range().contains(at))
            }
            _ => false,
        };
        match part {
            _ if !is_chosen => {}
            Part::Sublink(link, _) if !query.limit.is_set() => {
                found.push((query, needed_rows(link, text.slice(query.span))))
            }
            _ => found.push((query, text.slice(query.span).to_owned())),
        }
        !is_chosen
    });
    found
}

fn has_few_rows(text: &Text, query: &Query) -> bool {
    let Ok(note) = text.note(query) else { return false };
    let is_one_group = note.is_grouped && matches!(&query.body, Body::Select(select) if select.group.is_none());
    matches!(note.spread, Spread::Apart) && !note.is_correlated && (query.limit.count.is_some() || is_one_group)
}
