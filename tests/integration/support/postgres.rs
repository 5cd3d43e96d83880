//! A Postgres server of a test's own, which it may configure, crash and restart.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use tokio_postgres::Client;

use super::connect;
use super::scratch::{ScratchServer, hand_over};

/// What these turn off only costs time here. No page is torn, since a test crashes Postgres and never the machine.
const SETTINGS: [&str; 3] = ["jit = off", "full_page_writes = off", "wal_init_zero = off"];

static TEMPLATE: LazyLock<ScratchServer> = LazyLock::new(|| ScratchServer::template().unwrap());

pub struct Postgres(ScratchServer);

impl Postgres {
    /// A running server. `settings` are lines of `postgresql.conf`.
    pub fn new(settings: &[&str]) -> Self {
        let server = Self::stopped(settings);
        server.start();
        server
    }

    /// A server that has not started yet, so that files can be put in place first.
    pub fn stopped(settings: &[&str]) -> Self {
        Self(TEMPLATE.copy(&[&SETTINGS, settings].concat()).unwrap())
    }

    /// A running server whose WAL files have 1 MB, for a test that copies many of them.
    #[cfg(feature = "fail-points")]
    pub fn with_small_wal_files(settings: &[&str]) -> Self {
        let server = Self::stopped(settings);
        server.0.run("pg_resetwal", &["--wal-segsize=1"]).unwrap();
        server.start();
        server
    }

    pub fn start(&self) {
        self.0.start().unwrap();
    }

    /// A clean shutdown, which tells clients why.
    pub fn stop(&self) {
        self.pg_ctl(&["stop", "--mode=fast"]);
    }

    /// Stops at once, leaving recovery to the next start.
    pub fn crash(&self) {
        self.pg_ctl(&["stop", "--mode=immediate"]);
    }

    /// For the rest, such as `reload` and `promote`.
    pub fn pg_ctl(&self, arguments: &[&str]) {
        self.0.run("pg_ctl", arguments).unwrap();
    }

    /// Writes a file in the data folder that only the server can read, such as `pg_hba.conf` or `server.key`.
    pub fn write_file(&self, name: &str, contents: &str) -> PathBuf {
        let path = self.folder().join("data").join(name);
        fs::write(&path, contents).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
        hand_over(&path).unwrap();
        path
    }

    /// The parent of the data folder. With `unix_socket_directories = '..'` it holds the socket.
    pub fn folder(&self) -> &Path {
        self.0.folder()
    }

    pub fn port(&self) -> u16 {
        self.url("postgres").parse::<tokio_postgres::Config>().unwrap().get_ports()[0]
    }

    pub fn url(&self, database: &str) -> String {
        self.0.url(database)
    }

    pub async fn connect(&self, database: &str) -> Client {
        connect(&self.url(database)).await
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.folder().join("postgres.log")).unwrap()).into_owned()
    }
}
