//! State that code leaves on a connection stays with its client. With one connection a shard, all clients share it.

use super::start;
use crate::support::{Sql, frame};

const SHOWN: &str = "SELECT DISTINCT current_setting('work_mem'), coalesce(current_setting('app.who', true), '') \
    FROM items";
const MARK: &str = "CREATE FUNCTION mark(n int) RETURNS boolean IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN \
    PERFORM set_config('work_mem', '9MB', false), set_config('app.who', 'me', false); RETURN true; END $$";

#[tokio::test]
async fn a_setting_follows_its_client_alone_wherever_it_was_made() {
    let (cluster, router) = start(1).await;
    let (setter, other) = (router.connect().await, router.connect().await);
    let before = other.rows(SHOWN).await;
    setter.run(MARK).await;
    let (first, last) = (cluster.key_on(0), cluster.key_on(2));
    let insert = format!("INSERT INTO t (shard_key, n) VALUES ('{last}', 1)");
    let on_second_shard = format!("BEGIN; INSERT INTO t (shard_key, n) VALUES ('{first}', 0), ('{last}', 1); COMMIT");
    let calls = "set_config('work_mem', '9MB', false) AS a, set_config('app.who', 'me', false) AS b";
    for (setup, statement) in [
        ("", &*format!("CREATE TABLE made AS SELECT {calls}")),
        ("", "SELECT mark(1) INTO made"),
        ("", "ALTER TABLE plain ADD COLUMN marked boolean DEFAULT mark(1)"),
        ("", "EXPLAIN ANALYZE SELECT mark(n) FROM items"),
        (&*format!("CREATE VIEW v AS SELECT mark(n) FROM t; {insert}"), "SELECT * FROM v"),
        ("ALTER TABLE t ADD CHECK (n = 0 OR mark(n))", &on_second_shard),
        ("CREATE INDEX ON t (mark(n))", &insert),
        ("ALTER TABLE t ADD COLUMN g boolean GENERATED ALWAYS AS (mark(n)) STORED", &insert),
        ("CREATE DOMAIN d AS int CHECK (mark(VALUE))", "SELECT 1::d"),
        ("ALTER TABLE t ALTER COLUMN n TYPE d", &insert),
    ] {
        setter.run("CREATE TABLE t (shard_key varchar, n int)").await;
        setter.run(setup).await;
        setter.run("RESET ALL").await;
        setter.run(statement).await;
        assert_eq!(other.rows(SHOWN).await, before, "{setup}: {statement}");
        assert_eq!(setter.rows(SHOWN).await, ["9MB|me"], "{setup}: {statement}");
        setter.run("DROP TABLE IF EXISTS t, made CASCADE").await;
    }
}

#[tokio::test]
async fn a_stored_expression_that_calls_set_config_itself_sets_for_its_client_alone() {
    const CALL: &str = "set_config('app.who', 'me', false)";
    let (_cluster, router) = start(1).await;
    let (setter, other) = (router.connect().await, router.connect().await);
    for (setup, statement) in [
        (format!("CREATE VIEW v AS SELECT {CALL} FROM items"), "SELECT * FROM v"),
        (format!("ALTER TABLE items ALTER note SET DEFAULT {CALL}"), "INSERT INTO items VALUES ('k1', 4)"),
        (format!("CREATE DOMAIN d AS int CHECK ({CALL} <> '')"), "SELECT 1::d"),
        (
            format!(
                "DROP DOMAIN d;
                 CREATE FUNCTION f(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN PERFORM {CALL}; RETURN n; END $$;
                 CREATE TABLE parts (shard_key text, n int) PARTITION BY RANGE (f(n));
                 CREATE TABLE part PARTITION OF parts DEFAULT"
            ),
            "INSERT INTO parts VALUES ('k1', 1)",
        ),
    ] {
        setter.run(&setup).await;
        setter.run("RESET ALL").await;
        setter.run(statement).await;
        assert!(other.value(SHOWN).await.ends_with('|'), "{setup}");
        assert!(setter.value(SHOWN).await.ends_with("|me"), "{setup}");
    }
}

#[tokio::test]
async fn a_setting_made_during_copy_follows_its_client_alone() {
    let (_cluster, router) = start(1).await;
    let (mut setter, other) = (router.wire().await, router.connect().await);
    let before = other.rows(SHOWN).await;
    other.run(MARK).await;
    assert_eq!(frame::error_code(&setter.query("COPY (SELECT mark(n) FROM items) TO STDOUT").await), None);
    assert_eq!(other.rows(SHOWN).await, before);
    assert_eq!(frame::rows(&setter.query(SHOWN).await), ["9MB|me"]);
}

#[tokio::test]
async fn the_similarity_limit_of_pg_trgm_follows_its_client_alone() {
    const LIMIT: &str = "SELECT DISTINCT show_limit() FROM items";
    let (_cluster, router) = start(1).await;
    let (setter, other) = (router.connect().await, router.connect().await);
    setter.run("CREATE EXTENSION pg_trgm").await;
    setter.run("SELECT set_limit(0.9)").await;
    assert_eq!(other.rows(LIMIT).await, ["0.3"]);
    assert_eq!(setter.rows(LIMIT).await, ["0.9"]);
}

#[tokio::test]
async fn lastval_never_shows_the_routers_own_count_of_schema_changes() {
    let (_cluster, router) = start(1).await;
    let client = router.connect().await;
    client.run("CREATE SEQUENCE counter START 1000").await;
    for change in ["CREATE TABLE one ()", "BEGIN; CREATE TABLE two ()"] {
        let drawn = client.value("SELECT nextval('counter')").await;
        client.run(change).await;
        assert_eq!(client.value("SELECT lastval()").await, drawn, "{change}");
    }
}

#[tokio::test]
async fn a_write_that_draws_nothing_does_not_inherit_another_clients_value() {
    let (_cluster, router) = start(1).await;
    let first = router.connect().await;
    first.run("CREATE TABLE counted (id serial); CREATE TABLE named (id int GENERATED ALWAYS AS IDENTITY)").await;
    first.run("CREATE FUNCTION latest() RETURNS bigint LANGUAGE sql AS $$ SELECT currval('counted_id_seq') $$").await;
    for write in [
        "INSERT INTO plain VALUES (1)",
        "INSERT INTO named DEFAULT VALUES",
        "INSERT INTO counted SELECT WHERE false",
        "SELECT 1",
    ] {
        for recall in ["SELECT currval('counted_id_seq')", "SELECT latest()"] {
            first.run("INSERT INTO counted DEFAULT VALUES").await;
            let second = router.connect().await;
            second.run(write).await;
            assert_eq!(second.code(recall).await, "55000", "{write}: {recall}");
            first.run("INSERT INTO counted DEFAULT VALUES").await;
            // A client whose own values were discarded meanwhile is told so instead.
            let code = second.code(&format!("{write}; {recall}")).await;
            assert!(["55000", "0A000"].contains(&&*code), "{write}; {recall}: {code}");
        }
    }
    let drawn = first.value("INSERT INTO counted DEFAULT VALUES RETURNING id").await;
    router.connect().await.run("INSERT INTO plain VALUES (1)").await;
    assert_eq!(first.value("SELECT latest()").await, drawn);
}

#[tokio::test]
async fn clients_that_take_turns_do_not_waste_the_cache_of_a_sequence() {
    let (_cluster, router) = start(1).await;
    let clients = [router.connect().await, router.connect().await];
    clients[0].run("CREATE TABLE counted (id int GENERATED ALWAYS AS IDENTITY (CACHE 100))").await;
    for (client, id) in clients.iter().cycle().zip(["1", "2", "3"]) {
        assert_eq!(client.value("INSERT INTO counted DEFAULT VALUES RETURNING id").await, id);
    }
    assert_eq!(clients[1].value("SELECT lastval()").await, "2");
    for client in &clients {
        let drawn = client.value("INSERT INTO counted DEFAULT VALUES RETURNING id").await;
        assert_eq!(client.value("SELECT lastval()").await, drawn);
    }
}

#[tokio::test]
async fn a_temporary_table_that_is_gone_leaves_no_trace() {
    let (_cluster, router) = start(1).await;
    let owner = router.connect().await;
    for ending in ["DROP TABLE scratch; COMMIT", "ROLLBACK"] {
        owner.run(&format!("BEGIN; CREATE TEMP TABLE scratch (n int); INSERT INTO scratch VALUES (1); {ending}")).await;
        let next = router.connect().await;
        next.run("SET temp_buffers = '32MB'").await;
        let shown = "SELECT DISTINCT current_setting('temp_buffers'), pg_my_temp_schema() FROM items";
        assert_eq!(next.rows(shown).await, ["32MB|0"], "{ending}");
    }
}

#[tokio::test]
async fn a_seed_serves_its_client_alone() {
    let (cluster, router) = start(1).await;
    let postgres = cluster.connect(0).await;
    let expected = postgres.rows("SELECT setseed(0.5); SELECT random() FROM generate_series(1, 3)").await;
    let (seeder, other) = (router.connect().await, router.connect().await);
    let at_home = "SELECT random() FROM (SELECT count(*) FROM plain) one";
    seeder.run("SELECT setseed(0.5)").await;
    for value in &expected[1..3] {
        assert_ne!(&other.value(at_home).await, value);
        assert_eq!(&seeder.value("SELECT random()").await, value);
    }
    seeder.run("DISCARD ALL").await;
    assert_ne!(other.value(at_home).await, expected[3]);
}
