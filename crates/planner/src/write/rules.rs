//! Writes to a table with rules, which each shard applies to the statement that it is given.
//!
//! Postgres evaluates the statement's source and conditions again for each action, after the earlier actions have run. So
//! nothing that those read may be fetched beforehand, and the router can add nothing to `RETURNING`.

use super::subject::Subject;
use shardwire_base::error::{Error, Result};
use shardwire_sql::parse::Action;

impl Subject<'_> {
    pub(super) fn has_rules(&self) -> bool {
        self.commands().iter().any(|&command| self.table.has_rule(command))
    }

    pub(super) fn check_rules(&self) -> Result<()> {
        let is_replaced =
            self.table.rules.iter().any(|(command, instead)| *instead && self.commands().contains(command));
        let is_insert = matches!(self.change.action, Action::Insert { .. });
        let reads_no_tables = is_insert && self.analysis.notes.tables.len() == 1;
        let problem = if self.key.is_none() || !self.has_rules() {
            return Ok(());
        } else if self.parsed.changes().count() > 1 || self.query.span != self.parsed.query.span {
            "writes in a WITH query"
        } else if self.analysis.findings.moves_key {
            "assigns the shard key"
        } else if is_insert && is_replaced && !self.change.returning.is_empty() {
            "returns the rows of an INSTEAD rule"
        } else if !reads_no_tables && (!self.is_local() || self.returns_in_order()) {
            "reads rows of other shards"
        } else {
            return Ok(());
        };
        Err(Error::refused(
            format!("{} has a rule, and this statement over several shards {problem}", self.table),
            "Confine the statement to one shard key, or replace the rule by a row trigger.",
        ))
    }
}
