//! `SERIALIZABLE` across shards, by the ticket method of Georgakopoulos, Rusinkiewicz and Sheth (1991).
//!
//! Each shard's history is serializable by itself. If every transaction over several shards also conflicts with every
//! other on each shard that they share, all shards put those transactions in one order. So a writer updates a ticket row
//! on each shard that it used. A reader only reads it, which orders it against the writers and fails none of them.

use futures_util::future::try_join_all;

use crate::participant::Participant;
use crate::participants::Participants;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardSet;
use shardwire_base::sqlstate;
use shardwire_cluster::connection::{Reply, Request};

const HAS_WRITTEN: &str = "SELECT WHERE pg_catalog.pg_current_xact_id_if_assigned() IS NOT NULL";
const HAS_READ: &str =
    "SELECT FROM pg_catalog.pg_locks WHERE pid = pg_catalog.pg_backend_pid() AND mode = 'SIReadLock' LIMIT 1";

pub(crate) async fn use_tickets(participants: &mut Participants, used: &ShardSet) -> Result<()> {
    let mut known = Vec::new();
    for one in participants.iter_mut() {
        // A statement that any shard can answer may have read a reference table there.
        if one.may_have_written || used.contains(one.shard()) || !one.is_unused() && holds(one, HAS_READ).await? {
            known.push(one);
        }
    }
    let mut used = known;
    if used.len() < 2 {
        return Ok(());
    }
    let writers = used.iter_mut().filter(|one| one.may_have_written).map(|one| holds(one, HAS_WRITTEN));
    if !try_join_all(writers).await?.contains(&true) {
        return run_on(&mut used, "SELECT shardwire.read_ticket()").await;
    }
    used.iter_mut().for_each(|one| one.may_have_written = true);
    // Writers queue on their first shard, so that they seldom each get some of the tickets.
    let (first, others) = used.split_at_mut(1);
    for shards in [first, others] {
        run_on(shards, "SELECT shardwire.take_ticket()").await?;
    }
    Ok(())
}

async fn holds(participant: &mut Participant, condition: &str) -> Result<bool> {
    participant.send(&Request::new(condition));
    Ok(participant.replies().await?.iter().any(|reply| matches!(reply, Reply::Row(_))))
}

async fn run_on(participants: &mut [&mut Participant], sql: &str) -> Result<()> {
    participants.iter_mut().for_each(|one| one.run(sql));
    try_join_all(participants.iter_mut().map(|one| one.settle())).await.map(drop).map_err(explain)
}

fn explain(error: Error) -> Error {
    match &*error.code() {
        sqlstate::T_R_SERIALIZATION_FAILURE | sqlstate::LOCK_NOT_AVAILABLE | sqlstate::T_R_DEADLOCK_DETECTED => {
            let message = "could not serialize access due to read/write dependencies among transactions";
            Error::new(sqlstate::T_R_SERIALIZATION_FAILURE, message)
                .with_detail("Another serializable transaction over several shards ran at the same time.")
                .with_hint("The transaction might succeed if retried.")
        }
        sqlstate::READ_ONLY_SQL_TRANSACTION => Error::refused(
            "a serializable transaction over several shards cannot turn READ ONLY after it has written",
            "Leave out SET TRANSACTION READ ONLY, or put it inside a savepoint.",
        ),
        _ => error,
    }
}
