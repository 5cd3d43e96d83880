//! Turns a list of databases into a cluster. Cut short at any point, it can be run again.

use futures_util::future::try_join_all;
use tokio_postgres::Client;

use super::resolve::START_AFRESH;
use super::rule_change::initial_layout;
use crate::config::{DatabaseConfig, Secret, ServerConfig};
use crate::shard::Shard;
use crate::store::{AdvisoryLock, ClusterDocument, Member, ShardIdentity, ShardState, Stored, mismatch, random_token};
use crate::topology::Topology;
use crate::{load_catalog, verify};
use shardwire_base::error::{Error, Result};
use shardwire_base::fail_point;
use shardwire_base::placement::Epoch;
use shardwire_catalog::Catalog;

/// The cluster that a first start would make. Changes nothing.
pub fn preview(config: &DatabaseConfig, server: &ServerConfig) -> Result<Topology> {
    let document = ClusterDocument {
        cluster: hex::encode(rand::random::<[u8; 8]>()),
        epoch: Epoch::FIRST,
        members: config.shards.iter().map(Member::new).collect(),
        former_members: Vec::new(),
        colos: config.colos.iter().map(|colo| initial_layout(colo, config.shards.len())).collect::<Result<_>>()?,
        rules: config.rules.clone(),
        is_rebalanced: false,
        batch: None,
        claim_shards: None,
    };
    let stored = Stored { state: ShardState::Pending, revision: 1, document, secret: Secret::new(random_token()) };
    Ok(Topology::new(stored, Shard::unclaimed(&config.shards, server)?))
}

/// Returns the new cluster, and the catalog that it was checked with. `None` if another router got there first.
pub async fn first_start(config: &DatabaseConfig, server: &ServerConfig) -> Result<Option<(Topology, Catalog)>> {
    let mut topology = preview(config, server)?;
    let mut home = topology.home()?.session().await?;
    home.batch_execute(&format!("SELECT pg_advisory_lock({})", AdvisoryLock::Setup)).await?;
    if ShardIdentity::read(&home).await?.is_some() {
        let earlier = Stored::read(&home).await?;
        if earlier.state != ShardState::Pending {
            return Ok(None);
        }
        // Reuse the interrupted attempt's cluster id, so that the shards that it claimed are accepted.
        topology.stored.document.cluster = earlier.document.cluster;
    }
    let catalog = topology.check_first_start().await?;

    let mut stored = topology.stored.clone();
    for (shard, identity) in topology.shards.iter().zip(stored.document.identities()) {
        claim(shard, &identity, &stored).await.map_err(|error| shard.tag_error(error))?;
        fail_point::reach(&format!("first_start.claimed_{}", shard.id)).await;
    }
    load_catalog::spread_sequences(&topology, &catalog).await?;
    fail_point::reach("first_start.before_ready").await;
    stored.state = ShardState::Ready;
    let transaction = home.transaction().await?;
    stored.write(&transaction).await?;
    transaction.commit().await?;
    tracing::info!(database = config.name, shards = topology.shards.len(), "stored a new shard map");
    Ok(Some((Topology::at(stored, config.shards.clone(), server)?, catalog)))
}

async fn claim(shard: &Shard, identity: &ShardIdentity, stored: &Stored) -> Result<()> {
    let mut control = shard.control().await?;
    if let Some(earlier) = ShardIdentity::read(&control).await? {
        if stored.document.members.iter().any(|member| member.token == earlier.token) {
            let message = format!("it is the same database as shard {}", earlier.shard);
            return Err(mismatch(message, "Give each shard a database of its own."));
        }
        if earlier.cluster != identity.cluster {
            return Err(mismatch("it belongs to another cluster", START_AFRESH));
        }
    }
    let transaction = Client::transaction(&mut control).await?;
    identity.claim(&transaction, &stored.secret).await?;
    if shard.id == shardwire_base::placement::ShardId::HOME {
        stored.write(&transaction).await?;
    }
    Ok(transaction.commit().await?)
}

impl Topology {
    /// Whether these databases, with whatever they hold already, can become the cluster. Changes nothing.
    pub async fn check_first_start(&self) -> Result<Catalog> {
        check_servers(self.shards.iter().map(|shard| &**shard)).await?;
        let home_cluster = self.home()?.identity().await?.map(|identity| identity.cluster);
        for shard in &self.shards {
            if shard.identity().await?.is_some_and(|identity| Some(identity.cluster) != home_cluster) {
                return Err(mismatch(format!("{shard} belongs to another cluster"), START_AFRESH));
            }
            let sql = "SELECT has_database_privilege(current_database(), 'CREATE')";
            if !shard.control().await?.query_typed_one(sql, &[]).await?.try_get::<_, bool>(0)? {
                let message = format!("{shard}: the role may not create the shardwire schema");
                return Err(mismatch(message, "Make it the database's owner, or GRANT CREATE ON DATABASE to it."));
            }
        }
        let catalog = load_catalog::load(self, None).await?;
        if let Some(fault) = catalog.faults().next() {
            return Err(fault.clone());
        }
        let findings = verify::before_first_start(self, &catalog).await?;
        if findings.is_empty() {
            return Ok(catalog);
        }
        let hint = "Start on empty databases and load the data through the router, or list the one database that \
                    holds it as the only shard and run \"shardwire reshard\".";
        Err(mismatch("what the shards already hold does not pass \"verify\"", hint).with_detail(findings.join("\n")))
    }
}

/// Shards have to compare and sort text alike, or a merge of their rows would be out of order.
pub async fn check_servers<'a>(shards: impl Iterator<Item = &'a Shard>) -> Result<()> {
    // The names of the locale columns differ between versions of Postgres.
    let sql = "SELECT format('encoding %s and locale %s', pg_encoding_to_char(encoding), concat_ws('/',
                       coalesce(to_jsonb(d) ->> 'datlocale', to_jsonb(d) ->> 'daticulocale'), datcollate, datctype))
               FROM pg_database d WHERE datname = current_database()";
    let describe = |shard: &'a Shard| async move {
        let row = shard.control().await?.query_typed_one(sql, &[]).await?;
        Ok::<_, Error>((shard, row.try_get::<_, String>(0)?))
    };
    let servers = try_join_all(shards.map(describe).collect::<Vec<_>>()).await?;
    let Some((first, expected)) = servers.first() else { return Ok(()) };
    for (shard, locale) in &servers {
        if locale != expected {
            let message = format!("{shard} has {locale}, but {first} has {expected}");
            return Err(mismatch(message, "Create all the databases with the same ENCODING and locale."));
        }
    }
    Ok(())
}
