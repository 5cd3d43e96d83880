//! Look-ups by a unique value: which shards they use, and that they follow rows which other routers move.

use super::Setup;
use crate::support::{Cluster, Config, Postgres, Router, Sql};

const SCHEMA: &str =
    "CREATE TABLE boards (shard_key varchar NOT NULL, id serial PRIMARY KEY, slug text UNIQUE, n int DEFAULT 0);
    CREATE TABLE cards (shard_key varchar NOT NULL, id serial PRIMARY KEY, board int REFERENCES boards)";

#[tokio::test]
async fn a_look_up_needs_no_shard_but_those_of_its_rows() {
    let (kept, stopped) = (Postgres::new(&[]), Postgres::new(&[]));
    let cluster = Cluster::on(&[&kept, &kept, &stopped]).await;
    let router = Router::start(Config::new(&cluster)).await;
    let (client, [a, b]) = (router.connect().await, [0, 1].map(|shard| cluster.key_on(shard)));
    client.run(SCHEMA).await;
    // The claims of 3 and 6 are on the last shard.
    client
        .run(&format!(
            "INSERT INTO boards SELECT CASE WHEN n < 4 THEN '{b}' ELSE '{a}' END, n FROM generate_series(1, 6) n"
        ))
        .await;
    stopped.stop();
    for id in 1..=6 {
        assert_eq!(client.value(&format!("UPDATE boards SET n = n + 1 WHERE id = {id} RETURNING n")).await, "1");
    }
    assert_eq!(client.rows("SELECT id FROM boards WHERE id IN (1, 5, 7) ORDER BY id DESC").await, ["5", "1"]);
    client.run(&format!("INSERT INTO cards (shard_key, board) VALUES ('{a}', 1), ('{a}', 2)")).await;
    assert_eq!(client.code(&format!("INSERT INTO cards (shard_key, board) VALUES ('{a}', 7)")).await, "23503");
}

#[tokio::test]
async fn a_write_that_has_always_stayed_on_its_shard_is_checked_when_it_does_not() {
    let setup = Setup::new(SCHEMA).await;
    let (client, [a, b]) = (&setup.client, [0, 1].map(|shard| setup.cluster.key_on(shard)));
    client.run(&format!("INSERT INTO boards VALUES ('{a}', 1), ('{b}', 2)")).await;
    let prepared =
        client.prepare("INSERT INTO cards (shard_key, board) VALUES ($1, $2) RETURNING board").await.unwrap();
    for (board, expected) in [(2, Ok(1)), (3, Err("23503"))] {
        let simple = |board| format!("INSERT INTO cards (shard_key, board) VALUES ('{a}', {board}) RETURNING board");
        for _ in 0..20 {
            client.run(&simple(1)).await;
            client.query(&prepared, &[&a, &1]).await.unwrap();
        }
        let rows = client.query(&prepared, &[&a, &board]).await.map(|rows| rows.len());
        for rows in [rows, client.try_rows(&simple(board)).await.map(|rows| rows.len())] {
            assert_eq!(rows.map_err(|error| error.code().unwrap().code().to_owned()), expected.map_err(str::to_owned));
        }
    }
    assert_eq!(client.value("SELECT count(*) FROM cards").await, "82");
}
