//! Prepares the foreign keys across shards for a schema change, and validates those that no shard could.

use super::{all_shards, value};
use crate::keys::calls::call;
use crate::keys::install;
use shardwire_base::error::Result;
use shardwire_base::placement::ShardId;
use shardwire_catalog::{Catalog, CrossShardKey, KeyKind, Relation};
use shardwire_planner::ddl::{Change, LateValidation, Text};
use shardwire_sql::quote;
use shardwire_txn::transaction::Transaction;

const CAN_ADD_NOT_VALID_TO_PARTITIONED: &str =
    "SELECT pg_catalog.current_setting('server_version_num')::int4 >= 180000";

/// Returns the text that the shards are to run.
pub async fn prepare<'a>(
    change: &'a Change,
    late: Option<&'a LateValidation>,
    before: &Catalog,
    txn: &mut Transaction,
) -> Result<&'a Text> {
    let keys = |ids: &[String]| ids.iter().filter_map(|id| before.cross_shard_key(id)).collect::<Vec<_>>();
    for key in keys(&change.altered_keys.restored) {
        on_all(txn, "restore_foreign_key", key.table, key.name, false).await?;
    }
    let Some(late) = late else { return Ok(&change.text) };
    // Postgres does not validate a key that is `NOT VALID` when a column's type changes. A restored one is so already.
    for key in keys(&change.altered_keys.retyped).iter().filter(|key| !key.has_stand_in()) {
        on_all(txn, "mark_validated", key.table, key.name, false).await?;
    }
    let Some(on_partitions) = &late.on_partitions else { return Ok(&late.text) };
    if value(txn, ShardId::HOME, CAN_ADD_NOT_VALID_TO_PARTITIONED, &[]).await? == "t" {
        return Ok(&late.text);
    }
    for (_, sql) in on_partitions {
        for shard in all_shards(txn).iter() {
            txn.query(shard, sql, &[]).await?;
        }
    }
    txn.schema_changed(None).await?;
    let after = txn.catalog().clone();
    for partition in on_partitions.iter().filter_map(|&(oid, _)| after.relation_by_oid(oid)) {
        for name in newly_unvalidated(partition, late, before, &after) {
            // A key across shards is checked once the table has adopted it.
            match after.cross_shard_keys(partition).iter().any(|key| key.name == name) {
                true => on_all(txn, "mark_validated", partition, name, true).await?,
                false => validate_on_each(txn, partition, name).await?,
            }
        }
    }
    Ok(&change.text)
}

/// Validates what [`prepare`] has kept the statement from validating.
pub async fn validate(
    change: &Change,
    late: Option<&LateValidation>,
    before: &Catalog,
    txn: &mut Transaction,
) -> Result<()> {
    let after = txn.catalog().clone();
    let ids = change.altered_keys.retyped.iter().chain(late.into_iter().flat_map(|late| &late.validated));
    let is_unvalidated = |key: &CrossShardKey| matches!(key.kind, KeyKind::Foreign { is_validated: false, .. });
    let mut due: Vec<_> = ids.filter_map(|id| after.cross_shard_key(id)).filter(is_unvalidated).collect();
    let mut has_changed = false;
    if let Some((late, table)) = late.and_then(|late| Some((late, after.relation_by_oid(late.adds_to?)?))) {
        let mut unvalidated = newly_unvalidated(table, late, before, &after);
        for key in after.cross_shard_keys(table).into_iter().filter(|key| key.parent().is_some()) {
            let is_adopted = late.on_partitions.is_some() && !is_unvalidated(&key);
            let is_due = is_adopted || unvalidated.contains(&key.name);
            unvalidated.retain(|name| *name != key.name);
            due.extend(is_due.then_some(key));
        }
        // These have turned out to stay within each shard.
        for name in unvalidated {
            validate_on_each(txn, table, name).await?;
            has_changed = true;
        }
    }
    for key in &due {
        install::check_rows(key, txn).await?;
        on_all(txn, "mark_validated", key.table, key.name, true).await?;
    }
    if has_changed || !due.is_empty() { txn.schema_changed(None).await } else { Ok(()) }
}

/// The names of the table's keys that are `NOT VALID` only because the router has added them so.
fn newly_unvalidated<'a>(
    table: &Relation,
    late: &LateValidation,
    before: &Catalog,
    after: &'a Catalog,
) -> Vec<&'a str> {
    let is_ours = |name: &&str| match late.names.iter().find(|(given, _)| given == name) {
        Some(&(_, is_valid)) => is_valid,
        None => before.unvalidated_foreign_keys(table.oid).all(|former| former != *name),
    };
    after.unvalidated_foreign_keys(table.oid).filter(is_ours).collect()
}

async fn validate_on_each(txn: &mut Transaction, table: &Relation, name: &str) -> Result<()> {
    let sql = format!("ALTER TABLE {} VALIDATE CONSTRAINT {}", table.sql(), quote::name(name));
    for shard in all_shards(txn).iter() {
        txn.query(shard, &sql, &[]).await?;
    }
    Ok(())
}

async fn on_all(txn: &mut Transaction, function: &str, table: &Relation, name: &str, flag: bool) -> Result<()> {
    for shard in all_shards(txn).iter() {
        txn.topology().shard(shard)?.clone().migrate().await?;
        call(txn, shard, function, &[&table.schema, &table.name, name, &flag.to_string()]).await?;
    }
    Ok(())
}
