//! Splits text into tokens and statements exactly where Postgres does, in one pass.
//!
//! Two statements have the same shape when they differ only in the values of their literals and in the text of their
//! comments. Token `i` of one is then token `i` of the other, so a plan can name a literal by its position.

mod scan;
mod statement;
mod unescape;

#[cfg(test)]
mod tests;

use std::ops::Range;

use smallvec::SmallVec;

pub use self::statement::{OwnedStatement, Statement};
use crate::digest::Digest;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;

/// Tokens take 12 bytes each, so this bounds what one message can cost.
pub const MAX_TOKENS: usize = 8_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// A keyword or an unquoted name.
    Word,
    QuotedName,
    /// Any spelling of a string, with its continuation lines and `UESCAPE` clause.
    String,
    BitString,
    Integer,
    Decimal,
    /// `$1`
    Parameter,
    Operator,
    /// `( ) [ ] , ; . :` and `::`, `:=`, `..`, or a character that SQL has no use for.
    Punctuation,
}

impl Kind {
    pub fn is_literal(self) -> bool {
        matches!(self, Self::String | Self::BitString | Self::Integer | Self::Decimal)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token {
    pub kind: Kind,
    pub start: u32,
    pub end: u32,
}

impl Token {
    pub fn span(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }
}

/// The tokens of one message, grouped into its non-empty statements.
pub struct Lexed<'a> {
    text: &'a str,
    tokens: Vec<Token>,
    statements: SmallVec<[(Range<usize>, u128); 1]>,
    comments: Vec<Range<usize>>,
}

impl<'a> Lexed<'a> {
    pub fn new(text: &'a str) -> Result<Self> {
        if u32::try_from(text.len()).is_err() {
            return Err(too_long());
        }
        let tokens = Vec::with_capacity((text.len() / 3).min(1024) + 4);
        let mut lexed = Self { text, tokens, statements: SmallVec::new(), comments: Vec::new() };
        let mut at = 0;
        while at < text.len() {
            at = lexed.read_statement(at)?;
        }
        Ok(lexed)
    }

    pub fn statements(&self) -> impl ExactSizeIterator<Item = Statement<'_>> {
        self.statements.iter().map(|(range, shape)| Statement {
            text: self.text,
            tokens: &self.tokens[range.clone()],
            shape: *shape,
        })
    }

    /// Each comment, with its markers.
    pub fn comments(&self) -> impl Iterator<Item = &'a str> {
        self.comments.iter().map(|span| &self.text[span.clone()])
    }

    /// Reads up to and including the next top-level semicolon, and returns the offset after it.
    fn read_statement(&mut self, mut at: usize) -> Result<usize> {
        let bytes = self.text.as_bytes();
        let first = self.tokens.len();
        let mut shape = Digest::default();
        let mut hashed_to = at;
        let mut nesting = Nesting::default();
        while let Some(&byte) = bytes.get(at) {
            if scan::is_space(byte) {
                at += 1;
                continue;
            }
            if byte == b';' && nesting.is_top_level() {
                break;
            }
            let (kind, end) = scan::next(bytes, at)?;
            if kind.is_none_or(Kind::is_literal) {
                // 0xff is in no UTF-8 text, so a marker never reads as part of a statement.
                shape.raw(&bytes[hashed_to..at]).raw(&[0xff, kind.map_or(0xff, |kind| kind as u8)]);
                hashed_to = end;
            }
            match kind {
                _ if self.tokens.len() + self.comments.len() == MAX_TOKENS => return Err(too_long()),
                Some(kind) => {
                    self.tokens.push(Token { kind, start: at as u32, end: end as u32 });
                    match (kind, end - at, byte) {
                        (Kind::Punctuation, _, b'(') => nesting.parentheses += 1,
                        (Kind::Punctuation, _, b')') => nesting.parentheses = nesting.parentheses.saturating_sub(1),
                        (Kind::Word, 6, b'a' | b'A') | (Kind::Word, 3, b'e' | b'E') => {
                            nesting.follow_body(&Statement {
                                text: self.text,
                                tokens: &self.tokens[first..],
                                shape: 0,
                            });
                        }
                        _ => {}
                    }
                }
                None => self.comments.push(at..end),
            }
            at = end;
        }
        if self.tokens.len() > first {
            self.statements.push((first..self.tokens.len(), shape.raw(&bytes[hashed_to..at]).finish()));
        }
        Ok(at + 1)
    }
}

fn too_long() -> Error {
    Error::new(sqlstate::PROGRAM_LIMIT_EXCEEDED, format!("the statement has more than {MAX_TOKENS} tokens"))
        .with_hint("Send large data as parameters or with COPY.")
}

/// Where a semicolon does not end the statement: in parentheses, and in a `BEGIN ATOMIC` function body.
#[derive(Default)]
struct Nesting {
    parentheses: u32,
    in_body: bool,
}

impl Nesting {
    fn is_top_level(&self) -> bool {
        self.parentheses == 0 && !self.in_body
    }

    /// Tracks entering and leaving a `BEGIN ATOMIC` body. Called after each word that could be `ATOMIC` or `END`.
    fn follow_body(&mut self, so_far: &Statement<'_>) {
        let Some(before) = so_far.tokens.len().checked_sub(2) else { return };
        if so_far.is_word(before + 1, "atomic") && self.parentheses == 0 {
            self.in_body |= so_far.is_word(before, "begin") && so_far.is_word(0, "create");
        } else if so_far.is_word(before + 1, "end") {
            // The END of a CASE never follows a semicolon.
            self.in_body &= !so_far.is_symbol(before, ";") && !so_far.is_word(before, "atomic");
        }
    }
}
