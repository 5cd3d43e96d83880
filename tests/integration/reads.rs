//! What reads over several shards cost and lock. Their answers are compared with Postgres's in `tests/cases`.

use futures_util::future::join_all;
use serde_json::Value;
use tokio_postgres::Client;

use crate::support::{Cluster, Config, Router, Sql};

const SCHEMA: &str = "
    CREATE TABLE runs (
        shard_key varchar, id int, state text, title text COLLATE \"en-US-x-icu\", cost numeric,
        parent_key varchar, parent_id int, plan int, PRIMARY KEY (shard_key, id)
    );
    CREATE TABLE steps (shard_key varchar NOT NULL, run int, ms int);
    CREATE TABLE plans (id int PRIMARY KEY, label text);
    CREATE TABLE settings (name text, value text);
    CREATE VIEW states AS SELECT state, count(*) AS n FROM runs GROUP BY state";

async fn cluster() -> Cluster {
    let cluster = Cluster::new(3).await;
    cluster.on_each(SCHEMA).await;
    cluster
}

fn config(cluster: &Cluster) -> Config {
    Config::new(cluster).database("reference_tables = [\"plans\"]")
}

/// Gives each shard one key, and deals the ids from `first` through `last` to the shards in turn. A run's parent has
/// the id before its own.
async fn add_runs(cluster: &Cluster, first: usize, last: usize) {
    for shard in 0..3 {
        let (key, parent_key) = (cluster.key_on(shard), cluster.key_on((shard + 2) % 3));
        let sql = format!(
            "INSERT INTO runs SELECT '{key}', n, 's' || n % 100, repeat('t', 40), n, '{parent_key}', n - 1
             FROM generate_series({first}, {last}) n WHERE n % 3 = {shard}"
        );
        cluster.connect(shard).await.run(&sql).await;
    }
}

async fn router_with_runs(count: usize, adjust: impl FnOnce(Config) -> Config) -> (Cluster, Router) {
    let cluster = cluster().await;
    add_runs(&cluster, 1, count).await;
    let router = Router::start(adjust(config(&cluster))).await;
    (cluster, router)
}

async fn begin(router: &Router) -> Client {
    let client = router.connect().await;
    client.run("BEGIN").await;
    client
}

#[tokio::test]
async fn the_explain_command_takes_values_and_reports_bad_sql() {
    let cluster = cluster().await;
    let (config, sql) = (config(&cluster), "SELECT * FROM runs WHERE shard_key = $1");
    assert!(config.run(&["explain", sql, &cluster.key_on(2)]).await.success().starts_with("Relay on shard 2"));
    assert!(config.run(&["explain", sql]).await.success().starts_with("Concatenate on shards 0, 1, 2"));
    assert!(
        config.run(&["explain", "SELECT nothing FROM runs"]).await.failure().contains("\"nothing\" does not exist")
    );
}

#[tokio::test]
async fn explain_shows_the_routers_plan_above_a_shards() {
    let (cluster, router) = router_with_runs(30, |config| config).await;
    let client = router.connect().await;
    let keyed = client.rows(&format!("EXPLAIN SELECT * FROM runs WHERE shard_key = '{}'", cluster.key_on(1))).await;
    assert_eq!((&*keyed[0], &*keyed[2]), ("Relay on shard 1", "  Plan on shard 1:"));
    client.run(&format!("SET app.tenant = '{}'", cluster.key_on(2))).await;
    let by_setting = client.rows("EXPLAIN SELECT * FROM runs WHERE shard_key = current_setting('app.tenant')").await;
    assert_eq!((&*by_setting[0], &*by_setting[2]), ("Relay on shard 2", "  Plan on shard 2:"));
    let planned = client.rows("EXPLAIN (COSTS off) SELECT count(*) / 0 FROM runs").await.join("\n");
    assert!(planned.starts_with("Finish on one shard") && planned.contains("Seq Scan on runs"), "{planned}");
    let write = "EXPLAIN DELETE FROM runs WHERE id IN (SELECT id FROM runs ORDER BY id LIMIT 4)";
    let planned = client.rows(write).await.join("\n");
    assert!(planned.matches("Plan on shard").count() == 2 && planned.contains("Delete on runs"), "{planned}");
    let analyzed = client.rows("EXPLAIN ANALYZE SELECT id FROM runs ORDER BY id LIMIT 4").await.join("\n");
    assert!((0..3).all(|shard| analyzed.contains(&format!("Shard {shard}: rows=4 time="))), "{analyzed}");
    assert!(analyzed.contains("Result: SELECT 4"), "{analyzed}");
}

/// The plan of a statement that has run, as JSON.
async fn analyzed(client: &Client, sql: &str) -> Value {
    let plans: Value =
        serde_json::from_str(&client.value(&format!("EXPLAIN (ANALYZE, FORMAT JSON) {sql}")).await).unwrap();
    plans[0]["Plan"].clone()
}

fn rows_moved(plan: &Value) -> u64 {
    plan["Actual Rows"].as_u64().unwrap_or(0)
        + plan["Plans"].as_array().into_iter().flatten().map(rows_moved).sum::<u64>()
}

#[tokio::test]
async fn explain_gives_the_rows_that_an_exchange_should_move_and_did() {
    let (cluster, router) = router_with_runs(300, |config| config).await;
    cluster.on_each("ANALYZE").await;
    let plan = analyzed(&router.connect().await, "SELECT rank() OVER (ORDER BY cost) FROM runs").await;
    let gather = &plan["Plans"][0];
    assert_eq!(gather["Node Type"], "Gather input 1 on shards 0, 1, 2");
    assert_eq!((&gather["Estimated Rows"], &gather["Actual Rows"]), (&300.into(), &300.into()));

    let write = "WITH gone AS (DELETE FROM runs WHERE id <= 10 RETURNING id)
        UPDATE runs SET cost = (SELECT max(id) FROM gone) WHERE id > 280 RETURNING title";
    let plan = analyzed(&router.connect().await, write).await;
    assert_eq!((&plan["Actual Rows"], &plan["Plans"][0]["Plans"][0]["Actual Rows"]), (&20.into(), &10.into()));
    let write = "INSERT INTO runs (shard_key, id) SELECT shard_key || '+', -id FROM runs WHERE id > 290
        ON CONFLICT DO NOTHING RETURNING title";
    assert_eq!(analyzed(&router.connect().await, write).await["Actual Rows"], 10);
    let write = "UPDATE runs a SET cost = b.cost FROM runs b WHERE b.id = a.id + 1 AND b.id > 295";
    let plan = analyzed(&router.connect().await, write).await;
    assert_eq!((&plan["Actual Rows"], &plan["Plans"][0]["Actual Rows"]), (&5.into(), &5.into()));
}

#[tokio::test]
async fn a_list_of_keys_visits_only_their_shards() {
    let (cluster, router) = router_with_runs(9, |config| config).await;
    let client = router.connect().await;
    let keys = format!("'{}', '{}'", cluster.key_on(0), cluster.key_on(2));
    cluster.forget_statements().await;
    assert_eq!(
        client.rows(&format!("SELECT id FROM runs WHERE shard_key IN ({keys}) ORDER BY id LIMIT 3")).await,
        ["2", "3", "5"]
    );
    assert_eq!(cluster.shards_that_ran("runs").await, [0, 2]);
}

#[tokio::test]
async fn only_what_is_needed_is_moved() {
    let (cluster, router) = router_with_runs(30_000, |config| config).await;
    let client = router.connect().await;
    client
        .run(&format!(
            "INSERT INTO steps VALUES ('{}', 77, 1); INSERT INTO settings VALUES ('a', 's7')",
            cluster.key_on(0)
        ))
        .await;
    cluster.on_each("CREATE INDEX ON runs (id); ANALYZE").await;
    let parent = format!(
        "SELECT p.cost FROM runs c JOIN runs p ON p.shard_key = c.parent_key AND p.id = c.parent_id
         WHERE c.shard_key = '{}' AND c.id = 300",
        cluster.key_on(0)
    );
    for (sql, expected) in [
        (&*parent, "299"),
        ("SELECT count(*) FROM (SELECT state FROM runs UNION SELECT shard_key FROM steps) both_kinds", "101"),
        ("SELECT cost FROM runs JOIN steps ON run = id WHERE cost > 0", "77"),
        ("WITH priced AS (SELECT id, cost FROM runs) SELECT cost FROM priced, steps WHERE id = run", "77"),
        ("SELECT count(*) FROM runs JOIN settings ON value = state", "300"),
        ("SELECT sum(cost) FROM runs GROUP BY state ORDER BY 1 DESC LIMIT 1", "4515000"),
        ("SELECT count(DISTINCT state) FROM runs", "100"),
        ("SELECT * FROM (SELECT id FROM runs ORDER BY id DESC) sorted LIMIT 1", "30000"),
        ("SELECT count(*) FROM (SELECT id FROM runs ORDER BY id) sorted", "30000"),
        ("SELECT (SELECT cost FROM runs WHERE id = c.parent_id) FROM runs c ORDER BY id DESC LIMIT 1", "29999"),
        ("SELECT p.cost FROM runs c LEFT JOIN runs p ON p.id = c.parent_id ORDER BY c.id DESC LIMIT 1", "29999"),
        ("SELECT id FROM runs ORDER BY title, id DESC LIMIT 1", "30000"),
        ("SELECT count(*) FROM runs WHERE cost > (SELECT avg(cost) FROM runs)", "15000"),
        (
            "SELECT p.id FROM (SELECT * FROM runs ORDER BY id DESC LIMIT 1) c LEFT JOIN runs p ON p.id = c.parent_id",
            "29999",
        ),
    ] {
        assert_eq!(client.value(sql).await, expected, "{sql}");
        let plan = analyzed(&client, sql).await;
        assert!(rows_moved(&plan) < 1000, "{sql}\n{plan:#}");
    }
}

#[tokio::test]
async fn memory_does_not_grow_with_the_rows_that_are_merged_grouped_or_moved() {
    const ALLOWED_GROWTH: u64 = 10 << 20;
    let (cluster, router) =
        router_with_runs(30_000, |config| config.server("gather_bytes_per_statement = 1000000")).await;
    let client = router.connect().await;
    let mut peaks = Vec::new();
    for count in [30_000, 300_000] {
        if count > 30_000 {
            add_runs(&cluster, 30_001, count).await;
        }
        assert_eq!(client.execute("SELECT * FROM runs ORDER BY cost DESC", &[]).await.unwrap(), count as u64);
        assert_eq!(client.rows("SELECT state, avg(cost) FROM runs GROUP BY 1").await.len(), 100);
        assert_eq!(client.value("SELECT length(string_agg(title, '')) / 40 FROM runs").await, count.to_string());
        peaks.push(router.peak_memory());
    }
    assert!(peaks[1] < peaks[0] + ALLOWED_GROWTH, "{peaks:?}");
}

#[tokio::test]
async fn more_clients_than_connections_all_finish() {
    let (_cluster, router) = router_with_runs(300, |config| config.database("pool_size = 2")).await;
    let work = async |number: usize| {
        let client = router.connect().await;
        for round in 0..10 {
            let sql = format!("SELECT count(*) + {number} * {round} FROM runs c JOIN runs p ON p.id = c.parent_id");
            assert_eq!(client.value(&sql).await, (299 + number * round).to_string());
        }
    };
    join_all((0..8).map(work)).await;
}

#[tokio::test]
async fn workers_lock_only_the_rows_that_they_are_given() {
    let (_cluster, router) = router_with_runs(12, |config| config).await;
    let next = "SELECT id FROM runs ORDER BY id LIMIT 2 FOR UPDATE SKIP LOCKED";
    let (first, second, third, last) =
        (begin(&router).await, begin(&router).await, begin(&router).await, begin(&router).await);
    assert_eq!(first.rows(next).await, ["1", "2"]);
    assert_eq!(second.rows(&format!("WITH next AS ({next}) SELECT id FROM next ORDER BY id")).await, ["3", "4"]);
    assert_eq!(third.rows("SELECT id FROM runs LIMIT 5 FOR UPDATE SKIP LOCKED").await.len(), 5);
    assert_eq!(last.rows("SELECT id FROM runs FOR UPDATE SKIP LOCKED").await.len(), 3);
}

#[tokio::test]
async fn workers_lock_no_surplus_under_a_collation_or_a_computed_limit() {
    let (_cluster, router) = router_with_runs(12, |config| config).await;
    let (first, second, last) = (begin(&router).await, begin(&router).await, begin(&router).await);
    assert_eq!(first.rows("SELECT id FROM runs ORDER BY title, id LIMIT 2 FOR UPDATE SKIP LOCKED").await, ["1", "2"]);
    let computed = "SELECT id FROM runs ORDER BY id LIMIT (SELECT count(*) / 6 FROM runs) FOR UPDATE SKIP LOCKED";
    assert_eq!(second.rows(computed).await, ["3", "4"]);
    assert_eq!(last.rows("SELECT id FROM runs FOR UPDATE SKIP LOCKED").await.len(), 8);
}

#[tokio::test]
async fn row_security_and_rights_on_views_hold_in_every_plan() {
    let cluster = cluster().await;
    add_runs(&cluster, 1, 30).await;
    cluster.connect(0).await.run("CREATE ROLE reads_tenant LOGIN PASSWORD 'p'").await;
    cluster
        .on_each(
            "GRANT SELECT ON runs, steps TO reads_tenant;
             CREATE VIEW step_count AS SELECT count(*) FROM steps;
             ALTER TABLE runs ENABLE ROW LEVEL SECURITY;
             CREATE POLICY own ON runs USING (id <= current_setting('app.last')::int)",
        )
        .await;
    let user = "[[users]]\nname = \"tenant\"\npassword = \"p\"\nshard_user = \"reads_tenant\"\nshard_password = \"p\"";
    let router = Router::start(config(&cluster).append(user)).await;
    let client = crate::support::connect(&router.url_as("tenant", "p", "app")).await;
    client.run("SET app.last = 7").await;
    assert_eq!(client.value("SELECT count(*) FROM runs").await, "7");
    assert_eq!(client.value("SELECT count(*) FROM runs c JOIN runs p ON p.id = c.parent_id").await, "6");
    assert_eq!(client.code("SELECT * FROM step_count").await, "42501");
    assert_eq!(client.code("SELECT * FROM states").await, "42501");
    cluster.on_each("GRANT SELECT ON states TO reads_tenant").await;
    // This login cannot become the view's owner, whom the policy does not bind.
    assert_eq!(client.code("SELECT * FROM states").await, "0A000");

    let admin = router.connect().await;
    admin.run("SET app.last = 7; SET ROLE reads_tenant").await;
    let sql = "SELECT (SELECT sum(n) FROM states), count(*), current_user FROM runs";
    assert_eq!(admin.rows(sql).await, ["30|7|reads_tenant"]);
    assert_eq!(admin.code("SELECT * FROM step_count").await, "42501");
}

#[tokio::test]
async fn a_join_locks_the_rows_that_it_returns_in_each_table() {
    let (_cluster, router) = router_with_runs(12, |config| config).await;
    let (first, last) = (begin(&router).await, begin(&router).await);
    let sql = "SELECT c.id, p.id FROM runs c JOIN runs p ON p.id = c.id + 6 ORDER BY c.id LIMIT 2 FOR UPDATE";
    assert_eq!(first.rows(sql).await, ["1|7", "2|8"]);
    let free = last.rows("SELECT id FROM runs ORDER BY id FOR UPDATE SKIP LOCKED").await;
    assert_eq!(free, ["3", "4", "5", "6", "9", "10", "11", "12"]);
}
