use super::Setup;
use crate::support::{Sql, frame};

const ABSURD: usize = 300_000;

fn nested(open: &str, core: &str, close: &str) -> String {
    [open.repeat(ABSURD), core.into(), close.repeat(ABSURD)].concat()
}

fn list(count: usize, separator: &str, item: impl Fn(usize) -> String) -> String {
    (0..count).map(item).collect::<Vec<_>>().join(separator)
}

/// Postgres itself takes none of these, so each must end in an error.
async fn assert_errors(statements: &[String]) {
    let setup = Setup::new(|config| config).await;
    let mut wire = setup.router.wire().await;
    for sql in statements {
        let extended = [frame::parse("", sql, &[]), frame::bind("", "", &[]), frame::execute("", 0), frame::sync()];
        for replies in [wire.query(sql).await, wire.exchange(&extended).await] {
            let code = frame::error_code(&replies).unwrap_or_default();
            assert!(["54001", "54000", "42601", "0A000"].contains(&&*code), "{sql:.60} got {replies:?}");
            assert!(frame::tags(&replies).ends_with('Z'), "{sql:.60} got {replies:?}");
        }
        setup.assert_unharmed(&format!("{sql:.60}")).await;
    }
}

#[tokio::test]
async fn absurd_nesting_is_an_error() {
    assert_errors(&[
        format!("SELECT {} FROM notes", nested("(", "id", ")")),
        format!("SELECT {} FROM notes", nested("CASE WHEN true THEN ", "id", " END")),
        format!("SELECT {} FROM notes", nested("CAST(", "id", " AS int)")),
        format!("SELECT {} FROM notes", nested("NOT ", "true", "")),
        format!("SELECT ARRAY{} FROM notes", nested("[", "id", "]")),
        format!("SELECT * FROM {}", nested("(SELECT * FROM ", "notes", ") t")),
        nested("WITH t AS (", "TABLE notes", ") TABLE t"),
        format!("SELECT 1 FROM {}", nested("notes JOIN ", "notes", " ON true")),
        format!("SELECT {}", nested("(", "1", ")")),
        format!("CREATE VIEW v AS SELECT {} FROM notes", nested("(", "id", ")")),
        format!("SELECT {} FROM notes", nested("(", "id", "")),
        format!("SELECT {} FROM notes", nested("/*", "", "")),
        format!("SELECT {} id FROM notes", nested("/*", "", "*/")),
    ])
    .await;
}

#[tokio::test]
async fn commands_nested_in_themselves_are_an_error() {
    assert_errors(&[
        nested("COPY (", "TABLE notes", ") TO STDOUT"),
        nested("EXPLAIN ", "TABLE notes", ""),
        nested("PREPARE p AS ", "TABLE notes", ""),
        nested("DECLARE c CURSOR WITH HOLD FOR ", "TABLE notes", ""),
        nested("CREATE TABLE t AS ", "TABLE notes", ""),
    ])
    .await;
}

#[tokio::test]
async fn absurd_chains_are_an_error() {
    assert_errors(&[
        format!("SELECT {} FROM notes", nested("", "id", "::int")),
        format!("SELECT {} FROM notes", nested("", "id", " + 1")),
        nested("", "SELECT id FROM notes", " UNION SELECT id FROM notes"),
    ])
    .await;
}

#[tokio::test]
async fn absurd_statements_that_postgres_takes_are_answered_or_refused() {
    let setup = Setup::new(|config| config).await;
    let client = setup.router.connect().await;
    let comments = format!("SELECT {} count(*) FROM notes", nested("/* */ ", "", ""));
    assert_eq!(client.value(&comments).await, "100");
    let alternatives = format!("SELECT count(*) FROM notes WHERE {}", nested("", "id = 1", " OR false"));
    match client.try_rows(&alternatives).await {
        Ok(rows) => assert_eq!(rows, ["1"]),
        Err(error) => assert!(error.code().is_some_and(|code| code.code().starts_with("54")), "{error:?}"),
    }
    setup.assert_unharmed("comments and alternatives").await;
}

#[tokio::test]
async fn long_lists_and_chains_that_users_send_work() {
    let setup = Setup::new(|config| config).await;
    let client = setup.router.connect().await;
    for (condition, count) in [
        (format!("id IN ({})", list(50_000, ", ", |n| (n + 91).to_string())), "10"),
        (format!("shard_key IN ({})", list(50_000, ", ", |n| format!("'key{n}'"))), "100"),
        (list(2000, " OR ", |n| format!("id = {}", n + 91)), "10"),
        (list(2000, " OR ", |n| format!("(shard_key = 'key{n}' AND id <= 10)")), "10"),
        (list(2000, " AND ", |n| format!("id <> {}", n + 11)), "10"),
    ] {
        assert_eq!(client.value(&format!("SELECT count(*) FROM notes WHERE {condition}")).await, count);
    }
    let union = list(500, " UNION ALL ", |n| format!("SELECT id FROM notes WHERE id = {n}"));
    assert_eq!(client.rows(&union).await.len(), 100);
    let rows = list(20_000, ", ", |n| format!("('key{n}', 0)"));
    assert_eq!(client.execute(&format!("INSERT INTO notes VALUES {rows}"), &[]).await.unwrap(), 20_000);
    client.run("DELETE FROM notes WHERE id = 0").await;
    setup.assert_unharmed("long statements").await;
}

#[tokio::test]
async fn absurd_parameter_numbers_are_an_error() {
    let setup = Setup::new(|config| config).await;
    let mut wire = setup.router.wire().await;
    for number in ["0", "65536", "2000000000", "4294967297", "18446744073709551615", "99999999999999999999999"] {
        let select = format!("SELECT * FROM notes WHERE shard_key = ${number}");
        for sql in [format!("INSERT INTO notes VALUES (${number})"), format!("{select} LIMIT ${number}"), select] {
            assert!(frame::error_code(&wire.query(&sql).await).is_some(), "{sql}");
            let request = [frame::parse("", &sql, &[]), frame::bind("", "", &[]), frame::execute("", 0), frame::sync()];
            assert!(frame::error_code(&wire.exchange(&request).await).is_some(), "{sql}");
        }
    }
    setup.assert_unharmed("parameter numbers").await;
}
