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

    pub fn apply(self, statement: &Statement) -> String {
        self.apply_to(statement, Span::new(0, usize::MAX))
    }

    /// The text of one part of the statement, with the edits that lie in it.
    pub fn apply_to(&self, statement: &Statement, part: Span) -> String {
        let mut edits: Vec<_> = self.0.iter().filter(|(span, _)| part.contains(*span)).collect();
        edits.sort_by_key(|(span, _)| (span.start, span.start != span.end, Reverse(span.end)));
        let (mut sql, mut copied) = (String::new(), part.start);
        for (span, text) in edits {
            if span.start >= copied {
                append(&mut sql, statement.slice(copied..span.start));
                append(&mut sql, text);
                copied = span.end;
            }
        }
        append(&mut sql, statement.slice(copied..part.end.min(statement.tokens.len())));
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
