//! `EXPLAIN`: its options are read here, and the statement after them is planned as it would be alone.

use crate::sql::lexer::Statement;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// In tokens, with the keyword.
    pub length: usize,
    pub analyzes: bool,
    pub is_text: bool,
}

impl Options {
    /// `None` for any other statement.
    pub fn read(statement: &Statement) -> Option<Self> {
        let is_any = |at, words: &[&str]| words.iter().any(|word| statement.is_word(at, word));
        if !statement.is_word(0, "explain") {
            return None;
        }
        let is_query = is_any(2, &["select", "with", "values", "table"]) || statement.is_symbol(2, "(");
        let length = if statement.is_symbol(1, "(") && !is_query {
            (2..statement.tokens.len()).find(|&at| statement.is_symbol(at, ")"))? + 1
        } else {
            (1..).find(|&at| !is_any(at, &["analyze", "analyse", "verbose"]))?
        };
        let value = |at: usize| statement.spelling(at + 1).trim_matches(['\'', '"']).to_ascii_lowercase();
        let last = |words: &[&str]| (1..length).rfind(|&at| is_any(at, words));
        Some(Self {
            length,
            analyzes: last(&["analyze", "analyse"]).is_some_and(|at| !matches!(&*value(at), "false" | "off" | "0")),
            is_text: last(&["format"]).is_none_or(|at| value(at) == "text"),
        })
    }

    pub fn explained<'a>(&self, statement: &Statement<'a>) -> Statement<'a> {
        Statement { tokens: statement.tokens.get(self.length..).unwrap_or_default(), ..*statement }
    }
}
