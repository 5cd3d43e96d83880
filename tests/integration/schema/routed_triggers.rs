//! Triggers and policies that the router runs: under races, and against sessions that try to get past them.

use futures_util::future::join_all;

use super::Setup;
use crate::support::Sql;

const AUDIT: &str = "CREATE TABLE audit (key text, was text, became text);
    CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN INSERT INTO audit VALUES (NEW.shard_key, OLD.note, NEW.note); RETURN NULL; END $$;
    CREATE TRIGGER audit AFTER UPDATE ON jobs FOR EACH ROW EXECUTE FUNCTION audit();
    CREATE FUNCTION step() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN NEW.note := coalesce(OLD.note::int, 0) + (SELECT id FROM settings); RETURN NEW; END $$;
    CREATE TRIGGER step BEFORE UPDATE ON jobs FOR EACH ROW EXECUTE FUNCTION step()";

#[tokio::test]
async fn racing_writers_lose_no_audit_row() {
    let setup = Setup::new().await;
    setup.client.run(AUDIT).await;
    let write = async |writer: usize| {
        let client = setup.router.connect().await;
        for round in 0..6 {
            let key = setup.cluster.key_on((writer + round) % 3);
            let one = format!("UPDATE jobs SET note = '' WHERE shard_key = '{key}'");
            client
                .run(&if round % 2 == 0 { one } else { format!("BEGIN; {one}; ROLLBACK; UPDATE jobs SET note = ''") })
                .await;
        }
    };
    join_all((0..4).map(write)).await;
    // Each row has counted its updates, and the audit has each step once.
    let steps = "SELECT count(*), count(DISTINCT became), max(became::int), bool_and(became::int = coalesce(was::int, 0) + 1) \
        FROM audit WHERE key = 'KEY'";
    assert_eq!(setup.for_each_key(steps).await, ["16|16|16|t"; 3]);
    assert_eq!(setup.for_each_key("SELECT note FROM jobs WHERE shard_key = 'KEY'").await, ["16"; 3]);
    for table in ["shardwire.firings", "shardwire.trigger_results"] {
        assert_eq!(setup.counts(table).await, ["0"; 3]);
    }
}

#[tokio::test]
async fn no_session_gets_past_a_trigger_or_a_policy() {
    let setup = Setup::new().await;
    setup.client.run(AUDIT).await;
    let direct = setup.cluster.connect(1).await;
    assert_eq!(direct.code("UPDATE jobs SET note = '9'").await, "0A000");
    setup.client.run("DROP TRIGGER step ON jobs").await;
    assert_eq!(direct.code("UPDATE jobs SET note = '9'").await, "0A000");
    assert_eq!(direct.code("SELECT shardwire.take_firings('guess')").await, "42501");
    setup.client.run("DROP TRIGGER audit ON jobs").await;
    direct.run("UPDATE jobs SET note = '9'").await;
    assert_eq!(
        direct.value("SELECT count(*) FROM pg_proc WHERE proname IN ('audit', 'step') AND prosrc ~ 'shardwire'").await,
        "0"
    );

    let policy = "GRANT SELECT ON jobs, settings TO pg_monitor; ALTER TABLE jobs ENABLE ROW LEVEL SECURITY;
        CREATE POLICY unblocked ON jobs USING (NOT EXISTS (SELECT FROM settings WHERE id = jobs.id))";
    setup.client.run(&format!("{policy}; SET ROLE pg_monitor")).await;
    assert_eq!(setup.client.value("SELECT count(*) FROM jobs").await, "0");
    let lookup = direct.value("SELECT substring(qual FROM 'staged_lookup..([0-9a-f]+)') FROM pg_policies").await;
    direct.run(&format!("SET ROLE pg_monitor; SET shardwire.lookup_{lookup} = '{}[]'", "0".repeat(64))).await;
    assert_eq!(direct.code("SELECT count(*) FROM jobs").await, "0A000");
}

#[tokio::test]
async fn no_role_can_forge_a_firing() {
    let setup = Setup::new().await;
    let client = &setup.client;
    client.run(AUDIT).await;
    let forger = "ALTER FUNCTION audit SECURITY DEFINER; DROP TRIGGER step ON jobs; GRANT ALL ON jobs TO pg_monitor;
        CREATE FUNCTION touch() RETURNS void LANGUAGE sql SECURITY DEFINER AS $$ UPDATE jobs SET id = 1 $$;
        CREATE TABLE bait (role text); GRANT ALL ON bait TO pg_monitor;
        CREATE FUNCTION forge() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            PERFORM shardwire.note_firing(NEW.role::name, 0 + TG_ARGV[0]::int, 'audit', 'UPDATE', NULL, '(forged,1,)');
            RETURN NULL; END $$";
    client.run(forger).await;
    let (owner, jobs) = (client.value("SELECT current_user").await, client.value("SELECT 'jobs'::regclass::oid").await);
    client.run(&format!("CREATE TRIGGER forge AFTER INSERT ON bait FOR EACH ROW EXECUTE FUNCTION forge({jobs})")).await;
    let forge =
        |role: &str, next: &str| format!("SET LOCAL ROLE pg_monitor; INSERT INTO bait VALUES ('{role}'); {next}");
    let update = "UPDATE jobs SET note = 'real'";
    assert_eq!(client.code(&forge(&owner, update)).await, "23514");
    assert_eq!(client.code(&forge("pg_monitor", update)).await, "42501");
    assert_eq!(client.code(&forge("pg_monitor", "")).await, "0A000");
    assert_eq!(client.code("SET LOCAL ROLE pg_monitor; CREATE TEMP TABLE kept (role shardwire.caller)").await, "42501");
    client.run(&format!("SET LOCAL ROLE pg_monitor; {update}")).await;
    assert_eq!(client.value("SELECT count(*), min(became), max(became) FROM audit").await, "3|real|real");

    // Nor does a firing get the rights of the routine during which the router finds it.
    client.run("ALTER FUNCTION audit SECURITY INVOKER").await;
    assert_eq!(client.code(&forge("pg_monitor", "SELECT touch()")).await, "42501");
    assert_eq!(client.value("SELECT count(*) FROM audit").await, "3");
}
