//! Commits on servers with a synchronous standby, which must survive its promotion.

use std::collections::HashSet;

use super::{Bank, PAID, PREPARED, UNPAID};
use crate::support::{Cluster, Config, Postgres, Sql, eventually};

const WAITING: &str = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'";

/// Only the shard at `position` has a standby, which is down. The last shard is the coordinator.
async fn bank_with_stopped_standby(position: usize) -> (Bank, [Postgres; 3]) {
    let (steady, primary) = (Postgres::new(&[]), Postgres::new(&[]));
    let cluster = Cluster::on(&[0, 1, 2].map(|shard| if shard == position { &primary } else { &steady })).await;
    let config = Config::new(&cluster);
    let mut bank = Bank::open(cluster, config, 1).await;
    let standby = primary.standby(&[]);
    primary.require_standby("*").await;
    let mut urls = bank.cluster.urls();
    urls[position] = primary.url_with(&standby, bank.cluster.name(position));
    bank.router.reconfigure(bank.router.config().shards(&urls));
    bank.router.restart().await;
    standby.stop();
    (bank, [steady, primary, standby])
}

/// Cancels the first wait for a standby of a statement that is like `pattern`.
async fn cancel_wait(server: &Postgres, pattern: &str) {
    let admin = server.connect("postgres").await;
    let cancel = format!("SELECT pg_cancel_backend(pid) {WAITING} AND query LIKE '{pattern}'");
    eventually("a commit waits for the standby", async || !admin.rows(&cancel).await.is_empty()).await;
}

async fn fail_over(primary: &Postgres, standby: &Postgres) {
    primary.crash();
    standby.start();
    standby.pg_ctl(&["promote"]);
}

/// Once nothing is prepared, with the standby in the place of the shard at `position`.
async fn final_balances(bank: &Bank, standby: &Postgres, position: usize) -> Vec<i64> {
    let mut balances = Vec::new();
    for shard in 0..3 {
        let name = bank.cluster.name(shard);
        let client = if shard == position { standby.connect(name).await } else { bank.cluster.connect(shard).await };
        eventually("the shard is recovered", async || client.rows(PREPARED).await.is_empty()).await;
        balances.push(client.value("SELECT balance FROM accounts").await.parse().unwrap());
    }
    balances
}

#[tokio::test]
async fn a_decision_that_no_standby_has_is_not_acted_on() {
    for restarts in [false, true] {
        let (bank, [_steady, primary, standby]) = bank_with_stopped_standby(2).await;
        let (client, payout) = (bank.connect().await, bank.payout());
        let (code, ()) = tokio::join!(client.code(&payout), async {
            if restarts {
                let admin = primary.connect("postgres").await;
                let waiting = format!("SELECT {WAITING}");
                eventually("the coordinator waits", async || !admin.rows(&waiting).await.is_empty()).await;
                primary.crash();
                primary.start();
            } else {
                cancel_wait(&primary, "COMMIT").await;
            }
        });
        assert_eq!(code, "08007");
        // Recovery sees the decision and waits for the standby, and does so again if that is cancelled.
        let (admin, mut cancelled) = (primary.connect("postgres").await, HashSet::new());
        eventually("recovery waits again and again", async || {
            cancelled.extend(admin.rows(&format!("SELECT pid, pg_cancel_backend(pid) IS NULL {WAITING}")).await);
            cancelled.len() > 3
        })
        .await;
        assert_eq!((bank.balances().await, bank.prepared().await.len()), (vec![100, 100, 110], 2));

        fail_over(&primary, &standby).await;
        assert_eq!(final_balances(&bank, &standby, 2).await, UNPAID);
    }
}

#[tokio::test]
async fn a_decision_is_acted_on_once_the_standby_is_back() {
    let (bank, [_steady, primary, standby]) = bank_with_stopped_standby(2).await;
    let (client, payout) = (bank.connect().await, bank.payout());
    assert_eq!(tokio::join!(client.code(&payout), cancel_wait(&primary, "COMMIT")).0, "08007");
    standby.start();
    bank.wait_until_tidy().await;
    assert_eq!(bank.balances().await, PAID);
}

#[tokio::test]
async fn a_prepared_part_that_no_standby_has_fails_the_commit() {
    let (bank, [_steady, primary, standby]) = bank_with_stopped_standby(1).await;
    let (client, payout) = (bank.connect().await, bank.payout());
    tokio::join!(client.error(&payout), async {
        cancel_wait(&primary, "PREPARE TRANSACTION%").await;
        cancel_wait(&primary, "ROLLBACK PREPARED%").await;
    });
    fail_over(&primary, &standby).await;
    assert_eq!(final_balances(&bank, &standby, 1).await, UNPAID);
}

#[tokio::test]
async fn recovery_waits_for_the_standby_whatever_the_database_prefers_and_keeps_the_decision_until_then() {
    let (mut bank, [_steady, primary, standby]) = bank_with_stopped_standby(1).await;
    bank.router.kill();
    standby.start();
    // This is what a router leaves that dies just after its commit point.
    let (participant, coordinator) = (bank.cluster.connect(1).await, bank.cluster.connect(2).await);
    let cluster = coordinator.value("SELECT cluster FROM shardwire.identity").await;
    participant.run(&format!("ALTER DATABASE {} SET synchronous_commit = local", bank.cluster.name(1))).await;
    participant.run(&format!("BEGIN; {}; PREPARE TRANSACTION 'shardwire:{cluster}:2:1:ab'", bank.credit(1, 5))).await;
    coordinator.run(&format!("INSERT INTO shardwire.decisions VALUES ('ab'); {}", bank.credit(2, -5))).await;
    standby.stop();

    bank.router.restart().await;
    cancel_wait(&primary, "COMMIT PREPARED%").await;
    // This is the wait before the decision would be forgotten.
    cancel_wait(&primary, "COMMIT").await;
    fail_over(&primary, &standby).await;
    assert_eq!(final_balances(&bank, &standby, 1).await, [100, 105, 95]);
}
