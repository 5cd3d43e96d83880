//! Checks a foreign key, and runs its actions, on the shards that have the other table's rows.
//!
//! As in Postgres, a child locks its parent `FOR KEY SHARE`, and whoever removes a parent looks for children only once
//! it has that row's lock. So a racing pair cannot both succeed.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio_postgres::types::Type;

use super::calls::{self, KeyFunction};
use super::drain::{Batch, Step};
use super::parents;
use crate::budget::Budget;
use crate::write::Moves;
use crate::write::key_update::violated_key;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{Distribution, Key, KeyType, ShardId, ShardMap, ShardSet};
use shardwire_base::sqlstate;
use shardwire_base::wire::Format;
use shardwire_catalog::{Catalog, Effects, KeyKind, Relation};
use shardwire_planner::KeyColumn;
use shardwire_txn::transaction::Transaction;

/// Where the two tables of a foreign key have their rows.
struct Ends {
    children: ShardSet,
    parents: ShardSet,
    /// Set if the key is one column, whose value tells the shard on which the parent most likely is.
    guess: Option<Guess>,
    /// The children's shard key is one of its columns.
    has_shard_key: bool,
}

enum Guess {
    ByShardKey(shardwire_base::placement::ColoId, KeyType),
    /// An integer is likely to come from the sequence of the parent's shard.
    BySequence,
}

impl Ends {
    async fn of(id: &str, txn: &mut Transaction) -> Result<Self> {
        if let Some(ends) = Self::known(id, txn.catalog(), &txn.topology().map) {
            return Ok(ends);
        }
        txn.refresh_catalog(&[]).await?;
        Self::known(id, txn.catalog(), &txn.topology().map).ok_or_else(|| {
            Error::new(sqlstate::T_R_SERIALIZATION_FAILURE, "a foreign key has changed while the statement ran")
                .with_hint("Run the transaction again. If this persists, run \"shardwire verify\".")
        })
    }

    fn known(id: &str, catalog: &Catalog, map: &ShardMap) -> Option<Self> {
        let key = catalog.cross_shard_key(id)?;
        let KeyKind::Foreign { parent, parent_columns, columns, .. } = &key.kind else { return None };
        let guess = match (parent.distribution, &parent_columns[..]) {
            (Distribution::Sharded { colo, column }, &[only]) if only == column => {
                parent.key_type.map(|key_type| Guess::ByShardKey(colo, key_type))
            }
            (Distribution::Sharded { .. }, [_]) => Some(Guess::BySequence),
            _ => None,
        };
        let has_shard_key =
            matches!(key.table.distribution, Distribution::Sharded { column, .. } if columns.contains(&column));
        Some(Self { children: shards_of(key.table, map), parents: shards_of(parent, map), guess, has_shard_key })
    }

    /// An entry is a row in Postgres's text format. A wrong guess costs only time.
    fn likely_shard(&self, entry: &str, map: &ShardMap) -> Option<ShardId> {
        let value = entry.strip_prefix('(')?.strip_suffix(')')?.trim_matches('"').as_bytes();
        match self.guess.as_ref()? {
            Guess::ByShardKey(colo, key_type) => Some(map.shard_of(*colo, &key_type.read_text(value)?)),
            Guess::BySequence => {
                let Key::Integer(number) = KeyType::Integer.read_text(value)? else { return None };
                let position = number.checked_sub(1)?.checked_rem_euclid(map.shard_count().try_into().ok()?)?;
                Some(ShardId(position.try_into().ok()?)).filter(|&shard| self.parents.contains(shard))
            }
        }
    }
}

fn shards_of(table: &Relation, map: &ShardMap) -> ShardSet {
    match table.distribution {
        Distribution::Sharded { colo, .. } => map.shards_of(colo).clone(),
        Distribution::Reference => map.all_shards().clone(),
        Distribution::Unsharded => ShardSet::one(ShardId::HOME),
    }
}

/// Locks the parent of each value, and fails if a row of the batch's shard has none.
pub async fn find_parents(batch: Batch, txn: &mut Transaction) -> Result<()> {
    let Batch { key, source, entries: mut missing, .. } = batch;
    let (ends, parent) = (Ends::of(&key, txn).await?, KeyFunction::ParentApply(&key));
    if ends.parents.contains(source) && !matches!(ends.guess, Some(Guess::ByShardKey(..))) {
        missing = parent.filter(txn, source, "find", &missing).await?;
    }
    let mut by_shard = BTreeMap::<_, Vec<_>>::new();
    missing
        .into_iter()
        .for_each(|it| by_shard.entry(ends.likely_shard(&it, &txn.topology().map)).or_default().push(it));
    let mut missing = by_shard.remove(&None).unwrap_or_default();
    for (shard, entries) in by_shard.into_iter().filter_map(|(shard, entries)| Some((shard?, entries))) {
        missing.extend(parent.filter(txn, shard, "find", &entries).await?);
    }
    let absent = parents::lock_by_claims(&key, &mut missing, txn).await?;
    // A parent that moves meanwhile can be missed on both its shards, so a miss counts only the second time.
    for step in ["find", "find_again"] {
        for shard in ends.parents.iter() {
            missing = parent.filter(txn, shard, step, &missing).await?;
        }
    }
    missing.extend(absent);
    KeyFunction::Apply(&key).filter(txn, source, "orphaned", &missing).await.map(drop)
}

/// Fails if a value that is gone from the parent still has children.
pub async fn forbid_children(batch: &Batch, has_fixed_snapshot: bool, txn: &mut Transaction) -> Result<()> {
    let (ends, child) = (Ends::of(&batch.key, txn).await?, KeyFunction::Apply(&batch.key));
    for shard in ends.children.iter() {
        let mut referenced = child.filter(txn, shard, "referenced", &batch.entries).await?;
        for other in ends.parents.iter().filter(|_| batch.step == Step::Removed) {
            let parent = KeyFunction::ParentApply(&batch.key);
            referenced = parent.filter(txn, other, "find_replacement", &referenced).await?;
        }
        child.filter(txn, shard, batch.step.name(), &referenced).await?;
        if has_fixed_snapshot {
            forbid_unseen_children(batch, shard, txn).await?;
        }
    }
    Ok(())
}

/// Deletes or updates the children of the batch's parents, and adds their shards to `reached`. Children that get the
/// shard keys of other shards move there.
pub async fn act(
    batch: &Batch,
    effects: &Effects,
    has_fixed_snapshot: bool,
    reached: &mut ShardSet,
    txn: &mut Transaction,
) -> Result<()> {
    let (ends, catalog) = (Ends::of(&batch.key, txn).await?, txn.catalog().clone());
    let key = catalog.cross_shard_key(&batch.key).and_then(|key| KeyColumn::of(key.table, &catalog));
    let (mut moves, budget) = (Moves::default(), Budget::new(txn));
    for shard in ends.children.iter() {
        if has_fixed_snapshot {
            forbid_unseen_children(batch, shard, txn).await?;
        }
        let acted = KeyFunction::Act(&batch.key).run(txn, (shard, shard), batch.step.name(), &batch.entries).await;
        let new_keys = acted.map_err(|error| match (&key, batch.step) {
            // Another foreign key has looked for a row's new parent on its old shard.
            (Some(key), Step::Updated) if ends.has_shard_key && violated_key(&error, &catalog).is_some() => {
                key.moved().with_detail(error.message())
            }
            _ => error,
        })?;
        for (key, value) in key.iter().cycle().zip(&new_keys) {
            let value = value.as_deref().map(str::as_bytes);
            let owner = key.shard_of_field(value, Format::Text, &txn.topology().map).ok_or_else(|| key.moved())?;
            if owner != shard {
                moves.add(shard, owner, value.and_then(|value| key.key_type.read_text(value)), &budget)?;
            }
        }
        txn.participant(shard)?.expect(effects);
        reached.insert(shard);
    }
    let Some(key) = key.filter(|_| !moves.is_empty()) else { return Ok(()) };
    reached.extend(moves.destinations().iter());
    Box::pin(moves.run(&key, txn)).await
}

/// Whether the deletes of a foreign key make Postgres look for rows that those of another may delete.
pub fn may_wait_for_others(id: &str, catalog: &Catalog) -> bool {
    catalog.cross_shard_key(id).is_some_and(|key| !catalog.tables_checked_on_delete(key.table).is_empty())
}

/// Takes out a batch of deletes that need not wait for any of the others. Postgres runs all the cascades of a row before
/// it looks for the children of what they have deleted.
pub fn next_delete(batches: &mut Vec<Batch>, catalog: &Catalog) -> Option<Batch> {
    let table = |batch: &Batch| catalog.cross_shard_key(&batch.key).map(|key| key.table);
    let tables: BTreeMap<_, _> = batches.iter().filter_map(table).map(|table| (table.oid, table)).collect();
    let is_free = |table: &&&Relation| {
        catalog.tables_checked_on_delete(table).iter().all(|oid| *oid == table.oid || !tables.contains_key(oid))
    };
    let free = tables.values().find(is_free).map(|table| table.oid);
    let at = batches.iter().position(|batch| table(batch).map(|table| table.oid) == free).unwrap_or(0);
    (at < batches.len()).then(|| batches.swap_remove(at))
}

/// Fails with `40001` if a child was committed after the transaction's snapshot. Only another session can see one.
async fn forbid_unseen_children(batch: &Batch, shard: ShardId, txn: &mut Transaction) -> Result<()> {
    let (topology, child) = (Arc::clone(txn.topology()), KeyFunction::Apply(&batch.key));
    let step = if batch.step <= Step::Updated { "versions_of_changed" } else { "versions" };
    // The transaction itself may have locked the table against that session.
    let sql = format!(
        "SELECT shardwire.{}($1, $2, 0, $3::json) FROM (SELECT set_config('lock_timeout', '2s', true) OFFSET 0) limited",
        child.name()
    );
    let (secret, entries) = (topology.secret.expose(), calls::json(&batch.entries));
    let client = topology.shard(shard)?.control().await?;
    let found = client.query_typed(&sql, &[(&secret, Type::TEXT), (&step, Type::TEXT), (&entries, Type::TEXT)]).await;
    drop(client);
    let found = found.map_err(|error| match Error::from(error) {
        error if [sqlstate::LOCK_NOT_AVAILABLE, sqlstate::UNDEFINED_FUNCTION].contains(&&*error.code()) => {
            Error::refused(
                "a transaction with one snapshot cannot check a foreign key across shards whose table is being altered",
                "Use READ COMMITTED, or commit the schema change first.",
            )
        }
        error => error,
    })?;
    let versions = found.iter().map(|row| row.try_get(0)).collect::<Result<Vec<String>, _>>()?;
    child.filter(txn, shard, "unseen", &versions).await.map(drop)
}
