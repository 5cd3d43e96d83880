//! The workload from `pg_stat_statements`, whose texts are made valid SQL again.

use tokio_postgres::Client;
use tokio_postgres::error::SqlState;

use super::Sample;
use super::source::MARKER;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_sql::lexer::{Kind, OwnedStatement};

const SCHEMA: &str = "SELECT extnamespace::pg_catalog.regnamespace::pg_catalog.text FROM pg_catalog.pg_extension
    WHERE extname = 'pg_stat_statements'";
const HIDDEN: &str = "<insufficient privilege>";
/// What Postgres 18 leaves of a list of constants after its first.
const SQUASHED: &str = "/*, ... */";
/// The types that applications write before a string, as in `interval '1 day'`.
const LITERAL_TYPES: [&str; 9] =
    ["interval", "date", "time", "timestamp", "timestamptz", "uuid", "json", "jsonb", "numeric"];

pub async fn read(client: &Client) -> Result<Vec<Sample>> {
    let missing = || {
        Error::new(
            sqlstate::OBJECT_NOT_IN_PREREQUISITE_STATE,
            "pg_stat_statements is not installed in the source database",
        )
        .with_hint(
            "Add it to shared_preload_libraries and run CREATE EXTENSION pg_stat_statements, or give --log a file.",
        )
    };
    let schema: String =
        client.query_typed_opt(&format!("{SCHEMA}{MARKER}"), &[]).await?.ok_or_else(missing)?.try_get(0)?;
    // What an earlier run sent to count keys and to estimate rows is no part of the workload.
    let sql = format!(
        "SELECT query, calls, total_exec_time + total_plan_time FROM {schema}.pg_stat_statements
         WHERE toplevel AND query IS NOT NULL AND query NOT LIKE '%shardwire_advise%'
             AND dbid = (SELECT oid FROM pg_catalog.pg_database WHERE datname = pg_catalog.current_database()){MARKER}"
    );
    let rows = client.query_typed(&sql, &[]).await.map_err(|error| match error.code() {
        Some(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE) => missing(),
        _ => error.into(),
    })?;
    let sample = |row: &tokio_postgres::Row| match row.try_get(0)? {
        HIDDEN => {
            Err(Error::new(sqlstate::INSUFFICIENT_PRIVILEGE, "the source's role may not see other roles' statements")
                .with_hint("GRANT pg_read_all_stats to it."))
        }
        text => {
            let (calls, millis) = (row.try_get::<_, i64>(1)?.unsigned_abs(), row.try_get(2)?);
            Ok(Sample { sql: restore(text), parameters: Vec::new(), calls, millis })
        }
    };
    rows.iter().map(sample).collect()
}

/// Makes a recorded text valid SQL. Postgres puts a `$n` for each constant, even where its grammar allows none.
fn restore(text: &str) -> String {
    let Ok(owned) = OwnedStatement::new(text) else { return text.into() };
    let statement = owned.statement();
    let tokens = 0..statement.tokens.len();
    let mut highest = tokens.clone().filter_map(|at| statement.parameter(at)).max().unwrap_or(0);
    let (mut sql, mut copied) = (String::new(), 0);
    for at in tokens.filter(|&at| at > 1 && statement.kind(at) == Some(Kind::Parameter)) {
        let (span, parameter) = (statement.tokens[at].span(), statement.spelling(at));
        let is_field = statement.is_symbol(at - 1, "(") && statement.is_word(at - 2, "extract");
        let typed = LITERAL_TYPES.iter().find(|name| statement.is_word(at - 1, name));
        let (start, replacement) = match typed {
            Some(name) => (statement.tokens[at - 1].span().start, format!("{parameter}::{name}")),
            None if is_field => (span.start, "epoch".into()),
            None if text[span.end..].trim_start().starts_with(SQUASHED) => {
                highest = highest.saturating_add(1);
                (span.start, format!("{parameter}, ${highest}"))
            }
            None => continue,
        };
        sql.extend([&text[copied..start], &replacement]);
        copied = span.end;
    }
    sql + &text[copied..]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placeholders_that_the_grammar_rejects_are_rewritten() {
        assert_eq!(
            restore("SELECT extract($1 FROM at) FROM t WHERE at > now() - INTERVAL $2 AND k IN ($3 /*, ... */)"),
            "SELECT extract(epoch FROM at) FROM t WHERE at > now() - $2::interval AND k IN ($3, $4 /*, ... */)"
        );
    }
}
