use super::Setup;
use crate::support::{Cluster, Config, Postgres, Router, Sql, eventually, frame};

#[tokio::test]
async fn a_change_that_fails_on_one_shard_reaches_none() {
    let setup = Setup::new().await;
    let before = setup.outline().await;
    setup.client.run(&format!("UPDATE jobs SET id = -1 WHERE shard_key = '{}'", setup.cluster.key_on(2))).await;
    assert_eq!(setup.client.code("ALTER TABLE jobs ADD COLUMN extra int, ADD CHECK (id > 0)").await, "23514");
    assert_eq!(setup.outline().await, before);
}

#[tokio::test]
async fn notices_arrive_once() {
    let setup = Setup::new().await;
    let mut wire = setup.router.wire().await;
    for sql in [
        "DROP TABLE IF EXISTS missing",
        "DROP INDEX CONCURRENTLY IF EXISTS missing",
        "DO $$ BEGIN RAISE NOTICE 'once'; CREATE TABLE made (n int); END $$",
    ] {
        assert_eq!(frame::tags(&wire.query(sql).await), "NCZ", "{sql}");
    }
}

#[tokio::test]
async fn another_router_follows_a_key_that_moved_at_once() {
    let setup = Setup::new().await;
    setup.client.run("CREATE TABLE notes (first text, shard_key varchar, body text)").await;
    let other = Router::start(setup.router.config()).await;
    let client = other.connect().await;
    let (wrong, right) = (setup.cluster.key_on(0), setup.cluster.key_on(2));
    client.run(&format!("INSERT INTO notes VALUES ('{wrong}', '{right}')")).await;
    setup.client.run("ALTER TABLE notes DROP COLUMN first").await;
    client.run(&format!("INSERT INTO notes VALUES ('{right}', '{wrong}')")).await;
    assert_eq!(setup.counts("notes").await, ["0", "0", "2"]);
}

#[tokio::test]
async fn an_empty_table_may_become_sharded() {
    let setup = Setup::new().await;
    setup.client.run("CREATE TABLE notes (body text)").await;
    setup.client.run("ALTER TABLE notes ADD COLUMN shard_key varchar").await;
    setup.for_each_key("INSERT INTO notes VALUES ('hello', 'KEY')").await;
    assert_eq!(setup.counts("notes").await, ["1", "1", "1"]);
}

#[tokio::test]
async fn a_partition_is_sharded_as_its_parent_whatever_its_column_order() {
    let setup = Setup::new().await;
    let schema = "CREATE TABLE events (shard_key varchar, day int) PARTITION BY RANGE (day);
        CREATE TABLE early (day int, shard_key varchar);
        ALTER TABLE events ATTACH PARTITION early FOR VALUES FROM (0) TO (10)";
    setup.client.run(schema).await;
    setup.for_each_key("INSERT INTO events VALUES ('KEY', 1); INSERT INTO early VALUES (2, 'KEY')").await;
    setup.client.run("ALTER TABLE events DETACH PARTITION early CONCURRENTLY").await;
    assert_eq!(setup.counts("early").await, ["2", "2", "2"]);
    assert_eq!(setup.counts("events").await, ["0", "0", "0"]);
}

#[tokio::test]
async fn a_concurrent_index_that_fails_on_one_shard_is_left_on_none() {
    let setup = Setup::new().await;
    let (before, key) = (setup.outline().await, setup.cluster.key_on(2));
    setup.client.run(&format!("INSERT INTO jobs VALUES ('{key}', 2, 'same'), ('{key}', 3, 'same')")).await;
    for name in ["by_note", ""] {
        let create = format!("CREATE UNIQUE INDEX CONCURRENTLY {name} ON jobs (shard_key, note)");
        assert_eq!(setup.client.code(&create).await, "23505");
        assert_eq!(setup.outline().await, before);
    }
    setup.client.run("CREATE INDEX CONCURRENTLY by_note ON jobs (note)").await;
    assert_eq!(setup.client.code("CREATE INDEX CONCURRENTLY by_note ON jobs (id)").await, "42P07");
    assert_eq!(setup.counts("pg_index WHERE indexrelid = 'by_note'::regclass AND indisvalid").await, ["1", "1", "1"]);
}

#[tokio::test]
async fn maintenance_reaches_every_shard() {
    let setup = Setup::new().await;
    setup.client.run("VACUUM ANALYZE jobs").await;
    setup.client.run("BEGIN; ANALYZE; COMMIT").await;
    assert_eq!(setup.counts("pg_class WHERE relname = 'jobs' AND reltuples = 1").await, ["1", "1", "1"]);
    setup.client.run("REINDEX DATABASE app").await;
}

#[tokio::test]
async fn a_role_is_made_once_on_each_server() {
    let (first, second) = (Postgres::new(&[]), Postgres::new(&[]));
    let setup = Setup::empty(Cluster::on(&[&first, &second, &first]).await).await;
    setup.client.run("CREATE ROLE reader").await;
    setup.client.run("DO $$ BEGIN CREATE ROLE writer; EXCEPTION WHEN duplicate_object THEN NULL; END $$").await;
    setup.client.run("GRANT reader TO writer").await;
    setup.client.run("CREATE TABLE notes (shard_key text); GRANT SELECT ON notes TO reader").await;
    setup.client.run("GRANT CREATE ON DATABASE app TO reader").await;
    let rights = "SELECT has_table_privilege('writer', 'notes', 'SELECT'), \
        has_database_privilege('writer', current_database(), 'CREATE')";
    assert_eq!(setup.cluster.on_each(rights).await.concat(), ["t|t", "t|t", "t|t"]);
    setup.client.run("DROP ROLE writer").await;
    assert_eq!(setup.counts("pg_roles WHERE rolname = 'writer'").await, ["0", "0", "0"]);
}

#[tokio::test]
async fn the_catalog_loads_while_a_migration_holds_its_locks() {
    let setup = Setup::new().await;
    setup
        .client
        .run("CREATE VIEW open_jobs AS SELECT * FROM jobs; ALTER TABLE jobs ALTER note SET DEFAULT 'new'")
        .await;
    setup.client.run("BEGIN; LOCK jobs, open_jobs").await;
    let other = setup.router.connect().await;
    other.run("CREATE TABLE notes (shard_key varchar)").await;
    assert_eq!(other.value("SELECT count(*) FROM notes").await, "0");
}

#[tokio::test]
async fn a_view_follows_the_renaming_of_what_it_reads() {
    let setup = Setup::new().await;
    setup.client.run("CREATE VIEW total AS SELECT sum(id) FROM jobs").await;
    assert_eq!(setup.client.value("SELECT * FROM total").await, "3");
    setup.client.run("ALTER TABLE jobs RENAME id TO number; ALTER TABLE jobs RENAME TO tasks").await;
    assert_eq!(setup.client.value("SELECT * FROM total").await, "3");
}

#[tokio::test]
async fn a_table_made_behind_the_routers_back_is_refused_alone() {
    let setup = Setup::new().await;
    setup.cluster.on_each("CREATE TABLE both_keys (shard_key text, org_id bigint)").await;
    eventually("the router has seen the table", async || {
        setup
            .client
            .try_rows("SELECT * FROM both_keys")
            .await
            .is_err_and(|error| error.code().unwrap().code() == "0A000")
    })
    .await;
    setup.client.run("CREATE TABLE notes (shard_key text)").await;
    setup.client.run("ALTER TABLE both_keys DROP COLUMN org_id").await;
    assert_eq!(setup.client.value("SELECT count(*) FROM both_keys").await, "0");
}

#[tokio::test]
async fn the_catalog_is_read_without_the_clients_planner_settings() {
    let server = Postgres::new(&["session_preload_libraries = auto_explain", "auto_explain.log_min_duration = 0"]);
    let setup = Setup::empty(Cluster::on(&[&server, &server]).await).await;
    let change = "BEGIN; SET LOCAL enable_nestloop = off; SET LOCAL jit = on; SET LOCAL auto_explain.log_settings = on;
        CREATE TABLE t (shard_key text)";
    setup.client.run(change).await;
    let settings =
        "SELECT current_setting('enable_nestloop') || current_setting('jit') FROM t RIGHT JOIN (SELECT) one ON true";
    assert_eq!(setup.client.value(settings).await, "offon");
    let log = server.log();
    let plans: Vec<_> = log
        .split("Query Text:")
        .filter(|plan| plan.contains("json_build_object") && plan.contains("Settings:"))
        .collect();
    assert!(plans.len() >= 2, "both shards' catalogs are read");
    assert!(plans.iter().all(|plan| plan.contains("jit = 'off'") && !plan.contains("enable_nestloop = 'off'")));
}

#[tokio::test]
async fn a_table_is_unsharded_until_it_gets_its_configured_key() {
    let cluster = Cluster::new(2).await;
    let rule = "[[sharded_tables]]\ndatabase = 'app'\nname = 'late'\ncolumn = 'tenant'\n";
    let router = Router::start(Config::new(&cluster).append(rule)).await;
    let client = router.connect().await;
    client.run("CREATE TABLE late (n int); INSERT INTO late VALUES (1), (2)").await;
    assert_eq!(cluster.on_each("SELECT count(*) FROM late").await.concat(), ["2", "0"]);
    assert!(client.error("ALTER TABLE late ADD tenant text").await.message().contains("has rows"));

    client.run("DELETE FROM late; ALTER TABLE late ADD tenant text").await;
    client.run("INSERT INTO late SELECT n, 'k' || n FROM generate_series(1, 20) n").await;
    assert!(cluster.on_each("SELECT count(*) FROM late").await.concat().iter().all(|count| count != "0"));
    assert!(client.error("ALTER TABLE late DROP tenant").await.message().contains("has rows"));

    // Its rows are now on both shards, so it must not pass for unsharded again.
    cluster.on_each("ALTER TABLE late RENAME tenant TO owner").await;
    eventually("the router has seen the change", async || client.try_rows("TABLE late").await.is_err()).await;
    assert!(client.error("TABLE late").await.message().contains("has no column"));
}
