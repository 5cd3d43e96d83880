//! Two-phase commit with the decision kept on one of the writers. The order of the steps is what makes it safe.
//!
//! 1. The coordinator inserts the transaction's id, uncommitted. That takes the *owner lock*, by which recovery can tell
//!    that the commit is still in progress.
//! 2. The others prepare. If the coordinator has held the owner lock since it joined, they do not wait for step 1.
//! 3. The coordinator takes its shared lock of the commit barrier and commits. This is the commit point.
//! 4. The others commit, and the coordinator releases that lock.
//!
//! If an administrator cancels the wait for a synchronous standby in step 2 or 3, Postgres warns and reports success.
//! So after any warning there, the next step waits until the standbys are known to have caught up.

use std::pin::pin;

use futures_util::future::join_all;

use super::{Writer, await_end, commit_one, steps, unknown_outcome};
use crate::decision::{Decision, PreparedName};
use crate::participant::Participant;
use crate::recovery;
use crate::recovery::replicated;
use crate::snapshot::{BARRIER_LOCK, SnapshotManager, wide_commit_lock};
use crate::timeouts::SILENCE_LIMIT;
use shardwire_base::error::{Error, Result};
use shardwire_base::fail_point;
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::sqlstate;
use shardwire_base::wire::Parameter;
use shardwire_base::wire::backend::Status;
use shardwire_cluster::config::Login;
use shardwire_cluster::connection::{Answer, ReplyAction};
use shardwire_cluster::topology::Topology;
use shardwire_sql::quote;

pub struct TwoPhase<'a> {
    topology: &'a Topology,
    logins: &'a [Login],
    snapshots: &'a SnapshotManager,
    router_id: u64,
    shards: ShardSet,
    id: String,
    holds_owner_lock: bool,
    coordinator: Writer<'a>,
    others: Vec<Voter<'a>>,
    /// The coordinator was told to commit, but only recovery can find out whether it did.
    is_in_doubt: bool,
}

/// What the client's settings would do to the statements that run outside its transaction.
#[derive(Clone, Copy)]
pub struct Interference {
    /// `COMMIT PREPARED` could fail, or be less than durable.
    pub with_finish: bool,
    /// The release of the barrier could time out, or wait for other transactions.
    pub with_release: bool,
}

struct Voter<'a> {
    writer: Writer<'a>,
    name: PreparedName,
    prepared: bool,
    finished: bool,
}

impl<'a> TwoPhase<'a> {
    pub fn new(
        topology: &'a Topology,
        logins: &'a [Login],
        snapshots: &'a SnapshotManager,
        owner_key: Option<u128>,
        coordinator: Writer<'a>,
        others: Vec<Writer<'a>>,
    ) -> Self {
        let shards = others.iter().chain([&coordinator]).map(|writer| writer.participant.shard()).collect();
        let router_id = snapshots.router_id();
        let id = PreparedName::new_id(router_id, owner_key.unwrap_or_else(rand::random), &shards);
        let voter = |writer: Writer<'a>| {
            let name = PreparedName::new(topology, coordinator.participant.shard(), writer.participant.shard(), &id);
            Voter { writer, name, prepared: false, finished: false }
        };
        let others = others.into_iter().map(voter).collect();
        let holds_owner_lock = owner_key.is_some();
        Self {
            topology,
            logins,
            snapshots,
            router_id,
            shards,
            id,
            holds_owner_lock,
            coordinator,
            others,
            is_in_doubt: false,
        }
    }

    /// Returns the notifications that each shard still held.
    pub async fn run(mut self, interference: Interference, changed_schema: bool) -> Result<Vec<String>> {
        fail_point::reach("commit.checked").await;
        let notifications = match self.prepare(interference.with_finish).await {
            Ok(notifications) => notifications,
            Err(error) => {
                self.finish(Decision::Rollback, |_| true).await;
                return Err(error);
            }
        };
        fail_point::reach("commit.prepared").await;

        let mut finishing =
            self.snapshots.start_finishing(self.shards.clone(), self.coordinator.participant.shard()).await;
        let decided = self.decide().await;
        match &decided {
            Ok(()) => {
                fail_point::reach("commit.decided").await;
                // The home shard's commit makes other routers read every shard's catalog, so it waits for the rest.
                let is_last = |shard| changed_schema && shard == ShardId::HOME;
                self.finish(Decision::Commit, |shard| !is_last(shard)).await;
                fail_point::reach("commit.finishing").await;
                self.finish(Decision::Commit, is_last).await;
                fail_point::reach("commit.finished").await;
            }
            Err(_) if !self.is_in_doubt => self.finish(Decision::Rollback, |_| true).await,
            Err(error) => tracing::warn!(id = self.id, %error, "left a commit in doubt to recovery"),
        }
        finishing.is_complete = self.others.iter().all(|other| other.finished);
        drop(finishing);
        self.release_barrier(interference.with_release).await;
        decided.map(|()| notifications)
    }

    /// Steps 1 and 2. The coordinator keeps the client's role, because its commit may run the query of a cursor
    /// `WITH HOLD`.
    async fn prepare(&mut self, settings_interfere: bool) -> Result<Vec<String>> {
        self.coordinator.queue_deferred();
        let coordinator = &mut *self.coordinator.participant;
        coordinator.send_prepared(steps::BECOME_COORDINATOR, &[silence_limit()], ReplyAction::Keep);
        let decision = [Parameter::text(self.topology.secret.expose()), Parameter::text(&self.id)];
        coordinator.send_prepared(steps::INSERT_DECISION, &decision, ReplyAction::Swallow);
        coordinator.sync();
        coordinator.flush().await?;
        let inserted = if self.holds_owner_lock { None } else { Some(await_decision(coordinator).await?) };
        fail_point::reach("commit.announced").await;

        let is_wide = self.shards.len() > 2;
        let prepares = self.others.iter_mut().map(|other| other.prepare(self.topology, settings_interfere, is_wide));
        let mut outcomes = with_heartbeat(coordinator, join_all(prepares)).await;
        outcomes.push(match inserted {
            Some(notifications) => Ok(notifications),
            None => await_decision(coordinator).await,
        });
        outcomes.into_iter().collect()
    }

    async fn decide(&mut self) -> Result<()> {
        let participant = &mut *self.coordinator.participant;
        let values = [silence_limit(), number(BARRIER_LOCK), number(self.router_id)];
        participant.send_prepared(steps::TAKE_BARRIER, &values, ReplyAction::Swallow);
        let notices = participant.notice_count();
        commit_one(participant).await.inspect_err(|_| self.is_in_doubt = participant.loss().is_some())?;
        if !participant.has_notices_beyond(notices) {
            return Ok(());
        }
        let confirmed = async {
            let shard = self.topology.shard(participant.shard())?;
            let is_decided = replicated::is_decided(shard, &*shard.control().await?, &self.id).await?;
            if is_decided { Ok(()) } else { Err(not_replicated(participant.shard_name())) }
        };
        let confirmed = confirmed.await;
        self.is_in_doubt = confirmed.is_err();
        confirmed.map_err(|cause| unknown_outcome(participant.shard_name(), &cause))
    }

    /// Commits or rolls back the prepared parts on the chosen shards. It never fails: recovery finishes whatever is
    /// left, with the same outcome.
    async fn finish(&mut self, outcome: Decision, chosen: impl Fn(ShardId) -> bool) {
        let others = self.others.iter_mut().filter(|other| other.prepared && chosen(other.name.shard));
        let finishes = join_all(others.map(|other| other.finish(outcome, self.router_id, self.topology, self.logins)));
        with_heartbeat(self.coordinator.participant, finishes).await;
    }

    /// The client need not wait for this, since only the routers' own readers can tell.
    async fn release_barrier(&mut self, settings_interfere: bool) {
        let participant = &mut *self.coordinator.participant;
        if participant.status() == Status::Idle && participant.loss().is_none() {
            let released = if settings_interfere || participant.settings.is_none() {
                queue_own_transaction(participant, steps::RELEASE_BARRIER, number(BARRIER_LOCK));
                participant.sync();
                participant.settle().await
            } else {
                participant.send_prepared(steps::RELEASE_BARRIER, &[number(BARRIER_LOCK)], ReplyAction::Swallow);
                participant.send_and_forget().await
            };
            if released.is_ok() {
                return;
            }
        }
        participant.close_after_use();
    }
}

impl Writer<'_> {
    fn queue_deferred(&mut self) {
        for sql in steps::RUN_OWN_DEFERRED.into_iter().filter(|_| !self.vote.was_asked) {
            self.participant.send_prepared(sql, &[], ReplyAction::Swallow);
        }
    }
}

impl Voter<'_> {
    /// Returns the notifications that the shard still held.
    async fn prepare(&mut self, topology: &Topology, settings_interfere: bool, is_wide: bool) -> Result<String> {
        self.writer.queue_deferred();
        let participant = &mut *self.writer.participant;
        let may_be_fit = Parameter::text(if settings_interfere || participant.settings.is_none() { "f" } else { "t" });
        participant.send_prepared(steps::BECOME_PARTICIPANT, &[may_be_fit], ReplyAction::Keep);
        if is_wide {
            let key = wide_commit_lock(self.name.coordinator).map(number);
            participant.send_prepared(steps::TAKE_WIDE_LOCK, &key, ReplyAction::Swallow);
        }
        let name = self.name.to_string();
        participant.query(&format!("PREPARE TRANSACTION {}", quote::literal(&name)), ReplyAction::Keep);
        let answer = participant.answer().await?;
        if answer.rows.first().and_then(|row| row.get(1)?.as_deref()) != Some("t") {
            participant.forget_settings();
        }
        let notices = participant.notice_count();
        await_end(participant, "PREPARE TRANSACTION").await.map_err(explain_refusal)?;
        self.prepared = true;
        if participant.has_notices_beyond(notices) {
            let shard = topology.shard(participant.shard())?;
            if !replicated::prepared_names(shard, &*shard.control().await?).await?.contains(&name) {
                return Err(not_replicated(participant.shard_name()));
            }
        }
        Ok(notifications_in(&answer))
    }

    async fn finish(&mut self, outcome: Decision, router_id: u64, topology: &Topology, logins: &[Login]) {
        let participant = &mut *self.writer.participant;
        if outcome == Decision::Commit {
            queue_own_transaction(participant, steps::MARK_COMMIT, number(router_id));
        }
        participant.query(&outcome.statement(&self.name), ReplyAction::Swallow);
        // If this connection fails, another is tried at once, so that the client still reads its own writes.
        self.finished = participant.settle().await.is_ok();
        if !self.finished
            && let Err(error) = recovery::finish_by_name(topology, logins, &self.name, outcome).await
        {
            tracing::warn!(name = %self.name, ?outcome, %error, "left a prepared transaction to recovery");
        }
    }
}

/// Reads the coordinator's replies to step 1, and returns the notifications that it still held.
async fn await_decision(coordinator: &mut Participant) -> Result<String> {
    let (answer, settled) = (coordinator.answer().await, coordinator.settle().await);
    // An error's context could show the secret.
    answer.and_then(|answer| settled.map(|()| notifications_in(&answer))).map_err(|error| error.without_field(b'W'))
}

fn notifications_in(answer: &Answer) -> String {
    answer.value().unwrap_or_default().to_owned()
}

fn queue_own_transaction(participant: &mut Participant, sql: &'static str, value: Parameter) {
    for (sql, values) in [(steps::BEGIN_OWN, &[][..]), (sql, &[value]), ("COMMIT", &[])] {
        participant.send_prepared(sql, values, ReplyAction::Swallow);
    }
}

fn number(value: impl ToString) -> Parameter {
    Parameter::text(value.to_string())
}

fn silence_limit() -> Parameter {
    number(SILENCE_LIMIT.as_millis())
}

fn not_replicated(shard_name: &str) -> Error {
    Error::new(
        sqlstate::TRANSACTION_ROLLBACK,
        format!("the synchronous standby of {shard_name} may lack the transaction"),
    )
}

/// Postgres does not prepare a transaction that notified, touched a temporary object or a foreign table, exported a
/// snapshot or holds a cursor.
fn explain_refusal(error: Error) -> Error {
    if error.code() != sqlstate::FEATURE_NOT_SUPPORTED {
        return error;
    }
    error
        .with_detail("A transaction that writes several shards is prepared on all but one of them. It was rolled back.")
        .with_hint("Write one key in each such transaction. If a function notified, create it again through the router, with a quoted body.")
}

/// Sends empty queries to the coordinator while `work` runs, so that its idle timeouts do not end the session.
async fn with_heartbeat<T>(coordinator: &mut Participant, work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    loop {
        if let Ok(value) = tokio::time::timeout(SILENCE_LIMIT / 4, &mut work).await {
            return value;
        }
        coordinator.query("", ReplyAction::Swallow);
        // A lost connection fails the coordinator's next step.
        _ = coordinator.flush().await;
    }
}
