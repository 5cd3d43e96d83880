//! Disconnects clients between their transactions at shutdown. Only the deadline ends an open transaction, and never
//! during its commit.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use crate::admin::console;
use crate::router::Router;
use shardwire_session::client_handle::ClientHandle;

const TICK: Duration = Duration::from_millis(20);
/// A client that was accepted just before the drain still gets to run what it came for.
const NEWCOMER: Duration = Duration::from_secs(1);
/// Connections that take longer to log in are not waited for.
const LOGINS: Duration = Duration::from_secs(3);
/// How long to wait for commits that are under way at the deadline. Recovery finishes whatever is left prepared.
const LAST_COMMITS: Duration = Duration::from_secs(5);

/// Returns once every client has left. Nothing may be accepting connections any more.
pub async fn wait_for_clients(router: &Router) {
    let started = Instant::now();
    loop {
        sleep(TICK).await;
        let awaits_logins = !router.logins.lock().is_empty() && started.elapsed() < LOGINS;
        let clients = applications(router);
        if clients.is_empty() && !awaits_logins {
            return;
        }
        let is_settled = |client: &&Arc<ClientHandle>| !client.connected.elapsed().is_ok_and(|age| age < NEWCOMER);
        clients.iter().filter(is_settled).for_each(|client| client.terminate_when_idle());
    }
}

pub async fn dismiss_the_rest(router: &Router) {
    let left = applications(router).len();
    if left > 0 {
        tracing::warn!(clients = left, "ending the transactions that are still open");
    }
    let dismiss = async {
        while !router.clients.all().is_empty() {
            router.clients.all().iter().for_each(|client| client.terminate());
            sleep(TICK).await;
        }
    };
    _ = timeout(LAST_COMMITS, dismiss).await;
}

/// The clients that the drain waits for. Those of the admin console stay until the end, so that they can watch it.
fn applications(router: &Router) -> Vec<Arc<ClientHandle>> {
    let (config, mut clients) = (router.config(), router.clients.all());
    clients.retain(|client| !console::is_named(&client.identity.database, &config));
    clients
}
