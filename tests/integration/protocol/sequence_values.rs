//! `currval` and `lastval` are the client's own, whoever has used its connections since.

use super::start;
use crate::support::{Cluster, Config, Router, Sql};

#[tokio::test]
async fn each_client_recalls_its_own_values_from_any_shard() {
    let (cluster, router) = start(2).await;
    let clients = [router.connect().await, router.connect().await, router.connect().await];
    let schema = "CREATE TABLE tickets (shard_key text, id serial, parent int8); CREATE TABLE users (id serial);
        CREATE TABLE audits (shard_key text, id int GENERATED ALWAYS AS IDENTITY);
        CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN INSERT INTO audits VALUES (NEW.shard_key); RETURN NEW; END';
        CREATE TRIGGER audit AFTER INSERT ON tickets FOR EACH ROW EXECUTE FUNCTION audit()";
    clients[0].run(schema).await;
    let recall = "SELECT currval(pg_get_serial_sequence('tickets', 'id')), currval('users_id_seq'), lastval()";
    for round in 0..4 {
        let mut expected = Vec::new();
        for (number, client) in clients.iter().enumerate() {
            let key = cluster.key_on((round + number / 2) % 3);
            let ticket = client.value(&format!("INSERT INTO tickets VALUES ('{key}') RETURNING id")).await;
            let user = client.value("INSERT INTO users DEFAULT VALUES RETURNING id").await;
            expected.push(format!("{ticket}|{user}|{user}"));
        }
        // This one holds a connection to each shard meanwhile.
        let holder = router.connect().await;
        holder.run("BEGIN; SELECT count(*) FROM items").await;
        for (client, expected) in clients.iter().zip(&expected) {
            assert_eq!(&client.value(recall).await, expected);
            assert_eq!(&client.value(&format!("{recall} FROM items GROUP BY ()")).await, expected);
        }
        assert_eq!(holder.code("SELECT lastval()").await, "55000");
    }

    let client = &clients[0];
    let rows = (0..3).map(|shard| format!("('{}', DEFAULT, currval('users_id_seq'))", cluster.key_on(shard)));
    let insert = format!("INSERT INTO tickets VALUES {} RETURNING parent", rows.collect::<Vec<_>>().join(", "));
    let user = client.value("INSERT INTO users DEFAULT VALUES RETURNING id").await;
    assert_eq!(client.rows(&insert).await, [&*user; 3]);
    for table in ["tickets", "audits"] {
        let sql =
            format!("SELECT max(id) = currval('{table}_id_seq') FROM {table} WHERE id <= currval('{table}_id_seq')");
        assert_eq!(client.value(&sql).await, "t");
    }
    let prepared = client.prepare("SELECT currval($1::text::regclass)").await.unwrap();
    for _ in 0..2 {
        let drawn = client.value("BEGIN; INSERT INTO users DEFAULT VALUES RETURNING id; ROLLBACK").await;
        clients[1].run("INSERT INTO users DEFAULT VALUES").await;
        assert_eq!(client.query_one(&prepared, &[&"users_id_seq"]).await.unwrap().get::<_, i64>(0).to_string(), drawn);
    }
    assert_eq!(client.value("SELECT nextval('users_id_seq') = currval('users_id_seq')").await, "t");
    assert_eq!(client.value("SELECT setval('tickets_id_seq', 500); SELECT 1 WHERE false").await, "500");
    assert_eq!(client.value("SELECT currval('tickets_id_seq')").await, "500");
    client.run("CREATE TEMP TABLE scratch (id serial); INSERT INTO scratch DEFAULT VALUES").await;
    client.run(&format!("INSERT INTO tickets VALUES ('{}')", cluster.key_on(0))).await;
    assert_eq!(client.value("SELECT currval('scratch_id_seq')").await, "1");
    client.run("DISCARD SEQUENCES").await;
    assert_eq!(client.code("SELECT currval('tickets_id_seq')").await, "55000");

    for shard in 0..3 {
        let key = cluster.key_on(shard);
        client
            .run(&format!("INSERT INTO items VALUES ('{key}', nextval(pg_get_serial_sequence('users', 'id')))"))
            .await;
    }
}

#[tokio::test]
async fn the_catalogs_show_a_sequence_as_it_was_asked_for() {
    let cluster = Cluster::new(3).await;
    let router = Router::start(Config::new(&cluster)).await;
    let client = router.connect().await;
    let schema =
        "CREATE SEQUENCE blocks INCREMENT 50 START 7 MAXVALUE 1000000; CREATE SEQUENCE few INCREMENT 3 MAXVALUE 7;
        CREATE TABLE tickets (shard_key text, id int GENERATED ALWAYS AS IDENTITY (INCREMENT -2))";
    client.run(schema).await;
    let last = client.value(&format!("INSERT INTO tickets VALUES ('{}') RETURNING id", cluster.key_on(2))).await;
    for (sql, expected) in [
        (
            "SELECT * FROM information_schema.sequences WHERE sequence_name = 'blocks'",
            "|bigint|64|2|0|7|1|1000000|50|NO",
        ),
        ("SELECT increment FROM information_schema.sequences s WHERE s.sequence_name = 'few'", "3"),
        ("SELECT seqstart, seqincrement FROM pg_catalog.pg_sequence WHERE seqrelid = 'blocks'::regclass", "7|50"),
        (
            "SELECT increment_by, last_value FROM pg_class JOIN pg_sequences ON sequencename = relname \
          WHERE relname = 'tickets_id_seq'",
            &format!("-2|{last}"),
        ),
        (
            "SELECT identity_increment FROM information_schema.columns WHERE table_name = 'tickets' AND column_name = 'id'",
            "-2",
        ),
        ("SELECT nextval('few'), nextval('few'), nextval('few')", "1|4|7"),
    ] {
        let found = client.value(sql).await;
        assert!(found == expected || expected.starts_with('|') && found.ends_with(expected), "{sql}: {found}");
    }
    let described = "SELECT increment_by FROM pg_sequences WHERE sequencename = $1";
    assert_eq!(client.query_one(described, &[&"blocks"]).await.unwrap().get::<_, i64>(0), 50);
    assert_eq!(client.code("SELECT nextval('few')").await, "2200H");
}
