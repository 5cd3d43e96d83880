//! Unique and foreign keys across shards, beside racing writers, other roles and writers that bypass the router.

use futures_util::future::join_all;
use rand::{RngExt, SeedableRng};

use super::Setup;
use crate::support::{Router, Sql, eventually};

const SCHEMA: &str = "CREATE TABLE users (id int PRIMARY KEY);
    CREATE TABLE boards (shard_key varchar NOT NULL, id int PRIMARY KEY, slug text UNIQUE, n int DEFAULT 0);
    CREATE TABLE cards (shard_key varchar NOT NULL, board int REFERENCES boards ON DELETE CASCADE,
                        owner int REFERENCES users DEFERRABLE INITIALLY DEFERRED)";

impl Setup {
    pub(super) async fn until_one_waits(&self) {
        let waiting =
            "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
        eventually("a statement waits", async || !self.cluster.on_each(waiting).await.concat().is_empty()).await;
    }
}

#[tokio::test]
async fn a_writer_waits_for_the_one_that_it_races_with() {
    let setup = Setup::new(SCHEMA).await;
    let second_router = Router::beside(&setup.router).await;
    let (first, second) = (&setup.client, second_router.connect().await);
    let [a, b, c] = [0, 1, 2].map(|shard| setup.cluster.key_on(shard));
    first.run(&format!("INSERT INTO boards SELECT '{c}', generate_series(1, 3)")).await;
    let board = |key: &str, id, slug| format!("INSERT INTO boards VALUES ('{key}', {id}, '{slug}')");
    let card = |board| format!("INSERT INTO cards VALUES ('{b}', {board})");
    let races = [
        (board(&a, 10, "x"), board(&b, 11, "x"), "COMMIT", Err("23505")),
        (board(&a, 12, "y"), board(&b, 13, "y"), "ROLLBACK", Ok(())),
        ("DELETE FROM boards WHERE slug = 'y'".into(), board(&c, 14, "y"), "COMMIT", Ok(())),
        (board(&a, 15, "z"), board(&b, 16, "z") + " ON CONFLICT (slug) DO UPDATE SET n = 7", "COMMIT", Ok(())),
        ("DELETE FROM boards WHERE id = 1".into(), card(1), "COMMIT", Err("23503")),
        (card(2), "DELETE FROM boards WHERE id = 2".into(), "COMMIT", Ok(())),
    ];
    for (early, late, ending, expected) in races {
        first.run(&format!("BEGIN; {early}")).await;
        let end = async {
            setup.until_one_waits().await;
            first.run(ending).await;
        };
        let (outcome, ()) = tokio::join!(second.try_rows(&late), end);
        let outcome = outcome.map(drop).map_err(|error| error.code().unwrap().code().to_owned());
        assert_eq!(outcome, expected.map_err(str::to_owned), "{late} after {early}");
    }
    assert_eq!(first.rows("SELECT id, n FROM boards ORDER BY id").await, ["3|0", "10|0", "14|0", "15|7"]);
    assert_eq!(first.value("SELECT count(*) FROM cards").await, "0");

    // The cascade of an older snapshot would miss the new child.
    first
        .run(&format!("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM cards WHERE shard_key = '{b}'"))
        .await;
    second.run(&card(3)).await;
    assert_eq!(first.code("DELETE FROM boards WHERE id = 3").await, "40001");
    first.run("ROLLBACK").await;
    setup.router.config().run(&["verify"]).await.success();
}

#[tokio::test]
async fn random_writers_through_two_routers_leave_no_duplicate_orphan_or_stale_claim() {
    let setup = Setup::new(SCHEMA).await;
    let routers = [&setup.router, &Router::beside(&setup.router).await];
    let write = async |seed: usize| {
        let (client, mut random) = (routers[seed % 2].connect().await, rand::rngs::StdRng::seed_from_u64(seed as u64));
        let mut written = 0;
        for _ in 0..60 {
            let [key, id, other] = [9, 12, 12].map(|limit| random.random_range(0..limit));
            let sql = match random.random_range(0..9) {
                0 | 1 => format!("INSERT INTO boards VALUES ('k{key}', {id}, 's{other}')"),
                2 => format!(
                    "INSERT INTO boards VALUES ('k{key}', {id}) ON CONFLICT (id) DO UPDATE SET slug = 's{other}'"
                ),
                3 => format!("DELETE FROM boards WHERE id = {id}"),
                4 => format!("UPDATE boards SET slug = 's{other}' WHERE id = {id}"),
                5 => format!("INSERT INTO users VALUES ({id}) ON CONFLICT DO NOTHING"),
                6 => format!("DELETE FROM users WHERE id = {id}"),
                _ => format!("INSERT INTO cards VALUES ('k{key}', {id}, nullif({other} / 2 * 2, {other}))"),
            };
            match client.try_rows(&sql).await {
                Ok(_) => written += 1,
                Err(error) => {
                    assert!(["23505", "23503", "40P01"].contains(&error.code().unwrap().code()), "{sql}: {error:?}")
                }
            }
        }
        written
    };
    assert!(join_all((0..6).map(write)).await.into_iter().sum::<usize>() > 100);
    let wrong = "SELECT (SELECT count(id) - count(DISTINCT id) + count(slug) - count(DISTINCT slug) FROM boards),
        (SELECT count(*) FROM cards WHERE board NOT IN (SELECT id FROM boards) OR owner NOT IN (SELECT id FROM users UNION SELECT -1))";
    assert_eq!(setup.client.value(wrong).await, "0|0");
    setup.router.config().run(&["verify"]).await.success();
}

#[tokio::test]
async fn keys_cost_no_other_shard_when_they_can_and_cannot_be_written_past() {
    let schema = "CREATE TABLE boards (shard_key varchar NOT NULL, id serial PRIMARY KEY, slug text UNIQUE);
        CREATE TABLE cards (shard_key varchar NOT NULL, id serial PRIMARY KEY, board int REFERENCES boards)";
    let setup = Setup::new(schema).await;
    let (client, key) = (&setup.client, setup.cluster.key_on(1));
    let board = client.value(&format!("INSERT INTO boards (shard_key, slug) VALUES ('{key}', 'a') RETURNING id")).await;
    setup.cluster.forget_statements().await;
    client.run(&format!("INSERT INTO cards (shard_key, board) VALUES ('{key}', {board})")).await;
    assert_eq!(setup.cluster.shards_that_ran("into cards|shardwire.(key_|drain|decide)").await, [1]);

    let error = client
        .error(&format!("INSERT INTO boards (shard_key, slug) VALUES ('{}', 'a')", setup.cluster.key_on(2)))
        .await;
    assert_eq!(error.message(), "duplicate key value violates unique constraint \"boards_slug_key\"");
    assert_eq!(error.detail(), Some("Key (slug)=(a) already exists."));
    assert_eq!((error.table(), error.constraint(), error.where_()), (Some("boards"), Some("boards_slug_key"), None));

    // A session on a shard drains no outbox, and earlier releases read only format 1.
    let direct = setup.cluster.connect(1).await;
    assert_eq!(direct.code(&format!("INSERT INTO cards VALUES ('{key}', 1, 99)")).await, "0A000");
    assert_eq!(setup.cluster.on_each("SELECT format FROM shardwire.identity").await.concat(), ["2"; 3]);

    direct.run(&format!("SET session_replication_role = replica; INSERT INTO cards VALUES ('{key}', 101, 99)")).await;
    let claims =
        "SELECT string_agg(format('DELETE FROM %s', oid::regclass), ';') FROM pg_class WHERE relname ~ '_claims$'";
    direct.run(&direct.value(claims).await).await;
    let report = setup.router.config().run(&["verify"]).await.failure();
    assert!(report.contains("Key (board)=(99) is not present") && report.contains("claims do not match"), "{report}");

    client.run("DROP TABLE cards, boards").await;
    let left = "SELECT typname FROM pg_type WHERE typname ~ '^key_[0-9a-f]{16}' UNION SELECT proname FROM pg_proc WHERE proname ~ '^key_'";
    assert_eq!(setup.cluster.on_each(left).await.concat(), [""; 0]);
}

#[tokio::test]
async fn keys_hold_for_a_role_that_cannot_see_the_other_rows() {
    let setup = Setup::new("GRANT CREATE ON SCHEMA public TO pg_monitor").await;
    let (client, [a, b]) = (&setup.client, [1, 2].map(|shard| setup.cluster.key_on(shard)));
    client.run(&format!("SET ROLE pg_monitor; {SCHEMA}; GRANT INSERT ON boards, cards TO pg_signal_backend")).await;
    client.run(&format!("SET ROLE pg_signal_backend; INSERT INTO boards VALUES ('{a}', 1, 'a')")).await;
    client.run(&format!("INSERT INTO cards VALUES ('{b}', 1)")).await;
    let error = client.error(&format!("INSERT INTO boards VALUES ('{b}', 2, 'a')")).await;
    assert_eq!((error.code().code(), error.detail()), ("23505", None));
    assert_eq!(client.code(&format!("INSERT INTO cards VALUES ('{b}', 2)")).await, "23503");
    client
        .run("SET ROLE pg_monitor; GRANT SELECT (slug) ON boards TO pg_signal_backend; SET ROLE pg_signal_backend")
        .await;
    let error = client.error(&format!("INSERT INTO boards VALUES ('{b}', 2, 'a')")).await;
    assert_eq!(error.detail(), Some("Key (slug)=(a) already exists."));
    client.run("SET ROLE pg_monitor; DELETE FROM boards").await;
    assert_eq!(client.value("SELECT count(*) FROM cards").await, "0");

    // The owner of one table cannot post work for the key of another, and no setting switches the outbox's guard off.
    client.run("RESET ROLE; CREATE TABLE others (shard_key varchar, id int UNIQUE)").await;
    let direct = setup.cluster.connect(1).await;
    let key =
        "SELECT substr(tgname, 11, 16) FROM pg_trigger WHERE tgrelid = 'others'::regclass AND tgname ~ 'truncate'";
    direct.run("SET ROLE pg_monitor").await;
    for call in [format!("post(({key}), 'release', 0, '(1)', NULL, false)"), format!("forget(({key}))")] {
        assert!(direct.error(&format!("SELECT shardwire.{call}")).await.message().contains("denied for key"), "{call}");
    }
    direct.run("SET shardwire.outbox_guard = '(0,1)'").await;
    assert_eq!(direct.code(&format!("INSERT INTO boards VALUES ('{a}', 3)")).await, "0A000");
}
