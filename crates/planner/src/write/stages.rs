//! A statement whose `WITH` clause writes, run one query after the other.
//!
//! In Postgres all of them see the data as it was before the statement. In stages that holds only while no query uses
//! what an earlier one wrote, so such reads are moved [`ahead`], and such writes must have other keys.

use foldhash::HashSet;

use super::changed::{Changed, tables_in};
use super::collations::Collated;
use super::text::{Parsed, change_of, list};
use super::{Anchored, Planner, Returning, Spread, Stage, Step, ahead};
use crate::bind::Analysis;
use crate::write_target::reads_clock;
use crate::{Locality, Transport, clock};
use shardwire_base::error::{Error, Result};
use shardwire_base::wire::Column;
use shardwire_sql::parse::{Action, Change, Cte, Query, Span, With};
use shardwire_sql::quote;

/// Each stage's text defines all the earlier ones.
const MOST_STAGES: usize = 64;

impl<'a> Planner<'a, '_> {
    pub(super) fn stages(&mut self, parsed: &Parsed, analysis: &Analysis<'a>) -> Result<(Vec<Stage>, Step)> {
        let writes = |with: &&With| with.ctes.iter().any(|cte| change_of(&cte.query).is_some());
        let with = parsed.query.with.as_ref().filter(writes);
        if let Some(with) = with
            && let Some(spread) = self.whole(parsed, with, analysis)?
        {
            return Ok((Vec::new(), Step::Spread(spread)));
        }
        if let Some(sql) = ahead::rewrite(parsed, analysis) {
            let parsed = Parsed::new(&sql)?;
            return self.one_by_one(&parsed, &parsed.analyze(&self.context)?);
        }
        if with.is_some() || draws_values_first(parsed, analysis) {
            return self.one_by_one(parsed, analysis);
        }
        Ok((Vec::new(), self.change(parsed, analysis)?))
    }

    fn one_by_one(&mut self, parsed: &Parsed, analysis: &Analysis<'a>) -> Result<(Vec<Stage>, Step)> {
        let with = parsed.query.with.as_ref().ok_or_else(|| Error::internal("stages without a WITH"))?;
        if let Some(planned) = self.together(parsed, with, analysis)? {
            return Ok(planned);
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
        let mut collated = Collated::of(analysis);
        for cte in with.ctes.iter().filter(|cte| used.contains(&cte.span) || change_of(&cte.query).is_some()) {
            self.apart.extend(changed.admit(analysis, cte.query.span, change_of(&cte.query))?);
            change_of(&cte.query).iter().for_each(|change| changed.note(analysis, change));
            let sql = after(&earlier, parsed, &cte.query);
            let step = self.step(&sql)?;
            let columns = self.columns(&sql)?;
            let keep = || {
                let collations = self.collations(parsed, cte, &mut collated)?;
                self.keep(cte, &columns, &collations, &mut earlier)
            };
            let kept = used.contains(&cte.span).then(keep).transpose()?;
            stages.push(Stage { name: cte.name.clone(), step, width: columns.len(), kept });
        }
        let rest = Span::new(with.span.end, parsed.end());
        self.apart.extend(changed.admit(analysis, rest, change_of(&parsed.query))?);
        Ok((stages, self.step(&format!("{} {}", with_clause(&earlier), parsed.text(rest)))?))
    }

    /// The whole `WITH` clause as one stage, if each shard can run it on its own rows and the rest uses only one of its
    /// queries. Foreign keys between its tables are then checked at its end, as in Postgres.
    fn together(
        &mut self,
        parsed: &Parsed,
        with: &With,
        analysis: &Analysis<'a>,
    ) -> Result<Option<(Vec<Stage>, Step)>> {
        let (notes, rest) = (&analysis.notes, Span::new(with.span.end, parsed.end()));
        let changes = || with.ctes.iter().filter_map(|cte| change_of(&cte.query));
        let is_used = |cte: &&Cte| notes.references(cte.span).iter().any(|at| rest.range().contains(at));
        if with.recursive || !(2..=MOST_STAGES).contains(&changes().count()) || with.ctes.len() > MOST_STAGES {
            return Ok(None);
        }
        let [cte] = with.ctes.iter().filter(is_used).collect::<Vec<_>>()[..] else { return Ok(None) };
        let first = Parsed::new(&format!("{} SELECT * FROM {}", parsed.text(with.span), quote::name(&cte.name)))?;
        let Some(own) = &first.query.with else { return Ok(None) };
        let Some(spread) = self.whole(&first, own, &self.analyze(&first)?)? else { return Ok(None) };
        let (mut earlier, mut changed) = (Vec::new(), Changed::default());
        changes().for_each(|change| changed.note(analysis, change));
        self.apart.extend(changed.admit(analysis, rest, change_of(&parsed.query))?);
        let columns = self.columns(first.sql())?;
        let collations = self.collations(parsed, cte, &mut Collated::of(analysis))?;
        let kept = Some(self.keep(cte, &columns, &collations, &mut earlier)?);
        let stage = Stage { name: cte.name.clone(), step: Step::Spread(spread), width: columns.len(), kept };
        Ok(Some((vec![stage], self.step(&format!("{} {}", with_clause(&earlier), parsed.text(rest)))?)))
    }

    /// The statement as it stands, if each shard can run all of it on its own rows.
    fn whole(&mut self, parsed: &Parsed, with: &With, analysis: &Analysis) -> Result<Option<Spread>> {
        // The shards' rows would only be appended to each other.
        if !parsed.query.order.is_empty() {
            return Ok(None);
        }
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
        let finds_row_ids = (0..parsed.end()).any(|at| statement.name(at).is_some_and(|name| name == "ctid"));
        if finds_row_ids
            || findings.moves_key
            || findings.writes_reference
            || (inserts_or_resets && changes.any(has_timed_default))
        {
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
    fn keep(
        &mut self,
        cte: &Cte,
        columns: &[Column],
        collations: &[String],
        earlier: &mut Vec<String>,
    ) -> Result<Transport> {
        let transport = Transport::new(columns, self.context.catalog)?;
        let names =
            columns.iter().enumerate().map(|(at, column)| quote::name(cte.columns.get(at).unwrap_or(&column.name)));
        let rows =
            transport.select_as(self.types.len() + 1, true, |at| collations.get(at).cloned().unwrap_or_default());
        earlier.push(format!("{} ({}) AS ({rows})", quote::name(&cte.name), list(names)));
        self.types.extend(transport.array_types());
        Ok(transport)
    }
}

/// Whether a query of its `WITH` makes up values, such as `gen_random_uuid()`, that all shards must then share.
fn draws_values_first(parsed: &Parsed, analysis: &Analysis) -> bool {
    let advances_sequence =
        |cte: &Cte| !analysis.notes.is_repeatable(cte.span) && tables_in(analysis, cte.span).next().is_none();
    change_of(&parsed.query).is_some_and(|change| !matches!(change.action, Action::Insert { .. }))
        && parsed.query.with.as_ref().is_some_and(|with| !with.recursive && with.ctes.iter().any(advances_sequence))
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
