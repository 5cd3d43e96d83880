//! Postgres's own roles, which log in with no entry in the config.

use tokio_postgres::Client;

use super::challenge;
use crate::support::{Cluster, Config, Postgres, Router, Sql, connect, eventually, try_connect};

/// The SQLSTATE and the message of a login that must fail.
async fn refusal(router: &Router, user: &str, password: &str, database: &str) -> String {
    let error = try_connect(&router.url_as(user, password, database)).await.expect_err("the login should fail");
    let told = error.as_db_error().unwrap();
    format!("{} {}", told.code().code(), told.message())
}

async fn as_ada(router: &Router, password: &str) -> Client {
    connect(&router.url_as("ada", password, "app")).await
}

#[tokio::test]
async fn roles_log_in_with_their_own_passwords_and_changes_reach_every_router() {
    let servers = [(); 2].map(|()| {
        let server = Postgres::stopped(&["log_statement = ddl"]);
        server.write_file(
            "pg_hba.conf",
            "host all postgres all trust\nhost all old all md5\nhost all all all scram-sha-256\n",
        );
        server.start();
        server
    });
    let cluster = Cluster::on(&[&servers[0], &servers[1]]).await;
    let config =
        Config::new(&cluster).server("log_level = 'debug'\nslow_statement_ms = 1").database("postgres_roles = true");
    let (one, other) = (Router::start(config.clone()).await, Router::start(config.clone()).await);
    let admin = one.connect().await;
    admin.run("CREATE ROLE ada LOGIN PASSWORD 'hunter1'").await;
    admin.run("CREATE ROLE no_password LOGIN").await;
    admin.run("CREATE TABLE notes (shard_key varchar, author name DEFAULT session_user); CREATE TABLE hidden ()").await;
    admin.run("GRANT SELECT, INSERT ON notes TO ada").await;

    let ada = as_ada(&other, "hunter1").await;
    let insert = format!("INSERT INTO notes VALUES ('{}'), ('{}')", cluster.key_on(0), cluster.key_on(1));
    ada.run(&insert).await;
    assert_eq!(cluster.on_each("SELECT author FROM notes").await, [["ada"], ["ada"]]);
    ada.run("RESET SESSION AUTHORIZATION; RESET ROLE").await;
    assert_eq!(ada.code("TABLE hidden").await, "42501");
    assert_eq!(ada.code("SET ROLE postgres").await, "42501");

    let wrong = |user: &str| format!("28P01 password authentication failed for user \"{user}\"");
    for user in ["ada", "no_password", "stranger", "it's"] {
        assert_eq!(refusal(&other, user, "wrong", "app").await, wrong(user));
        assert_eq!(challenge(&one, user).await, challenge(&other, user).await);
    }
    assert!(refusal(&other, "ada", "hunter1", "shardwire").await.starts_with("3D000"));

    admin.run("ALTER ROLE ada PASSWORD 'hunter2'").await;
    assert_eq!(refusal(&other, "ada", "hunter1", "app").await, wrong("ada"));
    ada.run(&insert).await;
    as_ada(&other, "hunter2").await;
    for (change, undo, expected) in [
        ("ALTER ROLE ada NOLOGIN", "ALTER ROLE ada LOGIN", "28000 role \"ada\" is not permitted to log in".to_owned()),
        ("ALTER ROLE ada VALID UNTIL '2001-01-01'", "ALTER ROLE ada VALID UNTIL 'infinity'", wrong("ada")),
        (
            "REVOKE CONNECT ON DATABASE app FROM PUBLIC",
            "GRANT CONNECT ON DATABASE app TO PUBLIC",
            "42501 permission denied for database \"app\"".to_owned(),
        ),
    ] {
        admin.run(change).await;
        assert_eq!(refusal(&other, "ada", "hunter2", "app").await, expected);
        admin.run(undo).await;
    }

    admin.run("ALTER ROLE ada SET shardwire.multi_shard = refuse").await;
    assert_eq!(as_ada(&other, "hunter2").await.code("TABLE notes").await, "0A000");
    admin.run("ALTER ROLE ada RESET shardwire.multi_shard").await;
    admin.run("ALTER ROLE ada SET work_mem = '7MB'").await;
    let work_mem = "SELECT DISTINCT current_setting('work_mem') FROM notes";
    eventually("the other router has the new default", async || {
        as_ada(&other, "hunter2").await.rows(work_mem).await == ["7MB"]
    })
    .await;
    // The client from before the change of password gets new connections, with the keys of those who came after it.
    ada.run(&insert).await;

    // A new role of the same name gets none of the old one's connections.
    admin.run("ALTER ROLE ada RENAME TO former; CREATE ROLE ada LOGIN PASSWORD 'hunter3'").await;
    assert_eq!(as_ada(&other, "hunter3").await.code("TABLE notes").await, "42501");
    for log in [one.log(), other.log(), servers[0].log(), servers[1].log()] {
        assert!(!log.contains("hunter"), "{log}");
    }

    // A password from before SCRAM, which only the servers' `md5` method accepts.
    cluster.on_each("SET password_encryption = md5; CREATE ROLE old LOGIN PASSWORD 'x' IN ROLE former").await;
    assert_eq!(connect(&one.url_as("old", "x", "app")).await.value("SELECT count(*) FROM notes").await, "6");
    assert_eq!(refusal(&one, "old", "wrong", "app").await, wrong("old"));
    cluster.on_each("SET password_encryption = md5; CREATE ROLE older LOGIN PASSWORD 'x'").await;
    assert!(refusal(&one, "older", "x", "app").await.contains("give it md5 in pg_hba.conf"));

    // Each server picks its own salt.
    cluster.on_each("CREATE ROLE bob LOGIN PASSWORD 'x'; GRANT SELECT ON notes TO bob").await;
    assert!(config.run(&["check"]).await.success().contains("role \"bob\" is stored differently on shards {1}"));
    let outcome = async { try_connect(&one.url_as("bob", "x", "app")).await?.try_rows("TABLE notes").await };
    let error = outcome.await.unwrap_err();
    assert!(error.as_db_error().unwrap().hint().unwrap().contains("set it again through the router"), "{error:?}");

    servers[0].stop();
    let on_second = format!("SELECT count(*) FROM notes WHERE shard_key = '{}'", cluster.key_on(1));
    assert_eq!(connect(&other.url_as("former", "hunter2", "app")).await.value(&on_second).await, "3");
}

#[tokio::test]
async fn roles_cannot_log_in_to_a_database_that_has_not_asked_for_it() {
    let cluster = Cluster::new(1).await;
    let role = format!("{}_user", cluster.name(0));
    cluster.on_each(&format!("CREATE ROLE {role} LOGIN PASSWORD 'x'")).await;
    let open = format!("[[databases]]\nname = 'open'\nshards = {:?}\npostgres_roles = true", cluster.urls());
    let router = Router::start(Config::new(&cluster).append(&open)).await;
    assert_eq!(connect(&router.url_as(&role, "x", "open")).await.value("SELECT session_user").await, role);
    assert!(refusal(&router, &role, "x", "app").await.starts_with("28P01"));
}
