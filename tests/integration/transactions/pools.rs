//! Waits for pooled connections: they never close a cycle, and connections that do no work starve nobody.

use futures_util::future::join_all;
use tokio::process::Command;

use super::Bank;
use crate::support::{
    Cluster, Config, Postgres, Router, Sql, Wire, connect, eventually, frame, patiently, program, try_connect,
};

/// A wait for the pool outlasts any test, so a test that ends has not been rescued by a timeout.
async fn bank(cluster: Cluster, pool: &str) -> Bank {
    let config = Config::new(&cluster).server("pool_timeout_ms = 600000").database(pool);
    Bank::open(cluster, config, 2).await
}

async fn sent(router: &Router, sql: &str) -> Wire {
    let mut wire = router.wire().await;
    wire.send(&[frame::query(sql)]).await;
    wire
}

async fn codes(wires: &mut [Wire]) -> Vec<String> {
    join_all(wires.iter_mut().map(async |wire| frame::error_code(&wire.until("Z").await).unwrap_or("ok".into()))).await
}

#[tokio::test]
async fn a_hundred_clients_write_random_keys_through_two_routers_with_pools_of_one() {
    let bank = bank(Cluster::new(3).await, "pool_size = 1").await;
    let second = Router::start(bank.router.config()).await;
    let script = tempfile::NamedTempFile::new().unwrap();
    let insert = "\\set key random(1, 1000)\nINSERT INTO ledger VALUES (':key', :client_id, 1);\n";
    std::fs::write(script.path(), format!("BEGIN;\n{}COMMIT;\n", insert.repeat(3))).unwrap();
    let runs = [&bank.router, &second].map(async |router| {
        let mut pgbench = Command::new(program("pgbench").unwrap());
        pgbench.args(["-n", "-c", "50", "-t", "3", "-f"]).arg(script.path()).arg(router.url()).kill_on_drop(true);
        let output = patiently("pgbench", pgbench.output()).await.unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    });
    join_all(runs).await;
    assert_eq!(bank.connect().await.value("SELECT count(*) FROM ledger").await, "900");
}

#[tokio::test]
async fn clients_that_wait_for_a_lock_or_do_not_read_starve_nobody() {
    let bank = bank(Cluster::new(3).await, "pool_size = 2").await;
    let (holder, bystander) = (bank.connect().await, bank.connect().await);
    let read = |shard: usize| format!("SELECT balance FROM accounts WHERE shard_key = '{}'", bank.accounts[shard]);
    holder.run("SELECT pg_advisory_lock(1)").await;
    // Each holds a connection to shard 1 too, where it waits for nothing.
    let waits = format!("BEGIN; {}; SELECT pg_advisory_xact_lock(1); COMMIT", read(1));
    let mut waiters = join_all((0..12).map(|_| sent(&bank.router, &waits))).await;
    bank.wait_until_blocked(12).await;
    let flood = format!("SELECT repeat('x', 10000), generate_series(1, 100000) FROM ({}) one", read(2));
    let mut sleepers = join_all((0..5).map(|_| sent(&bank.router, &flood))).await;
    for sleeper in &mut sleepers {
        assert_eq!(frame::tags(&sleeper.until("D").await), "TD");
    }
    let mut pinned = Vec::new();
    for number in 10..16 {
        pinned.push(bank.connect().await);
        pinned[number - 10].run(&format!("SELECT pg_advisory_lock({number})")).await;
    }
    assert_eq!(bystander.value("SELECT sum(balance) FROM accounts").await, "600");
    let flooding =
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'ClientWrite'";
    assert_eq!(bank.cluster.connect(2).await.value(flooding).await, "5");
    holder.run("SELECT pg_advisory_unlock(1)").await;
    assert_eq!(codes(&mut waiters).await, ["ok"; 12]);
}

#[tokio::test]
async fn a_transaction_that_all_connections_wait_for_gets_one_more() {
    let bank = bank(Cluster::new(3).await, "pool_size = 10\npool_overflow = 0").await;
    let entry = |shard: usize| format!("INSERT INTO ledger VALUES ('{}', 1, 1)", bank.accounts[shard]);
    let (holder, mut waiters) = (bank.connect().await, join_all((0..20).map(|_| bank.router.wire())).await);
    // Ten fill the pool of shard 1, and ten that begin on shard 0 take its reserve.
    for (number, waiter) in waiters.iter_mut().enumerate() {
        waiter.query(&format!("BEGIN; {}; {}", entry(1 - number / 10), entry(1))).await;
    }
    holder.run(&format!("BEGIN; {}; {}", bank.credit(2, 1), bank.credit(0, 1))).await;
    for (number, waiter) in waiters.iter_mut().enumerate() {
        waiter.send(&[frame::query(&format!("{}; COMMIT", bank.credit(2 - number / 10 * 2, 1)))]).await;
    }
    bank.wait_until_blocked(20).await;
    holder.run(&format!("{}; COMMIT", bank.credit(1, 1))).await;
    assert_eq!(codes(&mut waiters).await, ["ok"; 20]);
    assert_eq!(bank.balances().await, [111, 101, 111]);
}

#[tokio::test]
async fn a_full_shard_makes_clients_queue_and_fails_only_a_deadlock() {
    let server = |limit| Postgres::new(&["max_prepared_transactions = 30", limit]);
    let (roomy, small) = (server("max_connections = 100"), server("max_connections = 12"));
    let bank = bank(Cluster::on(&[&roomy, &small]).await, "pool_size = 30").await;
    let entry = format!("INSERT INTO ledger VALUES ('{}', 1, 1)", bank.accounts[1]);
    let slow = format!("BEGIN; {entry}; SELECT pg_sleep(0.1); COMMIT");
    let mut clients = join_all((0..20).map(|_| bank.router.wire())).await;
    let holder = bank.connect().await;
    for client in &mut clients {
        client.send(&[frame::query(&slow)]).await;
    }
    assert_eq!(codes(&mut clients).await, ["ok"; 20]);

    holder.run(&format!("BEGIN; {}", bank.credit(0, 1))).await;
    for client in &mut clients {
        client.send(&[frame::query(&format!("BEGIN; {entry}; {}; COMMIT", bank.credit(0, 1)))]).await;
    }
    let (admin, home) =
        (connect(&bank.router.url_as("postgres", "secret", "shardwire")).await, bank.cluster.connect(0).await);
    eventually("all wait for the holder, or for the full shard", async || {
        let queued = admin.rows("SHOW CLIENTS").await.iter().filter(|client| client.contains("|waiting|")).count();
        let blocked = home.rows("SELECT FROM pg_locks WHERE NOT granted").await.len();
        blocked > 0 && queued + blocked == 20 && try_connect(&bank.cluster.url(1)).await.is_err()
    })
    .await;
    let error = holder.error(&entry).await;
    assert_eq!(error.code().code(), "53300");
    assert!(error.hint().unwrap().contains("max_connections"), "{error:?}");
    assert_eq!(codes(&mut clients).await, ["ok"; 20]);
}

#[tokio::test]
async fn connections_that_only_hold_a_snapshot_starve_nobody() {
    let bank = bank(Cluster::new(3).await, "pool_size = 1").await;
    let (idle, other) = (bank.connect().await, bank.connect().await);
    idle.run(&format!("BEGIN ISOLATION LEVEL REPEATABLE READ; {}", bank.balance(0))).await;
    other.run(&bank.credit(2, 1)).await;
    let id = idle.value("SELECT pg_export_snapshot()").await;
    other.run(&format!("BEGIN ISOLATION LEVEL REPEATABLE READ; SET TRANSACTION SNAPSHOT '{id}'")).await;
    assert_eq!(other.value("SELECT sum(balance) FROM accounts").await, "600");
}
