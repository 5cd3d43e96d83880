//! How many round trips to the shards a client waits for, and that the steps which share one are still safe.

use std::pin::pin;

use tokio_postgres::Client;

use super::gate::Gate;
use super::{Bank, PREPARED};
use crate::support::{Cluster, Config, Sql, eventually};

async fn gated_bank() -> (Bank, Gate) {
    let cluster = Cluster::new(3).await;
    let gate = Gate::before(&cluster).await;
    let config = Config::new(&cluster).shards(&gate.urls).database("pool_size = 1");
    (Bank::open(cluster, config, 1).await, gate)
}

/// Whether `work` ends after these round trips, each to the listed shards at once. The shard `unanswered` may then be
/// sent one more request.
async fn ends_after(
    gate: &Gate,
    trips: &[&[usize]],
    unanswered: Option<usize>,
    work: impl Future<Output = ()>,
) -> bool {
    let mut work = pin!(work);
    gate.shut();
    let needs_more = async {
        for shards in trips {
            gate.pass(shards).await;
        }
        gate.wait_for(|waiting| waiting.iter().any(|&shard| Some(shard) != unanswered)).await;
    };
    let has_ended = tokio::select! {
        () = &mut work => true,
        () = needs_more => false,
    };
    gate.open();
    if !has_ended {
        work.await;
    }
    has_ended
}

/// A connection is asked for a vote once, so this commits one transfer and leaves another open.
async fn open_second_transfer(bank: &Bank, client: &Client) {
    let transfer = format!("BEGIN; {}; {}", bank.credit(0, -1), bank.credit(1, 1));
    client.run(&format!("{transfer}; COMMIT")).await;
    client.run(&transfer).await;
}

#[tokio::test]
async fn work_over_several_shards_takes_the_fewest_round_trips() {
    let (bank, gate) = gated_bank().await;
    let client = bank.connect().await;
    client.run("CREATE TABLE names (shard_key varchar, id bigint UNIQUE)").await;

    let page = async || assert_eq!(client.rows("SELECT balance FROM accounts ORDER BY 1 LIMIT 2").await, ["100"; 2]);
    page().await;
    eventually("a page takes one", async || ends_after(&gate, &[&[0, 1, 2]], None, page()).await).await;
    let prepared = client.prepare("SELECT balance FROM accounts ORDER BY 1 LIMIT $1").await.unwrap();
    let bound = async || assert_eq!(client.query(&prepared, &[&2_i64]).await.unwrap().len(), 2);
    bound().await;
    eventually("a prepared page takes one", async || ends_after(&gate, &[&[0, 1, 2]], None, bound()).await).await;
    client.run("BEGIN").await;
    page().await;
    eventually("one in a block takes two", async || ends_after(&gate, &[&[0], &[0, 1, 2]], None, page()).await).await;
    client.run("COMMIT").await;

    open_second_transfer(&bank, &client).await;
    assert!(ends_after(&gate, &[&[0, 1], &[1], &[0]], Some(1), client.run("COMMIT")).await);
    assert_eq!(bank.balances().await, [98, 102, 100]);

    // Shard 1 owns the value. Its connection must first have taken the last request of the commit.
    client.run(&bank.balance(1)).await;
    let insert = format!("INSERT INTO names VALUES ('{}', 2)", bank.accounts[0]);
    assert!(ends_after(&gate, &[&[0], &[0], &[1], &[0, 1], &[1], &[0]], Some(1), client.run(&insert)).await);
    assert_eq!(client.code(&format!("INSERT INTO names VALUES ('{}', 2)", bank.accounts[2])).await, "23505");

    // What a trigger notifies is collected without a vote too.
    let mut listener = bank.router.wire().await;
    listener.query("LISTEN paid").await;
    let announce = "CREATE FUNCTION announce() RETURNS trigger LANGUAGE plpgsql AS \
            $$ BEGIN PERFORM pg_notify('paid', NEW.balance::text); RETURN NULL; END $$; \
        CREATE TRIGGER announce AFTER UPDATE ON accounts FOR EACH ROW WHEN (NEW.balance IN (96, 104)) \
            EXECUTE FUNCTION announce()";
    client.run(announce).await;
    open_second_transfer(&bank, &client).await;
    client.run("COMMIT").await;
    for payload in ["96", "104"] {
        assert!(listener.until("A").await.pop().unwrap().body.ends_with(format!("paid\0{payload}\0").as_bytes()));
    }

    // A deferred check may wait for a lock, so no shard may have prepared by then.
    client.run("DROP TRIGGER announce ON accounts; ALTER TABLE ledger ADD UNIQUE (shard_key) INITIALLY DEFERRED").await;
    open_second_transfer(&bank, &client).await;
    assert!(ends_after(&gate, &[&[0, 1], &[0, 1], &[1], &[0]], Some(1), client.run("COMMIT")).await);
}

#[tokio::test]
async fn a_part_that_is_prepared_before_the_coordinator_has_heard_of_it_waits_for_its_router() {
    let (mut bank, gate) = gated_bank().await;
    let (participant, coordinator) = (bank.cluster.connect(0).await, bank.cluster.connect(1).await);
    coordinator.run("SET lock_timeout = 1").await;
    for (router_dies, balances) in [(false, [98, 102, 100]), (true, [97, 103, 100])] {
        let client = bank.connect().await;
        open_second_transfer(&bank, &client).await;
        gate.shut();
        let (outcome, ()) = tokio::join!(client.try_rows("COMMIT"), async {
            gate.pass(&[0]).await;
            eventually("a part is prepared", async || !participant.rows(PREPARED).await.is_empty()).await;
            // This is how recovery asks, also that of release 0.1.0.
            let name = participant.value(PREPARED).await;
            let trial = format!("INSERT INTO shardwire.decisions VALUES ('{}')", name.rsplit(':').next().unwrap());
            assert_eq!(coordinator.code(&trial).await, "55P03");
            if router_dies {
                bank.router.kill();
            }
            gate.open();
        });
        assert_eq!(outcome.is_err(), router_dies);
        if router_dies {
            bank.router.restart().await;
        }
        bank.wait_until_tidy().await;
        assert_eq!(bank.balances().await, balances);
    }
}

#[tokio::test]
async fn a_cached_read_that_ran_under_an_old_schema_starts_over() {
    let bank = Bank::new().await;
    let other = crate::support::Router::start(bank.router.config()).await;
    let (client, migrator) = (bank.connect().await, other.connect().await);
    let read = "SELECT balance FROM accounts ORDER BY balance DESC LIMIT 1";
    client.run(&bank.credit(1, -91)).await;
    for (change, expected) in [("text", "9"), ("numeric(5, 1) USING balance::numeric", "100.0")] {
        client.run(read).await;
        client.run(read).await;
        migrator.run(&format!("BEGIN; ALTER TABLE accounts ALTER balance TYPE {change}")).await;
        let (value, ()) = tokio::join!(client.value(read), async {
            let blocked = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'relation'";
            let home = bank.cluster.connect(0).await;
            eventually("the read waits", async || !home.rows(blocked).await.is_empty()).await;
            migrator.run("COMMIT").await;
        });
        assert_eq!(value, expected);
    }
}
