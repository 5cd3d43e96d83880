//! `shardwire rebalance` and `shardwire move`, between shards that stay in service.

use std::cell::Cell;
use std::time::Duration;

use super::bank::{self, Load};
use super::{assert_empty, assert_says, databases, server};
use crate::support::{Cluster, Config, Finished, Router, Sql, eventually, program};

const REFERENCE: &str = r#"reference_tables = ["plans"]"#;
const LEFTOVERS: &str = "SELECT tgname::text FROM pg_trigger WHERE tgname ~ '_moves$'
    UNION ALL SELECT job::text FROM shardwire.reshard UNION ALL SELECT state FROM shardwire.cluster WHERE state <> 'ready'";

async fn run(config: &Config, arguments: &[&str]) -> Finished {
    config.run(&[arguments, &["--yes", "--pg-dump", program("pg_dump").unwrap().to_str().unwrap()]].concat()).await
}

async fn kill_at(step: &str, config: &Config, arguments: &[&str]) {
    let killed = run(&config.clone().env("SHARDWIRE_FAIL_POINTS", &format!("rebalance.{step}=exit")), arguments).await;
    assert_eq!(killed.code, Some(137), "at {step}: {killed:?}");
}

/// Does `work` while the command waits at this step for the first time.
async fn pause_at(step: &str, config: &Config, arguments: &[&str], work: impl Future<Output = ()>) -> Finished {
    let folder = tempfile::tempdir().unwrap();
    let release = folder.path().join("go");
    let paused = config.clone().env("SHARDWIRE_FAIL_POINTS", &format!("rebalance.{step}=wait:{}", release.display()));
    let meanwhile = async {
        eventually("the step is reached", async || release.with_extension("reached").exists()).await;
        work.await;
        std::fs::write(&release, "").unwrap();
    };
    tokio::join!(run(&paused, arguments), meanwhile).0
}

fn move_key<'a>(key: &'a str, to: &'a str) -> [&'a str; 7] {
    ["move", "--colo", "shard_key", "--key", key, "--to", to]
}

async fn counts(cluster: &Cluster, from: &str) -> Vec<usize> {
    cluster.on_each(&format!("SELECT count(*) FROM {from}")).await.concat().iter().map(|n| n.parse().unwrap()).collect()
}

#[tokio::test]
async fn a_shard_is_added_and_another_drained_through_kills_beside_transfers_and_sums() {
    let server = server();
    let (old, new) = (databases(&server, 3).await, databases(&server, 1).await);
    let config = Config::new(&old).database(REFERENCE);
    let routers = [Router::start(config.clone()).await, Router::start(config.clone()).await];
    bank::open(&routers[0]).await;
    let pinned = routers[0].connect().await;
    let tables = "CREATE TABLE plans (id int PRIMARY KEY); INSERT INTO plans VALUES (1), (2);
        CREATE TABLE notes (shard_key varchar, plan int REFERENCES plans, n int, twice int GENERATED ALWAYS AS (n * 2) STORED);
        CREATE INDEX notes_n ON notes (n DESC); INSERT INTO notes SELECT E'n\\t' || nullif(n, 1), 1, n FROM generate_series(1, 8000) n";
    pinned.run(tables).await;
    pinned.run("CREATE TEMP TABLE mine AS SELECT 7 AS n").await;
    let (load, is_done) = (Load::start(&[&routers[0], &routers[1]]).await, Cell::new(false));
    let sums = async |router: &Router, begin: &str| {
        let client = router.connect().await;
        let sum = format!("{begin} SELECT count(*), sum(balance), (SELECT count(*) FROM notes) FROM accounts");
        while !is_done.get() {
            assert_eq!(client.value(&sum).await, "200|0|8000");
            if !begin.is_empty() {
                client.run("COMMIT").await;
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    let commands = async {
        let add = ["rebalance", "--add", &new.url(0)];
        for step in ["schema", "sequences", "published", "scanned", "held", "prepared", "decided", "committed"] {
            kill_at(step, &config, &add).await;
        }
        // A rewrite gives the rows new places, and fires no trigger.
        let changes = async { _ = old.on_each("CLUSTER notes USING notes_n").await };
        let before = new.on_each("SELECT n, xmin FROM notes").await.concat();
        assert!(!before.is_empty());
        assert_says(&pause_at("scanned", &config, &add, changes).await.success(), "from shard 2 to shard 3");
        let after = new.on_each("SELECT n, xmin FROM notes").await.concat();
        assert!(before.iter().all(|row| after.contains(row)), "a row was copied again");
        assert!((1850..2150).contains(&after.len()), "{} rows have moved", after.len());
        assert_eq!(counts(&old, "notes").await.iter().sum::<usize>(), 8000 - after.len());

        let drain = ["rebalance", "--drain", "1"];
        kill_at("published", &config, &drain).await;
        // The new shard has position 1 by now, and must not be drained in its turn.
        let report = run(&config, &drain).await.success();
        assert_says(&report, "Nothing has to move");
        assert!(report.contains(new.name(0)) && !report.contains(&format!("{}\"", old.name(1))), "{report}");
        is_done.set(true);
    };
    tokio::join!(commands, sums(&routers[0], ""), sums(&routers[1], "BEGIN ISOLATION LEVEL REPEATABLE READ;"));
    load.audit(&routers[1]).await;
    assert_eq!(pinned.value("SELECT n FROM mine").await, "7");
    assert_eq!(counts(&old, "notes").await[1], 0);
    assert_eq!([old.on_each(LEFTOVERS).await.concat(), new.on_each(LEFTOVERS).await.concat()].concat(), [""; 0]);
    let restarted = Router::start(config.shards(&[old.url(0), new.url(0), old.url(2)])).await;
    assert_eq!(restarted.connect().await.value("SELECT sum(twice) FROM notes").await, "64008000");
}

#[tokio::test]
async fn a_hot_key_gets_a_shard_of_its_own_and_comes_back_with_its_keys_intact() {
    let server = server();
    let (old, new) = (databases(&server, 2).await, databases(&server, 1).await);
    let config = Config::new(&old).database(REFERENCE);
    let router = Router::start(config.clone()).await;
    let (client, waiter) = (router.connect().await, router.connect().await);
    let mut keys = old.keys_on(1);
    let (hot, neighbour, other) = (keys.next().unwrap(), keys.next().unwrap(), old.key_on(0));
    let schema = "CREATE TABLE plans (id int PRIMARY KEY); CREATE TABLE audit (shard_key varchar, what text);
        CREATE TABLE boards (shard_key varchar, id serial PRIMARY KEY, slug text UNIQUE DEFERRABLE INITIALLY DEFERRED, n int);
        CREATE TABLE cards (shard_key varchar, board int REFERENCES boards ON DELETE CASCADE);
        CREATE FUNCTION log() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN INSERT INTO audit VALUES (OLD.shard_key, TG_OP); RETURN NULL; END $$;
        CREATE TRIGGER log AFTER DELETE ON boards FOR EACH ROW EXECUTE FUNCTION log()";
    client.run(schema).await;
    for (key, rows) in [(&hot, 1100), (&neighbour, 200), (&other, 100)] {
        client.run(&format!("INSERT INTO boards (shard_key, slug, n) SELECT '{key}', '{key}-' || n, 0 FROM generate_series(1, {rows}) n")).await;
    }
    let board = client.value(&format!("SELECT id FROM boards WHERE slug = '{hot}-1'")).await;
    client.run(&format!("INSERT INTO cards VALUES ('{hot}', {board}), ('{other}', {board})")).await;
    old.on_each("SET default_statistics_target = 100; ANALYZE boards").await;
    assert_says(&config.run(&["status"]).await.success(), &format!("--colo shard_key --key {hot} --to URL"));

    let url = new.url(0);
    // The new shard gets a reference table's rows as they are when it joins.
    let late = async { client.run("INSERT INTO plans VALUES (1)").await };
    let spare = old.keys_on(0).nth(1).unwrap();
    pause_at("schema", &config, &move_key(&spare, &url), late).await.success();
    // Rows that change after the scan move as they are then.
    let late = async {
        client.run(&format!("UPDATE boards SET n = 1 WHERE shard_key = '{hot}' AND id % 3 = 0")).await;
        client.run(&format!("DELETE FROM boards WHERE slug = '{hot}-2'")).await;
        client.run(&format!("UPDATE boards SET shard_key = '{hot}' WHERE slug = '{neighbour}-1'")).await;
    };
    let moved = pause_at("ready", &config, &move_key(&hot, &url), late).await.success();
    assert_says(&moved, &format!("from shard 1 to shard 2: colo \"shard_key\", key \"{hot}\""));
    assert_eq!([counts(&old, "boards").await, counts(&new, "boards").await].concat(), [100, 199, 1100]);
    assert_eq!(client.value("SELECT count(*) FROM audit").await, "1");
    assert_eq!(
        client.code(&format!("INSERT INTO boards (shard_key, slug) VALUES ('{other}', '{hot}-3')")).await,
        "23505"
    );
    assert_eq!(
        client.value(&format!("SELECT count(*), min(shard_key) FROM boards WHERE id = {board}")).await,
        format!("1|{hot}")
    );
    client.run(&format!("INSERT INTO boards (shard_key) VALUES ('{hot}'), ('{other}'), ('{neighbour}')")).await;
    client.run("CREATE UNIQUE INDEX ON boards (lower(slug))").await;
    config.run(&["verify"]).await.success();

    // While the key is held, its neighbour is served and its own writer waits.
    let write = format!("INSERT INTO audit VALUES ('{hot}', 'waited')");
    let (is_held, is_written) = (Cell::new(false), Cell::new(false));
    let others = async {
        is_held.set(true);
        client.run(&format!("INSERT INTO audit VALUES ('{neighbour}', 'served')")).await;
        // The key is large, so lone reads go on while it is copied.
        assert_eq!(client.value("SELECT count(*) FROM boards").await, "1402");
        assert!(!is_written.get());
    };
    let writer = async {
        eventually("the key is held", async || is_held.get()).await;
        waiter.run(&write).await;
        is_written.set(true);
    };
    let back = move_key(&hot, "1");
    tokio::join!(pause_at("copied", &config, &back, others), writer).0.success();
    assert_eq!([counts(&old, "audit").await, counts(&new, "audit").await].concat(), [0, 3, 0]);
    let status = config.run(&["status"]).await.success();
    assert!(
        status.contains(&format!("{spare}\" is placed on shard 2")) && !status.contains(&format!("{hot}\" is placed"))
    );
    client.run(&format!("DELETE FROM boards WHERE id = {board}")).await;
    assert_eq!(client.value("SELECT count(*) FROM cards").await, "0");

    assert_says(&run(&config, &["rebalance", "--drain", "2"]).await.success(), "DROP DATABASE");
    assert_says(&run(&config, &["rebalance"]).await.success(), "from shard 1 to shard 0");
    assert_eq!(counts(&old, "boards").await, [301, 1100]);
    config.run(&["verify"]).await.success();
}

#[tokio::test]
async fn a_frozen_router_cannot_write_to_the_former_owner() {
    let server = server();
    let cluster = databases(&server, 2).await;
    let config = Config::new(&cluster);
    let (frozen, live) = (Router::start(config.clone()).await, Router::start(config.clone()).await);
    let (stale, locker, key) = (frozen.connect().await, live.connect().await, cluster.key_on(0));
    let insert = format!("INSERT INTO notes VALUES ('{key}')");
    stale.run(&format!("CREATE TABLE notes (shard_key varchar); {insert}")).await;
    locker.run("SELECT pg_advisory_lock(1)").await;
    // This transaction keeps its map whenever its router learns of the new one.
    stale.run("BEGIN; SELECT 1").await;
    frozen.signal(libc::SIGSTOP);
    run(&config, &move_key(&key, "1")).await.success();
    frozen.signal(libc::SIGCONT);
    assert!(stale.try_rows(&insert).await.is_err());
    eventually("the router catches up", async || frozen.connect().await.try_rows(&insert).await.is_ok()).await;
    assert_eq!(counts(&cluster, "notes").await, [0, 2]);
    assert_eq!(locker.value("SELECT pg_advisory_unlock(1)").await, "t");
}

#[tokio::test]
async fn a_bad_request_or_a_full_disk_leaves_the_cluster_as_it_was() {
    let server = server();
    let (old, new) = (databases(&server, 2).await, databases(&server, 1).await);
    let config = Config::new(&old);
    let router = Router::start(config.clone()).await;
    bank::open(&router).await;
    let client = router.connect().await;
    let (url, before) = (new.url(0), counts(&old, "accounts").await);
    let missing = format!("{url}_missing");
    for (arguments, expected) in [
        (&["rebalance", "--add", &url, "--drain", "1"][..], "cannot be used with"),
        (&["rebalance", "--drain", "2"], "there is no shard 2"),
        (&["rebalance", "--add", &missing], "cannot connect to shard 2"),
        (&["move", "--colo", "nope", "--key", "a", "--to", "1"], "there is no colo"),
        (&move_key("a", "-"), "--to number 1"),
    ] {
        assert_says(&run(&config, arguments).await.failure(), expected);
    }
    assert_says(&run(&config, &["rebalance", "--add", &url, "--dry-run"]).await.success(), "from shard 0 to shard 2");
    assert_empty(&new).await;

    let fill_disk = async {
        let full = "CREATE FUNCTION public.has_room() RETURNS bool LANGUAGE plpgsql AS
                    $$ BEGIN RAISE disk_full USING MESSAGE = 'No space left on device'; END $$;
                    ALTER TABLE accounts ADD CHECK (public.has_room()) NOT VALID";
        new.on_each(full).await;
    };
    let failure = pause_at("schema", &config, &["rebalance", "--add", &url], fill_disk).await.failure();
    assert_says(&failure, "No space left on device");
    assert_says(&failure, "the cluster is as it was");
    assert_eq!(counts(&old, "accounts").await, before);
    assert_empty(&new).await;
    client.run("CREATE TABLE later (shard_key varchar)").await;
    config.run(&["verify"]).await.success();
}
