//! With `shardwire.consistent_reads` on, a read sees each transaction wholly or not at all.

use std::cell::Cell;
use std::collections::HashSet;

use futures_util::future::join_all;

use super::Bank;
use crate::support::{Router, Sql};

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
