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
async fn pause_at(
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
