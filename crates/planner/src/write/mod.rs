//! Plans the data changes that no single shard can run as they stand.
//!
//! A statement is rewritten as text, step by step, until each step is one of a few forms. Whatever form it takes,
//! every row is stored on the shard that owns its key, or on all of them, and every value is computed once.

mod ahead;
mod change;
mod changed;
mod collations;
mod defaults;
mod identity;
mod merge;
mod reference;
mod repartition;
mod returning;
mod row_ids;
mod row_security;
mod split;
mod stages;
mod subject;
mod text;

use std::sync::Arc;

pub use self::change::{Anchored, Spread};
use self::changed::Apart;
pub use self::reference::{Copies, Reference};
pub use self::repartition::{Pace, Repartition};
pub use self::returning::{Order, Returning};
pub use self::row_security::BlindWrite;
pub use self::split::{RoutedRows, Split, Text};
use self::text::Parsed;
use super::{Arguments, Context, Footprint, Outline, Probes, Read, Transport, clock};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardMap, ShardSet};
use shardwire_sql::lexer::Statement;
use shardwire_sql::parse::{Action, Body};

/// Its SQL takes the client's parameters, then those of the clock, then the arrays that each stage leaves.
#[derive(Debug)]
pub struct Write {
    pub stages: Vec<Stage>,
    pub last: Step,
    /// The command tag without its count; `None` for a `SELECT` whose `WITH` writes.
    pub verb: Option<&'static str>,
    pub uses_clock: bool,
    pub blind_writes: Vec<BlindWrite>,
    apart: Vec<Apart>,
    /// `None` for every shard.
    footprint: Option<Footprint>,
}

/// A query of the `WITH` clause, which runs to its end before the next.
#[derive(Debug)]
pub struct Stage {
    pub name: String,
    pub step: Step,
    /// How many columns it returns.
    pub width: usize,
    /// How its rows reach later steps, if they use them.
    pub kept: Option<Transport>,
}

#[derive(Debug)]
pub enum Step {
    Read(Arc<Read>),
    Spread(Spread),
    Split(Split),
    Repartition(Repartition),
    Reference(Reference),
}

struct Planner<'a, 'p> {
    /// With the client's own parameters.
    context: Context<'a>,
    probes: &'p mut Probes,
    types: Vec<u32>,
    uses_clock: bool,
    blind_writes: Vec<BlindWrite>,
    apart: Vec<Apart>,
}

pub fn plan(statement: &Statement, context: &Context, probes: &mut Probes) -> Result<Write> {
    let parsed = Parsed::new(statement.sql())?;
    let types = [context.parameter_types, &clock::TYPES].concat();
    let mut planner =
        Planner { context: *context, probes, types, uses_clock: false, blind_writes: Vec::new(), apart: Vec::new() };
    let analysis = parsed.analyze(context)?;
    if analysis.findings.recalls_sequence {
        return Err(Error::refused(
            "currval and lastval in a write over several shards cannot tell which shard called nextval",
            "Read the value with RETURNING, and pass it as a parameter.",
        ));
    }
    let (stages, last) = planner.stages(&parsed, &analysis)?;
    let footprint = (!analysis.findings.writes_reference).then(|| analysis.footprint(parsed.query.span));
    Ok(Write {
        stages,
        last,
        verb: verb(&parsed.query.body),
        uses_clock: planner.uses_clock,
        blind_writes: planner.blind_writes,
        apart: planner.apart,
        footprint,
    })
}

fn verb(body: &Body) -> Option<&'static str> {
    let Body::Change(change) = body else { return None };
    Some(match change.action {
        Action::Insert { .. } => "INSERT 0",
        Action::Update { .. } => "UPDATE",
        Action::Delete { .. } => "DELETE",
        Action::Merge { .. } => "MERGE",
    })
}

impl Planner<'_, '_> {
    fn context(&self) -> Context<'_> {
        Context { parameter_types: &self.types, ..self.context }
    }

    fn read(&mut self, sql: &str) -> Result<Arc<Read>> {
        Read::plan(sql, &Context { parameter_types: &self.types, ..self.context }, self.probes).map(Arc::new)
    }

    fn columns(&mut self, sql: &str) -> Result<Vec<shardwire_base::wire::Column>> {
        self.probes.columns(sql, &self.types)
    }

    fn first_clock_parameter(&self) -> usize {
        self.context.parameter_types.len() + 1
    }
}

impl Write {
    /// Refuses values with which one stage would see the changes of another.
    pub fn check(&self, arguments: &Arguments) -> Result<()> {
        self.apart.iter().try_for_each(|apart| apart.check(arguments))
    }

    /// The shards that it may use, as far as is known before it runs.
    pub fn shards(&self, arguments: &Arguments, map: &ShardMap) -> ShardSet {
        match (&self.last, &self.stages[..], &self.footprint) {
            (Step::Split(split), [], _) => split.shards(arguments, map),
            (_, _, Some(footprint)) => footprint.shards(arguments, map),
            (_, _, None) => map.all_shards().clone(),
        }
    }

    pub fn outline(&self, arguments: &Arguments, map: &ShardMap) -> Outline {
        let scene = &Scene { arguments, map };
        let stage = |stage: &Stage| Outline::new(format!("First {}", stage.name)).child(stage.step.outline(scene));
        self.stages.iter().map(stage).fold(self.last.outline(scene), Outline::child)
    }

    pub fn weight(&self) -> usize {
        let steps = self.stages.iter().map(|stage| &stage.step).chain([&self.last]);
        steps.map(Step::weight).chain(self.apart.iter().map(Apart::weight)).sum::<usize>()
            + self.footprint.as_ref().map_or(0, Footprint::weight)
    }
}

impl Step {
    fn outline(&self, scene: &Scene) -> Outline {
        match self {
            Self::Read(read) => scene.read(read),
            Self::Spread(spread) => spread.outline(scene),
            Self::Split(split) => split.outline(),
            Self::Repartition(repartition) => repartition.outline(scene),
            Self::Reference(reference) => reference.outline(scene),
        }
    }

    fn weight(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Read(read) => read.weight(),
                Self::Spread(spread) => spread.statement.weight(),
                Self::Split(split) => split.weight(),
                Self::Repartition(repartition) => repartition.sql.len() + repartition.source.weight(),
                Self::Reference(reference) => reference.home.weight() + reference.follower.len(),
            }
    }
}

/// What an outline is drawn for.
struct Scene<'a> {
    arguments: &'a Arguments<'a>,
    map: &'a ShardMap,
}

impl Scene<'_> {
    fn read(&self, read: &Read) -> Outline {
        read.outline(self.arguments, self.map, &|_| Vec::new())
    }
}
