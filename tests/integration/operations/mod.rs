//! Seeing a running router, changing it and replacing it.

mod activity;
mod console;
mod metrics;
mod reload;
mod shutdown;
mod soak;
mod statistics;

use std::collections::HashMap;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_postgres::{Client, SimpleQueryMessage};

use crate::support::{Cluster, Config, Router, connect, eventually, free_port, patiently};

const NOTES: &str = "CREATE TABLE notes (shard_key varchar PRIMARY KEY, body text)";
const READER: &str = "[[users]]\nname = 'reader'\npassword = 'hunter2'";

/// Two shards with a table `notes`.
async fn cluster() -> Cluster {
    let cluster = Cluster::new(2).await;
    cluster.on_each(NOTES).await;
    cluster
}

fn read_note(key: &str) -> String {
    format!("SELECT body FROM notes WHERE shard_key = '{key}'")
}

async fn admin(router: &Router) -> Client {
    connect(&router.url_as("postgres", "secret", "shardwire")).await
}

/// The named columns of each row of `SHOW what`, as `a|b`.
async fn show(admin: &Client, what: &str, columns: &[&str]) -> Vec<String> {
    let messages = patiently(what, admin.simple_query(&format!("SHOW {what}"))).await.unwrap();
    let rows = messages.iter().filter_map(|message| match message {
        SimpleQueryMessage::Row(row) => Some(columns.iter().map(|name| row.get(name).unwrap_or("NULL"))),
        _ => None,
    });
    rows.map(|values| values.collect::<Vec<_>>().join("|")).collect()
}

async fn until_shown(admin: &Client, what: &str, columns: &[&str], row: &str) {
    let is_shown = async || show(admin, what, columns).await.iter().any(|shown| shown == row);
    eventually(&format!("SHOW {what} has {row}"), is_shown).await;
}

async fn until_logged(router: &Router, text: &str) {
    eventually(&format!("the log says: {text}"), async || router.log().contains(text)).await;
}

/// A router's HTTP port.
#[derive(Clone, Copy)]
struct Http(u16);

impl Http {
    fn add_to(config: Config) -> (Config, Self) {
        let port = free_port().unwrap();
        (config.server(&format!("metrics_listen = '127.0.0.1:{port}'")), Self(port))
    }

    /// The status and the body.
    async fn get(self, path: &str) -> (u16, String) {
        eventually("the HTTP port is open", async || TcpStream::connect(("127.0.0.1", self.0)).await.is_ok()).await;
        let (mut stream, mut response) = (TcpStream::connect(("127.0.0.1", self.0)).await.unwrap(), String::new());
        stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n").as_bytes()).await.unwrap();
        patiently(path, stream.read_to_string(&mut response)).await.unwrap();
        let (head, body) = response.split_once("\r\n\r\n").unwrap();
        assert!(head.contains(&format!("Content-Length: {}\r\n", body.len())), "{head}");
        (head.split(' ').nth(1).unwrap().parse().unwrap(), body.to_owned())
    }

    /// Each series' value, by its name and labels without the prefix.
    async fn scrape(self) -> HashMap<String, f64> {
        let (mut series, mut family) = (HashMap::new(), "");
        let (_, page) = self.get("/metrics").await;
        for line in page.lines().filter(|line| !line.starts_with("# HELP")) {
            if let Some(declared) = line.strip_prefix("# TYPE ") {
                family = declared.split(' ').next().unwrap();
                continue;
            }
            assert!(line.starts_with(family), "{line} is outside its family");
            let (name, value) = line.strip_prefix("shardwire_").unwrap().rsplit_once(' ').unwrap();
            assert_eq!(series.insert(name.to_owned(), value.parse().unwrap()), None, "{name} comes twice");
        }
        series
    }
}
