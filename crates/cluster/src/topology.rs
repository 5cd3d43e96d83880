//! The shards, the map and the rules of one moment. A transaction keeps the topology that it started with.

use std::sync::Arc;

use crate::config::{Secret, ServerConfig, ShardUrl};
use crate::shard::Shard;
use crate::store::Stored;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{Rules, ShardId, ShardMap};

pub struct Topology {
    pub map: ShardMap,
    /// While a batch of rows is announced to move: the map in which no shard owns them.
    pub without_batch: Option<ShardMap>,
    pub rules: Rules,
    /// Indexed by `ShardId`.
    pub shards: Vec<Arc<Shard>>,
    /// Hex digits, the same through every reshard.
    pub cluster_id: String,
    /// Lets users' roles call the functions of the `shardwire` schema. Send it only as a bind parameter.
    pub secret: Secret,
    /// The stored state that the other fields were derived from.
    pub stored: Stored,
}

impl Topology {
    pub fn new(stored: Stored, shards: Vec<Arc<Shard>>) -> Self {
        let document = &stored.document;
        let map = document.map();
        Self {
            without_batch: document.batch.as_ref().map(|batch| map.without(batch.colo, &batch.units)),
            map,
            rules: document.rules.clone(),
            shards,
            cluster_id: document.cluster.clone(),
            secret: stored.secret.clone(),
            stored,
        }
    }

    /// A topology whose shards are reached at `urls`, in the order of the stored members.
    pub fn at(stored: Stored, urls: Vec<ShardUrl>, server: &ServerConfig) -> Result<Self> {
        let shards = (stored.document.identities().zip(urls))
            .map(|(identity, url)| Shard::new(identity.shard, url, Some(identity.token), server))
            .collect::<Result<_>>()?;
        Ok(Self::new(stored, shards))
    }

    /// A later topology. Shards that stay keep their pools; new ones are reached with the home shard's credentials.
    pub fn succeeded_by(&self, stored: Stored, server: &ServerConfig) -> Result<Self> {
        let home = self.home()?.url();
        let shards = (stored.document.identities().zip(&stored.document.members))
            .map(|(identity, member)| match self.shards.iter().find(|shard| shard.token() == Some(&member.token)) {
                Some(shard) if shard.id == identity.shard => Ok(Arc::clone(shard)),
                Some(renumbered) => Shard::new(identity.shard, renumbered.url(), Some(identity.token), server),
                None => Shard::new(identity.shard, member.url(&home)?, Some(identity.token), server),
            })
            .collect::<Result<_>>()?;
        Ok(Self::new(stored, shards))
    }

    pub fn shard(&self, id: ShardId) -> Result<&Arc<Shard>> {
        self.shards.get(id.index()).ok_or_else(|| Error::internal(format!("there is no shard {id}")))
    }

    pub fn home(&self) -> Result<&Arc<Shard>> {
        self.shard(ShardId::HOME)
    }

    pub fn has(&self, shard: &Arc<Shard>) -> bool {
        self.shards.get(shard.id.index()).is_some_and(|ours| Arc::ptr_eq(ours, shard))
    }
}
