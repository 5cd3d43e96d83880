//! SIGHUP and `RELOAD`.

use std::fs;

use tokio::process::Command;

use super::{Http, NOTES, READER, admin, cluster, read_note, show, until_logged, until_shown};
use crate::support::frame::{self, tags};
use crate::support::{
    Certificate, Cluster, Config, Postgres, Router, Sql, Wire, connect, eventually, program, try_connect,
};

#[tokio::test]
async fn sighup_changes_users_and_an_open_transaction_goes_on() {
    let cluster = cluster().await;
    let mut router = Router::start(Config::new(&cluster)).await;
    let (client, former_admin) = (router.connect().await, admin(&router).await);
    client.run("BEGIN; INSERT INTO notes VALUES ('a', 'kept')").await;

    router.reconfigure(router.config().replace("secret", "rotated").replace("admin = true", "").append(READER));
    router.signal(libc::SIGHUP);
    until_logged(&router, "reloaded the config").await;
    client.run("COMMIT").await;
    assert_eq!(connect(&router.url_as("reader", "hunter2", "app")).await.value(&read_note("a")).await, "kept");
    assert_eq!(try_connect(&router.url()).await.unwrap_err().code().unwrap().code(), "28P01");
    connect(&router.url_as("postgres", "rotated", "app")).await;
    assert!(former_admin.try_rows("SHOW POOLS").await.is_err());
}

#[tokio::test]
async fn a_pool_grows_for_those_who_wait_and_shrinks_at_once() {
    let cluster = cluster().await;
    let sized = |size| Config::new(&cluster).database(&format!("pool_size = {size}"));
    let mut router = Router::start(sized(1)).await;
    let (admin, holder, mut waiter) = (admin(&router).await, router.connect().await, router.wire().await);
    let begin = format!("BEGIN; {}", read_note(&cluster.key_on(1)));
    holder.run(&begin).await;
    waiter.send(&[frame::query(&begin)]).await;
    until_shown(&admin, "POOLS", &["shard", "cl_waiting"], "1|1").await;

    router.reconfigure(sized(2));
    admin.run("RELOAD").await;
    assert_eq!(frame::error_code(&waiter.until("Z").await), None);
    holder.run("COMMIT").await;
    waiter.query("COMMIT").await;
    let idle = async || show(&admin, "SERVERS", &["shard"]).await.iter().filter(|shard| *shard == "1").count();
    let before = idle().await;
    router.reconfigure(sized(1));
    admin.run("RELOAD").await;
    assert_eq!(idle().await, before - 1);
}

#[tokio::test]
async fn a_removed_users_pool_is_closed() {
    let cluster = cluster().await;
    let (role, shard) = (format!("{}_reader", cluster.name(0)), cluster.connect(0).await);
    for each in 0..cluster.shard_count() {
        // The shards may share a server, and so their roles.
        _ = cluster.connect(each).await.try_rows(&format!("CREATE ROLE {role} LOGIN PASSWORD 'own'")).await;
    }
    let with_role = format!("{READER}\nshard_user = '{role}'\nshard_password = 'own'");
    let mut router = Router::start(Config::new(&cluster).append(&with_role)).await;
    let admin = admin(&router).await;
    connect(&router.url_as("reader", "hunter2", "app")).await.run("SELECT count(*) FROM pg_class").await;
    assert!(show(&admin, "SERVERS", &["user", "shard"]).await.contains(&format!("{role}|0")));

    router.reconfigure(Config::new(&cluster));
    admin.run("RELOAD").await;
    let count = format!("SELECT count(*) FROM pg_stat_activity WHERE usename = '{role}'");
    eventually("the role's connections are closed", async || shard.value(&count).await == "0").await;
}

#[tokio::test]
async fn a_bad_file_changes_nothing() {
    let cluster = cluster().await;
    let (good, http) = Http::add_to(Config::new(&cluster));
    let mut router = Router::start(good.clone()).await;
    let admin = admin(&router).await;
    let changed = good.clone().append(READER).database("pool_size = 3");
    let missing_database = format!("[[databases]]\nname = 'more'\nshards = ['{}_missing']", cluster.url(0));
    let bad_files = [
        (changed.clone().server("max_cleints = 5"), "max_cleints"),
        (changed.clone().server("tls_cert = 'absent.pem'\ntls_key = 'absent.pem'"), "absent.pem"),
        (changed.clone().shards(&[cluster.url(1), cluster.url(0)]), "shard"),
        (changed.clone().append(&missing_database), "_missing"),
        (changed.clone().shards(&[cluster.url(0), format!("{}_mistyped", cluster.url(1))]), "_mistyped"),
    ];
    for (bad, named) in bad_files {
        router.reconfigure(bad);
        let error = admin.error("RELOAD").await;
        assert!(error.message().contains(named), "{error}");
        assert_eq!(show(&admin, "USERS", &["name"]).await, ["postgres"]);
        assert_eq!(show(&admin, "DATABASES", &["name", "pool_size"]).await, ["app|20"]);
    }
    fs::remove_file(router.config_path()).unwrap();
    router.signal(libc::SIGHUP);
    eventually("the sixth refusal", async || router.log().matches("the old one stays").count() == 6).await;
    assert_eq!(http.scrape().await["config_last_reload_successful"], 0.0);
    router.connect().await.run(&read_note("a")).await;

    router.reconfigure(good);
    admin.run("RELOAD").await;
    assert_eq!(http.scrape().await["config_last_reload_successful"], 1.0);
}

#[tokio::test]
async fn a_fault_in_a_later_database_undoes_the_changes_to_an_earlier_one() {
    let (first, second) = (cluster().await, cluster().await);
    let more = |urls: [String; 2]| format!("[[databases]]\nname = 'more'\nshards = {urls:?}");
    let mut router = Router::start(Config::new(&first).append(&more([second.url(0), second.url(1)]))).await;
    let admin = admin(&router).await;
    router.reconfigure(Config::new(&first).database("pool_size = 3").append(&more([second.url(1), second.url(0)])));
    admin.error("RELOAD").await;
    assert_eq!(show(&admin, "DATABASES", &["name", "pool_size"]).await, ["app|20", "more|20"]);
}

#[tokio::test]
async fn settings_that_need_a_restart_are_named_and_the_rest_apply() {
    let cluster = cluster().await;
    let mut router = Router::start(Config::new(&cluster).server("threads = 1")).await;
    router.reconfigure(Config::new(&cluster).server("threads = 2\nslow_statement_ms = 1"));
    let client = router.connect().await;
    let reply = Wire::connect(&router.url_as("postgres", "secret", "shardwire")).await.query("RELOAD").await;
    assert_eq!(tags(&reply), "NCZ");
    assert_eq!(reply[0].field(b'M').unwrap(), "a restart is needed to change threads");
    let settings = show(&admin(&router).await, "CONFIG", &["key", "value", "changeable"]).await;
    assert!(["threads|1|no", "slow_statement_ms|1|yes"].iter().all(|row| settings.contains(&row.to_string())));
    client.run("SELECT pg_sleep(0.01)").await;
    assert!(router.log().contains("slow statement"));
}

#[tokio::test]
async fn a_database_comes_and_goes_and_leaves_no_connection_behind() {
    let (first, second) = (cluster().await, Cluster::new(1).await);
    let mut router = Router::start(Config::new(&first)).await;
    let (admin, url) = (admin(&router).await, router.url_as("postgres", "secret", "more"));
    router.reconfigure(
        Config::new(&first).append(&format!("[[databases]]\nname = 'more'\nshards = {:?}", second.urls())),
    );
    admin.run("RELOAD").await;
    let client = connect(&url).await;
    client.run("LISTEN news").await;

    router.reconfigure(Config::new(&first));
    admin.run("PAUSE more; RELOAD").await;
    assert_eq!(try_connect(&url).await.unwrap_err().code().unwrap().code(), "3D000");
    assert_eq!(client.value("SELECT 1").await, "1");
    drop(client);
    let (shard, count) =
        (second.connect(0).await, "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()");
    eventually("the router has let go of the shard", async || shard.value(count).await == "1").await;
}

#[tokio::test]
async fn a_renewed_certificate_is_served_after_a_reload() {
    let (cluster, certificate) = (cluster().await, Certificate::new());
    let router = Router::start(Config::new(&cluster).server(&certificate.settings())).await;
    let url = format!("{}?sslmode=verify-full&sslrootcert={}", router.url(), certificate.path("cert.pem").display());
    let is_trusted = async || {
        Command::new(program("psql").unwrap()).args([&url, "-Xc", "SELECT"]).output().await.unwrap().status.success()
    };
    assert!(is_trusted().await);
    certificate.renew();
    assert!(!is_trusted().await);
    admin(&router).await.run("RELOAD").await;
    assert!(is_trusted().await);
}

#[tokio::test]
async fn a_shard_moves_to_another_port_and_its_client_stays() {
    let (home, moving) = (Postgres::new(&[]), Postgres::new(&[]));
    let cluster = Cluster::on(&[&home, &moving]).await;
    cluster.on_each(NOTES).await;
    let mut router = Router::start(Config::new(&cluster)).await;
    let (admin, client, key) = (admin(&router).await, router.connect().await, cluster.key_on(1));
    client.run(&format!("INSERT INTO notes VALUES ('{key}', 'moved')")).await;

    let (old, new) = (moving.port(), crate::support::free_port().unwrap());
    let log = moving.folder().join("postgres.log");
    moving.pg_ctl(&["restart", "--log", log.to_str().unwrap(), "--options", &format!("-p {new}")]);
    assert_eq!(client.code(&read_note(&key)).await, "08001");
    let urls = [cluster.url(0), cluster.url(1).replace(&format!(":{old}/"), &format!(":{new}/"))];
    router.reconfigure(Config::new(&cluster).shards(&urls));
    admin.run("RELOAD").await;
    // The probe closes the idle connections when it sees the move, which may be after the first read.
    let is_served_there = async || {
        assert_eq!(client.value(&read_note(&key)).await, "moved");
        show(&admin, "SERVERS", &["shard", "port"]).await.contains(&format!("1|{new}"))
    };
    eventually("the new port is shown", is_served_there).await;
}
