//! The second level of planning: which kind of node runs a statement that needs several shards.

use std::sync::Arc;

use super::copy::{self, CopyIn, CopyOut};
use super::ddl::{self, Ddl};
use super::explain::Explain;
use super::read::Observations;
use super::triggers::Proposal;
use super::write::{self, Write};
use super::{Arguments, Context, ExplainOptions, Outline, Probes, Read, equivalent};
use shardwire_base::error::Result;
use shardwire_base::placement::{ShardMap, ShardSet};
use shardwire_sql::lexer::Statement;
use shardwire_sql::parse::{self, Body, Query};

#[derive(Debug)]
pub struct Plan {
    pub root: Node,
    /// It was chosen by statistics or rights, which change without the schema.
    pub is_perishable: bool,
}

#[derive(Debug)]
pub enum Node {
    Read(Arc<Read>),
    Explain(Explain),
    Ddl(Ddl),
    Write(Write),
    CopyIn(CopyIn),
    CopyOut(CopyOut),
    /// A statement whose routines the router steps through. Each of their statements is planned when it is reached.
    Routine,
}

/// What a plan does, as metrics and reports name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Merge,
    Gather,
    Write,
    Copy,
    Ddl,
    Explain,
}

pub fn plan(statement: &Statement, context: &Context, probes: &mut Probes) -> Result<Plan> {
    let root = match ExplainOptions::read(statement) {
        Some(options) => Node::Explain(Explain::plan(statement, options, context, probes)?),
        None if statement.is_word(0, "copy") => match copy::plan(statement, context, probes)? {
            copy::Planned::In(load) => Node::CopyIn(load),
            copy::Planned::Out(unload) => Node::CopyOut(unload),
        },
        None if ddl::claims(statement, context) => Node::Ddl(ddl::plan(statement, context)?),
        // The session runs the view's triggers, and the shards nothing.
        None if statement.is_any(0, "insert update delete with")
            && Proposal::of(statement, context).is_some_and(|proposal| proposal.is_instead()) =>
        {
            Node::Read(Arc::new(Read::plan("SELECT", context, probes)?))
        }
        None => plan_query(statement, context, probes)?,
    };
    Ok(Plan { root, is_perishable: probes.is_perishable })
}

pub(super) fn plan_query(statement: &Statement, context: &Context, probes: &mut Probes) -> Result<Node> {
    let refusal = match plan_as_written(statement, context, probes) {
        Err(error) if error.is_refusal() => error,
        planned => return planned,
    };
    let Some(other) = equivalent::of(statement, context, probes)? else { return Err(refusal) };
    // The first refusal is the one that speaks of the client's own text.
    plan_as_written(&other.statement(), context, probes)
        .map_err(|error| if error.is_refusal() { refusal } else { error })
}

fn plan_as_written(statement: &Statement, context: &Context, probes: &mut Probes) -> Result<Node> {
    let is_change = |query: &Query| matches!(query.body, Body::Change(_));
    let changes_rows = parse::parse(statement).is_ok_and(|query| {
        is_change(&query) || query.with.iter().flat_map(|with| &with.ctes).any(|cte| is_change(&cte.query))
    });
    if changes_rows {
        return Ok(Node::Write(write::plan(statement, context, probes)?));
    }
    Ok(Node::Read(Arc::new(Read::plan(statement.sql(), context, probes)?)))
}

impl Plan {
    pub fn kind(&self) -> Kind {
        match &self.root {
            Node::Read(read) if read.steps.exchanges.is_empty() => Kind::Merge,
            Node::Read(_) | Node::Routine => Kind::Gather,
            Node::Explain(_) => Kind::Explain,
            Node::Ddl(_) => Kind::Ddl,
            Node::Write(_) => Kind::Write,
            Node::CopyIn(_) | Node::CopyOut(_) => Kind::Copy,
        }
    }

    pub fn cacheable(&self) -> bool {
        matches!(self.root, Node::Read(_) | Node::Write(_))
    }

    pub fn weight(&self) -> usize {
        match &self.root {
            Node::Read(read) => read.weight(),
            Node::Write(write) => write.weight(),
            _ => size_of::<Self>(),
        }
    }

    pub fn shards(&self, arguments: &Arguments, map: &ShardMap) -> ShardSet {
        match &self.root {
            Node::Read(read) => read.shards(arguments, map),
            Node::Explain(explain) => explain.shards(arguments, map),
            Node::Ddl(ddl) => ddl.shards(arguments, map),
            Node::Write(write) => write.shards(arguments, map),
            Node::CopyIn(load) => load.shards(map),
            Node::Routine => ShardSet::default(),
            Node::CopyOut(unload) => unload.shards(arguments, map),
        }
    }
}

impl Node {
    pub fn outline(&self, arguments: &Arguments, map: &ShardMap, observed: Observations) -> Outline {
        match self {
            Self::Read(read) => read.outline(arguments, map, observed),
            Self::Explain(_) => Outline::new("Explain"),
            Self::Ddl(ddl) => ddl.outline(map),
            Self::Routine => Outline::new("Step through its routines in the router"),
            Self::Write(write) => write.outline(arguments, map, observed),
            Self::CopyIn(load) => load.outline(map),
            Self::CopyOut(unload) => unload.outline(arguments, map),
        }
    }
}
