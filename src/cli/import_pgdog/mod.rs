//! `shardwire import-pgdog`: every setting of the two files is either carried over or listed, and the result is a
//! config that loads. The list never quotes a password.

mod databases;
mod section;
mod server;
mod tables;
#[cfg(test)]
mod tests;
mod users;

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde::Serialize;

use self::section::{Notes, Section, invalid};
use super::say;
use shardwire_base::error::Result;
use shardwire_cluster::config::Config;

#[derive(clap::Args)]
pub struct ImportPgdogArgs {
    /// PgDog's main config file
    #[arg(short, long, value_name = "FILE", default_value = "pgdog.toml")]
    config: PathBuf,
    /// PgDog's file of users [default: users.toml beside the config]
    #[arg(short, long, value_name = "FILE")]
    users: Option<PathBuf>,
    /// Write a new file that only its owner can read [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(Serialize)]
struct ImportedConfig {
    server: toml::Table,
    users: Vec<users::UserSection>,
    databases: Vec<databases::DatabaseSection>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    sharded_tables: Vec<tables::TableSection>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    colos: Vec<tables::Colo>,
}

pub async fn run(args: ImportPgdogArgs) -> Result<()> {
    let users = args.users.unwrap_or_else(|| args.config.with_file_name("users.toml"));
    let folder = args.config.parent().unwrap_or(Path::new(""));
    let (text, notes) = convert(Section::load(&args.config)?, Section::load(&users)?, folder)?;
    match &args.output {
        None => say!("{}", text.trim_end()),
        Some(path) => {
            let file = std::fs::OpenOptions::new().write(true).create_new(true).mode(0o600).open(path);
            file.and_then(|mut file| file.write_all(text.as_bytes()))
                .map_err(|error| invalid(format!("cannot create {}: {error}", path.display())))?;
        }
    }
    eprint!("{notes}");
    Ok(())
}

/// Relative paths start from `folder`.
fn convert(mut main: Section, mut accounts: Section, folder: &Path) -> Result<(String, Notes)> {
    let mut notes = Notes::default();
    let mut general = main.section("general")?;
    let server = server::convert(&mut general, folder, &mut notes)?;
    let defaults = databases::Defaults::read(&mut general, folder)?;
    let mut databases = databases::read(main.list("databases")?, &defaults, &mut notes)?;
    let users = users::convert(accounts.list("users")?, main.section("admin")?, &mut databases, &mut notes)?;
    let (sharded_tables, colos) = tables::convert(&mut main, &mut databases, &mut notes)?;
    [general, main, accounts].into_iter().for_each(|section| section.finish(&mut notes));

    let databases = databases.into_iter().map(|database| database.into_entry(&defaults)).collect();
    let text = toml::to_string_pretty(&ImportedConfig { server, users, databases, sharded_tables, colos })
        .map_err(|error| invalid(error.to_string()))?;
    Config::parse(&text, Path::new("the converted config"))?;
    Ok((text, notes))
}
