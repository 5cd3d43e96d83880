//! Postgres applies a table's `SELECT` policies to an `UPDATE` or `DELETE` only if the statement reads a column. So the
//! `RETURNING` that the router adds for its own checks would hide rows from a statement that reads none.

use super::Planner;
use super::subject::Subject;
use shardwire_base::error::{Error, Result};
use shardwire_catalog::RelationKind;
use shardwire_sql::parse::Action;
use shardwire_sql::quote;

/// A write that reads no column of a table with row security. It may run only for a role that the policies exempt.
#[derive(Debug)]
pub struct BlindWrite {
    /// A query that gives true if the policies apply to the client's role.
    pub is_restricted: String,
    pub refusal: Error,
}

impl Planner<'_, '_> {
    /// To be called for each change to which the router adds `RETURNING`.
    pub(super) fn note_blind_write(&mut self, subject: &Subject) -> Result<()> {
        let Subject { change, analysis, target, .. } = *subject;
        let note = analysis.notes.tables.get(&change.target.name_span.start);
        if !matches!(change.action, Action::Update { .. } | Action::Delete { .. })
            || note.is_none_or(|note| !note.has_row_security || analysis.notes.uses_of(&note.vars).next().is_some())
        {
            return Ok(());
        }
        let refusal = Error::refused(
            format!(
                "a write over several shards that reads no column of {target} would be limited by its SELECT policies"
            ),
            "If it should change only the rows that the role can see, add a WHERE clause that names a column.",
        );
        // Under a view, the policies may be those of its owner.
        if target.kind != RelationKind::Table {
            return Err(refusal);
        }
        let is_restricted = format!("SELECT pg_catalog.row_security_active({})", quote::literal(&target.sql()));
        self.blind_writes.push(BlindWrite { is_restricted, refusal });
        Ok(())
    }
}
