//! Fixed conversations in which every frame must be Postgres's own, also those just before an error.

use super::{load, start};
use crate::support::frame::{self, BINARY, Frame, TEXT, bind, bind_with, execute, parse, query, sync};
use crate::support::{Cluster, Wire};

const LIST: &str = "SELECT shard_key, n FROM items WHERE n >= $1 ORDER BY 1, 2";

/// Each turn ends with one `ReadyForQuery`.
async fn assert_as_postgres(turns: &[&[Frame]]) {
    let (_cluster, router) = start(2).await;
    let reference = Cluster::new(1).await;
    load(&reference.connect(0).await).await;
    let (mut ours, mut theirs) = (router.wire().await, Wire::connect(&reference.url(0)).await);
    let line = |frame: Frame| match frame.tag {
        b'E' | b'N' => format!("{} {}", frame.tag as char, frame.field(b'C').unwrap()),
        b'T' => format!("{} columns", frame.columns().len()),
        b'A' => format!("A {}", frame.body[4..].escape_ascii()),
        tag => format!("{} {}", tag as char, frame.body.escape_ascii()),
    };
    for (at, turn) in turns.iter().enumerate() {
        let got: Vec<_> = ours.exchange(turn).await.into_iter().map(line).collect();
        let want: Vec<_> = theirs.exchange(turn).await.into_iter().map(line).collect();
        assert_eq!(got, want, "turn {at}");
    }
}

#[tokio::test]
async fn a_simple_query_behind_a_failed_batch_is_skipped() {
    let insert = parse("", "INSERT INTO items VALUES ('k1', 1)", &[]);
    assert_as_postgres(&[
        &[parse("", "SELEC", &[]), query("SELECT 1"), sync()],
        &[insert, bind("", "", &[]), execute("", 0), query("SELECT 2"), sync()],
        &[query("SELECT 3")],
    ])
    .await;
}

#[tokio::test]
async fn a_syntax_error_stops_its_whole_message_also_when_it_was_seen_before() {
    let delete = "DELETE FROM items WHERE shard_key = 'k1'";
    assert_as_postgres(&[
        &[query(&format!("BEGIN;{delete};ROLLBACK"))],
        &[query("SELEC")],
        &[query(&format!("{delete};COMMIT;SELEC"))],
        &[query(&format!("{delete};COMMIT;CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT 1"))],
        &[query("SELECT count(*) FROM items")],
    ])
    .await;
}

#[tokio::test]
async fn a_bad_value_is_an_error_of_its_bind() {
    let list = || parse("", LIST, &[]);
    assert_as_postgres(&[
        &[list(), bind("", "", &["many"]), sync()],
        &[list(), bind_with("", "", &[BINARY], &[Some(b"x")], &[]), execute("", 0), sync()],
        &[list(), bind_with("", "", &[TEXT, TEXT], &[Some(b"1")], &[]), sync()],
        &[list(), bind("", "", &[" 3 "]), execute("", 0), sync()],
    ])
    .await;
}

#[tokio::test]
async fn portals_end_as_in_postgres() {
    let update = parse("", "UPDATE items SET note = 'x' RETURNING note", &[]);
    assert_as_postgres(&[
        &[update, bind("", "", &[]), execute("", 4), execute("", 0), sync()],
        &[parse("", "", &[]), bind("", "", &[]), execute("", 0), execute("", 0), sync()],
        &[parse("", "EXECUTE missing", &[]), bind("", "", &[]), execute("", 0), sync()],
        &[query("BEGIN")],
        &[parse("", LIST, &[]), bind("p", "", &["1"]), execute("p", 2), sync()],
        &[query("SELEC")],
        &[execute("p", 2), sync()],
        &[frame::describe_portal("p"), sync()],
        &[parse("", "SELEC", &[]), sync()],
        &[query("ROLLBACK")],
        &[execute("p", 2), sync()],
    ])
    .await;
}

#[tokio::test]
async fn a_listener_hears_itself_before_the_server_is_ready() {
    assert_as_postgres(&[
        &[query("LISTEN me; NOTIFY me, 'first'")],
        &[query("NOTIFY me, 'second'")],
        &[query("SELECT pg_notify('me', shard_key) FROM items WHERE shard_key = 'k2' AND n = 1")],
        &[query("SET client_min_messages = error")],
        &[query("COMMIT")],
    ])
    .await;
}
