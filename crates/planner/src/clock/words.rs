//! The words that Postgres reads as the transaction's time when they are given as a date or a time, such as `'now'`.

use shardwire_base::error::Error;
use shardwire_base::wire::{Format, Parameter};
use shardwire_sql::lexer::{Kind, Statement};

/// In the order of the columns of [`query`].
const WORDS: [&str; 4] = ["now", "today", "tomorrow", "yesterday"];
/// The other words that may stand beside them.
const COMPANIONS: [&str; 6] = ["infinity", "am", "pm", "utc", "z", "null"];
const LONGEST: usize = 80;
const TYPE_WORDS: &str = "date time timetz timestamp timestamptz daterange tsrange tstzrange";
/// Dates and times, their arrays, and their ranges.
const TYPES: [u32; 13] = [1082, 1083, 1114, 1184, 1266, 1115, 1182, 1183, 1185, 1270, 3908, 3910, 3912];

/// A value that is the time if its type is a date or a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimeWord {
    /// A string at this token, with such a type written beside it.
    Typed(usize),
    /// A string whose type Postgres infers.
    Untyped(usize),
    Parameter(usize),
}

pub fn find(statement: &Statement, parameters: &[Parameter]) -> Vec<TimeWord> {
    let strings =
        statement.tokens.iter().enumerate().filter(|(_, it)| it.kind == Kind::String && it.span().len() < LONGEST);
    let is_text = |at: usize| statement.is_symbol(at + 1, "::") && statement.is_any(at + 2, "text varchar");
    let is_word = |&(at, _): &(usize, _)| statement.string(at).is_some_and(|text| has_word(&text)) && !is_text(at);
    let literals = strings.filter(is_word).map(|(at, _)| {
        let before = at.wrapping_sub(1);
        let is_prefixed = statement.is_any(before, TYPE_WORDS)
            || statement.is_word(before, "zone") && statement.is_any(at.wrapping_sub(3), "with without");
        let is_cast = statement.is_symbol(at + 1, "::") && statement.is_any(at + 2, TYPE_WORDS);
        let is_called = statement.is_symbol(before, "(") && statement.is_any(at.wrapping_sub(2), TYPE_WORDS);
        if is_prefixed || is_cast || is_called { TimeWord::Typed(at) } else { TimeWord::Untyped(at) }
    });
    let is_word = |it: &Parameter| it.format == Format::Text && it.value.as_deref().is_some_and(has_word);
    literals.chain((0..parameters.len()).filter(|&at| is_word(&parameters[at])).map(TimeWord::Parameter)).collect()
}

fn has_word(text: &[u8]) -> bool {
    let is_in = |words: &[&str], word: &[u8]| words.iter().any(|known| word.eq_ignore_ascii_case(known.as_bytes()));
    let words = || text.split(|byte| !byte.is_ascii_alphabetic()).filter(|word| !word.is_empty());
    text.len() < LONGEST
        && words().all(|word| is_in(&WORDS, word) || is_in(&COMPANIONS, word))
        && words().any(|word| is_in(&WORDS, word))
}

pub fn is_time_type(oid: u32) -> bool {
    TYPES.contains(&oid)
}

/// A query for what each word stands for in the client's time zone. `now` is SQL for a `timestamptz`.
pub fn query(now: &str) -> String {
    let day = |days: i8| format!("pg_catalog.to_char(({now})::pg_catalog.date + {days}, 'YYYY-MM-DD')");
    format!("SELECT pg_catalog.to_char({now}, 'YYYY-MM-DD HH24:MI:SS.USOF'), {}, {}, {}", day(0), day(1), day(-1))
}

/// The value with each word replaced by its column of [`query`].
pub fn replace(value: &[u8], meanings: &[String]) -> String {
    let value = String::from_utf8_lossy(value).to_lowercase();
    WORDS.iter().zip(meanings).fold(value, |value, (word, meaning)| value.replace(word, meaning))
}

pub fn too_many() -> Error {
    Error::refused(
        "cannot tell which of the strings such as 'now' are times, which must be the same on all shards",
        "Write now() for a time, or give each string a type, as in 'now'::text.",
    )
}
