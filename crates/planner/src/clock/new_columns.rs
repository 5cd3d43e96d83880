//! Has `ALTER TABLE` fill existing rows with one time on all shards, while the column's default goes on reading the clock.

use std::ops::Range;

use super::readings_from;
use crate::Context;
use crate::splice::Edits;
use shardwire_catalog::phrases::Phrases;
use shardwire_sql::lexer::Statement;

/// The words that end a default in a column's definition.
const CONSTRAINTS: &str = "not null constraint check unique primary references generated collate deferrable initially";

/// `None` if the statement computes no value of an existing row from the clock.
pub fn fix_new_values(statement: &Statement, times: &[String; 2], context: &Context) -> Option<String> {
    let start = statement.skip(statement.skip(statement.after(0, "alter table")?, "if exists"), "only");
    let (name, actions) = statement.qualified_name(start)?;
    let table = context.catalog.relation(name.schema.as_deref(), &name.name, context.search_path)?;
    let readings: Vec<_> = readings_from(statement, |which| times[which].clone()).collect();
    let mut edits = Edits::default();
    for action in statement.items(actions..statement.tokens.len()) {
        let column = statement.skip(statement.skip(action.start + 1, "column"), "if not exists");
        let is_new = statement.is_word(action.start, "add")
            && statement.name(column).is_some_and(|name| table.column_position(&name).is_none());
        let is_converted = statement.is_word(action.start, "alter");
        let keyword =
            statement.find_outer(action.clone(), |at| statement.is_word(at, if is_new { "default" } else { "using" }));
        let value = keyword + 1..if is_new { end_of_default(statement, keyword + 1..action.end) } else { action.end };
        let mut inside = readings.iter().filter(|(span, _)| value.contains(&span.start)).peekable();
        if inside.peek().is_some() && (is_new || is_converted) {
            inside.for_each(|(span, sql)| edits.replace(*span, sql));
            if is_new {
                let (column, default) = (statement.spelling(column), statement.slice(value.clone()));
                edits.insert(action.end, format!(", ALTER COLUMN {column} SET DEFAULT {default}"));
            }
        }
    }
    (!edits.is_empty()).then(|| edits.apply(statement))
}

fn end_of_default(statement: &Statement, rest: Range<usize>) -> usize {
    let mut depth = 0;
    let ends = |&at: &usize| {
        depth += i32::from(statement.is_word(at, "case") || matches!(statement.spelling(at), "(" | "["));
        depth -= i32::from(statement.is_word(at, "end") || matches!(statement.spelling(at), ")" | "]"));
        depth == 0 && statement.is_any(at, CONSTRAINTS)
    };
    rest.clone().find(ends).unwrap_or(rest.end)
}
