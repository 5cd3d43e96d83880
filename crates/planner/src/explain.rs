//! `EXPLAIN`: its options are read here, and the statement after them is planned as it would be alone.

use super::read::Locality;
use super::{Arguments, Context, Footprint, Node, Probes, Route, node};
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardMap, ShardSet};
use shardwire_sql::lexer::{OwnedStatement, Statement};

#[derive(Debug)]
pub struct Explain {
    pub options: Options,
    pub explained: OwnedStatement,
    pub route: Route,
    footprint: Footprint,
    /// What runs if the route's destination is not one shard.
    pub node: Result<Box<Node>>,
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// In tokens, with the keyword.
    pub length: usize,
    pub analyzes: bool,
    pub is_text: bool,
    pub is_verbose: bool,
    pub shows_costs: bool,
}

impl Options {
    /// `None` for any other statement.
    pub fn read(statement: &Statement) -> Option<Self> {
        if !statement.is_word(0, "explain") {
            return None;
        }
        let is_query = statement.is_any(2, "select with values table") || statement.is_symbol(2, "(");
        let length = if statement.is_symbol(1, "(") && !is_query {
            (2..statement.tokens.len()).find(|&at| statement.is_symbol(at, ")"))? + 1
        } else {
            (1..).find(|&at| !statement.is_any(at, "analyze analyse verbose"))?
        };
        let value = |at: usize| statement.spelling(at + 1).trim_matches(['\'', '"']).to_ascii_lowercase();
        let last = |words: &str| (1..length).rfind(|&at| statement.is_any(at, words));
        let is_on = |at| !matches!(&*value(at), "false" | "off" | "0");
        Some(Self {
            length,
            analyzes: last("analyze analyse").is_some_and(is_on),
            is_verbose: last("verbose").is_some_and(is_on),
            shows_costs: last("costs").is_none_or(is_on),
            is_text: last("format").is_none_or(|at| value(at) == "text"),
        })
    }

    pub fn explained<'a>(&self, statement: &Statement<'a>) -> Statement<'a> {
        Statement { tokens: statement.tokens.get(self.length..).unwrap_or_default(), ..*statement }
    }
}

impl Explain {
    pub(super) fn plan(
        statement: &Statement,
        options: Options,
        context: &Context,
        probes: &mut Probes,
    ) -> Result<Self> {
        if !options.is_text {
            return Err(Error::refused(
                "EXPLAIN of a statement over several shards has only the text format",
                "Leave out the FORMAT option, or give the shard key.",
            ));
        }
        let explained = OwnedStatement::new(options.explained(statement).sql())?;
        let inner = explained.statement();
        let (route, footprint) = (super::route(&inner, context)?, Locality::of(inner.sql(), context)?.footprint);
        let node = node::plan_query(&inner, context, probes).map(Box::new);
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
