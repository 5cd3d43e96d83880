//! Statements that run outside a transaction, one shard after another.
//!
//! Clients see the home shard's catalog, so an index appears there last and disappears there first: the home shard
//! never shows an index that another shard lacks.

use tokio_postgres::types::Type;

use super::{DdlOutcome, all_shards, on_each, other_shards, review, texts_by_shard};
use crate::Execution;
use crate::keys::install;
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::sqlstate;
use shardwire_catalog::queries::oid_array;
use shardwire_catalog::{Catalog, CrossShardKey, Oid, names_in};
use shardwire_cluster::connection::Reply;
use shardwire_cluster::store::change_log::OBJECTS_CHANGED;
use shardwire_planner::ddl::{Concurrent, Text};
use shardwire_sql::quote;
use shardwire_txn::transaction::Transaction;

struct ShardIndex {
    name: String,
    sql: String,
    is_valid: bool,
}

pub async fn maintain(text: &Text, in_transaction: Option<&Text>, execution: &mut Execution<'_>) -> Result<DdlOutcome> {
    let all = all_shards(execution.txn);
    if execution.txn.in_block() || execution.txn.participants().iter().any(|participant| !participant.is_idle()) {
        // Postgres knows which of these statements may run in a transaction.
        execution.txn.join(&all, Access::Read).await?;
        return on_each(execution, &all, in_transaction.unwrap_or(text)).await;
    }
    execution.txn.join_outside(&all).await?;
    in_order(execution.txn, text).await
}

pub async fn apply(change: &Concurrent, execution: &mut Execution<'_>) -> Result<DdlOutcome> {
    let (txn, sql) = (&mut *execution.txn, execution.statement.sql());
    let names = names_in(&execution.statement);
    let may_change_keys = matches!(change, Concurrent::CreateIndex { is_unique: true, .. } | Concurrent::DropIndex(_));
    if may_change_keys {
        txn.refresh_catalog(&names).await?;
    }
    let before = txn.catalog().clone();
    txn.join_outside(&all_shards(txn)).await?;
    announce(txn, &[]).await?;
    // These statements hold no lock at their end, so what they change is told from their names.
    let objects = txn.database().objects_named(&names).await?;
    let outcome = match change {
        Concurrent::CreateIndex { table, name, .. } => create_index(txn, sql, table, name.as_deref()).await,
        Concurrent::DropIndex(text) => in_order(txn, text).await,
        Concurrent::Detach { partition } => {
            check_detach(txn, *partition)?;
            in_order(txn, &Text::Same(sql.into())).await
        }
    };
    let announced = async {
        announce(txn, &objects).await?;
        txn.database().publish_changes(&objects).await
    };
    let announced = announced.await;
    let outcome = outcome.and_then(|outcome| announced.map(|()| outcome))?;
    if may_change_keys && let Err(error) = follow_keys(txn, &before, &objects).await {
        if let Err(error) = drop_unenforced(txn, &before, &objects).await {
            tracing::warn!(%error, "could not drop a unique index whose claims could not be made");
        }
        return Err(error);
    }
    Ok(outcome)
}

/// Has the routers read these objects again. It fails during a reshard.
async fn announce(txn: &Transaction, objects: &[Oid]) -> Result<()> {
    let topology = txn.topology();
    let client = topology.home()?.control().await?;
    client
        .query_typed(OBJECTS_CHANGED, &[(&topology.secret.expose(), Type::TEXT), (&oid_array(objects), Type::TEXT)])
        .await?;
    Ok(())
}

/// Installs or removes the claims of a unique index, in a transaction that the statement's end commits.
async fn follow_keys(txn: &mut Transaction, before: &Catalog, objects: &[Oid]) -> Result<()> {
    let after = txn.database().catalog();
    let mut tables = objects.iter().filter_map(|&oid| after.relation_by_oid(oid));
    if !tables.any(|table| after.key_triggers(table).next().is_some() || !after.cross_shard_keys(table).is_empty()) {
        return Ok(());
    }
    // The claims keep duplicates out until every router knows that the index is gone. If transactions keep the routers
    // from pausing, they have had many seconds to read that.
    if review::allows_duplicates(before, &after)
        && let Err(error) = txn.hold_routers().await
        && error.code() != sqlstate::LOCK_NOT_AVAILABLE
    {
        return Err(error);
    }
    txn.join(&all_shards(txn), Access::Write).await?;
    txn.schema_changed(None).await?;
    install::follow(txn, before).await?;
    let changed = txn.catalog().objects_changed_since(before);
    super::change::announce(txn, &changed).await
}

/// Drops the unique indexes that are new since `before`, after their claims could not be made.
async fn drop_unenforced(txn: &mut Transaction, before: &Catalog, objects: &[Oid]) -> Result<()> {
    txn.roll_back().await?;
    txn.enter().await?;
    txn.join_outside(&all_shards(txn)).await?;
    let after = txn.database().catalog();
    let is_new = |key: &CrossShardKey| {
        let old = before.relation_by_oid(key.table.oid).map(|table| before.cross_shard_keys(table));
        key.parent().is_none() && !after.enforces(key) && old.is_some_and(|old| old.iter().all(|it| it.id != key.id))
    };
    let tables = objects.iter().filter_map(|&oid| after.relation_by_oid(oid));
    for key in tables.flat_map(|table| after.cross_shard_keys(table)).filter(is_new).collect::<Vec<_>>() {
        let name = format!("{}.{}", quote::name(&key.table.schema), quote::name(key.name));
        in_order(txn, &Text::Same(format!("DROP INDEX CONCURRENTLY IF EXISTS {name}"))).await?;
    }
    announce(txn, objects).await?;
    txn.database().publish_changes(objects).await
}

fn check_detach(txn: &Transaction, partition: Oid) -> Result<()> {
    let Some(table) = txn.catalog().relation_by_oid(partition) else { return Ok(()) };
    let lineage: Vec<_> = txn.catalog().lineage(table).iter().skip(1).map(|above| above.oid).collect();
    let refers_above = |key: &CrossShardKey| key.parent().is_some_and(|parent| lineage.contains(&parent.oid));
    let mut keys = txn.catalog().cross_shard_keys_around(table).into_iter().filter(|key| txn.catalog().enforces(key));
    if let Some(key) = keys.find(|key| refers_above(key) || key.has_stand_in() && lineage.contains(&key.table.oid)) {
        let message = format!("{table} cannot be detached outside a transaction, because of the {key}");
        return Err(Error::refused(message, "Detach it without CONCURRENTLY."));
    }
    if table.classify(&txn.topology().rules)? == table.distribution {
        return Ok(());
    }
    let message = format!("by itself, {table} would be distributed in another way than its parent");
    Err(Error::refused(message, "Drop it instead, or empty it and detach it without CONCURRENTLY."))
}

async fn in_order(txn: &mut Transaction, text: &Text) -> Result<DdlOutcome> {
    let mut outcome = DdlOutcome::default();
    for (shard, sql) in all_shards(txn).iter().zip(texts_by_shard(txn, text).await?) {
        outcome = DdlOutcome::of(alone(txn, shard, &sql).await?);
    }
    Ok(outcome)
}

/// Builds an index on each shard. If one fails, the index is dropped from all, since it would otherwise seem to exist
/// everywhere.
async fn create_index(txn: &mut Transaction, sql: &str, table: &str, name: Option<&str>) -> Result<DdlOutcome> {
    let is_this = |index: &ShardIndex| Some(index.name.as_str()) == name;
    let is_new = !indexes(txn, ShardId::HOME, table).await?.iter().any(is_this);
    let mut tried = Vec::new();
    let mut outcome = DdlOutcome::default();
    for shard in other_shards(txn).iter().chain([ShardId::HOME]) {
        let existing = indexes(txn, shard, table).await?;
        // A router that died during an earlier attempt may have left an invalid index, which IF NOT EXISTS would keep.
        for leftover in existing.iter().filter(|index| is_new && is_this(index) && !index.is_valid) {
            drop_index(txn, shard, leftover).await?;
        }
        tried.push((shard, existing));
        match alone(txn, shard, sql).await {
            Ok(replies) => outcome = DdlOutcome::of(replies),
            // The name belongs to an index that this statement did not make, so nothing is dropped.
            Err(error) if error.code() == sqlstate::DUPLICATE_TABLE && tried.len() == 1 => return Err(error),
            Err(error) => {
                if let Err(error) = undo(txn, table, name.filter(|_| is_new), &tried).await {
                    tracing::warn!(%error, "could not drop an index whose concurrent build failed");
                }
                return Err(error);
            }
        }
    }
    Ok(outcome)
}

async fn undo(
    txn: &mut Transaction,
    table: &str,
    name: Option<&str>,
    tried: &[(ShardId, Vec<ShardIndex>)],
) -> Result<()> {
    for (shard, existing) in tried.iter().rev() {
        for index in indexes(txn, *shard, table).await? {
            let is_new =
                existing.iter().all(|old| old.name != index.name || !old.is_valid && Some(old.name.as_str()) == name);
            if is_new && name.is_none_or(|name| name == index.name) {
                drop_index(txn, *shard, &index).await?;
            }
        }
    }
    Ok(())
}

async fn drop_index(txn: &mut Transaction, shard: ShardId, index: &ShardIndex) -> Result<()> {
    alone(txn, shard, &format!("DROP INDEX CONCURRENTLY IF EXISTS {}", index.sql)).await.map(drop)
}

async fn indexes(txn: &mut Transaction, shard: ShardId, table: &str) -> Result<Vec<ShardIndex>> {
    let sql = format!(
        "SELECT relname, indexrelid::pg_catalog.regclass, indisvalid \
         FROM pg_catalog.pg_index JOIN pg_catalog.pg_class c ON c.oid = indexrelid \
         WHERE indrelid = pg_catalog.to_regclass({})",
        quote::literal(table)
    );
    let index = |row: Vec<Option<String>>| {
        let [name, sql, is_valid] = <[_; 3]>::try_from(row).ok()?;
        Some(ShardIndex { name: name?, sql: sql?, is_valid: is_valid? == "t" })
    };
    Ok(Reply::text_rows(&alone(txn, shard, &sql).await?)?.into_iter().filter_map(index).collect())
}

/// Runs a statement in a transaction of its own. Only the home shard's notices reach the client.
async fn alone(txn: &mut Transaction, shard: ShardId, sql: &str) -> Result<Vec<Reply>> {
    let connection = txn.connection(shard)?;
    connection.autocommit(sql);
    let replies = connection.replies().await;
    connection.settle().await?;
    if shard != ShardId::HOME {
        connection.take_notices();
    }
    replies
}
