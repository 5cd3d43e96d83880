//! Takes connections and sees them through login. Clients that never finish logging in cannot keep others out.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::oneshot;

use super::router::Router;
use crate::client::login::{Arrival, Greeting};
use crate::client::startup;
use crate::error::{Error, Result};

const BACKLOG: u32 = 4096;
/// Accepting fails when file descriptors run out, and trying again at once would only spin.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(50);

pub fn listen(address: SocketAddr) -> Result<TcpListener> {
    let bind = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.set_keepalive(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    let listener = bind().map_err(|error| Error::new("58000", format!("could not listen on {address}: {error}")))?;
    tracing::info!(%address, "listening");
    Ok(listener)
}

/// The logins in progress, oldest first. Dropping a sender ends its login.
type Logins = Mutex<BTreeMap<u64, oneshot::Sender<()>>>;

pub async fn run(listener: TcpListener, router: Arc<Router>) {
    let logins = Arc::new(Logins::default());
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
        make_room(&logins, router.config().server.max_logins).await;
        logins.lock().insert(number, sender);
        let (router, logins) = (Arc::clone(&router), Arc::clone(&logins));
        tokio::spawn(async move {
            let arrival = Box::pin(greet(socket, &router, evicted)).await;
            logins.lock().remove(&number);
            if let Some(arrival) = arrival {
                startup::serve(arrival, router.config(), &router.clients, |name| router.service(name)).await;
            }
        });
    }
}

/// At the limit, the oldest login gets a moment to finish and then gives way.
async fn make_room(logins: &Logins, limit: usize) {
    if logins.lock().len() >= limit {
        tokio::time::sleep(Duration::from_millis(1)).await;
        let mut logins = logins.lock();
        while logins.len() >= limit && logins.pop_first().is_some() {}
    }
}

async fn greet(socket: TcpStream, router: &Router, evicted: oneshot::Receiver<()>) -> Option<Box<Arrival>> {
    let authenticator = router.authenticator();
    let greeting = tokio::select! {
        greeting = authenticator.greet(socket) => greeting.inspect_err(|error| tracing::debug!(%error, "a login failed")).ok()?,
        () = tokio::time::sleep(router.config().server.login_timeout) => return None,
        _ = evicted => return None,
    };
    match greeting {
        Greeting::Client(arrival) => return Some(arrival),
        Greeting::Cancel { pid, secret } => router.clients.cancel(pid, &secret).await,
        Greeting::Gone => {}
    }
    None
}
