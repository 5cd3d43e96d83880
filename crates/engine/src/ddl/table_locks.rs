//! Runs a statement that locks its tables on every shard, without deadlocks that one Postgres would not have.
//!
//! A transaction locks a table shard by shard, in any order. So this statement never waits long on one shard while it
//! holds the table on another: it tries all at once, and backs out if one would wait. Under steady traffic some
//! transaction is always halfway, so the routers then hold new ones back for a moment. If that is not enough, a long
//! transaction is in the way, and the statement waits for it on that one shard, as it would on one Postgres.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::try_join_all;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep, timeout_at};

use super::{DdlOutcome, all_shards, explain_difference, texts_by_shard, value};
use crate::Execution;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::sqlstate;
use shardwire_cluster::connection::{ReplyAction, Request};
use shardwire_cluster::hold::Hold;
use shardwire_planner::ddl::Text;
use shardwire_sql::quote;

/// How long an attempt waits for a lock, in milliseconds. The deadlock detector ignores so short a wait.
const PATIENCE_MS: u64 = 40;
/// How long the routers hold new transactions back.
const PAUSE: Duration = Duration::from_millis(300);
/// How long the other shards get to report a conflict too, and how long blocked transactions get to move on.
const GRACE: Duration = Duration::from_millis(10);

struct Locking<'e, 'x> {
    execution: &'e mut Execution<'x>,
    texts: Vec<String>,
    /// The client's own `lock_timeout`.
    lock_timeout: String,
    /// The home shard's, once it has one.
    outcome: DdlOutcome,
}

/// The first shard on which the statement would have to wait, and its error.
type Conflict = (ShardId, Error);

/// The client gets the home shard's result and notices. All shards must have joined.
pub async fn on_all(execution: &mut Execution<'_>, text: &Text) -> Result<DdlOutcome> {
    let (all, texts) = (all_shards(execution.txn), texts_by_shard(execution.txn, text).await?);
    execution.txn.participants_mut().for_each(|participant| participant.run("SAVEPOINT shardwire_locks"));
    // Unlike a query, these commands leave a transaction that starts with `LOCK` without a snapshot.
    let lock_timeout = value(execution.txn, ShardId::HOME, "SHOW lock_timeout", &[]).await?;
    let mut locking = Locking { execution, texts, lock_timeout, outcome: DdlOutcome::default() };
    let mut conflict = locking.attempt(&all).await?;
    while let Some(first) = conflict {
        locking.undo().await?;
        let Some((shard, _)) = locking.attempt_in_pause(&all, first).await? else { break };
        if let Some((_, error)) = locking.run(&ShardSet::one(shard), None).await? {
            return Err(error);
        }
        conflict = locking.attempt(&all.iter().filter(|&other| other != shard).collect()).await?;
    }
    let restore = format!("SET LOCAL lock_timeout = {}", quote::literal(&locking.lock_timeout));
    for participant in locking.execution.txn.participants_mut() {
        participant.run(&restore);
        participant.run("RELEASE shardwire_locks");
    }
    Ok(locking.outcome)
}

impl Locking<'_, '_> {
    async fn attempt(&mut self, shards: &ShardSet) -> Result<Option<Conflict>> {
        self.run(shards, Some(PATIENCE_MS)).await
    }

    /// Leaves nothing locked if it returns a conflict.
    async fn attempt_in_pause(&mut self, all: &ShardSet, mut conflict: Conflict) -> Result<Option<Conflict>> {
        let (topology, end) = (self.execution.txn.topology().clone(), Instant::now() + PAUSE);
        // If this fails, somebody else is holding the routers already.
        let pause = Hold::pause(topology.home()?).await.ok();
        // The statement may go on for long after it has its locks.
        let timer = tokio::spawn(async move {
            sleep(PAUSE).await;
            drop(pause);
        });
        let outcome = async {
            while Instant::now() < end {
                sleep(GRACE).await;
                let Some(next) = self.attempt(all).await? else { return Ok(None) };
                conflict = next;
                self.undo().await?;
            }
            Ok(Some(conflict))
        };
        let outcome = outcome.await;
        timer.abort();
        outcome
    }

    async fn run(&mut self, shards: &ShardSet, patience_ms: Option<u64>) -> Result<Option<Conflict>> {
        let Execution { txn, parameter_types: types, parameters, result_formats, .. } = &mut *self.execution;
        txn.cancel_handle().check()?;
        let mut running = FuturesUnordered::new();
        for (participant, sql) in
            txn.participants_mut().zip(&self.texts).filter(|(one, _)| shards.contains(one.shard()))
        {
            patience_ms.iter().for_each(|limit| participant.run(&format!("SET LOCAL lock_timeout = {limit}")));
            participant.send(&Request { sql, types, parameters, result_formats });
            running.push(async move {
                let replies = participant.replies().await;
                if participant.shard() != ShardId::HOME {
                    participant.take_notices();
                }
                (participant.shard(), replies)
            });
        }
        let (mut errors, mut deadline) = (Vec::<Conflict>::new(), None);
        while let Some((shard, replies)) = match deadline {
            Some(deadline) => timeout_at(deadline, running.next()).await.unwrap_or_default(),
            None => running.next().await,
        } {
            match replies {
                Ok(replies) if shard == ShardId::HOME => self.outcome = DdlOutcome::of(replies),
                Ok(_) => {}
                Err(error) if is_conflict(&error) => {
                    deadline.get_or_insert(Instant::now() + GRACE);
                    errors.push((shard, error));
                }
                Err(error) if shard == ShardId::HOME => return Err(error),
                Err(error) => errors.push((shard, explain_difference(error, shard))),
            }
        }
        // A failure counts only once the home shard has had its say.
        errors.sort_by_key(|(shard, error)| (!is_conflict(error), *shard));
        match errors.into_iter().next() {
            Some((_, error)) if !is_conflict(&error) => Err(error),
            conflict => Ok(conflict),
        }
    }

    async fn undo(&mut self) -> Result<()> {
        let undoing = self.execution.txn.participants_mut().map(async |participant| {
            participant.interrupt().await;
            participant.take_notices();
            participant.query("ROLLBACK TO shardwire_locks", ReplyAction::Swallow);
            participant.settle().await
        });
        try_join_all(undoing.collect::<Vec<_>>()).await.map(drop)
    }
}

fn is_conflict(error: &Error) -> bool {
    error.code() == sqlstate::LOCK_NOT_AVAILABLE
}
