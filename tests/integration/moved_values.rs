//! Values that pass from one shard to another keep every bit, whatever the database's settings make of their text.

use crate::support::{Cluster, Config, Router, Sql};

const SETTINGS: [&str; 6] = [
    "extra_float_digits = -3",
    "DateStyle = 'German, MDY'",
    "TimeZone = 'Asia/Kolkata'",
    "IntervalStyle = sql_standard",
    "bytea_output = escape",
    "xmloption = document",
];
const EXACT: &str = "SET extra_float_digits = 3; SET DateStyle = ISO; SET xmloption = content";

const VALUES: [(&str, &str); 13] = [
    ("float8", "0.30000000000000004"),
    ("float8[]", "[0:1][-1:1]={{0.30000000000000004,NULL,-0},{NaN,-Infinity,5e-324}}"),
    ("real[]", "{1.0000001}"),
    ("float8[]", "{}"),
    ("cube", "(0.30000000000000004),(2)"),
    ("reading", "(0.30000000000000004,2024-02-03,{0.30000000000000004})"),
    ("reading", "(,,)"),
    ("ratio", "0.30000000000000004"),
    ("tstzrange", "[2024-02-03 04:05:06.789+00,)"),
    ("interval[]", "{\"-1 day +2 hours\",\"-1 day -2 hours\"}"),
    ("bytea[]", "{\"\\\\x005c\"}"),
    ("xml", "<?xml version=\"1.0\"?>\n<a/>"),
    ("xml", "no <b>document</b>"),
];

#[tokio::test]
async fn values_move_exactly_or_not_at_all() {
    let cluster = Cluster::new(2).await;
    let columns: String = VALUES.iter().enumerate().map(|(at, (kind, _))| format!(", v{at} {kind}")).collect();
    let literals: String = VALUES.iter().map(|(_, value)| format!(", '{value}'")).collect();
    let names = (0..VALUES.len()).map(|at| format!("v{at}")).collect::<Vec<_>>().join(", ");
    let texts = names.replace(',', "::text,") + "::text";
    cluster
        .on_each(&format!(
            "CREATE EXTENSION cube; CREATE TYPE reading AS (level float8, day date, history float8[]);
             CREATE DOMAIN ratio AS float8; CREATE TABLE samples (shard_key varchar {columns});
             CREATE TABLE copies (id serial PRIMARY KEY {columns});
             CREATE TABLE lists (shard_key varchar, places point[], days date[])"
        ))
        .await;
    let (here, there) = (cluster.key_on(0), cluster.key_on(1));
    let shards = [cluster.connect(0).await, cluster.connect(1).await];
    shards[0].run(&format!("INSERT INTO samples VALUES ('{here}' {literals})")).await;
    for shard in &shards {
        let database = shard.value("SELECT quote_ident(current_database())").await;
        for setting in SETTINGS {
            shard.run(&format!("ALTER DATABASE {database} SET {setting}")).await;
        }
        shard.run(EXACT).await;
    }
    let router = Router::start(Config::new(&cluster).database("reference_tables = [\"copies\"]")).await;
    let client = router.connect().await;
    let original = shards[0].value(&format!("SELECT {texts} FROM samples")).await;

    client.run(&format!("INSERT INTO copies ({names}) SELECT {names} FROM samples")).await;
    client.run(&format!("INSERT INTO samples SELECT '{there}', {names} FROM samples")).await;
    for table in ["samples", "copies"] {
        assert_eq!(shards[1].value(&format!("SELECT {texts} FROM {table}")).await, original, "{table}");
    }
    assert_eq!(client.value("SELECT count(*) FROM samples WHERE v4 = (SELECT v4 FROM samples LIMIT 1)").await, "2");
    let field = "SELECT count(*) FROM samples WHERE v0 = (SELECT v5 FROM samples LIMIT 1).level";
    assert_eq!(client.value(field).await, "2");

    for column in ["places", "days"] {
        let sql = format!("INSERT INTO lists (shard_key, {column}) SELECT '{there}', {column} FROM lists");
        assert_eq!(client.code(&sql).await, "0A000", "{column}");
    }
    client.run(EXACT).await;
    client.run(&format!("INSERT INTO lists SELECT '{there}', places, days FROM lists")).await;
}
