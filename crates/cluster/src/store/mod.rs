//! The `shardwire` schema on the shards. What is stored there is the truth, and the config is checked against it.

pub mod change_log;
pub mod map_copy;
mod migrations;

use std::path::Path;

use serde::{Deserialize, Serialize};
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, GenericClient, Row};

pub use self::migrations::migrate;
use crate::config::{Secret, ShardUrl};
use crate::moves::Batch;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{Epoch, Layout, Rules, ShardId, ShardMap};
use shardwire_base::sqlstate;

/// The version of everything stored: the tables, the document and the hashes.
const FORMAT: i32 = 1;
/// The version once something is in use that 0.1.0 would get wrong: a key across shards, a `hash_part`, or moved rows.
const LATEST_FORMAT: i32 = 2;

/// Routers listen here on the home shard, so as not to wait for their next poll.
pub const CHANNEL: &str = "shardwire_control";

/// The router's own advisory locks, on the home shard unless noted.
#[derive(Clone, Copy)]
pub enum AdvisoryLock {
    /// Held by whoever starts the cluster or changes its rules.
    Setup = 1,
    /// Held by whoever wants every router to stop admitting transactions; see [`crate::hold`].
    Hold,
    /// Shared by the routers that are admitting transactions.
    Running,
    Reshard,
    /// Shared by the connections over which routers watch the home shard, which a cutover must leave open.
    Present,
    /// Held, on any shard, by whoever waits for that shard's synchronous standbys to catch up.
    Standby,
    /// Held, on any shard, by whoever migrates that shard's `shardwire` schema.
    Migration,
    /// Shared by the transactions that are committing a schema change.
    SchemaCommit,
    /// Shared by those connections with `Present` whose routers read the latest format.
    ReadsLatestFormat = 100,
    /// Like `Hold` and `Running`, for the rows that are about to move; see [`crate::moves`].
    HoldBatchReaders,
    RunningBatchReaders,
    HoldBatchWriters,
    RunningBatchWriters,
    /// Held by the session that announces and commits batches.
    Mover,
}

impl AdvisoryLock {
    pub const CLASS: i32 = 0x7377_6374;
}

/// The arguments of Postgres's advisory lock functions.
impl std::fmt::Display for AdvisoryLock {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}, {}", Self::CLASS, *self as i32)
    }
}

/// 128 random bits, as hex.
pub fn random_token() -> String {
    hex::encode(rand::random::<[u8; 16]>())
}

/// A mismatch between the config and the shards, which only the operator can settle.
pub fn mismatch(message: impl Into<String>, hint: impl Into<String>) -> Error {
    Error::new(sqlstate::CONFIG_FILE_ERROR, message).with_hint(hint)
}

fn damaged(cause: String) -> Error {
    mismatch(format!("the stored shard map is damaged: {cause}"), "Restore the shardwire schema from a backup.")
}

/// Which shard of which cluster a database is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShardIdentity {
    pub cluster: String,
    pub shard: ShardId,
    /// A random id that distinguishes this database from those that had its position before a reshard.
    pub token: String,
    pub retired_by: Option<String>,
}

impl ShardIdentity {
    /// `None` if no router has claimed the database.
    pub async fn read(client: &Client) -> Result<Option<Self>> {
        let sql = "SELECT format, cluster, shard, token, retired_by FROM shardwire.identity";
        let row = match client.query_typed_opt(sql, &[]).await {
            Err(error) if error.code() == Some(&SqlState::UNDEFINED_TABLE) => None,
            row => row?,
        };
        let Some(row) = row else { return Ok(None) };
        let format: i32 = row.try_get(0)?;
        if !(FORMAT..=LATEST_FORMAT).contains(&format) {
            let message =
                format!("the shardwire schema has format {format}, and this release reads up to {LATEST_FORMAT}");
            return Err(mismatch(message, "Run the release that wrote it, or a later one."));
        }
        let shard = ShardId(u16::try_from(row.try_get::<_, i32>(2)?).unwrap_or(u16::MAX));
        Ok(Some(Self { cluster: row.try_get(1)?, shard, token: row.try_get(3)?, retired_by: row.try_get(4)? }))
    }

    /// Creates the schema if need be, and writes this identity into it.
    pub async fn claim(&self, client: &impl GenericClient, secret: &Secret) -> Result<()> {
        let schema = [include_str!("schema.sql"), include_str!("decisions.sql"), include_str!("revoke.sql")].concat();
        client
            .batch_execute(&format!("SET LOCAL synchronous_commit = on; {schema} DELETE FROM shardwire.identity"))
            .await?;
        let sql = "INSERT INTO shardwire.identity (format, cluster, shard, token, secret) VALUES ($1, $2, $3, $4, $5)";
        client.execute(sql, &[&FORMAT, &self.cluster, &i32::from(self.shard.0), &self.token, &secret.expose()]).await?;
        Ok(migrate(client).await?)
    }
}

/// One database that is, or was, a shard.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub token: String,
    /// Its URL when it joined, without the password. A router uses it only if its config does not list the shard.
    pub address: String,
}

impl Member {
    pub fn new(url: &ShardUrl) -> Self {
        Self { token: random_token(), address: url.without_password() }
    }

    /// Its stored address, with the login of `home`, the shard whose map lists it.
    pub fn url(&self, home: &ShardUrl) -> Result<ShardUrl> {
        let url = ShardUrl::parse(&self.address, Path::new("/")).map_err(Error::internal)?;
        Ok(ShardUrl { login: home.login.clone(), ..url })
    }
}

/// The map, the rules and the shards. On a retired home shard it lists the new shards, so that routers can find them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClusterDocument {
    pub cluster: String,
    pub epoch: Epoch,
    pub members: Vec<Member>,
    /// The members of earlier epochs, by which an old config is recognised.
    pub former_members: Vec<Vec<Member>>,
    /// Only ever appended to, so a colo's id stays what it was.
    pub colos: Vec<Layout>,
    pub rules: Rules,
    /// Whether rows have been moved between shards that stayed in service, which leaves the epoch as it is.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_rebalanced: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub batch: Option<Batch>,
    /// Set if shards were added that keep no claims, so that the claims could stay where they were.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub claim_shards: Option<usize>,
}

impl ClusterDocument {
    pub fn map(&self) -> ShardMap {
        let mut map = ShardMap::new(self.epoch, self.members.len(), self.colos.clone());
        map.claim_shards = self.claim_shards.unwrap_or(map.claim_shards);
        map
    }

    /// Whether routers of 0.1.0 cannot follow it.
    pub fn needs_latest_format(&self) -> bool {
        self.is_rebalanced || self.colos.iter().any(|colo| colo.hash_part.is_some())
    }

    pub fn identities(&self) -> impl Iterator<Item = ShardIdentity> {
        self.members.iter().zip(0..=u16::MAX).map(|(member, position)| ShardIdentity {
            cluster: self.cluster.clone(),
            shard: ShardId(position),
            token: member.token.clone(),
            retired_by: None,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShardState {
    /// A first start has not finished.
    Pending,
    /// On the new home shard of a reshard, until the cutover is known to have published the new map.
    Incoming,
    Ready,
    Resharding,
}

impl ShardState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Incoming => "incoming",
            Self::Ready => "ready",
            Self::Resharding => "resharding",
        }
    }
}

/// The one row of `shardwire.cluster` on the home shard, with the cluster's secret.
#[derive(Clone, Debug)]
pub struct Stored {
    pub state: ShardState,
    /// Grows with every change to the document.
    pub revision: i64,
    pub document: ClusterDocument,
    pub secret: Secret,
}

impl Stored {
    pub async fn read(home: &Client) -> Result<Self> {
        let sql = "SELECT state, revision, document::text, secret FROM shardwire.cluster, shardwire.identity";
        Self::from_row(&home.query_typed_opt(sql, &[]).await?.ok_or_else(|| damaged("it is missing".into()))?)
    }

    fn from_row(row: &Row) -> Result<Self> {
        let name: &str = row.try_get(0)?;
        let states = [ShardState::Pending, ShardState::Incoming, ShardState::Ready, ShardState::Resharding];
        let state = states.into_iter().find(|state| state.name() == name);
        let document: ClusterDocument =
            serde_json::from_str(row.try_get(2)?).map_err(|error| damaged(error.to_string()))?;
        let mut owners = document.colos.iter().flat_map(|colo| colo.shards().iter()).chain([ShardId::HOME]);
        if owners.any(|shard| shard.index() >= document.members.len()) {
            return Err(damaged("it lacks a shard".into()));
        }
        Ok(Self {
            state: state.ok_or_else(|| damaged(format!("unknown state {name:?}")))?,
            revision: row.try_get(1)?,
            document,
            secret: Secret::new(row.try_get::<_, String>(3)?),
        })
    }

    pub async fn write(&self, home: &impl GenericClient) -> Result<()> {
        let document = serde_json::to_string(&self.document).map_err(|error| Error::internal(error.to_string()))?;
        let sql = format!(
            "INSERT INTO shardwire.cluster (state, revision, document) VALUES ($1, $2, $3::jsonb)
             ON CONFLICT (singleton) DO UPDATE SET state = $1, revision = $2, document = $3::jsonb
             RETURNING set_config('synchronous_commit', 'on', true), pg_notify('{CHANNEL}', '')"
        );
        if self.document.needs_latest_format() {
            let raise =
                format!("UPDATE shardwire.identity SET format = {LATEST_FORMAT} WHERE format < {LATEST_FORMAT}");
            home.batch_execute(&raise).await?;
        }
        let (state, revision) = (self.state.name(), self.revision);
        home.query_typed(&sql, &[(&state, Type::TEXT), (&revision, Type::INT8), (&document, Type::TEXT)]).await?;
        Ok(())
    }
}
