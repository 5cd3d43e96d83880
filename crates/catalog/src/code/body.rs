//! Lists what a body in SQL or PL/pgSQL names and does, from its tokens. It may list too much, never too little.

use std::collections::HashSet;
use std::ops::Range;

use crate::phrases::{Phrases, QualifiedName};
use crate::{Effects, WriteCommand};
use shardwire_sql::lexer::{Kind, Lexed, Statement};

/// Code with deeper brackets is not read, which bounds the work on any input.
const MAX_BRACKETS: usize = 100;
/// How deep SQL may lie in the strings of other SQL.
const MAX_QUOTING: usize = 3;
/// Code that creates more views is not read.
const MAX_VIEWS: usize = 1000;
const CLOCK_WORDS: &str = "current_timestamp current_date current_time localtimestamp localtime";
const ANY_CHANGE: &[WriteCommand] = &[WriteCommand::Insert, WriteCommand::Update, WriteCommand::Delete];
const FROM_ENDS: &str = "select where group having order limit union intersect except returning";

#[derive(Debug, Clone, Default)]
pub struct CodeBody {
    pub reads: Vec<QualifiedName>,
    pub writes: Vec<Write>,
    pub calls: Vec<CodeCall>,
    pub operators: Vec<String>,
    /// The temporary tables that it creates.
    pub temporary_tables: Vec<String>,
    pub effects: Effects,
    pub reads_clock: bool,
    /// The tables that a clause such as `FOR UPDATE` may apply to.
    pub locked: Vec<QualifiedName>,
    /// It changes the schema, or roles.
    pub changes_schema: bool,
    /// It may compute a column's values anew, by `ALTER COLUMN ... TYPE ... USING`.
    pub converts_columns: bool,
    /// It has an `EXCEPTION` section, so it may go on after a statement that failed on one shard only.
    pub catches_errors: bool,
    /// It runs SQL that could not be read.
    pub is_opaque: bool,
    /// One of its strings has the word `setval`.
    pub quotes_setval: bool,
    /// The permanent views that it creates, each with its query. That runs only if the view is used.
    pub views: Vec<(String, CodeBody)>,
}

#[derive(Debug, Clone)]
pub struct Write {
    pub table: QualifiedName,
    pub commands: &'static [WriteCommand],
}

#[derive(Debug, Clone)]
pub struct CodeCall {
    pub function: QualifiedName,
    /// The first argument, if it is a string constant.
    pub literal: Option<Vec<u8>>,
}

/// Each word of a statement that could be an object's name, once. For `DO`, those of its code too.
pub fn names_in(statement: &Statement) -> Vec<String> {
    let words = |of: &Statement| Vec::from_iter((0..of.tokens.len()).filter_map(|at| Some(of.name(at)?.into_owned())));
    let mut names = words(statement);
    for code in (0..statement.tokens.len()).filter(|_| statement.is_word(0, "do")).filter_map(|at| statement.string(at))
    {
        let code = String::from_utf8_lossy(&code);
        names.extend(Lexed::new(&code).iter().flat_map(Lexed::statements).flat_map(|statement| words(&statement)));
    }
    names.sort_unstable();
    names.dedup();
    names
}

impl CodeBody {
    pub fn of_text(text: &str) -> Self {
        let mut body = Self::default();
        body.read_text(text, 0);
        for (view, query) in std::mem::take(&mut body.views).into_iter().rev() {
            if body.reads.iter().chain(body.writes.iter().map(|write| &write.table)).any(|used| used.name == view) {
                body.reads.extend(query.reads);
                body.calls.extend(query.calls);
            }
        }
        body
    }

    /// Reads part of a statement as an expression or a query.
    pub fn of_tokens(statement: &Statement, range: Range<usize>) -> Self {
        let mut body = Self::default();
        body.read(&Statement { tokens: statement.tokens.get(range).unwrap_or_default(), ..*statement }, 0);
        body
    }

    fn read_text(&mut self, text: &str, quoting: usize) {
        let Some(lexed) = Lexed::new(text).ok().filter(|_| quoting <= MAX_QUOTING) else {
            self.is_opaque = true;
            return;
        };
        // A body often drops its temporary table before it creates it.
        for code in lexed.statements() {
            let created = (0..code.tokens.len()).filter_map(|at| created_temporary(&code, at));
            self.temporary_tables.extend(created.take(MAX_BRACKETS - self.temporary_tables.len()));
        }
        lexed.statements().for_each(|code| self.read(&code, quoting));
    }

    /// Reads the tokens up to a semicolon. In PL/pgSQL, clauses such as `IF .. THEN` may come before the one statement.
    fn read(&mut self, code: &Statement, quoting: usize) {
        if bracket_depth(code) > MAX_BRACKETS {
            self.is_opaque = true;
            return;
        }
        let mut strings = (0..code.tokens.len()).filter_map(|at| code.string(at));
        self.quotes_setval |= strings.any(|text| text.windows(6).any(|word| word.eq_ignore_ascii_case(b"setval")));
        // Whether each open bracket is within a FROM list.
        let mut in_from = vec![false];
        let (mut at, mut is_in_command, first_read) = (0, false, self.reads.len());
        while at < code.tokens.len() {
            let before = at.wrapping_sub(1);
            let starts_statement = at == 0 || !is_in_command && code.is_any(before, "begin then else loop");
            if starts_statement && let Some(next) = self.read_command(code, at) {
                (at, is_in_command) = (next, true);
                continue;
            }
            let is_listing = in_from.last() == Some(&true);
            match code.spelling(at) {
                "(" => in_from.push(is_listing),
                ")" => drop(in_from.pop()),
                symbol if code.kind(at) == Some(Kind::Operator) => self.operators.push(symbol.into()),
                _ if code.is_symbol(before, ".") => {}
                _ => {
                    let is_listed = is_listing && matches!(code.spelling(before), "," | "(");
                    self.read_name(code, at, is_listed);
                    self.read_keyword(code, at, quoting);
                    if let Some(top) = in_from.last_mut() {
                        *top = code.is_any(at, "from using") || *top && !code.is_any(at, FROM_ENDS);
                    }
                }
            }
            at += 1;
        }
        self.note_locked(code, first_read);
    }

    /// Notes which of the statement's tables, from this one of `reads` on, its locking clauses may apply to.
    fn note_locked(&mut self, code: &Statement, first_read: usize) {
        let is_clause = |&at: &usize| code.is_any(at, "update share") && code.is_any(at.wrapping_sub(1), "for key");
        let mut clauses = (0..code.tokens.len()).filter(is_clause);
        let Some(clause) = clauses.next() else { return };
        let mut tables = self.reads.get(first_read..).unwrap_or_default().to_vec();
        // `OF one` spares the other tables, if it is sure to name a table and not a subquery.
        let is_only = code.is_word(clause + 1, "of") && !code.is_symbol(clause + 3, ",") && clauses.next().is_none();
        if let Some(named) = code.name(clause + 2).filter(|_| is_only) {
            let is_called_so =
                |at: &usize| [*at, code.skip(at + 1, "as")].iter().any(|&at| code.name(at).as_ref() == Some(&named));
            let called_so: HashSet<_> = (0..clause).filter(is_called_so).filter_map(|at| code.name(at)).collect();
            if tables.iter().any(|table| called_so.contains(&*table.name)) {
                tables.retain(|table| called_so.contains(&*table.name));
            }
        }
        self.locked.extend(tables);
    }

    /// Notes what a statement that starts at `at` does, and where to read on if part of it is to be skipped.
    fn read_command(&mut self, code: &Statement, at: usize) -> Option<usize> {
        if is_schema_change(code, at) {
            return Some(self.read_schema_change(code, at));
        }
        let (_, next) = code.qualified_name(at)?;
        if matches!(code.spelling(next), ":=" | "=" | "[") {
            return None;
        }
        if code.is_any(at, "set reset") {
            self.read_setting(code, at + 1);
        } else if code.is_word(at, "notify") {
            self.effects.notifies = true;
        } else if code.is_any(at, "listen load prepare do") {
            self.is_opaque = true;
        } else if code.is_word(at, "truncate") {
            let list = code.items(code.skip(at + 1, "table")..code.tokens.len());
            list.into_iter().for_each(|item| self.note_write(code, item.start, &[WriteCommand::Truncate]));
            return Some(code.tokens.len());
        } else if let Some(view) = code.after(at, "refresh materialized view") {
            self.note_write(code, code.skip(view, "concurrently"), ANY_CHANGE);
        } else if code.is_word(at, "copy") {
            self.note_write(code, at + 1, ANY_CHANGE);
        }
        None
    }

    fn read_schema_change(&mut self, code: &Statement, start: usize) -> usize {
        let end = code.tokens.len();
        let is_own_temporary =
            |at| code.name(at).is_some_and(|name| self.temporary_tables.iter().any(|own| *own == name));
        let as_at = code.find_outer(start..end, |at| code.is_word(at, "as"));
        let creates =
            |kinds| code.is_word(start, "create") && (start..as_at.min(start + 7)).any(|at| code.is_any(at, kinds));
        let subjects = subjects(code, start);
        // A view of a temporary table is temporary itself.
        let is_temporary = created_temporary(code, start).is_some()
            || creates("view") && (start..end).any(is_own_temporary)
            || !subjects.is_empty() && subjects.into_iter().all(is_own_temporary);
        if is_temporary {
            self.effects.temporary = true;
        } else {
            self.changes_schema = true;
        }
        self.converts_columns |=
            (start..end).any(|at| code.is_word(at, "type")) && (start..end).any(|at| code.is_word(at, "using"));
        if creates("table materialized") || is_temporary && creates("view") {
            return as_at;
        }
        let view = (start..as_at).find(|&at| code.is_word(at, "view")).filter(|_| creates("view"));
        if let Some((name, _)) = view.and_then(|at| code.qualified_name(at + 1)) {
            // No valid query contains `CREATE`, and reading one that does could recurse without a bound.
            let has_more = (as_at..end).any(|at| code.is_word(at, "create"));
            self.is_opaque |= has_more || self.views.len() >= MAX_VIEWS;
            if !self.is_opaque {
                self.views.push((name.name, Self::of_tokens(code, as_at..end)));
            }
        }
        end
    }

    fn read_setting(&mut self, code: &Statement, at: usize) {
        let at = code.skip(code.skip(at, "local"), "session");
        let special =
            [("time zone", "timezone"), ("authorization", "session_authorization"), ("schema", "search_path")];
        let special = special.iter().find(|(phrase, _)| code.after(at, phrase).is_some());
        match (special, code.qualified_name(at)) {
            _ if code.is_any(at, "constraints transaction") => {}
            (Some((_, name)), _) => self.effects.settings.push((*name).into()),
            (None, Some((name, _))) if !code.is_any(at, "all characteristics") => {
                self.effects.settings.push(dotted(name))
            }
            _ => self.effects.unknown_settings = true,
        }
    }

    fn read_name(&mut self, code: &Statement, at: usize, is_listed: bool) {
        let Some((name, next)) = code.qualified_name(at) else { return };
        let before = at.wrapping_sub(1);
        let is_deleted = code.after(at.wrapping_sub(2).min(at), "delete from") == Some(at);
        if !is_deleted && (is_listed || code.is_any(before, "from join using only table")) {
            self.reads.push(name.clone());
        }
        if let Some(list) = code.inside(next) {
            let is_constant =
                matches!(code.spelling(list.start + 1), "," | ")") || code.after(list.start + 2, "regclass").is_some();
            let literal = code.string(list.start).filter(|_| is_constant).map(Into::into);
            self.calls.push(CodeCall { function: name, literal });
        }
    }

    fn read_keyword(&mut self, code: &Statement, at: usize, quoting: usize) {
        let before = at.wrapping_sub(1);
        if let Some(table) = code.after(at, "insert into") {
            self.note_write(code, table, &[WriteCommand::Insert]);
        } else if let Some(table) = code.after(at, "delete from") {
            self.note_write(code, table, &[WriteCommand::Delete]);
        } else if let Some(table) = code.after(at, "merge into") {
            self.note_write(code, table, ANY_CHANGE);
        } else if code.after(at, "update set").is_some() {
            let upsert = self
                .writes
                .last()
                .map(|insert| Write { table: insert.table.clone(), commands: &[WriteCommand::Update] });
            self.writes.extend(upsert);
        } else if code.is_word(at, "update") && !code.is_any(before, "for key") {
            self.note_write(code, at + 1, &[WriteCommand::Update]);
        } else if code.is_word(at, "execute") {
            self.read_dynamic(code, at + 1, quoting);
        } else if code.after(at, "exception when").is_some() {
            self.catches_errors = true;
        } else if code.is_any(at, CLOCK_WORDS) {
            self.reads_clock = true;
        }
    }

    fn note_write(&mut self, code: &Statement, at: usize, commands: &'static [WriteCommand]) {
        self.writes.extend(code.qualified_name(code.skip(at, "only")).map(|(table, _)| Write { table, commands }));
    }

    /// Reads the expression after `EXECUTE`. A constant string is read as code. A string built at run time is
    /// understood only if it is a plain schema change; any other makes the body opaque.
    fn read_dynamic(&mut self, code: &Statement, start: usize, quoting: usize) {
        let end = code.find_outer(start..usize::MAX, |at| code.is_any(at, "into using loop execute"));
        let first = if code.is_word(start, "format") { start + 2 } else { start };
        if code.kind(first) != Some(Kind::String) {
            self.is_opaque = true;
            return;
        }
        let pieces = (first..end).filter_map(|at| code.string(at));
        let text = pieces.map(|piece| String::from_utf8_lossy(&piece).into_owned()).collect::<Vec<_>>().join(" ");
        if end == start + 1 {
            return self.read_text(&text, quoting + 1);
        }
        let is_plain_change = Lexed::new(&text).is_ok_and(|lexed| {
            let is_query = |code: &Statement| (0..code.tokens.len()).any(|at| code.is_word(at, "as"));
            lexed.statements().len() > 0
                && lexed.statements().all(|code| is_schema_change(&code, 0) && !is_query(&code))
        });
        if is_plain_change {
            self.read_text(&text, quoting + 1);
        } else {
            self.is_opaque = true;
        }
    }
}

fn is_schema_change(code: &Statement, at: usize) -> bool {
    // The words that are not reserved could also be a column after a CASE's THEN.
    let takes_word = code.kind(at + 1) == Some(Kind::Word) && !code.is_any(at + 1, "end else when");
    code.is_any(at, "create grant")
        || takes_word && code.is_any(at, "alter drop revoke reassign import")
        || ["comment on", "security label"].iter().any(|phrase| code.after(at, phrase).is_some())
}

/// The name in a `CREATE TEMPORARY ...` at this position.
fn created_temporary(code: &Statement, at: usize) -> Option<String> {
    let at = code.skip(code.after(at, "create")?, "or replace");
    let at = code.skip(code.skip(at, "local"), "global");
    let (name, _) = code
        .is_any(at, "temp temporary")
        .then(|| code.qualified_name(code.skip(code.skip(at + 1, "recursive") + 1, "if not exists")))??;
    Some(name.name)
}

/// The positions of the names of the existing relations that a schema change acts on.
fn subjects(code: &Statement, start: usize) -> Vec<usize> {
    let end = code.tokens.len();
    let kind = code.skip(code.skip(code.skip(start + 1, "or replace"), "unique"), "constraint");
    let first = if code.is_any(kind, "index trigger policy") || code.is_any(start, "grant revoke comment") {
        code.skip(code.find_outer(start..end, |at| code.is_word(at, "on")) + 1, "table")
    } else if code.is_any(start, "alter drop") && code.is_any(kind, "table view sequence") {
        kind + 1
    } else {
        return Vec::new();
    };
    let first = code.skip(code.skip(first, "if exists"), "only");
    let starts = if code.is_word(start, "drop") {
        code.items(first..end).iter().map(|item| item.start).collect()
    } else {
        vec![first]
    };
    starts.into_iter().map(|at| code.qualified_name(at).map_or(at, |(_, next)| next - 1)).collect()
}

fn bracket_depth(code: &Statement) -> usize {
    let depths = (0..code.tokens.len()).scan(0_usize, |depth, at| {
        match code.spelling(at) {
            "(" | "[" => *depth += 1,
            ")" | "]" => *depth = depth.saturating_sub(1),
            _ => {}
        }
        Some(*depth)
    });
    depths.max().unwrap_or(0)
}

fn dotted(name: QualifiedName) -> String {
    match name.schema {
        Some(prefix) => format!("{prefix}.{}", name.name),
        None => name.name,
    }
}
