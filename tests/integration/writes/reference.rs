//! Every shard's copy of a reference table stays the same.

use futures_util::future::join_all;

use super::Setup;
use super::copy::load;
use crate::support::{Sql, frame};

const PLANS: &str = "CREATE TYPE tier AS ENUM ('free', 'paid');
    CREATE TABLE plans (
        id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, name text UNIQUE, price float8, tiers tier[] DEFAULT '{free}',
        secret uuid DEFAULT gen_random_uuid(), made timestamptz DEFAULT now(),
        loud text GENERATED ALWAYS AS (upper(name)) STORED)";

#[tokio::test]
async fn volatile_values_defaults_and_sequences_are_computed_once() {
    let setup = Setup::new(PLANS).await;
    for (sql, rows) in [
        ("INSERT INTO plans (name) VALUES ('a'), ('b')", 2),
        ("INSERT INTO plans DEFAULT VALUES", 3),
        ("INSERT INTO plans (name, price) SELECT n, random() FROM generate_series(1, 20) n", 23),
        ("INSERT INTO plans (name) VALUES ('a'), ('c') ON CONFLICT DO NOTHING", 24),
        ("INSERT INTO plans (name) VALUES ('a'), ('d') ON CONFLICT (name) DO UPDATE SET price = random()", 25),
        ("UPDATE plans SET made = now()", 25),
        ("UPDATE plans p SET (price, made) = (random(), clock_timestamp()), secret = DEFAULT WHERE random() < 0.5", 25),
        ("DELETE FROM plans WHERE id IN (SELECT id FROM plans ORDER BY random() LIMIT 5)", 20),
    ] {
        setup.client.run(sql).await;
        assert_eq!(setup.equal_copies("plans").await.len(), rows, "{sql}");
    }
    let returned = setup.client.value("INSERT INTO plans (name) VALUES ('e') RETURNING plans::text").await;
    assert!(setup.equal_copies("plans").await.contains(&returned));
    let replies = load(&mut setup.router.wire().await, "COPY plans (name) FROM STDIN", b"x\ny\n", 1).await;
    assert_eq!((frame::error_code(&replies), setup.equal_copies("plans").await.len()), (None, 23));
}

#[tokio::test]
async fn racing_writers_leave_equal_copies() {
    let setup = Setup::new("CREATE TABLE tags (n int, history text); INSERT INTO tags VALUES (0, '')").await;
    let write = async |writer: usize| {
        let client = setup.router.connect().await;
        for _ in 0..10 {
            client
                .run(&format!("UPDATE tags SET history = history || {writer} WHERE n = (SELECT max(n) FROM tags)"))
                .await;
            client.run(&format!("INSERT INTO tags SELECT max(n) / 10 * 10 + 10 + {writer}, '' FROM tags")).await;
            client
                .run("MERGE INTO tags USING (VALUES (0)) v (n) ON tags.n = v.n WHEN MATCHED THEN UPDATE SET n = 0")
                .await;
        }
    };
    join_all((0..4).map(write)).await;
    assert_eq!(setup.equal_copies("tags").await.len(), 41);
    assert_eq!(setup.client.value("SELECT count(DISTINCT n), sum(length(history)) FROM tags").await, "41|40");
}

#[tokio::test]
async fn what_cannot_be_kept_equal_is_refused() {
    let setup = Setup::new(
        "CREATE TABLE tags (n int, seen text); INSERT INTO tags VALUES (1);
         CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql
         AS 'BEGIN NEW.seen = TG_RELID; RETURN NEW; END'",
    )
    .await;
    assert_eq!(setup.client.code("UPDATE tags SET n = random() * 1000").await, "0A000");
    setup.client.run("CREATE TRIGGER stamp BEFORE INSERT ON tags FOR EACH ROW EXECUTE FUNCTION stamp()").await;
    assert_eq!(setup.client.code("INSERT INTO tags VALUES (2)").await, "0A000");
    let replies = load(&mut setup.router.wire().await, "COPY tags (n) FROM STDIN", b"3\n", 9).await;
    assert_eq!(frame::error_code(&replies).as_deref(), Some("0A000"));
    assert_eq!(setup.equal_copies("tags").await, ["(1,)"]);
}

#[tokio::test]
async fn copies_that_already_differ_are_noticed() {
    let setup = Setup::new("CREATE TABLE tags (n int); INSERT INTO tags VALUES (1), (2)").await;
    setup.cluster.connect(2).await.run("UPDATE tags SET n = 3 WHERE n = 2").await;
    assert_eq!(setup.client.code("DELETE FROM tags WHERE n = 2").await, "40001");
    assert_eq!(setup.client.code("UPDATE tags SET n = n + 1").await, "40001");
}
