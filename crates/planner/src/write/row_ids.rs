//! A `ctid` names a row only within one shard: every other shard has a row of that name too.

use foldhash::HashSet;

use super::subject::Subject;
use crate::bind::makes_row_id;
use crate::splice::Edits;
use shardwire_base::error::{Error, Result};
use shardwire_sql::parse::{Action, Body, Distinct, Expr, ExprKind, From, Part, Query, Span, Sublink};
use shardwire_sql::quote;

/// Makes `ctid IN (SELECT ctid FROM the_table ..)` compare the key as well. Refuses any other `ctid` that could meet
/// another shard's row.
pub(super) fn qualify(subject: &Subject) -> Result<Edits> {
    let (parsed, statement) = (subject.parsed, subject.parsed.statement());
    let Some(key) = &subject.key else { return Ok(Edits::default()) };
    let uses = subject.analysis.notes.uses_in(Span::new(subject.query.span.start, subject.change.clauses.returning));
    let names = uses.iter().filter(|used| used.var.is_none()).filter_map(|used| used.span.end.checked_sub(1));
    let mut left: Vec<usize> = names.filter(|&at| statement.name(at).is_some_and(|name| name == "ctid")).collect();
    let mut edits = Edits::default();
    if left.is_empty() || matches!(subject.change.action, Action::Insert { .. }) {
        return Ok(edits);
    }
    let in_ids = Part::Query(subject.query).exprs().filter(|expr| makes_row_id(expr)).flat_map(|expr| &expr.args);
    let in_ids: HashSet<usize> = in_ids.filter_map(|arg| Some(ctid(arg)?.end - 1)).collect();
    left.retain(|at| !in_ids.contains(at));
    let filter = match &subject.change.action {
        Action::Update { filter, .. } | Action::Delete { filter, .. } => filter.as_ref(),
        _ => None,
    };
    let (own, key) = (super::text::alias(subject.change), quote::name(&key.name));
    let mut compared = Vec::new();
    for condition in filter.iter().flat_map(|filter| filter.conjuncts()) {
        if let Some((tested, operator, query)) = selection(condition)
            && let Some(outer) = ctid(tested).filter(|_| is_of_target(subject, tested))
            && let Some((inner, from)) = lone_ctid(subject, query)
        {
            let (select, rest) =
                (parsed.between(query.span.start, inner.end), parsed.between(inner.end, query.span.end));
            let rows = format!("{select}, {from}.{key} {rest}");
            edits.replace(condition.span, format!("({own}.ctid, {own}.{key}) {operator} ({rows})"));
            left.retain(|&at| at + 1 != outer.end && at + 1 != inner.end);
        } else if let (ExprKind::Operator(_), [one, other]) = (&condition.kind, &condition.args[..])
            && let (Some(one), Some(other)) = (ctid(one), ctid(other))
            && [one, other].iter().all(|name| left.contains(&(name.end - 1)))
        {
            compared.extend([one.end - 1, other.end - 1]);
        }
    }
    if left.is_empty() || left.iter().all(|at| compared.contains(at)) && subject.is_local() {
        return Ok(edits);
    }
    Err(Error::refused(
        format!("a write over several shards cannot find rows of \"{}\" by ctid", subject.target.name),
        "Use the primary key, or confine the statement to one shard key.",
    ))
}

/// The tokens of the name.
fn ctid(expr: &Expr) -> Option<Span> {
    match &expr.kind {
        ExprKind::Column(path, span) if path.last().is_some_and(|name| name == "ctid") => Some(*span),
        _ => None,
    }
}

/// A bare `ctid` would be ambiguous if the statement had another table.
fn is_of_target(subject: &Subject, column: &Expr) -> bool {
    let ExprKind::Column(path, _) = &column.kind else { return false };
    let has_others = matches!(&subject.change.action,
        Action::Update { from: others, .. } | Action::Delete { using: others, .. } if !others.is_empty());
    path.iter().rev().nth(1).map_or(!has_others, |table| quote::name(table) == super::text::alias(subject.change))
}

/// `x IN (query)`, `x = (query)` or `x = ANY (ARRAY(query))`, with the operator that does the same for a row.
fn selection(condition: &Expr) -> Option<(&Expr, &'static str, &Query)> {
    match (&condition.kind, &condition.args[..]) {
        (ExprKind::Subquery(Sublink::In, query), [tested]) => Some((tested, "IN", query)),
        (ExprKind::Operator(operator), [tested, right]) if operator == "=" => match (&right.kind, &right.args[..]) {
            (ExprKind::Subquery(Sublink::Scalar, query), _) => Some((tested, "=", query)),
            (ExprKind::Any, [Expr { kind: ExprKind::Subquery(Sublink::Array, query), .. }]) => {
                Some((tested, "IN", query))
            }
            _ => None,
        },
        _ => None,
    }
}

/// Where a query selects nothing but the `ctid` of the target's table, and what it calls that table.
fn lone_ctid(subject: &Subject, query: &Query) -> Option<(Span, String)> {
    let Body::Select(select) = &query.body else { return None };
    let ([item], [From::Table(table)], Distinct::No, None) =
        (&select.items[..], &select.from[..], &select.distinct, &select.group)
    else {
        return None;
    };
    let relation = subject.analysis.notes.tables.get(&table.name_span.start)?.relation;
    let is_plain = item.alias.is_none() && table.alias.as_ref().is_none_or(|alias| alias.columns.is_empty());
    let name = table.alias.as_ref().and_then(|alias| alias.name.as_ref()).unwrap_or(&table.name.name);
    let span = ctid(&item.expr).filter(|&span| is_plain && span == item.expr.span)?;
    (relation.oid == subject.target.oid).then(|| (span, quote::name(name)))
}
