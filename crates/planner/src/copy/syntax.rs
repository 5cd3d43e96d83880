//! Reads a `COPY` statement from its tokens, in today's syntax and in the older ones that Postgres still takes.

use super::cursor::{Cursor, Span, TableName};
use super::options::Argument;
use shardwire_sql::lexer::Statement;

#[derive(Debug, PartialEq, Eq)]
pub struct Copy {
    pub subject: Subject,
    pub direction: Direction,
    /// Whether the data is a file or a program on the server, and not the client's stream.
    pub is_on_server: bool,
    pub options: Vec<(String, Argument)>,
    /// Everything from `FROM` or `TO` on.
    pub tail: Span,
    /// The condition after `WHERE`.
    pub filter: Option<Span>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Subject {
    Table { name: TableName, columns: Option<Vec<String>> },
    Query(Span),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    In,
    Out,
}

pub fn parse(statement: &Statement) -> Option<Copy> {
    let mut cursor = Cursor::new(statement, 1..statement.tokens.len());
    let mut options = Vec::new();
    if cursor.word("binary") {
        options.push(format("binary"));
    }
    let subject = subject(&mut cursor)?;
    let tail = cursor.at..cursor.end;
    let direction = if cursor.word("from") { Direction::In } else { cursor.word("to").then_some(Direction::Out)? };
    cursor.word("program");
    let is_on_server = !(cursor.word("stdin") || cursor.word("stdout"));
    if is_on_server {
        cursor.string()?;
    }
    if cursor.words(&["using", "delimiters"]) || cursor.word("delimiters") {
        options.push(("delimiter".into(), Argument::Text(cursor.string()?)));
    }
    cursor.word("with");
    if let Some(list) = cursor.group() {
        for item in cursor.list(list) {
            options.push(option(cursor.over(item))?);
        }
    }
    while !cursor.is_done() && !cursor.sees(&["where"]) {
        options.push(old_option(&mut cursor)?);
    }
    let filter = cursor.word("where").then(|| cursor.rest());
    Some(Copy { subject, direction, is_on_server, options, tail, filter })
}

fn subject(cursor: &mut Cursor) -> Option<Subject> {
    if let Some(query) = cursor.group() {
        // Another COPY in its place would be planned by recursion.
        return (!cursor.over(query.clone()).sees(&["copy"])).then_some(Subject::Query(query));
    }
    let name = cursor.table_name()?;
    let columns = match cursor.group() {
        Some(list) => Some(cursor.names(list)?),
        None => None,
    };
    Some(Subject::Table { name, columns })
}

fn format(name: &str) -> (String, Argument) {
    ("format".into(), Argument::Text(name.into()))
}

fn option(mut cursor: Cursor) -> Option<(String, Argument)> {
    let name = cursor.name()?;
    let argument = if cursor.is_done() {
        Argument::Absent
    } else if cursor.symbol("*") {
        Argument::Star
    } else if let Some(list) = cursor.group() {
        Argument::Names(cursor.list(list).into_iter().map(|item| value(cursor.over(item))).collect())
    } else {
        Argument::Text(value(cursor))
    };
    Some((name, argument))
}

/// A string, a word or a signed number.
fn value(mut cursor: Cursor) -> String {
    cursor.string().or_else(|| cursor.name()).unwrap_or_else(|| {
        let number: String = cursor.rest().map(|at| cursor.statement.spelling(at)).collect();
        number.parse::<i32>().map_or(number, |integer| integer.to_string())
    })
}

fn old_option(cursor: &mut Cursor) -> Option<(String, Argument)> {
    let name = cursor.name()?;
    Some(match &*name {
        "binary" | "csv" => format(&name),
        "freeze" | "header" => (name, Argument::Absent),
        "force" => {
            let name = if cursor.words(&["not", "null"]) { "not_null".into() } else { cursor.name()? };
            (format!("force_{name}"), old_columns(cursor)?)
        }
        _ => {
            cursor.word("as");
            (name, Argument::Text(cursor.string()?))
        }
    })
}

fn old_columns(cursor: &mut Cursor) -> Option<Argument> {
    if cursor.symbol("*") {
        return Some(Argument::Star);
    }
    let mut names = vec![cursor.name()?];
    while cursor.symbol(",") {
        names.push(cursor.name()?);
    }
    Some(Argument::Names(names))
}

#[cfg(test)]
mod tests {
    use super::super::{Columns, Format, Options};
    use super::*;
    use shardwire_sql::lexer::OwnedStatement;

    fn parsed(sql: &str) -> Option<Copy> {
        parse(&OwnedStatement::new(sql).unwrap().statement())
    }

    fn options(sql: &str) -> Options {
        Options::new(&parsed(sql).unwrap().options).unwrap()
    }

    #[test]
    fn old_and_new_syntax_mean_the_same() {
        let expected = Options {
            delimiter: b'\t',
            null: b"NA".to_vec(),
            header: true,
            quote: b'\'',
            escape: b'\'',
            force_not_null: Columns::Named(vec!["a".into(), "B".into()]),
            ..Options::of(Format::Csv)
        };
        for sql in [
            r#"COPY t FROM STDIN (DELIMITER E'\t', FORMAT 'csv', NULL "NA", HEADER +1,
                QUOTE '''', FORCE_NOT_NULL (A, 'B'))"#,
            r#"copy t from stdin with delimiter as E'\t' null 'NA' csv header quote $$'$$
                force not null a, "B" freeze"#,
            r#"COPY t FROM STDIN USING DELIMITERS E'\t' CSV HEADER FORCE NOT NULL a, "B" NULL 'NA' QUOTE '''' WHERE a"#,
        ] {
            assert_eq!(options(sql), expected, "{sql}");
        }
        assert_eq!(options("COPY BINARY t FROM STDIN"), options("COPY t FROM STDIN WITH (FORMAT binary, FREEZE on)"));
    }

    #[test]
    fn the_subject_and_the_place_of_the_data_are_found() {
        let copy = parsed(r#"COPY db.S."T" (a, "B") FROM PROGRAM 'cat' WHERE a > (1)"#).unwrap();
        let name = TableName { schema: Some("s".into()), name: "T".into(), span: 1..6 };
        assert_eq!(copy.subject, Subject::Table { name, columns: Some(vec!["a".into(), "B".into()]) });
        assert_eq!((copy.direction, copy.is_on_server, copy.filter), (Direction::In, true, Some(15..20)));
        let copy = parsed("COPY (SELECT (1)) TO STDOUT").unwrap();
        assert_eq!((copy.subject, copy.direction, copy.is_on_server), (Subject::Query(2..6), Direction::Out, false));
    }

    #[test]
    fn what_is_not_understood_is_not_ignored() {
        assert_eq!(parsed("COPY t FROM STDIN CSV TURBO"), None);
        assert_eq!(parsed("COPY t ("), None);
        assert_eq!(parsed("COPY (COPY t TO STDOUT) TO STDOUT"), None);
        assert_eq!(Options::new(&parsed("COPY t FROM STDIN (turbo)").unwrap().options).unwrap_err().code(), "42601");
    }
}
