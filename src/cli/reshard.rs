//! `shardwire reshard`: shows the plan, asks, and only then changes anything.

use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::say;
use super::target::DatabaseArgs;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::sqlstate;
use shardwire_cluster::config::{DatabaseConfig, ShardUrl};
use shardwire_reshard::{self as reshard, ReshardOutcome, ReshardRequest, ending_abandoned_transactions};

#[derive(clap::Args)]
pub struct ReshardArgs {
    #[command(flatten)]
    target: DatabaseArgs,
    /// An empty database to move to; give one for each new shard. It must take the login of shard 0
    #[arg(long, value_name = "URL", required_unless_present = "abort")]
    to: Vec<String>,
    /// Move only this shard [default: all of them]
    #[arg(long, value_name = "N")]
    replace: Option<u16>,
    /// Do not ask before starting
    #[arg(short, long)]
    yes: bool,
    /// Check everything and print the plan, changing nothing
    #[arg(long)]
    dry_run: bool,
    /// Undo a reshard that was interrupted before its cutover
    #[arg(long, conflicts_with = "dry_run")]
    abort: bool,
    /// Release the clients, and try again later, if a cutover would keep them waiting for longer
    #[arg(long, value_name = "MS", default_value_t = 700, value_parser = clap::value_parser!(u64).range(10..=60_000))]
    max_pause_ms: u64,
    /// Give up, rather than make a source keep more WAL than this
    #[arg(long, value_name = "MB", default_value_t = 16_384)]
    max_wal_mb: u32,
    /// The program that copies the schema [default: pg_dump in $PG_BIN, else on the PATH]
    #[arg(long, value_name = "FILE")]
    pg_dump: Option<PathBuf>,
}

pub async fn run(args: ReshardArgs) -> Result<()> {
    let config = args.target.file.load()?;
    let database = args.target.one(&config)?;
    let server = &config.server;
    if args.abort {
        let undone = ending_abandoned_transactions(database, server, reshard::abort(database, server)).await?;
        say!("{}", if undone { "The reshard is undone." } else { "There is no reshard to undo." });
        return Ok(());
    }
    let request = args.request()?;
    let check = reshard::check(database, server, &request);
    let plan = if args.dry_run { check.await } else { ending_abandoned_transactions(database, server, check).await };
    if let Some(plan) = plan? {
        say!("{plan}");
        if args.dry_run {
            return Ok(());
        }
        if !args.yes {
            confirm()?;
        }
    } else if args.dry_run {
        say!("The database is already on these shards.");
        return Ok(());
    }
    let outcome = ending_abandoned_transactions(database, server, reshard::run(database, server, &request)).await?;
    report(&outcome, database);
    Ok(())
}

impl ReshardArgs {
    fn request(&self) -> Result<ReshardRequest> {
        Ok(ReshardRequest {
            to: parse_urls("--to", &self.to)?,
            replace: self.replace.map(ShardId),
            max_pause: Duration::from_millis(self.max_pause_ms),
            max_wal_bytes: u64::from(self.max_wal_mb) << 20,
            pg_dump: pg_dump(self.pg_dump.as_deref()),
        })
    }
}

pub fn parse_urls(flag: &str, urls: &[String]) -> Result<Vec<ShardUrl>> {
    let parse = |(url, number): (&String, usize)| {
        ShardUrl::parse(url, Path::new(""))
            .map_err(|cause| Error::new(sqlstate::CONFIG_FILE_ERROR, format!("{flag} number {number}: {cause}")))
    };
    urls.iter().zip(1..).map(parse).collect()
}

pub fn pg_dump(given: Option<&Path>) -> PathBuf {
    let in_pg_bin = || std::env::var_os("PG_BIN").map(|folder| Path::new(&folder).join("pg_dump"));
    given.map(Into::into).or_else(in_pg_bin).unwrap_or_else(|| "pg_dump".into())
}

pub fn confirm() -> Result<()> {
    print!("Go ahead? [y/N] ");
    std::io::stdout().flush().ok();
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer).ok();
    if !answer.ends_with('\n') {
        say!("");
    }
    if matches!(answer.trim().to_lowercase().as_str(), "y" | "yes") {
        return Ok(());
    }
    let declined = Error::new(sqlstate::QUERY_CANCELED, "nothing was changed");
    Err(if std::io::stdin().is_terminal() { declined } else { declined.with_hint("Give --yes to go ahead unasked.") })
}

pub fn report(ReshardOutcome { topology, retired }: &ReshardOutcome, config: &DatabaseConfig) {
    say!(
        "Done: epoch {}. Routers have switched by themselves. For their next start, update the config:\n",
        topology.map.epoch
    );
    say!("[[databases]]\nname = {}\nshards = [", toml::Value::from(config.name.as_str()));
    for shard in &topology.shards {
        say!("    {},", toml::Value::from(shard.url().without_password()));
    }
    say!("]");
    if topology.shards.iter().any(|shard| shard.url().login.password.is_some()) {
        say!("# Passwords are left out: add them to the URLs, or use shard_password_env.");
    }
    let with_own_shards = config.colos.iter().filter(|colo| colo.shards.is_some());
    for layout in with_own_shards.filter_map(|colo| topology.map.layout(topology.map.colo_named(&colo.name)?)) {
        say!("# In the [[colos]] entry of {:?}: shards = [{}]", layout.name, layout.shards());
    }
    if !retired.is_empty() {
        say!("\nThe old databases are no longer used. Once every router has the new config, drop them:\n");
    }
    for url in retired {
        let hosts: Vec<_> = url.hosts.iter().map(ToString::to_string).collect();
        say!("DROP DATABASE {}; -- on {}", shardwire_sql::quote::name(&url.database), hosts.join(","));
    }
}
