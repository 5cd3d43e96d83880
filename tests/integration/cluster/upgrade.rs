//! A cluster as release 0.1.0 left it.

use serde_json::json;

use crate::support::{Cluster, Config, Router, Sql, eventually};

#[tokio::test]
async fn a_cluster_of_the_first_release_opens_whole_and_takes_keys_across_shards() {
    let cluster = Cluster::new(2).await;
    let [a, b] = [0, 1].map(|shard| cluster.key_on(shard));
    let document = json!({
        "cluster": "00112233aabbccdd",
        "epoch": 1,
        "members": [{"token": "token0", "address": cluster.url(0)}, {"token": "token1", "address": cluster.url(1)}],
        "former_members": [],
        "colos": [{"name": "shard_key", "hash": "siphash", "ranges": [[0, 2047, 0], [2048, 4095, 1]]}],
        "rules": {
            "sharded": [{"colo": 0, "schema": null, "table": null, "column": "shard_key", "data_type": null}],
            "reference": [],
        },
    });
    for (shard, key) in [&a, &b].into_iter().enumerate() {
        let direct = cluster.connect(shard).await;
        direct.run(include_str!("release_0_1_0.sql")).await;
        let stored = format!(
            "INSERT INTO shardwire.identity VALUES (true, 1, '00112233aabbccdd', {shard}, 'token{shard}', 'hidden');
             CREATE TABLE notes (shard_key varchar NOT NULL, id serial, reply_to int);
             ALTER SEQUENCE notes_id_seq INCREMENT 2 START {first} RESTART {first};
             INSERT INTO notes (shard_key, reply_to) VALUES ('{key}', 2 - {shard})",
            first = shard + 1
        );
        direct.run(&stored).await;
    }
    let home = cluster.connect(0).await;
    home.run(&format!("INSERT INTO shardwire.cluster VALUES (true, 'ready', 1, '{document}')")).await;

    let router = Router::start(Config::new(&cluster)).await;
    let client = router.connect().await;
    assert_eq!(client.rows("SELECT id, reply_to FROM notes ORDER BY id").await, ["1|2", "2|1"]);
    client.run(&format!("INSERT INTO notes (shard_key) VALUES ('{a}'), ('{b}')")).await;
    assert_eq!(client.value("SELECT array_agg(id ORDER BY id) FROM notes").await, "{1,2,3,4}");
    router.config().run(&["verify"]).await.success();

    // Until a key needs more, routers of that release can serve beside this one.
    let formats = async || cluster.on_each("SELECT format FROM shardwire.identity").await.concat();
    assert_eq!(formats().await, ["1"; 2]);
    assert_eq!(home.value(&format!("SELECT revision, document = '{document}' FROM shardwire.cluster")).await, "1|t");

    client.run("ALTER TABLE notes ADD PRIMARY KEY (id), ADD FOREIGN KEY (reply_to) REFERENCES notes").await;
    assert_eq!(client.code(&format!("INSERT INTO notes VALUES ('{a}', 2)")).await, "23505");
    assert_eq!(client.code("DELETE FROM notes WHERE id = 1").await, "23503");
    eventually("every shard has committed", async || formats().await == ["2"; 2]).await;
    router.config().run(&["verify"]).await.success();
}
