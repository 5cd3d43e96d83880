//! Job queues over several shards: their order under racing workers, and what they do while a shard is down.

use futures_util::future::join_all;

use crate::support::{Cluster, Config, Postgres, Router, Sql, connect, eventually};

const JOBS: &str = "CREATE TABLE jobs (shard_key text PRIMARY KEY, rank int, is_taken boolean DEFAULT false)";
const NEXT: &str = "SELECT rank FROM jobs WHERE NOT is_taken ORDER BY rank LIMIT 3 FOR UPDATE SKIP LOCKED";

#[tokio::test]
async fn racing_workers_take_each_job_once_and_in_order() {
    let cluster = Cluster::new(3).await;
    cluster.on_each(JOBS).await;
    cluster.connect(0).await.run("CREATE ROLE queues_clerk LOGIN PASSWORD 'p'").await;
    cluster.on_each("GRANT SELECT (rank, is_taken), UPDATE (is_taken) ON jobs TO queues_clerk").await;
    let clerk = "[[users]]\nname = 'clerk'\npassword = 'p'\nshard_user = 'queues_clerk'\nshard_password = 'p'";
    let first = Router::start(Config::new(&cluster).append(clerk)).await;
    let second = Router::beside(&first).await;
    first.connect().await.run("INSERT INTO jobs SELECT n::text, n FROM generate_series(1, 150) n").await;

    // This role may not read `ctid`.
    assert_eq!(connect(&first.url_as("clerk", "p", "app")).await.rows(NEXT).await, ["1", "2", "3"]);

    let work = async |router: &Router| {
        let (client, mut taken) = (router.connect().await, Vec::<i32>::new());
        loop {
            client.run("BEGIN").await;
            let ranks = client.rows(NEXT).await;
            if ranks.is_empty() {
                return taken;
            }
            let keys = ranks.join("', '");
            client.run(&format!("UPDATE jobs SET is_taken = true WHERE shard_key IN ('{keys}'); COMMIT")).await;
            taken.extend(ranks.iter().map(|rank| rank.parse::<i32>().unwrap()));
        }
    };
    let taken = join_all([&first, &second, &first, &second, &first, &second].map(work)).await;
    // Nothing is rolled back, so a job that a worker skips is never free again.
    assert!(taken.iter().all(|ranks| ranks.is_sorted()), "{taken:?}");
    let mut all = taken.concat();
    all.sort_unstable();
    assert_eq!(all, Vec::from_iter(1..=150));
}

#[tokio::test]
async fn finishing_a_job_that_wakes_no_other_is_one_statement_on_one_shard() {
    let cluster = Cluster::new(3).await;
    cluster.on_each(&format!("{JOBS}; ALTER TABLE jobs ADD waiters text[]")).await;
    let router = Router::start(Config::new(&cluster)).await;
    let (client, key) = (router.connect().await, cluster.key_on(1));
    client.run(&format!("INSERT INTO jobs VALUES ('{key}', 1)")).await;
    cluster.forget_statements().await;
    let finish = format!(
        "WITH done AS (UPDATE jobs SET rank = 2 WHERE shard_key = '{key}' RETURNING waiters),
           woken AS (UPDATE jobs SET rank = 0 WHERE shard_key IN (SELECT unnest(waiters) FROM done))
         SELECT count(*) FROM done"
    );
    assert_eq!(client.value(&finish).await, "1");
    assert_eq!(cluster.shards_that_ran("jobs").await, [1]);
    assert_eq!(cluster.shards_that_ran("UPDATE jobs(.|\n)*UPDATE jobs").await, [1]);
}

#[tokio::test]
async fn a_shard_that_is_down_is_left_out_only_where_the_answer_allows_it() {
    let servers = [Postgres::new(&[]), Postgres::new(&[])];
    let cluster = Cluster::on(&[&servers[0], &servers[1], &servers[1]]).await;
    cluster.on_each(JOBS).await;
    let router = Router::start(Config::new(&cluster)).await;
    let client = router.connect().await;
    for shard in 0..3 {
        client.run(&format!("INSERT INTO jobs VALUES ('{}', {shard})", cluster.key_on(shard))).await;
    }
    servers[0].crash();
    eventually("the router leaves the shard out", async || client.try_rows(NEXT).await.is_ok()).await;
    assert_eq!(client.rows(NEXT).await, ["1", "2"]);
    assert_eq!(client.rows("SELECT rank FROM jobs WHERE rank > 1 FOR UPDATE SKIP LOCKED").await, ["2"]);
    assert_eq!(client.rows("SELECT 7 FROM jobs ORDER BY rank LIMIT 2").await, ["7", "7"]);
    assert_eq!(client.rows("SELECT rank FROM jobs WHERE rank <> 1 LIMIT 1").await, ["2"]);
    for sql in [
        "SELECT rank FROM jobs ORDER BY rank LIMIT 1",
        "SELECT rank FROM jobs LIMIT 3",
        "SELECT rank FROM jobs LIMIT 1 OFFSET 2",
        "SELECT rank FROM jobs ORDER BY rank LIMIT 1 FOR UPDATE NOWAIT",
        "SELECT count(*) FROM jobs LIMIT 1",
    ] {
        assert!(client.error(sql).await.message().contains("shard 0"), "{sql}");
    }
    servers[0].start();
    eventually("the shard is back", async || client.try_rows(NEXT).await.is_ok_and(|rows| rows.len() == 3)).await;
}
