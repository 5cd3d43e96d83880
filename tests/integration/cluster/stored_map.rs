//! The stored map is the truth: no config makes a router look for a key on the wrong shard.

use super::{NOTES, assert_finds_every_note, assert_says, note_on, with_notes};
use crate::support::{Cluster, Config, Router, Sql, eventually};

const BY_BODY: &str = "[[sharded_tables]]\ndatabase = 'app'\nname = 'notes'\ncolumn = 'body'";
const BY_ORG: &str = "[[sharded_tables]]\ndatabase = 'app'\ncolumn = 'org_id'";

#[tokio::test]
async fn a_changed_list_of_shards_stops_the_router() {
    let (cluster, spare) = (with_notes(Cluster::new(3).await).await, Cluster::new(2).await);
    let config = Config::new(&cluster);
    drop(Router::start(config.clone()).await);
    drop(Router::start(config.clone().shards(&[spare.url(1)])).await);

    let [a, b, c, blank, foreign] = [cluster.url(0), cluster.url(1), cluster.url(2), spare.url(0), spare.url(1)];
    let cases = [
        (vec![&b, &a, &c], "is shard 1, but the config lists it at position 0"),
        (vec![&a, &c, &b], "is shard 2, but the config lists it at position 1"),
        (vec![&a, &b], "lists 2 shards, but the rows are on 3"),
        (vec![&a, &b, &c, &blank], "lists 4 shards, but the rows are on 3"),
        (vec![&a, &blank, &c], "has never been a shard"),
        (vec![&blank, &b, &c], "is already shard 1 of a cluster"),
        (vec![&a, &foreign, &c], "belongs to another cluster"),
    ];
    for (urls, expected) in cases {
        let changed = config.clone().shards(&urls.into_iter().cloned().collect::<Vec<_>>());
        for command in ["serve", "check"] {
            let output = changed.run(&[command]).await.failure();
            assert_says(&output, expected);
            assert_says(&output, "shardwire reshard");
        }
    }
    assert_eq!(spare.connect(0).await.value("SELECT to_regnamespace('shardwire')").await, "NULL");
    assert_finds_every_note(&Router::start(config).await.connect().await, &cluster).await;
}

#[tokio::test]
async fn a_database_swapped_in_under_a_running_router_is_not_used() {
    let cluster = with_notes(Cluster::new(3).await).await;
    let router = Router::start(Config::new(&cluster)).await;
    let client = router.connect().await;
    let disguise = "UPDATE shardwire.identity SET token = 'another';
        SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity
        WHERE datname = current_database() AND pid <> pg_backend_pid()";
    cluster.connect(1).await.run(disguise).await;
    assert_says(client.error(&note_on(&cluster, 1)).await.message(), "is not that shard");
    assert_eq!(client.value(&note_on(&cluster, 2)).await, "2");
}

#[tokio::test]
async fn one_database_under_two_names_is_not_two_shards() {
    let cluster = Cluster::new(2).await;
    let alias = cluster.url(0).replacen("@127.0.0.1", "@localhost", 1);
    let config = Config::new(&cluster);
    let output = config.clone().shards(&[cluster.url(0), alias]).run(&["serve"]).await.failure();
    assert!(output.contains("same database as shard 0") || output.contains("listed twice"), "{output}");
    Router::start(config).await;
}

#[tokio::test]
async fn rules_that_would_move_rows_stop_the_router() {
    let cluster = with_notes(Cluster::new(3).await).await;
    let config = Config::new(&cluster);
    drop(Router::start(config.clone()).await);
    let colo =
        |lines: &str| config.clone().append(&format!("[[colos]]\ndatabase = 'app'\nname = 'shard_key'\n{lines}"));
    let changes = [
        config.clone().append(BY_BODY),
        config.clone().replace("column = \"shard_key\"", "column = 'other'"),
        config.clone().database("reference_tables = ['notes']"),
        colo("partitions = 1"),
        colo("shards = [0, 1]"),
        colo("hash = 'postgres'"),
    ];
    for changed in changes {
        assert_says(&changed.run(&["serve"]).await.failure(), "would place the rows of \"public.notes\" elsewhere");
    }
    assert_finds_every_note(&Router::start(config).await.connect().await, &cluster).await;
}

#[tokio::test]
async fn a_rule_for_empty_tables_is_adopted_by_every_router() {
    let cluster = with_notes(Cluster::new(2).await).await;
    cluster.on_each("CREATE TABLE seats (org_id text NOT NULL)").await;
    let first = Router::start(Config::new(&cluster)).await;
    let client = first.connect().await;
    let changed = first.config().append(BY_ORG);
    assert_says(&changed.run(&["check"]).await.success(), "the next start will store the new rules");
    let _second = Router::start(changed).await;

    let key = cluster.key_on(1);
    client.run(&format!("INSERT INTO seats VALUES ('{key}')")).await;
    assert_eq!(cluster.on_each("SELECT org_id FROM seats").await, [vec![], vec![key]]);
    assert_finds_every_note(&client, &cluster).await;
    assert_says(
        &first.config().run(&["serve"]).await.failure(),
        "\"public.seats\" is unsharded, but has rows on shard 1",
    );
}

#[tokio::test]
async fn rows_on_the_wrong_shard_prevent_the_first_start() {
    let cluster = with_notes(Cluster::new(2).await).await;
    let key = cluster.key_on(1);
    cluster.connect(0).await.run(&format!("INSERT INTO notes VALUES ('{key}', 'stray')")).await;
    let output = Config::new(&cluster).run(&["serve"]).await.failure();
    assert_says(&output, &format!("shard_key = \"{key}\", which belongs on shard 1"));
    assert_eq!(cluster.on_each("SELECT to_regnamespace('shardwire')").await, [["NULL"], ["NULL"]]);
}

#[tokio::test]
async fn shards_with_different_tables_or_encodings_prevent_the_first_start() {
    let (cluster, latin) = (Cluster::new(2).await, Cluster::with_options(1, "ENCODING LATIN1 LOCALE 'C'").await);
    cluster.connect(0).await.run(NOTES).await;
    let config = Config::new(&cluster);
    assert_says(&config.run(&["serve"]).await.failure(), "table public.notes is on shard 0");
    assert_says(&config.shards(&[cluster.url(1), latin.url(0)]).run(&["serve"]).await.failure(), "encoding LATIN1");
}

#[cfg(feature = "fail-points")]
#[tokio::test]
async fn a_first_start_that_crashes_can_be_repeated() {
    let cluster = with_notes(Cluster::new(3).await).await;
    let config = Config::new(&cluster);
    for step in ["claimed_0", "claimed_1", "before_ready", "claimed_0"] {
        let crashing = config.clone().env("SHARDWIRE_FAIL_POINTS", &format!("first_start.{step}=exit"));
        assert_eq!(crashing.run(&["serve"]).await.code, Some(137), "{step}");
    }
    assert_finds_every_note(&Router::start(config).await.connect().await, &cluster).await;
}

#[tokio::test]
async fn routers_that_start_together_agree_on_one_map() {
    let cluster = with_notes(Cluster::new(3).await).await;
    let routers = futures_util::future::join_all((0..4).map(|_| Router::start(Config::new(&cluster)))).await;
    for router in &routers {
        assert_finds_every_note(&router.connect().await, &cluster).await;
    }
    assert_eq!(routers.iter().filter(|router| router.log().contains("stored a new shard map")).count(), 1);
}

#[tokio::test]
async fn a_later_format_is_not_misread() {
    let cluster = Cluster::new(1).await;
    drop(Router::start(Config::new(&cluster)).await);
    cluster.on_each("UPDATE shardwire.identity SET format = 99").await;
    assert_says(&Config::new(&cluster).run(&["serve"]).await.failure(), "has format 99");
}

#[tokio::test]
async fn a_schema_change_made_on_the_shards_is_noticed() {
    let cluster = Cluster::new(2).await;
    cluster.on_each("CREATE TABLE notes (body text)").await;
    let router = Router::start(Config::new(&cluster)).await;
    let client = router.connect().await;
    client.run("SELECT body FROM notes").await;
    cluster.on_each("ALTER TABLE notes ADD shard_key varchar").await;
    cluster.connect(1).await.run(&format!("INSERT INTO notes VALUES ('1', '{}')", cluster.key_on(1))).await;
    eventually("the table counts as sharded", async || client.rows(&note_on(&cluster, 1)).await == ["1"]).await;
}

#[tokio::test]
async fn a_postgres_colo_adopts_rows_placed_by_hash_partitioning() {
    let cluster = Cluster::new(3).await;
    let keys = [
        ("bigint", "(n - 200)::bigint * (1 + n % 2 * 98765432101234)"),
        ("integer", "n - 200"),
        ("varchar", "left('é' || repeat(md5(n::text), 2), n % 50)"),
        ("uuid", "md5(n::text)::uuid"),
    ];
    let mut config = Config::new(&cluster);
    for (kind, key) in keys {
        let table = format!("by_{kind}");
        config = config.append(&format!(
            "[[sharded_tables]]\ndatabase = 'app'\ncolo = '{kind}'\nname = '{table}'\ncolumn = 'id'
             [[colos]]\ndatabase = 'app'\nname = '{kind}'\nhash = 'postgres'"
        ));
        for shard in 0..3 {
            let load = format!(
                "CREATE TEMPORARY TABLE model (id {kind}) PARTITION BY HASH (id);
                 CREATE TABLE {table} AS SELECT id FROM (SELECT ({key})::{kind} FROM generate_series(1, 400) n) k (id)
                 WHERE satisfies_hash_partition('model'::regclass, 3, {shard}, id)"
            );
            cluster.connect(shard).await.run(&load).await;
        }
    }
    let router = Router::start(config).await;
    let report = router.config().run(&["verify"]).await.success();
    let client = router.connect().await;
    for (kind, _) in keys {
        assert_says(&report, &format!("\"public.by_{kind}\", 400 rows read: ok"));
        for id in cluster.on_each(&format!("SELECT id FROM by_{kind} LIMIT 3")).await.concat() {
            assert_eq!(client.value(&format!("SELECT id FROM by_{kind} WHERE id = '{id}' LIMIT 1")).await, id);
        }
    }
}
