//! Statements that the parser cannot read. One runs on the home shard only if no name in it could reach another.

use foldhash::HashSet;

use crate::bind::{reach_refusal, too_complex};
use crate::{Context, Destination, Route};
use shardwire_base::access::Access;
use shardwire_base::error::Result;
use shardwire_base::placement::Distribution;
use shardwire_catalog::{Behavior, Effects, WriteCommand};
use shardwire_sql::lexer::Statement;
use shardwire_sql::parse::Unreadable;

pub fn route(statement: &Statement, problem: Unreadable, context: &Context) -> Result<Route> {
    let has_word = |words: &str| (0..statement.tokens.len()).any(|at| statement.is_any(at, words));
    let changes_rows = has_word("insert update delete merge");
    let mut effects = Effects { unknown_settings: has_word("set_config"), ..Effects::default() };
    let mut is_confined = true;
    // A statement that is too deep repeats a few names very often.
    let mut seen = HashSet::default();
    let is_new = |&at: &usize| {
        let schema = statement.qualifier(at);
        seen.insert((schema, statement.spelling(at), statement.is_symbol(at + 1, "(")))
    };
    for at in (0..statement.tokens.len()).filter(is_new) {
        for behavior in behaviors(statement, at, changes_rows, context) {
            is_confined &= reach_refusal(&behavior, String::new).is_none();
            effects.merge(&behavior.effects);
        }
    }
    let mut route = match problem {
        _ if is_confined || context.map.shard_count() == 1 => Route::home(Access::Write),
        Unreadable::TooDeep => return Err(too_complex()),
        Unreadable::Syntax(_) => Route::fixed(Destination::Distributed, Access::Write),
    };
    route.effects = effects;
    route.describable = true;
    Ok(route)
}

/// All that the name at this token could stand for.
fn behaviors(statement: &Statement, at: usize, changes_rows: bool, context: &Context) -> Vec<Behavior> {
    let Some(name) = statement.name(at) else { return Vec::new() };
    let schema = statement.qualifier(at);
    let Context { catalog, search_path, .. } = context;
    let functions = catalog.functions(schema.as_deref(), &name, search_path);
    let is_call = statement.is_symbol(at + 1, "(");
    let mut found: Vec<Behavior> = functions.iter().filter(|_| is_call).map(|function| function.behavior()).collect();
    if let Some(relation) = catalog.relation(schema.as_deref(), &name, search_path) {
        let mut behavior = relation.on_read.clone();
        behavior.effects.temporary |= relation.is_temporary();
        behavior.reach.reads.sharded |= relation.key().is_some() || relation.fault.is_some();
        if changes_rows {
            behavior.reach.writes.reference |=
                behavior.reach.reads.reference || relation.distribution == Distribution::Reference;
            WriteCommand::ALL.iter().for_each(|&command| behavior.merge(relation.on_write(command)));
        }
        found.push(behavior);
    }
    found
}
