//! Routines that the router steps through, beside other clients and other roles.

use super::Setup;
use crate::support::{Cluster, Config, Router, Sql, Wire, eventually, frame};

/// Each function stops between its reads, for as long as another client has the advisory lock.
const PAUSING: &str = "
    CREATE FUNCTION growth(k varchar) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
    DECLARE
        before bigint := (SELECT count(*) FROM jobs) + (SELECT count(*) FROM jobs WHERE shard_key = k);
        c CURSOR FOR SELECT count(*) FROM jobs WHERE shard_key = k;
        own bigint;
    BEGIN
        PERFORM pg_advisory_xact_lock_shared(1);
        BEGIN PERFORM FROM jobs WHERE id = 1 / 0; EXCEPTION WHEN division_by_zero THEN END;
        OPEN c; FETCH c INTO own; CLOSE c;
        RETURN (SELECT count(*) FROM jobs) + own - before;
    END $$;
    CREATE FUNCTION ids() RETURNS int[] LANGUAGE plpgsql STABLE AS $$
    BEGIN
        PERFORM pg_advisory_xact_lock_shared(1);
        RETURN (SELECT array_agg(id) FROM jobs);
    END $$;
    CREATE FUNCTION latest() RETURNS int LANGUAGE plpgsql AS $$ BEGIN RETURN (SELECT max(id) FROM jobs); END $$";

#[tokio::test]
async fn a_stable_function_has_the_snapshot_of_its_statement() {
    let setup = Setup::new().await;
    let (writer, home, key) = (setup.router.connect().await, setup.cluster.connect(0).await, setup.cluster.key_on(1));
    setup.client.run(PAUSING).await;
    let cases = [
        (format!("SELECT growth('{key}'), latest()"), vec!["0|2"]),
        (format!("SELECT count(*) FROM jobs WHERE growth('{key}') = 0"), vec!["4"]),
        (format!("INSERT INTO settings SELECT 9, growth('{key}') RETURNING value"), vec!["0"]),
        (format!("SELECT growth('{key}') FROM settings WHERE id = 1 FOR UPDATE"), vec!["0"]),
        ("DELETE FROM jobs WHERE id <> ALL (ids()) RETURNING id".into(), vec![]),
        (format!("DELETE FROM jobs WHERE shard_key = '{key}' AND id <> ALL (ids()) RETURNING id"), vec![]),
    ];
    let waits = "SELECT count(*) FROM pg_locks l JOIN pg_database d ON d.oid = database \
        WHERE locktype = 'advisory' AND objid = 1 AND NOT granted AND datname = current_database()";
    for (id, (sql, expected)) in (2..).zip(cases) {
        home.run("SELECT pg_advisory_lock(1)").await;
        setup.client.run("BEGIN").await;
        let (rows, ()) = tokio::join!(setup.client.rows(&sql), async {
            eventually("the function waits", async || home.value(waits).await == "1").await;
            writer.run(&format!("INSERT INTO jobs VALUES ('{key}', {id})")).await;
            home.run("SELECT pg_advisory_unlock(1)").await;
        });
        assert_eq!(rows, expected, "{sql}");
        setup.client.run("COMMIT").await;
    }
}

#[tokio::test]
async fn a_definer_lends_its_caller_no_rights_and_leaves_no_value() {
    let setup = Setup::new().await;
    let definer = "CREATE FUNCTION secretive() RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER AS $$
        DECLARE secret varchar(9) := (SELECT value FROM settings); BEGIN RETURN (SELECT count(*) FROM jobs); END $$";
    setup.client.run(definer).await;
    let mut wire = Wire::connect(&setup.router.url()).await;
    wire.query("BEGIN; SET LOCAL ROLE pg_monitor; SELECT secretive()").await;
    assert_eq!(frame::rows(&wire.query("SELECT current_setting('shardwire.value', true)").await), [""]);
    let frames = [
        frame::parse("call", "SELECT secretive()", &[]),
        frame::parse("read", "SELECT id FROM jobs", &[]),
        frame::bind("call", "call", &[]),
        frame::bind("read", "read", &[]),
        frame::execute("call", 0),
        frame::execute("read", 0),
        frame::sync(),
    ];
    assert_eq!(frame::error_code(&wire.exchange(&frames).await).as_deref(), Some("42501"));
}

#[tokio::test]
async fn a_materialized_view_of_sharded_tables_needs_no_superuser() {
    let cluster = Cluster::new(2).await;
    let [role, owner] = ["router", "owner"].map(|name| format!("{name}_{}", cluster.name(0)));
    let mut urls = Vec::new();
    for shard in 0..2 {
        let setup = format!(
            "DO $$ BEGIN CREATE ROLE {role} LOGIN PASSWORD 'p'; CREATE ROLE {owner} ROLE {role};
             EXCEPTION WHEN duplicate_object THEN END $$;
             GRANT CREATE ON DATABASE {} TO {role}; GRANT CREATE ON SCHEMA public TO {owner}",
            cluster.name(shard)
        );
        cluster.connect(shard).await.run(&setup).await;
        urls.push(format!("postgres://{role}:p@{}", cluster.url(shard).split_once('@').unwrap().1));
    }
    let router = Router::start(Config::new(&cluster).shards(&urls)).await;
    let (client, [one, other]) = (router.connect().await, [0, 1].map(|shard| cluster.key_on(shard)));
    client.run(&format!("SET ROLE {owner}; CREATE TABLE jobs (shard_key varchar, id int)")).await;
    client.run(&format!("INSERT INTO jobs VALUES ('{one}', 1), ('{other}', 1)")).await;
    client.run("CREATE MATERIALIZED VIEW counts AS SELECT id, count(*) FROM jobs GROUP BY id").await;
    assert_eq!(client.rows("TABLE counts").await, ["1|2"]);
    assert_eq!(client.code("REFRESH MATERIALIZED VIEW CONCURRENTLY counts").await, "55000");
    // The owner's code in an index runs as the owner.
    let indexes = format!(
        "CREATE FUNCTION as_owner(id int) RETURNS int IMMUTABLE RETURN id / (current_user = '{owner}')::int;
         CREATE UNIQUE INDEX ON counts (id); CREATE INDEX ON counts (as_owner(id)); RESET ROLE"
    );
    client.run(&indexes).await;
    for (count, refresh) in (3..).zip(["", "CONCURRENTLY"]) {
        client
            .run(&format!("INSERT INTO jobs VALUES ('{other}', 1); REFRESH MATERIALIZED VIEW {refresh} counts"))
            .await;
        assert_eq!(client.rows("TABLE counts").await, [format!("1|{count}")]);
    }
    client.run("REFRESH MATERIALIZED VIEW counts WITH NO DATA; REFRESH MATERIALIZED VIEW counts").await;
    assert_eq!(client.rows("TABLE counts").await, ["1|4"]);
    assert_eq!(client.code("DELETE FROM counts").await, "42809");
}
