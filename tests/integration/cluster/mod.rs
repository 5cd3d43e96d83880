//! The router and its shards: the stored map, logins to shards, shards that fail, and the commands that inspect them.

mod commands;
mod failover;
mod failures;
mod hash_part;
mod shard_logins;
mod stored_map;
mod upgrade;

use tokio_postgres::Client;

use crate::support::{Cluster, Sql};

const NOTES: &str = "CREATE TABLE notes (shard_key varchar NOT NULL, body text)";

/// Makes `notes` straight on the shards, with one row on each, whose body is the shard's number.
async fn with_notes(cluster: Cluster) -> Cluster {
    for shard in 0..cluster.shard_count() {
        let insert = format!("INSERT INTO notes VALUES ('{}', '{shard}')", cluster.key_on(shard));
        cluster.connect(shard).await.run(&format!("{NOTES}; {insert}")).await;
    }
    cluster
}

fn note_on(cluster: &Cluster, shard: usize) -> String {
    format!("SELECT body FROM notes WHERE shard_key = '{}'", cluster.key_on(shard))
}

async fn assert_finds_every_note(client: &Client, cluster: &Cluster) {
    for shard in 0..cluster.shard_count() {
        assert_eq!(client.value(&note_on(cluster, shard)).await, shard.to_string());
    }
}

#[track_caller]
fn assert_says(output: &str, expected: &str) {
    assert!(output.contains(expected), "expected {expected:?} in:\n{output}");
}
