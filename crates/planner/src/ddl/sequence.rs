//! Statements that move a sequence, after which the shards' copies must be set apart again.

use foldhash::HashSet;

use super::splice;
use crate::Context;
use shardwire_catalog::{Oid, Relation, RelationKind};
use shardwire_sql::lexer::Statement;
use shardwire_sql::utility::{Kind, Select, TableAction};

/// `SELECT setval(...)`, with any clauses after it.
#[derive(Debug)]
pub struct SetSequence {
    /// The same query, giving the arguments of each call as three texts.
    pub arguments: String,
    pub reads_tables: bool,
}

/// Whether the query starts with `setval` or `pg_catalog.setval`.
pub fn may_set(statement: &Statement) -> bool {
    [1, 3].into_iter().any(|at| statement.name(at).is_some_and(|name| name == "setval"))
}

pub fn plan(statement: &Statement, select: &Select) -> Option<SetSequence> {
    let call = select.item.as_ref().filter(|call| call.function.is_built_in("setval"))?;
    let arguments: Vec<_> = call.arguments.iter().map(|argument| statement.slice(argument.range())).collect();
    let (sequence, value, is_called) = match arguments[..] {
        [sequence, value] => (sequence, value, "true"),
        [sequence, value, is_called] => (sequence, value, is_called),
        _ => return None,
    };
    let texts = format!("({sequence})::regclass::text, ({value})::int8::text, ({is_called})::bool::text");
    Some(SetSequence { arguments: splice(statement, &[(call.span, &texts)]), reads_tables: select.reads_tables })
}

/// The parked sequences whose limits an `ALTER SEQUENCE` or `ALTER TABLE` of `target` may move.
pub fn narrowed(target: &Relation, kind: &Kind, context: &Context) -> Vec<Oid> {
    let moves_limits = |action| matches!(action, &TableAction::SetType { .. } | &TableAction::MoveSequenceLimits);
    match kind {
        Kind::AlterSequence { moves_limits: true } if is_parked(target) => vec![target.oid],
        Kind::AlterTable(actions) if actions.iter().any(moves_limits) => parked_of([target].into_iter(), context),
        _ => Vec::new(),
    }
}

/// The parked sequences that these tables own.
pub fn parked_of<'a>(tables: impl Iterator<Item = &'a Relation>, context: &Context) -> Vec<Oid> {
    let tables: HashSet<Oid> = tables.map(|table| table.oid).collect();
    let is_owned = |sequence: &Relation| {
        sequence.sequence.and_then(|options| options.owner).is_some_and(|(table, _)| tables.contains(&table))
    };
    context.catalog.relations().filter(|found| is_parked(found) && is_owned(found)).map(|found| found.oid).collect()
}

fn is_parked(relation: &Relation) -> bool {
    relation.kind == RelationKind::Sequence { is_spread: false }
}
