use super::*;
use crate::lexer::OwnedStatement;
use crate::parse::Span;

fn read(sql: &str) -> Result<Utility, Unreadable> {
    parse(&OwnedStatement::new(sql).unwrap().statement())
}

fn dotted(names: &[Name]) -> String {
    let dotted = |name: &Name| name.schema.iter().chain([&name.name]).cloned().collect::<Vec<_>>().join(".");
    names.iter().map(dotted).collect::<Vec<_>>().join(" ")
}

fn text(sql: &str, span: Span) -> String {
    OwnedStatement::new(sql).unwrap().statement().slice(span.range()).into()
}

#[test]
fn names_are_folded_cut_and_unescaped_as_in_postgres() {
    let sql = format!(r#"DROP TABLE Aé, "B""b", db.S.U&"!0063" UESCAPE '!', /* , */ {}é"#, "x".repeat(62));
    assert_eq!(dotted(&read(&sql).unwrap().relations), format!("aé B\"b s.c {}", "x".repeat(62)));
}

#[test]
fn the_relations_that_a_statement_acts_on_are_found() {
    for (sql, expected) in [
        ("LOCK index, ONLY (view) IN SHARE MODE", "index view"),
        ("VACUUM (VERBOSE) a (x), s.b", "a s.b"),
        ("CLUSTER i ON t", "t"),
        ("ALTER TABLE IF EXISTS ONLY t ADD FOREIGN KEY (a) REFERENCES u", "t"),
        ("CREATE CONSTRAINT TRIGGER g AFTER UPDATE OF a ON t FROM u FOR EACH ROW EXECUTE FUNCTION f()", "t"),
        ("CREATE RULE r AS ON INSERT TO t DO INSTEAD INSERT INTO u VALUES (1)", "t"),
        ("CREATE VIEW v AS WITH c AS (TABLE a) SELECT (SELECT 1 FROM b) FROM (c JOIN d ON true), s.c", "a b d s.c"),
        ("COMMENT ON COLUMN s.t.c IS ''", "s.t"),
        ("COMMENT ON CONSTRAINT c ON t IS NULL", "t"),
        ("DROP POLICY p ON t", "t"),
        ("GRANT SELECT (a) ON role, parameter TO r", "role parameter"),
        ("CREATE TABLE t (LIKE u)", ""),
    ] {
        assert_eq!(dotted(&read(sql).unwrap().relations), expected, "{sql}");
    }
    assert_eq!(dotted(&read("DROP FUNCTION pg_temp.f(s.t), g").unwrap().objects), "pg_temp.f g");
}

#[test]
fn what_a_server_shares_is_told_from_what_a_database_holds() {
    for (sql, expected) in [
        ("GRANT a TO b", Level::Server),
        ("GRANT SET ON PARAMETER work_mem TO b", Level::Server),
        ("ALTER USER u NOLOGIN", Level::Server),
        ("ALTER USER MAPPING FOR a SERVER s OPTIONS (SET a 'b')", Level::InDatabase),
        ("GRANT ALL ON database TO b", Level::InDatabase),
        ("GRANT ALL ON DATABASE a, b TO c", Level::Databases(vec![4, 6])),
        ("ALTER ROLE r IN DATABASE d RESET ALL", Level::Databases(vec![5])),
        ("COMMENT ON LARGE OBJECT 1 IS ''", Level::LargeObject),
    ] {
        assert_eq!(read(sql).map(|utility| utility.level), Ok(expected), "{sql}");
    }
}

#[test]
fn into_is_found_only_where_postgres_takes_it() {
    let sql = "WITH c AS (SELECT 1) (SELECT 1 AS into INTO LOCAL TEMP TABLE t FROM c) UNION SELECT 2";
    let Kind::SelectInto(into) = read(sql).unwrap().kind else { panic!("no INTO") };
    assert_eq!([into.clause, into.persistence].map(|span| text(sql, span)), ["INTO LOCAL TEMP TABLE t", "LOCAL TEMP"]);
    assert!(matches!(read("SELECT * FROM (SELECT 1 INTO t) s").unwrap().kind, Kind::Select(_)));
}

#[test]
fn a_conversion_gives_its_casts_only_if_it_has_nothing_else() {
    let casts = |using: &str| {
        let kind = read(&format!("ALTER TABLE t ALTER k TYPE text USING {using}")).unwrap().kind;
        let Kind::AlterTable(mut actions) = kind else { panic!("{kind:?}") };
        let Some(TableAction::SetType { casts, .. }) = actions.pop() else { panic!("{using}") };
        casts
    };
    assert_eq!(
        casts("CAST((K) AS character varying(7))::varchar"),
        Some([None, Some(7)].map(CastType::Varchar).into())
    );
    assert_eq!([casts("other::text"), casts("(k || '')::text"), casts("text(k)")], [None, None, None]);
}

#[test]
fn copy_gives_its_subject_and_the_place_of_its_data() {
    let sql = r#"COPY BINARY db.S."T" (a, "B") FROM PROGRAM 'cat' WHERE a > s.f(g(1))"#;
    let Kind::Copy(copy) = read(sql).unwrap().kind else { panic!("no COPY") };
    let name = Name { schema: Some("s".into()), name: "T".into() };
    assert_eq!(copy.subject, CopySubject::Table { name, columns: Some(vec!["a".into(), "B".into()]) });
    assert_eq!((copy.direction, copy.is_on_server, &*text(sql, copy.head)), (CopyDirection::In, true, "COPY BINARY"));
    assert_eq!(dotted(&copy.filter.unwrap()), "s.f g");
    let Kind::Copy(copy) = read("COPY (SELECT (1)) TO STDOUT").unwrap().kind else { panic!("no COPY") };
    assert_eq!((copy.subject, copy.is_on_server), (CopySubject::Query(Span::new(2, 6)), false));
}

#[test]
fn a_change_is_taken_if_its_unread_part_cannot_matter() {
    for sql in [
        "ALTER TABLE t ALTER k TYPE int, ADD COLUMN a text COMPRESSION lz4",
        "CREATE TABLE t (exclude int, b int GENERATED ALWAYS AS (1) STORED)",
        "ALTER INDEX i OWNER TO r",
        "ALTER DATABASE d SET TIME ZONE 'UTC'",
        "CREATE EXTENSION e CASCADE SCHEMA s",
        "ALTER DEFAULT PRIVILEGES IN SCHEMA s FOR ROLE r GRANT ALL ON TABLES TO PUBLIC",
    ] {
        assert!(read(sql).is_ok_and(|utility| !utility.unproved_names.is_empty()), "{sql}");
    }
}

#[test]
fn any_other_statement_is_read_whole_or_not_at_all() {
    for sql in [
        "COPY t FROM STDIN CSV TURBO",
        "COPY t (",
        "COPY t",
        "COPY (COPY t TO STDOUT) TO STDOUT",
        "TRUNCATE a TRUNCATE b",
        "TRUNCATE t \\",
        "ALTER TABLE t ADD COLUMN a text COMPRESSION lz4, ALTER k TYPE int USING k + 1",
        "ALTER TABLE t ALTER k TYPE int USING k $ 1",
        "CREATE TABLE t (exclude) AS TABLE u",
        "CREATE UNLOGGED MATERIALIZED VIEW v AS TABLE u",
        "ALTER USER mapping NOLOGIN",
    ] {
        assert!(matches!(read(sql), Err(Unreadable::Syntax(_))), "{sql}");
    }
}

#[test]
fn no_nesting_or_chain_overflows_the_stack() {
    let view = |before: &str, after: &str, count| {
        read(&format!("CREATE VIEW v AS SELECT {} 1 {}", before.repeat(count), after.repeat(count)))
            .map(|view| view.unproved_names.is_empty())
    };
    for (before, after) in [("NOT ", ""), ("- ", ""), ("CASE ", " WHEN 1 THEN 1 END"), ("(", ")")] {
        assert_eq!([view(before, after, 1000), view(before, after, 1001)], [Ok(true), Err(Unreadable::TooDeep)]);
    }
    for after in [" OR a", "::int", " UNION SELECT 1, 2"] {
        assert_eq!(view("", after, 20_000), Ok(true), "{after}");
    }
    for before in ["a BETWEEN ", "a = NOT ", "1 FROM t JOIN "] {
        assert_ne!(view(before, "", 20_000), Err(Unreadable::TooDeep), "{before}");
    }
}
