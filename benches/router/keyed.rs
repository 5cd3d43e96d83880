//! What a keyed statement costs in the router, in PgBouncer and in a byte relay.

use crate::pgbench::{Load, SELECT};
use crate::proxy::{self, Proxy};
use crate::report::{Report, Series, alternate};
use crate::support::{Certificate, Cluster, Config, Postgres, Wire};

/// Its place in every list of proxies.
const PGBOUNCER: usize = 1;

/// The router has two shards. The others have one database with all the rows, on the same server.
struct Rivals {
    proxies: [Proxy; 3],
    whole: Cluster,
    shards: Cluster,
}

impl Rivals {
    async fn start(server: &Postgres) -> Self {
        let (shards, router) = proxy::loaded_router(server, 2, "").await;
        let whole = proxy::cluster(server, 1).await;
        proxy::load(&whole.url(0)).await;
        let proxies =
            [router, Proxy::pgbouncer(server, whole.name(0), "").await, Proxy::relay(server, whole.name(0)).await];
        for proxy in &proxies {
            Load { seconds: 1, ..Load::new(SELECT) }.transactions(&proxy.url).await;
        }
        Self { proxies, whole, shards }
    }
}

async fn cpu_for_each<const N: usize>(proxies: [&Proxy; N], load: Load<'_>) -> [Series; N] {
    alternate(async |which| {
        // PgBouncer before 1.21 has no prepared statements in transaction mode.
        let mode = if which == PGBOUNCER && load.mode == "prepared" { "extended" } else { load.mode };
        proxies[which].cpu_for_each(Load { mode, ..load }.transactions(&proxies[which].url)).await
    })
    .await
}

pub async fn select(server: &Postgres, report: &mut Report) {
    let rivals = Rivals::start(server).await;
    let [router, pgbouncer, relay] = &rivals.proxies;
    let unbatched = Proxy::router(Config::new(&rivals.shards).server("io_uring = false")).await;
    Load { seconds: 1, ..Load::new(SELECT) }.transactions(&unbatched.url).await;
    println!("The kernel lets the router use io_uring: {}", router.has_io_uring());
    for mode in ["simple", "extended", "prepared"] {
        let [cpu @ .., without] =
            cpu_for_each([router, pgbouncer, relay, &unbatched], Load { mode, ..Load::new(SELECT) }).await;
        let ratio = without.over(&cpu[PGBOUNCER]);
        report.compare(&format!("CPU per SELECT, {mode}"), "µs", cpu);
        println!("    with io_uring = false: {without:.1} µs, to PgBouncer {ratio}");
    }
}

/// Between clients and the proxy. The shards' connections stay plain.
pub async fn tls(server: &Postgres) {
    let (rivals, certificate) = (Rivals::start(server).await, Certificate::new());
    // Beside the server's files, where PgBouncer's user can read them.
    let [cert, key] = ["cert.pem", "key.pem"]
        .map(|name| server.write_file(name, &std::fs::read_to_string(certificate.path(name)).unwrap()));
    let settings = format!(
        "client_tls_sslmode = allow\nclient_tls_cert_file = {}\nclient_tls_key_file = {}",
        cert.display(),
        key.display()
    );
    let mut proxies = [
        Proxy::router(Config::new(&rivals.shards).server(&certificate.settings())).await,
        Proxy::pgbouncer(server, rivals.whole.name(0), &settings).await,
    ];
    proxies.iter_mut().for_each(|proxy| proxy.url.push_str("?sslmode=require"));
    let [router, pgbouncer] = cpu_for_each(proxies.each_ref(), Load::new(SELECT)).await;
    println!("CPU per SELECT: router {router:.1}, PgBouncer {pgbouncer:.1} µs, ratio {}", router.over(&pgbouncer));
}

pub async fn transaction(server: &Postgres, report: &mut Report) {
    let write = "UPDATE accounts SET balance = balance + 1 WHERE shard_key = :key;";
    let script = format!("BEGIN;\n{write}\n{write}\nCOMMIT;");
    report.compare(
        "CPU per transaction of two writes",
        "µs",
        cpu_for_each(Rivals::start(server).await.proxies.each_ref(), Load::new(&script)).await,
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
