//! A client's transaction over any number of shards, and what the client carries from one to the next.
//!
//! The router, not a shard, knows the transaction's status. A connection joins when a statement first needs its
//! shard, and is then brought to where the others are: settings, `BEGIN`, savepoints.

mod block;
mod ending;
mod former_types;
mod joining;
mod pins;
mod readback;
mod sequence_affinity;
mod side_query;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use bytes::Bytes;

use self::block::Step;
pub use self::block::{Block, Isolation};
pub use self::readback::Scope;
use self::sequence_affinity::SequenceAffinity;
use super::cancel::CancelHandle;
use super::deadlock::{Deadlocks, Watch};
use super::participant::Participant;
use super::settings::Settings;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::wire::Parameter;
use shardwire_base::wire::backend::Status;
use shardwire_catalog::Catalog;
use shardwire_cluster::config::Login;
use shardwire_cluster::connection::{Answer, Connection, Request};
use shardwire_cluster::database::{Database, Hold, Permit, Topology};

pub struct Transaction {
    database: Arc<Database>,
    deadlocks: Arc<Deadlocks>,
    gathered_bytes: Arc<AtomicUsize>,
    login: Option<Login>,
    cancel: CancelHandle,
    /// The database's, when the topology was last taken from it.
    edition: u64,
    topology: Arc<Topology>,
    shared_catalog: Arc<Catalog>,
    /// The last one before each reshard that the client has lived through.
    former_catalogs: Vec<Arc<Catalog>>,
    /// Declared before the participants, so that it ends before they go to other clients.
    watch: Option<(Watch, String)>,
    /// In shard order.
    participants: Vec<Participant>,
    /// Connections that this client keeps between transactions, while they are not among `participants`.
    pinned: Vec<Participant>,
    permit: Option<Permit>,
    hold: Option<Box<Hold>>,
    block: Block,
    /// What a connection that joins the block runs first.
    prologue: Vec<Step>,
    isolation: Option<Isolation>,
    /// Every shard has joined, with snapshots that agree.
    has_snapshot: bool,
    /// As of the last commit.
    committed: View,
    view: View,
    deferred: Vec<Deferred>,
    /// Settings that a function changed. Only after the commit does it show whether they were local.
    unsure_settings: Vec<(ShardId, String)>,
    sequence_affinity: SequenceAffinity,
    serial: u64,
}

/// What a rollback undoes in the router.
#[derive(Clone)]
struct View {
    /// What will hold after the commit.
    lasting: Arc<Settings>,
    /// With `SET LOCAL` on top.
    effective: Arc<Settings>,
    /// With the client's temporary tables and uncommitted schema changes, and the shared generation it was built on.
    private_catalog: Option<(Arc<Catalog>, u64)>,
    changed_schema: bool,
}

/// What takes effect only at the commit.
#[derive(Clone)]
pub enum Deferred {
    /// The statement's text.
    Notify(String),
    Listen(String),
    /// `None` is every channel.
    Unlisten(Option<String>),
    /// The defaults of a role or a database changed, which only a new connection takes up.
    Reconnect,
}

impl Transaction {
    pub fn new(
        database: Arc<Database>,
        deadlocks: Arc<Deadlocks>,
        gathered_bytes: Arc<AtomicUsize>,
        login: Option<Login>,
    ) -> Self {
        let settings = Settings::new(Arc::default(), Default::default());
        let view =
            View { lasting: Arc::clone(&settings), effective: settings, private_catalog: None, changed_schema: false };
        Self {
            edition: database.edition(),
            topology: database.topology(),
            shared_catalog: database.catalog(),
            former_catalogs: Vec::new(),
            database,
            deadlocks,
            gathered_bytes,
            login,
            cancel: CancelHandle::default(),
            watch: None,
            participants: Vec::new(),
            pinned: Vec::new(),
            permit: None,
            hold: None,
            block: Block::None,
            prologue: Vec::new(),
            isolation: None,
            has_snapshot: false,
            committed: view.clone(),
            view,
            deferred: Vec::new(),
            unsure_settings: Vec::new(),
            sequence_affinity: SequenceAffinity::new(),
            serial: 0,
        }
    }

    pub fn database(&self) -> &Arc<Database> {
        &self.database
    }

    pub fn topology(&self) -> &Arc<Topology> {
        &self.topology
    }

    /// What all statements in this router have gathered, against its budget.
    pub fn gathered_bytes(&self) -> &Arc<AtomicUsize> {
        &self.gathered_bytes
    }

    pub fn held(&self) -> ShardSet {
        self.participants.iter().map(|participant| participant.shard).collect()
    }

    pub fn login(&self) -> Option<&Login> {
        self.login.as_ref()
    }

    pub fn catalog(&self) -> &Arc<Catalog> {
        self.view.private_catalog.as_ref().map_or(&self.shared_catalog, |(catalog, _)| catalog)
    }

    pub fn cancel_handle(&self) -> &CancelHandle {
        &self.cancel
    }

    pub fn settings(&self) -> &Arc<Settings> {
        &self.view.effective
    }

    /// The value that the client gave this setting, or else the one that the server reported at login.
    pub fn setting(&self, name: &str) -> Option<&str> {
        let settings = self.settings();
        let reported = || settings.reported().find(|(known, _)| known.eq_ignore_ascii_case(name));
        settings.get(&name.to_ascii_lowercase()).or_else(|| Some(reported()?.1))
    }

    pub fn block(&self) -> Block {
        self.block
    }

    /// Whether the statement is inside `BEGIN`, or one of several in a message.
    pub fn in_block(&self) -> bool {
        self.block != Block::None
    }

    pub fn status(&self) -> Status {
        match self.block {
            Block::None | Block::Implicit => Status::Idle,
            Block::Explicit => Status::InBlock,
            Block::Failed => Status::Failed,
        }
    }

    pub fn changed_schema(&self) -> bool {
        self.view.changed_schema
    }

    pub fn participants(&self) -> &[Participant] {
        &self.participants
    }

    pub fn participants_mut(&mut self) -> std::slice::IterMut<'_, Participant> {
        self.participants.iter_mut()
    }

    pub fn participant(&mut self, shard: ShardId) -> Result<&mut Participant> {
        match self.participants.binary_search_by_key(&shard, |participant| participant.shard) {
            Ok(at) => Ok(&mut self.participants[at]),
            Err(_) => Err(Error::internal(format!("the transaction has not joined shard {shard}"))),
        }
    }

    pub fn connection(&mut self, shard: ShardId) -> Result<&mut Connection> {
        self.participant(shard).map(|participant| &mut **participant)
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

    pub fn defer(&mut self, action: Deferred) {
        self.deferred.push(action);
    }

    pub fn deferred(&self) -> &[Deferred] {
        &self.deferred
    }

    /// A number greater than that of any savepoint or portal so far.
    pub fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub fn new_portal_name(&mut self) -> String {
        format!("shardwire.{}", self.next_serial())
    }

    /// Starts a statement: waits while the database is held, and takes up the current map and catalog.
    #[inline]
    pub async fn enter(&mut self) -> Result<()> {
        self.sequence_affinity.end_statement();
        let begins = self.permit.is_none();
        if begins {
            self.permit = Some(match self.database.try_admit() {
                Some(permit) => permit,
                None => Box::pin(self.wait_for_admission()).await?,
            });
        }
        if self.edition != self.database.edition() {
            self.take_up_edition(begins)?;
        }
        if self.view.private_catalog.as_ref().is_some_and(|(_, base)| *base != self.shared_catalog.generation) {
            Box::pin(self.load_private_catalog()).await?;
        }
        Ok(())
    }

    /// The map changes only between transactions.
    #[cold]
    fn take_up_edition(&mut self, begins: bool) -> Result<()> {
        if begins {
            let (edition, topology) = (self.database.edition(), self.database.topology());
            if topology.map.epoch != self.topology.map.epoch {
                if !self.pinned.is_empty() {
                    return Err(pins::lost("the database has moved to other shards"));
                }
                self.former_catalogs.push(Arc::clone(&self.shared_catalog));
            }
            (self.edition, self.topology) = (edition, topology);
        }
        self.shared_catalog = self.database.catalog();
        Ok(())
    }

    /// Whether [`Self::enter`] may have to use the home shard's connection.
    #[inline]
    pub fn must_reload(&self) -> bool {
        self.view.private_catalog.is_some()
    }

    /// Makes this the only transaction on any router, until it ends.
    pub async fn hold_routers(&mut self) -> Result<()> {
        if self.hold.is_none() {
            self.hold = Some(Box::new(self.cancel.unless_cancelled(self.database.hold_routers()).await??));
        }
        Ok(())
    }

    pub fn holds_routers(&self) -> bool {
        self.hold.is_some()
    }

    async fn wait_for_admission(&self) -> Result<Permit> {
        self.cancel.unless_cancelled(self.database.admit()).await
    }
}
