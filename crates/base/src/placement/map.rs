//! The shard map. A *colo* (colocation group) is a set of tables whose rows with equal keys are on the same shard. Its
//! keys hash to partitions, and exactly one shard owns each partition.

use std::fmt;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::{HashFunction, HashPart, Key, PlacedKey, ShardId, ShardSet, Unit};

/// A colo's position in the map.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ColoId(pub u16);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Partition(pub u32);

/// The version of the list of shards. Each change of that list raises it by one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Epoch(pub i64);

impl Epoch {
    pub const FIRST: Self = Self(1);

    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

impl fmt::Display for Epoch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Which shard owns each of one colo's partitions.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "StoredLayout", into = "StoredLayout")]
pub struct Layout {
    pub name: String,
    pub hash: HashFunction,
    pub hash_part: Option<HashPart>,
    /// One entry per partition; never empty.
    pub(super) owners: Vec<ShardId>,
    pub(super) placed: Vec<PlacedKey>,
    pub(super) shards: ShardSet,
}

impl Layout {
    pub const DEFAULT_PARTITIONS: u32 = 4096;
    pub const MAX_PARTITIONS: u32 = 65_536;

    /// The first layout of a colo. `None` without shards or with a number of partitions that is out of range.
    pub fn initial(name: &str, hash: HashFunction, partitions: u32, shards: &[ShardId]) -> Option<Self> {
        if shards.is_empty() || partitions > Self::MAX_PARTITIONS {
            return None;
        }
        let owners = match hash {
            HashFunction::SipHash => contiguous(partitions as usize, shards).collect(),
            HashFunction::Postgres => shards.iter().copied().cycle().take(partitions as usize).collect(),
        };
        Self::from_owners(name.into(), hash, owners)
    }

    fn from_owners(name: String, hash: HashFunction, owners: Vec<ShardId>) -> Option<Self> {
        let shards = owners.iter().copied().collect();
        (!owners.is_empty()).then_some(Self { name, hash, hash_part: None, owners, placed: Vec::new(), shards })
    }

    pub fn with_hash_part(self, hash_part: Option<HashPart>) -> Self {
        Self { hash_part, ..self }
    }

    /// Divides the partitions of the `from` shards among the `to` shards, and leaves the others where they are.
    pub fn moved(&self, from: &ShardSet, to: &[ShardId]) -> Self {
        let mut owners = self.owners.clone();
        let moving: Vec<_> = owners.iter_mut().filter(|owner| from.contains(**owner)).collect();
        contiguous(moving.len(), to).zip(moving).for_each(|(new, owner)| *owner = new);
        let mut moved = Self { owners, ..self.clone() };
        for key in self.placed.iter().filter(|key| from.contains(key.shard)) {
            let owner = moved.partition_owner(key.hash);
            let shard = to.iter().find(|&&shard| shard == owner).or(to.first());
            moved.assign(&[Unit::Key(key.hash)], shard.copied().unwrap_or(owner));
        }
        moved.rejoin_keys();
        Self { shards: moved.units().map(|(_, shard)| shard).collect(), ..moved }
    }

    pub fn partitions(&self) -> u32 {
        self.owners.len() as u32
    }

    /// The owner of each partition, in order.
    pub fn owners(&self) -> &[ShardId] {
        &self.owners
    }

    /// The shards that own at least one partition or placed key.
    pub fn shards(&self) -> &ShardSet {
        &self.shards
    }

    pub fn partitions_on(&self, shard: ShardId) -> usize {
        self.owners.iter().filter(|&&owner| owner == shard).count()
    }

    #[inline]
    pub(super) fn hash_of(&self, key: &Key) -> u64 {
        match &self.hash_part {
            None => self.hash.hash(key),
            Some(part) => part.hash(self.hash, key),
        }
    }

    pub fn partition_of(&self, key: &Key) -> Partition {
        Partition((self.hash_of(key) % self.owners.len() as u64) as u32)
    }

    /// The hash function, and the part of the key that it gets.
    pub fn describe_hash(&self) -> String {
        match &self.hash_part {
            None => self.hash.to_string(),
            Some(part) => format!("{} of '{}'", self.hash, part.pattern()),
        }
    }

    pub fn shard_of(&self, key: &Key) -> ShardId {
        let hash = self.hash_of(key);
        self.placed_key(hash).map_or_else(|| self.partition_owner(hash), |placed| placed.shard)
    }

    /// Runs of partitions that have one owner.
    pub fn ranges(&self) -> impl Iterator<Item = (RangeInclusive<u32>, ShardId)> {
        self.owners.chunk_by(|a, b| a == b).scan(0, |next, run| {
            let first = std::mem::replace(next, *next + run.len() as u32);
            Some((first..=*next - 1, *run.first()?))
        })
    }
}

impl fmt::Debug for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (partitions, hash) = (self.partitions(), self.describe_hash());
        write!(f, "{}: {partitions} partitions by {hash} on shards {}", self.name, self.shards)
    }
}

/// The owner of each partition, in contiguous runs of nearly equal length. Earlier shards take the remainder.
fn contiguous(partitions: usize, shards: &[ShardId]) -> impl Iterator<Item = ShardId> + use<'_> {
    shards.iter().enumerate().flat_map(move |(position, &shard)| {
        std::iter::repeat_n(shard, partitions / shards.len() + usize::from(position < partitions % shards.len()))
    })
}

#[derive(Serialize, Deserialize)]
struct StoredLayout {
    name: String,
    hash: StoredHash,
    /// First partition, last partition, owner.
    ranges: Vec<(u32, u32, ShardId)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    keys: Vec<PlacedKey>,
}

/// The part is stored inside `hash`, because a release that lacks it would ignore a field of its own.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum StoredHash {
    Whole(HashFunction),
    Part { function: HashFunction, part: HashPart },
}

impl From<Layout> for StoredLayout {
    fn from(layout: Layout) -> Self {
        let ranges = layout.ranges().map(|(range, shard)| (*range.start(), *range.end(), shard)).collect();
        let hash = match layout.hash_part {
            None => StoredHash::Whole(layout.hash),
            Some(part) => StoredHash::Part { function: layout.hash, part },
        };
        Self { name: layout.name, hash, ranges, keys: layout.placed }
    }
}

impl TryFrom<StoredLayout> for Layout {
    type Error = &'static str;

    fn try_from(stored: StoredLayout) -> Result<Self, Self::Error> {
        let mut owners = Vec::new();
        for (first, last, shard) in stored.ranges {
            if first as usize != owners.len() || last < first || last >= Self::MAX_PARTITIONS {
                return Err("partition ranges overlap or leave a gap");
            }
            owners.resize(last as usize + 1, shard);
        }
        let (hash, part) = match stored.hash {
            StoredHash::Whole(function) => (function, None),
            StoredHash::Part { function, part } => (function, Some(part)),
        };
        let mut layout = Self::from_owners(stored.name, hash, owners).ok_or("a colo has no partitions")?;
        layout.shards.extend(stored.keys.iter().map(|key| key.shard));
        layout.placed = stored.keys;
        layout.placed.sort_by_key(|key| key.hash);
        Ok(layout.with_hash_part(part))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShardMap {
    pub epoch: Epoch,
    shards: ShardSet,
    colos: Vec<Layout>,
    /// The claims of unique values are spread over this many shards, from the first on.
    pub claim_shards: usize,
}

impl ShardMap {
    /// Returned as the owner of a key whose colo is not in the map. No such shard exists, so the statement fails.
    pub const NOWHERE: ShardId = ShardId(u16::MAX);

    pub fn new(epoch: Epoch, shard_count: usize, colos: Vec<Layout>) -> Self {
        Self { epoch, shards: ShardSet::all(shard_count), colos, claim_shards: shard_count }
    }

    /// The same map, in which these units are [`Self::NOWHERE`].
    pub fn without(&self, colo: ColoId, units: &[Unit]) -> Self {
        let mut map = self.clone();
        map.colos.get_mut(usize::from(colo.0)).into_iter().for_each(|layout| layout.assign(units, Self::NOWHERE));
        map
    }

    /// A new cluster whose colos all have the default layout.
    pub fn even(shard_count: usize, colos: &[&str]) -> Self {
        let shards: Vec<_> = ShardSet::all(shard_count).iter().collect();
        let initial_layout =
            |name: &&str| Layout::initial(name, HashFunction::SipHash, Layout::DEFAULT_PARTITIONS, &shards);
        Self::new(Epoch::FIRST, shard_count, colos.iter().filter_map(initial_layout).collect())
    }

    pub fn shard_count(&self) -> usize {
        self.shards.len()
    }

    pub fn all_shards(&self) -> &ShardSet {
        &self.shards
    }

    pub fn layouts(&self) -> &[Layout] {
        &self.colos
    }

    pub fn layout(&self, colo: ColoId) -> Option<&Layout> {
        self.colos.get(usize::from(colo.0))
    }

    pub fn colo_named(&self, name: &str) -> Option<ColoId> {
        self.colos.iter().zip(0..=u16::MAX).find(|(layout, _)| layout.name == name).map(|(_, id)| ColoId(id))
    }

    pub fn shard_of(&self, colo: ColoId, key: &Key) -> ShardId {
        self.layout(colo).map_or(Self::NOWHERE, |layout| layout.shard_of(key))
    }

    /// A NULL key belongs to partition 0.
    pub fn shard_of_null(&self, colo: ColoId) -> ShardId {
        self.layout(colo).and_then(|layout| layout.owners().first().copied()).unwrap_or(Self::NOWHERE)
    }

    /// The shards that can hold rows of this colo.
    pub fn shards_of(&self, colo: ColoId) -> &ShardSet {
        self.layout(colo).map_or(&self.shards, Layout::shards)
    }

    pub fn colo_name(&self, colo: ColoId) -> &str {
        self.layout(colo).map_or("", |layout| &layout.name)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn dealt(hash: HashFunction, partitions: u32, shards: u16) -> Layout {
        Layout::initial("colo", hash, partitions, &(0..shards).map(ShardId).collect::<Vec<_>>()).unwrap()
    }

    fn counts(layout: &Layout, shards: u16) -> Vec<usize> {
        (0..shards).map(|shard| layout.partitions_on(ShardId(shard))).collect()
    }

    #[test]
    fn earlier_shards_take_the_extra_partitions() {
        let cases: [(u32, &[usize]); 8] = [
            (10, &[10]),
            (10, &[5, 5]),
            (10, &[4, 3, 3]),
            (10, &[3, 3, 2, 2]),
            (10, &[2, 2, 2, 2, 2]),
            (2, &[2]),
            (2, &[1, 1]),
            (2, &[1, 1, 0]),
        ];
        for (partitions, expected) in cases {
            let shards = expected.len() as u16;
            assert_eq!(counts(&dealt(HashFunction::SipHash, partitions, shards), shards), expected);
        }
    }

    #[test]
    fn a_postgres_colo_starts_partition_p_on_shard_p_mod_n() {
        assert_eq!(dealt(HashFunction::Postgres, 6, 3).owners(), [0, 1, 2, 0, 1, 2].map(ShardId));
    }

    #[test]
    fn a_split_leaves_the_other_shards_partitions_in_place() {
        let split = dealt(HashFunction::SipHash, 6, 2).moved(&ShardSet::one(ShardId(0)), &[ShardId(0), ShardId(2)]);
        assert_eq!(split.owners(), [0, 0, 2, 1, 1, 1].map(ShardId));
    }

    #[test]
    fn the_stored_form_is_ranges_and_a_gap_in_them_is_an_error() {
        let stored = serde_json::to_string(&dealt(HashFunction::SipHash, 10, 3)).unwrap();
        assert_eq!(stored, r#"{"name":"colo","hash":"siphash","ranges":[[0,3,0],[4,6,1],[7,9,2]]}"#);
        assert!(serde_json::from_str::<Layout>(&stored.replace("[4,6", "[5,6")).is_err());
    }

    #[test]
    fn a_hash_part_is_stored_and_survives_a_move() {
        let layout = dealt(HashFunction::SipHash, 2, 1).with_hash_part(Some("^a".to_owned().try_into().unwrap()));
        let moved = layout.moved(&ShardSet::one(ShardId(0)), &[ShardId(1)]);
        let stored = serde_json::to_string(&moved).unwrap();
        assert_eq!(stored, r#"{"name":"colo","hash":{"function":"siphash","part":"^a"},"ranges":[[0,1,1]]}"#);
        assert_eq!(serde_json::from_str::<Layout>(&stored).unwrap(), moved);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn every_partition_has_one_owner_and_counts_differ_by_one_at_most(partitions in 1u32..5000, shards in 1u16..40) {
            let layout = dealt(HashFunction::SipHash, partitions, shards);
            let owned: Vec<u32> = layout.ranges().flat_map(|(range, _)| range).collect();
            prop_assert_eq!(owned, (0..partitions).collect::<Vec<_>>());
            prop_assert!(layout.owners().is_sorted());
            let counts = counts(&layout, shards);
            prop_assert!(counts.iter().max().unwrap() - counts.iter().min().unwrap() <= 1);
            let stored = serde_json::to_string(&layout).unwrap();
            prop_assert_eq!(serde_json::from_str::<Layout>(&stored).unwrap(), layout);
        }
    }
}
