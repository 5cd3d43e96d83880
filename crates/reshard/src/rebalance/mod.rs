//! Moves partitions, or one key, between shards that stay in service.
//!
//! A run has up to three jobs: new shards join, rows move, and a drained shard leaves. The stored map is right after
//! every step. So a run that was killed needs no record of its progress: the next one plans what is left.

mod balance;
mod members;
mod mover;
mod places;
mod plan;
mod routers;
mod sessions;
mod sizes;
mod table;

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use futures_util::future::join_all;

use self::mover::Mover;
pub use self::plan::RebalancePlan;
use self::sessions::Sessions;
use self::table::ShardedTable;
use crate::job::{self, Job, ReshardLock, Targets};
use crate::monitor::{Monitor, Watched};
use crate::status::ReshardStep;
use crate::{ReshardOutcome, ReshardPlan, current, preflight, progress, target};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{Layout, ShardId, ShardSet};
use shardwire_base::sqlstate;
use shardwire_cluster::config::{DatabaseConfig, ServerConfig, ShardUrl};
use shardwire_cluster::database::{ConfigMatch, Database, Inspection};
use shardwire_cluster::shard::Shard;
use shardwire_cluster::store::{ShardState, Stored, mismatch};
use shardwire_cluster::topology::Topology;
use shardwire_cluster::{load_catalog, setup};
use shardwire_txn::recovery;

pub enum Goal {
    /// These shards get their share of the partitions. They may be empty databases.
    Add(Vec<ShardUrl>),
    Drain(ShardId),
    /// The shards that own partitions get about the same size.
    Even,
    Move {
        colo: String,
        key: String,
        to: Destination,
    },
}

pub enum Destination {
    Position(ShardId),
    /// A shard, or an empty database.
    Url(Box<ShardUrl>),
}

/// One run of the command.
pub struct Rebalance<'a> {
    pub config: &'a DatabaseConfig,
    pub server: &'a ServerConfig,
    pub pg_dump: &'a Path,
}

impl Rebalance<'_> {
    /// Checks a goal and returns its plan, changing nothing.
    pub async fn check(&self, goal: &Goal) -> Result<RebalancePlan> {
        let Inspection { topology, catalog, standing } = Database::inspect(self.config, self.server).await?;
        if matches!(standing, ConfigMatch::NeverStarted | ConfigMatch::NewRules) {
            return Err(mismatch("no router has started with this config's rules yet", "Start or reload one first."));
        } else if progress(&topology).await?.is_some_and(|status| status.step != ReshardStep::Interrupted) {
            return Err(job::already_running());
        }
        let interrupted = Job::read(&topology).await?;
        if interrupted.as_ref().is_some_and(|job| job.is_reshard() && !job.is_published(&topology)) {
            let hint = "Run that command again, or undo it with \"shardwire reshard --abort\".";
            return Err(mismatch("a reshard was interrupted", hint));
        }
        // By now another shard may have the position that was given.
        let is_removed = |shard: &ShardId| interrupted.as_ref().is_some_and(|job| job.has_removed(*shard, &topology));
        let nothing = Goal::Add(Vec::new());
        let goal = if matches!(goal, Goal::Drain(shard) if is_removed(shard)) { &nothing } else { goal };
        let plan = RebalancePlan::new(&topology, &catalog, (self.config, self.server), goal).await?;
        if let Some(addition) = &plan.addition {
            preflight::check(addition, self.pg_dump, interrupted.as_ref()).await?;
        }
        setup::refuse_older_routers(&topology.home()?.session().await?).await?;
        Ok(plan)
    }

    /// Carries out a plan of [`Self::check`], after tidying up behind an interrupted run.
    pub async fn run(&self, mut plan: RebalancePlan) -> Result<ReshardOutcome> {
        let lock = ReshardLock::take(&self.current().await?, self.server).await?;
        self.wrap_up(&lock).await?;
        let before = self.current().await?;
        lock.check_covers(&before)?;
        if plan.members != before.stored.document.members || plan.settled != settled_layouts(&before) {
            return Err(mismatch("the shard map changed just now", "Run the command again."));
        }
        let outcome = tokio::select! {
            outcome = self.carry_out(&lock, &mut plan) => outcome,
            () = crate::interruption() => Err(Error::new(sqlstate::QUERY_CANCELED, "interrupted")),
        };
        let Err(error) = outcome else {
            let topology = self.current().await?;
            let gone = before.shards.iter().filter(|old| topology.shards.iter().all(|new| new.token() != old.token()));
            return Ok(ReshardOutcome { retired: gone.map(|shard| shard.url()).collect(), topology });
        };
        match self.take_back(&lock, &plan).await {
            Ok(true) => eprintln!("No row has moved, and the cluster is as it was."),
            Ok(false) => {
                eprintln!("The rows that have moved stay on their new shards. Run the command again to go on.")
            }
            Err(obstacle) => {
                tracing::warn!("cannot tidy up: {obstacle}");
                eprintln!("Every row is where the map says. Run the command again to go on, or with --abort to stop.");
            }
        }
        Err(error)
    }

    async fn current(&self) -> Result<Topology> {
        current(self.config, self.server).await
    }

    async fn wrap_up(&self, lock: &ReshardLock) -> Result<()> {
        lock.wrap_up(self.config, self.server, Targets::MustBeWiped).await.map(drop)
    }

    async fn carry_out(&self, lock: &ReshardLock, plan: &mut RebalancePlan) -> Result<()> {
        if let Some(addition) = &mut plan.addition {
            let urls: Vec<_> = addition.targets().map(Shard::url).collect();
            *addition =
                ReshardPlan::adding(&self.current().await?, &plan.catalog, self.config, self.server, &urls).await?;
            members::add(lock, addition, self.pg_dump).await?;
            self.wrap_up(lock).await?;
        }
        if !plan.transfers.is_empty() {
            move_rows(lock, &self.current().await?, plan).await?;
            self.wrap_up(lock).await?;
        }
        if let Some((shard, None)) = plan.drained {
            self.remove(lock, plan, shard).await?;
        }
        Ok(())
    }

    async fn remove(&self, lock: &ReshardLock, plan: &RebalancePlan, shard: ShardId) -> Result<()> {
        let topology = self.current().await?;
        if topology.map.layouts().iter().any(|layout| layout.shards().contains(shard)) {
            return Err(mismatch("the sharding rules changed just now", "Run the command again."));
        }
        let mut removal = ReshardPlan::removing(&topology, &plan.catalog, self.config, self.server, shard).await?;
        let removed = members::remove(lock, &mut removal).await;
        removed.and(self.wrap_up(lock).await)
    }

    /// Tidies up after an error. If no row has moved yet, it also removes the new shards again, and returns true.
    async fn take_back(&self, lock: &ReshardLock, plan: &RebalancePlan) -> Result<bool> {
        self.wrap_up(lock).await?;
        let topology = self.current().await?;
        let members = &topology.stored.document.members;
        if settled_layouts(&topology) != plan.settled || members.len() < plan.members.len() {
            return Ok(false);
        }
        if let Some(addition) = plan.addition.as_ref().filter(|_| members.len() > plan.members.len()) {
            for shard in addition.targets().collect::<Vec<_>>().into_iter().rev() {
                self.remove(lock, plan, shard.id).await?;
                target::wipe(shard, &Job::new(addition)).await.map_err(|error| shard.tag_error(error))?;
            }
        }
        Ok(true)
    }
}

/// The layouts without the keys that an interrupted run has set apart in vain.
fn settled_layouts(topology: &Topology) -> Vec<Layout> {
    let mut layouts = topology.map.layouts().to_vec();
    layouts.iter_mut().for_each(Layout::rejoin_keys);
    layouts
}

async fn move_rows(lock: &ReshardLock, topology: &Topology, plan: &RebalancePlan) -> Result<()> {
    lock.begin(&Job::default(), topology).await?;
    for shard in &topology.shards {
        shard.migrate().await?;
    }
    let tables = ShardedTable::list(topology, &load_catalog::load(topology, Some(&plan.catalog)).await?).await?;
    let mut stored = Stored { state: ShardState::Resharding, ..topology.stored.clone() };
    (stored.document.colos, stored.document.is_rebalanced) = (plan.layouts.clone(), true);

    let targets: ShardSet = plan.transfers.iter().map(|transfer| transfer.to).collect();
    let mut involved: ShardSet =
        plan.transfers.iter().map(|it| it.from).chain(targets.iter()).chain([ShardId::HOME]).collect();
    if tables.iter().flatten().any(|table| table.has_claims) {
        involved.extend(ShardSet::all(topology.map.claim_shards).iter());
    }
    let monitor = &Monitor::new(plan.transfers.iter().map(|transfer| transfer.size.rows as u64).sum());
    monitor.set_step(ReshardStep::Moving);
    let work = async {
        let mut mover = Mover::new(topology, stored, Sessions::open(topology, &involved).await?, monitor);
        for transfers in plan.transfers.chunk_by(|a, b| (a.colo, a.from) == (b.colo, b.from)) {
            let of_colo = transfers.first().and_then(|transfer| tables.get(usize::from(transfer.colo.0)));
            mover.run(transfers, of_colo.map_or(&[], Vec::as_slice)).await?;
        }
        monitor.enter(ReshardStep::Analyzing);
        monitor.say(&format!("their users were held for {} ms at most", mover.longest_hold.as_millis()));
        drop(mover);
        // Until autovacuum came by, plans would take a new shard's tables for empty.
        for (colo, shard) in plan.transfers.iter().map(|it| (it.colo, it.to)).collect::<BTreeSet<_>>() {
            let session = target::writer(topology.shard(shard)?).await?;
            for table in tables.get(usize::from(colo.0)).into_iter().flatten() {
                session.batch_execute(&format!("ANALYZE (SKIP_LOCKED) {}", table.sql)).await?;
            }
        }
        Ok(())
    };
    let among =
        |set: &ShardSet| topology.shards.iter().map(|shard| &**shard).filter(|shard| set.contains(shard.id)).collect();
    let watched = Watched {
        home: topology.home()?,
        sources: among(&involved),
        targets: among(&targets),
        max_wal_bytes: u64::MAX,
    };
    crate::watching(lock, monitor, watched, work).await
}

/// Ends a job that moved rows, however far it got. The last batch is on its target or on its source by then.
pub(crate) async fn tidy(topology: &Topology) -> Result<()> {
    let mut stored = topology.stored.clone();
    recovery::settle(topology, &[]).await.ok();
    if let Some(commit) = stored.document.batch.take().and_then(|batch| batch.commit) {
        while !commit.is_finished(topology).await? {
            tokio::time::sleep(Duration::from_millis(20)).await;
            recovery::settle(topology, &[]).await.ok();
        }
    }
    stored.document.colos = settled_layouts(topology);
    if stored.document != topology.stored.document {
        stored.revision += 1;
        stored.write(&*topology.home()?.session().await?).await?;
    }
    let stop =
        async |shard: &Shard| places::stop_noting(&shard.session().await?).await.map_err(|it| shard.tag_error(it));
    join_all(topology.shards.iter().map(|shard| stop(shard))).await.into_iter().collect()
}
