//! Caches routes by a statement's shape, and distributed plans by its exact text, within a limit in bytes.
//!
//! A key holds everything that planning read, so nothing is ever invalidated: old entries just age out.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::fast::RandomState;
use quick_cache::Weighter;
use quick_cache::sync::Cache;

use shardwire_base::wire::Description;
use shardwire_planner::Plan;
use shardwire_planner::Route;
use shardwire_sql::digest::Digest;
use shardwire_sql::lexer::Statement;
use shardwire_txn::settings::Settings;
use shardwire_txn::transaction::Transaction;

/// A longer statement is mostly data, and is unlikely to come again.
pub const LONGEST_CACHED_TEXT: usize = 128 << 10;
/// The bytes that an entry costs besides its value: its key and slot, the keys of evicted entries that the cache
/// remembers, and room for the hash tables to grow.
pub const ENTRY_BYTES: usize = 512;

/// How long a plan that was chosen by statistics or rights is used.
const PERISHABLE_AGE: Duration = Duration::from_secs(10);

pub struct PlanCache {
    plans: Cache<PlanKey, CachedPlan, Weigh, RandomState>,
}

/// How a statement over several shards runs, and what it returns.
pub struct DescribedPlan {
    pub plan: Plan,
    pub description: Option<Arc<Description>>,
    pub made: Instant,
}

/// What a plan depends on besides its statement.
#[derive(Clone, Copy)]
pub struct PlanScope<'a> {
    pub settings: &'a Settings,
    pub generation: u64,
    /// The role that the client's connections log in as, if not that of the shards' URLs.
    pub login: Option<&'a str>,
}

impl<'a> PlanScope<'a> {
    #[inline]
    pub fn of(txn: &'a Transaction) -> Self {
        Self {
            settings: txn.settings(),
            generation: txn.catalog().generation,
            login: txn.login().map(|login| &*login.role),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct PlanKey {
    statement: u128,
    types: u128,
    settings: u128,
    generation: u64,
    level: KeyLevel,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum KeyLevel {
    RouteByShape,
    RouteByText,
    PlanByText,
}

#[derive(Clone)]
enum CachedPlan {
    Route(Arc<Route>),
    /// The route depends on the values of the literals, so it is cached under the statement's exact text.
    SeeText,
    DescribedPlan(Arc<DescribedPlan>),
}

#[derive(Clone)]
struct Weigh;

impl Weighter<PlanKey, CachedPlan> for Weigh {
    fn weight(&self, _: &PlanKey, entry: &CachedPlan) -> u64 {
        let own = match entry {
            CachedPlan::Route(route) => route.weight(),
            CachedPlan::SeeText => 0,
            CachedPlan::DescribedPlan(described) => {
                let columns = described.description.iter().flat_map(|told| told.columns.iter().flatten());
                described.plan.weight() + columns.map(|column| size_of_val(column) + column.name.len()).sum::<usize>()
            }
        };
        // Plans are many small allocations, which the allocator rounds up.
        (own + own / 2 + ENTRY_BYTES) as u64
    }
}

impl PlanKey {
    #[inline]
    fn new(level: KeyLevel, statement: &Statement<'_>, types: &[u32], scope: PlanScope<'_>) -> Self {
        let PlanScope { settings, generation, login } = scope;
        Self {
            statement: if level == KeyLevel::RouteByShape { statement.shape } else { Digest::of(statement.sql()) },
            types: if types.iter().all(|&oid| oid == 0) { 0 } else { Digest::of(types) },
            settings: settings.search_path_digest
                ^ if level == KeyLevel::PlanByText { Digest::of((settings.meaning, login)) } else { 0 },
            generation,
            level,
        }
    }
}

impl PlanCache {
    pub fn new(bytes: usize) -> Self {
        let entries = bytes / (2 * ENTRY_BYTES);
        Self { plans: Cache::with(entries, bytes as u64, Weigh, RandomState::default(), Default::default()) }
    }

    #[inline]
    pub fn route(&self, statement: &Statement<'_>, types: &[u32], scope: PlanScope<'_>) -> Option<Arc<Route>> {
        let entry = match self.plans.get(&PlanKey::new(KeyLevel::RouteByShape, statement, types, scope))? {
            CachedPlan::SeeText => self.plans.get(&PlanKey::new(KeyLevel::RouteByText, statement, types, scope))?,
            entry => entry,
        };
        if let CachedPlan::Route(route) = entry { Some(route) } else { None }
    }

    pub fn keep_route(&self, statement: &Statement<'_>, types: &[u32], scope: PlanScope<'_>, route: &Arc<Route>) {
        let mut level = KeyLevel::RouteByShape;
        if route.reads_literals {
            self.keep(level, statement, types, scope, CachedPlan::SeeText);
            level = KeyLevel::RouteByText;
        }
        self.keep(level, statement, types, scope, CachedPlan::Route(Arc::clone(route)));
    }

    pub fn plan(&self, statement: &Statement<'_>, types: &[u32], scope: PlanScope<'_>) -> Option<Arc<DescribedPlan>> {
        let entry = self.plans.get(&PlanKey::new(KeyLevel::PlanByText, statement, types, scope))?;
        let CachedPlan::DescribedPlan(described) = entry else { return None };
        (!described.plan.is_perishable || described.made.elapsed() < PERISHABLE_AGE).then_some(described)
    }

    pub fn keep_plan(&self, statement: &Statement<'_>, types: &[u32], scope: PlanScope<'_>, made: &Arc<DescribedPlan>) {
        self.keep(KeyLevel::PlanByText, statement, types, scope, CachedPlan::DescribedPlan(Arc::clone(made)));
    }

    fn keep(&self, level: KeyLevel, statement: &Statement<'_>, types: &[u32], scope: PlanScope<'_>, entry: CachedPlan) {
        if statement.sql().len() <= LONGEST_CACHED_TEXT {
            self.plans.insert(PlanKey::new(level, statement, types, scope), entry);
        }
    }
}
