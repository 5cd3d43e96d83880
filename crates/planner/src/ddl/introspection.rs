//! Keeps the router's triggers and stand-ins, and its changes to functions and policies, out of what psql, pg_dump and
//! ORMs read from the catalog.

use super::{DumpQuery, splice};
use crate::Context;
use shardwire_catalog::{CodeBody, SYSTEM_SCHEMA, TableColumn};
use shardwire_sql::lexer::{Kind, Statement};
use shardwire_sql::parse::Span;
use shardwire_sql::quote;

const OWN_NAMES: &str = "'^(~?shardwire_[0-9a-f]{16}|outbox_is_drained$|deliver_notification$|firing_is_taken$)'";

const CONSTRAINT_VIEWS: &str =
    "table_constraints key_column_usage referential_constraints constraint_column_usage constraint_table_usage";

/// The words that can follow a table in `FROM` without being its alias.
const NOT_AN_ALIAS: &str = "where join inner left right full cross natural on using group having order limit offset \
    fetch union intersect except window for";

/// The query with each list of triggers or functions replaced by one of the user's own, if it reads any.
pub fn as_users_wrote(statement: &Statement, context: &Context) -> Option<DumpQuery> {
    if !statement.is_any(0, "select with") {
        return None;
    }
    let tokens = 1..statement.tokens.len();
    let mut edits: Vec<_> = tokens.clone().filter_map(|at| own_bodies(statement, at, context)).collect();
    if !edits.is_empty() && !context.catalog.has_adapted_bodies() {
        edits.clear();
    }
    let constraints: Vec<_> = tokens.clone().filter_map(|at| declared_constraints(statement, at)).collect();
    if !constraints.is_empty() && context.catalog.has_stand_ins() {
        edits.extend(constraints);
    }
    let policies: Vec<_> = tokens.clone().filter_map(|at| own_policies(statement, at)).collect();
    if !policies.is_empty() && context.catalog.has_adapted_policies() {
        edits.extend(policies);
    }
    edits.extend(tokens.filter(|_| context.catalog.has_key_triggers()).filter_map(|at| own_triggers(statement, at)));
    edits.extend((1..statement.tokens.len()).filter_map(|at| own_tables(statement, at)));
    let is_plain = || {
        let behavior = context.catalog.summary(&CodeBody::of_tokens(statement, 0..statement.tokens.len())).behavior;
        !behavior.reach.reads.sharded && behavior.reach.writes.is_empty() && behavior.effects.is_empty()
    };
    (!edits.is_empty() && is_plain()).then(|| {
        let edits: Vec<_> = edits.iter().map(|(span, text)| (*span, text.as_str())).collect();
        DumpQuery { sql: splice(statement, &edits), positions: Vec::new() }
    })
}

/// The tokens that end with the one at `at`, with their schema if it is this one.
fn with_schema(statement: &Statement, at: usize, schema: &str) -> Option<Span> {
    match statement.is_symbol(at.wrapping_sub(1), ".") {
        true => statement.is_word(at.wrapping_sub(2), schema).then(|| Span::new(at - 2, at + 1)),
        false => (schema == SYSTEM_SCHEMA).then(|| Span::new(at, at + 1)),
    }
}

pub fn mentions(statement: &Statement, word: &str) -> bool {
    (0..statement.tokens.len()).any(|at| statement.is_word(at, word))
}

/// The start of a select list, with the system columns that the statement may use. A subquery has none by itself.
pub fn system_columns(statement: &Statement) -> String {
    ["tableoid", "xmin"].into_iter().filter(|column| mentions(statement, column)).map(|it| format!("{it}, ")).collect()
}

/// Test tools empty or drop every table that these views list.
fn own_tables(statement: &Statement, at: usize) -> Option<(Span, String)> {
    let views = [(SYSTEM_SCHEMA, "pg_tables", "schemaname"), ("information_schema", "tables", "table_schema")];
    let (schema, view, column) = views.into_iter().find(|view| statement.is_word(at, view.1))?;
    let rows = format!("* FROM {schema}.{view} WHERE {column} <> 'shardwire'");
    subquery(statement, with_schema(statement, at, schema)?, &rows)
}

fn own_triggers(statement: &Statement, at: usize) -> Option<(Span, String)> {
    if statement.is_word(at, "pg_trigger") {
        // A foreign key across shards has a stand-in, or else its own triggers are disabled.
        let own = format!(
            "tgname ~ {OWN_NAMES} OR tgisinternal AND tgenabled = 'D' OR tgfoid = 'shardwire.foreign_key'::pg_catalog.regproc"
        );
        let rows = format!("{}* FROM pg_catalog.pg_trigger WHERE NOT ({own})", system_columns(statement));
        subquery(statement, with_schema(statement, at, SYSTEM_SCHEMA)?, &rows)
    } else if statement.is_word(at, "triggers") {
        let rows = format!(
            "* FROM information_schema.triggers WHERE trigger_name !~ {OWN_NAMES} \
             AND action_statement NOT LIKE 'EXECUTE FUNCTION shardwire.%'"
        );
        subquery(statement, with_schema(statement, at, "information_schema")?, &rows)
    } else {
        None
    }
}

/// Shows foreign keys in place of their stand-ins, through the functions that `7_stand_ins.sql` makes.
fn declared_constraints(statement: &Statement, at: usize) -> Option<(Span, String)> {
    if statement.is_word(at, "pg_get_constraintdef") && statement.is_symbol(at + 1, "(") {
        Some((with_schema(statement, at, SYSTEM_SCHEMA)?, "shardwire.pg_get_constraintdef".into()))
    } else if statement.is_word(at, "pg_constraint") {
        let rows = match system_columns(statement).as_str() {
            "" => "* FROM shardwire.pg_constraint()".into(),
            system => format!(
                "{system}c.* FROM shardwire.pg_constraint() c, pg_catalog.pg_constraint stored WHERE stored.oid = c.oid"
            ),
        };
        subquery(statement, with_schema(statement, at, SYSTEM_SCHEMA)?, &rows)
    } else if statement.is_any(at, CONSTRAINT_VIEWS) {
        let rows = format!("* FROM shardwire.{}()", statement.spelling(at));
        subquery(statement, with_schema(statement, at, "information_schema")?, &rows)
    } else {
        None
    }
}

fn own_bodies(statement: &Statement, at: usize, context: &Context) -> Option<(Span, String)> {
    let (schema, body) = if statement.is_word(at, "pg_get_functiondef") && statement.is_symbol(at + 1, "(") {
        return Some((with_schema(statement, at, SYSTEM_SCHEMA)?, "shardwire.pg_get_functiondef".into()));
    } else if statement.is_word(at, "pg_proc") {
        (SYSTEM_SCHEMA, "prosrc")
    } else if statement.is_word(at, "routines") {
        ("information_schema", "routine_definition")
    } else {
        return None;
    };
    let is_star = |at: usize| statement.is_symbol(at, "*") && !statement.is_symbol(at.wrapping_sub(1), "(");
    if !mentions(statement, body) && !(0..statement.tokens.len()).any(is_star) {
        return None;
    }
    let table = context.catalog.relation(Some(schema), &statement.name(at)?, &[])?;
    let column = |column: &TableColumn| match column.name == body {
        true => format!("shardwire.as_written({body})::{} AS {body}", column.type_name),
        false => quote::name(&column.name),
    };
    let columns: Vec<_> = table.columns.iter().map(column).collect();
    let system = if schema == SYSTEM_SCHEMA { system_columns(statement) } else { String::new() };
    let rows = format!("{system}{} FROM {}", columns.join(", "), table.sql());
    subquery(statement, with_schema(statement, at, schema)?, &rows)
}

fn own_policies(statement: &Statement, at: usize) -> Option<(Span, String)> {
    if statement.is_word(at, "pg_get_expr") && statement.is_symbol(at + 1, "(") && mentions(statement, "pg_policy") {
        return Some((with_schema(statement, at, SYSTEM_SCHEMA)?, "shardwire.pg_get_expr".into()));
    }
    let rows = "schemaname, tablename, policyname, permissive, roles, cmd, shardwire.policy_as_written(qual) AS qual, \
        shardwire.policy_as_written(with_check) AS with_check FROM pg_catalog.pg_policies";
    subquery(
        statement,
        with_schema(statement, at, SYSTEM_SCHEMA).filter(|_| statement.is_word(at, "pg_policies"))?,
        rows,
    )
}

/// Puts `SELECT rows` in place of a name, if that is a table in `FROM`.
pub fn subquery(statement: &Statement, name: Span, rows: &str) -> Option<(Span, String)> {
    if statement.is_symbol(name.end, ".") {
        // A subquery's columns cannot be qualified by a schema.
        return (name.end - name.start > 1).then(|| (name, statement.spelling(name.end - 1).into()));
    }
    let before = name.start.checked_sub(1)?;
    let is_table =
        statement.is_any(before, "from join") || statement.is_symbol(before, ",") || statement.is_symbol(before, "(");
    let has_alias = matches!(statement.kind(name.end), Some(Kind::Word | Kind::QuotedName))
        && !statement.is_any(name.end, NOT_AN_ALIAS);
    let alias = if has_alias { "" } else { statement.spelling(name.end - 1) };
    is_table.then(|| (name, format!("(SELECT {rows}) {alias}")))
}
