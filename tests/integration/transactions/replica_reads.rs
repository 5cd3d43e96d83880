//! Reads on standbys, which no client can tell from reads on the primaries.

use std::cell::Cell;

use futures_util::future::join_all;
use tokio_postgres::Client;

use super::{Bank, OPENING_BALANCE};
use crate::support::{Cluster, Config, Postgres, Router, Sql, eventually, frame};

const TOTAL: &str = "SELECT sum(balance), bool_and(pg_is_in_recovery()) FROM accounts";

/// Three shards on two servers, each of which has a standby.
struct Replicated {
    bank: Bank,
    primaries: [Postgres; 2],
    standbys: [Postgres; 2],
}

impl Replicated {
    async fn new(settings: &[&str]) -> Self {
        let primaries = [(); 2].map(|()| Postgres::new(settings));
        let standbys = primaries.each_ref().map(|primary| primary.standby(&["max_standby_streaming_delay = 0"]));
        let cluster = Cluster::on(&[&primaries[0], &primaries[1], &primaries[1]]).await;
        let urls =
            [(0, 0), (1, 1), (2, 1)].map(|(shard, at)| primaries[at].url_with(&standbys[at], cluster.name(shard)));
        let config = Config::new(&cluster).shards(&urls).database("replica_reads = true");
        Self { bank: Bank::open(cluster, config, 2).await, primaries, standbys }
    }

    /// The balance, and whether a standby gave it.
    fn read(&self, account: usize) -> String {
        self.bank.balance(account).replace("balance", "balance, pg_is_in_recovery()")
    }
}

async fn until_on_standby(client: &Client, sql: &str) {
    eventually(&format!("a standby answers {sql}"), async || client.value(sql).await.ends_with("|t")).await;
}

fn number(row: &str) -> i64 {
    row.split('|').next().unwrap().parse().unwrap()
}

#[tokio::test]
async fn standbys_answer_only_what_the_primary_would() {
    let replicated = Replicated::new(&[]).await;
    let (bank, read) = (&replicated.bank, replicated.read(0));
    let client = bank.connect().await;
    client.run("CREATE UNLOGGED TABLE scratch (shard_key varchar); CREATE SEQUENCE tickets").await;
    client.run("CREATE VIEW rich AS SELECT * FROM accounts WHERE balance > 50; INSERT INTO scratch VALUES ('a')").await;
    let joined = "SELECT count(*), bool_and(pg_is_in_recovery()) FROM accounts a JOIN accounts b USING (balance)";
    for sql in [&read, &read.replace("accounts", "rich"), TOTAL, joined] {
        until_on_standby(&client, sql).await;
    }
    assert_eq!(number(&client.value(joined).await), 36);
    let keyed = client.prepare("SELECT balance, pg_is_in_recovery() FROM accounts WHERE shard_key = $1").await.unwrap();
    let spread = "SELECT count(*), bool_and(pg_is_in_recovery()) FROM accounts WHERE shard_key <> $1";
    let spread = client.prepare(spread).await.unwrap();
    for (statement, expected) in [(&keyed, OPENING_BALANCE), (&spread, 5)] {
        eventually("a standby answers a prepared statement", async || {
            let row = client.query_one(statement, &[&bank.accounts[1]]).await.unwrap();
            assert_eq!(row.get::<_, i64>(0), expected);
            row.get(1)
        })
        .await;
    }
    let mut wire = bank.router.wire().await;
    for sql in [&read, TOTAL] {
        let (parse, bind) = (frame::parse("", sql, &[]), frame::bind("", "", &[]));
        let request = [parse, bind, frame::describe_portal(""), frame::execute("", 0), frame::sync()];
        eventually("a standby answers an unnamed statement", async || {
            let replies = wire.exchange(&request).await;
            assert_eq!(frame::tags(&replies), "12TDCZ");
            frame::rows(&replies)[0].ends_with("|t")
        })
        .await;
    }

    let with = |column: &str| read.replace("balance", column);
    for sql in [
        format!("{read} FOR SHARE"),
        with("now()"),
        with("pg_backend_pid()"),
        with("(SELECT count(*) FROM pg_stat_activity)"),
        with("current_setting('transaction_read_only')"),
        with("repeat('x', 2000000)"),
        "SELECT count(*), bool_or(pg_is_in_recovery()) FROM scratch".to_owned(),
        "SELECT last_value, pg_is_in_recovery() FROM tickets".to_owned(),
        "SELECT 1, pg_is_in_recovery()".to_owned(),
    ] {
        assert!(client.value(&sql).await.ends_with("|f"), "{sql}");
    }
    assert_eq!(client.code(&with("1 / (balance - 100)")).await, "22012");
    client.run("SET statement_timeout = 200").await;
    assert_eq!(client.code(&with("pg_sleep(60)")).await, "57014");
    client.run("RESET statement_timeout; SET shardwire.replica_reads = off").await;
    assert_eq!(client.value(&read).await, "100|f");
    assert_eq!(client.code("SET shardwire.replica_reads = sometimes").await, "22023");
    client.run("RESET shardwire.replica_reads").await;

    eventually("a standby answers in a block", async || {
        client.run("BEGIN").await;
        let before = client.value(&read).await;
        client.run(&bank.credit(0, 1)).await;
        assert_eq!(client.value(&read).await, "101|f");
        client.run("ROLLBACK").await;
        before == "100|t"
    })
    .await;
    client.run("BEGIN ISOLATION LEVEL REPEATABLE READ").await;
    assert_eq!(client.value(&read).await, "100|f");
    client.run("COMMIT").await;

    // Another connection's write counts too, as an application's pool needs, even if its commit waited for no flush.
    let (writer, mut balance) = (bank.connect().await, OPENING_BALANCE);
    for mode in ["on", "off"] {
        writer.run(&format!("SET synchronous_commit = {mode}")).await;
        let mut on_standby = 0;
        while on_standby < 20 {
            writer.run(&bank.credit(0, 1)).await;
            balance += 1;
            let row = client.value(&read).await;
            assert_eq!(number(&row), balance);
            on_standby += usize::from(row.ends_with('t'));
        }
    }
    client.run(&bank.credit(0, OPENING_BALANCE - balance)).await;

    // Sums are whole, and a balance that only grows never shrinks, whichever router commits.
    let other = Router::start(bank.router.config()).await;
    for routers in [&[&bank.router][..], &[&bank.router, &other]] {
        let on_standbys = Cell::new(0);
        let reader = async |_| {
            let (client, mut last) = (bank.connect().await, 0);
            while on_standbys.get() < 25 {
                let total = client.value(TOTAL).await;
                assert_eq!(number(&total), 6 * OPENING_BALANCE);
                on_standbys.set(on_standbys.get() + usize::from(total.ends_with('t')));
                let seen = number(&client.value(&replicated.read(1)).await);
                assert!(seen >= std::mem::replace(&mut last, seen));
            }
        };
        bank.beside_transfers(routers, async { drop(join_all((0..2).map(reader)).await) }).await;
    }
}

#[tokio::test]
async fn a_standby_that_lags_leads_conflicts_hangs_or_dies_costs_no_error() {
    let replicated = Replicated::new(&[]).await;
    let (bank, standby, read) = (&replicated.bank, &replicated.standbys[0], replicated.read(0));
    let (client, writer) = (bank.connect().await, bank.connect().await);
    let (on_primary, on_standby) = (bank.cluster.connect(0).await, standby.connect("postgres").await);

    until_on_standby(&client, TOTAL).await;
    on_standby.run("SELECT pg_wal_replay_pause()").await;
    eventually("replay is paused", async || {
        on_standby.value("SELECT pg_get_wal_replay_pause_state()").await == "paused"
    })
    .await;
    writer.run(&bank.payout()).await;
    assert_eq!(client.value(&read).await, "80|f");
    assert_eq!(client.value(TOTAL).await, "600|f");
    on_standby.run("SELECT pg_wal_replay_resume()").await;

    // The standby has a commit that the primary does not show while it waits for another standby.
    until_on_standby(&client, &read).await;
    let require = async |name: &str| {
        on_primary.run(&format!("ALTER SYSTEM SET synchronous_standby_names = '{name}'")).await;
        on_primary.run("SELECT pg_reload_conf()").await;
    };
    require("absent").await;
    let direct = standby.connect(bank.cluster.name(0)).await;
    let is_waiting = "SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
    let (is_stalled, credit) = (Cell::new(false), bank.credit(0, 1));
    let writing = async {
        while !is_stalled.get() {
            writer.run(&credit).await;
        }
    };
    tokio::join!(writing, async {
        eventually("the standby is ahead", async || {
            !on_primary.rows(&format!("{is_waiting} AND query ~ 'UPDATE accounts'")).await.is_empty()
                && number(&direct.value(&read).await) > number(&on_primary.value(&read).await)
        })
        .await;
        is_stalled.set(true);
        assert_eq!(client.value(&read).await, on_primary.value(&read).await);
        require("").await;
    });

    // Each fault strikes while the standby runs the read, which waits there and nowhere else.
    let expected = on_primary.value(&read).await;
    let slow = format!("{read} AND pg_sleep(pg_is_in_recovery()::int * 600) IS NOT NULL");
    let sleeper = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND backend_xmin IS NOT NULL";
    let strike = async |fault: &dyn Fn(&str)| {
        eventually("no earlier read sleeps", async || on_standby.rows(sleeper).await.is_empty()).await;
        let has_struck = Cell::new(false);
        let reading = eventually("the read has met the fault", async || {
            assert_eq!(client.value(&slow).await, expected);
            has_struck.get()
        });
        tokio::join!(reading, async {
            eventually("the standby runs the read", async || !on_standby.rows(sleeper).await.is_empty()).await;
            has_struck.set(true);
            fault(&on_standby.value(sleeper).await);
        });
    };
    let psql = |sql: &str| {
        let mut command = std::process::Command::new(crate::support::program("psql").unwrap());
        assert!(command.args(["-Xqc", sql, &bank.cluster.url(0)]).status().unwrap().success());
    };
    strike(&|_| psql("ALTER TABLE accounts SET (user_catalog_table = false)")).await;
    assert!(standby.log().contains("conflict with recovery"));

    let monitors = "SELECT string_agg(pid::text, ' ') FROM pg_stat_activity WHERE application_name ~ 'standby monitor'";
    until_on_standby(&client, &read).await;
    let frozen = std::cell::RefCell::new(on_standby.value(monitors).await);
    let signal = |name: &str| {
        assert!(
            std::process::Command::new("sh")
                .args(["-c", &format!("kill -{name} {}", frozen.borrow())])
                .status()
                .unwrap()
                .success()
        );
    };
    strike(&|pid| {
        *frozen.borrow_mut() += &format!(" {pid}");
        signal("STOP");
    })
    .await;
    signal("CONT");

    strike(&|_| standby.crash()).await;
    assert_eq!(number(&client.value(TOTAL).await), number(&expected) + 520);
    standby.start();
    until_on_standby(&client, TOTAL).await;

    // After a failover, the shard has no standby.
    replicated.primaries[0].crash();
    standby.pg_ctl(&["promote"]);
    eventually("the new primary answers", async || client.try_rows(&read).await.is_ok_and(|rows| rows == [&*expected]))
        .await;
}
