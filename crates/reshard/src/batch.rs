//! The changes that one source has queued for one target, as a script of prepared statements.

use std::collections::{BTreeSet, HashMap};

use tokio_postgres::{SimpleQueryMessage, SimpleQueryRow};

use super::keys::{claims, waiting};
use super::pgoutput::Cell;
use super::statement::ApplyStatement;
use super::table::MovedTable;
use super::{ReshardPlan, compare};
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_catalog::Oid;
use shardwire_cluster::control::ControlSession;
use shardwire_cluster::shard::Shard;
use shardwire_cluster::verify;

const BATCH_BYTES: usize = 256 << 10;
const MAX_PREPARED: usize = 1000;

pub struct ApplyBatch<'a> {
    plan: &'a ReshardPlan,
    pub shard: &'a Shard,
    pub session: ControlSession,
    has_claims: bool,
    prepared: HashMap<String, usize>,
    /// The `PREPARE` statements that the session has yet to run.
    definitions: String,
    direct: Script,
    /// The same changes, made in the [`waiting`] tables. `None` if there are no such tables.
    detour: Option<Script>,
    /// The tables for which the two scripts differ.
    detoured: BTreeSet<Oid>,
}

#[derive(Default)]
struct Script {
    text: String,
    /// For each statement, the table in which it must change exactly one row, if any.
    must_change: Vec<Option<Oid>>,
}

#[derive(Default)]
pub struct Flushed {
    pub returned: Option<SimpleQueryRow>,
    /// The rows of [`claims::TAKE_CHANGES`].
    pub claims: Vec<SimpleQueryRow>,
    /// The tables that have waiting rows now.
    pub waiting: BTreeSet<Oid>,
}

impl Script {
    fn add(&mut self, sql: &str, must_change: Option<Oid>) {
        self.text.extend([sql, ";"]);
        self.must_change.push(must_change);
    }
}

impl<'a> ApplyBatch<'a> {
    pub fn new(plan: &'a ReshardPlan, shard: &'a Shard, session: ControlSession) -> Self {
        Self {
            plan,
            shard,
            session,
            has_claims: plan.has_claims(),
            prepared: HashMap::new(),
            definitions: String::new(),
            direct: Script::default(),
            detour: plan.has_rival_sources().then(Script::default),
            detoured: BTreeSet::new(),
        }
    }

    pub fn is_full(&self) -> bool {
        self.direct.text.len() >= BATCH_BYTES
    }

    pub fn add(&mut self, sql: &str) {
        [&mut self.direct].into_iter().chain(&mut self.detour).for_each(|script| script.add(sql, None));
    }

    /// Queues the statement that `change` makes for a table. `old` is the row that it changes.
    pub fn push<'s>(
        &mut self,
        table: &'s MovedTable,
        old: Option<&[Cell<'s>]>,
        must_change: Option<Oid>,
        change: impl Fn(&'s MovedTable) -> ApplyStatement<'s>,
    ) {
        let mut sql = self.execution(&change(table));
        self.direct.add(&sql, must_change);
        let Some(mut detour) = self.detour.take() else { return };
        if let Some(waiting) = table.waiting.as_deref() {
            self.detoured.insert(table.relation.oid);
            if let Some(old) = old {
                detour.add(&self.execution(&ApplyStatement::transfer(table, waiting, old)), None);
            }
            sql = self.execution(&change(waiting));
        }
        detour.add(&sql, must_change);
        self.detour = Some(detour);
    }

    fn execution(&mut self, statement: &ApplyStatement) -> String {
        let next = self.prepared.len();
        let number = self.prepared.entry(statement.definition()).or_insert_with_key(|definition| {
            self.definitions += &format!("PREPARE change_{next} {definition};");
            next
        });
        format!("EXECUTE change_{number} {}", statement.arguments())
    }

    /// Runs the batch as one transaction. `waiting` has the tables with waiting rows on this target.
    pub async fn flush(&mut self, waiting: BTreeSet<Oid>) -> Result<Flushed> {
        if self.direct.text.is_empty() {
            return Ok(Flushed { waiting, ..Flushed::default() });
        }
        let shard = self.shard;
        self.run_either(waiting).await.map_err(|error| shard.tag_error(error))
    }

    async fn run_either(&mut self, mut waiting: BTreeSet<Oid>) -> Result<Flushed> {
        if !self.definitions.is_empty() {
            self.session.batch_execute(&std::mem::take(&mut self.definitions)).await?;
        }
        if self.prepared.len() > MAX_PREPARED {
            self.prepared.clear();
            self.definitions += "DEALLOCATE ALL;";
        }
        let (direct, detoured) = (std::mem::take(&mut self.direct), std::mem::take(&mut self.detoured));
        let mut detour = self.detour.as_mut().map(std::mem::take).unwrap_or_default();
        if waiting.is_empty() {
            match self.run(direct).await {
                Err(error) if error.code() == sqlstate::UNIQUE_VIOLATION && !detoured.is_empty() => {}
                outcome => return outcome,
            }
        }
        waiting.extend(detoured);
        let mut tables = waiting::tables(self.plan);
        tables.retain(|(table, _)| waiting.contains(&table.relation.oid));
        tables.iter().for_each(|(table, waiting)| detour.add(&waiting::admission(table, waiting), None));
        let mut flushed = self.run(detour).await?;
        for (table, waiting) in tables {
            let any_row = format!("SELECT FROM {} LIMIT 1", waiting.relation.sql());
            flushed.waiting.extend(self.session.query_typed_opt(&any_row, &[]).await?.map(|_| table.relation.oid));
        }
        Ok(flushed)
    }

    async fn run(&self, mut script: Script) -> Result<Flushed> {
        if self.has_claims {
            script.text += claims::TAKE_CHANGES;
        }
        let (mut flushed, mut statements) = (Flushed::default(), script.must_change.into_iter());
        for answer in self.session.simple_query(&script.text).await? {
            match answer {
                SimpleQueryMessage::Row(row) if statements.len() == 0 => flushed.claims.push(row),
                SimpleQueryMessage::Row(row) => flushed.returned = Some(row),
                SimpleQueryMessage::CommandComplete(rows) => {
                    let Some(oid) = statements.next().flatten().filter(|_| rows != 1) else { continue };
                    let name = self.plan.catalog.relation_by_oid(oid).map(verify::name_of).unwrap_or_default();
                    let message = format!("a change of one row of {name} touched {rows}");
                    return Err(Error::new(sqlstate::DATA_CORRUPTED, message).with_hint(compare::NO_OTHER_WRITERS));
                }
                _ => {}
            }
        }
        Ok(flushed)
    }
}
