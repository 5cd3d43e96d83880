//! tokio-postgres, which prepares every statement and sends binary values. It runs with the integration tests.

use futures_util::future::try_join_all;

use crate::support::{Cluster, Config, Router, Sql};

#[tokio::test]
async fn tokio_postgres_writes_in_a_pipeline_reads_by_key_and_lists_in_pieces() {
    let cluster = Cluster::new(3).await;
    let router = Router::start(Config::new(&cluster)).await;
    let mut client = router.connect().await;
    client.run("CREATE TABLE notes (shard_key varchar PRIMARY KEY, n int)").await;

    let insert = client.prepare("INSERT INTO notes VALUES ($1, $2)").await.unwrap();
    try_join_all((0..20).map(async |n: i32| client.execute(&insert, &[&format!("key{n}"), &n]).await)).await.unwrap();
    assert!(cluster.on_each("SELECT n FROM notes").await.iter().all(|rows| !rows.is_empty()));

    let row = client.query_one("SELECT n FROM notes WHERE shard_key = $1", &[&"key7"]).await.unwrap();
    assert_eq!(row.get::<_, i32>(0), 7);

    let transaction = client.transaction().await.unwrap();
    let portal = transaction.bind("SELECT n FROM notes WHERE n >= $1 ORDER BY n", &[&10]).await.unwrap();
    for expected in [10..14, 14..18, 18..20] {
        let piece = transaction.query_portal(&portal, 4).await.unwrap();
        assert_eq!(piece.iter().map(|row| row.get(0)).collect::<Vec<i32>>(), expected.collect::<Vec<_>>());
    }
    transaction.commit().await.unwrap();
}
