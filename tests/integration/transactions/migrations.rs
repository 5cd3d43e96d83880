//! Schema changes beside other statements: no deadlock, and no plan from before the change.

use super::Bank;
use crate::support::{Router, Sql, eventually};

#[tokio::test]
async fn changes_do_not_deadlock_with_transfers_or_keyless_reads() {
    let bank = Bank::new().await;
    let second = Router::start(bank.router.config()).await;
    let (migrator, reader) = (bank.connect().await, second.connect().await);
    let changes = async {
        for sql in [
            "ALTER TABLE accounts ADD note text",
            "CREATE INDEX ON accounts (balance)",
            "BEGIN; LOCK accounts; COMMIT",
            "ALTER TABLE accounts ALTER balance TYPE numeric",
            "ALTER TABLE accounts DROP note",
        ] {
            migrator.run(sql).await;
        }
    };
    let reads = async {
        loop {
            assert_eq!(reader.value("SELECT sum(balance) FROM accounts").await, "600");
        }
    };
    let work = async {
        tokio::select! {
            () = changes => {}
            () = reads => {}
        }
    };
    bank.beside_transfers(&[&bank.router, &second], work).await;
}

#[tokio::test]
async fn a_change_waits_for_a_long_transaction_without_blocking_its_other_shards() {
    let bank = Bank::new().await;
    let (migrator, client) = (bank.connect().await, bank.connect().await);
    client.run(&format!("BEGIN; {}", bank.credit(2, 1))).await;
    let change = "ALTER TABLE accounts ADD note text";
    assert_eq!(migrator.code(&format!("SET LOCAL lock_timeout = 50; {change}")).await, "55P03");
    let waits = "SELECT FROM pg_locks JOIN pg_stat_activity USING (pid) \
        WHERE datname = current_database() AND waitstart < now() - interval '100 ms'";
    tokio::join!(migrator.run(change), async {
        eventually("the change waits", async || bank.cluster.on_each(waits).await[2].len() == 1).await;
        client.run(&format!("{}; COMMIT", bank.credit(0, -1))).await;
    });
    assert_eq!(client.value("SELECT sum(balance), count(note) FROM accounts").await, "600|0");
}

#[tokio::test]
async fn a_transaction_that_only_holds_an_advisory_lock_holds_up_no_change_of_routing() {
    let bank = Bank::new().await;
    let (leader, migrator) = (bank.connect().await, bank.connect().await);
    leader.run("BEGIN; SELECT pg_advisory_xact_lock(7)").await;
    let heartbeats = async {
        loop {
            leader.run("SET LOCAL application_name = 'leader'").await;
            tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        }
    };
    tokio::select! {
        () = migrator.run("ALTER TABLE ledger ALTER shard_key SET DEFAULT 'a'") => {}
        () = heartbeats => {}
    }
    assert_eq!(migrator.value("SELECT pg_try_advisory_xact_lock(7)").await, "f");
    assert_eq!(leader.value("INSERT INTO ledger DEFAULT VALUES RETURNING shard_key").await, "a");
}

#[tokio::test]
async fn a_statement_that_waited_for_a_change_goes_to_the_shards_of_the_new_schema() {
    let bank = Bank::new().await;
    let (migrator, client) = (bank.connect().await, bank.connect().await);
    migrator.run("CREATE TABLE totals (n int)").await;
    let default = format!("ALTER TABLE ledger ALTER shard_key SET DEFAULT '{}'", bank.accounts[2]);
    for (change, sql, expected) in [
        ("DROP TABLE totals; CREATE VIEW totals AS TABLE accounts", "SELECT count(*) FROM totals", "6"),
        (&default, "INSERT INTO ledger (amount) VALUES (1) RETURNING shard_key", &bank.accounts[2]),
    ] {
        migrator.run(&format!("BEGIN; {change}")).await;
        let (found, ()) = tokio::join!(client.value(sql), async {
            tokio::time::sleep(std::time::Duration::from_millis(200)).await;
            migrator.run("COMMIT").await;
        });
        assert_eq!(found, expected, "{change}");
    }
}

#[tokio::test]
async fn a_statement_that_waited_for_a_change_runs_the_new_schema_on_any_router() {
    let bank = Bank::new().await;
    let second = Router::start(bank.router.config()).await;
    let migrator = bank.connect().await;
    let keyed = format!("SELECT shard_key FROM accounts WHERE shard_key = '{}'", bank.accounts[0]);
    for (router, begin) in [(&bank.router, "SELECT"), (&second, "SELECT"), (&second, "BEGIN")] {
        let reader = router.connect().await;
        migrator.run("CREATE TABLE sized AS SELECT shard_key, 1 AS n FROM accounts").await;
        migrator.run(&format!("CREATE VIEW chosen AS {keyed}")).await;
        for (change, sql, expected) in [
            ("CREATE OR REPLACE VIEW chosen AS SELECT shard_key FROM accounts", "SELECT count(*) FROM chosen", "6"),
            ("ALTER TABLE sized ALTER n TYPE real USING n - 1.5", "SELECT DISTINCT n FROM sized ORDER BY n", "-0.5"),
            ("ALTER TABLE sized DROP n, ADD m int DEFAULT 7", "SELECT max(s::text) ~ '7' FROM sized s", "t"),
            ("TRUNCATE sized; INSERT INTO sized SELECT shard_key FROM accounts", "SELECT count(*) FROM sized", "6"),
        ] {
            reader.run(sql).await;
            reader.run(begin).await;
            migrator.run(&format!("BEGIN; {change}")).await;
            let (found, ()) = tokio::join!(reader.value(sql), async {
                bank.wait_until_blocked(1).await;
                migrator.run("COMMIT").await;
            });
            assert_eq!(found, expected, "{begin}: {change}");
            reader.run("ROLLBACK").await;
        }
        migrator.run("DROP VIEW chosen; DROP TABLE sized").await;
    }
}
