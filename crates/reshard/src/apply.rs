//! Applies one source's changes to its targets, in order. A change that does not hit exactly one row is an error.
//!
//! No client sees the targets yet, so changes go in batches that ignore where transactions begin and end.

use std::collections::{BTreeMap, HashMap, HashSet};

use futures_util::TryFutureExt;
use futures_util::future::try_join_all;
use tokio::sync::Mutex;
use tokio_postgres::SimpleQueryRow;

use super::batch::ApplyBatch;
use super::keys::Conflicts;
use super::pgoutput::Cell;
use super::plan::SourceShard;
use super::statement::ApplyStatement;
use super::table::{MovedTable, RowDestination};
use super::{ReshardPlan, lookup, target};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_catalog::Oid;
use shardwire_cluster::store::mismatch;
use shardwire_sql::quote;

/// Commits need not be durable, since a crash of a target ends the run anyway. Sequential scans are off, so that plans
/// made while a table is small still use its indexes later.
const SETTINGS: &str = "SET synchronous_commit = off; SET enable_seqscan = off";
/// Makes values print exactly for the rest of a batch, when they are to be read back. The database's own settings may
/// round them.
const EXACT_OUTPUT: [&str; 2] = ["SET LOCAL extra_float_digits = 3", "SET LOCAL DateStyle = ISO"];

pub struct Applier<'a> {
    plan: &'a ReshardPlan,
    source: ShardId,
    batches: BTreeMap<ShardId, ApplyBatch<'a>>,
    conflicts: &'a Mutex<Conflicts>,
    /// The tables without a key whose [`lookup`] index has been built.
    indexed: HashSet<Oid>,
    /// The tables that a `TRUNCATE` may have emptied before they were copied. Until that `TRUNCATE` arrives in the
    /// stream, a change may find no row.
    emptied: HashSet<Oid>,
    /// By table: how many rows of other shards the transaction has left on the source, and the error if any stay.
    misplaced: HashMap<Oid, (isize, Error)>,
}

impl<'a> Applier<'a> {
    pub async fn connect(
        plan: &'a ReshardPlan,
        source: &SourceShard,
        emptied: HashSet<Oid>,
        conflicts: &'a Mutex<Conflicts>,
    ) -> Result<Self> {
        // Any target may own the claim of a row.
        let targets = if plan.has_claims() { plan.targets.clone() } else { plan.fed_by(source) };
        let mut batches = BTreeMap::new();
        for (id, session) in target::writers(plan, &targets).await? {
            session.batch_execute(SETTINGS).await?;
            batches.insert(id, ApplyBatch::new(plan, plan.to.shard(id)?, session));
        }
        Ok(Self {
            plan,
            source: source.shard.id,
            batches,
            conflicts,
            indexed: HashSet::new(),
            emptied,
            misplaced: HashMap::new(),
        })
    }

    /// Queues one insert, update or delete. The cells are in the order of `MovedTable::columns`.
    pub async fn change<'r, 's>(
        &mut self,
        table: &'s MovedTable,
        old: Option<&'r [Cell<'s>]>,
        new: Option<&'r [Cell<'s>]>,
    ) -> Result<()> {
        if old.is_some() && table.unique_key.is_empty() && self.indexed.insert(table.relation.oid) {
            for ApplyBatch { shard, session, .. } in self.batches.values() {
                lookup::build(session, table).await.map_err(|error| shard.tag_error(error))?;
            }
        }
        let key_of = |row: &[Cell<'s>]| match (row.first(), old.and_then(<[_]>::first)) {
            (Some(Cell::Text(key)), _) | (Some(Cell::Unchanged), Some(Cell::Text(key))) => Some(key.as_bytes()),
            _ => None,
        };
        let (plan, source) = (self.plan, self.source);
        // An UPDATE that moves a row to another shard first gives it the new key where it is, and then deletes it. Such
        // a version of a row is left out.
        let mut place = |row: Option<&'r [Cell<'s>]>, gain: isize| match table.target_of(plan, source, key_of(row?)) {
            Ok(target) => Some((target, row?)),
            Err(error) => {
                self.misplaced.entry(table.relation.oid).or_insert((0, error)).0 += gain;
                None
            }
        };
        let (target, old, new) = match (place(old, -1), place(new, 1)) {
            (None, None) => return Ok(()),
            (Some((target, old)), None) => (target, Some(old), None),
            (None, Some((_, new))) if new.contains(&Cell::Unchanged) => {
                let message = format!("a row of {} left its shard and came back in one statement", table.relation);
                return Err(mismatch(message, "Run the command again."));
            }
            (None, Some((target, new))) => (target, None, Some(new)),
            (Some((Some(from), old)), Some((Some(to), new))) if from != to => {
                return self.relocate(table, (from, old), (to, new)).await;
            }
            (Some((target, old)), Some((_, new))) => (target, Some(old), Some(new)),
        };
        let (mut is_full, must_change) = (false, self.must_change(table));
        for (_, batch) in self.batches.iter_mut().filter(|(id, _)| target.is_none_or(|target| target == **id)) {
            batch.push(table, old, must_change, |table| match (old, new) {
                (Some(old), Some(new)) => ApplyStatement::update(table, old, new),
                (Some(old), None) => ApplyStatement::delete(table, old),
                (None, new) => ApplyStatement::insert(table, new.unwrap_or_default()),
            });
            is_full |= batch.is_full();
        }
        if is_full { self.flush().await.map(drop) } else { Ok(()) }
    }

    pub fn end_transaction(&mut self) -> Result<()> {
        self.misplaced.drain().find(|(_, (rows, _))| *rows > 0).map_or(Ok(()), |(_, (_, error))| Err(error))
    }

    fn must_change(&self, table: &MovedTable) -> Option<Oid> {
        Some(table.relation.oid).filter(|oid| !self.emptied.contains(oid))
    }

    /// Moves a row whose updated key belongs on another target. Values that the stream left out are taken from the old
    /// row.
    async fn relocate(
        &mut self,
        table: &MovedTable,
        (from, old): (ShardId, &[Cell<'_>]),
        (to, new): (ShardId, &[Cell<'_>]),
    ) -> Result<()> {
        let must_change = self.must_change(table);
        let batch = self.batch(from)?;
        EXACT_OUTPUT.into_iter().for_each(|setting| batch.add(setting));
        batch.push(table, Some(old), must_change, |table| ApplyStatement::delete_returning(table, old));
        let Some(row) = self.flush().await? else { return Ok(()) };
        let mut whole = new.to_vec();
        for (position, cell) in whole.iter_mut().enumerate().filter(|(_, cell)| **cell == Cell::Unchanged) {
            *cell = row.try_get(position)?.map_or(Cell::Null, Cell::Text);
        }
        self.batch(to)?.push(table, None, must_change, |table| ApplyStatement::insert(table, &whole));
        Ok(())
    }

    /// Deletes the rows that came from this source, and leaves those of the others.
    pub async fn truncate(&mut self, table: &MovedTable) -> Result<()> {
        self.emptied.remove(&table.relation.oid);
        let is_sharded = matches!(table.destination, RowDestination::ByKey { .. });
        if !is_sharded || self.plan.moved.len() == 1 && !self.plan.has_claims() {
            let delete = format!("DELETE FROM ONLY {}", table.relation.sql());
            self.batches.values_mut().for_each(|batch| batch.add(&delete));
            return Ok(());
        }
        // The lock keeps other feeds from moving a waiting row meanwhile.
        let mut conflicts = self.conflicts.lock().await;
        self.flush_with(&mut conflicts).await?;
        for id in self.batches.keys().copied().collect::<Vec<_>>() {
            if let Some(waiting) = &table.waiting {
                self.delete_own_rows(id, waiting, &mut conflicts).await?;
            }
            self.delete_own_rows(id, table, &mut conflicts).await?;
        }
        Ok(())
    }

    /// It works in batches, each of which releases its rows' claims.
    async fn delete_own_rows(&mut self, id: ShardId, table: &MovedTable, conflicts: &mut Conflicts) -> Result<()> {
        let name = table.relation.sql();
        let key = table.columns.first().map(|key| quote::name(&key.name)).unwrap_or_default();
        let list = format!("DECLARE keys CURSOR WITH HOLD FOR SELECT ctid::text, {key}::text FROM ONLY {name}");
        self.batch(id)?.session.batch_execute(&list).await?;
        loop {
            let rows = self.batch(id)?.session.query_typed("FETCH 10000 FROM keys", &[]).await?;
            if rows.is_empty() {
                return Ok(self.batch(id)?.session.batch_execute("CLOSE keys").await?);
            }
            let mut ours = Vec::new();
            for row in &rows {
                let key = row.try_get::<_, Option<&str>>(1)?;
                if table.target_of(self.plan, self.source, key.map(str::as_bytes)).is_ok() {
                    ours.push(format!("\"{}\"", row.try_get::<_, &str>(0)?));
                }
            }
            self.batch(id)?.add(&format!("DELETE FROM ONLY {name} WHERE ctid = ANY ('{{{}}}')", ours.join(",")));
            self.flush_with(conflicts).await?;
        }
    }

    /// Returns the row that a queued statement returned, if any.
    pub async fn flush(&mut self) -> Result<Option<SimpleQueryRow>> {
        let mut conflicts = self.conflicts.lock().await;
        self.flush_with(&mut conflicts).await
    }

    async fn flush_with(&mut self, conflicts: &mut Conflicts) -> Result<Option<SimpleQueryRow>> {
        let (mut flushes, mut returned) = (Vec::new(), None);
        for (id, batch) in &mut self.batches {
            flushes.push(batch.flush(conflicts.rows.remove(id).unwrap_or_default()));
        }
        for (flushed, &id) in try_join_all(flushes).await?.into_iter().zip(self.batches.keys()) {
            flushed.claims.iter().try_for_each(|row| conflicts.claims.add(id, row))?;
            conflicts.rows.insert(id, flushed.waiting);
            returned = returned.or(flushed.returned);
        }
        let owners = self.batches.iter().map(|(&id, batch)| (id, &*batch.session)).collect();
        conflicts.claims.forward(self.plan, owners).await.map(|()| returned)
    }

    /// Commits synchronously, which makes all that these connections wrote before durable too.
    pub async fn flush_durably(&mut self) -> Result<()> {
        self.flush().await?;
        let sql = "SET LOCAL synchronous_commit = on; UPDATE shardwire.identity SET format = format";
        let commits = self
            .batches
            .values()
            .map(|batch| batch.session.commit_replicated(sql).map_err(|error| batch.shard.tag_error(error)));
        try_join_all(commits.collect::<Vec<_>>()).await.map(drop)
    }

    fn batch(&mut self, id: ShardId) -> Result<&mut ApplyBatch<'a>> {
        self.batches.get_mut(&id).ok_or_else(|| Error::internal("a change has no target"))
    }
}
