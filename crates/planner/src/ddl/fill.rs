//! Relations made from a query. Each shard creates the relation empty, so that no shard stores its own part as a whole.

use super::{Action, Change, Ddl, Scope, Text, resolve, splice, targets};
use crate::Context;
use shardwire_base::error::{Error, Result};
use shardwire_catalog::phrases::{Phrases, QualifiedName};
use shardwire_catalog::{CodeBody, Effects, RelationKind};
use shardwire_sql::lexer::Statement;

/// `CREATE TABLE AS`: the table is created, then filled as by `INSERT ... SELECT`.
#[derive(Debug)]
pub struct Fill {
    pub create: Change,
    pub table: QualifiedName,
    pub query: String,
}

/// `None` for any other statement.
pub fn create_as(statement: &Statement, context: &Context, scope: Scope) -> Result<Option<Action>> {
    let end = statement.tokens.len();
    let mut kind = 1;
    while statement.is_any(kind, "local global temp temporary unlogged materialized") {
        kind += 1;
    }
    let is_view = statement.after(kind - 1, "materialized view").is_some();
    let name = statement.qualified_name(statement.skip(kind + 1, "if not exists"));
    let as_at = statement.find_outer(kind..end, |at| statement.is_word(at, "as"));
    let is_from_query = statement.is_word(0, "create") && (is_view || statement.is_word(kind, "table")) && as_at < end;
    let Some((table, _)) = name.filter(|_| is_from_query) else { return Ok(None) };
    if statement.is_word(as_at + 1, "execute") {
        return Err(Error::refused("CREATE TABLE AS EXECUTE is not supported", "Write the prepared query out."));
    }
    let query_end = statement.find_outer(as_at..end, |at| {
        [statement.after(at, "with data"), statement.after(at, "with no data")].contains(&Some(end))
    });
    let body = CodeBody::of_tokens(statement, as_at + 1..query_end);
    check_sources(&body, context, scope)?;
    let empty = splice(statement, &[(query_end..end, "WITH NO DATA")]);
    Ok(Some(if statement.after(query_end, "with no data").is_some() {
        Action::Change(Change::new(scope, Text::of(statement)))
    } else if is_view {
        // If it reads a sharded table it is refused once it exists, so there is no use in filling it.
        let is_refused = context.catalog.summary(&body).behavior.reach.touches().sharded;
        let home = if is_refused { empty.clone() } else { statement.sql().into() };
        Action::Change(Change::new(scope, Text::Differs { home, others: empty }))
    } else {
        let query = statement.slice(as_at + 1..query_end).into();
        Action::Fill(Fill { create: Change::new(scope, Text::Same(empty)), table, query })
    }))
}

/// `None` for a query without `INTO`.
pub fn select_into(statement: &Statement, context: &Context) -> Option<Result<Ddl>> {
    let end = statement.tokens.len();
    let is_into = |at: usize| {
        let before = at.wrapping_sub(1);
        statement.is_word(at, "into")
            && !statement.is_any(before, "insert merge as")
            && !statement.is_symbol(before, ".")
    };
    let into = statement.find_outer(0..end, is_into);
    let mut options_end = statement.after(into, "into")?;
    while statement.is_any(options_end, "local global temp temporary unlogged")
        && !statement.is_word(options_end + 1, "from")
    {
        options_end += 1;
    }
    let name_at = statement.skip(options_end, "table");
    let (table, next) = statement.qualified_name(name_at)?;
    let temporary = (into..options_end).any(|at| statement.is_any(at, "temp temporary"))
        || targets::is_implicitly_temporary(&table, context);
    let scope = if temporary { Scope::Temporary } else { Scope::EveryShard };
    let query = splice(statement, &[(into..next, "")]);
    let (options, name) = (statement.slice(into + 1..options_end), statement.slice(name_at..next));
    let create = Change::new(scope, Text::Same(format!("CREATE {options} TABLE {name} AS {query} WITH NO DATA")));
    let ddl = Ddl {
        effects: Effects { temporary, ..Effects::default() },
        ..Action::Fill(Fill { create, table, query }).into()
    };
    Some(check_sources(&CodeBody::of_tokens(statement, 0..end), context, scope).map(|()| ddl))
}

fn check_sources(body: &CodeBody, context: &Context, scope: Scope) -> Result<()> {
    let is_temporary = |name| resolve(name, context).is_some_and(|source| source.kind == RelationKind::Temporary);
    let construct = if scope != Scope::Temporary && body.reads.iter().any(is_temporary) {
        "a permanent relation from a temporary one"
    } else if !body.writes.is_empty() {
        "a relation from a WITH query that changes rows"
    } else {
        return Ok(());
    };
    let hint = "Create the table with its columns written out, then fill it with INSERT.";
    Err(Error::refused(format!("creating {construct} is not supported"), hint))
}
