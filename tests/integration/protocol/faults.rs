//! Cancels, clients that vanish, and shards that do.

use super::{load, start};
use crate::support::{Cluster, Config, Postgres, Router, Sql, eventually, frame};

async fn sleepers(cluster: &Cluster) -> usize {
    let sql = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'";
    cluster.on_each(sql).await.concat().len()
}

#[tokio::test]
async fn a_cancel_reaches_every_shard_and_a_client_that_waits_for_the_pool() {
    let (cluster, router) = start(1).await;
    let (mut running, mut waiting) = (router.wire().await, router.wire().await);
    running.send(&[frame::query("SELECT pg_sleep(100) IS NULL FROM items")]).await;
    eventually("all shards sleep", async || sleepers(&cluster).await == 3).await;
    waiting.send(&[frame::query("SELECT n FROM items WHERE shard_key = 'k1'")]).await;
    tokio::time::sleep(std::time::Duration::from_millis(500)).await;
    for wire in [&mut waiting, &mut running] {
        wire.cancel().await;
        assert_eq!(frame::error_code(&wire.until("Z").await).unwrap(), "57014");
    }
    assert_eq!(frame::rows(&waiting.query("SELECT count(*) FROM items").await), ["27"]);
}

#[tokio::test]
async fn a_client_that_vanishes_in_mid_statement_is_rolled_back() {
    let (cluster, router) = start(1).await;
    let mut wire = router.wire().await;
    wire.query("BEGIN; DELETE FROM items WHERE n = 1").await;
    wire.send(&[frame::query("SELECT pg_sleep(100) IS NULL FROM items")]).await;
    eventually("all shards sleep", async || sleepers(&cluster).await == 3).await;
    drop(wire);
    assert_eq!(router.connect().await.rows("SELECT count(*) FROM items").await, ["27"]);
}

#[tokio::test]
async fn logging_in_and_preparing_do_not_wait_for_open_transactions() {
    let (_cluster, router) = start(1).await;
    let holder = router.connect().await;
    holder.run("BEGIN; SELECT * FROM items").await;
    let other = router.connect().await;
    other.run("SET work_mem = '5MB'").await;
    assert_eq!(other.prepare("SELECT n FROM items WHERE shard_key = $1").await.unwrap().params().len(), 1);
}

#[tokio::test]
async fn a_lost_shard_fails_its_transaction_and_no_other_statement() {
    let servers = [Postgres::new(&[]), Postgres::new(&[])];
    let cluster = Cluster::on(&[&servers[0], &servers[1]]).await;
    let router = Router::start(Config::new(&cluster)).await;
    load(&router.connect().await).await;
    let insert = |shard| format!("INSERT INTO items VALUES ('{}', 50)", cluster.key_on(shard));
    let mut wire = router.wire().await;
    wire.query(&format!("BEGIN; {}; {}; SAVEPOINT s", insert(0), insert(1))).await;
    servers[1].crash();
    let lost = wire.query(&insert(1).replace("50", "51")).await;
    assert!(lost.iter().any(|reply| reply.tag == b'E' && reply.field(b'M').unwrap().contains("shard 1")));
    assert!(frame::error_code(&wire.query("ROLLBACK TO s").await).is_some());
    assert_eq!(wire.query("COMMIT").await[0].strings(), ["ROLLBACK"]);

    for _ in 0..8 {
        assert_eq!(frame::rows(&wire.query("SELECT 1").await), ["1"]);
    }
    assert_eq!(frame::error_code(&wire.query(&insert(0)).await), None);
    let list = wire.query("SELECT * FROM items").await;
    assert!(frame::error_code(&list).is_some() && !frame::tags(&list).contains('C'));
    servers[1].start();
    let count = "SELECT count(*) FROM items WHERE n >= 50";
    eventually("the shard is back", async || frame::rows(&wire.query(count).await) == ["1"]).await;
}
