//! Finds the triggers that could tell that keys across shards are enforced only when the client's statement ends.
//!
//! The router runs those, since it enforces the keys after each of their statements.

use foldhash::HashSet;

use super::Link;
use super::triggers::TriggerProblem;
use crate::adapt::line_of;
use crate::code::{Node, Resolver};
use crate::rows::{ForeignKeyAction, FunctionRow, TriggerRow};
use crate::{Catalog, Oid, Relation, Timing, WriteCommand};
use shardwire_sql::lexer::{Lexed, Statement};

const HINT: &str = "Do that work in the application, in the same transaction.";
/// Triggers fire in the order of their names, and this is how those of Postgres's own foreign keys begin.
const CASCADE_NAME: &str = "RI_ConstraintTrigger";
const VIOLATIONS: &str =
    "others integrity_constraint_violation unique_violation foreign_key_violation restrict_violation";

/// A table, and the columns that are assigned unless its rows are deleted.
type Change = (Oid, Option<Vec<i16>>);

pub(super) fn problem(catalog: &Catalog, trigger: &TriggerRow, table: &Relation) -> Option<TriggerProblem> {
    let reached = catalog.graph.reached_from([Node::Call(trigger.function)].into_iter());
    let called = |node: &Node| if let Node::Call(function) = node { catalog.function_row(*function) } else { None };
    let functions: Vec<&FunctionRow> = reached.iter().filter_map(called).collect();
    if functions.iter().any(|function| awaits_check(function) && writes_key(catalog, function.oid)) {
        return Some(("handles the violation of a key across shards, or sets when it is checked".into(), HINT));
    }
    if trigger.is_deferrable && writes_key(catalog, trigger.function) {
        return Some(("may write a key across shards after the last statement has ended".into(), HINT));
    }
    let mut changes: Vec<Change> = functions.iter().flat_map(|function| changes_of(catalog, function)).collect();
    if trigger.timing() == Timing::After && (trigger.name.as_str() > CASCADE_NAME || !trigger.is_for_each_row()) {
        let columns = table.columns.iter().map(|column| column.number).collect();
        changes.extend(trigger.fires_on(WriteCommand::Delete).then_some((table.oid, None)));
        changes.extend(trigger.fires_on(WriteCommand::Update).then_some((table.oid, Some(columns))));
    }
    let writes = functions.iter().flat_map(|function| &function.body).flat_map(|body| &body.writes);
    let written = writes.flat_map(|write| Resolver(catalog).relations(&write.table)).map(|table| table.oid);
    let read = reached.iter().filter_map(|node| if let Node::Read(table) = node { Some(*table) } else { None });
    let late = changed_late(catalog, changes);
    let used = catalog.relation_by_oid(written.chain(read).filter(|oid| late.contains(oid)).min()?)?;
    Some((format!("uses {used}, which a foreign key's action across shards changes only afterwards"), HINT))
}

fn mentions(function: &FunctionRow, test: impl Fn(&Statement, usize) -> bool) -> bool {
    let lexed = function.source.as_deref().filter(|_| function.body.is_some()).and_then(|text| Lexed::new(text).ok());
    lexed.is_some_and(|lexed| line_of(&lexed, test).is_some())
}

/// Whether it has a handler for a key's violation, or a `SET CONSTRAINTS`.
fn awaits_check(function: &FunctionRow) -> bool {
    let has_handler = function.body.as_ref().is_some_and(|body| body.catches_errors);
    mentions(function, |code, at| {
        let is_violation = code.is_any(at, VIOLATIONS)
            || code.is_word(at, "sqlstate") && code.string(at + 1).is_some_and(|state| state.starts_with(b"23"));
        has_handler && is_violation || code.is_word(at, "set") && code.is_word(at + 1, "constraints")
    })
}

fn writes_key(catalog: &Catalog, function: Oid) -> bool {
    catalog.graph.reached_from([Node::Call(function)].into_iter()).into_iter().any(|node| {
        let Node::Write(oid, _) = node else { return false };
        catalog.relation_by_oid(oid).is_some_and(|table| !catalog.cross_shard_keys_around(table).is_empty())
    })
}

/// What a function's own statements may delete and update.
fn changes_of(catalog: &Catalog, function: &FunctionRow) -> Vec<Change> {
    let is_assigned = |name: &str| {
        mentions(function, |code, at| {
            (code.is_word(at, "set") || code.is_symbol(at, ","))
                && code.is_symbol(at + 2, "=")
                && code.name(at + 1).is_some_and(|column| column == name)
        })
    };
    let mut changes = Vec::new();
    for write in function.body.iter().flat_map(|body| &body.writes) {
        let is_referenced = |table: &&Relation| !catalog.linked(&Link::References(table.oid)).is_empty();
        for table in Resolver(catalog).relations(&write.table).filter(is_referenced) {
            let assigned = || table.columns.iter().filter(|it| is_assigned(&it.name)).map(|it| it.number).collect();
            changes.extend(write.commands.contains(&WriteCommand::Delete).then_some((table.oid, None)));
            changes.extend(write.commands.contains(&WriteCommand::Update).then(|| (table.oid, Some(assigned()))));
        }
    }
    changes
}

/// The tables that these changes reach through a foreign key across shards, and through any others from there on.
fn changed_late(catalog: &Catalog, changes: Vec<Change>) -> HashSet<Oid> {
    let mut pending: Vec<(Change, bool)> = changes.into_iter().map(|change| (change, false)).collect();
    let (mut seen, mut late) = (HashSet::default(), HashSet::default());
    while let Some(step) = pending.pop() {
        if !seen.insert(step.clone()) {
            continue;
        }
        let ((parent, assigned), is_late) = step;
        for key in catalog.foreign_keys_to(parent) {
            let columns = match (&assigned, key.on_delete, key.on_update) {
                (None, ForeignKeyAction::Nothing, _) | (Some(_), _, ForeignKeyAction::Nothing) => continue,
                (Some(assigned), ..) if !key.target_columns.iter().any(|it| assigned.contains(it)) => continue,
                (None, ForeignKeyAction::Cascade, _) => None,
                _ => Some(key.columns.clone()),
            };
            let is_late = is_late || catalog.spans_shards(key);
            let child = catalog.relation_by_oid(key.relation).filter(|_| is_late);
            late.extend(child.into_iter().flat_map(|child| catalog.family(child)));
            pending.push(((key.relation, columns), is_late));
        }
    }
    late
}
