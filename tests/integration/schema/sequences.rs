use std::collections::BTreeSet;

use super::Setup;
use crate::support::{Cluster, Sql};

/// Draws three ids on each shard, and checks that they are distinct and the lowest is `from` or a little above.
async fn draws_from(setup: &Setup, from: i64) {
    let ids = setup.for_each_key("INSERT INTO tickets (shard_key) VALUES ('KEY'), ('KEY'), ('KEY') RETURNING id").await;
    let ids: BTreeSet<i64> = ids.iter().map(|id| id.parse().unwrap()).collect();
    assert_eq!(ids.len(), 9, "{ids:?}");
    assert!((from..from + 3).contains(ids.first().unwrap()), "{ids:?} should start at {from}");
}

#[tokio::test]
async fn ids_never_collide_however_the_sequence_is_moved() {
    let setup = Setup::new().await;
    setup.client.run("CREATE TABLE tickets (shard_key text, id serial)").await;
    draws_from(&setup, 1).await;
    for (sql, from) in [
        ("ALTER SEQUENCE tickets_id_seq RESTART WITH 100", 100),
        ("SELECT setval('tickets_id_seq', 200)", 201),
        ("SELECT pg_catalog.setval(pg_get_serial_sequence('tickets', 'id'), 300, false)", 300),
        ("SELECT setval('tickets_id_seq', max(id) + 1000) FROM tickets", 1309),
        ("TRUNCATE tickets RESTART IDENTITY", 1),
        ("ALTER SEQUENCE tickets_id_seq INCREMENT 1", 10),
        ("ALTER SEQUENCE tickets_id_seq AS bigint START 50", 19),
        ("DO $$ BEGIN ALTER SEQUENCE tickets_id_seq RESTART WITH 400; END $$", 400),
        ("ALTER SEQUENCE tickets_id_seq RESTART", 50),
        ("DROP TABLE tickets; CREATE TABLE tickets (shard_key text, id int GENERATED ALWAYS AS IDENTITY (START 7))", 7),
        ("ALTER TABLE tickets ALTER id RESTART WITH 500", 500),
    ] {
        setup.client.run(sql).await;
        draws_from(&setup, from).await;
    }
}

#[tokio::test]
async fn a_serial_column_added_to_a_table_with_rows_has_distinct_values() {
    let setup = Setup::new().await;
    setup.for_each_key("INSERT INTO jobs VALUES ('KEY', 2)").await;
    setup.client.run("ALTER TABLE jobs ADD COLUMN number bigint GENERATED ALWAYS AS IDENTITY").await;
    setup.for_each_key("INSERT INTO jobs VALUES ('KEY', 3)").await;
    let numbers: BTreeSet<_> = setup.cluster.on_each("SELECT number FROM jobs").await.concat().into_iter().collect();
    assert_eq!(numbers, (1..=9).map(|number| number.to_string()).collect());
}

#[tokio::test]
async fn an_unsharded_table_counts_as_in_one_postgres() {
    let setup = Setup::new().await;
    let schema = "CREATE SEQUENCE numbers; CREATE TABLE users (id serial, number int);
        ALTER TABLE users ALTER number SET DEFAULT nextval('numbers'); ALTER SEQUENCE users_id_seq MAXVALUE 1000";
    setup.client.run(schema).await;
    for expected in ["1|1", "2|2", "3|3"] {
        assert_eq!(setup.client.value("INSERT INTO users DEFAULT VALUES RETURNING *").await, expected);
    }
    assert_eq!(setup.cluster.connect(1).await.code("SELECT nextval('users_id_seq')").await, "2200H");

    setup.client.run("CREATE TABLE tickets (shard_key text, id int DEFAULT nextval('numbers'))").await;
    draws_from(&setup, 4).await;
}

#[tokio::test]
async fn the_first_start_spreads_existing_sequences_above_their_values() {
    let cluster = Cluster::new(3).await;
    cluster.on_each("CREATE TABLE tickets (shard_key text, id serial)").await;
    cluster.connect(2).await.run("SELECT setval('tickets_id_seq', 40)").await;
    let mut setup = Setup::empty(cluster).await;
    draws_from(&setup, 41).await;
    setup.router.kill();
    setup.router.restart().await;
    setup.client = setup.router.connect().await;
    draws_from(&setup, 50).await;
}

#[tokio::test]
async fn a_sequence_that_cycles_counts_on_the_home_shard_or_is_refused() {
    let setup = Setup::new().await;
    setup.client.run("CREATE SEQUENCE turn MAXVALUE 4 CYCLE; CREATE TABLE tickets (shard_key text, id serial)").await;
    let mut drawn = Vec::new();
    for _ in 0..2 {
        drawn.extend(setup.for_each_key("INSERT INTO tickets VALUES ('KEY', nextval('turn')) RETURNING id").await);
    }
    assert_eq!(drawn, ["1", "2", "3", "4", "1", "2"]);
    assert_eq!(setup.counts("pg_sequence WHERE seqcycle").await, ["1", "0", "0"]);
    let cases = [
        "ALTER SEQUENCE tickets_id_seq CYCLE",
        "ALTER TABLE tickets ALTER id SET DEFAULT nextval('turn')",
        "ALTER SEQUENCE turn OWNED BY tickets.id",
        "CREATE TABLE t (shard_key text, id int GENERATED ALWAYS AS IDENTITY (CYCLE))",
        "CREATE DOMAIN turns AS int DEFAULT nextval('turn'); CREATE TABLE t (shard_key text, id turns)",
        "DO $$ BEGIN ALTER SEQUENCE tickets_id_seq CYCLE; END $$",
    ];
    setup.refuses(&cases.map(|sql| (sql, "has CYCLE"))).await;
}
