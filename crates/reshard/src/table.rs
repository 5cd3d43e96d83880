//! One table of one source: which columns are copied, how a row is identified, and which target each row goes to.

use std::collections::HashMap;

use tokio_postgres::Row;

use super::ReshardPlan;
use super::keys::waiting;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ColoId, Distribution, KeyType, ShardId, ShardMap};
use shardwire_base::sqlstate;
use shardwire_catalog::{Generated, Relation, TableColumn};
use shardwire_cluster::shard::Shard;
use shardwire_cluster::store::mismatch;
use shardwire_cluster::verify;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RowDestination {
    /// The key is the first of `MovedTable::columns`.
    ByKey {
        colo: ColoId,
        key_type: KeyType,
    },
    Everywhere,
    Home,
}

#[derive(Clone)]
pub struct MovedTable {
    pub relation: Relation,
    /// The columns to copy. Generated ones are left out, since the target computes them.
    pub columns: Vec<TableColumn>,
    pub destination: RowDestination,
    /// Positions in `columns` that tell rows apart. If there are none, rows are matched by all their values.
    pub unique_key: Vec<usize>,
    /// Positions in `columns` whose values Postgres can hash.
    pub hashable: Vec<usize>,
    /// The table's original `REPLICA IDENTITY`, if it must be `FULL` during the reshard.
    pub replaced_identity: Option<String>,
    /// Where a row waits on a target while another source's row has its unique value, if that can happen.
    pub waiting: Option<Box<Self>>,
    pub rows: u64,
    pub bytes: u64,
}

/// The columns that are not generated, with the shard key first.
pub fn copied_columns(relation: &Relation) -> Result<Vec<TableColumn>> {
    let key = relation.key().map(|(_, column)| &column.name);
    let mut columns = relation.columns.clone();
    columns.retain(|column| column.generated != Generated::Expression);
    columns.sort_by_key(|column| Some(&column.name) != key);
    if key.is_some_and(|key| columns.first().is_none_or(|first| first.name != *key)) {
        let hint = "Turn it into a plain column with ALTER COLUMN ... DROP EXPRESSION.";
        return Err(mismatch(format!("the shard key of {} is a generated column", verify::name_of(relation)), hint));
    }
    Ok(columns)
}

impl MovedTable {
    pub async fn list(plan: &ReshardPlan, source: &Shard) -> Result<Vec<Self>> {
        let rows = source.control().await?.query_typed(include_str!("tables.sql"), &[]).await?;
        let mut facts = HashMap::new();
        for row in &rows {
            facts.insert((row.try_get::<_, &str>(0)?, row.try_get::<_, &str>(1)?), row);
        }
        let mut tables = Vec::new();
        for relation in verify::tables(&plan.from, &plan.catalog).await? {
            let destination = match (relation.distribution, relation.key_type) {
                (Distribution::Sharded { colo, .. }, Some(key_type)) => RowDestination::ByKey { colo, key_type },
                (Distribution::Reference, _) if plan.moved.iter().next() == Some(source.id) => {
                    RowDestination::Everywhere
                }
                (Distribution::Unsharded, _) if source.id == ShardId::HOME => RowDestination::Home,
                _ => continue,
            };
            // A missing table is reported with the other differences between the schemas.
            if let Some(row) = facts.get(&(relation.schema.as_str(), relation.name.as_str())) {
                let mut table = Self::new(relation, destination, row)?;
                let is_unique_across = plan.catalog.cross_shard_keys(relation).iter().any(|key| key.parent().is_none());
                table.waiting = (is_unique_across && plan.moved.len() > 1).then(|| waiting::table_for(&table).into());
                tables.push(table);
            }
        }
        Ok(tables)
    }

    fn new(relation: &Relation, destination: RowDestination, facts: &Row) -> Result<Self> {
        let key = relation.key().map(|(_, column)| &column.name);
        let (columns, name) = (copied_columns(relation)?, verify::name_of(relation));
        let position = |name: &String| columns.iter().position(|column| column.name == *name);
        let unique_key: Option<Vec<_>> = facts.try_get::<_, Vec<String>>("unique_key")?.iter().map(position).collect();
        let mut unique_key = unique_key.unwrap_or_default();
        // Without the shard key among the old values, nothing would say which target has the row.
        let lacks_key = key.is_some() && !unique_key.contains(&0);
        if lacks_key && !unique_key.is_empty() {
            // For a while, a row of another source may have the same unique values.
            unique_key.push(0);
        }
        let identity: String = facts.try_get("replica_identity")?;
        let is_enough = identity == "FULL" || identity != "NOTHING" && !unique_key.is_empty() && !lacks_key;
        if !is_enough && facts.try_get("has_virtual_column")? {
            let message =
                format!("{name} has a virtual generated column and no key, so its changes cannot be followed");
            return Err(mismatch(message, "Give it a primary key that includes the shard key, if it has one."));
        }
        Ok(Self {
            relation: relation.clone(),
            destination,
            unique_key,
            hashable: facts.try_get::<_, Vec<String>>("hashable")?.iter().filter_map(position).collect(),
            replaced_identity: (!is_enough).then_some(identity),
            waiting: None,
            rows: facts.try_get::<_, i64>("rows")?.unsigned_abs(),
            bytes: facts.try_get::<_, i64>("bytes")?.unsigned_abs(),
            columns,
        })
    }

    /// `("a", "b")`, or nothing for a table without columns.
    pub fn column_list(&self) -> String {
        if self.columns.is_empty() { String::new() } else { format!("({})", self.column_names()) }
    }

    pub fn column_names(&self) -> String {
        self.columns.iter().map(|column| shardwire_sql::quote::name(&column.name)).collect::<Vec<_>>().join(", ")
    }

    /// The target of a row of `source` that has this key, as text. `None` stands for every target.
    pub fn target_of(&self, plan: &ReshardPlan, source: ShardId, key: Option<&[u8]>) -> Result<Option<ShardId>> {
        let (colo, key_type) = match self.destination {
            RowDestination::Everywhere => return Ok(None),
            RowDestination::Home => return Ok(Some(ShardId::HOME)),
            RowDestination::ByKey { colo, key_type } => (colo, key_type),
        };
        let key = key.and_then(|text| key_type.read_text(text));
        let owner = |map: &ShardMap| key.as_ref().map_or(map.shard_of_null(colo), |key| map.shard_of(colo, key));
        (owner(&plan.from.map) == source).then(|| Some(owner(&plan.to.map))).ok_or_else(|| {
            let name = verify::name_of(&self.relation);
            Error::new(
                sqlstate::DATA_CORRUPTED,
                format!("{name} has a row on shard {source} whose key belongs elsewhere"),
            )
            .with_hint("Run \"shardwire verify\", and mend what it finds.")
        })
    }
}
