//! The DBOS SDK for Python on one shard and on eight. A shard's capacity is fixed: it has two connections, and recording a
//! step holds one for 200 ms. So the machine's cores are no limit.

use tokio::process::Command;

use crate::proxy::{self, Proxy};
use crate::report::{Series, alternate};
use crate::support::{Cluster, Config, Postgres, Sql, connect};

const SHARDS: [usize; 2] = [1, 8];
const CLIENTS_PER_SHARD: usize = 32;
const SLOW_STEPS: &str =
    "CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(0.2); RETURN NEW; END';
     CREATE TRIGGER slow BEFORE INSERT ON dbos.operation_outputs FOR EACH ROW EXECUTE FUNCTION slow()";

pub async fn run(server: &Postgres) {
    let mut routers = Vec::new();
    for shards in SHARDS {
        let (cluster, router) = with_schema(server, shards, "pool_size = 2").await;
        connect(&router.url).await.run(SLOW_STEPS).await;
        routers.push((cluster, router));
    }
    let (_cluster, unhindered) = with_schema(server, SHARDS[1], "").await;
    for (label, flags) in [("Started directly", &[][..]), ("Queued", &["--queued"][..])] {
        let [one, eight] =
            alternate(async |which| load(&routers[which].1, CLIENTS_PER_SHARD * SHARDS[which], flags).await.0).await;
        let linear = eight.with(&one, |eight, one| 100.0 * eight / one / SHARDS[1] as f64);
        println!("{label}: 1 shard {one:.1} a second, 8 shards {eight:.1}, {linear:.0}% of linear");
        let mut rates = Series::default();
        let [cpu] = alternate(async |_| {
            let (rate, cpu) = load(&unhindered, CLIENTS_PER_SHARD, flags).await;
            rates.0.push(rate);
            cpu
        })
        .await;
        println!("    on 8 shards that do not sleep: {rates:.0} a second, {cpu:.0} µs of router CPU for each");
    }
}

async fn with_schema(server: &Postgres, shards: usize, settings: &str) -> (Cluster, Proxy) {
    let cluster = proxy::cluster(server, shards).await;
    let router = Proxy::router(Config::new(&cluster).database("preset = 'dbos'").database(settings)).await;
    run_program(&router.url, &[]).await;
    (cluster, router)
}

/// Returns workflows a second, and the router's microseconds of CPU for each.
async fn load(router: &Proxy, clients: usize, flags: &[&str]) -> (f64, f64) {
    let seconds = std::env::var("DBOS_SECONDS").unwrap_or_else(|_| "20".into());
    let (clients, before) = (clients.to_string(), router.cpu());
    let output = run_program(&router.url, &[&["--clients", &clients, "--seconds", &seconds][..], flags].concat()).await;
    let figures: Vec<f64> = output.split_whitespace().map(|figure| figure.parse().unwrap()).collect();
    (figures[1], (router.cpu() - before) / figures[0])
}

async fn run_program(url: &str, arguments: &[&str]) -> String {
    let mut command = Command::new("target/clients/bin/python");
    command.args(["benches/dbos_load.py", url]).args(arguments);
    let output = command.output().await.expect("scripts/bench installs the SDK");
    assert!(output.status.success(), "the load failed: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}
