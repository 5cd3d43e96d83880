//! `COPY` as bytes on the wire, beside one plain Postgres.

use std::pin::pin;

use bytes::Bytes;
use futures_util::{SinkExt, TryStreamExt};

use super::{INTEGER_KEY, Setup, TEXT_KEY, UUID_KEY};
use crate::support::{Cluster, Frame, Sql, Wire, frame};

const NOTES: &str = "CREATE TABLE notes (n int, shard_key text NOT NULL, body text, UNIQUE (shard_key, n))";

/// Sends the data in messages of `chunk` bytes, and returns the replies after `CopyInResponse`.
pub async fn load(wire: &mut Wire, sql: &str, data: &[u8], chunk: usize) -> Vec<Frame> {
    wire.send(&[frame::query(sql)]).await;
    let invitation = wire.until("GZ").await;
    if invitation.last().is_some_and(|last| last.tag == b'Z') {
        return invitation;
    }
    let frames: Vec<Frame> = data.chunks(chunk).map(frame::copy_data).chain([frame::copy_done()]).collect();
    wire.exchange(&frames).await
}

/// The router and a plain database with the same schema.
struct Pair {
    setup: Setup,
    wires: [Wire; 2],
    _plain: Cluster,
}

impl Pair {
    async fn new(schema: &str) -> Self {
        let (setup, plain) = (Setup::new(schema).await, Cluster::new(1).await);
        plain.connect(0).await.run(schema).await;
        let wires = [setup.router.wire().await, Wire::connect(&plain.url(0)).await];
        Self { setup, wires, _plain: plain }
    }

    /// Checks that both give the same tag or error, at the same line, and store the same rows. Returns the former.
    async fn load(&mut self, options: &str, data: &[u8], chunk: usize) -> String {
        let mut outcomes = Vec::new();
        for wire in &mut self.wires {
            wire.query("DELETE FROM notes").await;
            let reply = load(wire, &format!("COPY notes FROM STDIN {options}"), data, chunk).await.remove(0);
            let verdict = match reply.tag {
                b'E' => {
                    let context = reply.field(b'W').unwrap_or_default();
                    format!("{} {}", reply.field(b'C').unwrap(), context.split(':').next().unwrap())
                }
                _ => reply.strings().concat(),
            };
            let mut rows = frame::rows(&wire.query("SELECT * FROM notes").await);
            rows.sort();
            outcomes.push((verdict, rows));
        }
        assert_eq!(outcomes[0], outcomes[1], "{options} {:.300}", data.escape_ascii().to_string());
        self.setup.placed_rows("notes", TEXT_KEY).await;
        outcomes.remove(0).0
    }
}

#[tokio::test]
async fn files_are_read_as_postgres_reads_them_wherever_they_are_cut() {
    let mut pair = Pair::new(NOTES).await;
    let files = [
        "1,k1,a\n2,k2,b\n3,k3,c",
        "1,k1,a\r\n2,k2,b\r\n3,k3,c\r\n",
        "1,k1,a\r2,k2,b\r3,k3,c\r",
        "1,k1,a\n2,k2,b\r\n",
        "1,k1,a\r\n2,k2,b\n",
        "\u{feff}1,k1,a\n",
        "1,k1,a\n\n",
        "1,k1,a\n\\.\nrubbish\r\n",
        "1,k1,a\r\n\\.\r\n",
        "1,k1,a\n\\.",
        "1,k1,a\n2,k2,b\\.\n3,k3,c\n",
        "1,k1,\"a\nb\"\n2,k2,\"c\n\\.\nd\"\n3,k3,\"\n\"\nx,k4,e\n",
        "1,k1,\"a\r\nb\"\r\n2,k2,\"c\r\n\"\r\n3,\"k\r\n3\",\r\nx,k4,e\r\n",
        "1,k1,a\n2,k\\\n2,b\\",
        "1,k1,a\n2,\\N,b",
        "1,k1,a\n2,,b",
        "1,k1,a\n2",
        "x,k1,a\n2,k2,b\r\n",
        "1,k1,a\n2,k2,\0\n",
    ];
    for file in files {
        for options in ["(DELIMITER ',')", "(FORMAT csv)", "(FORMAT csv, HEADER)"] {
            for chunk in [1, 1000] {
                pair.load(options, file.as_bytes(), chunk).await;
            }
        }
    }
}

#[tokio::test]
async fn the_first_bad_row_of_a_large_file_is_reported_with_its_line() {
    let mut pair = Pair::new(NOTES).await;
    let file = |bad: &dyn Fn(usize) -> Option<&'static str>| {
        let row = |n| bad(n).map_or(format!("{n},k{n},\"two\nlines\"\n"), |start| format!("{start},k{},\n", n % 50));
        std::iter::once("n,shard_key,body\n".to_owned()).chain((1..20_000).map(row)).collect::<String>()
    };
    let many = file(&|n| (n >= 15_000).then_some("x"));
    assert_eq!(pair.load("CSV HEADER", many.as_bytes(), 8192).await, "22P02 COPY notes, line 30000, column n");
    let duplicate = file(&|n| (n == 12_007).then_some("7"));
    assert_eq!(pair.load("CSV HEADER", duplicate.as_bytes(), 8192).await, "23505 COPY notes, line 24014");
}

#[tokio::test]
async fn keys_in_another_encoding_are_placed_by_their_utf8() {
    let mut pair = Pair::new(NOTES).await;
    let rows = (0xa1..=0xff).flat_map(|byte| [b"1\tk", &[byte, byte][..], b"\t\xe9\n"].concat());
    let file: Vec<u8> = rows.chain(*b"2\t\\303\\251\xe9\t\n").collect();
    for encoding in ["latin1", "WIN1252", "KOI8R"] {
        assert_eq!(pair.load(&format!("(ENCODING '{encoding}')"), &file, 100).await, "COPY 96");
    }
    assert_eq!(pair.load("(ENCODING 'EUC_JP')", b"1\t\xc6\xfc\xcb\xdc\ta\n", 3).await, "COPY 1");
    assert_eq!(
        pair.load("(ENCODING 'WIN1252')", b"1\t\xe9\ta\n1\tk\ta\n1\t\x81\ta\n", 3).await,
        "22P05 COPY notes, line 3"
    );
    let refused = load(&mut pair.wires[0], "COPY notes FROM STDIN (ENCODING 'SJIS')", b"", 1).await;
    assert_eq!(frame::error_code(&refused).as_deref(), Some("0A000"));
}

#[tokio::test]
async fn binary_data_goes_out_and_back_in_by_the_extended_protocol() {
    let setup = Setup::new(
        "CREATE TYPE tier AS ENUM ('free', 'paid');
         CREATE TABLE seats (tiers tier[], account int2, label text);
         INSERT INTO seats SELECT '{paid,free}', n, nullif(n % 3, 0) FROM generate_series(-50, 50) n",
    )
    .await;
    let all = "SELECT * FROM seats ORDER BY account";
    let before = setup.client.rows(all).await;
    for source in ["seats".to_owned(), format!("({all})")] {
        let stream = setup.client.copy_out(&format!("COPY {source} TO STDOUT (FORMAT binary)")).await.unwrap();
        let messages: Vec<Bytes> = stream.try_collect().await.unwrap();
        assert_eq!(messages.len(), 102, "the header shares a message with the first row, and the trailer has its own");
        setup.client.run("DELETE FROM seats").await;
        let mut sink = pin!(setup.client.copy_in("COPY seats FROM STDIN (FORMAT binary)").await.unwrap());
        for piece in messages.concat().chunks(7) {
            sink.send(Bytes::copy_from_slice(piece)).await.unwrap();
        }
        assert_eq!(sink.finish().await.unwrap(), 101);
        assert_eq!(setup.client.rows(all).await, before);
        assert_eq!(setup.placed_rows("seats", INTEGER_KEY).await, 101);
    }
}

#[tokio::test]
async fn an_omitted_key_gets_its_default_in_every_format() {
    let setup = Setup::new(
        "CREATE TABLE serials (n int, account bigserial PRIMARY KEY);
         CREATE TABLE tokens (n int, token uuid PRIMARY KEY DEFAULT gen_random_uuid())",
    )
    .await;
    let mut wire = setup.router.wire().await;
    let numbers: String = (1..=60_000).map(|n| format!("{n}\r\n")).collect();
    let csv = load(
        &mut wire,
        "COPY serials (n) FROM STDIN (FORMAT csv, HEADER match)",
        format!("n\r\n{numbers}").as_bytes(),
        8192,
    )
    .await;
    assert_eq!(csv[0].strings(), ["COPY 60000"]);
    assert_eq!(setup.placed_rows("serials", INTEGER_KEY).await, 60_000);
    let bad = load(&mut wire, "COPY serials (n) FROM STDIN", format!("{numbers}x\r\n").as_bytes(), 8192).await;
    assert_eq!(bad[0].field(b'W').unwrap(), "COPY serials, line 60001, column n: \"x\"");
    let binary = [b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0".to_vec(), b"\0\x01\0\0\0\x04\0\0\0\x07".repeat(20)].concat();
    load(&mut wire, "COPY BINARY tokens (n) FROM STDIN", &binary, 5).await;
    assert_eq!(setup.placed_rows("tokens", UUID_KEY).await, 20);
    assert_eq!(setup.client.value("SELECT sum(n) FROM tokens").await, "140");
}

#[tokio::test]
async fn a_load_that_is_cut_short_stores_nothing() {
    let setup = Setup::with(NOTES, |config| config.server("max_message_bytes = 65536").database("pool_size = 1")).await;
    let rows: String = (0..100).map(|n| format!("{n},k{n},a\n")).collect();
    let mut wire = setup.router.wire().await;
    let endless =
        load(&mut wire, "COPY notes FROM STDIN CSV", format!("{rows}1,\"{}", rows.repeat(900)).as_bytes(), 999).await;
    assert_eq!(
        (endless[0].field(b'C').unwrap(), endless[0].field(b'W').unwrap()),
        ("54000".into(), "COPY notes, line 101".into())
    );
    for cancels in [true, false] {
        let mut wire = setup.router.wire().await;
        wire.send(&[frame::query("COPY notes FROM STDIN CSV")]).await;
        wire.until("G").await;
        wire.send(&[frame::copy_data(rows.as_bytes())]).await;
        if cancels {
            wire.cancel().await;
            let replies = wire.exchange(&[frame::copy_data(b"1,k,a\n"), frame::copy_done()]).await;
            assert_eq!(frame::error_code(&replies).as_deref(), Some("57014"));
        }
    }
    assert_eq!(setup.client.value("SELECT count(*) FROM notes").await, "0");
}
