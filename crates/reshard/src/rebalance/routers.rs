//! Makes sure that no router can use a shard by a map that is about to become wrong.
//!
//! A router that is registered on the home shard obeys holds. One that is not may be frozen or cut off, and rows leave a
//! shard only while no such router is connected to it. When it connects again, the shard's *fence* stops it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tokio_postgres::types::Type;

use crate::monitor::Monitor;
use shardwire_base::error::Result;
use shardwire_cluster::moves::READY_LOCK_CLASS;
use shardwire_cluster::shard::Shard;
use shardwire_cluster::store::{AdvisoryLock, CHANNEL};

const FIRST_POLL: Duration = Duration::from_millis(2);
const LONGEST_POLL: Duration = Duration::from_millis(200);
const COMPLAIN_EVERY: Duration = Duration::from_secs(15);

const CONNECTED: &str = "SELECT DISTINCT application_name, coalesce(host(client_addr), 'an unknown address')
    FROM pg_stat_activity WHERE datname = current_database() AND application_name ~ '^shardwire [0-9a-f]{8}$'";
const WRITERS: &str = "SELECT ARRAY(SELECT DISTINCT virtualtransaction FROM pg_locks
    WHERE mode = 'RowExclusiveLock' AND granted AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
        AND pid IN (SELECT pid FROM pg_stat_activity WHERE usesysid IS NOT NULL)
        AND ($1::text[] IS NULL OR virtualtransaction = ANY ($1)))";
const PREPARED: &str = "SELECT ARRAY(SELECT gid FROM pg_prepared_xacts
    WHERE database = current_database() AND ($1::text[] IS NULL OR gid = ANY ($1)))";

/// The routers, by the names of their control connections.
#[derive(Default)]
pub struct Routers {
    /// Those that may know of the announced batch.
    informed: BTreeSet<String>,
}

pub enum Readiness {
    Ready,
    /// Holds the reason.
    Waiting(String),
    /// A router has gone that may believe that it can still use the batch. Only a later revision fences it off.
    MustAnnounceAgain,
}

impl Routers {
    /// Whether the batch of this revision may leave the source.
    pub async fn readiness(&mut self, home: &Shard, source: &Shard, revision: i64) -> Result<Readiness> {
        let (registered, connected) = tokio::try_join!(registered(home, revision), connected(source))?;
        if self.informed.iter().any(|name| !registered.contains_key(name)) {
            self.informed.retain(|name| registered.contains_key(name));
            return Ok(Readiness::MustAnnounceAgain);
        }
        self.informed.extend(registered.keys().cloned());
        let late = registered.values().find(|(_, is_ready)| !is_ready);
        let late = late.map(|(address, _)| format!("the open transactions of the router at {address}"));
        Ok(late.or_else(|| stranger(source, &connected, &registered)).map_or(Readiness::Ready, Readiness::Waiting))
    }
}

/// Says what to wait for, if a router is connected to one of these shards that obeys no hold.
pub async fn find_stranger(home: &Shard, shards: &[std::sync::Arc<Shard>]) -> Result<Option<String>> {
    let registered = registered(home, 0).await?;
    for shard in shards {
        if let Some(reason) = stranger(shard, &connected(shard).await?, &registered) {
            return Ok(Some(reason));
        }
    }
    Ok(None)
}

/// For each router: its address, and whether it is ready for the batch of a revision.
type Registered = BTreeMap<String, (String, bool)>;

fn stranger(shard: &Shard, connected: &[(String, String)], registered: &Registered) -> Option<String> {
    let (_, address) = connected.iter().find(|(name, _)| !registered.contains_key(name))?;
    Some(format!("the router at {address}, which is connected to {shard} but does not watch shard 0"))
}

async fn registered(home: &Shard, revision: i64) -> Result<Registered> {
    let sql = format!(
        "SELECT application_name, coalesce(host(min(client_addr)), 'an unknown address'), bool_and(is_ready) FROM (
             SELECT pid, bool_or(classid = {READY_LOCK_CLASS} AND objid::int8 = $1) AS is_ready FROM pg_locks
             WHERE locktype = 'advisory' AND granted AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
             GROUP BY pid HAVING bool_or((classid, objid) = ({}))
         ) AS routers JOIN pg_stat_activity USING (pid) GROUP BY application_name",
        AdvisoryLock::Present
    );
    let control = home.control().await?;
    let rows = control.query(&control.prepare_cached(&sql).await?, &[&revision]).await?;
    rows.iter().map(|row| Ok((row.try_get(0)?, (row.try_get(1)?, row.try_get(2)?)))).collect()
}

async fn connected(shard: &Shard) -> Result<Vec<(String, String)>> {
    let control = shard.control().await?;
    let rows = control.query(&control.prepare_cached(CONNECTED).await?, &[]).await?;
    rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?))).collect()
}

/// Closes the shard to transactions that began under an earlier revision. Running routers must have none left.
pub async fn raise_fence(shard: &Shard, revision: i64) -> Result<()> {
    let sql = format!("UPDATE shardwire.fence SET revision = {revision} WHERE revision < {revision}");
    shard.control().await?.batch_execute(&sql).await.map_err(|error| shard.tag_error(error))
}

pub async fn notify(home: &Shard) -> Result<()> {
    Ok(home.control().await?.batch_execute(&format!("NOTIFY {CHANNEL}")).await?)
}

/// Waits for the transactions that are prepared now, whose rows nobody can see yet. Returns whether they ended in time.
pub async fn prepared_transactions_end(shard: &Shard, patience: Duration) -> Result<bool> {
    all_end(shard, PREPARED, patience).await
}

/// The same for those that are writing now. A statement can outlive the router that sent it, and still commit.
pub async fn writers_end(shard: &Shard, patience: Duration) -> Result<bool> {
    all_end(shard, WRITERS, patience).await
}

/// `sql` lists names: all if its parameter is NULL, and otherwise those of them that remain.
async fn all_end(shard: &Shard, sql: &str, patience: Duration) -> Result<bool> {
    let (started, control, mut left) = (Instant::now(), shard.control().await?, None::<Vec<String>>);
    loop {
        let names: Vec<String> = control.query_typed_one(sql, &[(&left, Type::TEXT_ARRAY)]).await?.try_get(0)?;
        if names.is_empty() || started.elapsed() >= patience {
            return Ok(names.is_empty());
        }
        left = Some(names);
        sleep((started.elapsed() / 8).clamp(FIRST_POLL, LONGEST_POLL)).await;
    }
}

/// Paces a wait that has no limit, and says now and then what it is for.
pub struct Waiting<'a> {
    monitor: &'a Monitor,
    since: Instant,
    next_complaint: Instant,
}

impl<'a> Waiting<'a> {
    pub fn new(monitor: &'a Monitor) -> Self {
        Self { monitor, since: Instant::now(), next_complaint: Instant::now() + COMPLAIN_EVERY / 5 }
    }

    pub async fn pause(&mut self, reason: &str) {
        if Instant::now() >= self.next_complaint {
            self.monitor.say(&format!("waiting for {reason}"));
            self.next_complaint = Instant::now() + COMPLAIN_EVERY;
        }
        sleep((self.since.elapsed() / 8).clamp(FIRST_POLL, LONGEST_POLL)).await;
    }
}
