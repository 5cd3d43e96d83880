//! The units in which rows move between shards: a partition, or a key that was given a shard of its own.

use serde::{Deserialize, Serialize};

use super::{Key, Layout, ShardId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Unit {
    /// All keys of the partition that are not placed apart.
    Partition(u32),
    /// The keys with this hash. With a `hash_part`, those are all keys that share the part.
    Key(u64),
}

/// A key that is stored on this shard, whichever shard owns its partition.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlacedKey {
    pub hash: u64,
    pub shard: ShardId,
    /// The key as it was given, for messages.
    pub text: String,
}

impl Layout {
    /// In the order of their hashes.
    pub fn placed_keys(&self) -> &[PlacedKey] {
        &self.placed
    }

    #[inline]
    pub(super) fn placed_key(&self, hash: u64) -> Option<&PlacedKey> {
        self.placed.get(self.placed.binary_search_by_key(&hash, |key| key.hash).ok()?)
    }

    /// The shard that owns the partition of the keys with this hash.
    #[inline]
    pub fn partition_owner(&self, hash: u64) -> ShardId {
        self.owners[(hash % self.owners.len() as u64) as usize]
    }

    /// `None` is the NULL key.
    pub fn unit_of(&self, key: Option<&Key>) -> Unit {
        match key.map(|key| self.hash_of(key)) {
            Some(hash) if self.placed_key(hash).is_some() => Unit::Key(hash),
            hash => Unit::Partition((hash.unwrap_or(0) % self.owners.len() as u64) as u32),
        }
    }

    pub fn units(&self) -> impl Iterator<Item = (Unit, ShardId)> {
        let partitions = (0..).map(Unit::Partition).zip(self.owners.iter().copied());
        partitions.chain(self.placed.iter().map(|key| (Unit::Key(key.hash), key.shard)))
    }

    /// Makes the key a unit of its own, on the shard that has it now.
    pub fn set_apart(&mut self, key: &Key) -> Unit {
        let (hash, shard) = (self.hash_of(key), self.shard_of(key));
        if let Err(at) = self.placed.binary_search_by_key(&hash, |key| key.hash) {
            self.placed.insert(at, PlacedKey { hash, shard, text: key.to_string() });
        }
        Unit::Key(hash)
    }

    /// Has the keys that are on their partition's shard move with that partition again.
    pub fn rejoin_keys(&mut self) {
        self.placed = self.placed.iter().filter(|key| key.shard != self.partition_owner(key.hash)).cloned().collect();
    }

    pub fn assign(&mut self, units: &[Unit], shard: ShardId) {
        for unit in units {
            let owner = match *unit {
                Unit::Partition(partition) => self.owners.get_mut(partition as usize),
                Unit::Key(hash) => self.placed.iter_mut().find(|key| key.hash == hash).map(|key| &mut key.shard),
            };
            owner.into_iter().for_each(|owner| *owner = shard);
        }
        self.shards = self.units().map(|(_, shard)| shard).collect();
    }

    pub fn units_on(&self, shard: ShardId) -> Vec<Unit> {
        self.units().filter(|(_, owner)| *owner == shard).map(|(unit, _)| unit).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::placement::{HashFunction, ShardSet};

    fn on_two_shards() -> Layout {
        Layout::initial("colo", HashFunction::SipHash, 1, &[ShardId(0), ShardId(1)]).unwrap()
    }

    #[test]
    fn a_placed_key_is_stored_stays_when_its_partition_moves_and_can_rejoin_it() {
        let (mut layout, key, other) = (on_two_shards(), Key::Integer(42), Key::Integer(43));
        let unit = layout.set_apart(&key);
        layout.assign(&[unit], ShardId(2));
        layout.assign(&[Unit::Partition(0)], ShardId(1));
        layout.rejoin_keys();
        assert_eq!([layout.shard_of(&key), layout.shard_of(&other)], [ShardId(2), ShardId(1)]);
        assert_eq!([layout.unit_of(Some(&key)), layout.unit_of(None)], [unit, Unit::Partition(0)]);
        assert_eq!(layout.shards().len(), 2);
        assert_eq!(serde_json::from_str::<Layout>(&serde_json::to_string(&layout).unwrap()).unwrap(), layout);

        let resharded = layout.moved(&ShardSet::one(ShardId(2)), &[ShardId(3)]);
        assert_eq!(resharded.shard_of(&key), ShardId(3));
        assert_eq!(layout.moved(&ShardSet::all(3), &[ShardId(0)]).placed_keys(), []);

        layout.assign(&[unit], ShardId(1));
        layout.rejoin_keys();
        assert_eq!(layout.placed_keys(), []);
    }

    #[test]
    fn keys_that_share_their_hashed_part_are_placed_together() {
        let mut layout = on_two_shards().with_hash_part(Some("^([^:]+):".to_owned().try_into().unwrap()));
        let text = |text: &'static str| Key::Text(text.as_bytes().into());
        let unit = layout.set_apart(&text("acme:1"));
        layout.assign(&[unit], ShardId(1));
        assert_eq!([layout.shard_of(&text("acme:2")), layout.shard_of(&text("other:1"))], [ShardId(1), ShardId(0)]);
    }
}
