//! A column that the router reads for itself takes the `SELECT` privilege, and brings in the `SELECT` policies if the
//! statement read none. Where nothing else can take its place, the write runs only for a role that cannot tell.

use super::Planner;
use super::subject::Subject;
use shardwire_base::error::{Error, Result};
use shardwire_sql::quote;

#[derive(Debug)]
pub struct Precondition {
    /// SQL for a boolean.
    pub holds: String,
    pub refusal: Error,
}

impl Planner<'_, '_> {
    /// To be called for each change that the router makes read `column`, or else system columns.
    pub(super) fn require_reading(&mut self, subject: &Subject, column: Option<&str>, purpose: &str) -> Result<()> {
        let (target, name) = (&*subject.target, quote::literal(&subject.target.sql()));
        let refusal = Error::refused(
            format!("{purpose}, the router must read {target}, which this role's privileges or policies do not allow"),
            "Confine the statement to one shard key, or send its writes one by one in a transaction.",
        );
        let mut holds = match column {
            Some(column) => format!("pg_catalog.has_column_privilege({name}, {}, 'SELECT')", quote::literal(column)),
            None => format!("pg_catalog.has_table_privilege({name}, 'SELECT')"),
        };
        if subject.note.has_row_security && subject.is_blind() {
            // Under a view, the policies may be those of its owner.
            if subject.is_view() {
                return Err(refusal);
            }
            holds += &format!(" AND NOT pg_catalog.row_security_active({name})");
        }
        self.require(Precondition { holds, refusal });
        Ok(())
    }

    /// To be called for each column whose default the router writes into an insert that does not list it.
    pub(super) fn require_inserting(&mut self, subject: &Subject, column: &str) {
        let target = &*subject.target;
        // Otherwise a role may insert into all columns or into none.
        if target.has_column_grants {
            let (table, literal) = (quote::literal(&target.sql()), quote::literal(column));
            let refusal = Error::refused(
                format!(
                    "the router computes the default of column \"{column}\" of {target}, and this role may not insert it"
                ),
                "Grant INSERT on that column too. The role can then also give it a value of its own.",
            );
            self.require(Precondition {
                holds: format!("pg_catalog.has_column_privilege({table}, {literal}, 'INSERT')"),
                refusal,
            });
        }
    }

    fn require(&mut self, precondition: Precondition) {
        if self.preconditions.iter().all(|known| known.holds != precondition.holds) {
            self.preconditions.push(precondition);
        }
    }
}
