//! A shard that fails takes only its own keys with it, and comes back by itself.

use std::process::Command;

use tokio_postgres::Client;

use super::{assert_finds_every_note, assert_says, note_on, with_notes};
use crate::support::{Cluster, Config, Postgres, Router, Sql, eventually, program};

async fn answers_again(client: &Client, sql: &str) {
    eventually("the shard is back", async || client.try_rows(sql).await.is_ok()).await;
}

#[tokio::test]
async fn a_shard_that_is_down_fails_only_what_needs_it() {
    let servers = [Postgres::new(&[]), Postgres::new(&[])];
    let cluster = with_notes(Cluster::on(&[&servers[0], &servers[1]]).await).await;
    let mut router = Router::start(Config::new(&cluster)).await;
    let client = router.connect().await;
    for (down, up) in [(1, 0), (0, 1)] {
        assert_finds_every_note(&client, &cluster).await;
        servers[down].crash();
        assert_says(client.error(&note_on(&cluster, down)).await.message(), &format!("shard {down} (127.0.0.1:"));
        assert_eq!(client.value(&note_on(&cluster, up)).await, up.to_string());
        assert_eq!(router.connect().await.value(&note_on(&cluster, up)).await, up.to_string());
        servers[down].start();
        answers_again(&client, &note_on(&cluster, down)).await;
    }

    servers[1].stop();
    router.restart().await;
    let client = router.connect().await;
    assert_eq!(client.value(&note_on(&cluster, 0)).await, "0");
    servers[1].start();
    answers_again(&client, &note_on(&cluster, 1)).await;
}

/// A server whose processes are stopped for as long as this lives.
struct Frozen(Vec<i32>);

impl Frozen {
    async fn new(server: &Postgres) -> Self {
        let mut pids = server.connect("postgres").await.rows("SELECT pid FROM pg_stat_activity").await;
        let pid_file = std::fs::read_to_string(server.folder().join("data/postmaster.pid")).unwrap();
        pids.insert(0, pid_file.lines().next().unwrap().to_owned());
        let frozen = Self(pids.iter().map(|pid| pid.parse().unwrap()).collect());
        frozen.signal(libc::SIGSTOP);
        frozen
    }

    fn signal(&self, signal: i32) {
        for &pid in &self.0 {
            // SAFETY: kill takes no pointers.
            unsafe { libc::kill(pid, signal) };
        }
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        self.signal(libc::SIGCONT);
    }
}

#[tokio::test]
async fn a_shard_that_hangs_is_given_up_on_but_a_slow_statement_is_not() {
    let servers = [Postgres::new(&[]), Postgres::new(&[])];
    let cluster = with_notes(Cluster::on(&[&servers[0], &servers[1]]).await).await;
    let router = Router::start(Config::new(&cluster).server("shard_timeout_ms = 2000")).await;
    let client = router.connect().await;
    client.run(&format!("{} AND pg_sleep(3) IS NOT NULL", note_on(&cluster, 1))).await;

    let frozen = Frozen::new(&servers[1]).await;
    assert_says(client.error(&note_on(&cluster, 1)).await.message(), "shard 1 (");
    assert_says(client.error(&note_on(&cluster, 1)).await.message(), "has not answered for 2s");
    assert_eq!(client.value(&note_on(&cluster, 0)).await, "0");
    drop(frozen);
    answers_again(&client, &note_on(&cluster, 1)).await;
}

#[tokio::test]
async fn what_any_shard_can_answer_avoids_one_that_has_fallen_silent() {
    let servers = [Postgres::new(&[]), Postgres::new(&[])];
    let cluster = with_notes(Cluster::on(&[&servers[0], &servers[1]]).await).await;
    // Beyond the tests' patience, so that a wait for the silent shard fails the test.
    let router = Router::start(Config::new(&cluster).server("shard_timeout_ms = 900000")).await;
    let client = router.connect().await;
    assert_finds_every_note(&client, &cluster).await;

    let _frozen = Frozen::new(&servers[1]).await;
    eventually("the probe is overdue", async || router.log().contains("is slow to answer")).await;
    for _ in 0..20 {
        assert_eq!(client.value("SELECT inet_server_port()").await, servers[0].port().to_string());
    }
    assert_eq!(router.connect().await.value(&note_on(&cluster, 0)).await, "0");
}

/// A streaming standby, made with `pg_basebackup`.
fn standby_of(primary: &Postgres) -> Postgres {
    let standby = Postgres::stopped(&[]);
    let data = standby.folder().join("data");
    let own_settings = std::fs::read_to_string(data.join("postgresql.conf")).unwrap();
    std::fs::remove_dir_all(&data).unwrap();
    let mut backup = Command::new(program("pg_basebackup").unwrap());
    backup.args(["--write-recovery-conf", "--no-sync", "--checkpoint=fast", "--dbname", &primary.url("postgres")]);
    assert!(backup.arg("--pgdata").arg(&data).status().unwrap().success());
    let owner = std::os::unix::fs::MetadataExt::uid(&standby.folder().metadata().unwrap());
    assert!(Command::new("chown").arg("-R").arg(owner.to_string()).arg(&data).status().unwrap().success());
    standby.write_file("postgresql.conf", &own_settings);
    standby.start();
    standby
}

#[tokio::test]
async fn the_router_finds_a_promoted_standby() {
    let (steady, primary) = (Postgres::new(&[]), Postgres::new(&[]));
    let cluster = with_notes(Cluster::on(&[&steady, &primary]).await).await;
    drop(Router::start(Config::new(&cluster)).await);
    let standby = standby_of(&primary);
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
    let cluster = with_notes(Cluster::on(&[&primary]).await).await;
    drop(Router::start(Config::new(&cluster)).await);
    let standby = standby_of(&primary);
    primary.stop();
    standby.pg_ctl(&["promote"]);
    let hosts = format!("127.0.0.1:{},127.0.0.1:{}", primary.port(), standby.port());
    let url = format!("postgres://postgres@{hosts}/{}", cluster.name(0));
    let mut router = Router::start(Config::new(&cluster).shards(&[url])).await;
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

    let (client, port) = (router.connect().await, "SELECT inet_server_port()");
    standby.stop();
    let is_turned_down = async || client.error(port).await.message().contains("former primary");
    eventually("the former primary is turned down", is_turned_down).await;
    standby.start();
    answers_again(&client, port).await;
    assert_eq!(client.value(port).await, standby.port().to_string());

    router.restart().await;
    assert_eq!(router.connect().await.value(port).await, standby.port().to_string());
}
