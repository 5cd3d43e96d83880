//! `shardwire demo` serves what it says it does, and leaves nothing behind.

use std::net::TcpListener;
use std::process::Stdio;

use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::support::{
    Cleanup, SHARDWIRE, Sql, connect, eventually, free_port, patiently, program, shardwire, try_connect,
};

struct Demo {
    process: Child,
    _cleanup: Cleanup,
    /// Its `TMPDIR` and working directory.
    folder: TempDir,
    printed: Vec<String>,
}

impl Demo {
    async fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        std::fs::set_permissions(folder.path(), std::os::unix::fs::PermissionsExt::from_mode(0o1777)).unwrap();
        let mut command = Command::new(SHARDWIRE);
        command.args(["demo", "--shards", "2", "--port", &free_port().unwrap().to_string()]);
        let mut process =
            command.current_dir(&folder).env("TMPDIR", folder.path()).stdout(Stdio::piped()).spawn().unwrap();
        let cleanup = Cleanup::kill(process.id().unwrap()).unwrap();
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let mut printed: Vec<String> = Vec::new();
        while !printed.last().is_some_and(|line| line.starts_with("Ctrl-C")) {
            printed.push(patiently("the demo", lines.next_line()).await.unwrap().expect("the demo stopped"));
        }
        Self { process, _cleanup: cleanup, folder, printed }
    }

    /// The shards' URLs, then the router's.
    fn urls(&self) -> Vec<&str> {
        self.printed.iter().flat_map(|line| line.split(' ')).filter(|word| word.starts_with("postgres://")).collect()
    }

    async fn is_all_gone(&self) -> bool {
        for url in self.urls() {
            if try_connect(url).await.is_ok() {
                return false;
            }
        }
        self.folder.path().read_dir().unwrap().next().is_none()
    }
}

#[tokio::test]
async fn the_demo_serves_its_statements_and_pgbench_until_it_is_interrupted() {
    let mut demo = Demo::start().await;
    let url = demo.urls()[2];
    let client = connect(url).await;
    let statements: Vec<_> = demo.printed.iter().filter(|line| line.ends_with(';')).collect();
    assert_eq!(statements.len(), 4);
    for statement in statements {
        assert!(!client.rows(statement).await.is_empty(), "{statement}");
    }

    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/workflow.pgbench");
    for mode in ["simple", "extended", "prepared"] {
        let mut pgbench = Command::new(program("pgbench").unwrap());
        let output = pgbench.args(["-n", "-c", "3", "-t", "10", "-M", mode, "-f", script, url]).output().await.unwrap();
        assert!(output.status.success(), "{mode}: {}", String::from_utf8_lossy(&output.stderr));
    }
    assert_eq!(client.value("SELECT count(*) FROM flow.status WHERE name = 'pgbench' AND state = 'done'").await, "90");

    // SAFETY: kill takes no pointers.
    unsafe { libc::kill(demo.process.id().unwrap().try_into().unwrap(), libc::SIGINT) };
    assert!(patiently("the demo to stop", demo.process.wait()).await.unwrap().success());
    assert_eq!(demo.folder.path().read_dir().unwrap().count(), 0);
    eventually("nothing listens", async || demo.is_all_gone().await).await;
}

#[tokio::test]
async fn a_killed_demo_leaves_nothing_behind() {
    let mut demo = Demo::start().await;
    assert!(!demo.is_all_gone().await);
    demo.process.kill().await.unwrap();
    eventually("the servers and their files are gone", async || demo.is_all_gone().await).await;
}

#[tokio::test]
async fn a_taken_port_is_reported_with_the_fix() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let message = shardwire(&["demo", "--port", &taken.local_addr().unwrap().port().to_string()]).await.failure();
    assert!(message.contains("cannot listen") && message.contains("--port"), "{message}");
}
