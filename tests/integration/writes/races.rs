//! Writes over several shards beside other clients' locks.

use futures_util::future::join_all;
use tokio_postgres::Client;

use super::Setup;
use crate::support::{Sql, eventually};

const JOBS: &str = "CREATE TABLE jobs (shard_key varchar PRIMARY KEY, n int DEFAULT 0, waiters text[]);
    INSERT INTO jobs SELECT 'k' || n FROM generate_series(1, 30) n";

const WAITING: &str = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() \
    AND wait_event_type = 'Lock' AND clock_timestamp() - query_start > '200 ms'";

impl Setup {
    /// Stores a row on this shard, and returns its key and a client whose open transaction has changed it.
    async fn locked_row(&self, shard: usize, set: &str) -> (String, Client) {
        let (key, client) = (self.cluster.key_on(shard), self.router.connect().await);
        client.run(&format!("INSERT INTO jobs VALUES ('{key}') ON CONFLICT DO NOTHING")).await;
        client.run(&format!("BEGIN; UPDATE jobs SET {set} WHERE shard_key = '{key}'")).await;
        (key, client)
    }

    async fn until_waiting(&self, shard: usize) {
        let direct = self.cluster.connect(shard).await;
        eventually("a statement waits for a lock", async || direct.value(WAITING).await == "1").await;
    }
}

#[tokio::test]
async fn a_keyless_write_runs_on_all_shards_at_once() {
    let setup = Setup::new(JOBS).await;
    let write = setup.client.try_rows("UPDATE jobs SET n = 1 WHERE pg_sleep(600)::text = ''");
    let all_sleep = async {
        let sleeping =
            "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'";
        eventually("all shards run", async || setup.cluster.on_each(sleeping).await.concat() == ["1"; 3]).await;
        setup.client.cancel_token().cancel_query(tokio_postgres::NoTls).await.unwrap();
    };
    let (outcome, ()) = tokio::join!(write, all_sleep);
    assert_eq!(outcome.unwrap_err().code().unwrap().code(), "57014");
}

#[tokio::test]
async fn a_keyless_write_that_waits_holds_no_later_shard_and_changes_each_row_once() {
    let setup = Setup::new(JOBS).await;
    let (key, holder) = setup.locked_row(1, "n = 10").await;
    let (later, other) = setup.locked_row(2, "n = 0").await;
    other.run("COMMIT").await;
    let release = async {
        setup.until_waiting(1).await;
        holder.run(&format!("UPDATE jobs SET n = 20 WHERE shard_key = '{later}'; COMMIT")).await;
    };
    let (rows, ()) = tokio::join!(setup.client.rows("UPDATE jobs SET n = n + 1 RETURNING shard_key, n"), release);
    assert_eq!(rows.len().to_string(), setup.client.value("SELECT count(*) FROM jobs").await);
    let changed: Vec<_> = rows.into_iter().filter(|row| !row.ends_with("|1")).collect();
    assert_eq!(changed, [format!("{key}|11"), format!("{later}|21")]);
}

#[tokio::test]
async fn a_keyless_write_keeps_the_clients_lock_timeout() {
    let setup = Setup::new(JOBS).await;
    setup.client.run("SET lock_timeout = '300ms'").await;
    setup.client.run("BEGIN; UPDATE jobs SET n = 1").await;
    for shard in 0..3 {
        let key = setup.cluster.key_on(shard);
        let sql = format!("SELECT current_setting('lock_timeout'), count(*) >= 0 FROM jobs WHERE shard_key = '{key}'");
        assert_eq!(setup.client.value(&sql).await, "300ms|t");
    }
    setup.client.run("ROLLBACK").await;
    let _holder = setup.locked_row(2, "n = 10").await;
    assert_eq!(setup.client.code("DELETE FROM jobs").await, "55P03");
}

#[tokio::test]
async fn a_keyless_write_draws_from_a_sequence_once_for_each_row() {
    let setup = Setup::new(&format!("{JOBS}; CREATE TABLE counted (shard_key varchar, id serial)")).await;
    let next =
        "SELECT nextval('counted_id_seq') + seqincrement FROM pg_sequence WHERE seqrelid = 'counted_id_seq'::regclass";
    let next_values = setup.cluster.on_each(next).await;
    let (_, holder) = setup.locked_row(0, "n = 10").await;
    let release = async {
        setup.until_waiting(0).await;
        holder.run("COMMIT").await;
    };
    tokio::join!(setup.client.run("UPDATE jobs SET n = nextval('counted_id_seq')"), release);
    assert_eq!(setup.cluster.on_each("SELECT min(n) FROM jobs").await, next_values);
}

#[tokio::test]
async fn racing_keyless_writes_do_not_deadlock() {
    let setup = Setup::new(JOBS).await;
    let write = async |_| {
        let client = setup.router.connect().await;
        for _ in 0..10 {
            client.run("UPDATE jobs SET n = n + 1").await;
        }
    };
    let keys = (0..3).map(|shard| format!("('{}', -1000)", setup.cluster.key_on(shard))).collect::<Vec<_>>();
    setup.client.run(&format!("TRUNCATE jobs; INSERT INTO jobs VALUES {}", keys.join(", "))).await;
    join_all((0..4).map(write)).await;
    assert_eq!(setup.client.rows("SELECT n FROM jobs").await, ["-960"; 3]);
}

#[tokio::test]
async fn a_write_finds_the_keys_that_were_committed_while_it_waited() {
    let setup = Setup::new(JOBS).await;
    let (waiter, other) = setup.locked_row(2, "n = 0").await;
    other.run("COMMIT").await;
    let (key, holder) = setup.locked_row(1, &format!("waiters = ARRAY[shard_key, '{waiter}']")).await;
    let complete = format!(
        "WITH done AS (UPDATE jobs SET n = 1 WHERE shard_key = '{key}' RETURNING waiters),
         woken AS (UPDATE jobs SET n = 2 WHERE shard_key IN (SELECT unnest(waiters) FROM done) RETURNING 1)
         SELECT count(*) FROM done"
    );
    let release = async {
        setup.until_waiting(1).await;
        holder.run("COMMIT").await;
    };
    setup.cluster.forget_statements().await;
    assert_eq!(tokio::join!(setup.client.value(&complete), release).0, "1");
    assert_eq!(setup.cluster.shards_that_ran("UPDATE jobs").await, [1, 2]);
    let changed = setup.client.rows("SELECT shard_key, n FROM jobs WHERE n > 0 ORDER BY n").await;
    assert_eq!(changed, [format!("{key}|1"), format!("{waiter}|2")]);
}

#[tokio::test]
async fn a_write_at_a_cursor_follows_its_row_through_other_clients_changes() {
    let setup = Setup::new(JOBS).await;
    setup.client.run("BEGIN; DECLARE c CURSOR FOR SELECT shard_key FROM jobs").await;
    let other = setup.router.connect().await;
    other.run("UPDATE jobs SET n = 5").await;
    let key = setup.client.value("FETCH c").await;
    let updated = setup.client.value("UPDATE jobs SET n = n + 1 WHERE CURRENT OF c RETURNING shard_key, n").await;
    assert_eq!(updated, format!("{key}|6"));
    let key = setup.client.value("FETCH c").await;
    other.run(&format!("DELETE FROM jobs WHERE shard_key = '{key}'")).await;
    assert_eq!(setup.client.rows("DELETE FROM jobs WHERE CURRENT OF c RETURNING n").await, [""; 0]);
}

#[tokio::test]
async fn a_cursor_locks_no_row_before_its_first_fetch() {
    let setup = Setup::new(JOBS).await;
    setup.client.run("BEGIN; DECLARE c CURSOR FOR SELECT * FROM jobs FOR UPDATE").await;
    assert_eq!(setup.router.connect().await.rows("SELECT 1 FROM jobs FOR UPDATE NOWAIT").await.len(), 30);
}

#[tokio::test]
async fn roles_with_any_rights_take_turns_at_a_reference_table() {
    let setup = Setup::new(
        "CREATE TABLE tags (history text); INSERT INTO tags VALUES ('');
         GRANT SELECT (history), UPDATE (history) ON tags TO pg_monitor;
         GRANT SELECT, UPDATE (history) ON tags TO pg_signal_backend",
    )
    .await;
    let write = async |(writer, role): (usize, &str)| {
        let client = setup.router.connect().await;
        client.run(&format!("SET ROLE {role}")).await;
        for _ in 0..8 {
            client.run(&format!("UPDATE tags SET history = history || {writer}")).await;
        }
    };
    join_all(["pg_monitor", "pg_monitor", "pg_signal_backend", "NONE"].into_iter().enumerate().map(write)).await;
    assert_eq!(setup.equal_copies("tags").await.concat().len(), "()".len() + 32);
}

#[tokio::test]
async fn a_table_that_refers_to_itself_is_checked_when_all_rows_are_in() {
    let schema = "CREATE TABLE nodes (account int, id int, parent int, filler text, PRIMARY KEY (account, id),
        FOREIGN KEY (account, parent) REFERENCES nodes)";
    let setup = Setup::with(schema, |config| config.server("gather_bytes_per_statement = 65536")).await;
    let fill = "INSERT INTO nodes SELECT n % 30, n / 30, 29, repeat('x', 1000) FROM generate_series(0, 899) n";
    setup.client.run(fill).await;
    assert_eq!(setup.placed_rows("nodes", "int8send(account)").await, 900);
}
