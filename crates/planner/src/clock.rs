//! Makes `now()` and its kin one value on all shards, by reading them from parameters.

use super::splice::Edits;
use shardwire_sql::lexer::Statement;
use shardwire_sql::parse::Span;

/// The start of the transaction and the start of the statement, both `timestamptz`.
pub const TYPES: [u32; 2] = [1184, 1184];
pub const QUERY: &str = "SELECT pg_catalog.now(), pg_catalog.statement_timestamp()";

const KEYWORDS: [(&str, &str); 5] = [
    ("current_timestamp", "timestamptz"),
    ("localtimestamp", "timestamp"),
    ("current_date", "date"),
    ("current_time", "timetz"),
    ("localtime", "time"),
];

/// The statement with the clock read from `$first` and the parameter after it. `None` if it reads no clock.
pub fn pin(statement: &Statement, first: usize) -> Option<String> {
    let mut edits = Edits::default();
    readings(statement, first).for_each(|(span, sql)| edits.replace(span, sql));
    (!edits.is_empty()).then(|| edits.apply(statement))
}

/// Each place where the statement reads the clock, in order, with the SQL that reads the parameter instead.
pub(crate) fn readings(statement: &Statement, first: usize) -> impl Iterator<Item = (Span, String)> {
    (0..statement.tokens.len()).filter_map(move |at| {
        let (span, parameter, target) = function(statement, at).or_else(|| keyword(statement, at))?;
        // The `ELSE` keeps the column's name, and the `CAST` makes it legal in `FROM`.
        let (original, number) = (statement.slice(span.range()), first + parameter);
        Some((span, format!("CAST(CASE WHEN true THEN ${number}::{target} ELSE {original} END AS {target})")))
    })
}

fn function(statement: &Statement, at: usize) -> Option<(Span, usize, String)> {
    if !statement.is_symbol(at + 1, "(") || !statement.is_symbol(at + 2, ")") {
        return None;
    }
    let parameter = match &*statement.name(at)? {
        "now" | "transaction_timestamp" => 0,
        "statement_timestamp" => 1,
        _ => return None,
    };
    let start = match statement.is_symbol(at.wrapping_sub(1), ".") {
        true => at.checked_sub(2).filter(|&schema| statement.name(schema).is_some_and(|name| name == "pg_catalog"))?,
        false => at,
    };
    Some((Span::new(start, at + 3), parameter, "pg_catalog.timestamptz".into()))
}

fn keyword(statement: &Statement, at: usize) -> Option<(Span, usize, String)> {
    let (_, target) = KEYWORDS.iter().find(|(word, _)| statement.is_word(at, word))?;
    let is_label = statement.is_symbol(at.wrapping_sub(1), ".") || statement.is_word(at.wrapping_sub(1), "as");
    let end = if statement.is_symbol(at + 1, "(") { at + 4 } else { at + 1 };
    (!is_label).then(|| (Span::new(at, end), 0, format!("pg_catalog.{target}{}", statement.slice(at + 1..end))))
}
