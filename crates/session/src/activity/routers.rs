//! Lets one router ask the others about their clients. Routers have no connections to each other, so a request and its
//! answer are a row of `shardwire.router_requests` on the home shard, which users' roles can neither read nor write.
//!
//! A router that answers holds the advisory lock (`LOCK_CLASS`, its ID) there. Notifications only wake it.

use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};
use tokio_postgres::types::Type;

use super::{Activity, Request};
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_cluster::database::Database;
use shardwire_cluster::hold::SILENCE_LIMIT;
use shardwire_cluster::shard::{Health, Shard};
use shardwire_cluster::store::AdvisoryLock;

const LOCK_CLASS: i32 = AdvisoryLock::CLASS + 16;
const CHANNEL: &str = "shardwire_router_requests";
const HEARTBEAT: Duration = Duration::from_secs(1);
/// A router that hangs loses its lock sooner than this.
const PATIENCE: Duration = SILENCE_LIMIT.saturating_mul(2);

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RouterId(i32);

impl RouterId {
    pub fn random() -> Self {
        Self(rand::random_range(0..i32::MAX))
    }
}

pub(super) struct Answers<T> {
    pub given: Vec<T>,
    /// Set if a router that was asked gave none.
    pub silence: Option<Error>,
}

fn running_routers() -> String {
    format!(
        "SELECT DISTINCT objid::int4 AS router FROM pg_locks WHERE locktype = 'advisory' AND classid = {LOCK_CLASS}
         AND objsubid = 2 AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
    )
}

/// Asks one router, or all but `own`.
pub(super) async fn ask<T: DeserializeOwned>(
    database: &Database,
    own: RouterId,
    only: Option<RouterId>,
    request: &Request,
) -> Result<Answers<T>> {
    let (topology, id) = (database.topology(), rand::random::<i64>());
    let (home, routers) = (topology.home()?, running_routers());
    if let Health::Down(error) = home.health() {
        return Err(error);
    }
    let request = serde_json::to_string(request).map_err(|error| Error::internal(error.to_string()))?;
    let post = format!(
        "INSERT INTO shardwire.router_requests (id, router, request) SELECT {id}, router, $1 FROM ({routers}) running
         WHERE router <> {} AND router = coalesce($2, router) RETURNING pg_notify('{CHANNEL}', '')",
        own.0
    );
    let only = only.map(|router| router.0);
    let asked = home.control().await?.query_typed(&post, &[(&request, Type::TEXT), (&only, Type::INT4)]).await?.len();
    if asked == 0 {
        return Ok(Answers { given: Vec::new(), silence: None });
    }
    let awaited =
        format!("SELECT FROM shardwire.router_requests WHERE id = {id} AND answer IS NULL AND router IN ({routers})");
    let started = Instant::now();
    while started.elapsed() < PATIENCE && !home.control().await?.query_typed(&awaited, &[]).await?.is_empty() {
        sleep((started.elapsed() / 4).max(Duration::from_millis(2))).await;
    }
    // The rows of a request that was given up are removed by a later one.
    let collect = format!(
        "WITH taken AS (DELETE FROM shardwire.router_requests WHERE id = {id} OR created < now() - interval '1 min'
         RETURNING id, answer) SELECT answer FROM taken WHERE id = {id} AND answer IS NOT NULL"
    );
    let rows = home.control().await?.query_typed(&collect, &[]).await?;
    let given: Vec<T> = rows.iter().filter_map(|row| serde_json::from_str(row.try_get(0).ok()?).ok()).collect();
    let silence = (given.len() < asked).then(|| Error::new(sqlstate::CONNECTION_FAILURE, "a router does not answer"));
    Ok(Answers { given, silence })
}

/// Runs for as long as the database is in use.
pub(super) async fn serve(activity: Arc<Activity>) {
    while let Some(home) = activity.database.upgrade().and_then(|database| database.topology().home().ok().cloned()) {
        if let Err(error) = serve_on(&home, &activity).await {
            tracing::debug!(%error, "cannot listen for other routers' requests");
            sleep(HEARTBEAT).await;
        }
    }
}

/// Returns when this is no longer the home shard.
async fn serve_on(home: &Arc<Shard>, activity: &Activity) -> Result<()> {
    let (session, RouterId(own)) = (home.session().await?, activity.router);
    session.expire_after(SILENCE_LIMIT).await?;
    session.batch_execute(&format!("LISTEN {CHANNEL}; SELECT pg_advisory_lock_shared({LOCK_CLASS}, {own})")).await?;
    let open = format!("SELECT id, request FROM shardwire.router_requests WHERE router = {own} AND answer IS NULL");
    let store = format!("UPDATE shardwire.router_requests SET answer = $2 WHERE id = $1 AND router = {own}");
    loop {
        timeout(HEARTBEAT, session.notified()).await.ok();
        let Some(database) = activity.database.upgrade().filter(|database| database.topology().has(home)) else {
            return Ok(());
        };
        for row in session.query_typed(&open, &[]).await? {
            // A newer router may ask for what this one does not know.
            let answer = match serde_json::from_str(row.try_get(1)?) {
                Ok(request) => activity.answer(&database, request).await.unwrap_or_default(),
                Err(_) => String::new(),
            };
            session.query_typed(&store, &[(&row.try_get::<_, i64>(0)?, Type::INT8), (&answer, Type::TEXT)]).await?;
        }
    }
}
