//! Sources and targets with standbys: nothing that was acknowledged is lost when one is promoted.

use tokio_postgres::Client;

use super::faults::pause_at;
use super::{assert_says, databases, reshard, server};
use crate::support::{Cluster, Config, Postgres, Router, Sql, eventually};

const NOTES: &str = "CREATE TABLE notes (shard_key varchar PRIMARY KEY)";

/// Whether a statement that matches the pattern waits for a standby.
async fn waits_for_standby(admin: &Client, pattern: &str) -> bool {
    !admin
        .rows(&format!("SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND query ~ '{pattern}'"))
        .await
        .is_empty()
}

async fn with_synchronous_standby() -> (Postgres, Postgres) {
    let primary = server();
    let standby = primary.standby(&["max_connections = 300"]);
    primary.require_standby("*").await;
    (primary, standby)
}

#[tokio::test]
async fn the_stream_of_changes_never_stands_in_for_a_synchronous_standby() {
    let ((primary, standby), targets) = (with_synchronous_standby().await, server());
    let (old, new) = (databases(&primary, 1).await, databases(&targets, 2).await);
    let router = Router::start(Config::new(&old)).await;
    let (blocker, admin, writer) = (router.connect().await, old.connect(0).await, old.connect(0).await);
    blocker.run(NOTES).await;
    // This puts the cutover off, while the changes go on being followed.
    blocker.run("BEGIN; TABLE notes").await;
    let meanwhile = async {
        let step = "SELECT progress ->> 'step' FROM shardwire.reshard";
        eventually("the copy is done", async || admin.rows(step).await == ["cutting_over"]).await;
        let position = admin.value("SELECT pg_current_wal_lsn()").await;
        let advanced = format!("SELECT bool_and(confirmed_flush_lsn > '{position}') FROM pg_replication_slots");
        eventually("the slot lets go of WAL", async || admin.value(&advanced).await == "t").await;

        standby.stop();
        let outage = async {
            eventually("the write waits", async || waits_for_standby(&admin, "INSERT INTO notes").await).await;
            let stream = "FROM pg_stat_replication WHERE application_name ~ 'shardwire'";
            // Long enough for the stream to report several times.
            admin.run("SELECT pg_sleep(3)").await;
            assert!(waits_for_standby(&admin, "INSERT INTO notes").await);
            assert_eq!(admin.value(&format!("SELECT sync_state {stream}")).await, "async");
            standby.start();
        };
        tokio::join!(writer.run("INSERT INTO notes VALUES ('kept')"), outage);
        blocker.run("COMMIT").await;
    };
    let (config, urls) = (router.config(), new.urls());
    tokio::join!(reshard(&config, &urls, &["--yes", "--max-pause-ms", "1000"]), meanwhile).0.success();
    assert_eq!(blocker.value("TABLE notes").await, "kept");
}

#[tokio::test]
async fn the_cutover_waits_until_the_targets_standby_has_the_rows() {
    let (sources, (primary, standby)) = (server(), with_synchronous_standby().await);
    let (old, new) = (databases(&sources, 1).await, databases(&primary, 1).await);
    let (direct, admin) = (old.connect(0).await, primary.connect("postgres").await);
    direct.run(NOTES).await;
    admin.run(&format!("ALTER DATABASE {} SET synchronous_commit = local", new.name(0))).await;
    let config = Config::new(&old);
    let outage = async {
        standby.stop();
        direct.run("INSERT INTO notes VALUES ('kept')").await;
    };
    let recovery = async {
        eventually("the last changes wait", async || waits_for_standby(&admin, "SET format = format").await).await;
        standby.start();
    };
    tokio::join!(pause_at("held", &config, &new, &[], outage), recovery).0.success();
    primary.crash();
    standby.pg_ctl(&["promote"]);
    let router = Router::start(config.shards(&[standby.url(new.name(0))])).await;
    assert_eq!(router.connect().await.value("TABLE notes").await, "kept");
}

#[tokio::test]
async fn routers_do_not_follow_a_map_that_no_standby_has() {
    let ((primary, standby), targets) = (with_synchronous_standby().await, server());
    let (old, new) = (databases(&primary, 1).await, databases(&targets, 1).await);
    let router = Router::start(Config::new(&old)).await;
    let (config, admin) = (router.config(), primary.connect("postgres").await);
    let cancel = async {
        // The report of progress waits too, with a lock on a row that the map needs.
        let cancel = "SELECT pg_cancel_backend(pid) FROM pg_stat_activity
                      WHERE wait_event = 'SyncRep' AND query ~ '^WITH settled|SET progress'";
        let both = "SELECT count(DISTINCT application_name) FROM pg_stat_activity
                    WHERE wait_event = 'SyncRep' AND query ~ 'emit_message.*shardwire.reshard'";
        eventually("the router and the command wait", async || {
            admin.run(cancel).await;
            admin.value(both).await == "2"
        })
        .await;
        assert!(!router.log().contains("now following"));
        standby.start();
    };
    tokio::join!(pause_at("sequences", &config, &new, &[], async { standby.stop() }), cancel).0.success();
    eventually("the router follows", async || router.log().contains("now following")).await;
}

#[tokio::test]
async fn a_promotion_ends_a_reshard_that_still_reads_the_former_primary() {
    let (steady, primary) = (server(), server());
    let (old, new) = (Cluster::on(&[&steady, &primary]).await, databases(&steady, 1).await);
    Router::start(Config::new(&old)).await.connect().await.run(NOTES).await;
    let standby = primary.standby(&["max_connections = 300"]);
    let config = Config::new(&old).shards(&[old.url(0), primary.url_with(&standby, old.name(1))]);
    let promote = async {
        standby.pg_ctl(&["promote"]);
        standby.connect(old.name(1)).await.run(&format!("INSERT INTO notes VALUES ('{}')", old.key_on(1))).await;
        let home = old.connect(0).await;
        eventually("it is undone", async || home.rows("SELECT FROM shardwire.reshard").await.is_empty()).await;
    };
    assert_says(&pause_at("compared", &config, &new, &[], promote).await.failure(), "a standby was promoted");
    reshard(&config, &new.urls(), &["--yes"]).await.success();
    assert_eq!(new.on_each("SELECT count(*) FROM notes").await, [["1"]]);
}
