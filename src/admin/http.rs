//! The HTTP port: metrics and probes. Each connection serves one request; size, time and connections are limited.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, spawn};

use super::metrics;
use crate::ports::PAUSE_AFTER_FAILURE;
use crate::router::Router;
use shardwire_cluster::shard::Health;

const LONGEST_HEAD: u64 = 16 << 10;
const TIME_LIMIT: Duration = Duration::from_secs(10);
/// Past this the oldest connection is closed, so that idle ones cannot keep a probe out.
const MOST_CONNECTIONS: usize = 128;

const OK: &str = "200 OK";
const UNAVAILABLE: &str = "503 Service Unavailable";

pub async fn run(listener: TcpListener, router: Arc<Router>) {
    let mut open = Vec::<AbortHandle>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
            continue;
        };
        open.retain(|task| !task.is_finished());
        if open.len() == MOST_CONNECTIONS {
            open.remove(0).abort();
        }
        open.push(spawn(tokio::time::timeout(TIME_LIMIT, answer(stream, Arc::clone(&router)))).abort_handle());
    }
}

async fn answer(mut stream: TcpStream, router: Arc<Router>) -> io::Result<()> {
    let mut head = BufReader::new((&mut stream).take(LONGEST_HEAD)).lines();
    let request = head.next_line().await?.unwrap_or_default();
    // Closing a socket with unread bytes would reset it.
    while head.next_line().await?.is_some_and(|header| !header.is_empty()) {}

    let mut words = request.split([' ', '?']);
    let (method, path) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
    let (status, body) = match (method, path) {
        ("GET" | "HEAD", "/metrics") => (OK, metrics::render(&router).map_err(io::Error::other)?),
        ("GET" | "HEAD", "/livez" | "/healthz") => (OK, "alive\n".to_owned()),
        ("GET" | "HEAD", "/readyz") => readiness(&router),
        ("GET" | "HEAD", _) => ("404 Not Found", "There are /metrics, /livez and /readyz.\n".to_owned()),
        _ => ("405 Method Not Allowed", "Use GET.\n".to_owned()),
    };
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: {}\r\n\
         Allow: GET, HEAD\r\nConnection: close\r\n\r\n{}",
        body.len(),
        if method == "HEAD" { "" } else { &body }
    );
    stream.write_all(response.as_bytes()).await?;
    stream.shutdown().await
}

/// The router is ready while any shard is up. A shard that is down is down for every router, so failing their probes
/// would cut off the healthy shards too.
fn readiness(router: &Router) -> (&'static str, String) {
    if router.stopping.is_cancelled() {
        return (UNAVAILABLE, "draining\n".to_owned());
    }
    let (mut any_up, mut down) = (false, String::new());
    for service in router.services() {
        for shard in &service.database.topology().shards {
            match shard.health() {
                Health::Up => any_up = true,
                _ => down += &format!("shard {} of {:?} is down\n", shard.id, service.database.name()),
            }
        }
    }
    if any_up { (OK, format!("ready\n{down}")) } else { (UNAVAILABLE, down) }
}
