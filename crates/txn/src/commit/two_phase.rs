//! Two-phase commit with the decision kept on one of the writers. The order of the steps is what makes it safe.
//!
//! 1. The coordinator inserts the transaction's id, uncommitted. From here recovery can tell that the owner is alive.
//! 2. The others prepare.
//! 3. The coordinator takes its shared lock of the commit barrier and commits. This is the commit point.
//! 4. The others commit, and the coordinator releases that lock.
//!
//! If an administrator cancels the wait for a synchronous standby in step 2 or 3, Postgres warns and reports success.
//! So after any warning there, the next step waits until the standbys are known to have caught up.

use std::pin::pin;

use futures_util::future::join_all;

use super::{Writer, commit_one, end_with, unknown_outcome};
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
use shardwire_cluster::connection::{ReplyAction, Request};
use shardwire_cluster::topology::Topology;
use shardwire_sql::quote;

pub struct TwoPhase<'a> {
    topology: &'a Topology,
    logins: &'a [Login],
    snapshots: &'a SnapshotManager,
    router_id: u64,
    shards: ShardSet,
    id: String,
    coordinator: Writer<'a>,
    others: Vec<Voter<'a>>,
    /// The coordinator was told to commit, but only recovery can find out whether it did.
    is_in_doubt: bool,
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
        coordinator: Writer<'a>,
        others: Vec<Writer<'a>>,
    ) -> Self {
        let shards = others.iter().chain([&coordinator]).map(|writer| writer.participant.shard()).collect();
        let router_id = snapshots.router_id();
        let id = PreparedName::new_id(router_id, &shards);
        let voter = |writer: Writer<'a>| {
            let name = PreparedName::new(topology, coordinator.participant.shard(), writer.participant.shard(), &id);
            Voter { writer, name, prepared: false, finished: false }
        };
        let others = others.into_iter().map(voter).collect();
        Self { topology, logins, snapshots, router_id, shards, id, coordinator, others, is_in_doubt: false }
    }

    pub async fn run(mut self, settings_interfere: bool, changed_schema: bool) -> Result<()> {
        fail_point::reach("commit.checked").await;
        self.insert_decision().await?;
        fail_point::reach("commit.announced").await;

        let is_wide = self.shards.len() > 2;
        let prepares = self.others.iter_mut().map(|other| other.prepare(self.topology, settings_interfere, is_wide));
        let prepares = join_all(prepares);
        if let Err(error) =
            with_heartbeat(self.coordinator.participant, prepares).await.into_iter().collect::<Result<()>>()
        {
            self.finish(Decision::Rollback, |_| true).await;
            return Err(error);
        }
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
        self.release_barrier().await;
        decided
    }

    /// Inserts the transaction's id on the coordinator, uncommitted. The connection keeps the client's role, because
    /// its commit may run the query of a cursor `WITH HOLD`.
    async fn insert_decision(&mut self) -> Result<()> {
        let (overrides, limit) = (overrides(&self.coordinator, "LOCAL"), SILENCE_LIMIT.as_millis());
        let participant = &mut *self.coordinator.participant;
        // A client can have plans and parameters sent to it as notices, and those would reveal the cluster's secret.
        let sql = format!(
            "{overrides} SET LOCAL client_min_messages = error; SET LOCAL lock_timeout = 0; \
             SET LOCAL idle_in_transaction_session_timeout = {limit}"
        );
        participant.query(&sql, ReplyAction::Swallow);
        let parameters = [Parameter::text(self.topology.secret.expose()), Parameter::text(&self.id)];
        participant.send(&Request { parameters: &parameters, ..Request::new("SELECT shardwire.decide($1, $2)") });
        participant.sync();
        participant.settle().await.map_err(|error| error.without_field(b'W'))
    }

    async fn decide(&mut self) -> Result<()> {
        let limit = SILENCE_LIMIT.as_millis();
        let participant = &mut *self.coordinator.participant;
        let sql = format!(
            "SET idle_session_timeout = {limit}; SET LOCAL client_min_messages = warning; \
             SELECT pg_catalog.pg_advisory_lock_shared({BARRIER_LOCK}), shardwire.mark_commit({})",
            self.router_id
        );
        participant.query(&sql, ReplyAction::Swallow);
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

    async fn release_barrier(&mut self) {
        let participant = &mut *self.coordinator.participant;
        if participant.status() == Status::Idle && participant.loss().is_none() {
            let sql =
                format!("SELECT pg_catalog.pg_advisory_unlock_shared({BARRIER_LOCK}); RESET idle_session_timeout");
            participant.query_between_transactions(&sql, ReplyAction::Swallow);
            if participant.settle().await.is_ok() {
                return;
            }
        }
        participant.close_after_use();
    }
}

impl Voter<'_> {
    async fn prepare(&mut self, topology: &Topology, settings_interfere: bool, is_wide: bool) -> Result<()> {
        let vote = &self.writer.vote;
        let outlast_transaction = settings_interfere || vote.has_set_role || !vote.is_durable;
        let scope = if outlast_transaction { "SESSION" } else { "LOCAL" };
        let overrides = overrides(&self.writer, scope);
        let participant = &mut *self.writer.participant;
        if outlast_transaction {
            participant.forget_settings();
        }
        // Only a superuser or the role that prepared a transaction may finish it. So it is prepared as the login role,
        // which recovery can connect as.
        let as_login = format!("SET {scope} SESSION AUTHORIZATION DEFAULT; SET {scope} ROLE NONE; {overrides}");
        let mut sql = format!("{as_login} SET LOCAL client_min_messages = warning");
        if is_wide {
            let key = wide_commit_lock(self.name.coordinator);
            sql += &format!("; SET LOCAL lock_timeout = 0; SELECT pg_catalog.pg_advisory_xact_lock_shared({key})");
        }
        participant.query(&sql, ReplyAction::Swallow);
        let (name, notices) = (self.name.to_string(), participant.notice_count());
        let prepare = format!("PREPARE TRANSACTION {}", quote::literal(&name));
        end_with(participant, &prepare, "PREPARE TRANSACTION").await.map_err(explain_refusal)?;
        self.prepared = true;
        if !participant.has_notices_beyond(notices) {
            return Ok(());
        }
        let shard = topology.shard(participant.shard())?;
        let names = replicated::prepared_names(shard, &*shard.control().await?).await?;
        if names.contains(&name) { Ok(()) } else { Err(not_replicated(participant.shard_name())) }
    }

    async fn finish(&mut self, outcome: Decision, router_id: u64, topology: &Topology, logins: &[Login]) {
        let participant = &mut *self.writer.participant;
        if outcome == Decision::Commit {
            let mark = format!("SET TRANSACTION READ WRITE; SELECT shardwire.mark_commit({router_id})");
            participant.query_between_transactions(&mark, ReplyAction::Swallow);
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

/// Keeps the client's settings from cutting a step short, or from making it less than durable.
fn overrides(writer: &Writer<'_>, scope: &str) -> String {
    format!("SET {scope} statement_timeout = 0; SET {scope} synchronous_commit = {};", writer.vote.durable_level)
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
