//! Follows a schema change with what enforces its keys across shards, in the same transaction.

use std::collections::{BTreeMap, BTreeSet};

use super::calls::{KeyFunction, call};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardSet;
use shardwire_base::sqlstate;
use shardwire_catalog::{Catalog, CrossShardKey, Effects, Relation};
use shardwire_txn::transaction::Transaction;

/// Installs the keys of the tables that differ from `before`, and removes those that are gone.
pub async fn follow(txn: &mut Transaction, before: &Catalog) -> Result<()> {
    let after = txn.catalog().clone();
    let changed: Vec<&Relation> = after.relations_beyond(before).collect();
    let keys = changed.iter().flat_map(|table| after.cross_shard_keys_around(table));
    let wanted: BTreeMap<String, CrossShardKey> =
        keys.filter(|_| txn.topology().shards.len() > 1).map(|key| (key.id.clone(), key)).collect();
    let former = before.relations_beyond(&after).flat_map(|table| before.key_triggers(table));
    let present = former.chain(changed.iter().flat_map(|table| after.key_triggers(table)));
    let unwanted: BTreeSet<&str> =
        present.filter(|id| !wanted.contains_key(*id) && after.cross_shard_key(id).is_none()).collect();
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
    txn.schema_changed(None).await?;
    for key in wanted.values().filter(|key| has_other_partitions(key, before, &after)) {
        check_rows(key, txn).await?;
    }
    Ok(())
}

/// Whether a foreign key has lost the parents of a partition, or has gained children that Postgres has not checked.
fn has_other_partitions(key: &CrossShardKey, before: &Catalog, after: &Catalog) -> bool {
    let Some(parent) = key.parent().filter(|_| before.cross_shard_key(&key.id).is_some()) else { return false };
    let partitions = |catalog: &Catalog, table: &Relation| -> BTreeSet<_> {
        let all = catalog.relation_by_oid(table.oid).into_iter().flat_map(|table| catalog.partitions(table));
        all.map(|partition| partition.oid).filter(|&oid| before.relation_by_oid(oid).is_some()).collect()
    };
    !partitions(before, parent).is_subset(&partitions(after, parent))
        || key.has_stand_in() && !partitions(after, key.table).is_subset(&partitions(before, key.table))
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
            let (function, values) = key.installation(shard, txn.topology().map.claim_shards, rebuilds);
            let values: Vec<&str> = values.iter().map(String::as_str).collect();
            rebuilt += usize::from(call(txn, shard, function, &values).await?.concat() == [Some("t".to_owned())]);
        }
        if rebuilt == 0 {
            return Ok(());
        } else if rebuilt == shards.len() {
            break;
        }
    }
    check_rows(key, txn).await
}

/// Has each shard post what its rows need of the key, and then does that.
pub async fn check_rows(key: &CrossShardKey<'_>, txn: &mut Transaction) -> Result<()> {
    for shard in txn.topology().map.all_shards().clone().iter() {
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
