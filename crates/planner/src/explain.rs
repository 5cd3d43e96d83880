//! `EXPLAIN`: the statement after the options is planned as it would be alone.

use super::read::Locality;
use super::{Arguments, Context, Footprint, Node, Probes, Route, ddl, node};
use crate::ExplainOptions;
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardMap, ShardSet};
use shardwire_sql::lexer::{OwnedStatement, Statement};

#[derive(Debug)]
pub struct Explain {
    pub options: ExplainOptions,
    pub explained: OwnedStatement,
    pub route: Route,
    footprint: Footprint,
    /// What runs if the route's destination is not one shard.
    pub node: Result<Box<Node>>,
}

impl Explain {
    pub(super) fn plan(
        statement: &Statement,
        options: ExplainOptions,
        context: &Context,
        probes: &mut Probes,
    ) -> Result<Self> {
        if options.format.is_none() {
            return Err(Error::refused(
                "EXPLAIN of a statement over several shards has only the formats TEXT and JSON",
                "Ask for one of those, or give the shard key.",
            ));
        }
        let explained = OwnedStatement::new(options.explained(statement).sql())?;
        let inner = explained.statement();
        let route = crate::router::route(&inner, context)?;
        if options.analyzes && ddl::claims(&inner, context) {
            let node = Ok(Box::new(Node::Ddl(ddl::plan(&inner, context)?)));
            return Ok(Self { options, explained, route, footprint: Footprint::default(), node });
        }
        let footprint = match Locality::of(inner.sql(), context) {
            Err(error) if error.is_refusal() => route.footprint().cloned().unwrap_or_default(),
            locality => locality?.footprint,
        };
        probes.is_explaining = true;
        // A shard's error has ended the transaction, so only the router's own can wait until the plan is needed.
        let node = match node::plan_query(&inner, context, probes) {
            Err(error) if error.is_from_postgres() => return Err(error),
            Err(_) if route.calls_routines && !options.analyzes => Ok(Box::new(Node::Routine)),
            planned => planned.map(Box::new),
        };
        Ok(Self { options, explained, route, footprint, node })
    }

    pub fn access(&self) -> Access {
        if self.options.analyzes { self.route.access } else { Access::Read }
    }

    /// Without `ANALYZE` nothing runs, and the guard has nothing to stop.
    pub(super) fn shards(&self, arguments: &Arguments, map: &ShardMap) -> ShardSet {
        if self.options.analyzes { self.footprint.shards(arguments, map) } else { ShardSet::default() }
    }
}
