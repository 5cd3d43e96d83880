//! What many idle clients and many distinct statements cost.

use std::ops::Range;

use futures_util::{StreamExt, stream};

use crate::pgbench::{Load, SELECT};
use crate::proxy::{self, Proxy};
use crate::report::alternate;
use crate::support::{Config, Postgres, Sql, Wire, connect};

const IDLE_CLIENTS: usize = 10_000;
const STATEMENTS: u32 = 100_000;
const CACHE_BYTES: u32 = 16 << 20;

pub async fn idle_clients(server: &Postgres) {
    let (shards, crowded) = proxy::loaded_router(server, 2, "").await;
    let quiet = Proxy::router(Config::new(&shards)).await;
    let load = Load::new(SELECT);
    // Its crowd leaves again, so that both routers have opened as many shard connections.
    crowd(&quiet.url, load).await;
    load.transactions(&crowded.url).await;
    let before = crowded.memory("VmRSS");
    let _idle = crowd(&crowded.url, load).await;
    println!(
        "{:.1} kB for each of {IDLE_CLIENTS} idle clients",
        (crowded.memory("VmRSS") - before) / IDLE_CLIENTS as f64
    );
    let [beside, alone] = alternate(async |which| load.per_second([&crowded.url, &quiet.url][which]).await).await;
    println!("Queries a second: beside them {beside:.0}, without them {alone:.0}, ratio {}", beside.over(&alone));
}

/// The clients arrive under load, so that their streams are batched.
async fn crowd(url: &str, load: Load<'_>) -> Vec<Wire> {
    let arrive = async |_| {
        let mut wire = Wire::connect(url).await;
        wire.query(&format!("SELECT '{}' FROM accounts WHERE shard_key = 1", "x".repeat(1500))).await;
        wire
    };
    let arrivals = stream::iter(0..IDLE_CLIENTS).map(arrive).buffer_unordered(8).collect();
    tokio::join!(arrivals, Load { seconds: 20, ..load }.transactions(url)).0
}

pub async fn distinct_statements(server: &Postgres) {
    let (shards, _loader) = proxy::loaded_router(server, 2, "").await;
    let router = Proxy::router(Config::new(&shards).server(&format!("plan_cache_bytes = {CACHE_BYTES}"))).await;
    let client = connect(&router.url).await;
    let run = async |keys: Range<u32>, distinct: bool| {
        for key in keys {
            let label = if distinct { key } else { 0 };
            client
                .run(&format!("SELECT balance AS b{label} FROM accounts WHERE shard_key = {key} AND opened > 0"))
                .await;
        }
        f64::from(STATEMENTS)
    };
    let hit = router.cpu_for_each(run(0..STATEMENTS, false)).await;
    let before = router.memory("VmRSS");
    let miss = router.cpu_for_each(run(0..STATEMENTS, true)).await;
    let grown = (router.memory("VmHWM") - before) / 1024.0;
    println!("{STATEMENTS} distinct statements: grew by {grown:.1} MiB, with a cache of {} MiB", CACHE_BYTES >> 20);
    println!("CPU for each: {hit:.1} µs on a hit, {miss:.1} µs on a miss");
}
