//! Turns the logical tree into fragments and exchanges, from the tables upward.
//!
//! Each operator is added to the SQL of its input for as long as shards can compute it from their own rows. Where they
//! cannot, that SQL is closed as a fragment, and an exchange takes its rows to where the operator can run.

mod aggregate;
mod candidates;
mod combine;
mod cte;
mod estimate;
mod exchange;
mod expr;
mod join;
mod leaf;
mod lock;
mod look_up;
mod matches;
mod merge;
mod modify;
mod order;
mod query;
mod rows;
mod search;
mod select;
mod strategy;
mod view;

use foldhash::HashMap;

use self::cte::PlannedCte;
use self::look_up::Nest;
use super::Sql;
use super::logical::{Body, Conjunct, Count, Shared, Tree, Trust};
use super::plan::{Exchange, Extent, Merge, Steps};
use crate::bind::{Graph, SplitKey, Spread, Var};
use crate::{Context, Footprint, Probes, clock};
use shardwire_base::error::Result;

/// Where rows are.
#[derive(Clone)]
enum Site {
    /// Any shard can compute them all, with the same result.
    Any,
    /// They are computed once, on the shard that finishes the plan.
    One,
    /// Each shard computes its own, and together they are all the rows, once each.
    Split { keys: Vec<SplitKey>, extent: Extent },
}

/// How the part of the tree that is being planned may use shards.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    /// It runs by itself, wherever that is cheapest.
    Distribute,
    /// Binding has proved that each shard has all the rows that it needs.
    Colocated,
    /// It runs as a part of something else, so what it reads must be brought there.
    Collect(Reader),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Reader {
    OneShard,
    EachShard,
}

/// A whole query, and where it runs.
struct Subplan {
    sql: Sql,
    site: Site,
    /// The router must still put the shards' rows together this way.
    merge: Option<Merge>,
    is_sorted: bool,
}

struct Planner<'a, 't> {
    context: Context<'a>,
    probes: &'t mut Probes,
    shared: &'t Shared,
    graph: Graph,
    /// Those of the client's parameters, and of the clock's.
    types: Vec<u32>,
    /// The statement's, which tells which shard to ask for estimates.
    footprint: Footprint,
    trust: Trust,
    mode: Mode,
    /// The owner of the view that is being planned, if the client's rights would not do.
    role: Option<String>,
    view_depth: usize,
    checks: Vec<String>,
    /// How each column is written at this point of the plan.
    names: HashMap<Var, String>,
    aliases: usize,
    exchanges: Vec<Exchange>,
    /// The exchange and the column that hold all the values of a column that matter.
    providers: HashMap<Var, (usize, usize)>,
    ctes: HashMap<usize, PlannedCte>,
    cte_depth: usize,
    finished_ctes: usize,
    /// The statement can be run twice without a different result or a second effect.
    is_repeatable: bool,
    changes_rows: bool,
    /// What is being planned runs inside a data change, which takes a later snapshot than the exchanges before it. So it
    /// must read no table where it runs.
    is_late: bool,
    /// The item of `FROM` with the values that the subquery being planned is looked up for.
    look_up_values: Option<Sql>,
    /// By [`Select::id`](super::logical::Select::id): rows that were looked up for it, and what its reader passes down.
    nests: HashMap<usize, Nest>,
    pushed_filters: HashMap<usize, Vec<Conjunct>>,
    pushed_limits: HashMap<usize, Count>,
    /// What is being planned runs again for each row of a query around it.
    is_rescanned: bool,
    searches: HashMap<*const super::logical::Leaf, search::LeafSearch>,
    /// The locked tables of a join that runs once for each.
    locked: HashMap<*const super::logical::Leaf, lock::LockedRows>,
}

pub fn plan(
    tree: &Tree,
    context: &Context,
    probes: &mut Probes,
    footprint: Footprint,
    trust: Trust,
    finishes_at_home: bool,
) -> Result<Steps> {
    let mut plan = |is_late| plan_once(tree, context, probes, footprint.clone(), trust, is_late);
    let (mut steps, reads_late) = plan(false)?;
    if reads_late && !steps.exchanges.is_empty() {
        match plan(true) {
            // Rows that it locks, or knows by their `ctid`, cannot be moved.
            Err(refusal) if refusal.is_refusal() => {}
            planned => steps = planned?.0,
        }
    }
    Ok(Steps { finishes_at_home, ..steps })
}

/// Also returns whether the root is a data change that reads other tables than its target.
fn plan_once(
    tree: &Tree,
    context: &Context,
    probes: &mut Probes,
    footprint: Footprint,
    trust: Trust,
    is_late: bool,
) -> Result<(Steps, bool)> {
    let clock = if tree.reads_clock { &clock::TYPES[..] } else { &[] };
    let mut planner = Planner {
        context: *context,
        probes,
        shared: &tree.shared,
        graph: tree.graph.clone(),
        types: [context.parameter_types, clock].concat(),
        footprint,
        trust,
        mode: Mode::Distribute,
        role: None,
        view_depth: 0,
        checks: Vec::new(),
        names: HashMap::default(),
        aliases: 0,
        exchanges: Vec::new(),
        providers: HashMap::default(),
        ctes: HashMap::default(),
        cte_depth: 0,
        finished_ctes: 0,
        is_repeatable: tree.is_repeatable,
        changes_rows: matches!(tree.root.body, Body::Modify(_)),
        is_late,
        look_up_values: None,
        nests: HashMap::default(),
        pushed_filters: HashMap::default(),
        pushed_limits: HashMap::default(),
        is_rescanned: false,
        searches: HashMap::default(),
        locked: HashMap::default(),
    };
    let root = planner.unmerged_query(&tree.root)?;
    let reads_late = planner.changes_rows && root.sql.has_scan();
    let root = planner.fragment(root)?;
    if planner.probes.is_explaining {
        planner.estimate_exchanges(planner.exchanges.len())?;
    }
    let exchanges = Steps::connect(planner.exchanges, &root);
    let (checks, reads_clock) = (planner.checks, tree.reads_clock);
    Ok((Steps { checks, reads_clock, exchanges, root, finishes_at_home: false }, reads_late))
}

impl Site {
    /// Where binding found that rows can be computed as they stand, if anywhere.
    fn of(spread: &Spread, footprint: &Footprint) -> Option<Self> {
        match spread {
            Spread::Split(keys) => Some(Self::Split { keys: keys.clone(), extent: Extent::Tables(footprint.clone()) }),
            Spread::Whole(needs) if needs.is_empty() => Some(Self::Any),
            _ => None,
        }
    }

    fn is_split(&self) -> bool {
        matches!(self, Self::Split { .. })
    }

    fn is_any(&self) -> bool {
        matches!(self, Self::Any)
    }

    fn keys(&self) -> &[SplitKey] {
        match self {
            Self::Split { keys, .. } => keys,
            _ => &[],
        }
    }

    /// The same rows under other columns; each pair is an old column and a new one.
    fn renamed(self, pairs: impl Iterator<Item = (Var, Var)>) -> Self {
        let Self::Split { keys, extent } = self else { return self };
        let rename = |(old, var): (Var, Var)| {
            keys.iter().filter(move |key| key.var == old).map(move |key| SplitKey { var, ..*key })
        };
        Self::Split { keys: pairs.flat_map(rename).collect(), extent }
    }

    /// For rows that could come out differently each time that they are computed.
    fn computed_once(self) -> Self {
        if self.is_any() { Self::One } else { self }
    }
}

impl Subplan {
    fn new(sql: Sql, site: Site) -> Self {
        Self { sql, site, merge: None, is_sorted: false }
    }
}

impl Planner<'_, '_> {
    fn in_mode<T>(&mut self, mode: Mode, plan: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let before = (self.mode, self.is_late);
        (self.mode, self.is_late) = (mode, self.is_late && mode != Mode::Distribute);
        let planned = plan(self);
        (self.mode, self.is_late) = before;
        planned
    }

    /// A name for a subquery in `FROM`.
    fn alias(&mut self) -> String {
        self.aliases += 1;
        format!("\"#r{}\"", self.aliases)
    }

    fn new_column(&mut self) -> Var {
        self.graph.add(Default::default())
    }

    /// The keys of these rows that the column equals.
    fn keys_of<'s>(&self, site: &'s Site, var: Var) -> impl Iterator<Item = &'s SplitKey> + use<'s> {
        let equivalent = self.shared.equivalents.get(&var).copied();
        site.keys().iter().filter(move |key| key.var == var || Some(key.var) == equivalent)
    }

    /// Whether rows that agree on these columns are all on one shard.
    fn keeps_together(&self, site: &Site, vars: &[Var]) -> bool {
        !site.is_split() || vars.iter().any(|&var| self.keys_of(site, var).any(|key| key.is_never_null))
    }

    /// Whether what binding found to need `spread` can be evaluated for each of these rows, where it is.
    fn meets(&self, site: &Site, spread: &Spread) -> bool {
        let Spread::Whole(needs) = spread else { return false };
        needs.iter().all(|need| {
            let mut keys = need.vars.iter().flat_map(|&var| self.keys_of(site, var));
            keys.any(|key| key.colo == need.colo && (key.is_never_null || !need.is_never_null))
        })
    }
}

/// The name of a column in the planner's own subqueries.
fn column_name(var: Var) -> String {
    format!("\"#{}\"", var.0)
}
