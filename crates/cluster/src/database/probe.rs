//! Watches one shard: whether it answers, is still writable and in service, and whether its schema changed.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::live_backends::LiveBackends;
use super::{Database, failover_monitor, role_settings};
use crate::config::Host;
use crate::control::{ControlSession, not_writable};
use crate::shard::{Health, Shard, retired, standbys};
use crate::store::map_copy;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;

const INTERVAL: Duration = Duration::from_secs(1);
const OVERDUE: Duration = Duration::from_millis(500);
/// The pause between checks for schema changes is at least this many times the duration of one check.
const SCHEMA_CHECK_SHARE: u32 = 100;
const STANDING: &str =
    "SELECT current_setting('transaction_read_only') = 'on', retired_by IS NOT NULL FROM shardwire.identity";

/// A query whose result changes whenever a permanent object does, since that gives a catalog row a new `xmin`.
const SCHEMA_FINGERPRINT: &str = "
    WITH permanent AS (SELECT oid, xmin FROM pg_class WHERE oid >= 16384 AND relpersistence <> 't')
    SELECT count(*) || ':' || coalesce(sum(xmin::text::bigint), 0) FROM (
        SELECT xmin FROM permanent
        UNION ALL SELECT xmin FROM pg_attribute WHERE attrelid >= 16384 AND attrelid IN (SELECT oid FROM permanent)
        UNION ALL SELECT xmin FROM pg_attrdef WHERE adrelid IN (SELECT oid FROM permanent)
        UNION ALL SELECT xmin FROM pg_constraint WHERE conrelid IN (SELECT oid FROM permanent)
        UNION ALL SELECT xmin FROM pg_trigger WHERE tgrelid IN (SELECT oid FROM permanent)
        UNION ALL SELECT xmin FROM pg_rewrite WHERE ev_class IN (SELECT oid FROM permanent)
        UNION ALL SELECT xmin FROM pg_policy WHERE polrelid IN (SELECT oid FROM permanent)
        UNION ALL SELECT xmin FROM pg_inherits WHERE inhrelid IN (SELECT oid FROM permanent)
        UNION ALL SELECT xmin FROM pg_type WHERE oid >= 16384 AND typrelid = 0 AND typelem = 0
        UNION ALL SELECT xmin FROM pg_proc WHERE oid >= 16384
        UNION ALL SELECT xmin FROM pg_operator WHERE oid >= 16384
        UNION ALL SELECT xmin FROM pg_collation WHERE oid >= 16384
        UNION ALL SELECT xmin FROM pg_namespace WHERE nspname !~ '^pg_'
    ) AS objects";

/// Taken before a shard is compared with the catalog, to tell later whether that must be done again.
pub async fn schema_fingerprint(shard: &Shard) -> Result<String> {
    let control = shard.control().await?;
    Ok(control.query_one(&control.prepare_cached(SCHEMA_FINGERPRINT).await?, &[]).await?.try_get(0)?)
}

struct Probe {
    shard: Arc<Shard>,
    session: Option<(ControlSession, LiveBackends)>,
    host: Option<Host>,
    last_answer: Instant,
    next_schema_check: Instant,
}

/// Runs until the shard leaves the database's topology.
pub async fn run(database: Weak<Database>, shard: Arc<Shard>) {
    let (now, host) = (Instant::now(), shard.endpoint().current_host().cloned());
    let probe = Probe { shard: Arc::clone(&shard), session: None, host, last_answer: now, next_schema_check: now };
    tokio::select! {
        () = probe.run(database.clone()) => {}
        never = map_copy::keep(database, &shard) => never,
        never = failover_monitor::run(&shard) => never,
        never = standbys::monitor::run(&shard) => never,
        never = role_settings::run(&shard) => never,
    }
}

impl Probe {
    async fn run(mut self, database: Weak<Database>) {
        loop {
            timeout(INTERVAL, self.shard.suspect.notified()).await.ok();
            let Some(database) = database.upgrade().filter(|database| database.topology().has(&self.shard)) else {
                return;
            };
            self.round(&database).await;
        }
    }

    async fn round(&mut self, database: &Arc<Database>) {
        let server = database.server();
        let started = Instant::now();
        let shard = Arc::clone(&self.shard);
        let mark_in_doubt = async {
            tokio::time::sleep(OVERDUE).await;
            if !shard.doubtful.swap(true, Relaxed) {
                tracing::info!(database = database.name(), "{shard} is slow to answer");
            }
            std::future::pending().await
        };
        let outcome = tokio::select! {
            outcome = self.ask(database, server.shard_timeout) => outcome,
            never = mark_in_doubt => never,
        };
        shard.doubtful.store(outcome.is_err(), Relaxed);
        let was_silent = outcome.is_err() && started.elapsed() >= server.connect_timeout.min(server.shard_timeout);
        if !was_silent {
            self.last_answer = Instant::now();
        }
        let health = match outcome {
            Ok(()) => Health::Up,
            Err(_) if self.last_answer.elapsed() >= server.shard_timeout => {
                let message = format!("{} has not answered for {:?}", self.shard, server.shard_timeout);
                Health::Hung(Error::new(sqlstate::SQLCLIENT_UNABLE_TO_ESTABLISH_SQLCONNECTION, message))
            }
            Err(error) => Health::Down(self.shard.tag_error(error)),
        };
        match (self.shard.set_health(health.clone()), health) {
            (Health::Up, Health::Up) => self.check_schema(database),
            (_, Health::Up) => tracing::info!(database = database.name(), "{} is back", self.shard),
            (Health::Up, Health::Down(error)) => tracing::warn!(database = database.name(), "{error}"),
            (Health::Up | Health::Down(_), Health::Hung(error)) => {
                tracing::warn!(database = database.name(), "{error}");
                self.shard.sever();
            }
            _ => {}
        }
    }

    async fn ask(&mut self, database: &Database, limit: Duration) -> Result<()> {
        let is_on_current_host = self.host.as_ref() == self.shard.endpoint().current_host();
        if let Some((session, mut backends)) = self.session.take().filter(|_| is_on_current_host) {
            let ask = async {
                standing(&session).await?;
                backends.announce(&session, &self.shard).await
            };
            match within(limit, ask).await {
                Some(Ok(())) => {
                    self.session = Some((session, backends));
                    return Ok(());
                }
                // What ended this connection has most likely ended the pooled ones, or made them useless.
                Some(Err(_)) => self.shard.pools.discard_all(),
                None => return Err(Error::new(sqlstate::SQLCLIENT_UNABLE_TO_ESTABLISH_SQLCONNECTION, "no answer")),
            }
        }
        let (session, retired_by) = self.shard.session_even_if_retired().await?;
        let host = self.shard.endpoint().current_host().cloned();
        if let (Some(old), Some(new)) = (std::mem::replace(&mut self.host, host.clone()), host)
            && old != new
        {
            tracing::warn!(database = database.name(), "{} moved from {old} to {new}", self.shard);
            self.shard.pools.discard_all();
            self.shard.sever_control();
            return Ok(());
        }
        if retired_by.is_some() {
            database.saw_retirement.notify_one();
            return Err(retired());
        }
        self.session = Some((session, LiveBackends::default()));
        Ok(())
    }

    /// Polls for schema changes made directly on the shard, of which no router is notified.
    fn check_schema(&mut self, database: &Arc<Database>) {
        if Instant::now() < self.next_schema_check {
            return;
        }
        let cost = database.fingerprint_cost();
        self.next_schema_check = Instant::now() + INTERVAL.max(cost * SCHEMA_CHECK_SHARE);
        let (database, shard) = (Arc::clone(database), Arc::clone(&self.shard));
        tokio::spawn(async move {
            if let Err(error) = database.audit(&shard).await {
                tracing::debug!(database = database.name(), %error, "cannot look for schema changes");
            }
        });
    }
}

async fn standing(session: &ControlSession) -> Result<()> {
    let row = session.query_typed_one(STANDING, &[]).await?;
    match (row.try_get(0)?, row.try_get(1)?) {
        (true, _) => Err(not_writable()),
        (_, true) => Err(retired()),
        _ => Ok(()),
    }
}

/// A timeout in two halves. If the router itself was suspended past the first, the shard still has the second in which
/// to answer.
pub async fn within<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    tokio::pin!(work);
    match timeout(limit / 2, &mut work).await {
        Ok(value) => Some(value),
        Err(_) => timeout(limit / 2, work).await.ok(),
    }
}
