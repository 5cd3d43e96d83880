//! The settings of a database, a role or a shard URL neither stop a reshard nor change what it copies.

use super::faults::pause_at;
use super::{assert_says, databases, reshard, server};
use crate::support::{Certificate, Config, Postgres, Sql};

const SCHEMA: &str = r"
    CREATE TABLE visits (
        shard_key text PRIMARY KEY, at timestamptz CHECK (extract(hour FROM at) = 9), day date CHECK (day::text ~ '^31/'),
        span interval CHECK (span::text !~ 'day'), ratio float8, raw bytea, markup xml, words text[], samples float8[],
        shown text GENERATED ALWAYS AS (ratio::text || raw::text) STORED);
    ALTER TABLE visits ALTER samples SET STORAGE EXTERNAL;
    ALTER TABLE visits ADD CHECK (at::date = '2024-02-01') NOT VALID;
    CREATE FUNCTION day_of(timestamptz) RETURNS date IMMUTABLE LANGUAGE sql AS 'SELECT $1::date';
    CREATE INDEX ON visits (day_of(at));
    CREATE TABLE spots (shard_key text, spot point);
    CREATE TABLE days (at timestamptz) PARTITION BY RANGE (at);
    CREATE TABLE first_day PARTITION OF days FOR VALUES FROM ('2024-02-01') TO ('2024-02-02');
    INSERT INTO days VALUES ('2024-02-01 00:30');
    CREATE MATERIALIZED VIEW daily AS
        SELECT at::date::text AS day, (1 / 3::float8)::text AS third, ('{NULL}'::text::text[])[1] AS word FROM days";

fn visit(key: &str) -> String {
    format!(
        r"SET LOCAL xmloption = content; INSERT INTO visits VALUES ('{key}', '2024-02-01 09:30', '2024-01-31', '-1 day +2 hours',
          0.1::float8 + 0.2, '\x00ff', 'a<b/>', ARRAY[NULL, 'NULL'], ARRAY(SELECT n / 7::float8 FROM generate_series(1, 2000) n))"
    )
}

#[tokio::test]
async fn expressions_see_the_databases_settings_and_values_stay_exact() {
    let server = server();
    let (old, new) = (databases(&server, 1).await, databases(&server, 2).await);
    let (admin, name) = (server.connect("postgres").await, old.name(0));
    for setting in
        ["TimeZone = 'Pacific/Auckland'", "DateStyle = 'SQL, DMY'", "extra_float_digits = 0", "array_nulls = off"]
    {
        admin.run(&format!("ALTER DATABASE {name} SET {setting}")).await;
    }
    for setting in ["IntervalStyle = sql_standard", "bytea_output = escape", "xmloption = document"] {
        admin.run(&format!("ALTER ROLE postgres IN DATABASE {name} SET {setting}")).await;
    }
    let direct = old.connect(0).await;
    let (first, second) = (new.key_on(0), new.key_on(1));
    direct.run(&format!("{SCHEMA}; {}", visit(&first))).await;
    direct.run("INSERT INTO spots VALUES ('k', '(0.3,0)'), ('k', '(0.30000000000000004,0)')").await;
    let changes = format!(
        "UPDATE visits SET shard_key = '{second}'; {}; DELETE FROM spots WHERE spot[0] > 0.3::float8",
        visit(&first)
    );
    // After the comparison, which would otherwise be what notices a changed value.
    pause_at("compared", &Config::new(&old), &new, &[], direct.run(&changes)).await.success();

    let direct = old.connect(0).await;
    for query in [
        "SET LOCAL extra_float_digits = 3; SELECT md5(v::text) FROM visits v UNION ALL SELECT s::text FROM spots s",
        "SET LOCAL enable_seqscan = off; SELECT shard_key FROM visits WHERE day_of(at) = '2024-02-01'",
    ] {
        let (mut expected, mut found) = (direct.rows(query).await, new.on_each(query).await.concat());
        expected.sort();
        found.sort();
        assert_eq!(found, expected, "{query}");
    }
    let home = new.connect(0).await;
    assert_eq!(home.value("TABLE daily").await, direct.value("TABLE daily").await);
    let bounds = "SELECT pg_get_expr(relpartbound, oid) FROM pg_class WHERE relname = 'first_day'";
    assert_eq!(home.value(bounds).await, direct.value(bounds).await);
}

#[tokio::test]
async fn no_time_limit_of_the_database_ends_a_reshard() {
    let server = server();
    let (old, new) = (databases(&server, 1).await, databases(&server, 2).await);
    let direct = old.connect(0).await;
    let schema = "CREATE TABLE notes AS SELECT 'k' AS shard_key;
                  CREATE MATERIALIZED VIEW slow AS SELECT pg_sleep(1.5)::text";
    direct.run(schema).await;
    let limits = "SELECT name FROM pg_settings WHERE name ~ '^(statement|lock|transaction|idle_.*session)_timeout$'";
    for limit in direct.rows(limits).await {
        direct.run(&format!("ALTER DATABASE {} SET {limit} = '1s'", old.name(0))).await;
    }
    let wait = direct.run("INSERT INTO notes VALUES ('later'); SELECT pg_sleep(1.5)");
    pause_at("slots", &Config::new(&old), &new, &[], wait).await.success();
    assert_eq!(new.on_each("TABLE notes").await.concat().len(), 2);
    assert_eq!(new.on_each("SHOW statement_timeout").await, [["1s"]; 2]);
}

#[tokio::test]
async fn pg_dump_trusts_the_systems_certificates() {
    let (ours, theirs) = (Certificate::new(), Certificate::new());
    let server = Postgres::stopped(&["ssl = on"]);
    for (name, file) in [("server.crt", "cert.pem"), ("server.key", "key.pem")] {
        server.write_file(name, &std::fs::read_to_string(ours.path(file)).unwrap());
    }
    server.start();
    let (old, new) = (databases(&server, 1).await, databases(&server, 1).await);
    old.on_each("CREATE TABLE notes AS SELECT 'k' AS shard_key").await;
    let config = Config::new(&old).shards(&[format!("{}?sslmode=verify-full", old.url(0))]);
    let trusting = |roots: &Certificate| config.clone().env("SSL_CERT_FILE", roots.path("cert.pem").to_str().unwrap());
    let to = [format!("{}?sslrootcert=system", new.url(0))];
    assert_says(&reshard(&trusting(&theirs), &to, &["--yes"]).await.failure(), "TLS failed");
    reshard(&trusting(&ours), &to, &["--yes"]).await.success();
    assert_eq!(new.on_each("TABLE notes").await, [["k"]]);
}
