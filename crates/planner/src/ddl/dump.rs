//! The catalog queries of pg_dump that would show it the sharding: the router's schema, and spread sequences.
//!
//! Each is known by how it starts, and runs on the home shard with one relation replaced by a subquery.

use super::{resolve, splice};
use crate::Context;
use shardwire_catalog::Oid;
use shardwire_catalog::phrases::Phrases;
use shardwire_sql::lexer::Statement;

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

pub fn plan(statement: &Statement, context: &Context) -> Option<DumpQuery> {
    let starts_with =
        |text: &str| text.split(' ').zip(1..).all(|(token, at)| statement.spelling(at).eq_ignore_ascii_case(token));
    let relation = || {
        let from = statement.find_outer(0..usize::MAX, |at| statement.is_word(at, "from")) + 1;
        statement.qualified_name(from).and_then(|(name, next)| Some((resolve(&name, context)?, from..next)))
    };
    if starts_with("n . tableoid , n . oid , n . nspname , n . nspowner ,") {
        let (_, name) = relation().filter(|(found, _)| found.name == "pg_namespace")?;
        Some(DumpQuery { sql: splice(statement, &[(name, SCHEMAS)]), positions: Vec::new() })
    } else if starts_with("format_type ( seqtypid ,") || starts_with("seqrelid , format_type ( seqtypid ,") {
        let (_, name) = relation().filter(|(found, _)| found.name == "pg_sequence")?;
        Some(sequences(statement, name, context))
    } else if starts_with("last_value from") || starts_with("last_value , is_called from") {
        let (sequence, name) = relation().filter(|(found, _)| found.is_spread())?;
        let is_whole = name.end == statement.tokens.len();
        is_whole.then(|| DumpQuery { sql: splice(statement, &[(name, "spread")]), positions: vec![sequence.oid] })
    } else {
        None
    }
}

/// Shows each spread sequence with the increment that its user asked for.
fn sequences(statement: &Statement, name: std::ops::Range<usize>, context: &Context) -> DumpQuery {
    let spread = context.catalog.relations().filter(|found| found.is_spread());
    let spread: Vec<Oid> = spread.map(|sequence| sequence.oid).collect();
    let list = spread.iter().map(Oid::to_string).collect::<Vec<_>>().join(",");
    let options = format!(
        "(SELECT seqrelid, seqtypid, seqstart, seqmax, seqmin, seqcache, seqcycle, \
         seqincrement / CASE WHEN seqrelid = ANY ('{{{list}}}') THEN {} ELSE 1 END AS seqincrement \
         FROM pg_catalog.pg_sequence) pg_sequence",
        context.map.shard_count()
    );
    let call = name.end + 1;
    match statement.after(call, "pg_get_sequence_data").and_then(|at| statement.inside(at)) {
        Some(arguments) => DumpQuery {
            sql: splice(statement, &[(name, &options), (call..arguments.end + 1, SEQUENCE_DATA)]),
            positions: spread,
        },
        None => DumpQuery { sql: splice(statement, &[(name, &options)]), positions: Vec::new() },
    }
}
