//! The standard work that crosses shards: pgbench's TPC-B, a page of its accounts, and sysbench's `oltp_read_write`.

use tokio::process::Command;

use crate::pgbench::{Load, seconds};
use crate::report::number_in;
use crate::support::{Cluster, Config, Sql, connect, program};

pub const SHARDS: usize = 4;
const CLIENTS: usize = 8;

/// Each key has a colo of its own.
const KEYS: [(&str, &str); 5] = [
    ("pgbench_accounts", "aid"),
    ("pgbench_history", "aid"),
    ("pgbench_tellers", "tid"),
    ("pgbench_branches", "bid"),
    ("sbtest1", "id"),
];

fn scale() -> u32 {
    number_in("SCALE", 10)
}

pub fn config(cluster: &Cluster) -> Config {
    KEYS.iter().fold(Config::new(cluster), |config, (table, key)| {
        let rule = format!("database = 'app'\nname = '{table}'\ncolumn = '{key}'\ncolo = '{key}'");
        config.append(&format!("[[sharded_tables]]\n{rule}"))
    })
}

pub async fn load_pgbench(url: &str) {
    output_of(Command::new(program("pgbench").unwrap()).args(["-i", "-q", "-s", &scale().to_string(), url])).await;
}

/// This and the next two return transactions a second.
pub async fn tpcb(url: &str) -> f64 {
    let scale = scale();
    let script = format!(
        "\\set aid random(1, 100000 * {scale})
         \\set bid random(1, {scale})
         \\set tid random(1, 10 * {scale})
         \\set delta random(-5000, 5000)
         BEGIN;
         UPDATE pgbench_accounts SET abalance = abalance + :delta WHERE aid = :aid;
         SELECT abalance FROM pgbench_accounts WHERE aid = :aid;
         UPDATE pgbench_tellers SET tbalance = tbalance + :delta WHERE tid = :tid;
         UPDATE pgbench_branches SET bbalance = bbalance + :delta WHERE bid = :bid;
         INSERT INTO pgbench_history (tid, bid, aid, delta, mtime) VALUES (:tid, :bid, :aid, :delta, CURRENT_TIMESTAMP);
         END;"
    );
    prepared(&script).per_second(url).await
}

pub async fn page(url: &str) -> f64 {
    prepared("SELECT * FROM pgbench_accounts WHERE aid > :key ORDER BY aid LIMIT 50;").per_second(url).await
}

pub async fn read_write(url: &str) -> f64 {
    let report = output_of(sysbench(url).args([&format!("--time={}", seconds()), "run"])).await;
    let line = report.lines().find(|line| line.contains("transactions:")).unwrap();
    line.split('(').nth(1).unwrap().split(' ').next().unwrap().parse().unwrap()
}

pub async fn load_sysbench(url: &str) {
    output_of(sysbench(url).arg("prepare")).await;
    connect(url).await.run("VACUUM ANALYZE sbtest1").await;
}

fn prepared(script: &str) -> Load<'_> {
    Load { mode: "prepared", clients: CLIENTS, ..Load::new(script) }
}

fn sysbench(url: &str) -> Command {
    let login: tokio_postgres::Config = url.parse().unwrap();
    let mut command = Command::new("sysbench");
    command.args(["oltp_read_write", "--db-driver=pgsql", "--pgsql-host=127.0.0.1", "--auto_inc=off"]).args([
        format!("--pgsql-port={}", login.get_ports()[0]),
        format!("--pgsql-user={}", login.get_user().unwrap()),
        format!("--pgsql-password={}", String::from_utf8_lossy(login.get_password().unwrap_or(b"none"))),
        format!("--pgsql-db={}", login.get_dbname().unwrap()),
        format!("--table-size={}", 10_000 * scale()),
        format!("--threads={CLIENTS}"),
    ]);
    command
}

async fn output_of(command: &mut Command) -> String {
    let output = command.output().await.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes).into_owned());
    assert!(output.status.success(), "{command:?} failed:\n{stdout}{stderr}");
    stdout
}
