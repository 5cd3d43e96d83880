//! Decides where each trigger runs. One that is proved to stay on its row's shard runs there, and the router runs the
//! others. It is a fault if the router could not give Postgres's result either.

use std::collections::BTreeMap;

use foldhash::HashSet;

use super::findings::WriteFault;
use super::triggers::{TriggerProblem, explain, misplaced_use};
use super::{Link, late_checks};
use crate::adapt::{assigns_new_row, installed_site, line_of, without_clock};
use crate::code::{EffectSummary, Node, Proofs, Resolver};
use crate::rows::{CatalogRows, TriggerRow};
use crate::triggers::{Timing, TriggerSite};
use crate::{Catalog, CodeBody, Oid, Relation, RelationKind, Tables, Volatility, WriteCommand};
use shardwire_base::error::Error;
use shardwire_base::placement::Distribution;
use shardwire_sql::lexer::{Lexed, Statement};

/// By the table and the trigger's name.
pub type TriggerSites = BTreeMap<(Oid, String), TriggerSite>;

/// A trigger that cannot simply run on its row's shard.
#[derive(Debug, PartialEq)]
pub struct Displaced {
    relation: Oid,
    name: String,
    site: TriggerSite,
    /// What would go wrong there. `None` if it would only fire more than once.
    problem: Option<TriggerProblem>,
}

pub(super) fn displaced<'a>(catalog: &'a Catalog, rows: &'a CatalogRows, proofs: &mut Proofs<'a>) -> Vec<Displaced> {
    let judge = |trigger: &'a TriggerRow| {
        let table = catalog.relation_by_oid(trigger.relation)?;
        let displaced =
            |site, problem| Some(Displaced { relation: table.oid, name: trigger.name.clone(), site, problem });
        let misplaced = misplaced_use(table, &summary(catalog, trigger));
        let may_stay = misplaced.is_none() || only_reads_clock(catalog, trigger, table);
        let unproved = (may_stay && table.distribution != Distribution::Unsharded)
            .then(|| proofs.prove(trigger, table).err().map(explain))
            .flatten()
            .or_else(|| late_checks::problem(catalog, trigger, table).filter(|_| may_stay));
        let reads = table.on_read.reach.touches();
        let is_spread_view = matches!(table.kind, RelationKind::View { .. }) && (reads.sharded || reads.reference);
        match (unproved, misplaced) {
            (None, Some(problem)) if may_stay => displaced(TriggerSite::EachCopy, Some(problem)),
            (Some(problem), _) | (_, Some(problem)) => displaced(TriggerSite::Router, Some(problem)),
            _ if is_spread_view && !table.is_temporary() => displaced(TriggerSite::Router, None),
            _ if table.key().is_some() && must_fire_once(catalog, trigger) => displaced(TriggerSite::Router, None),
            _ => None,
        }
    };
    rows.triggers.iter().filter_map(judge).collect()
}

fn summary(catalog: &Catalog, trigger: &TriggerRow) -> EffectSummary {
    let mut needs = Resolver(catalog).uses(&trigger.uses);
    Resolver(catalog).call(trigger.function, &mut needs);
    catalog.graph.total(needs)
}

fn source(catalog: &Catalog, function: Oid) -> Option<&str> {
    catalog.function_row(function).filter(|row| row.body.is_some())?.source.as_deref()
}

/// Whether each copy of a reference table could run the trigger, if all had the same time.
fn only_reads_clock(catalog: &Catalog, trigger: &TriggerRow, table: &Relation) -> bool {
    let is_copied = table.distribution == Distribution::Reference;
    source(catalog, trigger.function).filter(|_| is_copied).and_then(without_clock).is_some_and(|source| {
        let mut needs = Resolver(catalog).uses(&trigger.uses);
        needs.add(Resolver(catalog).body(&CodeBody::of_text(&source)));
        misplaced_use(table, &catalog.graph.total(needs)).is_none()
    })
}

/// Whether anyone could tell if a statement's trigger fired for each shard and each batch of its rows.
fn must_fire_once(catalog: &Catalog, trigger: &TriggerRow) -> bool {
    if trigger.is_for_each_row() {
        return false;
    }
    let behavior = summary(catalog, trigger).behavior;
    // Postgres drops a notification that equals an earlier one.
    if behavior.effects.notifies && behavior.volatility != Volatility::Immutable {
        return true;
    }
    let writes_rows = !behavior.reach.writes.is_empty() && trigger.commands().any(|it| it != WriteCommand::Truncate);
    let shows = |code: &Statement, at: usize| {
        code.is_word(at, "raise") && code.is_any(at + 1, "debug log info notice warning")
            || code.is_any(at, "nextval setval")
            || writes_rows && code.is_any(at, "update delete merge conflict group distinct exists in join")
    };
    let (mut seen, mut pending) = (HashSet::default(), vec![trigger.function]);
    while let Some(function) = pending.pop() {
        let Some(row) = catalog.function_row(function).filter(|_| seen.insert(function)) else { continue };
        let lexed = source(catalog, function).and_then(|source| Lexed::new(source).ok());
        if lexed.is_some_and(|lexed| line_of(&lexed, shows).is_some()) {
            return true;
        }
        let calls = row.body.iter().flat_map(|body| &body.calls);
        pending.extend(calls.flat_map(|call| Resolver(catalog).functions(&call.function)).map(|called| called.oid));
    }
    false
}

/// The sites of the displaced triggers and of those that must follow them, and the faults among all these.
pub(super) fn assign(catalog: &Catalog, displaced: &[&Displaced]) -> (TriggerSites, Vec<WriteFault>) {
    let mut sites: TriggerSites = displaced.iter().map(|it| ((it.relation, it.name.clone()), it.site)).collect();
    loop {
        let routed = sites.iter().filter(|(_, site)| **site == TriggerSite::Router);
        let routed: Vec<_> = routed.filter_map(|((table, name), _)| catalog.trigger(*table, name)).collect();
        let mut has_grown = false;
        for trigger in followers(catalog, &routed) {
            let former = sites.insert((trigger.relation, trigger.name.clone()), TriggerSite::Router);
            has_grown |= former != Some(TriggerSite::Router);
        }
        if !has_grown {
            break;
        }
    }
    let problems: BTreeMap<_, _> =
        displaced.iter().filter_map(|it| Some(((it.relation, &it.name), it.problem.as_ref()?))).collect();
    let mut faults = Vec::new();
    sites.retain(|(oid, name), site| {
        let Some((trigger, table)) = catalog.trigger(*oid, name).zip(catalog.relation_by_oid(*oid)) else {
            return false;
        };
        let problem = problems.get(&(*oid, name)).copied();
        let mut fault = |message: String, hint: &str| {
            let error = Error::refused(format!("trigger \"{name}\" on {table} {message}"), hint);
            faults.push(WriteFault { relation: *oid, commands: trigger.commands().collect(), error });
        };
        if let Some(obstacle) = obstacle(catalog, trigger, table).filter(|_| *site == TriggerSite::Router) {
            let (problem, hint) =
                problem.map_or(("must fire once, in its turn", IN_THE_APPLICATION), |it| (&it.0, it.1));
            fault(format!("{problem}, and the router cannot run it, because {obstacle}"), hint);
            return false;
        }
        let is_missing = catalog.needs_key_triggers
            && installed_site(catalog, trigger).is_none_or(|it| it != *site && it != TriggerSite::Router);
        if let Some((problem, _)) = problem.filter(|_| is_missing) {
            fault(format!("{problem}, and its function has not been made ready for the router"), NOT_INSTALLED);
        }
        true
    });
    (sites, faults)
}

const IN_THE_APPLICATION: &str = "Do that work in the application, in the same transaction.";
const NOT_INSTALLED: &str = "Create the trigger through the router. The role in the shards' URLs must be a member of \
    the function's owner.";

/// The triggers whose order with one of these matters: those that fire it, and some of those beside it.
fn followers<'a>(catalog: &'a Catalog, routed: &[&'a TriggerRow]) -> Vec<&'a TriggerRow> {
    let fired =
        routed.iter().flat_map(|trigger| trigger.commands().map(|command| Node::Fire(trigger.relation, command)));
    let mut found = Vec::new();
    for node in catalog.graph.dependents(fired) {
        let Node::Call(function) = node else { continue };
        let triggers = catalog.links.get(&Link::Uses(function)).flat_map(|&table| &catalog.rows_of(table).triggers);
        found.extend(triggers.filter(|trigger| trigger.function == function));
    }
    for &one in routed {
        let is_view =
            catalog.relation_by_oid(one.relation).is_some_and(|it| matches!(it.kind, RelationKind::View { .. }));
        let follows = |other: &&TriggerRow| {
            let decides_row = |trigger: &TriggerRow| trigger.is_for_each_row() && trigger.timing() == Timing::Before;
            match (decides_row(one), decides_row(other)) {
                _ if is_view => true,
                _ if !one.commands().any(|command| other.fires_on(command)) => false,
                // A later one gets the row from the router.
                (true, true) => other.name < one.name,
                (false, false) => one.timing() == other.timing() && may_conflict(catalog, one, other),
                _ => false,
            }
        };
        found.extend(catalog.rows_of(one.relation).triggers.iter().filter(follows));
    }
    found
}

fn may_conflict(catalog: &Catalog, one: &TriggerRow, other: &TriggerRow) -> bool {
    let [one, other] = [one, other].map(|trigger| summary(catalog, trigger).behavior.reach);
    let meet =
        |a: Tables, b: Tables| a.sharded && b.sharded || a.reference && b.reference || a.unsharded && b.unsharded;
    meet(one.writes, other.touches()) || meet(other.writes, one.touches())
}

/// Why the router could not give Postgres's result.
fn obstacle(catalog: &Catalog, trigger: &TriggerRow, table: &Relation) -> Option<String> {
    let Some(row) = catalog.function_row(trigger.function).filter(|row| row.language == "plpgsql") else {
        return Some("its function is not written in PL/pgSQL".into());
    };
    let source = row.source.as_deref().unwrap_or_default();
    let at =
        |line: Option<usize>| line.map(|line| format!(" (function \"{}\", line {line})", row.name)).unwrap_or_default();
    let lexed = Lexed::new(source).ok();
    let line = |test: &dyn Fn(&Statement, usize) -> bool| line_of(lexed.as_ref()?, test);
    let (summary, assignment) = (summary(catalog, trigger), line(&assigns_new_row));
    let stores_in_partition = trigger.stores_row() && catalog.has_partitioning(table);
    Some(if let Err(unreadable) = shardwire_sql::plpgsql::parse(source) {
        format!("it has syntax that the router does not know{}", at(Some(unreadable.0)))
    } else if table.is_temporary() || row.schema == crate::TEMPORARY_SCHEMA {
        "its table or function is temporary".into()
    } else if summary.behavior.reach.changes_schema {
        format!("it changes the schema{}", at(line(&|code, at| code.is_any(at, "create alter drop grant revoke"))))
    } else if summary.reads_trigger_depth {
        let line = line(&|code, at| code.is_word(at, "pg_trigger_depth"));
        format!("it or what it fires calls pg_trigger_depth{}", at(line))
    } else if trigger.is_for_each_row() && trigger.transition_tables.iter().any(Option::is_some) {
        "it has a transition table and fires for each row".into()
    } else if stores_in_partition && assignment.is_some() {
        format!("it changes the row of a partitioned table{}", at(assignment))
    } else {
        return None;
    })
}
