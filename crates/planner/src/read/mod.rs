//! Plans a statement over several shards. It is bound once to a tree of operators ([`logical`]), which are pushed into
//! fragments for as long as their rows lie together ([`distribute`]). The result is a [`Steps`].
//!
//! The router evaluates no expression and joins no rows. It only moves rows, and merges those that it can compare.

mod describe;
mod distribute;
mod logical;
mod plan;
mod sql;

pub(crate) use self::describe::with_observations;
pub use self::describe::{NodeId, Observation, Observations};
use self::logical::Trust;
pub use self::plan::{
    Candidates, Delivery, Exchange, Extent, Fragment, KeyField, Locking, Merge, Number, Order, Ranking, SortKey, Steps,
};
pub use self::sql::{Matching, Part, Search, Sql};
use crate::bind::{self, Analysis, Literals};
use crate::{Arguments, Context, Footprint, Probes, unreadable};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardMap, ShardSet};
use shardwire_sql::lexer::OwnedStatement;
use shardwire_sql::parse::{self, Body, Query};

#[derive(Debug)]
pub struct Read {
    /// The query as it was given, which runs as it is if its values confine it to one shard.
    pub sql: String,
    pub footprint: Footprint,
    /// It calls `currval` or `lastval`, which only the connection that drew the value can answer.
    pub recalls_sequence: bool,
    pub shards_needed: ShardsNeeded,
    /// Its sharded tables, if it locks rows.
    pub locked_tables: Vec<String>,
    pub steps: Steps,
}

/// Which of a read's shards must be up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShardsNeeded {
    All,
    /// Any that have as many rows as its `LIMIT`, since it does not matter which rows those are.
    EnoughRows,
    /// Any one. It skips the rows that it cannot lock at once, which those of a shard that is down are.
    Any,
}

/// A data change that reads, in place of all that its target's shards lack, rows that were fetched for it.
#[derive(Debug)]
pub struct Finish {
    /// The target's.
    pub footprint: Footprint,
    pub steps: Steps,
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

/// A statement with its names resolved.
struct Bound<'a> {
    text: OwnedStatement,
    query: Query,
    analysis: Analysis<'a>,
}

impl<'a> Bound<'a> {
    fn new(sql: &str, context: &Context<'a>) -> Result<Self> {
        let text = OwnedStatement::new(sql)?;
        let statement = text.statement();
        let query = parse::parse(&statement).map_err(|problem| unreadable::refusal(&statement, problem))?;
        let mut analysis = bind::analyze(&statement, &query, context, Literals::ByValue)?;
        match analysis.refusal.take().or_else(|| analysis.physical_refusal()) {
            Some(refusal) if context.map.shard_count() > 1 => Err(refusal),
            _ => Ok(Self { text, query, analysis }),
        }
    }

    fn footprint(&self) -> Footprint {
        self.analysis.footprint(self.query.span)
    }

    fn steps(&self, context: &Context<'a>, probes: &mut Probes, trust: Trust) -> Result<Steps> {
        let tree = logical::build(&self.text.statement(), &self.query, &self.analysis, context, trust)?;
        let at_home = !self.analysis.home.is_empty() || !self.analysis.home_by_default.is_empty();
        let steps = distribute::plan(&tree, context, probes, self.footprint(), trust, at_home)?;
        if !steps.exchanges.is_empty() && self.analysis.may_read_own_setting() {
            return Err(Error::refused(
                "a statement that calls set_config and reads settings cannot run in several steps on different shards",
                "Call set_config in a statement of its own, before this one.",
            ));
        }
        Ok(steps)
    }

    fn shards_needed(&self, steps: &Steps) -> ShardsNeeded {
        let (Body::Select(select), locks) = (&self.query.body, &self.query.locks) else { return ShardsNeeded::All };
        let is_constant = |item: &parse::Item| bind::constant_token(&item.expr).is_some();
        let takes_any_rows =
            steps.root.merge.as_ref().is_some_and(|merge| {
                merge.limit.is_some() && (merge.hidden == 0 || select.items.iter().all(is_constant))
            });
        if !steps.exchanges.is_empty() || steps.root.extent.is_none() || self.analysis.findings.recalls_sequence {
            ShardsNeeded::All
        } else if !locks.is_empty() && locks.iter().all(|lock| lock.skips_locked) {
            ShardsNeeded::Any
        } else if takes_any_rows && self.analysis.notes.locking.is_empty() {
            ShardsNeeded::EnoughRows
        } else {
            ShardsNeeded::All
        }
    }

    /// Some values cannot be moved, such as an anonymous record. They are then computed from the moved tables.
    fn steps_by_any_means(&self, context: &Context<'a>, probes: &mut Probes) -> Result<Steps> {
        match self.steps(context, probes, Trust::Colocation) {
            Err(refusal) if refusal.is_refusal() => self.steps(context, probes, Trust::TablesOnly),
            planned => planned,
        }
    }
}

impl Read {
    /// Plans any query that changes no rows.
    pub fn plan(sql: &str, context: &Context, probes: &mut Probes) -> Result<Self> {
        let bound = Bound::new(sql, context)?;
        let steps = bound.steps_by_any_means(context, probes)?;
        let footprint = bound.footprint();
        Ok(Self {
            sql: sql.to_owned(),
            locked_tables: if bound.text.statement().locks_rows() { footprint.searched_tables() } else { Vec::new() },
            footprint,
            recalls_sequence: bound.analysis.findings.recalls_sequence,
            shards_needed: bound.shards_needed(&steps),
            steps,
        })
    }

    /// All that it may need, which may be none in particular.
    pub fn shards(&self, arguments: &Arguments, map: &ShardMap) -> ShardSet {
        let mut shards = self.footprint.possible_shards(arguments, map);
        if shards.len() > 1 {
            shards.extend(self.steps.shards(arguments, map).iter());
        }
        shards
    }

    pub fn weight(&self) -> usize {
        size_of::<Self>() + self.sql.len() + self.footprint.weight() + self.steps.weight()
    }
}

impl Finish {
    pub fn around_target(sql: &str, context: &Context, probes: &mut Probes) -> Result<Self> {
        let bound = Bound::new(sql, context)?;
        let target = match &bound.query.body {
            Body::Change(change) => change.target.name_span,
            _ => bound.query.span,
        };
        let mut footprint = bound.analysis.footprint(target);
        // Each shard of a sharded target would evaluate for itself what is not fetched for it.
        let mut steps = match footprint.scans.is_empty() {
            true => bound.steps_by_any_means(context, probes)?,
            false => bound.steps(context, probes, Trust::Colocation)?,
        };
        footprint.needs_home = footprint.scans.is_empty();
        steps.finishes_at_home |= footprint.needs_home;
        Ok(Self { footprint, steps })
    }

    pub fn weight(&self) -> usize {
        size_of::<Self>() + self.footprint.weight() + self.steps.weight()
    }
}

impl Locality {
    pub fn of(sql: &str, context: &Context) -> Result<Self> {
        let bound = Bound::new(sql, context)?;
        let is_split =
            |query: &Query| bound.analysis.notes.queries.get(&query.span).is_some_and(|note| note.spread.is_split());
        // A CTE that writes runs even if nothing reads it.
        let ctes = bound.query.with.iter().flat_map(|with| &with.ctes);
        let mut writes = ctes.map(|cte| &cte.query).filter(|query| matches!(query.body, Body::Change(_)));
        let is_local = is_split(&bound.query) && writes.all(is_split);
        Ok(Self { is_local, moves_key: bound.analysis.findings.moves_key, footprint: bound.footprint() })
    }
}
