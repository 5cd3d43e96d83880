use super::Setup;
use crate::support::{Sql, Wire, eventually, frame, try_connect};

const STARTUP: &[u8] = b"\0\0\0\x24\0\x03\0\0user\0postgres\0database\0app\0\0";

#[tokio::test]
async fn clients_that_never_finish_logging_in_are_closed() {
    let setup = Setup::new(|config| config.server("login_timeout_ms = 3000\nmax_logins = 30")).await;
    let mut wires = Vec::new();
    for said in [0, 10, STARTUP.len()].into_iter().cycle().take(60) {
        let mut wire = Wire::open("127.0.0.1", setup.router.port()).await;
        wire.send_bytes(&STARTUP[..said]).await;
        wires.push(wire);
    }
    setup.assert_unharmed("unfinished logins").await;
    for mut wire in wires {
        assert!(!frame::tags(&wire.until("Z").await).contains('Z'));
    }
    assert_eq!(setup.router.connect().await.value("SELECT 1").await, "1");
}

#[tokio::test]
async fn a_client_beyond_max_clients_is_turned_away_until_another_leaves() {
    let setup = Setup::new(|config| config.server("max_clients = 2")).await;
    let second = setup.router.connect().await;
    let error = try_connect(&setup.router.url()).await.unwrap_err();
    assert_eq!(error.code().map(|code| code.code()), Some("53300"), "{error:?}");
    drop(second);
    eventually("the place is free", async || try_connect(&setup.router.url()).await.is_ok()).await;
}

#[tokio::test]
async fn a_client_keeps_at_most_max_prepared_statements() {
    let setup = Setup::new(|config| config.server("max_prepared_statements = 3")).await;
    let client = setup.router.connect().await;
    client.run("PREPARE a AS SELECT 1; PREPARE b AS SELECT 2; PREPARE c AS SELECT 3").await;
    assert_eq!(client.code("PREPARE d AS SELECT 4").await, "54000");
    assert_eq!(client.prepare("SELECT 4").await.unwrap_err().code().unwrap().code(), "54000");
    assert_eq!(client.value("DEALLOCATE a; PREPARE d AS SELECT 4; EXECUTE d").await, "4");
}

#[tokio::test]
async fn a_client_that_idles_in_a_transaction_is_closed_and_rolled_back() {
    let setup = Setup::new(|config| config.server("idle_in_transaction_timeout_ms = 500")).await;
    let mut wire = setup.router.wire().await;
    wire.query(&format!("BEGIN; DELETE FROM notes WHERE shard_key = '{}'", setup.cluster.key_on(0))).await;
    assert_eq!(frame::error_code(&wire.until("").await).unwrap(), "25P03");
    setup.bystander.run("UPDATE notes SET id = id").await;
    setup.assert_unharmed("an idle transaction").await;
}

#[tokio::test]
async fn a_wait_for_the_pool_ends_in_an_error() {
    let setup = Setup::new(|config| config.server("pool_timeout_ms = 2000").database("pool_size = 1")).await;
    let (holder, waiter) = (setup.router.connect().await, setup.router.connect().await);
    let count = |shard| format!("SELECT count(*) FROM notes WHERE shard_key = '{}'", setup.cluster.key_on(shard));
    holder.run(&format!("BEGIN; {}", count(1))).await;
    assert_eq!(waiter.code(&count(1)).await, "53300");
    assert_eq!(waiter.value(&count(0)).await, "50");
    holder.run("COMMIT").await;
    assert_eq!(waiter.value(&count(1)).await, "50");
}

#[tokio::test]
async fn clients_that_never_read_hold_no_memory_and_lose_their_connections() {
    let setup = Setup::new(|config| config.server("idle_in_transaction_timeout_ms = 2000")).await;
    // A hundred gigabytes.
    let flood = "SELECT repeat('x', 10000), generate_series(1, 100000) FROM notes";
    let mut wires = Vec::new();
    for sql in [flood.into(), format!("{flood} WHERE shard_key = '{}'", setup.cluster.key_on(1))] {
        let mut wire = setup.router.wire().await;
        wire.send(&[frame::query(&sql)]).await;
        assert_eq!(frame::tags(&wire.until("D").await), "TD");
        wires.push(wire);
    }
    setup.assert_unharmed("clients that do not read").await;
    let running = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND state = 'active'
        AND query LIKE '%repeat(%' AND pid <> pg_backend_pid()";
    eventually("the queries are ended", async || setup.cluster.on_each(running).await.concat().is_empty()).await;
    setup.assert_unharmed("closing them").await;
}

#[tokio::test]
async fn very_long_statements_take_turns_and_short_ones_do_not_wait() {
    let setup = Setup::new(|config| config.server("pool_timeout_ms = 2000")).await;
    let (holder, mut first, mut second) =
        (setup.cluster.connect(0).await, setup.router.wire().await, setup.router.wire().await);
    let list = |items: usize| vec!["1"; items].join(",");
    holder.run("SELECT pg_advisory_lock(7)").await;
    let longest = format!("SELECT pg_advisory_xact_lock(7) WHERE 1 = ANY (ARRAY[{}])", list(1_000_000));
    first.send(&[frame::query(&longest)]).await;
    let waiting = "SELECT count(*) FROM pg_locks WHERE objid = 7 AND NOT granted";
    eventually("the longest one runs", async || holder.value(waiting).await == "1").await;

    let long = format!("SELECT id FROM notes WHERE id IN ({})", list(30_000));
    assert_eq!(frame::error_code(&second.query(&long).await).as_deref(), Some("53200"));
    let parsed = second.exchange(&[frame::parse("", &long, &[]), frame::sync()]).await;
    assert_eq!(frame::error_code(&parsed).as_deref(), Some("53200"));
    let one_long_value = format!("SELECT length('{}')", "x".repeat(100_000));
    assert_eq!(frame::rows(&second.query(&one_long_value).await), ["100000"]);

    holder.run("SELECT pg_advisory_unlock(7)").await;
    assert_eq!(frame::tags(&first.until("Z").await), "TDCZ");
    assert_eq!(frame::rows(&second.query(&long).await), ["1"]);
}

#[tokio::test]
async fn planning_a_very_long_prepared_statement_holds_up_no_other_client() {
    let setup = Setup::new(|config| config.server("threads = 1")).await;
    let (mut wire, keys) = (setup.router.wire().await, (0..200_000).map(|key| format!("'{key}'")).collect::<Vec<_>>());
    assert_eq!(frame::tags(&wire.exchange(&[frame::query("SET shardwire.multi_shard = refuse")]).await), "CZ");
    let long = format!("SELECT id FROM notes WHERE shard_key IN ({})", keys.join(","));
    assert_eq!(frame::tags(&wire.exchange(&[frame::parse("long", &long, &[]), frame::sync()]).await), "1Z");
    setup.assert_unharmed("parsing it").await;

    // The refusal comes straight from planning, so no shard's delay lets the other client through.
    wire.send(&[frame::bind("", "long", &[]), frame::execute("", 0), frame::sync()]).await;
    let short = format!("SELECT count(*) FROM notes WHERE shard_key = '{}'", setup.cluster.key_on(0));
    let others = async {
        for _ in 0..10 {
            assert_eq!(setup.bystander.value(&short).await, "50");
        }
    };
    tokio::select! {
        () = others => assert_eq!(frame::error_code(&wire.until("Z").await).as_deref(), Some("0A000")),
        _ = wire.receive() => panic!("the other client waited for the plan"),
    }
}
