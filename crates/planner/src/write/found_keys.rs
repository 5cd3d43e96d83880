//! An `UPDATE` or `DELETE` whose keys come from an earlier query of its `WITH`. They are computed first, on a shard that
//! the transaction already holds, and the write then goes only to their shards.

use super::Planner;
use super::subject::Subject;
use super::text::numbered;
use crate::key_column::KeyColumn;
use shardwire_base::error::Result;
use shardwire_base::placement::KeyType;
use shardwire_sql::parse::{Action, Expr, ExprKind, Query, Span, Sublink};

#[derive(Debug)]
pub struct FoundKeys {
    /// A query that any shard can answer, for at least the keys of the rows that match.
    pub sql: String,
    pub key: KeyColumn,
}

impl Planner<'_, '_> {
    pub(super) fn found_keys(&mut self, subject: &Subject) -> Result<Option<FoundKeys>> {
        let (Action::Update { filter: Some(filter), .. } | Action::Delete { filter: Some(filter), .. }, Some(key)) =
            (&subject.change.action, &subject.key)
        else {
            return Ok(None);
        };
        let with = Span::new(0, subject.query.body_span.start);
        if !self.has_earlier_rows() || !subject.is_known_anywhere(with) || !self.has_plain_equality(subject) {
            return Ok(None);
        }
        let Some(keys) = filter.conjuncts().iter().find_map(|condition| subject.keys_in(condition, filter)) else {
            return Ok(None);
        };
        let sql = format!("{} SELECT DISTINCT key FROM ({keys}) AS found (key)", subject.with);
        let is_key = self.columns(&sql)?.iter().all(|column| KeyType::from_oid(column.type_oid) == Some(key.key_type));
        Ok(is_key.then(|| FoundKeys { sql, key: key.clone() }))
    }

    /// Whether `=` on keys is sure to compare their bytes. A query's rows carry any collation as a `COLLATE` clause.
    fn has_plain_equality(&self, subject: &Subject) -> bool {
        let (catalog, statement) = (self.context.catalog, subject.parsed.statement());
        let operators = catalog.operators(None, "=", self.context.search_path);
        let mut columns = subject.analysis.notes.tables.values().flat_map(|note| &note.relation.columns);
        let is_bytewise = |oid| catalog.collation(oid).is_some_and(|collation| collation.is_deterministic);
        !operators.iter().any(|found| found.operands.iter().all(|&oid| KeyType::from_oid(oid).is_some()))
            && columns.all(|column| column.collation.is_none_or(is_bytewise))
            && !(0..statement.tokens.len()).any(|at| statement.is_word(at, "collate"))
    }
}

impl Subject<'_> {
    /// Whether any shard gives the same value for this part of the text, now and when the write runs.
    fn is_known_anywhere(&self, span: Span) -> bool {
        let notes = &self.analysis.notes;
        let is_of_target = |used: &crate::bind::Use| used.var.is_some_and(|var| self.note.vars.contains(&var));
        self.needs_no_shard(span)
            && notes.is_repeatable(span)
            && !span.range().any(|at| notes.tables.contains_key(&at))
            && !notes.uses_in(span).iter().any(is_of_target)
            && !span.range().any(|at| self.names_target(at))
    }

    /// The binder leaves system columns, and names that a function's columns could hide, unresolved.
    fn names_target(&self, at: usize) -> bool {
        let is_unresolved = self.analysis.notes.uses_in(Span::new(at, at + 1)).iter().any(|used| used.var.is_none());
        let is_targets =
            |name: &str| name == self.note.name(&self.change.target) || crate::bind::SYSTEM_COLUMNS.contains(&name);
        is_unresolved && self.parsed.statement().name(at).is_some_and(|name| is_targets(&name))
    }

    /// A query of one column for the values that this condition compares the key with.
    fn keys_in(&self, condition: &Expr, filter: &Expr) -> Option<String> {
        let (one, other) = match (&condition.kind, &condition.args[..]) {
            (ExprKind::Subquery(Sublink::In, query), [tested]) => return self.keys_among(tested, query, filter),
            (ExprKind::Operator(operator), [one, other]) if operator == "=" => (one, other),
            _ => return None,
        };
        let value = match (&other.kind, &other.args[..]) {
            (ExprKind::Any, [Expr { kind: ExprKind::Subquery(Sublink::Quantified, query), .. }]) => {
                return self.keys_among(one, query, filter);
            }
            // An untyped literal or parameter would lose the type that the comparison gives it.
            (ExprKind::Any, [array])
                if self.is_key(one) && !matches!(array.kind, ExprKind::Value(_) | ExprKind::Null) =>
            {
                let list = self.is_known_anywhere(array.span).then(|| self.parsed.text(array.span))?;
                format!("pg_catalog.unnest({list})")
            }
            (ExprKind::Any, _) => return None,
            _ => {
                let (_, value) = [(one, other), (other, one)].into_iter().find(|(column, _)| self.is_key(column))?;
                self.is_known_anywhere(value.span).then(|| self.parsed.text(value.span).to_owned())?
            }
        };
        self.for_each_joined_row(&value, filter)
    }

    fn keys_among(&self, tested: &Expr, query: &Query, filter: &Expr) -> Option<String> {
        let fields = if matches!(tested.kind, ExprKind::Row) { &tested.args[..] } else { std::slice::from_ref(tested) };
        let expands = |field: &Expr| matches!(field.kind, ExprKind::Star(..) | ExprKind::Field(None));
        let position = fields.iter().take_while(|field| !expands(field)).position(|field| self.is_key(field))? + 1;
        let rows = self.is_known_anywhere(query.span).then(|| self.parsed.text(query.span))?;
        let keys = format!("SELECT c{position} FROM ({rows}) AS listed ({})", numbered(position));
        match self.analysis.notes.queries.get(&query.span)?.is_correlated {
            true => self.for_each_joined_row(&format!("pg_catalog.unnest(ARRAY({keys}))"), filter),
            false => Some(keys),
        }
    }

    /// Selects a value from `FROM` or `USING`, under the conditions that do not involve the target.
    fn for_each_joined_row(&self, value: &str, filter: &Expr) -> Option<String> {
        let (start, has_others) = match &self.change.action {
            Action::Update { set, from, .. } => (set.last()?.value.span.end, !from.is_empty()),
            Action::Delete { using, .. } => (self.change.target.span.end, !using.is_empty()),
            _ => return None,
        };
        let mut sql = format!("SELECT {value}");
        if has_others {
            let keyword = (start..filter.span.start).find(|&at| self.parsed.statement().is_any(at, "from using"))?;
            let others = Span::new(keyword + 1, filter.span.start.saturating_sub(1));
            sql += &format!(" FROM {}", self.is_known_anywhere(others).then(|| self.parsed.text(others))?);
        }
        let conditions = filter.conjuncts().iter().filter(|condition| self.is_known_anywhere(condition.span));
        Some(conditions.fold(sql + " WHERE true", |sql, it| format!("{sql} AND ({})", self.parsed.text(it.span))))
    }
}
