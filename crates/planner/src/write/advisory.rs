//! An `UPDATE` or `DELETE` whose `WHERE` takes advisory locks. Only the home shard can take them, and only the rows'
//! shards can change the rows. So the conditions that lock go to a subquery, which gives the values that passed:
//!
//! `WHERE a AND locks(x)` becomes `WHERE a AND ROW(x)::text IN (SELECT ROW(x)::text FROM target WHERE a AND locks(x))`.

use super::subject::Subject;
use super::text::list;
use crate::bind::{UseKind, within};
use shardwire_sql::parse::{Action, Expr};

/// `None` if no condition locks, or if the rest of the `WHERE` cannot be evaluated twice.
pub fn with_locks_in_subquery(subject: &Subject) -> Option<String> {
    let Subject { parsed, change, analysis, query, .. } = *subject;
    let (Action::Update { from, filter: Some(filter), .. } | Action::Delete { using: from, filter: Some(filter) }) =
        &change.action
    else {
        return None;
    };
    let notes = &analysis.notes;
    let level = notes.queries.get(&query.span)?.level;
    let calls = |condition: &Expr| within(&notes.home_calls, condition.span, |&at| at);
    let is_nested =
        |at: usize| notes.queries.iter().any(|(span, note)| note.level > level && span.range().contains(&at));
    let (locking, others): (Vec<&Expr>, Vec<&Expr>) =
        filter.conjuncts().iter().partition(|condition| calls(condition).iter().any(|&at| !is_nested(at)));
    let varies_otherwise = within(&notes.unrepeatable, filter.span, |&at| at)
        .iter()
        .any(|at| !locking.iter().any(|condition| calls(condition).contains(at)));
    if !analysis.effects.uses_advisory_locks() || locking.is_empty() || !from.is_empty() || varies_otherwise {
        return None;
    }
    let uses = locking.iter().flat_map(|condition| notes.uses_in(condition.span)).filter(|used| used.level == level);
    let columns = uses.map(|used| (used.kind == UseKind::Value).then(|| parsed.text(used.span).to_owned()));
    let values = format!("ROW({})::pg_catalog.text", list(columns.collect::<Option<Vec<_>>>()?));
    let others: String = others.iter().map(|condition| format!("({}) AND ", parsed.text(condition.span))).collect();
    Some(format!(
        "{} {others}{values} IN (SELECT {values} FROM {} WHERE {}) {}",
        parsed.between(0, filter.span.start),
        parsed.text(change.target.span),
        parsed.text(filter.span),
        parsed.between(filter.span.end, parsed.end()),
    ))
}
