//! Stock pgbench, with the example config.

use tokio::process::Command;

use crate::support::{Cluster, Config, Router, Sql, connect, patiently, program};

async fn pgbench(url: &str, arguments: &str) {
    let output =
        Command::new(program("pgbench").unwrap()).args(arguments.split(' ')).arg(url).kill_on_drop(true).output();
    let output = patiently("pgbench", output).await.unwrap();
    assert!(output.status.success(), "pgbench {arguments}: {}", String::from_utf8_lossy(&output.stderr));
}

#[tokio::test]
async fn stock_pgbench_loads_and_runs_and_the_balances_add_up() {
    let cluster = Cluster::new(3).await;
    let example = format!("[server]\nlisten = \"{{listen}}\"\n{}", include_str!("../../../config/pgbench.toml"));
    let point_at = |config: Config, shard| {
        config.replace(&format!("postgres://postgres@127.0.0.1:5432/pgbench_{shard}"), &cluster.url(shard))
    };
    let router = Router::start((0..3).fold(Config::from_text(&example), point_at)).await;
    let url = router.url_as("postgres", "secret", "pgbench");
    pgbench(&url, "-i -s 1").await;
    for mode in ["simple", "extended", "prepared"] {
        pgbench(&url, &format!("-n -c 4 -t 20 -M {mode}")).await;
    }
    pgbench(&url, "-n -S -c 2 -t 20").await;
    let client = connect(&url).await;
    let moved = client.value("SELECT sum(delta) FROM pgbench_history").await;
    let totals = "SELECT (SELECT sum(abalance) FROM pgbench_accounts), (SELECT sum(tbalance) FROM pgbench_tellers), \
                  (SELECT sum(bbalance) FROM pgbench_branches), (SELECT count(*) FROM pgbench_accounts), \
                  (SELECT count(*) FROM pgbench_history)";
    assert_eq!(client.value(totals).await, format!("{moved}|{moved}|{moved}|100000|240"));
}
