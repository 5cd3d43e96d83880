//! Relations made from a query. Each shard creates the relation empty, so that no shard stores its own part as a whole.

use super::{Action, Change, Ddl, Scope, Text, splice, targets};
use crate::Context;
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_catalog::phrases::{Phrases, QualifiedName};
use shardwire_catalog::{CodeBody, Effects};
use shardwire_sql::lexer::Statement;
use shardwire_sql::parse::{Name, Span};
use shardwire_sql::utility::{CreateAs, Created, SelectInto};

/// `CREATE TABLE AS`: the table is created, then filled as by `INSERT ... SELECT`. A materialized view is refreshed.
#[derive(Debug)]
pub struct Fill {
    pub create: Change,
    pub table: Name,
    pub query: String,
}

pub fn create_as(
    statement: &Statement,
    create: &CreateAs,
    table: &Name,
    context: &Context,
    scope: Scope,
) -> Result<Action> {
    if create.is_prepared {
        return Err(Error::refused("CREATE TABLE AS EXECUTE is not supported", "Write the prepared query out."));
    }
    let body = CodeBody::of_tokens(statement, create.query.range());
    check_sources(&body, context, scope)?;
    let empty = splice(statement, &[(Span::new(create.query.end, statement.tokens.len()), "WITH NO DATA")]);
    Ok(if !create.with_data {
        Action::Change(Change::new(scope, Text::of(statement)))
    } else if create.is_view && !context.catalog.summary(&body).behavior.reach.touches().sharded {
        Action::Change(Change::new(scope, Text::Differs { home: statement.sql().into(), others: empty }))
    } else {
        let query = statement.slice(create.query.range()).into();
        Action::Fill(Fill { create: Change::new(scope, Text::Same(empty)), table: table.clone(), query })
    })
}

/// `REFRESH MATERIALIZED VIEW`.
pub fn refresh(statement: &Statement, context: &Context) -> Ddl {
    let (at, end) = (statement.skip(3, "concurrently"), statement.tokens.len());
    let name = statement.qualified_name(at).map(|(name, _)| name);
    let view = name.and_then(|name| context.catalog.relation(name.schema.as_deref(), &name.name, context.search_path));
    let empties = statement.after(end.saturating_sub(3), "with no data").is_some();
    match view.filter(|view| !empties && context.catalog.is_filled_by_router(view)) {
        Some(view) => Action::Refresh { view: view.oid, is_concurrent: at > 3 }.into(),
        None => Ddl { unknown_names: view.is_none(), ..Action::AtHome(Access::Write).into() },
    }
}

/// Whether it is a query with an `INTO` that may not be that of an `INSERT` or a `MERGE`.
pub fn may_select_into(statement: &Statement) -> bool {
    let is_select = statement.is_word(0, "select");
    // A change starts after the last `WITH` query, or inside one.
    let starts_change =
        |at: usize| statement.is_any(at, "insert merge") && matches!(statement.spelling(at.wrapping_sub(1)), "(" | ")");
    let is_into = |at: usize| statement.is_word(at, "into") && (is_select || !starts_change(at - 1));
    (is_select || statement.is_word(0, "with") || statement.is_symbol(0, "("))
        && (1..statement.tokens.len()).any(is_into)
}

pub fn select_into(statement: &Statement, into: &SelectInto, table: &Created, context: &Context) -> Result<Ddl> {
    let temporary = targets::creates_temporary(table, context);
    let scope = if temporary { Scope::Temporary } else { Scope::EveryShard };
    let query = splice(statement, &[(into.clause, "")]);
    check_sources(&CodeBody::of_text(&query), context, scope)?;
    let (options, name) = (statement.slice(into.persistence.range()), statement.slice(into.name.range()));
    let create = Change::new(scope, Text::Same(format!("CREATE {options} TABLE {name} AS {query} WITH NO DATA")));
    let fill = Fill { create, table: table.name.clone(), query };
    Ok(Ddl { effects: Effects { temporary, ..Effects::default() }, ..Action::Fill(fill).into() })
}

fn check_sources(body: &CodeBody, context: &Context, scope: Scope) -> Result<()> {
    let is_temporary = |name: &QualifiedName| {
        let source = context.catalog.relation(name.schema.as_deref(), &name.name, context.search_path);
        source.is_some_and(|source| source.is_temporary())
    };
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
