//! Tests of reading statements from server logs in each format.

use super::*;

/// Each as `calls millis sql parameters`, sorted.
fn samples(text: &str) -> Vec<String> {
    let mut log = Log::new("log", Box::new(std::io::Cursor::new(text.to_owned()))).unwrap();
    let show = |sample: Sample| format!("{} {} {} {:?}", sample.calls, sample.millis, sample.sql, sample.parameters);
    let mut samples: Vec<_> = std::iter::from_fn(|| log.next().unwrap()).map(show).collect();
    samples.sort();
    samples
}

#[test]
fn a_duration_on_its_own_line_goes_to_the_same_backend() {
    let log = "12:00 [7] LOG:  statement: SELECT 1\n12:00 [8] LOG:  statement: SELECT 2\n\
               12:00 [7] LOG:  duration: 1.5 ms\n12:00 [7] LOG:  duration: 9.0 ms\n";
    assert_eq!(samples(log), ["1 0 SELECT 2 []", "1 1.5 SELECT 1 []"]);
}

#[test]
fn an_extended_query_is_one_call_with_its_parameters() {
    let log = "\u{feff}LOG:  duration: 0.1 ms  parse s1: SELECT $1,\r\n\t$2\r\n\
               LOG:  duration: 0.5 ms  bind s1: SELECT $1,\r\n\t$2\r\n\
               LOG:  00000: duration: 2 ms  execute s1/p: SELECT $1,\r\n\t$2\r\n\
               DETAIL:  Parameters: $1 = 'it''s\r\n\t, $2', $2 = NULL\r\n";
    assert_eq!(samples(log), ["0 0.5 SELECT $1,\n$2 []", "1 2 SELECT $1,\n$2 [Some(\"it's\\n, $2\"), None]"]);
}

#[test]
fn errors_and_quoted_log_lines_are_no_calls() {
    let log = "[1] ERROR:  no\n[1] STATEMENT:  SELECT 'LOG:  statement: x'\n[1] LOG:  checkpoint starting: time\n\
               [1] LOG:  statement: SELECT '\n\tLOG:  statement: y'\n";
    assert_eq!(samples(log), ["1 0 SELECT '\nLOG:  statement: y' []"]);
}

#[test]
fn csv_and_json_are_recognised() {
    let csv = "2026-01-01 00:00:00 UTC,\"u\",\"d\",7,\"h:1\",s.1,1,\"SELECT\",t,3/0,0,LOG,00000,\
               \"duration: 3 ms  execute <unnamed>: SELECT \"\"a\"\",\n$1\",\"parameters: $1 = '5'\",,,\n";
    let json = r#"{"pid":7,"error_severity":"LOG","detail":"parameters: $1 = '5'",
        "message":"duration: 3 ms  execute <unnamed>: SELECT \"a\",\n$1"}"#;
    for log in [csv, &json.replace('\n', "")] {
        assert_eq!(samples(log), ["1 3 SELECT \"a\",\n$1 [Some(\"5\")]"]);
    }
}

#[test]
fn a_file_without_statements_is_an_error() {
    let mut log = Log::new("log", Box::new(&b"\x1f\x8b\x08 compressed"[..])).unwrap();
    assert_eq!(log.next().unwrap_err().message(), "log has no statements");
}
