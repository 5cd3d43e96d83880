//! Walks the tokens of a `COPY` statement, without recursion.
//!
//! Postgres has already accepted the statement's syntax, so what is not recognized is a form to refuse, not a typo.

use std::ops::Range;

use shardwire_sql::lexer::Statement;

/// Positions of tokens.
pub type Span = Range<usize>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TableName {
    pub schema: Option<String>,
    pub name: String,
    pub span: Span,
}

pub struct Cursor<'a> {
    pub statement: Statement<'a>,
    pub at: usize,
    pub end: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(statement: &Statement<'a>, span: Span) -> Self {
        Self { statement: *statement, at: span.start, end: span.end }
    }

    pub fn over(&self, span: Span) -> Self {
        Self::new(&self.statement, span)
    }

    pub fn is_done(&self) -> bool {
        self.at >= self.end
    }

    /// Whether these words come next.
    pub fn sees(&self, words: &[&str]) -> bool {
        self.at + words.len() <= self.end && (self.at..).zip(words).all(|(at, word)| self.statement.is_word(at, word))
    }

    pub fn words(&mut self, words: &[&str]) -> bool {
        let seen = self.sees(words);
        self.at += if seen { words.len() } else { 0 };
        seen
    }

    pub fn word(&mut self, word: &str) -> bool {
        self.words(&[word])
    }

    pub fn symbol(&mut self, symbol: &str) -> bool {
        let seen = !self.is_done() && self.statement.is_symbol(self.at, symbol);
        self.at += usize::from(seen);
        seen
    }

    pub fn name(&mut self) -> Option<String> {
        let name = self.statement.name(self.at).filter(|_| !self.is_done())?;
        self.at += 1;
        Some(name.into_owned())
    }

    pub fn string(&mut self) -> Option<String> {
        let bytes = self.statement.string(self.at).filter(|_| !self.is_done())?;
        self.at += 1;
        String::from_utf8(bytes.into_owned()).ok()
    }

    /// `name`, `schema.name` or `database.schema.name`.
    pub fn table_name(&mut self) -> Option<TableName> {
        let start = self.at;
        let (mut schema, mut name) = (None, self.name()?);
        while self.symbol(".") {
            schema = Some(std::mem::replace(&mut name, self.name()?));
        }
        Some(TableName { schema, name, span: start..self.at })
    }

    /// Passes a parenthesized group, and returns what is inside.
    pub fn group(&mut self) -> Option<Span> {
        if self.is_done() || !self.statement.is_symbol(self.at, "(") {
            return None;
        }
        let start = self.at + 1;
        self.skip();
        Some(start..self.at - 1)
    }

    /// Passes one token, or a whole group in parentheses or brackets.
    fn skip(&mut self) {
        let mut depth = 0usize;
        while !self.is_done() {
            match self.statement.spelling(self.at) {
                "(" | "[" => depth += 1,
                ")" | "]" => depth = depth.saturating_sub(1),
                _ => {}
            }
            self.at += 1;
            if depth == 0 {
                break;
            }
        }
    }

    pub fn rest(&mut self) -> Span {
        std::mem::replace(&mut self.at, self.end)..self.end
    }

    /// The items between the commas of `span`.
    pub fn list(&self, span: Span) -> Vec<Span> {
        let (mut cursor, mut items) = (self.over(span), Vec::new());
        while !cursor.is_done() {
            let start = cursor.at;
            while !cursor.is_done() && !cursor.statement.is_symbol(cursor.at, ",") {
                cursor.skip();
            }
            items.push(start..cursor.at);
            cursor.symbol(",");
        }
        items
    }

    /// The name that each item of a list starts with.
    pub fn names(&self, span: Span) -> Option<Vec<String>> {
        self.list(span).into_iter().map(|item| self.over(item).name()).collect()
    }
}
