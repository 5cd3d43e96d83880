//! Plans the data changes that no single shard can run as they stand.
//!
//! A statement is rewritten as text, step by step, until each step is one of a few forms. Whatever form it takes,
//! every row is stored on the shard that owns its key, or on all of them, and every value is computed once.

mod advisory;
mod ahead;
mod amend;
mod as_of;
mod change;
mod changed;
mod collations;
mod cursor;
mod defaults;
mod found_keys;
mod identity;
mod merge;
mod parts;
mod prepare;
mod recursion;
mod reference;
mod repartition;
mod replay;
mod returning;
mod rights;
mod row_ids;
mod rules;
mod source;
mod split;
mod stages;
mod subject;
mod text;
mod together;

use std::sync::Arc;

pub use self::amend::{RowId, gated, sparing, without_cursor};
pub use self::as_of::AsOf;
pub use self::change::{Anchored, Reach, Spread};
pub use self::cursor::{CursorUse, Updatable};
pub use self::found_keys::FoundKeys;
pub use self::identity::Identity;
use self::parts::Parts;
pub use self::reference::{Copies, Reference};
pub use self::repartition::{Dealt, Repartition};
pub use self::replay::Replay;
pub use self::returning::{Order, Returning};
pub use self::rights::Precondition;
pub use self::source::SourceRows;
pub use self::split::{RoutedRows, Split, Text};
use self::stages::MOST_STAGES;
use self::text::Parsed;
use super::read::{NodeId, Observations, with_observations};
use super::{
    Arguments, Context, CrossShardUpsert, Finish, Footprint, Keys, Outline, Probes, Purpose, Read, Transport, clock,
};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardMap, ShardSet};
use shardwire_catalog::Effects;
use shardwire_sql::lexer::Statement;
use shardwire_sql::parse::{Action, Body};

/// Its SQL takes the client's parameters, then those of the clock, then the arrays that each stage leaves.
#[derive(Debug)]
pub struct Write {
    /// The client's own.
    pub sql: String,
    pub stages: Vec<Stage>,
    /// The command tag without its count; `None` for a `SELECT` whose `WITH` writes.
    pub verb: Option<&'static str>,
    pub uses_clock: bool,
    pub cursor: Option<CursorUse>,
    pub preconditions: Vec<Precondition>,
    /// The sharded tables that it searches, if it locks or changes rows that it finds.
    pub locked_tables: Vec<String>,
    pub upsert: Option<Box<CrossShardUpsert>>,
    pub effects: Effects,
    /// What is known to be needed before it runs. `None` for every shard.
    footprint: Option<Footprint>,
}

/// The main query or queries of the `WITH` clause, which run to their end before the next stage.
#[derive(Debug)]
pub struct Stage {
    /// `None` for the stage whose rows and count go to the client.
    pub name: Option<String>,
    pub step: Step,
    /// How many columns it returns, if they are neither kept nor the client's.
    pub width: usize,
    /// How its rows reach later stages, for each query that they use. If there are several, a row starts with the
    /// position of its own in this list, and then has the columns of them all.
    pub kept: Vec<Transport>,
    /// It must leave alone the rows that earlier stages have listed.
    pub spares_rows: bool,
    /// The SQLSTATEs that it may raise only because the stages run one after the other.
    pub mendable: Vec<&'static str>,
}

#[derive(Debug)]
pub enum Step {
    Read(Arc<Read>),
    Spread(Spread),
    Split(Split),
    Repartition(Repartition),
    Reference(Box<Reference>),
    Replay(Replay),
}

struct Planner<'a, 'p> {
    /// With the client's own parameters.
    context: Context<'a>,
    probes: &'p mut Probes,
    types: Vec<u32>,
    /// All that the statement may do to its session.
    effects: Effects,
    uses_clock: bool,
    /// Values move as text that depends on settings, which must be compared on all its shards beforehand.
    moves_styled_text: bool,
    preconditions: Vec<Precondition>,
}

pub fn plan(statement: &Statement, context: &Context, probes: &mut Probes) -> Result<Write> {
    let types = [context.parameter_types, &clock::TYPES].concat();
    let mut planner = Planner {
        context: *context,
        probes,
        types,
        effects: crate::route(statement, context)?.effects,
        uses_clock: false,
        moves_styled_text: false,
        preconditions: Vec::new(),
    };
    let parsed = planner.prepare(Parsed::new(statement.sql())?)?;
    let analysis = parsed.analyze(context)?;
    if analysis.findings.recalls_sequence {
        return Err(Error::refused(
            "currval and lastval in a write over several shards cannot tell which shard called nextval",
            "Read the value with RETURNING, and pass it as a parameter.",
        ));
    }
    let parts = Parts::new(&parsed, &analysis, context)?;
    let (cursor, stages) = (cursor(&parts)?, planner.stages(&parts)?);
    let footprint = match stages[..] {
        _ if analysis.findings.writes_reference => None,
        [_] if cursor.is_none() => Some(analysis.footprint(parsed.query.span)),
        _ if planner.moves_styled_text => Some(analysis.footprint(parsed.query.span)),
        _ => Some(certain_footprint(&parts)),
    };
    let mut actions = parts.list.iter().flat_map(|part| &part.write).map(|write| &write.change.action);
    let locks_rows = statement.locks_rows() || actions.any(|action| !matches!(action, Action::Insert { .. }));
    Ok(Write {
        sql: statement.sql().to_owned(),
        stages,
        verb: verb(&parsed.query.body),
        uses_clock: planner.uses_clock,
        cursor,
        preconditions: planner.preconditions,
        locked_tables: if locks_rows { analysis.footprint(parsed.query.span).searched_tables() } else { Vec::new() },
        upsert: planner.effects.changes_keys.then(|| CrossShardUpsert::of(statement, context)).flatten().map(Box::new),
        effects: planner.effects,
        footprint,
    })
}

/// Leaves out the tables whose keys may be found while the statement runs.
fn certain_footprint(parts: &Parts) -> Footprint {
    let mut all = Footprint::default();
    for part in &parts.list {
        let Footprint { needs_home, scans } = parts.analysis.footprint(part.span);
        let finds_keys =
            !part.uses.is_empty() || part.write.as_ref().is_some_and(|it| it.change.clauses.cursor.is_some());
        all.needs_home |= needs_home;
        all.scans
            .extend(scans.into_iter().filter(|it| it.keys != Keys::All || it.purpose == Purpose::Find && !finds_keys));
    }
    all
}

fn cursor(parts: &Parts) -> Result<Option<CursorUse>> {
    let mut uses = parts.list.iter().filter_map(|part| {
        let write = part.write.as_ref()?;
        let name = write.change.clauses.cursor.clone()?;
        Some(CursorUse { name, table: write.target.oid, table_name: write.target.name.clone() })
    });
    match (uses.next(), uses.next()) {
        (first, None) => Ok(first),
        _ => Err(Error::refused(
            "a statement can have WHERE CURRENT OF only once",
            "Send the writes one by one in the transaction.",
        )),
    }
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

    /// To be called for all rows that move between shards.
    fn carry(&mut self, transport: Transport) -> Transport {
        self.moves_styled_text |= transport.styles().numbers;
        transport
    }

    fn has_earlier_rows(&self) -> bool {
        self.types.len() > self.context.parameter_types.len() + clock::TYPES.len()
    }
}

impl Write {
    /// The shards that it is known to use before it runs, which may be none.
    pub fn shards(&self, arguments: &Arguments, map: &ShardMap) -> ShardSet {
        match (&self.stages[..], &self.footprint) {
            ([Stage { step: Step::Split(split), .. }], _) => split.shards(arguments, map),
            (_, Some(footprint)) => footprint.possible_shards(arguments, map),
            (_, None) => map.all_shards().clone(),
        }
    }

    /// Whether it is a plain `INSERT .. VALUES`.
    pub fn stores_plain_values(&self) -> bool {
        matches!(self.stages[..], [Stage { step: Step::Split(_), .. }])
    }

    pub fn outline(&self, arguments: &Arguments, map: &ShardMap, observed: Observations) -> Outline {
        let (scene, mut when, mut main) = (&Scene { arguments, map, observed }, "First", Outline::new("Write"));
        let mut others = Vec::new();
        for Stage { name, step, .. } in &self.stages {
            match name {
                Some(name) => others.push(Outline::new(format!("{when} {name}")).child(step.outline(scene))),
                None => (when, main) = ("Then", step.outline(scene)),
            }
        }
        others.into_iter().fold(main, Outline::child)
    }

    pub fn weight(&self) -> usize {
        let steps: usize = self.stages.iter().map(|stage| stage.step.weight()).sum();
        self.sql.len() * (1 + usize::from(self.upsert.is_some()))
            + steps
            + self.footprint.as_ref().map_or(0, Footprint::weight)
    }
}

impl Stage {
    fn main(step: Step) -> Self {
        Self { name: None, step, width: 0, kept: Vec::new(), spares_rows: false, mendable: Vec::new() }
    }
}

impl Step {
    fn outline(&self, scene: &Scene) -> Outline {
        let outline = match self {
            Self::Read(read) => scene.read(read),
            Self::Spread(spread) => spread.outline(scene),
            Self::Split(split) => split.outline(),
            Self::Repartition(repartition) => repartition.outline(scene),
            Self::Reference(reference) => reference.outline(scene),
            Self::Replay(replay) => replay.outline(scene),
        };
        with_observations(outline, (scene.observed)(NodeId::of(self)))
    }

    fn weight(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Read(read) => read.weight(),
                Self::Spread(spread) => spread.statement.weight(),
                Self::Split(split) => split.weight(),
                Self::Repartition(repartition) => repartition.weight(),
                Self::Reference(reference) => reference.weight(),
                Self::Replay(replay) => replay.weight(),
            }
    }
}

/// What an outline is drawn for.
struct Scene<'a> {
    arguments: &'a Arguments<'a>,
    map: &'a ShardMap,
    observed: Observations<'a>,
}

impl Scene<'_> {
    fn read(&self, read: &Read) -> Outline {
        read.outline(self.arguments, self.map, self.observed)
    }

    fn finish(&self, finish: &Finish, title: &str) -> Outline {
        finish.outline(Outline::new(title), self.arguments, self.map, self.observed)
    }
}
