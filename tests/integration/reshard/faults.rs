//! Commands, routers and servers that die in the middle.

use super::bank::{self, Load};
use super::{assert_empty, assert_no_leftovers, assert_says, databases, reshard, server};
use crate::support::{Cluster, Config, Finished, Router, Sql, eventually};

const BEFORE_THE_HOLD: [&str; 10] = [
    "begun",
    "schema",
    "published_tables",
    "slots",
    "copying",
    "copied",
    "indexed",
    "caught_up",
    "compared",
    "routers_ready",
];
const UNDER_THE_HOLD: [&str; 7] = ["held", "retired", "evicted", "applied", "sequences", "published", "tidying"];

async fn kill_at(step: &str, config: &Config, to: &Cluster, options: &[&str]) {
    let doomed = config.clone().env("SHARDWIRE_FAIL_POINTS", &format!("reshard.{step}=exit"));
    let finished = reshard(&doomed, &to.urls(), &[&["--yes"], options].concat()).await;
    assert_eq!(finished.code, Some(137), "{step}: {finished:?}");
}

/// Stops a reshard at a step, does the work, and lets it go on.
pub async fn pause_at(
    step: &str,
    config: &Config,
    to: &Cluster,
    options: &[&str],
    work: impl Future<Output = ()>,
) -> Finished {
    let folder = tempfile::tempdir().unwrap();
    let release = folder.path().join("go");
    let paused = config.clone().env("SHARDWIRE_FAIL_POINTS", &format!("reshard.{step}=wait:{}", release.display()));
    let meanwhile = async {
        eventually("the step is reached", async || release.with_extension("reached").exists()).await;
        work.await;
        std::fs::write(&release, "").unwrap();
    };
    let (urls, options) = (to.urls(), [&["--yes"], options].concat());
    tokio::join!(reshard(&paused, &urls, &options), meanwhile).0
}

async fn kill_at_each(steps: &[&str], options: &[&str]) {
    let server = server();
    let (old, new) = (databases(&server, 2).await, databases(&server, 2).await);
    let config = Config::new(&old);
    let routers = [Router::start(config.clone()).await, Router::start(config.clone()).await];
    bank::open(&routers[0]).await;
    let load = Load::start(&[&routers[0], &routers[1]]).await;
    for step in steps {
        kill_at(step, &config, &new, options).await;
        load.goes_on().await;
        let slots = "SELECT slot_name FROM pg_replication_slots";
        eventually("no slot outlives the command", async || old.on_each(slots).await.concat().is_empty()).await;
    }
    reshard(&config, &new.urls(), &[&["--yes"], options].concat()).await.success();
    load.audit(&routers[0]).await;
    assert_no_leftovers(&old).await;
    assert_no_leftovers(&new).await;
}

#[tokio::test]
async fn killed_at_any_step_before_the_hold_the_same_command_finishes() {
    kill_at_each(&BEFORE_THE_HOLD, &[]).await;
}

#[tokio::test]
async fn killed_at_any_step_of_the_cutover_the_same_command_finishes() {
    kill_at_each(&UNDER_THE_HOLD, &[]).await;
}

#[tokio::test]
async fn a_split_that_is_killed_leaves_no_sequence_to_repeat_itself() {
    kill_at_each(&["sequences", "sequences", "published"], &["--replace", "1"]).await;
}

#[tokio::test]
async fn abort_undoes_an_interrupted_reshard_but_not_a_published_one() {
    let server = server();
    let (old, new, other) = (databases(&server, 2).await, databases(&server, 3).await, databases(&server, 1).await);
    let mut router = Router::start(Config::new(&old)).await;
    let config = router.config();
    bank::open(&router).await;
    router.kill();
    kill_at("applied", &config, &new, &[]).await;
    assert_says(&reshard(&config, &other.urls(), &["--yes"]).await.failure(), "a reshard to other databases");
    assert_says(&config.clone().shards(&new.urls()).run(&["serve"]).await.failure(), "has not finished");
    // With no router to put the old shards back in service, the command does so itself.
    kill_at("retired", &config, &new, &[]).await;
    // A router that starts now finds the old shards retired, and nobody at work.
    router.restart().await;
    assert_says(&config.run(&["status"]).await.stdout, "interrupted");

    assert_says(&config.run(&["reshard", "--abort"]).await.success(), "undone");
    assert_no_leftovers(&old).await;
    assert_empty(&new).await;
    router.connect().await.run("CREATE TABLE allowed_again (n int)").await;

    kill_at("published", &config, &new, &[]).await;
    assert_says(&config.run(&["reshard", "--abort"]).await.failure(), "cannot be undone");
    Load::start(&[&router]).await.audit(&router).await;
}

#[tokio::test]
async fn a_crash_of_a_source_or_a_target_loses_nothing() {
    let (sources, targets) = (server(), server());
    let (old, new) = (databases(&sources, 2).await, databases(&targets, 3).await);
    let mut router = Router::start(Config::new(&old)).await;
    let config = router.config();
    bank::open(&router).await;
    router.connect().await.run("UPDATE accounts SET balance = 1").await;
    for (step, victim) in [("copying", &targets), ("caught_up", &sources), ("evicted", &targets), ("applied", &sources)]
    {
        pause_at(step, &config, &new, &[], async { victim.crash() }).await.failure();
        victim.start();
    }
    reshard(&config, &new.urls(), &["--yes"]).await.success();
    router.restart().await;
    assert_eq!(router.connect().await.value("SELECT count(*), sum(balance) FROM accounts").await, "200|200");
    assert_no_leftovers(&old).await;
}

#[tokio::test]
async fn a_commit_that_a_dead_router_left_in_doubt_reaches_the_new_shards() {
    let server = server();
    let (old, new) = (databases(&server, 2).await, databases(&server, 3).await);
    let config = Config::new(&old);
    bank::open(&Router::start(config.clone()).await).await;
    let in_doubt = async {
        let mut router = Router::start(config.clone().env("SHARDWIRE_FAIL_POINTS", "commit.decided=exit")).await;
        let (first, second) = (old.key_on(0), old.key_on(1));
        let both = format!(
            "BEGIN; INSERT INTO accounts VALUES ('{first}', 5); INSERT INTO accounts VALUES ('{second}', 7); COMMIT"
        );
        assert!(router.connect().await.try_rows(&both).await.is_err());
        router.exited().await;
        assert_eq!(old.connect(0).await.value("SELECT count(*) FROM pg_prepared_xacts").await, "1");
    };
    pause_at("compared", &config, &new, &[], in_doubt).await.success();
    assert_eq!(Router::start(config).await.connect().await.value("SELECT sum(balance) FROM accounts").await, "12");
}

#[tokio::test]
async fn a_copy_or_a_schema_that_differs_is_not_cut_over_to() {
    let server = server();
    let (old, new) = (databases(&server, 2).await, databases(&server, 2).await);
    let router = Router::start(Config::new(&old)).await;
    bank::open(&router).await;
    let tamper = async { new.connect(1).await.run("UPDATE accounts SET balance = 1").await };
    let output = pause_at("caught_up", &router.config(), &new, &[], tamper).await.failure();
    assert_says(&output, "the copy of \"public.accounts\" differs");

    let migrate = async { old.connect(0).await.run("CREATE TABLE behind_our_back AS SELECT 1").await };
    let output = pause_at("compared", &router.config(), &new, &[], migrate).await.failure();
    assert_says(&output, "its schema was changed during the reshard");
    assert_no_leftovers(&old).await;
    assert_empty(&new).await;
}

#[tokio::test]
async fn a_reshard_that_holds_too_much_wal_gives_up() {
    let server = server();
    let (old, new) = (databases(&server, 1).await, databases(&server, 2).await);
    let router = Router::start(Config::new(&old)).await;
    let flood = async {
        let direct = old.connect(0).await;
        direct.run("SELECT pg_logical_emit_message(true, 'flood', repeat('x', 30000000))").await;
        eventually("it gives up", async || direct.rows("SELECT 1 FROM shardwire.reshard").await.is_empty()).await;
    };
    let output = pause_at("copied", &router.config(), &new, &["--max-wal-mb", "20"], flood).await.failure();
    assert_says(&output, "Raise --max-wal-mb");
    assert_no_leftovers(&old).await;
}

#[tokio::test]
async fn what_decoding_cannot_see_is_not_left_behind() {
    let server = server();
    let (old, new) = (databases(&server, 1).await, databases(&server, 2).await);
    let (config, direct) = (Config::new(&old), old.connect(0).await);
    direct.run("CREATE TABLE notes (shard_key varchar PRIMARY KEY, n int); INSERT INTO notes VALUES ('k', 1)").await;
    direct.run("CREATE FUNCTION one() RETURNS int RETURN 1").await;
    for (change, complaint) in [
        ("CREATE OR REPLACE FUNCTION one() RETURNS int RETURN 2", "function public.one() is new or altered"),
        ("GRANT SELECT ON notes TO PUBLIC", "table public.notes is new or altered"),
        ("DROP FUNCTION one", "Something was dropped"),
        ("ALTER TABLE notes ALTER n TYPE int USING n + 1", "its schema was changed"),
        ("DROP TABLE notes; CREATE TABLE notes (shard_key varchar PRIMARY KEY, n int)", "its schema was changed"),
        ("SELECT lo_from_bytea(0, 'precious')", "large objects"),
    ] {
        let output = pause_at("compared", &config, &new, &[], async { direct.run(change).await }).await.failure();
        assert_says(&output, complaint);
    }
}

#[tokio::test]
async fn a_second_run_makes_again_what_belongs_to_no_schema() {
    let server = server();
    let (old, new) = (databases(&server, 1).await, databases(&server, 2).await);
    let extension = "CREATE SCHEMA addons; CREATE EXTENSION citext SCHEMA addons";
    old.on_each(&format!("{extension}; CREATE CAST (point AS json) WITH INOUT; CREATE FOREIGN DATA WRAPPER far")).await;
    new.connect(1).await.run(extension).await;
    let config = Config::new(&old);
    kill_at("copied", &config, &new, &[]).await;
    config.run(&["reshard", "--abort"]).await.success();
    assert_eq!(new.on_each("SELECT count(*) FROM pg_extension WHERE extname = 'citext'").await, [["0"], ["1"]]);
    reshard(&config, &new.urls(), &["--yes"]).await.success();
}

#[tokio::test]
async fn a_cutover_that_is_given_up_costs_no_notification_and_no_refresh() {
    let server = server();
    let (old, new) = (databases(&server, 1).await, databases(&server, 2).await);
    let router = Router::start(Config::new(&old)).await;
    let (listener, direct) = (router.connect().await, old.connect(0).await);
    direct.run("CREATE TABLE notes (n int); CREATE MATERIALIZED VIEW total AS SELECT count(*) FROM notes").await;
    listener.run("LISTEN news").await;
    let ear = "SELECT pid FROM pg_stat_activity WHERE query LIKE 'LISTEN \"news%' AND datname = current_database()";
    let before = direct.value(ear).await;
    let meanwhile = async {
        let direct = old.connect(0).await;
        assert_eq!(direct.value(ear).await, before);
        direct.run("INSERT INTO notes VALUES (1); REFRESH MATERIALIZED VIEW total").await;
    };
    let finished = pause_at("evicted", &router.config(), &new, &[], meanwhile).await;
    assert_says(&finished.stderr, "tried again");
    finished.success();
    assert_eq!(listener.value("TABLE total").await, "1");
}

#[tokio::test]
async fn changes_to_a_table_without_a_key_do_not_each_read_all_of_it() {
    let server = server();
    let (old, new) = (databases(&server, 1).await, databases(&server, 1).await);
    let direct = old.connect(0).await;
    direct.run("CREATE TABLE heap AS SELECT 'k' AS shard_key, n, NULL::date FROM generate_series(1, 2000) n").await;
    pause_at("indexed", &Config::new(&old), &new, &[], direct.run("UPDATE heap SET n = -n")).await.success();
    let target = new.connect(0).await;
    let read = "SELECT seq_tup_read < 100000 FROM pg_stat_user_tables WHERE relname = 'heap' AND n_tup_upd = 2000";
    eventually("the statistics are in", async || !target.rows(read).await.is_empty()).await;
    assert_eq!(target.value(read).await, "t");
    assert_eq!(target.rows("SELECT indexname FROM pg_indexes WHERE tablename = 'heap'").await, [""; 0]);
}

#[tokio::test]
async fn a_table_may_be_emptied_at_any_step() {
    let server = server();
    let mut old = databases(&server, 1).await;
    let router = Router::start(Config::new(&old)).await;
    let client = router.connect().await;
    client.run("CREATE TABLE jobs (shard_key varchar PRIMARY KEY, n int); INSERT INTO jobs VALUES ('a', 0)").await;
    let refill = "UPDATE jobs SET n = n + 1; TRUNCATE jobs; INSERT INTO jobs SELECT n, n FROM generate_series(1, 20) n";
    // At `copying` the table has been read, so its lock must be gone.
    for step in ["slots", "copying", "comparing", "routers_ready"] {
        let new = databases(&server, 2).await;
        let rekey = if old.shard_count() == 1 { "UPDATE jobs SET shard_key = 'b'" } else { "" };
        pause_at(step, &Config::new(&old), &new, &[], client.run(&format!("{rekey}; {refill}"))).await.success();
        assert_eq!(client.value("SELECT count(*), sum(n) FROM jobs").await, "20|210", "{step}");
        old = new;
    }
}

#[tokio::test]
async fn truncate_and_upkeep_just_before_the_cutover_do_not_put_it_off() {
    let server = server();
    let (old, new) = (databases(&server, 1).await, databases(&server, 2).await);
    let direct = old.connect(0).await;
    direct.run("CREATE TABLE jobs (shard_key text PRIMARY KEY, n serial); INSERT INTO jobs VALUES ('a')").await;
    let upkeep = async {
        for sql in [
            "TRUNCATE jobs",
            "VACUUM FULL ANALYZE jobs",
            "REINDEX TABLE CONCURRENTLY jobs",
            "CREATE TEMP TABLE t (n serial)",
        ] {
            direct.run(sql).await;
        }
    };
    let finished = pause_at("held", &Config::new(&old), &new, &[], upkeep).await;
    assert!(!finished.stderr.contains("tried again"), "{}", finished.stderr);
    finished.success();
    assert_eq!(new.on_each("SELECT count(*) FROM jobs").await, [["0"], ["0"]]);
}

#[tokio::test]
async fn only_the_sequences_that_moved_are_left_for_the_pause() {
    let server = server();
    let (old, new) = (databases(&server, 1).await, databases(&server, 2).await);
    let (direct, target) = (old.connect(0).await, new.connect(0).await);
    direct.run("CREATE TABLE notes (shard_key text, busy serial, quiet serial)").await;
    let (files, mut before) =
        ("SELECT relfilenode FROM pg_class WHERE relkind = 'S' AND relname ~ 'notes' ORDER BY relname", Vec::new());
    let draw = async {
        before = target.rows(files).await;
        direct.run("SELECT setval('notes_busy_seq', 100)").await;
    };
    pause_at("held", &Config::new(&old), &new, &[], draw).await.success();
    let after = target.rows(files).await;
    assert_eq!([before[0] == after[0], before[1] == after[1]], [false, true]);
    assert_eq!(
        new.on_each("SELECT nextval('notes_busy_seq'), nextval('notes_quiet_seq')").await,
        [["101|1"], ["102|2"]]
    );
}

#[tokio::test]
async fn a_second_run_grants_no_more_than_the_source_does() {
    let server = server();
    let (old, new) = (databases(&server, 1).await, databases(&server, 2).await);
    let schema = "CREATE ROLE alice; CREATE TABLE secrets (n serial); CREATE FUNCTION f() RETURNS int RETURN 1;
        ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT SELECT ON TABLES TO alice;
        ALTER DEFAULT PRIVILEGES GRANT USAGE ON SEQUENCES TO alice;
        ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC";
    old.on_each(schema).await;
    let config = Config::new(&old);
    kill_at("copied", &config, &new, &[]).await;
    reshard(&config, &new.urls(), &["--yes"]).await.success();
    let rights =
        "SELECT has_table_privilege('alice', 'secrets', 'SELECT'), has_function_privilege('alice', 'f()', 'EXECUTE'),
        has_sequence_privilege('alice', 'secrets_n_seq', 'USAGE'), (SELECT count(*) FROM pg_default_acl)";
    assert_eq!(new.on_each(rights).await, [["f|t|f|3"]; 2]);
}
