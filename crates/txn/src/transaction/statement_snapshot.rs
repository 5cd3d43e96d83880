//! The snapshots of one statement under `READ COMMITTED`, where each query that a shard is sent takes a new one.
//!
//! A query takes its snapshot when it is bound, so queries on several shards are bound in one window and run later. A
//! data change takes it when it starts to run, so the window stays open until it has.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::time::{sleep, timeout};

use super::Transaction;
use crate::deadlock::SHORTEST_DEADLOCK;
use crate::participant::Participant;
use crate::snapshot::{EarlyRun, Isolation, Stamps, Window};
use crate::timeouts::in_time;
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::sqlstate;
use shardwire_base::wire::Format;
use shardwire_base::wire::backend::Status;
use shardwire_base::wire::frontend::Subject;
use shardwire_cluster::connection::{Connection, ReplyAction, Request};

/// Each of its rows opens a cursor with the snapshot that it was bound with.
const HOLDER: &str = "SELECT shardwire.open_cursor(pg_catalog.generate_series(1, 2000000000))";
/// Whether a backend has a snapshot.
const HAS_STARTED: &str = "SELECT EXISTS (SELECT FROM pg_stat_get_activity($1) WHERE backend_xmin IS NOT NULL)";
const LOOK_EVERY: Duration = Duration::from_millis(1);

impl Transaction {
    /// Whether a statement's queries on several shards must be given snapshots that agree.
    pub fn needs_statement_snapshot(&self) -> bool {
        !self.has_snapshots()
            && !self.snapshot.is_waived
            && self.isolation() == Isolation::ReadCommitted
            && self.settings().wants_consistent_reads()
    }

    /// Starts a plan. One that skips locked rows reads an inconsistent state on one Postgres too.
    pub fn start_plan(&mut self, skips_locked: bool) {
        (self.snapshot.is_waived, self.snapshot.held) = (skips_locked, None);
    }

    /// Holds for the next call of [`Self::run_together`]. Returns what no such call has used.
    pub fn allow_early_run(&mut self, early_run: EarlyRun) -> EarlyRun {
        std::mem::replace(&mut self.snapshot.early_run, early_run)
    }

    /// Like [`Self::bind_together`] on shards that have joined, but also runs the portals to their ends, all in one round
    /// trip. Returns false if nothing is running. A statement that is alone fails instead, and must start over.
    pub async fn run_together(
        &mut self,
        shards: &ShardSet,
        portal: &str,
        formats: &[Format],
        bind: impl Fn(ShardId, &mut Connection) -> Result<()>,
    ) -> Result<bool> {
        let manager = Arc::clone(&self.snapshots);
        let is_alone = match self.allow_early_run(EarlyRun::Never) {
            EarlyRun::Alone => true,
            // The shards may first wait for other routers' commits, which the shard barrier would hold up.
            EarlyRun::InTransaction if Window::is_uncontested(&manager, &self.cluster, shards) => false,
            _ => return Ok(false),
        };
        let window = self.cancel_handle().unless_cancelled(Window::open(&manager, &self.cluster, shards, 0)).await??;
        for participant in self.participants_on(shards) {
            bind(participant.shard(), participant)?;
            Stamps::ask(participant);
            participant.ask_for_replies();
            participant.execute(portal.as_bytes(), 0, formats, ReplyAction::Keep);
            participant.close(Subject::Portal, portal.as_bytes(), ReplyAction::Swallow);
            if is_alone || participant.status() == Status::InBlock {
                participant.sync();
            }
        }
        let reading = try_join_all(self.participants_on(shards).map(Stamps::read_next));
        if !is_alone {
            let stamps = reading.await?;
            return if window.close(&stamps).await { Ok(true) } else { self.settle_on(shards).await.map(|()| false) };
        }
        // It locks its tables on all shards at once, and so must give way before a wait can count as a deadlock.
        let stamps = timeout(SHORTEST_DEADLOCK / 2, reading).await.map_err(|_| disagree())??;
        // No migration committed within the window, so one shard's stamp speaks for all.
        let is_sound = window.close(&stamps).await && self.is_schema_current(stamps.first()).await?;
        if is_sound { Ok(true) } else { Err(disagree()) }
    }

    /// Has `bind` open a portal of this name on each shard, until their snapshots agree.
    pub async fn bind_together(
        &mut self,
        shards: &ShardSet,
        portal: &str,
        bind: impl Fn(ShardId, &mut Connection) -> Result<()>,
    ) -> Result<()> {
        self.join(shards, Access::Read).await?;
        self.settle_on(shards).await?;
        let manager = Arc::clone(&self.snapshots);
        for attempt in 0.. {
            let opening = Window::open(&manager, &self.cluster, shards, attempt);
            let window = self.cancel_handle().unless_cancelled(opening).await??;
            for participant in self.participants_on(shards) {
                if attempt > 0 {
                    participant.close(Subject::Portal, portal.as_bytes(), ReplyAction::Swallow);
                }
                bind(participant.shard(), participant)?;
                Stamps::ask(participant);
            }
            let stamps = try_join_all(self.participants_on(shards).map(Stamps::read)).await?;
            if window.close(&stamps).await {
                break;
            }
        }
        Ok(())
    }

    /// Has `start` queue a statement on each shard, and returns whether their snapshots agree as far as they must.
    /// Whatever takes a snapshot before the statement runs, as its Bind does, must have been queued already.
    pub async fn start_together(
        &mut self,
        shards: &ShardSet,
        attempt: u32,
        start: impl FnMut(ShardId, &mut Connection) -> Result<()>,
    ) -> Result<bool> {
        let (manager, topology) = (Arc::clone(&self.snapshots), Arc::clone(self.topology()));
        let mut window = None;
        if shards.len() > 1 && self.needs_statement_snapshot() {
            self.settle_on(shards).await?;
            let opening = Window::open(&manager, &self.cluster, shards, attempt);
            window = Some(self.cancel_handle().unless_cancelled(opening).await??);
        }
        self.start_on(shards, start).await?;
        let Some(window) = window else { return Ok(true) };
        let needs_stamps = window.needs_stamps();
        let started = self.participants_on(shards).map(async |participant| {
            let (shard, pid) = (topology.shard(participant.shard())?, participant.pid());
            let has_snapshot = async {
                loop {
                    sleep(LOOK_EVERY).await;
                    let control = shard.control().await?;
                    if control.query_one(&control.prepare_cached(HAS_STARTED).await?, &[&pid]).await?.try_get(0)? {
                        return Ok(());
                    }
                }
            };
            tokio::select! {
                biased;
                answered = participant.has_answered() => answered?,
                found = has_snapshot => Result::<()>::from(found)?,
            }
            if needs_stamps { in_time(Stamps::of(shard)).await.map(Some) } else { Ok(None) }
        });
        let stamps: Vec<Stamps> = try_join_all(started.collect::<Vec<_>>()).await?.into_iter().flatten().collect();
        Ok(window.close(&stamps).await)
    }

    /// Has `start` queue a statement on each shard, and sends them.
    pub async fn start_on(
        &mut self,
        shards: &ShardSet,
        mut start: impl FnMut(ShardId, &mut Connection) -> Result<()>,
    ) -> Result<()> {
        for participant in self.participants_on(shards) {
            start(participant.shard(), participant)?;
            participant.flush().await?;
        }
        Ok(())
    }

    /// Like [`Self::start_together`], for a statement that cannot be undone and tried again.
    pub async fn start_once(
        &mut self,
        shards: &ShardSet,
        start: impl FnMut(ShardId, &mut Connection) -> Result<()>,
    ) -> Result<()> {
        if self.start_together(shards, Window::LAST_ATTEMPT, start).await? { Ok(()) } else { Err(disagree()) }
    }

    /// Keeps snapshots that agree for a statement of several steps, until [`Self::release_snapshots`].
    pub async fn hold_snapshots(&mut self, shards: &ShardSet) -> Result<()> {
        if self.snapshot_holder(shards).is_some() || !self.needs_statement_snapshot() {
            return Ok(());
        }
        self.release_snapshots();
        let name = self.new_portal_name();
        let bind = |_, connection: &mut Connection| {
            connection.open_portal(name.as_bytes(), &Request::new(HOLDER));
            Ok(())
        };
        self.bind_together(shards, &name, bind).await?;
        self.snapshot.held = Some((name, shards.clone()));
        Ok(())
    }

    /// The portal that has the statement's snapshot on each of these shards, if one does.
    pub fn snapshot_holder(&self, shards: &ShardSet) -> Option<&str> {
        let (name, held) = self.snapshot.of_caller.as_ref().or(self.snapshot.held.as_ref())?;
        shards.iter().all(|shard| held.contains(shard)).then_some(name)
    }

    pub fn release_snapshots(&mut self) {
        if let Some((name, shards)) = self.snapshot.held.take() {
            for participant in self.participants_on(&shards) {
                participant.close(Subject::Portal, name.as_bytes(), ReplyAction::Swallow);
            }
        }
    }

    /// Waits for all replies that these shards still owe.
    async fn settle_on(&mut self, shards: &ShardSet) -> Result<()> {
        try_join_all(self.participants_on(shards).map(|participant| participant.settle())).await.map(drop)
    }

    fn participants_on(&mut self, shards: &ShardSet) -> impl Iterator<Item = &mut Participant> {
        self.participants.iter_mut().filter(|participant| shards.contains(participant.shard()))
    }
}

fn disagree() -> Error {
    Error::new(sqlstate::T_R_SERIALIZATION_FAILURE, "could not start the statement on all its shards at one moment")
        .with_hint("The transaction might succeed if retried.")
}
