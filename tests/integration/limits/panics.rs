//! A panic is a fault of the router's own, so a fail point stands in for one.

use crate::support::{Cluster, Config, Router, Sql, eventually, frame};

async fn panicking_at(step: &str) -> (Cluster, Router, String) {
    let cluster = Cluster::new(2).await;
    cluster.on_each("CREATE TABLE notes (shard_key varchar PRIMARY KEY)").await;
    let config = Config::new(&cluster).server("threads = 1").database("pool_size = 1");
    let router = Router::start(config.env("SHARDWIRE_FAIL_POINTS", &format!("{step}=panic"))).await;
    let inserts = [0, 1].map(|shard| format!("INSERT INTO notes VALUES ('{}')", cluster.key_on(shard))).join(";");
    (cluster, router, inserts)
}

async fn stored_rows(cluster: &Cluster) -> [String; 2] {
    let count = async |shard| cluster.connect(shard).await.value("SELECT count(*) FROM notes").await;
    [count(0).await, count(1).await]
}

#[tokio::test]
async fn a_panic_fails_one_statement_and_its_transaction() {
    let (cluster, router, inserts) = panicking_at("plan.opened").await;
    let (client, other) = (router.connect().await, router.connect().await);
    client.run("SET application_name = kept").await;
    client.run(&format!("BEGIN; {inserts}; SAVEPOINT inserted")).await;
    assert_eq!(client.code("SELECT * FROM notes").await, "XX000");
    assert_eq!(client.code("SELECT 1").await, "25P02");
    assert_eq!(client.code("ROLLBACK TO inserted").await, "3B001");
    client.run("COMMIT").await;
    assert_eq!(client.value("SHOW application_name").await, "kept");
    assert_eq!(stored_rows(&cluster).await, ["0", "0"]);

    let mut wire = router.wire().await;
    let run = |sql| [frame::parse("", sql, &[]), frame::bind("", "", &[]), frame::execute("", 0)];
    let replies = wire.exchange(&[&run("TABLE notes")[..], &run("SELECT 1"), &[frame::sync()]].concat()).await;
    assert_eq!((&*frame::tags(&replies), frame::error_code(&replies).as_deref()), ("12EZ", Some("XX000")));

    // This needs the locks on both keys, and the only connection to each shard.
    other.run(&inserts).await;
    assert_eq!(stored_rows(&cluster).await, ["1", "1"]);
}

#[tokio::test]
async fn a_panic_in_a_commit_leaves_all_of_the_transaction_or_none() {
    for (step, count) in [("commit.prepared", "0"), ("commit.decided", "1")] {
        let (cluster, router, inserts) = panicking_at(step).await;
        let (client, shard) = (router.connect().await, cluster.connect(0).await);
        assert_eq!(client.code(&inserts).await, "XX000");
        assert_eq!(client.value("SELECT 1").await, "1");
        let others = cluster.connect(1).await;
        let prepared = "SELECT count(*) FROM pg_prepared_xacts WHERE database = current_database()";
        eventually("recovery ends it", async || {
            shard.value(prepared).await == "0" && others.value(prepared).await == "0"
        })
        .await;
        assert_eq!(stored_rows(&cluster).await, [count, count]);
    }
}
