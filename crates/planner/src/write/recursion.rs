//! Takes `RECURSIVE` off a `WITH` that writes, so that its queries can run one after the other.

use super::MOST_STAGES;
use super::text::{Parsed, change_of, list};
use shardwire_sql::parse::Cte;
use shardwire_sql::quote;

/// The statement with each query after those that it names, and each that names itself inside a `WITH RECURSIVE` of its
/// own. `None` if there is nothing to do, or the queries seem to name each other.
pub(super) fn nested(parsed: &Parsed) -> Option<String> {
    let (with, statement) = (parsed.query.with.as_ref()?, parsed.statement());
    let is_write = |cte: &Cte| change_of(&cte.query).is_some();
    if !with.recursive || with.ctes.len() > MOST_STAGES || !with.ctes.iter().any(is_write) {
        return None;
    }
    // A column of the same name counts too, which only adds to the order that must be kept.
    let names = |user: &Cte, used: &Cte| {
        let is_name = |at| statement.name(at).is_some_and(|name| name == used.name);
        user.query.span.range().any(|at| is_name(at) && !statement.is_symbol(at - 1, "."))
    };
    let (mut left, mut ordered) = (Vec::from_iter(&with.ctes), Vec::new());
    while !left.is_empty() {
        let is_ready = |cte: &&Cte| left.iter().all(|other| other.span == cte.span || !names(cte, other));
        let cte = left.remove(left.iter().position(is_ready)?);
        let (name, text) = (quote::name(&cte.name), parsed.text(cte.span));
        ordered.push(match names(cte, cte) && !is_write(cte) {
            true => format!("{name} AS MATERIALIZED (WITH RECURSIVE {text} SELECT * FROM {name})"),
            false => text.to_owned(),
        });
    }
    Some(format!("WITH {} {}", list(ordered), parsed.between(with.span.end, parsed.end())))
}
