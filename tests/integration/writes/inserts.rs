//! Rows reach the shard of their key, however the key comes about and however many rows there are.

use futures_util::future::join_all;
use tokio_postgres::types::ToSql;

use super::{INTEGER_KEY, Setup, TEXT_KEY, UUID_KEY};
use crate::support::{Sql, frame};

#[tokio::test]
async fn a_default_key_is_drawn_once_and_picks_the_shard() {
    let setup = Setup::new(
        "CREATE TABLE serials (account bigserial PRIMARY KEY, n int);
         CREATE TABLE identities (n int, account int GENERATED ALWAYS AS IDENTITY PRIMARY KEY);
         CREATE TABLE tokens (token uuid PRIMARY KEY DEFAULT gen_random_uuid(), n int)",
    )
    .await;
    for (table, key, bytes) in
        [("serials", "account", INTEGER_KEY), ("identities", "account", INTEGER_KEY), ("tokens", "token", UUID_KEY)]
    {
        let mut returned = Vec::new();
        for source in [
            "DEFAULT VALUES".to_owned(),
            "(n) VALUES (1), (2), (3), (4)".to_owned(),
            format!("({key}, n) VALUES (DEFAULT, 5), (DEFAULT, 6)"),
            "(n) SELECT generate_series(7, 30)".to_owned(),
            format!("(n) SELECT DISTINCT n % 3 FROM {table} WHERE n > 0"),
        ] {
            returned.extend(setup.client.rows(&format!("INSERT INTO {table} {source} RETURNING {key}, n")).await);
        }
        let mut stored = setup.client.rows(&format!("SELECT {key}, n FROM {table}")).await;
        returned.sort();
        stored.sort();
        assert_eq!(returned, stored);
        assert_eq!(setup.placed_rows(table, bytes).await, 34, "{table}");
    }
}

#[tokio::test]
async fn an_identity_key_takes_no_privilege_on_its_sequence() {
    let setup = Setup::new("CREATE TABLE seats (account int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, n int)").await;
    let insert = "INSERT INTO seats (n) VALUES (1), (2), (3), (4), (5), (6)";
    setup.client.run("SET ROLE pg_monitor").await;
    assert_eq!(setup.client.code(insert).await, "42501");
    for sql in ["RESET ROLE", "GRANT INSERT ON seats TO pg_monitor", "SET ROLE pg_monitor", insert, insert] {
        setup.client.run(sql).await;
    }
    assert_eq!(setup.client.code("SELECT nextval('seats_account_seq')").await, "42501");
    assert_eq!(setup.placed_rows("seats", INTEGER_KEY).await, 12);
}

#[tokio::test]
async fn currval_never_gives_the_key_that_another_client_drew() {
    let schema = "CREATE TABLE serials (account bigserial PRIMARY KEY)";
    let setup = Setup::with(schema, |config| config.database("pool_size = 1")).await;
    for _ in 0..30 {
        setup.client.run("BEGIN").await;
        let drawn = setup.client.rows("INSERT INTO serials DEFAULT VALUES RETURNING account").await;
        assert_eq!(setup.client.rows("SELECT currval('serials_account_seq')").await, drawn);
        setup.client.run("ROLLBACK").await;
    }
}

#[tokio::test]
async fn a_statement_may_have_as_many_parameters_as_the_protocol_allows() {
    let setup = Setup::new("CREATE TABLE seats (account bigint, made timestamptz DEFAULT now())").await;
    let numbers: Vec<String> = (1..=u16::MAX).map(|n| n.to_string()).collect();
    let values: Vec<&str> = numbers.iter().map(String::as_str).collect();
    let mut wire = setup.router.wire().await;
    for (sql, tag) in [
        (format!("INSERT INTO seats VALUES (${})", numbers.join("), ($")), "INSERT 0 65535"),
        (format!("DELETE FROM seats WHERE account IN (${})", numbers.join(", $")), "DELETE 65535"),
    ] {
        let frames = [frame::parse("", &sql, &[]), frame::bind("", "", &values), frame::execute("", 0), frame::sync()];
        let replies = wire.exchange(&frames).await;
        assert_eq!((frame::error_code(&replies), replies[replies.len() - 2].strings().concat()), (None, tag.into()));
    }
}

#[tokio::test]
async fn clients_that_draw_keys_do_not_starve_each_other_of_connections() {
    let schema = "CREATE TABLE serials (account bigserial PRIMARY KEY, made timestamptz DEFAULT now())";
    let setup = Setup::with(schema, |config| config.database("pool_size = 1")).await;
    let insert = async |_| {
        let client = setup.router.connect().await;
        for _ in 0..10 {
            client.run("INSERT INTO serials DEFAULT VALUES").await;
            client.run("INSERT INTO serials (made) VALUES (now()), (DEFAULT)").await;
        }
    };
    join_all((0..6).map(insert)).await;
    assert_eq!(setup.placed_rows("serials", INTEGER_KEY).await, 180);
}

#[tokio::test]
async fn thousands_of_rows_with_binary_parameters_return_in_order() {
    let setup = Setup::new("CREATE TABLE seats (account bigint PRIMARY KEY, label text)").await;
    let rows: Vec<(i64, String)> = (0..5000).map(|n| (n * 7919 % 5000, format!("seat {n}"))).collect();
    let values: Vec<String> = (0..rows.len()).map(|n| format!("(${}, ${})", 2 * n + 1, 2 * n + 2)).collect();
    let parameters: Vec<&(dyn ToSql + Sync)> = rows.iter().flat_map(|(key, label)| [key as _, label as _]).collect();
    setup.client.run("INSERT INTO seats SELECT generate_series(0, 4999, 3)").await;
    let sql = format!("INSERT INTO seats VALUES {} ON CONFLICT DO NOTHING RETURNING *", values.join(", "));
    let returned = setup.client.query(&sql, &parameters).await.unwrap();
    let returned: Vec<(i64, String)> = returned.iter().map(|row| (row.get(0), row.get(1))).collect();
    assert_eq!(returned, rows.iter().filter(|(key, _)| key % 3 != 0).cloned().collect::<Vec<_>>());
    assert_eq!(setup.placed_rows("seats", INTEGER_KEY).await, 5000);
}

#[tokio::test]
async fn a_query_larger_than_the_gather_limit_is_inserted_in_batches_and_never_sees_its_own_rows() {
    let schema = "CREATE TABLE notes (shard_key text PRIMARY KEY, body text)";
    let setup = Setup::with(schema, |config| config.server("gather_bytes_per_statement = 65536")).await;
    setup.client.run("INSERT INTO notes SELECT n, repeat('x', 100) FROM generate_series(1, 4000) n").await;
    let copied = setup.client.execute("INSERT INTO notes SELECT shard_key || '+', body FROM notes", &[]).await;
    assert_eq!((copied.unwrap(), setup.placed_rows("notes", TEXT_KEY).await), (4000, 8000));
    let upsert =
        "INSERT INTO notes SELECT shard_key || '-', body FROM notes ON CONFLICT (shard_key) DO UPDATE SET body = ''";
    assert_eq!(setup.client.execute(upsert, &[]).await.unwrap(), 8000);
    let returning = "INSERT INTO notes SELECT '#' || n, repeat('x', 100) FROM generate_series(1, 4000) n \
                     ON CONFLICT (shard_key) DO UPDATE SET body = '' RETURNING shard_key, body";
    let expected: Vec<String> = (1..=4000).map(|n| format!("#{n}|{}", "x".repeat(100))).collect();
    assert_eq!(setup.client.rows(returning).await, expected);
    assert_eq!(setup.placed_rows("notes", TEXT_KEY).await, 20_000);
}

#[tokio::test]
async fn a_write_is_whole_even_if_few_of_its_rows_are_fetched() {
    let setup = Setup::new("CREATE TABLE seats (account bigint PRIMARY KEY, n int)").await;
    setup.client.run("INSERT INTO seats SELECT generate_series(1, 30), 0").await;
    let mut wire = setup.router.wire().await;
    wire.query("BEGIN").await;
    let update = frame::parse("", "UPDATE seats SET n = 1 RETURNING n", &[]);
    let first = wire.exchange(&[update, frame::bind("p", "", &[]), frame::execute("p", 2), frame::sync()]).await;
    assert_eq!(frame::tags(&first), "12DDsZ");
    assert_eq!(frame::rows(&wire.query("SELECT sum(n) FROM seats").await), ["30"]);
    assert_eq!(frame::rows(&wire.exchange(&[frame::execute("p", 0), frame::sync()]).await).len(), 28);
}

#[tokio::test]
async fn updates_of_the_same_rows_on_every_shard_queue_instead_of_deadlocking() {
    let setup = Setup::new("CREATE TABLE seats (account bigint PRIMARY KEY, n int)").await;
    let upsert = "INSERT INTO seats VALUES (1, 1), (2, 1), (3, 1), (4, 1), (5, 1), (6, 1) \
                  ON CONFLICT (account) DO UPDATE SET n = seats.n + 1";
    let update = async |_| {
        let client = setup.router.connect().await;
        for _ in 0..15 {
            client.run(upsert).await;
        }
    };
    join_all((0..4).map(update)).await;
    assert_eq!(setup.client.rows("SELECT DISTINCT n FROM seats").await, ["60"]);
}
