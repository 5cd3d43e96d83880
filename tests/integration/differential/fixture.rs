//! A router with its shards, and one plain database, that hold the same schema and rows.

use super::answer::{Mode, Session, Statement};
use super::stored::{REFERENCE_TABLES, Stored};
use crate::support::{Cluster, Config, Router, Sql};

const SCHEMA: &str = include_str!("schema.sql");
const ROWS: &str = include_str!("rows.sql");

const RULES: &str = r#"
[[sharded_tables]]
database = "app"
colo = "shops"
name = "shops"
column = "id"

[[sharded_tables]]
database = "app"
colo = "shops"
column = "shop_id"

[[sharded_tables]]
database = "app"
column = "device_id"
"#;

pub struct Variant {
    pub shards: usize,
    pub database_options: &'static str,
    pub more_schema: &'static str,
    pub more_rows: &'static str,
}

pub const STANDARD: Variant = Variant { shards: 3, database_options: "", more_schema: "", more_rows: "" };

pub struct Fixture {
    pub router: Router,
    pub cluster: Cluster,
    plain: Cluster,
    /// What plain Postgres held after the setup.
    pub original: Stored,
}

impl Fixture {
    /// The schema and the rows are put straight in place. Only `setup` passes through the router.
    pub async fn new(variant: &Variant, setup: &[Statement]) -> Self {
        let Variant { shards, database_options, more_schema, more_rows } = *variant;
        let cluster = Cluster::with_options(shards, database_options).await;
        let plain = Cluster::with_options(1, database_options).await;
        plain.stop_tracking().await;
        cluster.on_each(&format!("{SCHEMA}{more_schema}")).await;
        plain.on_each(&format!("{SCHEMA}{more_schema}{ROWS}{more_rows}")).await;
        let config = Config::new(&cluster).database(&format!("reference_tables = {REFERENCE_TABLES:?}")).append(RULES);
        let router = Router::start(config).await;
        router.connect().await.run("SELECT 1").await;
        let mut fixture = Self { router, cluster, original: Stored::read(&plain.url(0)).await, plain };
        fixture.restore().await;
        for mut session in [fixture.plain_session().await, fixture.router_session().await] {
            for statement in setup {
                let error = session.ask(statement, Mode::Simple).await.error_message();
                assert_eq!(error, None, "the setup failed at {}", statement.sql);
            }
        }
        fixture.original = Stored::read(&fixture.plain.url(0)).await;
        fixture
    }

    pub async fn router_session(&self) -> Session {
        Session::open(&self.router.url(), &self.cluster.url(0)).await
    }

    pub async fn plain_session(&self) -> Session {
        Session::open(&self.plain.url(0), &self.plain.url(0)).await
    }

    /// Puts the original rows back everywhere.
    pub async fn restore(&self) {
        self.original.write(&self.plain.url(0)).await;
        for (shard, url) in self.cluster.urls().iter().enumerate() {
            self.original.share(shard, self.cluster.shard_count()).write(url).await;
        }
    }

    /// Each shard must hold exactly its share of what plain Postgres holds.
    pub async fn check_stored(&self) -> Result<(), String> {
        let expected = Stored::read(&self.plain.url(0)).await;
        for (shard, url) in self.cluster.urls().iter().enumerate() {
            let share = expected.share(shard, self.cluster.shard_count());
            Stored::read(url)
                .await
                .check_against(&share)
                .map_err(|difference| format!("shard {shard} {difference}"))?;
        }
        Ok(())
    }
}
