//! What is checked before anything is changed.

use super::{assert_empty, assert_no_leftovers, assert_says, bank, databases, reshard, server};
use crate::support::{Config, Postgres, Router, Sql};

#[tokio::test]
async fn without_consent_the_plan_is_printed_and_nothing_changes() {
    let server = server();
    let (old, new) = (databases(&server, 2).await, databases(&server, 3).await);
    let config = Config::new(&old);
    let plan = reshard(&config, &new.urls(), &["--dry-run"]).await.success();
    assert_says(&plan, "from shard 1: colo \"shard_key\", 683 partitions (2048-2730)");
    assert_says(&reshard(&config, &new.urls(), &[]).await.failure(), "Give --yes");
    assert_says(&config.run(&["reshard", "--abort"]).await.success(), "no reshard to undo");
    assert_empty(&old).await;
    assert_empty(&new).await;
}

#[tokio::test]
async fn all_obstacles_are_named_with_their_fixes() {
    let server = Postgres::new(&["wal_level = replica", "max_replication_slots = 1"]);
    let (old, new) = (databases(&server, 1).await, databases(&server, 2).await);
    let schema = "CREATE UNLOGGED TABLE cache (n int); SELECT lo_create(0);
                  CREATE TABLE users (shard_key varchar, email text UNIQUE);
                  CREATE FUNCTION headcount() RETURNS bigint LANGUAGE sql AS 'SELECT count(*) FROM users';
                  CREATE FUNCTION cap() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN ASSERT headcount() < pg_trigger_depth(); RETURN NEW; END';
                  CREATE TRIGGER capped AFTER INSERT ON users FOR EACH ROW EXECUTE FUNCTION cap();
                  CREATE FUNCTION above(text) RETURNS bool LANGUAGE sql AS 'SELECT max(email) > $1 FROM users';
                  ALTER TABLE users ENABLE ROW LEVEL SECURITY; CREATE POLICY few ON users USING (above(email))";
    old.on_each(schema).await;
    new.connect(1).await.run("CREATE TABLE precious AS SELECT 1").await;
    let config = Config::new(&old);

    let output = reshard(&config, &new.urls(), &["--yes"]).await.failure();
    for expected in [
        "Set wal_level = logical",
        "Raise max_replication_slots",
        "ALTER TABLE public.cache SET LOGGED",
        "large objects",
        "trigger \"capped\"",
        "policy \"few\"",
        "not empty: it has the table public.precious",
    ] {
        assert_says(&output, expected);
    }
    assert_eq!(new.connect(1).await.value("TABLE precious").await, "1");

    assert_says(&reshard(&config, &old.urls(), &["--yes"]).await.failure(), "is a shard already");
    assert_says(&reshard(&config, &new.urls(), &["--replace", "1"]).await.failure(), "there is no shard 1");
    let stranger = new.url(0).replace("postgres@", "stranger@");
    assert_says(&reshard(&config, &[stranger], &[]).await.failure(), "another login than shard 0's");
}

#[tokio::test]
async fn a_misplaced_row_undoes_the_reshard() {
    let server = server();
    let (old, new) = (databases(&server, 2).await, databases(&server, 3).await);
    let router = Router::start(Config::new(&old)).await;
    bank::open(&router).await;
    old.connect(0).await.run(&format!("INSERT INTO accounts VALUES ('{}', 0)", old.key_on(1))).await;

    assert_says(&reshard(&router.config(), &new.urls(), &["--yes"]).await.failure(), "belongs elsewhere");
    assert_no_leftovers(&old).await;
    assert_empty(&new).await;
    router.connect().await.run("CREATE TABLE allowed_again (n int)").await;
}

#[tokio::test]
async fn targets_without_prepared_transactions_are_refused_if_the_sources_have_them() {
    let (able, unable) = (server(), Postgres::new(&["max_prepared_transactions = 0"]));
    let (with, without, new) = (databases(&able, 2).await, databases(&unable, 1).await, databases(&unable, 2).await);
    let output = reshard(&Config::new(&with), &new.urls(), &["--dry-run"]).await.failure();
    assert_says(&output, "max_prepared_transactions is 0");

    let finished = reshard(&Config::new(&without), &new.urls(), &["--dry-run"]).await;
    assert_says(&finished.stderr, "will be refused");
    finished.success();
}

#[tokio::test]
async fn a_role_that_cannot_create_in_the_public_schema_is_found_before_the_start() {
    let server = server();
    let admin = server.connect("postgres").await;
    admin.run("CREATE ROLE app LOGIN REPLICATION; GRANT SET ON PARAMETER session_replication_role TO app").await;
    for sql in ["CREATE DATABASE old OWNER app", "CREATE DATABASE new", "GRANT CREATE ON DATABASE new TO app"] {
        admin.run(sql).await;
    }
    let urls = ["old", "new"].map(|name| server.url(name).replace("postgres@", "app@"));
    let config = Config::new(&databases(&server, 0).await).shards(&urls[..1]);
    let owner = crate::support::connect(&urls[0]).await;
    owner.run("CREATE SCHEMA own CREATE TABLE notes (shard_key text)").await;
    reshard(&config, &urls[1..], &["--dry-run"]).await.success();

    owner.run("CREATE TABLE notes (shard_key text)").await;
    assert!(reshard(&config, &urls[1..], &["--dry-run"]).await.failure().contains("in schema public"));
}

#[tokio::test]
async fn what_the_schema_needs_of_a_target_is_found_before_the_start() {
    let (sources, targets) = (server(), server());
    for server in [&sources, &targets] {
        let admin = server.connect("postgres").await;
        admin.run("CREATE ROLE app LOGIN REPLICATION; GRANT SET ON PARAMETER session_replication_role TO app").await;
        admin.run("CREATE DATABASE shop OWNER app").await;
    }
    let urls = [&sources, &targets].map(|server| server.url("shop").replace("postgres@", "app@"));
    let config = Config::new(&databases(&sources, 0).await).shards(&urls[..1]);
    let target = targets.connect("shop").await;
    let setting = "ALTER DATABASE shop SET log_min_duration_statement = 1000";
    let needs = format!("CREATE ROLE alice; GRANT CREATE ON SCHEMA public TO alice; {setting}");
    sources.connect("shop").await.run(&needs).await;
    target.run("ALTER DEFAULT PRIVILEGES FOR ROLE app GRANT SELECT ON TABLES TO PUBLIC").await;

    for (complaint, remedy) in [
        ("has default privileges there", "ALTER DEFAULT PRIVILEGES FOR ROLE app REVOKE ALL ON TABLES FROM PUBLIC"),
        ("lacks the role \"alice\"", "CREATE ROLE alice"),
        ("has its own log_min_duration_statement", setting),
    ] {
        assert_says(&reshard(&config, &urls[1..], &["--dry-run"]).await.failure(), complaint);
        target.run(remedy).await;
    }
    reshard(&config, &urls[1..], &["--yes"]).await.success();
}
