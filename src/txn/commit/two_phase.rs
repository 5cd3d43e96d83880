//! Two-phase commit with the decision kept on one of the writers. The order of the steps is what makes it safe.
//!
//! 1. The decider inserts the transaction's id, uncommitted. From here recovery can tell that the owner is alive.
//! 2. The others prepare.
//! 3. The decider passes the gate of consistent reads and commits. This is the commit point.
//! 4. The others commit, and the decider leaves the gate.

use std::pin::pin;

use futures_util::future::join_all;

use super::decision::{Outcome, PreparedName, SILENCE_LIMIT};
use super::{Writer, end_with};
use crate::config::Login;
use crate::error::{Error, REFUSED, Result};
use crate::placement::ShardId;
use crate::shard::connection::{Fate, Request};
use crate::shard::database::Topology;
use crate::sql::quote;
use crate::txn::link::Link;
use crate::txn::snapshot::GATE;
use crate::txn::{fail_point, recovery};
use crate::wire::Parameter;
use crate::wire::backend::Status;

pub struct TwoPhase<'a> {
    topology: &'a Topology,
    logins: &'a [Login],
    id: String,
    decider: Writer<'a>,
    others: Vec<Participant<'a>>,
}

struct Participant<'a> {
    writer: Writer<'a>,
    name: PreparedName,
    prepared: bool,
}

impl<'a> TwoPhase<'a> {
    pub fn new(topology: &'a Topology, logins: &'a [Login], decider: Writer<'a>, others: Vec<Writer<'a>>) -> Self {
        let id = format!("{:032x}", rand::random::<u128>());
        let participant = |writer: Writer<'a>| {
            let name = PreparedName::new(topology, decider.link.shard, writer.link.shard, &id);
            Participant { writer, name, prepared: false }
        };
        let others = others.into_iter().map(participant).collect();
        Self { topology, logins, id, decider, others }
    }

    pub async fn run(mut self, settings_interfere: bool, changed_schema: bool) -> Result<()> {
        fail_point::reach("commit.checked").await;
        self.announce().await?;
        fail_point::reach("commit.announced").await;

        let prepares = join_all(self.others.iter_mut().map(|other| other.prepare(settings_interfere)));
        if let Err(error) = with_heartbeat(self.decider.link, prepares).await.into_iter().collect::<Result<()>>() {
            self.finish(Outcome::Rollback, |_| true).await;
            return Err(error);
        }
        fail_point::reach("commit.prepared").await;

        let decided = self.decide().await;
        match &decided {
            Ok(()) => {
                fail_point::reach("commit.decided").await;
                // The home shard's commit makes other routers read every shard's catalog, so it waits for the rest.
                let is_last = |shard| changed_schema && shard == ShardId::HOME;
                self.finish(Outcome::Commit, |shard| !is_last(shard)).await;
                fail_point::reach("commit.finishing").await;
                self.finish(Outcome::Commit, is_last).await;
                fail_point::reach("commit.finished").await;
            }
            Err(_) if self.decider.link.loss().is_none() => self.finish(Outcome::Rollback, |_| true).await,
            Err(error) => tracing::warn!(id = self.id, %error, "left a commit in doubt to recovery"),
        }
        self.leave_gate().await;
        decided
    }

    /// The decider keeps the client's role: its commit runs the query of a held cursor.
    async fn announce(&mut self) -> Result<()> {
        let (overrides, limit) = (overrides(&self.decider, "LOCAL"), SILENCE_LIMIT.as_millis());
        let link = &mut *self.decider.link;
        // A client can ask for plans and parameters in its notices and errors, and these would hold the secret.
        let sql = format!(
            "{overrides} SET LOCAL client_min_messages = error; SET LOCAL lock_timeout = 0; \
             SET LOCAL idle_in_transaction_session_timeout = {limit}"
        );
        link.query(&sql, Fate::Swallow);
        let parameters = [Parameter::text(self.topology.secret.expose()), Parameter::text(&self.id)];
        link.send(&Request { parameters: &parameters, ..Request::new("SELECT shardwire.decide($1, $2)") });
        link.sync();
        link.settle().await.map_err(|error| error.without_field(b'W'))
    }

    async fn decide(&mut self) -> Result<()> {
        let limit = SILENCE_LIMIT.as_millis();
        let sql =
            format!("SET idle_session_timeout = {limit}; SELECT pg_catalog.pg_advisory_lock_shared({GATE}); COMMIT");
        end_with(self.decider.link, &sql).await
    }

    /// Never fails: what is not finished here is finished by recovery, the same way.
    async fn finish(&mut self, outcome: Outcome, chosen: impl Fn(ShardId) -> bool) {
        let others = self.others.iter_mut().filter(|other| other.prepared && chosen(other.name.shard));
        let finishes = join_all(others.map(|other| other.finish(outcome, self.topology, self.logins)));
        with_heartbeat(self.decider.link, finishes).await;
    }

    async fn leave_gate(&mut self) {
        let link = &mut *self.decider.link;
        if link.status() == Status::Idle && link.loss().is_none() {
            let sql = format!("SELECT pg_catalog.pg_advisory_unlock_shared({GATE}); RESET idle_session_timeout");
            link.query(&sql, Fate::Swallow);
            if link.settle().await.is_ok() {
                return;
            }
        }
        link.spoil();
    }
}

impl Participant<'_> {
    async fn prepare(&mut self, settings_interfere: bool) -> Result<()> {
        let report = &self.writer.report;
        let outlast_transaction = settings_interfere || report.plays_a_role || !report.durable;
        let scope = if outlast_transaction { "SESSION" } else { "LOCAL" };
        let overrides = overrides(&self.writer, scope);
        let link = &mut *self.writer.link;
        if outlast_transaction {
            link.forget_settings();
        }
        // The role that prepares is the one that may finish, so it must be a login that recovery knows.
        let as_login = format!("SET {scope} SESSION AUTHORIZATION DEFAULT; SET {scope} ROLE NONE; {overrides}");
        link.query(&as_login, Fate::Swallow);
        link.query(&format!("PREPARE TRANSACTION {}", quote::literal(&self.name.to_string())), Fate::Keep);
        let answer = link.answer().await;
        // In a failed transaction the tag is ROLLBACK, with no error.
        self.prepared = answer.as_ref().is_ok_and(|answer| answer.tag == "PREPARE TRANSACTION");
        let settled = link.settle().await;
        answer.map_err(explain_refusal)?;
        settled?;
        if self.prepared { Ok(()) } else { Err(Error::new("40000", format!("{} rolled back", link.shard_name()))) }
    }

    async fn finish(&mut self, outcome: Outcome, topology: &Topology, logins: &[Login]) {
        let link = &mut *self.writer.link;
        link.query(&outcome.statement(&self.name), Fate::Swallow);
        // Another connection may do, and then the client still reads its own writes.
        if link.settle().await.is_err()
            && let Err(error) = recovery::finish_by_name(topology, logins, &self.name, outcome).await
        {
            tracing::warn!(name = %self.name, ?outcome, %error, "left a prepared transaction to recovery");
        }
    }
}

/// Keeps the client's settings from cutting a step short, or from making it less than durable.
fn overrides(writer: &Writer<'_>, scope: &str) -> String {
    let timeout = format!("SET {scope} statement_timeout = 0;");
    if writer.report.durable { timeout } else { format!("{timeout} SET {scope} synchronous_commit = on;") }
}

/// Postgres does not prepare a transaction that notified, touched a temporary object or holds a cursor.
fn explain_refusal(error: Error) -> Error {
    if error.code() != REFUSED {
        return error;
    }
    error
        .with_detail("A transaction that writes several shards is prepared on all but one of them. It was rolled back.")
        .with_hint("Write one key in each such transaction, or replace pg_notify() with a NOTIFY statement.")
}

/// Shows the decider that the router is alive for as long as `work` takes.
async fn with_heartbeat<T>(decider: &mut Link, work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    loop {
        if let Ok(value) = tokio::time::timeout(SILENCE_LIMIT / 4, &mut work).await {
            return value;
        }
        decider.query("", Fate::Swallow);
        // A lost connection fails the decider's next step.
        _ = decider.flush().await;
    }
}
