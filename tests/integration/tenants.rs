//! Routing by a setting, with real roles and with clients that share connections. `tests/cases/tenants.sql` has the
//! forms of SQL.

use futures_util::future::join_all;
use tokio_postgres::Client;

use crate::support::{Cluster, Config, Postgres, Router, Sql, connect, frame};

const SHARDS: usize = 3;
const COUNT: &str = "SELECT count(*) FROM notes";

/// The tenant of shard `n` has `n + 1` notes, which the role `app` sees under a policy.
struct Setup {
    admin: Client,
    router: Router,
    cluster: Cluster,
    _server: Postgres,
}

impl Setup {
    async fn new() -> Self {
        let server = Postgres::new(&["shared_preload_libraries = pg_stat_statements"]);
        server.connect("postgres").await.run("CREATE ROLE app LOGIN; CREATE ROLE auditor; CREATE ROLE keeper").await;
        let cluster = Cluster::on(&[&server; SHARDS]).await;
        let user = "[[users]]\nname = 'ada'\npassword = 'pw'\nshard_user = 'app'";
        let router = Router::start(Config::new(&cluster).database("pool_size = 1").append(user)).await;
        let admin = router.connect().await;
        admin
            .run(
                "CREATE TABLE notes (shard_key text, n int); GRANT ALL ON notes TO app;
                 ALTER TABLE notes OWNER TO keeper, ENABLE ROW LEVEL SECURITY;
                 CREATE POLICY own ON notes TO app USING (shard_key = current_setting('app.tenant'));
                 CREATE POLICY audit ON notes TO auditor USING (true)",
            )
            .await;
        for shard in 0..SHARDS {
            admin
                .run(&format!("INSERT INTO notes SELECT '{}', generate_series(0, {shard})", cluster.key_on(shard)))
                .await;
        }
        Self { admin, router, cluster, _server: server }
    }

    async fn tenant(&self, shard: usize) -> Client {
        let url = self.router.url_as("ada", "pw", "app");
        let joint = if url.contains('?') { '&' } else { '?' };
        connect(&format!("{url}{joint}options=-capp.tenant%3D{}", self.cluster.key_on(shard))).await
    }

    /// How many notes the client sees, and the shards that counted them.
    async fn count(&self, client: &Client) -> (String, Vec<usize>) {
        self.cluster.forget_statements().await;
        (client.value(COUNT).await, self.cluster.shards_that_ran("from notes").await)
    }
}

#[tokio::test]
async fn a_policy_confines_a_role_only_while_it_applies() {
    let setup = Setup::new().await;
    let (client, direct) = (setup.tenant(1).await, setup.cluster.connect(0).await);
    let (confined, free) = (("2".to_owned(), vec![1]), ("6".to_owned(), vec![0, 1, 2]));
    // The router is not told of changes to roles that are made on a server.
    for (by, change, undo) in [
        (&direct, "ALTER ROLE app BYPASSRLS", "ALTER ROLE app NOBYPASSRLS"),
        (&direct, "ALTER ROLE app SUPERUSER", "ALTER ROLE app NOSUPERUSER"),
        (&direct, "GRANT auditor TO app", "REVOKE auditor FROM app"),
        (&direct, "GRANT keeper TO app", "ALTER ROLE app NOINHERIT; REVOKE keeper FROM app; GRANT keeper TO app"),
        (&client, "SET ROLE keeper", "RESET ROLE"),
        (&setup.admin, "ALTER TABLE notes OWNER TO app", "ALTER TABLE notes FORCE ROW LEVEL SECURITY"),
        (&setup.admin, "ALTER POLICY audit ON notes TO app", "ALTER POLICY audit ON notes TO auditor"),
        (&setup.admin, "CREATE POLICY more ON notes USING (n >= 0)", "DROP POLICY more ON notes"),
        (&setup.admin, "ALTER TABLE notes DISABLE ROW LEVEL SECURITY", "ALTER TABLE notes ENABLE ROW LEVEL SECURITY"),
    ] {
        by.run(change).await;
        assert_eq!(setup.count(&client).await, free, "{change}");
        by.run(undo).await;
        assert_eq!(setup.count(&client).await, confined, "{undo}");
    }
}

#[tokio::test]
async fn an_old_snapshot_does_not_hide_a_change_of_a_policys_roles() {
    let setup = Setup::new().await;
    let client = setup.tenant(1).await;
    client.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").await;
    setup.admin.run("ALTER POLICY audit ON notes TO app").await;
    assert_eq!(client.value(COUNT).await, "6");
}

#[tokio::test]
async fn a_startup_option_is_followed_until_something_changes_it() {
    let setup = Setup::new().await;
    let client = setup.tenant(1).await;
    client.run(&format!("SET app.tenant = '{}'", setup.cluster.key_on(2))).await;
    assert_eq!(setup.count(&client).await, ("3".into(), vec![2]));
    client.run("RESET app.tenant").await;
    assert_eq!(setup.count(&client).await, ("2".into(), vec![1]));
    client
        .run(&format!("BEGIN; SELECT set_config('app' || chr(46) || 'tenant', '{}', true)", setup.cluster.key_on(0)))
        .await;
    assert_eq!(setup.count(&client).await, ("1".into(), vec![0]));
    client.run("COMMIT").await;
    assert_eq!(setup.count(&client).await, ("2".into(), vec![1]));
}

#[tokio::test]
async fn a_portal_that_waits_while_the_setting_changes_does_not_read_the_old_shard() {
    let setup = Setup::new().await;
    let mut wire = setup.router.wire().await;
    let sql = "SELECT count(*) FROM notes WHERE shard_key = current_setting('app.tenant')";
    for portal in ["named", ""] {
        wire.query(&format!("SET app.tenant = '{}'", setup.cluster.key_on(1))).await;
        let change = format!("SET app.tenant = '{}'", setup.cluster.key_on(2));
        let frames = [
            frame::parse("", &change, &[]),
            frame::bind("change", "", &[]),
            frame::parse("", sql, &[]),
            frame::bind(portal, "", &[]),
            frame::execute("change", 0),
            frame::execute(portal, 0),
            frame::sync(),
        ];
        let replies = wire.exchange(&frames).await;
        let outcome = frame::error_code(&replies).unwrap_or_else(|| frame::rows(&replies).concat());
        assert_eq!(outcome, if portal.is_empty() { "0A000" } else { "3" });
    }
}

#[tokio::test]
async fn racing_tenants_on_a_pool_of_one_each_use_their_own_shard() {
    const ROUNDS: usize = 30;
    let setup = Setup::new().await;
    let keys: Vec<String> = (0..SHARDS).flat_map(|shard| setup.cluster.keys_on(shard).skip(1).take(3)).collect();
    join_all(keys.iter().map(async |key| {
        let client = setup.tenant(0).await;
        client.run("SET shardwire.multi_shard = refuse").await;
        for round in 0..ROUNDS {
            let work = format!("INSERT INTO notes VALUES ('{key}', 0); UPDATE notes SET n = n + 1; SELECT max(n) FROM notes");
            let seen = if round % 2 == 0 {
                client.rows(&format!("BEGIN; SELECT set_config('app.tenant', '{key}', true); DELETE FROM notes WHERE n < 0; {work}; COMMIT")).await
            } else {
                client.run("BEGIN").await;
                client.execute("SELECT set_config('app.tenant', $1, true)", &[key]).await.unwrap();
                client.rows(&format!("{work}; COMMIT")).await
            };
            assert_eq!(seen.last(), Some(&(round + 1).to_string()));
        }
    }))
    .await;
    let oldest = format!("SELECT count(*) FROM notes WHERE n = {ROUNDS}");
    assert_eq!(setup.cluster.on_each(&oldest).await, [["3"]; SHARDS]);
}

#[tokio::test]
async fn a_statement_that_may_change_the_setting_or_the_role_is_not_routed_by_them() {
    let setup = Setup::new().await;
    let function = "FUNCTION leave() RETURNS text LANGUAGE sql AS $$ SELECT set_config('app.tenant', 'x', true) $$";
    setup.admin.run(&format!("CREATE {function}")).await;
    let client = setup.tenant(1).await;
    for call in ["set_config('app.tenant', 'x', true)", "leave()", "set_config('role', 'app', true)"] {
        setup.cluster.forget_statements().await;
        client.run(&format!("SELECT {call} FROM notes")).await;
        assert_eq!(setup.cluster.shards_that_ran("from notes").await, [0, 1, 2], "{call}");
    }
}
