//! A user type has one OID, whichever shard answers.

use crate::support::frame::{self, BINARY, TEXT};
use crate::support::{Cluster, Config, Router, Sql};

#[tokio::test]
async fn binary_arrays_and_records_carry_the_home_shards_oids_both_ways() {
    let cluster = Cluster::new(3).await;
    let router = Router::start(Config::new(&cluster)).await;
    let client = router.connect().await;
    client.run("CREATE TYPE hue AS ENUM ('red', 'blue'); CREATE TYPE pair AS (n int, hues hue[])").await;
    client.run("CREATE TABLE paints (shard_key varchar, hues hue[], both_ pair)").await;
    let array_oid: u32 = client.rows("SELECT 'hue[]'::regtype::oid").await[0].parse().unwrap();
    let mut wire = router.wire().await;
    let mut ask = async |sql: &str, types: &[u32], formats: &[i16], values: &[Option<&[u8]>]| {
        let bind = frame::bind_with("", "", formats, values, &[BINARY]);
        let replies = wire.exchange(&[frame::parse("", sql, types), bind, frame::execute("", 0), frame::sync()]).await;
        assert_eq!(frame::error_code(&replies), None, "{sql}");
        replies.into_iter().filter(|reply| reply.tag == b'D').collect::<Vec<_>>()
    };
    let at_home =
        ask("SELECT '{red,blue}'::hue[], ROW(1, '{red,blue}')::pair FROM pg_class LIMIT 1", &[], &[], &[]).await;
    let expected = at_home[0].values();
    for shard in 0..3 {
        let key = cluster.key_on(shard);
        let insert = "INSERT INTO paints VALUES ($1, $2, ROW(1, $2)) RETURNING hues, both_";
        let rows = ask(insert, &[0, array_oid], &[TEXT, BINARY], &[Some(key.as_bytes()), expected[0]]).await;
        assert_eq!(rows[0].values(), expected, "shard {shard}");
    }
    for sql in
        ["SELECT hues, both_ FROM paints", "SELECT DISTINCT ON (shard_key, hues) hues, both_ FROM paints ORDER BY hues"]
    {
        let rows = ask(sql, &[], &[], &[]).await;
        assert_eq!(rows.iter().map(|row| row.values()).collect::<Vec<_>>(), vec![expected.clone(); 3], "{sql}");
    }
}
