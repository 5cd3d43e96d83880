//! What reads over several shards cost and lock. Their answers are compared with Postgres's in `tests/cases`.

use futures_util::future::join_all;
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
async fn each_kind_of_read_gets_its_cheapest_plan() {
    let cluster = cluster().await;
    let config = config(&cluster);
    let mut plans = String::new();
    for sql in [
        "SELECT * FROM runs JOIN steps USING (shard_key) WHERE shard_key = 'a'",
        "SELECT id FROM runs WHERE shard_key IN ('a', 'b', 'c')",
        "SELECT state FROM runs ORDER BY cost DESC, id LIMIT 10 OFFSET 20",
        "SELECT id FROM runs ORDER BY title LIMIT 10",
        "SELECT DISTINCT state FROM runs",
        "SELECT shard_key, percentile_cont(0.5) WITHIN GROUP (ORDER BY ms) FROM steps GROUP BY 1",
        "SELECT label, avg(cost), count(DISTINCT state) FROM runs JOIN plans p ON p.id = plan GROUP BY 1 HAVING count(*) > 1",
        "SELECT rank() OVER (ORDER BY cost) FROM runs WHERE state = 'done'",
        "SELECT id FROM runs r WHERE NOT EXISTS (SELECT FROM steps WHERE shard_key = r.shard_key AND run = r.id)",
        "SELECT count(*) FROM runs WHERE cost > (SELECT max(ms) FROM steps)",
        "SELECT p.state FROM runs c JOIN runs p ON p.shard_key = c.parent_key AND p.id = c.parent_id WHERE c.shard_key = 'a'",
        "SELECT id FROM runs JOIN settings ON value = state WHERE name = 'shown'",
        "SELECT * FROM states WHERE n > 1",
        "SELECT id, now() FROM runs",
    ] {
        plans += &format!("{sql}\n{}\n", config.run(&["explain", sql]).await.success());
    }
    // Postgres 15 names the table in a view's definition, and later versions leave it out.
    let plans = plans.replace("SELECT runs.state,", "SELECT state,");
    insta::assert_snapshot!(plans);
}

#[tokio::test]
async fn an_or_over_two_tables_filters_each_before_its_rows_move() {
    let cluster = cluster().await;
    let sql = "SELECT count(*) FROM runs, steps
        WHERE (run = runs.id AND state = 'done' AND ms < 5) OR (run = runs.id AND state = 'new' AND 1 / ms > 0)";
    let plan = config(&cluster).run(&["explain", sql]).await.success();
    assert!(plan.contains("FROM runs WHERE ((state = 'done') OR (state = 'new'))"), "{plan}");
    assert!(!plan.contains("OR (1 / ms > 0)"), "{plan}");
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
    let planned = client.rows("EXPLAIN (COSTS off) SELECT count(*) / 0 FROM runs").await.join("\n");
    assert!(planned.starts_with("Finish on one shard") && planned.contains("Seq Scan on runs"), "{planned}");
    let analyzed = client.rows("EXPLAIN ANALYZE SELECT id FROM runs ORDER BY id LIMIT 4").await.join("\n");
    assert!((0..3).all(|shard| analyzed.contains(&format!("Shard {shard}: rows=4 time="))), "{analyzed}");
    assert!(analyzed.contains("Result: SELECT 4"), "{analyzed}");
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
async fn only_what_is_needed_is_gathered() {
    let (cluster, router) =
        router_with_runs(30_000, |config| config.server("gather_bytes_per_statement = 20000")).await;
    let client = router.connect().await;
    client
        .run(&format!(
            "INSERT INTO steps VALUES ('{}', 77, 1); INSERT INTO settings VALUES ('a', 's7')",
            cluster.key_on(0)
        ))
        .await;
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
    }
}

#[tokio::test]
async fn a_statement_past_a_budget_names_the_setting_and_frees_its_share() {
    for setting in ["gather_bytes_per_statement", "gather_bytes_per_router"] {
        let (_cluster, router) = router_with_runs(3000, |config| config.server(&format!("{setting} = 20000"))).await;
        let client = router.connect().await;
        let error = client.error("SELECT string_agg(title, '' ORDER BY id) FROM runs").await;
        assert_eq!(error.code().code(), "54000");
        assert!(error.message().contains(setting), "{error}");
        assert_eq!(client.value("SELECT count(DISTINCT state) FROM runs").await, "100");
    }
}

#[tokio::test]
async fn memory_does_not_grow_with_the_rows_that_are_merged_or_grouped() {
    const ALLOWED_GROWTH: u64 = 10 << 20;
    let (cluster, router) = router_with_runs(30_000, |config| config).await;
    let client = router.connect().await;
    let mut peaks = Vec::new();
    for count in [30_000, 300_000] {
        if count > 30_000 {
            add_runs(&cluster, 30_001, count).await;
        }
        assert_eq!(client.execute("SELECT * FROM runs ORDER BY cost DESC", &[]).await.unwrap(), count as u64);
        assert_eq!(client.rows("SELECT state, avg(cost) FROM runs GROUP BY 1").await.len(), 100);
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
    assert_eq!(client.code("SELECT * FROM states").await, "0A000");
}
