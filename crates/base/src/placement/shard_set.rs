//! Shard ids, and sets of them. A set is always sorted, because connections and locks are taken in shard order.

use std::fmt;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ShardId(pub u16);

impl ShardId {
    /// The home shard, which holds the rows of unsharded tables and the stored shard map.
    pub const HOME: Self = Self(0);

    pub fn index(self) -> usize {
        usize::from(self.0)
    }
}

impl fmt::Display for ShardId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ShardSet(SmallVec<[ShardId; 8]>);

impl ShardSet {
    pub fn one(shard: ShardId) -> Self {
        Self(smallvec::smallvec![shard])
    }

    pub fn all(count: usize) -> Self {
        Self((0..=u16::MAX).take(count).map(ShardId).collect())
    }

    pub fn insert(&mut self, shard: ShardId) {
        if let Err(position) = self.0.binary_search(&shard) {
            self.0.insert(position, shard);
        }
    }

    pub fn remove(&mut self, shard: ShardId) {
        self.0.retain(|member| *member != shard);
    }

    pub fn contains(&self, shard: ShardId) -> bool {
        self.0.binary_search(&shard).is_ok()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> std::iter::Copied<std::slice::Iter<'_, ShardId>> {
        self.0.iter().copied()
    }

    /// The member of a set that has exactly one.
    pub fn only(&self) -> Option<ShardId> {
        match self.0[..] {
            [shard] => Some(shard),
            _ => None,
        }
    }
}

impl Extend<ShardId> for ShardSet {
    fn extend<I: IntoIterator<Item = ShardId>>(&mut self, shards: I) {
        shards.into_iter().for_each(|shard| self.insert(shard));
    }
}

impl FromIterator<ShardId> for ShardSet {
    fn from_iter<I: IntoIterator<Item = ShardId>>(shards: I) -> Self {
        let mut set = Self::default();
        set.extend(shards);
        set
    }
}

impl fmt::Display for ShardSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, shard) in self.iter().enumerate() {
            write!(f, "{}{shard}", if position == 0 { "" } else { ", " })?;
        }
        Ok(())
    }
}
