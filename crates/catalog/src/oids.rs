//! Translates between one shard's OIDs and the home shard's, which are the only ones that clients see.
//!
//! A value is rewritten in place and keeps its length. One that is malformed is left for Postgres to reject.

use super::{FIRST_USER_OID, Oid};
use crate::shared_map::SharedMap;
use shardwire_base::type_oid;

/// Deeper values are left alone, so that no input can exhaust the stack.
const MAX_NESTING: usize = 200;

/// How the binary format of a type holds other values.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum BinaryLayout {
    Array,
    Record,
    Range { element: Oid },
    Multirange { element: Oid },
}

#[derive(Debug, Clone, Default)]
pub struct OidMap {
    types: OidPairs,
    relations: OidPairs,
    /// The layouts of the user types whose binary values may hold an OID, keyed by the home shard's type OID.
    layouts: SharedMap<Oid, BinaryLayout>,
}

/// The OIDs that differ between the shard and the home shard.
#[derive(Debug, Clone, Default)]
struct OidPairs {
    to_home: SharedMap<Oid, Oid>,
    to_shard: SharedMap<Oid, Oid>,
}

#[derive(Clone, Copy)]
enum OidDirection {
    ToHome,
    ToShard,
}

impl OidPairs {
    /// Returns whether anything changed.
    fn set(&mut self, home: Oid, own: Option<Oid>) -> bool {
        let (own, old) = (own.filter(|&own| own != home), self.to_shard.get(&home).copied());
        if own == old {
            return false;
        }
        // Objects that swap names swap their OIDs on the shard, so the old one may already be another object's.
        if let Some(old) = old.filter(|old| self.to_home.get(old) == Some(&home)) {
            self.to_home.remove(&old);
        }
        self.to_shard.set(home, own);
        own.into_iter().for_each(|own| self.to_home.insert(own, home));
        true
    }
}

fn translate(pairs: &SharedMap<Oid, Oid>, oid: Oid) -> Oid {
    if oid < FIRST_USER_OID { oid } else { pairs.get(&oid).copied().unwrap_or(oid) }
}

impl OidMap {
    /// Sets the shard's OIDs for the home shard's type or relation, and returns whether they are news.
    pub(super) fn pair(&mut self, home: Oid, own_type: Option<Oid>, own_relation: Option<Oid>) -> bool {
        self.types.set(home, own_type) | self.relations.set(home, own_relation)
    }

    pub(super) fn pairs_to_home(&self) -> impl Iterator<Item = (Oid, Oid)> {
        self.types.to_home.iter().chain(self.relations.to_home.iter()).map(|(own, home)| (*own, *home))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.types.to_shard.is_empty() && self.relations.to_shard.is_empty()
    }

    pub(super) fn set_layouts(&mut self, layouts: SharedMap<Oid, BinaryLayout>) {
        self.layouts = layouts;
    }

    pub fn type_to_home(&self, oid: Oid) -> Oid {
        translate(&self.types.to_home, oid)
    }

    pub fn type_to_shard(&self, oid: Oid) -> Oid {
        translate(&self.types.to_shard, oid)
    }

    pub fn relation_to_home(&self, oid: Oid) -> Oid {
        translate(&self.relations.to_home, oid)
    }

    /// Whether a binary value of this type may hold an OID that needs translating.
    pub fn embeds_oids(&self, home_type: Oid) -> bool {
        self.layout(home_type).is_some()
    }

    /// Rewrites a binary value that came from the shard.
    pub fn value_to_home(&self, home_type: Oid, value: &mut [u8]) {
        self.rewrite(OidDirection::ToHome, home_type, value, 0);
    }

    /// Rewrites a binary value that came from the client.
    pub fn value_to_shard(&self, home_type: Oid, value: &mut [u8]) {
        self.rewrite(OidDirection::ToShard, home_type, value, 0);
    }

    fn layout(&self, home_type: Oid) -> Option<BinaryLayout> {
        match home_type {
            type_oid::RECORD => Some(BinaryLayout::Record),
            type_oid::RECORD_ARRAY => Some(BinaryLayout::Array),
            ..FIRST_USER_OID => None,
            _ => self.layouts.get(&home_type).copied(),
        }
    }

    fn rewrite(&self, direction: OidDirection, home_type: Oid, value: &mut [u8], depth: usize) -> Option<()> {
        let layout = self.layout(home_type).filter(|_| depth < MAX_NESTING)?;
        self.rewrite_as(direction, layout, value, depth + 1)
    }

    fn rewrite_as(
        &self,
        direction: OidDirection,
        layout: BinaryLayout,
        mut rest: &mut [u8],
        depth: usize,
    ) -> Option<()> {
        let element = match layout {
            BinaryLayout::Array => {
                let dimensions = u32::from_be_bytes(*word(&mut rest)?);
                word(&mut rest)?;
                let element = self.rewrite_oid(direction, word(&mut rest)?);
                self.layout(element)?;
                rest.split_off_mut(..usize::try_from(dimensions).ok()?.checked_mul(8)?)?;
                element
            }
            BinaryLayout::Range { element } => {
                rest.split_off_first_mut()?;
                element
            }
            BinaryLayout::Record => {
                word(&mut rest)?;
                loop {
                    let field = self.rewrite_oid(direction, word(&mut rest)?);
                    self.rewrite(direction, field, item(&mut rest)?, depth);
                }
            }
            BinaryLayout::Multirange { element } => {
                word(&mut rest)?;
                loop {
                    self.rewrite_as(direction, BinaryLayout::Range { element }, item(&mut rest)?, depth);
                }
            }
        };
        loop {
            self.rewrite(direction, element, item(&mut rest)?, depth);
        }
    }

    /// Returns the home shard's OID, whichever way it was translated.
    fn rewrite_oid(&self, direction: OidDirection, bytes: &mut [u8; 4]) -> Oid {
        let found = Oid::from_be_bytes(*bytes);
        let (home, written) = match direction {
            OidDirection::ToHome => (self.type_to_home(found), self.type_to_home(found)),
            OidDirection::ToShard => (found, self.type_to_shard(found)),
        };
        *bytes = written.to_be_bytes();
        home
    }
}

fn word<'a>(rest: &mut &'a mut [u8]) -> Option<&'a mut [u8; 4]> {
    rest.split_off_mut(..4)?.try_into().ok()
}

/// Reads a length-prefixed value. NULL counts as empty.
fn item<'a>(rest: &mut &'a mut [u8]) -> Option<&'a mut [u8]> {
    let length = i32::from_be_bytes(*word(rest)?);
    rest.split_off_mut(..usize::try_from(length).unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const MOOD: (Oid, Oid) = (30_000, 20_000);
    const MOODS: (Oid, Oid) = (30_001, 20_001);

    fn map() -> OidMap {
        let mut map = OidMap::default();
        map.layouts.insert(MOODS.1, BinaryLayout::Array);
        for (own, home) in [MOOD, MOODS] {
            map.pair(home, Some(own), None);
        }
        map
    }

    /// A record of a NULL and of an array with one element, which spells the shard's OID for `mood`.
    fn record(mood: Oid, moods: Oid) -> Vec<u8> {
        [2, mood, u32::MAX, moods, 28, 1, 0, mood, 1, 1, 4, MOOD.0].into_iter().flat_map(u32::to_be_bytes).collect()
    }

    #[test]
    fn nested_oids_are_translated_both_ways_and_data_is_not() {
        let mut value = record(MOOD.0, MOODS.0);
        map().value_to_home(type_oid::RECORD, &mut value);
        assert_eq!(value, record(MOOD.1, MOODS.1));
        map().value_to_shard(type_oid::RECORD, &mut value);
        assert_eq!(value, record(MOOD.0, MOODS.0));
    }

    #[test]
    fn records_nested_without_end_do_not_exhaust_the_stack() {
        let levels = (0..1_000_000_u32).rev().flat_map(|below| [1, type_oid::RECORD, below * 12]);
        let original: Vec<u8> = levels.flat_map(u32::to_be_bytes).collect();
        let mut value = original.clone();
        map().value_to_shard(type_oid::RECORD, &mut value);
        assert!(value == original);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_damaged_value_survives_the_round_trip(at in 0..48_usize, byte: u8, length in 0..=48_usize) {
            let mut original = record(MOOD.1, MOODS.1);
            original[at] = byte;
            original.truncate(length);
            let mut value = original.clone();
            map().value_to_shard(type_oid::RECORD, &mut value);
            map().value_to_home(type_oid::RECORD, &mut value);
            prop_assert_eq!(value, original);
        }
    }
}
