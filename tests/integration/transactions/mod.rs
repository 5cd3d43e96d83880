//! Transactions over several shards, shown on a bank whose accounts lie on all of them.

mod atomic;
mod deadlocks;
mod endings;
#[cfg(feature = "fail-points")]
mod fail_points;
mod gate;
mod kills;
mod locks;
mod migrations;
mod pools;
mod replica_reads;
#[cfg(feature = "fail-points")]
mod restore_points;
mod round_trips;
mod serializable;
mod snapshots;
mod standbys;

use std::cell::Cell;

use futures_util::future::join_all;
use tokio_postgres::Client;

use crate::support::{Cluster, Config, Router, Sql, eventually};

const SCHEMA: &str = "CREATE TABLE accounts (shard_key varchar PRIMARY KEY, balance bigint NOT NULL); \
    CREATE TABLE ledger (shard_key varchar, transfer bigint, amount bigint); \
    GRANT ALL ON accounts, ledger TO PUBLIC";
const OPENING_BALANCE: i64 = 100;
const PREPARED: &str = "SELECT gid FROM pg_prepared_xacts WHERE database = current_database()";

struct Bank {
    router: Router,
    cluster: Cluster,
    /// Account `n` lies on shard `n % shards`.
    accounts: Vec<String>,
}

impl Bank {
    /// Three shards, with two accounts on each.
    async fn new() -> Self {
        let cluster = Cluster::new(3).await;
        let config = Config::new(&cluster);
        Self::open(cluster, config, 2).await
    }

    async fn open(cluster: Cluster, config: Config, accounts_per_shard: usize) -> Self {
        let shards = cluster.shard_count();
        let accounts: Vec<_> =
            (0..accounts_per_shard * shards).map(|n| cluster.keys_on(n % shards).nth(n / shards).unwrap()).collect();
        for shard in 0..shards {
            let keys: Vec<_> = accounts.iter().skip(shard).step_by(shards).collect();
            let client = cluster.connect(shard).await;
            client.run(SCHEMA).await;
            let insert = "INSERT INTO accounts SELECT unnest($1::text[]), $2";
            client.execute(insert, &[&keys, &OPENING_BALANCE]).await.unwrap();
        }
        Self { router: Router::start(config).await, cluster, accounts }
    }

    async fn connect(&self) -> Client {
        self.router.connect().await
    }

    fn credit(&self, account: usize, amount: i64) -> String {
        format!("UPDATE accounts SET balance = balance + {amount} WHERE shard_key = '{}'", self.accounts[account])
    }

    fn balance(&self, account: usize) -> String {
        format!("SELECT balance FROM accounts WHERE shard_key = '{}'", self.accounts[account])
    }

    /// Runs `work` while clients of these routers keep moving money between shards.
    async fn beside_transfers(&self, routers: &[&Router], work: impl Future<Output = ()>) {
        let is_done = Cell::new(false);
        let pairs = [(0, 1), (2, 3), (4, 5)].into_iter().zip(routers.iter().cycle());
        let transfers = pairs.map(async |((from, to), router)| {
            let client = router.connect().await;
            while !is_done.get() {
                client.run(&format!("BEGIN; {}; {}; COMMIT", self.credit(from, -1), self.credit(to, 1))).await;
            }
        });
        tokio::join!(join_all(transfers), async {
            work.await;
            is_done.set(true);
        });
    }

    /// Moves 10 from the first account to each of the next two, which writes three shards.
    fn payout(&self) -> String {
        [self.credit(0, -20), self.credit(1, 10), self.credit(2, 10)].join("; ")
    }

    /// The first account of each shard, read on the shard itself.
    async fn balances(&self) -> Vec<i64> {
        let firsts = self.accounts[..self.cluster.shard_count()].join("', '");
        let sql = format!("SELECT balance FROM accounts WHERE shard_key IN ('{firsts}')");
        self.cluster.on_each(&sql).await.concat().iter().map(|balance| balance.parse().unwrap()).collect()
    }

    async fn prepared(&self) -> Vec<String> {
        self.cluster.on_each(PREPARED).await.concat()
    }

    /// Until nothing is prepared and every decision is forgotten.
    async fn wait_until_tidy(&self) {
        let leftovers = format!("{PREPARED} UNION ALL SELECT id FROM shardwire.decisions");
        eventually("nothing is left of past commits", async || {
            self.cluster.on_each(&leftovers).await.concat().is_empty()
        })
        .await;
    }

    /// Until this many statements wait for a lock, over all shards.
    async fn wait_until_blocked(&self, count: usize) {
        let blocked = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
        eventually("statements are blocked", async || self.cluster.on_each(blocked).await.concat().len() == count)
            .await;
    }
}

const PAID: [i64; 3] = [80, 110, 110];
const UNPAID: [i64; 3] = [OPENING_BALANCE; 3];
