//! `DECLARE`, `FETCH` and `MOVE`.

use std::ops::Range;

use super::Command;
use super::words::Words;
use crate::lexer::Kind;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Declare {
    pub name: String,
    pub binary: bool,
    /// `None` if the statement says neither `SCROLL` nor `NO SCROLL`.
    pub scroll: Option<bool>,
    pub hold: bool,
    /// The query's tokens.
    pub query: Range<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// This many rows, backward if negative.
    Count(i64),
    /// The row at this position, counted from the end if negative.
    Absolute(i64),
    Relative(i64),
}

pub(super) fn declare(words: &mut Words<'_>) -> Option<Command> {
    let (name, mut binary, mut scroll) = (words.name()?, false, None);
    while !words.word("cursor") {
        if words.word("binary") {
            binary = true;
        } else if !words.word("insensitive") && !words.word("asensitive") {
            scroll = Some(!words.word("no"));
            words.expect("scroll")?;
        }
    }
    let hold = !words.phrase(&["without", "hold"]) && words.phrase(&["with", "hold"]);
    Some(Command::Declare(Declare { name, binary, scroll, hold, query: words.expect("for")?.rest()? }))
}

pub(super) fn fetch(words: &mut Words<'_>, returns_rows: bool) -> Option<Command> {
    let only_the_name_is_left = words.at + 1 == words.statement.tokens.len();
    let direction = if only_the_name_is_left { Direction::Count(1) } else { direction(words)? };
    _ = words.word("from") || words.word("in");
    Some(Command::Fetch { cursor: words.name()?, direction, returns_rows })
}

fn direction(words: &mut Words<'_>) -> Option<Direction> {
    let fixed = [
        ("next", Direction::Count(1)),
        ("prior", Direction::Count(-1)),
        ("first", Direction::Absolute(1)),
        ("last", Direction::Absolute(-1)),
    ];
    if let Some((_, direction)) = fixed.into_iter().find(|(word, _)| words.word(word)) {
        return Some(direction);
    }
    if words.word("absolute") {
        return signed_integer(words).map(Direction::Absolute);
    }
    if words.word("relative") {
        return signed_integer(words).map(Direction::Relative);
    }
    let sign = if !words.word("forward") && words.word("backward") { -1 } else { 1 };
    let count = if words.word("all") { i64::MAX } else { signed_integer(words).unwrap_or(1) };
    Some(Direction::Count(sign * count))
}

fn signed_integer(words: &mut Words<'_>) -> Option<i64> {
    let sign = if !words.symbol("+") && words.symbol("-") { -1 } else { 1 };
    let digits = (words.statement.kind(words.at) == Some(Kind::Integer)).then(|| words.statement.spelling(words.at))?;
    let value: i32 = digits.replace('_', "").parse().ok()?;
    words.at += 1;
    Some(sign * i64::from(value))
}
