//! Moves shards to new databases under load. [`rebalance`] moves rows between shards that stay.
//!
//! One row on the old home shard decides which shards are in service. Until it is written the targets are scratch, so
//! a run that fails or is killed is undone and started afresh. After it, only tidying is left. Old data is never deleted.

mod abandoned;
mod apply;
mod batch;
mod compare;
mod copy;
mod cutover;
mod dump;
mod feed;
mod fence;
mod job;
mod keys;
mod lookup;
mod monitor;
mod pgoutput;
mod plan;
mod preflight;
pub mod rebalance;
mod schemas;
mod sequences;
mod settings;
mod slot;
mod snapshot;
mod source;
mod statement;
mod status;
mod table;
mod target;
mod views;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{select_all, try_join_all};
use tokio::signal::unix::{SignalKind, signal};

pub use self::abandoned::{ending_abandoned_transactions, ending_silent_routers};
use self::feed::Feeds;
use self::job::{Job, ReshardLock};
use self::monitor::{Monitor, Watched};
pub use self::plan::ReshardPlan;
use self::slot::ReplicationSlot;
use self::snapshot::CopySnapshot;
use self::status::ReshardStep;
pub use self::status::{ReshardStatus, progress};
use shardwire_base::error::{Error, Result};
use shardwire_base::fail_point;
use shardwire_base::placement::ShardId;
use shardwire_base::sqlstate;
use shardwire_cluster::config::{DatabaseConfig, ServerConfig, ShardUrl};
use shardwire_cluster::database::{self, Database, Inspection, failover_monitor};
use shardwire_cluster::setup;
use shardwire_cluster::setup::Found;
use shardwire_cluster::store::{self, mismatch};
use shardwire_cluster::topology::Topology;

pub struct ReshardRequest {
    pub to: Vec<ShardUrl>,
    /// `None` moves every shard.
    pub replace: Option<ShardId>,
    pub max_pause: Duration,
    pub max_wal_bytes: u64,
    pub pg_dump: PathBuf,
}

pub struct ReshardOutcome {
    pub topology: Topology,
    pub retired: Vec<ShardUrl>,
}

/// Checks a request and returns its plan, changing nothing. `None` if it has been carried out already.
pub async fn check(
    config: &DatabaseConfig,
    server: &ServerConfig,
    request: &ReshardRequest,
) -> Result<Option<ReshardPlan>> {
    let Inspection { topology, .. } = Database::inspect(config, server).await?;
    if progress(&topology).await?.is_some_and(|status| status.step != ReshardStep::Interrupted) {
        return Err(job::already_running());
    }
    if is_done(&topology, request) {
        return Ok(None);
    }
    let interrupted = Job::read(&topology).await?.filter(|job| !job.is_published(&topology));
    let plan = ReshardPlan::new(&topology, config, server, request).await?;
    if interrupted.as_ref().is_some_and(|job| !job.has_targets_of(&plan)) {
        let hint = "Run that command again, or undo it with \"shardwire reshard --abort\".";
        return Err(mismatch("a reshard to other databases was interrupted", hint));
    }
    preflight::check(&plan, &request.pg_dump, interrupted.as_ref()).await?;
    for shard in preflight::without_two_phase_commit(&plan).await? {
        tracing::warn!("{shard} has max_prepared_transactions = 0, so writes to several shards will be refused");
    }
    Ok(Some(plan))
}

pub async fn run(config: &DatabaseConfig, server: &ServerConfig, request: &ReshardRequest) -> Result<ReshardOutcome> {
    let lock = ReshardLock::take(&database::establish(config, server).await?.0, server).await?;
    lock.wrap_up(config, server, job::Targets::MustBeWiped).await?;
    let before = current(config, server).await?;
    if !is_done(&before, request) {
        lock.check_covers(&before)?;
        let outcome = tokio::select! {
            outcome = attempt(&lock, &before, config, server, request) => outcome,
            () = interruption() => Err(Error::new(sqlstate::QUERY_CANCELED, "interrupted")),
        };
        // Whether a failed run was published can only be read from the shards.
        let tidied = lock.wrap_up(config, server, job::Targets::MustBeWiped).await;
        match (outcome, tidied) {
            (Err(error), Ok(Some(job::JobEnding::Undone) | None)) => {
                eprintln!("The reshard is undone: the old shards are still in service.");
                return Err(error);
            }
            (Err(error), Err(obstacle)) => {
                tracing::warn!("cannot tidy up: {obstacle}");
                return Err(error.with_hint("Run the same command again, or undo it with --abort."));
            }
            (_, tidied) => _ = tidied?,
        }
    }
    let topology = current(config, server).await?;
    let document = &topology.stored.document;
    let former = document.former_members.last().into_iter().flatten().enumerate();
    let home = topology.home()?.url();
    let retired = former.filter(|(_, member)| !document.members.contains(member)).map(|(position, member)| {
        let known = before.shards.get(position).filter(|shard| shard.token() == Some(&member.token));
        known.map_or_else(|| member.url(&home), |shard| Ok(shard.url()))
    });
    Ok(ReshardOutcome { retired: retired.collect::<Result<_>>()?, topology })
}

/// Returns whether there was anything to undo.
pub async fn abort(config: &DatabaseConfig, server: &ServerConfig) -> Result<bool> {
    let Found::Cluster { topology, .. } = setup::resolve(config, server).await? else { return Ok(false) };
    let lock = ReshardLock::take(&topology, server).await?;
    match lock.wrap_up(config, server, job::Targets::MayBeGone).await? {
        Some(job::JobEnding::Completed) => {
            let hint = "To go back, reshard again, to empty databases.";
            Err(mismatch("the cutover has already happened, so the reshard cannot be undone", hint))
        }
        ending => Ok(ending.is_some()),
    }
}

async fn current(config: &DatabaseConfig, server: &ServerConfig) -> Result<Topology> {
    match setup::resolve(config, server).await? {
        Found::Cluster { topology, .. } => Ok(topology),
        Found::Nothing => Err(Error::internal("the shard map has vanished")),
    }
}

/// Whether the last reshard brought in exactly these databases.
fn is_done(topology: &Topology, request: &ReshardRequest) -> bool {
    let document = &topology.stored.document;
    let Some(former) = document.former_members.last() else { return false };
    let new: Vec<_> = document.members.iter().filter(|member| !former.contains(member)).collect();
    let is_at = |(member, url): (&&store::Member, &ShardUrl)| member.url(url).is_ok_and(|at| at.same_database(url));
    new.len() == request.to.len() && new.iter().zip(&request.to).all(is_at)
}

async fn interruption() {
    match (signal(SignalKind::interrupt()), signal(SignalKind::terminate())) {
        (Ok(mut interrupt), Ok(mut terminate)) => tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        },
        _ => std::future::pending().await,
    }
}

async fn attempt(
    lock: &ReshardLock,
    current: &Topology,
    config: &DatabaseConfig,
    server: &ServerConfig,
    request: &ReshardRequest,
) -> Result<()> {
    let mut plan = ReshardPlan::new(current, config, server, request).await?;
    preflight::check(&plan, &request.pg_dump, None).await?;
    let mut job = Job::new(&plan);
    lock.begin(&job, current).await?;
    fail_point::reach("reshard.begun").await;
    // The schema is read again, because schema changes are refused only from here on.
    plan.read_schema().await?;
    job.note_identities(&plan);
    lock.save(&job).await?;

    let plan = Arc::new(plan);
    let monitor = Arc::new(Monitor::new(plan.expected_rows()));
    let watched = Watched { max_wal_bytes: request.max_wal_bytes, ..Watched::of(&plan)? };
    watching(lock, &monitor, watched, transfer(lock, &plan, &monitor, request)).await
}

/// Does the work and reports its progress, unless a shard fails meanwhile.
async fn watching(
    lock: &ReshardLock,
    monitor: &Monitor,
    watched: Watched<'_>,
    work: impl Future<Output = Result<()>>,
) -> Result<()> {
    tokio::select! {
        outcome = work => outcome,
        error = monitor.run(lock, &watched) => Err(error),
        error = failover(&watched) => Err(error),
    }
}

/// Resolves with an error if any shard fails over. The former primary might go on answering this command while the
/// routers use the new one.
async fn failover(watched: &Watched<'_>) -> Error {
    let shards = [&watched.sources[..], &watched.targets].concat();
    let (_, position, _) =
        select_all(shards.iter().map(|shard| Box::pin(failover_monitor::next_failover(shard)))).await;
    shards[position].tag_error(mismatch("a standby was promoted during the reshard", "Run the command again."))
}

async fn transfer(
    lock: &ReshardLock,
    plan: &Arc<ReshardPlan>,
    monitor: &Arc<Monitor>,
    request: &ReshardRequest,
) -> Result<()> {
    let schemas = schemas::Schemas::read(plan).await?;
    let script = dump::schema(&request.pg_dump, plan).await?;
    let deferred = try_join_all(plan.targets().map(|shard| target::prepare(plan, shard, &script))).await?;
    fail_point::reach("reshard.schema").await;
    for source in &plan.sources {
        tokio::select! {
            published = source::publish(source) => published?,
            never = slot::keep_recovering(plan, &source.shard, monitor) => match never {},
        }
    }
    fail_point::reach("reshard.published_tables").await;

    // The slots are made before any transaction opens on a target. On a server that the two share, creating a slot
    // would wait for that transaction for ever.
    let (mut slots, mut snapshots) = (Vec::new(), Vec::new());
    for source in &plan.sources {
        let (slot, snapshot) = ReplicationSlot::create(plan, &source.shard, monitor).await?;
        slots.push(slot.stream().await?);
        snapshots.push(snapshot);
    }
    if plan.has_rival_sources() {
        snapshots = CopySnapshot::of_all_sources(plan, request.max_pause / 2, monitor).await?;
    }
    fail_point::reach("reshard.slots").await;

    monitor.enter(ReshardStep::Copying);
    let copied = copy::all(plan, snapshots, monitor).await?;
    fail_point::reach("reshard.copied").await;
    monitor.enter(ReshardStep::Indexing);
    try_join_all(plan.targets().zip(&deferred).map(|(shard, statements)| target::finish(shard, statements))).await?;
    keys::install::all(plan).await?;
    fail_point::reach("reshard.indexed").await;

    monitor.enter(ReshardStep::CatchingUp);
    let feeds = Feeds::start(plan, slots.into_iter().zip(copied), monitor);
    feeds.catch_up().await?;
    fail_point::reach("reshard.caught_up").await;
    monitor.enter(ReshardStep::Comparing);
    compare::rows(plan, &feeds, monitor).await?;
    keys::claims::compare(plan, &feeds).await?;
    fail_point::reach("reshard.compared").await;

    monitor.enter(ReshardStep::CuttingOver);
    cutover::run(lock, plan, &feeds, &schemas, monitor, request.max_pause).await
}
