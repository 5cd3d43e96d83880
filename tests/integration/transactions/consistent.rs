//! With `shardwire.consistent_reads` on, a read sees each transaction wholly or not at all.

use std::cell::Cell;
use std::collections::HashSet;

use futures_util::future::join_all;

use super::Bank;
use crate::support::{Router, Sql, eventually};

const TURN_ON: &str = "SET shardwire.consistent_reads = on";

#[tokio::test]
async fn no_sum_is_torn_by_transfers_through_either_router() {
    let bank = Bank::new().await;
    let second = Router::start(bank.router.config()).await;
    let reading = Cell::new(true);
    let transfers = [(&bank.router, 0, 1), (&second, 2, 3), (&second, 4, 5)].map(async |(router, from, to)| {
        let client = router.connect().await;
        while reading.get() {
            client.run(&format!("{}; {}", bank.credit(from, -1), bank.credit(to, 1))).await;
        }
    });
    let sums = async {
        let readers = [&bank.router, &second].map(async |router| {
            let client = router.connect().await;
            client.run(TURN_ON).await;
            let mut states = HashSet::new();
            for _ in 0..750 {
                let row = client.value("SELECT sum(balance), sum(abs(balance)) FROM accounts").await;
                assert!(row.starts_with("600|"), "a torn sum: {row}");
                states.insert(row);
            }
            assert!(states.len() > 10, "hardly any transfer ran meanwhile");
        });
        join_all(readers).await;
        reading.set(false);
    };
    tokio::join!(join_all(transfers), sums);
}

#[tokio::test]
async fn a_repeatable_read_transaction_has_one_snapshot_of_all_shards() {
    let bank = Bank::new().await;
    let (reader, writer) = (bank.connect().await, bank.connect().await);
    let balance = |n: usize| format!("SELECT balance FROM accounts WHERE shard_key = '{}'", bank.accounts[n]);
    reader.run(TURN_ON).await;
    reader.run("BEGIN ISOLATION LEVEL REPEATABLE READ").await;
    assert_eq!(reader.value(&balance(0)).await, "100");
    writer.run(&bank.payout()).await;
    assert_eq!(reader.value(&balance(1)).await, "100");
    assert_eq!(reader.value("SELECT max(balance) FROM accounts").await, "100");
    reader.run("COMMIT").await;
    assert_eq!(reader.value("SELECT max(balance) FROM accounts").await, "110");
}

#[tokio::test]
async fn a_read_committed_transaction_is_refused_a_read_of_several_shards() {
    let bank = Bank::new().await;
    let client = bank.connect().await;
    client.run(TURN_ON).await;
    client.run(&format!("BEGIN; {}", bank.credit(0, 1))).await;
    let error = client.error("SELECT sum(balance) FROM accounts").await;
    assert_eq!(error.code().code(), "0A000");
    assert!(error.hint().unwrap().contains("REPEATABLE READ"));
}

async fn set_database_defaults(bank: &mut Bank, defaults: &[&str]) {
    for shard in 0..bank.cluster.shard_count() {
        let alter = |default| format!("ALTER DATABASE {} SET default_transaction_{default};", bank.cluster.name(shard));
        bank.cluster.connect(shard).await.run(&defaults.iter().map(alter).collect::<String>()).await;
    }
    bank.router.restart().await;
}

#[tokio::test]
async fn the_databases_default_modes_hold_for_consistent_reads() {
    let mut bank = Bank::new().await;
    set_database_defaults(&mut bank, &["isolation = serializable", "read_only = on"]).await;
    let (reader, writer) = (bank.connect().await, bank.connect().await);
    reader.run(TURN_ON).await;
    let modes = "SELECT DISTINCT current_setting('transaction_isolation'), current_setting('transaction_read_only') FROM accounts";
    assert_eq!(reader.value(modes).await, "serializable|on");
    assert_eq!(reader.code(&bank.payout()).await, "25006");

    reader.run("BEGIN; SELECT 1").await;
    writer.run("BEGIN READ WRITE").await;
    writer.run(&format!("{}; COMMIT", bank.payout())).await;
    assert_eq!(reader.value("SELECT max(balance) FROM accounts").await, "100");
    assert_eq!(reader.value("COMMIT; SELECT max(balance) FROM accounts").await, "110");
}

#[tokio::test]
async fn a_deferrable_read_lets_the_commit_that_it_waits_for_through() {
    let bank = Bank::new().await;
    let (reader, writer) = (bank.connect().await, bank.connect().await);
    reader.run(TURN_ON).await;
    reader.run("SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL SERIALIZABLE, READ ONLY, DEFERRABLE").await;
    reader.run("SELECT max(balance) FROM accounts").await;
    writer.run(&format!("BEGIN ISOLATION LEVEL SERIALIZABLE; {}", bank.payout())).await;
    let waiting = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'SafeSnapshot'";
    let (highest, ()) = tokio::join!(reader.value("SELECT max(balance) FROM accounts"), async {
        eventually("the read waits", async || !bank.cluster.on_each(waiting).await.concat().is_empty()).await;
        writer.run("COMMIT").await;
    });
    assert_eq!(highest, "110");
}
