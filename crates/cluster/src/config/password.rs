//! Where the router gets what it logs in to a shard with: the config, a command, or a client's own login.

use std::collections::HashMap;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::process::Command;

use super::{Host, Secret};
use crate::dial::Credential;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;

/// How long a command's output is used. The tokens of cloud providers last for 15 minutes or more.
const KEEP_PASSWORD: Duration = Duration::from_secs(60);
const KEEP_FAILURE: Duration = Duration::from_secs(1);

/// A role on the shards. Each has its own pools.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Login {
    pub role: String,
    pub password: Option<Password>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Password {
    Text(Secret),
    Command(PasswordCommand),
    PassThrough(PassThrough),
}

/// A program that prints a password. Two are equal if they run the same words in the same folder.
#[derive(Clone)]
pub struct PasswordCommand {
    program: PathBuf,
    arguments: Vec<Secret>,
    folder: PathBuf,
    outputs: Arc<Mutex<HashMap<Host, LastOutput>>>,
}

/// Locked while the command runs, so that connections which open together share one run.
type LastOutput = Arc<tokio::sync::Mutex<Option<(Instant, Result<Secret>)>>>;

/// The keys that a role's clients last proved. They are gone once all those clients are.
#[derive(Clone, Debug)]
pub struct PassThrough(pub Weak<Mutex<RoleKeys>>);

pub struct RoleKeys {
    pub credential: Credential,
    /// When the role's stored password was read.
    pub as_of: Instant,
}

impl Login {
    pub fn is_pass_through(&self) -> bool {
        matches!(self.password, Some(Password::PassThrough(_)))
    }

    /// Whether it passes through the keys of clients who have all left.
    pub(crate) fn is_abandoned(&self) -> bool {
        matches!(&self.password, Some(Password::PassThrough(keys)) if keys.0.strong_count() == 0)
    }

    /// What to log in to this host with. A command runs again if its last output is older than `not_before`.
    pub async fn credential(&self, host: &Host, not_before: Option<Instant>) -> Result<Credential> {
        Ok(match &self.password {
            None => Credential::None,
            Some(Password::Text(text)) => Credential::Password(text.clone()),
            Some(Password::Command(command)) => {
                Credential::Password(command.output(host, &self.role, not_before).await?)
            }
            Some(Password::PassThrough(keys)) => {
                keys.0.upgrade().map_or(Credential::None, |keys| keys.lock().credential.clone())
            }
        })
    }
}

impl Password {
    pub fn text(text: impl Into<String>) -> Self {
        Self::Text(Secret::new(text))
    }

    pub fn as_text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text.expose()) } else { None }
    }
}

impl PasswordCommand {
    /// `None` if there is no program. One whose name has a slash is looked for from `folder`, and others on the `PATH`.
    pub(super) fn new(words: &[Secret], folder: &Path) -> Option<Self> {
        let (program, arguments) = words.split_first().filter(|(program, _)| !program.expose().is_empty())?;
        let folder = std::path::absolute(folder.join(".")).ok()?;
        let program = program.expose();
        let program = if program.contains('/') { folder.join(program) } else { program.into() };
        Some(Self { program, arguments: arguments.to_vec(), folder, outputs: Arc::default() })
    }

    async fn output(&self, host: &Host, role: &str, not_before: Option<Instant>) -> Result<Secret> {
        let last = Arc::clone(self.outputs.lock().entry(host.clone()).or_default());
        let mut last = last.lock().await;
        if let Some((at, output)) = &*last
            && at.elapsed() < if output.is_ok() { KEEP_PASSWORD } else { KEEP_FAILURE }
            && not_before.is_none_or(|earliest| *at >= earliest)
        {
            return output.clone();
        }
        let output = self.run(host, role).await.map_err(|cause| {
            Error::new(sqlstate::SQLCLIENT_UNABLE_TO_ESTABLISH_SQLCONNECTION, format!("the password command {cause}"))
        });
        *last = Some((Instant::now(), output.clone()));
        output
    }

    /// Its words and all that it prints may hold secrets, so no error repeats them.
    async fn run(&self, host: &Host, role: &str) -> Result<Secret, String> {
        let mut command = Command::new(&self.program);
        command.args(self.arguments.iter().map(Secret::expose)).current_dir(&self.folder);
        command
            .env("SHARDWIRE_HOST", &host.name)
            .env("SHARDWIRE_PORT", host.port.to_string())
            .env("SHARDWIRE_USER", role);
        command.stdin(Stdio::null()).kill_on_drop(true);
        let output = command.output().await.map_err(|error| format!("could not be run: {error}"))?;
        if !output.status.success() {
            return Err(format!("failed with {}", output.status));
        }
        match str::from_utf8(&output.stdout).map(|text| text.trim_end_matches(['\r', '\n'])) {
            Ok(text) if !text.is_empty() && !text.contains(['\n', '\0']) => Ok(Secret::new(text)),
            _ => Err("must print one line of UTF-8 text".into()),
        }
    }

    fn identity(&self) -> (&Path, &[Secret], &Path) {
        (&self.program, &self.arguments, &self.folder)
    }
}

impl PartialEq for PasswordCommand {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for PasswordCommand {}

impl Hash for PasswordCommand {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

impl fmt::Debug for PasswordCommand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<hidden>")
    }
}

impl PartialEq for PassThrough {
    fn eq(&self, other: &Self) -> bool {
        self.0.ptr_eq(&other.0)
    }
}

impl Eq for PassThrough {}

impl Hash for PassThrough {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.as_ptr().hash(state);
    }
}
