//! The `[[users]]` entries: who may log in, to which databases, and as which role on the shards.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use toml::Spanned;

use super::secret::Sources;
use super::{DatabaseConfig, Located, Login, Problem, Secret, ServerConfig, file};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    pub name: String,
    /// The password itself, or a SCRAM verifier as Postgres stores it. `None` for a user whom a client certificate
    /// identifies.
    pub password: Option<Secret>,
    pub admin: bool,
    /// `None` allows every database.
    pub databases: Option<Vec<String>>,
    /// `None` uses the role in each shard's URL.
    pub shard_login: Option<Login>,
}

impl User {
    pub fn may_use(&self, database: &str) -> bool {
        self.databases.as_ref().is_none_or(|allowed| allowed.iter().any(|name| name == database))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[users]] entry")]
pub(super) struct UserEntry {
    name: Spanned<String>,
    password: Option<Spanned<Secret>>,
    password_env: Option<Spanned<String>>,
    password_file: Option<Spanned<PathBuf>>,
    #[serde(default)]
    certificate: bool,
    #[serde(default)]
    admin: bool,
    databases: Option<Vec<Spanned<String>>>,
    shard_user: Option<Spanned<String>>,
    shard_password: Option<Spanned<Secret>>,
    shard_password_env: Option<Spanned<String>>,
    shard_password_file: Option<Spanned<PathBuf>>,
    shard_password_command: Option<Spanned<Vec<Secret>>>,
}

pub(super) fn validate(
    entries: &[UserEntry],
    databases: &[DatabaseConfig],
    server: &ServerConfig,
    folder: &Path,
) -> Result<Vec<User>, Problem> {
    if entries.is_empty() && databases.iter().all(|database| database.auth_query.is_none()) {
        return Err(Problem::of_whole_file("nobody can log in; add a [[users]] entry with `name` and `password`"));
    }
    let mut names = std::collections::HashSet::new();
    let validate = |entry: &UserEntry| {
        let user = entry.validate(databases, folder)?;
        if entry.certificate && server.tls_client_ca.is_none() {
            return Err(entry.name.problem("this user has `certificate`, so [server] needs `tls_client_ca`; add it"));
        }
        if !names.insert(user.name.clone()) {
            return Err(entry.name.problem(format!("user {:?} is listed twice; remove one entry", user.name)));
        }
        Ok(user)
    };
    entries.iter().map(validate).collect()
}

impl UserEntry {
    fn validate(&self, databases: &[DatabaseConfig], folder: &Path) -> Result<User, Problem> {
        let name = file::name(&self.name, "the user name")?;
        for allowed in self.databases.iter().flatten() {
            super::database::position(allowed, databases)?;
        }
        Ok(User {
            name: name.into(),
            password: self.password(folder)?,
            admin: self.admin,
            databases: self.databases.as_ref().map(|names| names.iter().map(|name| name.get_ref().clone()).collect()),
            shard_login: self.shard_login(folder)?,
        })
    }

    fn password(&self, folder: &Path) -> Result<Option<Secret>, Problem> {
        let sources = Sources {
            key: "password",
            inline: self.password.as_ref(),
            env: self.password_env.as_ref(),
            file: self.password_file.as_ref(),
        };
        let missing = || self.name.problem("this user needs `password`, `password_env` or `password_file`");
        let password = match (sources.read(folder)?, self.certificate) {
            (None, true) => return Ok(None),
            (Some(_), true) => return Err(self.name.problem("this user has `certificate` and a password; keep one")),
            (password, false) => password.ok_or_else(missing)?,
        };
        if password.expose().strip_prefix("md5").is_some_and(|hash| hash.len() == 32 && hex::decode(hash).is_ok()) {
            return Err(self
                .name
                .problem("this user's password is an MD5 hash; give the password or a SCRAM verifier"));
        }
        Ok(Some(password))
    }

    fn shard_login(&self, folder: &Path) -> Result<Option<Login>, Problem> {
        let sources = Sources {
            key: "shard_password",
            inline: self.shard_password.as_ref(),
            env: self.shard_password_env.as_ref(),
            file: self.shard_password_file.as_ref(),
        };
        match (&self.shard_user, sources.or_command(self.shard_password_command.as_ref(), folder)?) {
            (Some(role), password) => Ok(Some(Login { role: file::name(role, "`shard_user`")?.into(), password })),
            (None, Some(_)) => Err(self.name.problem("this user has a shard password but no role; add `shard_user`")),
            (None, None) => Ok(None),
        }
    }
}
