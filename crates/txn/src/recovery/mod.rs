//! Finishes the commits that a dead router or a crashed shard left prepared, whichever router began them.
//!
//! Nothing is guessed from age: a transaction is rolled back only once its coordinator can no longer commit it.

mod prepared;
pub mod replicated;

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use deadpool_postgres::Object;
use futures_util::future::{join_all, try_join_all};
use tokio_postgres::IsolationLevel;
use tokio_postgres::error::SqlState;

pub use self::prepared::PreparedPart;
use crate::decision::{Decision, PreparedName};
use crate::timeouts::{SILENCE_LIMIT, in_time};
use shardwire_base::error::Result;
use shardwire_base::fail_point;
use shardwire_cluster::config::Login;
use shardwire_cluster::database::Database;
use shardwire_cluster::shard::Shard;
use shardwire_cluster::topology::Topology;

const ROUND_EVERY: Duration = Duration::from_secs(1);
/// Younger prepared transactions are skipped only to save work: the router that began one is nearly always about to
/// finish it.
const OVERDUE_AFTER: Duration = Duration::from_millis(500);
const DECISIONS_AT_ONCE: usize = 20_000;

/// Closes its connection if it is dropped in the middle of a statement, which may wait long for a standby.
struct Busy(Option<Object>);

impl Drop for Busy {
    fn drop(&mut self) {
        drop(self.0.take().map(Object::take));
    }
}

/// Runs for as long as the database is in use. Returns a gauge of the prepared transactions that are in doubt.
pub fn spawn(database: &Arc<Database>) -> Arc<AtomicUsize> {
    let (database, in_doubt) = (Arc::downgrade(database), Arc::<AtomicUsize>::default());
    let gauge = Arc::clone(&in_doubt);
    tokio::spawn(async move {
        while let Some((topology, config)) = database.upgrade().map(|open| (open.topology(), open.config())) {
            if !round(&topology, &config.logins, &in_doubt).await {
                tokio::time::sleep(ROUND_EVERY).await;
            }
        }
    });
    gauge
}

/// Finishes every prepared transaction whose router is gone, and returns how many are still prepared.
pub async fn settle(topology: &Topology, logins: &[Login]) -> Result<usize> {
    let mut left = 0;
    for shard in &topology.shards {
        for prepared in scan(topology, shard).await? {
            left += usize::from(!resolve(topology, logins, &prepared).await?);
        }
    }
    Ok(left)
}

/// Finishes a prepared transaction for a router that knows the outcome, but has lost the connection that prepared it.
pub async fn finish_by_name(
    topology: &Topology,
    logins: &[Login],
    name: &PreparedName,
    outcome: Decision,
) -> Result<()> {
    let shard = topology.shard(name.shard)?;
    in_time(async {
        match scan(topology, shard).await?.iter().find(|found| found.name == *name) {
            Some(prepared) => finish(prepared, outcome, shard, logins).await,
            None => Ok(()),
        }
    })
    .await
}

/// Finishes overdue prepared transactions, and deletes the decisions that none needs any more. Returns whether so many
/// were deleted that the next round should start at once.
async fn round(topology: &Topology, logins: &[Login], in_doubt: &AtomicUsize) -> bool {
    // Decisions are read before the list of prepared transactions. A transaction is prepared before it is decided, so
    // that list includes every unfinished part of these.
    let decisions = join_all(topology.shards.iter().map(|shard| in_time(decisions_on(shard)))).await;
    let counts = join_all(topology.shards.iter().map(|shard| recover(topology, logins, shard))).await;
    in_doubt.store(counts.iter().flatten().sum(), Ordering::Relaxed);
    if decisions.iter().flatten().all(Vec::is_empty) {
        return false;
    }
    // The list must hold for the standbys too. A part that is finished only on the primary would reappear as prepared
    // after a failover, and need its decision.
    let Ok(names) = try_join_all(topology.shards.iter().map(|shard| in_time(names_on(shard)))).await else {
        return false;
    };
    let needed: HashSet<String> =
        names.iter().flatten().filter_map(|name| Some(PreparedName::parse(name)?.id)).collect();

    let forgettings = topology.shards.iter().zip(decisions).map(|(shard, ids)| {
        let mut ids = ids.unwrap_or_default();
        ids.retain(|id| !needed.contains(id.as_str()));
        in_time(forget(shard, ids))
    });
    join_all(forgettings).await.into_iter().flatten().any(|count| count > DECISIONS_AT_ONCE as u64 / 2)
}

/// Returns how many of the shard's prepared transactions were overdue and could not be finished.
async fn recover(topology: &Topology, logins: &[Login], shard: &Shard) -> Result<usize> {
    let found = in_time(scan(topology, shard)).await?;
    let overdue = found.iter().filter(|prepared| prepared.age >= OVERDUE_AFTER);
    let finished = join_all(overdue.map(|prepared| async {
        in_time(resolve(topology, logins, prepared)).await.unwrap_or_else(|error| {
            tracing::warn!(name = %prepared.name, %error, "cannot finish a prepared transaction yet");
            false
        })
    }));
    Ok(finished.await.into_iter().filter(|finished| !finished).count())
}

async fn scan(topology: &Topology, shard: &Shard) -> Result<Vec<PreparedPart>> {
    PreparedPart::scan(&*shard.control().await?, topology, shard.id).await
}

/// Returns whether the transaction is finished.
async fn resolve(topology: &Topology, logins: &[Login], prepared: &PreparedPart) -> Result<bool> {
    let name = &prepared.name;
    fail_point::reach("recovery.found").await;
    let Some(outcome) = ask(topology.shard(name.coordinator)?, &name.id).await? else { return Ok(false) };
    fail_point::reach("recovery.asked").await;
    finish(prepared, outcome, topology.shard(name.shard)?, logins).await?;
    tracing::info!(%name, ?outcome, "recovered a prepared transaction");
    fail_point::reach("recovery.finished").await;
    Ok(true)
}

async fn names_on(shard: &Shard) -> Result<Vec<String>> {
    replicated::prepared_names(shard, &*shard.control().await?).await
}

async fn finish(prepared: &PreparedPart, outcome: Decision, shard: &Shard, logins: &[Login]) -> Result<()> {
    let mut busy = Busy(None);
    let finished = prepared.finish(outcome, busy.0.insert(shard.control().await?), shard, logins).await;
    busy.0 = None;
    finished
}

/// Finds out a transaction's outcome by inserting its id into `shardwire.decisions`, as its router did. A conflict
/// means that it committed, success that it never can, and a lock wait that it is still running (`None`).
async fn ask(coordinator: &Shard, id: &str) -> Result<Option<Decision>> {
    // A former primary has no decision either, but it cannot get this read confirmed by a synchronous standby.
    if replicated::is_decided(coordinator, &*coordinator.control().await?, id).await? {
        return Ok(Some(Decision::Commit));
    }
    let mut control = coordinator.control().await?;
    // Never committed: dropping it rolls it back.
    let trial = control.build_transaction().isolation_level(IsolationLevel::ReadCommitted).start().await?;
    let limit = SILENCE_LIMIT.as_millis();
    let limits = format!("SET LOCAL lock_timeout = 50; SET LOCAL idle_in_transaction_session_timeout = {limit}");
    trial.batch_execute(&limits).await?;
    let inserted = trial.execute("INSERT INTO shardwire.decisions VALUES ($1) ON CONFLICT DO NOTHING", &[&id]).await;
    drop(trial);
    match inserted {
        Ok(0) => Ok(replicated::is_decided(coordinator, &control, id).await?.then_some(Decision::Commit)),
        Ok(_) => Ok(Some(Decision::Rollback)),
        Err(error) if error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

async fn decisions_on(shard: &Shard) -> Result<Vec<String>> {
    let control = shard.control().await?;
    let list = control.prepare_cached(&format!("SELECT id FROM shardwire.decisions LIMIT {DECISIONS_AT_ONCE}")).await?;
    control.query(&list, &[]).await?.iter().map(|row| Ok(row.try_get(0)?)).collect()
}

async fn forget(shard: &Shard, ids: Vec<String>) -> Result<u64> {
    if ids.is_empty() {
        return Ok(0);
    }
    fail_point::reach("recovery.forgetting").await;
    // Other routers delete the same rows at the same time. Losing a deletion is harmless, so it waits for no standby.
    let delete = "DELETE FROM shardwire.decisions WHERE id IN \
        (SELECT id FROM shardwire.decisions WHERE id = ANY ($1) FOR UPDATE SKIP LOCKED) \
        AND (SELECT set_config('synchronous_commit', 'off', true)) IS NOT NULL";
    Ok(shard.control().await?.execute(delete, &[&ids]).await?)
}
