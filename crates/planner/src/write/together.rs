//! Writes of one `WITH` that each shard runs as one statement, on its own rows. Postgres itself then gives them one
//! snapshot, decides on a row that two of them change, and checks constraints when all have ended.
//!
//! An insert can take part if its source depends on no write: the router reads that first, and deals its rows out.

use super::change::Reach;
use super::changed::any_pair;
use super::parts::{Part, Parts};
use super::repartition::Dealt;
use super::stages::{Earlier, Schedule};
use super::subject::Subject;
use super::text::{Parsed, list};
use super::{Anchored, Order, Planner, Repartition, Returning, Spread, Stage, Step};
use crate::{Footprint, Locality};
use shardwire_base::error::Result;
use shardwire_sql::quote;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Grouping {
    AllWrites,
    /// The main query is a write that runs after the others.
    WritesOfWith,
}

/// The text of the parts that run together.
#[derive(Default)]
struct Group {
    /// The position and the definition of each query, and the main query if that is among them.
    texts: Vec<(usize, String)>,
    /// The same, but each dealt source reads its keys from its own target. That is how the binder is told that a shard
    /// gets only its own rows.
    shapes: Vec<(usize, String)>,
    inputs: Vec<Dealt>,
    /// The part that each input belongs to.
    dealt: Vec<usize>,
    types: Vec<u32>,
    returning: Returning,
}

impl Planner<'_, '_> {
    /// The statement as it stands, if each shard can run all of it.
    pub(super) fn whole(&mut self, parts: &Parts) -> Result<Option<Step>> {
        let (parsed, findings) = (parts.parsed, &parts.analysis.findings);
        let all: Vec<usize> = (0..parts.list.len()).collect();
        if findings.writes_reference {
            return Ok(self.replay_whole(parts, &parts.writes(&all).collect::<Vec<_>>()).map(Step::Replay));
        }
        // The shards' rows would only be appended to each other.
        if !parsed.query.order.is_empty() || !can_share_statement(parts, &all) {
            return Ok(None);
        }
        let Locality { is_local: true, footprint, .. } = Locality::of(parsed.sql(), &self.context())? else {
            return Ok(None);
        };
        Ok(Some(self.spread_together(parts, &all, parsed.sql().to_owned(), footprint)))
    }

    fn spread_together(&self, parts: &Parts, group: &[usize], sql: String, footprint: Footprint) -> Step {
        Step::Spread(Spread {
            statement: Anchored::Local { sql, footprint },
            returning: Returning::default(),
            reach: Reach::All,
            is_repeatable: parts.writes(group).all(|write| self.is_repeatable(write)),
            as_of: None,
        })
    }

    /// A schedule in which the writes share a stage, with the queries that each shard computes for them.
    pub(super) fn group(&self, parts: &Parts, grouping: Grouping) -> Option<Schedule> {
        let (order, main) = (parts.by_demand(), parts.main());
        if grouping == Grouping::WritesOfWith && parts.list[main].write.is_none() {
            return None;
        }
        let is_member = |at: usize| parts.list[at].write.is_some() && (at != main || grouping == Grouping::AllWrites);
        let mut members: Vec<usize> = (0..=main).filter(|&at| is_member(at)).collect();
        let writes: Vec<&Subject> = parts.writes(&members).collect();
        if writes.len() < 2 || !can_share_statement(parts, &members) {
            return None;
        }
        // Dealt rows are all held at once, and returned in no order. That is worth it only if it matters.
        let is_entangled = any_pair(&writes, self.context.catalog, |one, other| one.is_entangled_with(other));
        if !is_entangled && members.iter().any(|&at| is_dealt(parts, at)) {
            return None;
        }
        let mut first = Vec::new();
        for at in (0..=main).rev() {
            if !members.contains(&at) {
                continue;
            }
            let source = parts.list[at].write.as_ref().filter(|_| is_dealt(parts, at)).map(Subject::source_span);
            for &(token, used) in &parts.list[at].uses {
                let is_read_first = source.is_some_and(|source| source.range().contains(&token));
                match parts.list[used].follows_write || !is_read_first && parts.is_split(used) {
                    true => members.push(used),
                    false => parts.demand(used, &mut first),
                }
            }
        }
        let is_independent = |at: &&usize| **at != main && !parts.list[**at].follows_write && !members.contains(at);
        order.iter().filter(is_independent).for_each(|&at| parts.demand(at, &mut first));
        let group: Vec<usize> = (0..=main).filter(|at| members.contains(at) && !first.contains(at)).collect();
        let mut last: Vec<usize> = order.into_iter().filter(|at| !first.contains(at) && !group.contains(at)).collect();
        last.sort_unstable();
        let alone = |parts: Vec<usize>| parts.into_iter().map(|at| vec![at]);
        Some(alone(first).chain([group]).chain(alone(last)).collect())
    }

    /// `used` are the parts whose rows later stages need. `None` if a shard would need rows of another.
    pub(super) fn together(
        &mut self,
        parts: &Parts,
        members: &[usize],
        used: &[usize],
        earlier: &mut Earlier,
    ) -> Result<Option<Stage>> {
        let mut group = Group::default();
        for &at in members {
            self.add_part(parts, at, &earlier.with(parts.list[at].span.start, &[]), &mut group)?;
        }
        let outputs: Vec<usize> = parts.by_demand().into_iter().filter(|at| used.contains(at)).collect();
        let ctes: Vec<_> = outputs.iter().filter_map(|&at| parts.list[at].cte).collect();
        let names: Vec<String> = ctes.iter().map(|cte| quote::name(&cte.name)).collect();
        let has_main = members.contains(&parts.main());
        let statement = |texts: &[(usize, String)]| match texts.split_last() {
            Some(((at, main), others)) if has_main => format!("{} {main}", earlier.with(*at, others)),
            _ => format!("{} {}", earlier.with(usize::MAX, texts), select_all(&names)),
        };
        let (sql, shape) = (statement(&group.texts), statement(&group.shapes));
        let own: Vec<&str> = members.iter().filter_map(|&at| Some(&*parts.list[at].cte?.name)).collect();
        let Some(footprint) = self.footprint_if_local(&shape, &own)? else { return Ok(None) };
        let step = if group.inputs.is_empty() {
            self.spread_together(parts, members, sql, footprint)
        } else {
            let returned = if has_main { &[parts.main()][..] } else { &outputs };
            Step::Repartition(Repartition {
                ordered_by: group.dealt.iter().position(|&at| returned == [at]),
                inputs: group.inputs,
                statement: Anchored::Local { sql, footprint },
                returning: group.returning,
                in_batches: false,
                locks_rows: true,
            })
        };
        let mut stage = Stage::main(step);
        if !has_main {
            stage.name = Some(own.join(", "));
        }
        for (cte, name) in ctes.into_iter().zip(names) {
            let columns = self.columns(&format!("{} SELECT * FROM {name}", parts.parsed.between(0, cte.span.end)))?;
            stage.kept.push(self.keep(parts.parsed, cte, &columns, earlier)?);
        }
        Ok(Some(stage))
    }

    fn add_part(&mut self, parts: &Parts, at: usize, with: &str, group: &mut Group) -> Result<()> {
        let (parsed, part, context) = (parts.parsed, &parts.list[at], self.context);
        let span = part.cte.map_or(part.span, |cte| cte.span);
        let (Some(key), true) = (part.write.as_ref().and_then(|write| write.key.clone()), is_dealt(parts, at)) else {
            group.texts.push((span.start, parsed.text(span).to_owned()));
            group.shapes.push((span.start, parsed.text(span).to_owned()));
            return Ok(());
        };
        let write = Subject { with, ..Subject::new(parsed, parts.analysis, part.query, &context)? };
        write.check_hidden_defaults(&context)?;
        let source = self.source(&write)?;
        let mut returning = Returning::default();
        if part.cte.is_none() && write.may_skip_rows() && !write.change.returning.is_empty() {
            returning.order = Order::Marked;
        }
        let (first, name) = (self.types.len() + group.types.len() + 1, quote::name(&key.name));
        let items = (0..source.items.len()).map(|at| if Some(at) == write.key_position() { &name } else { "NULL" });
        let shape = format!(
            "SELECT {} FROM {} WHERE {name} = ANY (${})",
            list(items.map(str::to_owned)),
            write.target.sql(),
            first + source.key_position
        );
        let (head, tail) =
            (parsed.between(span.start, write.source_span().start), parsed.between(write.source_span().end, span.end));
        let (select, suffix) = (source.select(first, &returning), returning.sql(write.change));
        group.texts.push((span.start, format!("{head} {select} {tail}{suffix}")));
        group.shapes.push((span.start, format!("{head} {shape} {tail}")));
        group.types.extend(source.rows.transport.array_types());
        group.inputs.push(Dealt { rows: source.rows, key, key_position: source.key_position });
        group.dealt.push(at);
        group.returning = returning;
        Ok(())
    }

    /// Set if each shard can compute its share of these queries of the `WITH`, and of a main query that writes.
    fn footprint_if_local(&self, sql: &str, ctes: &[&str]) -> Result<Option<Footprint>> {
        let (parsed, context) = (Parsed::new(sql)?, self.context());
        let analysis = parsed.analyze(&context)?;
        let parts = Parts::new(&parsed, &analysis, &context)?;
        let is_own = |part: &Part| part.write.is_some() || part.cte.is_some_and(|cte| ctes.contains(&&*cte.name));
        let is_local = parts.list.iter().enumerate().all(|(at, part)| !is_own(part) || parts.is_split(at))
            && analysis.physical_refusal().is_none()
            && !analysis.findings.moves_key;
        Ok(is_local.then(|| analysis.footprint(parsed.query.span)))
    }
}

/// Whether the writes need nothing of the router but to be sent to their shards.
fn can_share_statement(parts: &Parts, members: &[usize]) -> bool {
    let findings = &parts.analysis.findings;
    !findings.moves_key
        && !findings.uses_cursor
        && parts.writes(members).all(|write| write.key.is_some() && !write.joins_volatile_call())
}

/// Whether a part is an insert whose rows the router must read first, and can.
fn is_dealt(parts: &Parts, at: usize) -> bool {
    let part = &parts.list[at];
    part.write.as_ref().is_some_and(|write| {
        let mut uses = part.uses.iter().filter(|(token, _)| write.source_span().range().contains(token));
        write.key_position().is_some() && !write.is_local() && uses.all(|&(_, used)| !parts.list[used].follows_write)
    })
}

/// A query for the rows of all these queries, in turn. If there are several, each row starts with the number of its
/// query, and has NULL in the columns of the others.
fn select_all(names: &[String]) -> String {
    let arm = |(number, own): (usize, &String)| {
        let others = names.iter().filter(|name| *name != own).map(|name| format!(" LEFT JOIN {name} ON false"));
        let columns = list(names.iter().map(|name| format!("{name}.*")));
        format!("SELECT {number}, {columns} FROM {own}{}", others.collect::<String>())
    };
    match names {
        [] => "SELECT WHERE false".into(),
        [name] => format!("SELECT * FROM {name}"),
        _ => names.iter().enumerate().map(arm).collect::<Vec<_>>().join(" UNION ALL "),
    }
}
