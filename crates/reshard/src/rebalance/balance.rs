//! Chooses the partitions that must move, and their new shards. No I/O.

use std::collections::BTreeMap;

use shardwire_base::placement::{Layout, ShardId, ShardSet, Unit};

/// Sizes are estimates, so a shard that is this close to the mean is left alone.
const TOLERATED_SKEW: f64 = 1.05;
/// As a share of a shard's mean size.
const LARGE_PARTITION: f64 = 0.01;

/// The shards that own partitions. One that has only placed keys is kept for those.
pub fn owners(layout: &Layout) -> ShardSet {
    layout.owners().iter().copied().collect()
}

/// Gives each of the `new` shards its share of the partitions.
pub fn grown(layout: &Layout, new: &ShardSet) -> Layout {
    let mut shards = owners(layout);
    shards.extend(new.iter());
    leveled(layout, &shards, new, count)
}

/// Divides what the shard has among the `others`, of which there must be one.
pub fn drained(layout: &Layout, shard: ShardId, others: &ShardSet) -> Layout {
    let mut loads = loads(layout, others, count);
    let leaving = layout.units_on(shard);
    let partitions: Vec<_> = leaving.iter().filter(|unit| count(**unit) > 0.0).copied().collect();
    let mut takers = Vec::new();
    for _ in &partitions {
        let Some((&taker, load)) = loads.iter_mut().min_by(|a, b| a.1.total_cmp(b.1)) else { break };
        *load += 1.0;
        takers.push(taker);
    }
    // Neighbouring partitions stay together, which keeps the stored map short.
    takers.sort();
    let mut drained = layout.clone();
    for taker in others.iter() {
        let taken = partitions.iter().zip(&takers).filter(|(_, to)| **to == taker);
        drained.assign(&taken.map(|(unit, _)| *unit).collect::<Vec<_>>(), taker);
    }
    for key in layout.placed_keys().iter().filter(|key| key.shard == shard) {
        drained.assign(&[Unit::Key(key.hash)], drained.partition_owner(key.hash));
    }
    drained
}

/// Moves partitions from the shards that have more than the mean to those that have less. Placed keys stay.
pub fn evened(layout: &Layout, size: impl Fn(Unit) -> f64) -> Layout {
    let shards = owners(layout);
    let loads = loads(layout, &shards, &size);
    let is_even = loads.values().all(|&load| load <= mean(&loads) * TOLERATED_SKEW);
    if is_even { layout.clone() } else { leveled(layout, &shards, &shards, size) }
}

fn count(unit: Unit) -> f64 {
    if matches!(unit, Unit::Partition(_)) { 1.0 } else { 0.0 }
}

fn loads(layout: &Layout, shards: &ShardSet, weight: impl Fn(Unit) -> f64) -> BTreeMap<ShardId, f64> {
    shards.iter().map(|shard| (shard, layout.units_on(shard).into_iter().map(&weight).sum())).collect()
}

fn mean(loads: &BTreeMap<ShardId, f64>) -> f64 {
    loads.values().sum::<f64>() / loads.len().max(1) as f64
}

/// A partition moves if that brings both of its shards closer to the mean, so no shard both gives and takes.
fn leveled(layout: &Layout, shards: &ShardSet, takers: &ShardSet, weight: impl Fn(Unit) -> f64) -> Layout {
    let mut loads = loads(layout, shards, &weight);
    let (mean, mut taken) = (mean(&loads), BTreeMap::<ShardId, Vec<Unit>>::new());
    let takers: ShardSet = takers.iter().filter(|taker| loads.get(taker).is_some_and(|&load| load < mean)).collect();
    let mut partitions: Vec<_> = layout.units().filter(|(unit, _)| count(*unit) > 0.0).collect();
    partitions.reverse();
    // Large partitions come last, since their users wait longest. The others keep their order, and so stay in ranges.
    let rank = |unit: Unit| weight(unit).max(mean * LARGE_PARTITION);
    partitions.sort_by(|a, b| rank(a.0).total_cmp(&rank(b.0)));
    for (unit, owner) in partitions {
        let weight = weight(unit);
        let excess = |shard: ShardId| loads.get(&shard).map_or(0.0, |load| load - mean);
        if weight > 0.0
            && excess(owner) > weight / 2.0
            && !takers.contains(owner)
            && let Some(taker) = takers.iter().find(|&taker| -excess(taker) >= weight / 2.0)
        {
            *loads.entry(owner).or_default() -= weight;
            *loads.entry(taker).or_default() += weight;
            taken.entry(taker).or_default().push(unit);
        }
    }
    let mut leveled = layout.clone();
    taken.iter().for_each(|(&taker, units)| leveled.assign(units, taker));
    leveled
}

#[cfg(test)]
mod tests {
    use super::*;
    use shardwire_base::placement::HashFunction;

    fn even(shards: usize) -> Layout {
        Layout::initial("colo", HashFunction::SipHash, 4096, &ShardSet::all(shards).iter().collect::<Vec<_>>()).unwrap()
    }

    fn counts(layout: &Layout) -> Vec<usize> {
        layout.shards().iter().map(|shard| layout.partitions_on(shard)).collect()
    }

    fn moved(from: &Layout, to: &Layout) -> usize {
        from.owners().iter().zip(to.owners()).filter(|(old, new)| old != new).count()
    }

    #[test]
    fn a_fourth_shard_takes_a_quarter_and_nothing_else_moves() {
        let (new, three) = (ShardSet::one(ShardId(3)), even(3));
        let four = grown(&three, &new);
        assert_eq!((counts(&four), moved(&three, &four)), (vec![1024; 4], 1024));
        assert_eq!(grown(&four, &new), four);
    }

    #[test]
    fn a_drain_moves_only_the_drained_shards_partitions() {
        let (four, others): (_, ShardSet) = (even(4), [0, 2, 3].map(ShardId).into_iter().collect());
        let three = drained(&four, ShardId(1), &others);
        assert_eq!((counts(&three), moved(&four, &three)), (vec![1366, 1365, 1365], 1024));
    }

    #[test]
    fn the_neighbours_of_a_huge_partition_move_and_it_stays() {
        let size = |unit: Unit| if unit == Unit::Partition(2047) { 4095.0 } else { 1.0 };
        let two = evened(&even(2), size);
        assert_eq!((counts(&two), two.owners()[2047]), (vec![1, 4095], ShardId(0)));
        assert_eq!(evened(&two, size), two);
    }
}
