//! Commits that are cancelled, that fail on a shard which only read, or that Postgres cannot prepare as they are.

use std::cell::Cell;

use super::{Bank, PAID, UNPAID};
use crate::support::{Cluster, Config, Postgres, Sql, eventually};

#[tokio::test]
async fn a_cancel_that_comes_too_late_does_not_turn_a_commit_into_an_error() {
    let server = Postgres::new(&["log_min_duration_statement = 0", "commit_siblings = 0"]);
    let cluster = Cluster::on(&[&server; 3]).await;
    let config = Config::new(&cluster);
    let bank = Bank::open(cluster, config, 1).await;
    let (client, admin) = (bank.connect().await, server.connect("postgres").await);
    for sql in ["ALTER SYSTEM SET fsync = on", "ALTER SYSTEM SET commit_delay = 100000", "SELECT pg_reload_conf()"] {
        admin.run(sql).await;
    }
    for (sql, slow_statement, change) in [
        (bank.credit(0, 1), "UPDATE accounts%", [1, 0, 0]),
        (format!("BEGIN; {}; COMMIT", bank.credit(0, 1)), "COMMIT", [1, 0, 0]),
        (bank.payout(), "PREPARE TRANSACTION%", [-20, 10, 10]),
        (bank.payout(), "COMMIT", [-20, 10, 10]),
        (bank.payout(), "COMMIT PREPARED%", [-20, 10, 10]),
    ] {
        let cancel = format!(
            "SELECT pg_cancel_backend(pid) FROM pg_stat_activity \
             WHERE state = 'active' AND query LIKE '{slow_statement}' AND clock_timestamp() - query_start > '20 ms'"
        );
        eventually("a cancel comes too late", async || {
            let (before, is_over) = (bank.balances().await, Cell::new(false));
            let commit = async { (client.try_rows(&sql).await.is_ok(), is_over.set(true)).0 };
            let (committed, was_cancelled) = tokio::join!(commit, async {
                while !is_over.get() {
                    if !admin.rows(&cancel).await.is_empty() {
                        return true;
                    }
                }
                false
            });
            client.run("ROLLBACK").await;
            let expected: Vec<_> = before.iter().zip(change).map(|(was, by)| was + by * i64::from(committed)).collect();
            assert_eq!(bank.balances().await, expected, "{slow_statement}");
            committed && was_cancelled
        })
        .await;
    }
}

#[tokio::test]
async fn a_held_cursor_that_fails_on_a_shard_that_only_read_undoes_the_writes() {
    let bank = Bank::new().await;
    let client = bank.connect().await;
    let declare = |account: usize, divisor: &str| {
        let key = &bank.accounts[account];
        format!(
            "DECLARE c{account} CURSOR WITH HOLD FOR SELECT 100 / ({divisor}) FROM accounts WHERE shard_key = '{key}'"
        )
    };
    let (good, bad) = ("balance", "balance - 100");
    for cursors in
        [vec![declare(0, bad)], vec![declare(0, bad), declare(1, good)], vec![declare(0, good), declare(1, bad)]]
    {
        client.run(&format!("BEGIN; {}; {}", cursors.join("; "), bank.credit(2, 1))).await;
        assert_eq!(client.code("COMMIT").await, "22012");
        assert_eq!(bank.balances().await, UNPAID);
    }
    client.run(&format!("BEGIN; {}; {}; {}; COMMIT", declare(0, good), declare(1, good), bank.credit(2, 1))).await;
    assert_eq!(bank.balances().await, [100, 100, 101]);
    assert_eq!(client.rows("FETCH c0; FETCH c1").await, ["1", "1"]);
}

#[tokio::test]
async fn a_shard_that_only_read_and_has_lost_its_locks_fails_the_commit() {
    let bank = Bank::new().await;
    let (client, home) = (bank.connect().await, bank.cluster.connect(0).await);
    let pid =
        client.value("BEGIN; /* shardwire_shard: 0 */ SELECT pg_backend_pid() FROM pg_advisory_xact_lock(1)").await;
    client.run(&bank.credit(1, 1)).await;
    assert_eq!(home.value(&format!("SELECT pg_terminate_backend({pid}, 60000)")).await, "t");
    assert_eq!(client.code("COMMIT").await, "57P01");
    assert_eq!(bank.balances().await, UNPAID);
}

#[tokio::test]
async fn a_foreign_table_is_read_and_written_with_the_rest_of_the_transaction() {
    let server = Postgres::new(&[]);
    let cluster = Cluster::on(&[&server; 3]).await;
    let remote = server.connect("postgres").await;
    remote.run("CREATE TABLE receipts (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)").await;
    let foreign_table = format!(
        "CREATE EXTENSION postgres_fdw; \
         CREATE SERVER remote FOREIGN DATA WRAPPER postgres_fdw OPTIONS (host '127.0.0.1', port '{}', dbname 'postgres'); \
         CREATE USER MAPPING FOR postgres SERVER remote OPTIONS (user 'postgres'); \
         CREATE FOREIGN TABLE receipts (n int) SERVER remote",
        server.port()
    );
    cluster.on_each(&foreign_table).await;
    let config = Config::new(&cluster);
    let bank = Bank::open(cluster, config, 1).await;
    let client = bank.connect().await;
    for writes in [bank.credit(1, 1), bank.payout()] {
        client.run(&format!("BEGIN; INSERT INTO receipts VALUES (1), (1); {writes}")).await;
        assert_eq!(client.code("COMMIT").await, "23505");
        assert_eq!(bank.balances().await, UNPAID);
    }
    client.run(&format!("BEGIN; SELECT * FROM receipts; {}; COMMIT", bank.payout())).await;
    assert_eq!(bank.balances().await, PAID);
    client.run(&format!("BEGIN; INSERT INTO receipts VALUES (7); {}; COMMIT", bank.credit(1, 1))).await;
    assert_eq!((bank.balances().await, remote.value("TABLE receipts").await), (vec![80, 111, 110], "7".to_owned()));
}

#[tokio::test]
async fn a_transaction_that_turns_read_only_commits_what_it_wrote() {
    let bank = Bank::new().await;
    let client = bank.connect().await;
    for turn in ["SET TRANSACTION READ ONLY", "SELECT set_config('transaction_read_only', 'on', true)"] {
        client.run(&format!("BEGIN; {}; {turn}; COMMIT", bank.payout())).await;
    }
    assert_eq!(bank.balances().await, [60, 120, 120]);
    bank.wait_until_tidy().await;
}

#[tokio::test]
async fn a_transaction_that_exported_a_snapshot_commits() {
    let bank = Bank::new().await;
    let client = bank.connect().await;
    client.run(&format!("BEGIN; {}; SELECT pg_export_snapshot(); COMMIT", bank.payout())).await;
    assert_eq!(bank.balances().await, PAID);
}
