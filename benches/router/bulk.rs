//! The speed of COPY, and the router's memory when a million rows pass through it.

use std::time::Instant;

use bytes::Bytes;
use futures_util::{SinkExt, TryStreamExt};

use crate::proxy::{self, Proxy};
use crate::report::alternate;
use crate::support::{Config, Postgres, Sql, connect};

const TABLE: &str =
    "CREATE TABLE events (shard_key varchar, id bigint, kind int, body text, PRIMARY KEY (shard_key, id))";

fn events(rows: u64) -> Bytes {
    let line = |id| format!("key{}\t{id}\t{}\t{:060}\n", id % 10_007, id % 100, id * 7919);
    (0..rows).map(line).collect::<String>().into()
}

/// Returns rows a second.
async fn copy_in(url: &str, data: &Bytes) -> f64 {
    let client = connect(url).await;
    client.run("TRUNCATE events").await;
    let started = Instant::now();
    let mut sink = std::pin::pin!(client.copy_in("COPY events FROM STDIN").await.unwrap());
    for chunk in data.chunks(64 << 10) {
        sink.send(data.slice_ref(chunk)).await.unwrap();
    }
    sink.finish().await.unwrap() as f64 / started.elapsed().as_secs_f64()
}

pub async fn copy(server: &Postgres) {
    let (shards, whole) = (proxy::cluster(server, 2).await, proxy::cluster(server, 1).await);
    let router = Proxy::router(Config::new(&shards)).await;
    let (urls, data) = ([router.url.clone(), whole.url(0)], events(1_000_000));
    for url in &urls {
        connect(url).await.run(TABLE).await;
    }
    let [through, direct] = alternate(async |which| copy_in(&urls[which], &data).await).await;
    println!("Rows a second: router {through:.0}, straight to Postgres {direct:.0}, ratio {}", through.over(&direct));
}

/// Each figure is the peak of a router that has done nothing else.
pub async fn memory(server: &Postgres) {
    let shards = proxy::cluster(server, 3).await;
    let first = Proxy::router(Config::new(&shards)).await;
    connect(&first.url).await.run(TABLE).await;
    for rows in [100_000, 1_000_000] {
        let router = Proxy::router(Config::new(&shards)).await;
        copy_in(&router.url, &events(rows)).await;
        println!("COPY in of {rows} rows: {:.1} MB", router.memory("VmHWM") / 1000.0);
        for (name, sql) in [
            ("Sorted scan", "SELECT * FROM events ORDER BY id"),
            ("GROUP BY into 100 groups", "SELECT kind, count(*), avg(id) FROM events GROUP BY kind"),
        ] {
            let router = Proxy::router(Config::new(&shards)).await;
            let client = connect(&router.url).await;
            client.simple_query_raw(sql).await.unwrap().try_for_each(async |_| Ok(())).await.unwrap();
            println!("{name} of {rows} rows: {:.1} MB", router.memory("VmHWM") / 1000.0);
        }
    }
}
