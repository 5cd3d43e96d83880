//! Advisory locks and row locks exclude as in one Postgres, and deadlock only where they would there.

use futures_util::future::join_all;
use tokio_postgres::Client;

use super::Bank;
use crate::support::{Cluster, Config, Router, Sql, eventually};

const PLANS: &str = "CREATE TABLE plans (plan int PRIMARY KEY, price int NOT NULL, name text UNIQUE); \
    CREATE VIEW prices AS SELECT plan, price FROM plans; \
    CREATE TABLE uses (shard_key varchar, plan int REFERENCES plans ON DELETE CASCADE); \
    INSERT INTO plans VALUES (1, 0), (2, 0), (3, 0), (4, 0)";

async fn bank_with_plans() -> Bank {
    let cluster = Cluster::new(3).await;
    let config = Config::new(&cluster).database("reference_tables = [\"plans\"]");
    let bank = Bank::open(cluster, config, 2).await;
    bank.connect().await.run(PLANS).await;
    bank
}

/// Each client runs its own statement this many times, half of them through a second router.
async fn race(bank: &Bank, rounds: usize, statements: &[String]) {
    let second = Router::start(bank.router.config()).await;
    let clients = statements.iter().zip([&bank.router, &second].into_iter().cycle()).map(async |(sql, router)| {
        let client = router.connect().await;
        for _ in 0..rounds {
            client.run(sql).await;
        }
    });
    join_all(clients).await;
}

/// The accounts whose rows are locked, in the order of their keys.
async fn locked(bank: &Bank, client: &Client) -> Vec<String> {
    let free = client.rows("SELECT shard_key FROM accounts FOR UPDATE SKIP LOCKED").await;
    sorted(bank).into_iter().filter(|key| !free.contains(key)).collect()
}

fn sorted(bank: &Bank) -> Vec<String> {
    let mut keys = bank.accounts.clone();
    keys.sort();
    keys
}

fn lock(key: &str) -> String {
    format!("SELECT FROM accounts WHERE shard_key = '{key}' FOR UPDATE")
}

#[tokio::test]
async fn an_advisory_lock_excludes_and_is_released_whichever_statement_takes_it() {
    let bank = Bank::new().await;
    let (holder, other) = (bank.connect().await, bank.connect().await);
    holder.run("CREATE FUNCTION grab(n bigint) RETURNS bool LANGUAGE sql AS 'SELECT pg_try_advisory_lock(n)'").await;
    let beside = |call: &str, account: usize| {
        format!("SELECT {call} FROM accounts WHERE shard_key = '{}'", bank.accounts[account])
    };
    let is_free = async |call: &str| {
        let mut answers = other.rows(&format!("SELECT {call}; {}; {}", beside(call, 1), beside(call, 2))).await;
        answers.dedup();
        assert_eq!(answers.len(), 1, "{call}");
        answers[0] == "t"
    };
    let key = &bank.accounts[1];
    for takes in [
        beside("pg_advisory_lock(100)", 1),
        beside("pg_try_advisory_lock(balance)", 2),
        beside("grab(balance)", 1),
        "SELECT shard_key FROM accounts WHERE pg_try_advisory_lock(balance) LIMIT 1".into(),
        "SELECT pg_advisory_lock(max(balance)) FROM accounts".into(),
        format!("INSERT INTO ledger VALUES ('{key}', pg_try_advisory_lock(100)::int, 0)"),
        format!("INSERT INTO ledger SELECT '{key}', 1, 0 WHERE pg_try_advisory_lock(100)"),
        format!("UPDATE accounts SET balance = 100 WHERE shard_key = '{key}' AND pg_try_advisory_lock(balance)"),
        format!(
            "WITH l AS (SELECT pg_advisory_lock(100)) UPDATE accounts SET balance = 100 FROM l WHERE shard_key = '{key}'"
        ),
    ] {
        holder.run(&takes).await;
        assert!(!is_free("pg_try_advisory_xact_lock(100)").await, "{takes}");
        assert_eq!(holder.value(&beside("pg_advisory_unlock(balance)", 2)).await, "t", "{takes}");
        assert!(is_free("pg_try_advisory_xact_lock(100)").await, "{takes}");
    }

    let shared = format!("{} AND balance > $2", beside("pg_advisory_xact_lock_shared(7, $1)::text", 2));
    holder.run("BEGIN").await;
    holder.query(&shared, &[&8_i32, &0_i64]).await.unwrap();
    assert!(is_free("pg_try_advisory_xact_lock_shared(7, 8)").await);
    assert!(!is_free("pg_try_advisory_xact_lock(7, 8)").await);
    holder.run(&format!("COMMIT; {}; {}", beside("grab(9)", 2), beside("pg_advisory_unlock_all()", 1))).await;
    assert!(is_free("pg_try_advisory_xact_lock(7, 8) AND pg_try_advisory_xact_lock(9)").await);

    let trigger = "CREATE FUNCTION guard() RETURNS trigger LANGUAGE plpgsql AS \
        'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NEW; END'; \
        CREATE TRIGGER guard BEFORE INSERT ON ledger FOR EACH ROW EXECUTE FUNCTION guard()";
    holder.run(&format!("{trigger}; BEGIN; INSERT INTO ledger (shard_key) VALUES ('{}')", bank.accounts[2])).await;
    assert!(!is_free("pg_try_advisory_xact_lock(1)").await);
}

#[tokio::test]
async fn rows_that_are_locked_in_one_order_never_deadlock() {
    let bank = Bank::new().await;
    let keys = sorted(&bank);
    let one_by_one: Vec<String> = keys.iter().map(|key| lock(key)).collect();
    let in_order = [
        one_by_one.join("; "),
        one_by_one[2..].join("; "),
        "SELECT FROM accounts ORDER BY shard_key FOR UPDATE".into(),
        "SELECT FROM accounts ORDER BY shard_key COLLATE \"und-x-icu\" FOR NO KEY UPDATE".into(),
        "SELECT FROM accounts ORDER BY shard_key LIMIT 4 FOR UPDATE".into(),
        "UPDATE accounts SET balance = balance + 1 \
         WHERE shard_key IN (SELECT shard_key FROM accounts ORDER BY shard_key FOR UPDATE)"
            .into(),
    ];
    race(&bank, 8, &in_order.map(|sql| format!("BEGIN; {sql}; COMMIT"))).await;
    let keyless = ["UPDATE accounts SET balance = balance + 1", "SELECT FROM accounts FOR UPDATE"];
    race(&bank, 8, &keyless.repeat(2).into_iter().map(String::from).collect::<Vec<_>>()).await;
    assert_eq!(bank.balances().await, [124; 3]);

    // A query that waits for the second row holds none of the later ones, and a limit ends it before the third.
    let (holder, waiter, observer) = (bank.connect().await, bank.connect().await, bank.connect().await);
    holder.run(&format!("BEGIN; {}", lock(&keys[1]))).await;
    let (rows, ()) = tokio::join!(waiter.rows("SELECT shard_key FROM accounts ORDER BY 1 FOR UPDATE"), async {
        bank.wait_until_blocked(1).await;
        holder.run(&format!("{}; COMMIT", one_by_one[2..].join("; "))).await;
    });
    assert_eq!(rows, keys);
    holder.run(&format!("BEGIN; {}", one_by_one[2..].join("; "))).await;
    waiter.run("BEGIN; SET LOCAL lock_timeout = '7min'").await;
    assert_eq!(waiter.rows("SELECT shard_key FROM accounts ORDER BY 1 LIMIT 2 FOR UPDATE").await, keys[..2]);
    assert_eq!(waiter.value("SELECT DISTINCT current_setting('lock_timeout') FROM accounts").await, "7min");
    holder.run("ROLLBACK").await;
    assert_eq!(locked(&bank, &observer).await, keys[..2]);
    assert_eq!(holder.code("SET lock_timeout = 20; SELECT FROM accounts FOR UPDATE").await, "55P03");
}

#[tokio::test]
async fn a_cursor_locks_the_rows_that_it_has_fetched_and_no_others() {
    let bank = Bank::new().await;
    let (client, observer) = (bank.connect().await, bank.connect().await);
    for clauses in ["FOR UPDATE", "ORDER BY 1 FOR SHARE", "ORDER BY 1 DESC LIMIT 5 FOR UPDATE SKIP LOCKED"] {
        client.run(&format!("BEGIN; DECLARE c CURSOR FOR SELECT shard_key FROM accounts {clauses}")).await;
        let mut fetched = Vec::new();
        for count in [1, 2, 1] {
            fetched.extend(client.rows(&format!("FETCH {count} FROM c")).await);
            let mut expected = fetched.clone();
            expected.sort();
            assert_eq!(locked(&bank, &observer).await, expected, "{clauses}");
        }
        client.run("UPDATE accounts SET balance = 0 WHERE CURRENT OF c").await;
        assert_eq!(client.rows("SELECT shard_key FROM accounts WHERE balance = 0").await, fetched[3..]);
        fetched.extend(client.rows("FETCH ALL FROM c").await);
        if clauses.starts_with("ORDER") {
            assert_eq!(fetched, client.rows(&format!("SELECT shard_key FROM accounts {clauses}")).await);
        }
        client.run("ROLLBACK").await;
    }
}

#[tokio::test]
async fn a_locked_reference_row_excludes_every_key_and_can_be_updated() {
    let bank = bank_with_plans().await;
    let (holder, other) = (bank.connect().await, bank.connect().await);
    let through = |account: usize, from: &str, lock: &str| {
        let key = &bank.accounts[account];
        format!("SELECT price FROM accounts a JOIN {from} p ON p.plan = 2 WHERE a.shard_key = '{key}' {lock}")
    };
    for (from, lock) in [
        ("plans", "FOR UPDATE OF p"),
        ("plans", "FOR SHARE"),
        ("prices", "FOR NO KEY UPDATE"),
        ("(SELECT * FROM plans)", "FOR UPDATE OF p"),
    ] {
        holder.run(&format!("BEGIN; {}", through(1, from, lock))).await;
        for account in 0..3 {
            assert_eq!(
                other.code(&through(account, "plans", "FOR UPDATE OF p NOWAIT")).await,
                "55P03",
                "{from} {lock}"
            );
        }
        assert_eq!(other.value("SELECT price FROM plans WHERE plan = 1 FOR UPDATE NOWAIT").await, "0");
        holder.run("COMMIT").await;
    }
    let trigger = |clause: &str| {
        format!(
            "CREATE OR REPLACE FUNCTION guard() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM FROM accounts a, plans p \
             WHERE a.shard_key = NEW.shard_key {clause}; RETURN NEW; END'; \
             CREATE OR REPLACE TRIGGER guard BEFORE INSERT ON ledger FOR EACH ROW EXECUTE FUNCTION guard()"
        )
    };
    for (clause, is_locked) in [("FOR UPDATE OF p", true), ("FOR UPDATE OF a", false)] {
        holder.run(&trigger(clause)).await;
        holder.run(&format!("BEGIN; INSERT INTO ledger (shard_key) VALUES ('{}')", bank.accounts[2])).await;
        assert_eq!(other.simple_query("SELECT FROM plans FOR UPDATE NOWAIT").await.is_err(), is_locked);
        holder.run("ROLLBACK").await;
    }

    let increment = "UPDATE plans SET price = price + 1 WHERE plan = 2";
    let mut writers: Vec<_> = (0..3)
        .map(|account| format!("BEGIN; {}; {increment}; COMMIT", through(account, "plans", "FOR UPDATE OF p")))
        .collect();
    writers.extend([increment.into(), "UPDATE prices SET price = price + 1 WHERE plan = 2".into()]);
    race(&bank, 8, &writers).await;
    assert_eq!(bank.cluster.on_each("SELECT price FROM plans WHERE plan = 2").await.concat(), ["40"; 3]);
}

#[tokio::test]
async fn writers_of_different_reference_rows_do_not_wait_and_leave_equal_copies() {
    let bank = bank_with_plans().await;
    let (holder, other) = (bank.connect().await, bank.connect().await);
    holder.run("BEGIN; UPDATE plans SET price = 1 WHERE plan = 1; INSERT INTO plans VALUES (5, 0, 'five')").await;
    other.run("UPDATE plans SET price = 2 WHERE plan = 2; UPDATE prices SET price = 3 WHERE plan = 3").await;
    other.run("INSERT INTO plans VALUES (6, random() * 100); DELETE FROM plans WHERE plan = 4").await;
    let (code, ()) = tokio::join!(other.code("INSERT INTO plans VALUES (7, 0, 'five')"), async {
        bank.wait_until_blocked(1).await;
        holder.run("COMMIT").await;
    });
    assert_eq!(code, "23505");

    let key = &bank.accounts[1];
    let writers = [
        "INSERT INTO plans VALUES (10, 0) ON CONFLICT DO NOTHING".into(),
        "INSERT INTO plans VALUES (11, 0) ON CONFLICT (plan) DO UPDATE SET price = plans.price + 1".into(),
        "DELETE FROM plans WHERE plan = 10".into(),
        "UPDATE prices SET price = price + 1 WHERE plan = 10".into(),
        "UPDATE plans SET price = random() * 100 WHERE plan = 10".into(),
        "UPDATE plans SET price = (SELECT max(price) FROM plans) WHERE plan = 1".into(),
        format!(
            "BEGIN; INSERT INTO plans VALUES (12, 0); INSERT INTO uses VALUES ('{key}', 12); COMMIT; DELETE FROM plans WHERE plan = 12"
        ),
    ];
    race(&bank, 15, &writers).await;
    let copies = bank.cluster.on_each("SELECT * FROM plans ORDER BY plan").await;
    assert!(copies.iter().all(|copy| *copy == copies[0]), "{copies:?}");
    assert_eq!(other.value("SELECT price, (SELECT count(*) FROM uses) FROM plans WHERE plan = 11").await, "14|0");
}

#[tokio::test]
async fn a_write_that_waits_on_one_shard_lets_the_holder_go_on_to_another() {
    let bank = bank_with_plans().await;
    let (holder, writer) = (bank.connect().await, bank.connect().await);
    let uses = |account: usize| format!("INSERT INTO uses VALUES ('{}', 1)", bank.accounts[account]);
    let waits = "SELECT FROM pg_locks JOIN pg_stat_activity USING (pid) \
        WHERE datname = current_database() AND waitstart < now() - interval '250 ms'";
    for (first, write, second) in [
        (bank.credit(2, 1), "UPDATE accounts SET balance = balance * 2", bank.credit(0, 1)),
        (uses(2), "DELETE FROM plans WHERE plan = 1", uses(0)),
    ] {
        holder.run(&format!("BEGIN; {first}")).await;
        tokio::join!(writer.run(write), async {
            eventually("the write waits", async || bank.cluster.on_each(waits).await[2].len() == 1).await;
            holder.run(&format!("{second}; COMMIT")).await;
        });
    }
    assert_eq!(bank.balances().await, [202, 200, 202]);
    assert_eq!(holder.value("SELECT count(*) FROM uses").await, "0");
}

#[tokio::test]
async fn write_skew_through_a_reference_table_fails_one_transaction() {
    let bank = bank_with_plans().await;
    let (one, two) = (bank.connect().await, bank.connect().await);
    let begin = "BEGIN ISOLATION LEVEL SERIALIZABLE";
    one.run(&format!("{begin}; SELECT price FROM plans; {}", bank.credit(2, 1))).await;
    two.run(&format!("{begin}; {}; UPDATE plans SET price = 1", bank.balance(2))).await;
    one.run("COMMIT").await;
    assert_eq!(two.code("COMMIT").await, "40001");
}
