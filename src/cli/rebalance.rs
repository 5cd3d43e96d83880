//! `shardwire rebalance` and `shardwire move`: they show the plan, ask, and only then move rows.

use std::path::PathBuf;

use super::reshard::{confirm, parse_urls, pg_dump, report};
use super::say;
use super::target::DatabaseArgs;
use shardwire_base::error::Result;
use shardwire_base::placement::ShardId;
use shardwire_reshard::rebalance::{Destination, Goal, Rebalance};
use shardwire_reshard::{self as reshard, ending_silent_routers};

#[derive(clap::Args)]
pub struct RebalanceArgs {
    #[command(flatten)]
    common: CommonArgs,
    /// An empty database that becomes a shard, and gets its share of the partitions. It must take the login of shard 0
    #[arg(long, value_name = "URL", conflicts_with_all = ["drain", "abort"])]
    add: Vec<String>,
    /// Move everything off this shard, and remove it from the cluster
    #[arg(long, value_name = "POSITION", conflicts_with = "abort")]
    drain: Option<u16>,
}

#[derive(clap::Args)]
pub struct MoveArgs {
    #[command(flatten)]
    common: CommonArgs,
    /// The colo whose tables have the key
    #[arg(long, value_name = "NAME", required_unless_present = "abort")]
    colo: Option<String>,
    /// The value of the shard key
    #[arg(long, value_name = "KEY", allow_hyphen_values = true, required_unless_present = "abort")]
    key: Option<String>,
    /// A shard's position, or the URL of an empty database that becomes a shard for this key
    #[arg(long, value_name = "POSITION|URL", required_unless_present = "abort")]
    to: Option<String>,
}

#[derive(clap::Args)]
struct CommonArgs {
    #[command(flatten)]
    target: DatabaseArgs,
    /// Do not ask before starting
    #[arg(short, long)]
    yes: bool,
    /// Check everything and print the plan, changing nothing
    #[arg(long)]
    dry_run: bool,
    /// Tidy up after a run that was killed, and leave the rows where they are now
    #[arg(long, conflicts_with = "dry_run")]
    abort: bool,
    /// The program that copies the schema to a new shard [default: pg_dump in $PG_BIN, else on the PATH]
    #[arg(long, value_name = "FILE")]
    pg_dump: Option<PathBuf>,
}

pub async fn rebalance(args: RebalanceArgs) -> Result<()> {
    let goal = match args.drain {
        Some(shard) => Goal::Drain(ShardId(shard)),
        None if args.add.is_empty() => Goal::Even,
        None => Goal::Add(parse_urls("--add", &args.add)?),
    };
    args.common.pursue(&goal).await
}

pub async fn move_key(args: MoveArgs) -> Result<()> {
    let to = match args.to.as_deref().map_or(Ok(0), str::parse) {
        Ok(position) => Destination::Position(ShardId(position)),
        Err(_) => Destination::Url(parse_urls("--to", args.to.as_slice())?.remove(0).into()),
    };
    args.common.pursue(&Goal::Move { colo: args.colo.unwrap_or_default(), key: args.key.unwrap_or_default(), to }).await
}

impl CommonArgs {
    async fn pursue(&self, goal: &Goal) -> Result<()> {
        let config = self.target.file.load()?;
        let (database, server) = (self.target.one(&config)?, &config.server);
        if self.abort {
            let was_running = ending_silent_routers(database, server, reshard::abort(database, server)).await?;
            say!("{}", if was_running { "The rows stay where they are now." } else { "There is nothing to tidy up." });
            return Ok(());
        }
        let command = Rebalance { config: database, server, pg_dump: &pg_dump(self.pg_dump.as_deref()) };
        let plan = command.check(goal).await?;
        say!("{plan}");
        if self.dry_run {
            return Ok(());
        }
        if !self.yes && !plan.is_empty() {
            confirm()?;
        }
        let outcome = ending_silent_routers(database, server, command.run(plan)).await?;
        let shards = &outcome.topology.shards;
        let is_listed = shards.len() == database.shards.len()
            && shards.iter().zip(&database.shards).all(|(shard, url)| shard.url().same_database(url));
        if is_listed && outcome.retired.is_empty() {
            say!("Done.");
        } else {
            report(&outcome, database);
        }
        Ok(())
    }
}
