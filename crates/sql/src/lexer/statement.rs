//! One statement as tokens over the client's own text. A position past the end matches nothing and never panics.

use std::borrow::Cow;
use std::ops::Range;

use super::{Kind, Lexed, Token, unescape};
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;

/// Postgres cuts longer names to this many bytes.
const LONGEST_NAME: usize = 63;

#[derive(Clone, Copy, Debug)]
pub struct Statement<'a> {
    /// The whole message that the tokens point into.
    pub text: &'a str,
    pub tokens: &'a [Token],
    pub shape: u128,
}

impl<'a> Statement<'a> {
    /// The statement's own text, without its semicolon.
    pub fn sql(&self) -> &'a str {
        self.slice(0..self.tokens.len())
    }

    /// The text from the first token of `range` through its last.
    pub fn slice(&self, range: Range<usize>) -> &'a str {
        match self.tokens.get(range) {
            Some([only]) => &self.text[only.span()],
            Some([first, .., last]) => &self.text[first.start as usize..last.end as usize],
            _ => "",
        }
    }

    pub fn kind(&self, at: usize) -> Option<Kind> {
        self.tokens.get(at).map(|token| token.kind)
    }

    /// The token as it was written.
    pub fn spelling(&self, at: usize) -> &'a str {
        self.tokens.get(at).map_or("", |token| &self.text[token.span()])
    }

    /// Whether the token is this unquoted word, in any letter case.
    pub fn is_word(&self, at: usize, word: &str) -> bool {
        self.kind(at) == Some(Kind::Word) && self.spelling(at).eq_ignore_ascii_case(word)
    }

    /// Whether the token is one of these words, which are separated by spaces.
    pub fn is_any(&self, at: usize, words: &str) -> bool {
        self.kind(at) == Some(Kind::Word) && words.split(' ').any(|word| self.spelling(at).eq_ignore_ascii_case(word))
    }

    /// Whether it has a locking clause, such as `FOR UPDATE`.
    pub fn locks_rows(&self) -> bool {
        (0..self.tokens.len()).any(|at| self.is_word(at, "for") && self.is_any(at + 1, "update share no key"))
    }

    pub fn skips_locked(&self) -> bool {
        (0..self.tokens.len()).any(|at| self.is_word(at, "skip") && self.is_word(at + 1, "locked"))
    }

    pub fn is_symbol(&self, at: usize, symbol: &str) -> bool {
        matches!(self.kind(at), Some(Kind::Operator | Kind::Punctuation)) && self.spelling(at) == symbol
    }

    /// The name that a word or a quoted name stands for.
    pub fn name(&self, at: usize) -> Option<Cow<'a, str>> {
        let spelling = self.spelling(at);
        let mut name = match self.kind(at)? {
            Kind::Word if spelling.bytes().any(|byte| byte.is_ascii_uppercase()) => {
                Cow::Owned(spelling.to_ascii_lowercase())
            }
            Kind::Word => Cow::Borrowed(spelling),
            Kind::QuotedName => match unescape::value(spelling.as_bytes())? {
                Cow::Borrowed(bytes) => Cow::Borrowed(str::from_utf8(bytes).ok()?),
                Cow::Owned(bytes) => Cow::Owned(String::from_utf8(bytes).ok()?),
            },
            _ => return None,
        };
        if name.len() > LONGEST_NAME {
            let cut = (0..=LONGEST_NAME).rfind(|&cut| name.is_char_boundary(cut))?;
            name.to_mut().truncate(cut);
        }
        Some(name)
    }

    /// The name before this token's, as the schema in `public.orders`.
    pub fn qualifier(&self, at: usize) -> Option<Cow<'a, str>> {
        at.checked_sub(2).filter(|_| self.is_symbol(at - 1, ".")).and_then(|at| self.name(at))
    }

    /// The bytes that a string literal stands for.
    pub fn string(&self, at: usize) -> Option<Cow<'a, [u8]>> {
        if self.kind(at)? != Kind::String {
            return None;
        }
        unescape::value(self.spelling(at).as_bytes())
    }

    /// The number of a `$n` token, counted from 1.
    pub fn parameter(&self, at: usize) -> Option<usize> {
        if self.kind(at)? != Kind::Parameter {
            return None;
        }
        self.spelling(at)[1..].parse().ok()
    }
}

/// A single statement that owns its text. It has no tokens if the text is empty or only comments.
#[derive(Clone, Debug)]
pub struct OwnedStatement {
    text: Box<str>,
    tokens: Vec<Token>,
    shape: u128,
}

impl OwnedStatement {
    pub fn new(text: &str) -> Result<Self> {
        Self::from_lexed(Lexed::new(text)?)
    }

    pub fn from_lexed(lexed: Lexed<'_>) -> Result<Self> {
        let shape = match lexed.statements[..] {
            [] => 0,
            [(_, shape)] => shape,
            _ => {
                return Err(Error::new(
                    sqlstate::SYNTAX_ERROR,
                    "cannot insert multiple commands into a prepared statement",
                ));
            }
        };
        Ok(Self { text: lexed.text.into(), tokens: lexed.tokens, shape })
    }

    /// Copies a statement without lexing it again. The first `skipped` bytes of its message are left out, and `text`
    /// is what follows them.
    pub fn from_statement(statement: &Statement<'_>, text: &str, skipped: usize) -> Self {
        let shift =
            |token: &Token| Token { start: token.start - skipped as u32, end: token.end - skipped as u32, ..*token };
        Self { text: text.into(), tokens: statement.tokens.iter().map(shift).collect(), shape: statement.shape }
    }

    pub fn statement(&self) -> Statement<'_> {
        Statement { text: &self.text, tokens: &self.tokens, shape: self.shape }
    }
}
