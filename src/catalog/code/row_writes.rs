//! Reads a write in a function's body, far enough to tell where each stored value comes from.

use std::ops::Range;

use crate::catalog::phrases::{Name, Phrases};
use crate::sql::lexer::{Kind, Statement};

/// Words that end a select list or a SET list. `insert` and `update` keep the work linear on any input.
const LIST_ENDS: &str = "from where returning into union intersect except insert update";

#[derive(Debug, Clone)]
pub struct Write {
    pub table: Name,
    pub kind: WriteKind,
    /// The columns that its `WHERE` equates with something.
    pub conditions: Vec<(String, Source)>,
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
    /// A column of one of these tables, or else a variable.
    TableColumn(String, Vec<Name>),
    Constant,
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
        if code.is_word(at, "case") && code.is_word(item.end.wrapping_sub(1), "end") {
            return Self::of_case(code, at + 1..item.end - 1);
        }
        let cast = item.end.wrapping_sub(2);
        if item.len() == 5 && code.is_symbol(cast, "::") && code.is_any(cast + 1, "text varchar") {
            return Self::of(code, at..cast);
        }
        let source = match item.len() {
            1 if code.kind(at).is_some_and(Kind::is_literal) => Some(Self::Constant),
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

    /// What every branch gives, if that is the same and there is an `ELSE`.
    fn of_case(code: &Statement, inside: Range<usize>) -> Self {
        let has = |word| inside.clone().any(|at| code.is_word(at, word));
        if has("case") || !has("else") {
            return Self::Unknown;
        }
        let mut results = inside
            .clone()
            .filter(|&at| code.is_any(at, "then else"))
            .map(|at| Self::of(code, at + 1..code.find_outer(at + 1..inside.end, |at| code.is_any(at, "when else"))));
        let first = results.next().unwrap_or(Self::Unknown);
        if results.all(|other| other == first) { first } else { Self::Unknown }
    }

    /// `from` is the tokens after `FROM`, if the query has that.
    fn of_select_item(code: &Statement, item: Range<usize>, from: Option<Range<usize>>) -> Self {
        let column = code.qualified_name(item.start).filter(|(_, end)| *end == item.end);
        match (Self::of(code, item), column, from) {
            (Self::Variable(_) | Self::Unknown, Some((column, _)), Some(from)) => {
                let is_listed =
                    |table: &String| from.clone().any(|at| code.name(at).is_some_and(|name| name == *table));
                let is_column = column.schema.as_ref().is_none_or(is_listed);
                let tables = plain_tables(code, from).filter(|_| is_column);
                tables.map_or(Self::Unknown, |tables| Self::TableColumn(column.name, tables))
            }
            (source, ..) => source,
        }
    }
}

/// The tables of a `FROM` list, unless a subquery, a function, an alias or a `WITH` could make up their columns.
fn plain_tables(code: &Statement, list: Range<usize>) -> Option<Vec<Name>> {
    let (mut tables, mut at) = (Vec::new(), list.start);
    while at < list.end {
        let (name, next) = code.qualified_name(code.skip(at, "only"))?;
        let has_brackets = [next, code.skip(next, "as") + 1]
            .iter()
            .any(|&at| code.is_symbol(at, "(") && !code.is_any(at - 1, "on using where"));
        if has_brackets || code.is_word(at, "lateral") {
            return None;
        }
        tables.push(name);
        at = code.find_outer(next..list.end, |at| code.is_word(at, "join") || code.is_symbol(at, ",")) + 1;
    }
    (0..list.start).all(|at| !code.is_word(at, "with")).then_some(tables)
}

/// Reads `column = value` among the conditions of an `UPDATE` or `DELETE` of one table. `start` follows its name.
pub fn conditions(code: &Statement, start: usize) -> Vec<(String, Source)> {
    let mut at = code.find_outer(start..usize::MAX, |at| ends_list(code, at) || code.is_word(at, "using"));
    let mut found = Vec::new();
    while code.is_any(at, "where and or") {
        let end = code.find_outer(at + 1..usize::MAX, |at| code.is_any(at, "and or") || ends_list(code, at));
        if let Some((column, equals)) = code.qualified_name(at + 1).filter(|(_, next)| code.spelling(*next) == "=")
            && !code.is_any(at + 1, "new old")
        {
            found.push((column.name, Source::of(code, equals + 1..end)));
        }
        at = end;
    }
    found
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
        let from_end = code.find_outer(at + 1..usize::MAX, |at| ends_list(code, at) || code.is_any(at, "group order"));
        let from = code.is_word(at, "from").then_some(at + 1..from_end);
        rows.push(
            code.items(start..at).into_iter().map(|item| Source::of_select_item(code, item, from.clone())).collect(),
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
