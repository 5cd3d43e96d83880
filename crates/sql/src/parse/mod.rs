//! Parses our lexer's tokens into a syntax tree in which every node knows its range of tokens.
//!
//! sqlparser reads expressions and types, under a dialect that gives it Postgres's precedence and the forms that it
//! lacks. The clauses around them are walked here on the same parser, because its own spans cannot be trusted. A
//! statement is read to its last token or not at all, and the tree is never taller than [`TALLEST`].

mod change;
mod dialect;
mod from;
mod infix;
mod prefix;
mod query;
mod reader;
#[cfg(test)]
mod tests;
mod tokens;
mod tree;
mod types;
mod walk;
mod window;

use sqlparser::parser::{Parser, ParserError};

use self::dialect::Postgres;
use self::reader::TreeReader;
pub use self::tree::*;
pub use self::walk::Part;
use super::lexer::Statement;

/// A token costs about 300 bytes until the statement is routed.
const MOST_TOKENS: usize = 2_000_000;
/// The most `UNION`, `INTERSECT` and `EXCEPT` keywords. Postgres itself gives up on longer chains, or takes minutes.
const MOST_SET_OPERATORS: usize = 10_000;
const MOST_CONNECTIVES: usize = 100_000;
/// The deepest nesting of parentheses, calls and the like. A subquery counts as [`QUERY_DEPTH`] levels.
const DEEPEST: usize = 1000;
const QUERY_DEPTH: usize = 20;
/// The greatest height of the tree, which bounds the stack of whatever walks it. Chains of `AND`, `OR`, operators and
/// `UNION` are flat.
const TALLEST: usize = 250;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unreadable {
    /// Not understood from this token on.
    Syntax(usize),
    TooDeep,
}

/// Reads a query, or an `INSERT`, `UPDATE`, `DELETE` or `MERGE`.
pub fn parse(statement: &Statement) -> Result<Query, Unreadable> {
    parse_with_height(statement).map(|(query, _)| query)
}

/// Also returns the height of the tree, for a caller that walks one tree from inside another.
pub fn parse_with_height(statement: &Statement) -> Result<(Query, usize), Unreadable> {
    if is_too_long(statement) || is_too_deep(statement) {
        return Err(Unreadable::TooDeep);
    }
    let tokens = tokens::translate(statement);
    let dialect = Postgres::new(tokens::parentheses(statement));
    // The dialect counts depth itself, so that clauses count too.
    let mut parser = Parser::new(&dialect).with_recursion_limit(usize::MAX).with_tokens_with_locations(tokens);
    match TreeReader::new(&mut parser, &dialect).query() {
        Ok(query) if parser.index() == statement.tokens.len() => Ok((query, dialect.tallest.get())),
        Err(ParserError::RecursionLimitExceeded) => Err(Unreadable::TooDeep),
        _ => Err(Unreadable::Syntax(parser.index().min(statement.tokens.len().saturating_sub(1)))),
    }
}

fn is_too_long(statement: &Statement) -> bool {
    let length = statement.tokens.len();
    let has_more = |most: usize, words: &str| {
        length > most && (0..length).filter(|&at| statement.is_any(at, words)).count() > most
    };
    length > MOST_TOKENS
        || has_more(MOST_SET_OPERATORS, "union intersect except")
        || has_more(MOST_CONNECTIVES, "and or")
}

/// Finds most of what the parser would, without the cost of translating every token for it.
fn is_too_deep(statement: &Statement) -> bool {
    let mut depth = 0_usize;
    statement.tokens.len() > 10 * DEEPEST
        && (0..statement.tokens.len()).any(|at| {
            match statement.spelling(at) {
                "(" | "[" => depth += 1,
                ")" | "]" => depth = depth.saturating_sub(1),
                _ => {}
            }
            depth > DEEPEST
        })
}
