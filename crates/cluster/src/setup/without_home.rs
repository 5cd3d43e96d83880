//! Finds the cluster through its other shards, for a router that starts while the home shard is down.

use futures_util::future::join_all;
use tokio_util::sync::CancellationToken;

use super::resolve::addressed;
use super::{Found, proposed_rules};
use crate::config::{DatabaseConfig, ServerConfig};
use crate::control::ControlSession;
use crate::shard::Shard;
use crate::store::map_copy;
use crate::topology::Topology;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::sqlstate;

/// The topology, and the shard whose copy of the map gave it. `cause` is why the usual start failed. It is returned if
/// the home shard is not down, or if no other has a copy.
pub async fn without_home(config: &DatabaseConfig, server: &ServerConfig, cause: Error) -> Result<(Topology, ShardId)> {
    let listed = Shard::unclaimed(&config.shards, server)?;
    let Some((home, others @ [_, ..])) = listed.split_first() else { return Err(cause) };
    if cause.code() != sqlstate::SQLCLIENT_UNABLE_TO_ESTABLISH_SQLCONNECTION || !is_down(home).await {
        return Err(cause);
    }
    let ask = async |shard: &Shard| match shard.identity().await {
        Ok(identity) => (Ok(identity), map_copy::read(shard).await.ok().flatten()),
        Err(error) => (Err(error), None),
    };
    let (mut answers, copies): (Vec<_>, Vec<_>) =
        join_all(others.iter().map(|shard| ask(shard)).collect::<Vec<_>>()).await.into_iter().unzip();
    answers.insert(0, Err(cause.clone()));
    let copies = others.iter().zip(copies).filter_map(|(shard, copy)| Some((shard.id, copy?)));
    let Some((source, stored)) = copies.max_by_key(|(_, stored)| stored.revision) else { return Err(cause) };
    let Found::Cluster { topology, config_is_outdated } = addressed(stored, &listed, &answers, config, server)? else {
        return Err(cause);
    };
    match proposed_rules(&topology, config, config_is_outdated).await {
        Ok(None) => Ok((topology, source)),
        _ => {
            Err(cause
                .with_hint("The config's sharding rules are not the stored ones, and only shard 0 can store them."))
        }
    }
}

/// A server that refuses the login or lacks the database is up, and the config is at fault.
async fn is_down(shard: &Shard) -> bool {
    let opened = ControlSession::open(&shard.endpoint(), &CancellationToken::new()).await;
    opened.is_err_and(|error| !error.is_from_postgres() || error.code() == sqlstate::CANNOT_CONNECT_NOW)
}
