//! Parses PL/pgSQL. As in Postgres, an expression is whatever stands before the keyword that ends it.
//!
//! Postgres has already accepted the text, or is asked to, so this does not look for every mistake.

mod blocks;
mod code;
mod steps;
#[cfg(test)]
mod tests;
mod tree;

pub use self::code::Code;
pub use self::tree::*;
use crate::lexer::{Kind, Lexed, Statement, Token};

/// How deep blocks, loops and conditions may nest.
const DEEPEST: usize = 60;

/// The line from which the text was not understood.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UnreadableLine(pub usize);

type Read<T> = Result<T, UnreadableLine>;

pub fn parse(text: &str) -> Read<Program> {
    let lexed = Lexed::new(text).map_err(|_| UnreadableLine(1))?;
    let mut tokens = Vec::new();
    for statement in lexed.statements() {
        tokens.extend_from_slice(statement.tokens);
        // The lexer drops semicolons. An empty token stands for each.
        let end = statement.tokens.last().map_or(0, |last| last.end);
        tokens.push(Token { kind: Kind::Punctuation, start: end, end });
    }
    let line_breaks = memchr::memchr_iter(b'\n', text.as_bytes()).collect();
    Reader { code: Statement { text, tokens: &tokens, shape: 0 }, at: 0, depth: 0, line_breaks }.program()
}

struct Reader<'a> {
    code: Statement<'a>,
    at: usize,
    depth: usize,
    line_breaks: Vec<usize>,
}

impl Reader<'_> {
    fn line(&self) -> usize {
        let offset = self.code.tokens.get(self.at).map_or(usize::MAX, |token| token.start as usize);
        self.line_breaks.partition_point(|&at| at < offset) + 1
    }

    fn unreadable<T>(&self) -> Read<T> {
        Err(UnreadableLine(self.line()))
    }

    /// Whether the token is one of these words or symbols, which are separated by spaces.
    fn is_at(&self, at: usize, choices: &str) -> bool {
        let spelling = match (self.code.kind(at), self.code.spelling(at)) {
            (Some(Kind::Punctuation), "") => ";",
            (Some(Kind::Word), _) if self.code.is_symbol(at.wrapping_sub(1), ".") => return false,
            (Some(Kind::Word | Kind::Operator | Kind::Punctuation), spelling) => spelling,
            _ => return false,
        };
        choices.split(' ').any(|choice| choice.eq_ignore_ascii_case(spelling))
    }

    fn sees(&self, choices: &str) -> bool {
        self.is_at(self.at, choices)
    }

    /// Steps over a token that is one of these.
    fn eat(&mut self, choices: &str) -> bool {
        let is_there = self.sees(choices);
        self.at += usize::from(is_there);
        is_there
    }

    fn expect(&mut self, choices: &str) -> Read<()> {
        if self.eat(choices) { Ok(()) } else { self.unreadable() }
    }

    /// Reads something if the keyword that introduces it is there.
    fn after<T>(&mut self, choices: &str, read: impl FnOnce(&mut Self) -> Read<T>) -> Read<Option<T>> {
        self.eat(choices).then(|| read(self)).transpose()
    }

    fn list<T>(&mut self, read: impl Fn(&mut Self) -> Read<T>) -> Read<Vec<T>> {
        let mut items = vec![read(self)?];
        while self.eat(",") {
            items.push(read(self)?);
        }
        Ok(items)
    }

    fn name(&mut self) -> Read<String> {
        let parameter = || self.code.parameter(self.at).map(|number| format!("${number}"));
        let Some(name) = self.code.name(self.at).map(String::from).or_else(parameter) else { return self.unreadable() };
        self.at += 1;
        Ok(name)
    }

    fn string(&mut self) -> Read<String> {
        let Some(bytes) = self.code.string(self.at) else { return self.unreadable() };
        self.at += 1;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn path(&mut self) -> Read<Path> {
        let mut path = vec![self.name()?];
        while self.eat(".") {
            path.push(self.name()?);
        }
        Ok(path)
    }

    /// The position of the first of these outside brackets, or else that of the end of the statement.
    fn find(&self, ends: &str) -> usize {
        let mut depth = 0_usize;
        for at in self.at..self.code.tokens.len() {
            match self.code.spelling(at) {
                "" => return at,
                _ if depth == 0 && self.is_at(at, ends) => return at,
                "(" | "[" => depth += 1,
                ")" | "]" => depth = depth.saturating_sub(1),
                _ => {}
            }
        }
        self.code.tokens.len()
    }

    /// The text up to one of these, unless there is none.
    fn optional_sql(&mut self, ends: &str) -> Option<String> {
        let (start, end) = (self.at, self.find(ends));
        self.at = end.max(start);
        (start < end).then(|| self.code.slice(start..end).to_owned())
    }

    fn sql(&mut self, ends: &str) -> Read<String> {
        self.optional_sql(ends).map_or_else(|| self.unreadable(), Ok)
    }
}
