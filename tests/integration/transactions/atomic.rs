//! All or nothing, while every process stays up.

use tokio_postgres::Client;

use super::{Bank, PAID, UNPAID};
use crate::support::{Cluster, Config, Postgres, Sql, connect, frame};

/// Fails the commit on the shard of an account that is overdrawn.
const OVERDRAFT_CHECK: &str = "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS \
        $$ BEGIN RAISE check_violation; END $$; \
    CREATE CONSTRAINT TRIGGER overdraft AFTER UPDATE ON accounts DEFERRABLE INITIALLY DEFERRED \
        FOR EACH ROW WHEN (NEW.balance < 0) EXECUTE FUNCTION refuse()";

async fn bank_on(server: &Postgres) -> Bank {
    let cluster = Cluster::on(&[server; 3]).await;
    let config = Config::new(&cluster);
    Bank::open(cluster, config, 2).await
}

async fn commit_error(client: &Client, statements: &str) -> tokio_postgres::error::DbError {
    client.run(&format!("BEGIN; {statements}")).await;
    client.error("COMMIT").await
}

#[tokio::test]
async fn blocks_batches_and_single_statements_commit_on_every_shard() {
    let bank = Bank::new().await;
    let client = bank.connect().await;
    client.run(&format!("BEGIN; {}; COMMIT", bank.payout())).await;
    assert_eq!(bank.balances().await, PAID);
    client.run(&bank.payout()).await;
    client.run("UPDATE accounts SET balance = balance + 1").await;
    assert_eq!(bank.balances().await, [61, 121, 121]);
    assert_eq!(bank.prepared().await, [""; 0]);
    bank.wait_until_tidy().await;
}

#[tokio::test]
async fn a_deferred_check_that_fails_on_any_shard_undoes_all() {
    let bank = Bank::new().await;
    let client = bank.connect().await;
    bank.cluster.on_each(OVERDRAFT_CHECK).await;
    for account in 0..3 {
        let error = commit_error(&client, &format!("{}; {}", bank.payout(), bank.credit(account, -500))).await;
        assert_eq!(error.code().code(), "23514");
        assert_eq!((bank.balances().await, bank.prepared().await), (UNPAID.to_vec(), vec![]));
    }
}

#[tokio::test]
async fn what_was_rolled_back_to_a_savepoint_is_not_committed() {
    let bank = Bank::new().await;
    let client = bank.connect().await;
    client.run(&format!("BEGIN; {}; SAVEPOINT s; {}", bank.credit(0, -5), bank.credit(1, 5))).await;
    assert_eq!(client.code("SELECT 1 / 0").await, "22012");
    client.run(&format!("ROLLBACK TO s; {}; COMMIT", bank.credit(2, 5))).await;
    assert_eq!(bank.balances().await, [95, 100, 105]);
}

#[tokio::test]
async fn a_shard_that_cannot_prepare_undoes_those_that_did() {
    let server = Postgres::new(&["max_prepared_transactions = 2"]);
    let bank = bank_on(&server).await;
    let stranger = bank.cluster.connect(0).await;
    stranger.run("BEGIN; PREPARE TRANSACTION 'someone else'").await;
    assert_eq!(commit_error(&bank.connect().await, &bank.payout()).await.code().code(), "53200");
    assert_eq!((bank.balances().await, bank.prepared().await), (UNPAID.to_vec(), vec!["someone else".to_owned()]));
}

#[tokio::test]
async fn a_decider_whose_commit_fails_undoes_those_that_prepared() {
    let bank = Bank::new().await;
    let client = bank.connect().await;
    // A held cursor's query runs during the commit.
    let query = format!("SELECT 1 / (balance - 110) FROM accounts WHERE shard_key = '{}'", bank.accounts[1]);
    let error = commit_error(&client, &format!("{}; DECLARE held CURSOR WITH HOLD FOR {query}", bank.payout())).await;
    assert_eq!(error.code().code(), "22012");
    assert_eq!((bank.balances().await, bank.prepared().await), (UNPAID.to_vec(), vec![]));
    // It has left the gate, or this would wait.
    client.run("SET shardwire.consistent_reads = on").await;
    assert_eq!(client.value("SELECT sum(balance) FROM accounts").await, "600");
}

#[tokio::test]
async fn a_trigger_that_could_export_a_snapshot_is_in_the_way_only_when_it_does() {
    let bank = Bank::new().await;
    let client = bank.connect().await;
    let alarm = "CREATE FUNCTION alarm() RETURNS trigger LANGUAGE plpgsql AS \
            $$ BEGIN PERFORM pg_export_snapshot(); RETURN NULL; END $$; \
        CREATE TRIGGER alarm AFTER UPDATE ON accounts FOR EACH ROW WHEN (NEW.balance < 0) EXECUTE FUNCTION alarm()";
    client.run(alarm).await;
    client.run(&bank.payout()).await;
    let overdraw_two = format!("{}; {}", bank.credit(0, -500), bank.credit(1, -500));
    assert_eq!(commit_error(&client, &overdraw_two).await.code().code(), "0A000");
    assert_eq!((bank.balances().await, bank.prepared().await), (PAID.to_vec(), vec![]));
}

#[tokio::test]
async fn without_prepared_transactions_only_writes_to_several_shards_are_refused() {
    let server = Postgres::new(&["max_prepared_transactions = 0"]);
    let bank = bank_on(&server).await;
    let client = bank.connect().await;
    let error = commit_error(&client, &bank.payout()).await;
    assert_eq!(error.code().code(), "0A000");
    assert!(error.hint().unwrap().contains("max_prepared_transactions"), "{error:?}");
    assert_eq!(bank.balances().await, UNPAID);

    // It goes to every shard, but changes rows on one.
    client.run(&bank.credit(1, 1)).await;
    client.run("UPDATE accounts SET balance = 7 WHERE balance = 101").await;
    assert_eq!(bank.balances().await, [100, 7, 100]);

    // Without a two-phase commit, a crash in the middle would leave the shards different.
    assert_eq!(client.code("ALTER TABLE accounts ADD note text").await, "0A000");
    assert_eq!(bank.cluster.on_each("SELECT FROM pg_attribute WHERE attname = 'note'").await.concat(), [""; 0]);
}

#[tokio::test]
async fn one_shard_may_do_what_postgres_cannot_prepare() {
    let bank = Bank::new().await;
    let client = bank.connect().await;
    let mut listener = bank.router.wire().await;
    listener.query("LISTEN paid").await;
    let from_account = |n: usize| format!("FROM accounts WHERE shard_key = '{}'", bank.accounts[n]);
    for statement in [
        format!("SELECT pg_notify('paid', 'by function') {}", from_account(1)),
        "CREATE TEMP TABLE receipts (n int); INSERT INTO receipts VALUES (1)".to_owned(),
        format!("DECLARE held CURSOR WITH HOLD FOR SELECT balance {}", from_account(0)),
    ] {
        client.run(&format!("BEGIN; {}; {statement}; COMMIT", bank.payout())).await;
    }
    assert_eq!(bank.balances().await, [40, 130, 130]);
    assert_eq!(client.value("SELECT n FROM receipts").await, "1");
    assert_eq!(client.value("FETCH held").await, "40");
    assert_eq!(frame::tags(&listener.until("A").await), "A");
}

#[tokio::test]
async fn a_clients_role_and_settings_outlast_the_commit_and_do_not_hinder_it() {
    let server = Postgres::new(&[]);
    let cluster = Cluster::on(&[&server; 3]).await;
    let config = Config::new(&cluster).database("pool_size = 1");
    let bank = Bank::open(cluster, config, 2).await;
    server.connect("postgres").await.run("CREATE ROLE clerk").await;
    let client = bank.connect().await;
    client.run("SET ROLE clerk; SET statement_timeout = '1min'; SET synchronous_commit = off").await;
    client.run(&bank.payout()).await;
    assert_eq!(bank.balances().await, PAID);
    let state = "SELECT current_user, current_setting('statement_timeout'), current_setting('synchronous_commit') \
        FROM accounts";
    assert_eq!(client.rows(state).await, ["clerk|1min|off"; 6]);
    assert_eq!(bank.connect().await.rows(state).await, ["postgres|0|on"; 6]);
    let held = format!("SELECT current_user FROM accounts WHERE shard_key = '{}'", bank.accounts[0]);
    client.run(&format!("BEGIN; {}; DECLARE held CURSOR WITH HOLD FOR {held}; COMMIT", bank.payout())).await;
    assert_eq!(client.value("FETCH held").await, "clerk");
    assert!(!server.log().contains("permission denied"), "{}", server.log());
}

#[tokio::test]
async fn a_user_with_a_role_of_their_own_commits_but_cannot_forge_a_decision() {
    let server = Postgres::new(&[]);
    server.connect("postgres").await.run("CREATE ROLE teller LOGIN").await;
    let cluster = Cluster::on(&[&server; 3]).await;
    let config = Config::new(&cluster).append("[[users]]\nname = 'ada'\npassword = 'pw'\nshard_user = 'teller'");
    let bank = Bank::open(cluster, config, 2).await;
    let ada = connect(&bank.router.url_as("ada", "pw", "app")).await;
    ada.run(&bank.payout()).await;
    assert_eq!(bank.balances().await, PAID);

    let direct = connect(&bank.cluster.url(0).replace("//postgres", "//teller")).await;
    for sql in ["INSERT INTO shardwire.decisions VALUES ('x')", "SELECT shardwire.decide('guess', 'x')"] {
        assert_eq!(direct.code(sql).await, "42501");
    }
}
