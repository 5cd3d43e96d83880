//! A statement sees each transaction wholly or not at all.

use std::cell::Cell;
use std::collections::HashSet;

use futures_util::TryStreamExt;
use futures_util::future::join_all;
use tokio_postgres::Client;

use super::Bank;
use crate::support::{Router, Sql, eventually, program};

/// Each gives the bank's total, and then something that changes with every transfer.
const TOTALS: [&str; 6] = [
    "SELECT (SELECT sum(balance) FROM accounts), count(*) FROM (SELECT FROM ledger FOR UPDATE SKIP LOCKED) free",
    "SELECT sum(balance), max(balance) FROM (SELECT * FROM accounts ORDER BY shard_key LIMIT 6 FOR KEY SHARE) page",
    "SELECT sum(balance), sum(abs(balance)) FROM accounts",
    "SELECT (SELECT coalesce(sum(balance), 0) FROM accounts WHERE balance % 2 = 0) + \
        (SELECT coalesce(sum(balance), 0) FROM accounts WHERE balance % 2 <> 0), (SELECT max(balance) FROM accounts)",
    "SELECT sum(b.balance), max(a.balance) FROM accounts a JOIN accounts b ON a.shard_key || '' = b.shard_key",
    "INSERT INTO ledger SELECT 'audit', sum(balance), max(balance) FROM accounts RETURNING transfer, amount",
];

async fn check_totals(client: &Client, rounds: usize) {
    let mut states = HashSet::new();
    for sql in TOTALS.iter().cycle().take(rounds * TOTALS.len()) {
        let row = client.value(sql).await;
        assert!(row.starts_with("600|"), "{sql} gave {row}");
        states.insert(row);
        let rows = client.rows("SELECT balance FROM accounts ORDER BY balance").await;
        assert_eq!(rows.iter().map(|row| row.parse::<i64>().unwrap()).sum::<i64>(), 600);
    }
    assert!(states.len() > TOTALS.len(), "hardly any transfer ran meanwhile");
}

#[tokio::test]
async fn no_total_is_torn_by_transfers_through_the_same_router_or_another() {
    let bank = Bank::new().await;
    let second = Router::start(bank.router.config()).await;
    for writers in [&[&bank.router][..], &[&second, &bank.router]] {
        let readers = ["SELECT", "BEGIN; INSERT INTO ledger SELECT shard_key FROM accounts"].map(async |first| {
            let client = bank.connect().await;
            client.run(first).await;
            check_totals(&client, 8).await;
            for _ in 0..10 {
                let copy = client.copy_out("COPY accounts (balance) TO STDOUT").await.unwrap();
                let lines: Vec<_> = copy.try_collect().await.unwrap();
                let balances = lines.iter().map(|line| str::from_utf8(line).unwrap().trim().parse::<i64>().unwrap());
                assert_eq!(balances.sum::<i64>(), 600);
            }
        });
        bank.beside_transfers(writers, async { _ = join_all(readers).await }).await;
    }
}

#[tokio::test]
async fn a_keyless_delete_takes_all_rows_of_a_transaction_or_none() {
    let bank = Bank::new().await;
    let second = Router::start(bank.router.config()).await;
    let pair = format!("INSERT INTO ledger VALUES ('{}', 1, 1), ('{}', 1, -1)", bank.accounts[0], bank.accounts[2]);
    let deleter = bank.connect().await;
    let inserts = [&bank.router, &second].map(async |router| {
        let client = router.connect().await;
        for _ in 0..100 {
            client.run(&pair).await;
        }
    });
    tokio::join!(join_all(inserts), async {
        let mut deleted = 0;
        while deleted < 400 {
            let rows = deleter.rows("DELETE FROM ledger RETURNING amount").await;
            assert_eq!(rows.iter().map(|row| row.parse::<i64>().unwrap()).sum::<i64>(), 0);
            deleted += rows.len();
        }
    });
}

#[tokio::test]
async fn a_write_chooses_its_rows_with_the_snapshot_of_the_rows_that_it_moves() {
    let bank = Bank::new().await;
    let (owner, sweeper) = (bank.connect().await, bank.connect().await);
    owner.run("CREATE TABLE receipts (shard_key varchar, transfer bigint)").await;
    let [first, second, third, ..] = &bank.accounts[..] else { unreachable!() };
    owner
        .run(&format!("INSERT INTO ledger VALUES ('{first}', 0, 0); INSERT INTO receipts VALUES ('{third}', 0)"))
        .await;
    let lacks = "NOT EXISTS (SELECT FROM receipts r WHERE r.transfer = l.transfer)";
    let sweeps = [
        format!("DELETE FROM ledger l WHERE {lacks} RETURNING transfer"),
        format!("UPDATE ledger l SET amount = -1 WHERE {lacks} RETURNING transfer"),
        format!("WITH gone AS (DELETE FROM ledger l WHERE {lacks} RETURNING transfer) SELECT * FROM gone"),
    ];
    let (is_done, mut raises) = (Cell::new(false), 0);
    let pairs = async {
        for n in 1..=120 {
            let change = match n % 2 {
                0 => format!("INSERT INTO ledger VALUES ('{second}', {n}, 0)"),
                _ => format!("UPDATE ledger SET transfer = {n} WHERE shard_key = '{first}'"),
            };
            owner.run(&format!("{change}; INSERT INTO receipts VALUES ('{third}', {n})")).await;
        }
        is_done.set(true);
    };
    let hot = async {
        let (client, mut credits) = (bank.connect().await, 0);
        while !is_done.get() {
            client.run(&bank.credit(1, 1)).await;
            credits += 1;
        }
        credits
    };
    let ((), credits, ()) = tokio::join!(pairs, hot, async {
        for sweep in sweeps.iter().cycle().take_while(|_| !is_done.get()) {
            assert_eq!(sweeper.rows(sweep).await, [""; 0], "{sweep}");
            // A row that others keep updating is never left out.
            let raise =
                "UPDATE accounts a SET balance = balance + 1 FROM receipts r WHERE r.transfer = 0 AND balance > 0";
            assert_eq!(sweeper.execute(raise, &[]).await.unwrap(), 6);
            raises += 1;
        }
    });
    assert_eq!(owner.value(&bank.balance(1)).await, (100 + credits + raises).to_string());
}

#[tokio::test]
async fn a_write_reads_the_tables_beside_its_target_with_the_snapshot_of_the_rows_that_it_moves() {
    let bank = Bank::new().await;
    let (saver, auditor) = (bank.connect().await, bank.connect().await);
    saver.run("CREATE TABLE vault AS SELECT 0 AS saved; CREATE TABLE report AS SELECT 0 AS total").await;
    saver.run(&format!("INSERT INTO ledger VALUES ('{}', 0, 0)", bank.accounts[1])).await;
    let audits = [
        "UPDATE ledger l SET amount = balance + saved FROM accounts a, vault WHERE a.shard_key = l.shard_key RETURNING amount",
        "UPDATE ledger l SET amount = (SELECT balance FROM accounts WHERE shard_key = l.shard_key) + (TABLE vault) RETURNING amount",
        "UPDATE report SET total = (SELECT sum(balance) FROM accounts) + (TABLE vault) - 500 RETURNING total",
        "INSERT INTO report SELECT sum(balance) + (TABLE vault) - 500 FROM accounts RETURNING total",
    ];
    let is_done = Cell::new(false);
    let savings = async {
        while !is_done.get() {
            saver.run(&format!("UPDATE vault SET saved = saved + 1; {}", bank.credit(1, -1))).await;
        }
    };
    tokio::join!(savings, async {
        for audit in audits.iter().flat_map(|audit| [audit; 15]) {
            assert_eq!(auditor.value(audit).await, "100", "{audit}");
        }
        is_done.set(true);
    });
}

#[tokio::test]
async fn a_keyless_write_that_waits_for_a_row_leaves_later_rows_alone_on_every_shard() {
    let bank = Bank::new().await;
    let (holder, writer) = (bank.connect().await, bank.connect().await);
    holder.run("CREATE SEQUENCE stamps").await;
    let each = bank.accounts[..3].iter().map(|key| format!("('{key}', 0, 0)")).collect::<Vec<_>>().join(", ");
    // A shorter wait may end in a new attempt, with a new snapshot.
    let waits = "SELECT FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE datname = current_database() \
        AND locktype = 'transactionid' AND waitstart < now() - interval '250 ms'";
    for (sql, left) in [
        ("UPDATE ledger SET amount = 1", "6|3"),
        ("UPDATE ledger SET amount = 1, transfer = nextval('stamps') WHERE amount = 0 OR amount = 5", "6|3"),
        ("WITH gone AS (DELETE FROM ledger RETURNING 1) SELECT * FROM gone", "3|0"),
        ("MERGE INTO ledger l USING accounts a ON a.shard_key = l.shard_key WHEN MATCHED THEN DELETE", "3|0"),
    ] {
        holder.run(&format!("DELETE FROM ledger; INSERT INTO ledger VALUES {each}")).await;
        holder.run(&format!("BEGIN; UPDATE ledger SET transfer = 1 WHERE shard_key = '{}'", bank.accounts[1])).await;
        tokio::join!(writer.run(sql), async {
            eventually("the write waits", async || bank.cluster.on_each(waits).await.concat().len() == 1).await;
            holder.run(&format!("INSERT INTO ledger VALUES {each}; COMMIT")).await;
        });
        assert_eq!(holder.value("SELECT count(*), sum(amount) FROM ledger").await, left, "{sql}");
    }
}

#[tokio::test]
async fn repeatable_read_has_one_snapshot_and_learns_when_one_shard_is_enough() {
    let bank = Bank::new().await;
    let (reader, writer) = (bank.connect().await, bank.connect().await);
    let begin = format!("BEGIN ISOLATION LEVEL REPEATABLE READ; {}", bank.balance(0));
    for _ in 0..10 {
        reader.run(&format!("{begin}; COMMIT")).await;
    }
    reader.run(&begin).await;
    let open = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND state = 'idle in transaction' \
        AND application_name NOT LIKE 'shardwire%'";
    assert_eq!(bank.cluster.on_each(open).await, [["1"], ["0"], ["0"]]);
    assert_eq!(reader.code(&bank.balance(1)).await, "40001");

    reader.run(&format!("ROLLBACK; {begin}")).await;
    writer.run(&bank.payout()).await;
    assert_eq!(reader.value(&bank.balance(1)).await, "100");
    assert_eq!(reader.value("SELECT max(balance) FROM accounts").await, "100");
    assert_eq!(reader.value("COMMIT; SELECT max(balance) FROM accounts").await, "110");
}

#[tokio::test]
async fn a_transaction_that_starts_with_lock_takes_its_snapshot_afterwards() {
    let bank = Bank::new().await;
    let (reader, writer) = (bank.connect().await, bank.connect().await);
    writer.run(&format!("BEGIN; {}", bank.payout())).await;
    tokio::join!(reader.run("BEGIN ISOLATION LEVEL REPEATABLE READ; LOCK accounts IN SHARE MODE"), async {
        bank.wait_until_blocked(1).await;
        writer.run("COMMIT").await;
    });
    assert_eq!(reader.rows("SELECT DISTINCT balance FROM accounts ORDER BY 1").await, ["80", "100", "110"]);
}

#[tokio::test]
async fn an_exported_snapshot_is_imported_through_any_router() {
    let bank = Bank::new().await;
    let second = Router::start(bank.router.config()).await;
    let (exporter, importer) = (bank.connect().await, second.connect().await);
    let id = exporter.value("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT pg_export_snapshot()").await;
    importer.run(&bank.payout()).await;
    let import = format!("BEGIN ISOLATION LEVEL REPEATABLE READ; SET TRANSACTION SNAPSHOT '{id}'");
    importer.run(&import).await;
    assert_eq!(importer.rows("SELECT DISTINCT balance FROM accounts").await, ["100"]);
    exporter.run("COMMIT").await;
    importer.run("COMMIT").await;
    assert!(importer.try_rows(&import).await.is_err());
}

#[tokio::test]
async fn pg_dump_is_consistent_with_one_job_or_several() {
    let bank = Bank::new().await;
    let run = async |name, arguments: &[&str]| {
        let output = tokio::process::Command::new(program(name).unwrap()).args(arguments).output().await.unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    };
    let dumps = async {
        for jobs in ["--jobs=1", "--jobs=2", "--jobs=3"] {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().to_str().unwrap();
            run("pg_dump", &["--format=directory", jobs, "--file", path, &bank.router.url()]).await;
            let data = run("pg_restore", &["--data-only", "--file=-", path]).await;
            let balances = data.lines().filter_map(|line| line.split_once('\t')?.1.parse::<i64>().ok());
            assert_eq!(balances.sum::<i64>(), 600, "{jobs}");
        }
    };
    bank.beside_transfers(&[&bank.router], dumps).await;
}

async fn set_database_defaults(bank: &mut Bank, defaults: &[&str]) {
    for shard in 0..bank.cluster.shard_count() {
        let alter = |default| format!("ALTER DATABASE {} SET default_transaction_{default};", bank.cluster.name(shard));
        bank.cluster.connect(shard).await.run(&defaults.iter().map(alter).collect::<String>()).await;
    }
    bank.router.restart().await;
}

#[tokio::test]
async fn the_databases_default_modes_hold_for_reads_of_several_shards() {
    let mut bank = Bank::new().await;
    set_database_defaults(&mut bank, &["isolation = serializable", "read_only = on"]).await;
    let (reader, writer) = (bank.connect().await, bank.connect().await);
    let modes = "SELECT DISTINCT current_setting('transaction_isolation'), current_setting('transaction_read_only') FROM accounts";
    assert_eq!(reader.value(modes).await, "serializable|on");
    assert_eq!(reader.code(&bank.payout()).await, "25006");

    reader.run("BEGIN; SELECT 1").await;
    writer.run("BEGIN READ WRITE").await;
    writer.run(&format!("{}; COMMIT", bank.payout())).await;
    assert_eq!(reader.value("SELECT max(balance) FROM accounts").await, "100");
    assert_eq!(reader.value("COMMIT; SELECT max(balance) FROM accounts").await, "110");
}

#[tokio::test]
async fn a_deferrable_read_lets_the_commit_that_it_waits_for_through() {
    let bank = Bank::new().await;
    let (reader, writer) = (bank.connect().await, bank.connect().await);
    reader.run("SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL SERIALIZABLE, READ ONLY, DEFERRABLE").await;
    reader.run("SELECT max(balance) FROM accounts").await;
    writer.run(&format!("BEGIN ISOLATION LEVEL SERIALIZABLE; {}", bank.payout())).await;
    let waiting = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'SafeSnapshot'";
    let (highest, ()) = tokio::join!(reader.value("SELECT max(balance) FROM accounts"), async {
        eventually("the read waits", async || !bank.cluster.on_each(waiting).await.concat().is_empty()).await;
        writer.run("COMMIT").await;
    });
    assert_eq!(highest, "110");
}
