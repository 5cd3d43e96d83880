//! A statement whose `WITH` clause writes, run one query after the other.
//!
//! In Postgres all of them see the data as it was before the statement. In stages that holds only while no query reads
//! what an earlier one wrote, so any that does is refused.

use super::text::{Parsed, list};
use super::{Anchored, Planner, Returning, Spread, Stage, Step};
use crate::catalog::{Command, Relation, RelationKind};
use crate::error::{Error, Result};
use crate::plan::bind::Analysis;
use crate::plan::{Locality, Transport, clock};
use crate::sql::parse::{Action, Body, Change, Cte, Span};
use crate::sql::quote;
use crate::wire::Column;

impl<'a> Planner<'a, '_> {
    pub(super) fn stages(&mut self, parsed: &Parsed, analysis: &Analysis<'a>) -> Result<(Vec<Stage>, Step)> {
        let query = &parsed.query;
        let Some(with) =
            query.with.as_ref().filter(|with| with.ctes.iter().any(|cte| change_of(&cte.query.body).is_some()))
        else {
            return Ok((Vec::new(), self.change(parsed, analysis)?));
        };
        if let Some(spread) = self.whole(parsed, analysis)? {
            return Ok((Vec::new(), Step::Spread(spread)));
        }
        if with.recursive {
            return Err(Error::refused(
                "WITH RECURSIVE that writes cannot run over several shards",
                "Move the recursive query into a subquery, with a WITH RECURSIVE of its own.",
            ));
        }
        let (mut stages, mut earlier, mut written) = (Vec::new(), Vec::new(), Vec::new());
        for cte in &with.ctes {
            let is_used = analysis
                .notes
                .cte_uses
                .iter()
                .any(|&(_, used)| analysis.notes.ctes.get(used).is_some_and(|note| note.definition == cte.span));
            let change = change_of(&cte.query.body);
            if is_used || change.is_some() {
                check_reads(analysis, cte.query.span, change, &written)?;
                let sql = after(&earlier, parsed, &cte.query, cte.query.span);
                let step = self.step(&sql, change.is_some())?;
                let columns = self.columns(&sql)?;
                let kept = is_used.then(|| self.keep(cte, &columns, &mut earlier)).transpose()?;
                stages.push(Stage { name: cte.name.clone(), step, width: columns.len(), kept });
                written.extend(
                    change
                        .into_iter()
                        .flat_map(|change| tables_in(analysis, change.target.name_span).map(|(_, table)| table)),
                );
            }
        }
        let (rest, change) = (Span::new(with.span.end, parsed.end()), change_of(&query.body));
        check_reads(analysis, rest, change, &written)?;
        let sql = format!("{} {}", with_clause(&earlier), parsed.text(rest));
        Ok((stages, self.step(&sql, change.is_some())?))
    }

    /// The statement as it stands, if each shard can run all of it on its own rows.
    fn whole(&mut self, parsed: &Parsed, analysis: &Analysis) -> Result<Option<Spread>> {
        let has_timed_default =
            analysis.notes.tables.values().any(|table| table.relation.columns.iter().any(super::reads_clock));
        let inserts =
            parsed.query.with.iter().flat_map(|with| &with.ctes).map(|cte| &cte.query.body).chain([&parsed.query.body]);
        let fills_defaults = inserts
            .filter_map(change_of)
            .any(|change| matches!(change.action, Action::Insert { .. } | Action::Merge { .. }));
        if analysis.findings.moves_key || analysis.findings.writes_reference || (fills_defaults && has_timed_default) {
            return Ok(None);
        }
        let pinned = clock::pin(&parsed.statement(), self.first_clock_parameter());
        let sql = pinned.clone().unwrap_or_else(|| parsed.sql().to_owned());
        let Locality { is_local: true, footprint, .. } = Locality::of(&sql, &self.context())? else { return Ok(None) };
        self.uses_clock |= pinned.is_some();
        Ok(Some(Spread { statement: Anchored::Local { sql, footprint }, returning: Returning::default() }))
    }

    fn step(&mut self, sql: &str, writes: bool) -> Result<Step> {
        let parsed = Parsed::new(sql)?;
        if writes {
            return self.change(&parsed, &self.analyze(&parsed)?);
        }
        let pinned = clock::pin(&parsed.statement(), self.first_clock_parameter());
        self.uses_clock |= pinned.is_some();
        self.read(pinned.as_deref().unwrap_or(sql)).map(Step::Read)
    }

    /// Defines a query that has run as the rows that it gave.
    fn keep(&mut self, cte: &Cte, columns: &[Column], earlier: &mut Vec<String>) -> Result<Transport> {
        let transport = Transport::new(columns, self.context.catalog)?;
        let names =
            columns.iter().enumerate().map(|(at, column)| quote::name(cte.columns.get(at).unwrap_or(&column.name)));
        earlier.push(format!(
            "{} ({}) AS ({})",
            quote::name(&cte.name),
            list(names),
            transport.select(self.types.len() + 1)
        ));
        self.types.extend(transport.array_types());
        Ok(transport)
    }
}

fn change_of(body: &Body) -> Option<&Change> {
    match body {
        Body::Change(change) => Some(change),
        _ => None,
    }
}

fn with_clause(definitions: &[String]) -> String {
    if definitions.is_empty() { String::new() } else { format!("WITH {}", definitions.join(", ")) }
}

/// The text of a query that may use the earlier ones, and may have a `WITH` clause of its own.
fn after(earlier: &[String], parsed: &Parsed, query: &crate::sql::parse::Query, span: Span) -> String {
    match (&query.with, &query.body) {
        (Some(own), Body::Change(_)) if !earlier.is_empty() => {
            let keyword = if own.recursive { "WITH RECURSIVE" } else { "WITH" };
            let first = own.ctes.first().map_or(own.span.end, |cte| cte.span.start);
            format!("{keyword} {}, {}", earlier.join(", "), parsed.between(first, query.body_span.end))
        }
        (Some(_), _) if !earlier.is_empty() => {
            format!("{} SELECT * FROM ({}) AS given", with_clause(earlier), parsed.text(span))
        }
        (_, Body::Change(_)) => format!(
            "{} {}",
            with_clause(earlier),
            parsed
                .between(query.with.as_ref().map_or(query.body_span.start, |own| own.span.start), query.body_span.end)
        ),
        _ => format!("{} {}", with_clause(earlier), parsed.text(span)),
    }
}

/// Each table that a part of the text names, or reaches through a view, with the position of the name.
fn tables_in<'s, 'a>(
    analysis: &'s Analysis<'a>,
    span: Span,
) -> impl Iterator<Item = (usize, &'a Relation)> + use<'s, 'a> {
    let named = span.range().filter_map(|at| Some((at, analysis.notes.tables.get(&at)?.relation)));
    named.chain(
        analysis.scans.iter().filter(move |scan| span.range().contains(&scan.at)).map(|scan| (scan.at, scan.relation)),
    )
}

fn check_reads(analysis: &Analysis, span: Span, change: Option<&Change>, written: &[&Relation]) -> Result<()> {
    let inserted = change
        .filter(|change| matches!(change.action, Action::Insert { .. }))
        .map(|change| change.target.name_span.start);
    let mut reads = tables_in(analysis, span).filter(|&(at, _)| Some(at) != inserted);
    match reads.find(|(_, read)| written.iter().any(|table| may_change(table, read))) {
        Some((_, table)) => Err(Error::refused(
            format!(
                "a statement over several shards reads \"{}\" after a WITH query of its own may have changed it",
                table.name
            ),
            "Read the table in a WITH query that comes before those that write.",
        )),
        None => Ok(()),
    }
}

fn may_change(written: &Relation, read: &Relation) -> bool {
    let hides_tables = |relation: &Relation| {
        let tables = relation.on_read.reach.touches();
        matches!(relation.kind, RelationKind::View { .. }) && (tables.reference || tables.unsharded)
    };
    let is_family = |relation: &Relation| !relation.parents.is_empty() || !relation.children.is_empty();
    written.oid == read.oid
        || (is_family(written) && is_family(read) && written.distribution == read.distribution)
        || hides_tables(written)
        || hides_tables(read)
        || Command::ALL.into_iter().any(|command| !written.on_write(command).reach.writes.is_empty())
}
