//! Draining, and handing the port to another router.

use std::fs;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::CancellationToken;

use super::{Http, admin, cluster, read_note, until_logged};
use crate::support::{Config, PATIENCE, Router, Sql, connect, eventually, frame};

/// The test support picks a port of its own unless the config names one.
fn on_port(config: Config, port: u16) -> Config {
    config.replace("{listen}", &format!("127.0.0.1:{port}"))
}

#[tokio::test]
async fn a_drain_closes_idle_clients_and_lets_open_transactions_commit() {
    let cluster = cluster().await;
    let (config, http) = Http::add_to(Config::new(&cluster).server("drain_timeout_ms = 600000"));
    let mut router = Router::start(config).await;
    let (mut idle, open, admin) = (router.wire().await, router.connect().await, admin(&router).await);
    open.run("BEGIN; INSERT INTO notes VALUES ('a', 'kept')").await;

    router.signal(libc::SIGTERM);
    assert_eq!(frame::error_code(&idle.until("E").await).unwrap(), "57P01");
    assert!(TcpStream::connect(("127.0.0.1", router.port())).await.is_err());
    assert_eq!(http.get("/readyz").await, (503, "draining\n".into()));
    assert!(admin.rows("SHOW STATE").await.contains(&"draining|yes".into()));
    open.run("INSERT INTO notes VALUES ('b', 'kept')").await;
    open.run("COMMIT").await;
    assert!(router.exited().await.success());
    assert_eq!(cluster.on_each("SELECT body FROM notes").await.concat(), ["kept", "kept"]);
}

#[tokio::test]
async fn the_deadline_or_a_second_signal_rolls_back_what_is_left() {
    for (limit, signals) in [(300, 1), (600_000, 2)] {
        let cluster = cluster().await;
        let mut router = Router::start(Config::new(&cluster).server(&format!("drain_timeout_ms = {limit}"))).await;
        let mut open = router.wire().await;
        open.query("BEGIN; INSERT INTO notes VALUES ('a', 'lost')").await;
        open.send(&[frame::query("SELECT pg_sleep(600)")]).await;
        for _ in 0..signals {
            router.signal(libc::SIGINT);
            until_logged(&router, "draining").await;
        }
        assert_eq!(frame::error_code(&open.until("E").await).unwrap(), "57P01");
        assert!(router.exited().await.success());
        assert_eq!(cluster.on_each("SELECT body FROM notes").await.concat(), [""; 0]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn routers_take_the_port_over_in_turn_and_no_new_client_notices() {
    let cluster = cluster().await;
    let (config, http) = Http::add_to(Config::new(&cluster));
    let mut old = Router::start(config.clone()).await;
    let (port, done, served) = (old.port(), CancellationToken::new(), Arc::new(AtomicUsize::new(0)));
    let visit = |_| {
        let (url, done, served) = (old.url(), done.clone(), Arc::clone(&served));
        tokio::spawn(async move {
            while !done.is_cancelled() {
                connect(&url).await.run(&read_note("a")).await;
                served.fetch_add(1, Ordering::Relaxed);
            }
        })
    };
    let visitors: Vec<_> = (0..3).map(visit).collect();
    for _ in 0..2 {
        let new = Router::beside(&old).await;
        old.signal(libc::SIGTERM);
        until_logged(&old, "has_successor=true").await;
        assert!(old.exited().await.success());
        assert_eq!(http.get("/readyz").await.0, 200);
        served.store(0, Ordering::Relaxed);
        let is_over = async || served.load(Ordering::Relaxed) > 5 || visitors.iter().any(|task| task.is_finished());
        eventually("the new router serves", is_over).await;
        old = new;
    }
    done.cancel();
    for visitor in visitors {
        visitor.await.unwrap();
    }
    admin(&old).await.run("SHUTDOWN").await;
    assert!(old.exited().await.success());
    assert!(old.log().contains("has_successor=false"));
    TcpListener::bind(("127.0.0.1", port)).await.unwrap();
}

#[tokio::test]
async fn a_router_that_starts_during_a_drain_gets_both_ports() {
    let cluster = cluster().await;
    let (config, http) = Http::add_to(Config::new(&cluster).server("drain_timeout_ms = 600000"));
    let mut old = Router::start(config.clone()).await;
    let told = config.run(&["serve"]).await.failure();
    assert!(told.contains(&format!("takes clients on 127.0.0.1:{}", old.port())), "{told}");

    let open = old.connect().await;
    open.run("BEGIN; INSERT INTO notes VALUES ('a', 'kept')").await;
    old.signal(libc::SIGTERM);
    until_logged(&old, "has_successor=false").await;
    let new = Router::beside(&old).await;
    for _ in 0..10 {
        assert_eq!(http.get("/readyz").await.0, 200);
    }
    open.run("COMMIT").await;
    assert!(old.exited().await.success());
    assert_eq!(new.connect().await.value(&read_note("a")).await, "kept");
}

#[tokio::test]
async fn a_port_is_not_shared_with_another_program_or_a_router_for_other_shards() {
    let (ours, theirs) = (cluster().await, cluster().await);
    let program = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let router = Router::start(Config::new(&theirs)).await;
    for (port, cause) in [(program.local_addr().unwrap().port(), "not a router"), (router.port(), "other shards")] {
        let told = on_port(Config::new(&ours), port).run(&["serve"]).await.failure();
        assert!(told.contains(&format!("could not listen on 127.0.0.1:{port}")) && told.contains(cause), "{told}");
    }
    router.connect().await.run(&read_note("a")).await;
}

#[tokio::test]
async fn systemd_hears_when_the_router_is_ready_and_when_it_stops() {
    let (cluster, folder) = (cluster().await, tempfile::tempdir().unwrap());
    let path = folder.path().join("notify");
    let systemd = UnixDatagram::bind(&path).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    let hear = || {
        let mut message = [0; 64];
        let length = systemd.recv(&mut message).unwrap();
        message[..length].to_vec()
    };
    let router = Router::start(Config::new(&cluster).env("NOTIFY_SOCKET", path.to_str().unwrap())).await;
    assert_eq!(hear(), b"READY=1");
    router.signal(libc::SIGTERM);
    assert_eq!(hear(), b"STOPPING=1");
}

#[tokio::test]
async fn the_limit_on_open_files_is_raised() {
    let (cluster, file) = (cluster().await, tempfile::NamedTempFile::new().unwrap());
    let port = crate::support::free_port().unwrap();
    fs::write(&file, Config::new(&cluster).text(port)).unwrap();
    let mut shell = tokio::process::Command::new("sh");
    shell.args([
        "-c",
        r#"ulimit -Sn 64 && exec "$0" serve --config "$1" 2>/dev/null"#,
        env!("CARGO_BIN_EXE_shardwire"),
    ]);
    let router = shell.arg(file.path()).kill_on_drop(true).spawn().unwrap();
    eventually("the router listens", async || TcpStream::connect(("127.0.0.1", port)).await.is_ok()).await;
    let limits = fs::read_to_string(format!("/proc/{}/limits", router.id().unwrap())).unwrap();
    let words: Vec<_> =
        limits.lines().find_map(|line| line.strip_prefix("Max open files")).unwrap().split_whitespace().collect();
    assert_eq!(words[0], words[1]);
}
