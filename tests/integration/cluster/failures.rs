//! A shard that fails takes only its own keys with it, and comes back by itself.

use tokio_postgres::Client;

use super::{assert_finds_every_note, assert_says, note_on, with_notes};
use crate::support::{Cluster, Config, Postgres, Router, Sql, eventually};

pub async fn answers_again(client: &Client, sql: &str) {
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

#[tokio::test]
async fn a_router_starts_while_the_home_shard_is_down() {
    let servers = [Postgres::new(&[]), Postgres::new(&[])];
    let cluster = with_notes(Cluster::on(&[&servers[0], &servers[1], &servers[1]]).await).await;
    cluster.on_each("CREATE TYPE mood AS ENUM ('calm'); ALTER TABLE notes ADD mood mood DEFAULT 'calm'").await;
    let mut router = Router::start(Config::new(&cluster)).await;
    let copies = async || cluster.on_each("SELECT count(*) FROM shardwire.map_copy").await;
    eventually("the map is copied", async || copies().await == [["0"], ["1"], ["1"]]).await;
    let wrong_name = router.config().shards(&[servers[0].url("missing"), cluster.url(1), cluster.url(2)]);
    assert_says(&wrong_name.run(&["serve"]).await.failure(), "\"missing\" does not exist");

    servers[0].crash();
    let new_rules = router.config().database("reference_tables = ['plans']");
    assert_says(&new_rules.run(&["serve"]).await.failure(), "only shard 0 can store them");
    router.restart().await;
    let client = router.connect().await;
    let both = format!("WHERE shard_key IN ('{}', '{}')", cluster.key_on(1), cluster.key_on(2));
    client.run(&format!("UPDATE notes SET body = body || '!' {both}")).await;
    assert_eq!(client.rows(&format!("SELECT body, mood FROM notes {both} ORDER BY 1")).await, ["1!|calm", "2!|calm"]);
    assert_says(client.error(&note_on(&cluster, 0)).await.message(), "shard 0 (127.0.0.1:");
    assert_says(client.error("CREATE TABLE later ()").await.message(), "shard 0 (127.0.0.1:");

    servers[0].start();
    // The client may have learnt another shard's OID for the type.
    eventually("the client is told to connect again", async || {
        client.try_rows(&note_on(&cluster, 1)).await.is_err() && client.is_closed()
    })
    .await;
    let client = router.connect().await;
    answers_again(&client, &note_on(&cluster, 0)).await;
    client.run("CREATE TABLE later (shard_key varchar); INSERT INTO later SELECT shard_key FROM notes").await;
    assert_eq!(cluster.on_each("SELECT count(*) FROM later").await, [["1"], ["1"], ["1"]]);
    let described = client.prepare("SELECT mood FROM notes").await.unwrap();
    let at_home = cluster.connect(0).await.value("SELECT 'mood'::regtype::oid").await;
    assert_eq!(described.columns()[0].type_().oid().to_string(), at_home);
}

/// A server whose processes are stopped for as long as this lives.
pub struct Frozen(Vec<i32>);

impl Frozen {
    pub async fn new(server: &Postgres) -> Self {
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
