//! Configures a sequence on each shard so that no two shards ever give out the same value.
//!
//! A *spread* sequence with step `i` on `N` shards has the increment `N * i`, and shard `s` starts `s * i` after the
//! home shard. Any other is *parked*: it counts as usual on the home shard, and is set to its limit on the other
//! shards, so that `nextval` fails there.
//!
//! Every shard would wrap to the same value, so a sequence with `CYCLE` is parked, and cycles on the home shard only.

use super::{Relation, RelationKind, Sequence};
use shardwire_base::error::{Error, Result};
use shardwire_sql::quote;

/// The state of a sequence on one shard.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Position {
    increment: i128,
    start: i128,
    last: i128,
    is_called: bool,
    cycles: bool,
}

/// How a sequence was laid out until now.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PreviousLayout {
    /// Each shard counted by itself.
    Independent,
    Spread,
    Parked,
}

/// How a sequence is to be laid out.
pub struct SequenceLayout<'a> {
    relation: &'a Relation,
    options: Sequence,
    /// The increment that the user asked for.
    step: i128,
    shards: usize,
}

impl Position {
    /// A query for the text that `parse` reads.
    pub fn query(sequence: &Relation) -> String {
        format!(
            "SELECT pg_catalog.concat_ws(' ', seqincrement, seqstart, last_value, is_called::int4, seqcycle::int4) \
             FROM {}, pg_catalog.pg_sequence WHERE seqrelid = {}::pg_catalog.regclass",
            sequence.sql(),
            quote::literal(&sequence.sql())
        )
    }

    /// SQL that blocks other sessions' `nextval` until the transaction ends, by setting an option to its current value.
    pub fn lock(sequence: &Relation) -> Option<String> {
        Some(format!("ALTER SEQUENCE {} MINVALUE {}", sequence.sql(), sequence.sequence?.min))
    }

    pub fn parse(text: &str) -> Result<Self> {
        match text.split(' ').flat_map(str::parse).collect::<Vec<i128>>()[..] {
            [increment, start, last, called, cycles] => {
                Ok(Self { increment, start, last, is_called: called == 1, cycles: cycles == 1 })
            }
            _ => Err(Error::internal(format!("unexpected position of a sequence: {text}"))),
        }
    }

    /// The `last_value` and `is_called` that a spread sequence would have on a single server. `positions` is indexed by
    /// shard.
    pub fn furthest(positions: &[Self]) -> Option<(i128, bool)> {
        // A shard that has given out no value is ahead of the home shard only by its offset, so it is ignored.
        let used = positions.iter().take(1).chain(positions.iter().filter(|at| at.is_called));
        used.max_by_key(|at| at.last * at.increment.signum()).map(|at| (at.last, at.is_called))
    }

    pub fn is_called(self) -> bool {
        self.is_called
    }
}

impl<'a> SequenceLayout<'a> {
    /// `spread_over` is the number of shards that the sequence's present increment was multiplied by.
    pub fn new(relation: &'a Relation, spread_over: usize, shards: usize) -> Option<Self> {
        let options = relation.sequence.filter(|_| relation.kind != RelationKind::Temporary)?;
        let (increment, factor) = (i128::from(options.increment), spread_over.max(1) as i128);
        let step = if increment % factor == 0 { increment / factor } else { increment };
        Some(Self { relation, options, step, shards })
    }

    /// Infers the present layout and the step from each shard's position, even if the last change reached only some
    /// shards.
    pub fn found(relation: &'a Relation, positions: &[Position], shards: usize) -> Option<(Self, PreviousLayout)> {
        let mut layout = Self::new(relation, 1, shards)?;
        let (home, count) = (positions.first()?, positions.len() as i128);
        let Some(second) = positions.get(1) else { return Some((layout, PreviousLayout::Independent)) };
        layout.step = home.increment;
        if second.start != home.start && second.increment == (second.start - home.start) * count {
            layout.step = second.start - home.start;
            return Some((layout, PreviousLayout::Spread));
        }
        let is_parked = positions.iter().skip(1).all(|position| position.start == layout.limit());
        Some((layout, if is_parked { PreviousLayout::Parked } else { PreviousLayout::Independent }))
    }

    /// Whether every shard already has the wanted layout. `positions` is indexed by shard.
    pub fn is_settled(&self, past: PreviousLayout, positions: &[Position]) -> bool {
        let home = positions.first().map_or(0, |home| home.last);
        let is_in_step = |(shard, at): (usize, &Position)| {
            at.increment == self.increment()
                && (at.last - self.offset(shard, home)).checked_rem(at.increment) == Some(0)
        };
        match past {
            PreviousLayout::Spread => self.relation.is_spread() && positions.iter().enumerate().all(is_in_step),
            PreviousLayout::Parked => {
                !self.relation.is_spread()
                    && positions.iter().skip(1).all(|at| at.is_called && at.last == self.limit() && !at.cycles)
            }
            PreviousLayout::Independent => self.shards == 1,
        }
    }

    /// The first value beyond all that any shard has given out. `positions` is indexed by shard.
    pub fn next(&self, past: PreviousLayout, positions: &[Position]) -> i128 {
        let shards_used = if past == PreviousLayout::Parked { 1 } else { positions.len() };
        let candidates = positions.iter().take(shards_used).zip(0..).map(|(position, shard)| match past {
            _ if position.is_called => position.last + self.step,
            PreviousLayout::Spread => position.last - shard * self.step,
            _ => position.last,
        });
        candidates.max_by_key(|value| value * self.step.signum()).unwrap_or(self.options.start.into())
    }

    /// The first value from `next` on with which each shard draws the numbers whose claims it owns. Shard `s` of `N` owns
    /// those that leave the remainder `s + 1`.
    pub fn aligned(&self, next: i128) -> i128 {
        if self.step == 1 && self.relation.is_spread() {
            next + (1 - next).rem_euclid(self.shards as i128)
        } else {
            next
        }
    }

    /// SQL that gives a shard its layout, such that the home shard's next value is `next`.
    pub fn settle(&self, shard: usize, next: i128) -> Vec<String> {
        let (start, next) = match shard {
            1.. if !self.relation.is_spread() => (self.limit(), self.limit() + self.step),
            _ => (self.offset(shard, self.options.start.into()), self.offset(shard, next)),
        };
        let (increment, start, restart) = (self.increment(), self.clamp(start), self.clamp(next));
        let (name, cycle) = (self.relation.sql(), if shard > 0 { " NO CYCLE" } else { "" });
        let alter = format!("ALTER SEQUENCE {name} INCREMENT {increment} START {start} RESTART {restart}{cycle}");
        std::iter::once(alter).chain((restart != next).then(|| self.set_next(next))).collect()
    }

    /// SQL for another shard, after `setval` gave the home shard this value.
    pub fn follow(&self, shard: usize, value: i64) -> String {
        self.set_next(self.offset(shard, value.into()))
    }

    /// SQL that moves a parked sequence off its limit, so that `ALTER SEQUENCE` can narrow its range.
    pub fn unpark(&self) -> String {
        format!("ALTER SEQUENCE {} START {} RESTART", self.relation.sql(), self.options.start)
    }

    /// SQL that maps a value of `column`, which a shard gave out before the sequence was spread, to the value that the
    /// spread sequence would have given.
    pub fn renumbered(&self, shard: usize, column: &str) -> String {
        let (start, first) = (self.options.start, self.offset(shard, self.options.start.into()));
        format!("({column}::pg_catalog.numeric - ({start})) * {} + ({first})", self.shards)
    }

    /// The first value beyond those that `renumbered` gave, if `next` is the first beyond the old ones.
    pub fn next_after_renumbering(&self, next: i128) -> i128 {
        let start = i128::from(self.options.start);
        start + (next - start) * self.shards as i128
    }

    fn increment(&self) -> i128 {
        if self.relation.is_spread() { self.step * self.shards as i128 } else { self.step }
    }

    fn offset(&self, shard: usize, value: i128) -> i128 {
        value + shard as i128 * self.step
    }

    fn limit(&self) -> i128 {
        if self.step > 0 { self.options.max } else { self.options.min }.into()
    }

    fn clamp(&self, value: i128) -> i128 {
        value.min(self.options.max.into()).max(self.options.min.into())
    }

    /// SQL that makes `next` the next value. If `next` is past the limit, the sequence is left exhausted.
    fn set_next(&self, next: i128) -> String {
        let (name, value) = (quote::literal(&self.relation.sql()), self.clamp(next));
        format!("SELECT pg_catalog.setval({name}, {value}, {})", value != next)
    }
}
