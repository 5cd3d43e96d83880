//! What the integration tests stand on. Everything started here ends with the test that started it.
//!
//! ```ignore
//! let cluster = Cluster::new(3).await;
//! let router = Router::start(Config::new(&cluster).database("pool_size = 2")).await;
//! let client = router.connect().await;
//! client.run("CREATE TABLE notes (shard_key varchar, body text)").await;
//! client.run(&format!("INSERT INTO notes VALUES ('{}', 'hello')", cluster.key_on(1))).await;
//! assert_eq!(cluster.connect(1).await.rows("SELECT body FROM notes").await, ["hello"]);
//! ```

mod certificate;
mod client;
mod cluster;
mod config;
pub mod frame;
mod postgres;
mod router;
#[path = "../../../src/cli/demo/scratch.rs"]
mod scratch;
mod server_pool;
mod standby;
mod wire;

use std::time::{Duration, Instant};

pub use certificate::{Certificate, authority, issue};
pub use client::{Sql, connect, try_connect};
pub use cluster::{Cluster, shard_of};
pub use config::{Config, Finished, SHARDWIRE, shardwire};
pub use frame::Frame;
pub use postgres::Postgres;
pub use router::Router;
pub use scratch::{Cleanup, free_port, program};
pub use wire::Wire;

/// How long anything may take before it counts as a hang. It is no measure of speed.
pub const PATIENCE: Duration = Duration::from_secs(180);

/// Waits for a future, and fails the test if it hangs.
pub async fn patiently<T>(what: &str, future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.unwrap_or_else(|_| panic!("gave up waiting for: {what}"))
}

/// Polls until the condition holds, and fails the test if it never does.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !condition().await {
        assert!(started.elapsed() < PATIENCE, "gave up waiting until: {what}");
        // Most conditions open connections, so a long wait would otherwise keep a core busy.
        tokio::time::sleep((started.elapsed() / 4).clamp(Duration::from_millis(20), Duration::from_millis(400))).await;
    }
}
