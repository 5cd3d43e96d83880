use super::Setup;
use crate::support::{Sql, frame};

/// Deep enough to overflow the stack of anything that recurses.
const ABSURD: usize = 110_000;

fn nested(open: &str, core: &str, close: &str) -> String {
    [open.repeat(ABSURD), core.into(), close.repeat(ABSURD)].concat()
}

fn list(count: usize, separator: &str, item: impl Fn(usize) -> String) -> String {
    (0..count).map(item).collect::<Vec<_>>().join(separator)
}

/// Postgres itself takes none of these, so each must end in an error.
async fn assert_errors(statements: &[String]) {
    let setup = Setup::new(|config| config).await;
    let mut wire = setup.router.wire().await;
    for sql in statements {
        let extended = [frame::parse("", sql, &[]), frame::bind("", "", &[]), frame::execute("", 0), frame::sync()];
        for replies in [wire.query(sql).await, wire.exchange(&extended).await] {
            let code = frame::error_code(&replies).unwrap_or_default();
            assert!(["54001", "54000", "42601", "0A000"].contains(&&*code), "{sql:.60} got {replies:?}");
            assert!(frame::tags(&replies).ends_with('Z'), "{sql:.60} got {replies:?}");
        }
        setup.assert_unharmed(&format!("{sql:.60}")).await;
    }
}

#[tokio::test]
async fn absurd_nesting_is_an_error() {
    assert_errors(&[
        format!("SELECT {} FROM notes", nested("(", "id", ")")),
        format!("SELECT {} FROM notes", nested("CASE WHEN true THEN ", "id", " END")),
        format!("SELECT {} FROM notes", nested("CAST(", "id", " AS int)")),
        format!("SELECT {} FROM notes", nested("NOT ", "true", "")),
        format!("SELECT ARRAY{} FROM notes", nested("[", "id", "]")),
        format!("SELECT * FROM {}", nested("(SELECT * FROM ", "notes", ") t")),
        nested("WITH t AS (", "TABLE notes", ") TABLE t"),
        format!("SELECT 1 FROM {}", nested("notes JOIN ", "notes", " ON true")),
        format!("SELECT {}", nested("(", "1", ")")),
        format!("CREATE VIEW v AS SELECT {} FROM notes", nested("(", "id", ")")),
        format!("ALTER TABLE notes ADD CHECK ({})", nested("NOT ", "true", "")),
        format!("SELECT {} FROM notes", nested("(", "id", "")),
        format!("SELECT {} FROM notes", nested("/*", "", "")),
        format!("SELECT {} id FROM notes", nested("/*", "", "*/")),
    ])
    .await;
}

#[tokio::test]
async fn commands_nested_in_themselves_are_an_error() {
    assert_errors(&[
        nested("COPY (", "TABLE notes", ") TO STDOUT"),
        nested("EXPLAIN ", "TABLE notes", ""),
        nested("PREPARE p AS ", "TABLE notes", ""),
        nested("DECLARE c CURSOR WITH HOLD FOR ", "TABLE notes", ""),
        nested("CREATE TABLE t AS ", "TABLE notes", ""),
    ])
    .await;
}

#[tokio::test]
async fn absurd_chains_are_an_error() {
    assert_errors(&[
        format!("SELECT {} FROM notes", nested("", "id", "::int")),
        format!("SELECT {} FROM notes", nested("", "id", " + 1")),
        nested("", "SELECT id FROM notes", " UNION SELECT id FROM notes"),
        format!("SELECT {} FROM notes", nested("", "now()", " AT TIME ZONE 'UTC'")),
        format!("SELECT {} FROM notes", nested("", "id", " IS DISTINCT FROM 1")),
        format!("SELECT abs(id RETURNING {}) FROM notes", nested("TABLE(a ", "int", ")")),
        format!("SELECT {} + FROM notes", nested("", "NULL::int", "[]")),
    ])
    .await;
}

#[tokio::test]
async fn absurd_statements_that_postgres_takes_are_answered_or_refused() {
    let setup = Setup::new(|config| config).await;
    let client = setup.router.connect().await;
    let comments = format!("SELECT {} count(*) FROM notes", nested("/* */ ", "", ""));
    assert_eq!(client.value(&comments).await, "100");
    let alternatives = format!("SELECT count(*) FROM notes WHERE {}", nested("", "id = 1", " OR false"));
    match client.try_rows(&alternatives).await {
        Ok(rows) => assert_eq!(rows, ["1"]),
        Err(error) => assert!(error.code().is_some_and(|code| code.code().starts_with("54")), "{error:?}"),
    }
    setup.assert_unharmed("comments and alternatives").await;
}

#[tokio::test]
async fn long_lists_and_chains_that_users_send_work() {
    let setup = Setup::new(|config| config).await;
    let client = setup.router.connect().await;
    for (condition, count) in [
        (format!("id IN ({})", list(50_000, ", ", |n| (n + 91).to_string())), "10"),
        (format!("shard_key IN ({})", list(50_000, ", ", |n| format!("'key{n}'"))), "100"),
        (list(2000, " OR ", |n| format!("id = {}", n + 91)), "10"),
        (list(2000, " OR ", |n| format!("(shard_key = 'key{n}' AND id <= 10)")), "10"),
        (list(2000, " AND ", |n| format!("id <> {}", n + 11)), "10"),
    ] {
        assert_eq!(client.value(&format!("SELECT count(*) FROM notes WHERE {condition}")).await, count);
    }
    let union = list(500, " UNION ALL ", |n| format!("SELECT id FROM notes WHERE id = {n}"));
    assert_eq!(client.rows(&union).await.len(), 100);
    let rows = list(20_000, ", ", |n| format!("('key{n}', 0)"));
    assert_eq!(client.execute(&format!("INSERT INTO notes VALUES {rows}"), &[]).await.unwrap(), 20_000);
    client.run("DELETE FROM notes WHERE id = 0").await;
    setup.assert_unharmed("long statements").await;
}

#[tokio::test]
async fn long_schema_changes_work() {
    let setup = Setup::new(|config| config).await;
    let client = setup.router.connect().await;
    let columns = list(1500, ", ", |n| format!("c{n} int CHECK (c{n} <> 1)"));
    client.run(&format!("CREATE TABLE wide (shard_key varchar, {columns})")).await;
    let alternatives = list(20_000, " OR ", |n| format!("id = {}", n + 91));
    client.run(&format!("CREATE VIEW last_notes AS SELECT * FROM notes WHERE {alternatives}")).await;
    let body = format!("SELECT length('{}')", "(".repeat(5_000_000));
    client.run(&format!("CREATE FUNCTION long() RETURNS int LANGUAGE sql AS $${body}$$")).await;
    assert_eq!(client.value("SELECT count(*), long() FROM wide").await, "0|5000000");
    assert_eq!(setup.cluster.on_each("SELECT count(*) FROM last_notes").await, [["5"], ["5"]]);
    setup.assert_unharmed("long schema changes").await;
}

#[tokio::test]
async fn absurd_parameter_numbers_are_an_error() {
    let setup = Setup::new(|config| config).await;
    let mut wire = setup.router.wire().await;
    for number in ["0", "65536", "2000000000", "4294967297", "18446744073709551615", "99999999999999999999999"] {
        let select = format!("SELECT * FROM notes WHERE shard_key = ${number}");
        for sql in [format!("INSERT INTO notes VALUES (${number})"), format!("{select} LIMIT ${number}"), select] {
            assert!(frame::error_code(&wire.query(&sql).await).is_some(), "{sql}");
            let request = [frame::parse("", &sql, &[]), frame::bind("", "", &[]), frame::execute("", 0), frame::sync()];
            assert!(frame::error_code(&wire.exchange(&request).await).is_some(), "{sql}");
        }
    }
    setup.assert_unharmed("parameter numbers").await;
}

/// `c0` is all of `notes`, and `step` makes each later CTE from the name of the one before.
fn chain_of_ctes(length: usize, step: impl Fn(&str) -> String) -> String {
    let links = list(length, ", ", |n| format!("c{} AS ({})", n + 1, step(&format!("c{n}"))));
    format!("WITH c0 AS (SELECT id FROM notes), {links} SELECT count(*) FROM c{length}")
}

#[tokio::test]
async fn ctes_that_each_read_the_last_one_twice_are_planned_once() {
    let setup = Setup::new(|config| config).await;
    let client = setup.router.connect().await;
    let above_least =
        chain_of_ctes(30, |last| format!("SELECT id FROM {last} WHERE id > (SELECT min(id) FROM {last})"));
    assert_eq!(client.value(&above_least).await, "70");
    let pages =
        chain_of_ctes(30, |last| format!("SELECT id FROM {last} UNION SELECT id FROM {last} ORDER BY 1 LIMIT 9"));
    assert_eq!(client.value(&pages).await, "9");
    let joins = list(60, ", ", |n| format!("c{} AS (SELECT a.id FROM c{n} a JOIN c{n} b USING (id))", n + 1));
    let correlated = format!(
        "SELECT (WITH c0 AS (SELECT id FROM notes WHERE shard_key = o.shard_key), {joins} SELECT count(*) FROM c60) \
         FROM notes o WHERE id = 1"
    );
    assert_eq!(client.value(&correlated).await, "50");
    setup.assert_unharmed("chains of CTEs").await;
}

#[tokio::test]
async fn views_that_nest_without_end_are_an_error() {
    let setup = Setup::new(|config| config).await;
    let tall = ["abs(".repeat(230), "id".into(), ")".repeat(230)].concat();
    let under = |n| tall.replace("id", &format!("(SELECT min(id) FROM tall{n})"));
    let views = [
        "CREATE VIEW tall0 AS TABLE notes; CREATE VIEW wide0 AS TABLE notes".to_owned(),
        list(14, ";", |n| format!("CREATE VIEW tall{} AS SELECT {} AS id FROM notes LIMIT 1", n + 1, under(n))),
        list(14, ";", |n| {
            format!(
                "CREATE VIEW wide{} AS SELECT a.* FROM {}",
                n + 1,
                list(9, ", ", |k| { format!("wide{n} {}", "a".repeat(k + 1)) })
            )
        }),
        "CREATE VIEW long0 AS TABLE notes".to_owned(),
        list(14, ";", |n| {
            let joins = list(45, " ", |k| format!("CROSS JOIN (SELECT) t{k}"));
            format!("CREATE VIEW long{} AS SELECT id FROM long{n} {joins}", n + 1)
        }),
        "CREATE VIEW ring AS TABLE notes; CREATE VIEW ring2 AS TABLE ring".to_owned(),
        "CREATE OR REPLACE VIEW ring AS TABLE notes UNION ALL TABLE ring2".to_owned(),
    ];
    let client = setup.router.connect().await;
    client.run(&views.join(";")).await;
    assert_eq!(client.value("TABLE tall1").await, "1");
    for view in ["tall14", "long14", "wide14", "ring"] {
        let error = client.try_rows(&format!("TABLE {view}")).await.unwrap_err();
        assert_eq!(error.code().map(|code| code.code()), Some("54001"), "{view}");
    }
    setup.assert_unharmed("nested views").await;
}

#[tokio::test]
async fn explain_plans_a_subquery_that_reads_a_cte() {
    let setup = Setup::new(|config| config).await;
    let sql = "WITH b AS (SELECT id FROM notes) SELECT count(*) FROM notes WHERE id > (SELECT avg(id) FROM b)";
    let plan = setup.router.config().run(&["explain", sql]).await.success();
    assert!(plan.contains(r#"sum("b"."id")"#), "{plan}");
}
