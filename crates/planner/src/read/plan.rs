//! The physical plan: fragments of SQL that shards run, and the exchanges that carry rows from one to the next.

use std::collections::BTreeMap;

use super::Sql;
use crate::{Arguments, Footprint, Transport};
use shardwire_base::placement::{ColoId, KeyType, ShardMap, ShardSet};

#[derive(Debug)]
pub struct Steps {
    /// Statements that only check the client's rights on a view.
    pub checks: Vec<String>,
    /// The fragments take the clock's parameters after the statement's own.
    pub reads_clock: bool,
    /// They run in the order of their numbers, each to its end.
    pub exchanges: BTreeMap<usize, Exchange>,
    pub root: Fragment,
    /// The fragments that run on one shard must run on the home shard.
    pub finishes_at_home: bool,
}

#[derive(Debug)]
pub struct Fragment {
    pub sql: Sql,
    /// The shards that each run it for their own rows. `None` if it runs once, on the shard that finishes the plan.
    pub extent: Option<Extent>,
    /// Without this, the shards' rows are passed on as they come.
    pub merge: Option<Merge>,
    /// The owner of the view that it is part of, if the client's rights would not do.
    pub role: Option<String>,
    pub estimated_rows: Option<f64>,
    /// It is expected to give few rows, and can be run again if it does not.
    pub is_likely_small: bool,
}

#[derive(Debug)]
pub struct Exchange {
    pub source: Fragment,
    pub delivery: Delivery,
    pub transport: Transport,
    /// The columns whose values are keys that say where later fragments run.
    pub keys: Vec<KeyField>,
    /// The exchanges whose fragments read these rows. `None` stands for the root.
    pub readers: Vec<Option<usize>>,
    /// Postgres would compute these rows only if they are read, so an error in them must wait until then.
    pub is_on_demand: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// Every reader gets all rows: a gather if that is one shard, or else a broadcast.
    All,
    /// Each row goes to the owner of this one of [`Exchange::keys`].
    ByKey(usize),
    /// Each shard gets its own rows back, so that they are computed only once.
    Back,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyField {
    pub column: usize,
    pub colo: ColoId,
    pub key_type: KeyType,
}

/// The shards that may have rows of a fragment. It may give too many, never too few.
#[derive(Clone, Debug)]
pub enum Extent {
    Tables(Footprint),
    /// The owners of the values in one of an exchange's [`Exchange::keys`].
    Owners {
        exchange: usize,
        key: usize,
        colo: ColoId,
    },
    AnyOf(Vec<Extent>),
    AllOf(Vec<Extent>),
    Everywhere,
}

/// How the router puts the shards' rows in order, and cuts them to a page.
#[derive(Debug)]
pub struct Merge {
    /// Without any, rows are passed on as they come.
    pub keys: Vec<SortKey>,
    /// With keys: the columns that are passed on, and the binary ones after them that are not.
    pub width: usize,
    pub hidden: usize,
    pub limit: Option<Number>,
    pub offset: Option<Number>,
    pub locking: Option<Locking>,
}

/// A read that locks a limited number of rows. Its SQL has [`Part::RowCount`](super::Part::RowCount).
#[derive(Debug)]
pub struct Locking {
    pub skips_locked: bool,
    /// Set, in place of sort keys, for an order that only Postgres knows.
    pub ranking: Option<Ranking>,
    pub candidates: Option<Box<Candidates>>,
}

/// Queries that find rows without locking them, and then lock only those that come first among all shards.
#[derive(Debug)]
pub struct Candidates {
    /// It has the columns of the read, but the first is a `ctid` as text and only the hidden ones have values.
    pub search: Sql,
    /// The read itself, for the rows at [`Part::RowIds`](super::Part::RowIds).
    pub lock: Sql,
}

/// A query that takes the hidden columns of rows as arrays, and returns those rows' numbers in order.
#[derive(Debug)]
pub struct Ranking {
    pub sql: String,
    pub transport: Transport,
}

#[derive(Clone, Copy, Debug)]
pub struct SortKey {
    /// Among the hidden columns.
    pub column: usize,
    pub order: Order,
    pub descending: bool,
    pub nulls_first: bool,
}

/// The orders that the router knows exactly, by binary format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    Signed,
    Bytes,
    Float,
    Numeric,
    Interval,
}

#[derive(Clone, Copy, Debug)]
pub enum Number {
    Constant(i64),
    /// Counted from 0, and of an integer type.
    Parameter(usize),
    /// The one `bigint` that this exchange carries.
    Input(usize),
}

/// The owners of an exchange's keys, if that has run.
pub type KnownOwners<'k> = &'k dyn Fn(usize, usize) -> Option<ShardSet>;

impl Extent {
    /// A chain of CTEs that each read the last one twice would double an extent at every link.
    const MOST_PARTS: usize = 256;

    pub(super) fn any_of(parts: Vec<Self>) -> Self {
        Self::AnyOf(parts).bounded()
    }

    pub(super) fn and(self, other: Self) -> Self {
        Self::AllOf(vec![self, other]).bounded()
    }

    fn bounded(self) -> Self {
        let mut parts = 0;
        self.each(&mut |_| parts += 1);
        if parts > Self::MOST_PARTS { Self::Everywhere } else { self }
    }

    pub(super) fn each<'e>(&'e self, visit: &mut dyn FnMut(&'e Self)) {
        visit(self);
        if let Self::AnyOf(parts) | Self::AllOf(parts) = self {
            parts.iter().for_each(|part| part.each(visit));
        }
    }

    /// Whether the statement's values name the keys of its rows.
    pub(super) fn is_keyed(&self) -> bool {
        match self {
            Self::Tables(footprint) => footprint.is_keyed(),
            Self::AnyOf(parts) => parts.iter().all(Self::is_keyed),
            Self::AllOf(parts) => parts.iter().any(Self::is_keyed),
            Self::Owners { .. } | Self::Everywhere => false,
        }
    }

    pub fn shards(&self, arguments: &Arguments, map: &ShardMap, owners: KnownOwners) -> ShardSet {
        let each = |parts: &[Self]| parts.iter().map(|part| part.shards(arguments, map, owners)).collect::<Vec<_>>();
        match self {
            Self::Tables(footprint) => footprint.possible_shards(arguments, map),
            Self::Owners { exchange, key, colo } => {
                owners(*exchange, *key).unwrap_or_else(|| map.shards_of(*colo).clone())
            }
            Self::AnyOf(parts) => each(parts).iter().flat_map(ShardSet::iter).collect(),
            Self::AllOf(parts) => {
                let sets = each(parts);
                map.all_shards().iter().filter(|&shard| sets.iter().all(|set| set.contains(shard))).collect()
            }
            Self::Everywhere => map.all_shards().clone(),
        }
    }
}

impl Fragment {
    /// The exchanges that must have run before it.
    pub(super) fn dependencies(&self) -> Vec<usize> {
        let mut found: Vec<usize> = self.sql.inputs().collect();
        let numbers = self.merge.iter().flat_map(|merge| [merge.limit, merge.offset]);
        found.extend(
            numbers.filter_map(|number| if let Some(Number::Input(input)) = number { Some(input) } else { None }),
        );
        self.extent.iter().for_each(|extent| {
            extent.each(&mut |part| {
                found.extend(if let Extent::Owners { exchange, .. } = part { Some(*exchange) } else { None })
            });
        });
        found.sort_unstable();
        found.dedup();
        found
    }

    fn weight(&self) -> usize {
        let mut extent = 0;
        self.extent.iter().for_each(|whole| {
            whole.each(&mut |part| {
                extent += size_of::<Extent>() + if let Extent::Tables(tables) = part { tables.weight() } else { 0 }
            });
        });
        let candidates = self.merge.iter().filter_map(|merge| merge.locking.as_ref()?.candidates.as_ref());
        let candidates: usize = candidates.map(|queries| queries.search.bytes() + queries.lock.bytes()).sum();
        size_of::<Self>() + 2 * self.sql.bytes() + extent + candidates
    }
}

impl Steps {
    /// Keeps only the exchanges that the root depends on.
    pub(super) fn connect(mut exchanges: Vec<Exchange>, root: &Fragment) -> BTreeMap<usize, Exchange> {
        let mut kept = BTreeMap::new();
        let mut is_needed = vec![false; exchanges.len()];
        let note = |reader: Option<usize>, fragment: &Fragment, earlier: &mut [Exchange], is_needed: &mut [bool]| {
            fragment.dependencies().into_iter().for_each(|input| is_needed[input] = true);
            fragment.sql.inputs().for_each(|input| earlier[input].readers.push(reader));
        };
        note(None, root, &mut exchanges, &mut is_needed);
        while let Some(mut exchange) = exchanges.pop() {
            if is_needed[exchanges.len()] {
                note(Some(exchanges.len()), &exchange.source, &mut exchanges, &mut is_needed);
                exchange.readers.dedup();
                kept.insert(exchanges.len(), exchange);
            }
        }
        kept
    }

    pub fn fragments(&self) -> impl Iterator<Item = &Fragment> {
        self.exchanges.values().map(|exchange| &exchange.source).chain([&self.root])
    }

    /// The fragments that read an exchange's rows.
    pub fn readers<'s>(&'s self, exchange: &'s Exchange) -> impl Iterator<Item = &'s Fragment> {
        exchange
            .readers
            .iter()
            .filter_map(|reader| reader.map_or(Some(&self.root), |at| Some(&self.exchanges.get(&at)?.source)))
    }

    /// All the shards that may run a part of it.
    pub fn shards(&self, arguments: &Arguments, map: &ShardMap) -> ShardSet {
        let mut shards = ShardSet::default();
        for fragment in self.fragments() {
            match &fragment.extent {
                Some(extent) => shards.extend(extent.shards(arguments, map, &|_, _| None).iter()),
                None => shards.extend(self.finishes_at_home.then_some(shardwire_base::placement::ShardId::HOME)),
            }
        }
        shards
    }

    pub(super) fn weight(&self) -> usize {
        const COLUMN_WEIGHT: usize = 128;
        let columns: usize = self.exchanges.values().map(|exchange| exchange.transport.formats().len()).sum();
        self.fragments().map(Fragment::weight).chain(self.checks.iter().map(String::len)).sum::<usize>()
            + COLUMN_WEIGHT * columns
    }
}
