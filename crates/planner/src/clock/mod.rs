//! Makes `now()` and its kin one value on all shards, by reading them from parameters or constants.

mod new_columns;
mod views;
pub mod words;

pub use self::new_columns::fix_new_values;
pub use self::views::{Expansion, cannot_expand, expand_chosen_views, expand_views, view_reads_clock};
use super::splice::Edits;
use crate::Context;
use crate::write::Write;
use shardwire_base::error::Result;
use shardwire_sql::lexer::Statement;
use shardwire_sql::parse::Span;

/// The start of the transaction and the start of the statement, both `timestamptz`.
pub const TYPES: [u32; 2] = [1184, 1184];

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

/// The statement with the clock read from two expressions of the [`TYPES`].
pub fn fix(statement: &Statement, times: &[String; 2]) -> String {
    let mut edits = Edits::default();
    readings_from(statement, |which| times[which].clone()).for_each(|(span, sql)| edits.replace(span, sql));
    edits.apply(statement)
}

/// SQL for a `timestamptz`, given SQL for the text of the interval since the year 2000 began.
pub fn timestamp(interval: &str) -> String {
    format!("('2000-01-01 00:00:00+00'::pg_catalog.timestamptz + {interval}::pg_catalog.interval)")
}

pub fn is_read_by(statement: &Statement) -> bool {
    readings(statement, 1).next().is_some()
}

/// The statement with the defaults that read the clock written into it. `None` if it takes no such default.
pub fn spell_out_defaults(statement: &Statement, context: &Context) -> Result<Option<String>> {
    Write::spell_out_clock_defaults(statement, context)
}

/// Each place where the statement reads the clock, in order, with the SQL that reads the parameter instead.
pub(crate) fn readings(statement: &Statement, first: usize) -> impl Iterator<Item = (Span, String)> {
    readings_from(statement, move |which| format!("${}", first + which))
}

fn readings_from(statement: &Statement, time: impl Fn(usize) -> String) -> impl Iterator<Item = (Span, String)> {
    (0..statement.tokens.len()).filter_map(move |at| {
        let (span, which, target) = function(statement, at).or_else(|| keyword(statement, at))?;
        // The `ELSE` keeps the column's name, and the `CAST` makes it legal in `FROM`.
        let (original, time) = (statement.slice(span.range()), time(which));
        Some((span, format!("CAST(CASE WHEN true THEN {time}::{target} ELSE {original} END AS {target})")))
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
