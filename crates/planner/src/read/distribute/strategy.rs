//! Chooses how the two sides of a join meet: by a broadcast, a repartition, a gather, or a look-up.

use super::rows::{Demand, Move, Rows};
use super::{Planner, Site};
use crate::bind::Var;
use shardwire_base::error::Result;
use shardwire_base::placement::ColoId;

/// What a row costs to move, besides one for each of its columns.
const ROW_COST: f64 = 4.0;
/// What an exchange costs even without rows, in the same units.
const EXCHANGE_COST: f64 = 2000.0;
/// One shard alone works on gathered rows, while all share repartitioned ones.
const GATHER_FACTOR: f64 = 1.2;

/// The sides whose rows the join keeps even without a match.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Preserved {
    Neither,
    Left,
    Both,
}

#[derive(Clone, Copy)]
pub struct Strategy {
    /// `None` for a side that stays.
    moves: [Option<Move>; 2],
    pub cost: f64,
}

impl Planner<'_, '_> {
    /// `None` if both sides are locked where they are.
    pub(super) fn strategy(
        &mut self,
        sides: [&mut Rows; 2],
        equalities: &[(Var, Var)],
        preserved: Preserved,
        demand: &Demand,
    ) -> Result<Option<Strategy>> {
        let is_preserved = [preserved != Preserved::Neither, preserved == Preserved::Both];
        let is_free = match (&sides[0].site, &sides[1].site) {
            (a @ Site::Split { .. }, b @ Site::Split { .. }) => self.tie(equalities, a, b),
            (Site::Split { .. }, Site::Any) => !is_preserved[1],
            (Site::Any, Site::Split { .. }) => !is_preserved[0],
            (a, b) => !a.is_split() && !b.is_split(),
        };
        if is_free {
            return Ok(Some(Strategy { moves: [None; 2], cost: 0.0 }));
        }
        let [a, b] = sides;
        let mut rows = [self.estimate(a)?, self.estimate(b)?];
        let sides = [&*a, &*b];
        if let (Some(page), Preserved::Left) = (demand.page, preserved) {
            rows[0] = rows[0].min(page.rows() * self.context.map.shard_count() as f64);
        }
        let width = sides.map(|side| ROW_COST + self.needed(side, demand).len() as f64);
        let moved = [0, 1].map(|side| EXCHANGE_COST + rows[side] * width[side]);
        let is_across = |pair: &[Var; 2]| [0, 1].iter().all(|&side| sides[side].columns.contains(&pair[side]));
        let pairs: Vec<[Var; 2]> = equalities.iter().flat_map(|&(x, y)| [[x, y], [y, x]]).filter(is_across).collect();

        let mut choices = Vec::new();
        let mut offer = |moves: [Option<Move>; 2], cost: f64| {
            let is_allowed = [0, 1].iter().all(|&side| moves[side].is_none() || sides[side].locks.is_empty());
            choices.extend(is_allowed.then_some(Strategy { moves, cost }));
        };
        for (stays, goes) in [(0, 1), (1, 0)] {
            let Site::Split { extent, .. } = &sides[stays].site else { continue };
            let only = |how: Move| if goes == 0 { [Some(how), None] } else { [None, Some(how)] };
            // Between equal moves, that towards the larger side is the less likely to be followed by another.
            let preference = 1.0 / (2.0 + rows[stays]);
            if !is_preserved[goes] {
                offer(
                    only(Move::Broadcast),
                    EXCHANGE_COST + rows[goes] * width[goes] * self.shard_count(Some(extent)).max(1.5) + preference,
                );
            }
            for pair in &pairs {
                for key in self.keys_of(&sides[stays].site, pair[stays]) {
                    offer(only(Move::Repartition(pair[goes], key.colo)), moved[goes] + preference);
                }
            }
        }
        if let Some((pair, colo)) = pairs.first().zip(self.widest_colo()) {
            offer(pair.map(|var| Some(Move::Repartition(var, colo))), moved[0] + moved[1] + 2.0 * EXCHANGE_COST);
        }
        let gathers = sides.map(|side| side.site.is_split().then_some(Move::Gather));
        offer(
            gathers,
            [0, 1].iter().filter(|&&side| gathers[side].is_some()).map(|&side| moved[side] * GATHER_FACTOR).sum(),
        );
        // The preserved side cannot be broadcast, but once it is gathered its values can narrow the other.
        if let Some(pair) =
            pairs.first().filter(|_| preserved == Preserved::Left && sides[1].site.is_split() && rows[0] < rows[1])
        {
            let matches = rows[1] * (rows[0] / self.distinct_values(sides[1], pair[1])?).min(1.0);
            let values = rows[0] * ROW_COST * self.context.map.shard_count() as f64;
            offer([Some(Move::Gather); 2], moved[0] + EXCHANGE_COST + values + matches * width[1] * GATHER_FACTOR);
        }
        Ok(choices.into_iter().min_by(|a, b| a.cost.total_cmp(&b.cost)))
    }

    /// The colo whose keys spread rows over the most shards.
    pub(super) fn widest_colo(&self) -> Option<ColoId> {
        let layouts = self.context.map.layouts().iter().zip(0..=u16::MAX);
        layouts.min_by_key(|(layout, _)| std::cmp::Reverse(layout.shards().len())).map(|(_, colo)| ColoId(colo))
    }

    pub(super) fn follow(&mut self, strategy: Strategy, sides: [Rows; 2], demands: [&Demand; 2]) -> Result<[Rows; 2]> {
        let mut sides = sides.map(Some);
        // The smaller goes first, so that its values can narrow the other.
        let rows = |side: usize| sides[side].as_ref().and_then(|rows| rows.estimate).unwrap_or(0.0);
        let order = if demands[0].page.is_none() && rows(1) < rows(0) { [1, 0] } else { [0, 1] };
        for side in order {
            let Some((to, rows)) = strategy.moves[side].and_then(|to| Some((to, sides[side].take()?))) else {
                continue;
            };
            let is_taken = sides[1 - side].as_ref().is_some_and(|other| other.partials.is_some());
            let demand =
                Demand { aggregation: demands[side].aggregation.filter(|_| !is_taken), ..demands[side].clone() };
            sides[side] = Some(self.move_rows(rows, to, &demand)?);
        }
        Ok(sides.map(|rows| rows.unwrap_or_else(|| Rows::new(Vec::new(), Default::default(), Site::Any))))
    }
}
