//! What the generator knows of the fixture: columns, their types and values, and the joins that make sense.

use Type::{Array, Bool, Date, Float, Int, Interval, Json, Key, Mood, Numeric, Shop, Text, Time, Uuid};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Type {
    /// Text with the values of `shard_key`.
    Key,
    /// An integer with the values of `shop_id`.
    Shop,
    Int,
    /// Always with two decimals.
    Numeric,
    Float,
    Text,
    Bool,
    Date,
    Time,
    Interval,
    Mood,
    Uuid,
    Json,
    Array,
    /// Equal values may look different, so it is only ever shown.
    Inexact,
}

impl Type {
    pub fn name(self) -> &'static str {
        match self {
            Key | Text => "text",
            Shop | Int => "bigint",
            Numeric | Self::Inexact => "numeric(12, 2)",
            Float => "float8",
            Bool => "boolean",
            Date => "date",
            Time => "timestamptz",
            Interval => "interval",
            Mood => "mood",
            Uuid => "uuid",
            Json => "jsonb",
            Array => "text[]",
        }
    }

    pub fn samples(self) -> &'static [&'static str] {
        match self {
            Key => &["k0", "k0", "k1", "k2", "k3", "k4", "k7", "k10", "absent"],
            Shop => &["1", "2", "3", "5", "8", "11", "13", "99"],
            Int => &["0", "1", "2", "3", "4", "5", "9", "40"],
            Numeric | Self::Inexact => &["0.10", "2.50", "10.00", "21.25"],
            Float => &["-0.5", "0", "0.5", "0.875"],
            Text => &["open", "Held", "apple", "Éclair", "it's", "", "ann", "shop 3", "north"],
            Bool => &["true", "false"],
            Date => &["2024-01-25", "2024-02-03", "2024-02-12"],
            Time => &["2024-02-27 07:00+00", "2024-02-29 12:00+02", "2024-03-02 00:00+00"],
            Interval => &["0", "95 minutes", "5 hours"],
            Mood => &["calm", "busy", "angry"],
            Uuid => &["c4ca4238-a0b9-2382-0dcc-509a6f75849b", "c81e728d-9d4c-2f63-6f06-7f89cc14862c"],
            Json => &["{}", "[1, 2]", r#"{"size": 1}"#],
            Array => &["{}", "{red}", "{red,blue}"],
        }
    }
}

pub struct Table {
    pub name: &'static str,
    /// How many of the first columns tell one row from another.
    pub identity: usize,
    pub columns: &'static [(&'static str, Type)],
}

const TICKETS: Table = Table {
    name: "tickets",
    identity: 2,
    columns: &[
        ("shard_key", Key),
        ("id", Int),
        ("title", Text),
        ("state", Text),
        ("mood", Mood),
        ("priority", Int),
        ("weight", Float),
        ("price", Numeric),
        ("opened", Time),
        ("due", Date),
        ("spent", Interval),
        ("urgent", Bool),
        ("token", Uuid),
        ("extra", Json),
        ("tags", Array),
        ("parent_key", Key),
        ("shop", Shop),
        ("region", Int),
    ],
};

/// Tickets come up most often.
#[rustfmt::skip]
pub const TABLES: &[Table] = &[
    TICKETS, TICKETS, TICKETS, TICKETS, TICKETS,
    Table { name: "comments", identity: 3, columns: &[("shard_key", Key), ("ticket_id", Int), ("n", Int), ("author", Text), ("votes", Int)] },
    Table { name: "shops", identity: 1, columns: &[("id", Shop), ("name", Text), ("region", Int), ("owner_key", Key)] },
    Table { name: "orders", identity: 2, columns: &[("shop_id", Shop), ("id", Int), ("total", Numeric), ("quantity", Int), ("placed", Date)] },
    Table { name: "readings", identity: 3, columns: &[("device_id", Uuid), ("n", Int), ("level", Float)] },
    Table { name: "regions", identity: 1, columns: &[("id", Int), ("name", Text), ("tax", Numeric)] },
    Table { name: "notices", identity: 1, columns: &[("id", Int), ("about_key", Key), ("body", Text)] },
    Table { name: "visits", identity: 2, columns: &[("shard_key", Key), ("ticket_id", Int), ("day", Date)] },
    Table { name: "open_tickets", identity: 2, columns: &[("shard_key", Key), ("id", Int), ("title", Text), ("priority", Int)] },
    Table { name: "key_totals", identity: 1, columns: &[("shard_key", Key), ("tickets", Int), ("price", Numeric)] },
    Table { name: "region_totals", identity: 1, columns: &[("region", Int), ("tickets", Int), ("due", Date)] },
    Table { name: "dear_tickets", identity: 2, columns: &[("shard_key", Key), ("id", Int), ("price", Numeric)] },
    Table { name: "first_open", identity: 2, columns: &[("shard_key", Key), ("id", Int), ("tickets", Int)] },
];

/// Two tables, and a condition in which `{a}` and `{b}` stand for them.
pub const LINKS: &[(&str, &str, &str)] = &[
    ("tickets", "comments", "{a}.shard_key = {b}.shard_key AND {a}.id = {b}.ticket_id"),
    ("tickets", "comments", "({a}.shard_key, {a}.id) = ({b}.shard_key, {b}.ticket_id) AND {b}.n < 3"),
    ("tickets", "comments", "{a}.parent_id = {b}.ticket_id"),
    ("tickets", "tickets", "{a}.parent_key = {b}.shard_key AND {a}.parent_id = {b}.id"),
    ("tickets", "tickets", "{a}.shard_key = {b}.shard_key AND {a}.parent_id = {b}.id"),
    ("tickets", "shops", "{a}.shop = {b}.id"),
    ("tickets", "regions", "{a}.region = {b}.id"),
    ("tickets", "readings", "{a}.token = {b}.device_id"),
    ("tickets", "notices", "{a}.shard_key = {b}.about_key"),
    ("tickets", "visits", "{a}.shard_key = {b}.shard_key AND {a}.id = {b}.ticket_id"),
    ("tickets", "key_totals", "{a}.shard_key = {b}.shard_key"),
    ("tickets", "region_totals", "{a}.region = {b}.region"),
    ("open_tickets", "comments", "{a}.shard_key = {b}.shard_key AND {a}.id = {b}.ticket_id"),
    ("open_tickets", "regions", "{a}.region = {b}.id"),
    ("dear_tickets", "comments", "{a}.shard_key = {b}.shard_key AND {a}.id = {b}.ticket_id"),
    ("first_open", "tickets", "{a}.shard_key = {b}.shard_key AND {a}.id = {b}.id"),
    ("shops", "orders", "{a}.id = {b}.shop_id"),
    ("shops", "regions", "{a}.region = {b}.id"),
    ("shops", "key_totals", "{a}.owner_key = {b}.shard_key"),
    ("orders", "orders", "{a}.shop_id = {b}.shop_id AND {a}.id = {b}.id + 1"),
    ("orders", "regions", "{a}.quantity = {b}.id"),
    ("regions", "notices", "{a}.id = {b}.id"),
];
