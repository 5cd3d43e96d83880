//! Moves the rows whose new keys belong on other shards.
//!
//! The `UPDATE` has run where the rows were, with its triggers and cascades. Each row that has such a key is then
//! deleted there and inserted on the key's shard. One statement does so for all tables, so that their foreign keys hold.
//! If triggers or rules would fire on that, they are silenced meanwhile.

use std::collections::{BTreeMap, BTreeSet};

use crate::budget::Budget;
use crate::keys::calls;
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{Key, ShardId, ShardSet};
use shardwire_base::sqlstate;
use shardwire_catalog::{Catalog, Generated, Relation};
use shardwire_planner::KeyColumn;
use shardwire_planner::write::{Step, Write};
use shardwire_sql::lexer::Statement;
use shardwire_sql::quote;
use shardwire_txn::transaction::Transaction;

/// A shard raises this with the reason why it cannot take part in a move.
const CANNOT_MOVE: &str = "SW003";

/// The new keys of the updated rows that are on the wrong shard, by that shard and the right one.
#[derive(Default)]
pub struct Moves(BTreeMap<(ShardId, ShardId), Misplaced>);

#[derive(Default)]
struct Misplaced {
    /// As text.
    keys: BTreeSet<Option<String>>,
    rows: usize,
}

/// The shard key that the statement assigns, if its only write is an `UPDATE`. Another write could need the rows in
/// their new places.
pub fn movable_key<'w>(write: &'w Write, statement: &Statement) -> Option<&'w KeyColumn> {
    let mut writes = write.stages.iter().filter(|stage| !matches!(stage.step, Step::Read(_)));
    let (Step::Spread(spread), None) = (&writes.next()?.step, writes.next()) else { return None };
    let key = spread.returning.checked_key.as_ref()?;
    let inserts = || (0..statement.tokens.len()).any(|at| statement.is_word(at, "insert"));
    (write.verb == Some("UPDATE") || !inserts()).then_some(key)
}

impl Moves {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The shards that rows arrive on.
    pub fn destinations(&self) -> ShardSet {
        self.0.keys().map(|&(_, to)| to).collect()
    }

    pub fn add(&mut self, from: ShardId, to: ShardId, key: Option<Key>, budget: &Budget) -> Result<()> {
        let text = key.map(|key| match key {
            Key::Text(text) => String::from_utf8_lossy(&text).into_owned(),
            other => other.to_string(),
        });
        budget.charge(text.as_ref().map_or(0, String::len))?;
        let misplaced = self.0.entry((from, to)).or_default();
        misplaced.keys.insert(text);
        misplaced.rows += 1;
        Ok(())
    }

    pub async fn run(self, key: &KeyColumn, txn: &mut Transaction) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        let catalog = txn.catalog().clone();
        let table = catalog.relation_by_oid(key.table_oid).ok_or_else(|| key.moved())?;
        let tables = catalog.moved_with(table).map_err(|why| key.moved().with_detail(format!("The {why}.")))?;
        self.relocate(key, &tables, txn).await.map_err(|error| explain(error, key))
    }

    async fn relocate(&self, key: &KeyColumn, tables: &[&Relation], txn: &mut Transaction) -> Result<()> {
        let catalog = txn.catalog().clone();
        let names: Vec<_> = families(tables, &catalog).map(|it| format!("{}.{}", it.schema, it.name)).collect();
        let (names, silenced) = (calls::json(&names), silenced(tables, &catalog));
        txn.join(&self.destinations(), Access::Write).await?;
        let (delete, budget) = (delete(key, tables), Budget::new(txn));
        let mut arriving = BTreeMap::<ShardId, Vec<Vec<String>>>::new();
        for (&(from, to), misplaced) in &self.0 {
            txn.topology().shard(from)?.clone().migrate().await?;
            let keys = serde_json::Value::from_iter(misplaced.keys.iter().cloned()).to_string();
            let has_null = misplaced.keys.contains(&None).to_string();
            calls::call(txn, from, "note_move", &[&names]).await?;
            let deleted = run_unnoticed(from, &delete, &[&keys, &has_null], silenced.as_deref(), txn).await?;
            let (rows, mut own) = (arriving.entry(to).or_insert_with(|| vec![Vec::new(); tables.len()]), 0);
            for row in deleted {
                let Ok([Some(position), Some(row)]) = <[_; 2]>::try_from(row) else { return Err(key.moved()) };
                budget.charge(row.len())?;
                own += usize::from(position == "0");
                let of_table = position.parse().ok().and_then(|at: usize| rows.get_mut(at));
                of_table.ok_or_else(|| Error::protocol("a shard deleted a row of another table"))?.push(row);
            }
            // The column has stored another key than the one that was assigned.
            if own != misplaced.rows {
                return Err(key.moved());
            }
        }
        let insert = insert(tables);
        for (shard, rows) in arriving {
            let rows = serde_json::Value::from(rows).to_string();
            run_unnoticed(shard, &insert, &[&rows], silenced.as_deref(), txn).await?;
            if silenced.is_some() {
                let lock = |(at, table): (usize, &&Relation)| {
                    format!("shardwire.lock_parents({}, {})", quote::literal(&table.sql()), rows_of(table, at))
                };
                let locks: Vec<_> = tables.iter().enumerate().map(lock).collect();
                let locked = txn.query(shard, &format!("SELECT {}", locks.join(", ")), &[&rows]).await;
                locked.map_err(calls::without_origin)?;
            }
        }
        Ok(())
    }
}

/// Turns the errors that only a move can have into refusals.
pub(super) fn explain(error: Error, key: &KeyColumn) -> Error {
    match &*error.code() {
        sqlstate::INSUFFICIENT_PRIVILEGE => {
            key.moved().with_detail(format!("A move takes SELECT, INSERT and DELETE: {}.", error.message()))
        }
        CANNOT_MOVE => key.moved().with_detail(error.message()),
        _ => error,
    }
}

fn families<'a>(tables: &'a [&Relation], catalog: &'a Catalog) -> impl Iterator<Item = &'a Relation> {
    tables.iter().flat_map(|table| catalog.family(table)).filter_map(|oid| catalog.relation_by_oid(oid))
}

/// A JSON array of these tables and their partitions, if any has a trigger or a rule that a move must not fire.
pub(super) fn silenced(tables: &[&Relation], catalog: &Catalog) -> Option<String> {
    let reacts = families(tables, catalog).any(|table| catalog.reacts_to_move(table));
    reacts.then(|| calls::json(&families(tables, catalog).map(Relation::sql).collect::<Vec<_>>()))
}

/// Runs one half of a move.
pub(super) async fn run_unnoticed(
    shard: ShardId,
    sql: &str,
    values: &[&str],
    silenced: Option<&str>,
    txn: &mut Transaction,
) -> Result<Vec<calls::TextRow>> {
    let mut mode = None;
    if let Some(tables) = silenced {
        mode = calls::call(txn, shard, "silence_triggers", &[tables]).await?.concat().pop().flatten();
    }
    // Foreign keys across shards then look for deleted rows elsewhere, and do not act as on a delete.
    txn.connection(shard)?.run("SET LOCAL shardwire.moving = on");
    let rows = txn.query(shard, sql, values).await?.rows;
    txn.connection(shard)?.run("SET LOCAL shardwire.moving = off");
    if let Some(mode) = mode {
        calls::call(txn, shard, "restore_triggers", &[&mode]).await?;
    }
    Ok(rows)
}

/// Takes a JSON array of keys, and whether NULL is one. Returns each row as text, behind the position of its table.
fn delete(key: &KeyColumn, tables: &[&Relation]) -> String {
    let keys = format!("ARRAY(SELECT pg_catalog.json_array_elements_text($1::pg_catalog.json)::{})", key.type_sql);
    let (mut deletes, mut selects) = (Vec::new(), Vec::new());
    for (at, table) in tables.iter().enumerate() {
        let column = quote::name(table.key().map_or("", |(_, column)| &column.name));
        deletes.push(format!(
            "t{at} AS (DELETE FROM {} WHERE {column} = ANY ({keys}) OR $2::pg_catalog.bool AND {column} IS NULL \
             RETURNING {})",
            table.sql(),
            row_as_text(table)
        ));
        selects.push(format!("SELECT {at}, * FROM t{at}"));
    }
    format!("WITH {} {}", deletes.join(", "), selects.join(" UNION ALL "))
}

pub(super) fn row_as_text(table: &Relation) -> String {
    let columns: Vec<_> = table.columns.iter().map(|column| quote::name(&column.name)).collect();
    format!("shardwire.portable_text(ROW({}))", columns.join(", "))
}

/// Takes a JSON array with an array of rows for each table.
pub(super) fn insert(tables: &[&Relation]) -> String {
    let insert = |(at, table): (usize, &&Relation)| {
        let stored = table.columns.iter().filter(|column| column.generated != Generated::Expression);
        let (columns, name) =
            (stored.map(|column| quote::name(&column.name)).collect::<Vec<_>>().join(", "), table.sql());
        let rows = rows_of(table, at);
        format!(
            "t{at} AS (INSERT INTO {name} ({columns}) OVERRIDING SYSTEM VALUE SELECT {columns} FROM pg_catalog.unnest({rows}))"
        )
    };
    format!("WITH {} SELECT", tables.iter().enumerate().map(insert).collect::<Vec<_>>().join(", "))
}

/// SQL for an array of the rows at this position of that parameter.
fn rows_of(table: &Relation, at: usize) -> String {
    format!("ARRAY(SELECT pg_catalog.json_array_elements_text($1::pg_catalog.json -> {at})::{})", table.sql())
}
