//! Applies one source's changes to its targets, in order. A change that does not hit exactly one row is an error.
//!
//! No client sees the targets yet, so changes go in batches that ignore where transactions begin and end.

use std::collections::{BTreeMap, HashMap, HashSet};

use futures_util::TryFutureExt;
use futures_util::future::try_join_all;
use tokio_postgres::SimpleQueryMessage;

use super::pgoutput::Cell;
use super::plan::SourceShard;
use super::statement::ApplyStatement;
use super::table::{MovedTable, RowDestination};
use super::{ReshardPlan, compare, lookup, target};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::sqlstate;
use shardwire_catalog::Oid;
use shardwire_cluster::control::ControlSession;
use shardwire_cluster::shard::Shard;
use shardwire_cluster::verify;
use shardwire_sql::quote;

const BATCH_BYTES: usize = 256 << 10;
const MAX_PREPARED: usize = 1000;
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
    /// The tables without a key whose [`lookup`] index has been built.
    indexed: HashSet<Oid>,
    /// The tables that a `TRUNCATE` may have emptied before they were copied. Until that `TRUNCATE` arrives in the
    /// stream, a change may find no row.
    emptied: HashSet<Oid>,
}

struct ApplyBatch<'a> {
    plan: &'a ReshardPlan,
    shard: &'a Shard,
    session: ControlSession,
    script: String,
    /// For each statement of `script`, the table in which it must change exactly one row, if any.
    must_change: Vec<Option<Oid>>,
    prepared: HashMap<String, usize>,
}

impl<'a> Applier<'a> {
    pub async fn connect(plan: &'a ReshardPlan, source: &SourceShard, emptied: HashSet<Oid>) -> Result<Self> {
        let mut batches = BTreeMap::new();
        for (id, session) in target::writers(plan, source).await? {
            session.batch_execute(SETTINGS).await?;
            let shard = &**plan.to.shard(id)?;
            batches.insert(
                id,
                ApplyBatch {
                    plan,
                    shard,
                    session,
                    script: String::new(),
                    must_change: Vec::new(),
                    prepared: HashMap::new(),
                },
            );
        }
        Ok(Self { plan, source: source.shard.id, batches, indexed: HashSet::new(), emptied })
    }

    /// Queues one insert, update or delete. The cells are in the order of `MovedTable::columns`.
    pub async fn change(
        &mut self,
        table: &MovedTable,
        old: Option<&[Cell<'_>]>,
        new: Option<&[Cell<'_>]>,
    ) -> Result<()> {
        if old.is_some() && table.unique_key.is_empty() && self.indexed.insert(table.relation.oid) {
            for ApplyBatch { shard, session, .. } in self.batches.values() {
                lookup::build(session, table).await.map_err(|error| shard.tag_error(error))?;
            }
        }
        let target_of = |row: &[Cell]| {
            let key = match (row.first(), old.and_then(<[_]>::first)) {
                (Some(Cell::Text(key)), _) | (Some(Cell::Unchanged), Some(Cell::Text(key))) => Some(key.as_bytes()),
                _ => None,
            };
            table.target_of(self.plan, self.source, key)
        };
        let (statement, target) = match (old, new) {
            (None, None) => return Ok(()),
            (None, Some(new)) => (ApplyStatement::insert(table, new), target_of(new)?),
            (Some(old), None) => (ApplyStatement::delete(table, old), target_of(old)?),
            (Some(old), Some(new)) => match (target_of(old)?, target_of(new)?) {
                (Some(from), Some(to)) if from != to => return self.relocate(table, (from, old), (to, new)).await,
                (target, _) => (ApplyStatement::update(table, old, new), target),
            },
        };
        let (mut is_full, must_change) = (false, self.must_change(table));
        for (_, batch) in self.batches.iter_mut().filter(|(id, _)| target.is_none_or(|target| target == **id)) {
            batch.push(&statement, must_change);
            is_full |= batch.script.len() >= BATCH_BYTES;
        }
        if is_full { self.flush().await } else { Ok(()) }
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
        EXACT_OUTPUT.into_iter().for_each(|setting| batch.add(setting, None));
        batch.push(&ApplyStatement::delete_returning(table, old), must_change);
        let answers = batch.flush().await?;
        let row = answers.iter().find_map(|answer| match answer {
            SimpleQueryMessage::Row(row) => Some(row),
            _ => None,
        });
        let Some(row) = row else { return Ok(()) };
        let mut whole = new.to_vec();
        for (position, cell) in whole.iter_mut().enumerate().filter(|(_, cell)| **cell == Cell::Unchanged) {
            *cell = row.try_get(position)?.map_or(Cell::Null, Cell::Text);
        }
        self.batch(to)?.push(&ApplyStatement::insert(table, &whole), must_change);
        Ok(())
    }

    /// Deletes the rows that came from this source, and leaves those of the others.
    pub async fn truncate(&mut self, table: &MovedTable) -> Result<()> {
        self.flush().await?;
        self.emptied.remove(&table.relation.oid);
        let name = table.relation.sql();
        for ApplyBatch { session, .. } in self.batches.values() {
            let (RowDestination::ByKey { .. }, Some(key), 2..) =
                (table.destination, table.columns.first(), self.plan.moved.len())
            else {
                session.batch_execute(&format!("DELETE FROM ONLY {name}")).await?;
                continue;
            };
            let list = format!("SELECT ctid::text, {}::text FROM ONLY {name}", quote::name(&key.name));
            session.batch_execute(&format!("BEGIN; DECLARE keys CURSOR FOR {list}")).await?;
            loop {
                let rows = session.query_typed("FETCH 10000 FROM keys", &[]).await?;
                if rows.is_empty() {
                    break;
                }
                let mut ours: Vec<&str> = Vec::new();
                for row in &rows {
                    if table.target_of(self.plan, self.source, Some(row.try_get::<_, &str>(1)?.as_bytes())).is_ok() {
                        ours.push(row.try_get(0)?);
                    }
                }
                session
                    .execute(&format!("DELETE FROM ONLY {name} WHERE ctid = ANY ($1::text[]::tid[])"), &[&ours])
                    .await?;
            }
            session.batch_execute("COMMIT").await?;
        }
        Ok(())
    }

    pub async fn flush(&mut self) -> Result<()> {
        try_join_all(self.batches.values_mut().map(ApplyBatch::flush).collect::<Vec<_>>()).await.map(drop)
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

impl ApplyBatch<'_> {
    fn add(&mut self, sql: &str, must_change: Option<Oid>) {
        self.script.extend([sql, ";"]);
        self.must_change.push(must_change);
    }

    fn push(&mut self, statement: &ApplyStatement, must_change: Option<Oid>) {
        let definition = statement.definition();
        let number = self.prepared.get(&definition).copied().unwrap_or_else(|| {
            if self.prepared.len() >= MAX_PREPARED {
                self.add("DEALLOCATE ALL", None);
                self.prepared.clear();
            }
            let number = self.prepared.len();
            self.add(&format!("PREPARE change_{number} {definition}"), None);
            self.prepared.insert(definition, number);
            number
        });
        self.add(&format!("EXECUTE change_{number} {}", statement.arguments()), must_change);
    }

    async fn flush(&mut self) -> Result<Vec<SimpleQueryMessage>> {
        if self.script.is_empty() {
            return Ok(Vec::new());
        }
        let (script, tables) = (std::mem::take(&mut self.script), std::mem::take(&mut self.must_change));
        let answers = self.session.simple_query(&script).await.map_err(|error| self.shard.tag_error(error))?;
        let counts = answers.iter().filter_map(|answer| match answer {
            SimpleQueryMessage::CommandComplete(rows) => Some(*rows),
            _ => None,
        });
        if let Some((oid, rows)) = counts.zip(tables).find_map(|(rows, oid)| oid.zip((rows != 1).then_some(rows))) {
            let name = self.plan.catalog.relation_by_oid(oid).map(verify::name_of).unwrap_or_default();
            let error = Error::new(sqlstate::DATA_CORRUPTED, format!("a change of one row of {name} touched {rows}"));
            return Err(self.shard.tag_error(error.with_hint(compare::NO_OTHER_WRITERS)));
        }
        Ok(answers)
    }
}
