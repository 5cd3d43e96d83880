use super::Setup;
use crate::support::{Cluster, Sql};

#[tokio::test]
async fn code_that_keeps_to_unsharded_tables_runs_once() {
    let setup = Setup::new().await;
    setup.client.run("DO $$ BEGIN INSERT INTO settings SELECT id + 1 FROM plans; COMMIT; END $$").await;
    setup.client.run("DO $$ BEGIN EXECUTE format('INSERT INTO %I VALUES (3)', 'settings'); END $$").await;
    assert_eq!(setup.counts("settings").await, ["3", "0", "0"]);
}

#[tokio::test]
async fn code_that_changes_the_schema_reaches_every_shard() {
    let setup = Setup::new().await;
    let statements = [
        "DO $$ DECLARE t text; BEGIN FOR t IN SELECT tablename FROM pg_tables WHERE schemaname = 'public' LOOP
            EXECUTE format('ALTER TABLE %I ADD COLUMN extra int', t); END LOOP; END $$",
        "DO $$ DECLARE q text := 'CREATE TABLE a (extra int)'; BEGIN EXECUTE q; END $$",
        "CREATE FUNCTION make(name text) RETURNS text LANGUAGE plpgsql AS $$
            BEGIN EXECUTE 'CREATE TABLE ' || name || ' (extra int)'; RETURN name; END $$",
    ];
    for sql in statements {
        setup.client.run(sql).await;
    }
    assert_eq!(setup.client.value("SELECT make('b')").await, "b");
    assert_eq!(setup.counts("pg_attribute WHERE attname = 'extra'").await, ["5", "5", "5"]);
}

#[tokio::test]
async fn functions_of_common_extensions_stay_usable() {
    let setup = Setup::new().await;
    setup.client.run(r#"CREATE EXTENSION "uuid-ossp"; CREATE EXTENSION pgcrypto"#).await;
    setup.client.run("ALTER TABLE jobs ADD COLUMN token uuid DEFAULT uuid_generate_v4()").await;
    setup.for_each_key("INSERT INTO jobs VALUES ('KEY', 2, crypt('word', gen_salt('md5')))").await;
    assert_eq!(
        setup.client.value("SELECT count(DISTINCT token) FROM jobs WHERE uuid_generate_v4() <> token").await,
        "6"
    );
}

#[tokio::test]
async fn sql_that_compiled_code_runs_is_usable_until_a_table_is_sharded() {
    let setup = Setup::empty(Cluster::new(3).await).await;
    let schema = "CREATE TABLE settings (id int); INSERT INTO settings VALUES (7);
        CREATE FUNCTION ask(q text) RETURNS int LANGUAGE plpgsql AS $$
            DECLARE n int; BEGIN EXECUTE q INTO n; RETURN n; END $$";
    setup.client.run(schema).await;
    let queries =
        ["SELECT ask('TABLE settings')", "SELECT (xpath('//id/text()', table_to_xml('settings', true, false, '')))[1]"];
    for sql in queries.repeat(5) {
        assert_eq!(setup.client.value(sql).await, "7");
    }
    setup.client.run("CREATE TABLE jobs (shard_key text)").await;
    assert_eq!(setup.client.value(queries[0]).await, "7");
    assert_eq!(setup.client.code(queries[1]).await, "0A000");
}

#[tokio::test]
async fn code_that_catches_one_shards_error_changes_no_shard() {
    let setup = Setup::new().await;
    let check = |key: &str| {
        format!(
            "DO $$ BEGIN ALTER TABLE jobs ADD CHECK (shard_key <> '{key}');
             EXCEPTION WHEN check_violation THEN NULL; END $$"
        )
    };
    for shard in 0..3 {
        setup.client.run(&check(&setup.cluster.key_on(shard))).await;
    }
    setup.client.run(&check("unused")).await;
    assert_eq!(setup.counts("pg_constraint WHERE conname = 'jobs_shard_key_check'").await, ["1", "1", "1"]);
}

#[tokio::test]
async fn code_that_writes_a_system_catalog_reaches_every_shard() {
    let setup = Setup::new().await;
    setup.client.run("CREATE TYPE hue AS ENUM ('red')").await;
    setup.client.run("DO $$ BEGIN UPDATE pg_enum SET enumlabel = 'crimson' WHERE enumlabel = 'red'; END $$").await;
    assert_eq!(setup.counts("pg_enum WHERE enumlabel = 'crimson'").await, ["1", "1", "1"]);
}
