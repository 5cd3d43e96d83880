//! Runs pgbench, and reads what it reports.

use std::fs;

use tokio::process::Command;

use crate::proxy::KEYS;
use crate::report::number_in;
use crate::support::program;

pub const SELECT: &str = "SELECT balance FROM accounts WHERE shard_key = :key;";

#[derive(Clone, Copy)]
pub struct Load<'a> {
    /// It may use `:key`.
    pub script: &'a str,
    pub mode: &'a str,
    pub clients: usize,
    pub seconds: u32,
    /// The most transactions a second.
    pub rate: Option<u32>,
}

/// The length of one run, where a benchmark needs no particular one.
pub fn seconds() -> u32 {
    number_in("RUN_SECONDS", 3)
}

impl<'a> Load<'a> {
    pub fn new(script: &'a str) -> Self {
        Self { script, mode: "simple", clients: 16, seconds: seconds(), rate: None }
    }

    pub async fn transactions(self, url: &str) -> f64 {
        self.run(url, false).await.transactions
    }

    pub async fn per_second(self, url: &str) -> f64 {
        self.run(url, false).await.per_second
    }

    /// Of every transaction, in microseconds.
    pub async fn latencies(self, url: &str) -> Vec<f64> {
        self.run(url, true).await.latencies
    }

    pub async fn run(self, url: &str, log: bool) -> Outcome {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("script"), format!("\\set key random(1, {KEYS})\n{}\n", self.script)).unwrap();
        let mut command = Command::new(program("pgbench").unwrap());
        command.args([
            "-n",
            "-f",
            "script",
            "-M",
            self.mode,
            "-c",
            &self.clients.to_string(),
            "-T",
            &self.seconds.to_string(),
        ]);
        command.args(self.rate.map(|rate| format!("--rate={rate}")));
        let output = command.args(log.then_some("--log")).arg(url).current_dir(&folder).output().await.unwrap();
        assert!(output.status.success(), "pgbench failed: {}", String::from_utf8_lossy(&output.stderr));
        let report = String::from_utf8(output.stdout).unwrap();
        let after = |label| report.split(label).nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap();
        let files = fs::read_dir(&folder).unwrap().map(|file| file.unwrap().path());
        let logged: String =
            files.filter(|path| !path.ends_with("script")).map(|path| fs::read_to_string(path).unwrap()).collect();
        Outcome {
            transactions: after("actually processed:"),
            per_second: after("tps ="),
            latencies: logged.lines().map(|line| line.split(' ').nth(2).unwrap().parse().unwrap()).collect(),
        }
    }
}

pub struct Outcome {
    pub transactions: f64,
    pub per_second: f64,
    latencies: Vec<f64>,
}
