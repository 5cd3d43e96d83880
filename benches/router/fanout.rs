//! How time and throughput change with the number of shards and routers. Shards sleep, so that the machine's cores are no limit.

use futures_util::future::join_all;

use crate::pgbench::Load;
use crate::proxy::{self, Proxy};
use crate::report::{Series, alternate};
use crate::support::{Config, Postgres};

/// True after 20 ms, once for each statement.
const SLOW: &str = "(SELECT pg_sleep(0.02)::text = '')";

pub fn slow_keyed_read() -> String {
    format!("SELECT balance FROM accounts WHERE shard_key = :key AND {SLOW};")
}

pub async fn page(server: &Postgres) {
    let routers = [proxy::loaded_router(server, 8, "").await, proxy::loaded_router(server, 1, "").await];
    let script = format!("SELECT * FROM accounts WHERE {SLOW} ORDER BY opened DESC LIMIT 50;");
    let load = Load { clients: 1, seconds: 2, ..Load::new(&script) };
    let [eight, one] =
        alternate(async |which| Series(load.latencies(&routers[which].1.url).await).quantile(0.5) / 1000.0).await;
    println!("A page of 50: 8 shards {eight:.1} ms, 1 shard {one:.1} ms, ratio {}", eight.over(&one));
}

pub async fn scaling(server: &Postgres) {
    const SHARDS: [usize; 3] = [1, 8, 32];
    let script = slow_keyed_read();
    let mut routers = Vec::new();
    for shards in SHARDS {
        routers.push(proxy::loaded_router(server, shards, "pool_size = 2").await);
    }
    let mut cpu = SHARDS.map(|_| Series::default());
    let rates: [Series; 3] = alternate(async |which| {
        // pgbench's logins, one after another, come out of its time.
        let (router, clients) = (&routers[which].1, 24 * SHARDS[which]);
        let load = Load { clients, seconds: 6 + clients as u32 / 40, ..Load::new(&script) };
        let mut rate = 0.0;
        let spent = router.cpu_for_each(async {
            let outcome = load.run(&router.url, false).await;
            rate = outcome.per_second;
            outcome.transactions
        });
        cpu[which].0.push(spent.await);
        rate
    })
    .await;
    for ((shards, rate), cpu) in SHARDS.iter().zip(&rates).zip(cpu) {
        let linear = rate.with(&rates[0], |rate, alone| 100.0 * rate / alone / *shards as f64);
        println!("{shards} shards: {rate:.0} queries a second, {linear:.0}% of linear, {cpu:.0} µs of CPU each");
    }
}

/// Each router has its own connections and clients, so together they do twice the work unless one waits for the other.
pub async fn two_routers(server: &Postgres) {
    const POOL: &str = "pool_size = 8";
    let (shards, first) = proxy::loaded_router(server, 2, POOL).await;
    let routers = [first, Proxy::router(Config::new(&shards).database(POOL)).await];
    let script = slow_keyed_read();
    let load = Load { clients: 48, seconds: 4, ..Load::new(&script) };
    let mut first_shares = Series::default();
    let [one, two] = alternate(async |which| {
        let rates = join_all(routers[..=which].iter().map(|router| load.per_second(&router.url))).await;
        if let [first, second] = rates[..] {
            first_shares.0.push(100.0 * first / (first + second));
        }
        rates.iter().sum()
    })
    .await;
    println!("Queries a second: one router {one:.0}, two {two:.0}, ratio {}", two.over(&one));
    println!("The first of the two served {first_shares:.0}%");
}
