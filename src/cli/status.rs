//! `shardwire status`: a picture of every shard, even when some are down, in which case it then fails. It reads
//! statistics only, so sizes are exact and row counts are Postgres's estimates.

use std::collections::BTreeMap;
use std::fmt;

use futures_util::future::join_all;
use indicatif::{HumanBytes, HumanCount};
use serde::Serialize;
use tokio_postgres::types::Type;

use super::figures::{bar, share, skew};
use super::say;
use super::suggest::{self, ShardRows};
use super::target::DatabaseArgs;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ColoId, ShardId};
use shardwire_base::sqlstate;
use shardwire_cluster::config::{DatabaseConfig, ServerConfig};
use shardwire_cluster::database::{ConfigMatch, Database, Inspection};
use shardwire_cluster::shard::Shard;
use shardwire_reshard::{self as reshard};

const SERVER: &str = "SELECT split_part(current_setting('server_version'), ' ', 1),
    pg_database_size(current_database()),
    (SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()),
    (SELECT count(*) FROM pg_prepared_xacts WHERE database = current_database())";

/// Sums the sizes and rows of tables. The count of live tuples restarts at 0 after a crash, and `reltuples` is then
/// used.
const TABLES: &str = "SELECT coalesce(sum(pg_total_relation_size(oid)), 0)::int8,
    coalesce(sum(coalesce(nullif(pg_stat_get_live_tuples(oid), 0), greatest(reltuples, 0)::int8)), 0)::int8
    FROM pg_class WHERE relkind = 'r' AND oid IN (SELECT to_regclass(name) FROM unnest($1) name)";

#[derive(clap::Args)]
pub struct StatusArgs {
    #[command(flatten)]
    target: DatabaseArgs,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct DatabaseReport {
    name: String,
    /// `None` before the first start.
    epoch: Option<i64>,
    /// Why the map could not be read. `shards` are then those of the config.
    error: Option<String>,
    shards: Vec<ShardStatus>,
    colos: Vec<ColoStatus>,
    reshard: Option<reshard::ReshardStatus>,
}

#[derive(Serialize)]
struct ShardStatus {
    shard: ShardId,
    address: String,
    #[serde(flatten)]
    health: ShardReport,
    /// By colo.
    partitions: BTreeMap<String, usize>,
    /// By colo; empty for a shard that is down.
    sizes: BTreeMap<String, Size>,
}

#[derive(Serialize)]
#[serde(tag = "health", rename_all = "lowercase")]
enum ShardReport {
    Up { version: String, bytes: u64, connections: i64, prepared_transactions: i64 },
    Down { error: String },
}

#[derive(Serialize)]
struct Size {
    bytes: u64,
    rows: u64,
    #[serde(skip)]
    largest_key: Option<(String, u64)>,
}

#[derive(Serialize)]
struct ColoStatus {
    name: String,
    partitions: u32,
    /// The largest size over the mean, among the shards that own the colo's partitions. `None` if one of them is down,
    /// or all are empty.
    byte_skew: Option<f64>,
    row_skew: Option<f64>,
    /// The keys that were moved apart from their partitions.
    placed_keys: BTreeMap<String, ShardId>,
    suggestion: Option<String>,
}

/// A colo's name, the quoted names of its tables, and the names of their key columns.
type ColoTables = (String, Vec<String>, Vec<String>);

pub async fn run(args: StatusArgs) -> Result<()> {
    let config = args.target.file.load()?;
    let mut databases = Vec::new();
    for database in args.target.each(&config)? {
        databases.push(DatabaseReport::read(database, &config.server).await?);
    }
    if args.json {
        say!("{:#}", serde_json::json!({ "databases": databases }));
    } else {
        databases.iter().for_each(|status| say!("{status}"));
    }
    match databases.iter().find(|status| !status.is_well()) {
        Some(status) => {
            Err(Error::new(sqlstate::CONNECTION_FAILURE, format!("database {:?} is not healthy", status.name)))
        }
        None => Ok(()),
    }
}

impl DatabaseReport {
    async fn read(config: &DatabaseConfig, server: &ServerConfig) -> Result<Self> {
        let name = config.name.clone();
        match Database::inspect(config, server).await {
            Ok(inspection) => Self::of_cluster(name, &inspection, server).await,
            Err(error) => {
                let listed = Shard::unclaimed(&config.shards, server)?;
                let shards = join_all(listed.iter().map(|shard| ShardStatus::read(shard, &[], server))).await;
                Ok(Self { name, error: Some(error.to_string()), shards, ..Self::default() })
            }
        }
    }

    async fn of_cluster(name: String, inspection: &Inspection, server: &ServerConfig) -> Result<Self> {
        let Inspection { topology, catalog, standing } = inspection;
        let layouts = topology.map.layouts();
        let tables_of = |colo| {
            let tables = catalog.relations().filter(|table| table.key().is_some_and(|(of, _)| of == colo));
            let (names, keys) = tables.filter_map(|table| Some((table.sql(), table.key()?.1.name.clone()))).unzip();
            (topology.map.colo_name(colo).to_owned(), names, keys)
        };
        let tables: Vec<ColoTables> = (0..=u16::MAX).take(layouts.len()).map(ColoId).map(tables_of).collect();
        let mut shards = join_all(topology.shards.iter().map(|shard| ShardStatus::read(shard, &tables, server))).await;
        for status in &mut shards {
            status.partitions =
                layouts.iter().map(|colo| (colo.name.clone(), colo.partitions_on(status.shard))).collect();
        }
        let colos = layouts.iter().map(|layout| {
            let owners = shards.iter().filter(|status| layout.partitions_on(status.shard) > 0);
            let rows = owners.clone().map(|status| {
                let size = status.sizes.get(&layout.name)?;
                Some((status.shard, ShardRows { rows: size.rows, largest_key: size.largest_key.as_ref() }))
            });
            let suggestion = rows.collect::<Option<_>>().and_then(|rows| suggest::suggestion(&name, layout, &rows));
            let placed_keys = layout.placed_keys().iter().map(|key| (key.text.clone(), key.shard)).collect();
            let sizes: Option<Vec<_>> = owners.map(|status| status.sizes.get(&layout.name)).collect();
            let skew_of = |amount: fn(&&Size) -> u64| skew(&sizes.iter().flatten().map(amount).collect::<Vec<_>>());
            let (byte_skew, row_skew) = (skew_of(|size| size.bytes), skew_of(|size| size.rows));
            ColoStatus {
                name: layout.name.clone(),
                partitions: layout.partitions(),
                byte_skew,
                row_skew,
                placed_keys,
                suggestion,
            }
        });
        let colos = colos.collect();
        let epoch = (*standing != ConfigMatch::NeverStarted).then_some(topology.map.epoch.0);
        Ok(Self { name, epoch, error: None, colos, shards, reshard: reshard::progress(topology).await? })
    }

    fn is_well(&self) -> bool {
        self.error.is_none() && self.shards.iter().all(|shard| matches!(shard.health, ShardReport::Up { .. }))
    }

    fn write_colo(&self, f: &mut fmt::Formatter<'_>, colo: &ColoStatus) -> fmt::Result {
        write!(f, "\n  colo {:?}: {} partitions", colo.name, colo.partitions)?;
        for (measure, skew) in [("size", colo.byte_skew), ("rows", colo.row_skew)] {
            skew.iter().try_for_each(|skew| write!(f, ", skew by {measure} {skew:.2}"))?;
        }
        let total = self.shards.iter().filter_map(|status| status.sizes.get(&colo.name)).map(|size| size.bytes as f64);
        let total = total.sum();
        for status in &self.shards {
            let partitions = status.partitions.get(&colo.name).unwrap_or(&0);
            write!(f, "\n    shard {:<3} {partitions:>5} partitions", status.shard.0)?;
            if let Some(&Size { bytes, rows, .. }) = status.sizes.get(&colo.name) {
                let (bar, bytes) = (bar(share(bytes as f64, total)), HumanBytes(bytes).to_string());
                write!(f, "  {bar} {bytes:>11}  about {} rows", HumanCount(rows))?;
            }
        }
        colo.placed_keys.iter().try_for_each(|(key, shard)| write!(f, "\n    key {key} is placed on shard {shard}"))?;
        colo.suggestion.iter().try_for_each(|suggestion| write!(f, "\n    {suggestion}"))
    }
}

impl ShardStatus {
    async fn read(shard: &Shard, colos: &[ColoTables], server: &ServerConfig) -> Self {
        let answer = tokio::time::timeout(server.shard_timeout, measure(shard, colos)).await;
        let answer = answer
            .unwrap_or_else(|_| Err(Error::new(sqlstate::CONNECTION_FAILURE, "no answer within shard_timeout_ms")));
        let (health, sizes) =
            answer.unwrap_or_else(|error| (ShardReport::Down { error: error.message().into() }, BTreeMap::new()));
        Self { shard: shard.id, address: shard.url().to_string(), health, partitions: BTreeMap::new(), sizes }
    }
}

async fn measure(shard: &Shard, colos: &[ColoTables]) -> Result<(ShardReport, BTreeMap<String, Size>)> {
    let session = shard.session().await?;
    let amount = |row: &tokio_postgres::Row, at: usize| row.try_get(at).map(i64::unsigned_abs);
    let mut sizes = BTreeMap::new();
    for (name, tables, keys) in colos {
        let row = session.query_typed_one(TABLES, &[(tables, Type::TEXT_ARRAY)]).await?;
        let largest_key = suggest::largest_key(&session, tables, keys).await?;
        sizes.insert(name.clone(), Size { bytes: amount(&row, 0)?, rows: amount(&row, 1)?, largest_key });
    }
    let row = session.query_typed_one(SERVER, &[]).await?;
    let (connections, prepared_transactions) = (row.try_get(2)?, row.try_get(3)?);
    Ok((
        ShardReport::Up { version: row.try_get(0)?, bytes: amount(&row, 1)?, connections, prepared_transactions },
        sizes,
    ))
}

impl fmt::Display for DatabaseReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "database {:?}: ", self.name)?;
        match (&self.error, self.epoch) {
            (Some(error), _) => write!(f, "cannot read the map: {error}")?,
            (None, Some(epoch)) => write!(f, "map epoch {epoch}")?,
            (None, None) => write!(f, "no router has started yet")?,
        }
        for ShardStatus { shard, address, health, .. } in &self.shards {
            write!(f, "\n  shard {:<3} {address}  {health}", shard.0)?;
        }
        self.colos.iter().try_for_each(|colo| self.write_colo(f, colo))?;
        self.reshard.iter().try_for_each(|reshard| write!(f, "\n  reshard {reshard}"))
    }
}

impl fmt::Display for ShardReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Down { error } => write!(f, "DOWN: {error}"),
            Self::Up { version, bytes, connections, prepared_transactions } => write!(
                f,
                "up, Postgres {version}, {}, connections {connections}, prepared transactions {prepared_transactions}",
                HumanBytes(*bytes)
            ),
        }
    }
}
