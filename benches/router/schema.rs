//! What a schema change costs in a database of 1,000 tables, over what it costs in one of 10.

use std::fs;

use tokio_postgres::Client;

use crate::proxy::{self, Proxy};
use crate::report::{Series, alternate};
use crate::support::{Cluster, Config, Postgres, Sql, connect};

const SIZES: [usize; 2] = [10, 1000];
const REPEATS: usize = 10;
/// Each leaves the schema as it found it. Statements with a semicolon between them are sent one by one.
const CHANGES: [(&str, &str); 9] = [
    ("CREATE and DROP TABLE", "CREATE TABLE new (shard_key text PRIMARY KEY, id serial, body text); DROP TABLE new"),
    ("Temporary table", "CREATE TEMP TABLE new (id int); DROP TABLE new"),
    ("Empty DO", "DO 'BEGIN END'"),
    ("Columns, in a transaction", "BEGIN; ALTER TABLE t1 ADD new int; ALTER TABLE t1 DROP new; COMMIT"),
    ("Index", "CREATE INDEX new ON t2 (body); DROP INDEX new"),
    (
        "View and function",
        "CREATE VIEW new AS TABLE t3; CREATE FUNCTION new() RETURNS int RETURN 1; DROP VIEW new; DROP FUNCTION new",
    ),
    ("Type", "CREATE TYPE new AS ENUM ('a'); ALTER TYPE new ADD VALUE 'b'; DROP TYPE new"),
    ("GRANT and COMMENT", "GRANT SELECT ON t4 TO PUBLIC; COMMENT ON TABLE t4 IS 'a table'"),
    (
        "DO that catches errors",
        "DO 'BEGIN ALTER TABLE t5 ALTER body SET DEFAULT 1;EXCEPTION WHEN others THEN NULL;END'",
    ),
];

/// Two shards on a server of their own, and two routers, of which the second only follows.
struct Database {
    client: Client,
    routers: [Proxy; 2],
    _cluster: Cluster,
    server: Postgres,
}

impl Database {
    async fn with_tables(count: usize) -> Self {
        let server = Postgres::new(&["shared_preload_libraries = ''", "autovacuum = off"]);
        let cluster = proxy::cluster(&server, 2).await;
        for shard in 0..2 {
            let client = cluster.connect(shard).await;
            for table in 0..count {
                client
                    .run(&format!("CREATE TABLE t{table} (shard_key text PRIMARY KEY, n int DEFAULT 1, body text)"))
                    .await;
            }
        }
        let routers = [Proxy::router(Config::new(&cluster)).await, Proxy::router(Config::new(&cluster)).await];
        Self { client: connect(&routers[0].url).await, routers, _cluster: cluster, server }
    }

    /// The milliseconds of CPU that both routers and the server have used.
    fn cpu(&self) -> f64 {
        let pid = fs::read_to_string(self.server.folder().join("data/postmaster.pid")).unwrap();
        let pid = pid.lines().next().unwrap();
        let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
        let nanoseconds =
            |pid| fs::read_to_string(format!("/proc/{pid}/schedstat")).ok()?.split(' ').next()?.parse().ok();
        let running: f64 = children.split_whitespace().filter_map(|pid| -> Option<f64> { nanoseconds(pid) }).sum();
        // The time of the processes that have ended is counted in hundredths of a second.
        let status = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
        let ended: f64 = status.split(' ').skip(15).take(2).map(|ticks| ticks.parse::<f64>().unwrap()).sum();
        running / 1e6 + ended * 10.0 + self.routers.iter().map(Proxy::cpu).sum::<f64>() / 1e3
    }

    async fn cpu_for_each_statement(&self, script: &str) -> f64 {
        let (before, statements) = (self.cpu(), script.split("; "));
        for sql in std::iter::repeat_n(statements.clone(), REPEATS).flatten() {
            self.client.run(sql).await;
        }
        (self.cpu() - before) / (REPEATS * statements.count()) as f64
    }
}

pub async fn changes() {
    let databases = [Database::with_tables(SIZES[0]).await, Database::with_tables(SIZES[1]).await];
    println!("CPU for each statement, of the router that runs it, a second router and two shards:");
    for (label, script) in CHANGES {
        let [few, many]: [Series; 2] =
            alternate(async |which| databases[which].cpu_for_each_statement(script).await).await;
        println!(
            "{label}: {} tables {few:.1} ms, {} tables {many:.1} ms, ratio {}",
            SIZES[0],
            SIZES[1],
            many.over(&few)
        );
    }
}
