//! All that a database holds survives, whether it is copied or arrives as a change.

use tokio_postgres::Client;

use super::{assert_no_leftovers, assert_says, databases, reshard, server};
use crate::support::{Cluster, Config, Postgres, Router, Sql, connect, eventually};

const TABLES: [&str; 7] =
    ["legacy", "parents", r#""Odd Schema"."child ""rows""""#, "keyless", "events", "scratch", "settings"];

async fn rows_of(cluster: &Cluster, table: &str) -> Vec<String> {
    let mut rows = cluster.on_each(&format!("SELECT md5(t::text) FROM {table} t")).await.concat();
    rows.sort();
    rows
}

/// Runs a reshard whose cutover waits, on an open transaction, until the work is done.
async fn reshard_around(router: &Router, to: &Cluster, home: &Client, work: impl Future<Output = ()>) {
    let (blocker, config, urls) = (router.connect().await, router.config(), to.urls());
    blocker.run("BEGIN; SELECT * FROM settings").await;
    let meanwhile = async {
        let step = "SELECT progress ->> 'step' FROM shardwire.reshard";
        eventually("the copy is done", async || home.rows(step).await == ["cutting_over"]).await;
        work.await;
        blocker.run("COMMIT").await;
    };
    let (finished, ()) = tokio::join!(async { reshard(&config, &urls, &["--yes"]).await.success() }, meanwhile);
    assert!(finished.contains("Done"));
}

#[tokio::test]
async fn every_kind_of_table_and_change_survives() {
    let server = server();
    let (old, new, last) = (databases(&server, 1).await, databases(&server, 3).await, databases(&server, 2).await);
    let direct = old.connect(0).await;
    direct.run(include_str!("schema.sql")).await;
    direct.run(&format!("ALTER DATABASE {} SET search_path = public, 'Odd Schema'", old.name(0))).await;
    let router = Router::start(Config::new(&old).database("reference_tables = ['plans']")).await;

    reshard_around(&router, &new, &direct, direct.run(include_str!("changes.sql"))).await;
    for table in TABLES {
        assert_eq!(rows_of(&new, table).await, rows_of(&old, table).await, "{table}");
    }
    assert_eq!(new.on_each("SELECT label FROM labels ORDER BY 1").await, [["free!", "paid!"]; 3]);
    assert_eq!(new.on_each("SHOW search_path").await, [["public, \"Odd Schema\""]; 3]);
    assert_no_leftovers(&old).await;

    // Two sources feed each target now, and one of them empties a table.
    let client = router.connect().await;
    client.run("INSERT INTO scratch VALUES ('a'), ('b'), ('c'), ('d'), ('e'), ('f'), ('g'), ('h'), ('i')").await;
    reshard_around(&router, &last, &new.connect(0).await, async { new.connect(1).await.run("TRUNCATE scratch").await })
        .await;
    for table in TABLES {
        assert_eq!(rows_of(&last, table).await, rows_of(&new, table).await, "{table}");
    }
    router.config().run(&["verify"]).await.success();
    let indexes = "SELECT indexdef FROM pg_indexes WHERE schemaname <> 'pg_catalog' UNION ALL
                   SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE oid >= 16384 ORDER BY 1";
    assert_eq!(last.on_each(indexes).await[1], old.on_each(indexes).await[0]);

    // Triggers, foreign keys and sequences work on the new shards.
    let inserted = "INSERT INTO parents (shard_key, plan) VALUES ('z', 1) RETURNING visits, id > 42";
    assert_eq!(client.value(inserted).await, "1|t");
    assert_eq!(client.code("INSERT INTO parents (shard_key, plan) VALUES ('z', 9)").await, "23503");
    assert_eq!(client.value("INSERT INTO settings (value) VALUES ('next') RETURNING id").await, "4");
    assert_eq!(client.value("SELECT * FROM setting_count").await, "2");
}

#[tokio::test]
async fn a_plain_database_of_a_plain_role_is_taken_in_with_all_its_colos() {
    let server = server();
    let admin = server.connect("postgres").await;
    admin.run("CREATE ROLE app LOGIN REPLICATION; GRANT SET ON PARAMETER session_replication_role TO app").await;
    let mut urls = Vec::new();
    for name in ["plain", "new_0", "new_1"] {
        admin.run(&format!("CREATE DATABASE {name} OWNER app")).await;
        urls.push(server.url(name).replace("postgres@", "app@"));
    }
    let load = "CREATE TABLE notes AS SELECT 'k' || n AS shard_key FROM generate_series(1, 5000) n;
                CREATE TABLE seats AS SELECT n AS org_id FROM generate_series(1, 100) n";
    connect(&urls[0]).await.run(load).await;
    // What only a superuser can make, and has made in every database.
    for name in ["plain", "new_0", "new_1"] {
        let own = format!("CREATE EXTENSION pageinspect; ALTER DATABASE {name} SET log_min_duration_statement = 1000");
        server.connect(name).await.run(&own).await;
    }
    server.connect("plain").await.run("ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO app").await;
    let orgs = "[[sharded_tables]]\ndatabase = 'app'\ncolumn = 'org_id'
                [[colos]]\ndatabase = 'app'\nname = 'org_id'\nhash = 'postgres'";
    let config = Config::new(&databases(&server, 0).await).shards(&urls[..1]).append(orgs);

    let finished = reshard(&config, &urls[1..], &["--yes"]).await;
    assert_says(&finished.stderr, "ALTER DEFAULT PRIVILEGES FOR ROLE postgres GRANT SELECT ON TABLES");
    finished.success();
    let config = config.shards(&urls[1..]);
    config.run(&["verify"]).await.success();
    let router = Router::start(config).await;
    let client = router.connect().await;
    assert_eq!(client.value("SELECT count(*) FROM notes").await, "5000");
    assert_eq!(client.value("SELECT count(*) FROM seats").await, "100");
    assert_eq!(connect(&urls[2]).await.value("SELECT count(*) BETWEEN 20 AND 80 FROM seats").await, "t");
}

#[tokio::test]
async fn a_schema_with_more_locks_than_one_transaction_can_hold_is_copied() {
    let (sources, targets) = (
        server(),
        Postgres::new(&["max_locks_per_transaction = 10", "max_connections = 20", "max_prepared_transactions = 1"]),
    );
    let (old, new) = (databases(&sources, 1).await, databases(&targets, 1).await);
    let create = |n| format!("CREATE TABLE t{n} (shard_key text PRIMARY KEY, a text, UNIQUE (shard_key, a));");
    let schema: String = (0..300).map(create).collect();
    assert_eq!(new.connect(0).await.error(&schema).await.message(), "out of shared memory");
    old.on_each(&schema).await;
    reshard(&Config::new(&old), &new.urls(), &["--yes"]).await.success();
    assert_eq!(new.on_each("SELECT count(*) FROM pg_indexes WHERE schemaname = 'public'").await, [["600"]]);
}

#[tokio::test]
async fn event_triggers_do_not_fire_for_the_commands_own_work_on_the_targets() {
    let server = server();
    let (old, new) = (databases(&server, 1).await, databases(&server, 2).await);
    let schema = "CREATE TABLE ddl_log (id serial, tag text);
        CREATE FUNCTION log_ddl() RETURNS event_trigger LANGUAGE plpgsql
            AS 'BEGIN INSERT INTO public.ddl_log (tag) VALUES (tg_tag); END';
        CREATE EVENT TRIGGER logging ON ddl_command_end WHEN TAG IN ('ALTER SEQUENCE') EXECUTE FUNCTION log_ddl()";
    old.on_each(schema).await;
    reshard(&Config::new(&old), &new.urls(), &["--yes"]).await.success();
    assert_eq!(new.on_each("SELECT count(*) FROM ddl_log").await, [["0"], ["0"]]);
}
