//! Makes new SQL from the client's own text: runs of tokens are replaced, and everything else is copied as written.

use std::cmp::Reverse;

use shardwire_sql::lexer::Statement;
use shardwire_sql::parse::Span;

#[derive(Debug, Default)]
pub struct Edits(Vec<(Span, String)>);

impl Edits {
    /// An edit inside another one is dropped.
    pub fn replace(&mut self, span: Span, text: impl Into<String>) {
        self.0.push((span, text.into()));
    }

    pub fn insert(&mut self, before: usize, text: impl Into<String>) {
        self.replace(Span::new(before, before), text);
    }

    pub fn extend(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn apply(mut self, statement: &Statement) -> String {
        self.0.sort_by_key(|(span, _)| (span.start, span.start != span.end, Reverse(span.end)));
        let (mut sql, mut copied) = (String::new(), 0);
        for (span, text) in &self.0 {
            if span.start >= copied {
                append(&mut sql, statement.slice(copied..span.start));
                append(&mut sql, text);
                copied = span.end;
            }
        }
        append(&mut sql, statement.slice(copied..statement.tokens.len()));
        sql
    }
}

/// Adds text so that no token runs into the one before.
pub fn append(sql: &mut String, text: &str) {
    if !sql.is_empty() && !text.is_empty() && !sql.ends_with('(') && !text.starts_with([',', ')']) {
        sql.push(' ');
    }
    sql.push_str(text);
}
