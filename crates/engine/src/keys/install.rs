//! Follows a schema change with what enforces its keys across shards, in the same transaction.

use std::collections::{BTreeMap, BTreeSet};

use super::calls::{KeyFunction, call};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::sqlstate;
use shardwire_catalog::{Catalog, CrossShardKey, Effects, KeyKind, Relation};
use shardwire_planner::ddl::LateValidation;
use shardwire_sql::quote;
use shardwire_txn::transaction::Transaction;

/// Installs the keys of the tables that differ from `before`, and removes those that are gone.
pub async fn follow(txn: &mut Transaction, before: &Catalog) -> Result<()> {
    let after = txn.catalog().clone();
    let changed: Vec<&Relation> = after.relations_beyond(before).collect();
    let keys = changed.iter().flat_map(|table| after.cross_shard_keys_around(table));
    let wanted: BTreeMap<String, CrossShardKey> = keys
        .filter(|key| txn.topology().shards.len() > 1 && after.can_enforce(key))
        .map(|key| (key.id.clone(), key))
        .collect();
    let former = before.relations_beyond(&after).flat_map(|table| before.key_triggers(table));
    let present = former.chain(changed.iter().flat_map(|table| after.key_triggers(table)));
    let unwanted: BTreeSet<&str> = present.filter(|id| !wanted.contains_key(*id)).collect();
    if wanted.is_empty() && unwanted.is_empty() {
        return Ok(());
    }
    let shards = migrated_shards(txn).await?;
    for id in unwanted {
        for shard in shards.iter() {
            call(txn, shard, "drop_key", &[id]).await?;
        }
    }
    for key in wanted.values() {
        // `ALTER COLUMN .. USING` changes values without firing a trigger.
        let was_rewritten = before.relation_by_oid(key.table.oid).is_some_and(|old| old.file != key.table.file);
        install(key, was_rewritten, &shards, txn).await.map_err(|error| explain(error, key))?;
    }
    txn.schema_changed(None).await
}

async fn migrated_shards(txn: &mut Transaction) -> Result<ShardSet> {
    for shard in txn.topology().shards.clone() {
        shard.migrate().await?;
    }
    Ok(txn.topology().map.all_shards().clone())
}

async fn install(key: &CrossShardKey<'_>, was_rewritten: bool, shards: &ShardSet, txn: &mut Transaction) -> Result<()> {
    // The claims of all shards are made again together, or not at all.
    for rebuilds in [was_rewritten, true] {
        let mut rebuilt = 0;
        for shard in shards.iter() {
            let (function, values) = key.installation(shard, shards.len(), rebuilds);
            let values: Vec<&str> = values.iter().map(String::as_str).collect();
            rebuilt += usize::from(call(txn, shard, function, &values).await?.concat() == [Some("t".to_owned())]);
        }
        if rebuilt == 0 {
            return Ok(());
        } else if rebuilt == shards.len() {
            break;
        }
    }
    check_rows(key, shards, txn).await
}

/// Has each shard post what its rows need of the key, and then does that.
async fn check_rows(key: &CrossShardKey<'_>, shards: &ShardSet, txn: &mut Transaction) -> Result<()> {
    for shard in shards.iter() {
        KeyFunction::Apply(&key.id).run(txn, (shard, shard), "fill", &[]).await?;
    }
    super::settle(&Effects::default(), txn).await
}

fn explain(error: Error, key: &CrossShardKey) -> Error {
    match &*error.code() {
        sqlstate::UNIQUE_VIOLATION => {
            let detail = error.field(b'D').map(|detail| detail.replace(") already exists.", ") is duplicated."));
            let error = error.with_field(b'M', format!("could not create unique index \"{}\"", key.name));
            detail.into_iter().fold(error, Error::with_detail)
        }
        sqlstate::INSUFFICIENT_PRIVILEGE => Error::refused(
            format!("{key} cannot be enforced across shards: {}", error.message()),
            "The role in the shards' URLs must be a member of the table's owner, who must be able to read all its rows.",
        ),
        _ => error,
    }
}

/// The foreign keys that a statement would have each shard validate against its own rows alone.
fn revalidated<'a>(late: &LateValidation, catalog: &'a Catalog) -> Vec<CrossShardKey<'a>> {
    let keys = catalog.relation_by_oid(late.table).map(|table| catalog.cross_shard_keys_around(table));
    let is_due = |key: &CrossShardKey| match key.kind {
        KeyKind::Foreign { is_validated: true, .. } => late.changes_types,
        KeyKind::Foreign { .. } => key.table.oid == late.table && late.validated.iter().any(|name| name == key.name),
        KeyKind::Unique { .. } => false,
    };
    keys.into_iter().flatten().filter(|key| catalog.enforces(key) && is_due(key)).collect()
}

/// Keeps the coming statement from validating them. Postgres skips a key that is valid if asked to validate it, and one
/// that is not if a column's type changes.
pub async fn postpone_validation(late: &LateValidation, before: &Catalog, txn: &mut Transaction) -> Result<()> {
    for key in revalidated(late, before) {
        mark_validated(&key, matches!(key.kind, KeyKind::Foreign { is_validated: false, .. }), txn).await?;
    }
    Ok(())
}

/// Validates what the statement has added, and what [`postpone_validation`] kept from it.
pub async fn validate(late: &LateValidation, before: &Catalog, txn: &mut Transaction) -> Result<()> {
    let (after, shards) = (txn.catalog().clone(), txn.topology().map.all_shards().clone());
    let Some((old, table)) = before.relation_by_oid(late.table).zip(after.relation_by_oid(late.table)) else {
        return Ok(());
    };
    let mut keys: Vec<_> = revalidated(late, before).iter().filter_map(|key| after.cross_shard_key(&key.id)).collect();
    let is_new = |name: &&str| late.adds && before.unvalidated_foreign_keys(old).all(|former| former != *name);
    for name in after.unvalidated_foreign_keys(table).filter(is_new) {
        match after.cross_shard_keys(table).into_iter().find(|key| key.name == name && key.parent().is_some()) {
            Some(key) => keys.push(key),
            None => {
                let sql = format!("ALTER TABLE {} VALIDATE CONSTRAINT {}", table.sql(), quote::name(name));
                for shard in shards.iter() {
                    txn.query(shard, &sql, &[]).await?;
                }
            }
        }
    }
    for key in keys {
        check_rows(&key, &shards, txn).await?;
        mark_validated(&key, true, txn).await?;
    }
    txn.schema_changed(None).await
}

async fn mark_validated(key: &CrossShardKey<'_>, is_validated: bool, txn: &mut Transaction) -> Result<()> {
    let shards: Vec<ShardId> = txn.topology().map.all_shards().iter().collect();
    for shard in shards {
        let values = [&*key.table.schema, &key.table.name, key.name, &is_validated.to_string()];
        call(txn, shard, "mark_validated", &values).await?;
    }
    Ok(())
}
