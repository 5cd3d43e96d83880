//! Applies each source's stream of changes, in a task of its own, exactly up to the position that is requested.
//!
//! A caller may stop waiting at any time: the task still finishes the request, and is then ready for the next.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::sync::{Mutex, mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tokio_postgres::SimpleQueryMessage;

use super::ReshardPlan;
use super::apply::Applier;
use super::copy::Copied;
use super::keys::Conflicts;
use super::monitor::Monitor;
use super::pgoutput::{Cell, LogicalMessage, Lsn};
use super::plan::SourceShard;
use super::slot::Changes;
use super::snapshot::VisibleTransactions;
use super::table::MovedTable;
use shardwire_base::error::{Error, Result};
use shardwire_cluster::control::ControlSession;

const REST: Duration = Duration::from_millis(50);
/// The targets count as caught up once a round of applying changes takes less than this.
const CLOSE_ENOUGH: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Goal {
    /// All that has committed by now.
    Present,
    /// Like `Present`, and durable if a target crashes.
    Durable,
    /// All that committed before this position, and nothing else.
    Exactly(Lsn),
}

type Order = (Goal, oneshot::Sender<Result<()>>);

pub struct Feeds {
    orders: Vec<mpsc::Sender<Order>>,
    conflicts: Arc<Mutex<Conflicts>>,
    _tasks: JoinSet<()>,
}

impl Feeds {
    /// `streams` has one entry for each source.
    pub fn start(
        plan: &Arc<ReshardPlan>,
        streams: impl Iterator<Item = (Changes, Copied)>,
        monitor: &Arc<Monitor>,
    ) -> Self {
        let (mut orders, mut tasks) = (Vec::new(), JoinSet::new());
        let (shared, has_rivals) = (Arc::default(), plan.has_rival_sources() || plan.has_claims());
        for (position, (changes, copied)) in streams.enumerate() {
            // Feeds that cannot conflict need not take turns.
            let conflicts = if has_rivals { Arc::clone(&shared) } else { Arc::default() };
            let (plan, monitor) = (Arc::clone(plan), Arc::clone(monitor));
            let (sender, mut queue) = mpsc::channel::<Order>(1);
            orders.push(sender);
            tasks.spawn(async move {
                let source = &plan.sources[position];
                let mut feed = Feed::connect(&plan, source, changes, copied, &conflicts, &monitor).await;
                while let Some((goal, reply)) = queue.recv().await {
                    let outcome = match &mut feed {
                        Ok(feed) => feed.reach(goal).await,
                        Err(error) => Err(error.clone()),
                    };
                    if let Err(error) = &outcome {
                        feed = Err(error.clone());
                    }
                    reply.send(outcome).ok();
                }
            });
        }
        Self { orders, conflicts: shared, _tasks: tasks }
    }

    pub fn conflicts(&self) -> &Mutex<Conflicts> {
        &self.conflicts
    }

    /// Applies changes until each source has reached its goal. `goals` is in the order of the sources.
    pub async fn reach(&self, goals: impl IntoIterator<Item = Goal>) -> Result<()> {
        let gone = || Error::internal("the task that applies changes has ended");
        let order = async |(orders, goal): (&mpsc::Sender<Order>, Goal)| {
            let (reply, outcome) = oneshot::channel();
            orders.send((goal, reply)).await.map_err(|_| gone())?;
            outcome.await.map_err(|_| gone())?
        };
        try_join_all(self.orders.iter().zip(goals).map(order)).await.map(drop)
    }

    pub async fn catch_up(&self) -> Result<()> {
        let mut previous = Duration::MAX;
        loop {
            let started = Instant::now();
            self.reach(std::iter::repeat(Goal::Present)).await?;
            // Rounds to distant servers are never that quick, so it is also enough that they have stopped getting
            // shorter.
            let took = started.elapsed();
            if took < CLOSE_ENOUGH || (previous <= took && took < CLOSE_ENOUGH * 8) {
                return Ok(());
            }
            previous = took;
        }
    }

    /// Keeps up with the sources while the work is done.
    pub async fn alongside<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let follow = async {
            loop {
                sleep(REST).await;
                self.reach(std::iter::repeat(Goal::Present)).await?;
            }
        };
        tokio::select! {
            outcome = work => outcome,
            failed = follow => failed,
        }
    }
}

struct Feed<'a> {
    source: &'a SourceShard,
    session: ControlSession,
    changes: Changes,
    applier: Applier<'a>,
    monitor: &'a Monitor,
    by_name: HashMap<(&'a str, &'a str), &'a MovedTable>,
    /// By OID: the table, and for each of its columns the position in the source's tuples.
    layouts: HashMap<u32, (&'a MovedTable, Vec<usize>)>,
    /// The commit position of the next transaction, whose `Begin` has been read and none of whose changes are applied
    /// yet.
    next_commit: Option<Lsn>,
    included: Option<VisibleTransactions>,
    /// Whether the copy has the changes of the transaction that is being read.
    is_copied: bool,
}

impl<'a> Feed<'a> {
    async fn connect(
        plan: &'a ReshardPlan,
        source: &'a SourceShard,
        changes: Changes,
        Copied { emptied, included }: Copied,
        conflicts: &'a Mutex<Conflicts>,
        monitor: &'a Monitor,
    ) -> Result<Self> {
        let (session, applier) =
            (source.shard.session().await?, Applier::connect(plan, source, emptied, conflicts).await?);
        let by_name =
            source.tables.iter().map(|table| ((&*table.relation.schema, &*table.relation.name), table)).collect();
        Ok(Self {
            source,
            session,
            changes,
            applier,
            monitor,
            by_name,
            layouts: HashMap::new(),
            next_commit: None,
            included,
            is_copied: false,
        })
    }

    async fn reach(&mut self, goal: Goal) -> Result<()> {
        // The marker's own transaction is sure to come, so the stream gets past the goal even on an idle source.
        // Its commit waits for the synchronous standbys, so they have every position that is confirmed below.
        let mark = "SELECT pg_logical_emit_message(true, 'shardwire', '')::text";
        let answers = self.session.commit_replicated(mark).await.map_err(|error| self.source.shard.tag_error(error))?;
        let marker = answers.iter().find_map(|answer| match answer {
            SimpleQueryMessage::Row(row) => row.get(0),
            _ => None,
        });
        let limit = if let Goal::Exactly(position) = goal { position } else { Lsn::parse(marker.unwrap_or_default())? };
        while self.next_commit.is_none_or(|commit| commit < limit) {
            let message = self.changes.next().await.map_err(|error| self.source.shard.tag_error(error))?;
            self.take(LogicalMessage::decode(&message)?).await?;
        }
        if goal == Goal::Durable { self.applier.flush_durably().await } else { self.applier.flush().await.map(drop) }
    }

    async fn take(&mut self, message: LogicalMessage<'_>) -> Result<()> {
        let changed = || super::schemas::changed(&self.source.shard);
        match message {
            LogicalMessage::Begin { commit, xid } => {
                self.next_commit = Some(commit);
                self.is_copied = self.included.as_ref().is_some_and(|included| included.contains(xid));
            }
            LogicalMessage::Change { .. } | LogicalMessage::Truncate { .. } if self.is_copied => {}
            LogicalMessage::Commit { end } => {
                self.applier.end_transaction()?;
                self.changes.confirm(end);
            }
            LogicalMessage::Relation { oid, schema, name, columns } => {
                // The parents of partitions are described too, but never changed.
                let Some(&table) = self.by_name.get(&(schema, name)) else { return Ok(()) };
                let positions = table.columns.iter().map(|ours| columns.iter().position(|name| *name == ours.name));
                self.layouts.insert(oid, (table, positions.collect::<Option<_>>().ok_or_else(changed)?));
            }
            LogicalMessage::Change { oid, old, new } => {
                let (table, positions) = self.layouts.get(&oid).ok_or_else(changed)?;
                let (old, new) = (old.map(|cells| pick(&cells, positions)), new.map(|cells| pick(&cells, positions)));
                self.applier.change(table, old.as_deref(), new.as_deref()).await?;
                self.monitor.applied();
            }
            LogicalMessage::Truncate { oids } => {
                for oid in oids {
                    self.applier.truncate(self.layouts.get(&oid).ok_or_else(changed)?.0).await?;
                }
            }
            LogicalMessage::Other => {}
        }
        Ok(())
    }
}

fn pick<'a>(cells: &[Cell<'a>], positions: &[usize]) -> Vec<Cell<'a>> {
    positions.iter().map(|&position| cells.get(position).copied().unwrap_or(Cell::Null)).collect()
}
