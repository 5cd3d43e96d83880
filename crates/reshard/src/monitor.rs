//! Shows and stores a reshard's progress, and ends it if a server goes silent or a source has to keep too much WAL.

use std::io::IsTerminal;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use indicatif::{HumanBytes, HumanCount, HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::job::{ReshardLock, to_json};
use super::status::{ReshardStatus, ReshardStep};
use super::{ReshardPlan, slot};
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_cluster::shard::Shard;

const TICK: Duration = Duration::from_millis(500);
const PLAIN_LINE_EVERY: Duration = Duration::from_secs(5);
const WAL: &str = "SELECT coalesce(max(pg_current_wal_lsn() - restart_lsn), 0)::int8,
        coalesce(max(pg_current_wal_lsn() - confirmed_flush_lsn), 0)::int8
    FROM pg_replication_slots WHERE starts_with(slot_name, $1) AND database = current_database()";

pub struct Monitor {
    /// The step, and when it began.
    step: Mutex<(ReshardStep, Instant)>,
    rows_copied: AtomicU64,
    rows_expected: u64,
    changes_applied: AtomicU64,
    /// Hidden where there is no terminal.
    bar: ProgressBar,
}

/// The shards that must go on answering.
pub struct Watched<'a> {
    pub home: &'a Shard,
    pub sources: Vec<&'a Shard>,
    pub targets: Vec<&'a Shard>,
    pub max_wal_bytes: u64,
}

impl<'a> Watched<'a> {
    pub fn of(plan: &'a ReshardPlan) -> Result<Self> {
        let sources = plan.from.shards.iter().map(|shard| &**shard).collect();
        Ok(Self { home: plan.from.home()?, sources, targets: plan.targets().collect(), max_wal_bytes: u64::MAX })
    }
}

impl Monitor {
    pub fn new(rows_expected: u64) -> Self {
        let style = ProgressStyle::with_template("{wide_bar} {msg}").unwrap_or_else(|_| ProgressStyle::default_bar());
        Self {
            step: Mutex::new((ReshardStep::Preparing, Instant::now())),
            rows_copied: AtomicU64::new(0),
            rows_expected,
            changes_applied: AtomicU64::new(0),
            bar: ProgressBar::new(rows_expected).with_style(style).with_finish(ProgressFinish::AndClear),
        }
    }

    /// Like [`Self::enter`], without a word about the step before.
    pub fn set_step(&self, next: ReshardStep) {
        *self.step.lock() = (next, Instant::now());
    }

    pub fn enter(&self, next: ReshardStep) {
        let (step, since) = std::mem::replace(&mut *self.step.lock(), (next, Instant::now()));
        let rows = HumanCount(self.rows_copied.load(Ordering::Relaxed));
        let amount = if matches!(step, ReshardStep::Copying | ReshardStep::Moving) {
            format!(" {rows} rows")
        } else {
            String::new()
        };
        self.say(&format!("{step}{amount} took {:.1} s", since.elapsed().as_secs_f64()));
    }

    pub fn copied(&self, rows: u64) {
        self.rows_copied.fetch_add(rows, Ordering::Relaxed);
    }

    pub fn applied(&self) {
        self.changes_applied.fetch_add(1, Ordering::Relaxed);
    }

    pub fn say(&self, line: &str) {
        use std::io::Write as _;
        self.bar.suspend(|| writeln!(std::io::stderr(), "{line}").ok());
    }

    /// Returns only with a reason to stop.
    pub async fn run(&self, lock: &ReshardLock, watched: &Watched<'_>) -> Error {
        let mut last_line = Instant::now();
        loop {
            let status = match self.tick(lock, watched).await {
                Ok(status) => status,
                Err(error) => return error,
            };
            let line = self.describe(&status);
            if !std::io::stderr().is_terminal() && last_line.elapsed() >= PLAIN_LINE_EVERY {
                self.say(&line);
                last_line = Instant::now();
            }
            let is_copied = !matches!(status.step, ReshardStep::Preparing | ReshardStep::Copying | ReshardStep::Moving);
            self.bar.set_position(if is_copied { self.rows_expected } else { status.rows_copied });
            self.bar.set_message(line);
            sleep(TICK).await;
        }
    }

    async fn tick(&self, lock: &ReshardLock, watched: &Watched<'_>) -> Result<ReshardStatus> {
        let (mut lag_bytes, patience) = (0, lock.shard_timeout);
        for source in &watched.sources {
            let (held, lag) = wal_of(source, patience).await?;
            if held > watched.max_wal_bytes {
                let message =
                    format!("it has to keep {} of WAL for the reshard, which is over the limit", HumanBytes(held));
                let hint = "Raise --max-wal-mb if its disk has room, or reshard when less is written.";
                return Err(source.tag_error(Error::new(sqlstate::DISK_FULL, message).with_hint(hint)));
            }
            lag_bytes = lag_bytes.max(lag);
        }
        for target in &watched.targets {
            wal_of(target, patience).await?;
        }
        let status = ReshardStatus {
            step: self.step.lock().0,
            targets: watched.targets.iter().map(|shard| shard.url().to_string()).collect(),
            rows_copied: self.rows_copied.load(Ordering::Relaxed),
            rows_expected: self.rows_expected,
            changes_applied: self.changes_applied.load(Ordering::Relaxed),
            lag_bytes,
        };
        let json = to_json(&status)?;
        let stored = async {
            Ok(lock.session.execute("UPDATE shardwire.reshard SET progress = $1::text::jsonb", &[&json]).await?)
        };
        in_time(watched.home, patience, stored).await?;
        Ok(status)
    }

    fn describe(&self, status: &ReshardStatus) -> String {
        let (step, lag) = (status.step, HumanBytes(status.lag_bytes));
        if !matches!(step, ReshardStep::Copying | ReshardStep::Moving) {
            return format!("{step}: {} changes applied, lag {lag}", HumanCount(status.changes_applied));
        }
        let rate = (status.rows_copied * 1000 / self.step.lock().1.elapsed().as_millis().max(1) as u64).max(1);
        let left = HumanDuration(Duration::from_secs(status.rows_expected.saturating_sub(status.rows_copied) / rate));
        let (copied, expected) = (HumanCount(status.rows_copied), HumanCount(status.rows_expected));
        // Short enough to leave room for the bar in 80 columns.
        let lag = if step == ReshardStep::Copying { format!(", lag {lag}") } else { String::new() };
        format!("{copied} of ~{expected} rows, {}/s{lag}, {left:#} left", HumanCount(rate))
    }
}

/// The bytes of WAL that this process's slots hold, and that are yet to be applied.
async fn wal_of(shard: &Shard, patience: Duration) -> Result<(u64, u64)> {
    let ask = async {
        let row = shard.control().await?.query_one(WAL, &[&slot::prefix()]).await?;
        Ok((row.try_get::<_, i64>(0)?.max(0).unsigned_abs(), row.try_get::<_, i64>(1)?.max(0).unsigned_abs()))
    };
    in_time(shard, patience, ask).await
}

async fn in_time<T>(shard: &Shard, patience: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    let silent = |_| Err(Error::new(sqlstate::CONNECTION_FAILURE, format!("no answer for {patience:?}")));
    timeout(patience, work).await.unwrap_or_else(silent).map_err(|error| shard.tag_error(error))
}
