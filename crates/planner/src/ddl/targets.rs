//! Tells whether a utility statement acts on the session's temporary objects, which only the home shard has.

use super::resolve;
use crate::Context;
use shardwire_base::error::{Error, Result};
use shardwire_catalog::TEMPORARY_SCHEMA;
use shardwire_sql::parse::Name;
use shardwire_sql::utility::{Created, Kind, Utility};

pub fn are_temporary(utility: &Utility, context: &Context) -> Result<bool> {
    let Utility { relations, objects, .. } = utility;
    if utility.created.as_ref().is_some_and(|created| creates_temporary(created, context)) {
        return Ok(true);
    }
    let is_temporary = |name: &Name| match resolve(name, context) {
        Some(relation) => relation.is_temporary(),
        None => name.schema.is_none() && context.catalog.is_temporary_index(&name.name) || is_in_temporary_schema(name),
    };
    let may_be_temporary = |name: &String| {
        let name = Name { schema: None, name: name.clone() };
        is_temporary(&name) || is_temporary_schema(&name.name)
    };
    if utility.unproved_names.iter().any(may_be_temporary) {
        let message = "the router cannot read all of this statement, which may act on a temporary object";
        return Err(Error::refused(message, "Write it in a more common form, or split it."));
    }
    let has_temporary = relations.iter().any(is_temporary) || objects.iter().any(is_in_temporary_schema);
    let has_permanent = relations.iter().any(|name| resolve(name, context).is_some() && !is_temporary(name))
        || !objects.iter().all(is_in_temporary_schema);
    // A view of a temporary table is temporary itself.
    if has_temporary && has_permanent && !matches!(utility.kind, Kind::CreateView) {
        let message = "one statement cannot act on both temporary and permanent objects";
        return Err(Error::refused(message, "Use one statement for the temporary objects and one for the others."));
    }
    Ok(has_temporary)
}

/// An object can be temporary without the statement saying so.
pub fn creates_temporary(created: &Created, context: &Context) -> bool {
    let is_first = || context.search_path.first().is_some_and(|schema| schema == TEMPORARY_SCHEMA);
    created.is_temporary || is_in_temporary_schema(&created.name) || created.name.schema.is_none() && is_first()
}

fn is_in_temporary_schema(name: &Name) -> bool {
    name.schema.as_deref().is_some_and(is_temporary_schema)
}

fn is_temporary_schema(schema: &str) -> bool {
    schema == TEMPORARY_SCHEMA || schema.starts_with("pg_temp_")
}
