//! What work over several shards costs: beside one Postgres, beside other such work, and as shards are added.

use crate::delay;
use crate::pgbench::Load;
use crate::proxy::{self, KEYS, Proxy};
use crate::report::{Series, alternate};
use crate::support::{Config, Postgres, shard_of};
use crate::workloads::{self, SHARDS};

const MANY_SHARDS: usize = 32;
const READS_A_SECOND: u32 = 500;
const PAGE: &str = "SELECT * FROM accounts WHERE shard_key > :key ORDER BY shard_key LIMIT 50;";

pub async fn beside_one_postgres(server: &Postgres) {
    let (shards, whole) = (proxy::cluster(server, SHARDS).await, proxy::cluster(server, 1).await);
    let router = Proxy::router(workloads::config(&shards)).await;
    let urls = [router.url.clone(), whole.url(0)];
    for url in &urls {
        workloads::load_pgbench(url).await;
        workloads::load_sysbench(url).await;
    }
    let report = |label: &str, [router, direct]: [Series; 2]| {
        println!("{label}: router {router:.0}, one Postgres {direct:.0} a second, ratio {}", router.over(&direct));
    };
    report("A page of 50", alternate(async |which| workloads::page(&urls[which]).await).await);
    report("TPC-B", alternate(async |which| workloads::tpcb(&urls[which]).await).await);
    report("oltp_read_write", alternate(async |which| workloads::read_write(&urls[which]).await).await);
}

/// Changes two accounts in one transaction.
fn transfer(first: &str, second: &str) -> String {
    let write = |key| format!("UPDATE accounts SET balance = balance + 1 WHERE shard_key = {key};");
    format!("BEGIN;\n{}\n{}\nCOMMIT;", write(first), write(second))
}

pub async fn reads_beside_commits(server: &Postgres) {
    let (_shards, router) = proxy::loaded_router(server, MANY_SHARDS, "pool_size = 8").await;
    let keys = format!("\\set low random(1, {0})\n\\set high random({0} + 1, {KEYS})", KEYS / 2);
    let script = format!("{keys}\n{}", transfer(":low", ":high"));
    let commits = Load { mode: "prepared", clients: 4, ..Load::new(&script) };
    let reads = Load { script: "SELECT * FROM accounts WHERE opened = :key;", rate: Some(READS_A_SECOND), ..commits };
    tokio::join!(commits.per_second(&router.url), reads.per_second(&router.url));
    let mut read = Series::default();
    let [beside, alone] = alternate(async |which| {
        if which == 1 {
            return commits.per_second(&router.url).await;
        }
        let rates = tokio::join!(commits.per_second(&router.url), reads.per_second(&router.url));
        read.0.push(rates.1);
        rates.0
    })
    .await;
    println!("Two-shard commits a second on {MANY_SHARDS} shards: {alone:.0} alone, {beside:.0} beside keyless reads");
    println!("    ratio {}, with {read:.0} of {READS_A_SECOND} reads a second", beside.over(&alone));
}

/// The latency of one client, with a delay on each shard's link.
pub async fn with_delay(server: &Postgres) {
    let port = delay::before(server.port());
    let mut routers = Vec::new();
    for shards in [SHARDS, MANY_SHARDS] {
        let cluster = proxy::cluster(server, shards).await;
        let delayed = |url: &String| url.replace(&format!(":{}/", server.port()), &format!(":{port}/"));
        let router =
            Proxy::router(Config::new(&cluster).shards(&Vec::from_iter(cluster.urls().iter().map(delayed)))).await;
        proxy::load(&router.url).await;
        routers.push((router, cluster));
    }
    let is_apart = |key: &i64| {
        [SHARDS, MANY_SHARDS].iter().all(|&n| shard_of(&key.to_le_bytes(), n) != shard_of(&1_i64.to_le_bytes(), n))
    };
    let other = (2..).find(is_apart).unwrap().to_string();
    let read = |key: &str| format!("SELECT balance FROM accounts WHERE shard_key = {key};");
    for (label, script) in [
        ("A keyed read", read("1")),
        ("A page of 50", PAGE.to_owned()),
        ("Two writes and their commit", transfer("1", &other)),
        (
            "Two reads under one snapshot",
            format!("BEGIN ISOLATION LEVEL REPEATABLE READ;\n{}\n{}\nCOMMIT;", read("1"), read(&other)),
        ),
    ] {
        let load = Load { mode: "prepared", clients: 1, ..Load::new(&script) };
        let median = async |which: usize| Series(load.latencies(&routers[which].0.url).await).quantile(0.5) / 1000.0;
        let [few, many] = alternate(median).await;
        println!("{label}: {SHARDS} shards {few:.1} ms, {MANY_SHARDS} shards {many:.1} ms, ratio {}", many.over(&few));
    }
}
