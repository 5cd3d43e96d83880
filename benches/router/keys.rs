//! What keys across shards cost: each figure is the throughput of a table with such keys, over that of the same table
//! with the shard key in its keys.

use std::time::Instant;

use bytes::Bytes;
use futures_util::SinkExt;

use crate::pgbench::Load;
use crate::proxy::{self, KEYS, Proxy};
use crate::report::{Series, alternate};
use crate::support::{Config, Postgres, Sql, connect};

const SHARDS: usize = 8;
const TENANTS: u32 = 1000;
const COPIED_ROWS: u32 = 1_000_000;
/// What the keys of the two sets of tables start with.
const KINDS: [(&str, &str); 2] = [("across", ""), ("within", "shard_key, ")];

/// Each tenant has one parent, whose id is the tenant's key.
fn schema(kind: &str, key: &str) -> String {
    format!(
        "CREATE TABLE parents_{kind} (shard_key bigint, id bigserial, PRIMARY KEY ({key}id));
         CREATE TABLE children_{kind} (shard_key bigint, id bigserial, parent bigint, n int, PRIMARY KEY ({key}id),
             FOREIGN KEY ({key}parent) REFERENCES parents_{kind});
         CREATE TABLE names_{kind} (shard_key bigint, name text, body text, UNIQUE ({key}name));
         CREATE TABLE rows_{kind} (shard_key bigint, id bigint, n int, PRIMARY KEY ({key}id));
         INSERT INTO parents_{kind} SELECT n, n FROM generate_series(1, {TENANTS}) n;
         INSERT INTO rows_{kind} SELECT n, n, 0 FROM generate_series(1, {KEYS}) n"
    )
}

pub async fn costs(server: &Postgres) {
    let cluster = proxy::cluster(server, SHARDS).await;
    let router = Proxy::router(Config::new(&cluster)).await;
    let client = connect(&router.url).await;
    for (kind, key) in KINDS {
        for sql in schema(kind, key).split(';') {
            client.run(sql).await;
        }
    }
    client.run("VACUUM ANALYZE").await;
    let tenant = format!("\\set tenant random(1, {TENANTS})\n");
    let work = [
        (
            "Insert with a drawn id and a parent under the same key",
            format!("{tenant}INSERT INTO children_KIND (shard_key, parent) VALUES (:tenant, :tenant);"),
        ),
        ("Update of other columns", "UPDATE rows_KIND SET n = n + 1 WHERE shard_key = :key AND id = :key;".to_owned()),
        (
            "Insert with one given unique value",
            "\\set name random(1, 1000000000000000000)\nINSERT INTO names_KIND VALUES (:key, :name);".to_owned(),
        ),
    ];
    for (label, script) in work {
        compare(label, KINDS.map(|(kind, _)| script.replace("KIND", kind)), &router).await;
    }
    // These ids were not drawn, so the router must have found each row once.
    for first in (1..=KEYS).step_by(1000) {
        let ids: Vec<String> = (first..first + 1000).map(|id| id.to_string()).collect();
        client.run(&format!("SELECT count(*) FROM rows_across WHERE id = ANY ('{{{}}}')", ids.join(","))).await;
    }
    let selects = [
        "SELECT n FROM rows_across WHERE id = :key;",
        "SELECT n FROM rows_within WHERE shard_key = :key AND id = :key;",
    ];
    compare("SELECT by id, over a keyed SELECT", selects.map(str::to_owned), &router).await;

    let data = names(COPIED_ROWS);
    report("COPY with one unique column", alternate(async |which| copy_in(&router, KINDS[which].0, &data).await).await);
    for rows in [COPIED_ROWS / 10, COPIED_ROWS] {
        let fresh = Proxy::router(Config::new(&cluster)).await;
        copy_in(&fresh, KINDS[0].0, &names(rows)).await;
        println!("    the router's peak memory for {rows} rows: {:.1} MB", fresh.memory("VmHWM") / 1000.0);
    }
}

async fn compare(label: &str, scripts: [String; 2], router: &Proxy) {
    for script in &scripts {
        Load { seconds: 1, ..Load::new(script) }.transactions(&router.url).await;
    }
    report(label, alternate(async |which| Load::new(&scripts[which]).per_second(&router.url).await).await);
}

fn report(label: &str, [across, within]: [Series; 2]) {
    println!("{label}: {across:.0} against {within:.0} a second, ratio {}", across.over(&within));
}

fn names(rows: u32) -> Bytes {
    let line =
        |number: u32| format!("{}\tname{}\t{number:060}\n", number % TENANTS, number.wrapping_mul(2_654_435_761));
    (0..rows).map(line).collect::<String>().into()
}

/// Returns rows a second.
async fn copy_in(router: &Proxy, kind: &str, data: &Bytes) -> f64 {
    let client = connect(&router.url).await;
    client.run(&format!("TRUNCATE names_{kind}")).await;
    let started = Instant::now();
    let mut sink = std::pin::pin!(client.copy_in(&format!("COPY names_{kind} FROM STDIN")).await.unwrap());
    for chunk in data.chunks(64 << 10) {
        sink.send(data.slice_ref(chunk)).await.unwrap();
    }
    sink.finish().await.unwrap() as f64 / started.elapsed().as_secs_f64()
}
