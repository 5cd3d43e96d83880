//! A key in a parameter whose type Postgres takes from another use is routed by the value that Postgres reads.

use super::{INTEGER_KEY, Setup, TEXT_KEY};
use crate::support::{Wire, frame};

const TEXT: i16 = 0;
const BINARY: i16 = 1;

/// Runs an unnamed statement with no declared types and no Describe, and returns its command tag.
async fn run(wire: &mut Wire, sql: &str, format: i16, value: &[u8]) -> String {
    let bind = frame::bind_with("", "", &[format], &[Some(value)], &[]);
    let replies = wire.exchange(&[frame::parse("", sql, &[]), bind, frame::execute("", 0), frame::sync()]).await;
    assert_eq!(frame::error_code(&replies), None, "{sql}: {replies:?}");
    replies[replies.len() - 2].strings().concat()
}

#[tokio::test]
async fn a_text_key_in_a_parameter_of_another_type_is_stored_and_found() {
    let setup = Setup::new("CREATE TABLE notes (n int, shard_key text)").await;
    let mut wire = setup.router.wire().await;
    for n in 1..=9 {
        let padded = format!("00{n}");
        for (sql, tag) in [
            ("INSERT INTO notes VALUES ($1::int, $1::text)", "INSERT 0 1"),
            ("INSERT INTO notes SELECT $1 + 0, $1", "INSERT 0 1"),
            ("SELECT FROM notes WHERE n = $1 AND shard_key = $1::text", "SELECT 2"),
            ("UPDATE notes SET n = n WHERE n = $1 AND shard_key IN ($1::varchar(9))", "UPDATE 2"),
            ("DELETE FROM notes WHERE n = $1 AND shard_key = ANY (ARRAY[$1::text])", "DELETE 2"),
            ("INSERT INTO notes VALUES (length($1::bpchar), $1)", "INSERT 0 1"),
        ] {
            let value = if sql.contains("bpchar") { format!("k{n}  ") } else { padded.clone() };
            assert_eq!(run(&mut wire, sql, TEXT, value.as_bytes()).await, tag, "{sql}");
        }
        let sql = "SELECT FROM notes WHERE $1::bpchar[] IS NOT NULL AND shard_key = ANY ($1::text[])";
        assert_eq!(run(&mut wire, sql, TEXT, format!("{{\"k{n} \"}}").as_bytes()).await, "SELECT 1");
    }
    assert_eq!(setup.placed_rows("notes", TEXT_KEY).await, 9);
}

#[tokio::test]
async fn an_integer_key_in_a_binary_parameter_of_another_type_is_stored_and_found() {
    let setup = Setup::new("CREATE TABLE seats (label text, account bigint)").await;
    let mut wire = setup.router.wire().await;
    for n in 1001..=1009 {
        let (text, float) = (n.to_string(), f64::from(n).to_be_bytes());
        let insert = "INSERT INTO seats VALUES ($1::text, $1::bigint)";
        assert_eq!(run(&mut wire, insert, BINARY, text.as_bytes()).await, "INSERT 0 1");
        let select = "SELECT FROM seats WHERE $1::float8 > 0 AND account = $1";
        assert_eq!(run(&mut wire, select, BINARY, &float).await, "SELECT 1");
    }
    assert_eq!(setup.placed_rows("seats", INTEGER_KEY).await, 9);
}

#[tokio::test]
async fn a_key_that_is_used_twice_with_its_own_type_needs_one_shard() {
    let setup = Setup::new("CREATE TABLE notes (body text, shard_key text)").await;
    let mut wire = setup.router.wire().await;
    wire.query("SET shardwire.multi_shard = refuse").await;
    assert_eq!(run(&mut wire, "INSERT INTO notes VALUES ($1, $1)", TEXT, b"007").await, "INSERT 0 1");
    let select = "SELECT FROM notes WHERE $1::text IS NULL OR shard_key = $1";
    assert_eq!(run(&mut wire, select, TEXT, b"007").await, "SELECT 1");
}
