//! Gives each table its distribution. A partition or inheritance child takes its parents'; any other table follows the
//! rules.

use foldhash::HashMap;

use super::Link;
use crate::changes::in_order;
use crate::{Catalog, Generated, Oid, Relation, RelationKind};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{Distribution, KeyType, Rules, ShardMap};

/// A sequence with a range this small is expected to reach its end, so all of its values must be at hand.
const SHORT_SEQUENCE: u64 = 1 << 16;

/// `objects` are in order, and have just been rebuilt.
pub fn assign(catalog: &mut Catalog, objects: &[Oid], rules: &Rules, map: &ShardMap) {
    for oid in parents_first(catalog, objects) {
        let placed = catalog.relation_by_oid(oid).and_then(|table| of(catalog, table, rules).ok());
        if let (Some(placed), Some(table)) = (placed, catalog.user.relations.by_oid_mut(oid)) {
            (table.distribution, table.key_type) = placed;
        }
    }
    if map.shard_count() > 1 && !rules.sharded.is_empty() {
        objects.iter().for_each(|&oid| spread_sequence(catalog, oid));
    }
}

/// How a relation is distributed, given its parents, or its fault. One with a fault counts as unsharded.
pub fn of(catalog: &Catalog, table: &Relation, rules: &Rules) -> Result<(Distribution, Option<KeyType>)> {
    let distribution = place(catalog, table, rules)?;
    Ok((distribution, key_type(catalog, table, distribution, rules)?))
}

fn parents_first(catalog: &Catalog, objects: &[Oid]) -> Vec<Oid> {
    let tables = || objects.iter().filter_map(|&oid| catalog.user.relations.by_oid(oid));
    let is_pending = |&&oid: &&Oid| objects.binary_search(&oid).is_ok() && catalog.relation_by_oid(oid).is_some();
    let mut waiting: HashMap<Oid, usize> =
        tables().map(|table| (table.oid, table.parents.iter().filter(is_pending).count())).collect();
    let mut order: Vec<Oid> = tables().map(|table| table.oid).filter(|oid| waiting.get(oid) == Some(&0)).collect();
    let mut next = 0;
    while let Some(table) = order.get(next).and_then(|&oid| catalog.relation_by_oid(oid)) {
        for child in &table.children {
            let Some(parents_left) = waiting.get_mut(child) else { continue };
            *parents_left = parents_left.saturating_sub(1);
            if *parents_left == 0 {
                order.push(*child);
            }
        }
        next += 1;
    }
    order
}

fn place(catalog: &Catalog, table: &Relation, rules: &Rules) -> Result<Distribution> {
    let inherited = |parent: &Relation| match parent.key() {
        Some((colo, key)) => table.column_position(&key.name).map(|column| Distribution::Sharded { colo, column }),
        None => Some(parent.distribution),
    };
    let mut inherited = table.parents.iter().filter_map(|&parent| inherited(catalog.relation_by_oid(parent)?));
    let Some(first) = inherited.next() else {
        return if table.kind == RelationKind::Table { table.classify(rules) } else { Ok(Distribution::Unsharded) };
    };
    if inherited.any(|other| other != first) {
        let message = format!("{table} inherits from tables that are distributed differently");
        return Err(Error::refused(message, "Give it parents with one shard key, or copy their columns with LIKE."));
    }
    if first != Distribution::Unsharded && table.kind != RelationKind::Table {
        let message = format!("{table} is a temporary or foreign child of a table that lies on several shards");
        return Err(Error::refused(message, "Make it an ordinary table, or copy the parent's columns with LIKE."));
    }
    Ok(first)
}

fn key_type(catalog: &Catalog, table: &Relation, distribution: Distribution, rules: &Rules) -> Result<Option<KeyType>> {
    let Distribution::Sharded { column, .. } = distribution else { return Ok(None) };
    let Some(key) = table.columns.get(column) else { return Ok(None) };
    let refuse =
        |problem: String, hint| Error::refused(format!("shard key \"{}\" of {table} {problem}", key.name), hint);
    let key_type = KeyType::from_oid(catalog.base_type(key.type_oid)).ok_or_else(|| {
        refuse(format!("has the unsupported type {}", key.type_name), "Use text, varchar, an integer type or uuid.")
    })?;
    if let Some(declared) = rules.declared_type(&table.schema, &table.name, &key.name).filter(|&of| of != key_type) {
        let problem = format!("has type {}, but the configured data_type is {declared}", key.type_name);
        return Err(refuse(problem, "Change the column's type, or `data_type` in its [[sharded_tables]] rule."));
    }
    if !catalog.is_deterministic(key.collation) {
        let hint =
            "Equal keys must have equal bytes: use a deterministic collation, and normalize keys before storing them.";
        return Err(refuse("has a nondeterministic collation".into(), hint));
    }
    if key.generated == Generated::Expression {
        return Err(refuse(
            "is a generated column".into(),
            "Make it an ordinary column, and give its value on INSERT.",
        ));
    }
    Ok(Some(key_type))
}

/// The sequences that a table owns, or that its defaults take values from.
pub fn sequences_of(catalog: &Catalog, table: Oid) -> Vec<Oid> {
    let in_defaults =
        catalog.rows_of(table).columns.iter().flat_map(|column| column.default_relations.iter().flatten());
    let all = in_defaults.chain(catalog.links.get(&Link::OwnedBy(table))).copied();
    in_order(all.filter(|&oid| !catalog.rows_of(oid).sequences.is_empty()).collect())
}

/// Marks a sequence from which every shard takes values. A sequence is kept to the home shard only if no sharded table
/// uses it, and either another table uses it, or it has `CYCLE` or too few values to share out.
fn spread_sequence(catalog: &mut Catalog, oid: Oid) {
    let Some(row) = catalog.rows_of(oid).sequences.first() else { return };
    let users = || row.owner.iter().map(|(table, _)| table).chain(catalog.links.get(&Link::DefaultUses(oid)));
    let is_sharded = |&user: &Oid| catalog.relation_by_oid(user).is_some_and(|table| table.key().is_some());
    let is_long = row.max.abs_diff(row.min) > SHORT_SEQUENCE;
    let spreads = users().any(is_sharded) || users().next().is_none() && !row.cycles && is_long;
    if let Some(Relation { kind: RelationKind::Sequence { is_spread }, .. }) = catalog.user.relations.by_oid_mut(oid) {
        *is_spread = spreads;
    }
}
