//! What running a piece of user code may do. Every value is an upper bound, and merging only widens it.

use super::{Oid, Volatility};
use shardwire_base::placement::Distribution;

/// In [`Effects::sequences`], a sequence that is not known.
pub const ANY_SEQUENCE: Oid = 0;

/// All that a function, or the triggers or policies of a table, may do, through everything that they call.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Behavior {
    pub reach: Reach,
    pub effects: Effects,
    /// Anything but `Immutable` may give different results on different shards.
    pub volatility: Volatility,
}

/// Which tables code may touch. System and temporary tables count as unsharded, since they are read on the home shard.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Reach {
    pub reads: Tables,
    pub writes: Tables,
    /// It may run a schema change, which would reach only the shard that runs it.
    pub changes_schema: bool,
}

/// A set of distributions.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Tables {
    pub sharded: bool,
    pub reference: bool,
    pub unsharded: bool,
}

/// What a statement may do to the session or transaction that runs it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Effects {
    /// The names of the settings that it may set.
    pub settings: Vec<String>,
    /// The names that it gives to `current_setting` as constants.
    pub settings_read: Vec<String>,
    /// It may set settings whose names are not known.
    pub unknown_settings: bool,
    /// It may take or release an advisory lock that outlives the transaction.
    pub session_lock: bool,
    /// It may take an advisory lock that ends with the transaction.
    pub transaction_lock: bool,
    /// It may create or use a temporary object.
    pub temporary: bool,
    pub notifies: bool,
    /// It may write a table with a key that the router enforces across shards.
    pub changes_keys: bool,
    /// It may fire a trigger that the router runs.
    pub fires_in_router: bool,
    /// It may fire a trigger of a reference table that reads the time, which the router then gives to every shard.
    pub shares_clock: bool,
    /// It may meet a policy whose look-ups the router runs.
    pub stages_policies: bool,
    pub exports_snapshot: bool,
    /// It may call `nextval` or `setval`.
    pub advances_sequence: bool,
    /// The sequences that it may advance. If there are none though it advances one, that may be any.
    pub sequences: Vec<Oid>,
    /// It may call `currval` or `lastval`.
    pub reads_currval: bool,
    /// It may leave session state that can be neither read back nor reset, such as the seed of `random()`.
    pub hidden_state: bool,
}

impl Behavior {
    pub fn merge(&mut self, other: &Self) {
        self.reach.merge(other.reach);
        self.effects.merge(&other.effects);
        self.volatility = self.volatility.max(other.volatility);
    }
}

impl Reach {
    pub fn merge(&mut self, other: Self) {
        self.reads.merge(other.reads);
        self.writes.merge(other.writes);
        self.changes_schema |= other.changes_schema;
    }

    /// The tables that are read or written.
    pub fn touches(mut self) -> Tables {
        self.reads.merge(self.writes);
        self.reads
    }
}

impl Tables {
    pub fn of(distribution: &Distribution) -> Self {
        Self {
            sharded: matches!(distribution, Distribution::Sharded { .. }),
            reference: matches!(distribution, Distribution::Reference),
            unsharded: matches!(distribution, Distribution::Unsharded),
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.sharded |= other.sharded;
        self.reference |= other.reference;
        self.unsharded |= other.unsharded;
    }

    pub fn is_empty(self) -> bool {
        self == Self::default()
    }
}

impl Effects {
    pub fn advancing(sequences: impl IntoIterator<Item = Oid>) -> Self {
        Self { advances_sequence: true, sequences: sequences.into_iter().collect(), ..Self::default() }
    }

    /// Whether it may advance this sequence, which may be [`ANY_SEQUENCE`].
    pub fn may_advance(&self, sequence: Oid) -> bool {
        let is_listed = self.sequences.iter().any(|&known| known == sequence || known == ANY_SEQUENCE);
        self.advances_sequence && (is_listed || self.sequences.is_empty() || sequence == ANY_SEQUENCE)
    }

    pub fn merge(&mut self, other: &Self) {
        unite(&mut self.settings, &other.settings);
        unite(&mut self.settings_read, &other.settings_read);
        unite(&mut self.sequences, &other.sequences);
        self.unknown_settings |= other.unknown_settings;
        self.session_lock |= other.session_lock;
        self.transaction_lock |= other.transaction_lock;
        self.temporary |= other.temporary;
        self.notifies |= other.notifies;
        self.changes_keys |= other.changes_keys;
        self.fires_in_router |= other.fires_in_router;
        self.shares_clock |= other.shares_clock;
        self.stages_policies |= other.stages_policies;
        self.exports_snapshot |= other.exports_snapshot;
        self.advances_sequence |= other.advances_sequence;
        self.reads_currval |= other.reads_currval;
        self.hidden_state |= other.hidden_state;
    }

    pub fn changes_settings(&self) -> bool {
        self.unknown_settings || !self.settings.is_empty()
    }

    /// Whether the router has work to do around the statement, for a trigger.
    pub fn needs_router(&self) -> bool {
        self.fires_in_router || self.shares_clock
    }

    /// Drops the effects that matter only for where a statement runs, or for how its transaction commits.
    pub fn left_on_connection(self) -> Self {
        Self {
            transaction_lock: false,
            temporary: false,
            notifies: false,
            changes_keys: false,
            fires_in_router: false,
            shares_clock: false,
            ..self
        }
    }

    /// Ignores `nextval`, `currval` and reads of settings, since any pooled connection can be made ready for those.
    pub fn is_empty(&self) -> bool {
        let (sequences, settings_read) = (Vec::new(), Vec::new());
        Self {
            advances_sequence: false,
            sequences,
            reads_currval: false,
            settings_read,
            stages_policies: false,
            ..self.clone()
        } == Self::default()
    }
}

fn unite<T: Clone + Ord>(own: &mut Vec<T>, other: &[T]) {
    if !other.is_empty() {
        own.extend_from_slice(other);
        own.sort_unstable();
        own.dedup();
    }
}
