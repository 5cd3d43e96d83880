//! Absurd and malformed input. Each gets an answer or a closed connection, and other clients are served as before.

mod clients;
mod cursors;
mod frames;
#[cfg(feature = "fail-points")]
mod panics;
mod statements;

use tokio_postgres::Client;

use crate::support::{Cluster, Config, Router, Sql};

const MOST_MEMORY: u64 = 1_000_000_000;

/// A router over two shards whose table `notes` has the ids 1 to 100, and a client that only watches.
struct Setup {
    router: Router,
    bystander: Client,
    cluster: Cluster,
}

impl Setup {
    async fn new(configure: impl FnOnce(Config) -> Config) -> Self {
        let cluster = Cluster::new(2).await;
        cluster.stop_tracking().await;
        for shard in 0..2 {
            let key = cluster.key_on(shard);
            let fill = format!("INSERT INTO notes SELECT '{key}', n FROM generate_series({shard} + 1, 100, 2) n");
            cluster.connect(shard).await.run(&format!("CREATE TABLE notes (shard_key varchar, id int); {fill}")).await;
        }
        let router = Router::start(configure(Config::new(&cluster))).await;
        Self { bystander: router.connect().await, router, cluster }
    }

    async fn assert_unharmed(&self, after: &str) {
        assert_eq!(self.bystander.value("SELECT count(*) FROM notes").await, "100", "after {after}");
        assert!(self.router.peak_memory() < MOST_MEMORY, "{after} took {} bytes", self.router.peak_memory());
        assert!(!self.router.log().contains("panicked"), "after {after}");
    }
}
