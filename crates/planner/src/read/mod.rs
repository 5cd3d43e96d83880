//! Plans a read over several shards at the lowest cost that is exact: merged in the router ([`merge`]), or finished in
//! Postgres ([`finish`]). The router evaluates no expression, and all SQL is spliced from the client's own.

mod aggregate;
mod combine;
mod describe;
mod finish;
mod grouping;
mod hoist;
mod merge;
mod ordered;
mod page;
mod prepare;
mod reduce;
mod select;
mod semi_join;
mod table;
mod text;
mod walk;

use self::finish::Site;
pub use self::finish::{Filter, Final, Input, Size};
pub use self::merge::{Locking, Merge, Number, Order, Ranking, SortKey};
pub use self::prepare::InitPlans;
pub use self::semi_join::MOST_FILTER_VALUES;
use self::text::Text;
use super::bind::too_complex;
use super::{Arguments, Context, Footprint, Probes};
use shardwire_base::error::Result;
use shardwire_base::placement::{ShardId, ShardMap, ShardSet};
use shardwire_base::wire::Column;
use shardwire_sql::parse::Body;

/// Bounds the stack that it takes to plan, run, print and drop reads within reads. The parser lets fewer nest.
const DEEPEST_READ: usize = 80;

#[derive(Debug)]
pub struct Read {
    /// The query as it was given, which runs as it is if its values confine it to one shard.
    pub sql: String,
    pub footprint: Footprint,
    /// It calls `currval` or `lastval`, which only the connection that drew the value can answer.
    pub recalls_sequence: bool,
    pub prelude: InitPlans,
    pub step: Step,
}

#[derive(Debug)]
pub enum Step {
    Merge(Merge),
    Finish(Final),
}

/// A data change that reads, in place of all that its target's shards lack, rows that were fetched for it.
#[derive(Debug)]
pub struct Finish {
    pub sql: String,
    /// The target's.
    pub footprint: Footprint,
    /// That of the statement as it was given.
    pub sources: Footprint,
    pub prelude: InitPlans,
    pub inputs: Vec<Input>,
}

/// Whether shards can run a statement as it stands, each for its own rows.
#[derive(Debug)]
pub struct Locality {
    /// Takes no account of `moves_key`.
    pub is_local: bool,
    /// It may give a row another key.
    pub moves_key: bool,
    pub footprint: Footprint,
}

struct Planner<'a, 'p> {
    context: Context<'a>,
    probes: &'p mut Probes,
    /// Those of the client's parameters, and of the ones that were added so far.
    types: Vec<u32>,
    has_clock: bool,
    /// How many reads this one is a subquery of.
    depth: usize,
}

impl<'a, 'p> Planner<'a, 'p> {
    fn new(context: &Context<'a>, probes: &'p mut Probes) -> Self {
        Self { context: *context, probes, types: context.parameter_types.to_vec(), has_clock: false, depth: 0 }
    }

    /// A planner for a subquery that takes parameters of these types.
    fn nested(&mut self, types: &[u32]) -> Planner<'a, '_> {
        Planner { types: types.to_vec(), probes: self.probes, depth: self.depth + 1, ..*self }
    }

    fn text(&mut self, sql: &str) -> Result<Text<'a>> {
        self.probes.charge(sql)?;
        Text::new(sql, &self.context)
    }

    fn describe(&mut self, sql: &str) -> Option<Vec<Column>> {
        self.probes.ask(sql, &self.types)
    }

    fn read(&mut self, sql: &str) -> Result<Read> {
        if self.depth > DEEPEST_READ {
            return Err(too_complex());
        }
        let text = self.text(sql)?;
        let (footprint, recalls_sequence) =
            (text.analysis.footprint(text.whole()), text.analysis.findings.recalls_sequence);
        let (text, prelude) = self.prepare(text)?;
        let open = self.probes.open();
        let merge = self.merge(&text);
        self.probes.await_answers(open)?;
        let step = match merge {
            Some(merge) => Step::Merge(merge),
            None => Step::Finish(self.finish(&text, Site::One)?),
        };
        Ok(Read { sql: sql.to_owned(), footprint, recalls_sequence, prelude, step })
    }
}

impl Read {
    /// Plans any query that changes no rows.
    pub fn plan(sql: &str, context: &Context, probes: &mut Probes) -> Result<Self> {
        Planner::new(context, probes).read(sql)
    }

    /// All that it may need, which may be none in particular.
    pub fn shards(&self, arguments: &Arguments, map: &ShardMap) -> ShardSet {
        let mut shards = self.footprint.possible_shards(arguments, map);
        if shards.len() > 1 && self.finishes_at_home() {
            shards.insert(ShardId::HOME);
        }
        shards
    }

    fn finishes_at_home(&self) -> bool {
        matches!(&self.step, Step::Finish(last) if last.footprint.needs_home)
            || self.prelude.subqueries.iter().any(|subquery| subquery.read.finishes_at_home())
    }
}

impl Finish {
    pub fn around_target(sql: &str, context: &Context, probes: &mut Probes) -> Result<Self> {
        let mut planner = Planner::new(context, probes);
        let text = planner.text(sql)?;
        let sources = text.analysis.footprint(text.whole());
        let (text, prelude) = planner.prepare(text)?;
        let target = match &text.query.body {
            Body::Change(change) => Some(change.target.name_span),
            _ => None,
        };
        if let Some(target) = target.filter(|_| text.note(&text.query).is_ok_and(|note| note.spread.is_split())) {
            let (sql, footprint) = (text.statement().sql().to_owned(), text.analysis.footprint(target));
            return Ok(Self { sql, footprint, sources, prelude, inputs: Vec::new() });
        }
        let table = target.and_then(|target| text.analysis.notes.tables.get(&target.start));
        let site = if table.is_some_and(|table| table.spread.is_split()) { Site::Each } else { Site::One };
        let Final { sql, footprint, inputs } = planner.finish(&text, site)?;
        Ok(Self { sql, footprint, sources, prelude, inputs })
    }
}

impl Locality {
    pub fn of(sql: &str, context: &Context) -> Result<Self> {
        let text = Text::new(sql, context)?;
        let is_split = |query| text.note(query).is_ok_and(|note| note.spread.is_split());
        // A CTE that writes runs even if nothing reads it.
        let mut writes =
            walk::ctes(&text.query).iter().map(|cte| &cte.query).filter(|query| matches!(query.body, Body::Change(_)));
        let is_local = is_split(&text.query) && writes.all(is_split);
        Ok(Self {
            is_local,
            moves_key: text.analysis.findings.moves_key,
            footprint: text.analysis.footprint(text.whole()),
        })
    }
}
