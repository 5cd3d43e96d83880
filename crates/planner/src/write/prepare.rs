//! Rewrites that come before planning, for every change of a statement. Each leaves a statement with the same answer.

use super::defaults::default_sql;
use super::subject::Subject;
use super::text::{Parsed, list};
use super::{Planner, recursion, row_ids};
use crate::splice::Edits;
use crate::{Context, clock};
use shardwire_base::error::Result;
use shardwire_sql::parse::{Expr, ExprKind};

impl Planner<'_, '_> {
    pub(super) fn prepare(&mut self, parsed: Parsed) -> Result<Parsed> {
        let parsed = recursion::nested(&parsed).map_or(Ok(parsed), |sql| Parsed::new(&sql))?;
        let parsed = self.edit_changes(parsed, |planner, subject| Ok(planner.values_as_query(subject)))?;
        // One row goes to one shard, whose own time will do unless the statement asks for the time elsewhere.
        let is_alone = parsed.changes().count() == 1 && clock::pin(&parsed.statement(), 1).is_none();
        let parsed = self.edit_changes(parsed, |planner, subject| {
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
