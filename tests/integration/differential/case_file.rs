//! Reads the files in `tests/cases`. `docs/testing.md` describes their format.

use super::answer::Statement;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flag {
    /// No statement runs on more than one shard.
    OneShard,
    /// The last statement is refused with a hint, and stores nothing.
    Refused,
    /// Some statement fails in plain Postgres too.
    Fails,
    /// Rows change, so stored rows are compared and then put back.
    Writes,
    /// The schema changes, so each run has databases of its own.
    Schema,
    /// Only the simple protocol can send it.
    Simple,
    /// The order of rows counts, even without a top-level `ORDER BY`.
    Ordered,
    /// The order of rows does not count, because `ORDER BY` leaves ties.
    Unordered,
    /// Only the number of rows counts.
    RowCount,
}

pub struct CaseFile {
    /// The statements before the first case.
    pub setup: Vec<Statement>,
    pub cases: Vec<Case>,
}

pub struct Case {
    pub name: String,
    pub line: usize,
    pub flags: Vec<Flag>,
    pub statements: Vec<Statement>,
}

impl CaseFile {
    pub fn parse(text: &str) -> Self {
        let mut file = Self { setup: Vec::new(), cases: Vec::new() };
        let mut sql = String::new();
        let mut lines = text.lines().zip(1..);
        while let Some((line, number)) = lines.next() {
            let statements = file.cases.last_mut().map_or(&mut file.setup, |case| &mut case.statements);
            if let Some(heading) = line.strip_prefix("-- test:") {
                assert_eq!(sql, "", "the statement before line {number} has no semicolon");
                file.cases.push(Case::new(heading, number));
            } else if let Some(values) = line.strip_prefix("-- with:") {
                let value = |text: &str| (text != "NULL").then(|| text.to_owned());
                let statement = statements.last_mut().expect("parameters follow their statement");
                statement.parameters = values.split('|').map(str::trim).map(value).collect();
            } else if !sql.is_empty() || !(line.trim().is_empty() || line.starts_with("--")) {
                sql = sql + line + "\n";
                if line.trim_end().ends_with(';') && sql.matches("$$").count().is_multiple_of(2) {
                    let mut statement = Statement::new(std::mem::take(&mut sql).trim_end());
                    if statement.sql.to_uppercase().contains("FROM STDIN") {
                        let data = lines.by_ref().map(|(line, _)| line).take_while(|&line| line != r"\.");
                        statement.copy_data = data.flat_map(|line| [line, "\n"]).collect();
                    }
                    statements.push(statement);
                }
            }
        }
        assert_eq!(sql, "", "the last statement has no semicolon");
        file
    }
}

impl Case {
    fn new(heading: &str, line: usize) -> Self {
        let (name, flags) = heading.strip_suffix(']').and_then(|rest| rest.rsplit_once('[')).unwrap_or((heading, ""));
        let flags = flags.split([',', ' ']).filter(|word| !word.is_empty()).map(|word| match word {
            "one-shard" => Flag::OneShard,
            "refused" => Flag::Refused,
            "fails" => Flag::Fails,
            "writes" => Flag::Writes,
            "schema" => Flag::Schema,
            "simple" => Flag::Simple,
            "ordered" => Flag::Ordered,
            "unordered" => Flag::Unordered,
            "row-count" => Flag::RowCount,
            _ => panic!("line {line} has the unknown flag {word}"),
        });
        Self { name: name.trim().to_owned(), line, flags: flags.collect(), statements: Vec::new() }
    }

    pub fn has(&self, flag: Flag) -> bool {
        self.flags.contains(&flag)
    }
}
