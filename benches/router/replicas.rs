//! How many more reads shards of fixed capacity serve with a standby each.

use crate::fanout::slow_keyed_read;
use crate::pgbench::Load;
use crate::proxy::{self, Proxy};
use crate::report::alternate;
use crate::support::{Config, Postgres};

const WRITE: &str = "UPDATE accounts SET balance = balance + 1 WHERE shard_key = :key;\n\\sleep 10 ms";

pub async fn reads() {
    let primary = Postgres::new(&[]);
    let standby = primary.standby(&[]);
    let cluster = proxy::cluster(&primary, 2).await;
    let urls = [0, 1].map(|shard| primary.url_with(&standby, cluster.name(shard)));
    let config = Config::new(&cluster).shards(&urls).database("pool_size = 2");
    let writing = Proxy::router(config.clone()).await;
    proxy::load(&writing.url).await;
    let routers = [Proxy::router(config.clone().database("replica_reads = true")).await, Proxy::router(config).await];
    let script = slow_keyed_read();
    let reads = Load { clients: 32, seconds: 6, ..Load::new(&script) };
    let writes = Load { script: WRITE, clients: 2, ..reads };
    let [with, without] =
        alternate(async |which| tokio::join!(reads.per_second(&routers[which].url), writes.per_second(&writing.url)).0)
            .await;
    println!(
        "Reads a second, beside writes: with standbys {with:.0}, without {without:.0}, ratio {}",
        with.over(&without)
    );
}
