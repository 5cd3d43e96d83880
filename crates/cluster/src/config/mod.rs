//! The configuration, validated. Whatever `Config::load` accepts is consistent, and no password is ever printed.

mod database;
mod file;
mod password;
mod preset;
mod secret;
mod server;
mod shard_url;
#[cfg(test)]
mod tests;
mod user;

use std::path::Path;

use serde::Deserialize;
use toml::Spanned;

pub use database::{ColoConfig, DatabaseConfig, Guard};
pub use file::ConfigError;
use file::{Located, Problem};
pub use password::{Login, PassThrough, Password, RoleKeys};
pub use preset::PresetRules;
pub use secret::Secret;
pub use server::{ClientCert, LogFormat, ServerConfig};
pub use shard_url::{ChannelBinding, Host, ShardUrl, SslMode};
pub use user::User;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    pub server: ServerConfig,
    pub users: Vec<User>,
    pub databases: Vec<DatabaseConfig>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ConfigDocument {
    server: Option<Spanned<ServerConfig>>,
    #[serde(default)]
    users: Vec<user::UserEntry>,
    #[serde(default)]
    databases: Vec<database::DatabaseEntry>,
    #[serde(default)]
    sharded_tables: Vec<database::RuleEntry>,
    #[serde(default)]
    colos: Vec<database::ColoEntry>,
}

impl Config {
    pub fn load(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let path = path.as_ref();
        Self::parse(&file::read(path)?, path)
    }

    /// `path` names the text in errors, and relative paths in the text start from its folder.
    pub fn parse(text: &str, path: &Path) -> Result<Self, ConfigError> {
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        Self::validate(text, path.parent().unwrap_or(path)).map_err(|problem| problem.in_file(path, text))
    }

    fn validate(text: &str, folder: &Path) -> Result<Self, Problem> {
        let document: ConfigDocument = toml::from_str(text)?;
        let server = match document.server {
            Some(server) => server.get_ref().clone().validate(folder).map_err(|message| server.problem(message))?,
            None => ServerConfig::default(),
        };
        let mut databases = database::validate(&document.databases, &document.sharded_tables, &document.colos, folder)?;
        let users = user::validate(&document.users, &databases, &server, folder)?;
        for database in &mut databases {
            for login in users.iter().filter(|user| user.may_use(&database.name)).flat_map(|user| &user.shard_login) {
                if !database.logins.contains(login) {
                    database.logins.push(login.clone());
                }
            }
        }
        Ok(Self { server, users, databases })
    }

    pub fn user(&self, name: &str) -> Option<&User> {
        self.users.iter().find(|user| user.name == name)
    }

    pub fn database(&self, name: &str) -> Option<&DatabaseConfig> {
        self.databases.iter().find(|database| database.name == name)
    }
}
