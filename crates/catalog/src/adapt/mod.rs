//! Adapts users' functions and policies to running on a shard. What the user wrote stays within what is stored, so the
//! catalog and introspection can show that.
//!
//! In a function's body, a change reads `/*shardwire:OLD*/NEW/*shardwire*/` and keeps every line at its number.

mod notifications;
mod policies;
mod triggers;

use std::cmp::Reverse;
use std::ops::Range;

pub use self::policies::{Lookup, PolicyPlan, StagedPolicy};
pub(crate) use self::policies::{own_uses, plan_policies};
pub(crate) use self::triggers::{assigns_new_row, installed_site, line_of, without_clock};
use crate::changes::in_order;
use crate::{Catalog, Oid, SYSTEM_SCHEMA, TEMPORARY_SCHEMA};
use shardwire_sql::lexer::{Lexed, Statement};

const CHANGE_STARTS: &str = "/*shardwire:";
const CHANGE_ENDS: &str = "/*shardwire*/";

/// Bytes of a text, and what takes their place.
type Edit = (Range<usize>, String);

/// A call of `shardwire.function(secret, arguments..)` that every shard needs.
#[derive(PartialEq)]
pub struct Adaptation {
    pub function: &'static str,
    pub arguments: Vec<String>,
    /// The object, for an error.
    pub subject: String,
    /// The object has been adapted before.
    pub is_update: bool,
}

impl Catalog {
    /// What the shards lack. If `earlier` lacked nothing, it spares a look at the functions that have stayed the same.
    pub fn adaptations(&self, earlier: Option<&Self>) -> Vec<Adaptation> {
        let functions = &self.user.functions;
        let changed: Vec<Oid> = match earlier {
            Some(earlier) => functions.beyond(&earlier.user.functions).map(|function| function.oid).collect(),
            None => functions.iter().map(|function| function.oid).collect(),
        };
        let of_triggers = earlier.into_iter().chain([self]).flat_map(|it| it.placed_triggers().map(|it| it.0.function));
        let bodies = in_order(changed.into_iter().chain(of_triggers).collect()).into_iter();
        bodies.filter_map(|function| self.new_body(function)).chain(self.policy_adaptations(earlier)).collect()
    }

    /// Whether the shards store any function with another body than its user wrote.
    pub fn has_adapted_bodies(&self) -> bool {
        self.user.functions.iter().any(|it| self.function_row(it.oid).is_some_and(|row| row.stored_source.is_some()))
    }

    fn new_body(&self, oid: Oid) -> Option<Adaptation> {
        let (function, row) = (self.user.functions.by_oid(oid)?, self.function_row(oid)?);
        let may_differ = function.effects.notifies || row.is_trigger || row.stored_source.is_some();
        if !may_differ || row.body.is_none() || ["shardwire", TEMPORARY_SCHEMA].contains(&row.schema.as_str()) {
            return None;
        }
        let written = row.source.as_deref()?;
        let lexed = Lexed::new(written).ok()?;
        let mut edits = triggers::edits(self, oid, &lexed);
        edits.extend(notifications::edits(self, &lexed));
        let marked = |(old, new): Edit| (old.clone(), format!("{CHANGE_STARTS}{}*/{new}{CHANGE_ENDS}", &written[old]));
        let (wanted, stored) = (
            spliced(written, edits.into_iter().map(marked).collect()),
            row.stored_source.as_deref().unwrap_or(written),
        );
        (wanted != stored).then(|| Adaptation {
            function: if row.is_trigger { "replace_trigger_body" } else { "replace_body" },
            arguments: vec![row.schema.clone(), row.name.clone(), stored.into(), wanted],
            subject: format!("function \"{}\"", row.name),
            is_update: row.stored_source.is_some(),
        })
    }
}

/// A stored body without the router's changes, if it has any.
pub(crate) fn as_written(stored: &str) -> Option<String> {
    let (mut written, mut rest) = (String::new(), stored);
    while let Some((before, change)) = rest.split_once(CHANGE_STARTS)
        && let Some((old, change)) = change.split_once("*/")
        && let Some((_, after)) = change.split_once(CHANGE_ENDS)
    {
        written.extend([before, old]);
        rest = after;
    }
    (rest.len() < stored.len()).then(|| written + rest)
}

/// An edit inside another one is dropped.
fn spliced(text: &str, mut edits: Vec<Edit>) -> String {
    edits.sort_by_key(|(old, _)| (old.start, !old.is_empty(), Reverse(old.end)));
    let (mut result, mut copied) = (String::new(), 0);
    for (old, new) in &edits {
        if let Some(before) = text.get(copied..old.start) {
            result.extend([before, new]);
            copied = old.end;
        }
    }
    result + &text[copied..]
}

fn bytes(code: &Statement, tokens: Range<usize>) -> Option<Range<usize>> {
    Some(code.tokens.get(tokens.start)?.span().start..code.tokens.get(tokens.end.checked_sub(1)?)?.span().end)
}

/// The bytes of these tokens, if they can stand in a comment.
fn quotable(code: &Statement, tokens: Range<usize>) -> Option<Range<usize>> {
    bytes(code, tokens).filter(|bytes| ["/*", "*/"].iter().all(|mark| !code.text[bytes.clone()].contains(mark)))
}

/// Where the name at this token starts, if it may be that of a built-in function.
fn built_in_name_start(code: &Statement, at: usize) -> Option<usize> {
    match code.is_symbol(at.wrapping_sub(1), ".") {
        true => at.checked_sub(2).filter(|&schema| code.name(schema).is_some_and(|name| name == SYSTEM_SCHEMA)),
        false => Some(at),
    }
}

/// The text with `escape` applied to whatever could end a comment, a line or a quote.
fn escaped(text: &str, escape: fn(u32) -> String) -> String {
    let is_plain = |it: char| it.is_ascii_alphanumeric() || it == '_' || !it.is_ascii();
    text.chars().map(|it| if is_plain(it) { it.to_string() } else { escape(it.into()) }).collect()
}

/// A string literal that can stand inside a change.
fn literal(text: &str) -> String {
    format!("E'{}'", escaped(text, |code| format!("\\x{code:02x}")))
}
