//! Reads decisions and prepared transactions in a way that no failover can undo.
//!
//! A commit normally becomes visible only once the synchronous standbys have it. It is visible earlier if its wait for
//! them is cancelled, or if the server restarts. Standbys receive WAL in order, so a later commit that does wait for
//! them proves that they have everything before it.

use futures_util::future::BoxFuture;
use tokio_postgres::Client;
use tokio_postgres::error::SqlState;

use crate::timeouts::{SILENCE_LIMIT, in_time};
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_cluster::shard::Shard;
use shardwire_cluster::store::AdvisoryLock;
use shardwire_sql::quote;

/// Whether the coordinator has committed this transaction, and its synchronous standbys know that.
pub async fn is_decided(coordinator: &Shard, control: &Client, id: &str) -> Result<bool> {
    let sql = format!("SELECT id FROM shardwire.decisions WHERE id = {}", quote::literal(id));
    Ok(!read(coordinator, control, &sql).await?.is_empty())
}

/// The names of a shard's prepared transactions. Its synchronous standbys know of these, and of the end of all others.
pub async fn prepared_names(shard: &Shard, control: &Client) -> Result<Vec<String>> {
    read(shard, control, "SELECT gid FROM pg_prepared_xacts WHERE database = current_database()").await
}

/// Returns the one text column of `sql`, once the standbys have all that it saw.
fn read<'a>(shard: &'a Shard, control: &'a Client, sql: &str) -> BoxFuture<'a, Result<Vec<String>>> {
    let sql = format!("SELECT ARRAY({sql}), current_setting('synchronous_standby_names') <> ''");
    // Boxed, because the type of this future would nest too deeply within that of a client's session.
    Box::pin(async move {
        let row = control.query_typed_one(&sql, &[]).await?;
        let has_standbys: bool = row.try_get(1)?;
        if has_standbys { in_time(read_and_wait(shard, &sql)).await } else { Ok(row.try_get(0)?) }
    })
}

/// The read and the wait share a connection, so that no failover can come between them.
async fn read_and_wait(shard: &Shard, sql: &str) -> Result<Vec<String>> {
    let session = shard.session().await?;
    session.expire_after(SILENCE_LIMIT).await?;
    // A server process goes on waiting for a standby after its client has left. The lock keeps them from piling up.
    let begin =
        format!("BEGIN; SET LOCAL lock_timeout = '2s'; SELECT pg_advisory_xact_lock({})", AdvisoryLock::Standby);
    session.batch_execute(&begin).await.map_err(|error| match error.code() {
        Some(&SqlState::LOCK_NOT_AVAILABLE) => {
            Error::new(sqlstate::LOCK_NOT_AVAILABLE, format!("{shard} waits for a synchronous standby"))
        }
        _ => error.into(),
    })?;
    let row = session.query_typed_one(sql, &[]).await?;
    // Only a commit that wrote WAL waits for the standbys, and locking a row writes some.
    session.batch_execute("SELECT FROM shardwire.identity FOR KEY SHARE").await?;
    let warnings = session.warnings();
    session.batch_execute("COMMIT").await?;
    if session.warnings() > warnings {
        return Err(Error::new(
            sqlstate::QUERY_CANCELED,
            format!("the wait for a synchronous standby of {shard} was canceled"),
        ));
    }
    Ok(row.try_get(0)?)
}
