//! `pg_stat_activity` lists the clients of all routers, and signals reach them.

use tokio_postgres::Client;

use super::cluster;
use crate::support::{Config, Router, Sql, connect, eventually, frame};

async fn pid_of(client: &Client) -> String {
    client.value("SELECT pg_backend_pid()").await
}

async fn until_listed(watcher: &Client, columns: &str, pid: &str, row: &str) {
    let sql = format!("SELECT {columns} FROM pg_stat_activity WHERE pid = {pid}");
    eventually(&format!("{sql} gives {row}"), async || watcher.rows(&sql).await == [row]).await;
}

#[tokio::test]
async fn clients_are_listed_and_signalled_across_routers_with_postgress_rights() {
    let cluster = cluster().await;
    let role = format!("{}_user", cluster.name(0));
    cluster.connect(0).await.run(&format!("CREATE ROLE {role} LOGIN")).await;
    let config =
        Config::new(&cluster).append(&format!("[[users]]\nname = 'ada'\npassword = 'x'\nshard_user = '{role}'"));
    let (here, there) = (Router::start(config.clone()).await, Router::start(config).await);
    let (admin, holder) = (here.connect().await, there.connect().await);

    let mut waiter = there.wire().await;
    let key_data = waiter.greeting.iter().find(|frame| frame.tag == b'K').unwrap();
    let waiting = i32::from_be_bytes(key_data.body[..4].try_into().unwrap()).to_string();
    assert_eq!(frame::rows(&waiter.query("SELECT pg_backend_pid()").await), [waiting.as_str()]);
    until_listed(
        &admin,
        "datname, usename, state, xact_start, backend_start < now()",
        &waiting,
        "app|postgres|idle|NULL|t",
    )
    .await;

    let maintainer = connect(&here.url_as("postgres", "secret", "postgres")).await;
    until_listed(&admin, "datname", &pid_of(&maintainer).await, "postgres").await;

    let (holding, insert) = (pid_of(&holder).await, format!("INSERT INTO notes VALUES ('{}')", cluster.key_on(1)));
    holder.run(&format!("SET application_name = 'holder'; BEGIN; SELECT pg_advisory_xact_lock(7); {insert}")).await;
    let own_locks = "SELECT objid FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()";
    assert_eq!(holder.value(own_locks).await, "7");
    waiter.send(&[frame::query(&insert)]).await;
    let columns = "state, wait_event_type, pg_blocking_pids(pid), query";
    until_listed(&admin, columns, &waiting, &format!("active|Lock|{{{holding}}}|{insert}")).await;
    until_listed(&admin, "application_name, state", &holding, "holder|idle in transaction").await;

    let ada = connect(&here.url_as("ada", "x", "app")).await;
    until_listed(&ada, "usename, state, query", &waiting, "postgres|NULL|<insufficient privilege>").await;
    assert_eq!(ada.code(&format!("SELECT pg_cancel_backend({waiting})")).await, "42501");
    let forged = format!(
        "SELECT shardwire.signal('{{\"{holding}\": \"allowed\"}}', {holding}, 'terminate', 0), pg_cancel_backend(-1)"
    );
    ada.run(&forged).await;
    assert_eq!(holder.value(own_locks).await, "7");
    assert_eq!(ada.value("SELECT pg_cancel_backend(-1)").await, "f");
    assert_eq!(ada.code("SELECT pg_cancel_backend(pg_backend_pid())").await, "57014");
    let other_ada = connect(&there.url_as("ada", "x", "app")).await;
    let end_others = "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity
        WHERE usename = current_user AND pid <> pg_backend_pid() AND query = 'SELECT 1'";
    other_ada.run("SELECT 1").await;
    assert_eq!(ada.value(end_others).await, "t");
    assert!(other_ada.try_rows("SELECT").await.is_err());

    let pid: i32 = waiting.parse().unwrap();
    assert!(admin.query_one("SELECT pg_cancel_backend($1)", &[&pid]).await.unwrap().get::<_, bool>(0));
    assert_eq!(frame::error_code(&waiter.until("Z").await).unwrap(), "57014");
    holder.run("SELECT").await;
    admin.run(&format!("SELECT pg_terminate_backend({holding}); {insert}")).await;
    eventually("the holder is closed", async || holder.is_closed()).await;

    // Whoever is connected to a shard directly is listed too.
    let direct = cluster.connect(1).await;
    let listed = (pid_of(&direct).await.parse::<i32>().unwrap() + 10_000_000).to_string();
    until_listed(&admin, "datname, query", &listed, "app|SELECT pg_backend_pid()").await;
    assert_eq!(admin.value(&format!("SELECT pg_terminate_backend({listed}, 60000)")).await, "t");
    assert!(direct.try_rows("SELECT").await.is_err());

    assert_eq!(frame::error_code(&waiter.query("ALTER ROLE nobody PASSWORD 'hunter2'").await).unwrap(), "42704");
    until_listed(&admin, "query", &waiting, "ALTER ROLE nobody PASSWORD ?").await;
    let ended = waiter.query("SELECT pg_terminate_backend(pg_backend_pid())").await;
    assert_eq!((frame::error_code(&ended).unwrap().as_str(), waiter.receive().await), ("57P01", None));
}
