//! Colocation: whether shards can compute a set of rows without each other. `Apart` is always safe to say.

use std::collections::BTreeSet;
use std::ops::Range;

use foldhash::HashMap;

use super::graph::Var;
use shardwire_base::placement::ColoId;

#[derive(Clone, Debug)]
pub enum Spread {
    /// Any shard that meets the needs can compute every row.
    Whole(Vec<Need>),
    /// Each shard computes its own rows, and together they are all the rows, once each.
    Split(Vec<KeyColumn>),
    Apart,
}

/// A column whose value, unless it is NULL, is a key of the shard that has the row.
#[derive(Clone, Copy, Debug)]
pub struct KeyColumn {
    pub var: Var,
    pub colo: ColoId,
    /// An outer join leaves NULLs on every shard, so only a key without them keeps a group together.
    pub is_never_null: bool,
}

/// To run on the shard that owns the value of some columns of an enclosing query, which are all equal.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Need {
    pub vars: Vec<Var>,
    pub colo: ColoId,
    pub is_never_null: bool,
}

/// Parts that are joined by inner joins, with the equalities that hold between their columns.
#[derive(Debug, Default)]
pub struct Product {
    pub parts: Vec<Spread>,
    pub equalities: Vec<(Var, Var)>,
}

impl Spread {
    pub const ANYWHERE: Self = Self::Whole(Vec::new());

    pub fn keys(&self) -> &[KeyColumn] {
        match self {
            Self::Split(keys) => keys,
            _ => &[],
        }
    }

    pub fn is_split(&self) -> bool {
        matches!(self, Self::Split(_))
    }

    pub fn key(&self, var: Var) -> Option<KeyColumn> {
        self.keys().iter().find(|key| key.var == var).copied()
    }

    /// Whether rows that agree on these columns are all on one shard.
    pub fn keeps_together(&self, vars: &[Var]) -> bool {
        self.keys().iter().any(|key| key.is_never_null && vars.contains(&key.var))
    }

    /// The same rows under other columns; each pair is an old column and a new one.
    pub fn renamed(&self, pairs: impl Iterator<Item = (Var, Var)>) -> Self {
        match self {
            Self::Split(_) => {
                Self::Split(pairs.filter_map(|(old, var)| Some(KeyColumn { var, ..self.key(old)? })).collect())
            }
            other => other.clone(),
        }
    }

    /// These rows, with subqueries evaluated for each of them.
    pub fn with(self, mut subqueries: Vec<Spread>, own: Range<Var>) -> Self {
        if subqueries.iter().any(Self::is_split) {
            return Self::Apart;
        }
        subqueries.push(self);
        Product { parts: subqueries, equalities: Vec::new() }.spread(own)
    }

    /// An outer join that keeps every one of these rows. `own` has the columns of both sides, and `nullable` those of
    /// the other side, whose product includes the join's condition.
    pub fn left_join(self, other: &Product, nullable: Range<Var>, own: Range<Var>) -> Self {
        let (matches, tied_keys) = other.resolve(nullable);
        let mut joined = self.with(vec![matches], own);
        if let Self::Split(keys) = &mut joined {
            keys.extend(tied_keys.into_iter().map(|key| KeyColumn { is_never_null: false, ..key }));
        }
        joined
    }

    pub fn full_join(self, other: Self, condition: Product, own: Range<Var>) -> Self {
        let is_tie = |a, b| self.key(a).zip(other.key(b)).is_some_and(|(a, b)| a.colo == b.colo);
        if condition.equalities.iter().any(|&(a, b)| is_tie(a, b) || is_tie(b, a)) {
            let keys = self.keys().iter().chain(other.keys()).map(|&key| KeyColumn { is_never_null: false, ..key });
            Self::Split(keys.collect()).with(condition.parts, own)
        } else if self.is_split() {
            Self::Apart
        } else {
            self.with(condition.parts.into_iter().chain([other]).collect(), own)
        }
    }
}

impl Product {
    pub fn of(part: Spread) -> Self {
        Self { parts: vec![part], equalities: Vec::new() }
    }

    pub fn extend(&mut self, other: Self) {
        self.parts.extend(other.parts);
        self.equalities.extend(other.equalities);
    }

    /// Columns outside `own` belong to an enclosing query, and have one value at a time.
    pub fn spread(&self, own: Range<Var>) -> Spread {
        self.resolve(own).0
    }

    /// Also returns the keys of the parts that are tied to columns outside `own`.
    fn resolve(&self, own: Range<Var>) -> (Spread, Vec<KeyColumn>) {
        let classes = Classes::new(&self.equalities);
        let outer = |vars: &mut dyn Iterator<Item = Var>| -> Vec<Var> {
            let members = vars.flat_map(|var| classes.members(var)).filter(|var| !own.contains(var));
            members.collect::<BTreeSet<_>>().into_iter().collect()
        };
        let (mut needs, mut components) = (Vec::new(), Vec::new());
        for part in &self.parts {
            match part {
                Spread::Apart => return (Spread::Apart, Vec::new()),
                Spread::Whole(more) => needs.extend(more.iter().cloned()),
                Spread::Split(keys) => join_component(&mut components, classes.widen(keys)),
            }
        }
        let (mut free, mut tied, mut unmet) = (None, Vec::new(), Vec::new());
        for keys in components {
            let Some(colo) = keys.iter().find(|key| !own.contains(&key.var)).map(|key| key.colo) else {
                if free.replace(keys).is_some() {
                    return (Spread::Apart, Vec::new());
                }
                continue;
            };
            let vars = outer(&mut keys.iter().filter(|key| key.colo == colo).map(|key| key.var));
            unmet.push(Need { vars, colo, is_never_null: false });
            tied.extend(keys.into_iter().filter(|key| own.contains(&key.var)));
        }
        for need in needs {
            let meets = |key: &KeyColumn| {
                key.colo == need.colo && need.vars.contains(&key.var) && (key.is_never_null || !need.is_never_null)
            };
            if !free.iter().flatten().any(meets) {
                unmet.push(Need { vars: outer(&mut need.vars.iter().copied()), ..need });
            }
        }
        // Without this, a chain of CTEs that each read the last one twice would double the needs at every link.
        unmet.sort_unstable();
        unmet.dedup();
        match free {
            Some(keys) if unmet.is_empty() => (Spread::Split(keys), tied),
            None if unmet.iter().all(|need| !need.vars.is_empty()) => (Spread::Whole(unmet), tied),
            _ => (Spread::Apart, Vec::new()),
        }
    }
}

/// Adds a part, and merges it with every component that it shares a key with.
fn join_component(components: &mut Vec<Vec<KeyColumn>>, mut keys: Vec<KeyColumn>) {
    let shares =
        |a: &[KeyColumn], b: &[KeyColumn]| a.iter().any(|a| b.iter().any(|b| (a.var, a.colo) == (b.var, b.colo)));
    while let Some(at) = components.iter().position(|component| shares(component, &keys)) {
        keys.extend(components.swap_remove(at));
        keys = distinct(keys);
    }
    components.push(keys);
}

fn distinct(mut keys: Vec<KeyColumn>) -> Vec<KeyColumn> {
    keys.sort_unstable_by_key(|key| (key.var, key.colo, !key.is_never_null));
    keys.dedup_by_key(|key| (key.var, key.colo));
    keys
}

/// Sets of columns that are equal, and so not NULL.
struct Classes {
    class_of: HashMap<Var, usize>,
    classes: Vec<Vec<Var>>,
}

impl Classes {
    fn new(equalities: &[(Var, Var)]) -> Self {
        let mut this = Self { class_of: HashMap::default(), classes: Vec::new() };
        for &(a, b) in equalities {
            let mut pair = [this.class(a), this.class(b)];
            pair.sort_unstable_by_key(|&class| this.classes[class].len());
            let [smaller, larger] = pair;
            if smaller != larger {
                let moved = std::mem::take(&mut this.classes[smaller]);
                this.class_of.extend(moved.iter().map(|&var| (var, larger)));
                this.classes[larger].extend(moved);
            }
        }
        this
    }

    fn class(&mut self, var: Var) -> usize {
        *self.class_of.entry(var).or_insert_with(|| {
            self.classes.push(vec![var]);
            self.classes.len() - 1
        })
    }

    fn members(&self, var: Var) -> Vec<Var> {
        self.class_of.get(&var).map_or_else(|| vec![var], |&class| self.classes[class].clone())
    }

    /// The keys, and every column that equals one.
    fn widen(&self, keys: &[KeyColumn]) -> Vec<KeyColumn> {
        let widen = |key: &KeyColumn| {
            let (colo, is_never_null) = (key.colo, key.is_never_null || self.class_of.contains_key(&key.var));
            self.members(key.var).into_iter().map(move |var| KeyColumn { var, colo, is_never_null })
        };
        distinct(keys.iter().flat_map(widen).collect())
    }
}
