//! Clients whose encoding is not UTF-8 get, byte for byte, what Postgres sends them.

use crate::support::frame::{self, BINARY, TEXT};
use crate::support::{Cluster, Config, Frame, Router, Sql, Wire, shard_of};

const SCHEMA: &str = "CREATE TABLE words (shard_key varchar PRIMARY KEY, tags text[], raw bytea)";

struct Pair([Wire; 2]);

fn query(sql: &[u8]) -> Frame {
    Frame::new(b'Q', &[sql, b"\0"].concat())
}

/// Without what differs between any two servers: OIDs, process IDs, and an error's place in Postgres's source.
fn comparable(frames: Vec<Frame>) -> Vec<Frame> {
    let essence = |Frame { tag, body }: Frame| match tag {
        b'T' => Frame::new(tag, body.split(|&byte| byte == 0).nth(1).unwrap()),
        b'A' => Frame::new(tag, &body[4..]),
        b'E' | b'N' => {
            let fields = body.split(|&byte| byte == 0).filter(|field| matches!(field, [b'C' | b'M' | b'D', ..]));
            Frame::new(tag, &fields.collect::<Vec<_>>().concat())
        }
        _ => Frame { tag, body },
    };
    frames.into_iter().map(essence).collect()
}

impl Pair {
    async fn log_in(urls: &[String; 2], encoding: &str) -> Self {
        let parameters = [("client_encoding", encoding)];
        let pair =
            [Wire::login(&urls[0], 3 << 16, &parameters).await, Wire::login(&urls[1], 3 << 16, &parameters).await];
        let told = |wire: &Wire| wire.greeting.iter().find(|it| it.body.starts_with(b"client_encoding")).cloned();
        assert_eq!(told(&pair[0]), told(&pair[1]));
        Self(pair)
    }

    /// Returns the tags of the replies, which must be the same from both.
    async fn exchange(&mut self, frames: &[Frame]) -> String {
        let [ours, theirs] = [self.0[0].exchange(frames).await, self.0[1].exchange(frames).await].map(comparable);
        assert_eq!(ours, theirs, "{frames:?}");
        frame::tags(&ours)
    }

    async fn query(&mut self, sql: &[u8]) -> String {
        self.exchange(&[query(sql)]).await
    }

    async fn run(&mut self, sql: &str, format: i16, values: &[&[u8]]) -> String {
        let values: Vec<_> = values.iter().copied().map(Some).collect();
        let bind = frame::bind_with("", "", &[format], &values, &[format]);
        self.exchange(&[frame::parse("", sql, &[]), bind, frame::execute("", 0), frame::sync()]).await
    }

    /// Sends the data a byte at a time, so that characters are split.
    async fn copy(&mut self, options: &str, data: &[u8]) -> String {
        let start = frame::query(&format!("COPY words (shard_key) FROM STDIN {options}"));
        let frames = [start].into_iter().chain(data.chunks(1).map(frame::copy_data)).chain([frame::copy_done()]);
        self.exchange(&frames.collect::<Vec<_>>()).await
    }
}

#[tokio::test]
async fn other_encodings_give_postgress_bytes_and_hash_keys_as_the_same_text() {
    let (cluster, plain) = (Cluster::new(3).await, Cluster::new(1).await);
    cluster.on_each(SCHEMA).await;
    plain.on_each(SCHEMA).await;
    let router = Router::start(Config::new(&cluster)).await;
    let urls = [router.url(), plain.url(0)];
    let mut pair = Pair::log_in(&urls, "iso-8859-1").await;

    assert_eq!(
        pair.query(b"INSERT INTO words VALUES ('\xe9t\xe9', '{\xe4,b}', '\\xe9'), ('\xf1', NULL, NULL)").await,
        "CZ"
    );
    assert_eq!(pair.run("INSERT INTO words VALUES ($1) RETURNING *", TEXT, &[b"\xfcber"]).await, "12DCZ");
    let insert = "INSERT INTO words VALUES ($1, ARRAY[$1::varchar], $2) RETURNING *, to_jsonb(shard_key), (1000, tags)";
    assert_eq!(pair.run(insert, BINARY, &[b"\xe5\xe5", b"\xe5\xff"]).await, "12DCZ");
    assert_eq!(pair.copy("", b"\xe7a\n\xdf\n").await, "GCZ");
    assert_eq!(pair.copy("(ENCODING 'UTF8')", "øl\n".as_bytes()).await, "GCZ");
    assert_eq!(pair.query(b"SELECT tags AS \"\xe9\" FROM words WHERE shard_key = '\xe9t\xe9'").await, "TDCZ");
    assert_eq!(pair.run("SELECT * FROM words ORDER BY 1", BINARY, &[]).await, "12DDDDDDDCZ");
    assert_eq!(pair.query(b"COPY (SELECT * FROM words WHERE shard_key = '\xe9t\xe9') TO STDOUT").await, "HdcCZ");
    assert_eq!(pair.query(b"INSERT INTO words VALUES ('\xf1')").await, "EZ");
    assert_eq!(pair.query(b"DO $$ BEGIN RAISE NOTICE '\xa1hola!'; END $$").await, "NCZ");
    assert_eq!(pair.query(b"LISTEN \"\xe9\"; NOTIFY \"\xe9\", '\xbf'").await, "CCAZ");
    pair.query(b"BEGIN").await;
    let (sorted, first) = (frame::parse("", "TABLE words ORDER BY 1", &[]), frame::execute("p", 1));
    pair.exchange(&[sorted, frame::bind("p", "", &[]), first.clone(), frame::sync()]).await;
    assert_eq!(pair.query(b"SHOW client_encoding").await, "TDCZ");
    assert_eq!(pair.exchange(&[first, frame::sync()]).await, "DsZ");
    pair.query(b"COMMIT").await;
    assert_eq!(pair.query(b"SELECT pg_client_encoding(), current_setting('client_encoding')").await, "TDCZ");

    // A row that the encoding cannot hold fails its statement, which then has written nothing.
    let unfit = "INSERT INTO words VALUES ('lost') RETURNING U&'\\20AC'";
    assert_eq!(pair.query(unfit.as_bytes()).await, "TEZ");
    assert_eq!(pair.run(unfit, TEXT, &[]).await, "12EZ");

    assert_eq!(pair.query(b"BEGIN; SELECT FROM words WHERE shard_key = 'lost'; SET NAMES 'win1252'").await, "CTCCSZ");
    assert_eq!(pair.query(b"SELECT length('\x80'), U&'\\20AC' FROM words WHERE shard_key = '\xf1'").await, "TDCZ");
    assert_eq!(pair.query(b"SELECT '\x81'").await, "ESZ");
    assert_eq!(pair.query(b"ROLLBACK").await, "CZ");

    // The second byte of the first character is a backslash in ASCII.
    assert_eq!(pair.query(b"SELECT set_config('client_encoding', 'SJIS', false)").await, "TDCSZ");
    assert_eq!(pair.copy("", b"\x95\x5c\n\xb1\x93\xfa\n").await, "GCZ");
    assert_eq!(
        pair.query(b"SELECT shard_key, length(shard_key) FROM words WHERE shard_key = E'\x95\x5c'").await,
        "TDCZ"
    );
    assert_eq!(pair.run("SELECT FROM words WHERE shard_key = $1", TEXT, &[b"\x95"]).await, "1EZ");
    assert_eq!(pair.query(b"SET client_encoding = 'UTF8'").await, "CSZ");
    assert_eq!(pair.query(b"SELECT shard_key FROM words ORDER BY 1").await, "TDDDDDDDDDCZ");
    for (shard, keys) in cluster.on_each("SELECT shard_key FROM words").await.iter().enumerate() {
        assert!(keys.iter().all(|key| shard_of(key.as_bytes(), 3) == shard), "{keys:?}");
    }

    let client = router.connect().await;
    assert_eq!(client.code("SET client_encoding = 'GB18030'").await, "0A000");
    assert_eq!(
        client.code("SELECT set_config('client_encoding', 'LATIN1', false), count(*) FROM words").await,
        "0A000"
    );
    client.run("ALTER DATABASE app SET client_encoding = latin1").await;
    let mut wire = router.wire().await;
    assert_eq!(frame::rows(&wire.query("SELECT length('é')").await), ["2"]);
    assert_eq!(frame::error_code(&wire.query("COPY words TO STDOUT (FORMAT binary)").await).unwrap(), "0A000");
    assert_eq!(client.value("SELECT length('é') FROM words LIMIT 1").await, "1");
}
