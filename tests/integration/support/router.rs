//! A `shardwire serve` process. It dies with this value, and a failed test prints the end of its log.

use std::fs;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};

use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio_postgres::Client;

use super::config::SHARDWIRE;
use super::scratch::Cleanup;
use super::{Config, Wire, connect, eventually, free_port};

/// Names another `shardwire` binary to serve with, such as an earlier release.
const BINARY_VARIABLE: &str = "SHARDWIRE_TEST_BINARY";

pub struct Router {
    config: Config,
    port: u16,
    folder: TempDir,
    process: Option<Process>,
}

struct Process {
    child: Child,
    /// Kills the child.
    cleanup: Option<Cleanup>,
}

impl Router {
    /// Returns once the router listens. For a start that must fail, use `config.run(&["serve"])`.
    pub async fn start(config: Config) -> Self {
        Self::start_on(free_port().unwrap(), config).await
    }

    /// Another router with the same config, on the same port.
    pub async fn beside(other: &Self) -> Self {
        let mut router = Self::start_on(other.port, other.config()).await;
        eventually("the second router listens", async || !router.is_running() || router.log().contains("listening"))
            .await;
        assert!(router.is_running(), "the second router exited as it started");
        router
    }

    async fn start_on(port: u16, config: Config) -> Self {
        let mut router = Self { config: config.clone(), port, folder: tempfile::tempdir().unwrap(), process: None };
        router.reconfigure(config);
        router.restart().await;
        router
    }

    /// Kills the process if it still runs, and starts another on the same port.
    pub async fn restart(&mut self) {
        self.kill();
        let log = fs::OpenOptions::new().create(true).append(true).open(self.folder.path().join("log")).unwrap();
        let mut command = Command::new(std::env::var(BINARY_VARIABLE).unwrap_or(SHARDWIRE.into()));
        command.args(["serve", "--config"]).arg(self.config_path()).envs(self.config.environment.clone());
        let child = command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        let cleanup = Cleanup::kill(child.id()).unwrap();
        self.process = Some(Process { child, cleanup: Some(cleanup) });
        eventually("the router listens", async || {
            assert!(self.is_running(), "the router exited as it started");
            TcpStream::connect(("127.0.0.1", self.port)).await.is_ok()
        })
        .await;
    }

    /// Rewrites the config file, for a reload or the next `restart`.
    pub fn reconfigure(&mut self, config: Config) {
        fs::write(self.config_path(), config.text(self.port)).unwrap();
        self.config = config;
    }

    pub fn config(&self) -> Config {
        self.config.clone()
    }

    pub fn config_path(&self) -> PathBuf {
        self.folder.path().join("shardwire.toml")
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn url(&self) -> String {
        self.url_as("postgres", "secret", "app")
    }

    pub fn url_as(&self, user: &str, password: &str, database: &str) -> String {
        format!("postgres://{user}:{password}@127.0.0.1:{}/{database}", self.port)
    }

    pub async fn connect(&self) -> Client {
        connect(&self.url()).await
    }

    pub async fn wire(&self) -> Wire {
        Wire::connect(&self.url()).await
    }

    /// All that it has printed, over every restart.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.path().join("log")).unwrap_or_default()).into_owned()
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().expect("the router was killed").child.id()
    }

    /// Sends a signal such as `libc::SIGTERM`.
    pub fn signal(&self, signal: i32) {
        // SAFETY: kill takes no pointers.
        assert_eq!(unsafe { libc::kill(self.pid().try_into().unwrap(), signal) }, 0);
    }

    /// The most memory that the process has held, in bytes.
    pub fn peak_memory(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() * 1024
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn is_running(&mut self) -> bool {
        self.process.as_mut().is_some_and(|process| process.status().is_none())
    }

    /// Waits until the process ends by itself.
    pub async fn exited(&mut self) -> ExitStatus {
        eventually("the router exits", async || !self.is_running()).await;
        self.process.as_mut().and_then(Process::status).expect("the router was killed")
    }
}

impl Process {
    fn status(&mut self) -> Option<ExitStatus> {
        let status = self.child.try_wait().unwrap()?;
        // Its pid is free from now on, so the script must not be left to kill it later.
        self.cleanup = None;
        Some(status)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.cleanup = None;
        let _ = self.child.wait();
    }
}

impl Drop for Router {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("the router's log ends:\n{}", lines[lines.len().saturating_sub(30)..].join("\n"));
        }
    }
}
