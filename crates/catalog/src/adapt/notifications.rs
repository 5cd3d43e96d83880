//! Has a function hold its notifications until the commit, so that its transaction can be prepared.

use super::{Edit, built_in_name_start, literal, quotable};
use crate::Catalog;
use shardwire_sql::lexer::{Kind, Lexed, Statement};

pub(super) fn edits(catalog: &Catalog, body: &Lexed) -> Vec<Edit> {
    let is_shadowed = catalog.user.functions.named("pg_notify").any(|function| function.schema != "shardwire");
    let mut edits = Vec::new();
    for code in body.statements() {
        for at in 0..code.tokens.len() {
            edits.extend(call(&code, at, is_shadowed));
            edits.extend(command(&code, at).into_iter().flatten());
        }
    }
    edits
}

/// `is_shadowed` says that a user has a function of the same name.
fn call(code: &Statement, at: usize, is_shadowed: bool) -> Option<Edit> {
    if !code.is_symbol(at + 1, "(") || code.name(at)? != "pg_notify" {
        return None;
    }
    let first = built_in_name_start(code, at).filter(|&first| first < at || !is_shadowed)?;
    Some((quotable(code, first..at + 1)?, "shardwire.pg_notify".into()))
}

fn command(code: &Statement, at: usize) -> Option<[Edit; 2]> {
    let starts_statement = at == 0 || code.is_any(at - 1, "begin then else loop");
    let has_payload = code.is_symbol(at + 2, ",") && code.kind(at + 3) == Some(Kind::String);
    let last = if has_payload { at + 3 } else { at + 1 };
    if !starts_statement || !code.is_word(at, "notify") || last + 1 != code.tokens.len() || code.is_word(last, "end") {
        return None;
    }
    let (call, end) = (format!("CALL shardwire.notify({}", literal(&code.name(at + 1)?)), code.tokens[last].span().end);
    Some([(quotable(code, at..at + 2)?, call), (end..end, ")".into())])
}
