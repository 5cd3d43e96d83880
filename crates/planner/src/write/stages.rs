//! A statement whose `WITH` clause writes.
//!
//! In Postgres all its parts see the data as it was before the statement, and constraints are checked at its end. That
//! comes by itself where each shard runs all the writes as one statement ([`together`](super::together)). Otherwise they
//! run one after the other: reads are moved [`ahead`], and a write spares the rows that an earlier one stored.

use super::changed::{Changed, Overlap, any_pair, sees_change, tables_in};
use super::collations::Collated;
use super::parts::{Part, Parts};
use super::subject::Subject;
use super::text::{Parsed, change_of, list};
use super::together::Grouping;
use super::{Planner, Stage, Step, ahead};
use crate::Transport;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_base::wire::Column;
use shardwire_sql::parse::{Action, Cte};
use shardwire_sql::quote;

/// Each stage's text defines all the earlier ones.
pub(super) const MOST_STAGES: usize = 64;

/// The parts that each stage runs. Only writes that run together share one.
pub(super) type Schedule = Vec<Vec<usize>>;

/// The queries that have run, each defined as the rows that it gave.
pub(super) struct Earlier {
    /// Each with its position in the text.
    definitions: Vec<(usize, String)>,
    collated: Collated,
}

impl Planner<'_, '_> {
    pub(super) fn stages(&mut self, parts: &Parts) -> Result<Vec<Stage>> {
        let has_writes = parts.list.iter().any(|part| part.cte.is_some() && part.write.is_some());
        if has_writes && let Some(step) = self.whole(parts)? {
            return Ok(vec![Stage::main(step)]);
        }
        if let Some(write) = parts.list[parts.main()].write.as_ref().filter(|_| !has_writes) {
            let at_once = vec![(0..parts.list.len()).collect()];
            if ahead::rewrite(parts, &at_once, self.context.catalog).is_none() && !draws_values_first(parts) {
                return Ok(vec![Stage::main(self.change(write, false)?)]);
            }
        }
        if parts.parsed.query.with.as_ref().is_some_and(|with| with.recursive || with.ctes.len() > MOST_STAGES) {
            return Err(Error::refused(
                format!(
                    "a WITH that writes over several shards cannot have over {MOST_STAGES} queries, or some that name each other"
                ),
                "Move the queries that only read into subqueries, with a WITH of their own.",
            ));
        }
        let (types, preconditions) = (self.types.len(), self.preconditions.len());
        for grouping in [Grouping::AllWrites, Grouping::WritesOfWith] {
            if let Some(stages) = self.scheduled(parts, &|planner, parts| planner.group(parts, grouping))? {
                return Ok(stages);
            }
            self.types.truncate(types);
            self.preconditions.truncate(preconditions);
        }
        let stages = self.scheduled(parts, &|planner, parts| Some(planner.one_by_one(parts)))?;
        stages.ok_or_else(|| Error::internal("a write has no stages"))
    }

    /// `None` if the writes that share a stage cannot run together.
    fn scheduled(
        &mut self,
        parts: &Parts,
        schedule: &dyn Fn(&Self, &Parts) -> Option<Schedule>,
    ) -> Result<Option<Vec<Stage>>> {
        let (Some(first), context) = (schedule(self, parts), self.context) else { return Ok(None) };
        let Some(sql) = ahead::rewrite(parts, &first, context.catalog) else { return self.plan_stages(parts, &first) };
        let parsed = Parsed::new(&sql)?;
        let analysis = parsed.analyze(&context)?;
        let parts = Parts::new(&parsed, &analysis, &context)?;
        if parts.list.len() > 4 * MOST_STAGES {
            return Err(crate::bind::too_complex());
        }
        schedule(self, &parts).map_or(Ok(None), |schedule| self.plan_stages(&parts, &schedule))
    }

    /// What depends on no write goes first. Writes of one table go in Postgres's order, since the first one wins. Others
    /// go in the order of the text, which usually has parents before their children.
    fn one_by_one(&self, parts: &Parts) -> Schedule {
        let mut order = parts.by_demand();
        let writes: Vec<_> = parts.writes(&order).collect();
        if !any_pair(&writes, self.context.catalog, |earlier, later| earlier.shares_rows_with(later)) {
            order.sort_unstable();
        }
        let is_last = |at: usize| at == parts.main() && parts.list[at].write.is_none();
        order.sort_by_key(|&at| (is_last(at), parts.list[at].follows_write));
        order.into_iter().map(|at| vec![at]).collect()
    }

    fn plan_stages(&mut self, parts: &Parts, schedule: &Schedule) -> Result<Option<Vec<Stage>>> {
        let mut earlier = Earlier { definitions: Vec::new(), collated: Collated::of(parts.analysis) };
        let (catalog, mut changed, mut stages) = (self.context.catalog, Vec::new(), Vec::new());
        for (number, group) in schedule.iter().enumerate() {
            let later = schedule[number + 1..].concat();
            let own: Vec<Changed> = parts.writes(group).map(|write| Changed::by(write, catalog)).collect();
            let lists_rows =
                own.iter().any(|own| parts.writes(&later).any(|later| own.overlap(later) == Overlap::Spared));
            let is_used = |at: usize| later.iter().any(|&it| parts.list[it].uses.iter().any(|&(_, used)| used == at));
            let used: Vec<usize> = group.iter().copied().filter(|&at| is_used(at)).collect();
            let mut spares_rows = false;
            for &at in group {
                spares_rows |= admit(parts, &parts.list[at], &changed)?;
            }
            let mut stage = match group[..] {
                [at] => self.stage(parts, &parts.list[at], lists_rows, !used.is_empty(), &mut earlier)?,
                _ if lists_rows => return Ok(None),
                _ => match self.together(parts, group, &used, &mut earlier)? {
                    Some(stage) => stage,
                    None => return Ok(None),
                },
            };
            for write in parts.writes(group).filter(|_| lists_rows || spares_rows) {
                self.require_reading(write, None, "to keep two writes to one table apart")?;
            }
            stage.spares_rows = spares_rows;
            for own in &own {
                stage.mendable.extend(parts.writes(&later).flat_map(|later| own.mended_by(later)));
            }
            // Postgres runs a query that only `DO UPDATE` reads once it has found a conflict, and so perhaps too late to
            // change the same row first.
            let is_read_late = |part: &Part| {
                let tail = part.write.as_ref().map(Subject::tail).unwrap_or_default();
                part.uses.iter().any(|&(token, used)| tail.range().contains(&token) && parts.list[used].follows_write)
            };
            let is_upsert = |write: &Subject| matches!(write.change.action, Action::Insert { upsert: Some(_), .. });
            if spares_rows
                && parts.writes(group).any(is_upsert)
                && group.iter().any(|&at| is_read_late(&parts.list[at]))
            {
                stage.mendable.push(sqlstate::CARDINALITY_VIOLATION);
            }
            changed.extend(own);
            stages.push(stage);
        }
        Ok(Some(stages))
    }

    fn stage(
        &mut self,
        parts: &Parts,
        part: &Part,
        lists_rows: bool,
        is_used: bool,
        earlier: &mut Earlier,
    ) -> Result<Stage> {
        let (sql, context) = (earlier.before(parts.parsed, part), self.context);
        let step = if part.write.is_some() {
            let parsed = Parsed::new(&sql)?;
            let analysis = parsed.analyze(&context)?;
            self.change(&Subject::new(&parsed, &analysis, &parsed.query, &context)?, lists_rows)?
        } else {
            Step::Read(self.read(&sql)?)
        };
        let Some(cte) = part.cte else { return Ok(Stage::main(step)) };
        let columns = self.columns(&sql)?;
        let kept = is_used.then(|| self.keep(parts.parsed, cte, &columns, earlier)).transpose()?;
        Ok(Stage {
            name: Some(cte.name.clone()),
            width: columns.len(),
            kept: Vec::from_iter(kept),
            ..Stage::main(step)
        })
    }

    /// Defines a query that has run as the rows that it gave.
    pub(super) fn keep(
        &mut self,
        parsed: &Parsed,
        cte: &Cte,
        columns: &[Column],
        earlier: &mut Earlier,
    ) -> Result<Transport> {
        let collations = self.collations(parsed, cte, &mut earlier.collated)?;
        let transport = self.carry(Transport::new(columns, self.context.catalog)?);
        let names =
            columns.iter().enumerate().map(|(at, column)| quote::name(cte.columns.get(at).unwrap_or(&column.name)));
        let rows = transport.select_as(self.types.len() + 1, |at| collations.get(at).cloned().unwrap_or_default());
        earlier.definitions.push((cte.span.start, format!("{} ({}) AS ({rows})", quote::name(&cte.name), list(names))));
        self.types.extend(transport.array_types());
        Ok(transport)
    }
}

/// Refuses a part that would see what was changed. Returns whether it must spare the rows that were stored.
fn admit(parts: &Parts, part: &Part, changed: &[Changed]) -> Result<bool> {
    let target = part.write.as_ref().map(|write| write.change.target.name_span.start);
    let mut reads = tables_in(parts.analysis, part.span).filter(|(at, _)| Some(*at) != target);
    if let Some((_, table)) = reads.find(|(_, table)| changed.iter().any(|earlier| earlier.shows_in(table))) {
        return Err(sees_change(table));
    }
    let Some(write) = &part.write else { return Ok(false) };
    let overlaps: Vec<Overlap> = changed.iter().map(|earlier| earlier.overlap(write)).collect();
    // The target may be a view that also reads other tables.
    let mut behind = tables_in(parts.analysis, write.change.target.name_span)
        .filter(|(_, table)| table.oid != write.table.oid && table.oid != write.target.oid);
    if overlaps.contains(&Overlap::Seen) || behind.any(|(_, table)| changed.iter().any(|it| it.shows_in(table))) {
        return Err(sees_change(write.table));
    }
    Ok(overlaps.contains(&Overlap::Spared))
}

/// Whether a query of its `WITH` makes up values, such as `gen_random_uuid()`, that all shards must then share.
fn draws_values_first(parts: &Parts) -> bool {
    let (query, analysis) = (&parts.parsed.query, parts.analysis);
    let draws = |cte: &Cte| !analysis.notes.is_repeatable(cte.span) && tables_in(analysis, cte.span).next().is_none();
    // An insert reads its source once, so only what follows that matters.
    let is_shared = parts.list[parts.main()].write.as_ref().is_some_and(|write| {
        !matches!(write.change.action, Action::Insert { .. }) || !analysis.notes.cte_uses_in(write.tail()).is_empty()
    });
    is_shared && query.with.as_ref().is_some_and(|with| !with.recursive && with.ctes.iter().any(draws))
}

impl Earlier {
    /// A `WITH` clause for the text at `position` that defines these queries and more, or nothing.
    pub fn with(&self, position: usize, more: &[(usize, String)]) -> String {
        match list(self.visible(position, more)) {
            all if all.is_empty() => all,
            all => format!("WITH {all}"),
        }
    }

    /// In the order of the text, since a query's name hides a table only from what follows it.
    fn visible(&self, position: usize, more: &[(usize, String)]) -> impl Iterator<Item = String> {
        let mut all: Vec<_> = self.definitions.iter().chain(more).filter(|(at, _)| *at < position).cloned().collect();
        all.sort_unstable();
        all.into_iter().map(|(_, definition)| definition)
    }

    /// The text of a part, which may have a `WITH` clause of its own.
    fn before(&self, parsed: &Parsed, part: &Part) -> String {
        let (query, with, text) = (part.query, self.with(part.span.start, &[]), parsed.text(part.span));
        match (query.with.as_ref().filter(|_| part.cte.is_some()), change_of(query)) {
            (Some(own), Some(_)) => {
                let keyword = if own.recursive { "WITH RECURSIVE" } else { "WITH" };
                let first = own.ctes.first().map_or(own.span.end, |cte| cte.span.start);
                let own = parsed.between(first, query.body_span.end).to_owned();
                format!("{keyword} {}", list(self.visible(part.span.start, &[]).chain([own])))
            }
            (Some(_), None) if !with.is_empty() => format!("{with} SELECT * FROM ({text}) AS given"),
            (None, Some(_)) => format!("{with} {}", parsed.text(query.body_span)),
            (_, None) => format!("{with} {text}"),
        }
    }
}
