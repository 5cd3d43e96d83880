//! What one object's rows say about other objects. The catalog indexes these links, to find what a change affects.

use foldhash::HashSet;

use crate::changes::in_order;
use crate::phrases::QualifiedName;
use crate::rows::{CatalogRows, FunctionRow};
use crate::{Catalog, FIRST_USER_OID, Oid, TEMPORARY_SCHEMA, code};
use shardwire_sql::lexer::Lexed;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Link {
    /// Its code uses this function or relation.
    Uses(Oid),
    /// Its source text has this name, which may stand for any object that has it, now or later.
    Names(String),
    Inherits(Oid),
    /// It has a foreign key to this table.
    References(Oid),
    /// It is a sequence that a column of this table owns.
    OwnedBy(Oid),
    /// The default of one of its columns names this relation, such as a sequence.
    DefaultUses(Oid),
    /// It is a temporary table with an index of this name.
    TemporaryIndex(String),
    /// It has a trigger of the key across shards with this id.
    KeyTrigger(String),
}

impl Catalog {
    /// The objects that have this link, in order.
    pub(crate) fn linked(&self, link: &Link) -> Vec<Oid> {
        in_order(self.links.get(link).copied().collect())
    }
}

pub fn of(catalog: &Catalog, rows: &CatalogRows) -> HashSet<Link> {
    let in_code = rows.all_uses().flat_map(|uses| uses.functions.iter().chain(&uses.relations)).copied();
    let called = (rows.triggers.iter().map(|trigger| trigger.function))
        .chain(rows.operators.iter().map(|operator| operator.function))
        .chain(rows.conversions.iter().map(|conversion| conversion.function))
        .chain(rows.event_triggers.iter().map(|trigger| trigger.function))
        .chain(rows.functions.iter().flat_map(|function| function.steps.iter().flatten().copied()));
    let may_change = |&oid: &Oid| oid >= FIRST_USER_OID || catalog.user.functions.by_oid(oid).is_some();
    let is_temporary = rows.relations.iter().any(|relation| relation.schema == TEMPORARY_SCHEMA);
    (in_code.chain(called).filter(may_change).map(Link::Uses))
        .chain(rows.functions.iter().flat_map(names_in).map(Link::Names))
        .chain(rows.key_triggers.iter().map(|trigger| Link::KeyTrigger(trigger.key.clone())))
        .chain(rows.inheritance.iter().map(|row| Link::Inherits(row.parent)))
        .chain(rows.foreign_keys.iter().map(|key| Link::References(key.target)))
        .chain(rows.sequences.iter().filter_map(|sequence| Some(Link::OwnedBy(sequence.owner?.0))))
        .chain(
            rows.columns
                .iter()
                .flat_map(|column| column.default_relations.iter().flatten())
                .copied()
                .map(Link::DefaultUses),
        )
        .chain(rows.indexes.iter().filter(|_| is_temporary).map(|index| Link::TemporaryIndex(index.name.clone())))
        .collect()
}

/// The links by which code may use this object.
pub fn to(catalog: &Catalog, oid: Oid) -> impl Iterator<Item = Link> {
    let objects = &catalog.user;
    let names = [
        objects.relations.by_oid(oid).map(|relation| &relation.name),
        objects.functions.by_oid(oid).map(|function| &function.name),
        objects.operators.by_oid(oid).map(|operator| &operator.name),
        objects.types.by_oid(oid).map(|of| &of.name),
    ];
    names.into_iter().flatten().cloned().map(Link::Names).chain([Link::Uses(oid)])
}

/// Every name that the call graph or a trigger's proof may look up for this function.
fn names_in(function: &FunctionRow) -> Vec<String> {
    let Some(body) = &function.body else { return Vec::new() };
    let lexed = function.source.as_deref().and_then(|source| Lexed::new(source).ok());
    let words = lexed.iter().flat_map(Lexed::statements).flat_map(|statement| code::names_in(&statement));
    let sequences = body.calls.iter().filter_map(|call| Some(QualifiedName::parse(call.literal.as_deref()?)?.name));
    let objects = (body.reads.iter())
        .chain(body.writes.iter().map(|write| &write.table))
        .chain(body.calls.iter().map(|call| &call.function));
    objects
        .map(|object| object.name.clone())
        .chain(body.operators.iter().cloned())
        .chain(sequences)
        .chain(words)
        .collect()
}
