//! Which shards a statement needs, once its values are known. It may find too many, never too few.

use std::sync::Arc;

use super::value::{Form, Found, Guard, Source, Value};
use super::{Arguments, Destination};
use shardwire_base::placement::{ColoId, Key, KeyType, ShardId, ShardMap, ShardSet};

#[derive(Clone, Debug, Default)]
pub struct Footprint {
    /// Whether it needs something that only the home shard has.
    pub needs_home: bool,
    pub scans: Vec<Confinement>,
}

/// The keys of the rows that matter, for one use of a sharded table.
#[derive(Clone, Debug)]
pub struct Confinement {
    pub table: String,
    pub colo: ColoId,
    pub key_type: KeyType,
    pub keys: Keys,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// The keys find rows, so a NULL finds none.
    Find,
    /// The keys are stored, so each must be known and fit as it is.
    Store,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Keys {
    All,
    Value(Value),
    AnyOf(Arc<[Keys]>),
    AllOf(Arc<[Keys]>),
}

/// A set of shards, or a summary of one.
trait Shards: Sized {
    fn none() -> Self;
    fn one(shard: ShardId) -> Self;
    fn unknown(scan: &Confinement, map: &ShardMap) -> Self;
    fn add(&mut self, other: Self);
    fn common(self, other: Self) -> Self;
}

impl Shards for Destination {
    fn none() -> Self {
        Self::Anywhere
    }

    fn one(shard: ShardId) -> Self {
        Self::Shard(shard)
    }

    fn unknown(scan: &Confinement, map: &ShardMap) -> Self {
        match (scan.purpose, map.shards_of(scan.colo).only()) {
            (Purpose::Find, Some(shard)) => Self::Shard(shard),
            _ => Self::Distributed,
        }
    }

    fn add(&mut self, other: Self) {
        if *self == Self::Anywhere {
            *self = other;
        } else if other != Self::Anywhere && other != *self {
            *self = Self::Distributed;
        }
    }

    fn common(self, other: Self) -> Self {
        match (self, other) {
            (Self::Distributed, narrower) | (narrower, Self::Distributed) => narrower,
            _ if self == other => self,
            _ => Self::Anywhere,
        }
    }
}

impl Shards for ShardSet {
    fn none() -> Self {
        Self::default()
    }

    fn one(shard: ShardId) -> Self {
        ShardSet::one(shard)
    }

    fn unknown(scan: &Confinement, map: &ShardMap) -> Self {
        map.shards_of(scan.colo).clone()
    }

    fn add(&mut self, other: Self) {
        other.iter().for_each(|shard| self.insert(shard));
    }

    fn common(self, other: Self) -> Self {
        self.iter().filter(|&shard| other.contains(shard)).collect()
    }
}

impl Footprint {
    /// The names of the tables in which rows are looked for.
    pub(crate) fn searched_tables(&self) -> Vec<String> {
        self.scans.iter().filter(|scan| scan.purpose == Purpose::Find).map(|scan| scan.table.clone()).collect()
    }

    /// One shard only if every table is confined to it.
    pub fn destination(&self, arguments: &Arguments, map: &ShardMap) -> Destination {
        self.evaluate(arguments, map)
    }

    /// Never empty: where no row can match, the home shard says so.
    pub fn shards(&self, arguments: &Arguments, map: &ShardMap) -> ShardSet {
        let shards = self.possible_shards(arguments, map);
        if shards.is_empty() { ShardSet::one(ShardId::HOME) } else { shards }
    }

    pub fn possible_shards(&self, arguments: &Arguments, map: &ShardMap) -> ShardSet {
        self.evaluate(arguments, map)
    }

    fn evaluate<S: Shards>(&self, arguments: &Arguments, map: &ShardMap) -> S {
        let mut shards = if self.needs_home { S::one(ShardId::HOME) } else { S::none() };
        for scan in &self.scans {
            shards.add(scan.evaluate(&scan.keys, arguments, map));
        }
        shards
    }

    /// Whether values can narrow every table.
    pub fn is_keyed(&self) -> bool {
        !self.scans.is_empty() && self.scans.iter().all(|scan| scan.keys != Keys::All)
    }

    pub fn colos(&self) -> usize {
        let mut colos: Vec<ColoId> = self.scans.iter().map(|scan| scan.colo).collect();
        colos.sort_unstable();
        colos.dedup();
        colos.len()
    }

    pub fn weight(&self) -> usize {
        self.scans.iter().map(|scan| size_of::<Confinement>() + scan.table.len() + scan.keys.weight()).sum()
    }

    /// Why it takes the shards that it does: one line for each table.
    pub fn reasons(&self, arguments: &Arguments, map: &ShardMap) -> Vec<String> {
        let home = self.needs_home.then(|| "something that only the home shard has".to_owned());
        let tables = self.scans.iter().map(|scan| match (&scan.keys, scan.purpose) {
            (Keys::All, Purpose::Find) => format!("{} has no condition on its key", scan.table),
            (Keys::All, Purpose::Store) => format!("{} is given computed keys", scan.table),
            (keys, _) => {
                let shards: ShardSet = scan.evaluate(keys, arguments, map);
                format!("{} has key {}, on {}", scan.table, keys.text(arguments), super::outline::shard_list(&shards))
            }
        });
        let mut reasons: Vec<String> = tables.chain(home).collect();
        reasons.dedup();
        reasons
    }
}

impl Confinement {
    pub fn each_key(&self, arguments: &Arguments, visit: &mut dyn FnMut(ColoId, &Key)) {
        self.keys.each_value(&mut |value| {
            value.each(self.key_type, arguments, |found| {
                if let Found::Key(key) = found {
                    visit(self.colo, &key);
                }
            });
        });
    }

    fn evaluate<S: Shards>(&self, keys: &Keys, arguments: &Arguments, map: &ShardMap) -> S {
        let mut shards = S::none();
        match keys {
            Keys::All => return S::unknown(self, map),
            Keys::AnyOf(choices) => choices.iter().for_each(|keys| shards.add(self.evaluate(keys, arguments, map))),
            Keys::AllOf(conditions) => {
                let each = conditions.iter().map(|keys| self.evaluate(keys, arguments, map));
                return each.reduce(S::common).unwrap_or_else(|| S::unknown(self, map));
            }
            Keys::Value(value) => value.each(self.key_type, arguments, |found| {
                shards.add(match (found, self.purpose) {
                    // A `varchar(n)` column drops the spaces that do not fit.
                    (Found::Key(Key::Text(text)), Purpose::Store) if text.ends_with(b" ") => S::unknown(self, map),
                    (Found::Key(key), _) => S::one(map.shard_of(self.colo, &key)),
                    (Found::Null, Purpose::Find) => S::none(),
                    _ => S::unknown(self, map),
                });
            }),
        }
        shards
    }
}

impl Keys {
    pub(super) fn each_value(&self, visit: &mut dyn FnMut(&Value)) {
        match self {
            Self::All => {}
            Self::Value(value) => visit(value),
            Self::AnyOf(parts) | Self::AllOf(parts) => parts.iter().for_each(|part| part.each_value(visit)),
        }
    }

    pub(crate) fn weight(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::AnyOf(parts) | Self::AllOf(parts) => parts.iter().map(Self::weight).sum(),
                Self::Value(Value { source: Source::Constant(text), .. }) => text.len(),
                _ => 0,
            }
    }

    fn text(&self, arguments: &Arguments) -> String {
        const MOST_SHOWN: usize = 5;
        let list = |parts: &[Keys], word: &str| {
            let mut shown: Vec<String> = parts.iter().take(MOST_SHOWN).map(|part| part.text(arguments)).collect();
            shown.extend((parts.len() > MOST_SHOWN).then(|| format!("{} more", parts.len() - MOST_SHOWN)));
            format!("({})", shown.join(word))
        };
        let Value { source, form } = match self {
            Self::All => return "anything".into(),
            Self::AnyOf(parts) => return list(parts, " or "),
            Self::AllOf(parts) => return list(parts, " and "),
            Self::Value(value) => value,
        };
        let text = match source {
            Source::Literal(at) => arguments.statement.spelling(*at).to_owned(),
            Source::Constant(text) => shardwire_sql::quote::literal(&String::from_utf8_lossy(text)),
            Source::Null => "NULL".into(),
            Source::Parameter(at) => format!("${}", at + 1),
            Source::Setting(_) | Source::Check(_) => "anything".into(),
        };
        match form {
            Form::Plain => text,
            Form::Negated => format!("-{text}"),
            Form::Array => format!("in {text}"),
            Form::Guard(Guard::Null) => format!("any if {text} is NULL"),
            Form::Guard(_) => format!("any if {text} is cut short"),
        }
    }
}
