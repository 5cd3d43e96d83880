//! Sizes, estimates and statistics cover all shards, and the database has the name that its clients use.

use tokio::process::Command;

use crate::support::{Cluster, Config, Router, Sql, connect, eventually, program};

const SCHEMA: &str = "CREATE EXTENSION pg_stat_statements;
    CREATE TABLE notes (shard_key varchar PRIMARY KEY, body text);
    CREATE TABLE plans (id int PRIMARY KEY);
    INSERT INTO plans VALUES (1), (2);
    INSERT INTO notes SELECT 'key' || n, repeat('x', 100) FROM generate_series(1, 900) n";

async fn psql(url: &str, command: &str) -> String {
    let output = Command::new(program("psql").unwrap()).args(["-XAt", url, "-c", command]).output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[tokio::test]
async fn sizes_and_statistics_cover_all_shards_under_the_clients_name_for_the_database() {
    let cluster = Cluster::new(3).await;
    let router = Router::start(Config::new(&cluster).database("reference_tables = ['plans']")).await;
    let client = router.connect().await;
    client.run(SCHEMA).await;
    client.run("VACUUM ANALYZE notes, plans").await;
    let sum = async |value: &str| {
        let each = cluster.on_each(&format!("SELECT {value}")).await;
        each.iter().map(|rows| rows[0].parse::<i64>().unwrap()).sum::<i64>().to_string()
    };

    for size in [
        "pg_relation_size('notes')",
        "pg_relation_size('notes_pkey', 'main')",
        "pg_table_size('public.notes'::regclass)",
        "pg_indexes_size(oid) FROM pg_class WHERE relname = 'notes'",
        "pg_total_relation_size(reltoastrelid) FROM pg_class WHERE relname = 'notes'",
        "relpages FROM pg_class c WHERE relname = 'notes'",
    ] {
        assert_eq!(client.value(&format!("SELECT {size}")).await, sum(size).await, "{size}");
    }
    let total = client.query_one("SELECT pg_total_relation_size($1::text)", &[&"notes"]).await.unwrap();
    assert_eq!(total.get::<_, i64>(0).to_string(), sum("pg_total_relation_size('notes')").await);
    let listed =
        "SELECT tablename, pg_relation_size(tablename::text) > 8192 FROM pg_tables WHERE schemaname !~ '^pg_|^inf'";
    assert_eq!(client.rows(&format!("{listed} ORDER BY 1")).await, ["notes|t", "plans|f"]);
    let pretty = client.value(&format!("SELECT pg_size_pretty({}::int8)", sum("pg_table_size('notes')").await)).await;
    assert!(psql(&router.url(), "\\dt+ notes").await.contains(&format!("|{pretty}|")));
    let estimates =
        "SELECT reltuples FROM pg_class WHERE relname IN ('notes', 'plans') GROUP BY pg_class.oid ORDER BY relname";
    assert_eq!(client.rows(estimates).await, ["900", "2"]);
    assert_eq!(
        client.value("SELECT DISTINCT pg_relation_size('notes') FROM notes").await,
        sum("pg_relation_size('notes')").await
    );

    for shard in 0..3 {
        client.run(&format!("UPDATE notes SET body = 'new' WHERE shard_key = '{}'", cluster.key_on(shard))).await;
    }
    let calls =
        "SELECT calls, userid::regrole::text = current_user, mean_exec_time BETWEEN min_exec_time AND max_exec_time
        FROM pg_stat_statements JOIN pg_database d ON d.oid = dbid
        WHERE datname = current_database() AND query LIKE 'UPDATE notes%'";
    assert_eq!(client.value(calls).await, "3|t|t");
    // A connection reports its counts at the latest when it ends.
    connect(&router.url_as("postgres", "secret", "shardwire")).await.run("RECONNECT").await;
    let inserted = "SELECT relid::regclass, n_tup_ins, last_vacuum < now() FROM pg_stat_user_tables ORDER BY relname";
    eventually("the counts are in", async || client.rows(inserted).await == ["notes|900|t", "plans|2|t"]).await;

    let names =
        "SELECT current_database(), current_catalog, has_database_privilege('app', 'CONNECT'), datname, table_catalog
        FROM pg_database, information_schema.tables WHERE datname = current_database() AND table_name = 'notes'";
    assert_eq!(client.value(names).await, "app|app|t|app|app");
    let columns = "SELECT count(*) FROM information_schema.columns WHERE table_catalog = $1 AND table_name = 'notes'";
    assert_eq!(client.query_one(columns, &[&"app"]).await.unwrap().get::<_, i64>(0), 2);
    assert_eq!(
        connect(&router.url_as("postgres", "secret", "postgres")).await.value("SELECT current_database()").await,
        "postgres"
    );
    let at_home = cluster.connect(0).await.value("SELECT pg_database_size(current_database())").await;
    assert_eq!(client.value(&format!("SELECT pg_database_size(current_database()) > 2 * {at_home}")).await, "t");
    let databases = psql(&router.url(), "\\l+").await;
    assert!(databases.starts_with("app|postgres|") && databases.contains(" MB|"), "{databases}");
}
