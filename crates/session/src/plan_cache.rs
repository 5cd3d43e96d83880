//! Routes by the shape of a statement, and distributed plans by its exact text. Bounded in bytes.
//!
//! A key holds everything that planning read, so nothing is ever invalidated: old entries just age out.

use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use foldhash::fast::RandomState;
use quick_cache::Weighter;
use quick_cache::sync::Cache;

use super::prepared::Prepared;
use shardwire_base::wire::Description;
use shardwire_planner::Plan;
use shardwire_planner::Route;
use shardwire_sql::digest::Digest;
use shardwire_sql::lexer::{Kind, Statement};
use shardwire_txn::settings::Settings;
use shardwire_txn::transaction::Transaction;

/// A longer statement is mostly data, and is unlikely to come again.
pub const LONGEST_CACHED_TEXT: usize = 128 << 10;
/// The key and the slot, those that the cache remembers of evicted entries, and room for its tables to grow.
const ENTRY_BYTES: usize = 512;

/// A longer text is lexed each time that it is parsed.
const LONGEST_SHARED_TEXT: usize = 4 << 10;

pub struct PlanCache {
    plans: Cache<Key, Entry, Weigh, RandomState>,
    /// Unnamed statements by a quick hash of their text, since many drivers parse the same one for every call.
    unnamed: Cache<u64, Arc<Prepared>, Weigh, RandomState>,
    hasher: RandomState,
}

/// How a statement over several shards runs, and what it returns.
pub struct Distribution {
    pub plan: Arc<Plan>,
    pub description: Option<Arc<Description>>,
}

/// What a plan depends on besides its statement.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub settings: &'a Settings,
    pub generation: u64,
}

impl<'a> Scope<'a> {
    #[inline]
    pub fn of(txn: &'a Transaction) -> Self {
        Self { settings: txn.settings(), generation: txn.catalog().generation }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    statement: u128,
    types: u128,
    settings: u128,
    generation: u64,
    level: Level,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Level {
    RouteByShape,
    RouteByText,
    Distribution,
}

#[derive(Clone)]
enum Entry {
    Route(Arc<Route>),
    /// The route depends on the values of the literals.
    SeeText,
    Distribution(Arc<Distribution>),
}

#[derive(Clone)]
struct Weigh;

impl Weighter<Key, Entry> for Weigh {
    fn weight(&self, _: &Key, entry: &Entry) -> u64 {
        let own = match entry {
            Entry::Route(route) => route.weight(),
            Entry::SeeText => 0,
            Entry::Distribution(distribution) => {
                let columns = distribution.description.iter().flat_map(|told| told.columns.iter().flatten());
                distribution.plan.weight()
                    + columns.map(|column| size_of_val(column) + column.name.len()).sum::<usize>()
            }
        };
        // Plans are many small allocations, which the allocator rounds up.
        (own + own / 2 + ENTRY_BYTES) as u64
    }
}

impl Weighter<u64, Arc<Prepared>> for Weigh {
    fn weight(&self, _: &u64, prepared: &Arc<Prepared>) -> u64 {
        let statement = prepared.statement();
        (size_of::<Prepared>() + 5 * statement.text.len() + ENTRY_BYTES) as u64
    }
}

fn bounded<K: Eq + Hash, V: Clone>(bytes: usize) -> Cache<K, V, Weigh, RandomState>
where
    Weigh: Weighter<K, V>,
{
    Cache::with(bytes / (2 * ENTRY_BYTES), bytes as u64, Weigh, RandomState::default(), Default::default())
}

impl Key {
    #[inline]
    fn new(level: Level, statement: &Statement<'_>, types: &[u32], scope: Scope<'_>) -> Self {
        let Scope { settings, generation } = scope;
        Self {
            statement: if level == Level::RouteByShape { statement.shape } else { Digest::of(statement.sql()) },
            types: if types.iter().all(|&oid| oid == 0) { 0 } else { Digest::of(types) },
            settings: settings.search_path_digest ^ if level == Level::Distribution { settings.meaning } else { 0 },
            generation,
            level,
        }
    }
}

impl PlanCache {
    pub fn new(bytes: usize) -> Self {
        Self { plans: bounded(bytes - bytes / 8), unnamed: bounded(bytes / 8), hasher: RandomState::default() }
    }

    #[inline]
    pub fn unnamed(&self, sql: &str, types: &[u32]) -> Option<Arc<Prepared>> {
        let found = self.unnamed.get(&self.hasher.hash_one((sql, types)))?;
        (found.statement().text == sql && found.types() == types).then_some(found)
    }

    /// Text without parameters is likely to hold values, and not to come again.
    pub fn keep_unnamed(&self, prepared: &Arc<Prepared>) {
        let statement = prepared.statement();
        let is_reusable =
            prepared.command.is_some() || statement.tokens.iter().any(|token| token.kind == Kind::Parameter);
        if is_reusable && statement.text.len() <= LONGEST_SHARED_TEXT {
            self.unnamed.insert(self.hasher.hash_one((statement.text, prepared.types())), Arc::clone(prepared));
        }
    }

    #[inline]
    pub fn route(&self, statement: &Statement<'_>, types: &[u32], scope: Scope<'_>) -> Option<Arc<Route>> {
        let entry = match self.plans.get(&Key::new(Level::RouteByShape, statement, types, scope))? {
            Entry::SeeText => self.plans.get(&Key::new(Level::RouteByText, statement, types, scope))?,
            entry => entry,
        };
        if let Entry::Route(route) = entry { Some(route) } else { None }
    }

    pub fn keep_route(&self, statement: &Statement<'_>, types: &[u32], scope: Scope<'_>, route: &Arc<Route>) {
        let mut level = Level::RouteByShape;
        if route.reads_literals {
            self.keep(level, statement, types, scope, Entry::SeeText);
            level = Level::RouteByText;
        }
        self.keep(level, statement, types, scope, Entry::Route(Arc::clone(route)));
    }

    pub fn distribution(
        &self,
        statement: &Statement<'_>,
        types: &[u32],
        scope: Scope<'_>,
    ) -> Option<Arc<Distribution>> {
        let entry = self.plans.get(&Key::new(Level::Distribution, statement, types, scope))?;
        if let Entry::Distribution(distribution) = entry { Some(distribution) } else { None }
    }

    pub fn keep_distribution(
        &self,
        statement: &Statement<'_>,
        types: &[u32],
        scope: Scope<'_>,
        made: &Arc<Distribution>,
    ) {
        self.keep(Level::Distribution, statement, types, scope, Entry::Distribution(Arc::clone(made)));
    }

    fn keep(&self, level: Level, statement: &Statement<'_>, types: &[u32], scope: Scope<'_>, entry: Entry) {
        if statement.sql().len() <= LONGEST_CACHED_TEXT {
            self.plans.insert(Key::new(level, statement, types, scope), entry);
        }
    }
}
