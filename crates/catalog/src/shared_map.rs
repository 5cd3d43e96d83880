//! A hash trie whose copies share all that they have in common, so that a catalog can be copied and changed at a cost
//! that does not depend on its size.

use std::borrow::Borrow;
use std::fmt;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

const BITS: u32 = 4;
const WIDTH: usize = 1 << BITS;

pub struct SharedMap<K, V> {
    root: Arc<Trie<K, V>>,
    len: usize,
}

#[derive(Clone)]
enum Trie<K, V> {
    Leaf(Vec<(u64, K, V)>),
    Branch(Box<[Arc<Self>; WIDTH]>),
}

/// Maps each key to a set of values.
#[derive(Debug, Clone)]
pub struct SharedIndex<K, V>(SharedMap<K, SharedMap<V, ()>>);

/// Every map hashes alike, so that two of them can be compared branch by branch.
fn hash_of(key: &(impl Hash + ?Sized)) -> u64 {
    foldhash::quality::FixedState::default().hash_one(key)
}

fn slot(hash: u64, shift: u32) -> usize {
    (hash >> shift) as usize % WIDTH
}

impl<K, V> SharedMap<K, V> {
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// In no particular order.
    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.root.entries()
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> {
        self.iter().map(|(key, _)| key)
    }
}

impl<K: Hash + Eq + Clone, V: Clone> SharedMap<K, V> {
    pub fn get<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        let (hash, mut trie, mut shift) = (hash_of(key), &*self.root, 0);
        loop {
            match trie {
                Trie::Branch(children) => (trie, shift) = (&children[slot(hash, shift)], shift + BITS),
                Trie::Leaf(entries) => {
                    return entries.iter().find(|(own, found, _)| *own == hash && found.borrow() == key).map(|e| &e.2);
                }
            }
        }
    }

    pub fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        self.get(key)?;
        let hash = hash_of(key);
        Trie::leaf(&mut self.root, hash, 0)
            .iter_mut()
            .find(|entry| entry.0 == hash && entry.1 == *key)
            .map(|e| &mut e.2)
    }

    pub fn get_or_insert_with(&mut self, key: K, value: impl FnOnce() -> V) -> &mut V {
        let hash = hash_of(&key);
        let entries = Trie::leaf(&mut self.root, hash, 0);
        let at = entries.iter().position(|entry| entry.0 == hash && entry.1 == key).unwrap_or_else(|| {
            entries.push((hash, key, value()));
            self.len += 1;
            entries.len() - 1
        });
        &mut entries[at].2
    }

    pub fn insert(&mut self, key: K, value: V) {
        let mut value = Some(value);
        let stored = self.get_or_insert_with(key, || value.take().expect("called at most once"));
        value.into_iter().for_each(|value| *stored = value);
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        self.get(key)?;
        let entries = Trie::leaf(&mut self.root, hash_of(key), 0);
        let at = entries.iter().position(|entry| entry.1 == *key)?;
        self.len -= 1;
        Some(entries.swap_remove(at).2)
    }

    /// Inserts, or removes for `None`.
    pub fn set(&mut self, key: K, value: Option<V>) {
        match value {
            Some(value) => self.insert(key, value),
            None => _ = self.remove(&key),
        }
    }

    /// The entries that `other` lacks, or has with another value. What the two maps share is not visited.
    pub fn beyond<'a>(&'a self, other: &Self, is_same: impl Fn(&V, &V) -> bool) -> Vec<(&'a K, &'a V)> {
        let (mut found, mut pending) = (Vec::new(), vec![(&self.root, &other.root)]);
        while let Some((own, theirs)) = pending.pop() {
            match (&**own, &**theirs) {
                _ if Arc::ptr_eq(own, theirs) => {}
                (Trie::Branch(own), Trie::Branch(theirs)) => pending.extend(own.iter().zip(theirs.iter())),
                _ => found
                    .extend(own.entries().filter(|(key, value)| other.get(key).is_none_or(|old| !is_same(old, value)))),
            }
        }
        found
    }
}

impl<K, V> Trie<K, V> {
    fn entries(&self) -> impl Iterator<Item = (&K, &V)> {
        let mut pending = vec![self];
        let leaves = std::iter::from_fn(move || {
            loop {
                match pending.pop()? {
                    Self::Leaf(entries) => return Some(entries),
                    Self::Branch(children) => pending.extend(children.iter().map(|child| &**child)),
                }
            }
        });
        leaves.flatten().map(|(_, key, value)| (key, value))
    }
}

impl<K: Clone, V: Clone> Trie<K, V> {
    /// The leaf for this hash, unshared and with room for an entry. It recurses at most once for each digit of the hash.
    fn leaf(trie: &mut Arc<Self>, hash: u64, shift: u32) -> &mut Vec<(u64, K, V)> {
        let trie = Arc::make_mut(trie);
        if let Self::Leaf(entries) = trie
            && entries.len() >= WIDTH
            && shift < u64::BITS
        {
            let mut leaves: [Vec<_>; WIDTH] = Default::default();
            entries.drain(..).for_each(|entry| leaves[slot(entry.0, shift)].push(entry));
            *trie = Self::Branch(Box::new(leaves.map(|entries| Arc::new(Self::Leaf(entries)))));
        }
        match trie {
            Self::Leaf(entries) => entries,
            Self::Branch(children) => Self::leaf(&mut children[slot(hash, shift)], hash, shift + BITS),
        }
    }
}

impl<K: Hash + Eq + Clone, V: Hash + Eq + Clone> SharedIndex<K, V> {
    pub fn get<'a>(&'a self, key: &K) -> impl Iterator<Item = &'a V> + use<'a, K, V> {
        self.0.get(key).into_iter().flat_map(SharedMap::keys)
    }

    pub fn insert(&mut self, key: K, value: V) {
        self.0.get_or_insert_with(key, SharedMap::default).insert(value, ());
    }

    pub fn remove(&mut self, key: &K, value: &V) {
        let Some(values) = self.0.get_mut(key) else { return };
        values.remove(value);
        if values.is_empty() {
            self.0.remove(key);
        }
    }
}

impl<K, V> Default for SharedIndex<K, V> {
    fn default() -> Self {
        Self(SharedMap::default())
    }
}

impl<K, V> Default for SharedMap<K, V> {
    fn default() -> Self {
        Self { root: Arc::new(Trie::Leaf(Vec::new())), len: 0 }
    }
}

impl<K, V> Clone for SharedMap<K, V> {
    fn clone(&self) -> Self {
        Self { root: Arc::clone(&self.root), len: self.len }
    }
}

impl<K: fmt::Debug, V: fmt::Debug> fmt::Debug for SharedMap<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    fn apply(map: &mut SharedMap<u16, u8>, model: &mut BTreeMap<u16, u8>, steps: &[(u16, Option<u8>)]) {
        for &(key, value) in steps {
            map.set(key, value);
            match value {
                Some(value) => model.insert(key, value),
                None => model.remove(&key),
            };
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 32, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default()
        })]

        #[test]
        fn a_changed_copy_leaves_the_original_alone_and_knows_what_differs(
            first in prop::collection::vec((0..1000_u16, prop::option::weighted(0.8, 0..3_u8)), 0..1500),
            second in prop::collection::vec((0..1000_u16, prop::option::of(0..3_u8)), 0..200),
        ) {
            let (mut old, mut old_model) = Default::default();
            apply(&mut old, &mut old_model, &first);
            let (mut new, mut new_model) = (old.clone(), old_model.clone());
            apply(&mut new, &mut new_model, &second);
            for (map, model) in [(&old, &old_model), (&new, &new_model)] {
                prop_assert_eq!(BTreeMap::from_iter(map.iter()), BTreeMap::from_iter(model));
                prop_assert!(map.len == model.len() && (0..1000).all(|key| map.get(&key) == model.get(&key)));
            }
            let differing = new_model.iter().filter(|(key, value)| old_model.get(key) != Some(value));
            prop_assert_eq!(BTreeMap::from_iter(new.beyond(&old, u8::eq)), BTreeMap::from_iter(differing));
        }
    }
}
