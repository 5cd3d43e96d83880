//! Answers first the subqueries that keep shards from working alone, and sends their rows to every shard as arrays.
//! The statement around them can then often be merged or split like any other.

use foldhash::HashMap;

use super::text::Text;
use super::walk::{self, Part};
use super::{Planner, Read};
use crate::Transport;
use crate::bind::{Spread, Stage, constant_token};
use crate::splice::Edits;
use crate::transport::{holds, lacks_equality};
use shardwire_base::error::Result;
use shardwire_base::type_oid;
use shardwire_base::wire::Column;
use shardwire_catalog::{Collation, Type, TypeKind};
use shardwire_sql::parse::{Body, Cte, ExprKind, Query, Span, Sublink};
use shardwire_sql::quote;

/// Subqueries that still wait after these passes stay in the statement, which is then finished on one shard.
const MOST_PASSES: usize = 8;

/// A subquery that is answered first, and whose rows every shard then gets.
#[derive(Debug)]
pub struct Subquery {
    pub read: Read,
    pub transport: Transport,
    /// How many of the statement's parameters it takes: the client's, the clock's and those of earlier passes.
    pub parameters: usize,
}

impl<'a> Planner<'a, '_> {
    /// Returns the statement that is left.
    ///
    /// A subquery that reads a CTE is planned with a copy of that CTE. If the CTE has subqueries to answer first, each
    /// copy would answer them again. So it waits for a later pass, in which the CTE reads their arrays.
    pub fn hoist_subqueries(&mut self, mut text: Text<'a>, hoisted: &mut Vec<Subquery>) -> Result<Text<'a>> {
        for pass in 0..MOST_PASSES {
            let (mut edits, own_types, open) = (Edits::default(), self.types.clone(), self.probes.open());
            let limits = if pass == 0 { self.hoist_limits(&text, &mut edits, hoisted)? } else { Vec::new() };
            let candidates = useful_candidates(&text, &limits)?;
            let ready: Vec<_> = candidates.iter().filter(|(query, _)| !waits(&text, query, &candidates)).collect();
            let is_last = ready.len() == candidates.len();
            let mut known = HashMap::<String, String>::default();
            for &(query, sublink) in ready {
                let sql = self.nested(&own_types).needed_rows(&text, sublink, query);
                let Some((sql, _)) = sql.and_then(|sql| text.detach(query.span, sql)) else { continue };
                // The statement is nothing but this subquery under its CTEs.
                if sql == text.statement().sql() {
                    continue;
                }
                // An expression in `GROUP BY` must still equal its twin in the select list.
                let twin = known.get(&sql).filter(|_| text.analysis.notes.is_repeatable(query.span)).cloned();
                let rows = if twin.is_some() { twin } else { self.hoist(&text, query, &sql, &own_types, hoisted)? };
                if let Some(rows) = rows {
                    edits.replace(query.span, &rows);
                    known.insert(sql, rows);
                }
            }
            self.probes.await_answers(open)?;
            if edits.is_empty() {
                break;
            }
            text = self.text(&edits.apply(&text.statement()))?;
            if is_last {
                break;
            }
        }
        Ok(text)
    }

    /// Computes `LIMIT` and `OFFSET` first where shards would otherwise return, or lock, more rows than those allow.
    /// Returns the expressions that are gone.
    fn hoist_limits(&mut self, text: &Text, edits: &mut Edits, hoisted: &mut Vec<Subquery>) -> Result<Vec<Span>> {
        let (query, own_types, mut gone) = (&text.query, self.types.clone(), Vec::new());
        for expr in query.limit.exprs() {
            let is_computed = constant_token(expr).is_none() && !matches!(expr.kind, ExprKind::Null);
            let has_subquery = expr.any(&|inner| matches!(inner.kind, ExprKind::Subquery(..)));
            let sql = format!("SELECT ({})::pg_catalog.int8", text.slice(expr.span));
            let is_chosen = has_subquery || (is_computed && !query.locks.is_empty());
            let Some((sql, _)) = text.detach(expr.span, sql).filter(|_| is_chosen) else { continue };
            let read = self.nested(&own_types).read(&sql)?;
            let transport =
                Transport::new(&[Column { type_oid: type_oid::INT8, ..Column::text("") }], self.context.catalog)?;
            self.types.extend(transport.array_types());
            hoisted.push(Subquery { read, transport, parameters: own_types.len() });
            edits.replace(expr.span, format!("(${}[1])", self.types.len()));
            gone.push(expr.span);
        }
        Ok(gone)
    }

    /// A query for as much of a subquery's rows as its expression can tell apart. `None` until it is described.
    pub fn needed_rows(&mut self, text: &Text, sublink: Sublink, query: &Query) -> Option<String> {
        let sql = text.slice(query.span);
        Some(match sublink {
            Sublink::Exists => format!("SELECT true FROM ({sql}) AS part LIMIT 1"),
            Sublink::In if self.has_plain_equality(text, query)? => format!("SELECT DISTINCT * FROM ({sql}) AS part"),
            _ => sql.to_owned(),
        })
    }

    /// Whether rows that are equal among themselves are equal to whatever they meet. Two `citext`s may differ as text.
    fn has_plain_equality(&mut self, text: &Text, query: &Query) -> Option<bool> {
        let (catalog, statement) = (self.context.catalog, text.statement());
        let is_deterministic = |oid| catalog.collation(oid).is_some_and(|collation| collation.is_deterministic);
        let mut vars = text.analysis.notes.uses_in(query.span).iter().filter_map(|used| used.var);
        let is_bytewise = vars.all(|var| text.analysis.graph.typing(var).collation.is_none_or(is_deterministic))
            && !query.span.range().any(|at| statement.is_word(at, "collate"));
        let is_extension = |inner: &Type| inner.kind == TypeKind::Base && !inner.is_built_in();
        let is_plain = |column: &Column| {
            !lacks_equality(column.type_oid, catalog)
                && catalog.type_by_oid(column.type_oid).is_some_and(|found| !holds(found, catalog, &is_extension))
        };
        let columns = self.describe(&text.detach(query.span, text.slice(query.span).into())?.0)?;
        Some(is_bytewise && columns.iter().all(is_plain))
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
        let mut inner = self.nested(own_types);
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
        hoisted.push(Subquery { read: read?, transport, parameters: own_types.len() });
        // Outside its own query, a `COLLATE` clause is as weak as a column's collation.
        let is_collated = suffixes.iter().any(|suffix| suffix.starts_with("COLLATE"));
        Ok(Some(if is_collated { format!("SELECT * FROM ({rows}) AS part") } else { rows }))
    }
}

/// The candidates outside `limits`, or none if the shards would gain nothing from them.
fn useful_candidates<'q>(text: &'q Text, limits: &[Span]) -> Result<Vec<(&'q Query, Sublink)>> {
    let mut candidates = candidates(text);
    candidates.retain(|(query, _)| !limits.iter().any(|limit| limit.contains(query.span)));
    let scans_in = |span| text.analysis.scans_in(span).len();
    let inside: usize =
        candidates.iter().map(|(query, _)| query.span).chain(limits.iter().copied()).map(scans_in).sum();
    // With no table left for the shards, finishing does as well, but only a read of its own locks no more rows than
    // it returns.
    let is_useless = scans_in(text.whole()) == inside && text.analysis.notes.locking.is_empty();
    if is_useless || text.note(&text.query)?.split_through >= Stage::Subqueries {
        candidates.clear();
    }
    Ok(candidates)
}

/// Whether the query reads a CTE that holds a candidate. In a recursive list, that may be the query itself.
fn waits(text: &Text, query: &Query, candidates: &[(&Query, Sublink)]) -> bool {
    let holds_candidate =
        |(definition, _): &(Span, bool)| candidates.iter().any(|(other, _)| definition.contains(other.span));
    text.outer_ctes(query.span).is_some_and(|ctes| ctes.iter().any(holds_candidate))
}

/// Whether Postgres never runs this CTE.
fn is_unread(text: &Text, cte: &Cte) -> bool {
    let notes = &text.analysis.notes;
    let is_recursive = !notes.ctes.iter().any(|note| note.definition == cte.span);
    !is_recursive && !matches!(cte.query.body, Body::Change(_)) && notes.references(cte.span).is_empty()
}

/// The outermost subqueries that are worth answering first, each with the way that its rows are read.
fn candidates<'q>(text: &'q Text) -> Vec<(&'q Query, Sublink)> {
    let (notes, mut found) = (&text.analysis.notes, Vec::new());
    walk::descend(&text.query, &mut |part| {
        let Some(query) = part.query() else { return false };
        let is_chosen = match part {
            Part::Sublink(..) => notes.loose_subqueries.contains(&query.span),
            Part::Cte(cte) if is_unread(text, cte) => return false,
            Part::Cte(cte) => has_few_rows(text, query) && !notes.references(cte.span).is_empty(),
            // A `FOR UPDATE` around it would have to lock its rows.
            Part::Derived(_) => {
                has_few_rows(text, query) && notes.locking.iter().all(|at| query.span.range().contains(at))
            }
            _ => false,
        };
        match part {
            _ if !is_chosen => {}
            Part::Sublink(sublink, _) if !query.limit.is_set() => found.push((query, sublink)),
            _ => found.push((query, Sublink::Array)),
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
