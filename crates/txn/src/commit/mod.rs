//! Commits a transaction that may have written several shards, on all of them or on none.
//!
//! This file picks the cheapest way that is atomic. A shard whose commit can neither fail nor change anything is left
//! open for the caller to end afterwards, so that its locks last until the writes are visible.

mod steps;
mod tickets;
mod two_phase;
mod vote;

use futures_util::future::try_join_all;

pub(crate) use self::tickets::use_tickets;
use self::two_phase::{Interference, TwoPhase};
use self::vote::Vote;
use super::client_state::ClientState;
use super::cluster_view::ClusterView;
use super::participant::Participant;
use super::participants::Participants;
use super::settings::{AUTHORIZATION, ROLE, SettingsSync};
use super::snapshot::{Isolation, SnapshotManager};
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_base::wire::backend::Status;
use shardwire_cluster::connection::{Reply, ReplyAction};
use shardwire_cluster::pool::Lane;
use shardwire_sql::quote;

/// A client's settings that would stand in the way of `COMMIT PREPARED`, which runs outside the transaction.
const INTERFERING_SETTINGS: [&str; 4] = [ROLE, AUTHORIZATION, "statement_timeout", "synchronous_commit"];

struct Writer<'a> {
    participant: &'a mut Participant,
    vote: Vote,
}

/// Whether this shard's commit may change something, or fail.
pub(crate) fn has_vote(participant: &Participant) -> bool {
    participant.may_have_written || participant.unpreparable
}

/// `None` unless all are known. A statement that changed settings may have turned the transaction read-only.
fn presume_votes(participants: &Participants, generation: u64) -> Option<Vec<Vote>> {
    let voters = participants.iter().filter(|participant| has_vote(participant));
    let has_kept_settings = participants.iter().all(|participant| participant.settings.is_some());
    has_kept_settings.then(|| voters.map(|voter| Vote::presume(voter, generation)).collect())?
}

async fn collect_votes(participants: &mut Participants, generation: Option<u64>) -> Result<Vec<Vote>> {
    let voters = participants.iter_mut().filter(|participant| has_vote(participant));
    try_join_all(voters.map(|voter| Vote::collect(voter, generation))).await
}

/// Returns the statements that send the notifications which the shards held.
pub(crate) async fn commit_several(
    participants: &mut Participants,
    cluster: &ClusterView,
    client: &ClientState,
    snapshots: &SnapshotManager,
    must_vote: bool,
) -> Result<Vec<String>> {
    let generation = (!client.changed_schema()).then(|| cluster.catalog().generation);
    let mut votes = match generation.filter(|_| !must_vote).and_then(|it| presume_votes(participants, it)) {
        Some(votes) => votes,
        None => collect_votes(participants, generation).await?,
    };
    let held: Vec<_> = votes.iter_mut().map(|vote| std::mem::take(&mut vote.notifications)).collect();
    participants.stop_cancels().await;

    let (mut writers, mut readers): (Vec<_>, Vec<_>) = votes.into_iter().partition(|vote| vote.wrote);
    // A shard that only read can still fail to commit, if it declared a cursor `WITH HOLD`. One such shard becomes the
    // coordinator if all writers can be prepared. The others commit before the writers do.
    readers.retain(|vote| vote.close_cursors.is_some());
    if !writers.is_empty()
        && writers.iter().all(Vote::can_prepare)
        && readers.first().is_some_and(|reader| !reader.is_read_only)
    {
        writers.push(readers.remove(0));
    }
    let outcome = async {
        for reader in &readers {
            end_with(participants.get(reader.shard)?, "COMMIT", "COMMIT").await?;
        }
        commit_writers(participants, cluster, client, snapshots, writers).await
    };
    let outcome = outcome.await;
    if outcome.is_err() {
        close_committed_cursors(participants, &readers).await;
    }
    Ok(held.iter().chain(&outcome?).filter(|json| !json.is_empty()).map(|json| notify_all(json)).collect())
}

fn notify_all(json: &str) -> String {
    format!(
        "SELECT pg_catalog.count(pg_catalog.pg_notify(held ->> 0, held ->> 1)) FROM pg_catalog.json_array_elements({}) held",
        quote::literal(json)
    )
}

/// Returns the notifications of the shards that were not asked for a vote.
async fn commit_writers(
    participants: &mut Participants,
    cluster: &ClusterView,
    client: &ClientState,
    snapshots: &SnapshotManager,
    mut votes: Vec<Vote>,
) -> Result<Vec<String>> {
    votes.sort_by_key(Vote::rank_as_coordinator);
    let Some(deciding) = votes.pop() else { return Ok(Vec::new()) };
    if votes.is_empty() {
        return commit_one(participants.get(deciding.shard)?).await.map(|()| Vec::new());
    }
    // A transaction that has turned read-only cannot store the decision, so another connection to its shard does.
    if deciding.is_read_only {
        votes.push(deciding.clone());
    }
    if let Some(vote) = votes.iter().find(|vote| !vote.allows_prepared) {
        return Err(prepared_transactions_are_off(participants.get(vote.shard)?.shard_name()));
    }
    let mut spare = None;
    if deciding.is_read_only {
        let taken =
            participants.take(cluster, client, deciding.shard.into(), Lane::Spare, SettingsSync::Current).await?;
        spare.insert(taken).begin(steps::BEGIN_OWN);
    }

    let settings = client.settings();
    let interference = Interference {
        with_finish: INTERFERING_SETTINGS.iter().any(|name| settings.get(name).is_some()),
        with_release: settings.timeouts.statement.is_some() || settings.isolation == Isolation::Serializable,
    };
    let owner_key = participants.owner_key(deciding.shard).filter(|_| spare.is_none());
    let (mut coordinator, mut others) = (spare.as_mut(), Vec::new());
    for participant in participants.iter_mut() {
        match votes.iter().position(|vote| vote.shard == participant.shard()) {
            Some(at) => others.push(Writer { participant, vote: votes.swap_remove(at) }),
            None if participant.shard() == deciding.shard => coordinator = Some(participant),
            None => {}
        }
    }
    let participant = coordinator.ok_or_else(|| Error::internal("the coordinator has left the transaction"))?;
    let coordinator = Writer { participant, vote: deciding };
    let config = cluster.database().config();
    let two_phase = TwoPhase::new(cluster.topology(), &config.logins, snapshots, owner_key, coordinator, others);
    two_phase.run(interference, client.changed_schema()).await
}

/// Closes the held cursors of readers that committed before the transaction failed. In Postgres, a failed transaction
/// leaves no cursor behind.
async fn close_committed_cursors(participants: &mut Participants, readers: &[Vote]) {
    for reader in readers {
        if let (Ok(participant), Some(sql)) = (participants.get(reader.shard), &reader.close_cursors)
            && participant.is_idle()
        {
            participant.query(sql, ReplyAction::Swallow);
            // Where the commit itself failed, the cursors are gone already.
            _ = participant.settle().await;
        }
    }
}

/// Commits what is open on one shard. A lost connection leaves the outcome unknown; any other error is a rollback.
pub(crate) async fn commit_one(participant: &mut Participant) -> Result<()> {
    let outcome = if participant.status() == Status::Idle {
        participant.send_commit();
        participant.settle().await
    } else {
        end_with(participant, "COMMIT", "COMMIT").await
    };
    outcome.map_err(|error| match participant.loss() {
        Some(cause) => unknown_outcome(participant.shard_name(), cause),
        None => error,
    })
}

/// Sends a statement that ends a transaction, and takes the outcome from its command tag alone. After the tag, Postgres
/// may still report a cancel that came too late, or close the connection.
async fn end_with(participant: &mut Participant, sql: &str, tag: &str) -> Result<()> {
    participant.query(sql, ReplyAction::Keep);
    await_end(participant, tag).await
}

async fn await_end(participant: &mut Participant, tag: &str) -> Result<()> {
    let outcome = loop {
        match participant.reply().await {
            Ok(Reply::Complete(given)) if given == tag => break Ok(()),
            // Postgres answers with this tag, and no error, if the transaction had already failed.
            Ok(Reply::Complete(given)) if given == "ROLLBACK" => {
                break Err(Error::new(
                    sqlstate::TRANSACTION_ROLLBACK,
                    format!("{} rolled back", participant.shard_name()),
                ));
            }
            Ok(_) => {}
            Err(error) => break Err(error),
        }
    };
    _ = participant.settle().await;
    outcome
}

/// The error for a `COMMIT` that was sent and never answered.
pub fn unknown_outcome(shard_name: &str, cause: &Error) -> Error {
    Error::new(
        sqlstate::TRANSACTION_RESOLUTION_UNKNOWN,
        format!("the outcome of the commit is unknown, because {shard_name} did not confirm it"),
    )
    .with_detail(cause.message())
    .with_hint("The transaction takes effect wholly or not at all. Look for its rows before running it again.")
}

fn prepared_transactions_are_off(shard_name: &str) -> Error {
    Error::refused(
        format!("cannot commit writes to several shards, because max_prepared_transactions is 0 on {shard_name}"),
        "Set max_prepared_transactions to max_connections on every shard and restart it.",
    )
    .with_detail("The transaction was rolled back. A schema change writes every shard.")
}
