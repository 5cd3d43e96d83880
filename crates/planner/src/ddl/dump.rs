//! The catalog queries of pg_dump that would show it the sharding: the router's schema, and spread sequences.
//!
//! Each is known by how it starts, and runs on the home shard with one relation replaced by a subquery.

use super::{resolve, splice};
use crate::Context;
use shardwire_catalog::Oid;
use shardwire_sql::lexer::Statement;
use shardwire_sql::parse::Span;
use shardwire_sql::utility::Select;

/// pg_dump leaves out a schema whose name starts with `pg_`, but fails if a table's schema is not listed at all.
const SCHEMAS: &str = "(SELECT tableoid, oid, nspowner, nspacl, \
    CASE nspname WHEN 'shardwire' THEN 'pg_shardwire' ELSE nspname END AS nspname FROM pg_catalog.pg_namespace)";

/// Stands in for `pg_get_sequence_data`.
const SEQUENCE_DATA: &str = "LATERAL (SELECT coalesce(spread.last_value, own.last_value) AS last_value, \
    coalesce(spread.is_called, own.is_called) AS is_called FROM pg_catalog.pg_get_sequence_data(seqrelid) own \
    LEFT JOIN spread ON spread.oid = seqrelid AND own.last_value IS NOT NULL) data";

#[derive(Debug)]
pub struct DumpQuery {
    /// It may read `spread (oid, last_value, is_called)`, which has the furthest position of each of `positions`.
    pub sql: String,
    pub positions: Vec<Oid>,
}

#[derive(Clone, Copy)]
enum Question {
    Schemas,
    Sequences,
    Position,
}

/// The tokens after `SELECT`.
const OPENINGS: [(&str, Question); 5] = [
    ("n . tableoid , n . oid , n . nspname , n . nspowner ,", Question::Schemas),
    ("format_type ( seqtypid ,", Question::Sequences),
    ("seqrelid , format_type ( seqtypid ,", Question::Sequences),
    ("last_value from", Question::Position),
    ("last_value , is_called from", Question::Position),
];

fn question(statement: &Statement) -> Option<Question> {
    let starts_with =
        |text: &str| text.split(' ').zip(1..).all(|(token, at)| statement.spelling(at).eq_ignore_ascii_case(token));
    OPENINGS.iter().find(|(opening, _)| starts_with(opening)).map(|&(_, question)| question)
}

pub fn is_known(statement: &Statement) -> bool {
    question(statement).is_some()
}

pub fn plan(statement: &Statement, select: &Select, context: &Context) -> Option<DumpQuery> {
    let (name, span) = select.table.as_ref()?;
    let relation = resolve(name, context)?;
    let replaced = |by, positions| DumpQuery { sql: splice(statement, &[(*span, by)]), positions };
    match question(statement)? {
        Question::Schemas if relation.name == "pg_namespace" => Some(replaced(SCHEMAS, Vec::new())),
        Question::Sequences if relation.name == "pg_sequence" => Some(sequences(statement, select, *span, context)),
        Question::Position if relation.is_spread() && span.end == statement.tokens.len() => {
            Some(replaced("spread", vec![relation.oid]))
        }
        _ => None,
    }
}

/// Shows each spread sequence with the increment that its user asked for.
fn sequences(statement: &Statement, select: &Select, name: Span, context: &Context) -> DumpQuery {
    let spread = context.catalog.relations().filter(|found| found.is_spread());
    let spread: Vec<Oid> = spread.map(|sequence| sequence.oid).collect();
    let list = spread.iter().map(Oid::to_string).collect::<Vec<_>>().join(",");
    let options = format!(
        "(SELECT seqrelid, seqtypid, seqstart, seqmax, seqmin, seqcache, seqcycle, \
         seqincrement / CASE WHEN seqrelid = ANY ('{{{list}}}') THEN {} ELSE 1 END AS seqincrement \
         FROM pg_catalog.pg_sequence) pg_sequence",
        context.map.shard_count()
    );
    match select.joined_call.as_ref().filter(|call| call.function.is_built_in("pg_get_sequence_data")) {
        Some(call) => {
            DumpQuery { sql: splice(statement, &[(name, &options), (call.span, SEQUENCE_DATA)]), positions: spread }
        }
        None => DumpQuery { sql: splice(statement, &[(name, &options)]), positions: Vec::new() },
    }
}
