use super::Setup;
use crate::support::Sql;

fn trigger(table: &str, body: &str) -> String {
    format!(
        "CREATE OR REPLACE FUNCTION react() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {body}; RETURN NEW; END $$;
         CREATE OR REPLACE TRIGGER react BEFORE INSERT ON {table} FOR EACH ROW EXECUTE FUNCTION react()"
    )
}

const IS_ROUTED: &str = "SELECT prosrc ~ 'shardwire.(note_firing|trigger_result)' FROM pg_proc WHERE proname = 'react'";

async fn assert_routed(setup: &Setup, triggers: impl IntoIterator<Item = String>) {
    let shard = setup.cluster.connect(1).await;
    for sql in triggers {
        setup.client.run(&format!("DROP FUNCTION IF EXISTS react CASCADE; {sql}")).await;
        assert_eq!(shard.value(IS_ROUTED).await, "t", "{sql}");
    }
}

const LOG: &str = "CREATE TABLE log (id int, shard_key varchar); CREATE TABLE seats (org_id bigint, n int);
    CREATE FUNCTION note(number int, key varchar) RETURNS void LANGUAGE sql AS 'INSERT INTO log VALUES (number, key)'";

#[tokio::test]
async fn triggers_that_would_misplace_rows_run_in_the_router() {
    let setup = Setup::new().await;
    setup.client.run(LOG).await;
    let doubling: String = (0..40).map(|n| format!(", a{} AS (SELECT * FROM a{n} p, a{n} q)", n + 1)).collect();
    let cases = [
        trigger("jobs", "NEW.shard_key := lower(NEW.shard_key)"),
        trigger("jobs", "SELECT 'other' INTO NEW.shard_key"),
        trigger("jobs", "NEW := jsonb_populate_record(NEW, '{}')"),
        trigger("jobs", "INSERT INTO log VALUES (1, NEW.note)"),
        trigger("jobs", "PERFORM note(1, NEW.note)"),
        trigger("jobs", "UPDATE log SET shard_key = 'other'"),
        trigger("jobs", "UPDATE log SET id = id + 1 WHERE shard_key = 'total'"),
        trigger("jobs", "DELETE FROM log l WHERE id = 1 AND l.shard_key = NEW.note"),
        trigger("jobs", "INSERT INTO log SELECT 1, shard_key FROM (SELECT 'z' AS shard_key) s"),
        trigger("jobs", "INSERT INTO log SELECT 1, shard_key FROM plans"),
            trigger("jobs", "INSERT INTO log VALUES (1, CASE WHEN true THEN NEW.shard_key ELSE 'z' END)"),
            trigger("jobs", "NEW := NULL; INSERT INTO log VALUES (1, NEW.shard_key)").replace("BEFORE", "AFTER"),
            trigger("jobs", "DECLARE r record; BEGIN FOR r IN EXECUTE 'SELECT 1 FROM jobs' LOOP RAISE 'taken'; END LOOP; END"),
            trigger(
                "jobs",
                "DECLARE k varchar; BEGIN UPDATE jobs SET note = 'z' WHERE shard_key = NEW.shard_key AND note = NEW.shard_key
                 RETURNING note INTO k; INSERT INTO log VALUES (1, k); END",
            ),
        trigger("jobs", "INSERT INTO log VALUES (1, NEW.shard_key)").replace("BEFORE INSERT", "AFTER DELETE"),
        trigger("jobs", &format!("PERFORM FROM (WITH a0 AS (TABLE log){doubling} TABLE a40) s")),
        trigger("jobs", "UPDATE seats SET n = n + 1 WHERE org_id = NEW.id + 1"),
        trigger("jobs", "UPDATE plans SET label = 'used'"),
        trigger("jobs", "INSERT INTO settings VALUES (NEW.id)"),
        trigger("jobs", "PERFORM FROM plans, settings"),
        trigger("jobs", "EXECUTE NEW.note"),
        trigger("settings", "INSERT INTO log VALUES (1, NEW.value)"),
        trigger("plans", "INSERT INTO log VALUES (1, NEW.label)"),
        trigger("plans", "NEW.label := clock_timestamp()"),
    ];
    assert_routed(&setup, cases).await;
}

#[tokio::test]
async fn triggers_that_keep_to_their_key_work() {
    let setup = Setup::new().await;
    setup.client.run(LOG).await;
    let bodies = [
        "INSERT INTO log (shard_key) VALUES (coalesce(NEW.shard_key, OLD.shard_key))",
        "PERFORM note(NEW.id, NEW.shard_key)",
        "INSERT INTO log VALUES (1, CASE WHEN TG_OP = 'DELETE' THEN OLD.shard_key ELSE NEW.shard_key::text END);
         UPDATE log SET id = 2 WHERE shard_key = NEW.shard_key AND id = 1",
        "INSERT INTO log SELECT j.id, j.shard_key FROM jobs j, plans WHERE j.shard_key = NEW.shard_key AND j.id = 1",
    ];
    for (body, id) in bodies.iter().zip(2..) {
        setup.client.run(&trigger("jobs", &format!("NEW.note := now(); {body}"))).await;
        setup.for_each_key(&format!("INSERT INTO jobs VALUES ('KEY', {id})")).await;
        assert_eq!(setup.cluster.connect(1).await.value(IS_ROUTED).await, "f", "{body}");
    }
    assert_eq!(setup.for_each_key("SELECT count(*) FROM log WHERE shard_key = 'KEY'").await, ["4", "4", "4"]);
}

const HELPERS: &str = "CREATE VIEW entries AS SELECT shard_key AS owner, id FROM log;
    CREATE VIEW total AS SELECT min(shard_key) AS owner, count(*) AS n FROM log;
    CREATE FUNCTION logged(key text) RETURNS bigint LANGUAGE sql AS 'SELECT count(*) FROM log WHERE shard_key = $1';
    CREATE FUNCTION hidden(shard_key text) RETURNS bigint LANGUAGE sql
        AS 'SELECT count(*) FROM log l WHERE l.shard_key = shard_key';
    CREATE FUNCTION moved(key text) RETURNS bigint LANGUAGE plpgsql
        AS $$ BEGIN $1 := 'z'; RETURN (SELECT count(*) FROM log WHERE shard_key = key); END $$;
    CREATE FUNCTION of_job(job jobs) RETURNS void LANGUAGE plpgsql
        AS $$ BEGIN INSERT INTO log VALUES (1, job.shard_key); END $$;
    CREATE FUNCTION compiled() RETURNS bigint RETURN (SELECT count(*) FROM log);
    CREATE PROCEDURE swap(INOUT key varchar) LANGUAGE plpgsql AS $$ BEGIN key := 'z'; END $$;
    CREATE PROCEDURE keep(key varchar) LANGUAGE sql AS 'INSERT INTO log VALUES (1, key)'";

fn statement_trigger(body: &str) -> String {
    trigger("jobs", body).replace("BEFORE", "AFTER").replace("FOR EACH ROW", "REFERENCING NEW TABLE added")
}

#[tokio::test]
async fn triggers_that_would_miss_rows_of_other_shards_run_in_the_router() {
    let setup = Setup::new().await;
    setup.client.run(&format!("{LOG}; {HELPERS}")).await;
    let by_k = "DELETE FROM log WHERE shard_key = k";
    let rows = [
        "UPDATE log SET id = 1 WHERE id = NEW.id",
        "IF EXISTS (SELECT FROM jobs WHERE note = NEW.note) THEN RAISE 'taken'; END IF",
        "NEW.id := (SELECT max(id) + 1 FROM jobs)",
        "NEW.id := max(id) + 1 FROM jobs",
        "SELECT max(id) + 1 INTO NEW.id FROM jobs",
        "RAISE NOTICE '%', (SELECT count(*) FROM log)",
        "DECLARE n int := (SELECT count(*) FROM log); BEGIN END",
        "DECLARE c CURSOR FOR SELECT FROM log; BEGIN END",
        "FOR n IN 1..(SELECT count(*) FROM log) LOOP END LOOP",
        "DELETE FROM log WHERE shard_key = NEW.shard_key OR id = 1",
        "DELETE FROM log WHERE NOT shard_key = NEW.shard_key",
        "DELETE FROM log WHERE shard_key NOT IN (NEW.shard_key)",
        "DELETE FROM log WHERE shard_key IN (NEW.shard_key, 'z')",
        "DELETE FROM log WHERE shard_key = NEW.shard_key::varchar(1)",
        "DELETE FROM log WHERE shard_key = NEW.shard_key IS NOT TRUE",
        "DELETE FROM log WHERE shard_key = NEW.shard_key AND id IN (SELECT id FROM jobs)",
        "DELETE FROM log l WHERE NOT EXISTS (SELECT WHERE l.shard_key = NEW.shard_key)",
        "DELETE FROM log l USING jobs j WHERE j.shard_key = NEW.shard_key AND j.id = l.id",
        "PERFORM FROM log l LEFT JOIN plans ON l.shard_key = NEW.shard_key",
        "PERFORM FROM log l FULL JOIN jobs j USING (shard_key) WHERE shard_key = NEW.shard_key",
        "PERFORM FROM log a JOIN log b ON a.shard_key = b.shard_key",
        "PERFORM FROM log new WHERE new.shard_key = new.shard_key",
        "PERFORM FROM (SELECT * FROM log LIMIT 1) l WHERE shard_key = NEW.shard_key",
        "PERFORM FROM (SELECT shard_key, rank() OVER (ORDER BY id) FROM log) l WHERE shard_key = NEW.shard_key",
        "PERFORM FROM log WHERE shard_key = NEW.shard_key UNION SELECT FROM jobs",
        "PERFORM FROM total WHERE owner = NEW.shard_key",
        "WITH gone AS (DELETE FROM log RETURNING *) SELECT id INTO NEW.id FROM gone WHERE shard_key = NEW.shard_key",
        "MERGE INTO log USING plans p ON log.id = p.id WHEN MATCHED THEN DELETE",
        "PERFORM logged(NEW.note)",
        "PERFORM hidden(NEW.shard_key)",
        "PERFORM moved(NEW.shard_key)",
        &format!("DECLARE k text := NEW.shard_key; BEGIN LOOP {by_k}; k := 'z'; END LOOP; END"),
        &format!("DECLARE k text := NEW.shard_key; BEGIN DECLARE k text := 'z'; BEGIN {by_k}; END; END"),
        &format!("DECLARE k text := NEW.shard_key; a ALIAS FOR k; BEGIN a := 'z'; {by_k}; END"),
        &format!("<<b>> DECLARE k text := NEW.shard_key; BEGIN b.k := 'z'; {by_k}; END"),
        &format!("DECLARE k varchar := NEW.shard_key; BEGIN CALL swap(k); {by_k}; END"),
        &format!("DECLARE k text := NEW.shard_key; BEGIN GET DIAGNOSTICS k = ROW_COUNT; {by_k}; END"),
        &format!(
            "DECLARE k text := NEW.shard_key; BEGIN FOREACH k IN ARRAY '{{z}}'::text[] LOOP {by_k}; END LOOP; END"
        ),
        "DECLARE shard_key text := NEW.shard_key; BEGIN DELETE FROM log WHERE shard_key = NEW.shard_key; END",
    ];
    let statements = [
        "DELETE FROM log",
        "IF (SELECT count(*) FROM added) > 2 THEN RAISE 'too many'; END IF",
        "INSERT INTO log SELECT count(*), shard_key FROM added GROUP BY shard_key LIMIT 1",
        "INSERT INTO log SELECT a.id, a.shard_key FROM added a, added b",
        "INSERT INTO log SELECT id, shard_key FROM jobs",
        "INSERT INTO log SELECT id, shard_key FROM added; IF NOT FOUND THEN RAISE 'none'; END IF",
    ];
    let untied = rows.iter().map(|body| trigger("jobs", body)).chain(statements.map(statement_trigger));
    let others = [
        trigger("jobs", "PERFORM compiled()"),
        trigger("jobs", "TRUNCATE log"),
        trigger("jobs", "EXECUTE 'DELETE FROM log'"),
        trigger("jobs", "DECLARE r ALIAS FOR NEW; BEGIN r.shard_key := 'z'; END"),
        trigger("jobs", "CALL swap(NEW.shard_key)"),
        trigger("jobs", "RETURN ROW('z', 1, '')::jobs"),
        trigger("plans", "DELETE FROM log; IF FOUND THEN NEW.label := 'used'; END IF"),
        statement_trigger("RAISE NOTICE 'once'"),
    ];
    assert_routed(&setup, untied.chain(others)).await;
    let cases = [
        (trigger("jobs", "NULL").replace("EXECUTE", "WHEN (logged('z') > 0) EXECUTE"), "only one shard's rows"),
        (trigger("jobs", "DELETE FROM log;\n ASSERT pg_trigger_depth() = 1"), "(function \"react\", line 2)"),
        (trigger("jobs", "CREATE TABLE more ()"), "changes the schema"),
        (
            "CREATE FUNCTION seen() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM note(1, 'ddl'); END $$;
             CREATE EVENT TRIGGER seen ON sql_drop EXECUTE FUNCTION seen()"
                .into(),
            "event trigger",
        ),
        ("ALTER TABLE jobs ADD CHECK (logged(note) < 9)".into(), "only one shard's rows"),
    ];
    setup.refuses(&cases.iter().map(|(sql, words)| (sql.as_str(), *words)).collect::<Vec<_>>()).await;
}

#[tokio::test]
async fn a_key_is_followed_through_joins_variables_and_calls() {
    let setup = Setup::new().await;
    setup.client.run(&format!("{LOG}; {HELPERS}")).await;
    let add = "INSERT INTO log VALUES (1, NEW.shard_key)";
    // Each of these adds one row to the log.
    let rows = [
        "INSERT INTO log SELECT coalesce(max(id), 0) + 1, NEW.shard_key FROM log WHERE shard_key = NEW.shard_key",
        "INSERT INTO log SELECT 1, j.shard_key FROM jobs j LEFT JOIN log l USING (shard_key)
            WHERE j.shard_key IN (NEW.shard_key, OLD.shard_key) LIMIT 1",
        "DECLARE k jobs.shard_key%TYPE; BEGIN IF TG_OP = 'DELETE' THEN k := OLD.shard_key; ELSE k = NEW.shard_key; END IF;
            INSERT INTO log VALUES (1, k); END",
        "DECLARE r record; BEGIN r := coalesce(NEW, OLD); INSERT INTO log VALUES (1, r.shard_key); END",
        "DECLARE r jobs%ROWTYPE; BEGIN FOR r IN SELECT * FROM jobs WHERE shard_key = NEW.shard_key AND id = 1 LOOP
            PERFORM note(key => r.shard_key, number => 1); END LOOP; END",
        "PERFORM of_job(NEW)",
        "CALL keep(NEW.shard_key)",
        "WITH own AS (SELECT * FROM jobs WHERE id = 1) INSERT INTO log SELECT id, shard_key FROM own
            WHERE shard_key = NEW.shard_key",
        "MERGE INTO log USING (SELECT NEW.shard_key AS k) s ON log.shard_key = s.k AND id < 0
            WHEN NOT MATCHED THEN INSERT VALUES (1, s.k)",
        &format!("IF logged(NEW.shard_key) > 99 THEN RAISE EXCEPTION 'full: %', NEW.id USING HINT = 'wait'; END IF; {add}"),
        &format!("IF EXISTS (SELECT FROM entries WHERE owner = NEW.shard_key) THEN {add}; END IF"),
        &format!(
            "UPDATE log l SET id = (SELECT count(*) FROM jobs j WHERE j.shard_key = l.shard_key)
                WHERE (l.shard_key = NEW.shard_key AND id < 0) OR l.shard_key = OLD.shard_key;
             IF NOT FOUND THEN {add}; END IF"
        ),
    ];
    let statements = [
        "INSERT INTO log SELECT id, shard_key FROM added",
        "INSERT INTO log SELECT count(*), shard_key FROM added GROUP BY shard_key;
         UPDATE log SET id = n FROM (SELECT shard_key AS k, count(*) AS n FROM added GROUP BY 1) a WHERE shard_key = k",
    ];
    let triggers = rows.iter().map(|body| trigger("jobs", body)).chain(statements.map(statement_trigger));
    let shard = setup.cluster.connect(1).await;
    for (sql, count) in triggers.zip(1..) {
        setup.client.run(&format!("DROP TRIGGER IF EXISTS react ON jobs; {sql}")).await;
        setup.for_each_key(&format!("INSERT INTO jobs VALUES ('KEY', {count} + 1)")).await;
        let logged = setup.for_each_key("SELECT count(*) FROM log WHERE shard_key = 'KEY'").await;
        assert_eq!(logged, vec![count.to_string(); 3], "{sql}");
        // What a statement's trigger groups may have come in several batches.
        assert_eq!(shard.value(IS_ROUTED).await == "t", sql.contains("GROUP BY"), "{sql}");
    }
    setup.client.run(&trigger("plans", "DELETE FROM log WHERE id <> NEW.id").replace("react", "purge")).await;
    setup.client.run("INSERT INTO plans VALUES (-1)").await;
    assert_eq!(setup.counts("log").await, ["0", "0", "0"]);
}

#[tokio::test]
async fn check_names_a_trigger_that_the_home_shard_does_not_have() {
    let setup = Setup::new().await;
    setup.cluster.connect(2).await.run(&trigger("jobs", "PERFORM FROM jobs")).await;
    let output = setup.router.config().run(&["check"]).await.failure();
    assert!(output.contains("trigger react on public.jobs is on shard 2"), "{output}");
}

#[tokio::test]
async fn check_names_all_unsound_code_and_writes_that_reach_it_are_refused() {
    let mut setup = Setup::new().await;
    setup.client.run(LOG).await;
    let unsound = "ALTER TABLE log ADD FOREIGN KEY (shard_key, id) REFERENCES jobs ON DELETE CASCADE;
        CREATE FUNCTION every_job() RETURNS bigint LANGUAGE sql AS 'SELECT count(*) FROM jobs';
        ALTER TABLE seats ENABLE ROW LEVEL SECURITY, ALTER n SET DEFAULT every_job();
        CREATE POLICY busy ON seats USING (n < every_job());
        CREATE TABLE turns (shard_key text, n int GENERATED ALWAYS AS IDENTITY (CYCLE))";
    setup.cluster.on_each(unsound).await;
    setup.cluster.on_each(&trigger("log", "PERFORM every_job()").replace("BEFORE INSERT", "AFTER DELETE")).await;
    let output = setup.router.config().run(&["check"]).await.failure();
    for name in ["trigger \"react\"", "policy of table \"seats\"", "column \"n\"", "turns_n_seq", "4 problems"] {
        assert!(output.contains(name), "{name} is not in {output}");
    }
    setup.router.restart().await;
    let client = setup.router.connect().await;
    for sql in ["DELETE FROM log", "DELETE FROM jobs", "INSERT INTO turns VALUES ('a')"] {
        assert_eq!(client.code(sql).await, "0A000", "{sql}");
    }
}
