//! Throwaway Postgres servers that never outlive the process that made them, even when it is killed.
//!
//! The integration tests include this file too, so it uses nothing else from the crate.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::{env, fs};

/// Postgres will not run as root, so root runs it as `nobody`.
const NOBODY: u32 = 65534;

const SETTINGS: &str = "
listen_addresses = '127.0.0.1'
unix_socket_directories = ''
fsync = off
shared_buffers = 32MB
max_prepared_transactions = 100
wal_level = logical
timezone = 'UTC'
";

/// A server on the loopback address that trusts every login. Its superuser is `postgres`.
pub struct ScratchServer {
    folder: PathBuf,
    port: u16,
    _cleanup: Cleanup,
}

impl ScratchServer {
    /// Makes a server to take copies of. It is never started itself.
    pub fn template() -> io::Result<Self> {
        let server = Self::empty()?;
        server.run("initdb", &["--no-sync", "--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C"])?;
        Ok(server)
    }

    /// Makes a server from this template without starting it, which is much quicker than another `initdb`.
    /// `settings` are lines of `postgresql.conf` that win over the defaults.
    pub fn copy(&self, settings: &[&str]) -> io::Result<Self> {
        let server = Self::empty()?;
        finish("cp", as_server_user("cp", &server.folder).arg("-Rp").arg(self.folder.join("data")).arg("data"))?;
        let mut file = fs::OpenOptions::new().append(true).open(server.folder.join("data/postgresql.conf"))?;
        writeln!(file, "{SETTINGS}port = {}\n{}", server.port, settings.join("\n"))?;
        Ok(server)
    }

    fn empty() -> io::Result<Self> {
        let pg_ctl = program("pg_ctl")?;
        let port = free_port()?;
        let folder = tempfile::Builder::new().prefix("shardwire-").tempdir()?.keep();
        let script = r#""$1" stop -D "$2/data" -m immediate; rm -rf "$2""#;
        hand_over(&folder)?;
        let cleanup = Cleanup::arm(as_server_user("sh", &folder), script, &[pg_ctl.as_ref(), folder.as_ref()])?;
        Ok(Self { folder, port, _cleanup: cleanup })
    }

    /// Returns once the server accepts connections.
    pub fn start(&self) -> io::Result<()> {
        self.run("pg_ctl", &["start", "--log=postgres.log"]).map_err(|error| {
            let log = fs::read_to_string(self.folder.join("postgres.log")).unwrap_or_default();
            io::Error::other(format!("{error}{log}"))
        })
    }

    /// Runs one of Postgres's programs on this server's data folder.
    pub fn run(&self, name: &str, arguments: &[&str]) -> io::Result<()> {
        let mut command = as_server_user(program(name)?, &self.folder);
        finish(name, command.arg("-D").arg(self.folder.join("data")).args(arguments))
    }

    /// Holds `data` and `postgres.log`, and is deleted with the server.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn url(&self, database: &str) -> String {
        format!("postgres://postgres@127.0.0.1:{}/{database}", self.port)
    }
}

fn finish(name: &str, command: &mut Command) -> io::Result<()> {
    let output = command.output()?;
    if output.status.success() {
        return Ok(());
    }
    Err(io::Error::other(format!("{name} failed: {}", String::from_utf8_lossy(&output.stderr))))
}

/// A shell script that runs when this value is dropped or this process dies, whichever is first.
pub struct Cleanup(Child);

impl Cleanup {
    pub fn kill(pid: u32) -> io::Result<Self> {
        Self::arm(Command::new("sh"), r#"kill -KILL "$1""#, &[pid.to_string().as_ref()])
    }

    /// The shell waits on a pipe that only this process holds, in a process group that Ctrl-C does not reach.
    fn arm(mut shell: Command, script: &str, arguments: &[&OsStr]) -> io::Result<Self> {
        shell.arg("-c").arg(format!("read -r _; {script}")).arg("cleanup").args(arguments);
        shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0).spawn().map(Self)
    }
}

impl Drop for Cleanup {
    fn drop(&mut self) {
        // Waiting closes the pipe first.
        let _ = self.0.wait();
    }
}

/// Finds a Postgres program in `PG_BIN`, else beside the `initdb` on `PATH`, else in Debian's newest install.
pub fn program(name: &str) -> io::Result<PathBuf> {
    let folders: Vec<PathBuf> = match env::var_os("PG_BIN") {
        Some(folder) => vec![folder.into()],
        None => env::split_paths(&env::var_os("PATH").unwrap_or_default()).chain(debian_folders()).collect(),
    };
    let initdb = folders.iter().find_map(|folder| folder.join("initdb").canonicalize().ok());
    initdb.map(|initdb| initdb.with_file_name(name)).ok_or_else(|| {
        io::Error::other("no Postgres server found: install one, or set PG_BIN to the folder that holds initdb")
    })
}

fn debian_folders() -> impl Iterator<Item = PathBuf> {
    (15..40).rev().map(|version| PathBuf::from(format!("/usr/lib/postgresql/{version}/bin")))
}

/// A port below the range of outgoing connections, so that none takes it while its server is down.
pub fn free_port() -> io::Result<u16> {
    std::iter::repeat_with(|| rand::random_range(10_000..32_000))
        .take(100)
        .find(|&port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok())
        .ok_or_else(|| io::Error::other("found no free port on 127.0.0.1"))
}

/// Makes a file belong to the user that scratch servers run as.
pub fn hand_over(path: &Path) -> io::Result<()> {
    std::os::unix::fs::chown(path, server_user(), server_user())
}

fn server_user() -> Option<u32> {
    // SAFETY: geteuid takes no arguments and cannot fail.
    (unsafe { libc::geteuid() } == 0).then_some(NOBODY)
}

fn as_server_user(program: impl AsRef<OsStr>, folder: &Path) -> Command {
    let mut command = Command::new(program);
    // A user's PGPORT would move the server, and macOS's Postgres stops without a valid locale.
    command.current_dir(folder).env_remove("PGPORT").env("LC_ALL", "C");
    if let Some(id) = server_user() {
        command.uid(id).gid(id);
    }
    command
}
