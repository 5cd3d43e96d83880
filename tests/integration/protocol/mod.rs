//! The wire protocol and client state, frame by frame.

mod clock;
mod conversations;
mod encodings;
mod faults;
mod framing;
mod isolation;
mod leaks;
mod round_trips;
mod scripts;
mod sequence_values;
mod settings;
mod timeouts;
mod user_types;

use crate::support::{Cluster, Config, Router, Sql};

/// Nine keys with three rows each, and an unsharded table.
async fn load(client: &impl Sql) {
    client
        .run("CREATE TABLE items (shard_key varchar, n int CHECK (n >= 0), note text, PRIMARY KEY (shard_key, n))")
        .await;
    client.run("CREATE TABLE plain (n int)").await;
    for key in 1..=9 {
        client.run(&format!("INSERT INTO items VALUES ('k{key}', 1), ('k{key}', 2), ('k{key}', 3)")).await;
    }
}

async fn start(pool_size: usize) -> (Cluster, Router) {
    let cluster = Cluster::new(3).await;
    let router = Router::start(Config::new(&cluster).database(&format!("pool_size = {pool_size}"))).await;
    load(&router.connect().await).await;
    (cluster, router)
}
