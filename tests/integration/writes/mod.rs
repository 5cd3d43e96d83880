//! Writes and `COPY` over several shards, where a case file cannot tell: which shard holds a row, races, raw bytes.

mod copy;
mod inferred_types;
mod inserts;
mod keys;
mod look_ups;
mod pgbench;
mod races;
mod reference;

use tokio_postgres::Client;

use crate::support::{Cluster, Config, Router, Sql, shard_of};

const SHARDS: usize = 3;

const RULES: &str = r#"
[[sharded_tables]]
database = "app"
column = "account"

[[sharded_tables]]
database = "app"
column = "token"
"#;

struct Setup {
    client: Client,
    router: Router,
    cluster: Cluster,
}

impl Setup {
    async fn new(schema: &str) -> Self {
        Self::with(schema, |config| config).await
    }

    async fn with(schema: &str, adjust: impl FnOnce(Config) -> Config) -> Self {
        let cluster = Cluster::new(SHARDS).await;
        let config = Config::new(&cluster).database(r#"reference_tables = ["plans", "tags"]"#).append(RULES);
        let router = Router::start(adjust(config)).await;
        let client = router.connect().await;
        client.run(schema).await;
        Self { client, router, cluster }
    }

    /// Checks that every row is on the shard of its key, and returns how many there are.
    async fn placed_rows(&self, table: &str, key_bytes: &str) -> usize {
        let shards = self.cluster.on_each(&format!("SELECT encode({key_bytes}, 'hex') FROM {table}")).await;
        for (shard, keys) in shards.iter().enumerate() {
            for key in keys {
                let mut bytes = hex::decode(key).unwrap();
                if key_bytes.starts_with("int8send") {
                    bytes.reverse();
                }
                assert_eq!(shard_of(&bytes, SHARDS), shard, "key {key} of {table}");
            }
        }
        shards.iter().map(Vec::len).sum()
    }

    /// Checks that every shard has the same rows, and returns them.
    async fn equal_copies(&self, table: &str) -> Vec<String> {
        let mut copies = self.cluster.on_each(&format!("SELECT t::text FROM {table} t ORDER BY 1")).await;
        copies.dedup();
        assert_eq!(copies.len(), 1, "the copies of {table} differ: {copies:?}");
        copies.remove(0)
    }
}

const TEXT_KEY: &str = "convert_to(shard_key, 'UTF8')";
const INTEGER_KEY: &str = "int8send(account)";
const UUID_KEY: &str = "uuid_send(token)";
