//! Closes clients that hold shard connections and do nothing. One periodic sweep checks all, so no query needs a timer.

use std::sync::Arc;
use std::time::Duration;

use crate::router::Router;
use shardwire_base::sqlstate;
use shardwire_session::client_handle::{Activity, ClientHandle};

pub const TICK: Duration = Duration::from_millis(500);
/// The period of the averages in `SHOW STATS`, and of the hottest keys.
const STATS_PERIOD: Duration = Duration::from_secs(60);
/// How long a client may leave its replies unread while others wait for a connection.
const STALL_UNDER_PRESSURE: Duration = Duration::from_secs(5);

pub async fn run(router: Arc<Router>) {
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
                    if over_limit || (TICK * ticks >= STALL_UNDER_PRESSURE && holds_others_up(&router, &client)) =>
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
    client.cancel.has_targets() && pools.any(|(_, pool)| pool.counts().waiting > 0)
}
