//! Applies a schema change on all its shards in the client's transaction, then checks the catalog that results.
//!
//! A refusal is an error like any other, so the change is rolled back everywhere.

use foldhash::HashSet;

use super::{
    DdlOutcome, adapt, all_shards, copies, foreign_keys, join, missing_keys, observe, on_each, other_shards, review,
    sequences, table_locks, value,
};
use crate::Execution;
use crate::keys::{self, install};
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::sqlstate;
use shardwire_catalog::queries::oid_array;
use shardwire_catalog::{Catalog, Effects, Oid, Relation};
use shardwire_cluster::connection::{ReplyAction, SequenceOwner};
use shardwire_cluster::store::change_log::OBJECTS_CHANGED;
use shardwire_planner::ddl::{Change, LateValidation, Scope};
use shardwire_txn::transaction::Transaction;

/// A query whose result differs between any two running servers, and which needs no privilege.
const SERVER: &str = "SELECT pg_catalog.concat(EXTRACT(epoch FROM pg_catalog.pg_postmaster_start_time()), ' ', \
    pg_catalog.current_setting('port'))";

pub async fn apply(change: &Change, effects: &Effects, execution: &mut Execution<'_>) -> Result<DdlOutcome> {
    let before = execution.txn.catalog().clone();
    let home = ShardSet::one(ShardId::HOME);
    join(execution.txn, &home, Access::Write, effects).await?;
    if change.scope == Scope::Temporary {
        let counters = execution.txn.catalog_counters().await?;
        let outcome = on_each(execution, &home, &change.text).await?;
        execution.txn.refresh_private_catalog(&[], Some(&counters)).await?;
        return execution.txn.catalog().fault_beyond(&before).cloned().map_or(Ok(outcome), Err);
    }
    let mut outcome = attempt_validated(change, &before, execution).await?;
    let txn = &mut *execution.txn;
    if txn.changed_schema() && !txn.holds_routers() && review::reroutes(&txn.database().catalog(), txn.catalog()) {
        // `hold_routers` waits for all other transactions, and they may be waiting for this statement's locks. So the
        // statement is undone first, and run again afterwards.
        if change.is_repeatable {
            end_savepoint(txn, "ROLLBACK TO shardwire_change").await?;
            txn.take_notices().for_each(drop);
        }
        txn.hold_routers().await?;
        if change.is_repeatable {
            end_savepoint(txn, "RELEASE shardwire_change").await?;
            outcome = attempt_validated(change, &before, execution).await?;
        }
    }
    if change.is_repeatable {
        end_savepoint(execution.txn, "RELEASE shardwire_change").await?;
    }
    copies::align(execution.txn, &before).await?;
    sequences::follow(execution.txn, &before, &change.unparks).await?;
    let changed = execution.txn.catalog().objects_changed_since(&before);
    if !changed.is_empty() {
        announce(execution.txn, &changed).await?;
    }
    Ok(outcome)
}

/// A shard validates a foreign key against its own rows, so it may miss parents that others have. If it does, the
/// statement runs again without that, and the router validates the key.
async fn attempt_validated(change: &Change, before: &Catalog, execution: &mut Execution<'_>) -> Result<DdlOutcome> {
    let is_sharded = all_shards(execution.txn).len() > 1;
    let lacks_parent = |error: &Error| is_sharded && error.code() == sqlstate::FOREIGN_KEY_VIOLATION;
    let mut late = change.late_validation.as_ref().filter(|late| late.is_required);
    let mut outcome = attempt(change, late, before, execution).await;
    if outcome.as_ref().is_err_and(lacks_parent) && late.is_none() && change.late_validation.is_some() {
        for shard in all_shards(execution.txn).iter() {
            let connection = execution.txn.connection(shard)?;
            // Other shards may have failed in the same way.
            _ = connection.settle().await;
            connection.query("ROLLBACK TO shardwire_change; RELEASE shardwire_change", ReplyAction::Swallow);
            connection.settle().await?;
            connection.take_notices();
        }
        late = change.late_validation.as_ref();
        outcome = attempt(change, late, before, execution).await;
    }
    let has_sharded_tables = !execution.txn.topology().rules.sharded.is_empty();
    let outcome = outcome.map_err(|error| {
        let is_in_code = error.field(b'W').is_some_and(|context| context.to_uppercase().contains("ALTER TABLE"));
        let was_validated_locally = is_in_code && has_sharded_tables || late.is_some_and(|late| late.misses_some);
        if lacks_parent(&error) && was_validated_locally { misjudged(&error) } else { error }
    })?;
    foreign_keys::validate(change, late, before, execution.txn).await.map(|()| outcome)
}

fn misjudged(error: &Error) -> Error {
    Error::refused(
        "a shard found a row without its parent, and this statement cannot look for the parent on other shards",
        "Add the foreign key with an ALTER TABLE .. ADD CONSTRAINT of its own, outside any procedural code. \
         Give a table the key before you attach it as a partition.",
    )
    .with_detail(error.message())
}

async fn attempt(
    change: &Change,
    late: Option<&LateValidation>,
    before: &Catalog,
    execution: &mut Execution<'_>,
) -> Result<DdlOutcome> {
    let all = all_shards(execution.txn);
    execution.txn.join(&all, Access::Write).await?;
    for shard in all.iter().filter(|_| change.is_repeatable) {
        execution.txn.connection(shard)?.run("SAVEPOINT shardwire_change");
    }
    let counters = execution.txn.catalog_counters().await?;
    let outcome = match change.scope {
        Scope::Observed { is_opaque, may_diverge, .. } => {
            match observe::run(&change.text, is_opaque, may_diverge, execution).await? {
                (outcome, observe::Changed::Nothing) if before.has_key_triggers() => {
                    return keys::settle(&Effects::default(), execution.txn).await.map(|()| outcome);
                }
                (outcome, observe::Changed::Nothing) => return Ok(outcome),
                (outcome, observe::Changed::Schema) => outcome,
            }
        }
        scope => {
            announce(execution.txn, &[]).await?;
            sequences::unpark(execution.txn, &change.unparks)?;
            let shards = if scope == Scope::EveryServer { one_shard_per_server(execution.txn).await? } else { all };
            let cut_keys = review::cut_keys(change, execution.txn).await?;
            let text = foreign_keys::prepare(change, late, before, execution.txn).await?;
            let outcome = if scope == Scope::EveryShard && change.is_repeatable && shards.len() > 1 {
                table_locks::on_all(execution, text).await?
            } else {
                on_each(execution, &shards, text).await?
            };
            cut_keys.map_or(Ok(outcome), Err)?
        }
    };
    execution.txn.schema_changed(Some(&counters)).await?;
    missing_keys::follow(execution.txn, before).await?;
    let after = execution.txn.catalog().clone();
    let is_rewritten = |table: &Relation| before.relation_by_oid(table.oid).is_some_and(|old| old.file != table.file);
    if after.relations_beyond(before).any(|table| is_rewritten(table) && !after.cross_shard_keys(table).is_empty()) {
        // A new serial column has the same numbers on every shard until this renumbers them, and a key would see that.
        sequences::follow(execution.txn, before, &[]).await?;
    }
    install::follow(execution.txn, before).await?;
    adapt::follow(execution.txn, before).await?;
    review::check(change, before, execution.txn).await.map(|()| outcome)
}

/// Has the routers read these objects again, once the transaction commits. It fails during a reshard, so it also comes
/// before a change, with no objects.
pub async fn announce(txn: &mut Transaction, objects: &[Oid]) -> Result<()> {
    let topology = txn.topology().clone();
    // The log's ids come from a sequence, whose value `lastval` must not show to the client.
    let home = txn.connection(ShardId::HOME)?;
    home.close_draws();
    home.sequence_owner = SequenceOwner::Unknown;
    txn.query(ShardId::HOME, OBJECTS_CHANGED, &[topology.secret.expose(), &oid_array(objects)]).await.map(drop)
}

pub async fn one_shard_per_server(txn: &mut Transaction) -> Result<ShardSet> {
    let (mut servers, mut shards) = (HashSet::default(), ShardSet::one(ShardId::HOME));
    servers.insert(value(txn, ShardId::HOME, SERVER, &[]).await?);
    for shard in other_shards(txn).iter() {
        if servers.insert(value(txn, shard, SERVER, &[]).await?) {
            shards.insert(shard);
        }
    }
    Ok(shards)
}

async fn end_savepoint(txn: &mut Transaction, sql: &str) -> Result<()> {
    for shard in all_shards(txn).iter() {
        txn.query(shard, sql, &[]).await?;
    }
    Ok(())
}
