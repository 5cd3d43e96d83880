use super::json;
use crate::support::{Cluster, Config, Postgres, Router, Sql};

#[tokio::test]
async fn status_shows_partitions_sizes_and_skew() {
    let cluster = Cluster::new(3).await;
    let config = Config::new(&cluster);
    assert!(config.run(&["status"]).await.success().contains("no router has started yet"));
    let _router = Router::start(config.clone()).await;
    cluster.on_each("CREATE TABLE notes (shard_key varchar, body text)").await;
    let fill = format!("INSERT INTO notes SELECT '{}', 'x' FROM generate_series(1, 9000)", cluster.key_on(1));
    cluster.connect(1).await.run(&fill).await;
    cluster.on_each("ANALYZE notes").await;

    let status = &json(&config.run(&["status", "--json"]).await.success())["databases"][0];
    let shards = status["shards"].as_array().unwrap();
    assert_eq!(shards.iter().map(|shard| &shard["partitions"]["shard_key"]).collect::<Vec<_>>(), [1366, 1365, 1365]);
    assert!(shards.iter().all(|shard| shard["health"] == "up"));
    assert_eq!(status["colos"][0]["row_skew"], 3.0);
    assert!(status["colos"][0]["byte_skew"].as_f64().unwrap() > 2.5, "{status}");

    let text = config.run(&["status"]).await.success();
    assert!(text.contains("map epoch 1") && text.contains("skew by rows 3.00") && text.contains("███"), "{text}");
}

#[tokio::test]
async fn status_names_a_shard_that_is_down_shows_the_rest_and_fails() {
    let servers = [Postgres::new(&[]), Postgres::new(&[])];
    let cluster = Cluster::on(&[&servers[0], &servers[1]]).await;
    let config = Config::new(&cluster);
    drop(Router::start(config.clone()).await);
    for down in [1, 0] {
        servers[down].stop();
        let finished = config.run(&["status", "--json"]).await;
        let shards = &json(&finished.stdout)["databases"][0]["shards"];
        assert_eq!([&shards[down]["health"], &shards[1 - down]["health"]], ["down", "up"]);
        assert!(finished.failure().contains("is not healthy"));
        servers[down].start();
    }
}
