//! A router's config file and environment, and the commands that run with them.

use std::io::Write;
use std::process::Stdio;

use tokio::process::Command;

use super::{Cluster, free_port, patiently};

pub const SHARDWIRE: &str = env!("CARGO_BIN_EXE_shardwire");

/// The words in braces are filled in by `Config::text`.
const TEMPLATE: &str = r#"[server]
listen = "{listen}"
{server}

[[users]]
name = "postgres"
password = "secret"
admin = true

[[databases]]
name = "app"
shards = {shards}
{database}

[[sharded_tables]]
database = "app"
column = "shard_key"
"#;

#[derive(Clone)]
pub struct Config {
    template: String,
    shards: Vec<String>,
    pub(super) environment: Vec<(String, String)>,
}

impl Config {
    /// The admin `postgres` with the password `secret`, and the database `app`, sharded by the column `shard_key`.
    pub fn new(cluster: &Cluster) -> Self {
        Self::from_text(TEMPLATE).shards(&cluster.urls())
    }

    /// A whole file, in which `{listen}` stands for the router's address and `{shards}` for the list of URLs.
    pub fn from_text(template: &str) -> Self {
        Self { template: template.to_owned(), shards: Vec::new(), environment: Vec::new() }
    }

    pub fn shards(mut self, urls: &[String]) -> Self {
        self.shards = urls.to_vec();
        self
    }

    /// Adds lines to `[server]`.
    pub fn server(self, lines: &str) -> Self {
        self.replace("{server}", &format!("{lines}\n{{server}}"))
    }

    /// Adds lines to the entry of the database `app`.
    pub fn database(self, lines: &str) -> Self {
        self.replace("{database}", &format!("{lines}\n{{database}}"))
    }

    /// Adds entries at the end, such as `[[users]]` or `[[sharded_tables]]`.
    pub fn append(mut self, entries: &str) -> Self {
        self.template = format!("{}\n{entries}\n", self.template);
        self
    }

    pub fn replace(mut self, old: &str, new: &str) -> Self {
        assert!(self.template.contains(old), "the config has no {old}");
        self.template = self.template.replace(old, new);
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.environment.push((name.to_owned(), value.to_owned()));
        self
    }

    pub fn text(&self, port: u16) -> String {
        self.template
            .replace("{listen}", &format!("127.0.0.1:{port}"))
            .replace("{shards}", &format!("{:?}", self.shards))
            .replace("{server}", "")
            .replace("{database}", "")
    }

    /// Runs `shardwire ARGUMENTS --config FILE` to its end. Dropping the future kills it.
    pub async fn run(&self, arguments: &[&str]) -> Finished {
        let mut file = tempfile::Builder::new().suffix(".toml").tempfile().unwrap();
        file.write_all(self.text(free_port().unwrap()).as_bytes()).unwrap();
        let mut command = Command::new(SHARDWIRE);
        finish(command.args(arguments).arg("--config").arg(file.path()).envs(self.environment.clone())).await
    }
}

/// Runs `shardwire ARGUMENTS` to its end.
pub async fn shardwire(arguments: &[&str]) -> Finished {
    finish(Command::new(SHARDWIRE).args(arguments)).await
}

async fn finish(command: &mut Command) -> Finished {
    let output = patiently("shardwire to exit", command.stdin(Stdio::null()).kill_on_drop(true).output());
    let output = output.await.unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Finished { code: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
}

#[derive(Debug)]
pub struct Finished {
    /// None if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    /// The standard output of a command that must have succeeded.
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.code, Some(0), "the command failed:\n{}{}", self.stdout, self.stderr);
        self.stdout
    }

    /// All the output of a command that must have failed.
    #[track_caller]
    pub fn failure(self) -> String {
        assert_ne!(self.code, Some(0), "the command should have failed:\n{}{}", self.stdout, self.stderr);
        self.stdout + &self.stderr
    }
}
