//! Changes the bodies of functions that notify, so that their transactions can be prepared.
//!
//! Each change keeps the old text in a comment, and every line at its number. `shardwire.as_written` undoes it.

use std::ops::Range;

use crate::{Catalog, Function, SYSTEM_SCHEMA, TEMPORARY_SCHEMA};
use shardwire_sql::lexer::{Kind, Lexed, Statement};
use shardwire_sql::quote;

const CHANGE_STARTS: &str = "/*shardwire:";
const CHANGE_ENDS: &str = "/*shardwire*/";

pub struct NewBody<'a> {
    pub function: &'a Function,
    pub old: &'a str,
    pub new: String,
}

impl Catalog {
    /// The bodies that the functions which differ from `earlier` need, to hold their notifications until the commit.
    pub fn unheld_notifications<'a>(&'a self, earlier: Option<&Self>) -> Vec<NewBody<'a>> {
        let is_shadowed = self.user.functions.named("pg_notify").any(|function| function.schema != "shardwire");
        let functions: Vec<_> = match earlier {
            Some(earlier) => self.user.functions.beyond(&earlier.user.functions).collect(),
            None => self.user.functions.iter().collect(),
        };
        let new_body = |function: &'a Function| {
            let old = self.source_of_notifying(function)?;
            Some(NewBody { function, old, new: holding_notifications(old, is_shadowed)? })
        };
        functions.into_iter().filter_map(new_body).collect()
    }

    /// Whether the shards store any function with another body than its user wrote.
    pub fn has_changed_bodies(&self) -> bool {
        let mut sources = self.user.functions.iter().filter_map(|function| self.source_of_notifying(function));
        sources.any(|source| source.contains(CHANGE_STARTS))
    }

    fn source_of_notifying(&self, function: &Function) -> Option<&str> {
        if !function.effects.notifies || ["shardwire", TEMPORARY_SCHEMA].contains(&function.schema.as_str()) {
            return None;
        }
        let row = self.function_row(function.oid)?;
        row.source.as_deref().filter(|_| matches!(row.language.as_str(), "sql" | "plpgsql"))
    }
}

/// `None` if nothing is left to change. `is_shadowed` says that a user has a function named `pg_notify`.
fn holding_notifications(body: &str, is_shadowed: bool) -> Option<String> {
    let lexed = Lexed::new(body).ok()?;
    let (mut changed, mut copied) = (String::new(), 0);
    for code in lexed.statements() {
        let changes = |at| changed_call(&code, at, is_shadowed).or_else(|| changed_command(&code, at));
        for (old, new) in (0..code.tokens.len()).filter_map(changes).flatten() {
            changed += body.get(copied..old.start)?;
            copied = old.end;
            changed += &format!("{CHANGE_STARTS}{}*/{new}{CHANGE_ENDS}", &body[old]);
        }
    }
    (copied > 0).then(|| changed + &body[copied..])
}

/// The bytes of these tokens, if they can stand in a comment.
fn quotable(code: &Statement, first: usize, last: usize) -> Option<Range<usize>> {
    let bytes = code.tokens.get(first)?.span().start..code.tokens.get(last)?.span().end;
    ["/*", "*/"].iter().all(|mark| !code.text[bytes.clone()].contains(mark)).then_some(bytes)
}

fn changed_call(code: &Statement, at: usize, is_shadowed: bool) -> Option<Vec<(Range<usize>, String)>> {
    if code.name(at)? != "pg_notify" || !code.is_symbol(at + 1, "(") {
        return None;
    }
    let first = match code.is_symbol(at.wrapping_sub(1), ".") {
        true => at.checked_sub(2).filter(|&schema| code.name(schema).is_some_and(|name| name == SYSTEM_SCHEMA))?,
        false => (!is_shadowed).then_some(at)?,
    };
    Some(vec![(quotable(code, first, at)?, "shardwire.pg_notify".into())])
}

fn changed_command(code: &Statement, at: usize) -> Option<Vec<(Range<usize>, String)>> {
    let starts_statement = at == 0 || code.is_any(at - 1, "begin then else loop");
    let has_payload = code.is_symbol(at + 2, ",") && code.kind(at + 3) == Some(Kind::String);
    let last = if has_payload { at + 3 } else { at + 1 };
    if !starts_statement || !code.is_word(at, "notify") || last + 1 != code.tokens.len() || code.is_word(last, "end") {
        return None;
    }
    let call = format!("CALL shardwire.notify({}", quote::literal(&code.name(at + 1)?));
    let end = code.tokens[last].span().end;
    Some(vec![(quotable(code, at, at + 1)?, call), (end..end, ")".into())])
}
