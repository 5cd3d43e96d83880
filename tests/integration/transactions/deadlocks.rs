//! Cycles of lock waits that no single shard can see.

use futures_util::future::join_all;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio_postgres::Client;

use super::Bank;
use crate::support::{Router, Sql};

/// Client `n` takes `accounts[n]` and then wants the next one's. Returns each client's SQLSTATE, sorted.
async fn run_ring(bank: &Bank, clients: &[Client], accounts: &[usize]) -> Vec<String> {
    for (client, &account) in clients.iter().zip(accounts) {
        client.run(&format!("BEGIN; {}; SAVEPOINT s; RELEASE s", bank.credit(account, -1))).await;
    }
    let wanted = accounts.iter().cycle().skip(1);
    let mut outcomes = join_all(clients.iter().zip(wanted).map(async |(client, &account)| {
        let outcome = client.try_rows(&bank.credit(account, 1)).await;
        client.run("COMMIT").await;
        outcome.map_or_else(|error| error.code().unwrap().code().to_owned(), |_| "ok".to_owned())
    }))
    .await;
    outcomes.sort();
    assert_eq!(clients[0].value("SELECT sum(balance) FROM accounts").await, "600");
    outcomes
}

#[tokio::test]
async fn exactly_one_member_of_a_cycle_is_cancelled() {
    let bank = Bank::new().await;
    let clients = [bank.connect().await, bank.connect().await, bank.connect().await];
    assert_eq!(run_ring(&bank, &clients[..2], &[0, 1]).await, ["40P01", "ok"]);
    assert_eq!(run_ring(&bank, &clients, &[2, 1, 0]).await, ["40P01", "ok", "ok"]);
    // The first client stays on one shard.
    assert_eq!(run_ring(&bank, &clients, &[0, 3, 1]).await, ["40P01", "ok", "ok"]);
}

#[tokio::test]
async fn two_routers_agree_on_the_victim() {
    let bank = Bank::new().await;
    let second = Router::start(bank.router.config()).await;
    let clients = [bank.connect().await, second.connect().await];
    for accounts in [[0, 1], [1, 0], [2, 1], [0, 2]] {
        assert_eq!(run_ring(&bank, &clients, &accounts).await, ["40P01", "ok"]);
    }
}

#[tokio::test]
async fn a_cycle_within_one_shard_has_one_victim_too() {
    let bank = Bank::new().await;
    let clients = [bank.connect().await, bank.connect().await];
    for (client, account) in clients.iter().zip([1, 2]) {
        client.run(&format!("BEGIN; {}", bank.credit(account, 0))).await;
    }
    assert_eq!(run_ring(&bank, &clients, &[0, 3]).await, ["40P01", "ok"]);
}

#[tokio::test]
async fn a_transaction_that_only_waits_is_not_cancelled() {
    let bank = Bank::new().await;
    let (holder, waiter) = (bank.connect().await, bank.connect().await);
    holder.run(&format!("BEGIN; {}; {}", bank.credit(2, 1), bank.credit(5, -1))).await;
    let waits = format!("{}; {}", bank.credit(3, 1), bank.credit(2, -1));
    tokio::join!(waiter.run(&waits), async {
        bank.wait_until_blocked(1).await;
        // The detector has looked at the waiter by the time it has broken this cycle.
        let others = [bank.connect().await, bank.connect().await];
        assert_eq!(run_ring(&bank, &others, &[0, 1]).await, ["40P01", "ok"]);
        holder.run("COMMIT").await;
    });
}

#[tokio::test]
async fn the_victim_can_go_back_to_its_savepoint() {
    let bank = Bank::new().await;
    let (first, second) = (bank.connect().await, bank.connect().await);
    first.run(&format!("BEGIN; {}", bank.credit(0, -1))).await;
    second.run(&format!("BEGIN; {}; SAVEPOINT s; {}", bank.credit(2, 7), bank.credit(1, -1))).await;
    let finishes = format!("{}; COMMIT", bank.credit(1, 1));
    tokio::join!(first.run(&finishes), async {
        bank.wait_until_blocked(1).await;
        let error = second.error(&bank.credit(0, 1)).await;
        assert_eq!(error.code().code(), "40P01");
        assert_eq!(error.detail().unwrap().lines().count(), 2);
    });
    second.run("ROLLBACK TO s; COMMIT").await;
    assert_eq!(bank.balances().await, [99, 101, 107]);
}

#[tokio::test]
async fn a_cycle_through_a_lock_held_between_transactions_is_broken() {
    let bank = Bank::new().await;
    let (first, second) = (bank.connect().await, bank.connect().await);
    first.run("SELECT pg_advisory_lock(7)").await;
    second.run(&format!("BEGIN; {}", bank.credit(1, 1))).await;
    let waits = bank.credit(1, 5);
    tokio::join!(first.run(&waits), async {
        bank.wait_until_blocked(1).await;
        assert_eq!(second.code("SELECT pg_advisory_xact_lock(7)").await, "40P01");
    });
    assert_eq!(bank.balances().await, [100, 105, 100]);
}

#[tokio::test]
async fn transfers_in_any_order_all_end_in_a_commit_or_a_deadlock() {
    let bank = Bank::new().await;
    let second = Router::start(bank.router.config()).await;
    let clients = [&bank.router, &second].repeat(3).into_iter().zip(0..).map(async |(router, seed)| {
        let (client, mut random) = (router.connect().await, StdRng::seed_from_u64(seed));
        for _ in 0..10 {
            let legs = [-2, 1, 1].map(|amount| bank.credit(random.random_range(0..6), amount));
            if let Err(error) = client.try_rows(&legs.join("; ")).await {
                assert_eq!(error.code().unwrap().code(), "40P01", "{error:?}");
            }
        }
    });
    join_all(clients).await;
    assert_eq!(bank.connect().await.value("SELECT sum(balance) FROM accounts").await, "600");
}
