//! Gives each table its distribution. A partition or inheritance child takes its parents'; any other table follows the
//! rules.

use foldhash::HashMap;

use crate::{Catalog, Generated, Oid, Relation, RelationKind, Tables, rows};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{Distribution, KeyType, Rules, ShardMap};

pub fn assign(catalog: &mut Catalog, picture: &rows::CatalogRows, rules: &Rules, map: &ShardMap) {
    for oid in parents_first(catalog) {
        let Some(table) = catalog.relation_by_oid(oid) else { continue };
        let placed = place(catalog, table, rules)
            .and_then(|distribution| Ok((distribution, key_type(catalog, table, distribution, rules)?)));
        match (placed, catalog.user.relations.by_oid_mut(oid)) {
            (Ok((distribution, key_type)), Some(table)) => {
                (table.distribution, table.key_type) = (distribution, key_type);
                catalog.everything.merge(Tables::of(&distribution));
            }
            (Err(error), _) => catalog.note_fault(oid, error),
            (Ok(_), None) => {}
        }
    }
    if map.shard_count() > 1 && !rules.sharded.is_empty() {
        spread_sequences(catalog, picture);
    }
}

fn parents_first(catalog: &Catalog) -> Vec<Oid> {
    let mut waiting: HashMap<Oid, usize> = catalog.relations().map(|table| (table.oid, table.parents.len())).collect();
    let mut order: Vec<Oid> =
        catalog.relations().filter(|table| table.parents.is_empty()).map(|table| table.oid).collect();
    let mut next = 0;
    while let Some(table) = order.get(next).and_then(|&oid| catalog.relation_by_oid(oid)) {
        for &child in &table.children {
            let parents_left = waiting.entry(child).or_default();
            *parents_left = parents_left.saturating_sub(1);
            if *parents_left == 0 {
                order.push(child);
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

/// Marks the sequences from which every shard takes values. A sequence is kept to the home shard only if no sharded
/// table uses it, and either another table uses it or it has `CYCLE`.
fn spread_sequences(catalog: &mut Catalog, picture: &rows::CatalogRows) {
    let mut has_sharded_user: HashMap<Oid, bool> = HashMap::default();
    for user in &picture.sequence_users {
        let is_sharded = catalog.relation_by_oid(user.relation).is_some_and(|table| table.key().is_some());
        *has_sharded_user.entry(user.sequence).or_default() |= is_sharded;
    }
    for row in &picture.sequences {
        if let Some(Relation { kind: RelationKind::Sequence { is_spread }, .. }) =
            catalog.user.relations.by_oid_mut(row.relation)
        {
            *is_spread = has_sharded_user.get(&row.relation).copied().unwrap_or(!row.cycles);
        }
    }
}
