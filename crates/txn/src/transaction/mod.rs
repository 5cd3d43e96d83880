//! A client's transaction over any number of shards.
//!
//! The router, not a shard, knows the transaction's status. A connection joins when a statement first needs its shard,
//! and then replays the client's settings, `BEGIN` and savepoints.
//!
//! The state is split into the fields of [`Transaction`], with one job each. The files of this folder hold the steps
//! that need several of them.

mod control;
mod ending;
mod joining;
mod lock_holder;
mod look_ups;
mod moves;
mod pinned_state;
mod private_catalog;
mod routines;
mod schema_check;
mod sequences;
mod set;
mod shared_snapshot;
mod side_query;
mod snapshots;
mod standbys;
mod statement_snapshot;
mod visibility;

use std::sync::Arc;

use bytes::Bytes;

pub use self::private_catalog::CatalogCounters;
pub use self::snapshots::Upcoming;
use self::visibility::Seen;
use super::block::{Block, BlockState, Deferred};
use super::cancel::CancelHandle;
use super::client_state::ClientState;
use super::clock::Clock;
use super::cluster_view::ClusterView;
use super::deadlock::Deadlocks;
use super::participant::Participant;
use super::participants::Participants;
use super::row_usage::RowUsage;
use super::settings::{Baseline, Settings};
use super::snapshot::{BeforeSnapshot, Snapshot, SnapshotManager};
use shardwire_base::access::Access;
use shardwire_base::error::Result;
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::wire::Parameter;
use shardwire_base::wire::backend::Status;
use shardwire_catalog::{Catalog, Oid};
use shardwire_cluster::config::Login;
use shardwire_cluster::connection::{Answer, Connection, Request};
use shardwire_cluster::database::Database;
use shardwire_cluster::target::Target;
use shardwire_cluster::topology::Topology;

pub struct Transaction {
    /// Declared before `cluster`, so that the connections are released before the admission permit that a cutover waits
    /// for.
    participants: Participants,
    cluster: ClusterView,
    block: Block,
    snapshot: Snapshot,
    seen: Seen,
    /// The only shards that have rows for the plan that is being opened, if claims have told.
    confinement: Option<ShardSet>,
    snapshots: Arc<SnapshotManager>,
    client: ClientState,
    row_usage: Arc<RowUsage>,
}

impl Transaction {
    pub fn new(
        database: Arc<Database>,
        deadlocks: Arc<Deadlocks>,
        snapshots: Arc<SnapshotManager>,
        row_usage: Arc<RowUsage>,
        login: Option<Login>,
    ) -> Self {
        Self {
            participants: Participants::new(login, deadlocks),
            cluster: ClusterView::new(database),
            block: Block::default(),
            snapshot: Snapshot::default(),
            seen: Seen::default(),
            confinement: None,
            snapshots,
            client: ClientState::new(Baseline::default()),
            row_usage,
        }
    }

    /// Starts a statement: waits while new transactions are held back, and picks up the current map and catalog.
    #[inline]
    pub async fn enter(&mut self) -> Result<()> {
        self.client.end_statement();
        self.seen.end_statement();
        self.confinement = None;
        if self.snapshot.before == BeforeSnapshot::Running {
            self.snapshot.before = BeforeSnapshot::Ended;
        }
        self.refresh_view().await?;
        if self.must_use_batch() {
            Box::pin(self.use_batch(Access::Write)).await?;
        }
        Ok(())
    }

    #[inline]
    async fn refresh_view(&mut self) -> Result<()> {
        self.cluster.enter(&self.participants, self.has_snapshots()).await?;
        if self.client.has_outdated_catalog(self.cluster.catalog()) {
            Box::pin(self.refresh_private_catalog(&[], None)).await?;
        }
        Ok(())
    }

    /// Whether [`Self::enter`] may have to use the home shard's connection.
    #[inline]
    pub fn must_reload(&self) -> bool {
        self.client.has_private_catalog()
    }

    #[inline]
    pub fn login(&self) -> Option<&Login> {
        self.participants.login()
    }

    pub fn database(&self) -> &Arc<Database> {
        self.cluster.database()
    }

    pub fn topology(&self) -> &Arc<Topology> {
        self.cluster.topology()
    }

    /// The schema as this client sees it.
    pub fn catalog(&self) -> &Arc<Catalog> {
        self.client.catalog(self.cluster.catalog())
    }

    /// The current OID of a type that the client may have looked up before a reshard.
    pub fn present_type(&self, oid: Oid) -> Result<Oid> {
        self.cluster.present_type(self.catalog(), oid)
    }

    /// Makes this the only transaction on any router, until it ends.
    pub async fn hold_routers(&mut self) -> Result<()> {
        self.cluster.hold_routers(self.participants.cancel_handle()).await
    }

    pub fn holds_routers(&self) -> bool {
        self.cluster.holds_routers()
    }

    pub fn row_usage(&self) -> &Arc<RowUsage> {
        &self.row_usage
    }

    pub fn settings(&self) -> &Arc<Settings> {
        self.client.settings()
    }

    #[inline]
    pub fn clock(&mut self) -> &mut Clock {
        &mut self.client.clock
    }

    pub fn block(&self) -> BlockState {
        self.block.state
    }

    /// Whether the statement is inside `BEGIN`, or one of several in a message.
    pub fn in_block(&self) -> bool {
        self.block.is_open()
    }

    pub fn status(&self) -> Status {
        match self.block.state {
            BlockState::None | BlockState::Implicit => Status::Idle,
            BlockState::Explicit => Status::InBlock,
            BlockState::Failed => Status::Failed,
        }
    }

    pub fn defer(&mut self, action: Deferred) {
        self.block.deferred.push(action);
    }

    pub fn deferred(&self) -> &[Deferred] {
        &self.block.deferred
    }

    /// A number greater than that of any savepoint or portal so far.
    pub fn next_serial(&mut self) -> u64 {
        self.block.next_serial()
    }

    pub fn new_portal_name(&mut self) -> String {
        format!("shardwire.{}", self.next_serial())
    }

    pub fn cancel_handle(&self) -> &CancelHandle {
        self.participants.cancel_handle()
    }

    /// The shards that have joined.
    pub fn held(&self) -> ShardSet {
        self.participants.iter().map(Participant::shard).collect()
    }

    pub fn participants(&self) -> &[Participant] {
        &self.participants
    }

    pub fn participants_mut(&mut self) -> std::slice::IterMut<'_, Participant> {
        self.participants.iter_mut()
    }

    pub fn participant(&mut self, target: impl Into<Target>) -> Result<&mut Participant> {
        self.participants.get(target)
    }

    pub fn connection(&mut self, target: impl Into<Target>) -> Result<&mut Connection> {
        self.participants.get(target).map(|participant| &mut **participant)
    }

    /// Runs a statement with text parameters on a shard that has joined.
    pub async fn query(&mut self, shard: ShardId, sql: &str, values: &[&str]) -> Result<Answer> {
        let parameters: Vec<_> = values.iter().map(Parameter::text).collect();
        let connection = self.connection(shard)?;
        connection.send(&Request { parameters: &parameters, ..Request::new(sql) });
        connection.answer().await
    }

    /// The notices that have not been passed on yet.
    pub fn take_notices(&mut self) -> impl Iterator<Item = Bytes> {
        self.participants.iter_mut().flat_map(|participant| participant.take_notices())
    }
}
