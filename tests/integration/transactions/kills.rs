//! Clients move money while routers are killed and servers crash. `SHARDWIRE_TEST_KILLS` and `SHARDWIRE_TEST_SEED`
//! choose the run.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::time::sleep;

use super::{Bank, OPENING_BALANCE};
use crate::support::{Cluster, Config, Postgres, Router, Sql, eventually, try_connect};

const CLIENTS: u64 = 6;
/// One kill in this many is a shard's server.
const SERVER_SHARE: u64 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Told {
    Committed,
    Failed,
    Unknown,
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// Transfers until told to stop, and returns what it heard of each transfer.
async fn client(url: String, accounts: Vec<String>, mut random: StdRng, stop: Arc<AtomicBool>) -> Vec<(i64, Told)> {
    let mut history = Vec::new();
    while !stop.load(Ordering::Relaxed) {
        let Ok(client) = try_connect(&url).await else {
            sleep(Duration::from_millis(10)).await;
            continue;
        };
        while !stop.load(Ordering::Relaxed) && !client.is_closed() {
            let (id, amount): (i64, i64) = (random.random(), random.random_range(1..50));
            let from = random.random_range(0..accounts.len() - 2);
            let legs = [(from, -2 * amount), (from + 1, amount), (from + 2, amount)].map(|(account, amount)| {
                let key = &accounts[account];
                format!(
                    "UPDATE accounts SET balance = balance + {amount} WHERE shard_key = '{key}'; \
                     INSERT INTO ledger VALUES ('{key}', {id}, {amount})"
                )
            });
            let told = match client.try_rows(&legs.join("; ")).await.map_err(|error| error.code().cloned()) {
                Ok(_) => Told::Committed,
                Err(Some(code)) if code.code() != "08007" => Told::Failed,
                Err(_) => Told::Unknown,
            };
            history.push((id, told));
            if told != Told::Committed {
                sleep(Duration::from_millis(10)).await;
            }
        }
    }
    history
}

async fn audit(bank: &Bank, history: &[(i64, Told)]) {
    let mut legs: HashMap<i64, usize> = HashMap::new();
    for id in bank.cluster.on_each("SELECT transfer FROM ledger").await.concat() {
        *legs.entry(id.parse().unwrap()).or_default() += 1;
    }
    for (id, told) in history {
        let stored = legs.remove(id).unwrap_or(0);
        let agrees = matches!((told, stored), (Told::Committed | Told::Unknown, 3) | (Told::Failed | Told::Unknown, 0));
        assert!(agrees, "transfer {id} was {told:?}, and {stored} of its 3 legs are stored");
    }
    assert!(legs.is_empty(), "nobody made the transfers {legs:?}");
    let wrong = format!(
        "SELECT shard_key FROM accounts LEFT JOIN ledger USING (shard_key) \
         GROUP BY shard_key HAVING balance <> {OPENING_BALANCE} + coalesce(sum(amount), 0)"
    );
    assert_eq!(bank.cluster.on_each(&wrong).await.concat(), [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn no_transfer_is_lost_or_half_applied() {
    let (kills, seed) = (setting("SHARDWIRE_TEST_KILLS", 10), setting("SHARDWIRE_TEST_SEED", 1));
    let mut random = StdRng::seed_from_u64(seed);
    let servers = [Postgres::new(&[]), Postgres::new(&[]), Postgres::new(&[])];
    let cluster = Cluster::on(&servers.each_ref()).await;
    let config = Config::new(&cluster);
    let mut bank = Bank::open(cluster, config, 100).await;
    let mut second = Router::start(bank.router.config()).await;

    let stop = Arc::new(AtomicBool::new(false));
    let clients: Vec<_> = (0..CLIENTS)
        .map(|n| {
            let url = if n % 2 == 0 { bank.router.url() } else { second.url() };
            tokio::spawn(client(url, bank.accounts.clone(), StdRng::from_rng(&mut random), Arc::clone(&stop)))
        })
        .collect();
    for kill in 1..=kills {
        // Each kill is to hit commits in flight, however slow the machine is.
        let (home, count) = (bank.cluster.connect(0).await, "SELECT count(*) FROM ledger");
        let before = home.value(count).await;
        eventually("transfers flow", async || home.value(count).await != before).await;
        sleep(Duration::from_millis(random.random_range(20..200))).await;
        if kill % SERVER_SHARE == 0 {
            let server = &servers[random.random_range(0..servers.len())];
            server.crash();
            server.start();
        } else {
            if random.random() { &mut bank.router } else { &mut second }.restart().await;
        }
    }
    let last_fault = Instant::now();
    stop.store(true, Ordering::Relaxed);
    let mut history = Vec::new();
    for client in clients {
        history.extend(client.await.unwrap());
    }
    eventually("nothing is prepared", async || bank.prepared().await.is_empty()).await;
    let settled = last_fault.elapsed();
    audit(&bank, &history).await;
    bank.wait_until_tidy().await;

    let count = |wanted| history.iter().filter(|(_, told)| *told == wanted).count();
    let recovered = (bank.router.log() + &second.log()).matches("recovered a prepared transaction").count();
    println!(
        "{kills} kills, seed {seed}: {} committed, {} failed, {} unknown; {recovered} parts recovered; \
         nothing prepared {settled:.1?} after the last fault",
        count(Told::Committed),
        count(Told::Failed),
        count(Told::Unknown),
    );
}
