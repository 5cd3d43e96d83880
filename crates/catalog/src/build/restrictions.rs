//! Finds the policies, defaults and functions that a schema may have, but that the router refuses to run.
//!
//! Nothing goes wrong until a statement needs one, so these are listed for people to see before they shard a database.

use crate::{Catalog, Reach, rows};
use shardwire_base::error::Error;

#[derive(Debug, Default)]
pub struct Restrictions {
    /// Policies and defaults, which stop ordinary statements on their tables.
    pub tables: Vec<Error>,
    /// Functions that a statement cannot call. A trigger still may.
    pub functions: Vec<Error>,
}

impl Catalog {
    pub(crate) fn restrictions(&self) -> &Restrictions {
        self.restrictions.get_or_init(|| find(self))
    }
}

fn find(catalog: &Catalog) -> Restrictions {
    let policies = catalog.relations().flat_map(|table| {
        let plan = catalog.policy_plan(table.oid);
        let is_missing = catalog.needs_key_triggers && plan.is_some_and(|plan| !plan.is_installed());
        plan.into_iter()
            .flat_map(|plan| plan.refusals.iter().cloned())
            .chain(is_missing.then(|| table.policies_not_ready()))
    });
    let defaults = catalog.relations().flat_map(|table| {
        table.columns.iter().filter_map(move |column| {
            let (name, problem) = (&column.name, problem(column.default_behavior.reach)?);
            let message = format!(
                "the default of column \"{name}\" of {table} {problem}, so statements that need it are refused"
            );
            Some(Error::refused(message, "Compute the value in the statement itself."))
        })
    });
    let is_callable = |row: &&rows::FunctionRow| !row.is_trigger && !matches!(row.language.as_str(), "c" | "internal");
    let functions = catalog
        .user
        .functions
        .iter()
        .filter(|function| !catalog.needs_steps(function))
        .filter_map(|function| catalog.function_row(function.oid))
        .filter(is_callable)
        .filter_map(|row| {
            let problem = problem(catalog.user.functions.by_oid(row.oid)?.reach)
                .filter(|_| row.schema != super::objects::ROUTER_SCHEMA)?;
            let message =
                format!("function \"{}.{}\" {problem}, so statements that call it are refused", row.schema, row.name);
            Some(Error::refused(message, "Write it in SQL or PL/pgSQL, or send its statements one by one."))
        });
    Restrictions { tables: policies.chain(defaults).collect(), functions: functions.collect() }
}

fn problem(reach: Reach) -> Option<&'static str> {
    let writes_reference = reach.writes.reference.then_some("may write a reference table");
    reach.touches().sharded.then_some("may use a sharded table").or(writes_reference)
}
