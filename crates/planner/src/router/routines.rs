//! Which `DO` blocks and calls the router steps through, among the statements that are planned as utility statements.

use crate::Context;
use shardwire_catalog::CodeBody;
use shardwire_catalog::phrases::Phrases;
use shardwire_sql::lexer::Statement;
use shardwire_sql::utility::{self, Kind};

pub fn needs_steps(statement: &Statement, context: &Context) -> bool {
    let Context { catalog, search_path, .. } = context;
    if statement.is_any(0, "call select") {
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
