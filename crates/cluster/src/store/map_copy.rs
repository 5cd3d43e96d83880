//! The copy of the stored map on each shard but the home shard, from which a router starts while that one is down.
//!
//! A copy is never out of date: whoever is about to publish another map first withdraws the copies, and routers write
//! them only while no such change is under way.

use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use tokio::time::{sleep, timeout};
use tokio_postgres::types::Type;

use super::{AdvisoryLock, ShardState, Stored};
use crate::database::Database;
use crate::hold::SILENCE_LIMIT;
use crate::shard::{Health, Shard};
use crate::topology::Topology;
use shardwire_base::error::Result;
use shardwire_base::placement::ShardId;

const INTERVAL: Duration = Duration::from_secs(1);

/// `None` if the shard has no copy.
pub async fn read(shard: &Shard) -> Result<Option<Stored>> {
    let sql = "SELECT 'ready', revision, document::text, secret FROM shardwire.map_copy, shardwire.identity
               WHERE retired_by IS NULL";
    let row = shard.control().await?.query_typed_opt(sql, &[]).await?;
    row.as_ref().map(Stored::from_row).transpose()
}

/// Call this before another map is published, while routers are held or the stored state is not `Ready`.
pub async fn withdraw(shards: &[Arc<Shard>]) -> Result<()> {
    let delete = async |shard: &Arc<Shard>| {
        shard.migrate().await?;
        let deleted = shard.control().await?.batch_execute("DELETE FROM shardwire.map_copy").await;
        deleted.map_err(|error| shard.tag_error(error))
    };
    try_join_all(shards.iter().filter(|shard| shard.id != ShardId::HOME).map(delete).collect::<Vec<_>>()).await?;
    Ok(())
}

/// Writes the copies that are missing, on the shards that answer in time.
pub(crate) async fn renew_all(topology: &Topology) {
    let renewals = topology.shards.iter().map(|shard| timeout(INTERVAL, renew(topology, shard)));
    join_all(renewals.collect::<Vec<_>>()).await;
}

/// Writes the shard's copy again whenever it has been withdrawn.
pub(crate) async fn keep(database: Weak<Database>, shard: &Shard) -> ! {
    loop {
        sleep(INTERVAL).await;
        let Some(topology) = database.upgrade().map(|database| database.topology()) else { continue };
        if let Err(error) = renew(&topology, shard).await {
            tracing::debug!(%error, "cannot copy the shard map to {shard}");
        }
    }
}

async fn renew(topology: &Topology, shard: &Shard) -> Result<()> {
    let (home, revision) = (topology.home()?, topology.stored.revision);
    if shard.id == ShardId::HOME || shard.health() != Health::Up || home.health() != Health::Up {
        return Ok(());
    }
    shard.migrate().await?;
    let mut own = shard.control().await?;
    let is_current = own.prepare_cached("SELECT FROM shardwire.map_copy WHERE revision >= $1").await?;
    if own.query_opt(&is_current, &[&revision]).await?.is_some() {
        return Ok(());
    }
    // The two locks keep a change of the map from starting until the copy is there to be withdrawn.
    let mut control = home.control().await?;
    let reading = control.transaction().await?;
    let limits = format!("SET LOCAL idle_in_transaction_session_timeout = {}", SILENCE_LIMIT.as_millis());
    reading.batch_execute(&limits).await?;
    let sql = format!(
        "SELECT document::text FROM shardwire.cluster WHERE state = '{}' AND revision = $1 AND NOT document ? 'batch'
             AND pg_try_advisory_xact_lock_shared({}) FOR SHARE SKIP LOCKED",
        ShardState::Ready.name(),
        AdvisoryLock::Hold
    );
    if let Some(row) = reading.query_typed_opt(&sql, &[(&revision, Type::INT8)]).await? {
        let writing = own.transaction().await?;
        // A copy that a failover loses is written again, so there is no need to wait for a standby.
        writing.batch_execute("SET LOCAL synchronous_commit = local").await?;
        let sql = "INSERT INTO shardwire.map_copy (revision, document) VALUES ($1, $2::jsonb)
                   ON CONFLICT (singleton) DO UPDATE SET revision = $1, document = $2::jsonb";
        writing.query_typed(sql, &[(&revision, Type::INT8), (&row.try_get::<_, &str>(0)?, Type::TEXT)]).await?;
        writing.commit().await?;
    }
    Ok(reading.rollback().await?)
}
