//! `shardwire verify`: succeeds only if every shard was read and nothing is wrong.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::say;
use super::target::DatabaseArgs;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_cluster::database::{Database, Inspection};
use shardwire_cluster::verify::{self, Extent};

#[derive(clap::Args)]
pub struct VerifyArgs {
    #[command(flatten)]
    target: DatabaseArgs,
}

pub async fn run(args: VerifyArgs) -> Result<()> {
    let config = args.target.file.load()?;
    let mut problems = 0;
    for database in args.target.each(&config)? {
        say!("database {:?}", database.name);
        problems += verify_database(&Database::inspect(database, &config.server).await?).await?;
    }
    match problems {
        0 => say!("ok: every row is on its key's shard, and schemas and reference tables agree"),
        1 => return Err(Error::new(sqlstate::DATA_CORRUPTED, "found 1 problem")),
        _ => return Err(Error::new(sqlstate::DATA_CORRUPTED, format!("found {problems} problems"))),
    }
    Ok(())
}

async fn verify_database(Inspection { topology, catalog, .. }: &Inspection) -> Result<usize> {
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
        for key in catalog.cross_shard_keys(table).iter().filter(|key| catalog.enforces(key)) {
            findings.extend(verify::check_key(topology, key).await?);
        }
        let subject = match bar.position() {
            0 => name,
            rows => format!("{name}, {rows} rows read"),
        };
        drop(bar);
        problems += report(&subject, findings);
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
