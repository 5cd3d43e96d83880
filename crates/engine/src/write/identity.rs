//! Draws the values of an identity column, which a role needs no privilege for if it may insert.

use std::sync::Arc;

use tokio_postgres::SimpleQueryMessage;

use shardwire_base::error::{Error, Result};
use shardwire_cluster::connection::{Reply, Request};
use shardwire_planner::write::Identity;
use shardwire_txn::transaction::Transaction;

pub(super) async fn draw(identity: &Identity, count: usize, txn: &mut Transaction) -> Result<Vec<i64>> {
    let drawn =
        ask(&format!("SELECT {} FROM pg_catalog.generate_series(1, {count})", identity.if_allowed), txn).await?;
    if drawn.len() == count { Ok(drawn) } else { draw_for_role(identity, count, txn).await }
}

/// For a role that may insert, and may not use the sequence.
pub(super) async fn draw_for_role(identity: &Identity, count: usize, txn: &mut Transaction) -> Result<Vec<i64>> {
    // No other connection sees a sequence that this transaction has made, or can use one that it has altered.
    if txn.must_reload() {
        let drawn = ask(&identity.as_owner(count), txn).await?;
        if drawn.len() == count {
            return Ok(drawn);
        }
    }
    // The client's own transaction may hold a lock on the sequence, and then this would wait for ever.
    let sql = format!("SET LOCAL lock_timeout = '5s'; SELECT {} FROM generate_series(1, {count})", identity.default);
    let shard = Arc::clone(txn.topology().shard(txn.any_shard())?);
    let replies = shard.control().await?.simple_query(&sql).await?;
    let values = replies.iter().filter_map(|reply| match reply {
        SimpleQueryMessage::Row(row) => row.get(0)?.parse().ok(),
        _ => None,
    });
    Some(values.collect::<Vec<_>>())
        .filter(|drawn| drawn.len() == count)
        .ok_or_else(|| Error::protocol("a shard drew too few values from a sequence"))
}

/// The numbers that a query gives, without its NULLs.
async fn ask(sql: &str, txn: &mut Transaction) -> Result<Vec<i64>> {
    let (_, replies) = txn.ask(|connection| connection.send(&Request::new(sql))).await?;
    Ok(Reply::text_rows(&replies)?.into_iter().flatten().filter_map(|value| value?.parse().ok()).collect())
}
