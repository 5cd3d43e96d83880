//! The admin console.

use tokio::process::Command;

use super::{READER, admin, cluster, read_note, show, until_shown};
use crate::support::frame::{self, tags};
use crate::support::{Config, Router, Sql, Wire, connect, eventually, program, try_connect};

#[tokio::test]
async fn only_admins_get_in_and_they_do_even_when_the_router_is_full() {
    let cluster = cluster().await;
    let router = Router::start(Config::new(&cluster).server("max_clients = 1").append(READER)).await;
    let _only_client = router.connect().await;
    for name in ["shardwire", "pgbouncer"] {
        let error = try_connect(&router.url_as("reader", "hunter2", name)).await.unwrap_err();
        assert_eq!(error.code().unwrap().code(), "42501");
        assert!(connect(&router.url_as("postgres", "secret", name)).await.value("SHOW VERSION").await.contains("0."));
    }
}

#[tokio::test]
async fn a_real_database_may_have_the_consoles_name() {
    let cluster = cluster().await;
    let router = Router::start(Config::new(&cluster).replace("\"app\"", "\"shardwire\"")).await;
    assert_eq!(admin(&router).await.value("SELECT 6 * 7").await, "42");
    let console = connect(&router.url_as("postgres", "secret", "pgbouncer")).await;
    assert_eq!(show(&console, "DATABASES", &["name", "shards"]).await, ["shardwire|2"]);
}

#[tokio::test]
async fn psql_runs_every_view_that_the_help_lists_and_none_has_a_password() {
    let cluster = cluster().await;
    let router = Router::start(Config::new(&cluster).append(READER)).await;
    let mut psql = Command::new(program("psql").unwrap());
    psql.args(["-X", "-v", "ON_ERROR_STOP=1", &router.url_as("postgres", "secret", "pgbouncer")]);
    for command in show(&admin(&router).await, "HELP", &["command"]).await {
        if command.starts_with("SHOW") {
            psql.args(["-c", &command.to_lowercase()]);
        }
    }
    let output = psql.output().await.unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{}", String::from_utf8_lossy(&output.stderr));
    assert!(
        ["cl_waiting", "total_xact_count", "remote_pid", "reader"].iter().all(|word| text.contains(word)),
        "{text}"
    );
    assert!(!text.contains("hunter2") && !text.contains("secret"), "{text}");
}

#[tokio::test]
async fn the_extended_protocol_gets_typed_binary_rows_a_few_at_a_time() {
    let cluster = cluster().await;
    let router = Router::start(Config::new(&cluster)).await;
    let rows = admin(&router).await.query("SHOW SHARD MAP", &[]).await.unwrap();
    let range = |row: &tokio_postgres::Row| ["first_partition", "last_partition", "shard"].map(|name| row.get(name));
    assert_eq!(rows.iter().map(range).collect::<Vec<[i64; 3]>>(), [[0, 2047, 0], [2048, 4095, 1]]);

    let mut wire = Wire::connect(&router.url_as("postgres", "secret", "shardwire")).await;
    let batch = |sql| {
        let (parse, bind) = (frame::parse("", sql, &[]), frame::bind("", "", &[]));
        [parse, bind, frame::describe_portal(""), frame::execute("", 1), frame::execute("", 5), frame::sync()]
    };
    assert_eq!(tags(&wire.exchange(&batch("SHOW SHARDS")).await), "12TDsDCZ");
    assert_eq!(tags(&wire.exchange(&batch("SELECT 1")).await), "EZ");
    assert_eq!(tags(&wire.query("SET extra_float_digits = 3; SHOW VERSION").await), "CTDCZ");
    assert_eq!(tags(&wire.query("SET max_clients = 3").await), "EZ");
    assert_eq!(tags(&wire.query(";").await), "IZ");
}

#[tokio::test]
async fn pools_clients_and_servers_show_who_holds_what_and_who_waits() {
    let cluster = cluster().await;
    let router = Router::start(Config::new(&cluster).database("pool_size = 1")).await;
    let (admin, key) = (admin(&router).await, cluster.key_on(1));
    let holder = connect(&format!("{}?application_name=holder", router.url())).await;
    let waiter = connect(&format!("{}?application_name=waiter", router.url())).await;
    holder.run(&format!("BEGIN; {}", read_note(&key))).await;
    let id = holder.value("SELECT pg_backend_pid(), 'pin'").await.replace("|pin", "");
    let waiting = tokio::spawn(async move { waiter.run(&read_note(&key)).await });

    until_shown(&admin, "POOLS", &["database", "shard", "sv_active", "cl_waiting"], "app|1|1|1").await;
    until_shown(&admin, "CLIENTS", &["application_name", "state", "link"], "waiter|waiting|NULL").await;
    let clients = show(&admin, "CLIENTS", &["id", "state", "query", "link"]).await;
    let holding = format!("{id}|idle in transaction|SELECT pg_backend_pid(), ?|1:");
    let pid = clients.iter().find_map(|row| row.strip_prefix(&holding)).unwrap_or_else(|| panic!("{clients:?}"));
    until_shown(&admin, "SERVERS", &["shard", "state", "remote_pid", "link"], &format!("1|active|{pid}|{id}")).await;
    let as_pgbouncer = connect(&router.url_as("postgres", "secret", "pgbouncer")).await;
    assert_eq!(
        show(&as_pgbouncer, "POOLS", &["database", "user", "sv_active", "cl_waiting"]).await,
        ["app|postgres|1|1"]
    );
    until_shown(&admin, "LISTS", &["list", "items"], "used_clients|4").await;

    admin.run(&format!("KILL_CLIENT {id}")).await;
    waiting.await.unwrap();
    eventually("the holder is closed", async || holder.is_closed()).await;
    assert_eq!(admin.code("KILL_CLIENT 1").await, "42704");
    admin.run("RECONNECT app").await;
    assert_eq!(show(&admin, "SERVERS", &["shard"]).await, [""; 0]);

    let writer = router.connect().await;
    writer.run("BEGIN; INSERT INTO notes VALUES ('a', 'lost')").await;
    admin.run("KILL app").await;
    eventually("the writer is closed", async || writer.is_closed()).await;
    assert_eq!(show(&admin, "DATABASES", &["paused"]).await, ["1"]);
    admin.run("RESUME app").await;
    assert_eq!(router.connect().await.rows(&read_note("a")).await, [""; 0]);
}

#[tokio::test]
async fn stats_count_statements_and_transactions_in_both_protocols() {
    let cluster = cluster().await;
    let router = Router::start(Config::new(&cluster)).await;
    let (admin, client) = (admin(&router).await, router.connect().await);
    for sql in ["BEGIN", &read_note("a"), "COMMIT", "SELECT 1; SELECT 2"] {
        client.run(sql).await;
    }
    client.query("SELECT body FROM notes WHERE shard_key = $1", &[&"a"]).await.unwrap();
    assert_eq!(show(&admin, "STATS", &["database", "total_xact_count", "total_query_count"]).await, ["app|3|6"]);
    // Debian's exporter for PgBouncer fails without these.
    assert_eq!(show(&admin, "STATS", &["total_requests"]).await, ["6"]);
    assert!(show(&admin, "DATABASES", &["database", "reserve_pool"]).await[0].starts_with("app|"));
    assert_eq!(show(&admin, "STATS_TOTALS", &["database", "xact_count", "query_count"]).await, ["app|3|6"]);

    let bytes = async |column| show(&admin, "STATS", &[column]).await[0].parse::<u64>().unwrap();
    client.run(&format!("SELECT repeat('x', 300000) /* {} */", "y".repeat(20_000))).await;
    assert!((20_000..21_000).contains(&bytes("total_received").await));
    assert!((300_000..302_000).contains(&bytes("total_sent").await));
}

#[tokio::test]
async fn a_pause_waits_for_open_transactions_and_holds_new_ones_until_resume() {
    let cluster = cluster().await;
    let router = Router::start(Config::new(&cluster)).await;
    let (pauser, watcher, open) = (admin(&router).await, admin(&router).await, router.connect().await);
    open.run("BEGIN; INSERT INTO notes VALUES ('a', 'first')").await;
    let pause = tokio::spawn(async move { pauser.run("PAUSE app").await });
    until_shown(&watcher, "DATABASES", &["name", "paused"], "app|1").await;
    let url = router.url();
    let held = tokio::spawn(async move { connect(&url).await.value(&read_note("a")).await });
    until_shown(&watcher, "POOLS", &["cl_waiting"], "1").await;
    assert!(!pause.is_finished());

    open.run("UPDATE notes SET body = 'last' WHERE shard_key = 'a'; COMMIT").await;
    pause.await.unwrap();
    assert!(!held.is_finished());
    assert_eq!(watcher.code("RESUME nothing").await, "3D000");
    watcher.run("RESUME").await;
    assert_eq!(held.await.unwrap(), "last");
}

#[tokio::test]
async fn a_pause_that_is_cancelled_leaves_nothing_held() {
    let cluster = cluster().await;
    let router = Router::start(Config::new(&cluster)).await;
    let (watcher, open) = (admin(&router).await, router.connect().await);
    open.run(&format!("BEGIN; {}", read_note("a"))).await;
    let mut pauser = Wire::connect(&router.url_as("postgres", "secret", "shardwire")).await;
    pauser.send(&[frame::query("PAUSE")]).await;
    until_shown(&watcher, "STATE", &["key", "value"], "paused|yes").await;
    pauser.cancel().await;
    assert_eq!(frame::error_code(&pauser.until("Z").await).unwrap(), "57014");
    router.connect().await.run(&read_note("a")).await;
}

#[tokio::test]
async fn the_hottest_key_stands_out_from_many_cold_ones() {
    let cluster = cluster().await;
    let router = Router::start(Config::new(&cluster)).await;
    let (client, hot) = (router.connect().await, cluster.key_on(1));
    let read = client.prepare("SELECT body FROM notes WHERE shard_key = $1").await.unwrap();
    for cold in 0..1000 {
        client.query(&read, &[&hot]).await.unwrap();
        client.run(&read_note(&format!("cold{cold}"))).await;
    }
    let keys = show(&admin(&router).await, "HOT_KEYS", &["database", "colo", "key", "shard", "statements"]).await;
    let estimate = keys[0].strip_prefix(&format!("app|shard_key|{hot}|1|")).unwrap_or_else(|| panic!("{keys:?}"));
    assert!((300..2000).contains(&estimate.parse().unwrap()), "{estimate}");
    assert!(keys[1].contains("cold"));
}

#[tokio::test]
async fn statements_that_fan_out_are_ranked_without_their_values() {
    let cluster = cluster().await;
    let router = Router::start(Config::new(&cluster)).await;
    let client = router.connect().await;
    for list in ["'pin', 'tan'", "'pin', 'tan', 'iban'", "'x', 'y'"] {
        client.run(&format!("SELECT body FROM notes /* pin */ WHERE body IN ({list})")).await;
    }
    client.query("SELECT count(*) FROM notes WHERE body = $1", &[&"pin"]).await.unwrap();
    client.run(&read_note("pin")).await;
    assert_eq!(
        show(&admin(&router).await, "FANOUT", &["calls", "shard_calls", "statement"]).await,
        ["3|6|SELECT body FROM notes WHERE body IN (?, ...)", "1|2|SELECT count(*) FROM notes WHERE body = $1"]
    );
}
