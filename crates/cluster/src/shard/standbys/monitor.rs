//! Compares each standby with its primary, as often as reads wait for that, and takes it out of service when it fails.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::positions::{PrimaryPosition, Snapshot, StandbyPosition};
use super::{Progress, Standby, unusable};
use crate::config::Host;
use crate::control::APPLICATION_NAME;
use crate::dial::{Dialed, Opened};
use crate::pool::Pools;
use crate::shard::Shard;
use shardwire_base::error::{Error, Result};

/// How often a standby is asked while no read waits, and while one does.
const IDLE_POLL: Duration = Duration::from_millis(100);
const BUSY_POLL: Duration = Duration::from_millis(1);
/// Reads wait for a standby that is out of step by less than this. After that they avoid it for a while.
const PATIENCE: Duration = Duration::from_millis(50);
const AVOID_FOR: Duration = Duration::from_millis(200);
/// A standby that is out of step or silent for this long loses its reads, since one of them may be what blocks it.
const GIVE_UP_AFTER: Duration = Duration::from_secs(1);
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// How long the primary gets to flush its WAL by itself.
const FLUSH_AFTER: Duration = Duration::from_millis(2);
/// Locking a row writes WAL, so the commit flushes all WAL before it.
const FLUSH: &str = "SET LOCAL synchronous_commit = local; SELECT FROM shardwire.identity FOR KEY SHARE";

/// A position that the standby must reach to have all that the primary showed at `as_of`.
struct Goal {
    as_of: Instant,
    position: i64,
    /// From when the standby could have had it.
    since: Instant,
}

/// Commits that the standby had at `as_of`, and the primary did not show yet.
struct EarlyCommits {
    as_of: Instant,
    ids: Vec<i64>,
    /// They include all such commits up to this position.
    through: i64,
}

struct Monitor<'a> {
    shard: &'a Shard,
    standby: Arc<Standby>,
    connection: Dialed,
    progress: Progress,
    snapshot: Snapshot,
    /// The end of the primary's WAL when a transaction was last seen to end. Later WAL changes no answer.
    needed: i64,
    goals: VecDeque<Goal>,
    early: VecDeque<EarlyCommits>,
    replayed: i64,
    /// The primary shows every commit up to this position.
    confirmed_through: i64,
    last_asked: Instant,
    last_behind: Option<Instant>,
}

pub(crate) async fn run(shard: &Shard) -> ! {
    shard.standbys.wanted.notified().await;
    loop {
        // This token is cancelled after a failover, and when a reload changes the list of hosts.
        let severed = shard.severed();
        let hosts = join_all((0..shard.endpoint().url.hosts.len()).map(|position| watch_host(shard, position)));
        severed.run_until_cancelled(hosts).await;
    }
}

async fn watch_host(shard: &Shard, position: usize) {
    loop {
        let endpoint = shard.endpoint();
        if let Some(host) = endpoint.other_host(position) {
            match Monitor::start(shard, host).await {
                Ok(mut monitor) => match monitor.serve().await {
                    Ok(()) => continue,
                    Err(error) => tracing::warn!(%error, "the standby {host} of {shard} no longer serves reads"),
                },
                Err(error) => tracing::debug!(%error, "the standby {host} of {shard} cannot serve reads"),
            }
        } else if endpoint.url.hosts.len() == 1 {
            return std::future::pending().await;
        }
        sleep(RETRY_AFTER).await;
    }
}

async fn in_time<T>(who: &str, step: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(GIVE_UP_AFTER, step).await.unwrap_or_else(|_| Err(unusable(&format!("{who} does not answer"))))
}

/// Waits until a new row of the primary shows on the standby. Positions in the WAL could not tell it from a server that
/// follows a former primary, or another one.
async fn await_marker(shard: &Shard, standby: &mut Dialed) -> Result<()> {
    if in_time("it", standby.text("SELECT pg_is_in_recovery()")).await? != "t" {
        return Err(unusable("it is not in recovery"));
    }
    shard.migrate().await?;
    let write = async |sql: String| -> Result<()> {
        Ok(shard.control().await?.batch_execute(&format!("SET LOCAL synchronous_commit = local; {sql}")).await?)
    };
    let id = rand::random_range(0..i64::MAX);
    write(format!("INSERT INTO shardwire.standby_markers (id) VALUES ({id})")).await?;
    let (began, look) = (Instant::now(), format!("SELECT count(*) FROM shardwire.standby_markers WHERE id = {id}"));
    let seen = async {
        while in_time("it", standby.text(&look)).await? != "1" {
            sleep(began.elapsed().clamp(BUSY_POLL, 5 * IDLE_POLL)).await;
        }
        Ok::<_, Error>(())
    };
    let seen = seen.await;
    write(format!("DELETE FROM shardwire.standby_markers WHERE id = {id} OR created < now() - interval '1 day'"))
        .await?;
    seen
}

impl<'a> Monitor<'a> {
    async fn start(shard: &'a Shard, host: &Host) -> Result<Self> {
        let (discards, name) = (shard.pools.discards(), format!("{} standby monitor", *APPLICATION_NAME));
        let startup = [
            ("application_name", name.as_str()),
            ("default_transaction_isolation", "read committed"),
            ("search_path", "pg_catalog"),
            ("statement_timeout", "0"),
            ("jit", "off"),
        ];
        let (mut connection, started) = shard.dial_standby(host, None, &startup).await?;
        let now = Instant::now();
        await_marker(shard, &mut connection).await?;
        let progress = Progress { caught_up: now, confirmed: now, is_behind: false, is_ahead: false };
        let standby = Arc::new(Standby {
            host: host.clone(),
            started,
            discards,
            pools: Pools::default(),
            last_refusal: Mutex::default(),
            load: AtomicUsize::new(0),
            progress: watch::Sender::new(progress),
            awaited: Notify::new(),
            retired: CancellationToken::new(),
        });
        shard.standbys.serving.lock().push(Arc::clone(&standby));
        tracing::info!("the standby {host} of {shard} serves reads");
        Ok(Self {
            shard,
            standby,
            connection,
            progress,
            snapshot: Snapshot::default(),
            needed: 0,
            goals: VecDeque::new(),
            early: VecDeque::new(),
            replayed: 0,
            confirmed_through: 0,
            last_asked: now,
            last_behind: None,
        })
    }

    /// Returns without an error if the standby's connections are merely to be replaced.
    async fn serve(&mut self) -> Result<()> {
        while self.standby.discards == self.shard.pools.discards() {
            self.ask_primary().await?;
            let is_in_step =
                self.goals.is_empty() && self.early.is_empty() && self.progress.confirmed >= self.progress.caught_up;
            if !is_in_step || self.last_asked.elapsed() >= IDLE_POLL {
                self.ask_standby().await?;
            }
            let is_awaited = self.standby.progress.receiver_count() > 0;
            let pause =
                if is_awaited && !(self.goals.is_empty() && self.early.is_empty()) { BUSY_POLL } else { IDLE_POLL };
            if timeout(pause, self.standby.awaited.notified()).await.is_err() && pause == IDLE_POLL {
                self.standby.pools.close_abandoned();
            }
        }
        Ok(())
    }

    async fn ask_primary(&mut self) -> Result<()> {
        let as_of = Instant::now();
        let PrimaryPosition { snapshot, inserted, flushed } =
            in_time("the primary", PrimaryPosition::read(self.shard)).await?;
        if snapshot != self.snapshot {
            (self.snapshot, self.needed) = (snapshot, inserted);
        }
        self.goals.push_back(Goal { as_of, position: self.needed, since: Instant::now() });
        self.confirm_early_commits();
        if flushed <= self.confirmed_through {
            self.progress.confirmed = as_of;
            self.early.clear();
        }
        let lead = self.early.front().map(|early| as_of.saturating_duration_since(early.as_of)).unwrap_or_default();
        if lead > GIVE_UP_AFTER {
            return Err(unusable("it has commits that the primary does not show yet"));
        }
        self.progress.is_ahead = lead > PATIENCE;
        self.publish();

        // An asynchronous commit, or other WAL behind a commit, may otherwise stay unsent for seconds.
        if self.goals.front().is_some_and(|goal| goal.position > flushed && goal.since.elapsed() >= FLUSH_AFTER) {
            in_time("the primary", async { Ok(self.shard.control().await?.batch_execute(FLUSH).await?) }).await?;
            self.goals.iter_mut().for_each(|goal| goal.since = Instant::now());
        }
        Ok(())
    }

    async fn ask_standby(&mut self) -> Result<()> {
        let as_of = Instant::now();
        let StandbyPosition { replayed, early } =
            in_time("it", StandbyPosition::read(&mut self.connection, &self.snapshot)).await?;
        // The query read its position after its snapshot, so only the position from before is known to be covered.
        self.early.push_back(EarlyCommits { as_of, ids: early, through: self.replayed });
        (self.replayed, self.last_asked) = (replayed, as_of);
        self.confirm_early_commits();

        let unmet = self.goals.iter().find(|goal| goal.position > replayed);
        let lag = unmet.map(|goal| as_of.saturating_duration_since(goal.since)).unwrap_or_default();
        if lag > GIVE_UP_AFTER {
            return Err(unusable("it lags by more than a second"));
        }
        if lag > PATIENCE {
            self.last_behind = Some(as_of);
        }
        self.progress.is_behind = self.last_behind.is_some_and(|at| at.elapsed() < AVOID_FOR);
        self.publish();
        Ok(())
    }

    fn confirm_early_commits(&mut self) {
        while let Some(early) = self.early.pop_front_if(|early| early.ids.iter().all(|&id| self.snapshot.has_ended(id)))
        {
            (self.progress.confirmed, self.confirmed_through) = (early.as_of, early.through);
        }
    }

    fn publish(&mut self) {
        while let Some(goal) = self.goals.pop_front_if(|goal| goal.position <= self.replayed) {
            self.progress.caught_up = goal.as_of;
        }
        self.standby.progress.send_replace(self.progress);
    }
}

/// Fails the reads that wait for the standby or run on it. They then go to the primary.
impl Drop for Monitor<'_> {
    fn drop(&mut self) {
        self.shard.standbys.serving.lock().retain(|other| !Arc::ptr_eq(other, &self.standby));
        self.standby.retired.cancel();
        self.standby.progress.send_replace(Progress { is_behind: true, is_ahead: true, ..self.progress });
        self.standby.pools.sever_all();
    }
}
