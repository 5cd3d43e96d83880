//! Schema changes reach every shard or none, and what shards cannot enforce is refused.

mod changes;
mod dumps;
mod foreign_keys;
mod incremental;
mod procedures;
mod refusals;
mod routed_triggers;
mod routines;
mod sequences;
mod triggers;

use tokio_postgres::Client;

use crate::support::{Cluster, Config, Router, Sql};

const RULES: &str = r#"
[[sharded_tables]]
database = "app"
column = "org_id"
data_type = "bigint"
"#;

/// Each object outside the router's own schema, with its columns.
const OUTLINE: &str = "
    SELECT relname || '(' || coalesce((SELECT string_agg(attname || ' ' || atttypid::regtype, ',' ORDER BY attnum)
        FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped), '') || ')'
    FROM pg_class c WHERE relnamespace = 'public'::regnamespace
    UNION ALL SELECT conname FROM pg_constraint WHERE connamespace = 'public'::regnamespace
    UNION ALL SELECT tgname FROM pg_trigger WHERE NOT tgisinternal
    UNION ALL SELECT md5(prosrc) FROM pg_proc WHERE pronamespace = 'public'::regnamespace
    ORDER BY 1";

/// Three shards with `jobs` (sharded, one row on each shard), `plans` (reference) and `settings` (unsharded).
struct Setup {
    client: Client,
    router: Router,
    cluster: Cluster,
}

impl Setup {
    async fn empty(cluster: Cluster) -> Self {
        let router =
            Router::start(Config::new(&cluster).database(r#"reference_tables = ["plans"]"#).append(RULES)).await;
        Self { client: router.connect().await, router, cluster }
    }

    async fn new() -> Self {
        let setup = Self::empty(Cluster::new(3).await).await;
        let tables = "CREATE TABLE jobs (shard_key varchar, id int, note text, PRIMARY KEY (shard_key, id));
            CREATE TABLE plans (id int PRIMARY KEY, label text);
            CREATE TABLE settings (id int PRIMARY KEY, value text);
            INSERT INTO settings VALUES (1, 'one')";
        setup.client.run(tables).await;
        setup.cluster.on_each("INSERT INTO plans VALUES (1, 'free')").await;
        setup.for_each_key("INSERT INTO jobs VALUES ('KEY', 1)").await;
        setup
    }

    /// Runs a statement for one key of each shard, which stands in for `KEY`.
    async fn for_each_key(&self, sql: &str) -> Vec<String> {
        let mut rows = Vec::new();
        for shard in 0..self.cluster.shard_count() {
            rows.extend(self.client.rows(&sql.replace("KEY", &self.cluster.key_on(shard))).await);
        }
        rows
    }

    async fn counts(&self, table: &str) -> Vec<String> {
        self.cluster.on_each(&format!("SELECT count(*) FROM {table}")).await.concat()
    }

    async fn outline(&self) -> Vec<String> {
        let outlines = self.cluster.on_each(OUTLINE).await;
        assert!(outlines.iter().all(|outline| *outline == outlines[0]), "the shards differ: {outlines:#?}");
        outlines[0].clone()
    }

    /// Each statement is refused with a hint and a message that has the given words, and changes no shard's schema.
    async fn refuses(&self, cases: &[(&str, &str)]) {
        let before = self.outline().await;
        for (sql, words) in cases {
            let error = self.client.error(sql).await;
            assert_eq!(error.code().code(), "0A000", "{sql}: {error}");
            assert!(error.message().contains(words) && error.hint().is_some(), "{sql}: {error}");
        }
        assert_eq!(self.outline().await, before);
    }
}
