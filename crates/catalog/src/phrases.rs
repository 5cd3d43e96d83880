//! Reads keyword phrases, qualified names and lists from tokens, for procedural code and utility statements.
//!
//! As with `Statement` itself, a position past the end matches nothing.

use std::ops::Range;

use shardwire_sql::lexer::{Lexed, Statement};

/// A name that may have a schema.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct QualifiedName {
    pub schema: Option<String>,
    pub name: String,
}

impl QualifiedName {
    /// Reads the text of a `regclass` literal.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let lexed = Lexed::new(str::from_utf8(text).ok()?).ok()?;
        let (name, _) = lexed.statements().next()?.qualified_name(0)?;
        Some(name)
    }
}

pub trait Phrases {
    /// The position after these words, if they all follow from `at`.
    fn after(&self, at: usize, phrase: &str) -> Option<usize>;

    /// Steps over a phrase that may be left out.
    fn skip(&self, at: usize, phrase: &str) -> usize {
        self.after(at, phrase).unwrap_or(at)
    }

    /// Reads `name`, `schema.name` or `database.schema.name`, and gives the position after it.
    fn qualified_name(&self, at: usize) -> Option<(QualifiedName, usize)>;

    /// The first position outside brackets for which `is_wanted` holds; else that of an unmatched closing bracket, or
    /// the end.
    fn find_outer(&self, range: Range<usize>, is_wanted: impl FnMut(usize) -> bool) -> usize;

    /// The tokens between the parenthesis at `at` and its partner.
    fn inside(&self, at: usize) -> Option<Range<usize>>;

    /// Splits a list at its top-level commas.
    fn items(&self, list: Range<usize>) -> Vec<Range<usize>>;

    /// The name that each item of a list starts with.
    fn leading_names(&self, list: Range<usize>) -> Vec<String>;
}

impl Phrases for Statement<'_> {
    fn after(&self, at: usize, phrase: &str) -> Option<usize> {
        phrase.split(' ').try_fold(at, |at, word| self.is_word(at, word).then_some(at + 1))
    }

    fn qualified_name(&self, mut at: usize) -> Option<(QualifiedName, usize)> {
        let mut name = QualifiedName { schema: None, name: self.name(at)?.into_owned() };
        for _ in 0..2 {
            let Some(part) = self.is_symbol(at + 1, ".").then(|| self.name(at + 2)).flatten() else { break };
            name = QualifiedName { schema: Some(name.name), name: part.into_owned() };
            at += 2;
        }
        Some((name, at + 1))
    }

    fn find_outer(&self, range: Range<usize>, mut is_wanted: impl FnMut(usize) -> bool) -> usize {
        let end = range.end.min(self.tokens.len());
        let mut depth = 0_usize;
        for at in range.start..end {
            if depth == 0 && is_wanted(at) {
                return at;
            }
            match self.spelling(at) {
                "(" | "[" => depth += 1,
                ")" | "]" if depth == 0 => return at,
                ")" | "]" => depth -= 1,
                _ => {}
            }
        }
        end.max(range.start)
    }

    fn inside(&self, at: usize) -> Option<Range<usize>> {
        self.is_symbol(at, "(").then(|| at + 1..self.find_outer(at + 1..usize::MAX, |_| false))
    }

    fn items(&self, list: Range<usize>) -> Vec<Range<usize>> {
        let mut items = Vec::new();
        let mut start = list.start;
        while start < list.end.min(self.tokens.len()) {
            let end = self.find_outer(start..list.end, |at| self.is_symbol(at, ","));
            items.push(start..end);
            start = end + 1;
        }
        items
    }

    fn leading_names(&self, list: Range<usize>) -> Vec<String> {
        self.items(list).into_iter().map(|item| self.name(item.start).unwrap_or_default().into_owned()).collect()
    }
}
