//! Finds the shard of a statement that names rows by unique values, and checks afterwards that they were there.
//!
//! Either of two things proves that. The statement has returned or changed a row for each value, so a guess costs
//! nothing if it is right. Or else each value's claim was the same before and after the statement.

pub(crate) mod claims;
mod located;
mod owner;

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::fast::{FixedState, RandomState};
use quick_cache::UnitWeighter;
use quick_cache::sync::Cache;

pub use self::located::Located;
use self::owner::owner;
use shardwire_base::error::Result;
use shardwire_base::placement::{Key, ShardId, ShardSet};
use shardwire_cluster::shard::Health;
use shardwire_planner::look_up::{LookUp, Work};
use shardwire_planner::{Arguments, Destination};
use shardwire_txn::transaction::Transaction;

const MOST_REMEMBERED: usize = 500_000;
/// After the claims have been read this often in vain, all shards are asked.
const MOST_LOCATIONS: usize = 3;

/// Where the rows of unique values were last found, by a hash of the index and the value. Entries are only guesses. An
/// integer on the shard whose sequence drew it needs none.
pub struct RowLocations(Cache<u64, ShardId, UnitWeighter, RandomState>);

/// The state of one execution.
pub struct Search {
    look_up: Arc<LookUp>,
    values: Vec<Key<'static>>,
    /// Where the statement's shard keys send it.
    keyed: Destination,
    guessed: ShardSet,
    /// The shard with the claim is down, so the others are tried one by one.
    is_probing: bool,
    locations: usize,
    /// The claims as they were before the present attempt.
    located: Option<Located>,
}

pub enum Attempt {
    /// Run the statement on this shard, and then ask [`Search::is_exact`].
    Relay(ShardId),
    /// Plan the statement, for all shards unless its rows were located.
    Plan(Option<Located>),
}

impl Default for RowLocations {
    fn default() -> Self {
        Self(Cache::with(
            MOST_REMEMBERED,
            MOST_REMEMBERED as u64,
            UnitWeighter,
            RandomState::default(),
            Default::default(),
        ))
    }
}

impl RowLocations {
    fn guess(&self, key: &str, value: &Key, shards: usize) -> Option<ShardId> {
        let remembered = self.0.get(&FixedState::default().hash_one((key, value)));
        remembered.filter(|shard| shard.index() < shards).or_else(|| drawn_on(value, shards))
    }

    fn remember(&self, key: &str, value: &Key, holder: Option<ShardId>, shards: usize) {
        let hash = FixedState::default().hash_one((key, value));
        match holder.filter(|_| holder != drawn_on(value, shards)) {
            Some(holder) => self.0.insert(hash, holder),
            None => _ = self.0.remove(&hash),
        }
    }
}

fn drawn_on(value: &Key, shards: usize) -> Option<ShardId> {
    matches!(value, Key::Integer(_)).then(|| owner(value, shards))
}

impl Search {
    /// `None` if these values confine nothing.
    pub fn new(look_up: &Arc<LookUp>, arguments: &Arguments, txn: &Transaction) -> Option<Self> {
        let keyed = look_up.rest.destination(arguments, &txn.topology().map);
        let values = match &look_up.unique {
            Some(unique) => unique.read(arguments)?,
            None => Vec::new(),
        };
        if look_up.backoff.as_ref().is_some_and(|backoff| !backoff.allows_attempt()) {
            return None;
        }
        let (look_up, guessed) = (Arc::clone(look_up), ShardSet::default());
        (keyed != Destination::Distributed || look_up.is_single_table).then_some(Self {
            look_up,
            values,
            keyed,
            guessed,
            is_probing: false,
            locations: 0,
            located: None,
        })
    }

    pub fn look_up(&self) -> &LookUp {
        &self.look_up
    }

    /// Whether an attempt may change something although it is not exact.
    pub fn needs_savepoint(&self) -> bool {
        match self.look_up.work {
            Work::Write { has_triggers, .. } => has_triggers || self.values.len() > 1,
            work => work == Work::SeveralWrites,
        }
    }

    /// The next shard to try without reading claims.
    pub fn guess(&mut self, known: &RowLocations, txn: &Transaction) -> Option<ShardId> {
        if self.locations > 0 || !self.can_relay() || self.proving_rows().is_none() {
            return None;
        }
        let shards = &txn.topology().shards;
        let is_worth_trying = |shard: &ShardId| {
            !self.guessed.contains(*shard) && shards.get(shard.index()).is_some_and(|it| it.health() == Health::Up)
        };
        let shard = match self.keyed {
            Destination::Shard(shard) if self.values.is_empty() => Some(shard).filter(|_| self.guessed.is_empty()),
            Destination::Shard(shard) => Some(shard).filter(is_worth_trying),
            _ if self.is_probing => shards.iter().map(|shard| shard.id).find(is_worth_trying),
            _ if self.guessed.is_empty() => self.likely_shard(known, txn).filter(is_worth_trying),
            _ => None,
        };
        self.guessed.extend(shard);
        shard
    }

    /// For when the claims cannot be reached. Returns whether [`Self::guess`] may now have more to try.
    pub fn start_probing(&mut self) -> bool {
        self.proving_rows().is_some() && !std::mem::replace(&mut self.is_probing, true)
    }

    /// The shards that [`Self::locate`] asks.
    pub fn owners(&self, txn: &Transaction) -> ShardSet {
        claims::owners(&self.values, txn)
    }

    /// Reads the claims, and says what follows from them.
    pub async fn locate(&mut self, known: &RowLocations, txn: &mut Transaction) -> Result<Attempt> {
        self.located = None;
        let Some(unique) = self.look_up.unique.as_ref().filter(|_| self.locations < MOST_LOCATIONS) else {
            return Ok(Attempt::Plan(None));
        };
        let located = Located::read(&self.look_up, self.values.clone(), txn).await?;
        self.locations += 1;
        let Some(located) = located else { return Ok(Attempt::Plan(None)) };
        for (value, holder) in self.values.iter().zip(located.holders()) {
            known.remember(&unique.key, value, holder, txn.topology().map.shard_count());
        }
        let mut shards = located.shards().clone();
        if let Destination::Shard(shard) = self.keyed {
            shards.insert(shard);
        }
        if shards.is_empty() {
            shards.insert(txn.any_shard());
        }
        Ok(match shards.only().filter(|_| self.can_relay()) {
            Some(shard) => {
                self.located = Some(located);
                Attempt::Relay(shard)
            }
            None => Attempt::Plan(Some(located).filter(|_| self.look_up.is_single_table)),
        })
    }

    /// Whether this many rows of a result prove that its shard had all the rows.
    pub fn is_proved_by(&self, rows: usize) -> bool {
        self.proving_rows().is_some_and(|needed| rows >= needed)
    }

    /// Whether an attempt that has returned or changed this many rows gave the whole answer.
    pub async fn is_exact(&self, rows: usize, txn: &mut Transaction) -> Result<bool> {
        match &self.located {
            _ if self.is_proved_by(rows) => Ok(true),
            Some(located) => Box::pin(located.still_holds(txn)).await,
            None => Ok(false),
        }
    }

    fn proving_rows(&self) -> Option<usize> {
        self.look_up.unique.as_ref().map_or(Some(0), |unique| unique.proving_rows(self.values.len()))
    }

    fn can_relay(&self) -> bool {
        // The rows that such a write returns may be too many to hold back.
        let returns_many = matches!(self.look_up.work, Work::Write { returns_rows: true, .. }) && self.values.len() > 1;
        self.keyed != Destination::Distributed && !returns_many
    }

    fn likely_shard(&self, known: &RowLocations, txn: &Transaction) -> Option<ShardId> {
        let held = txn.held().only();
        // A transaction with one shard's snapshot would fail on any other.
        if held.is_some() && txn.has_snapshots() {
            return held;
        }
        let (Some(unique), false) = (&self.look_up.unique, self.values.is_empty()) else {
            return Some(txn.any_shard());
        };
        let shards = txn.topology().map.shard_count();
        let mut guesses = self.values.iter().map(|value| known.guess(&unique.key, value, shards).or(held));
        let first = guesses.next()?;
        first.filter(|_| guesses.all(|guess| guess == first))
    }
}
