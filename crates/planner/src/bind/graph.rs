//! What is known of the values of each column, in the rows that matter to the statement.
//!
//! A bound on a column says: rows with any other value there could be removed, and the answer would stay the same.
//! `WHERE a.key = $1` bounds `a.key` by `$1`; `a LEFT JOIN b ON b.key = a.key` bounds `b.key` by `a.key` and not the
//! other way round. Following bounds from a table's key gives the keys that it is confined to. Leaving a bound out is
//! always safe.

use foldhash::HashMap;

use crate::footprint::{Confinement, Keys, Purpose};
use shardwire_base::placement::KeyType;
use shardwire_base::type_oid;
use shardwire_catalog::{Oid, Relation};

/// How many bounds are followed from one column, so that planning stays linear.
const MOST_STEPS: usize = 256;

/// One column of one table, subquery or join. Later ones have higher numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Var(pub usize);

#[derive(Clone, Debug)]
pub enum Bound {
    Keys(Keys),
    Var(Var),
    AnyOf(Vec<Bound>),
    AllOf(Vec<Bound>),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Typing {
    /// Set if its values are equal exactly when they are equal as keys. Bounds link only columns that agree on this.
    pub key_type: Option<KeyType>,
    /// 0 if not known.
    pub oid: Oid,
    pub collation: Option<Oid>,
}

#[derive(Clone, Debug, Default)]
pub struct Graph {
    columns: Vec<(Typing, Vec<Bound>)>,
    /// For a column of an item of `FROM`: how many of its bounds come from inside that item.
    inner_bounds: HashMap<Var, usize>,
}

impl Typing {
    /// Whether values that are equal are the same in every way.
    pub fn has_exact_equality(self) -> bool {
        self.key_type.is_some()
            || matches!(self.oid, type_oid::BOOL | type_oid::DATE | type_oid::TIMESTAMP | type_oid::TIMESTAMPTZ)
    }
}

impl Bound {
    pub fn any_of(mut choices: Vec<Bound>) -> Self {
        if choices.len() == 1 {
            return choices.remove(0);
        }
        let closed = choices.iter().map(|choice| match choice {
            Self::Keys(keys) => Some(keys.clone()),
            _ => None,
        });
        closed.collect::<Option<_>>().map_or(Self::AnyOf(choices), |keys| Self::Keys(Keys::AnyOf(keys)))
    }

    pub fn all_of(mut conditions: Vec<Bound>) -> Self {
        // One list of values is bound enough, and keeps a long `OR` closed.
        match conditions.iter().position(|condition| matches!(condition, Self::Keys(_))) {
            Some(closed) => conditions.swap_remove(closed),
            None => Self::AllOf(conditions),
        }
    }
}

impl Graph {
    /// The number that the next column will get.
    pub fn next(&self) -> Var {
        Var(self.columns.len())
    }

    pub fn add(&mut self, typing: Typing) -> Var {
        self.columns.push((typing, Vec::new()));
        Var(self.columns.len() - 1)
    }

    pub fn typing(&self, var: Var) -> Typing {
        self.columns[var.0].0
    }

    pub fn key_type(&self, var: Var) -> Option<KeyType> {
        self.typing(var).key_type
    }

    pub fn are_comparable(&self, a: Var, b: Var) -> bool {
        self.key_type(a).is_some() && self.key_type(a) == self.key_type(b)
    }

    pub fn bound(&mut self, var: Var, bound: Bound) {
        self.columns[var.0].1.push(bound);
    }

    pub fn link(&mut self, var: Var, by: Var) {
        if self.are_comparable(var, by) {
            self.bound(var, Bound::Var(by));
        }
    }

    pub fn keys(&self, var: Var) -> Keys {
        Walk { graph: self, path: Vec::new(), steps: 0 }.column(var)
    }

    /// The keys that matter in one use of a sharded table.
    pub fn confinement(&self, table: &Relation, key: Var, purpose: Purpose) -> Option<Confinement> {
        let (colo, key_type) = (table.key()?.0, table.key_type?);
        Some(Confinement {
            table: format!("{}.{}", table.schema, table.name),
            colo,
            key_type,
            keys: self.keys(key),
            purpose,
        })
    }

    /// Notes that a column's bounds so far come from the subquery, view or CTE that gives it.
    pub fn leave(&mut self, var: Var) {
        self.inner_bounds.insert(var, self.columns[var.0].1.len());
    }

    /// The columns whose values include this one's, nearest first.
    pub fn bounding(&self, var: Var) -> Vec<Var> {
        self.reached(var, 0)
    }

    /// The columns that a row must match in this one to matter, nearest first. A bound from inside a subquery does not
    /// count, since it says nothing of the rows in which the column is NULL.
    pub fn matched_with(&self, var: Var) -> Vec<Var> {
        self.reached(var, self.inner_bounds.get(&var).copied().unwrap_or(0))
    }

    fn reached(&self, var: Var, skipped: usize) -> Vec<Var> {
        let mut found = vec![var];
        for at in 0..MOST_STEPS {
            let Some(from) = found.get(at) else { break };
            for bound in self.columns[from.0].1.iter().skip(if at == 0 { skipped } else { 0 }).take(MOST_STEPS) {
                match bound {
                    Bound::Var(by) if found.len() < MOST_STEPS && !found.contains(by) => found.push(*by),
                    _ => {}
                }
            }
        }
        found.split_off(1)
    }
}

struct Walk<'g> {
    graph: &'g Graph,
    /// Columns that add nothing if they are met again.
    path: Vec<Var>,
    steps: usize,
}

impl Walk<'_> {
    fn column(&mut self, var: Var) -> Keys {
        if self.path.contains(&var) {
            return Keys::All;
        }
        self.path.push(var);
        self.all_of(&self.graph.columns[var.0].1)
    }

    fn all_of(&mut self, bounds: &[Bound]) -> Keys {
        let mut known: Vec<Keys> = Vec::new();
        for bound in bounds.iter().take(MOST_STEPS) {
            match self.bound(bound) {
                Keys::All => {}
                keys => known.push(keys),
            }
        }
        known.dedup();
        if known.len() > 1 { Keys::AllOf(known.into()) } else { known.pop().unwrap_or(Keys::All) }
    }

    fn bound(&mut self, bound: &Bound) -> Keys {
        self.steps += 1;
        match bound {
            Bound::Keys(keys) => keys.clone(),
            _ if self.steps > MOST_STEPS => Keys::All,
            Bound::Var(var) => self.column(*var),
            Bound::AllOf(conditions) => self.all_of(conditions),
            Bound::AnyOf(choices) => {
                let before = self.path.len();
                let choice = |choice| {
                    let keys = self.bound(choice);
                    self.path.truncate(before);
                    (keys != Keys::All).then_some(keys)
                };
                choices.iter().map(choice).collect::<Option<_>>().map_or(Keys::All, Keys::AnyOf)
            }
        }
    }
}
