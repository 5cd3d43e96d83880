use serde_json::Value;

use super::json;
use crate::support::{Cluster, Config, Postgres, Sql, eventually, shard_of};

const SCHEMA: &str = "CREATE EXTENSION pg_stat_statements;
    CREATE TABLE notes (shard_key varchar, id int, body text, at timestamptz);
    CREATE TABLE tags (shard_key varchar, name text UNIQUE);
    CREATE TABLE settings (name text);
    CREATE FUNCTION note_count() RETURNS bigint LANGUAGE sql AS 'SELECT count(*) FROM notes';
    INSERT INTO notes SELECT 'key' || n % 50, n FROM generate_series(1, 1000) n;
    INSERT INTO notes SELECT 'big', n FROM generate_series(1, 1000) n;
    SELECT pg_stat_statements_reset()";

/// Makes 10 single-shard calls, 4 merged, 3 gathered, 2 distributed writes and 1 that would be refused.
async fn run_workload(cluster: &Cluster, setup: &str) {
    let client = cluster.connect(0).await;
    client.run(setup).await;
    for n in 0..5 {
        client.run(&format!("BEGIN; SELECT body\n\tFROM notes WHERE shard_key = 'key{n}'; COMMIT")).await;
        client.query("UPDATE notes SET body = $2\nWHERE shard_key = $1", &[&"o'b, \"x\"\n", &"private"]).await.unwrap();
    }
    let recent = "SELECT id, extract(year FROM at) FROM notes WHERE at > now() - interval '1 day' ORDER BY id LIMIT 5";
    let others = [
        (4, recent),
        (2, "SELECT count(*) FROM notes a JOIN tags b ON a.body = b.name AND a.body <> 'private'"),
        (2, "DELETE FROM notes WHERE id = -1"),
        (1, "SELECT note_count()"),
        (1, REFUSED),
    ];
    for sql in others.into_iter().flat_map(|(calls, sql)| vec![sql; calls]) {
        client.run(sql).await;
    }
}

fn server(settings: &[&str]) -> Postgres {
    let statistics = ["shared_preload_libraries = pg_stat_statements", "pg_stat_statements.track_utility = off"];
    Postgres::new(&[&statistics, settings].concat())
}

/// The shards of the candidate config do not exist.
async fn advise(cluster: &Cluster, more: &[&str]) -> String {
    let shards: Vec<_> = (0..4).map(|shard| format!("{}_future{shard}", cluster.url(0))).collect();
    Config::new(cluster).shards(&shards).run(&[&["advise", "--source", &cluster.url(0)], more].concat()).await.success()
}

fn calls(report: &Value) -> Vec<u64> {
    report["costs"].as_array().unwrap().iter().map(|cost| cost["calls"].as_u64().unwrap()).collect()
}

const REFUSED: &str = "SELECT ts_stat(body) FROM notes WHERE id <> id";
const CALLS: [u64; 7] = [10, 4, 3, 2, 0, 1, 0];

#[tokio::test]
async fn advise_weighs_pg_stat_statements_and_changes_nothing() {
    let server = server(&[]);
    let cluster = Cluster::on(&[&server]).await;
    run_workload(&cluster, SCHEMA).await;
    let last_write =
        async || server.connect("postgres").await.value("SELECT pg_snapshot_xmax(pg_current_snapshot())").await;
    server.connect("postgres").await.run("ALTER SYSTEM SET autovacuum = off").await;
    server.pg_ctl(&["reload"]);
    let before = last_write().await;

    let text = advise(&cluster, &[]).await;
    for line in
        ["On 4 shards: 20 calls", "public.notes has no condition on its key", "tags_name_key", "public.settings"]
    {
        assert!(text.contains(line), "{line} is missing from:\n{text}");
    }
    let report = json(&advise(&cluster, &["--json"]).await);
    assert_eq!(calls(&report), CALLS, "{text}");
    assert_eq!(report["costs"][0]["share_of_calls"], 0.5);
    assert_eq!([&report["worst"][0]["cost"], &report["worst"][0]["sql"]], ["refused", REFUSED]);

    let mut rows = [0; 4];
    (0..50).for_each(|n| rows[shard_of(format!("key{n}").as_bytes(), 4)] += 20);
    rows[shard_of(b"big", 4)] += 1000;
    assert_eq!(report["colos"][0]["rows"], serde_json::json!(rows));
    assert_eq!(report["colos"][0]["tables"][0]["largest_key_share"], 0.5);
    assert_eq!(json(&advise(&cluster, &["--json", "--shards", "1"]).await)["costs"][0]["share_of_calls"], 1.0);
    assert_eq!(last_write().await, before);
}

#[tokio::test]
async fn advise_reads_the_logs_that_postgres_writes() {
    let server = server(&["logging_collector = on", "log_destination = 'stderr,csvlog'", "log_filename = 'all.log'"]);
    let cluster = Cluster::on(&[&server]).await;
    cluster.connect(0).await.run(SCHEMA).await;
    run_workload(&cluster, "SET log_min_duration_statement = 0").await;
    run_workload(&cluster, "SET log_statement = 'all'; SET log_duration = on").await;
    for name in ["all.log", "all.csv"] {
        let path = server.folder().join("data/log").join(name);
        let is_whole = async || std::fs::read_to_string(&path).unwrap().matches(REFUSED).count() == 2;
        eventually("the log is written", is_whole).await;
        let text = advise(&cluster, &["--json", "--log", path.to_str().unwrap()]).await;
        assert_eq!(calls(&json(&text)), CALLS.map(|calls| 2 * calls), "{name}: {text}");
        assert!(json(&text)["costs"][1]["millis"].as_f64().unwrap() > 0.0);
        assert!(!text.contains("private"), "{text}");
    }
}

#[tokio::test]
async fn advise_says_how_to_get_a_workload() {
    let cluster = Cluster::new(1).await;
    assert!(Config::new(&cluster).run(&["advise"]).await.failure().contains("CREATE EXTENSION pg_stat_statements"));
}
