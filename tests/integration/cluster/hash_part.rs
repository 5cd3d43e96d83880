//! A colo's `hash_part` places rows however they arrive, and keeps out the routers that would ignore it.

use super::assert_says;
use crate::support::{Cluster, Config, Router, Sql, Wire, frame, shard_of};

const BY_TENANT: &str = "[[colos]]\ndatabase = 'app'\nname = 'shard_key'\nhash_part = '^([^:]+):'";

#[tokio::test]
async fn keys_with_one_part_share_a_shard() {
    let cluster = Cluster::new(3).await;
    cluster.on_each("CREATE TABLE jobs (shard_key text PRIMARY KEY, next text)").await;
    let plain = Config::new(&cluster);
    drop(Router::start(plain.clone()).await);

    // What a router of 0.1.0 holds while it runs.
    let older = cluster.connect(0).await;
    older.run("SELECT pg_advisory_lock_shared(1937204084, 5)").await;
    let config = plain.clone().append(BY_TENANT);
    assert_says(&config.run(&["serve"]).await.failure(), "a router of an earlier release is connected");
    older.run("SELECT pg_advisory_unlock_all()").await;
    let router = Router::start(config.clone()).await;
    assert_eq!(older.value("SELECT format FROM shardwire.identity").await, "2");

    let client = router.connect().await;
    client.run("INSERT INTO jobs VALUES ('t1:a', 't2:a'), ('t2:a', 't3:a'), ('t3:a', 't4'), ('t4', NULL)").await;
    client.run("INSERT INTO jobs SELECT 't' || n || ':b', 't' || n + 1 || ':b' FROM generate_series(1, 20) n").await;
    let mut wire = Wire::connect(&router.url()).await;
    let rows: String = (1..=20).map(|n| format!("t{n}:c\n")).collect();
    wire.exchange(&[
        frame::query("COPY jobs (shard_key) FROM STDIN"),
        frame::copy_data(rows.as_bytes()),
        frame::copy_done(),
    ])
    .await;

    let tenants = cluster.on_each("SELECT split_part(shard_key, ':', 1) FROM jobs").await;
    assert_eq!(tenants.concat().len(), 44);
    for (shard, tenants) in tenants.iter().enumerate() {
        assert!(tenants.iter().all(|tenant| shard_of(tenant.as_bytes(), 3) == shard), "{tenants:?}");
    }
    assert_eq!(client.value("SELECT next FROM jobs WHERE shard_key = 't7:b'").await, "t8:b");
    assert_eq!(client.value("SELECT count(*) FROM jobs a JOIN jobs b ON b.shard_key = a.next").await, "22");
    assert_says(&config.run(&["locate", "t7:x"]).await.success(), &format!("-> shard {} (", shard_of(b"t7", 3)));
    config.run(&["verify"]).await.success();
    assert_says(&plain.run(&["serve"]).await.failure(), "would place the rows of");
}
