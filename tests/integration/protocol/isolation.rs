//! A client's state follows it, and reaches no other client. With one connection a shard, they all share it.

use super::start;
use crate::support::{Cluster, Config, Router, Sql, Wire, connect, eventually, frame, try_connect};

const ON_EVERY_SHARD: &str =
    "SELECT DISTINCT current_setting('work_mem'), coalesce(current_setting('app.who', true), '') FROM items";

#[tokio::test]
async fn a_setting_made_inside_a_function_follows_its_client_alone() {
    let (_cluster, router) = start(1).await;
    let (setter, other) = (router.connect().await, router.connect().await);
    let before = other.rows(ON_EVERY_SHARD).await;
    setter
        .run("CREATE FUNCTION enter() RETURNS void LANGUAGE plpgsql AS $$ BEGIN SET work_mem = '9MB'; PERFORM set_config('app.who', 'me', false); END $$")
        .await;
    setter.run("SELECT enter()").await;
    assert_eq!(other.rows(ON_EVERY_SHARD).await, before);
    assert_eq!(setter.rows(ON_EVERY_SHARD).await, ["9MB|me"]);
}

#[tokio::test]
async fn reset_goes_back_to_the_startup_value() {
    let (_cluster, router) = start(1).await;
    let mut wire = Wire::login(&router.url(), 3 << 16, &[("options", "-c work_mem=6MB -c app.who=a\\ b")]).await;
    for reset in ["RESET work_mem", "RESET ALL", "DISCARD ALL", "SET work_mem TO DEFAULT"] {
        wire.query("SET work_mem = '7MB'").await;
        wire.query(reset).await;
        assert_eq!(frame::rows(&wire.query(ON_EVERY_SHARD).await), ["6MB|a b"], "{reset}");
    }
}

#[tokio::test]
async fn a_temporary_table_hides_a_sharded_one_from_its_client_alone() {
    let (_cluster, router) = start(1).await;
    let (owner, other) = (router.connect().await, router.connect().await);
    owner.run("CREATE TEMP TABLE items (shard_key varchar)").await;
    owner.run("INSERT INTO items VALUES ('k1'), ('k2'), ('k3'), ('k4')").await;
    assert_eq!(owner.rows("SELECT count(*) FROM items").await, ["4"]);
    assert_eq!(other.rows("SELECT count(*) FROM items").await, ["27"]);
    owner.run("DISCARD TEMP").await;
    assert_eq!(owner.rows("SELECT count(*) FROM items").await, ["27"]);
}

#[tokio::test]
async fn advisory_locks_exclude_for_as_long_as_postgres_holds_them() {
    let (_cluster, router) = start(2).await;
    let (holder, rival) = (router.connect().await, router.connect().await);
    let is_free = async || rival.rows("SELECT pg_try_advisory_xact_lock(7)").await == ["t"];
    for (take, release) in [
        ("SELECT pg_advisory_lock(7)", "SELECT pg_advisory_unlock(7)"),
        ("BEGIN; SELECT pg_advisory_lock(7); ROLLBACK", "DISCARD ALL"),
        ("BEGIN; SELECT n FROM items WHERE shard_key = 'k2'; SELECT pg_advisory_xact_lock(7)", "COMMIT"),
    ] {
        holder.run(take).await;
        assert!(!is_free().await, "{take}");
        holder.run(release).await;
        assert!(is_free().await, "{release}");
    }
    holder.run("SELECT pg_advisory_lock(7)").await;
    drop(holder);
    eventually("the lock is free", is_free).await;
}

#[tokio::test]
async fn a_scrolling_cursor_over_all_shards_outlives_its_transaction() {
    let (_cluster, router) = start(1).await;
    let client = router.connect().await;
    client.run("DECLARE c SCROLL CURSOR WITH HOLD FOR SELECT shard_key FROM items WHERE n = 1 ORDER BY 1").await;
    client.run("DELETE FROM items").await;
    for (direction, rows) in
        [("2", "k1 k2"), ("LAST", "k9"), ("BACKWARD 2", "k8 k7"), ("ALL", "k8 k9"), ("PRIOR", "k9")]
    {
        assert_eq!(client.rows(&format!("FETCH {direction} FROM c")).await.join(" "), rows);
    }
}

#[tokio::test]
async fn a_user_with_a_role_of_their_own_gains_no_rights() {
    let cluster = Cluster::new(3).await;
    let role = format!("reader_{}", cluster.name(0));
    for shard in 0..3 {
        let create =
            format!("DO $$ BEGIN CREATE ROLE {role} LOGIN PASSWORD 'p'; EXCEPTION WHEN duplicate_object THEN END $$");
        cluster.connect(shard).await.run(&create).await;
    }
    let user = format!("[[users]]\nname = 'reader'\npassword = 'r'\nshard_user = '{role}'\nshard_password = 'p'");
    let router = Router::start(Config::new(&cluster).database("pool_size = 1").append(&user)).await;
    let owner = router.connect().await;
    super::load(&owner).await;
    owner.run(&format!("GRANT SELECT, UPDATE ON items TO {role}; ALTER TABLE items ENABLE ROW LEVEL SECURITY")).await;
    owner.run("CREATE POLICY firsts ON items USING (n = 1)").await;
    let reader = connect(&router.url_as("reader", "r", "app")).await;
    reader.run("RESET ROLE; RESET SESSION AUTHORIZATION; UPDATE items SET note = 'seen'").await;
    assert_eq!(reader.rows("SELECT count(*) FROM items").await, ["9"]);
    assert_eq!(owner.rows("SELECT count(note), count(*) FROM items").await, ["9|27"]);
    for sql in ["SET ROLE postgres", "DELETE FROM items", "SELECT * FROM plain", "DELETE FROM shardwire.decisions"] {
        let error = reader.batch_execute(sql).await.unwrap_err();
        assert!(["42501", "0A000"].contains(&error.code().unwrap().code()), "{sql}: {error:?}");
    }
}

#[tokio::test]
async fn a_user_named_after_a_restricted_role_needs_a_shard_user() {
    let cluster = Cluster::new(1).await;
    let role = format!("clerk_{}", cluster.name(0));
    let config = || Config::new(&cluster).append(&format!("[[users]]\nname = '{role}'\npassword = 'c'"));
    let mut router = Router::start(config()).await;
    let (url, admin) = (router.url_as(&role, "c", "app"), router.connect().await);
    connect(&url).await;

    admin.run(&format!("CREATE ROLE {role}")).await;
    let told = try_connect(&url).await.unwrap_err();
    assert!(told.as_db_error().unwrap().message().contains("has no shard_user"), "{told:?}");
    for command in ["serve", "check"] {
        assert!(config().run(&[command]).await.failure().contains("has no shard_user"), "{command}");
    }
    let console = connect(&router.url_as("postgres", "secret", "shardwire")).await;
    assert!(console.error("RELOAD").await.message().contains("has no shard_user"));

    router.reconfigure(config().append("shard_user = 'postgres'"));
    console.run("RELOAD").await;
    assert_eq!(connect(&url).await.value("SELECT current_user").await, "postgres");
    admin.run(&format!("DROP ROLE {role}")).await;
}

#[tokio::test]
async fn the_postgres_database_lists_the_routers_databases_and_nothing_can_be_written_there() {
    let (cluster, router) = start(1).await;
    let client = connect(&router.url_as("postgres", "secret", "postgres")).await;
    for (name, exists) in [("app", true), ("missing", false), (cluster.name(0), false)] {
        let rows = client.query("SELECT 1 FROM pg_catalog.pg_database WHERE datname = $1", &[&name]).await.unwrap();
        assert_eq!(rows.len() == 1, exists, "{name}");
    }
    assert_eq!(client.batch_execute("CREATE TABLE t (n int)").await.unwrap_err().code().unwrap().code(), "0A000");
}

#[tokio::test]
async fn the_guard_warns_of_or_refuses_what_needs_several_shards() {
    let cluster = Cluster::new(3).await;
    let router = Router::start(Config::new(&cluster).database("multi_shard = 'refuse'")).await;
    super::load(&router.connect().await).await;
    let mut wire = router.wire().await;
    assert_eq!(frame::tags(&wire.query("SELECT count(*) FROM items WHERE shard_key = 'k1'").await), "TDCZ");
    assert_eq!(frame::error_code(&wire.query("SELECT count(*) FROM items").await).unwrap(), "0A000");
    for (choice, tags) in [("warn", "NTDCZ"), ("allow", "TDCZ")] {
        wire.query(&format!("SET shardwire.multi_shard = {choice}")).await;
        assert_eq!(frame::tags(&wire.query("SELECT count(*) FROM items").await), tags);
    }
    assert_eq!(frame::error_code(&wire.query("SET shardwire.multi_shard = maybe").await).unwrap(), "22023");
}

#[tokio::test]
async fn the_guard_warns_once_of_or_refuses_what_needs_several_colos() {
    let cluster = Cluster::new(3).await;
    let orgs = "[[sharded_tables]]\ndatabase = 'app'\ncolumn = 'org_id'";
    let router = Router::start(Config::new(&cluster).database("multi_colo = 'refuse'").append(orgs)).await;
    let mut wire = router.wire().await;
    wire.query("CREATE TABLE flows (shard_key int); CREATE TABLE members (org_id int)").await;
    for condition in ["true", "shard_key = 1 AND org_id = 1", "true /* pgdog_shard: 0 */"] {
        let sql = format!("SELECT count(*) FROM flows, members WHERE {condition}");
        assert_eq!(frame::error_code(&wire.query(&sql).await).unwrap(), "0A000");
        wire.query("SET shardwire.multi_colo = warn").await;
        assert_eq!(frame::tags(&wire.query(&sql).await), "NTDCZ");
        wire.query("RESET shardwire.multi_colo").await;
    }
}

#[tokio::test]
async fn an_update_of_pg_settings_follows_its_client_alone() {
    let (_cluster, router) = start(1).await;
    let (setter, other) = (router.connect().await, router.connect().await);
    let before = other.rows(ON_EVERY_SHARD).await;
    setter.run("UPDATE pg_settings SET setting = '9216' WHERE name = 'work_mem'").await;
    assert_eq!(other.rows(ON_EVERY_SHARD).await, before);
    assert_eq!(setter.rows(ON_EVERY_SHARD).await, ["9MB|"]);
}

#[tokio::test]
async fn currval_is_never_the_value_of_another_client() {
    let (_cluster, router) = start(1).await;
    let (mut first, mut second) = (router.wire().await, router.wire().await);
    first.query("CREATE TABLE counted (id serial)").await;
    first.query("INSERT INTO counted DEFAULT VALUES").await;
    assert_eq!(frame::rows(&first.query("SELECT currval('counted_id_seq'), lastval()").await), ["1|1"]);
    second.query("INSERT INTO counted DEFAULT VALUES").await;
    assert_eq!(frame::rows(&second.query("SELECT lastval()").await), ["2"]);
    assert_eq!(frame::rows(&first.query("SELECT currval('counted_id_seq')").await), ["1"]);
    let drawn = frame::rows(&first.query("SELECT nextval('counted_id_seq')").await);
    assert_eq!(frame::rows(&first.query("SELECT lastval()").await), drawn);
    assert_eq!(frame::error_code(&router.wire().await.query("SELECT lastval()").await).unwrap(), "55000");
}

#[tokio::test]
async fn new_defaults_of_the_database_reach_new_clients_alone() {
    const SHOWN: &str = "SELECT DISTINCT current_setting('search_path') FROM public.items";
    let (_cluster, router) = start(1).await;
    let old = router.connect().await;
    let before = old.rows(SHOWN).await;
    let name = router.url().rsplit('/').next().unwrap().to_owned();
    old.run(&format!("ALTER DATABASE {name} SET search_path = later")).await;
    assert_eq!(router.connect().await.rows(SHOWN).await, ["later"]);
    assert_eq!(old.rows(SHOWN).await, before);
}
