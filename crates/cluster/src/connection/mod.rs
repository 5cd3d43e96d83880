//! One connection to a shard, which relays frames undecoded.
//!
//! Every frame sent adds an entry to `awaited` that says what becomes of its reply, so the connection always knows
//! whether it is idle. OIDs are translated here: everything above this module sees the home shard's.

mod draws;
mod oids;
mod planner_settings;
mod prepared;
mod remote;
mod replies;
mod requests;
mod unread;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use bytes::Bytes;

use self::draws::SequenceState;
pub use self::draws::{Drawn, Draws, SequenceOwner};
use self::oids::Translation;
use self::prepared::PreparedStatements;
pub use self::prepared::StatementKey;
pub use self::remote::Remote;
pub use self::replies::{Answer, Reply};
pub use self::requests::{Request, StatementName};
use super::channel::Channel;
use super::dial::{Dialed, Stream};
use crate::target::Target;
use crate::workers::Migrate;
use crate::workers::WorkerId;
use shardwire_base::error::Error;
use shardwire_base::sqlstate;
use shardwire_base::wire::backend::Status;
use shardwire_catalog::Catalog;

/// The settings that the lexer, the planner and the key hash assume of every connection. The check interval lets a
/// backend that waits for a lock notice that its router has died.
pub(crate) const STARTUP: [(&str, &str); 9] = [
    ("client_encoding", "UTF8"),
    ("standard_conforming_strings", "on"),
    ("transform_null_equals", "off"),
    ("array_nulls", "on"),
    ("client_connection_check_interval", "1s"),
    // So that `SHOW` knows the router's own settings before a client has set them.
    ("shardwire.consistent_reads", "on"),
    ("shardwire.multi_shard", "default"),
    ("shardwire.multi_colo", "default"),
    ("shardwire.replica_reads", "default"),
];

pub struct Connection {
    target: Target,
    shard_name: String,
    channel: Channel<Stream>,
    remote: Arc<Remote>,
    pid: i32,
    reported: Vec<String>,
    awaited: VecDeque<Awaited>,
    /// How many batches before those in `awaited` have replies that nobody waits for.
    unread_batches: usize,
    status: Status,
    pub marks: TransactionMarks,
    /// A catalog's generation, and whether a transaction under it can be prepared here without a vote.
    pub may_skip_vote: Option<(u64, bool)>,
    batch: BatchState,
    copy: CopyState,
    fitness: Fitness,
    prepared: PreparedStatements,
    /// Whether the portal of the router's own requests may exist.
    own_portal_open: bool,
    unnamed_portal_abandoned: bool,
    translation: Translation,
    notices: Vec<Bytes>,
    /// The fingerprint of the settings in force between transactions, if they are known.
    pub settings: Option<u128>,
    pub sequence_owner: SequenceOwner,
    sequences: SequenceState,
    /// The custom settings that clients have made here. Postgres never forgets their names.
    pub custom_settings: BTreeSet<String>,
}

/// What is known of the open transaction. It is forgotten when that ends.
#[derive(Clone, Copy, Default)]
pub struct TransactionMarks {
    /// A command tag has counted rows. A transaction may have written without one.
    pub has_changed_rows: bool,
    /// It holds the lock that keeps recovery from taking its commit for abandoned.
    pub holds_owner_lock: bool,
}

/// A request that the shard has yet to answer in full.
#[derive(Clone, Copy, Debug)]
struct Awaited {
    sent: Sent,
    action: ReplyAction,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Sent {
    /// Parse or Bind: one frame answers it.
    Step,
    Close,
    /// A Bind of a statement that clients share, which a schema change may have made stale.
    SharedBind,
    Describe,
    Execute,
    Query,
    /// A simple query of one statement that commits by itself. It becomes `Committed` at its `CommandComplete`.
    Autocommit,
    /// Only `ReadyForQuery` is still to come, perhaps behind the error of a cancel that came too late.
    Committed,
    /// A simple query that the router sends between transactions. Neither its error nor its status is passed on.
    Preface,
    Sync,
    /// Nothing was sent. The router supplies this reply itself, in order with the shard's replies.
    Nothing(&'static [u8]),
}

impl Sent {
    fn ends_with_ready(self) -> bool {
        matches!(self, Self::Query | Self::Autocommit | Self::Committed | Self::Sync)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplyAction {
    Keep,
    Swallow,
}

/// Whether extended-protocol frames have been queued since the last Sync, and whether a Flush followed them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum BatchState {
    Synced,
    /// The shard may be holding replies back.
    Unflushed,
    Flushed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum CopyState {
    Off,
    /// The shard waits for data, and ignores Sync and Flush.
    In,
}

#[derive(Clone, Debug)]
enum Fitness {
    Reusable,
    /// Works, but must not serve another transaction.
    MustClose,
    Lost(Error),
}

impl Connection {
    /// `dialed` must have logged in with [`STARTUP`].
    pub(crate) fn new(target: Target, shard_name: String, dialed: Dialed) -> Self {
        Self {
            target,
            shard_name,
            remote: Arc::new(Remote::new(target.shard, &dialed)),
            channel: Channel::new(dialed.stream, &[]),
            pid: dialed.pid,
            reported: dialed.parameters.into_iter().map(|(name, _)| name).collect(),
            awaited: VecDeque::new(),
            unread_batches: 0,
            status: Status::Idle,
            marks: TransactionMarks::default(),
            may_skip_vote: None,
            batch: BatchState::Synced,
            copy: CopyState::Off,
            fitness: Fitness::Reusable,
            prepared: PreparedStatements::default(),
            own_portal_open: false,
            unnamed_portal_abandoned: false,
            translation: Translation::default(),
            notices: Vec::new(),
            settings: Some(0),
            sequence_owner: SequenceOwner::Nobody,
            sequences: SequenceState::default(),
            custom_settings: BTreeSet::new(),
        }
    }

    pub fn target(&self) -> Target {
        self.target
    }

    pub fn shard_name(&self) -> &str {
        &self.shard_name
    }

    pub fn pid(&self) -> i32 {
        self.pid
    }

    pub fn remote(&self) -> &Arc<Remote> {
        &self.remote
    }

    /// The names of the settings that this server reports to its clients.
    pub fn reported(&self) -> &[String] {
        &self.reported
    }

    /// As of the last `ReadyForQuery`, or of a `begin` since.
    pub fn status(&self) -> Status {
        self.status
    }

    /// Whether replies are still to come.
    pub fn is_busy(&self) -> bool {
        !self.awaited.is_empty()
    }

    /// Whether a statement may still be running, as opposed to a Close that only waits for the next write.
    pub fn is_running(&self) -> bool {
        self.awaited.iter().any(|awaited| awaited.sent != Sent::Close || awaited.action == ReplyAction::Keep)
    }

    /// Whether frames were queued since the last Sync. Outside a block, that means an implicit transaction is open.
    pub fn is_unsynced(&self) -> bool {
        self.batch != BatchState::Synced
    }

    pub fn is_idle(&self) -> bool {
        !self.is_busy() && !self.is_unsynced() && self.status == Status::Idle
    }

    /// Why the connection ended, if it has.
    pub fn loss(&self) -> Option<&Error> {
        match &self.fitness {
            Fitness::Lost(error) => Some(error),
            _ => None,
        }
    }

    /// Has the pool close this connection instead of lending it again.
    pub fn close_after_use(&mut self) {
        if matches!(self.fitness, Fitness::Reusable) {
            self.fitness = Fitness::MustClose;
        }
    }

    pub fn is_reusable(&self) -> bool {
        self.is_idle() && matches!(self.fitness, Fitness::Reusable) && self.remote.is_undisturbed()
    }

    pub fn worker_id(&self) -> WorkerId {
        self.channel.worker_id
    }

    pub fn migrate(&mut self) {
        self.channel.migrate(Migrate::migrate);
    }

    /// Sets the catalog by which OIDs are translated between this shard and the home shard.
    pub fn translate_by(&mut self, catalog: &Arc<Catalog>) {
        self.translation.follow(catalog, self.target.shard);
    }

    /// The `NoticeResponse` frames that arrived with replies that the router read itself.
    pub fn take_notices(&mut self) -> Vec<Bytes> {
        std::mem::take(&mut self.notices)
    }

    /// Clears what the last client left, before the connection goes back to its pool.
    pub fn shrink_buffers(&mut self) {
        self.notices.clear();
        self.prepared.unnamed = None;
        self.channel.shrink_buffers();
    }

    fn lose(&mut self, cause: impl std::fmt::Display) -> Error {
        let error =
            Error::new(sqlstate::CONNECTION_FAILURE, format!("lost the connection to {}: {cause}", self.shard_name));
        self.awaited.clear();
        self.unread_batches = 0;
        self.fitness = Fitness::Lost(error.clone());
        error
    }
}
