//! A transaction has one `now()`, on whichever shards its statements run.

use super::start;
use crate::support::{Sql, frame};

const SCHEMA: &str = "CREATE TABLE stamps (shard_key text, n int, at timestamptz DEFAULT now(), \
        local timestamp DEFAULT localtimestamp);
    CREATE TABLE home_stamps (n int, at timestamptz DEFAULT CURRENT_TIMESTAMP);
    CREATE VIEW timed AS SELECT shard_key, n, now() AS at FROM items;
    CREATE VIEW outer_timed WITH (security_barrier) AS SELECT * FROM timed;
    CREATE VIEW home_timed AS SELECT transaction_timestamp() AS at FROM (SELECT count(*) FROM plain) one;
    CREATE VIEW shown_stamps AS SELECT * FROM stamps";

#[tokio::test]
async fn every_reading_of_the_clock_in_a_transaction_agrees() {
    let (cluster, router) = start(2).await;
    let client = router.connect().await;
    client.run(SCHEMA).await;
    let keys = [2, 0, 1].map(|shard| cluster.key_on(shard));
    client.run(&format!("INSERT INTO items SELECT unnest(ARRAY{keys:?}), 7").replace('"', "'")).await;
    client.run("SET TimeZone = 'Asia/Kathmandu'; SET DateStyle = 'SQL, DMY'").await;
    client.run("BEGIN").await;
    let now = client.value(&format!("SELECT now() FROM items WHERE shard_key = '{}'", keys[0])).await;
    let keyed = [
        "SELECT now() FROM items WHERE shard_key = KEY",
        "SELECT localtimestamp::timestamptz FROM items WHERE shard_key = KEY AND current_date = now()::date",
        "SELECT 'now'::timestamptz FROM items WHERE shard_key = KEY AND concat('now') = 'now'",
        "SELECT timestamp with time zone 'now' FROM items WHERE shard_key = KEY AND 'today' = current_date",
        "SELECT at FROM timed WHERE shard_key = KEY",
        "SELECT o.at FROM public.outer_timed o WHERE shard_key = KEY",
        "INSERT INTO stamps (shard_key) VALUES (KEY) RETURNING at",
        "INSERT INTO stamps VALUES (KEY, 1, DEFAULT) RETURNING local::timestamptz",
        "INSERT INTO stamps VALUES (KEY, 1, 'now', 'NOW') RETURNING at",
        "INSERT INTO stamps SELECT shard_key, n FROM items WHERE shard_key = KEY RETURNING at",
        "INSERT INTO stamps VALUES (KEY || '', 2) RETURNING at",
        "INSERT INTO shown_stamps VALUES (KEY, 3) RETURNING at",
        "UPDATE stamps SET at = DEFAULT WHERE shard_key = KEY AND n = 3 RETURNING at",
        "DECLARE c CURSOR FOR SELECT now() FROM items WHERE shard_key = KEY; FETCH c; CLOSE c",
    ];
    for (key, sql) in keys.iter().flat_map(|key| keyed.map(|sql| (key, sql))) {
        assert_eq!(client.value(&sql.replace("KEY", &format!("'{key}'"))).await, now, "{key}: {sql}");
    }
    for sql in [
        "SELECT now()",
        "SELECT DISTINCT at FROM timed",
        "SELECT DISTINCT 'now'::timestamptz FROM items",
        "TABLE home_timed",
        "INSERT INTO home_stamps DEFAULT VALUES RETURNING at",
        "PREPARE given (timestamptz) AS SELECT $1; EXECUTE given (now())",
        "SELECT DISTINCT at FROM stamps",
    ] {
        assert_eq!(client.value(sql).await, now, "{sql}");
    }
    let insert = client.prepare("INSERT INTO stamps VALUES ($1, 4) RETURNING at::text, now()::text").await.unwrap();
    for key in keys.iter().chain(&keys) {
        let row = client.query_one(&insert, &[key]).await.unwrap();
        assert_eq!([row.get::<_, &str>(0), row.get(1)], [&now, &now]);
    }
    let advances = "SELECT bool_and(statement_timestamp() > now()), count(DISTINCT statement_timestamp()) FROM items";
    assert_eq!(client.value(advances).await, "t|1");
    client.run("COMMIT").await;
    assert_ne!(client.value("SELECT DISTINCT at FROM timed").await, now);
    assert_eq!(client.value("SELECT DISTINCT now() = statement_timestamp() FROM items").await, "t");
    assert_eq!(client.code("UPDATE timed SET n = n").await, "0A000");

    let mut wire = router.wire().await;
    wire.query(&format!("BEGIN; DELETE FROM stamps WHERE shard_key = '{}'", keys[0])).await;
    wire.query("DELETE FROM stamps; DELETE FROM home_stamps").await;
    for (table, data) in [("stamps (shard_key)", keys.join("\n")), ("home_stamps (n)", "1\n2".into())] {
        let copy = frame::query(&format!("COPY {table} FROM STDIN"));
        let replies = wire.exchange(&[copy, frame::copy_data(data.as_bytes()), frame::copy_done()]).await;
        assert_eq!(frame::error_code(&replies), None);
    }
    let (parse, bind) =
        (frame::parse("", "INSERT INTO stamps VALUES ($1, 1, $2)", &[]), frame::bind("", "", &[&keys[1], "now"]));
    wire.exchange(&[parse, bind, frame::execute("", 0), frame::sync()]).await;
    let copied = "SELECT count(*) FROM (SELECT at FROM stamps UNION ALL SELECT at FROM home_stamps) s WHERE at = now()";
    assert_eq!(frame::rows(&wire.query(copied).await), ["6"]);
}

#[tokio::test]
async fn a_view_is_written_out_only_for_a_role_that_gets_the_same_rows_that_way() {
    let (cluster, router) = start(1).await;
    let (client, role) = (router.connect().await, format!("viewer_{}", cluster.name(0)));
    client.run(SCHEMA).await;
    client.run(&format!("CREATE ROLE {role}")).await;
    for (grant, code) in [("items", "42501"), ("timed", "0A000")] {
        client
            .run(&format!("REVOKE ALL ON items FROM {role}; GRANT SELECT ON {grant} TO {role}; SET ROLE {role}"))
            .await;
        assert_eq!(client.code("SELECT at FROM timed").await, code);
        client.run("RESET ROLE").await;
    }
    client.run(&format!("SET ROLE {role}")).await;
    assert_eq!(client.rows("SELECT at FROM timed WHERE shard_key = 'k1'").await.len(), 3);
}
