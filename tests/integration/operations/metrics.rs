//! Metrics, probes and logs.

use serde_json::Value;
use tokio::net::TcpStream;

use super::{Http, NOTES, cluster, read_note};
use crate::support::{Cluster, Config, Postgres, Router, Sql, connect, eventually, frame};

#[tokio::test]
async fn requests_are_counted_by_kind_and_shard() {
    let cluster = cluster().await;
    let (config, http) = Http::add_to(Config::new(&cluster).database("multi_shard = 'refuse'"));
    let router = Router::start(config).await;
    let client = router.connect().await;
    for key in cluster.keys_on(1).take(3) {
        client.run(&read_note(&key)).await;
    }
    client.run(&format!("SELECT pg_sleep(0.3), count(*) FROM notes WHERE shard_key = '{}'", cluster.key_on(0))).await;
    let series = http.scrape().await;
    let relayed =
        |part, labels| series[&format!(r#"request_duration_seconds_{part}{{database="app",kind="relay",{labels}}}"#)];
    assert_eq!([relayed("count", r#"shard="0""#), relayed("count", r#"shard="1""#)], [1.0, 3.0]);
    assert_eq!([relayed("bucket", r#"shard="0",le="0.25""#), relayed("bucket", r#"shard="0",le="+Inf""#)], [0.0, 1.0]);
    assert!(relayed("sum", r#"shard="0""#) >= 0.3);
    assert_eq!(series[r#"plan_cache_misses_total{database="app"}"#], 2.0);
    assert_eq!(series[r#"plan_cache_hits_total{database="app"}"#], 2.0);
    let idle = r#"clients{database="app",state="idle"}"#;
    eventually("the client counts as idle", async || http.scrape().await[idle] == 1.0).await;

    assert_eq!(client.code("SELECT body FROM notes").await, "0A000");
    assert_eq!(client.code("DO $$ BEGIN RAISE feature_not_supported; END $$").await, "0A000");
    client.run("SET shardwire.multi_shard = allow").await;
    client.run("SELECT body FROM notes").await;
    let series = http.scrape().await;
    assert_eq!(series[r#"request_duration_seconds_count{database="app",kind="merge",shard="several"}"#], 1.0);
    assert_eq!([series[r#"refusals_total{database="app"}"#], series[r#"errors_total{database="app"}"#]], [1.0, 2.0]);
}

#[tokio::test]
async fn a_wait_for_a_pool_is_measured_even_if_it_times_out() {
    let cluster = cluster().await;
    let (config, http) = Http::add_to(Config::new(&cluster).database("pool_size = 1").server("pool_timeout_ms = 1500"));
    let router = Router::start(config).await;
    let (holder, waiter, read) = (router.connect().await, router.connect().await, read_note(&cluster.key_on(1)));
    holder.run(&format!("BEGIN; {read}")).await;
    assert_eq!(waiter.code(&read).await, "53300");
    let series = http.scrape().await;
    assert!(series[r#"pool_wait_seconds_sum{database="app",shard="1"}"#] >= 1.5);
    assert_eq!(series[r#"pool_connections{database="app",shard="1",state="active"}"#], 1.0);
}

#[tokio::test]
async fn a_name_cannot_break_out_of_its_label() {
    let cluster = cluster().await;
    let (config, http) = Http::add_to(Config::new(&cluster).replace("\"app\"", r#"'a"} 1\b'"#));
    let _router = Router::start(config).await;
    assert_eq!(http.scrape().await[r#"paused{database="a\"} 1\\b"}"#], 0.0);
}

#[tokio::test]
async fn a_router_is_ready_while_any_shard_is_up_and_silent_connections_keep_no_probe_out() {
    let servers = [Postgres::new(&[]), Postgres::new(&[])];
    let cluster = Cluster::on(&[&servers[0], &servers[1]]).await;
    cluster.on_each(NOTES).await;
    let (config, http) = Http::add_to(Config::new(&cluster));
    let _router = Router::start(config).await;
    assert_eq!(http.get("/nothing").await.0, 404);
    let mut silent = Vec::new();
    for _ in 0..200 {
        silent.push(TcpStream::connect(("127.0.0.1", http.0)).await.unwrap());
    }
    assert_eq!(http.get("/readyz?verbose").await, (200, "ready\n".into()));

    servers[1].stop();
    eventually("shard 1 is down", async || http.scrape().await[r#"shard_up{database="app",shard="1"}"#] == 0.0).await;
    assert_eq!(http.get("/readyz").await, (200, "ready\nshard 1 of \"app\" is down\n".into()));
    servers[0].stop();
    eventually("the router is not ready", async || http.get("/readyz").await.0 == 503).await;
    assert_eq!(http.get("/livez").await.0, 200);
    servers[1].start();
    eventually("the router is ready again", async || http.get("/readyz").await.0 == 200).await;
}

#[tokio::test]
async fn a_commit_is_in_doubt_until_its_decider_is_back() {
    let servers = [Postgres::new(&[]), Postgres::new(&[])];
    let cluster = Cluster::on(&[&servers[0], &servers[1]]).await;
    cluster.on_each(NOTES).await;
    let (config, http) = Http::add_to(Config::new(&cluster));
    let router = Router::start(config).await;
    let (mut client, coordinator) = (router.wire().await, cluster.connect(1).await);
    let insert = |shard| format!("INSERT INTO notes VALUES ('{}', 'whole')", cluster.key_on(shard));
    client.query(&format!("BEGIN; {}; {}", insert(0), insert(1))).await;

    // A standby that never comes keeps the coordinator from answering.
    coordinator.run("ALTER SYSTEM SET synchronous_standby_names = 'nobody'").await;
    coordinator.run("SELECT pg_reload_conf()").await;
    let probe = cluster.connect(1).await;
    tokio::spawn(async move { while probe.try_rows("CREATE TABLE probe (); DROP TABLE probe").await.is_ok() {} });
    let stuck = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
    eventually("commits wait for the standby", async || coordinator.value(stuck).await == "1").await;
    client.send(&[frame::query("COMMIT")]).await;
    eventually("the coordinator has committed", async || coordinator.value(stuck).await == "2").await;
    servers[1].crash();

    assert_eq!(frame::error_code(&client.until("Z").await).unwrap(), "08007");
    let in_doubt = async || http.scrape().await[r#"commits_in_doubt{database="app"}"#];
    eventually("the commit is in doubt", async || in_doubt().await == 1.0).await;
    assert_eq!(http.scrape().await[r#"unknown_commits_total{database="app"}"#], 1.0);
    servers[1].write_file("postgresql.auto.conf", "");
    servers[1].start();
    eventually("recovery has finished it", async || in_doubt().await == 0.0).await;
    assert_eq!(cluster.on_each("SELECT body FROM notes").await, [["whole"], ["whole"]]);
}

#[tokio::test]
async fn slow_statements_are_logged_as_json_without_values() {
    let cluster = cluster().await;
    let settings = "slow_statement_ms = 200\nlog_format = 'json'\nlog_level = 'trace'";
    let router = Router::start(Config::new(&cluster).server(settings)).await;
    let client = connect(&format!("{}?application_name=shop", router.url())).await;
    client.run("SET app.token = hunter2; SELECT pg_sleep(0.25), 'hunter2' /* hunter2 */").await;
    let keyed = "SELECT pg_sleep(0.25), count(*) FROM notes WHERE shard_key = $1 AND body = $2";
    client.query(keyed, &[&cluster.key_on(1), &"hunter2"]).await.unwrap();

    let log = router.log();
    assert!(!log.contains("hunter2") && !log.contains("secret"), "{log}");
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let line = |statement: &str| lines.iter().find(|line| line["statement"] == statement).expect(&log);
    assert!(line("SET app.token = ?; SELECT pg_sleep(?), ?")["duration_ms"].as_f64().unwrap() >= 250.0);
    let keyed = line(&keyed.replace("0.25", "?"));
    assert_eq!(["application", "kind", "shard"].map(|name| &keyed[name]), ["shop", "relay", "1"]);
}

#[tokio::test]
async fn a_line_break_in_a_name_cannot_forge_a_line_of_the_text_log() {
    let cluster = cluster().await;
    let router = Router::start(Config::new(&cluster).server("slow_statement_ms = 1")).await;
    router.connect().await.run("SELECT pg_sleep(0.01) AS \"a\nforged\"").await;
    assert!(router.log().contains(r#"AS \"a\nforged\""#), "{}", router.log());
}
