//! Tests of the parser's precedence, its coverage of Postgres's syntax, and its limits on size and depth.

use super::*;
use crate::lexer::OwnedStatement;

fn read(sql: &str) -> Result<Query, Unreadable> {
    parse(&OwnedStatement::new(sql).unwrap().statement())
}

/// The expression with parentheses around every part that has operands.
fn bracketed(sql: &str) -> String {
    fn print(statement: &Statement, expr: &Expr) -> String {
        let parts: Vec<String> = expr.children().map(|child| print(statement, child)).collect();
        if parts.is_empty() { statement.slice(expr.span.range()).into() } else { format!("({})", parts.join(" ")) }
    }
    let owned = OwnedStatement::new(&format!("SELECT {sql}")).unwrap();
    let Body::Select(select) = parse(&owned.statement()).unwrap().body else { panic!("not a select") };
    print(&owned.statement(), &select.items[0].expr)
}

#[test]
fn operators_bind_as_in_postgres() {
    for (sql, expected) in [
        ("a = 1 OR b = 2 AND c = 3", "((a 1) ((b 2) (c 3)))"),
        ("NOT a = 1 AND b", "(((a 1)) b)"),
        ("a = 'x' IS NOT TRUE", "((a 'x'))"),
        ("a = 'x' ISNULL", "((a 'x'))"),
        ("a IS DISTINCT FROM b AND c = 1", "((a b) (c 1))"),
        ("a = 'x' || 'y'", "(a ('x' 'y'))"),
        ("a = b IN (1, 2)", "(a (b 1 2))"),
        ("a BETWEEN SYMMETRIC 1 AND 2 AND b = 1", "((a (1) 2) (b 1))"),
        ("a LIKE b || c AND d", "((a (b c)) d)"),
        ("a = 'x' COLLATE \"C\"", "(a ('x'))"),
        ("-1::text", "((1))"),
        ("a <-> b + 1", "(a (b 1))"),
    ] {
        assert_eq!(bracketed(sql), expected, "{sql}");
    }
}

#[test]
fn reads_postgres_syntax_that_other_parsers_lack() {
    for sql in [
        "SELECT created_at end FROM t top WHERE a NOTNULL FOR NO KEY UPDATE OF top SKIP LOCKED FOR KEY SHARE",
        "TABLE ONLY t ORDER BY a USING >, b DESC NULLS LAST FETCH FIRST 2 ROWS WITH TIES",
        "SELECT FROM t GROUP BY DISTINCT ROLLUP (a, (b, c)), GROUPING SETS ((), CUBE (d))",
        "SELECT sum(a) OVER (w ORDER BY b RANGE '1 day' PRECEDING EXCLUDE TIES) FROM t WINDOW w AS (PARTITION BY c)",
        "SELECT f(VARIADIC a), g(x => 1, y := 2), to_json(t.*), (t).a, a[1:][:2], (f(a)).* FROM t",
        "SELECT a::double precision[], b::timestamp(3) with time zone, c::s.map, d::character varying(3), e::interval",
        "SELECT interval '1' day, timestamp with time zone '2026-01-01', date '2026-01-01', time, left(a, 1) FROM t",
        "SELECT extract(epoch FROM a), trim(BOTH 'x' FROM a), substring(a FOR 1 FROM 2), position('a' IN b || c)",
        "SELECT a OPERATOR(pg_catalog.~) b, a NOT LIKE ALL (b), a LIKE b ESCAPE '!', a AT TIME ZONE b, @ a, ARRAY[[1]]",
        "SELECT xmlelement(NAME foo, xmlattributes(a AS b), c), current_timestamp(0), count(*) FILTER (WHERE a)",
        "SELECT * FROM ROWS FROM (f(1), g() AS (a int)) WITH ORDINALITY r, json_to_record(j) AS (a int, b text[])",
        "SELECT * FROM a JOIN b JOIN c USING (x) AS j ON true NATURAL LEFT JOIN ((SELECT 1) d CROSS JOIN e) AS f (g)",
        "((SELECT 1) UNION ALL (VALUES (2)) LIMIT ((SELECT 1) + 1))",
        "WITH RECURSIVE r (n) AS NOT MATERIALIZED (SELECT 1) CYCLE n SET seen USING path SELECT * FROM r",
        "INSERT INTO t AS x (a, b[1]) OVERRIDING SYSTEM VALUE VALUES (DEFAULT, 1) ON CONFLICT (lower(a)) WHERE b \
         DO UPDATE SET (a, b) = (SELECT 1, 2) WHERE x.a RETURNING *",
        "MERGE INTO t USING s ON t.a = s.a WHEN MATCHED AND b THEN DELETE WHEN NOT MATCHED THEN INSERT DEFAULT VALUES",
    ] {
        assert_eq!(read(sql).err(), None, "{sql}");
    }
}

#[test]
fn never_stops_before_the_end() {
    for sql in ["SELECT a FROM t END WHERE b", "SELECT 1 2", "SELECT (1", "SELECT a INTO t", "", "SELECT a[1"] {
        assert!(matches!(read(sql), Err(Unreadable::Syntax(_))), "{sql}");
    }
}

#[test]
fn long_chains_stay_flat() {
    for term in [" OR a = 1", " AND a", " || a", " UNION SELECT 1", ", 1"] {
        assert!(read(&format!("SELECT a{}", term.repeat(10_000))).is_ok(), "{term}");
    }
}

#[test]
fn chains_that_postgres_cannot_plan_are_an_error() {
    for chain in [" UNION SELECT 1".repeat(MOST_SET_OPERATORS + 1), " OR a".repeat(MOST_CONNECTIVES + 1)] {
        assert_eq!(read(&format!("SELECT a{chain}")).err(), Some(Unreadable::TooDeep));
    }
}

#[test]
fn deep_nesting_is_an_error_and_not_an_overflow() {
    for (open, close) in [
        ("(", ")"),
        ("(SELECT ", ")"),
        ("f(", ")"),
        ("CASE WHEN a THEN ", " END"),
        ("NOT ", ""),
        ("- ", ""),
        ("", "::int"),
        ("", " IN (SELECT 1)"),
        ("ARRAY[", "]"),
        ("* FROM (SELECT ", ") t"),
    ] {
        let sql = format!("SELECT {}a{}", open.repeat(20_000), close.repeat(20_000));
        assert_eq!(read(&sql).err(), Some(Unreadable::TooDeep), "{open}{close}");
    }
    assert_eq!(read(&format!("SELECT 1 FROM a{}", " CROSS JOIN a".repeat(20_000))).err(), Some(Unreadable::TooDeep));
}
