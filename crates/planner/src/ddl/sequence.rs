//! Statements that move a sequence, after which the shards' copies must be set apart again.

use foldhash::HashSet;

use super::{alter_table, resolve, splice};
use crate::Context;
use shardwire_catalog::phrases::Phrases;
use shardwire_catalog::{Oid, Relation, RelationKind, SYSTEM_SCHEMA};
use shardwire_sql::lexer::Statement;

/// `SELECT setval(...)`, with any clauses after it.
#[derive(Debug)]
pub struct SetSequence {
    /// The same query, giving the arguments of each call as three texts.
    pub arguments: String,
    pub reads_tables: bool,
}

pub fn plan(statement: &Statement) -> Option<SetSequence> {
    let (name, next) = statement.qualified_name(statement.after(0, "select")?)?;
    if name.name != "setval" || name.schema.is_some_and(|schema| schema != SYSTEM_SCHEMA) {
        return None;
    }
    let list = statement.inside(next)?;
    let has_alias =
        statement.name(list.end + 1).is_some() && !statement.is_any(list.end + 1, "from where isnull notnull");
    let item_end = if has_alias { statement.skip(list.end + 1, "as") + 1 } else { list.end + 1 };
    let end = statement.tokens.len();
    let arguments: Vec<_> = statement.items(list).into_iter().map(|item| statement.slice(item)).collect();
    let (sequence, value, is_called) = match arguments[..] {
        _ if item_end < end && !statement.is_any(item_end, "from where") => return None,
        [sequence, value] => (sequence, value, "true"),
        [sequence, value, is_called] => (sequence, value, is_called),
        _ => return None,
    };
    let texts = format!("({sequence})::regclass::text, ({value})::int8::text, ({is_called})::bool::text");
    let reads_tables = (0..end).any(|at| statement.is_word(at, "from"));
    Some(SetSequence { arguments: splice(statement, &[(1..item_end, &texts)]), reads_tables })
}

/// The parked sequences whose limits an `ALTER SEQUENCE` or `ALTER TABLE` may move.
pub fn narrowed(statement: &Statement, context: &Context) -> Vec<Oid> {
    let sequence =
        statement.after(0, "alter sequence").and_then(|at| statement.qualified_name(statement.skip(at, "if exists")));
    if !(0..statement.tokens.len()).any(|at| statement.is_any(at, "maxvalue minvalue as type")) {
        return Vec::new();
    }
    match sequence {
        Some((name, _)) => {
            resolve(&name, context).filter(|found| is_parked(found)).map(|found| found.oid).into_iter().collect()
        }
        None => parked_of(alter_table::target(statement, context).map(|(table, _)| table).into_iter(), context),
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
