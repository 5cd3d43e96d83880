//! Rewrites a statement that has no plan as it is written into another with the same answer.
//!
//! Each rewrite either knows that it is exact or gives `None`, and the statement then keeps its refusal.

mod merged_view;
mod shard_values;
mod system_columns;

use foldhash::HashSet;

use crate::bind::{self, Graph, Literals, Notes, Var, item_name};
use crate::splice::Edits;
use crate::{Context, Probes};
use shardwire_base::error::Result;
use shardwire_sql::lexer::{OwnedStatement, Statement};
use shardwire_sql::parse::{self, ExprKind, Item, Query};
use shardwire_sql::quote;

/// How many views and subqueries of one statement may be merged into the queries around them.
const MOST_MERGES: usize = 8;

/// A text with its names resolved: a statement, or the definition of a view.
#[derive(Clone, Copy)]
struct Resolved<'r> {
    statement: Statement<'r>,
    query: &'r Query,
    notes: &'r Notes<'r>,
    graph: &'r Graph,
    context: &'r Context<'r>,
}

pub fn of(statement: &Statement, context: &Context, probes: &mut Probes) -> Result<Option<OwnedStatement>> {
    let mut latest: Option<OwnedStatement> = None;
    for _ in 0..MOST_MERGES {
        let current = latest.as_ref().map_or(*statement, OwnedStatement::statement);
        let Ok(query) = parse::parse(&current) else { break };
        let analysis = bind::analyze(&current, &query, context, Literals::ByValue)?;
        let (notes, graph) = (&analysis.notes, &analysis.graph);
        let resolved = Resolved { statement: current, query: &query, notes, graph, context };
        let Some(sql) = merged_view::rewrite(resolved, probes)? else {
            return Ok(system_columns::rewrite(resolved).map(|sql| OwnedStatement::new(&sql)).transpose()?.or(latest));
        };
        probes.charge(sql.len())?;
        latest = Some(OwnedStatement::new(&sql)?);
    }
    Ok(latest)
}

impl Resolved<'_> {
    /// A column of an item of `FROM`, qualified, and its name. `None` if the two would not tell it from others.
    fn column(&self, var: Var) -> Option<(String, &str)> {
        let leaf = self.notes.leaves.values().find(|leaf| leaf.fields.vars().any(|own| own == var))?;
        let name = leaf.fields.list.iter().find(|field| field.var == var)?.name.as_deref()?;
        let namesakes = leaf.fields.list.iter().filter(|field| field.name.as_deref().is_none_or(|own| own == name));
        let sql = format!("{}.{}", quote::name(leaf.name.as_ref()?), quote::name(name));
        (namesakes.count() == 1).then_some((sql, name))
    }
}

/// Gives an item the name that Postgres would take from its text, which is about to change.
fn keep_name(item: &Item, edits: &mut Edits) {
    if let Some(name) = item_name(item).filter(|_| item.alias.is_none() && !is_star(item)) {
        edits.insert(item.expr.span.end, format!("AS {}", quote::name(name)));
    }
}

fn is_star(item: &Item) -> bool {
    matches!(item.expr.kind, ExprKind::Star(..) | ExprKind::Field(None))
}

/// The names of a query's columns. `None` unless all are known.
fn output_names<'n>(notes: &'n Notes, query: &Query) -> Option<HashSet<&'n str>> {
    let fields = &notes.queries.get(&query.span)?.fields;
    (!fields.is_open).then(|| fields.list.iter().filter_map(|field| field.name.as_deref()).collect())
}
