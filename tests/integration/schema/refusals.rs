use super::Setup;
use crate::support::Sql;

#[tokio::test]
async fn constraints_that_shards_cannot_enforce_are_refused() {
    let setup = Setup::new().await;
    setup.client.run("CREATE TABLE orgs (org_id bigint PRIMARY KEY); CREATE EXTENSION btree_gist").await;
    let cases = [
        ("CREATE TABLE t (shard_key text, r int4range, EXCLUDE USING gist (r WITH &&))", "exclusion constraint"),
        ("CREATE TABLE t (org_id bigint REFERENCES plans ON DELETE SET NULL)", "change its shard key"),
    ];
    setup.refuses(&cases).await;
    let enforceable = "CREATE TABLE t (shard_key text, job int, plan int REFERENCES plans, r int4range,
        FOREIGN KEY (shard_key, job) REFERENCES jobs ON DELETE SET NULL (job),
        EXCLUDE USING gist (shard_key WITH =, r WITH &&))";
    setup.client.run(enforceable).await;
}

#[tokio::test]
async fn keys_that_cannot_be_placed_are_refused() {
    let setup = Setup::new().await;
    setup
        .client
        .run("CREATE COLLATION any_case (provider = icu, locale = 'und-u-ks-level2', deterministic = false)")
        .await;
    let cases = [
        ("CREATE TABLE t (shard_key numeric)", "unsupported type numeric"),
        ("CREATE TABLE t (shard_key text COLLATE any_case)", "nondeterministic"),
        ("CREATE TABLE t (org_id text)", "configured data_type"),
        ("CREATE TABLE t (org_id bigint, shard_key text)", "two sharding rules"),
        ("CREATE TABLE t (a text, shard_key text GENERATED ALWAYS AS (a) STORED)", "generated column"),
        ("CREATE TABLE t () INHERITS (jobs, settings)", "distributed differently"),
    ];
    setup.refuses(&cases).await;
}

#[tokio::test]
async fn changes_that_would_strand_rows_are_refused() {
    let setup = Setup::new().await;
    let cases = [
        ("ALTER TABLE jobs RENAME shard_key TO tenant", "has rows"),
        ("ALTER TABLE jobs DROP COLUMN shard_key", "has rows"),
        ("ALTER TABLE settings DROP CONSTRAINT settings_pkey, ADD COLUMN shard_key text", "has rows"),
        ("ALTER TABLE plans RENAME TO old_plans", "has rows"),
        ("ALTER TABLE jobs ALTER shard_key TYPE int USING length(shard_key)", "has rows"),
        ("ALTER TABLE jobs ALTER shard_key TYPE varchar USING upper(shard_key)", "may change shard keys"),
        ("ALTER TABLE jobs ALTER shard_key TYPE varchar(1) USING shard_key::varchar(1)", "may change shard keys"),
        (
            "DO $$ BEGIN ALTER TABLE jobs ALTER shard_key TYPE text USING shard_key || 'x'; END $$",
            "may change shard keys",
        ),
        ("ALTER TABLE plans DROP CONSTRAINT plans_pkey, ADD COLUMN made timestamptz DEFAULT now()", "would differ"),
        ("ALTER TABLE plans DROP CONSTRAINT plans_pkey, ADD COLUMN number serial PRIMARY KEY", "would differ"),
        ("ALTER TABLE plans ALTER label TYPE text USING random()::text", "other values"),
        ("DROP SCHEMA shardwire CASCADE", "router's own tables"),
        ("CREATE DATABASE another", "CREATE DATABASE"),
        ("ALTER DATABASE template1 SET work_mem = '1MB'", "another database"),
    ];
    setup.refuses(&cases).await;
    setup.client.run("ALTER TABLE jobs ALTER shard_key TYPE text USING shard_key::text").await;
    assert_eq!(setup.for_each_key("SELECT id FROM jobs WHERE shard_key = 'KEY'").await, ["1", "1", "1"]);
}

#[tokio::test]
async fn casts_and_domains_that_need_other_shards_are_refused() {
    let setup = Setup::new().await;
    let functions = "CREATE TYPE total AS (n bigint);
        CREATE FUNCTION total_of(int) RETURNS total LANGUAGE sql AS 'SELECT count(*) FROM jobs';
        CREATE FUNCTION is_set(int) RETURNS bool LANGUAGE sql AS 'SELECT $1 IN (SELECT id FROM settings)';
        CREATE FUNCTION is_plan(int) RETURNS bool LANGUAGE sql AS 'SELECT $1 IN (SELECT id FROM plans)';
        CREATE DOMAIN plan AS int CHECK (is_plan(VALUE))";
    setup.client.run(functions).await;
    let cases = [
        ("CREATE CAST (int AS total) WITH FUNCTION total_of AS ASSIGNMENT", "the cast from integer"),
        ("CREATE DOMAIN setting AS int CHECK (is_set(VALUE))", "of domain public.setting"),
        ("CREATE OR REPLACE FUNCTION is_plan(int) RETURNS bool LANGUAGE sql AS 'SELECT true FROM jobs'", "plan_check"),
    ];
    setup.refuses(&cases).await;
}
