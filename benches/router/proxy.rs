//! The processes that are measured, and what the kernel says that they used.

use std::fs;
use std::process::Stdio;

use tokio::process::{Child, Command};

use crate::relay;
use crate::support::{Cluster, Config, Postgres, Router, Sql, eventually, free_port, try_connect};

pub const KEYS: u32 = 100_000;

pub struct Proxy {
    pub url: String,
    pid: u32,
    _process: Process,
}

enum Process {
    Router { _router: Box<Router> },
    Other { _child: Child },
}

impl Proxy {
    pub async fn router(config: Config) -> Self {
        let router = Box::new(Router::start(config).await);
        Self { url: router.url(), pid: router.pid(), _process: Process::Router { _router: router } }
    }

    pub async fn other_router(binary: &str, server: &Postgres, config: &Config) -> Self {
        let port = free_port().unwrap();
        let mut command = Command::new(binary);
        command.args(["serve", "--config"]).arg(server.write_file("other-router.toml", &config.text(port)));
        Self::spawn(command, port, "app").await
    }

    /// In transaction mode, and otherwise as it comes. Its pool is as large as the router's.
    pub async fn pgbouncer(server: &Postgres, database: &str, more_settings: &str) -> Self {
        let port = free_port().unwrap();
        let users = server.write_file("pgbouncer-users.txt", "\"postgres\" \"\"\n");
        let user = if std::os::unix::fs::MetadataExt::uid(&fs::metadata("/proc/self").unwrap()) == 0 {
            "user = nobody"
        } else {
            ""
        };
        let settings = format!(
            "[databases]\n* = host=127.0.0.1 port={}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n\
             unix_socket_dir =\nauth_type = trust\nauth_file = {}\npool_mode = transaction\n{user}\n{more_settings}\n",
            server.port(),
            users.display(),
        );
        let mut command = Command::new("pgbouncer");
        command.arg(server.write_file("pgbouncer.ini", &settings));
        Self::spawn(command, port, database).await
    }

    pub async fn relay(server: &Postgres, database: &str) -> Self {
        let port = free_port().unwrap();
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([relay::ARGUMENT, &format!("127.0.0.1:{port}"), &format!("127.0.0.1:{}", server.port())]);
        Self::spawn(command, port, database).await
    }

    async fn spawn(mut command: Command, port: u16, database: &str) -> Self {
        let child = command.stderr(Stdio::null()).kill_on_drop(true).spawn().unwrap();
        let url = format!("postgres://postgres:secret@127.0.0.1:{port}/{database}");
        eventually("the proxy listens", async || try_connect(&url).await.is_ok()).await;
        Self { url, pid: child.id().unwrap(), _process: Process::Other { _child: child } }
    }

    /// User and system time of all its threads, in microseconds.
    pub fn cpu(&self) -> f64 {
        let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
        // SAFETY: both calls only write to the variables that they are given.
        let failed = unsafe {
            libc::clock_getcpuclockid(self.pid as i32, &mut clock) != 0 || libc::clock_gettime(clock, &mut time) != 0
        };
        assert!(!failed, "the process is gone");
        time.tv_sec as f64 * 1e6 + time.tv_nsec as f64 / 1e3
    }

    /// The microseconds of CPU that it used for each of the things that `work` counts.
    pub async fn cpu_for_each(&self, work: impl Future<Output = f64>) -> f64 {
        let before = self.cpu();
        let count = work.await;
        (self.cpu() - before) / count
    }

    pub fn has_io_uring(&self) -> bool {
        let mut files = fs::read_dir(format!("/proc/{}/fd", self.pid)).unwrap().flatten();
        files.any(|file| fs::read_link(file.path()).is_ok_and(|target| target.to_string_lossy().contains("io_uring")))
    }

    /// In kB: `VmRSS` now, or `VmHWM` at its peak.
    pub fn memory(&self, field: &str) -> f64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid)).unwrap();
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse().unwrap()
    }
}

pub async fn cluster(server: &Postgres, shards: usize) -> Cluster {
    Cluster::on(&vec![server; shards]).await
}

/// Makes the table `accounts`, with one row for each key.
pub async fn load(url: &str) {
    let client = crate::support::connect(url).await;
    client.run("CREATE TABLE accounts (shard_key bigint PRIMARY KEY, balance int NOT NULL, opened bigint)").await;
    client
        .run(&format!("INSERT INTO accounts SELECT n, 0, n * 7919 % 100003 FROM generate_series(1::bigint, {KEYS}) n"))
        .await;
    client.run("CREATE INDEX ON accounts (opened)").await;
    client.run("VACUUM ANALYZE accounts").await;
}

/// A router in front of new shards that hold `accounts`.
pub async fn loaded_router(server: &Postgres, shards: usize, settings: &str) -> (Cluster, Proxy) {
    let cluster = cluster(server, shards).await;
    let router = Proxy::router(Config::new(&cluster).database(settings)).await;
    load(&router.url).await;
    (cluster, router)
}
