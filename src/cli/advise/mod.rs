//! `shardwire advise`: what sharding would do to a workload. It only reads the source, runs none of the workload's
//! statements, and never contacts the config's shards.

mod judge;
mod log;
mod report;
mod source;
mod spread;
mod statistics;

use std::path::PathBuf;

use self::judge::Judge;
use self::report::Report;
use self::source::SourceDatabase;
use super::say;
use super::target::DatabaseArgs;
use shardwire_base::error::Result;

#[derive(clap::Args)]
pub struct AdviseArgs {
    #[command(flatten)]
    target: DatabaseArgs,
    /// The unsharded database [default: the config's first shard]
    #[arg(long, value_name = "URL", env = "SHARDWIRE_SOURCE", hide_env_values = true)]
    source: Option<String>,
    /// A statement log in stderr, csvlog or jsonlog format; may be repeated [default: pg_stat_statements]
    #[arg(long, value_name = "FILE")]
    log: Vec<PathBuf>,
    /// The number of shards to plan for [default: as many as the config lists]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    shards: Option<u16>,
    /// The application's search_path [default: that of the source's role]
    #[arg(long, value_name = "SCHEMAS")]
    search_path: Option<String>,
    /// How many of the worst statements to show
    #[arg(long, value_name = "N", default_value_t = 10)]
    top: usize,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// One statement of the workload, run any number of times.
#[derive(Debug, Default, PartialEq)]
struct Sample {
    sql: String,
    /// The values of `$1`, `$2` and so on; empty if they were not recorded.
    parameters: Vec<Option<String>>,
    calls: u64,
    millis: f64,
}

pub async fn run(args: AdviseArgs) -> Result<()> {
    let config = args.target.file.load()?;
    let source = SourceDatabase::open(&args, args.target.one(&config)?, &config.server).await?;
    let mut judge = Judge::new(&source);
    if args.log.is_empty() {
        for sample in statistics::read(&source.session).await? {
            judge.add(&sample).await?;
        }
    }
    for path in &args.log {
        let mut log = log::Log::open(path)?;
        while let Some(sample) = log.next()? {
            judge.add(&sample).await?;
        }
    }
    let report = Report::new(&source, judge.into_workload(), spread::measure(&source).await?, args.top);
    if args.json {
        say!("{:#}", serde_json::json!(report));
    } else {
        say!("{report}");
    }
    Ok(())
}
