//! `check`, `locate` and `verify`.

use super::{assert_says, with_notes};
use crate::support::{Cluster, Config, Router, Sql, free_port, shard_of, shardwire};

#[tokio::test]
async fn check_and_locate_change_nothing() {
    let cluster = with_notes(Cluster::new(3).await).await;
    let config = Config::new(&cluster);
    let report = config.run(&["check"]).await.success();
    assert_says(&report, "tables 1, hash siphash, partitions by shard [1366, 1365, 1365]");
    assert_says(&config.run(&["locate", &cluster.key_on(2)]).await.success(), "of 4096 -> shard 2 (");
    assert_eq!(cluster.on_each("SELECT to_regnamespace('shardwire')").await.concat(), ["NULL"; 3]);
}

#[tokio::test]
async fn check_names_a_shard_that_is_down_without_its_password() {
    let cluster = Cluster::new(1).await;
    let nowhere = format!("postgres://app:hunter2@127.0.0.1:{}/app", free_port().unwrap());
    let output = Config::new(&cluster).shards(&[cluster.url(0), nowhere]).run(&["check"]).await.failure();
    assert_says(&output, "cannot connect to shard 1 (127.0.0.1:");
    assert!(!output.contains("hunter2"), "{output}");
}

#[tokio::test]
async fn check_holds_the_declared_key_type_against_the_tables() {
    let cluster = with_notes(Cluster::new(2).await).await;
    let config = Config::new(&cluster).append("data_type = 'bigint'");
    for command in ["check", "serve"] {
        assert_says(&config.run(&[command]).await.failure(), "notes");
    }
}

#[tokio::test]
async fn a_colo_with_fewer_partitions_than_shards_gets_a_warning() {
    let cluster = Cluster::new(3).await;
    let config = Config::new(&cluster).append("[[colos]]\ndatabase = 'app'\nname = 'shard_key'\npartitions = 2");
    let finished = config.run(&["check"]).await;
    assert_says(&finished.stderr, "stay idle");
    assert_says(&finished.success(), "[1, 1, 0]");
}

#[tokio::test]
async fn a_wrong_config_fails_every_command_with_its_file_and_line() {
    let config = Config::from_text("[server]\nlisten = '{listen}'\npool = 5");
    for command in [&["serve"][..], &["check"], &["verify"], &["locate", "key"]] {
        assert_says(&config.run(command).await.failure(), ".toml:3: unknown setting `pool`");
    }
    assert_says(&shardwire(&["serve", "--config", "missing.toml"]).await.failure(), "missing.toml: cannot read");
}

#[tokio::test]
async fn locate_reads_a_key_in_its_columns_type_and_does_not_guess() {
    let cluster = Cluster::new(3).await;
    let config = Config::new(&cluster);
    assert_says(&config.run(&["locate", "07"]).await.failure(), "may be text or integer");
    let as_text = config.run(&["locate", "--offline", "--type", "text", "07"]).await.success();
    assert_says(&as_text, &format!("-> shard {} (", shard_of(b"07", 3)));

    cluster.on_each("CREATE TABLE counters (shard_key smallint NOT NULL)").await;
    let located = config.run(&["locate", "--table", "counters", "-07"]).await.success();
    assert!(located.starts_with("-7 in colo \"shard_key\""), "{located}");
    assert_says(&located, &format!("-> shard {} (", shard_of(&(-7i64).to_le_bytes(), 3)));
    assert_says(&config.run(&["locate", "seven"]).await.failure(), "not a value of the shard key's type");
}

#[tokio::test]
async fn verify_names_each_thing_that_is_wrong() {
    let cluster = with_notes(Cluster::new(2).await).await;
    cluster.on_each("CREATE TABLE plans AS SELECT 1 AS price; CREATE TABLE settings (name text)").await;
    cluster.on_each("CREATE VIEW rate AS SELECT 1 AS percent; CREATE FUNCTION fee() RETURNS int RETURN 1").await;
    let router = Router::start(Config::new(&cluster).database("reference_tables = ['plans']")).await;
    assert_says(&router.config().run(&["verify"]).await.success(), "\"public.notes\", 2 rows read: ok");

    let damage = format!(
        "INSERT INTO notes SELECT '{}' FROM generate_series(1, 3); UPDATE plans SET price = 2;
         INSERT INTO settings VALUES ('stray'); CREATE INDEX extra ON notes (body); ALTER TABLE settings ADD value int;
         CREATE OR REPLACE VIEW rate AS SELECT 2 AS percent; ALTER TABLE notes ENABLE ROW LEVEL SECURITY;
         CREATE OR REPLACE FUNCTION fee() RETURNS int RETURN 2; CREATE RULE keep AS ON DELETE TO notes DO INSTEAD NOTHING",
        cluster.key_on(0)
    );
    cluster.connect(1).await.run(&damage).await;
    let output = router.config().run(&["verify"]).await.failure();
    for expected in [
        "\"public.notes\" has 3 misplaced rows on shard 1",
        "reference table \"public.plans\" on shard 1",
        "\"public.settings\" is unsharded, but has rows on shard 1",
        "index public.extra is on shard 1",
        "table public.settings differs",
        "query of view public.rate differs",
        "row security of public.notes is on shard 1",
        "query of function public.fee() differs",
        "rule keep on public.notes is on shard 1",
        "found 9 problems",
    ] {
        assert_says(&output, expected);
    }
}

#[tokio::test]
async fn completions_cover_the_commands_and_their_options() {
    let script = shardwire(&["completions", "bash"]).await.success();
    assert!(script.contains("locate") && script.contains("--colo"), "{script}");
}

#[tokio::test]
async fn shards_that_are_not_utf8_are_named_and_refused() {
    let latin = Cluster::with_options(2, "ENCODING LATIN1 LOCALE 'C'").await;
    let reason = "its database has encoding LATIN1, and shardwire needs UTF8";
    assert_says(&Config::new(&latin).run(&["serve"]).await.failure(), reason);
    let report = Config::new(&latin).run(&["check"]).await.failure();
    assert_eq!(report.matches(reason).count(), 2, "{report}");

    let cluster = Cluster::new(1).await;
    let mut router = Router::start(Config::new(&cluster)).await;
    let added = format!("[[databases]]\nname = 'latin'\nshards = {:?}", latin.urls());
    for config in [Config::new(&cluster).append(&added), Config::new(&latin)] {
        router.reconfigure(config);
        let console = crate::support::connect(&router.url_as("postgres", "secret", "shardwire")).await;
        assert_says(console.error("RELOAD").await.message(), reason);
    }
    let output = Config::new(&cluster).run(&["reshard", "--yes", "--to", &latin.url(0)]).await.failure();
    assert_says(&output, reason);
}
