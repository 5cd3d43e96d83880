//! The refusal of a statement that Postgres accepts and the router's parser cannot read.

use super::bind::too_complex;
use shardwire_base::error::Error;
use shardwire_sql::lexer::Statement;
use shardwire_sql::parse::Unreadable;

/// For a query or a data change that Postgres has accepted.
pub fn refusal(statement: &Statement, problem: Unreadable) -> Error {
    refusal_in("in a statement that uses a sharded or reference table", statement, problem)
}

pub fn utility_refusal(statement: &Statement, problem: Unreadable) -> Error {
    refusal_in("through the router", statement, problem)
}

fn refusal_in(place: &str, statement: &Statement, problem: Unreadable) -> Error {
    match problem {
        Unreadable::TooDeep => too_complex(),
        Unreadable::Syntax(at) => {
            let near: String =
                statement.slice(at.saturating_sub(2)..statement.tokens.len().min(at + 2)).chars().take(80).collect();
            Error::refused(
                format!("the syntax near \"{near}\" is not supported {place}"),
                "Write the statement without it.",
            )
        }
    }
}
