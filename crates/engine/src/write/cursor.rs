//! `WHERE CURRENT OF`. The shard of the current row must have a cursor of the client's name that stands on it. For a
//! cursor over several shards, the router opens one there while the write runs.

use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::type_oid;
use shardwire_base::wire::Parameter;
use shardwire_base::wire::frontend::Subject;
use shardwire_cluster::connection::{Reply, ReplyAction, Request};
use shardwire_planner::write::Write;
use shardwire_sql::quote;
use shardwire_txn::transaction::Transaction;

pub enum CursorRow {
    /// The cursor is this shard's own.
    OnShard(ShardId),
    /// The row as the cursor found it, in the table that `table` is SQL for.
    Found { shard: ShardId, table: String, partition: Option<String>, ctid: Parameter },
}

#[derive(Clone, Copy)]
pub(super) struct Position {
    pub shard: ShardId,
    /// The row has been deleted, so the write changes nothing.
    pub is_gone: bool,
}

pub(super) async fn position(
    write: &Write,
    row: Option<&CursorRow>,
    txn: &mut Transaction,
) -> Result<Option<Position>> {
    let Some(cursor) = &write.cursor else { return Ok(None) };
    let (shard, table, partition, ctid) = match row {
        Some(&CursorRow::OnShard(shard)) => return Ok(Some(Position { shard, is_gone: false })),
        Some(CursorRow::Found { shard, table, partition, ctid }) => (*shard, table, partition, ctid),
        None => {
            let hint = "Send the UPDATE or DELETE as a statement of its own.";
            return Err(Error::refused("WHERE CURRENT OF cannot be used inside EXPLAIN ANALYZE or COPY", hint));
        }
    };
    txn.join(&ShardSet::one(shard), Access::Write).await?;
    let (name, stored_in) = (cursor.name.as_bytes(), quote::literal(partition.as_ref().unwrap_or(table)));
    // Like Postgres, follow the row to its latest version if it has been updated.
    for place in ["$1".into(), format!("(SELECT pg_catalog.currtid2({stored_in}, $1))")] {
        let sql = format!("SELECT FROM {table} WHERE tableoid = {stored_in}::pg_catalog.regclass AND ctid = {place}");
        let connection = txn.connection(shard)?;
        let parameters = std::slice::from_ref(ctid);
        connection.close(Subject::Portal, name, ReplyAction::Swallow);
        connection.open_portal(name, &Request { sql: &sql, types: &[type_oid::TID], parameters, result_formats: &[] });
        connection.execute(name, 1, &[], ReplyAction::Keep);
        if connection.replies().await?.iter().any(|reply| matches!(reply, Reply::Row(_))) {
            return Ok(Some(Position { shard, is_gone: false }));
        }
    }
    Ok(Some(Position { shard, is_gone: true }))
}

/// Closes what [`position`] opened.
pub(super) fn release(write: &Write, row: Option<&CursorRow>, txn: &mut Transaction) -> Result<()> {
    if let (Some(cursor), Some(CursorRow::Found { shard, .. })) = (&write.cursor, row) {
        txn.connection(*shard)?.close(Subject::Portal, cursor.name.as_bytes(), ReplyAction::Swallow);
    }
    Ok(())
}
