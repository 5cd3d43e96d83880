//! The record of a reshard on the home shard. It is written before what it describes is done, and deleted last, so a
//! later command can always undo the reshard or finish it.
//!
//! A [rebalance](crate::rebalance) has jobs without sources to add shards, without targets to remove one, and with
//! neither to move rows.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio_postgres::GenericClient;
use tokio_postgres::error::SqlState;

use super::{ReshardPlan, current, lookup, rebalance, source, target};
use shardwire_base::error::{Error, Result};
use shardwire_base::fail_point;
use shardwire_base::placement::ShardId;
use shardwire_cluster::config::{DatabaseConfig, ServerConfig};
use shardwire_cluster::control::ControlSession;
use shardwire_cluster::setup;
use shardwire_cluster::shard::Shard;
use shardwire_cluster::store::{AdvisoryLock, CHANNEL, Member, ShardIdentity, ShardState, mismatch};
use shardwire_cluster::topology::Topology;

/// A command that is frozen or cut off loses its [`ReshardLock`] after this long.
const SILENCE_LIMIT: Duration = Duration::from_secs(60);
const DELETE: &str = "DELETE FROM shardwire.reshard";

#[derive(Default, Serialize, Deserialize)]
pub struct Job {
    sources: Vec<RecordedSource>,
    targets: Vec<(ShardId, Member)>,
}

#[derive(Serialize, Deserialize)]
struct RecordedSource {
    id: ShardId,
    member: Member,
    /// Statements that put replica identities back.
    restore: Vec<String>,
}

/// What undoing does about a target that it cannot reach.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Targets {
    /// Fail, and keep the record that allows it to be wiped later.
    MustBeWiped,
    MayBeGone,
}

pub enum JobEnding {
    Undone,
    Completed,
}

pub fn already_running() -> Error {
    mismatch("another reshard of this database is running", "Wait for it, or stop it with Ctrl-C.")
}

pub fn to_json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(|error| Error::internal(error.to_string()))
}

impl Job {
    pub fn new(plan: &ReshardPlan) -> Self {
        let members = plan.from.stored.document.members.iter().zip(&plan.from.shards);
        let sources =
            members.filter(|(_, shard)| plan.moved.contains(shard.id)).map(|(member, shard)| RecordedSource {
                id: shard.id,
                member: Member { address: shard.url().without_password(), ..member.clone() },
                restore: Vec::new(),
            });
        let member = |id: ShardId| Some((id, plan.to.stored.document.members.get(id.index())?.clone()));
        Self { sources: sources.collect(), targets: plan.targets.iter().filter_map(member).collect() }
    }

    pub fn note_identities(&mut self, plan: &ReshardPlan) {
        for (entry, source) in self.sources.iter_mut().zip(&plan.sources) {
            entry.restore = source::restoring_statements(source);
        }
    }

    pub async fn read(topology: &Topology) -> Result<Option<Self>> {
        if topology.stored.state == ShardState::Pending {
            return Ok(None);
        }
        let (home, _) = topology.home()?.session_even_if_retired().await?;
        let Some(row) = home.query_typed_opt("SELECT job::text FROM shardwire.reshard", &[]).await? else {
            return Ok(None);
        };
        serde_json::from_str(row.try_get(0)?)
            .map_err(|error| Error::internal(format!("the stored reshard is damaged: {error}")))
    }

    pub async fn write(&self, home: &impl GenericClient) -> Result<()> {
        let sql = "INSERT INTO shardwire.reshard (job) VALUES ($1::text::jsonb)
                   ON CONFLICT (singleton) DO UPDATE SET job = excluded.job";
        home.execute(sql, &[&to_json(self)?]).await?;
        Ok(())
    }

    pub fn is_published(&self, topology: &Topology) -> bool {
        let document = &topology.stored.document;
        let mut members = document.former_members.iter().flatten().chain(&document.members);
        members.any(|member| self.targets.iter().any(|(_, target)| target.token == member.token))
            || self.sources.iter().any(|source| self.has_removed(source.id, topology))
    }

    pub fn is_reshard(&self) -> bool {
        !self.sources.is_empty() && !self.targets.is_empty()
    }

    /// Whether the job has taken the shard that was at this position out of the cluster, with no successor.
    pub fn has_removed(&self, position: ShardId, topology: &Topology) -> bool {
        let is_gone = |token: &String| topology.stored.document.members.iter().all(|member| member.token != *token);
        self.targets.is_empty() && self.sources.iter().any(|it| it.id == position && is_gone(&it.member.token))
    }

    pub fn has_targets_of(&self, plan: &ReshardPlan) -> bool {
        let is_same = |((id, member), shard): (&(ShardId, Member), &Shard)| {
            *id == shard.id && member.url(&shard.url()).is_ok_and(|url| url.same_database(&shard.url()))
        };
        self.targets.len() == plan.targets.len() && self.targets.iter().zip(plan.targets()).all(is_same)
    }

    pub fn claimed(&self, identity: &ShardIdentity) -> bool {
        self.targets.iter().any(|(_, member)| member.token == identity.token)
    }

    async fn undo(&self, topology: &Topology, server: &ServerConfig, targets: Targets) -> Result<()> {
        if self.sources.is_empty() && self.targets.is_empty() {
            rebalance::tidy(topology).await?;
        }
        for source in &self.sources {
            let (session, _) = topology.shard(source.id)?.session_even_if_retired().await?;
            session.batch_execute("UPDATE shardwire.identity SET retired_by = NULL").await?;
        }
        setup::repair_sequences(topology).await?;
        for source in &self.sources {
            source::unpublish(&topology.shard(source.id)?.session().await?, &source.restore).await?;
        }
        let home = topology.home()?;
        let release = format!(
            "UPDATE shardwire.reshard SET rehearsal = NULL; UPDATE shardwire.cluster SET state = 'ready'; NOTIFY {CHANNEL}"
        );
        home.control().await?.batch_execute(&release).await?;
        for (id, member) in &self.targets {
            let shard = Shard::new(*id, member.url(&home.url())?, None, server)?;
            match target::wipe(&shard, self).await {
                Err(error) if targets == Targets::MayBeGone => tracing::warn!("{error}; empty it yourself"),
                outcome => outcome.map_err(|error| shard.tag_error(error))?,
            }
        }
        Ok(home.control().await?.batch_execute(DELETE).await?)
    }

    async fn complete(&self, topology: &Topology, config: &DatabaseConfig, server: &ServerConfig) -> Result<()> {
        let home = topology.home()?;
        home.control()
            .await?
            .batch_execute("UPDATE shardwire.cluster SET state = 'ready' WHERE state = 'incoming'")
            .await?;
        fail_point::reach("reshard.tidying").await;
        for (id, _) in &self.targets {
            lookup::drop_all(topology.shard(*id)?).await?;
        }
        for source in &self.sources {
            if let Ok(heir) = topology.shard(source.id) {
                heir.control()
                    .await?
                    .batch_execute(&format!("UPDATE shardwire.identity SET shard = {}", heir.id))
                    .await?;
            }
            let stored = source.member.url(&home.url())?;
            let url = config.shards.iter().find(|url| url.same_database(&stored)).cloned().unwrap_or(stored);
            let shard = Shard::new(source.id, url, Some(source.member.token.clone()), server)?;
            let tidy = async {
                let (session, _) = shard.session_even_if_retired().await?;
                session
                    .batch_execute("UPDATE shardwire.identity SET retired_by = 'drain' WHERE retired_by IS NULL")
                    .await?;
                source::unpublish(&session, &source.restore).await?;
                Ok::<_, Error>(session.batch_execute(DELETE).await?)
            };
            // A failure is only logged: the retired database may have been dropped, and nothing left on it retains WAL.
            if let Err(error) = tidy.await {
                tracing::warn!("cannot drop the publication on a retired shard: {error}");
            }
        }
        Ok(home.control().await?.batch_execute(DELETE).await?)
    }
}

/// The right to reshard a database, which one command has at a time.
pub struct ReshardLock {
    pub session: Arc<ControlSession>,
    pub shard_timeout: Duration,
    home: Option<String>,
}

impl ReshardLock {
    pub async fn take(topology: &Topology, server: &ServerConfig) -> Result<Self> {
        let home = topology.home()?;
        let (session, _) = home.session_even_if_retired().await?;
        session.expire_after(SILENCE_LIMIT).await?;
        // The session of a command that was just killed takes a moment to end.
        let lock = format!("SET LOCAL lock_timeout = '3s'; SELECT pg_advisory_lock({})", AdvisoryLock::Reshard);
        match session.batch_execute(&lock).await {
            Err(error) if error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) => Err(already_running()),
            Err(error) => Err(error.into()),
            Ok(()) => Ok(Self {
                session: session.kept_alive(),
                shard_timeout: server.shard_timeout,
                home: home.token().map(Into::into),
            }),
        }
    }

    /// Fails if the lock was taken on a home shard that has since been retired, where it excludes nobody.
    pub fn check_covers(&self, topology: &Topology) -> Result<()> {
        if topology.home()?.token() == self.home.as_deref() { Ok(()) } else { Err(already_running()) }
    }

    /// Waits for schema changes that are under way, and has later ones refused.
    pub async fn begin(&self, job: &Job, topology: &Topology) -> Result<()> {
        let sql = "WITH begun AS (
                       UPDATE shardwire.cluster SET state = 'resharding' WHERE revision = $1
                       RETURNING set_config('synchronous_commit', 'on', true))
                   INSERT INTO shardwire.reshard (job) SELECT $2::text::jsonb FROM begun";
        match self.session.execute(sql, &[&topology.stored.revision, &to_json(job)?]).await? {
            0 => Err(mismatch("the sharding rules changed just now", "Run the command again.")),
            _ => shardwire_cluster::store::map_copy::withdraw(&topology.shards).await,
        }
    }

    pub async fn save(&self, job: &Job) -> Result<()> {
        job.write(&**self.session).await
    }

    /// Undoes the stored job if it was not published, and tidies up after it if it was.
    pub async fn wrap_up(
        &self,
        config: &DatabaseConfig,
        server: &ServerConfig,
        targets: Targets,
    ) -> Result<Option<JobEnding>> {
        // A cutover publishes the map on the session that holds the routers. Once that session's lock is free, the
        // outcome can no longer change. The same goes for the session that commits batches of rows.
        for lock in [AdvisoryLock::Hold, AdvisoryLock::Mover] {
            self.session.batch_execute(&format!("SELECT pg_advisory_xact_lock_shared({lock})")).await?;
        }
        let topology = current(config, server).await?;
        let Some(job) = Job::read(&topology).await? else { return Ok(None) };
        if job.is_published(&topology) {
            job.complete(&topology, config, server).await?;
            return Ok(Some(JobEnding::Completed));
        }
        self.check_covers(&topology)?;
        job.undo(&topology, server, targets).await?;
        Ok(Some(JobEnding::Undone))
    }
}
