//! Reads a write in a function's body, far enough to tell where each stored value comes from.

use std::ops::Range;

use crate::catalog::phrases::{Name, Phrases};
use crate::sql::lexer::Statement;

/// Words that end a select list or a SET list. `insert` and `update` keep the work linear on any input.
const LIST_ENDS: &str = "from where returning into union intersect except insert update";

#[derive(Debug, Clone)]
pub struct Write {
    pub table: Name,
    pub kind: WriteKind,
}

#[derive(Debug, Clone)]
pub enum WriteKind {
    /// Without `columns`, the values are in the table's own order.
    Insert {
        columns: Option<Vec<String>>,
        rows: Vec<Vec<Source>>,
    },
    Update {
        columns: Vec<String>,
    },
    Delete,
    Truncate,
    /// `MERGE`, `COPY`, or an `INSERT` that was not understood.
    Any,
}

/// Where a value comes from.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Source {
    /// A column of a trigger's `NEW` or `OLD`.
    TriggerColumn(String),
    /// `NEW.*` or `OLD.*`, which stands for several values.
    TriggerRow,
    /// A column of the tables in `FROM`.
    TableColumn(String),
    Variable(String),
    /// `$1`, counted from 0.
    Argument(usize),
    /// Another `*`: the values after it have no known position.
    Several,
    Unknown,
}

impl Source {
    pub fn of(code: &Statement, item: Range<usize>) -> Self {
        let at = item.start;
        let is_trigger_row = code.is_any(at, "new old") && code.is_symbol(at + 1, ".");
        if code.is_word(at, "coalesce")
            && let Some(list) = code.inside(at + 1).filter(|list| list.end + 1 == item.end)
        {
            let mut sources = code.items(list).into_iter().map(|item| Self::of(code, item));
            let first = sources.next().unwrap_or(Self::Unknown);
            return if sources.all(|other| other == first) { first } else { Self::Unknown };
        }
        let source = match item.len() {
            3 if is_trigger_row && code.is_symbol(at + 2, "*") => Some(Self::TriggerRow),
            3 if is_trigger_row => code.name(at + 2).map(|name| Self::TriggerColumn(name.into())),
            1.. if code.is_symbol(item.end - 1, "*") => Some(Self::Several),
            1 => match code.parameter(at) {
                Some(number) => number.checked_sub(1).map(Self::Argument),
                None => code.name(at).map(|name| Self::Variable(name.into())),
            },
            _ => None,
        };
        source.unwrap_or(Self::Unknown)
    }

    fn of_select_item(code: &Statement, item: Range<usize>, has_tables: bool) -> Self {
        let column = code.qualified_name(item.start).filter(|(_, end)| *end == item.end);
        match (Self::of(code, item), column) {
            (Self::Variable(_) | Self::Unknown, Some((column, _))) if has_tables => Self::TableColumn(column.name),
            (source, _) => source,
        }
    }
}

/// Reads what follows the table's name in an `INSERT`.
pub fn insert(code: &Statement, mut at: usize) -> WriteKind {
    if code.is_word(at, "as") {
        at += 2;
    }
    let mut columns = None;
    if let Some(list) = code.inside(at) {
        at = list.end + 1;
        columns = Some(code.leading_names(list));
    }
    at = code.skip(at, "overriding system value");
    let mut rows = Vec::new();
    if code.is_word(at, "values") {
        while let Some(list) = code.inside(at + 1) {
            at = list.end + 1;
            rows.push(code.items(list).into_iter().map(|item| Source::of(code, item)).collect());
            if !code.is_symbol(at, ",") {
                break;
            }
        }
    } else if code.is_word(at, "select") {
        let start = code.skip(at + 1, "distinct");
        at = code.find_outer(start..usize::MAX, |at| ends_list(code, at) || code.is_word(at, "on"));
        let has_tables = code.is_word(at, "from");
        rows.push(
            code.items(start..at).into_iter().map(|item| Source::of_select_item(code, item, has_tables)).collect(),
        );
    }
    let end = code.find_outer(at..usize::MAX, |at| code.is_any(at, "union insert"));
    if rows.is_empty() || code.is_word(end, "union") { WriteKind::Any } else { WriteKind::Insert { columns, rows } }
}

/// Reads the list that follows `SET`.
pub fn update(code: &Statement, start: usize) -> WriteKind {
    let end = code.find_outer(start..usize::MAX, |at| ends_list(code, at));
    let assigned = |item: Range<usize>| code.leading_names(code.inside(item.start).unwrap_or(item));
    WriteKind::Update { columns: code.items(start..end).into_iter().flat_map(assigned).collect() }
}

fn ends_list(code: &Statement, at: usize) -> bool {
    let before = at.wrapping_sub(1);
    code.is_any(at, LIST_ENDS) && code.after(before, "distinct from").is_none() && !code.is_symbol(before, ".")
}
