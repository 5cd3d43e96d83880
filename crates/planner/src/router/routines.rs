//! Which `DO` blocks and calls the router steps through, among the statements that are planned as utility statements.

use crate::{Context, Route, ddl};
use shardwire_base::error::Result;
use shardwire_catalog::CodeBody;
use shardwire_catalog::phrases::Phrases;
use shardwire_sql::lexer::{OwnedStatement, Statement};
use shardwire_sql::utility::{self, Kind};

pub fn route_utility(statement: &Statement, context: &Context) -> Result<Route> {
    let calls_routines = context.map.shard_count() > 1 && needs_steps(statement, context);
    if calls_routines && statement.is_word(0, "call") {
        // As a query, the call has its arguments at the same tokens, and a key among them may pick its shard.
        let query = OwnedStatement::new(&format!("SELECT {}", statement.slice(1..statement.tokens.len())))?;
        let route = super::route_query(&query.statement(), 0, context)?;
        if route.footprint().is_some() {
            return Ok(Route { by_settings: None, look_up: None, ..route });
        }
    }
    ddl::route(statement, context).map(|route| Route { calls_routines, ..route })
}

fn needs_steps(statement: &Statement, context: &Context) -> bool {
    let Context { catalog, search_path, .. } = context;
    let fills_table = || {
        utility::parse(statement)
            .is_ok_and(|it| matches!(it.kind, Kind::CreateAs(create) if create.with_data && !create.is_view))
    };
    if statement.is_any(0, "call select") || (statement.is_word(0, "create") && fills_table()) {
        let names = (0..statement.tokens.len()).filter(|&at| !statement.is_symbol(at.wrapping_sub(1), "."));
        let mut called =
            names.filter_map(|at| statement.qualified_name(at)).filter(|(_, next)| statement.is_symbol(*next, "("));
        return called.any(|(it, _)| {
            catalog.functions(it.schema.as_deref(), &it.name, search_path).iter().any(|f| catalog.needs_steps(f))
        });
    }
    let parsed = statement.is_word(0, "do").then(|| utility::parse(statement).ok()).flatten();
    let Some(Kind::Do { language, code }) = parsed.map(|utility| utility.kind) else { return false };
    let Some(code) = statement.string(code).filter(|_| language.is_none_or(|name| name == "plpgsql")) else {
        return false;
    };
    let body = CodeBody::of_text(&String::from_utf8_lossy(&code));
    let summary = catalog.summary(&body);
    (body.is_opaque || summary.is_opaque || summary.behavior.reach.is_beyond_one_shard())
        && !catalog.writes_system_catalog(&body)
}
