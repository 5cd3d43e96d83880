//! The text that Squawk's parser is given: a stand-in for each of the router's tokens, each followed by one space.
//!
//! So a token's position is the number of spaces before it. Comments and the contents of literals and quoted names are
//! left out, which makes a long function body cost nothing and leaves the two lexers nothing to disagree on.

use super::copy;
use crate::lexer::{Kind, Statement};

pub fn text(statement: &Statement) -> String {
    let mut words: Vec<&str> = (0..statement.tokens.len()).map(|at| stand_in(statement, at)).collect();
    if statement.is_word(0, "copy") {
        copy::respell(statement, &mut words);
    }
    words.push("");
    words.join(" ")
}

fn stand_in<'a>(statement: &Statement<'a>, at: usize) -> &'a str {
    match (statement.kind(at), statement.spelling(at)) {
        (Some(Kind::Word), word) if !word.is_ascii() => "x",
        (Some(Kind::Word), _) if is_table_named_like_an_option(statement, at) => "x",
        (Some(Kind::QuotedName), _) => "\"x\"",
        // The parser would join two quoted strings, as in `DO LANGUAGE 'plpgsql' '..'`.
        (Some(Kind::String), _) if statement.kind(at.wrapping_sub(1)) == Some(Kind::String) => "$$$$",
        (Some(Kind::String), _) => "''",
        (Some(Kind::BitString), _) => "b''",
        (Some(Kind::Integer), _) => "1",
        (Some(Kind::Decimal), _) => "1.0",
        (Some(Kind::Parameter), _) => "$1",
        (_, spelling) => spelling,
    }
}

/// As in `SELECT * INTO temp FROM t`.
fn is_table_named_like_an_option(statement: &Statement, at: usize) -> bool {
    statement.is_word(at.wrapping_sub(1), "into")
        && statement.is_any(at, "temp temporary unlogged")
        && (statement.is_word(at + 1, "from") || at + 1 == statement.tokens.len())
}
