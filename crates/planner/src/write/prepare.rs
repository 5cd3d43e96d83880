//! Rewrites that come before planning, for every change of a statement. Each leaves a statement with the same answer.

use super::defaults::default_sql;
use super::subject::Subject;
use super::text::{Parsed, list, numbered};
use super::{Planner, recursion, row_ids};
use crate::splice::Edits;
use crate::{Context, clock};
use shardwire_base::error::Result;
use shardwire_catalog::Generated;
use shardwire_catalog::phrases::Phrases;
use shardwire_sql::parse::{Action, Body, Expr, ExprKind, MergeAction, Span};
use shardwire_sql::quote;

impl Planner<'_, '_> {
    pub(super) fn prepare(&mut self, parsed: Parsed) -> Result<Parsed> {
        let parsed = recursion::nested(&parsed).map_or(Ok(parsed), |sql| Parsed::new(&sql))?;
        let parsed = self.edit_changes(parsed, |planner, subject| Ok(planner.values_as_query(subject)))?;
        let parsed = self.edit_changes(parsed, Self::without_ignored_values)?;
        // One row goes to one shard, whose own time will do unless the statement asks for the time elsewhere.
        let is_alone = parsed.changes().count() == 1 && clock::pin(&parsed.statement(), 1).is_none();
        let parsed = self.edit_changes(parsed, |planner, subject| {
            subject.check_rules()?;
            let mut edits = planner.spell_out_defaults(subject, subject.central_columns(is_alone)?)?;
            edits.extend(row_ids::qualify(subject)?);
            Ok(edits)
        })?;
        let pinned = clock::pin(&parsed.statement(), self.context.parameter_types.len() + 1);
        self.uses_clock = pinned.is_some();
        pinned.map_or(Ok(parsed), |sql| Parsed::new(&sql))
    }

    fn edit_changes(&mut self, parsed: Parsed, edit: impl Fn(&mut Self, &Subject) -> Result<Edits>) -> Result<Parsed> {
        let (context, mut edits) = (self.context, Edits::default());
        let analysis = parsed.analyze(&context)?;
        for query in parsed.changes() {
            edits.extend(edit(self, &Subject::new(&parsed, &analysis, query, &context)?)?);
        }
        if edits.is_empty() { Ok(parsed) } else { Parsed::new(&edits.apply(&parsed.statement())) }
    }

    /// `OVERRIDING USER VALUE` ignores the values of identity columns. The router must see that, if the key is one.
    fn without_ignored_values(&mut self, subject: &Subject) -> Result<Edits> {
        let (statement, clauses, mut edits) = (subject.parsed.statement(), &subject.change.clauses, Edits::default());
        let is_identity = |name: &str| {
            let column = subject.target.columns.iter().find(|column| column.name == name);
            column.is_some_and(|it| matches!(it.generated, Generated::IdentityAlways | Generated::IdentityByDefault))
        };
        if !clauses.ignores_given_identity || !subject.key.as_ref().is_some_and(|key| is_identity(&key.name)) {
            return Ok(edits);
        }
        // `source` is the token after the clause.
        let mut take_defaults = |source: usize, listed: &[String], rows: &[Vec<Expr>]| {
            let Some(at) = source.checked_sub(3).filter(|&at| statement.after(at, "overriding user value").is_some())
            else {
                return;
            };
            edits.replace(Span::new(at, source), "");
            let all = subject.target.columns.iter().map(|column| &column.name).filter(|_| listed.is_empty());
            for (position, _) in listed.iter().chain(all).enumerate().filter(|(_, name)| is_identity(name)) {
                rows.iter().filter_map(|row| row.get(position)).for_each(|item| edits.replace(item.span, "DEFAULT"));
            }
        };
        match (&subject.change.action, subject.rows(), subject.source()) {
            (Action::Insert { columns, .. }, Some(rows), _) => take_defaults(clauses.source.start, columns, rows),
            (Action::Merge { arms, .. }, ..) => {
                let expands = |item: &Expr| matches!(item.kind, ExprKind::Star(..) | ExprKind::Field(None));
                for arm in arms {
                    if let MergeAction::Insert { columns, values } = &arm.action
                        && let Some(first) = values.first().filter(|_| !values.iter().any(expands))
                    {
                        take_defaults(first.span.start.saturating_sub(2), columns, std::slice::from_ref(values));
                    }
                }
            }
            (_, _, Some(source)) if clauses.partial_columns.is_empty() => {
                let width = self.columns(&subject.source_sql())?.len();
                let kept: Vec<_> =
                    subject.inserted().take(width).enumerate().filter(|(_, it)| !is_identity(it)).collect();
                // Only the insert's own select list lets an untyped constant take the type of its column.
                let constant = |at: usize| {
                    let (Body::Select(select), Some(note)) =
                        (&source.body, subject.analysis.notes.queries.get(&source.span))
                    else {
                        return None;
                    };
                    let expr = &select.items.get(note.origins.get(at).filter(|_| !note.fields.is_open)?.0)?.expr;
                    matches!(expr.kind, ExprKind::Value(_) | ExprKind::Null)
                        .then(|| subject.parsed.text(expr.span).to_owned())
                };
                let items = list(kept.iter().map(|&(at, _)| constant(at).unwrap_or_else(|| format!("c{}", at + 1))));
                let names = match list(kept.iter().map(|(_, name)| quote::name(name))) {
                    names if names.is_empty() => names,
                    names => format!("({names})"),
                };
                let rows = subject.parsed.text(clauses.source);
                let sql = format!("{names} SELECT {items} FROM ({rows}) AS given ({})", numbered(width));
                edits.replace(Span::new(subject.change.target.span.end, clauses.source.end), sql);
            }
            _ => {}
        }
        Ok(edits)
    }

    /// A lone row of `VALUES` may call a function that returns a set, and is then a query in all but its keyword.
    fn values_as_query(&self, subject: &Subject) -> Edits {
        let (Context { catalog, search_path, .. }, mut edits) = (self.context, Edits::default());
        let returns_set = |expr: &Expr| match &expr.kind {
            ExprKind::Call(call) => catalog
                .functions(call.name.schema.as_deref(), &call.name.name, search_path)
                .iter()
                .any(|function| function.returns_set),
            _ => false,
        };
        let Some([row]) = subject.rows().filter(|rows| rows.iter().flatten().any(|item| item.any(&returns_set))) else {
            return edits;
        };
        let item = |(item, name): (&Expr, &str)| match subject.target.columns.iter().find(|column| column.name == name)
        {
            Some(column) if matches!(item.kind, ExprKind::Default) => default_sql(column),
            _ => subject.parsed.text(item.span).to_owned(),
        };
        edits.replace(subject.source_span(), format!("SELECT {}", list(row.iter().zip(subject.inserted()).map(item))));
        edits
    }
}
