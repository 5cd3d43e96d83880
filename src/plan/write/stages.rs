//! A statement whose `WITH` clause writes, run one query after the other.
//!
//! In Postgres all of them see the data as it was before the statement. In stages that holds only while no query reads
//! what an earlier one wrote, so any that does is refused.

use foldhash::HashSet;

use super::text::{Parsed, list};
use super::{Anchored, Planner, Returning, Spread, Stage, Step, reads_clock};
use crate::catalog::{Command, Relation, RelationKind, Tables};
use crate::error::{Error, Result};
use crate::placement::Distribution;
use crate::plan::bind::Analysis;
use crate::plan::{Locality, Transport, clock};
use crate::sql::parse::{Action, Body, Change, Cte, Query, Span, With};
use crate::sql::quote;
use crate::wire::Column;

/// Each stage's text defines all the earlier ones.
const MOST_STAGES: usize = 64;

/// What the stages so far may have changed.
#[derive(Default)]
struct Changed<'a> {
    targets: Vec<&'a Relation>,
    /// Through triggers, cascades and views, which do not say which tables.
    unnamed: Tables,
}

impl<'a> Planner<'a, '_> {
    pub(super) fn stages(&mut self, parsed: &Parsed, analysis: &Analysis<'a>) -> Result<(Vec<Stage>, Step)> {
        let writes = |with: &&With| with.ctes.iter().any(|cte| change_of(&cte.query).is_some());
        let Some(with) = parsed.query.with.as_ref().filter(writes) else {
            return Ok((Vec::new(), self.change(parsed, analysis)?));
        };
        if let Some(spread) = self.whole(parsed, with, analysis)? {
            return Ok((Vec::new(), Step::Spread(spread)));
        }
        if with.recursive || with.ctes.len() > MOST_STAGES {
            return Err(Error::refused(
                format!(
                    "a WITH that writes over several shards cannot be RECURSIVE or have over {MOST_STAGES} queries"
                ),
                "Move the queries that only read into subqueries, with a WITH of their own.",
            ));
        }
        let notes = &analysis.notes;
        let used: HashSet<Span> =
            notes.cte_uses.iter().filter_map(|&(_, at)| Some(notes.ctes.get(at)?.definition)).collect();
        let (mut stages, mut earlier, mut changed) = (Vec::new(), Vec::new(), Changed::default());
        for cte in with.ctes.iter().filter(|cte| used.contains(&cte.span) || change_of(&cte.query).is_some()) {
            changed.admit(analysis, cte.query.span, change_of(&cte.query))?;
            let sql = after(&earlier, parsed, &cte.query);
            let step = self.step(&sql)?;
            let columns = self.columns(&sql)?;
            let kept = used.contains(&cte.span).then(|| self.keep(cte, &columns, &mut earlier)).transpose()?;
            stages.push(Stage { name: cte.name.clone(), step, width: columns.len(), kept });
        }
        let rest = Span::new(with.span.end, parsed.end());
        changed.admit(analysis, rest, change_of(&parsed.query))?;
        Ok((stages, self.step(&format!("{} {}", with_clause(&earlier), parsed.text(rest)))?))
    }

    /// The statement as it stands, if each shard can run all of it on its own rows.
    fn whole(&mut self, parsed: &Parsed, with: &With, analysis: &Analysis) -> Result<Option<Spread>> {
        let mut changes = with.ctes.iter().map(|cte| &cte.query).chain([&parsed.query]).filter_map(change_of);
        let has_timed_default = |change: &Change| {
            let mut tables = tables_in(analysis, change.target.name_span);
            !matches!(change.action, Action::Delete { .. })
                && tables.any(|(_, table)| table.columns.iter().any(reads_clock))
        };
        let statement = parsed.statement();
        let inserts_or_resets =
            (0..parsed.end()).any(|at| statement.is_word(at, "insert") || statement.is_word(at, "default"));
        let findings = &analysis.findings;
        if findings.moves_key || findings.writes_reference || (inserts_or_resets && changes.any(has_timed_default)) {
            return Ok(None);
        }
        let pinned = clock::pin(&statement, self.first_clock_parameter());
        let sql = pinned.clone().unwrap_or_else(|| parsed.sql().to_owned());
        let Locality { is_local: true, footprint, .. } = Locality::of(&sql, &self.context())? else { return Ok(None) };
        self.uses_clock |= pinned.is_some();
        Ok(Some(Spread { statement: Anchored::Local { sql, footprint }, returning: Returning::default() }))
    }

    fn step(&mut self, sql: &str) -> Result<Step> {
        let parsed = Parsed::new(sql)?;
        if change_of(&parsed.query).is_some() {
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
        let rows = transport.select(self.types.len() + 1);
        earlier.push(format!("{} ({}) AS ({rows})", quote::name(&cte.name), list(names)));
        self.types.extend(transport.array_types());
        Ok(transport)
    }
}

fn change_of(query: &Query) -> Option<&Change> {
    match &query.body {
        Body::Change(change) => Some(change),
        _ => None,
    }
}

fn with_clause(definitions: &[String]) -> String {
    if definitions.is_empty() { String::new() } else { format!("WITH {}", definitions.join(", ")) }
}

/// The text of a query that may use the earlier ones, and may have a `WITH` clause of its own.
fn after(earlier: &[String], parsed: &Parsed, query: &Query) -> String {
    let (with, text) = (with_clause(earlier), parsed.text(query.span));
    match (&query.with, change_of(query)) {
        (Some(own), Some(_)) if !earlier.is_empty() => {
            let keyword = if own.recursive { "WITH RECURSIVE" } else { "WITH" };
            let first = own.ctes.first().map_or(own.span.end, |cte| cte.span.start);
            format!("{keyword} {}, {}", earlier.join(", "), parsed.between(first, query.body_span.end))
        }
        (Some(_), None) if !earlier.is_empty() => format!("{with} SELECT * FROM ({text}) AS given"),
        (own, Some(_)) => {
            let start = own.as_ref().map_or(query.body_span.start, |own| own.span.start);
            format!("{with} {}", parsed.between(start, query.body_span.end))
        }
        (_, None) => format!("{with} {text}"),
    }
}

/// Each table that a part of the text names, or reaches through a view, with the position of the name.
fn tables_in<'s, 'a>(
    analysis: &'s Analysis<'a>,
    span: Span,
) -> impl Iterator<Item = (usize, &'a Relation)> + use<'s, 'a> {
    let named = span.range().filter_map(|at| Some((at, analysis.notes.tables.get(&at)?.relation)));
    let scans = analysis.scans.iter().filter(move |scan| span.range().contains(&scan.at));
    named.chain(scans.map(|scan| (scan.at, scan.relation)))
}

impl<'a> Changed<'a> {
    /// Refuses the next query if it reads what was changed, and otherwise notes what it changes.
    fn admit(&mut self, analysis: &Analysis<'a>, span: Span, change: Option<&Change>) -> Result<()> {
        let insert = change.filter(|change| matches!(change.action, Action::Insert { .. }));
        let inserted = insert.map(|change| change.target.name_span.start);
        if let Some((_, read)) =
            tables_in(analysis, span).find(|&(at, read)| Some(at) != inserted && self.includes(read))
        {
            return Err(Error::refused(
                format!("a statement over several shards reads \"{}\" after its WITH may have changed it", read.name),
                "Read the table in a WITH query that comes before those that write.",
            ));
        }
        let Some(change) = change else { return Ok(()) };
        for (_, target) in tables_in(analysis, change.target.name_span) {
            self.targets.push(target);
            self.unnamed.merge(behind_view(target));
            commands(change).iter().for_each(|&command| self.unnamed.merge(target.on_write(command).reach.writes));
        }
        Ok(())
    }

    fn includes(&self, read: &Relation) -> bool {
        let has_family = |table: &Relation| !table.parents.is_empty() || !table.children.is_empty();
        let holds = |tables: Tables, distribution: &Distribution| match distribution {
            Distribution::Sharded { .. } => tables.sharded,
            Distribution::Reference => tables.reference,
            Distribution::Unsharded => tables.unsharded,
        };
        let overlaps = |target: &&Relation| {
            let may_be_related = has_family(target) && has_family(read) && target.distribution == read.distribution;
            target.oid == read.oid || may_be_related || holds(behind_view(read), &target.distribution)
        };
        let is_hidden_twice = !behind_view(read).is_empty() && !self.unnamed.is_empty();
        self.targets.iter().any(overlaps) || holds(self.unnamed, &read.distribution) || is_hidden_twice
    }
}

/// The tables of a view that the analysis does not list: it follows only the sharded ones.
fn behind_view(relation: &Relation) -> Tables {
    match relation.kind {
        RelationKind::View { .. } => Tables { sharded: false, ..relation.on_read.reach.touches() },
        _ => Tables::default(),
    }
}

fn commands(change: &Change) -> &'static [Command] {
    match change.action {
        Action::Insert { upsert: None, .. } => &[Command::Insert],
        Action::Insert { .. } => &[Command::Insert, Command::Update],
        Action::Update { .. } => &[Command::Update],
        Action::Delete { .. } => &[Command::Delete],
        Action::Merge { .. } => &[Command::Insert, Command::Update, Command::Delete],
    }
}
