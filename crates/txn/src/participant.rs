//! A connection that a client holds. For as long as the participant lives, the client's cancels reach it, and no longer.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use super::cancel::CancelHandle;
use super::settings::Settings;
use shardwire_base::error::Result;
use shardwire_base::placement::ShardId;
use shardwire_base::wire::backend::Status;
use shardwire_cluster::connection::{Connection, ReplyAction};
use shardwire_cluster::pool::Lease;

/// How long a statement that is no longer wanted may go on before it is cancelled.
const GRACE: Duration = Duration::from_millis(20);

/// Puts a shard's transaction into the failed state, and says why in its log.
const FAIL: &str = "SELECT 'the transaction failed on another shard'::pg_catalog.int4";

pub struct Participant {
    pub shard: ShardId,
    pub may_have_written: bool,
    /// It ran a statement that may call `nextval` or `setval`.
    pub(super) drew: bool,
    /// It holds state that Postgres does not show, such as a seed, so it stays pinned until the client discards that.
    pub(super) has_hidden_state: bool,
    /// It notified, touched a temporary object or holds a cursor, so Postgres cannot prepare it.
    pub unpreparable: bool,
    pub(super) pin_level: PinLevel,
    /// The fingerprint of the settings now in force, if they are known.
    pub(super) applied: Option<u128>,
    cancel: CancelHandle,
    lease: Lease,
}

/// How long the client needs this very connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum PinLevel {
    /// It did nothing that cannot be replayed on another.
    Incidental,
    Transaction,
    /// It holds state that cannot move, such as a temporary table.
    Pinned,
    /// This transaction may have added such state, or removed the last of it.
    MaybePinned,
}

impl Participant {
    pub(super) fn new(lease: Lease, cancel: &CancelHandle) -> Self {
        cancel.add_target(lease.remote());
        Self {
            shard: lease.shard(),
            may_have_written: false,
            drew: false,
            has_hidden_state: false,
            unpreparable: false,
            pin_level: PinLevel::Incidental,
            applied: lease.settings,
            cancel: cancel.clone(),
            lease,
        }
    }

    /// Applies `settings` for good. This waits, so that a later failure of the client's statement cannot undo it.
    pub(super) async fn adopt(&mut self, settings: &Settings) -> Result<()> {
        self.query(&settings.replay().join("; "), ReplyAction::Swallow);
        self.settings = None;
        self.settle().await?;
        self.settings = Some(settings.fingerprint);
        self.applied = self.settings;
        Ok(())
    }

    /// Queues what brings a connection in mid-transaction up to `settings`.
    pub(super) fn catch_up(&mut self, settings: &Settings) {
        if self.applied != Some(settings.fingerprint) {
            settings.replay().iter().for_each(|sql| self.run(sql));
            self.settings = None;
            self.applied = Some(settings.fingerprint);
        }
    }

    /// Notes that a statement changed, or may have changed, the connection's settings.
    pub fn forget_settings(&mut self) {
        self.settings = None;
        self.applied = None;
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
    pub(super) async fn interrupt(&mut self) {
        let mut patience = GRACE;
        while tokio::time::timeout(patience, self.settle()).await.is_err() {
            self.remote().cancel().await;
            patience = (patience * 4).min(Duration::from_secs(2));
        }
    }

    /// Releases the locks taken since the last savepoint, as an error on this shard would have.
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
        (self.pin_level, self.may_have_written, self.drew, self.unpreparable) = (PinLevel::Pinned, false, false, false);
        self.applied = self.settings;
        self.lease.set_aside();
    }
}

impl Drop for Participant {
    fn drop(&mut self) {
        self.cancel.remove_target(self.lease.remote());
        if self.pin_level >= PinLevel::Pinned {
            self.lease.spoil();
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
