//! Restores all shards to a restore point, from base backups and archived WAL.

use std::time::Duration;

use futures_util::future::join_all;

use super::fail_points::{die_paying_out, pay_out_around};
use super::{Bank, OPENING_BALANCE, PREPARED};
use crate::support::{Cluster, Config, Postgres, Router, Sql, eventually, try_connect};

const SETTINGS: [&str; 2] = ["archive_mode = on", "archive_command = 'cp %p ..'"];
const TOTAL: i64 = 6 * OPENING_BALANCE;

/// Follows the runbook. The shards are those of `bank`, which has the first two on the first server.
async fn restore(bank: &Bank, servers: &[Postgres; 2], backups: &[Postgres; 2], name: &str) -> Router {
    for (server, backup) in servers.iter().zip(backups) {
        let settings = format!(
            "restore_command = 'cp {}/%f %p'\nrecovery_target_name = '{name}'\nrecovery_target_action = promote",
            server.folder().display()
        );
        backup.write_file("postgresql.auto.conf", &settings);
        backup.write_file("recovery.signal", "");
        backup.start();
    }
    join_all(backups.iter().map(|backup| {
        eventually("recovery has ended", async || match try_connect(&backup.url("postgres")).await {
            Ok(client) => client.value("SELECT pg_is_in_recovery()").await == "f",
            Err(_) => false,
        })
    }))
    .await;
    let urls = [0, 1, 2].map(|shard| backups[shard / 2].url(bank.cluster.name(shard)));
    let router = Router::start(bank.router.config().shards(&urls)).await;
    for (shard, backup) in [(0, &backups[0]), (1, &backups[0]), (2, &backups[1])] {
        let client = backup.connect(bank.cluster.name(shard)).await;
        eventually("nothing is prepared", async || client.rows(PREPARED).await.is_empty()).await;
    }
    router
}

#[tokio::test]
async fn restored_shards_have_each_transfer_wholly_or_not_at_all() {
    let servers = [(); 2].map(|()| Postgres::with_small_wal_files(&SETTINGS));
    let cluster = Cluster::on(&[&servers[0], &servers[0], &servers[1]]).await;
    let config = Config::new(&cluster);
    let mut bank = Bank::open(cluster, config.clone(), 2).await;
    let back_up = || servers.each_ref().map(|server| server.base_backup(&[], &["--wal-method=fetch"]));
    let backups = [back_up(), back_up(), back_up()];
    let make = async |name| config.run(&["restore-point", name]).await.success();

    // One transfer is prepared and not decided at the point, and is committed after it.
    assert_eq!(pay_out_around(&bank, "commit.prepared", async || drop(make("undecided").await)).await, None);
    // One is decided, and its router has died.
    die_paying_out(&mut bank, "commit.decided", "postgres").await;
    assert!(make("decided").await.matches(", archived").count() == 3);
    bank.router.restart().await;

    let client = bank.connect().await;
    let balance = async || client.value(&bank.balance(3)).await.parse::<i64>().unwrap();
    let mut around = 0..=0;
    bank.beside_transfers(&[&bank.router], async {
        eventually("transfers run", async || balance().await > OPENING_BALANCE + 5).await;
        let before = balance().await;
        make("under load").await;
        around = before..=balance().await;
    })
    .await;
    client.run("DELETE FROM accounts").await;
    make("too late").await;

    let [undecided, decided, under_load] = &backups;
    for (name, backups, first) in [("undecided", undecided, "100"), ("decided", decided, "60")] {
        let router = restore(&bank, &servers, backups, name).await;
        let restored = router.connect().await;
        assert_eq!(restored.value("SELECT sum(balance) FROM accounts").await, TOTAL.to_string(), "{name}");
        assert_eq!(restored.value(&bank.balance(0)).await, first, "{name}");
    }
    let router = restore(&bank, &servers, under_load, "under load").await;
    let restored = router.connect().await;
    assert_eq!(restored.value("SELECT sum(balance) FROM accounts").await, TOTAL.to_string());
    assert!(around.contains(&restored.value(&bank.balance(3)).await.parse().unwrap()));
    restored.run(&bank.payout()).await;
    router.config().run(&["verify"]).await.success();

    let admin = servers[1].connect("postgres").await;
    admin.run("ALTER SYSTEM SET archive_command = 'false'").await;
    admin.run("SELECT pg_reload_conf()").await;
    let output = config.run(&["restore-point", "unsafe", "--archive-timeout=1"]).await.failure();
    assert!(output.contains("shard 2") && output.contains("was not archived within 1s"), "{output}");

    servers[1].crash();
    assert!(config.run(&["restore-point", "incomplete"]).await.failure().contains("shard 2"));
    assert!(!servers[0].log().contains("incomplete"));
}

#[tokio::test]
async fn a_restore_point_waits_for_a_commit_that_is_half_done_and_takes_a_name_once() {
    let bank = Bank::new().await;
    let config = bank.router.config();
    let making = tokio::sync::OnceCell::new();
    let half_done = async || {
        let config = config.clone();
        let task = tokio::spawn(async move { config.run(&["restore-point", "nightly"]).await });
        bank.wait_until_blocked(1).await;
        tokio::time::sleep(Duration::from_millis(50)).await;
        assert!(!task.is_finished());
        making.set(task).unwrap();
    };
    assert_eq!(pay_out_around(&bank, "commit.decided", half_done).await, None);
    assert!(making.into_inner().unwrap().await.unwrap().success().contains("archive_mode is off"));

    for (name, message) in [("nightly", "has been used"), ("", "1 to 63 bytes"), (&"x".repeat(64), "1 to 63 bytes")] {
        assert!(config.run(&["restore-point", name]).await.failure().contains(message), "{name}");
    }
}
