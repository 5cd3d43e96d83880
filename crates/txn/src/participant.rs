//! A shard connection that a client holds. The client's cancels reach it for exactly as long as it is held.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::cancel::CancelHandle;
use super::settings::note_defined;
use shardwire_base::error::Result;
use shardwire_base::placement::ShardId;
use shardwire_base::wire::backend::Status;
use shardwire_cluster::connection::{Connection, Reply, ReplyAction};
use shardwire_cluster::pool::Lease;
use shardwire_cluster::target::Target;

/// How long a statement that is no longer wanted may go on before it is cancelled.
const GRACE: Duration = Duration::from_millis(20);

/// Puts a shard's transaction into the failed state, and says why in its log.
const FAIL: &str = "SELECT 'the transaction failed on another shard'::pg_catalog.int4";

pub struct Participant {
    target: Target,
    pub may_have_written: bool,
    /// The custom settings that a running statement may make. If it fails, nobody can ask whether it did.
    pub(super) unconfirmed_settings: Vec<String>,
    /// It holds state that no query reveals, such as a random seed, so it stays pinned until the client runs
    /// `DISCARD ALL`.
    pub(super) has_hidden_state: bool,
    /// It notified, touched a temporary object or holds a cursor, so Postgres cannot prepare it.
    pub unpreparable: bool,
    /// Its snapshot is exported or imported, and such transactions wait for each other outside the router's sight.
    pub(super) shares_snapshot: bool,
    pub(super) pin_level: PinLevel,
    /// The fingerprint of the settings now in force, if they are known.
    pub(super) applied: Option<u128>,
    cancel: CancelHandle,
    lease: Lease,
}

/// How long the client must keep this particular connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum PinLevel {
    /// It did nothing that cannot be replayed on another.
    Incidental,
    Transaction,
    /// It holds state that cannot move, such as a temporary table.
    Pinned,
    /// This transaction may have added state that pins the connection, or removed the last of it. Postgres is asked
    /// when the transaction ends.
    MaybePinned,
}

impl Participant {
    pub(super) fn new(lease: Lease, cancel: &CancelHandle) -> Self {
        cancel.add_target(lease.remote());
        lease.remote().only_holds_snapshot.store(false, Ordering::Relaxed);
        Self {
            target: lease.target(),
            may_have_written: false,
            unconfirmed_settings: Vec::new(),
            has_hidden_state: false,
            unpreparable: false,
            shares_snapshot: false,
            pin_level: PinLevel::Incidental,
            applied: lease.settings,
            cancel: cancel.clone(),
            lease,
        }
    }

    /// A pool does not count a connection that only holds a snapshot.
    pub(super) fn set_unused(&self, is_unused: bool) {
        self.lease.remote().only_holds_snapshot.store(is_unused || self.shares_snapshot, Ordering::Relaxed);
    }

    pub(super) fn is_unused(&self) -> bool {
        self.lease.remote().only_holds_snapshot.load(Ordering::Relaxed)
    }

    #[inline]
    pub fn target(&self) -> Target {
        self.target
    }

    #[inline]
    pub fn shard(&self) -> ShardId {
        self.target.shard
    }

    pub(super) fn is_pinned(&self) -> bool {
        self.pin_level >= PinLevel::Pinned
    }

    /// Keeps the connection at least until the transaction ends.
    pub(super) fn keep_for_transaction(&mut self) {
        self.pin_level = self.pin_level.max(PinLevel::Transaction);
    }

    /// Queues the router's own statements on an idle connection.
    ///
    /// The connection's default transaction modes are a client's. Under `SERIALIZABLE READ ONLY DEFERRABLE` even a
    /// `SELECT` of no table would wait for other clients' transactions to end.
    pub(super) fn query_between_transactions(&mut self, sql: &str, action: ReplyAction) {
        self.query(&format!("SET TRANSACTION ISOLATION LEVEL READ COMMITTED; {sql}"), action);
    }

    /// The same, and returns the rows.
    pub(super) async fn ask_between_transactions(&mut self, sql: &str) -> Result<Vec<Vec<Option<String>>>> {
        self.query_between_transactions(sql, ReplyAction::Keep);
        let replies = self.replies().await;
        self.settle().await?;
        Reply::text_rows(&replies?)
    }

    /// Queues the commit of whatever is open.
    pub(super) fn send_commit(&mut self) {
        if self.status() != Status::Idle {
            self.query("COMMIT", ReplyAction::Keep);
        } else if self.is_unsynced() {
            self.sync();
        }
    }

    /// Stops whatever is running, and leaves no reply in flight.
    pub async fn interrupt(&mut self) {
        let mut patience = GRACE;
        while tokio::time::timeout(patience, self.settle()).await.is_err() {
            self.remote().cancel().await;
            patience = (patience * 4).min(Duration::from_secs(2));
        }
    }

    /// Fails the shard's transaction, which releases the locks taken since the last savepoint, as an error there would.
    pub(super) async fn force_failure(&mut self) {
        self.interrupt().await;
        if self.status() != Status::Failed {
            self.query(FAIL, ReplyAction::Swallow);
            self.interrupt().await;
        }
    }

    pub(super) async fn roll_back(&mut self) {
        self.interrupt().await;
        if !self.is_idle() && self.loss().is_none() {
            self.query("ROLLBACK", ReplyAction::Swallow);
            // A connection that is not idle after this is closed, which rolls it back too.
            _ = self.settle().await;
        }
    }

    /// Keeps the connection for the client's next transaction.
    pub(super) fn pin(&mut self) {
        (self.pin_level, self.may_have_written, self.unpreparable) = (PinLevel::Pinned, false, false);
        self.applied = self.settings;
        self.lease.set_aside();
    }
}

impl Drop for Participant {
    fn drop(&mut self) {
        self.cancel.remove_target(self.lease.remote());
        note_defined(&mut self.lease, self.unconfirmed_settings.iter().map(String::as_str));
        if self.is_pinned() {
            self.lease.close_after_use();
        }
    }
}

impl Deref for Participant {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.lease
    }
}

impl DerefMut for Participant {
    fn deref_mut(&mut self) -> &mut Connection {
        &mut self.lease
    }
}
