//! Makes the copies of a reference table equal again after each shard filled a new column by itself.

use super::{other_shards, value};
use shardwire_base::error::Result;
use shardwire_base::placement::{Distribution, ShardId};
use shardwire_catalog::{Catalog, Relation, TableColumn, Volatility};
use shardwire_sql::quote;
use shardwire_txn::transaction::Transaction;

/// Whether the rows can be matched by a key that they had before, and all of them can be read and rewritten.
pub fn can_align(old: &Relation, new: &Relation) -> bool {
    let was_there = |&at: &usize| new.columns.get(at).is_some_and(|key| old.position_of_number(key.number).is_some());
    let stands_alone = new.parents.is_empty() && new.children.is_empty() && !new.has_row_security;
    stands_alone && !new.primary_key.is_empty() && new.primary_key.iter().all(was_there)
}

/// Gives the other copies the home shard's values, where a new column's default reads the clock or is volatile.
pub async fn align(txn: &mut Transaction, before: &Catalog) -> Result<()> {
    let after = txn.catalog().clone();
    for table in
        after.relations_beyond(before).filter(|table| table.distribution == Distribution::Reference).collect::<Vec<_>>()
    {
        let Some(old) = before.relation_by_oid(table.oid).filter(|old| can_align(old, table)) else { continue };
        for column in &table.columns {
            let varies = column.default_behavior.volatility != Volatility::Immutable;
            if varies && old.position_of_number(column.number).is_none() {
                copy_column(txn, table, column).await?;
            }
        }
    }
    Ok(())
}

/// Copies one column from the home shard to the others. It rewrites the table, since an `UPDATE` would fire triggers.
async fn copy_column(txn: &mut Transaction, table: &Relation, column: &TableColumn) -> Result<()> {
    let key: Vec<_> =
        table.primary_key.iter().filter_map(|&at| Some(quote::name(&table.columns.get(at)?.name))).collect();
    let (row, name) = (format!("ROW({})::pg_catalog.text", key.join(", ")), quote::name(&column.name));
    let read = format!("SELECT pg_catalog.jsonb_object_agg({row}, {name}::pg_catalog.text) FROM {}", table.sql());
    let values = value(txn, ShardId::HOME, &read, &[]).await?;
    if values.is_empty() {
        return Ok(());
    }
    let collation = column.collation.and_then(|oid| txn.catalog().collation(oid));
    let collate = collation.map_or(String::new(), |collation| format!("COLLATE {}", collation.sql));
    let (table, type_name, values) = (table.sql(), &column.type_name, quote::literal(&values));
    let rewrite = format!(
        "ALTER TABLE {table} ALTER {name} TYPE {type_name} {collate} \
         USING ({values}::pg_catalog.jsonb ->> {row})::{type_name}"
    );
    for shard in other_shards(txn).iter() {
        txn.query(shard, &rewrite, &[]).await?;
    }
    Ok(())
}
