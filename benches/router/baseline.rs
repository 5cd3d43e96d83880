//! The router beside another `shardwire` binary, such as the last release. Each has shards of its own.

use crate::pgbench::{Load, SELECT};
use crate::proxy::{self, Proxy};
use crate::report::{Series, alternate};
use crate::support::Postgres;
use crate::workloads::{self, SHARDS};

pub async fn compare(server: &Postgres) {
    let Ok(binary) = std::env::var("BASELINE") else {
        return println!("Set BASELINE to the path of another shardwire binary.");
    };
    let clusters = [proxy::cluster(server, SHARDS).await, proxy::cluster(server, SHARDS).await];
    let routers = [
        Proxy::router(workloads::config(&clusters[0])).await,
        Proxy::other_router(&binary, server, &workloads::config(&clusters[1])).await,
    ];
    for router in &routers {
        proxy::load(&router.url).await;
        workloads::load_pgbench(&router.url).await;
        Load { seconds: 1, ..Load::new(SELECT) }.transactions(&router.url).await;
    }

    let write = "UPDATE accounts SET balance = balance + 1 WHERE shard_key = :key;";
    for (label, script) in [
        ("a keyed SELECT", SELECT.to_owned()),
        ("a transaction under one key", format!("BEGIN;\n{write}\n{write}\nCOMMIT;")),
        (
            "two reads under REPEATABLE READ",
            format!("BEGIN ISOLATION LEVEL REPEATABLE READ;\n{SELECT}\n{SELECT}\nCOMMIT;"),
        ),
    ] {
        let cpu = alternate(async |which| {
            routers[which].cpu_for_each(Load::new(&script).transactions(&routers[which].url)).await
        });
        report(&format!("µs of CPU for {label}"), cpu.await);
    }

    report("Pages of 50 a second", alternate(async |which| workloads::page(&routers[which].url).await).await);
    report("TPC-B a second", alternate(async |which| workloads::tpcb(&routers[which].url).await).await);
    let mut pages = [Series::default(), Series::default()];
    let transactions = alternate(async |which| {
        let rates = tokio::join!(workloads::page(&routers[which].url), workloads::tpcb(&routers[which].url));
        pages[which].0.push(rates.0);
        rates.1
    })
    .await;
    report("Pages of 50 a second, beside TPC-B", pages);
    report("TPC-B a second, beside pages", transactions);
}

fn report(label: &str, [router, baseline]: [Series; 2]) {
    println!("{label}: {router:.1} against {baseline:.1}, ratio {}", router.over(&baseline));
}
