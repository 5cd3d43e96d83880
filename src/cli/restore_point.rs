//! `shardwire restore-point`: succeeds only if every shard has the point, and has archived it if it archives at all.

use std::time::Duration;

use futures_util::future::join_all;

use super::say;
use super::target::DatabaseArgs;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_cluster::config::DatabaseConfig;
use shardwire_cluster::setup::{self, Found};
use shardwire_cluster::topology::Topology;
use shardwire_txn::restore_point::{self, ShardedDatabase};

#[derive(clap::Args)]
pub struct RestorePointArgs {
    /// The name to give as recovery_target_name. It can be used only once
    name: String,
    #[command(flatten)]
    target: DatabaseArgs,
    /// How long to wait until the shards have archived the point
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    archive_timeout: u32,
}

pub async fn run(args: RestorePointArgs) -> Result<()> {
    let config = args.target.file.load()?;
    let mut clusters: Vec<(Topology, &DatabaseConfig)> = Vec::new();
    for database in args.target.each(&config)? {
        let Found::Cluster { topology, .. } = setup::resolve(database, &config.server).await? else {
            let message = format!("no router has served the database {:?} yet", database.name);
            return Err(Error::new(sqlstate::OBJECT_NOT_IN_PREREQUISITE_STATE, message).with_hint("Start one first."));
        };
        // Two entries may name the same shards.
        if clusters.iter().all(|(other, _)| other.cluster_id != topology.cluster_id) {
            clusters.push((topology, database));
        }
    }
    let databases: Vec<_> =
        clusters.iter().map(|(topology, config)| ShardedDatabase { topology, logins: &config.logins }).collect();
    let points = restore_point::create(&args.name, &databases).await?;

    say!("created the restore point {:?}", args.name);
    let patience = Duration::from_secs(args.archive_timeout.into());
    let archived = join_all(points.iter().map(|point| point.archive(patience))).await;
    for (point, archived) in points.iter().zip(&archived) {
        let state = match archived {
            Ok(true) => "archived",
            Ok(false) => "not archived, because archive_mode is off",
            Err(_) => "NOT archived",
        };
        say!("  {}: {} in {}, {state}", point.shard, point.lsn, point.wal_file);
    }
    archived.into_iter().try_for_each(|outcome| outcome.map(drop))
}
