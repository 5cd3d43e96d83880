use super::*;

fn titles(text: &str) -> Vec<(usize, &'static str)> {
    parse(text).unwrap().block.all_steps().map(|step| (step.line, step.kind.title())).collect()
}

#[test]
fn steps_know_their_lines() {
    let text = "<<outer>> DECLARE n int := 0; c CURSOR (k text) FOR SELECT 1;
        BEGIN
          FOR i IN REVERSE 9..1 BY 2 LOOP n := n + i; END LOOP;
          FOR r IN c('a') LOOP EXIT outer WHEN r.loop; END LOOP;
        EXCEPTION WHEN others OR SQLSTATE '22012' THEN RAISE;
        END outer";
    let expected = [(3, "FOR with integer loop variable"), (3, "assignment"), (4, "FOR over cursor"), (4, "EXIT")];
    assert_eq!(titles(text), [&expected[..], &[(5, "RAISE")]].concat());
}

#[test]
fn into_is_cut_out_of_its_statement() {
    let program =
        parse("BEGIN WITH a AS (INSERT INTO t VALUES (1) RETURNING x) SELECT INTO STRICT r.x, y * FROM a; END");
    let StepKind::Run { command: Command::Static(sql), targets, is_strict } = &program.unwrap().block.steps[0].kind
    else {
        panic!("not a SQL statement")
    };
    assert_eq!(sql, "WITH a AS (INSERT INTO t VALUES (1) RETURNING x) SELECT * FROM a");
    assert_eq!((targets.concat(), *is_strict), (["r", "x", "y"].map(String::from).to_vec(), true));
}

#[test]
fn a_keyword_may_name_a_variable() {
    assert_eq!(titles("BEGIN open := 1; exception = 2; get[1].a := 3; END"), [(1, "assignment"); 3]);
}

#[test]
fn text_that_is_cut_short_or_nested_too_deeply_is_unreadable() {
    let text =
        "DECLARE a t.c%TYPE; BEGIN IF a THEN EXECUTE 'x' INTO a USING 1; a[1:2] := 3; END IF; FETCH 2 IN c INTO a; END";
    assert!(parse(text).is_ok());
    (0..text.len()).for_each(|end| assert!(parse(&text[..end]).is_err(), "{}", &text[..end]));
    assert!(parse(&format!("{}{}", "BEGIN ".repeat(100_000), "END; ".repeat(100_000))).is_err());
}
