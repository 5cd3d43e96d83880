//! Applies one source's changes to its targets, in order. A change that does not hit exactly one row is an error.
//!
//! No client sees the targets yet, so changes go in batches that ignore where transactions begin and end.

use std::collections::{BTreeMap, HashMap, HashSet};

use futures_util::future::try_join_all;
use tokio_postgres::SimpleQueryMessage;

use super::pgoutput::Cell;
use super::plan::Source;
use super::statement::Statement;
use super::table::{Destination, Table};
use super::{Plan, lookup, target};
use crate::catalog::Oid;
use crate::error::{Error, Result};
use crate::placement::ShardId;
use crate::shard::control::Session;
use crate::shard::database::Shard;
use crate::sql::quote;

const BATCH_BYTES: usize = 256 << 10;
const MAX_PREPARED: usize = 1000;
/// A crash of a target ends the run anyway. Plans made while a table is small must still use its indexes later.
const SETTINGS: &str = "SET synchronous_commit = off; SET enable_seqscan = off";

pub struct Applier<'a> {
    plan: &'a Plan,
    source: ShardId,
    batches: BTreeMap<ShardId, Batch<'a>>,
    /// The tables without a key whose rows can be looked up.
    indexed: HashSet<Oid>,
}

struct Batch<'a> {
    shard: &'a Shard,
    session: Session,
    script: String,
    /// How many rows the statements of `script` must change in all. Each can change one at most.
    rows: u64,
    prepared: HashMap<String, usize>,
}

impl<'a> Applier<'a> {
    pub async fn connect(plan: &'a Plan, source: &Source) -> Result<Self> {
        let mut batches = BTreeMap::new();
        for (id, session) in target::writers(plan, source).await? {
            session.batch_execute(SETTINGS).await?;
            let shard = &**plan.to.shard(id)?;
            batches.insert(id, Batch { shard, session, script: String::new(), rows: 0, prepared: HashMap::new() });
        }
        Ok(Self { plan, source: source.shard.id, batches, indexed: HashSet::new() })
    }

    /// The cells are by `Table::columns`.
    pub async fn change(&mut self, table: &Table, old: Option<&[Cell<'_>]>, new: Option<&[Cell<'_>]>) -> Result<()> {
        if old.is_some() && table.unique_key.is_empty() && self.indexed.insert(table.relation.oid) {
            for Batch { shard, session, .. } in self.batches.values() {
                lookup::build(session, table).await.map_err(|error| shard.blame(error))?;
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
            (None, Some(new)) => (Statement::insert(table, new), target_of(new)?),
            (Some(old), None) => (Statement::delete(table, old), target_of(old)?),
            (Some(old), Some(new)) => match (target_of(old)?, target_of(new)?) {
                (Some(from), Some(to)) if from != to => return self.relocate(table, (from, old), (to, new)).await,
                (target, _) => (Statement::update(table, old, new), target),
            },
        };
        let mut is_full = false;
        for (_, batch) in self.batches.iter_mut().filter(|(id, _)| target.is_none_or(|target| target == **id)) {
            batch.push(&statement);
            is_full |= batch.script.len() >= BATCH_BYTES;
        }
        if is_full { self.flush().await } else { Ok(()) }
    }

    /// For an update of the key. Values that were not sent are taken from the old row.
    async fn relocate(
        &mut self,
        table: &Table,
        (from, old): (ShardId, &[Cell<'_>]),
        (to, new): (ShardId, &[Cell<'_>]),
    ) -> Result<()> {
        let batch = self.batch(from)?;
        batch.push(&Statement::delete_returning(table, old));
        let answers = batch.flush().await?;
        let row = answers.iter().find_map(|answer| match answer {
            SimpleQueryMessage::Row(row) => Some(row),
            _ => None,
        });
        let mut whole = new.to_vec();
        for (position, cell) in whole.iter_mut().enumerate().filter(|(_, cell)| **cell == Cell::Unchanged) {
            *cell = row.and_then(|row| row.try_get(position).ok()?).map_or(Cell::Null, Cell::Text);
        }
        self.batch(to)?.push(&Statement::insert(table, &whole));
        Ok(())
    }

    /// Deletes the rows that came from this source, and leaves those of the others.
    pub async fn truncate(&mut self, table: &Table) -> Result<()> {
        self.flush().await?;
        let name = table.relation.sql();
        for Batch { session, .. } in self.batches.values() {
            let (Destination::ByKey { .. }, Some(key), 2..) =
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
        try_join_all(self.batches.values_mut().map(Batch::flush).collect::<Vec<_>>()).await.map(drop)
    }

    /// Commits synchronously, which makes all that these connections wrote before durable too.
    pub async fn flush_durably(&mut self) -> Result<()> {
        for batch in self.batches.values_mut() {
            batch.script += "SET LOCAL synchronous_commit = on; UPDATE shardwire.identity SET format = format;";
            batch.rows += 1;
        }
        self.flush().await
    }

    fn batch(&mut self, id: ShardId) -> Result<&mut Batch<'a>> {
        self.batches.get_mut(&id).ok_or_else(|| Error::internal("a change has no target"))
    }
}

impl Batch<'_> {
    fn push(&mut self, statement: &Statement) {
        let definition = statement.definition();
        let number = self.prepared.get(&definition).copied().unwrap_or_else(|| {
            if self.prepared.len() >= MAX_PREPARED {
                self.script += "DEALLOCATE ALL;";
                self.prepared.clear();
            }
            let number = self.prepared.len();
            self.script += &format!("PREPARE change_{number} {definition};");
            self.prepared.insert(definition, number);
            number
        });
        self.script += &format!("EXECUTE change_{number} {};", statement.arguments());
        self.rows += 1;
    }

    async fn flush(&mut self) -> Result<Vec<SimpleQueryMessage>> {
        if self.script.is_empty() {
            return Ok(Vec::new());
        }
        let (script, expected) = (std::mem::take(&mut self.script), std::mem::take(&mut self.rows));
        let answers = self.session.simple_query(&script).await.map_err(|error| self.shard.blame(error))?;
        let count = |answer: &SimpleQueryMessage| {
            if let SimpleQueryMessage::CommandComplete(rows) = answer { *rows } else { 0 }
        };
        let changed: u64 = answers.iter().map(count).sum();
        if changed != expected {
            return Err(self.shard.blame(Error::new("XX001", format!("{expected} changes touched {changed} rows"))));
        }
        Ok(answers)
    }
}
