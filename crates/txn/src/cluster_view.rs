//! The cluster as one client sees it: the shared catalog, and a shard map that is fixed for the rows that a transaction
//! has used.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::cancel::CancelHandle;
use super::participants::Participants;
use super::pinning;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::sqlstate;
use shardwire_catalog::{Catalog, Oid};
use shardwire_cluster::admission::Permit;
use shardwire_cluster::database::Database;
use shardwire_cluster::hold::Hold;
use shardwire_cluster::moves::Users;
use shardwire_cluster::topology::Topology;

const MOVED: &str = "the database has moved to other shards";

pub struct ClusterView {
    database: Arc<Database>,
    /// The value of [`Database::change_count`] when `topology` was copied, so that one comparison shows any change since.
    change_count: u64,
    topology: Arc<Topology>,
    catalog: Arc<Catalog>,
    /// The last catalog before each reshard that happened while the client was connected.
    former_catalogs: Vec<Arc<Catalog>>,
    /// The catalog at login, for as long as that stands in for the home shard's.
    provisional_catalog: Option<Arc<Catalog>>,
    /// Present during a transaction. A pause or a cutover waits until all permits are returned.
    permit: Option<Permit>,
    /// Present once the transaction may use rows that are about to move. They stay in place until it is returned.
    batch_permit: Option<(Users, Permit)>,
    hold: Option<Box<Hold>>,
    lock_holder: LockHolder,
}

/// Whether the transaction is open only to hold an advisory lock.
#[derive(Clone, Copy, PartialEq, Eq)]
enum LockHolder {
    Unknown,
    /// It was first idle at this time.
    Perhaps(Instant),
    /// It has no permit between its statements.
    Yes,
    No,
}

impl ClusterView {
    pub fn new(database: Arc<Database>) -> Self {
        Self {
            provisional_catalog: database.has_provisional_catalog().then(|| database.catalog()),
            change_count: database.change_count(),
            topology: database.topology(),
            catalog: database.catalog(),
            former_catalogs: Vec::new(),
            database,
            permit: None,
            batch_permit: None,
            hold: None,
            lock_holder: LockHolder::Unknown,
        }
    }

    #[inline]
    pub fn database(&self) -> &Arc<Database> {
        &self.database
    }

    #[inline]
    pub fn topology(&self) -> &Arc<Topology> {
        &self.topology
    }

    /// The committed schema, which all clients share.
    #[inline]
    pub fn catalog(&self) -> &Arc<Catalog> {
        &self.catalog
    }

    /// Starts a statement. The first statement of a transaction waits while the database is paused, or while a cutover
    /// or a schema change holds new transactions back.
    #[inline]
    pub async fn enter(&mut self, participants: &Participants, has_snapshots: bool) -> Result<()> {
        let begins = self.permit.is_none();
        if begins {
            self.permit = Some(match self.database.try_admit() {
                Some(permit) => permit,
                None => Box::pin(participants.cancel_handle().unless_cancelled(self.database.admit())).await?,
            });
        }
        if self.change_count != self.database.change_count() {
            self.refresh(begins, participants, has_snapshots)?;
        }
        Ok(())
    }

    /// The catalog can change before any statement, but the map only between transactions.
    #[cold]
    fn refresh(&mut self, begins: bool, participants: &Participants, has_snapshots: bool) -> Result<()> {
        self.check_lock_holder()?;
        if begins {
            let (change_count, topology) = (self.database.change_count(), self.database.topology());
            // Only a transaction that was let off as a lock holder has a snapshot here, and it shows the old places.
            if !self.keeps(&topology, &participants.pinned_shards())
                || has_snapshots && topology.map != self.topology.map
            {
                return Err(pinning::lost(MOVED));
            }
            if topology.map.epoch != self.topology.map.epoch {
                self.former_catalogs.push(Arc::clone(&self.catalog));
            }
            (self.change_count, self.topology) = (change_count, topology);
        }
        let is_provisional = self.database.has_provisional_catalog();
        self.catalog = self.database.catalog();
        if self.provisional_catalog.as_ref().is_some_and(|former| !former.has_column_types_of(&self.catalog)) {
            let message = "terminating connection because shard 0 is back, and has other OIDs for user-defined types";
            return Err(Error::new(sqlstate::ADMIN_SHUTDOWN, message)
                .with_hint("Connect again.")
                .with_severity("FATAL"));
        }
        self.provisional_catalog.take_if(|_| !is_provisional);
        Ok(())
    }

    /// Whether these shards are the same in a later topology.
    fn keeps(&self, later: &Topology, shards: &ShardSet) -> bool {
        shards.iter().all(|id| self.topology.shard(id).is_ok_and(|shard| later.has(shard)))
    }

    #[inline]
    pub fn is_admitted(&self) -> bool {
        self.permit.is_some()
    }

    #[inline]
    pub fn batch_users(&self) -> Option<Users> {
        self.batch_permit.as_ref().map(|(users, _)| *users)
    }

    /// `topology` must have been read after the permit was given. It differs only by rows that the transaction has not
    /// used.
    pub fn enter_batch(&mut self, users: Users, permit: Permit, topology: Arc<Topology>) {
        (self.batch_permit, self.topology) = (Some((users, permit)), topology);
    }

    pub async fn refresh_catalog(&mut self, names: &[String]) -> Result<()> {
        self.catalog = self.database.refresh_catalog(names).await?;
        Ok(())
    }

    /// Takes the latest shared catalog, and returns the objects that routers have changed since; `None` if any may have.
    pub async fn catalog_backlog(&mut self) -> Result<Option<Vec<Oid>>> {
        let (catalog, backlog) = self.database.catalog_with_backlog().await?;
        self.catalog = catalog;
        Ok(backlog)
    }

    pub async fn hold_routers(&mut self, cancel: &CancelHandle) -> Result<()> {
        if self.hold.is_none() {
            self.hold = Some(Box::new(cancel.unless_cancelled(self.database.hold_routers()).await??));
        }
        Ok(())
    }

    pub fn holds_routers(&self) -> bool {
        self.hold.is_some()
    }

    #[inline]
    pub fn end_transaction(&mut self) {
        self.batch_permit = None;
        (self.hold, self.permit, self.lock_holder) = (None, None, LockHolder::Unknown);
    }

    /// How long ago the transaction was first idle, unless it is known to have used a table.
    #[inline]
    pub fn may_only_hold_locks_for(&mut self) -> Option<Duration> {
        match self.lock_holder {
            LockHolder::Unknown => self.lock_holder = LockHolder::Perhaps(Instant::now()),
            LockHolder::Perhaps(since) => return Some(since.elapsed()),
            LockHolder::Yes if self.permit.is_some() => return Some(Duration::MAX),
            LockHolder::Yes | LockHolder::No => {}
        }
        None
    }

    #[inline]
    pub fn check_lock_holder(&self) -> Result<()> {
        let is_lost = self.lock_holder == LockHolder::Yes
            && !self.keeps(&self.database.topology(), &ShardSet::one(ShardId::HOME));
        if is_lost { Err(pinning::lost(MOVED)) } else { Ok(()) }
    }

    pub fn note_only_holds_locks(&mut self, it_does: bool) {
        self.lock_holder = if it_does { LockHolder::Yes } else { LockHolder::No };
        self.permit.take_if(|_| it_does);
        self.batch_permit.take_if(|_| it_does);
    }

    /// The OID in `present` of the type that a client means by `oid`.
    ///
    /// Drivers cache the OIDs of user types, and a reshard that moves the home shard changes them. If the OID has stood
    /// for two types, the client is disconnected, so that its driver starts afresh.
    pub fn present_type(&self, present: &Catalog, oid: Oid) -> Result<Oid> {
        let meaning = |catalog: &Catalog| {
            let known = catalog.type_by_oid(oid)?;
            Some(present.type_named(Some(&known.schema), &known.name, &[])?.oid)
        };
        let mut meanings = self.former_catalogs.iter().map(|former| &**former).chain([present]).filter_map(meaning);
        let first = meanings.next().unwrap_or(oid);
        if meanings.all(|other| other == first) {
            return Ok(first);
        }
        let message = format!("terminating connection because a reshard has given OID {oid} to another type");
        Err(Error::new(sqlstate::ADMIN_SHUTDOWN, message).with_hint("Connect again.").with_severity("FATAL"))
    }
}
