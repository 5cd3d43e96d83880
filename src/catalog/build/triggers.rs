//! Finds the triggers, rules and checks that would put a row on the wrong shard, or use rows that their shard lacks.
//!
//! Such code runs on the shard of the row that fired it. It is sound there if it stays within that row's key.

use super::WriteFault;
use super::behaviors::Bodies;
use crate::catalog::code::{Body, Node, Potential, Resolver, Source, Write, WriteKind};
use crate::catalog::phrases::Name;
use crate::catalog::{Catalog, Command, Oid, Relation, Volatility, rows};
use crate::error::Error;
use crate::placement::Distribution;

/// How many calls deep a key is followed through arguments.
const MAX_CALL_DEPTH: usize = 3;

/// What is wrong, and what to do instead.
type Problem = (String, &'static str);

pub(super) fn faults(catalog: &Catalog, picture: &rows::Picture, bodies: &Bodies) -> Vec<WriteFault> {
    let resolver = Resolver(catalog);
    let fault = |table: &Relation, what: &str, name: &str, commands, (problem, hint): Problem| WriteFault {
        relation: table.oid,
        commands,
        error: Error::refused(format!("{what} \"{name}\" on {table} {problem}"), hint),
    };
    let triggers = picture.triggers.iter().filter_map(|trigger| {
        let table = catalog.relation_by_oid(trigger.relation)?;
        let mut needs = resolver.uses(&trigger.uses);
        resolver.call(trigger.function, &mut needs);
        let problem = misplaced_use(table, &catalog.graph.total(needs))
            .or_else(|| Placement { catalog, bodies, table }.problem(trigger))?;
        let commands = Command::ALL.into_iter().filter(|&command| trigger.fires_on(command)).collect();
        Some(fault(table, "trigger", &trigger.name, commands, problem))
    });
    let rules = picture.rules.iter().filter_map(|rule| {
        let table = catalog.relation_by_oid(rule.relation)?;
        let problem = match table.distribution {
            Distribution::Unsharded => misplaced_use(table, &catalog.graph.total(resolver.uses(&rule.uses)))?,
            _ => ("would rewrite statements after the router has routed them".into(), "Use a row trigger."),
        };
        Some(fault(table, "rule", &rule.name, vec![rule.command()], problem))
    });
    let checks = picture.checks.iter().filter_map(|check| {
        let table = catalog.relation_by_oid(check.relation)?;
        let mut potential = catalog.graph.total(resolver.uses(&check.uses));
        // A check stores nothing, so it may read the clock.
        potential.behavior.volatility = Volatility::Immutable;
        let problem = misplaced_use(table, &potential)?;
        Some(fault(table, "constraint", &check.name, vec![Command::Insert, Command::Update], problem))
    });
    triggers.chain(rules).chain(checks).collect()
}

/// Casts and domains are applied wherever a value happens to be, mostly without being named.
pub(super) fn conversion_faults(catalog: &Catalog, picture: &rows::Picture, bodies: &Bodies) -> Vec<(Oid, Error)> {
    let resolver = Resolver(catalog);
    let is_legible = |row: &&rows::Conversion| row.function == 0 || bodies.contains_key(&row.function);
    let fault = |row: &rows::Conversion| {
        let mut needs = resolver.uses(&row.uses);
        resolver.call(row.function, &mut needs);
        let reach = catalog.graph.total(needs).behavior.reach;
        let has_other_shards = catalog.everything.sharded || catalog.everything.reference;
        let needs_others = reach.touches().sharded || reach.writes.reference || reach.changes_schema;
        (needs_others || reach.touches().unsharded && has_other_shards).then(|| {
            let message = format!("{} uses a table whose rows are not on every shard, or writes one", row.description);
            (row.oid, Error::refused(message, "Have it read only reference tables, or call a function explicitly."))
        })
    };
    picture.conversions.iter().filter(is_legible).filter_map(fault).collect()
}

/// Whether code that runs where `table`'s rows are uses tables that are not wholly there.
fn misplaced_use(table: &Relation, potential: &Potential) -> Option<Problem> {
    const IN_THE_APPLICATION: &str = "Do that work in the application, in the same transaction.";
    let reach = potential.behavior.reach;
    let (problem, hint) = match table.distribution {
        _ if reach.changes_schema => ("would change the schema on some shards only", IN_THE_APPLICATION),
        Distribution::Unsharded if !reach.touches().sharded && !reach.writes.reference => return None,
        _ if potential.is_opaque => (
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
        Distribution::Sharded { colo, .. } if potential.colos.iter().any(|&used| used != colo) => (
            "uses a table of another colo, whose rows may lie on other shards",
            "Put both tables in one colo, or do that work in the application.",
        ),
        Distribution::Reference if reach.reads.sharded => {
            ("reads a sharded table, so the copies of the reference table would differ", IN_THE_APPLICATION)
        }
        Distribution::Reference if potential.behavior.volatility != Volatility::Immutable => (
            "uses the clock, a sequence or a random value, so the copies of the reference table would differ",
            "Set the value in the statement itself, or by the column's default.",
        ),
        _ => return None,
    };
    Some((problem.into(), hint))
}

/// Proves that each row which a trigger stores has the key of the row that fired it.
struct Placement<'a> {
    catalog: &'a Catalog,
    bodies: &'a Bodies<'a>,
    table: &'a Relation,
}

impl Placement<'_> {
    fn problem(&self, trigger: &rows::Trigger) -> Option<Problem> {
        let key = self.table.key().map(|(_, key)| &key.name);
        let stores_row =
            trigger.may_change_row() && (trigger.fires_on(Command::Insert) || trigger.fires_on(Command::Update));
        if let (Some(key), Some((_, body))) = (key, self.bodies.get(&trigger.function)) {
            let sets_key =
                body.assigned.iter().any(|name| name.strip_prefix("new.").or(name.strip_prefix("old.")) == Some(key));
            if sets_key || stores_row && body.assigned.iter().any(|name| name == "new") {
                let problem = format!("may change the shard key \"{key}\" after the row was routed");
                return Some((problem, "Compute the key in the statement or in the column's default, and RETURN NEW."));
            }
        }
        let body = self.bodies.get(&trigger.function);
        let replaces_row =
            body.is_some_and(|(_, body)| body.assigned.iter().any(|name| name == "new" || name == "old"));
        let keys = Vec::from_iter(key.filter(|_| !replaces_row).map(|key| Source::TriggerColumn(key.clone())));
        (!self.stays_within_key(trigger.function, &keys, 0)).then(|| {
            let hint =
                "Write tables of the same colo only, give NEW's or OLD's shard key as the key, and do not update keys.";
            ("may write a row whose key belongs to another shard".into(), hint)
        })
    }

    /// `keys` are the values that are known to be the key, inside this function.
    fn stays_within_key(&self, function: Oid, keys: &[Source], depth: usize) -> bool {
        if !self.catalog.graph.total(Node::Call(function)).behavior.reach.writes.sharded {
            return true;
        }
        let Some((row, body)) = self.bodies.get(&function).filter(|_| depth <= MAX_CALL_DEPTH) else { return false };
        let resolver = Resolver(self.catalog);
        let writes_are_safe = body
            .writes
            .iter()
            .all(|write| resolver.relations(&write.table).all(|target| self.is_safe(write, target, keys)));
        let calls_are_safe = body.calls.iter().all(|call| {
            resolver.functions(call).all(|called| {
                let passed = call.arguments.iter().enumerate().filter(|(_, argument)| keys.contains(argument));
                let keys: Vec<_> =
                    passed.flat_map(|(position, _)| self.names_of_argument(called.oid, position)).collect();
                !called.is_built_in() && self.stays_within_key(called.oid, &keys, depth + 1)
                    || !called.reach.writes.sharded
            })
        });
        !row.uses.writes && writes_are_safe && calls_are_safe
    }

    /// How a function can refer to its argument, unless it assigns to it.
    fn names_of_argument(&self, function: Oid, position: usize) -> Vec<Source> {
        let Some((row, Body { assigned, .. })) = self.bodies.get(&function) else { return Vec::new() };
        let is_input = |at: &usize| row.argument_modes.as_ref().and_then(|modes| modes.get(*at)) != Some(&'o');
        let names = row.argument_names.iter().flatten().enumerate();
        match names.filter(|(at, _)| is_input(at)).nth(position) {
            Some((_, name)) if assigned.contains(name) => Vec::new(),
            Some((at, name)) if at != position => vec![Source::Variable(name.clone())],
            Some((_, name)) => vec![Source::Variable(name.clone()), Source::Argument(position)],
            None => vec![Source::Argument(position)],
        }
    }

    fn is_safe(&self, write: &Write, target: &Relation, keys: &[Source]) -> bool {
        let Distribution::Sharded { colo, column } = target.distribution else {
            // A view may stand for a sharded table, with its columns in any order.
            return !target.on_read.reach.reads.sharded || Resolver::storage(target) != Default::default();
        };
        let Some(key) = target.columns.get(column) else { return false };
        let is_other_key = |(name, value): &(String, Source)| {
            *name == key.name && matches!(value, Source::Constant | Source::TriggerColumn(_)) && !keys.contains(value)
        };
        match &write.kind {
            // A reference table's trigger runs on every shard, so it finds any key.
            _ if self.table.key().is_some() && write.conditions.iter().any(is_other_key) => false,
            WriteKind::Delete | WriteKind::Truncate => true,
            WriteKind::Update { columns } => !columns.contains(&key.name),
            WriteKind::Any => false,
            WriteKind::Insert { columns, rows } => {
                let position =
                    columns.as_ref().map_or(Some(column), |names| names.iter().position(|name| *name == key.name));
                let Some((own_colo, _)) = self.table.key() else { return false };
                let is_key = |value: Source| match &value {
                    Source::TableColumn(column, tables) => self.is_stored_key(column, tables),
                    _ => keys.contains(&value),
                };
                own_colo == colo
                    && rows.iter().all(|row| position.and_then(|at| self.value_at(row, at)).is_some_and(is_key))
            }
        }
    }

    /// Whether the column is the key of each of the tables that has it. An unknown table is a transition table.
    fn is_stored_key(&self, column: &str, names: &[Name]) -> bool {
        let tables = names.iter().flat_map(|name| {
            let known: Vec<_> = Resolver(self.catalog).relations(name).collect();
            if known.is_empty() { vec![self.table] } else { known }
        });
        let mut holders = tables.filter(|table| table.column_position(column).is_some()).peekable();
        holders.peek().is_some() && holders.all(|table| table.key().is_some_and(|(_, key)| key.name == column))
    }

    fn value_at(&self, row: &[Source], position: usize) -> Option<Source> {
        let known = row.iter().take_while(|source| **source != Source::Several);
        let mut values = known.flat_map(|source| match source {
            Source::TriggerRow => {
                self.table.columns.iter().map(|column| Source::TriggerColumn(column.name.clone())).collect()
            }
            single => vec![single.clone()],
        });
        values.nth(position)
    }
}
