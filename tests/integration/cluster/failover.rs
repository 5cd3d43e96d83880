//! Shards with several hosts, of which a standby is promoted.

use super::failures::{Frozen, answers_again};
use super::{note_on, with_notes};
use crate::support::{Cluster, Config, Postgres, Router, Sql, eventually, patiently, program};

const PORT: &str = "SELECT inet_server_port()";

/// One shard, whose URL lists the primary first.
async fn with_standby(primary: &Postgres) -> (Cluster, Postgres, Config) {
    let cluster = with_notes(Cluster::on(&[primary]).await).await;
    drop(Router::start(Config::new(&cluster)).await);
    let standby = primary.standby(&[]);
    let config = Config::new(&cluster).shards(&[primary.url_with(&standby, cluster.name(0))]);
    (cluster, standby, config)
}

#[tokio::test]
async fn the_router_finds_a_promoted_standby() {
    let (steady, primary) = (Postgres::new(&[]), Postgres::new(&[]));
    let cluster = with_notes(Cluster::on(&[&steady, &primary]).await).await;
    drop(Router::start(Config::new(&cluster)).await);
    let standby = primary.standby(&[]);
    let hosts = format!("127.0.0.1:{},127.0.0.1:{}", standby.port(), primary.port());
    let urls = [cluster.url(0), format!("postgres://postgres@{hosts}/{}", cluster.name(1))];
    let router = Router::start(Config::new(&cluster).shards(&urls)).await;
    let (client, bystander) = (router.connect().await, router.connect().await);
    let write =
        format!("UPDATE notes SET body = body WHERE shard_key = '{}' RETURNING inet_server_port()", cluster.key_on(1));
    assert_eq!(client.value(&write).await, primary.port().to_string());

    bystander.run(&format!("BEGIN; {}", note_on(&cluster, 0))).await;
    primary.stop();
    eventually("the standby is turned down", async || client.error(&write).await.message().contains("read-only")).await;
    standby.pg_ctl(&["promote"]);
    answers_again(&client, &write).await;
    assert_eq!(client.value(&write).await, standby.port().to_string());
    assert_eq!(bystander.value(&format!("{}; COMMIT", note_on(&cluster, 0))).await, "0");
}

#[tokio::test]
async fn a_former_primary_that_comes_back_writable_is_never_used() {
    let primary = Postgres::new(&[]);
    let (_cluster, standby, config) = with_standby(&primary).await;
    primary.stop();
    standby.pg_ctl(&["promote"]);
    let mut router = Router::start(config).await;
    primary.start();
    router.signal(libc::SIGHUP);
    eventually("the reload", async || router.log().contains("reloaded the config")).await;
    // Each open transaction makes the next client take a new connection.
    let mut clients = Vec::new();
    for _ in 0..3 {
        let client = router.connect().await;
        assert_eq!(client.value("BEGIN; SELECT inet_server_port()").await, standby.port().to_string());
        clients.push(client);
    }

    let client = router.connect().await;
    standby.stop();
    let is_turned_down = async || client.error(PORT).await.message().contains("former primary");
    eventually("the former primary is turned down", is_turned_down).await;
    standby.start();
    answers_again(&client, PORT).await;
    assert_eq!(client.value(PORT).await, standby.port().to_string());

    router.restart().await;
    assert_eq!(router.connect().await.value(PORT).await, standby.port().to_string());
}

#[tokio::test]
async fn a_primary_that_still_answers_or_hangs_is_left_for_a_promoted_standby() {
    for hangs in [false, true] {
        let primary = Postgres::new(&[]);
        let (cluster, standby, config) = with_standby(&primary).await;
        let router = Router::start(config.server("shard_timeout_ms = 900000")).await;
        let (client, straggler) = (router.connect().await, router.connect().await);
        straggler.run(&format!("BEGIN; DELETE FROM notes WHERE shard_key = '{}'", cluster.key_on(0))).await;
        assert_eq!(client.value(PORT).await, primary.port().to_string());
        let mut listener = router.wire().await;
        listener.query("LISTEN news").await;
        let successor = standby.connect(cluster.name(0)).await;
        let monitor = "SELECT FROM pg_stat_activity WHERE application_name ~ 'failover monitor'";
        eventually("the standby is watched", async || successor.rows(monitor).await.len() == 1).await;

        let frozen = if hangs { Some(Frozen::new(&primary).await) } else { None };
        standby.pg_ctl(&["promote"]);
        eventually("the router moves", async || router.log().contains("moved from")).await;
        let announce = async {
            loop {
                successor.run("NOTIFY news; SELECT pg_sleep(0.02)").await;
            }
        };
        tokio::select! {
            heard = patiently("a notification", listener.receive()) => assert_eq!(heard.unwrap().tag, b'A'),
            () = announce => {}
        }
        drop(frozen);
        assert_eq!(client.value(PORT).await, standby.port().to_string());
        assert!(straggler.try_rows("COMMIT").await.is_err());
    }
}

#[tokio::test]
async fn a_reshard_takes_its_schema_from_the_promoted_host() {
    let (primary, targets) = (Postgres::new(&[]), Postgres::new(&[]));
    let (cluster, standby, config) = with_standby(&primary).await;
    standby.pg_ctl(&["promote"]);
    standby.connect(cluster.name(0)).await.run("CREATE VIEW newer AS SELECT 7").await;
    let (new, pg_dump) = (Cluster::on(&[&targets]).await, program("pg_dump").unwrap());
    config.run(&["reshard", "--yes", "--pg-dump", pg_dump.to_str().unwrap(), "--to", &new.url(0)]).await.success();
    assert_eq!(new.on_each("TABLE newer").await, [["7"]]);
}
