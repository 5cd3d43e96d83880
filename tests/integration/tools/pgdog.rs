use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::support::{Cluster, Config, Postgres, Router, Sql, connect, shardwire};

const KEYS: [(&str, &str); 3] = [("bigint", "n * 7919 - 500000"), ("varchar", "'é' || n"), ("uuid", "md5(n::text)")];

/// Shards are listed backwards, so that only their numbers can give the order.
fn pgdog_toml(server: &Postgres, cluster: &Cluster) -> String {
    let entry = |shard| {
        let (port, database) = (server.port(), cluster.name(shard));
        format!(
            "[[databases]]\nname = 'prod'\nhost = '127.0.0.1'\nport = {port}\ndatabase_name = '{database}'\nshard = {shard}\n"
        )
    };
    let rule = |(of, _)| {
        format!("[[sharded_tables]]\ndatabase = 'prod'\nname = 'by_{of}'\ncolumn = 'k'\ndata_type = '{of}'\n")
    };
    let general = "\u{feff}[general]\nhost = '127.0.0.1'\nport = 6432\nban_timeout = 1_000\n";
    [general.into(), [2, 1, 0].map(entry).concat(), KEYS.map(rule).concat()].concat().replace('\n', "\r\n")
}

/// Puts on each shard the rows that Postgres's own hash partitioning would, as PgDog does.
async fn place_rows(cluster: &Cluster) {
    for (shard, (of, key)) in (0..3).flat_map(|shard| KEYS.map(|key| (shard, key))) {
        let sql = format!(
            "CREATE TABLE by_{of} (k {of} PRIMARY KEY); CREATE TABLE oracle (k {of}) PARTITION BY HASH (k);
             INSERT INTO by_{of} SELECT k FROM generate_series(1, 100) n, CAST({key} AS {of}) k
                 WHERE satisfies_hash_partition('oracle'::regclass, 3, {shard}, k);
             DROP TABLE oracle"
        );
        cluster.connect(shard).await.run(&sql).await;
    }
}

#[tokio::test]
async fn an_imported_config_finds_every_row_where_pgdog_put_it() {
    let server = Postgres::new(&[]);
    let cluster = Cluster::on(&[&server; 3]).await;
    place_rows(&cluster).await;
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name).display().to_string();
    let login: tokio_postgres::Config = cluster.url(0).parse().unwrap();
    let password = String::from_utf8_lossy(login.get_password().unwrap_or(b"unused"));
    let user = "[[users]]\nname = 'alice'\ndatabase = 'prod'\npassword = 'hunter2'\nserver_user = 'postgres'";
    fs::write(path("users.toml"), format!("{user}\nserver_password = '{password}'")).unwrap();
    fs::write(path("pgdog.toml"), pgdog_toml(&server, &cluster)).unwrap();

    let arguments = ["import-pgdog", "--config", &path("pgdog.toml"), "--output", &path("new.toml")];
    let finished = shardwire(&arguments).await;
    assert!(finished.stderr.contains("[general]: ban_timeout") && !finished.stderr.contains("hunter2"), "{finished:?}");
    finished.success();
    assert_eq!(fs::metadata(path("new.toml")).unwrap().permissions().mode() & 0o777, 0o600);
    assert!(shardwire(&arguments).await.failure().contains("File exists"));

    let config =
        Config::from_text(&fs::read_to_string(path("new.toml")).unwrap()).replace("127.0.0.1:6432", "{listen}");
    let router = Router::start(config.clone()).await;
    let client = connect(&router.url_as("alice", "hunter2", "prod")).await;
    for (of, _) in KEYS {
        let keys = cluster.on_each(&format!("TABLE by_{of}")).await.concat();
        assert_eq!(keys.len(), 100);
        for key in keys {
            assert_eq!(client.rows(&format!("SELECT k FROM by_{of} WHERE k = '{key}'")).await, [key]);
        }
    }
    config.run(&["verify"]).await.success();
}
