//! Look-ups by a unique value: which shards they use, and that they follow rows which other routers move.

use futures_util::StreamExt;
use futures_util::future::join_all;

use super::Setup;
use crate::support::{Cluster, Config, Postgres, Router, Sql};

const SCHEMA: &str =
    "CREATE TABLE boards (shard_key varchar NOT NULL, id serial PRIMARY KEY, slug text UNIQUE, n int DEFAULT 0);
    CREATE TABLE cards (shard_key varchar NOT NULL, id serial PRIMARY KEY, board int REFERENCES boards)";

#[tokio::test]
async fn a_unique_value_picks_the_shard_of_its_row() {
    let setup = Setup::new(SCHEMA).await;
    let (client, key) = (&setup.client, setup.cluster.key_on(1));
    let shards_of = async |sql: &str| {
        setup.cluster.forget_statements().await;
        assert!(client.execute(sql, &[]).await.unwrap() > 0, "{sql}");
        setup.cluster.shards_that_ran("boards|cards|locate").await
    };
    let slugs = ["a", "eight ch", "eleven char", "twelve chars", "a good deal more than twenty-four"];
    let insert = format!("INSERT INTO boards (shard_key, slug) SELECT '{key}', unnest(ARRAY{slugs:?}) RETURNING id");
    let ids = client.rows(&insert.replace('"', "'")).await;
    client.run(&format!("INSERT INTO cards (shard_key, board) VALUES ('{key}', {})", ids[0])).await;
    for slug in slugs {
        let sql = format!("SELECT * FROM boards WHERE slug = '{slug}'");
        assert!(shards_of(&sql).await.len() <= 2, "{sql}");
        assert_eq!(shards_of(&sql).await, [1]);
    }
    for sql in [
        format!("SELECT * FROM boards WHERE id = {} FOR UPDATE", ids[0]),
        format!("SELECT count(*) FROM boards WHERE id IN ({})", ids.join(", ")),
        format!("SELECT * FROM cards c JOIN boards b ON b.id = c.board WHERE c.shard_key = '{key}'"),
        format!("UPDATE boards SET shard_key = '{key}', slug = 'a', n = 1 WHERE id = {}", ids[0]),
        format!("UPDATE boards SET n = 2 WHERE id = ANY ('{{{}}}')", ids.join(",")),
        "DELETE FROM cards WHERE id = 2".to_owned(),
    ] {
        assert_eq!(shards_of(&sql).await, [1], "{sql}");
    }

    // A role that sees only some rows learns nothing from the claims of the others.
    let policy = "ALTER TABLE boards ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON boards USING (slug = 'a')";
    client.run(&format!("{policy}; GRANT SELECT ON boards TO pg_monitor")).await;
    let direct = setup.cluster.connect(1).await;
    let locate = "SELECT count(*) FROM pg_class, shardwire.locate('', substr(relname, 5, 16), '[\"2\"]') found \
        WHERE relname ~ '_claims$' AND found IS NOT NULL";
    assert_eq!(direct.value(locate).await, "1");
    assert_eq!(direct.value(&format!("SET ROLE pg_monitor; {locate}")).await, "0");
    assert_eq!(client.value("SET ROLE pg_monitor; SELECT count(*) FROM boards WHERE slug = 'a'").await, "1");
}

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
    client.run("UPDATE boards SET n = 7 WHERE id IN (1, 5, 7)").await;
    assert_eq!(client.rows("SELECT n FROM boards WHERE id IN (1, 5) FOR UPDATE").await, ["7", "7"]);
    client.run(&format!("INSERT INTO cards (shard_key, board) VALUES ('{a}', 1), ('{a}', 2)")).await;
    assert_eq!(client.code(&format!("INSERT INTO cards (shard_key, board) VALUES ('{a}', 7)")).await, "23503");
}

#[tokio::test]
async fn no_statement_misses_a_row_that_another_router_keeps_moving() {
    let setup = Setup::new(SCHEMA).await;
    let other = Router::beside(&setup.router).await;
    let keys = [0, 1, 2].map(|shard| setup.cluster.key_on(shard));
    setup.client.run(&format!("INSERT INTO boards VALUES ('{0}', 1, 'moving'), ('{0}', 2, 'still')", keys[0])).await;
    let mover = async {
        let client = other.connect().await;
        for key in keys.iter().cycle().take(24) {
            client.run(&format!("UPDATE boards SET shard_key = '{key}' WHERE id = 1")).await;
        }
    };
    let user = async |(sql, rows): (&str, u64)| {
        let client = setup.router.connect().await;
        for _ in 0..25 {
            assert_eq!(client.execute(sql, &[]).await.unwrap(), rows, "{sql}");
        }
    };
    let statements = [
        ("SELECT FROM boards WHERE id = 1", 1),
        ("SELECT FROM boards WHERE slug = 'moving' FOR UPDATE", 1),
        ("SELECT FROM boards WHERE id IN (1, 2) HAVING count(*) = 2", 1),
        ("UPDATE boards SET n = n + 1 WHERE slug = 'moving'", 1),
        ("UPDATE boards SET n = n + 1 WHERE slug LIKE 'mov%'", 1),
        ("SELECT FROM boards WHERE slug LIKE 'mov%' FOR UPDATE", 1),
    ];
    tokio::join!(mover, join_all(statements.map(user)));
    assert_eq!(setup.client.value("SELECT sum(n) FROM boards").await, "50");

    // Nor does it miss a duplicate that the other router has just allowed.
    let twin = format!("INSERT INTO boards VALUES ('{}', 3, 'still')", keys[1]);
    other.connect().await.run(&format!("ALTER TABLE boards DROP CONSTRAINT boards_slug_key; {twin}")).await;
    assert_eq!(setup.client.rows("SELECT id FROM boards WHERE slug = 'still' ORDER BY id").await, ["2", "3"]);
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

#[tokio::test]
async fn a_move_holds_up_only_those_who_want_its_row() {
    let setup = Setup::new(SCHEMA).await;
    let (mover, other) = (&setup.client, setup.router.connect().await);
    let [a, b] = [1, 0].map(|shard| setup.cluster.key_on(shard));
    mover.run(&format!("INSERT INTO boards VALUES ('{a}', 1, 'moving'), ('{b}', 2, 'still')")).await;
    mover.run(&format!("BEGIN; UPDATE boards SET shard_key = '{b}' WHERE id = 1")).await;
    other.run(&format!("UPDATE boards SET n = 1 WHERE shard_key = '{b}'")).await;
    let commit = async {
        setup.until_one_waits().await;
        mover.run("COMMIT").await;
    };
    let (mut changed, ()) = tokio::join!(other.rows("UPDATE boards SET n = n + 10 RETURNING id, n"), commit);
    changed.sort();
    assert_eq!(changed, ["1|10", "2|11"]);
}

#[tokio::test]
async fn a_write_inside_another_statement_follows_a_row_that_moves() {
    let setup = Setup::new(SCHEMA).await;
    let (mover, other) = (&setup.client, setup.router.connect().await);
    let keys = [0, 1, 2].map(|shard| setup.cluster.key_on(shard));
    mover.run(&format!("INSERT INTO boards VALUES ('{}', 1, 'moving')", keys[2])).await;
    let update = "UPDATE boards SET n = n + 1 WHERE slug LIKE 'mov%'";
    let card = format!("INSERT INTO cards (shard_key) VALUES ('{}') RETURNING id", keys[0]);
    let statements = [
        format!("COPY ({update} RETURNING n) TO STDOUT"),
        format!("EXPLAIN ANALYZE {update}"),
        format!("WITH card AS ({card}) {update} AND n > -(SELECT id FROM card)"),
    ];
    for (done, (sql, key)) in (1..).zip(statements.iter().zip(&keys)) {
        mover.run(&format!("BEGIN; UPDATE boards SET shard_key = '{key}' WHERE id = 1")).await;
        let write = async {
            match sql.starts_with("COPY") {
                true => assert_eq!(other.copy_out(sql).await.unwrap().count().await, 1),
                false => other.run(sql).await,
            }
        };
        let commit = async {
            setup.until_one_waits().await;
            mover.run("COMMIT").await;
        };
        tokio::join!(write, commit);
        assert_eq!(other.value("SELECT n FROM boards").await, done.to_string(), "{sql}");
    }
}
