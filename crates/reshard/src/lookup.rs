//! Finds rows of a table without a key through an index on the targets, which lasts as long as the reshard.
//!
//! Without it each update or delete would read the whole table. It is built at the first of them, as most such tables
//! only ever get inserts.

use super::source::patiently;
use super::table::MovedTable;
use shardwire_base::error::Result;
use shardwire_cluster::control::ControlSession;
use shardwire_cluster::shard::Shard;
use shardwire_cluster::store::AdvisoryLock;
use shardwire_sql::quote;

const PREFIX: &str = "shardwire_reshard_";

/// The SQL expression that the index holds. `value` gives the SQL for the value at a position of `MovedTable::columns`.
pub fn hash(table: &MovedTable, value: impl FnMut(usize) -> String) -> Option<String> {
    let values: Vec<_> = table.hashable.iter().copied().map(value).collect();
    (table.unique_key.is_empty() && !values.is_empty())
        .then(|| format!("pg_catalog.hash_record(ROW({}))", values.join(", ")))
}

pub fn hash_of_columns(table: &MovedTable) -> Option<String> {
    hash(table, |position| quote::name(&table.columns[position].name))
}

/// Creates the index. The session must have no transaction open. The advisory lock keeps the feeds of other sources
/// from creating it at the same time.
pub async fn build(target: &ControlSession, table: &MovedTable) -> Result<()> {
    let Some(hash) = hash_of_columns(table) else { return Ok(()) };
    let (oid, name) = (table.relation.oid, table.relation.sql());
    let create = format!("CREATE INDEX IF NOT EXISTS {PREFIX}{oid} ON {name} ({hash})");
    Ok(target
        .batch_execute(&format!("SELECT pg_catalog.pg_advisory_xact_lock({}); {create}", AdvisoryLock::Setup))
        .await?)
}

/// Drops these indexes, and the tables of waiting rows.
pub async fn drop_all(target: &Shard) -> Result<()> {
    let session = super::target::writer(target).await?;
    let list = format!(
        "SELECT CASE relkind WHEN 'i' THEN 'INDEX' ELSE 'TABLE' END || ' IF EXISTS ' || oid::regclass FROM pg_class
         WHERE relkind = 'i' AND relname ~ '^{PREFIX}[0-9]+$'
            OR relnamespace = 'shardwire'::regnamespace AND relname ~ '^{}[0-9]+$'",
        super::keys::waiting::PREFIX
    );
    for row in session.query_typed(&list, &[]).await? {
        patiently(&session, &format!("DROP {}", row.try_get::<_, &str>(0)?)).await?;
    }
    Ok(())
}
