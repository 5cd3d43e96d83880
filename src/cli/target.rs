//! The options that say which config, and which of its databases, a command is about.

use std::path::PathBuf;

use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_cluster::config::{Config, DatabaseConfig};
use shardwire_cluster::database::{Database, Inspection};

#[derive(clap::Args)]
pub struct ConfigFile {
    /// The config file
    #[arg(short, long, value_name = "FILE", env = "SHARDWIRE_CONFIG", default_value = "shardwire.toml")]
    pub config: PathBuf,
}

impl ConfigFile {
    pub fn load(&self) -> Result<Config> {
        Ok(Config::load(&self.config)?)
    }
}

#[derive(clap::Args)]
pub struct DatabaseArgs {
    #[command(flatten)]
    pub file: ConfigFile,
    /// Which of the config's databases, if it has several
    #[arg(short, long, value_name = "NAME")]
    pub database: Option<String>,
}

impl DatabaseArgs {
    /// The named database, or else all of them.
    pub fn each<'a>(&self, config: &'a Config) -> Result<&'a [DatabaseConfig]> {
        let Some(name) = &self.database else { return Ok(&config.databases) };
        let named = config.database(name).map(std::slice::from_ref);
        named.ok_or_else(|| choose(format!("the config has no database {name:?}"), config))
    }

    /// The named database, or else the only one.
    pub fn one<'a>(&self, config: &'a Config) -> Result<&'a DatabaseConfig> {
        match self.each(config)? {
            [database] => Ok(database),
            _ => Err(choose("the config has several databases".into(), config)),
        }
    }

    /// The map and the catalog of the one database. Changes nothing, even before the first start.
    pub async fn inspect(&self) -> Result<Inspection> {
        let config = self.file.load()?;
        Database::inspect(self.one(&config)?, &config.server).await
    }
}

fn choose(message: String, config: &Config) -> Error {
    let names: Vec<_> = config.databases.iter().map(|database| database.name.as_str()).collect();
    Error::new(sqlstate::INVALID_CATALOG_NAME, message)
        .with_hint(format!("Give --database one of: {}.", names.join(", ")))
}
