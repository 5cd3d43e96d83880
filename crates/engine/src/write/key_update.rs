//! Runs an `UPDATE` that may give rows keys of other shards.
//!
//! It runs where the rows are, so a foreign key from shard key to shard key looks for the new parent on the old shard.
//! If that fails, the statement is undone. Its shards then get a copy of the parent while it runs again, and lose it when
//! the rows have moved. No other transaction ever sees the copy.

use std::sync::Arc;

use super::moves;
use super::moving_rows;
use crate::Execution;
use crate::keys;
use crate::read::trace::Trace;
use crate::rows::{Query, Rows};
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::sqlstate;
use shardwire_base::wire::Format;
use shardwire_catalog::{Catalog, Oid, Relation};
use shardwire_planner::write::{Step, Write};
use shardwire_planner::{Arguments, KeyColumn, Keys, Purpose};
use shardwire_sql::quote;
use shardwire_txn::transaction::Transaction;

/// Each run finds one missing parent.
const MOST_RUNS: usize = 100;

struct KeyUpdate<'a> {
    write: &'a Write,
    key: &'a KeyColumn,
    /// A row may get the old key of a row on another shard.
    may_hand_over_key: bool,
    /// A parent stands before those that it needs itself.
    parents: Vec<Parent>,
}

struct Parent {
    table: Oid,
    /// SQL that picks the row, with `values` as its parameters.
    condition: String,
    values: Vec<String>,
    row: String,
    /// The shards that get a copy.
    shards: ShardSet,
}

pub async fn open(
    write: &Write,
    key: &KeyColumn,
    execution: &mut Execution<'_>,
    trace: Option<&Arc<Trace>>,
) -> Result<Rows> {
    let Execution { txn, statement, parameters, parameter_types: types, .. } = execution;
    let arguments = Arguments { statement, parameters, types };
    let shards = txn.confined(write.shards(&arguments, &txn.topology().map));
    let may_hand_over_key = shards.len() != 1 && !assigns_one_key(write, &arguments);
    txn.begin_implicit();
    moving_rows::yield_to_reruns(&shards, txn).await?;
    let mut update = KeyUpdate { write, key, may_hand_over_key, parents: Vec::new() };
    for _ in 0..MOST_RUNS {
        execution.txn.begin_attempt();
        let (outcome, txn) = (update.attempt(execution, trace).await, &mut *execution.txn);
        let violation = match outcome {
            Ok(rows) => return txn.keep_attempt().map(|()| rows),
            Err(error) if error.code() == sqlstate::FOREIGN_KEY_VIOLATION => error,
            Err(error) => return txn.forget_attempt().and(Err(error)),
        };
        moving_rows::abandon_attempt(txn).await?;
        let parent = update.missing_parent(violation, txn).await.map_err(|error| moves::explain(error, key))?;
        // One that is known already must be copied sooner, since another parent needs it.
        update.parents.retain(|known| !known.is(parent.table, &parent.values));
        update.parents.push(parent);
    }
    Err(key.moved().with_detail("Its rows refer to too many different parents on other shards."))
}

fn assigns_one_key(write: &Write, arguments: &Arguments) -> bool {
    let spreads =
        write.stages.iter().filter_map(|stage| if let Step::Spread(it) = &stage.step { Some(it) } else { None });
    let mut stored = spreads.flat_map(|it| &it.statement.footprint().scans).filter(|it| it.purpose == Purpose::Store);
    stored.next().is_some_and(|scan| {
        let mut keys = 0;
        scan.each_key(arguments, &mut |_, _| keys += 1);
        keys <= 1 && matches!(scan.keys, Keys::Value(_))
    })
}

impl KeyUpdate<'_> {
    async fn attempt(&self, execution: &mut Execution<'_>, trace: Option<&Arc<Trace>>) -> Result<Rows> {
        for parent in self.parents.iter().rev() {
            parent.copy(execution.txn).await.map_err(|error| moves::explain(error, self.key))?;
        }
        let (mut rows, txn) =
            (moving_rows::open(Query::Write(self.write), execution, trace).await?, &mut *execution.txn);
        if !self.parents.is_empty() {
            rows.pause(txn).await?;
            for parent in &self.parents {
                parent.delete_copies(txn).await.map_err(|error| moves::explain(error, self.key))?;
            }
            // The parents' tables may have keys across shards, although the statement's own have none.
            keys::settle(&self.write.effects, txn).await?;
        }
        Ok(rows)
    }

    /// The row of another shard that would have prevented this error. Fails with the error itself if there is none.
    async fn missing_parent(&self, violation: Error, txn: &mut Transaction) -> Result<Parent> {
        let catalog = txn.catalog().clone();
        let Some((child, parent, columns)) = violated_key(&violation, &catalog) else { return Err(violation) };
        let refusal = self.key.moved().with_detail(violation.message());
        let target = catalog.relation_by_oid(self.key.table_oid).ok_or_else(|| refusal.clone())?;
        let updated = catalog.moved_with(target).unwrap_or_else(|_| vec![target]);
        let is_updated = |table: &Relation| updated.iter().any(|it| catalog.family(it).contains(&table.oid));
        if is_updated(parent) {
            // A shard knows neither the rows that the others update, nor their new keys.
            return Err(if self.may_hand_over_key || is_updated(child) { refusal } else { violation });
        }
        let values = match violation.field(b'D').and_then(|detail| missing_values(&detail, columns.len())) {
            Some(values) if !parent.has_row_security && !parent.name.contains(')') => values,
            _ => return Err(refusal),
        };
        if self.parents.last().is_some_and(|last| last.is(parent.oid, &values)) {
            return Err(violation);
        }
        let key = KeyColumn::of(parent, &catalog).ok_or_else(|| refusal.clone())?;
        let value = columns.iter().zip(&values).find(|(column, _)| **column == key.name);
        let owner =
            value.and_then(|(_, value)| key.shard_of_value(value.as_bytes(), Format::Text, &txn.topology().map));
        let owner = owner.ok_or_else(|| refusal.clone())?;
        let is_equal = |(number, column): (usize, &&str)| format!("{} = ${number}", quote::name(column));
        let condition = (1..).zip(&columns).map(is_equal).collect::<Vec<_>>().join(" AND ");
        let shards: ShardSet = keys::written_shards(txn).iter().filter(|&shard| shard != owner).collect();
        let Some(row) = read_row(parent, &condition, &values, owner, txn).await? else { return Err(violation) };
        // The statement would find the copies too.
        if self.write.locked_tables.contains(&format!("{}.{}", parent.schema, parent.name)) {
            return Err(refusal);
        }
        Ok(Parent { table: parent.oid, condition, values, row, shards })
    }
}

impl Parent {
    fn is(&self, table: Oid, values: &[String]) -> bool {
        self.table == table && self.values == values
    }

    async fn copy(&self, txn: &mut Transaction) -> Result<()> {
        let rows = serde_json::json!([[self.row]]).to_string();
        self.run(|table| moves::insert(&[table]), &[&rows], txn).await
    }

    async fn delete_copies(&self, txn: &mut Transaction) -> Result<()> {
        let values: Vec<&str> = self.values.iter().map(String::as_str).collect();
        self.run(|table| format!("DELETE FROM {} WHERE {}", table.sql(), self.condition), &values, txn).await
    }

    async fn run(&self, sql: impl Fn(&Relation) -> String, values: &[&str], txn: &mut Transaction) -> Result<()> {
        let catalog = txn.catalog().clone();
        let table = catalog.relation_by_oid(self.table).ok_or_else(|| Error::internal("a parent's table is gone"))?;
        let silenced = moves::silenced(&[table], &catalog);
        for shard in self.shards.iter() {
            moves::run_unnoticed(shard, &sql(table), values, silenced.as_deref(), txn).await?;
        }
        Ok(())
    }
}

/// The tables and the referenced columns of the foreign key that an error is about, if it is from shard key to shard key.
pub fn violated_key<'c>(error: &Error, catalog: &'c Catalog) -> Option<(&'c Relation, &'c Relation, Vec<&'c str>)> {
    let child = catalog.relation(Some(&error.field(b's')?), &error.field(b't')?, &[])?;
    let (parent, columns) = catalog.parent_under_same_key(child, &error.field(b'n')?)?;
    Some((child, parent, columns))
}

/// Reads `Key (a, b)=(1, 2) is not present in table "t".`, in any language. `None` unless that has one meaning.
fn missing_values(detail: &str, width: usize) -> Option<Vec<String>> {
    let (list, _) = detail.split_once(")=(")?.1.rsplit_once(')')?;
    let values: Vec<String> = if width == 1 { vec![list.into()] } else { list.split(", ").map(Into::into).collect() };
    (values.len() == width && !list.contains(")=(")).then_some(values)
}

async fn read_row(
    table: &Relation,
    condition: &str,
    values: &[String],
    shard: ShardId,
    txn: &mut Transaction,
) -> Result<Option<String>> {
    txn.join(&ShardSet::one(shard), Access::Read).await?;
    txn.turn_to(shard).await?;
    let sql = format!("SELECT {} FROM {} WHERE {condition}", moves::row_as_text(table), table.sql());
    let values: Vec<&str> = values.iter().map(String::as_str).collect();
    Ok(txn.query(shard, &sql, &values).await?.value().map(String::from))
}
