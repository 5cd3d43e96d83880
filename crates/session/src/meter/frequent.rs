//! The most frequent items of a stream, in bounded memory (Misra and Gries).
//!
//! An item that makes up more than one in `CAPACITY` of the stream is never lost. A tally covers the time since its
//! item last entered, so it may be too low and is never too high.

use std::borrow::Borrow;
use std::hash::Hash;

use foldhash::HashMap;

pub const CAPACITY: usize = 512;

pub struct Frequent<Item, Tally> {
    /// Each item's credit and tally. The credit rises when the item is seen, and falls when a new item finds no room.
    /// At zero the item is evicted.
    entries: HashMap<Item, (u64, Tally)>,
}

impl<Item, Tally> Default for Frequent<Item, Tally> {
    fn default() -> Self {
        Self { entries: HashMap::default() }
    }
}

impl<Item: Hash + Eq, Tally: Default> Frequent<Item, Tally> {
    /// Returns the item's tally, unless there is no room for it.
    pub fn see<Borrowed>(&mut self, item: &Borrowed) -> Option<&mut Tally>
    where
        Borrowed: Hash + Eq + ToOwned<Owned = Item> + ?Sized,
        Item: Borrow<Borrowed>,
    {
        if !self.entries.contains_key(item) {
            if self.entries.len() == CAPACITY {
                self.entries.retain(|_, (credit, _)| {
                    *credit -= 1;
                    *credit > 0
                });
                return None;
            }
            self.entries.insert(item.to_owned(), Default::default());
        }
        let (credit, tally) = self.entries.get_mut(item)?;
        *credit += 1;
        Some(tally)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Item, &Tally)> {
        self.entries.iter().map(|(item, (_, tally))| (item, tally))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frequent_item_that_comes_late_outlasts_any_number_of_rare_ones() {
        let mut frequent = Frequent::<u32, u32>::default();
        for rare in 1..200_000 {
            let item = if rare > 100_000 && rare % 100 == 0 { 0 } else { rare };
            frequent.see(&item).into_iter().for_each(|count| *count += 1);
            assert!(frequent.entries.len() <= CAPACITY);
        }
        let (&item, &count) = frequent.iter().max_by_key(|(_, count)| **count).unwrap();
        assert_eq!(item, 0);
        assert!((990..=999).contains(&count), "{count}");
    }
}
