//! Switches the routers to the new shards. The order of the steps is what keeps a write from being lost.
//!
//! Until the new map is published, an attempt can be given up at any point: by this command, which then tries again,
//! or, if it dies, by the routers, which put the old shards back in service.

use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::try_join_all;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::feed::{Feeds, Goal};
use super::job::{ReshardLock, to_json};
use super::monitor::Monitor;
use super::schemas::Schemas;
use super::sequences::Sequences;
use super::views::MaterializedViews;
use super::{ReshardPlan, fence};
use shardwire_base::error::{Error, Result};
use shardwire_base::fail_point;
use shardwire_base::sqlstate;
use shardwire_cluster::database::prepared_topology;
use shardwire_cluster::hold::Hold;
use shardwire_cluster::setup;
use shardwire_cluster::store::{self, AdvisoryLock, CHANNEL};
use shardwire_txn::recovery;

const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(8);
const POLL: Duration = Duration::from_millis(20);
/// A generous time limit for the steps that should not be interrupted, because they would be left half done.
const LAST_RESORT: Duration = Duration::from_secs(5);

enum Attempt {
    /// The new map is in service. Holds how long clients had to wait.
    Published(Duration),
    /// The old shards are still in service. Holds the reason.
    GivenUp(String),
}

/// What the sources looked like before clients were held.
struct Before<'a> {
    schemas: &'a Schemas,
    views: &'a MaterializedViews,
}

pub async fn run(
    lock: &ReshardLock,
    plan: &ReshardPlan,
    feeds: &Feeds,
    schemas: &Schemas,
    monitor: &Monitor,
    max_pause: Duration,
) -> Result<()> {
    let ticket = ask_routers_to_prepare(lock, plan).await?;
    let (mut retry_after, mut views) = (FIRST_RETRY, MaterializedViews::default());
    loop {
        feeds.alongside(routers_are_ready(lock, ticket, monitor)).await?;
        fail_point::reach("reshard.routers_ready").await;
        views.keep_up(plan, feeds).await?;
        let before = Before { schemas, views: &views };
        feeds.alongside(schemas.check_unchanged(plan)).await?;
        match attempt(plan, feeds, &before, max_pause).await? {
            Attempt::Published(pause) => {
                monitor.say(&format!("cut over; routers were held for {} ms", pause.as_millis()));
                return Ok(());
            }
            Attempt::GivenUp(reason) => {
                monitor.say(&format!("{reason}; clients go on, and the cutover is tried again"))
            }
        }
        feeds.alongside(sleep(retry_after).map(Ok)).await?;
        retry_after = LONGEST_RETRY.min(retry_after * 2);
    }
}

/// Returns the ticket by which routers show that they are ready for the new shards.
pub async fn ask_routers_to_prepare(lock: &ReshardLock, plan: &ReshardPlan) -> Result<i32> {
    let request = prepared_topology::TopologyRequest {
        ticket: rand::random_range(1000..i32::MAX),
        document: plan.to.stored.document.clone(),
    };
    lock.session.execute("UPDATE shardwire.reshard SET rehearsal = $1::text::jsonb", &[&to_json(&request)?]).await?;
    lock.session.batch_execute(&format!("NOTIFY {CHANNEL}")).await?;
    Ok(request.ticket)
}

/// Waits until every running router has shown that it reaches the targets.
pub async fn routers_are_ready(lock: &ReshardLock, ticket: i32, monitor: &Monitor) -> Result<()> {
    let sql = format!(
        "SELECT coalesce(host(client_addr), 'an unknown address') FROM (
             SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND classid = {} AND mode = 'ShareLock'
                 AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
             GROUP BY pid HAVING bool_or(objid = {}) AND NOT bool_or(objid = {ticket})
         ) AS late LEFT JOIN pg_stat_activity USING (pid)",
        AdvisoryLock::CLASS,
        AdvisoryLock::Present as i32
    );
    for round in 1u64.. {
        let rows = lock.session.query_typed(&sql, &[]).await?;
        let late = rows.iter().map(|row| row.try_get(0)).collect::<Result<Vec<&str>, _>>()?;
        if late.is_empty() {
            break;
        }
        if round % 1000 == 150 {
            monitor.say(&format!(
                "waiting for the routers at {} to reach the new shards; see their logs",
                late.join(", ")
            ));
        }
        sleep(POLL).await;
    }
    Ok(())
}

async fn attempt(plan: &ReshardPlan, feeds: &Feeds, before: &Before<'_>, max_pause: Duration) -> Result<Attempt> {
    // Everything that can be done before clients have to wait is done first.
    let sequences = feeds.alongside(Sequences::lay_out_targets(plan)).await?;
    let home = plan.from.home()?.session().await?;
    let fences = try_join_all(plan.sources.iter().map(|source| fence::Fence::new(&source.shard, &plan.logins))).await?;
    try_join_all(plan.from.shards.iter().chain(&plan.to.shards).map(|shard| shard.control())).await?;
    feeds.catch_up().await?;

    let started = Instant::now();
    let Some(hold) = Hold::take(home, max_pause / 2).await? else {
        return Ok(Attempt::GivenUp("a transaction stayed open, or a router is slow to answer".into()));
    };
    fail_point::reach("reshard.held").await;
    let late = || format!("the cutover needs more than {max_pause:?} (--max-pause-ms)");
    let obstacle = match timeout_at(started + max_pause, freeze(plan, feeds, &fences, before)).await {
        Ok(Ok(None)) => timeout(LAST_RESORT, sequences.carry(hold.session())).await.unwrap_or(Ok(Some(late()))),
        Ok(outcome) => outcome,
        Err(_) => Ok(Some(late())),
    };
    if obstacle != Ok(None) {
        // Routers would put the sources back in service themselves once released, but only after failing some clients.
        let resume = async {
            try_join_all(fences.iter().map(fence::Fence::lift)).await?;
            setup::repair_sequences(&plan.from).await
        };
        let resumed = timeout(LAST_RESORT, resume)
            .await
            .unwrap_or_else(|_| Err(Error::new(sqlstate::CONNECTION_FAILURE, "a shard does not answer")));
        return obstacle.and_then(|reason| resumed.map(|()| Attempt::GivenUp(reason.unwrap_or_default())));
    }
    fail_point::reach("reshard.sequences").await;
    publish(plan, &hold).await?;
    fail_point::reach("reshard.published").await;
    Ok(Attempt::Published(started.elapsed()))
}

/// Stops all writes to the sources, and applies the last changes to the targets. Returns the reason if the attempt must
/// be given up.
async fn freeze(
    plan: &ReshardPlan,
    feeds: &Feeds,
    fences: &[fence::Fence<'_>],
    before: &Before<'_>,
) -> Result<Option<String>> {
    let cutover = store::random_token();
    try_join_all(fences.iter().map(|fence| fence.retire(&cutover))).await?;
    fail_point::reach("reshard.retired").await;
    if let Some(obstacle) = try_join_all(fences.iter().map(fence::Fence::evict)).await?.into_iter().flatten().next() {
        return Ok(Some(obstacle));
    }
    fail_point::reach("reshard.evicted").await;
    if recovery::settle(&plan.from, &plan.logins).await? > 0
        || try_join_all(fences.iter().map(fence::Fence::has_prepared)).await?.contains(&true)
    {
        return Ok(Some("a prepared transaction is still undecided".into()));
    }
    let applied = feeds.reach(std::iter::repeat(Goal::Durable));
    let (_, (), views_are_behind) =
        tokio::try_join!(applied, before.schemas.check_unchanged(plan), before.views.are_behind(plan))?;
    feeds.conflicts().lock().await.check_resolved()?;
    fail_point::reach("reshard.applied").await;
    Ok(views_are_behind.then(|| "a materialized view was refreshed".into()))
}

/// Stores the new map, which is the commit point. It runs on the session that holds the routers, so it cannot happen
/// once they have been released.
pub async fn publish(plan: &ReshardPlan, hold: &Hold) -> Result<()> {
    let sql = "WITH settled AS (UPDATE shardwire.reshard SET sequences_unsettled = false, rehearsal = NULL)
               UPDATE shardwire.cluster SET state = 'ready', revision = $1, document = $2::text::jsonb
               WHERE state = 'resharding' AND revision = $1::int8 - 1
               RETURNING set_config('synchronous_commit', 'on', true)";
    match hold.session().execute(sql, &[&plan.to.stored.revision, &to_json(&plan.to.stored.document)?]).await? {
        1 => Ok(()),
        _ => Err(Error::internal("the stored map changed during the reshard")),
    }
}
