//! Keeps clients that hold shard connections and do nothing from holding up the rest. Periodic sweeps check all, so no
//! query needs a timer.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;

use crate::router::Router;
use shardwire_base::sqlstate;
use shardwire_session::client_handle::{Activity, ClientHandle, ClientStatus, TICK};

/// The period of the averages in `SHOW STATS`, and of the hottest keys.
const STATS_PERIOD: Duration = Duration::from_secs(60);
/// How long a client may leave its replies unread while others wait for a connection.
const STALL_UNDER_PRESSURE: Duration = Duration::from_secs(5);
/// How often the pools are tended, and how often while that serves clients who waited.
const TEND_EVERY: [Duration; 2] = [Duration::from_millis(100), Duration::from_millis(20)];

pub async fn run(router: Arc<Router>) {
    tokio::join!(close_idle_clients(&router), tend_pools(&router));
}

async fn tend_pools(router: &Router) {
    let mut was_stalled = HashSet::new();
    loop {
        let (services, is_stalled) = (router.services(), Mutex::new(HashSet::new()));
        // A client that reads at full speed is stalled now and then, but hardly ever twice running.
        let unread = |database: &str| {
            let mut stalled = router.clients.all();
            stalled.retain(|client| client.state() == ClientStatus::Stalled && client.identity.database == database);
            is_stalled.lock().extend(stalled.iter().map(|client| client.pid));
            stalled.retain(|client| was_stalled.contains(&client.pid));
            stalled.iter().flat_map(|client| client.cancel.backends()).collect()
        };
        let relieved = (services.iter())
            .map(|service| service.deadlocks.relieve_pools(&service.database, || unread(service.database.name())));
        let served = join_all(relieved).await.contains(&true);
        was_stalled = is_stalled.into_inner();
        tokio::time::sleep(TEND_EVERY[usize::from(served)]).await;
    }
}

async fn close_idle_clients(router: &Router) {
    loop {
        tokio::time::sleep(TICK).await;
        let limit = router.config().server.idle_in_transaction_timeout;
        for client in router.clients.all() {
            let (activity, ticks) = client.tick();
            let over_limit = !limit.is_zero() && TICK * ticks >= limit;
            match activity {
                Activity::IdleInTransaction if over_limit => {
                    client.dismiss(
                        sqlstate::IDLE_IN_TRANSACTION_SESSION_TIMEOUT,
                        "terminating connection due to idle-in-transaction timeout",
                    );
                }
                Activity::Stalled
                    if over_limit || (TICK * ticks >= STALL_UNDER_PRESSURE && holds_others_up(router, &client)) =>
                {
                    client.dismiss(
                        sqlstate::CONNECTION_FAILURE,
                        "terminating connection because the client does not read its results",
                    );
                }
                _ => {}
            }
        }
    }
}

pub async fn start_stats_periods(router: Arc<Router>) {
    loop {
        tokio::time::sleep(STATS_PERIOD).await;
        router.services().iter().for_each(|service| service.stats.start_period(service.totals()));
    }
}

fn holds_others_up(router: &Router, client: &ClientHandle) -> bool {
    let Some(service) = router.service(&client.identity.database) else { return false };
    let topology = service.database.topology();
    let mut pools = topology.shards.iter().flat_map(|shard| shard.pools.all());
    client.cancel.has_targets() && pools.any(|(_, pool)| pool.counts().longest_wait >= STALL_UNDER_PRESSURE)
}
