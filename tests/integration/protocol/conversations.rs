//! Seeded random conversations, in which the router must send the same frames as one Postgres.
//!
//! `CONVERSATIONS=first..last` picks the seeds.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::{load, start};
use crate::support::frame::{self, Frame};
use crate::support::{Cluster, Sql, Wire};

/// `{key}`, `{n}` and `{name}` are filled in at random. `$1` is bound to a key.
const STATEMENTS: &[&[&str]] = &[
    &["BEGIN", "BEGIN", "START TRANSACTION ISOLATION LEVEL REPEATABLE READ", "BEGIN READ ONLY"],
    &["COMMIT", "COMMIT", "ROLLBACK", "COMMIT AND CHAIN", "ROLLBACK AND CHAIN"],
    &["SAVEPOINT {name}", "SAVEPOINT {name}", "RELEASE {name}", "ROLLBACK TO {name}", "ROLLBACK TO {name}"],
    &["SELECT * FROM items WHERE shard_key = $1 ORDER BY n", "SELECT count(*) FROM items WHERE shard_key = '{key}'"],
    &["SELECT n FROM items WHERE shard_key = $1 ORDER BY n FOR UPDATE", "SELECT sum(n) FROM plain", "SELECT {n}", ""],
    &["SELECT n, shard_key FROM items ORDER BY n DESC, shard_key LIMIT 7", "SELECT count(*), sum(n) FROM items"],
    &["INSERT INTO items VALUES ($1, {n}) RETURNING n", "DELETE FROM items WHERE shard_key = '{key}' AND n = {n}"],
    &["UPDATE items SET note = '{name}' WHERE n = {n}", "INSERT INTO plain VALUES ({n})"],
    &["SELEC 1", "SELECT nope FROM items", "SELECT nope FROM items WHERE shard_key = $1", "SET work_mem = 'much'"],
    &[
        "SET work_mem = '1{n}MB'",
        "SET LOCAL work_mem = '2{n}MB'",
        "RESET work_mem",
        "RESET ALL",
        "SET TIME ZONE {n}",
        "SET LOCAL application_name = {name}",
        "SELECT set_config('work_mem', '3{n}MB', false)",
        "SELECT set_config('work_mem', '4{n}MB', true)",
        "SELECT set_config('work_mem', '5{n}MB', n > 1) FROM items WHERE shard_key = $1 ORDER BY n LIMIT 1",
    ],
    &[
        "SHOW work_mem",
        "SHOW transaction_isolation",
        "SELECT current_setting('work_mem'), current_setting('TimeZone') FROM items WHERE shard_key = $1",
        "SELECT DISTINCT current_setting('work_mem'), current_setting('transaction_read_only') FROM items",
    ],
    &[
        "DECLARE c{name} NO SCROLL CURSOR FOR SELECT n FROM items WHERE shard_key = $1 ORDER BY n",
        "DECLARE c{name} CURSOR FOR SELECT n, shard_key FROM items ORDER BY n, shard_key",
        "DECLARE c{name} CURSOR WITH HOLD FOR SELECT n FROM items WHERE shard_key = '{key}' ORDER BY n",
        "FETCH 2 FROM c{name}",
        "FETCH c{name}",
        "MOVE 1 IN c{name}",
        "CLOSE c{name}",
    ],
    &[
        "PREPARE p{name} (varchar) AS SELECT max(n) FROM items WHERE shard_key = $01",
        "EXECUTE p{name} ('{key}')",
        "EXECUTE p{name} ('{key}')",
        "DEALLOCATE p{name}",
        "DEALLOCATE ALL",
    ],
];

struct Talker {
    random: StdRng,
    in_failed_block: bool,
    /// From Postgres 18 on, the rest of a pipeline counts as a block. In the router it does not.
    pipelines_are_blocks: bool,
}

impl Talker {
    fn pick<'a>(&mut self, choices: &[&'a str]) -> &'a str {
        choices.choose(&mut self.random).unwrap()
    }

    fn key(&mut self) -> String {
        format!("k{}", self.random.random_range(1..=9))
    }

    fn statement(&mut self) -> String {
        let kind = STATEMENTS.choose(&mut self.random).unwrap();
        let (key, n) = (self.key(), self.random.random_range(1..7).to_string());
        let text = self.pick(kind);
        // There the router keeps modes that Postgres forgets.
        if self.in_failed_block && text.ends_with("CHAIN") {
            return "ROLLBACK".into();
        }
        text.replace("{key}", &key).replace("{n}", &n).replace("{name}", self.pick(&["a", "b"]))
    }

    fn simple(&mut self) -> Vec<Frame> {
        let count = *[1, 1, 1, 2, 3].choose(&mut self.random).unwrap();
        let statements: Vec<_> =
            (0..count).map(|_| self.statement().replace("$1", &format!("'{}'", self.key()))).collect();
        vec![frame::query(&statements.join("; "))]
    }

    fn extended(&mut self) -> Vec<Frame> {
        let mut frames = Vec::new();
        for _ in 0..self.random.random_range(1..4) {
            let (mut sql, key) = (self.statement(), self.key());
            let needs_block = sql.starts_with("DECLARE") || sql.starts_with("SET LOCAL");
            if needs_block && self.pipelines_are_blocks && !frames.is_empty() {
                sql = "SHOW work_mem".into();
            }
            let values: &[&str] = if sql.contains("$1") { &[&key] } else { &[] };
            let (name, portal) = (self.pick(&["", "", "s"]), self.pick(&["", "", "p"]));
            let parse = frame::parse(name, &sql, &[]);
            if !name.is_empty() {
                frames.push(frame::close_statement(name));
            }
            frames.push(parse);
            if self.random.random_ratio(1, 4) {
                frames.push(frame::describe_statement(name));
            }
            if !portal.is_empty() {
                frames.push(frame::close_portal(portal));
            }
            frames.push(frame::bind(portal, name, values));
            if self.random.random_ratio(1, 2) {
                frames.push(frame::describe_portal(portal));
            }
            if sql.starts_with("SELECT") && !sql.contains("set_config") && self.random.random_ratio(1, 3) {
                frames.push(frame::execute(portal, 2));
            }
            frames.push(frame::execute(portal, 0));
            if self.random.random_ratio(1, 6) {
                frames.push(frame::flush());
            }
        }
        frames.push(frame::sync());
        frames
    }
}

fn transcript(frames: &[Frame]) -> Vec<String> {
    let line = |frame: &Frame| match frame.tag {
        b'E' | b'N' => format!("{} {}", frame.tag as char, frame.field(b'C').unwrap()),
        b'T' => {
            format!("{:?}", frame.columns().iter().map(|column| (&column.name, column.type_oid)).collect::<Vec<_>>())
        }
        tag => format!("{} {}", tag as char, frame.body.escape_ascii()),
    };
    // Which of Parse, Bind and Execute raises an error may differ.
    let error_at = frames.iter().position(|frame| frame.tag == b'E').unwrap_or(0);
    let lead_up = frames[..error_at].iter().rev().take_while(|frame| b"123tTn".contains(&frame.tag)).count();
    let mut lines: Vec<_> = frames[..error_at - lead_up].iter().chain(&frames[error_at..]).map(line).collect();
    // Postgres reports changed settings in no particular order.
    lines.chunk_by_mut(|a, b| a.starts_with("S ") && b.starts_with("S ")).for_each(<[_]>::sort);
    lines
}

#[tokio::test]
async fn random_conversations_get_the_frames_that_postgres_sends() {
    let (_cluster, router) = start(2).await;
    let reference = Cluster::new(1).await;
    load(&reference.connect(0).await).await;
    let is_18 = "SELECT (current_setting('server_version_num')::int >= 180000)::int";
    let pipelines_are_blocks = reference.connect(0).await.value(is_18).await == "1";
    let seeds = std::env::var("CONVERSATIONS").unwrap_or("0..60".into());
    let (first, last) = seeds.split_once("..").unwrap();
    for seed in first.parse::<u64>().unwrap()..last.parse().unwrap() {
        let mut talker = Talker { random: StdRng::seed_from_u64(seed), in_failed_block: false, pipelines_are_blocks };
        let (mut ours, mut theirs) = (router.wire().await, Wire::connect(&reference.url(0)).await);
        let mut said = String::new();
        for turn in 0..=30 {
            let frames = match turn {
                30 => vec![frame::query("ROLLBACK")],
                _ if talker.random.random_bool(0.5) => talker.simple(),
                _ => talker.extended(),
            };
            frames.iter().for_each(|frame| said += &format!("{}{} ", frame.tag as char, frame.body.escape_ascii()));
            let (got, want) = (ours.exchange(&frames).await, theirs.exchange(&frames).await);
            said += &format!("\n  -> {}\n", frame::tags(&want));
            talker.in_failed_block = want.last().unwrap().body == b"E";
            let error = got.iter().find_map(|frame| frame.field(b'M').filter(|_| frame.tag == b'E'));
            assert_eq!(
                transcript(&got),
                transcript(&want),
                "seed {seed}, {error:?}, after:\n{}",
                said.replace("\\x00", "|")
            );
        }
    }
}
