//! The rows that a database holds, read and written behind the router's back.

use std::collections::BTreeMap;

use super::answer::{Compare, check_rows};
use crate::support::{Wire, frame, shard_of};

/// For each table: its name, the position of its key among the columns that COPY shows, and the key's type.
const TABLES: &str = "
    SELECT c.oid::regclass, key.position, key.atttypid::regtype
    FROM pg_class c LEFT JOIN LATERAL (
        SELECT * FROM (
            SELECT attname, atttypid, row_number() OVER (ORDER BY attnum) - 1 AS position FROM pg_attribute
            WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = ''
        ) a WHERE attname IN ('shard_key', 'shop_id', 'device_id') OR (relname, attname) = ('shops', 'id')
    ) key ON true
    WHERE relkind = 'r' AND relpersistence <> 't'
      AND relnamespace::regnamespace::text NOT IN ('pg_catalog', 'information_schema', 'shardwire')";

/// `labels` is not in the fixture, so that a case can make it.
pub const REFERENCE_TABLES: [&str; 2] = ["regions", "labels"];

/// Each table's rows, as lines of COPY text.
#[derive(Clone, Default)]
pub struct Stored(BTreeMap<String, Table>);

#[derive(Clone)]
struct Table {
    layout: Layout,
    lines: Vec<String>,
}

#[derive(Clone, Copy)]
enum Layout {
    Sharded { column: usize, key_bytes: fn(&str) -> Vec<u8> },
    Reference,
    Unsharded,
}

impl Stored {
    pub async fn read(wire: &mut Wire) -> Self {
        let mut tables = BTreeMap::new();
        for row in frame::rows(&wire.query(TABLES).await) {
            let [name, column, key_type] = row.split('|').collect::<Vec<_>>()[..] else { panic!("odd table: {row}") };
            let replies = wire.query(&format!("COPY {name} TO STDOUT")).await;
            assert_eq!(frame::error_code(&replies), None, "{replies:?}");
            let data = replies.into_iter().filter(|frame| frame.tag == b'd');
            let lines = data.map(|frame| String::from_utf8(frame.body).unwrap()).collect();
            tables.insert(name.to_owned(), Table { layout: Layout::new(name, column, key_type), lines });
        }
        Self(tables)
    }

    /// Replaces the rows of every table, without firing triggers.
    pub async fn write(&self, wire: &mut Wire) {
        let mut sql = "SET LOCAL session_replication_role = replica;".to_owned();
        let mut data = Vec::new();
        for (name, table) in &self.0 {
            sql += &format!("DELETE FROM ONLY {name}; COPY {name} FROM STDIN;");
            data.extend([frame::copy_data(table.lines.concat().as_bytes()), frame::copy_done()]);
        }
        let replies = wire.exchange(&[vec![frame::query(&sql)], data].concat()).await;
        assert_eq!(frame::error_code(&replies), None, "{replies:?}");
    }

    /// The part of one database's rows that belongs on a shard.
    pub fn share(&self, shard: usize, shards: usize) -> Self {
        let tables = self.0.iter().map(|(name, Table { layout, lines })| {
            let lines = lines.iter().filter(|line| layout.places(line, shard, shards)).cloned().collect();
            (name.clone(), Table { layout: *layout, lines })
        });
        Self(tables.collect())
    }

    pub fn check_against(&self, expected: &Self) -> Result<(), String> {
        if !self.0.keys().eq(expected.0.keys()) {
            return Err(format!("has the tables {:?} where Postgres has {:?}", self.0.keys(), expected.0.keys()));
        }
        self.0.iter().try_for_each(|(name, table)| {
            check_rows(&table.lines, &expected.0[name].lines, Compare::AnyOrder)
                .map_err(|difference| format!("stores in {name} {difference}"))
        })
    }

    /// A regular expression for statements that name one of the tables.
    pub fn pattern(&self) -> String {
        let names: Vec<_> = self.0.keys().filter_map(|name| name.rsplit('.').next()).collect();
        format!(r"\m({})\M", names.join("|").replace('"', ""))
    }
}

impl Layout {
    fn new(table: &str, key_column: &str, key_type: &str) -> Self {
        let key_bytes: fn(&str) -> Vec<u8> = match key_type {
            _ if REFERENCE_TABLES.contains(&table) => return Self::Reference,
            "NULL" => return Self::Unsharded,
            "smallint" | "integer" | "bigint" => |text| text.parse::<i64>().unwrap().to_le_bytes().to_vec(),
            "uuid" => |text| hex::decode(text.replace('-', "")).unwrap(),
            _ => unescape,
        };
        Self::Sharded { column: key_column.parse().unwrap(), key_bytes }
    }

    fn places(self, line: &str, shard: usize, shards: usize) -> bool {
        match self {
            Self::Sharded { column, key_bytes } => match line.split(['\t', '\n']).nth(column).unwrap() {
                r"\N" => shard == 0,
                key => shard_of(&key_bytes(key), shards) == shard,
            },
            Self::Reference => true,
            Self::Unsharded => shard == 0,
        }
    }
}

fn unescape(copy_text: &str) -> Vec<u8> {
    let control_characters = |part: &str| part.replace(r"\t", "\t").replace(r"\n", "\n").replace(r"\r", "\r");
    copy_text.split(r"\\").map(control_characters).collect::<Vec<_>>().join(r"\").into_bytes()
}
