//! `SERIALIZABLE` holds across shards.

use futures_util::future::join_all;
use tokio_postgres::error::SqlState;

use super::Bank;
use crate::support::{Router, Sql};

const BEGIN: &str = "BEGIN ISOLATION LEVEL SERIALIZABLE";

#[tokio::test]
async fn write_skew_between_two_shards_fails_one_transaction() {
    let bank = Bank::new().await;
    let (one, two) = (bank.connect().await, bank.connect().await);
    one.run(&format!("{BEGIN}; {}; {}", bank.balance(0), bank.credit(1, 1))).await;
    two.run(&format!("{BEGIN}; {}; {}", bank.balance(1), bank.credit(0, 1))).await;
    one.run("COMMIT").await;
    assert_eq!(two.code("COMMIT").await, "40001");
    assert_eq!(bank.balances().await, [100, 101, 100]);
}

#[tokio::test]
async fn readers_do_not_fail_each_other_and_one_shard_writers_do_not_either() {
    let bank = Bank::new().await;
    let clients = join_all([(); 4].map(|()| bank.connect())).await;
    let sum = "SELECT sum(amount) FROM ledger";
    for (client, sql) in clients.iter().zip([sum, sum, &bank.credit(0, 1), &bank.credit(1, 1)]) {
        client.run(&format!("{BEGIN}; {sql}")).await;
    }
    for client in &clients {
        client.run("COMMIT").await;
    }
    assert_eq!(bank.balances().await, [101, 101, 100]);
}

#[tokio::test]
async fn racing_clients_of_two_routers_keep_a_limit_that_spans_shards() {
    let bank = Bank::new().await;
    let second = Router::start(bank.router.config()).await;
    let workers = bank.accounts.iter().zip([&bank.router, &second].into_iter().cycle()).map(async |(key, router)| {
        let client = router.connect().await;
        for transfer in 0..8 {
            let count = format!("{BEGIN}; SELECT count(*) FROM ledger WHERE transfer = {transfer}");
            let claim = async || {
                let is_free = client.try_rows(&count).await? == ["0"];
                let insert = format!("INSERT INTO ledger VALUES ('{key}', {transfer}); COMMIT");
                client.try_rows(if is_free { &insert } else { "COMMIT" }).await
            };
            while let Err(error) = claim().await {
                assert_eq!(error.code(), Some(&SqlState::T_R_SERIALIZATION_FAILURE), "{error:?}");
                client.run("ROLLBACK").await;
            }
        }
    });
    join_all(workers).await;
    assert_eq!(bank.connect().await.value("SELECT count(*), count(DISTINCT transfer) FROM ledger").await, "8|8");
}
