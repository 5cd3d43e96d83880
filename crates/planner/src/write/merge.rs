//! `MERGE` that inserts, from a source that is not on the target's shards.
//!
//! Each source row is sent to the shard of one key. If the statement equates the key with an expression, and inserts that
//! same expression, that is the key. Otherwise the router's query for the source looks for each row's matches. The row is
//! then sent once for each key that it matches, or else once for the key that it would insert.

use super::identity::Identity;
use super::repartition::Dealt;
use super::source::SourceRows;
use super::subject::Subject;
use super::text::{alias, list};
use super::{Anchored, Planner, Repartition, Returning};
use crate::key_column::KeyColumn;
use crate::splice::Edits;
use crate::{Confinement, Footprint, Keys, Purpose, Transport};
use shardwire_base::error::{Error, Result};
use shardwire_sql::parse::{Action, Condition, Expr, ExprKind, From, MergeAction, MergeArm, Span};
use shardwire_sql::quote;

/// The row must be inserted after all, but on the shard of another key than the one that it was sent for.
const MATCH_IS_GONE: &str = "EXISTS (SELECT FROM shardwire.fail('40001', \
    'could not serialize access due to concurrent update', NULL, NULL) AS failed (never pg_catalog.int4))";

/// A table, subquery or function of the source.
struct SourceItem {
    /// Quoted.
    alias: String,
    columns: Vec<String>,
}

/// How the query for the source gives each row its key.
struct Placing {
    /// SQL for the key, and maybe for whether the row has a match.
    items: Vec<String>,
    /// What is joined to the source for that.
    join: String,
    identity: Option<Identity>,
    /// Of the text from `ON`.
    edits: Edits,
}

fn refusal(problem: &str, hint: &str) -> Error {
    Error::refused(format!("MERGE over several shards {problem}"), hint)
}

impl Planner<'_, '_> {
    pub(super) fn merge(&mut self, subject: &Subject, key: KeyColumn) -> Result<Repartition> {
        let (parsed, change) = (subject.parsed, subject.change);
        let Action::Merge { source, on, arms } = &change.action else { return Err(Error::internal("not a MERGE")) };
        let (from, tail) =
            (Span::new(change.target.span.end + 1, on.span.start - 1), Span::new(on.span.start, parsed.end()));
        if !subject.is_self_contained(tail) {
            return Err(refusal("reads other tables in its conditions or actions", "Read them in the source instead."));
        }
        let sources = self.source_items(subject, source, from, tail)?;
        let placing = match matched_key(subject, &key, on, arms) {
            Some(value) => {
                let items = vec![format!("({})::{}", parsed.text(value.span), key.type_sql)];
                Placing { items, join: String::new(), identity: None, edits: Edits::default() }
            }
            None => self.by_matches(subject, &key, on, arms)?,
        };
        let own = sources.iter().flat_map(|it| it.columns.iter().map(|name| format!("{}.{name}", it.alias)));
        let key_position = own.clone().count();
        let items = list(own.chain(placing.items.iter().cloned()));
        let query = format!("{} SELECT {items} FROM {} {}", subject.with, parsed.text(from), placing.join);
        let columns = self.columns(&query)?;
        let transport = self.carry(Transport::with_casts(&columns, self.context.catalog)?);
        let sql = format!(
            "{} {} ON {}",
            parsed.between(parsed.query.body_span.start, from.start),
            dealt_source(&sources, &transport.select(self.types.len() + 1), placing.items.len() > 1),
            placing.edits.apply_to(&parsed.statement(), tail),
        );
        let mut footprint = Footprint::default();
        if arms.iter().any(|arm| arm.by_source) {
            let (table, KeyColumn { colo, key_type, .. }) = (key.table.clone(), &key);
            let (colo, key_type) = (*colo, *key_type);
            footprint.scans.push(Confinement { table, colo, key_type, keys: Keys::All, purpose: Purpose::Find });
        }
        let identity = placing.identity.map(|identity| (key_position, identity));
        let rows = SourceRows { read: self.read(&transport.source(&query))?, transport, identity };
        Ok(Repartition {
            inputs: vec![Dealt { rows, key, key_position }],
            statement: Anchored::Local { sql, footprint },
            returning: Returning::default(),
            ordered_by: Some(0),
            in_batches: false,
            locks_rows: true,
        })
    }

    fn source_items(&mut self, subject: &Subject, source: &From, from: Span, tail: Span) -> Result<Vec<SourceItem>> {
        let (notes, mut pending, mut items) = (&subject.analysis.notes, vec![source], Vec::new());
        let unnamed = || {
            let problem = "has a source without a name, or joins with USING or under an alias";
            refusal(problem, "Write the source as a subquery with an alias.")
        };
        while let Some(item) = pending.pop() {
            if let From::Join(join) = item
                && join.alias.is_none()
                && matches!(join.condition, Condition::On(_) | Condition::None)
            {
                pending.extend([&join.right, &join.left]);
                continue;
            }
            let name = source_name(item).ok_or_else(unnamed)?;
            let alias = quote::name(name);
            let all = self.columns(&format!("{} SELECT {alias}.* FROM {}", subject.with, subject.parsed.text(from)))?;
            if let (From::Functions { .. }, [column]) = (item, &all[..])
                && uses_whole_row(subject, name, &column.name, tail)
            {
                // Postgres reads that as the function's value, but the subquery that takes its place would give a record.
                let hint = format!("Name its column instead: {alias}.{}.", quote::name(&column.name));
                return Err(refusal(&format!("uses the whole row of function source {alias}"), &hint));
            }
            // A column that nothing uses may be one that the role cannot read, or share its name with another.
            let fields =
                notes.leaves.get(&item.position()).map(|leaf| &leaf.fields).filter(|it| !it.has_unknown_names());
            let is_used = |at: usize| {
                let var = fields.and_then(|fields| fields.at(at));
                var.is_none_or(|var| notes.uses_in(tail).iter().any(|used| used.var == Some(var)))
            };
            let used = all.iter().enumerate().filter(|(at, _)| is_used(*at));
            items.push(SourceItem { alias, columns: used.map(|(_, column)| quote::name(&column.name)).collect() });
        }
        Ok(items)
    }

    fn by_matches(&mut self, subject: &Subject, key: &KeyColumn, on: &Expr, arms: &[MergeArm]) -> Result<Placing> {
        let (parsed, change, notes) = (subject.parsed, subject.change, &subject.analysis.notes);
        let hint = format!("Write ON target.{0} = source.x, and insert source.x as {0}.", key.name);
        let unplaced =
            |reason: &str| refusal(&format!("does not insert the shard key that it matches on, and {reason}"), &hint);
        // They are evaluated both to place a row and to merge it.
        let mut conditions = arms.iter().flat_map(|arm| &arm.condition).chain([on]);
        if !conditions.all(|condition| notes.is_repeatable(condition.span)) {
            return Err(unplaced("has a volatile condition"));
        }
        if change.returning.iter().any(|item| matches!(&item.expr.kind, ExprKind::Star(path, _) if path.is_empty())) {
            return Err(unplaced("returns *"));
        }
        self.require_reading(subject, Some(&key.name), "to find the shard of each source row")?;
        let (own, mut edits) = (format!("{}.{}", alias(change), quote::name(&key.name)), Edits::default());
        let (mut cases, mut values) = (String::new(), Vec::new());
        for arm in arms.iter().filter(|arm| !arm.is_matched && !arm.by_source) {
            let value = match &arm.action {
                MergeAction::Insert { columns, values: given } => {
                    let value = inserted_key(subject, key, columns, given).ok_or_else(|| unplaced("inserts a *"))?;
                    edits.replace(value.span, "\"#key\"");
                    values.push(parsed.text(value.span));
                    parsed.text(value.span)
                }
                _ => "NULL",
            };
            let condition = arm.condition.as_ref().map_or("true", |condition| parsed.text(condition.span));
            cases += &format!(" WHEN {condition} THEN ({value})::{}", key.type_sql);
        }
        let identity = subject.target.key().and_then(|(_, column)| Identity::of(&subject.target, column));
        let identity = identity.filter(|identity| values.iter().all(|value| *value == identity.default));
        let placed = match identity {
            Some(_) => "\"#key\"::pg_catalog.int8".into(),
            None => format!("CASE WHEN \"#found\" THEN \"#key\"::{}{cases} END", key.type_sql),
        };
        let only = if parsed.statement().is_word(change.target.name_span.start, "only") { "ONLY " } else { "" };
        let (table, condition) = (format!("{only}{} AS {}", subject.target.sql(), alias(change)), parsed.text(on.span));
        edits.replace(
            on.span,
            format!(
                "({condition}) AND {own} IS NOT DISTINCT FROM \"#key\" \
                 WHEN NOT MATCHED AND CASE WHEN \"#found\" THEN {MATCH_IS_GONE} ELSE false END THEN DO NOTHING"
            ),
        );
        let join = format!(
            "LEFT JOIN LATERAL (SELECT DISTINCT {own} AS \"#key\", true AS \"#found\" FROM {table} WHERE {condition}) \
             AS \"#match\" ON true"
        );
        Ok(Placing { items: vec![placed, "\"#found\"".into()], join, identity, edits })
    }
}

/// The source of the statement that a shard runs. `rows` has the columns of all its items, and then those of [`Placing`].
fn dealt_source(sources: &[SourceItem], rows: &str, is_matched_ahead: bool) -> String {
    if let ([SourceItem { alias, columns }], false) = (sources, is_matched_ahead) {
        let items = list((1..).zip(columns).map(|(at, name)| format!("c{at} AS {name}")));
        return format!("(SELECT {items} FROM ({rows}) AS dealt) AS {alias}");
    }
    let (mut names, mut joins) = (Vec::new(), String::new());
    for SourceItem { alias, columns } in sources {
        let first = names.len();
        names.extend((first..first + columns.len()).map(|at| format!("\"#{at}\"")));
        let items = list(names[first..].iter().zip(columns).map(|(carried, name)| format!("{carried} AS {name}")));
        joins += &format!(" CROSS JOIN LATERAL (SELECT {items}) AS {alias}");
    }
    names.push("\"#key\"".into());
    names.extend(is_matched_ahead.then(|| "\"#found\"".into()));
    format!("({rows}) AS \"#dealt\" ({}){joins}", list(names))
}

/// The value that an `INSERT` action stores as the key. `None` if a `*` hides its position.
fn inserted_key<'e>(subject: &Subject, key: &KeyColumn, columns: &[String], values: &'e [Expr]) -> Option<&'e Expr> {
    let position = match columns {
        [] => subject.target.column_position(&key.name),
        _ => columns.iter().position(|name| *name == key.name),
    };
    let expands = |value: &Expr| matches!(value.kind, ExprKind::Star(..) | ExprKind::Field(None));
    values.get(position?).filter(|_| !values.iter().any(expands))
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
                inserted_key(subject, key, columns, values).is_some_and(|stored| are_same(stored, value))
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
