//! `shardwire verify`: succeeds only if every shard was read and nothing is wrong.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::say;
use super::target::DatabaseArgs;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_cluster::database::{Database, Inspection};
use shardwire_cluster::verify::{self, Extent, KeyFinding};

#[derive(clap::Args)]
pub struct VerifyArgs {
    #[command(flatten)]
    target: DatabaseArgs,
    /// Make the claims of a unique index again if they do not match its rows. Writers of that table wait meanwhile.
    #[arg(long)]
    repair: bool,
}

pub async fn run(args: VerifyArgs) -> Result<()> {
    let config = args.target.file.load()?;
    let mut problems = 0;
    for database in args.target.each(&config)? {
        say!("database {:?}", database.name);
        problems += verify_database(&Database::inspect(database, &config.server).await?, args.repair).await?;
    }
    match problems {
        0 => say!("ok: every row is on its key's shard, and schemas and reference tables agree"),
        1 => return Err(Error::new(sqlstate::DATA_CORRUPTED, "found 1 problem")),
        _ => return Err(Error::new(sqlstate::DATA_CORRUPTED, format!("found {problems} problems"))),
    }
    Ok(())
}

async fn verify_database(Inspection { topology, catalog, .. }: &Inspection, repairs: bool) -> Result<usize> {
    let differences = verify::schema::differences(topology).await?;
    let faults = catalog.faults().map(Error::to_string);
    let mut problems = report("schema", differences.iter().map(ToString::to_string).chain(faults).collect());

    let tables = verify::tables(topology, catalog).await?;
    let style = ProgressStyle::with_template("{spinner} {msg}: {human_pos} rows in {elapsed}");
    let style = style.map_err(|error| Error::internal(error.to_string()))?;
    for (table, number) in tables.iter().zip(1..) {
        let name = verify::name_of(table);
        let bar = ProgressBar::no_length().with_style(style.clone()).with_finish(ProgressFinish::AndClear);
        bar.set_message(format!("table {number} of {}, {name}", tables.len()));
        let mut findings = verify::check_table(topology, table, Extent::Whole, &|rows| bar.inc(rows)).await?;
        let mut repaired = Vec::new();
        for key in catalog.cross_shard_keys(table).iter().filter(|key| catalog.enforces(key)) {
            match verify::check_key(topology, key, repairs).await {
                Ok(Some(KeyFinding::Wrong(finding))) => findings.push(finding),
                Ok(Some(KeyFinding::Repaired(finding))) => repaired.push(finding),
                Ok(None) => {}
                Err(error) => findings.push(format!("{key} could not be checked: {}", error.message())),
            }
        }
        let subject = match bar.position() {
            0 => name,
            rows => format!("{name}, {rows} rows read"),
        };
        drop(bar);
        problems += report(&subject, findings);
        for finding in repaired {
            say!("    repaired: {finding}");
        }
    }
    Ok(problems)
}

fn report(subject: &str, findings: Vec<String>) -> usize {
    say!("  {subject}: {}", if findings.is_empty() { "ok" } else { "WRONG" });
    for finding in &findings {
        say!("    {finding}");
    }
    findings.len()
}
