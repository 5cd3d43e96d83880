//! An application that moves money between shards, and knows which of its transfers were acknowledged.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio_postgres::Client;

use crate::support::{Router, Sql, eventually};

const ACCOUNTS: usize = 200;
/// The load lasts as long as the reshard does, so a faster one slows the reshard down and then lasts even longer.
const BETWEEN_TRANSFERS: Duration = Duration::from_millis(150);

pub async fn open(router: &Router) {
    let client = router.connect().await;
    client.run("CREATE TABLE accounts (shard_key varchar PRIMARY KEY, balance bigint NOT NULL)").await;
    // Without a key, and with a sequence.
    client.run("CREATE TABLE ledger (shard_key varchar NOT NULL, transfer text, amount int, id bigserial)").await;
    let accounts: Vec<_> = (0..ACCOUNTS).map(|account| format!("('a{account}', 0)")).collect();
    client.run(&format!("INSERT INTO accounts VALUES {}", accounts.join(", "))).await;
}

pub struct Load {
    stop: Arc<AtomicBool>,
    count: Arc<AtomicUsize>,
    tellers: Vec<JoinHandle<Vec<String>>>,
}

impl Load {
    /// Two clients on each router. Any error fails the test.
    pub async fn start(routers: &[&Router]) -> Self {
        let mut load = Self { stop: Arc::default(), count: Arc::default(), tellers: Vec::new() };
        for router in routers.iter().chain(routers) {
            let (client, stop, count) = (router.connect().await, Arc::clone(&load.stop), Arc::clone(&load.count));
            load.tellers.push(tokio::spawn(async move {
                let mut acknowledged = Vec::new();
                while !stop.load(Ordering::Relaxed) {
                    acknowledged.push(transfer(&client).await);
                    count.fetch_add(1, Ordering::Relaxed);
                    tokio::time::sleep(BETWEEN_TRANSFERS).await;
                }
                acknowledged
            }));
        }
        load.goes_on().await;
        load
    }

    pub async fn goes_on(&self) {
        let goal = self.count.load(Ordering::Relaxed) + 20;
        eventually("more transfers are made", async || {
            assert!(!self.tellers.iter().any(JoinHandle::is_finished), "a client got an error");
            self.count.load(Ordering::Relaxed) >= goal
        })
        .await;
    }

    /// Every acknowledged transfer is there exactly once, and no other.
    pub async fn audit(self, router: &Router) {
        self.goes_on().await;
        self.stop.store(true, Ordering::Relaxed);
        let mut expected = Vec::new();
        for teller in self.tellers {
            expected.extend(teller.await.unwrap().into_iter().map(|id| format!("{id}|2|0")));
        }
        let client = router.connect().await;
        let mut found = client.rows("SELECT transfer, count(*), sum(amount) FROM ledger GROUP BY transfer").await;
        found.sort();
        expected.sort();
        assert!(found == expected, "{} transfers were acknowledged, and {} are stored", expected.len(), found.len());
        let unbalanced = "SELECT shard_key FROM accounts a
                          WHERE balance <> (SELECT coalesce(sum(amount), 0) FROM ledger l WHERE l.shard_key = a.shard_key)";
        assert_eq!(client.rows(unbalanced).await, [""; 0]);
        assert_eq!(client.value("SELECT count(*) FROM accounts").await, ACCOUNTS.to_string());
        assert_eq!(client.value("SELECT count(*) - count(DISTINCT id) FROM ledger").await, "0", "a sequence repeated");
        router.config().run(&["verify"]).await.success();
    }
}

async fn transfer(client: &Client) -> String {
    let id = format!("{:016x}", rand::random::<u64>());
    // The lower account first, so that transfers never deadlock.
    let low = rand::random_range(0..ACCOUNTS - 1);
    let (high, amount) = (rand::random_range(low + 1..ACCOUNTS), rand::random_range(1..100));
    let mut statements = vec!["BEGIN".to_owned()];
    for (account, amount) in [(low, -amount), (high, amount)] {
        statements.push(format!("UPDATE accounts SET balance = balance + {amount} WHERE shard_key = 'a{account}'"));
        statements
            .push(format!("INSERT INTO ledger (shard_key, transfer, amount) VALUES ('a{account}', '{id}', {amount})"));
    }
    for statement in statements.iter().map(String::as_str).chain(["COMMIT"]) {
        client.batch_execute(statement).await.unwrap_or_else(|error| panic!("{statement}: {error:?}"));
    }
    id
}
