//! Random transactions through two routers, while routers are killed and shards crash. What the clients saw is then
//! checked against their isolation level. `HISTORY_COMMITS` and `SEED` choose the run.

mod checker;
mod graph;
mod known;
mod record;
mod workload;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::task::JoinHandle;

use self::record::{History, Level, Outcome, Transaction};
use self::workload::{Workload, parse_row};
use crate::support::{Cluster, Config, Postgres, Router, eventually};

const CLIENTS: usize = 6;
const COMMITS_PER_FAULT: usize = 100;
/// One fault in this many is the crash of a shard's server.
const SERVER_SHARE: usize = 3;
const SETTINGS: [&str; 1] = ["deadlock_timeout = 20ms"];

fn setting(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

fn start_clients(workload: &Arc<Workload>, urls: &[String], random: &mut StdRng) -> Vec<JoinHandle<Vec<Transaction>>> {
    let client = |(number, url): (usize, &String)| {
        tokio::spawn(Arc::clone(workload).run_client(number, url.clone(), StdRng::from_rng(random)))
    };
    urls.iter().cycle().take(CLIENTS).enumerate().map(client).collect()
}

/// Waits for the clients, prints what the checker finds, and returns the number of anomalies.
async fn judge(workload: &Workload, clients: Vec<JoinHandle<Vec<Transaction>>>, cluster: &Cluster) -> usize {
    let mut transactions = Vec::new();
    for client in clients {
        transactions.extend(client.await.unwrap());
    }
    // A backend whose router was killed may still be about to commit.
    let open = "SELECT FROM pg_prepared_xacts UNION ALL SELECT FROM pg_stat_activity WHERE backend_xid IS NOT NULL";
    eventually("every transaction has ended", async || cluster.on_each(open).await.concat().is_empty()).await;
    let mut keys = vec![(0, Vec::new()); workload.keys.len()];
    let stored = cluster.on_each(&format!("SELECT key, items FROM {}", workload.table())).await;
    for (shard, rows) in stored.iter().enumerate() {
        rows.iter().map(|row| parse_row(row)).for_each(|(key, list)| keys[key] = (shard, list));
    }
    let history = History { level: workload.level, transactions, keys };
    let (anomalies, mut kinds) = (checker::check(&history), BTreeMap::<_, Vec<_>>::new());
    anomalies.iter().for_each(|anomaly| kinds.entry(anomaly.kind).or_default().push(&anomaly.explanation));
    let [committed, failed, unknown] = [Outcome::Committed, Outcome::Failed, Outcome::Unknown]
        .map(|outcome| history.transactions.iter().filter(|it| it.outcome == outcome).count());
    println!("{}: {committed} committed, {failed} failed, {unknown} unknown", workload.level.sql());
    for (kind, explanations) in kinds {
        let shortest = explanations.iter().min_by_key(|explanation| explanation.len()).unwrap();
        println!("  {} of {kind:?}, such as: {shortest}", explanations.len());
        for (id, transaction) in history.transactions.iter().enumerate() {
            if shortest.split(|c: char| !c.is_alphanumeric()).any(|word| word == format!("T{id}")) {
                println!("    T{id} = {transaction:?}");
            }
        }
    }
    anomalies.len()
}

#[tokio::test(flavor = "multi_thread")]
async fn no_isolation_level_shows_an_anomaly_that_it_forbids() {
    let length = setting("HISTORY_COMMITS", 300);
    let mut random = StdRng::seed_from_u64(setting("SEED", 1) as u64);
    let servers = [(); 3].map(|()| Postgres::new(&SETTINGS));
    let cluster = Cluster::on(&servers.each_ref()).await;
    let first = Router::start(Config::new(&cluster)).await;
    let mut routers = [Router::start(first.config()).await, first];
    let (mut faults, mut anomalies) = (0, 0);
    let workloads = Level::ALL.map(|level| Arc::new(Workload::new(level, length)));
    for workload in &workloads {
        workload.set_up(&routers[0].connect().await).await;
    }
    for workload in &workloads {
        let clients = start_clients(workload, &routers.each_ref().map(Router::url), &mut random);
        for due in (COMMITS_PER_FAULT..length).step_by(COMMITS_PER_FAULT) {
            let is_due = || workload.committed.load(Ordering::Relaxed) >= due;
            eventually("transactions commit", async || is_due() || clients.iter().any(JoinHandle::is_finished)).await;
            faults += 1;
            if faults % SERVER_SHARE == 0 {
                let server = &servers[random.random_range(0..servers.len())];
                server.crash();
                server.start();
            } else {
                routers[random.random_range(0..routers.len())].restart().await;
            }
        }
        anomalies += judge(workload, clients, &cluster).await;
    }
    assert_eq!(anomalies, 0);
}

/// The checker must ask for no more than Postgres gives.
#[tokio::test(flavor = "multi_thread")]
async fn one_postgres_passes_the_same_check() {
    let mut random = StdRng::seed_from_u64(setting("SEED", 1) as u64);
    let server = Postgres::new(&SETTINGS);
    let cluster = Cluster::on(&[&server]).await;
    for level in Level::ALL {
        let workload = Arc::new(Workload::new(level, setting("HISTORY_COMMITS", 300)));
        workload.set_up(&cluster.connect(0).await).await;
        let clients = start_clients(&workload, &cluster.urls(), &mut random);
        assert_eq!(judge(&workload, clients, &cluster).await, 0);
    }
}
