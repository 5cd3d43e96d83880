//! Shows spread sequences in the system catalogs with the increment that was asked for, and not that of one shard.
//!
//! Each relation that has an increment is replaced by a subquery with the same columns.

use super::DumpQuery;
use crate::Context;
use crate::bind::{self, Literals};
use crate::rewrite::replace_relation;
use crate::splice::Edits;
use shardwire_catalog::{Oid, Relation, RelationKind, TableColumn};
use shardwire_sql::lexer::Statement;
use shardwire_sql::parse;
use shardwire_sql::quote;

/// A relation, its column with the increment, and the word without which a statement is not looked at.
const RELATIONS: [(&str, &str, &str); 4] = [
    ("pg_sequence", "seqincrement", "pg_sequence"),
    ("pg_sequences", "increment_by", "pg_sequences"),
    ("sequences", "increment", "sequences"),
    ("columns", "identity_increment", "identity_increment"),
];

/// Stands in for the position in `pg_sequences`, which is NULL until a value has been drawn.
const LAST_VALUE: &str =
    "coalesce((SELECT spread.last_value FROM spread WHERE spread.oid = OID AND is_called), own.last_value)";

pub fn plan(statement: &Statement, context: &Context) -> Option<DumpQuery> {
    let has_name = |name: &str| (0..statement.tokens.len()).any(|at| statement.name(at).is_some_and(|it| it == name));
    let has_star = || (0..statement.tokens.len()).any(|at| statement.is_symbol(at, "*"));
    let is_wanted =
        |&(name, _, word): &(&str, &str, &str)| has_name(word) || name != word && has_name(name) && has_star();
    if !statement.is_any(0, "select with")
        || !context.catalog.has_spread_sequences()
        || !RELATIONS.iter().any(is_wanted)
    {
        return None;
    }
    let analysis = bind::analyze(statement, &parse::parse(statement).ok()?, context, Literals::ByValue).ok()?;
    if !analysis.scans.is_empty() || analysis.findings.changes_rows || analysis.refusal.is_some() {
        return None;
    }
    let spread: Vec<Oid> = context.catalog.relations().filter(|found| found.is_spread()).map(|it| it.oid).collect();
    let (mut edits, mut has_positions) = (Edits::default(), false);
    for (&at, note) in analysis.notes.tables.iter().filter(|(_, note)| note.relation.kind == RelationKind::System) {
        let relation = note.relation;
        let Some((_, increment, _)) = RELATIONS.iter().find(|known| known.0 == relation.name && is_wanted(known))
        else {
            continue;
        };
        let shows_position = relation.name == "pg_sequences" && (has_name("last_value") || has_star());
        has_positions |= shows_position;
        let (oid, shards) = (sequence_oid(relation), context.map.shard_count());
        let list = spread.iter().map(Oid::to_string).collect::<Vec<_>>().join(",");
        let column = |TableColumn { name, type_name, .. }: &TableColumn| match name.as_str() {
            // A sequence that was made directly on the shards has not been spread.
            _ if name == increment => format!(
                "CAST(CASE WHEN {name}::pg_catalog.int8 % {shards} <> 0 THEN {name}::pg_catalog.int8 \
                 WHEN {oid} = ANY ('{{{list}}}'::pg_catalog.oid[]) THEN {name}::pg_catalog.int8 / {shards} \
                 ELSE {name}::pg_catalog.int8 END AS {type_name}) AS {name}"
            ),
            "last_value" if shows_position => format!("{} AS last_value", LAST_VALUE.replace("OID", oid)),
            _ => quote::name(name),
        };
        let columns = relation.columns.iter().map(column).collect::<Vec<_>>().join(", ");
        let rows = format!("(SELECT {columns} FROM {} own)", relation.sql());
        replace_relation(&mut edits, statement, &analysis.notes, at, &rows);
    }
    let positions = if has_positions { spread } else { Vec::new() };
    (!edits.is_empty()).then(|| DumpQuery { sql: edits.apply(statement), positions })
}

/// SQL for the OID of the sequence that a row of the relation describes. It needs no right on the sequence's schema.
fn sequence_oid(relation: &Relation) -> &'static str {
    match relation.name.as_str() {
        "pg_sequence" => "seqrelid",
        "pg_sequences" => {
            "(SELECT c.oid FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace \
             WHERE relname = sequencename AND nspname = schemaname)"
        }
        "sequences" => {
            "(SELECT c.oid FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace \
             WHERE relname = sequence_name AND nspname = sequence_schema)"
        }
        _ => {
            "(SELECT objid FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace \
             JOIN pg_catalog.pg_depend ON refclassid = c.tableoid AND refobjid = c.oid AND classid = c.tableoid \
             WHERE relname = table_name AND nspname = table_schema AND refobjsubid = ordinal_position AND deptype = 'i')"
        }
    }
}
