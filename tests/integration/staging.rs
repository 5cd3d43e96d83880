//! Rows that are too many for the router wait on the shards: in any transaction, unseen by others, and not for long.

use tokio_postgres::Client;

use crate::support::{Cluster, Config, Router, Sql, eventually};

const ROWS: usize = 6000;
/// Takes every row to one shard, twice.
const LENGTHS: &str = "SELECT sum(n), count(*) FROM (
    SELECT length(lag(a.title) OVER (ORDER BY a.title, a.id)) AS n FROM runs a FULL JOIN runs b ON b.cost = a.cost + 1
) AS numbered";
const ANSWER: &str = "192000|6001";

async fn setup() -> (Cluster, Router) {
    let cluster = Cluster::new(3).await;
    cluster.on_each("CREATE TABLE runs (shard_key text, id int, title text, cost numeric)").await;
    let router = Router::start(
        Config::new(&cluster).server("gather_bytes_per_statement = 400000").server("gather_bytes_per_router = 400000"),
    )
    .await;
    let fill = format!("INSERT INTO runs SELECT 'k' || n, n, md5(n::text), n FROM generate_series(1, {ROWS}) n");
    router.connect().await.run(&fill).await;
    (cluster, router)
}

/// The temporary files that the shards' server has open.
async fn files(cluster: &Cluster) -> usize {
    cluster.connect(0).await.value("SELECT count(*) FROM pg_ls_tmpdir()").await.parse().unwrap()
}

/// Leaves rows staged, for a cursor that has given its first.
async fn stage(cluster: &Cluster, client: &Client) {
    client.run("BEGIN; DECLARE c CURSOR FOR SELECT title, rank() OVER (ORDER BY cost) FROM runs; FETCH c").await;
    assert!(files(cluster).await > 0);
}

#[tokio::test]
async fn staging_needs_no_write_and_no_privilege_and_lets_a_commit_be_prepared() {
    let (cluster, router) = setup().await;
    let client = router.connect().await;
    assert_eq!(client.rows(LENGTHS).await, [ANSWER]);
    client.run("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL ROLE pg_read_all_data").await;
    assert_eq!(client.rows(LENGTHS).await, [ANSWER]);
    client.run("COMMIT; BEGIN; UPDATE runs SET id = -id").await;
    assert_eq!(client.rows(LENGTHS).await, [ANSWER]);
    client.run("UPDATE runs a SET title = b.title FROM runs b WHERE b.cost = a.cost + 1").await;
    client.run("SELECT count(*) FROM runs").await;
    assert_eq!(files(&cluster).await, 0);
    client.run("COMMIT").await;
    let moved = "SELECT count(*) FROM runs WHERE id < 0 AND title = md5((cost + 1)::text)";
    assert_eq!(client.value(moved).await, (ROWS - 1).to_string());
}

#[tokio::test]
async fn the_rows_that_the_parts_of_a_write_pass_on_are_staged_too() {
    let (cluster, router) = setup().await;
    let client = router.connect().await;
    let moved =
        "WITH gone AS (DELETE FROM runs RETURNING *, runs AS whole, now() AS at, repeat('x', 100) AS filler), back AS (
            INSERT INTO runs SELECT shard_key || '+', id, (whole).title, cost FROM gone RETURNING *, repeat('x', 100)
        ) SELECT count(*), count(DISTINCT title) FROM back WHERE id IN (SELECT id FROM gone)";
    assert_eq!(client.rows(moved).await, [format!("{ROWS}|{ROWS}")]);
    // Keys that are read from staged rows may lie on any shard.
    let keyed =
        "WITH seen AS (UPDATE runs SET id = -id WHERE id > 0 AND id <= 5000 RETURNING shard_key, repeat('x', 100))
        SELECT count(*), min(id) FROM runs WHERE shard_key IN (SELECT shard_key FROM seen)";
    client.run("BEGIN").await;
    assert_eq!(client.rows(keyed).await, ["5000|1"]);
    let found = "WITH made AS (INSERT INTO runs SELECT 'k' || n || '+', 0 FROM generate_series(1, 5000) n
        RETURNING shard_key, repeat('x', 100)) DELETE FROM runs WHERE shard_key IN (SELECT shard_key FROM made)";
    assert_eq!(client.execute(found, &[]).await.unwrap(), 5000);
    assert_eq!(client.value("SELECT count(*) FROM runs WHERE id = 0").await, "5000");
    assert_eq!(files(&cluster).await, 0);
    client.run("COMMIT").await;
}

#[tokio::test]
async fn staged_rows_are_gone_after_a_commit_an_error_and_a_kill() {
    let (cluster, mut router) = setup().await;
    let client = router.connect().await;
    stage(&cluster, &client).await;
    client.run("COMMIT").await;
    assert_eq!(files(&cluster).await, 0);

    stage(&cluster, &client).await;
    assert_eq!(client.code("SELECT 1 / 0").await, "22012");
    assert_eq!(files(&cluster).await, 0);
    client.run("ROLLBACK").await;

    stage(&cluster, &client).await;
    router.kill();
    eventually("the files are gone", async || files(&cluster).await == 0).await;
}

#[tokio::test]
async fn the_statement_timeout_covers_all_steps_together() {
    let (cluster, router) = setup().await;
    let client = router.connect().await;
    client.run("SET statement_timeout = '1s'").await;
    // Each subquery is a step of its own, and ends well in time.
    let step = "(SELECT count(*) FROM runs WHERE id = 1 AND pg_sleep(0.2 * id) IS NOT NULL)";
    assert_eq!(client.code(&format!("SELECT {}", [step; 30].join(" + "))).await, "57014");
    assert_eq!(files(&cluster).await, 0);
}

#[tokio::test]
async fn a_cluster_of_the_first_release_gets_what_staging_needs() {
    let (cluster, mut router) = setup().await;
    cluster.on_each("DROP FUNCTION shardwire.batch, shardwire.objects_changed; DROP TABLE shardwire.migrations, shardwire.changed_objects").await;
    router.restart().await;
    assert_eq!(router.connect().await.rows(LENGTHS).await, [ANSWER]);
}
