//! `MERGE` that inserts, from a source that is not on the target's shards.
//!
//! A source row may go to one shard alone only if the rows that it can match and the row that it would insert have the
//! same key. So the statement must equate the key with an expression, and insert that same expression.

use super::repartition::Dealt;
use super::source::SourceRows;
use super::subject::Subject;
use super::text::list;
use super::{Anchored, Planner, Repartition, Returning};
use crate::key_column::KeyColumn;
use crate::{Confinement, Footprint, Keys, Purpose, Transport};
use shardwire_base::error::{Error, Result};
use shardwire_sql::parse::{Action, Expr, ExprKind, From, MergeAction, MergeArm, Span};
use shardwire_sql::quote;

impl Planner<'_, '_> {
    pub(super) fn merge(&mut self, subject: &Subject, key: KeyColumn) -> Result<Repartition> {
        let (parsed, change) = (subject.parsed, subject.change);
        let Action::Merge { source: source_item, on, arms } = &change.action else {
            return Err(Error::internal("not a MERGE"));
        };
        let refusal = |problem: &str, hint: &str| Error::refused(format!("MERGE over several shards {problem}"), hint);
        let name = source_name(source_item).ok_or_else(|| {
            refusal("has a source that is a join or has no name", "Write the source as a subquery with an alias.")
        })?;
        let alias = quote::name(name);
        let value = matched_key(subject, &key, on, arms).ok_or_else(|| {
            let hint = format!("Write ON target.{0} = source.x, and insert source.x as {0}.", key.name);
            refusal("does not insert the shard key that it matches on", &hint)
        })?;
        if !subject.is_self_contained(Span::new(on.span.start, parsed.end())) {
            return Err(refusal("reads other tables in its conditions or actions", "Read them in the source instead."));
        }
        let from = Span::new(change.target.span.end + 1, on.span.start - 1);
        let (with, value) = (subject.with, parsed.text(value.span));
        let source = format!("{with} SELECT {alias}.*, ({value})::{} FROM {}", key.type_sql, parsed.text(from));
        let columns = self.columns(&source)?;
        let key_position = columns.len().saturating_sub(1);
        if let (From::Functions { .. }, [column, _key]) = (source_item, &columns[..])
            && uses_whole_row(subject, name, &column.name, Span::new(on.span.start, parsed.end()))
        {
            // Postgres reads that as the function's value, but the subquery that takes its place would give a record.
            let hint = format!("Name its column instead: {alias}.{}.", quote::name(&column.name));
            return Err(refusal(&format!("uses the whole row of function source {alias}"), &hint));
        }
        let transport = self.carry(Transport::with_casts(&columns, self.context.catalog)?);
        let items = list(
            (1..)
                .zip(columns.iter().take(key_position))
                .map(|(at, column)| format!("c{at} AS {}", quote::name(&column.name))),
        );
        let sql = format!(
            "{} (SELECT {items} FROM ({}) AS dealt) AS {alias} {}",
            parsed.between(parsed.query.body_span.start, from.start),
            transport.select(self.types.len() + 1),
            parsed.between(from.end, parsed.end()),
        );
        let mut footprint = Footprint::default();
        if arms.iter().any(|arm| arm.by_source) {
            let (table, KeyColumn { colo, key_type, .. }) = (key.table.clone(), &key);
            let (colo, key_type) = (*colo, *key_type);
            footprint.scans.push(Confinement { table, colo, key_type, keys: Keys::All, purpose: Purpose::Find });
        }
        let rows = SourceRows { read: self.read(&transport.source(&source))?, transport, identity: None };
        Ok(Repartition {
            inputs: vec![Dealt { rows, key, key_position }],
            statement: Anchored::Local { sql, footprint },
            returning: Returning::default(),
            ordered_by: Some(0),
            in_batches: false,
            locks_rows: true,
        })
    }
}

/// Whether this part of the text may use `source`, which has one column, as a whole row.
fn uses_whole_row(subject: &Subject, source: &str, column: &str, span: Span) -> bool {
    let statement = subject.parsed.statement();
    let is_named = |at: usize, wanted: &str| statement.name(at).is_some_and(|name| name == wanted);
    subject
        .analysis
        .notes
        .uses_in(span)
        .iter()
        .any(|used| is_named(used.span.start, source) && !is_named(used.span.end.saturating_sub(1), column))
}

/// The fields of a row, or else the value itself.
fn fields(expr: &Expr) -> &[Expr] {
    if matches!(expr.kind, ExprKind::Row) { &expr.args } else { std::slice::from_ref(expr) }
}

fn source_name(source: &From) -> Option<&str> {
    match source {
        From::Table(table) => table.alias.as_ref().map_or(Some(&table.name.name), |alias| alias.name.as_deref()),
        From::Subquery { alias, .. } | From::Functions { alias, .. } => alias.as_ref()?.name.as_deref(),
        From::Join(_) => None,
    }
}

/// The expression that the condition equates with the target's key, and that every insert stores as the key.
fn matched_key<'e>(subject: &Subject, key: &KeyColumn, on: &'e Expr, arms: &[MergeArm]) -> Option<&'e Expr> {
    let (notes, statement) = (&subject.analysis.notes, subject.parsed.statement());
    let position = subject.target.column_position(&key.name)?;
    let words = |expr: &Expr| {
        expr.span.range().map(|at| statement.name(at).unwrap_or(statement.spelling(at).into())).collect::<Vec<_>>()
    };
    let var = |expr: &Expr| match &expr.kind {
        ExprKind::Column(_, name) => notes.columns.get(&name.start),
        _ => None,
    };
    let are_same =
        |one: &Expr, other: &Expr| words(one) == words(other) || var(one).is_some() && var(one) == var(other);
    let is_stored = |value: &Expr| {
        arms.iter().all(|arm| match &arm.action {
            MergeAction::Insert { columns, values } => {
                let at =
                    if columns.is_empty() { Some(position) } else { columns.iter().position(|name| *name == key.name) };
                at.and_then(|at| values.get(at)).is_some_and(|stored| are_same(stored, value))
            }
            _ => true,
        })
    };
    on.conjuncts().iter().find_map(|condition| match (&condition.kind, &condition.args[..]) {
        (ExprKind::Operator(operator), [left, right]) if operator == "=" => {
            let pairs = fields(left).iter().zip(fields(right)).flat_map(|(a, b)| [(a, b), (b, a)]);
            let mut values = pairs.filter(|(column, _)| subject.is_key(column)).map(|(_, value)| value);
            values.find(|value| {
                fields(left).len() == fields(right).len() && notes.is_repeatable(value.span) && is_stored(value)
            })
        }
        _ => None,
    })
}
