//! A router with its shards, and one plain database, that hold the same schema and rows.

use futures_util::future::join_all;

use super::answer::{Mode, Session, Statement};
use super::stored::{REFERENCE_TABLES, Stored};
use crate::support::{Cluster, Config, Router, Sql, Wire};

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
    pub server_options: &'static str,
    pub more_schema: &'static str,
    pub more_rows: &'static str,
}

pub const STANDARD: Variant =
    Variant { shards: 3, database_options: "", server_options: "", more_schema: "", more_rows: "" };

pub struct Fixture {
    pub router: Router,
    /// Connections that read and write rows behind the router's back.
    shard_wires: Vec<Wire>,
    plain_wire: Wire,
    pub cluster: Cluster,
    plain: Cluster,
    /// What plain Postgres held after the setup.
    pub original: Stored,
}

/// A fixture's databases with nothing connected. Copying them is much quicker than setting up another fixture.
pub struct Template {
    cluster: Cluster,
    plain: Cluster,
    original: Stored,
}

impl Template {
    pub async fn new(variant: &Variant, setup: &[Statement]) -> Self {
        let Fixture { cluster, plain, original, .. } = Fixture::new(variant, setup).await;
        Self { cluster, plain, original }
    }

    pub async fn copy(&self) -> Fixture {
        Fixture::start(self.cluster.copy().await, self.plain.copy().await, self.original.clone(), "").await
    }
}

impl Fixture {
    /// The schema and the rows are put straight in place. Only `setup` passes through the router.
    pub async fn new(variant: &Variant, setup: &[Statement]) -> Self {
        let Variant { shards, database_options, server_options, more_schema, more_rows } = *variant;
        let cluster = Cluster::with_options(shards, database_options).await;
        let plain = Cluster::with_options(1, database_options).await;
        plain.stop_tracking().await;
        cluster.on_each(&format!("{SCHEMA}{more_schema}")).await;
        plain.on_each(&format!("{SCHEMA}{more_schema}{ROWS}{more_rows}")).await;
        let mut fixture = Self::start(cluster, plain, Stored::default(), server_options).await;
        fixture.router.connect().await.run("SELECT 1").await;
        fixture.original = Stored::read(&mut fixture.plain_wire).await;
        fixture.restore().await;
        for mut session in [fixture.plain_session().await, fixture.router_session().await] {
            for statement in setup {
                let error = session.ask(statement, Mode::Simple).await.error_message();
                assert_eq!(error, None, "the setup failed at {}", statement.sql);
            }
        }
        fixture.original = Stored::read(&mut fixture.plain_wire).await;
        fixture
    }

    async fn start(cluster: Cluster, plain: Cluster, original: Stored, server_options: &str) -> Self {
        let config = Config::new(&cluster)
            .server(server_options)
            .database(&format!("reference_tables = {REFERENCE_TABLES:?}"))
            .append(RULES);
        let router = Router::start(config).await;
        let shard_wires = join_all(cluster.urls().iter().map(|url| Wire::connect(url))).await;
        Self { router, shard_wires, plain_wire: Wire::connect(&plain.url(0)).await, cluster, plain, original }
    }

    pub async fn router_session(&self) -> Session {
        Session::open(&self.router.url(), &self.cluster.url(0)).await
    }

    pub async fn plain_session(&self) -> Session {
        Session::open(&self.plain.url(0), &self.plain.url(0)).await
    }

    /// Puts the original rows back everywhere.
    pub async fn restore(&mut self) {
        self.original.write(&mut self.plain_wire).await;
        for (shard, wire) in self.shard_wires.iter_mut().enumerate() {
            self.original.share(shard, self.cluster.shard_count()).write(wire).await;
        }
    }

    /// Each shard must hold exactly its share of what plain Postgres holds.
    pub async fn check_stored(&mut self) -> Result<(), String> {
        let expected = Stored::read(&mut self.plain_wire).await;
        for (shard, wire) in self.shard_wires.iter_mut().enumerate() {
            let share = expected.share(shard, self.cluster.shard_count());
            Stored::read(wire)
                .await
                .check_against(&share)
                .map_err(|difference| format!("shard {shard} {difference}"))?;
        }
        Ok(())
    }
}
