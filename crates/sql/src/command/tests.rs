//! Tests of how session commands are parsed.

use super::*;
use crate::lexer::OwnedStatement;

fn parse(sql: &str) -> Option<Command> {
    Command::parse(&OwnedStatement::new(sql).unwrap().statement())
}

fn set(name: &str, local: bool) -> Command {
    Command::Set { names: vec![name.into()], local }
}

#[test]
fn every_spelling_of_a_setting_has_its_name() {
    for (sql, want) in [
        ("SET SESSION TIME ZONE 'UTC'", set("timezone", false)),
        ("set local \"App\".Tenant to 1", set("app.tenant", true)),
        ("SET local.x = 1", set("local.x", false)),
        ("SET role.name = 1", set("role.name", false)),
        ("SET LOCAL SESSION AUTHORIZATION bob", set("session_authorization", true)),
        ("SET SESSION AUTHORIZATION bob", set("session_authorization", false)),
        ("SET SCHEMA 'wf'", set("search_path", false)),
        ("SET SESSION CHARACTERISTICS AS TRANSACTION READ ONLY", set("default_transaction_read_only", false)),
        ("SET TIME ZONE LOCAL", Command::Reset { name: Some("timezone".into()), local: false, tag: "SET" }),
        ("SET transaction_isolation = 'serializable'", Command::SetMode { isolation: Some("serializable".into()) }),
    ] {
        assert_eq!(parse(sql), Some(want), "{sql}");
    }
}

#[test]
fn transaction_statements_are_read_to_their_end() {
    for (sql, want) in [
        (
            "BEGIN WORK READ ONLY, ISOLATION LEVEL REPEATABLE READ NOT DEFERRABLE",
            Command::Begin { isolation: Some("repeatable".into()), tag: "BEGIN" },
        ),
        ("END TRANSACTION AND CHAIN", Command::Commit { chain: true }),
        ("ROLLBACK TO savepoint", Command::RollbackTo("savepoint".into())),
        ("COMMIT PREPARED 'x'", Command::TwoPhase),
        ("COMMIT now", Command::Malformed),
        ("BEGIN ISOLATION LEVEL", Command::Malformed),
    ] {
        assert_eq!(parse(sql), Some(want), "{sql}");
    }
    assert_eq!(parse("SELECT 1"), None);
}

#[test]
fn a_cursor_may_be_named_like_a_direction() {
    let fetch = |direction, cursor: &str| Some(Command::Fetch { cursor: cursor.into(), direction, returns_rows: true });
    assert_eq!(parse("FETCH next"), fetch(Direction::Count(1), "next"));
    assert_eq!(parse("FETCH BACKWARD ALL IN c"), fetch(Direction::Count(-i64::MAX), "c"));
    assert_eq!(parse("FETCH ABSOLUTE -2 c"), fetch(Direction::Absolute(-2), "c"));
}
