//! Rewrites that come before planning, each of which leaves a statement with the same answer that is easier to plan.

use super::Planner;
use super::hoist::Subquery;
use super::text::Text;
use super::walk::{self, Part};
use crate::bind::too_complex;
use crate::clock;
use crate::splice::Edits;
use shardwire_base::error::{Error, Result};
use shardwire_catalog::RelationKind;
use shardwire_sql::parse::Span;
use shardwire_sql::quote;

/// Bounds what views may expand to.
const LONGEST_EXPANSION: usize = 4 << 20;

/// What runs before a statement, and gives it parameters after the client's: the clock's, then each subquery's.
#[derive(Debug, Default)]
pub struct InitPlans {
    pub reads_clock: bool,
    /// Statements that only check the client's rights on a view.
    pub checks: Vec<String>,
    pub subqueries: Vec<Subquery>,
}

impl<'a> Planner<'a, '_> {
    pub fn prepare(&mut self, mut text: Text<'a>) -> Result<(Text<'a>, InitPlans)> {
        let mut prelude = InitPlans::default();
        while let Some(sql) = expand_views(&text, &mut prelude.checks)? {
            text = self.text(&sql)?;
        }
        if let Some(sql) = clock::pin(&text.statement(), self.types.len() + 1).filter(|_| !self.has_clock) {
            (prelude.reads_clock, self.has_clock) = (true, true);
            self.types.extend(clock::TYPES);
            text = self.text(&sql)?;
        }
        let text = self.hoist_subqueries(text, &mut prelude.subqueries)?;
        Ok((text, prelude))
    }
}

/// Puts in place the definitions of the views that shards cannot compute alone. `None` if there is none.
fn expand_views(text: &Text, checks: &mut Vec<String>) -> Result<Option<String>> {
    let (mut edits, mut tables) = (Edits::default(), Vec::new());
    walk::descend(&text.query, &mut |part| {
        tables.extend(if let Part::Table(table) = part { Some(table) } else { None });
        true
    });
    let mut length = text.statement().text.len();
    for table in tables {
        let at = table.name_span.start;
        let Some(note) = text.analysis.notes.tables.get(&at) else { continue };
        let RelationKind::View { definition, security_invoker, .. } = &note.relation.kind else { continue };
        let scans = text.analysis.scans_in(Span::new(at, at + 1));
        if scans.is_empty() || note.spread.is_split() {
            continue;
        }
        if !security_invoker && note.has_row_security {
            return Err(Error::refused(
                format!("view \"{}\" combines shards' rows of a table with row security", note.relation.name),
                "Create the view WITH (security_invoker), or give the shard key in the query.",
            ));
        }
        length += definition.len();
        if length > LONGEST_EXPANSION {
            return Err(too_complex());
        }
        let check = format!(
            "SELECT FROM {}.{} WHERE false",
            quote::name(&note.relation.schema),
            quote::name(&note.relation.name)
        );
        if !checks.contains(&check) {
            checks.push(check);
        }
        let alias = match &table.alias {
            Some(alias) => text.slice(alias.span).to_owned(),
            None => format!("AS {}", quote::name(&table.name.name)),
        };
        text.replace_table(table, note, definition.trim(), &alias, &mut edits);
    }
    Ok((!edits.is_empty()).then(|| edits.apply(&text.statement())))
}
