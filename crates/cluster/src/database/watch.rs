//! Watches the home shard for holds, new maps and rules, and schema changes.
//!
//! After a hold, admission reopens only once this router has loaded what changed. While the home shard is unreachable,
//! admission stays open so that the other shards keep serving. A router that misses a cutover meanwhile cannot use the
//! old shards, because each is marked as retired.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};
use tokio_postgres::error::SqlState;

use super::Database;
use super::batches::BatchLocks;
use super::probe::within;
use crate::admission::Reason;
use crate::config::ServerConfig;
use crate::control::ControlSession;
use crate::hold::SILENCE_LIMIT;
use crate::setup;
use crate::shard::Shard;
use crate::store::change_log::{self, VERSION};
use crate::store::{AdvisoryLock, CHANNEL, ShardState, Stored};
use crate::topology::Topology;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;

const POLL: Duration = Duration::from_millis(500);
const POLL_WHILE_DRAINING: Duration = Duration::from_millis(20);
const RETRY: Duration = Duration::from_millis(200);
const KEPT_SCHEMA_CHANGES: i64 = 1000;

/// This router's session on the home shard, whose shared advisory locks show that the router is running.
pub struct RouterRegistration {
    session: ControlSession,
    home: Arc<Shard>,
    limit: Duration,
}

struct HomeState {
    is_held: bool,
    is_resharding: bool,
    revision: i64,
    version: String,
    schema_changes: i64,
}

impl RouterRegistration {
    /// Registers this router, after waiting for any hold to end. Also returns the newest topology, if that is not the
    /// given one.
    pub async fn join(topology: &Topology, server: &ServerConfig) -> Result<(Self, Option<Topology>)> {
        let mut newer = None;
        loop {
            let current = newer.as_ref().unwrap_or(topology);
            let home = Arc::clone(current.home()?);
            let (session, _) = home.session_even_if_retired().await?;
            session.expire_after(SILENCE_LIMIT).await?;
            let enter = format!(
                "SET lock_timeout = '1s'; LISTEN {CHANNEL}; SELECT pg_advisory_lock_shared({}), pg_advisory_lock_shared({})",
                AdvisoryLock::ReadsLatestFormat,
                AdvisoryLock::Present
            );
            session.batch_execute(&enter).await?;
            let registration = Self { session, home, limit: server.shard_timeout };
            registration.start_running().await?;
            newer = registration.newer_than(current, server).await?.or(newer);
            let current = newer.as_ref().unwrap_or(topology);
            if current.has(&registration.home) {
                registration.in_time(crate::store::migrate(&*registration.session)).await??;
                if registration.look().await?.is_resharding {
                    registration.lift_abandoned_retirement(current).await?;
                    registration.keep_alive_during(setup::repair_sequences(current)).await?;
                }
                return Ok((registration, newer));
            }
        }
    }

    async fn in_time<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        let outcome = within(self.limit.max(SILENCE_LIMIT), work).await;
        outcome.ok_or_else(|| self.home.tag_error(Error::new(sqlstate::CONNECTION_FAILURE, "no answer")))
    }

    async fn start_running(&self) -> Result<()> {
        let sql = format!(
            "SELECT pg_advisory_xact_lock_shared({}), pg_advisory_lock_shared({})",
            AdvisoryLock::Hold,
            AdvisoryLock::Running
        );
        loop {
            match self.in_time(self.session.batch_execute(&sql)).await? {
                Err(error) if error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) => {}
                outcome => return Ok(outcome?),
            }
        }
    }

    async fn look(&self) -> Result<HomeState> {
        let sql = format!(
            "SELECT NOT pg_try_advisory_xact_lock_shared({}), state = '{}', revision, {VERSION},
                 (SELECT count(*) FROM shardwire.schema_changes) FROM shardwire.cluster",
            AdvisoryLock::Hold,
            ShardState::Resharding.name()
        );
        let row = self.in_time(self.session.query_typed_one(&sql, &[])).await??;
        Ok(HomeState {
            is_held: row.try_get(0)?,
            is_resharding: row.try_get(1)?,
            revision: row.try_get(2)?,
            version: row.try_get(3)?,
            schema_changes: row.try_get(4)?,
        })
    }

    /// Keeps the session from expiring during slow work.
    pub async fn keep_alive_during<T>(&self, work: impl Future<Output = T>) -> T {
        tokio::pin!(work);
        loop {
            if let Ok(value) = timeout(POLL, &mut work).await {
                return value;
            }
            timeout(POLL, self.session.batch_execute("")).await.ok();
        }
    }

    async fn newer_than(&self, topology: &Topology, server: &ServerConfig) -> Result<Option<Topology>> {
        let stored = self.in_time(Stored::read(&self.session)).await??;
        if stored.revision <= topology.stored.revision {
            return Ok(None);
        }
        self.in_time(Stored::await_standbys(&self.session)).await??;
        let stored = setup::follow(stored, self.home.token().unwrap_or_default(), &self.home.url(), server).await?;
        topology.succeeded_by(stored, server).map(Some)
    }

    /// Puts shards back in service that a cutover retired before it died.
    async fn lift_abandoned_retirement(&self, topology: &Topology) -> Result<()> {
        let marks = join_all(topology.shards.iter().map(|shard| shard.session_even_if_retired()));
        for (session, cutover) in self.keep_alive_during(marks).await.into_iter().flatten() {
            let Some(cutover) = cutover else { continue };
            // This session shares `AdvisoryLock::Running`, so that cutover has lost its hold and can no longer publish
            // a map.
            if self.look().await?.revision == topology.stored.revision {
                let sql = "UPDATE shardwire.identity SET retired_by = NULL WHERE retired_by = $1";
                self.in_time(session.execute(sql, &[&cutover])).await??;
                tracing::warn!("a cutover was abandoned, so the old shards stay in service");
            }
        }
        Ok(())
    }
}

/// Runs for as long as the database is in use.
pub async fn run(database: Weak<Database>, registration: Option<RouterRegistration>) {
    let mut watcher = Watcher { registration, prepared_topology: None, batch_locks: BatchLocks::default() };
    while let Some(database) = database.upgrade() {
        if let Err(error) = watcher.round(&database).await {
            tracing::debug!(database = database.name(), %error, "lost sight of the home shard");
            database.batch_admission.close();
            // A hold may still be in force after one lost connection, so admission reopens only if rejoining fails too.
            if watcher.registration.take().is_none() {
                database.admission.open(Reason::Held);
                database.batch_admission.is_cut_off.store(true, SeqCst);
                sleep(RETRY).await;
            }
        }
    }
}

struct Watcher {
    registration: Option<RouterRegistration>,
    prepared_topology: Option<super::prepared_topology::PreparedTopology>,
    batch_locks: BatchLocks,
}

impl Watcher {
    async fn round(&mut self, database: &Arc<Database>) -> Result<()> {
        let Some(registration) = &self.registration else { return self.rejoin(database).await };
        let topology = database.topology();
        let state = registration.look().await?;
        if state.is_held {
            return self.wait_out_hold(database).await;
        }
        if state.revision != topology.stored.revision {
            let stored = registration.in_time(Stored::read(&registration.session)).await??;
            if !database.follow_batches(stored).await {
                return self.rejoin(database).await;
            }
        }
        registration.in_time(self.batch_locks.follow(&registration.session, database)).await??;
        if database.basis.load().is_behind(&state.version) {
            registration.keep_alive_during(database.refresh_catalog(&[])).await?;
        }
        if state.schema_changes > KEPT_SCHEMA_CHANGES {
            registration.in_time(registration.session.batch_execute(change_log::PRUNE)).await??;
        }
        if state.is_resharding && topology.without_batch.is_none() {
            registration
                .keep_alive_during(super::prepared_topology::prepare_topology(
                    &mut self.prepared_topology,
                    &registration.session,
                    database,
                ))
                .await?;
        } else {
            self.prepared_topology = None;
            database.expect(Vec::new());
        }
        tokio::select! {
            () = sleep(POLL) => {}
            () = self.batch_locks.changed(database) => {}
            () = registration.session.notified() => {}
            () = database.saw_retirement.notified() => registration.lift_abandoned_retirement(&topology).await?,
        }
        Ok(())
    }

    async fn wait_out_hold(&mut self, database: &Arc<Database>) -> Result<()> {
        let Some(registration) = &self.registration else { return Ok(()) };
        database.admission.close(Reason::Held);
        while timeout(POLL_WHILE_DRAINING, database.admission.drained(Reason::Held)).await.is_err() {
            if !registration.look().await?.is_held {
                database.admission.open(Reason::Held);
                return Ok(());
            }
        }
        let stop = format!("SELECT pg_advisory_unlock_shared({})", AdvisoryLock::Running);
        registration.in_time(registration.session.batch_execute(&stop)).await??;
        registration.start_running().await?;
        let state = registration.look().await?;
        if state.is_resharding || state.revision != database.topology().stored.revision {
            return self.rejoin(database).await;
        }
        if database.basis.load().is_behind(&state.version) {
            registration.keep_alive_during(database.refresh_catalog(&[])).await?;
        }
        database.admission.open(Reason::Held);
        Ok(())
    }

    async fn rejoin(&mut self, database: &Arc<Database>) -> Result<()> {
        // Close the old session first. Otherwise a hold would wait for the old session while the new one waited for the
        // hold.
        database.batch_admission.close();
        (self.registration, self.batch_locks) = (None, BatchLocks::default());
        let prepared_topology = self.prepared_topology.take();
        let (registration, newer) = RouterRegistration::join(&database.topology(), &database.server()).await?;
        match newer {
            Some(newer) => registration.keep_alive_during(database.switch_to(newer, prepared_topology)).await?,
            None if database.basis.load_full().is_behind(&registration.look().await?.version) => {
                registration.keep_alive_during(database.refresh_catalog(&[])).await?;
            }
            None => {}
        }
        database.admission.open(Reason::Held);
        self.registration = Some(registration);
        Ok(())
    }
}
