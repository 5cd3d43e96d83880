//! Takes connections and sees them through login. Clients that never finish logging in cannot keep others out.

use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;

use crate::admin::console;
use crate::ports::PAUSE_AFTER_FAILURE;
use crate::router::{Logins, Router};
use shardwire_session::login::{AuthenticatedClient, StartupOutcome};
use shardwire_session::startup;

pub async fn run(listener: TcpListener, router: Arc<Router>) {
    for number in 0u64.. {
        let socket = match listener.accept().await {
            Ok((socket, _)) => socket,
            Err(error) => {
                tracing::warn!(%error, "could not accept a connection");
                tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
                continue;
            }
        };
        let (sender, evicted) = oneshot::channel();
        router.logins.lock().insert(number, sender);
        tokio::spawn(serve(socket, Arc::clone(&router), number, evicted));
        // This waits only after the spawn, because a drain cancels this loop and must not drop an accepted socket with
        // it.
        make_room(&router.logins, router.config().server.max_logins).await;
    }
}

async fn serve(socket: TcpStream, router: Arc<Router>, number: u64, evicted: oneshot::Receiver<()>) {
    let arrival = Box::pin(greet(socket, &router, evicted)).await;
    router.logins.lock().remove(&number);
    let Some(arrival) = arrival else { return };
    if arrival.role.is_none() && console::is_named(&arrival.database, &router.config()) {
        Box::pin(console::serve(arrival, &router)).await;
    } else {
        startup::serve(arrival, router.config(), &router.clients, |name| router.service(name)).await;
    }
}

/// If more than `limit` logins are in progress, gives the oldest a moment to finish and then closes it.
async fn make_room(logins: &Logins, limit: usize) {
    if logins.lock().len() > limit {
        tokio::time::sleep(Duration::from_millis(1)).await;
        let mut logins = logins.lock();
        while logins.len() > limit && logins.pop_first().is_some() {}
    }
}

async fn greet(socket: TcpStream, router: &Router, evicted: oneshot::Receiver<()>) -> Option<Box<AuthenticatedClient>> {
    let authenticator = router.authenticator();
    let greeting = tokio::select! {
        greeting = authenticator.greet(socket, |name| router.service(name)) => greeting.inspect_err(|error| tracing::debug!(%error, "a login failed")).ok()?,
        () = tokio::time::sleep(router.config().server.login_timeout) => return None,
        _ = evicted => return None,
    };
    match greeting {
        StartupOutcome::Client(arrival) => return Some(arrival),
        StartupOutcome::Cancel { pid, secret } => router.clients.cancel(pid, &secret).await,
        StartupOutcome::Gone => {}
    }
    None
}
