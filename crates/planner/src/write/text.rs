//! A statement with its tree. SQL for a shard is put together from its text, and never printed from the tree.

use crate::Context;
use crate::bind::{self, Analysis, Literals};
use shardwire_base::error::{Error, Result};
use shardwire_sql::lexer::{OwnedStatement, Statement};
use shardwire_sql::parse::{self, Body, Change, Query, Span};
use shardwire_sql::quote;

pub struct Parsed {
    owned: OwnedStatement,
    pub query: Query,
}

impl Parsed {
    pub fn new(sql: &str) -> Result<Self> {
        let owned = OwnedStatement::new(sql)?;
        let query = parse::parse(&owned.statement()).map_err(|_| {
            Error::refused(
                "a write over several shards has syntax, in its text or in a column's default, that is not supported",
                "Confine the statement to one shard key, and give the key as a constant.",
            )
        })?;
        Ok(Self { owned, query })
    }

    pub fn statement(&self) -> Statement<'_> {
        self.owned.statement()
    }

    pub fn analyze<'a>(&self, context: &Context<'a>) -> Result<Analysis<'a>> {
        let mut analysis = bind::analyze(&self.statement(), &self.query, context, Literals::ByValue)?;
        analysis.refusal.take().map_or(Ok(analysis), Err)
    }

    pub fn change(&self) -> Result<&Change> {
        match &self.query.body {
            Body::Change(change) => Ok(change),
            _ => Err(Error::internal("a query was planned as a write")),
        }
    }

    pub fn text(&self, span: Span) -> &str {
        self.statement().slice(span.range())
    }

    pub fn between(&self, start: usize, end: usize) -> &str {
        self.text(Span::new(start, end))
    }

    pub fn sql(&self) -> &str {
        self.statement().sql()
    }

    pub fn end(&self) -> usize {
        self.query.span.end
    }

    /// The data changes: those of the `WITH` clause, and then the statement itself.
    pub fn changes(&self) -> impl Iterator<Item = &Query> {
        let ctes = self.query.with.iter().flat_map(|with| &with.ctes).map(|cte| &cte.query);
        ctes.chain([&self.query]).filter(|query| change_of(query).is_some())
    }

    /// As much of the `WITH` clause as one of its queries, or the main query, can use. It may be nothing.
    pub fn with_before(&self, query: &Query) -> &str {
        let Some(with) = &self.query.with else { return "" };
        let count = with.ctes.partition_point(|cte| cte.span.end <= query.body_span.start);
        let last = if with.recursive { with.ctes.last() } else { with.ctes[..count].last() };
        last.map_or("", |cte| self.between(with.span.start, cte.span.end))
    }
}

pub fn change_of(query: &Query) -> Option<&Change> {
    match &query.body {
        Body::Change(change) => Some(change),
        _ => None,
    }
}

/// What a change calls the table that it writes, quoted.
pub fn alias(change: &Change) -> String {
    let alias = change.target.alias.as_ref().and_then(|alias| alias.name.as_ref());
    quote::name(alias.unwrap_or(&change.target.name.name))
}

pub fn list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}

/// `c1, c2, ..`: the names that the router gives to the columns of rows that it carries.
pub fn numbered(count: usize) -> String {
    list((1..=count).map(|number| format!("c{number}")))
}
