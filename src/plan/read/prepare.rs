//! Rewrites that come before planning, each of which leaves a statement with the same answer that is easier to plan.

use foldhash::HashMap;

use super::text::Text;
use super::walk::{self, Part};
use super::{Planner, Read};
use crate::catalog::{Collation, RelationKind};
use crate::error::{Error, Result};
use crate::plan::bind::{Stage, too_complex};
use crate::plan::splice::Edits;
use crate::plan::{Transport, clock};
use crate::sql::parse::{Query, Span, Sublink};
use crate::sql::quote;
use crate::wire::Column;

/// Bounds what views may expand to.
const LONGEST_EXPANSION: usize = 4 << 20;

/// What runs before a statement, and gives it parameters after the client's: the clock's, then each subquery's.
#[derive(Debug, Default)]
pub struct Prelude {
    pub reads_clock: bool,
    /// Statements that only check the client's rights on a view.
    pub checks: Vec<String>,
    pub subqueries: Vec<Subquery>,
}

/// A subquery that is answered first, and whose rows every shard then gets.
#[derive(Debug)]
pub struct Subquery {
    pub read: Read,
    pub transport: Transport,
}

impl<'a> Planner<'a, '_> {
    pub fn prepare(&mut self, mut text: Text<'a>) -> Result<(Text<'a>, Prelude)> {
        let mut prelude = Prelude::default();
        while let Some(sql) = expand_views(&text, &mut prelude.checks)? {
            text = self.text(&sql)?;
        }
        if let Some(sql) = clock::pin(&text.statement(), self.types.len() + 1).filter(|_| !self.has_clock) {
            (prelude.reads_clock, self.has_clock) = (true, true);
            self.types.extend(clock::TYPES);
            text = self.text(&sql)?;
        }
        if let Some(sql) = self.hoist_subqueries(&text, &mut prelude.subqueries)? {
            text = self.text(&sql)?;
        }
        Ok((text, prelude))
    }

    /// Replaces the subqueries of expressions that keep shards from working alone by their rows.
    fn hoist_subqueries(&mut self, text: &Text, hoisted: &mut Vec<Subquery>) -> Result<Option<String>> {
        let top = text.note(&text.query)?;
        let mut candidates = Vec::new();
        walk::descend(&text.query, &mut |part| match part {
            Part::Sublink(link, query) if text.analysis.notes.loose_subqueries.contains(&query.span) => {
                candidates.push((link, query));
                false
            }
            _ => true,
        });
        let scans_in = |span| text.analysis.scans_in(span).len();
        let inside: usize = candidates.iter().map(|(_, query)| scans_in(query.span)).sum();
        if top.split_through >= Stage::Subqueries || scans_in(text.whole()) == inside {
            return Ok(None);
        }
        let (mut edits, mut known) = (Edits::default(), HashMap::<String, String>::default());
        let own_types = self.types.clone();
        for (link, query) in candidates {
            let Some((sql, _)) = text.detach(query.span, needed_rows(link, text.slice(query.span))) else { continue };
            // An expression in `GROUP BY` must still equal its twin in the select list.
            let twin = known.get(&sql).filter(|_| text.analysis.notes.is_repeatable(query.span)).cloned();
            let rows = if twin.is_some() { twin } else { self.hoist(text, query, &sql, &own_types, hoisted)? };
            if let Some(rows) = rows {
                edits.replace(query.span, &rows);
                known.insert(sql, rows);
            }
        }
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
        let mut inner = Planner { types: own_types.to_vec(), probes: self.probes, ..*self };
        let (columns, read) = (inner.describe(sql), inner.read(sql));
        let (Some(columns), catalog) = (columns, self.context.catalog) else { return Ok(None) };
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

/// Puts in place the definitions of the views that shards cannot compute alone. `None` if there is none.
fn expand_views(text: &Text, checks: &mut Vec<String>) -> Result<Option<String>> {
    let (mut edits, mut tables) = (Edits::default(), Vec::new());
    walk::descend(&text.query, &mut |part| {
        tables.extend(if let Part::Table(table) = part { Some(table) } else { None });
        true
    });
    let mut length = text.statement().text.len();
    for table in tables {
        let at = table.name_span.start;
        let Some(note) = text.analysis.notes.tables.get(&at) else { continue };
        let RelationKind::View { definition, security_invoker, .. } = &note.relation.kind else { continue };
        let scans = text.analysis.scans_in(Span::new(at, at + 1));
        if scans.is_empty() || note.spread.is_split() {
            continue;
        }
        if !security_invoker && note.has_row_security {
            return Err(Error::refused(
                format!("view \"{}\" combines shards' rows of a table with row security", note.relation.name),
                "Create the view WITH (security_invoker), or give the shard key in the query.",
            ));
        }
        length += definition.len();
        if length > LONGEST_EXPANSION {
            return Err(too_complex());
        }
        let check = format!(
            "SELECT FROM {}.{} WHERE false",
            quote::name(&note.relation.schema),
            quote::name(&note.relation.name)
        );
        if !checks.contains(&check) {
            checks.push(check);
        }
        text.replace_table(table, note, definition.trim(), &mut edits);
    }
    Ok((!edits.is_empty()).then(|| edits.apply(&text.statement())))
}
