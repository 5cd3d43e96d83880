//! What a keyed statement costs in the router, in PgBouncer and in a byte relay.

use crate::pgbench::{Load, SELECT};
use crate::proxy::{self, Proxy};
use crate::report::{Report, Series, alternate};
use crate::support::{Cluster, Postgres, Wire};

/// The router has two shards. The others have one database with all the rows, on the same server.
struct Rivals {
    proxies: [Proxy; 3],
    whole: Cluster,
    _shards: Cluster,
}

const PGBOUNCER: usize = 1;

impl Rivals {
    async fn start(server: &Postgres) -> Self {
        let (_shards, router) = proxy::loaded_router(server, 2, "").await;
        let whole = proxy::cluster(server, 1).await;
        proxy::load(&whole.url(0)).await;
        let proxies =
            [router, Proxy::pgbouncer(server, whole.name(0)).await, Proxy::relay(server, whole.name(0)).await];
        for proxy in &proxies {
            Load { seconds: 1, ..Load::new(SELECT) }.transactions(&proxy.url).await;
        }
        Self { proxies, whole, _shards }
    }

    async fn cpu_for_each(&self, load: Load<'_>) -> [Series; 3] {
        alternate(async |which| {
            // PgBouncer before 1.21 has no prepared statements in transaction mode.
            let mode = if which == PGBOUNCER && load.mode == "prepared" { "extended" } else { load.mode };
            let proxy = &self.proxies[which];
            proxy.cpu_for_each(Load { mode, ..load }.transactions(&proxy.url)).await
        })
        .await
    }
}

pub async fn select(server: &Postgres, report: &mut Report) {
    let rivals = Rivals::start(server).await;
    for mode in ["simple", "extended", "prepared"] {
        let cpu = rivals.cpu_for_each(Load { mode, ..Load::new(SELECT) }).await;
        report.compare(&format!("CPU per SELECT, {mode}"), "µs", cpu);
    }
}

pub async fn transaction(server: &Postgres, report: &mut Report) {
    let write = "UPDATE accounts SET balance = balance + 1 WHERE shard_key = :key;";
    let script = format!("BEGIN;\n{write}\n{write}\nCOMMIT;");
    report.compare(
        "CPU per transaction of two writes",
        "µs",
        Rivals::start(server).await.cpu_for_each(Load::new(&script)).await,
    );
}

pub async fn latency(server: &Postgres, report: &mut Report) {
    let rivals = Rivals::start(server).await;
    let [router, pgbouncer, relay] = rivals.proxies.each_ref().map(|proxy| proxy.url.clone());
    let urls = [router, pgbouncer, relay, rivals.whole.url(0)];
    let mut tails = [(); 4].map(|()| Series::default());
    let medians = alternate(async |which| {
        let latencies = Series(Load { clients: 1, seconds: 2, ..Load::new(SELECT) }.latencies(&urls[which]).await);
        tails[which].0.push(latencies.quantile(0.99));
        latencies.quantile(0.5)
    })
    .await;
    for (name, [router, pgbouncer, relay, direct]) in [("p50", medians), ("p99", tails)] {
        println!("{name} straight to Postgres: {direct:.0} µs");
        let added = [router, pgbouncer, relay].map(|through| through.with(&direct, |through, direct| through - direct));
        report.compare(&format!("Added latency, one client, {name}"), "µs", added);
    }
}

pub async fn large_result(server: &Postgres, report: &mut Report) {
    let rivals = Rivals::start(server).await;
    let sql = "SELECT repeat('x', 1000) FROM accounts, generate_series(1, 100000) WHERE shard_key = 1";
    let cpu = alternate(async |which| {
        let proxy = &rivals.proxies[which];
        let mut wire = Wire::connect(&proxy.url).await;
        proxy
            .cpu_for_each(async { wire.query(sql).await.iter().map(|frame| frame.body.len() as f64 / 1e6).sum() })
            .await
    });
    report.compare("CPU per byte of a 100 MB result", "µs per MB", cpu.await);
}
