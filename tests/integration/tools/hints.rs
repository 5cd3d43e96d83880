use tokio_postgres::Client;

use crate::support::{Cluster, Config, Router, Sql};

/// Shard `n` has `n + 1` notes.
struct Setup {
    cluster: Cluster,
    router: Router,
    client: Client,
}

impl Setup {
    async fn new() -> Self {
        let cluster = Cluster::new(3).await;
        let schema = "CREATE TABLE notes (shard_key varchar NOT NULL, body text); CREATE TABLE archive (LIKE notes);
            CREATE TABLE plans (name text); CREATE TABLE settings (name text);
            CREATE FUNCTION note_count() RETURNS bigint LANGUAGE sql AS 'SELECT count(*) FROM notes';
            CREATE FUNCTION add_note(k text) RETURNS void LANGUAGE sql AS 'INSERT INTO notes VALUES (k)'";
        cluster.on_each(schema).await;
        for shard in 0..3 {
            let sql =
                format!("INSERT INTO notes SELECT '{}', 'old' FROM generate_series(0, {shard})", cluster.key_on(shard));
            cluster.connect(shard).await.run(&sql).await;
        }
        cluster.connect(0).await.run("INSERT INTO settings VALUES ('only at home')").await;
        let router = Router::start(Config::new(&cluster).database("reference_tables = [\"plans\"]")).await;
        Self { client: router.connect().await, cluster, router }
    }

    async fn counts(&self, from: &str) -> Vec<String> {
        self.cluster.on_each(&format!("SELECT count(*) FROM {from}")).await.concat()
    }
}

const COUNT: &str = "SELECT count(*) FROM notes";

#[tokio::test]
async fn a_comment_confines_its_own_statement_in_either_spelling_and_protocol() {
    let Setup { cluster, client, .. } = &Setup::new().await;
    for (prefix, shard) in [("pgdog_", 0), ("shardwire_", 1), ("shardwire.", 2)] {
        let by_key = format!("{COUNT} -- {prefix}sharding_key: '{}'", cluster.key_on(shard));
        for sql in [format!("/* {prefix}shard: {shard} */ {COUNT}"), by_key] {
            assert_eq!(client.value(&sql).await, (shard + 1).to_string(), "{sql}");
            assert_eq!(client.query_one(&sql, &[]).await.unwrap().get::<_, i64>(0), shard as i64 + 1, "{sql}");
            assert_eq!(client.query_one(COUNT, &[]).await.unwrap().get::<_, i64>(0), 6);
        }
    }
    assert_eq!(client.rows(&format!("{COUNT}; /* pgdog_shard: 1 */ {COUNT}; {COUNT}")).await, ["6", "2", "6"]);
    assert_eq!(client.value(&format!("{COUNT} WHERE body <> '/* pgdog_shard: 1 */'")).await, "6");
    client
        .run(&format!("PREPARE plain AS {COUNT}; PREPARE hinted AS SELECT /* pgdog_shard: 2 */ count(*) FROM notes"))
        .await;
    assert_eq!(client.rows("EXECUTE plain; /* pgdog_shard: 1 */ EXECUTE plain; EXECUTE hinted").await, ["6", "2", "3"]);
    client.run(&format!("/* pgdog_shard: 0 */ PREPARE a AS {COUNT}; PREPARE b AS /* pgdog_shard: 1 */ {COUNT}")).await;
    client.run(&format!("PREPARE c AS {COUNT} /* pgdog_shard: 2 */")).await;
    assert_eq!(client.rows("EXECUTE a; EXECUTE b; EXECUTE c; EXECUTE plain").await, ["1", "2", "3", "6"]);
    assert_eq!(
        client.rows(&format!("BEGIN; /* pgdog_shard: 1 */ DECLARE c CURSOR FOR {COUNT}; FETCH c; END")).await,
        ["2"]
    );
}

#[tokio::test]
async fn a_setting_lasts_for_its_transaction_or_else_until_it_is_reset() {
    let Setup { cluster, client, router } = &Setup::new().await;
    let prepared = client.prepare(COUNT).await.unwrap();
    let count = async || client.query_one(&prepared, &[]).await.unwrap().get::<_, i64>(0);
    for prefix in ["pgdog", "shardwire"] {
        for setting in [format!("{prefix}.shard TO 1"), format!("{prefix}.sharding_key = '{}'", cluster.key_on(1))] {
            for set in ["SET", "SET LOCAL"] {
                client.run(&format!("BEGIN; {set} {setting}")).await;
                assert_eq!(count().await, 2, "{set} {setting}");
                client.run("COMMIT").await;
                assert_eq!(count().await, 6, "{set} {setting}");
            }
            client.run(&format!("SET {setting}")).await;
            assert_eq!(count().await, 2);
            assert_eq!(client.value(&format!("/* pgdog_shard: 2 */ {COUNT}")).await, "3");
            assert_eq!(router.connect().await.value(COUNT).await, "6");
            client.run(&format!("RESET {}", setting.split(' ').next().unwrap())).await;
            assert_eq!(count().await, 6);
        }
    }
}

#[tokio::test]
async fn the_hint_that_was_set_last_holds() {
    let Setup { cluster, client, .. } = &Setup::new().await;
    client.run(&format!("SET shardwire.shard = 0; SET pgdog.sharding_key = '{}'", cluster.key_on(1))).await;
    assert_eq!(client.value(COUNT).await, "2");
    assert_eq!(client.rows(&format!("BEGIN; SET pgdog.shard = 2; {COUNT}; COMMIT; {COUNT}")).await, ["3", "2"]);
    assert_eq!(client.value(&format!("SET pgdog.shard = ''; {COUNT}")).await, "2");
    assert_eq!(client.value(&format!("RESET pgdog.sharding_key; {COUNT}")).await, "6");
}

#[tokio::test]
async fn a_hint_that_names_no_shard_is_an_error_and_leaves_nothing_behind() {
    let Setup { client, .. } = &Setup::new().await;
    for sql in ["SET pgdog.shard = 3", "SET shardwire.shard = 'x'", "/* pgdog_shard: 3 */ TABLE notes"] {
        assert_eq!(client.code(sql).await, "22023", "{sql}");
        assert_eq!(client.value(COUNT).await, "6");
    }
}

#[tokio::test]
async fn a_hint_never_stores_a_row_on_the_wrong_shard() {
    let setup = &Setup::new().await;
    let (client, other) = (&setup.client, setup.cluster.key_on(2));
    for sql in [
        format!("INSERT INTO notes VALUES ('{other}')"),
        format!("INSERT INTO notes VALUES ('{}'), ('{other}')", setup.cluster.key_on(1)),
        format!("INSERT INTO notes SELECT lower('{other}')"),
        "INSERT INTO archive SELECT body, shard_key FROM notes".into(),
        format!("UPDATE notes SET shard_key = '{other}'"),
        format!("DELETE FROM notes WHERE shard_key = '{other}'"),
        format!("DELETE FROM notes WHERE shard_key IN ('{}', '{other}')", setup.cluster.key_on(1)),
        format!("UPDATE notes SET body = '' WHERE shard_key = '{}' OR shard_key = '{other}'", setup.cluster.key_on(1)),
        format!("SELECT add_note('{other}')"),
        "COPY notes FROM STDIN".into(),
    ] {
        assert_eq!(client.code(&format!("/* pgdog_shard: 1 */ {sql}")).await, "0A000", "{sql}");
    }
    assert_eq!(setup.counts("notes").await, ["1", "2", "3"]);

    let by_key = format!("/* pgdog_sharding_key: {} */", setup.cluster.key_on(1));
    client.run(&format!("{by_key} INSERT INTO notes VALUES ('{other}', 'new')")).await;
    client.run(&format!("{by_key} UPDATE notes SET body = 'new'")).await;
    assert_eq!(setup.counts("notes WHERE body = 'new'").await, ["0", "2", "1"]);
    client.run("/* pgdog_shard: 1 */ INSERT INTO archive SELECT * FROM notes").await;
    assert_eq!(setup.counts("archive").await, ["0", "2", "0"]);
    setup.router.config().run(&["verify"]).await.success();
}

#[tokio::test]
async fn a_hint_never_lets_copies_or_schemas_diverge() {
    let setup = &Setup::new().await;
    let client = &setup.client;
    for sql in
        ["INSERT INTO plans VALUES ('a')", "CREATE INDEX ON notes (body)", "TRUNCATE notes", "DROP TABLE archive"]
    {
        assert_eq!(client.code(&format!("/* pgdog_shard: 1 */ {sql}")).await, "0A000", "{sql}");
    }
    client.run(&format!("SET pgdog.sharding_key = '{}'", setup.cluster.key_on(1))).await;
    client.run("INSERT INTO plans VALUES ('b')").await;
    client.run("CREATE INDEX by_body ON notes (body)").await;
    assert_eq!(setup.counts("plans, pg_indexes WHERE indexname = 'by_body'").await, ["1", "1", "1"]);
}

#[tokio::test]
async fn a_hint_reaches_a_shards_own_state_but_unsharded_rows_stay_at_home() {
    let setup = &Setup::new().await;
    let (client, hint) = (&setup.client, "/* pgdog_shard: 2 */");
    assert_eq!(client.value(&format!("{hint} SELECT current_database()")).await, setup.cluster.name(2));
    assert_eq!(client.value(&format!("{hint} SELECT note_count()")).await, "3");
    client.run(&format!("{hint} ANALYZE notes")).await;
    assert_eq!(client.value(&format!("{hint} SELECT reltuples FROM pg_class WHERE relname = 'notes'")).await, "3");
    assert_eq!(setup.counts("pg_stats WHERE tablename = 'notes'").await, ["0", "0", "2"]);

    client.run(&format!("{hint} INSERT INTO settings VALUES ('more')")).await;
    assert_eq!(client.value(&format!("{hint} SELECT count(*) FROM settings")).await, "2");
    assert_eq!(client.code(&format!("{hint} SELECT count(*) FROM settings, notes")).await, "0A000");
}
