//! A router's part before a cutover: it proves that it reaches the new shards, and gets ready to use them.

use std::sync::Arc;

use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::Database;
use super::catalogs::{self, CatalogVersion};
use crate::control::ControlSession;
use crate::shard::Shard;
use crate::store::{AdvisoryLock, ClusterDocument, ShardState, Stored};
use crate::topology::Topology;
use shardwire_base::error::{Error, Result};
use shardwire_catalog::Catalog;

/// A reshard's request that every router prepare for a new topology. It is stored on the home shard.
#[derive(Clone, Serialize, Deserialize)]
pub struct TopologyRequest {
    /// A router that is ready takes the advisory lock (`AdvisoryLock::CLASS`, `ticket`) in shared mode. The ticket is
    /// greater than every `AdvisoryLock` value.
    pub ticket: i32,
    pub document: ClusterDocument,
}

/// The next topology and its catalog, loaded before the cutover so that clients do not wait for them.
pub struct PreparedTopology {
    ticket: i32,
    pub topology: Topology,
    pub catalog: (Catalog, CatalogVersion),
}

pub async fn prepare_topology(
    done: &mut Option<PreparedTopology>,
    home: &ControlSession,
    database: &Database,
) -> Result<()> {
    let sql = "SELECT rehearsal::text FROM shardwire.reshard WHERE rehearsal IS NOT NULL";
    let Some(row) = home.query_typed_opt(sql, &[]).await? else { return Ok(()) };
    let request: TopologyRequest =
        serde_json::from_str(row.try_get(0)?).map_err(|error| Error::internal(error.to_string()))?;
    if done.as_ref().is_some_and(|done| done.ticket == request.ticket) {
        return Ok(());
    }
    let ticket = request.ticket;
    match prepare(request, database).await {
        Ok(prepared_topology) => {
            home.batch_execute(&format!("SELECT pg_advisory_lock_shared({}, {ticket})", AdvisoryLock::CLASS)).await?;
            *done = Some(prepared_topology);
        }
        Err(error) => tracing::warn!(database = database.name(), %error, "this router holds up a reshard"),
    }
    Ok(())
}

async fn prepare(request: TopologyRequest, database: &Database) -> Result<PreparedTopology> {
    let (current, config) = (database.topology(), database.config());
    let revision = current.stored.revision + 1;
    let stored =
        Stored { state: ShardState::Ready, revision, document: request.document, secret: current.secret.clone() };
    let topology = current.succeeded_by(stored, &database.server())?;
    // A shard that only changes its position is listened to already.
    let is_new = |shard: &&Arc<Shard>| current.shards.iter().all(|known| known.token() != shard.token());
    database.expect(topology.shards.iter().filter(is_new).cloned().collect());
    let reach = |shard: &Arc<Shard>| {
        let (shard, config) = (Arc::clone(shard), Arc::clone(&config));
        async move {
            shard.dial(None, &[]).await?;
            for login in &config.logins {
                shard.dial(Some(login), &[]).await?;
            }
            Ok::<_, Error>(())
        }
    };
    try_join_all(topology.shards.iter().filter(|shard| !current.has(shard)).map(reach).collect::<Vec<_>>()).await?;
    let catalog = catalogs::load(&topology, None).await?;
    Ok(PreparedTopology { ticket: request.ticket, topology, catalog })
}
