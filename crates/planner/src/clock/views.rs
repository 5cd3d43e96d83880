//! Writes out the views that read the clock, since a shard would otherwise read its own.

use foldhash::HashSet;

use super::is_read_by;
use crate::Context;
use crate::bind::{self, Literals};
use crate::rewrite::replace_relation;
use crate::splice::Edits;
use shardwire_base::error::{Error, Result};
use shardwire_catalog::{Catalog, Relation, RelationKind, Volatility};
use shardwire_sql::lexer::{OwnedStatement, Statement};
use shardwire_sql::parse::{self, Body, Query};
use shardwire_sql::quote;

/// Bounds the text that views within views may grow to.
const LONGEST_EXPANSION: usize = 4 << 20;

/// Whether the client may read view `v`, and whether its definition gives the client the same rows.
const RIGHTS: &str = "pg_catalog.has_table_privilege(v.oid, 'SELECT') AND (is_invoker \
    OR pg_catalog.pg_get_userbyid(v.relowner) = CURRENT_USER OR NOT is_secured AND NOT EXISTS (\
        SELECT FROM pg_catalog.pg_rewrite r \
        JOIN pg_catalog.pg_depend d ON d.classid = r.tableoid AND d.objid = r.oid AND d.refclassid = v.tableoid \
        JOIN pg_catalog.pg_class t ON t.oid = d.refobjid \
        WHERE r.ev_class = v.oid AND t.relkind <> 'S' AND NOT (pg_catalog.has_table_privilege(t.oid, 'SELECT') \
            AND pg_catalog.has_schema_privilege(t.relnamespace, 'USAGE'))))";

/// A statement with views replaced by their definitions.
pub struct Expansion {
    pub sql: String,
    /// A query for the name of a view whose definition does not give this client the view's own rows. It must find none.
    pub obstacle: String,
}

/// Whether the relation is a view that reads the clock, itself or through other views.
pub fn view_reads_clock(relation: &Relation, catalog: &Catalog) -> bool {
    let (mut pending, mut seen) = (vec![relation], HashSet::default());
    while let Some(view) = pending.pop() {
        let RelationKind::View { definition, .. } = &view.kind else { continue };
        if view.on_read.volatility == Volatility::Immutable || !seen.insert(view.oid) {
            continue;
        }
        let Ok(owned) = OwnedStatement::new(definition) else { continue };
        let text = owned.statement();
        if is_read_by(&text) {
            return true;
        }
        let named = |at: usize| catalog.relation(Some(&text.name(at.checked_sub(1)?)?), &text.name(at + 1)?, &[]);
        pending.extend((0..text.tokens.len()).filter(|&at| text.is_symbol(at, ".")).filter_map(named));
    }
    false
}

/// `None` if the statement reads no such view.
pub fn expand_views(statement: &Statement, context: &Context) -> Result<Option<Expansion>> {
    expand_chosen_views(statement, context, &|view| view_reads_clock(view, context.catalog))
}

/// Writes out the views for which `is_chosen` holds, also inside each other.
pub fn expand_chosen_views(
    statement: &Statement,
    context: &Context,
    is_chosen: &dyn Fn(&Relation) -> bool,
) -> Result<Option<Expansion>> {
    let (mut expanded, mut views) = (None::<OwnedStatement>, Vec::new());
    while let Some(sql) =
        expand_once(&expanded.as_ref().map_or(*statement, |it| it.statement()), context, is_chosen, &mut views)?
    {
        if sql.len() > statement.text.len() + LONGEST_EXPANSION {
            return Err(bind::too_complex());
        }
        expanded = Some(OwnedStatement::new(&sql)?);
    }
    let obstacle = format!(
        "SELECT name FROM (VALUES {}) given (name, is_invoker, is_secured) \
         JOIN pg_catalog.pg_class v ON v.oid = name::pg_catalog.regclass WHERE NOT ({RIGHTS})",
        views.join(", ")
    );
    Ok(expanded.map(|owned| Expansion { sql: owned.statement().sql().to_owned(), obstacle }))
}

fn expand_once(
    statement: &Statement,
    context: &Context,
    is_chosen: &dyn Fn(&Relation) -> bool,
    views: &mut Vec<String>,
) -> Result<Option<String>> {
    let Ok(query) = parse::parse(statement) else {
        let hint = "Write the view's query in the statement itself.";
        let refusal = || {
            Error::refused(
                "a view that reads the clock or calls a routine cannot be written out in this statement",
                hint,
            )
        };
        return if views.is_empty() { Ok(None) } else { Err(refusal()) };
    };
    let (analysis, mut edits) = (bind::analyze(statement, &query, context, Literals::ByValue)?, Edits::default());
    for (&at, note) in analysis.notes.tables.iter().filter(|(_, note)| is_chosen(note.relation)) {
        let view = note.relation;
        let RelationKind::View { definition, security_invoker, security_barrier } = &view.kind else { continue };
        match change_of_target(&query, at) {
            Some(parse::Action::Insert { .. }) => continue,
            Some(_) if !view_reads_clock(view, context.catalog) => continue,
            Some(_) => return Err(cannot_change(view)),
            None => {}
        }
        // Postgres passes no condition down through an `OFFSET`.
        let rows = match security_barrier {
            true => format!("(SELECT * FROM ({definition}) AS part OFFSET 0)"),
            false => format!("({definition})"),
        };
        replace_relation(&mut edits, statement, &analysis.notes, at, &rows);
        views.push(format!("({}, {security_invoker}, {})", quote::literal(&view.sql()), note.has_row_security));
    }
    Ok((!edits.is_empty()).then(|| edits.apply(statement)))
}

/// What the statement does to the table at this token, if it writes it.
fn change_of_target(query: &Query, at: usize) -> Option<&parse::Action> {
    let ctes = query.with.iter().flat_map(|with| &with.ctes).map(|cte| &cte.query);
    ctes.chain([query]).find_map(|query| match &query.body {
        Body::Change(change) if change.target.name_span.start == at => Some(&change.action),
        _ => None,
    })
}

fn cannot_change(view: &Relation) -> Error {
    Error::refused(
        format!("a write through {view}, which reads the clock, would see another now() on each shard"),
        "Write to its table, with the view's condition in WHERE.",
    )
}

/// The refusal for the view that [`Expansion::obstacle`] found.
pub fn cannot_expand(view: &str) -> Error {
    Error::refused(
        format!("view {view} reads the clock, and this role cannot read its tables to give all shards one now()"),
        "Grant the role SELECT on the view's tables, or confine the transaction to one shard key.",
    )
}
