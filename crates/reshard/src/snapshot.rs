//! Reads a database's tables as they were at one moment, and locks each only while it is read.

use tokio_postgres::Client;

use super::table::MovedTable;
use shardwire_base::error::Result;
use shardwire_cluster::control::ControlSession;
use shardwire_cluster::shard::Shard;
use shardwire_sql::quote;

pub struct CopySnapshot(ControlSession);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reading {
    Exact,
    /// The table has been rewritten since the snapshot. If that was a `TRUNCATE`, the snapshot's rows may have been
    /// missed.
    MaybeEmptied,
}

impl CopySnapshot {
    pub async fn import(shard: &Shard, name: &str) -> Result<Self> {
        Self::begin(shard, &format!("SET TRANSACTION SNAPSHOT {}", quote::literal(name))).await
    }

    pub async fn now(shard: &Shard) -> Result<Self> {
        Self::begin(shard, "SELECT").await
    }

    async fn begin(shard: &Shard, first: &str) -> Result<Self> {
        let session = shard.session().await?;
        let sql = format!(
            "SET row_security = off; BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {first}; SAVEPOINT unlocked"
        );
        session.batch_execute(&sql).await.map_err(|error| shard.tag_error(error))?;
        Ok(Self(session))
    }

    pub fn client(&self) -> &Client {
        &self.0
    }

    /// Releases a table's lock after it has been read, and tells whether the rows read were surely the snapshot's.
    pub async fn unlock_table(&self, table: &MovedTable) -> Result<Reading> {
        // `relfilenode` is read as of the snapshot, and `pg_relation_filenode` gives the current value.
        let sql = "SELECT relfilenode = pg_relation_filenode(oid) FROM pg_class WHERE oid = $1::text::regclass";
        let is_same = self.0.query_one(sql, &[&table.relation.sql()]).await?.try_get(0)?;
        self.0.batch_execute("ROLLBACK TO unlocked").await?;
        Ok(if is_same { Reading::Exact } else { Reading::MaybeEmptied })
    }
}
