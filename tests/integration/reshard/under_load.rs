//! Growing, shrinking and splitting while two routers serve transfers.

use super::bank::{self, Load};
use super::{assert_no_leftovers, assert_says, databases, reshard, server};
use crate::support::{Config, Router, Sql, eventually, frame};

async fn reshard_under_load(from: usize, to: usize, replace: Option<usize>) {
    let server = server();
    let (old, new) = (databases(&server, from).await, databases(&server, to).await);
    let config = Config::new(&old);
    let routers = [Router::start(config.clone()).await, Router::start(config.clone()).await];
    bank::open(&routers[0]).await;
    let load = Load::start(&[&routers[0], &routers[1]]).await;

    let position = replace.unwrap_or_default().to_string();
    let options = if replace.is_some() { &["--yes", "--replace", &position][..] } else { &["--yes"] };
    let report = reshard(&config, &new.urls(), options).await.success();
    load.audit(&routers[1]).await;
    assert_no_leftovers(&old).await;
    assert!(new.on_each("SELECT count(*) > 0 FROM ledger").await.concat().iter().all(|has_rows| has_rows == "t"));
    assert_says(&report, &format!("DROP DATABASE \"{}\"", old.name(replace.unwrap_or_default())));

    // The printed list works by itself, and the old one still leads to the new shards.
    let printed = report.lines().filter_map(|line| line.trim().strip_prefix('"')?.strip_suffix("\","));
    let printed: Vec<_> = printed.map(String::from).collect();
    assert_eq!(printed.len(), if replace.is_some() { from - 1 + to } else { to });
    let count = routers[0].connect().await.value("SELECT count(*) FROM ledger").await;
    for config in [config.clone().shards(&printed), config.clone()] {
        assert_eq!(Router::start(config).await.connect().await.value("SELECT count(*) FROM ledger").await, count);
    }
    assert_says(&reshard(&config, &new.urls(), options).await.success(), "Done: epoch 2");
    routers[0].connect().await.run("ALTER TABLE ledger ADD note text").await;
}

#[tokio::test]
async fn two_shards_become_three() {
    reshard_under_load(2, 3, None).await;
}

#[tokio::test]
async fn one_shard_becomes_four() {
    reshard_under_load(1, 4, None).await;
}

#[tokio::test]
async fn three_shards_become_two() {
    reshard_under_load(3, 2, None).await;
}

#[tokio::test]
async fn one_shard_of_three_is_split() {
    reshard_under_load(3, 2, Some(1)).await;
}

#[tokio::test]
async fn the_home_shard_is_split() {
    reshard_under_load(2, 2, Some(0)).await;
}

#[tokio::test]
async fn a_router_with_the_first_config_follows_two_reshards() {
    let server = server();
    let (first, second, third) =
        (databases(&server, 1).await, databases(&server, 2).await, databases(&server, 2).await);
    let mut router = Router::start(Config::new(&first)).await;
    bank::open(&router).await;
    reshard(&router.config(), &second.urls(), &["--yes"]).await.success();
    reshard(&router.config(), &third.urls(), &["--yes", "--replace", "0"]).await.success();
    router.restart().await;
    Load::start(&[&router]).await.audit(&router).await;
    assert_eq!(first.on_each("SELECT count(*) FROM ledger").await, [["0"]]);
    assert_eq!(second.connect(0).await.value("SELECT count(*) FROM ledger").await, "0");
}

#[tokio::test]
async fn listeners_keep_hearing_and_pinned_clients_are_closed() {
    let server = server();
    let (old, new) = (databases(&server, 2).await, databases(&server, 3).await);
    let router = Router::start(Config::new(&old)).await;
    let (client, mut connection) = tokio_postgres::connect(&router.url(), tokio_postgres::NoTls).await.unwrap();
    let (heard, mut hearing) = tokio::sync::mpsc::unbounded_channel();
    tokio::spawn(async move {
        while let Some(Ok(message)) = std::future::poll_fn(|cx| connection.poll_message(cx)).await {
            if let tokio_postgres::AsyncMessage::Notification(notification) = message {
                heard.send(notification.payload().to_owned()).unwrap();
            }
        }
    });
    client.run("LISTEN news").await;
    let pinned = router.connect().await;
    pinned.run("SELECT pg_advisory_lock(1)").await;

    reshard(&router.config(), &new.urls(), &["--yes"]).await.success();
    for shard in 0..3 {
        new.connect(shard).await.run(&format!("NOTIFY news, '{shard}'")).await;
        assert_eq!(crate::support::patiently("a notification", hearing.recv()).await.unwrap(), shard.to_string());
    }
    assert!(pinned.try_rows("SELECT 1").await.is_err());
}

#[tokio::test]
async fn statements_prepared_with_user_types_outlive_the_home_shard() {
    let server = server();
    let (old, new) = (databases(&server, 2).await, databases(&server, 3).await);
    let router = Router::start(Config::new(&old)).await;
    let mut wire = router.wire().await;
    wire.query("CREATE TYPE mood AS ENUM ('up', 'down'); CREATE TABLE days (shard_key text, mood mood)").await;
    let insert = frame::parse("insert", "INSERT INTO days VALUES ($1, $2) RETURNING mood", &[]);
    let list = frame::parse("list", "SELECT mood FROM days WHERE mood = $1", &[]);
    assert_eq!(frame::tags(&wire.exchange(&[insert, list, frame::sync()]).await), "11Z");
    let mut run = async |name, values: &[&str]| {
        let replies = wire.exchange(&[frame::bind("", name, values), frame::execute("", 0), frame::sync()]).await;
        assert_eq!(frame::error_code(&replies), None, "{replies:?}");
        frame::rows(&replies)
    };
    assert_eq!(run("insert", &["before", "up"]).await, ["up"]);

    reshard(&router.config(), &new.urls(), &["--yes"]).await.success();
    for shard in 0..3 {
        assert_eq!(run("insert", &[&new.key_on(shard), "up"]).await, ["up"]);
    }
    assert_eq!(run("list", &["up"]).await.len(), 4);
}

#[tokio::test]
async fn a_cached_oid_is_understood_after_the_home_shard_moves() {
    let server = server();
    let (old, new) = (databases(&server, 1).await, databases(&server, 2).await);
    let router = Router::start(Config::new(&old)).await;
    let mut wire = router.wire().await;
    wire.query("CREATE TYPE mood AS ENUM ('up', 'down'); CREATE TABLE days (shard_key text, mood mood)").await;
    let mood: u32 = frame::rows(&wire.query("SELECT 'mood'::regtype::oid").await)[0].parse().unwrap();

    reshard(&router.config(), &new.urls(), &["--yes"]).await.success();
    for (shard, name) in ["", "named"].into_iter().enumerate() {
        let parse = frame::parse(name, "INSERT INTO days VALUES ($1, $2) RETURNING mood", &[0, mood]);
        let bind = frame::bind("", name, &[&new.key_on(shard), "up"]);
        assert_eq!(frame::rows(&wire.exchange(&[parse, bind, frame::execute("", 0), frame::sync()]).await), ["up"]);
    }
    let empty_array = [0, 0, mood].map(u32::to_be_bytes).concat();
    let bind = frame::bind_with("", "", &[1], &[Some(&empty_array)], &[]);
    let parse = frame::parse("", "SELECT $1::mood[]", &[]);
    assert_eq!(frame::rows(&wire.exchange(&[parse, bind, frame::execute("", 0), frame::sync()]).await), ["{}"]);
}

#[tokio::test]
async fn a_client_whose_cached_oid_now_means_another_type_is_closed() {
    let (first, second) = (server(), server());
    let (old, new) = (databases(&first, 1).await, databases(&second, 1).await);
    let router = Router::start(Config::new(&old)).await;
    let mut wire = router.wire().await;
    // They are restored by name, which is the reverse order.
    let types: String = (100..200).rev().map(|n| format!("CREATE TYPE t{n} AS ENUM ();")).collect();
    old.connect(0).await.run(&types).await;
    let list = "SELECT oid, typname FROM pg_type WHERE typname ~ '^_?t[0-9]{3}$' ORDER BY 1";
    wire.query("SELECT NULL::t100; CREATE TABLE days (shard_key text)").await;
    let before = frame::rows(&wire.query(list).await);

    reshard(&router.config(), &new.urls(), &["--yes"]).await.success();
    let after = frame::rows(&wire.query(list).await);
    let oid = |row: &String| row.split('|').next().unwrap().parse::<u32>().unwrap();
    let reused = before.iter().find(|row| !after.contains(row) && after.iter().any(|other| oid(other) == oid(row)));
    let replies = wire.exchange(&[frame::parse("", "SELECT $1", &[oid(reused.unwrap())]), frame::sync()]).await;
    assert_eq!(frame::error_code(&replies).as_deref(), Some("57P01"));
}

#[tokio::test]
async fn a_long_transaction_delays_the_cutover_but_not_the_other_clients() {
    let server = server();
    let (old, new) = (databases(&server, 2).await, databases(&server, 3).await);
    let router = Router::start(Config::new(&old)).await;
    bank::open(&router).await;
    let (load, slow) = (Load::start(&[&router]).await, router.connect().await);
    slow.run("BEGIN; SELECT * FROM accounts WHERE shard_key = 'a1'").await;

    let (config, urls, home) = (router.config(), new.urls(), old.connect(0).await);
    let meanwhile = async {
        let holder_waits =
            "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND mode = 'ExclusiveLock' AND NOT granted";
        eventually("a cutover is tried", async || home.value(holder_waits).await == "1").await;
        eventually("it is given up", async || home.value(holder_waits).await == "0").await;
        load.goes_on().await;
        assert_eq!(router.connect().await.code("CREATE TABLE later (n int)").await, "0A000");
        assert_says(&config.run(&["status"]).await.stdout, "cutting over");
        assert_says(
            &reshard(&config, &urls, &["--yes"]).await.failure(),
            "another reshard of this database is running",
        );
        slow.run("COMMIT").await;
    };
    let (finished, ()) = tokio::join!(reshard(&config, &urls, &["--yes", "--max-pause-ms", "3000"]), meanwhile);
    assert_says(&finished.stderr, "a transaction stayed open");
    finished.success();
    load.audit(&router).await;
}

#[tokio::test]
async fn a_frozen_router_is_left_behind_and_cannot_write_to_a_retired_shard() {
    let server = server();
    let (old, new) = (databases(&server, 2).await, databases(&server, 3).await);
    let frozen = Router::start(Config::new(&old)).await;
    bank::open(&frozen).await;
    let (idle, mid_transaction) = (frozen.connect().await, frozen.connect().await);
    let deposit = "UPDATE accounts SET balance = balance + 1 WHERE shard_key = 'a1'";
    idle.run(deposit).await;
    mid_transaction.run("BEGIN; SELECT * FROM accounts WHERE shard_key = 'a1'").await;

    frozen.signal(libc::SIGSTOP);
    let finished = reshard(&frozen.config(), &new.urls(), &["--yes"]).await;
    frozen.signal(libc::SIGCONT);
    finished.success();
    assert!(mid_transaction.try_rows(deposit).await.is_err());
    eventually("the router follows the pointer", async || idle.try_rows(deposit).await.is_ok()).await;
    let balance = "SELECT balance FROM accounts WHERE shard_key = 'a1'";
    assert_eq!(old.on_each(balance).await.concat(), ["1"]);
    assert_eq!(new.on_each(balance).await.concat(), ["2"]);
}

#[tokio::test]
async fn the_open_writes_of_a_frozen_router_are_ended_and_nobody_elses() {
    let server = server();
    let (old, new) = (databases(&server, 2).await, databases(&server, 2).await);
    let (frozen, running) = (Router::start(Config::new(&old)).await, Router::start(Config::new(&old)).await);
    bank::open(&running).await;
    let deposit =
        |key: &str, amount| format!("UPDATE accounts SET balance = balance + {amount} WHERE shard_key = '{key}'");
    let (abandoned, slow, blocked) = (frozen.connect().await, running.connect().await, running.connect().await);
    slow.run(&format!("BEGIN; {}", deposit("a2", 1))).await;
    let entry = format!("INSERT INTO ledger VALUES ('{}')", old.key_on(1));
    abandoned.run(&format!("BEGIN; {}; {entry}", deposit("a1", 100))).await;

    frozen.signal(libc::SIGSTOP);
    let meanwhile = async {
        blocked.run(&deposit("a1", 10)).await;
        let stuck = "SELECT FROM pg_stat_activity WHERE state = 'idle in transaction' AND query ~ 'INTO ledger'";
        let direct = server.connect("postgres").await;
        eventually("both shards are free", async || direct.rows(stuck).await.is_empty()).await;
        slow.run("COMMIT").await;
    };
    let (config, urls) = (running.config(), new.urls());
    let (finished, ()) = tokio::join!(reshard(&config, &urls, &["--yes"]), meanwhile);
    frozen.signal(libc::SIGCONT);
    assert_says(&finished.stderr, "a silent router left open");
    finished.success();
    assert!(abandoned.try_rows("COMMIT").await.is_err());
    assert_eq!(slow.value("SELECT sum(balance), (SELECT count(*) FROM ledger) FROM accounts").await, "11|0");
}

#[tokio::test]
async fn a_table_lock_of_a_frozen_router_does_not_stall_the_checks() {
    let server = server();
    let (old, new) = (databases(&server, 1).await, databases(&server, 2).await);
    let frozen = Router::start(Config::new(&old)).await;
    bank::open(&frozen).await;
    let client = frozen.connect().await;
    client.run("BEGIN; TRUNCATE accounts").await;
    frozen.signal(libc::SIGSTOP);
    reshard(&frozen.config(), &new.urls(), &["--yes"]).await.success();
    assert_eq!(new.on_each("TABLE accounts").await.concat().len(), 200);
}
