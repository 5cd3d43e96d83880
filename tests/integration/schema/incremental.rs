//! A catalog that follows changes one by one says the same as one that is loaded afresh.

use std::sync::Arc;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use shardwire_catalog::testing::outline;
use shardwire_cluster::database::Database;
use shardwire_cluster::load_catalog;
use tokio_postgres::Client;

use super::Setup;
use crate::support::{Cluster, Router, Sql, eventually};

/// A statement on each line. Each `@` word stands for a random name of its kind, so many fail, which is fine.
const STATEMENTS: &str = include_str!("incremental.sql");
const NAMES: &[(&str, &[&str])] = &[
    ("@table", &["a", "b", "c", "plans"]),
    ("@column", &["shard_key", "x", "y"]),
    ("@view", &["v", "w"]),
    ("@function", &["f", "g"]),
    ("@trigger", &["before_write", "after_write"]),
    ("@type", &["mood", "level"]),
    ("@domain", &["code", "rank"]),
    ("@sequence", &["s", "t"]),
    ("@index", &["i", "j"]),
    ("@label", &["low", "high", "none"]),
    ("@schema", &["public", "other"]),
];
const START: &str = "
    CREATE SCHEMA other; CREATE TYPE mood AS ENUM ('low', 'high'); CREATE SEQUENCE s; CREATE DOMAIN code AS int;
    CREATE TABLE a (shard_key varchar PRIMARY KEY, x int, y int); CREATE TABLE plans (x int PRIMARY KEY, y int);
    CREATE FUNCTION f() RETURNS int LANGUAGE sql AS 'SELECT 1'; CREATE VIEW v AS SELECT x FROM a;
    CREATE FUNCTION after_write() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END'";

fn statement(random: &mut StdRng) -> String {
    let lines: Vec<_> = STATEMENTS.lines().collect();
    let mut sql = lines[random.random_range(..lines.len())].to_owned();
    for (word, names) in NAMES {
        while sql.contains(word) {
            sql = sql.replacen(word, names[random.random_range(..names.len())], 1);
        }
    }
    sql
}

/// A router's view of the database, inside the test's process.
async fn follower(router: &Router) -> Arc<Database> {
    let config = shardwire_cluster::config::Config::load(router.config_path()).unwrap();
    Database::open(&config.databases[0], &config.server).await.unwrap()
}

async fn differences(database: &Database, fresh: &mut Arc<shardwire_catalog::Catalog>) -> Vec<String> {
    let followed = outline(&database.refresh_catalog(&[]).await.unwrap());
    *fresh = Arc::new(load_catalog::load(&database.topology(), Some(&fresh.without_user_objects())).await.unwrap());
    let loaded = outline(fresh);
    let lacking = loaded.difference(&followed).map(|line| format!("lacks {line}"));
    lacking.chain(followed.difference(&loaded).map(|line| format!("has {line}"))).collect()
}

/// Runs a few statements in a transaction, and undoes some of them. Returns those that succeeded.
async fn transaction(client: &Client, random: &mut StdRng) -> Vec<String> {
    let mut done = Vec::new();
    client.run("BEGIN").await;
    for _ in 0..4 {
        let sql = statement(random);
        client.run("SAVEPOINT step").await;
        match attempt(client, &sql).await && random.random_bool(0.8) {
            true => done.push(sql),
            false => client.run("ROLLBACK TO step").await,
        }
    }
    client.run("COMMIT").await;
    done
}

async fn attempt(client: &Client, sql: &str) -> bool {
    let Err(error) = client.try_rows(sql).await else { return true };
    let code = error.code().map_or("", |code| code.code());
    assert!(!["", "XX000", "42601"].contains(&code), "{sql}\nfailed: {error:?}");
    false
}

#[tokio::test]
async fn random_changes_through_two_routers_leave_the_catalog_of_a_fresh_load() {
    let setting = |name, default| std::env::var(name).map_or(default, |value: String| value.parse().unwrap());
    let (seed, steps) = (setting("SEED", 1), setting("SCHEMA_CHANGES", 120));
    let mut random = StdRng::seed_from_u64(seed);
    let setup = Setup::empty(Cluster::new(2).await).await;
    let other = Router::start(setup.router.config()).await;
    let clients = [&setup.client, &other.connect().await];
    setup.client.run(START).await;
    let database = follower(&setup.router).await;
    let (mut fresh, mut applied) = (database.catalog(), 0);
    for step in 0..steps {
        let client = clients[random.random_range(..2_usize)];
        let done = if random.random_bool(0.15) {
            transaction(client, &mut random).await
        } else {
            let sql = statement(&mut random);
            Vec::from_iter(attempt(client, &sql).await.then_some(sql))
        };
        applied += done.len() as u64;
        if !done.is_empty() {
            let differences = differences(&database, &mut fresh).await;
            assert!(differences.is_empty(), "seed {seed}, step {step}: {done:#?}\n{}", differences.join("\n"));
        }
    }
    assert!(applied > steps / 4, "only {applied} statements succeeded");
}

#[tokio::test]
async fn changes_made_directly_on_the_shards_are_followed_with_their_faults() {
    let setup = Setup::empty(Cluster::new(2).await).await;
    setup.client.run(START).await;
    let database = follower(&setup.router).await;
    let shards = [setup.cluster.connect(0).await, setup.cluster.connect(1).await];
    let (mut random, mut fresh) = (StdRng::seed_from_u64(2), database.catalog());
    let (steps, mut faults) = (std::env::var("SCHEMA_CHANGES").map_or(120, |steps| steps.parse().unwrap()), 0);
    for step in 0..steps {
        let sql = statement(&mut random);
        if !sql.contains("TEMP") && attempt(&shards[0], &sql).await {
            shards[1].run(&sql).await;
            faults += database.reload_catalog().await.unwrap().faults().count();
            // A probe may have seen the home shard changed before the other one was, and must then look again.
            eventually(&format!("step {step} is followed: {sql}"), async || {
                let differences = differences(&database, &mut fresh).await;
                differences.iter().for_each(|line| println!("{line}"));
                differences.is_empty()
            })
            .await;
        }
    }
    assert!(faults > 0);
}

#[tokio::test]
async fn changes_that_commit_out_of_order_are_all_followed() {
    let setup = Setup::new().await;
    let other_router = Router::start(setup.router.config()).await;
    let (other, database) = (other_router.connect().await, follower(&setup.router).await);
    let mut fresh = database.catalog();
    setup.client.run("BEGIN; ALTER TABLE jobs ADD tag text; CREATE TABLE notes (shard_key varchar, body text)").await;
    other
        .run("CREATE FUNCTION busy() RETURNS bigint LANGUAGE plpgsql AS 'BEGIN RETURN count(*) FROM notes; END'")
        .await;
    assert_eq!(differences(&database, &mut fresh).await, [""; 0]);
    // The open transaction is judged with the other router's function, and with its own table.
    setup.client.run("SAVEPOINT before").await;
    assert_eq!(setup.client.code("ALTER TABLE settings ADD CHECK (busy() >= 0)").await, "0A000");
    setup.client.run("ROLLBACK TO before; COMMIT").await;
    assert_eq!(differences(&database, &mut fresh).await, [""; 0]);
}

#[tokio::test]
async fn a_session_keeps_its_own_tables_while_the_shared_schema_changes() {
    let setup = Setup::new().await;
    let (client, other) = (&setup.client, setup.router.connect().await);
    client.run("CREATE TEMP TABLE kept (n int)").await;
    client.run("BEGIN; CREATE TEMP TABLE jobs (shard_key varchar) ON COMMIT DROP").await;
    other.run("CREATE TABLE notes (shard_key varchar)").await;
    assert_eq!(client.value("SELECT count(*) FROM jobs").await, "0");
    client.run("COMMIT; CREATE TEMP TABLE more (n int)").await;
    assert_eq!(client.value("SELECT count(*) FROM jobs").await, "3");

    client.run("BEGIN; ALTER TABLE jobs RENAME TO tasks; SAVEPOINT renamed").await;
    client.run("DROP TABLE tasks; CREATE TABLE tasks (n int); ROLLBACK TO renamed").await;
    other.run("ALTER TABLE notes ADD body text").await;
    assert_eq!(client.value("SELECT count(*) FROM tasks").await, "3");
    client.run("ROLLBACK").await;
    setup.for_each_key("INSERT INTO notes VALUES ('KEY', 'text')").await;
    assert_eq!(setup.counts("notes").await, ["1", "1", "1"]);
    assert_eq!(client.value("SELECT count(*) FROM jobs").await, "3");
}

#[tokio::test]
async fn a_cluster_without_the_log_of_objects_gains_it_and_follows_routers_that_do_not_write_it() {
    let mut setup = Setup::new().await;
    setup.router.kill();
    setup
        .cluster
        .on_each("DROP FUNCTION shardwire.objects_changed; DROP TABLE shardwire.changed_objects, shardwire.migrations")
        .await;
    setup.router.restart().await;
    setup.router.connect().await.run("CREATE TABLE notes (shard_key varchar)").await;
    let database = follower(&setup.router).await;
    setup.cluster.on_each("ALTER TABLE jobs ADD tag text").await;
    setup.cluster.connect(0).await.run("SELECT shardwire.schema_changed(secret) FROM shardwire.identity").await;
    assert_eq!(differences(&database, &mut database.catalog()).await, [""; 0]);
}
