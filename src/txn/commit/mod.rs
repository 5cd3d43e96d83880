//! Commits a transaction that may have written several shards, on all of them or on none.
//!
//! This file finds out who really wrote and picks the cheapest way that is atomic. Shards that did not write are left
//! open for the caller to end afterwards, so their locks last until the writes are visible.

pub mod decision;
mod two_phase;

use futures_util::future::try_join_all;

pub use self::decision::SCHEMA;
use self::two_phase::TwoPhase;
use super::link::{Link, Tenure};
use super::settings::{AUTHORIZATION, ROLE};
use super::transaction::Transaction;
use crate::error::{Error, Result};
use crate::placement::ShardId;
use crate::shard::connection::Fate;
use crate::wire::backend::Status;

const CANVASS: &str = "SELECT pg_catalog.pg_current_xact_id_if_assigned() IS NOT NULL, \
    pg_catalog.current_setting('max_prepared_transactions'), pg_catalog.current_setting('synchronous_commit'), \
    CURRENT_USER, SESSION_USER";

/// A client's settings that would stand in the way of `COMMIT PREPARED`, which runs outside the transaction.
const INTERFERING_SETTINGS: [&str; 4] = [ROLE, AUTHORIZATION, "statement_timeout", "synchronous_commit"];

/// What a shard that wrote says of itself.
struct Report {
    allows_prepared: bool,
    /// Whether its commits wait for the disk and for a synchronous standby, as a decision must.
    durable: bool,
    plays_a_role: bool,
}

struct Writer<'a> {
    link: &'a mut Link,
    report: Report,
}

impl Writer<'_> {
    /// The decider alone is never prepared, so it is the writer that is least likely to allow that. The router can only
    /// guess who notified or touched a temporary table; if two did, Postgres says so and nothing is committed.
    fn claim_to_decide(&self) -> impl Ord + use<> {
        let Link { unpreparable, tenure, shard, .. } = *self.link;
        let is_pinned = tenure >= Tenure::Pinned;
        // A statement over several shards marks them all, but temporary tables are on the home shard.
        (!self.report.allows_prepared, unpreparable, is_pinned, is_pinned && shard == ShardId::HOME, shard)
    }
}

pub async fn commit_several(txn: &mut Transaction) -> Result<()> {
    let reports = try_join_all(txn.links_mut().filter(|link| link.may_have_written).map(canvass)).await?;
    txn.stop_cancels().await;

    let (topology, config) = (txn.topology().clone(), txn.database().config());
    let changed_schema = txn.changed_schema();
    let settings_interfere = INTERFERING_SETTINGS.iter().any(|name| txn.settings().get(name).is_some());
    let links = txn.links_mut().filter(|link| link.may_have_written);
    let mut writers: Vec<_> =
        links.zip(reports).filter_map(|(link, report)| Some(Writer { link, report: report? })).collect();

    let claims = writers.iter().map(Writer::claim_to_decide).enumerate();
    let strongest = claims.max_by(|(_, one), (_, other)| one.cmp(other));
    let Some((decider, _)) = strongest.filter(|_| writers.len() > 1) else { return commit_in_turn(writers).await };
    match writers.iter().filter(|writer| !writer.report.allows_prepared).nth(1) {
        None => {
            let decider = writers.remove(decider);
            TwoPhase::new(&topology, &config.logins, decider, writers).run(settings_interfere, changed_schema).await
        }
        Some(_) if changed_schema => commit_in_turn(writers).await,
        Some(writer) => Err(prepared_transactions_are_off(writer.link.shard_name())),
    }
}

/// The error for a `COMMIT` that was sent and never answered.
pub fn unknown_outcome(shard_name: &str, cause: &Error) -> Error {
    Error::new("08007", format!("the outcome of the commit is unknown, because {shard_name} did not answer it"))
        .with_detail(cause.message())
        .with_hint("The transaction takes effect wholly or not at all. Look for its rows before running it again.")
}

/// Runs the deferred checks and triggers, which may write too. Returns nothing if the shard has not written.
async fn canvass(link: &mut Link) -> Result<Option<Report>> {
    if link.status() == Status::Idle {
        link.begin("BEGIN");
    }
    link.query(&format!("SET CONSTRAINTS ALL IMMEDIATE; {CANVASS}"), Fate::Keep);
    link.answer().await?;
    let answer = link.answer().await?;
    link.settle().await?;
    let values: Vec<&str> = answer.rows.iter().flatten().flatten().map(String::as_str).collect();
    let [wrote, max_prepared, synchronous_commit, current_user, session_user] = values[..] else {
        return Err(Error::internal(format!("{} did not say whether it wrote", link.shard_name())));
    };
    Ok((wrote == "t").then(|| Report {
        allows_prepared: max_prepared != "0",
        durable: matches!(synchronous_commit, "on" | "remote_apply"),
        plays_a_role: current_user != session_user,
    }))
}

fn prepared_transactions_are_off(shard_name: &str) -> Error {
    Error::refused(
        format!("cannot commit writes to several shards, because max_prepared_transactions is 0 on {shard_name}"),
        "Set max_prepared_transactions to max_connections on every shard and restart it, \
         or write one key in each transaction.",
    )
    .with_detail("The transaction was rolled back.")
}

/// Plain commits, which are atomic only for one writer. The home shard is last, since its commit announces a schema.
async fn commit_in_turn(writers: Vec<Writer<'_>>) -> Result<()> {
    let mut committed: Vec<ShardId> = Vec::new();
    for Writer { link, .. } in writers.into_iter().rev() {
        match end_with(link, "COMMIT").await {
            Ok(()) => committed.push(link.shard),
            Err(error) if committed.is_empty() => return Err(error),
            Err(error) => return Err(partly_committed(&committed, link, &error)),
        }
    }
    Ok(())
}

fn partly_committed(committed: &[ShardId], failed: &Link, cause: &Error) -> Error {
    let shards: Vec<String> = committed.iter().rev().map(ShardId::to_string).collect();
    let message =
        format!("the schema change is committed on shards {} but failed on {}", shards.join(", "), failed.shard_name());
    tracing::error!(cause = %cause.message(), "{message}");
    Error::new("08007", message).with_detail(cause.message()).with_hint(
        "`shardwire verify` shows what differs. Schema changes are atomic once max_prepared_transactions is above 0.",
    )
}

/// Sends the statement that commits. A lost connection leaves the outcome unknown; any other error is a rollback.
async fn end_with(link: &mut Link, sql: &str) -> Result<()> {
    link.query(sql, Fate::Keep);
    link.settle().await.map_err(|error| match link.loss() {
        Some(cause) => unknown_outcome(link.shard_name(), cause),
        None => error,
    })
}
