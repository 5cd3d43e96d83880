//! `reshard`, `rebalance` and `move`. Each test has a server of its own, since a new slot waits for every transaction on its server.

mod bank;
mod contents;
#[cfg(feature = "fail-points")]
mod failover;
#[cfg(feature = "fail-points")]
mod faults;
#[cfg(feature = "fail-points")]
mod keys;
#[cfg(feature = "fail-points")]
mod rebalance;
mod refusals;
#[cfg(feature = "fail-points")]
mod settings;
mod triggers;
mod under_load;

use crate::support::{Cluster, Config, Finished, Postgres, Sql, program};

/// A busy test machine is no reason to try the cutover again and again.
const PAUSE_MS: &str = "10000";

fn server() -> Postgres {
    // A reshard ends in `ANALYZE`, which would otherwise read every row of the system catalogs.
    Postgres::new(&["max_connections = 300", "default_statistics_target = 1"])
}

async fn databases(server: &Postgres, count: usize) -> Cluster {
    Cluster::on(&vec![server; count]).await
}

/// Runs `reshard --to ...` with these options.
async fn reshard(config: &Config, to: &[String], options: &[&str]) -> Finished {
    let pg_dump = program("pg_dump").unwrap();
    let mut arguments = vec!["reshard", "--pg-dump", pg_dump.to_str().unwrap()];
    if !options.contains(&"--max-pause-ms") {
        arguments.extend(["--max-pause-ms", PAUSE_MS]);
    }
    arguments.extend(to.iter().flat_map(|url| ["--to", url]));
    config.run(&[&arguments, options].concat()).await
}

async fn assert_no_leftovers(sources: &Cluster) {
    let slots = "SELECT slot_name FROM pg_replication_slots";
    crate::support::eventually("the slots are gone", async || sources.on_each(slots).await.concat().is_empty()).await;
    let leftovers = "SELECT pubname::text FROM pg_publication UNION ALL SELECT job::text FROM shardwire.reshard
                     UNION ALL SELECT relname FROM pg_class WHERE relreplident = 'f'";
    assert_eq!(sources.on_each(leftovers).await.concat(), [""; 0]);
}

async fn assert_empty(targets: &Cluster) {
    for shard in 0..targets.shard_count() {
        let objects = "SELECT relname FROM pg_class WHERE oid >= 16384";
        assert_eq!(targets.connect(shard).await.rows(objects).await, [""; 0]);
    }
}

#[track_caller]
fn assert_says(output: &str, expected: &str) {
    assert!(output.contains(expected), "expected {expected:?} in:\n{output}");
}
