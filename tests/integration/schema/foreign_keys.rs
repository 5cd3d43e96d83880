//! Foreign keys across shards through schema changes, with and without a superuser in the shards' URLs.

use tokio_postgres::Client;

use crate::support::{Cluster, Config, Postgres, Router, Sql, connect, program};

const SCRIPT: &str = include_str!("foreign_keys.sql");

async fn outcome(client: &Client, sql: &str) -> Result<Vec<String>, String> {
    let mut rows = client.try_rows(sql).await.map_err(|error| error.code().unwrap().code().to_owned())?;
    rows.sort();
    Ok(rows)
}

async fn dump(url: &str) -> Vec<String> {
    let output = tokio::process::Command::new(program("pg_dump").unwrap()).args(["-s", url]).output().await.unwrap();
    assert!(output.status.success(), "{output:?}");
    let text = String::from_utf8(output.stdout).unwrap();
    text.lines().filter(|line| !line.starts_with('\\')).map(String::from).collect()
}

/// Returns the router, and the URLs of the database that gave the expected answers and of the empty `spares`.
async fn run_script(server: &Postgres, role: &str, attributes: &str, spares: &[&str]) -> (Router, Vec<String>) {
    let admin = server.connect("postgres").await;
    admin
        .run(&format!(
            "CREATE ROLE {role} LOGIN {attributes}; GRANT SET ON PARAMETER session_replication_role TO {role}"
        ))
        .await;
    let mut urls = Vec::new();
    for name in ["s0", "s1", "plain"].into_iter().chain(spares.iter().copied()) {
        admin.run(&format!("CREATE DATABASE {name} OWNER {role}")).await;
        urls.push(server.url(name).replace("postgres@", &format!("{role}@")));
    }
    let router = Router::start(Config::new(&Cluster::on(&[]).await).shards(&urls[..2])).await;
    let (client, plain) = (router.connect().await, connect(&urls[2]).await);
    let is_limited = attributes != "SUPERUSER" && plain.value("SHOW server_version_num").await.as_str() < "18";
    for sql in SCRIPT.split_inclusive(";\n") {
        if is_limited && sql.starts_with("ALTER TABLE visits ADD") {
            assert!(client.error(sql).await.message().contains("needs Postgres 18"));
            break;
        }
        assert_eq!(outcome(&client, sql).await, outcome(&plain, sql).await, "{sql}");
    }
    assert_eq!(dump(&router.url()).await, dump(&urls[2]).await);
    router.config().run(&["verify"]).await.success();
    (router, urls.split_off(2))
}

#[tokio::test]
async fn a_superusers_keys_follow_schema_changes_and_notice_an_old_snapshot() {
    let server = Postgres::new(&[]);
    let (router, _) = run_script(&server, "root", "SUPERUSER", &[]).await;
    let (migrator, writer) = (router.connect().await, router.connect().await);
    migrator.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM refunds").await;
    writer.run("UPDATE refunds SET payment = 5").await;
    assert_eq!(migrator.code("CREATE UNIQUE INDEX ON refunds (payment)").await, "40001");
}

#[tokio::test]
async fn a_plain_roles_keys_follow_schema_changes_and_reshards() {
    let server = Postgres::new(&[]);
    let (router, urls) = run_script(&server, "app", "REPLICATION", &["new0", "new1", "single"]).await;
    let (pg_dump, expected) = (program("pg_dump").unwrap(), dump(&urls[0]).await);
    for targets in [&urls[1..3], &urls[3..]] {
        let mut arguments = vec!["reshard", "--yes", "--max-pause-ms", "10000", "--pg-dump", pg_dump.to_str().unwrap()];
        arguments.extend(targets.iter().flat_map(|url| ["--to", url]));
        router.config().run(&arguments).await.success();
        assert_eq!(router.connect().await.code("INSERT INTO refunds VALUES ('r1', 3)").await, "23503");
        assert_eq!(dump(&router.url()).await, expected);
    }
    // A single shard has Postgres's own keys again.
    assert_eq!(connect(&urls[3]).await.code("INSERT INTO refunds VALUES ('r1', 3)").await, "23503");
}
