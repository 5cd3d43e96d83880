//! From the start of the process to its exit. The ports open only once every database can be served.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::JoinHandle;

use super::{accept, drain};
use crate::admin::http;
use crate::ports::{self, Offer};
use crate::router::Router;
use crate::router::{reload, sweep};
use shardwire_base::error::{Error, Result};
use shardwire_cluster::config::Config;

pub async fn run(config_path: &Path, config: Config) -> Result<()> {
    // Signal handlers come first, since a signal with no handler would kill the process.
    let (hangup, mut stop) = (listen_for(SignalKind::hangup())?, StopSignals::new()?);
    raise_file_limit(&config);
    let router = tokio::select! {
        router = Router::start(config_path, config) => router?,
        () = stop.asked() => return Ok(()),
    };
    let server = router.config().server.clone();
    let (listener, mut offer) = ports::listen(server.listen, &router).await?;
    let (metrics, mut metrics_offer) = match server.metrics_listen {
        Some(address) => {
            let (listener, offer) = ports::listen(address, &router).await?;
            tracing::info!(address = %listener.local_addr().unwrap_or(address), "serving metrics");
            (Some(tokio::spawn(http::run(listener, Arc::clone(&router)))), offer)
        }
        None => (None, Offer::default()),
    };
    tokio::spawn(sweep::run(Arc::clone(&router)));
    tokio::spawn(sweep::start_stats_periods(Arc::clone(&router)));
    tokio::spawn(reload_on(hangup, Arc::clone(&router)));
    tracing::info!(address = %listener.local_addr().unwrap_or(server.listen), "listening");
    tell_systemd("READY=1");

    tokio::select! {
        () = accept::run(listener, Arc::clone(&router)) => {}
        () = offer.keep_open(&router) => {}
        () = metrics_offer.keep_open(&router) => {}
        () = stop.asked() => {}
        () = router.stopping.cancelled() => {}
    }
    let has_successor = offer.is_shared();
    drop(offer);
    tokio::spawn(give_up_metrics(metrics, metrics_offer, Arc::clone(&router)));
    router.stopping.cancel();
    tracing::info!(clients = router.clients.all().len(), has_successor, "draining");
    wind_down(&router, stop).await;
    Ok(())
}

/// Stops serving metrics once another router shares the port, even one that starts during the drain. Probes must reach
/// the router that stays.
async fn give_up_metrics(server: Option<JoinHandle<()>>, offer: Offer, router: Arc<Router>) {
    offer.until_taken(&router).await;
    server.inspect(|task| task.abort());
}

async fn wind_down(router: &Router, mut stop: StopSignals) {
    tell_systemd("STOPPING=1");
    tokio::select! {
        () = drain::wait_for_clients(router) => {}
        () = tokio::time::sleep(router.config().server.drain_timeout) => {}
        () = stop.asked() => {}
    }
    drain::dismiss_the_rest(router).await;
    tracing::info!("stopped");
}

struct StopSignals([Signal; 2]);

impl StopSignals {
    fn new() -> Result<Self> {
        Ok(Self([listen_for(SignalKind::terminate())?, listen_for(SignalKind::interrupt())?]))
    }

    async fn asked(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

fn listen_for(kind: SignalKind) -> Result<Signal> {
    signal(kind).map_err(|error| Error::internal(format!("could not handle signals: {error}")))
}

async fn reload_on(mut hangup: Signal, router: Arc<Router>) {
    while hangup.recv().await.is_some() {
        // The log has the outcome.
        _ = reload::reload(&router).await;
    }
}

/// The usual soft limit, 1024, is far below the default `max_clients`.
fn raise_file_limit(config: &Config) {
    let most = getrlimit(Resource::Nofile).maximum;
    _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
    let pooled: usize = config.databases.iter().map(|database| database.pool_size * database.shards.len()).sum();
    let needed = (config.server.max_clients + config.server.max_logins + pooled) as u64;
    if let Some(limit) = getrlimit(Resource::Nofile).current.filter(|&limit| limit < needed) {
        tracing::warn!(limit, needed, "the limit on open files is too low for max_clients; raise it with ulimit -n");
    }
}

fn tell_systemd(state: &str) {
    let Some(path) = std::env::var_os("NOTIFY_SOCKET") else { return };
    let send = || -> io::Result<usize> {
        let address = match path.as_bytes() {
            [b'@', name @ ..] => socket2::SockAddr::unix(std::ffi::OsStr::from_bytes(&[b"\0", name].concat()))?,
            _ => socket2::SockAddr::unix(&path)?,
        };
        socket2::Socket::new(socket2::Domain::UNIX, socket2::Type::DGRAM, None)?.send_to(state.as_bytes(), &address)
    };
    if let Err(error) = send() {
        tracing::warn!(%error, "could not notify systemd");
    }
}
