//! `COPY`, in today's syntax and in the older ones that Postgres still takes.

use squawk_parser::SyntaxKind::*;

use super::query::called;
use super::syntax::Node;
use crate::lexer::Statement;
use crate::parse::{Name, Span};

#[derive(Debug, PartialEq, Eq)]
pub struct Copy {
    pub subject: CopySubject,
    pub direction: CopyDirection,
    /// Whether the data is a file or a program on the server, and not the client's stream.
    pub is_on_server: bool,
    /// Under today's names, whichever syntax gave them.
    pub options: Vec<(String, CopyArgument)>,
    /// Everything before the table or the query.
    pub head: Span,
    /// Everything from `FROM` or `TO` on.
    pub tail: Span,
    /// The functions that its `WHERE` calls, if it has one.
    pub filter: Option<Vec<Name>>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum CopySubject {
    Table { name: Name, columns: Option<Vec<String>> },
    Query(Span),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyDirection {
    In,
    Out,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CopyArgument {
    Absent,
    Text(String),
    Star,
    Names(Vec<String>),
}

/// Hides two old forms that the parser lacks: `TO STDIN`, and `USING DELIMITERS '..'` after the place of the data.
pub(super) fn respell(statement: &Statement, words: &mut [&str]) {
    let mut depth = 0_usize;
    let direction = (0..words.len()).find(|&at| {
        depth = (depth + usize::from(words[at] == "(")).saturating_sub(usize::from(words[at] == ")"));
        depth == 0 && statement.is_any(at, "from to") && !statement.is_symbol(at - 1, ".")
    });
    let Some(place) = direction.map(|at| at + 1 + usize::from(statement.is_word(at + 1, "program"))) else { return };
    if statement.is_word(place, "stdin") {
        words[place] = "stdout";
    }
    if let Some(delimiter) = old_delimiter(statement, place + 1) {
        words[place + 1..=delimiter].fill("");
    }
}

/// The position of the string, if `USING DELIMITERS '..'` starts here.
fn old_delimiter(statement: &Statement, at: usize) -> Option<usize> {
    let at = at + usize::from(statement.is_word(at, "using"));
    (statement.is_word(at, "delimiters") && statement.string(at + 1).is_some()).then_some(at + 1)
}

pub(super) fn read(copy: Node) -> Option<Copy> {
    let statement = copy.statement();
    let mut options = Vec::new();
    let (head_end, subject) = match copy.child(COPY_TABLE) {
        Some(table) => {
            options.extend(table.has(BINARY_KW).then(|| format("binary")));
            let name = table.child(TABLE_NAME_REF)?;
            let columns = table.child(COLUMN_REF_LIST).map_or(Some(None), |list| list.column_names().map(Some))?;
            (name.span().start, CopySubject::Table { name: name.name()?, columns })
        }
        None => (1, CopySubject::Query(copy.child(COPY_QUERY)?.after(L_PAREN)?.span())),
    };
    let place = copy.child(COPY_FROM).or(copy.child(COPY_TO))?;
    if let Some(at) = old_delimiter(statement, place.span().end) {
        let delimiter = String::from_utf8(statement.string(at)?.into_owned()).ok()?;
        options.push(("delimiter".into(), CopyArgument::Text(delimiter)));
    }
    for node in copy.find(&[COPY_OPTION, COPY_LEGACY_OPTION]) {
        options.push(if node.kind() == COPY_OPTION { option(node)? } else { old_option(node)? });
    }
    Some(Copy {
        subject,
        direction: if place.kind() == COPY_FROM { CopyDirection::In } else { CopyDirection::Out },
        is_on_server: place.has(COPY_PROGRAM),
        options,
        head: Span::new(0, head_end),
        tail: Span::new(place.span().start, statement.tokens.len()),
        filter: copy.child(WHERE_CLAUSE).map(|filter| filter.descendants().filter_map(called).collect()),
    })
}

fn format(name: &str) -> (String, CopyArgument) {
    ("format".into(), CopyArgument::Text(name.into()))
}

fn option(option: Node) -> Option<(String, CopyArgument)> {
    let argument = match option.child(COPY_OPTION_VALUE) {
        None => CopyArgument::Absent,
        Some(value) if value.has(STAR) => CopyArgument::Star,
        Some(value) if value.has(COPY_OPTION_ARG_LIST) => {
            CopyArgument::Names(value.find(&[COPY_OPTION_ARG]).map(Node::word).collect::<Option<_>>()?)
        }
        Some(value) if value.contains(&[INT_NUMBER, NUMERIC_NUMBER]) => {
            let number: String = value.span().range().map(|at| value.statement().spelling(at)).collect();
            CopyArgument::Text(number.parse::<i32>().map_or(number, |integer| integer.to_string()))
        }
        Some(value) => CopyArgument::Text(value.word()?),
    };
    Some((option.identifier()?, argument))
}

fn old_option(option: Node) -> Option<(String, CopyArgument)> {
    let name = option.identifier()?;
    let columns =
        || if option.has(STAR) { Some(CopyArgument::Star) } else { option.column_names().map(CopyArgument::Names) };
    Some(match option.children().next()?.kind() {
        BINARY_KW | CSV_KW | JSON_KW => format(&name),
        FREEZE_KW | HEADER_KW => (name, CopyArgument::Absent),
        FORCE_KW if option.has(FORCE_NOT_NULL) => ("force_not_null".into(), columns()?),
        FORCE_KW if option.has(FORCE_NULL) => ("force_null".into(), columns()?),
        FORCE_KW => ("force_quote".into(), columns()?),
        _ => (name, CopyArgument::Text(option.child(LITERAL)?.word()?)),
    })
}
