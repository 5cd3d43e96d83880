//! Reads a statement's tokens from left to right. A method that does not match consumes nothing.

use std::ops::Range;

use crate::lexer::Statement;

pub(super) struct Words<'a> {
    pub statement: Statement<'a>,
    pub at: usize,
}

impl Words<'_> {
    pub fn is_done(&self) -> bool {
        self.at >= self.statement.tokens.len()
    }

    pub fn word(&mut self, word: &str) -> bool {
        self.phrase(&[word])
    }

    pub fn phrase(&mut self, words: &[&str]) -> bool {
        let found = words.iter().enumerate().all(|(offset, word)| self.statement.is_word(self.at + offset, word));
        self.at += if found { words.len() } else { 0 };
        found
    }

    pub fn symbol(&mut self, symbol: &str) -> bool {
        let found = self.statement.is_symbol(self.at, symbol);
        self.at += usize::from(found);
        found
    }

    pub fn expect(&mut self, word: &str) -> Option<&mut Self> {
        self.word(word).then_some(self)
    }

    /// Skips an optional `WORK` or `TRANSACTION`.
    pub fn noise(&mut self) -> &mut Self {
        _ = self.word("work") || self.word("transaction");
        self
    }

    /// Skips a keyword, unless it is the last token and so the name itself.
    pub fn optional_before_name(&mut self, word: &str) -> &mut Self {
        _ = self.at + 1 < self.statement.tokens.len() && self.word(word);
        self
    }

    pub fn name(&mut self) -> Option<String> {
        let name = self.statement.name(self.at).filter(|name| !name.is_empty())?;
        self.at += 1;
        Some(name.into_owned())
    }

    /// `Some(None)` for `ALL`.
    pub fn name_or_all(&mut self) -> Option<Option<String>> {
        if self.word("all") { Some(None) } else { self.name().map(Some) }
    }

    /// A list with its parentheses, or an empty range if none starts here.
    pub fn parenthesised(&mut self) -> Option<Range<usize>> {
        let start = self.at;
        let mut depth = usize::from(self.symbol("("));
        while depth > 0 {
            if self.is_done() {
                return None;
            }
            depth += usize::from(self.statement.is_symbol(self.at, "("));
            depth -= usize::from(self.statement.is_symbol(self.at, ")"));
            self.at += 1;
        }
        Some(start..self.at)
    }

    /// The remaining tokens, if there are any.
    pub fn rest(&mut self) -> Option<Range<usize>> {
        let rest = self.at..self.statement.tokens.len();
        self.at = rest.end;
        (!rest.is_empty()).then_some(rest)
    }

    /// Skips the remaining tokens, which Postgres will check, and returns `value`.
    pub fn skip_rest<T>(&mut self, value: T) -> T {
        self.rest();
        value
    }
}
