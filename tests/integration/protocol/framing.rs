//! Frames of any size, cut anywhere, and frames that are wrong.

use super::start;
use crate::support::Sql;
use crate::support::frame::{self, Frame};

const BY_KEY: &str = "SELECT n FROM items WHERE shard_key = $1 ORDER BY n";
const ALL: &str = "SELECT n, shard_key FROM items ORDER BY n, shard_key";

#[tokio::test]
async fn a_batch_may_go_on_while_its_start_is_being_answered() {
    let (_cluster, router) = start(1).await;
    let mut wire = router.wire().await;
    let slow = "SELECT pg_sleep(0.2) FROM items WHERE shard_key = 'k1' AND n = 1";
    wire.send(&[frame::parse("", slow, &[]), frame::bind("", "", &[]), frame::execute("", 0)]).await;
    tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    assert_eq!(frame::tags(&wire.exchange(&[frame::sync()]).await), "12DCZ");
}

#[tokio::test]
async fn frames_may_arrive_a_byte_at_a_time() {
    let (_cluster, router) = start(1).await;
    let mut wire = router.wire().await;
    let frames = [frame::parse("", BY_KEY, &[]), frame::bind("", "", &["k2"]), frame::execute("", 0), frame::sync()];
    for byte in frames.iter().flat_map(Frame::encode) {
        wire.send_bytes(&[byte]).await;
        tokio::time::sleep(std::time::Duration::from_millis(1)).await;
    }
    assert_eq!(frame::tags(&wire.until("Z").await), "12DDDCZ");
}

#[tokio::test]
async fn a_pipeline_larger_than_any_buffer_is_answered_in_order() {
    let (_cluster, router) = start(1).await;
    let mut wire = router.wire().await;
    let padding = "x".repeat(20_000);
    let mut frames =
        vec![frame::parse("s", "SELECT shard_key, $2::text FROM items WHERE shard_key = $1 AND n = 1", &[])];
    let keys: Vec<_> = (0..1500).map(|at| format!("k{}", at / 40 % 9 + 1)).collect();
    for key in &keys {
        frames.extend([frame::bind("", "s", &[key, &padding]), frame::execute("", 0)]);
    }
    frames.push(frame::sync());
    let rows = frame::rows(&wire.exchange(&frames).await);
    assert!(rows.iter().map(|row| &row[..2]).eq(keys.iter().map(String::as_str)));
}

#[tokio::test]
async fn keyed_and_merged_portals_interleave() {
    let (_cluster, router) = start(1).await;
    let mut wire = router.wire().await;
    wire.query("BEGIN").await;
    let mut frames = vec![frame::parse("all", ALL, &[]), frame::parse("one", BY_KEY, &[])];
    frames.extend([frame::bind("a", "all", &[]), frame::bind("b", "all", &[]), frame::bind("c", "one", &["k4"])]);
    frames.push(frame::query("DELETE FROM items"));
    wire.exchange(&frames).await;
    let reads = [("a", 2), ("c", 1), ("b", 1), ("a", 1), ("c", 0)].map(|(portal, rows)| frame::execute(portal, rows));
    wire.send(&reads).await;
    let rows = frame::rows(&wire.exchange(&[frame::sync()]).await);
    assert_eq!(rows, ["1|k1", "1|k2", "1", "1|k1", "1|k3", "2", "3"]);
}

#[tokio::test]
async fn a_malformed_frame_ends_that_connection_alone() {
    let (_cluster, router) = start(1).await;
    let bystander = router.connect().await;
    for bytes in [&b"Q\0\0\0\x01"[..], b"Q\xff\xff\xff\xff", b"Q\x7f\xff\xff\xff", b"?\0\0\0\x04"] {
        let mut wire = router.wire().await;
        wire.query("BEGIN; DELETE FROM items WHERE shard_key = 'k1'").await;
        wire.send_bytes(bytes).await;
        assert_eq!(frame::tags(&wire.until("Z").await), "E");
        assert_eq!(bystander.rows("SELECT count(*) FROM items WHERE shard_key = 'k1'").await, ["3"]);
    }
}

#[tokio::test]
async fn a_bad_body_is_an_error_that_the_connection_survives() {
    let (_cluster, router) = start(1).await;
    let mut wire = router.wire().await;
    assert_eq!(frame::error_code(&wire.exchange(&[Frame::new(b'Q', b"SELECT '\xff'\0")]).await).unwrap(), "22021");
    let short_bind = Frame::new(b'B', b"\0\0\0\0\0\x09");
    assert_eq!(frame::error_code(&wire.exchange(&[short_bind, frame::sync()]).await).unwrap(), "08P01");
    assert_eq!(frame::rows(&wire.query("SELECT 1").await), ["1"]);
}

#[tokio::test]
async fn a_syntax_error_anywhere_in_a_message_runs_none_of_it() {
    let (_cluster, router) = start(1).await;
    let mut wire = router.wire().await;
    let replies = wire.query("DELETE FROM items WHERE shard_key = 'k1'; COMMIT; SELEC 1").await;
    assert_eq!(frame::tags(&replies), "EZ");
    assert_eq!(frame::rows(&wire.query("SELECT count(*) FROM items").await), ["27"]);
}

#[tokio::test]
async fn a_statement_whose_columns_changed_fails_on_every_shard_and_can_be_prepared_again() {
    let (_cluster, router) = start(2).await;
    let mut wire = router.wire().await;
    let sql = "SELECT * FROM items WHERE shard_key = $1 AND n = 1";
    let run = |key: &str| [frame::bind("", "s", &[key]), frame::execute("", 0), frame::sync()];
    wire.exchange(&[frame::parse("s", sql, &[]), frame::sync()]).await;
    wire.exchange(&run("k1")).await;
    wire.query("ALTER TABLE items ADD extra int DEFAULT 7").await;
    for key in 1..=9 {
        let replies = wire.exchange(&run(&format!("k{key}"))).await;
        assert_eq!(replies[0].field(b'M').unwrap(), "cached plan must not change result type");
    }
    wire.exchange(&[frame::close_statement("s"), frame::parse("s", sql, &[]), frame::sync()]).await;
    assert_eq!(frame::rows(&wire.exchange(&run("k1")).await), ["k1|1|NULL|7"]);
}
