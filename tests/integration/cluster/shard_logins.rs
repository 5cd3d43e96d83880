//! The ways in which the router logs in to a shard.

use super::{assert_finds_every_note, assert_says, with_notes};
use crate::support::{Certificate, Cluster, Config, Postgres, Router, Sql, authority, connect, issue};

const IS_ENCRYPTED: &str = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()";

fn config_of(url: String) -> Config {
    let text = "[server]\nlisten = '{listen}'\n[[users]]\nname = 'postgres'\npassword = 'secret'\n\
                [[databases]]\nname = 'app'\nshards = {shards}\n{database}";
    Config::from_text(text).shards(&[url])
}

#[tokio::test]
async fn plain_roles_log_in_by_password_md5_and_scram() {
    let server = Postgres::stopped(&[]);
    let rules = "host all postgres all trust\nhost all by_password all password\nhost all by_md5 all md5\n\
                 host all by_scram all scram-sha-256\n";
    server.write_file("pg_hba.conf", rules);
    server.start();
    let admin = server.connect("postgres").await;
    for (role, stored_as) in [("by_password", "scram-sha-256"), ("by_md5", "md5"), ("by_scram", "scram-sha-256")] {
        admin
            .run(&format!("SET password_encryption = '{stored_as}'; CREATE ROLE {role} LOGIN PASSWORD 'p@ss/é'"))
            .await;
        admin.run(&format!("CREATE DATABASE {role} OWNER {role}")).await;
        let config = |password: &str| {
            let url = format!("postgres://{role}{password}@127.0.0.1:{}/{role}", server.port());
            config_of(url)
        };
        let router = Router::start(config(":p%40ss%2F%C3%A9")).await;
        assert_eq!(router.connect().await.value("SELECT current_user").await, role);

        let from_variable =
            config("").database("shard_password_env = 'SHARD_PASSWORD'").env("SHARD_PASSWORD", "p@ss/é");
        from_variable.run(&["check"]).await.success();
        let output = config(":hunter2").run(&["serve"]).await.failure();
        assert_says(&output, "password authentication failed");
        assert!(!output.contains("hunter2"), "{output}");
    }
}

#[tokio::test]
async fn a_shard_is_reached_over_its_unix_socket() {
    let server = Postgres::new(&["unix_socket_directories = '..'"]);
    let cluster = with_notes(Cluster::on(&[&server, &server]).await).await;
    let (folder, port) = (server.folder().display().to_string(), server.port());
    let urls = [
        format!("postgres:///{}?host={folder}&port={port}&user=postgres", cluster.name(0)),
        format!("postgres://postgres@{}:{port}/{}", folder.replace('/', "%2F"), cluster.name(1)),
    ];
    let router = Router::start(Config::new(&cluster).shards(&urls)).await;
    let client = router.connect().await;
    assert_finds_every_note(&client, &cluster).await;
    assert_eq!(client.value("SELECT inet_server_addr()").await, "NULL");
}

#[tokio::test]
async fn each_sslmode_checks_what_it_does_in_libpq() {
    let (ours, theirs) = (authority(), authority());
    let server = Postgres::stopped(&["ssl = on", "ssl_ca_file = 'ca.pem'"]);
    let (certificate, key) = issue("localhost", &ours);
    server.write_file("server.crt", &certificate);
    server.write_file("server.key", &key);
    server.write_file("ca.pem", &ours.pem());
    let rules = "hostssl only_tls all all trust\nhostnossl only_plain all all trust\nhostssl by_cert all all cert\n\
                 host postgres all all trust\n";
    server.write_file("pg_hba.conf", rules);
    server.start();
    for name in ["only_tls", "only_plain", "by_cert"] {
        connect(&server.url("postgres")).await.run(&format!("CREATE DATABASE {name}")).await;
    }
    let folder = tempfile::tempdir().unwrap();
    let (client_certificate, client_key) = issue("postgres", &ours);
    for (name, pem) in
        [("ours", ours.pem()), ("theirs", theirs.pem()), ("cert", client_certificate), ("key", client_key)]
    {
        std::fs::write(folder.path().join(name), pem).unwrap();
    }

    let cases = [
        ("127.0.0.1", "postgres?sslmode=disable", Ok("f")),
        ("127.0.0.1", "postgres?sslmode=allow", Ok("f")),
        ("127.0.0.1", "only_tls?sslmode=allow", Ok("t")),
        ("127.0.0.1", "postgres", Ok("t")),
        ("127.0.0.1", "only_plain", Ok("f")),
        ("127.0.0.1", "postgres?sslmode=require", Ok("t")),
        ("127.0.0.1", "only_plain?sslmode=require", Err("no pg_hba.conf entry")),
        ("127.0.0.1", "postgres?sslmode=require&sslrootcert=@theirs", Err("TLS failed")),
        ("127.0.0.1", "postgres?sslmode=verify-ca&sslrootcert=@ours", Ok("t")),
        ("127.0.0.1", "postgres?sslmode=verify-ca&sslrootcert=@theirs", Err("TLS failed")),
        ("127.0.0.1", "postgres?sslmode=verify-full&sslrootcert=@ours", Err("not valid for name")),
        ("localhost", "postgres?sslmode=verify-full&sslrootcert=@ours", Ok("t")),
        ("localhost", "postgres?sslmode=verify-full", Err("TLS failed")),
        ("localhost", "postgres?sslmode=verify-full&sslrootcert=@missing", Err("cannot read the certificates")),
        ("localhost", "by_cert?sslmode=require&sslcert=@cert&sslkey=@key", Ok("t")),
    ];
    for (host, rest, expected) in cases {
        let rest = rest.replace('@', &format!("{}/", folder.path().display()));
        let url = format!("postgres://postgres@{host}:{}/{rest}", server.port());
        let config = config_of(url);
        match expected {
            Ok(ssl) => assert_eq!(Router::start(config).await.connect().await.value(IS_ENCRYPTED).await, ssl, "{rest}"),
            Err(message) => assert_says(&config.run(&["serve"]).await.failure(), message),
        }
    }
}

#[tokio::test]
async fn a_server_that_offers_tls_is_never_reached_in_plain_text() {
    const P521: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-521";
    for (key, setting, is_reached) in
        [(P521, "ssl = on", true), ("-newkey rsa-pss", "ssl = on", true), (P521, "ssl_ecdh_curve = 'secp521r1'", false)]
    {
        let (server, certificate) = (Postgres::stopped(&["ssl = on", setting]), Certificate::by_openssl(key));
        for (from, to) in [("cert.pem", "server.crt"), ("key.pem", "server.key")] {
            server.write_file(to, &std::fs::read_to_string(certificate.path(from)).unwrap());
        }
        server.start();
        let config = config_of(server.url("postgres"));
        if is_reached {
            assert_eq!(Router::start(config).await.connect().await.value(IS_ENCRYPTED).await, "t", "{key}");
        } else {
            assert_says(&config.run(&["serve"]).await.failure(), "TLS failed");
        }
    }
}

#[tokio::test]
async fn required_tls_never_falls_back_to_plain_text() {
    let server = Postgres::new(&[]);
    let url = format!("{}?sslmode=require", server.url("postgres"));
    let output = config_of(url).run(&["serve"]).await.failure();
    assert_says(&output, "the server has no TLS");
}

#[tokio::test]
async fn other_roles_get_nothing_from_the_shardwire_schema() {
    let cluster = Cluster::new(1).await;
    let (shard, role) = (cluster.connect(0).await, format!("{}_user", cluster.name(0)));
    shard.run(&format!("CREATE ROLE {role}; ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO {role}, PUBLIC")).await;
    drop(Router::start(Config::new(&cluster)).await);
    shard.run(&format!("SET ROLE {role}")).await;
    for sql in [
        "SELECT secret FROM shardwire.identity",
        "DELETE FROM shardwire.cluster",
        "DELETE FROM shardwire.decisions",
        "SELECT shardwire.schema_changed('guess')",
        "SELECT shardwire.schema_changed(NULL)",
    ] {
        assert_eq!(shard.code(sql).await, "42501", "{sql}");
    }
}

#[tokio::test]
async fn required_channel_binding_accepts_no_other_login() {
    let server = Postgres::stopped(&["ssl = on"]);
    let (certificate, key) = issue("localhost", &authority());
    server.write_file("server.crt", &certificate);
    server.write_file("server.key", &key);
    let rules = "host all postgres all trust\nhost all by_password all password\nhost all all all scram-sha-256\n";
    server.write_file("pg_hba.conf", rules);
    server.start();
    let roles =
        ["by_password", "by_scram", "ada"].map(|role| format!("CREATE ROLE {role} SUPERUSER LOGIN PASSWORD 'x';"));
    server.connect("postgres").await.run(&roles.concat()).await;
    let config = |role: &str| {
        config_of(format!("postgres://{role}:x@127.0.0.1:{}/postgres?channel_binding=require", server.port()))
    };
    let router = Router::start(config("by_scram").database("postgres_roles = true")).await;
    assert_eq!(router.connect().await.value("SELECT current_user").await, "by_scram");
    assert_eq!(connect(&router.url_as("ada", "x", "app")).await.value("SELECT current_user").await, "ada");
    for role in ["postgres", "by_password"] {
        assert_says(&config(role).run(&["check"]).await.failure(), "channel binding");
        let user = format!("[[users]]\nname = 'bob'\npassword = 'x'\nshard_user = '{role}'\nshard_password = 'x'");
        assert_says(&config("by_scram").append(&user).run(&["check"]).await.failure(), "channel binding");
    }
}

#[tokio::test]
async fn a_password_command_is_run_again_when_its_token_is_refused() {
    let server = Postgres::stopped(&[]);
    server.write_file("pg_hba.conf", "host all postgres all trust\nhost all all all password\n");
    server.start();
    let (admin, folder) = (server.connect("postgres").await, tempfile::tempdir().unwrap());
    admin.run("CREATE ROLE app SUPERUSER LOGIN").await;
    let issue_token = async |token: &str| {
        std::fs::write(folder.path().join(format!("app@127.0.0.1:{}", server.port())), format!("{token}\n")).unwrap();
        admin.run(&format!("ALTER ROLE app PASSWORD '{token}'")).await;
    };
    let with_script = |script: &str| {
        let command = format!("shard_password_command = ['sh', '-c', 'cd {}; {script}']", folder.path().display());
        config_of(format!("postgres://app@127.0.0.1:{}/postgres", server.port())).database(&command)
    };
    issue_token("token-one").await;
    let router = Router::start(with_script("echo >> runs; cat $SHARDWIRE_USER@$SHARDWIRE_HOST:$SHARDWIRE_PORT")).await;
    let runs = || std::fs::read_to_string(folder.path().join("runs")).unwrap().len();
    let mut clients = Vec::new();
    for (token, expected_runs) in [("token-one", 1), ("token-two", 2)] {
        issue_token(token).await;
        // Each open transaction needs a connection of its own.
        for _ in 0..3 {
            let client = router.connect().await;
            assert_eq!(client.value("BEGIN; SELECT current_user").await, "app");
            clients.push(client);
        }
        assert_eq!(runs(), expected_runs);
    }
    assert!(!router.log().contains("token-"));

    for (script, message) in [
        ("echo hunter2; echo hunter2 >&2; exit 3", "the password command failed with exit status: 3"),
        ("echo hunter2; echo hunter2", "must print one line"),
        ("echo hunter2", "password authentication failed"),
    ] {
        let output = with_script(script).run(&["serve"]).await.failure();
        assert_says(&output, message);
        assert!(!output.contains("hunter2"), "{output}");
    }
}
