//! Finds the rules, checks and other implicit code that would put a row on the wrong shard, or use rows that their shard lacks.
//!
//! Such code runs on the shard of the row that fired it. That is correct if it uses only rows that have the same key.

use super::findings::WriteFault;
use crate::adapt::installed_site;
use crate::code::{EffectSummary, Node, Proofs, Resolver, Unproved};
use crate::triggers::{Timing, TriggerSite};
use crate::uses::Uses;
use crate::{Behavior, Catalog, Oid, Relation, Volatility, WriteCommand, rows};
use shardwire_base::error::Error;
use shardwire_base::placement::Distribution;

const TIE_THE_KEY: &str = "In each query of the trigger, require the table's shard key to equal NEW's or OLD's, if only \
    that key's rows are meant. Otherwise do that work in the application, in the same transaction.";

/// What is wrong, and what to do instead.
pub(super) type TriggerProblem = (String, &'static str);

pub(super) fn faults<'a>(
    catalog: &'a Catalog,
    rows: &'a rows::CatalogRows,
    proofs: &mut Proofs<'a>,
) -> Vec<WriteFault> {
    let fault = |table: &Relation, what: &str, name: &str, commands, (problem, hint): TriggerProblem| WriteFault {
        relation: table.oid,
        commands,
        error: Error::refused(format!("{what} \"{name}\" on {table} {problem}"), hint),
    };
    let triggers = rows.triggers.iter().filter_map(|trigger| {
        let table = catalog.relation_by_oid(trigger.relation)?;
        let problem = misplaced_expression(catalog, table, &trigger.uses)?;
        Some(fault(table, "trigger", &trigger.name, trigger.commands().collect(), problem))
    });
    // What one rule does counts for the others of its table too, so the newest is the one to report.
    let rules = rows.rules.iter().rev().filter_map(|rule| {
        let table = catalog.relation_by_oid(rule.relation)?;
        let problem = misplaced_rule(catalog, table, rule, proofs)?;
        Some(fault(table, "rule", &rule.name, vec![rule.command()], problem))
    });
    let checks = rows.checks.iter().map(|check| (check.relation, "constraint", &check.name, &check.uses));
    let computed = rows.columns.iter().filter(|column| column.is_computed);
    let computed = computed.map(|column| (column.relation, "generated column", &column.name, &column.uses));
    let expressions = checks.chain(computed).filter_map(|(relation, what, name, uses)| {
        let table = catalog.relation_by_oid(relation)?;
        let problem = misplaced_expression(catalog, table, uses)?;
        Some(fault(table, what, name, vec![WriteCommand::Insert, WriteCommand::Update], problem))
    });
    triggers.chain(rules).chain(expressions).collect()
}

/// A shard applies a rule to its own part of a statement. That is correct if the rule keeps to each row's key.
fn misplaced_rule<'a>(
    catalog: &'a Catalog,
    table: &'a Relation,
    rule: &rows::RuleRow,
    proofs: &mut Proofs<'a>,
) -> Option<TriggerProblem> {
    const USE_A_TRIGGER: &str = "Use a row trigger, which the router can run.";
    let misplaced = misplaced_use(table, &catalog.graph.total(Resolver(catalog).uses(&rule.uses)));
    let runs_ahead = |trigger: &rows::TriggerRow| {
        trigger.timing() == Timing::Before && installed_site(catalog, trigger) == Some(TriggerSite::Router)
    };
    let problem = match table.distribution {
        Distribution::Unsharded => return misplaced,
        Distribution::Reference => {
            "would rewrite a statement after the router has chosen how to keep the copies equal".into()
        }
        Distribution::Sharded { .. } if catalog.rows_of(table.oid).triggers.iter().any(runs_ahead) => {
            "would rewrite a statement after the router has run its BEFORE triggers".into()
        }
        Distribution::Sharded { .. } => match misplaced {
            Some((problem, _)) => problem,
            None => proofs.prove_rule(table, rule).err()?.to_string(),
        },
    };
    Some((problem, USE_A_TRIGGER))
}

/// The writes that cause a faulty write, through a cascade or another trigger, and so must be refused too.
pub(super) fn causes(catalog: &Catalog, fault: &WriteFault) -> Vec<(Oid, WriteCommand)> {
    let faulty = fault.commands.iter().map(|&command| Node::Fire(fault.relation, command));
    let write = |node| if let Node::Fire(relation, command) = node { Some((relation, command)) } else { None };
    catalog.graph.dependents(faulty).into_iter().filter_map(write).collect()
}

pub(super) fn explain(unproved: Unproved) -> TriggerProblem {
    let hint = match unproved {
        Unproved::ChangesKey(_) => "Compute the key in the statement or in the column's default, and RETURN NEW.",
        Unproved::Untied(_) => TIE_THE_KEY,
        Unproved::Misplaced(_) => "Give NEW's or OLD's shard key as the key, and do not update keys.",
        Unproved::NullKey(_) => "Test TG_OP, or write coalesce(NEW.key, OLD.key).",
        Unproved::Unreadable(_) => {
            "Use plain statements on tables, in PL/pgSQL or in SQL with a quoted body, or do that work in the application."
        }
    };
    (unproved.to_string(), hint)
}

/// Checks a `CHECK` constraint, a generated column or a trigger's `WHEN`. Keys are not traced into the functions that
/// these call, so any use of a sharded table is a problem.
fn misplaced_expression(catalog: &Catalog, table: &Relation, uses: &Uses) -> Option<TriggerProblem> {
    let mut summary = catalog.graph.total(Resolver(catalog).uses(uses));
    // A check stores nothing, so it may read the clock.
    summary.behavior.volatility = Volatility::Immutable;
    misplaced_use(table, &summary).or_else(|| {
        let problem = "calls a function that uses a sharded table, and would see only one shard's rows";
        summary.behavior.reach.touches().sharded.then(|| (problem.into(), "Do that in the body of a row trigger."))
    })
}

/// Finds the casts and domain checks that use tables in a way that not every shard can. Postgres applies them on
/// whichever shard has the value, mostly without the statement naming them.
pub(super) fn conversion_faults(catalog: &Catalog, rows: &rows::CatalogRows) -> Vec<(Oid, Error)> {
    let resolver = Resolver(catalog);
    let is_legible = |row: &&rows::ConversionRow| {
        row.function == 0 || catalog.function_row(row.function).is_some_and(|function| function.body.is_some())
    };
    let fault = |row: &rows::ConversionRow| {
        let mut needs = resolver.uses(&row.uses);
        resolver.call(row.function, &mut needs);
        let Behavior { reach, effects, .. } = catalog.graph.total(needs).behavior;
        let has_other_shards = catalog.tally.everything().sharded || catalog.tally.everything().reference;
        let needs_others = reach.touches().sharded || reach.writes.reference || reach.changes_schema;
        let needs_home = reach.touches().unsharded || effects.uses_advisory_locks();
        (needs_others || needs_home && has_other_shards).then(|| {
            let problem = match effects.uses_advisory_locks() {
                true => "uses an advisory lock",
                false => "uses a table whose rows are not on every shard, or writes one",
            };
            let message = format!("{} {problem}", row.description);
            (row.oid, Error::refused(message, "Have it read only reference tables, or call a function explicitly."))
        })
    };
    rows.conversions.iter().filter(is_legible).filter_map(fault).collect()
}

/// Finds the event triggers that use a sharded table. Every shard fires them, so each run would see only one shard's
/// rows, and what it stores would be stored on every shard.
pub(super) fn event_faults(catalog: &Catalog, rows: &rows::CatalogRows) -> Vec<(Oid, Error)> {
    let fault = |&rows::EventTriggerRow { function: oid, .. }: &rows::EventTriggerRow| {
        let summary = catalog.graph.total(Node::Call(oid));
        let is_unsound = summary.behavior.reach.touches().sharded && !summary.is_opaque;
        let function = catalog.user.functions.by_oid(oid).filter(|_| is_unsound)?;
        let message =
            format!("event trigger function \"{}\" uses a sharded table, but runs on every shard", function.name);
        Some((oid, Error::refused(message, "Do that work in the migration itself.")))
    };
    rows.event_triggers.iter().filter_map(fault).collect()
}

/// Why code that runs on the shards of `table` would use rows that are not there, or write only one copy of them.
pub fn misplaced_use(table: &Relation, summary: &EffectSummary) -> Option<TriggerProblem> {
    const IN_THE_APPLICATION: &str = "Do that work in the application, in the same transaction.";
    let reach = summary.behavior.reach;
    let (problem, hint) = match table.distribution {
        _ if reach.changes_schema => ("would change the schema on some shards only", IN_THE_APPLICATION),
        Distribution::Unsharded if !reach.touches().sharded && !reach.writes.reference => return None,
        _ if summary.is_opaque => (
            "runs dynamic SQL or code in another language, which may use rows of other shards",
            "Write it in PL/pgSQL or SQL, without EXECUTE.",
        ),
        Distribution::Unsharded if reach.touches().sharded => {
            ("runs on the home shard only, but uses a sharded table", "Shard both tables by the same key.")
        }
        Distribution::Unsharded | Distribution::Sharded { .. } if reach.writes.reference => {
            ("would write only one shard's copy of a reference table", IN_THE_APPLICATION)
        }
        _ if reach.touches().unsharded => (
            "uses an unsharded table, whose rows lie on the home shard only",
            "Give that table the shard key, or list it in `reference_tables` if it is only read.",
        ),
        Distribution::Sharded { .. } if summary.behavior.effects.uses_advisory_locks() => (
            "uses an advisory lock, which would exclude only the clients of its own shard",
            "Lock a row that has the same key instead, or take the advisory lock in a statement before the write.",
        ),
        Distribution::Sharded { .. } if summary.locks_reference => (
            "locks rows of a reference table, which would exclude only the clients of its own shard",
            "Name the sharded table after FOR UPDATE OF, or lock the reference row in a statement before the write.",
        ),
        Distribution::Reference if summary.behavior.effects.session_lock => (
            "uses a session advisory lock, which would stay held beside every copy of the reference table",
            "Use pg_advisory_xact_lock.",
        ),
        Distribution::Sharded { colo, .. } if summary.colos.iter().any(|&used| used != colo) => (
            "uses a table of another colo, whose rows may lie on other shards",
            "Put both tables in one colo, or do that work in the application.",
        ),
        Distribution::Reference if reach.reads.sharded => {
            ("reads a sharded table, so the copies of the reference table would differ", IN_THE_APPLICATION)
        }
        Distribution::Reference if summary.behavior.volatility != Volatility::Immutable => (
            "uses the clock, a sequence or a random value, so the copies of the reference table would differ",
            "Set the value in the statement itself, or by the column's default.",
        ),
        _ => return None,
    };
    Some((problem.into(), hint))
}
