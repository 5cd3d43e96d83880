//! Lists what a body in SQL or PL/pgSQL names and does, from its tokens. It may list too much, never too little.

use std::ops::Range;

use super::row_writes::{self, Source, Write, WriteKind};
use crate::catalog::Effects;
use crate::catalog::phrases::{Name, Phrases};
use crate::sql::lexer::{Kind, Lexed, Statement};

/// Code with deeper brackets is not read, which bounds the work on any input.
const MAX_BRACKETS: usize = 100;
/// How deep SQL may lie in the strings of other SQL.
const MAX_QUOTING: usize = 3;
const CLOCK_WORDS: &str = "current_timestamp current_date current_time localtimestamp localtime";
const FROM_ENDS: &str = "select where group having order limit union intersect except returning";

#[derive(Debug, Clone, Default)]
pub struct Body {
    pub reads: Vec<Name>,
    pub writes: Vec<Write>,
    pub calls: Vec<Call>,
    pub operators: Vec<String>,
    /// Names that it assigns to. Those of a trigger's `NEW` are `new.column`, and the whole row is `new`.
    pub assigned: Vec<String>,
    /// The temporary tables that it creates.
    pub temporary_tables: Vec<String>,
    pub effects: Effects,
    pub reads_clock: bool,
    /// It changes the schema, or roles.
    pub changes_schema: bool,
    /// It may compute a column's values anew, by `ALTER COLUMN ... TYPE ... USING`.
    pub converts_columns: bool,
    /// It has an `EXCEPTION` section, so it may go on after a statement that failed on one shard only.
    pub catches_errors: bool,
    /// It runs SQL that could not be read.
    pub is_opaque: bool,
}

#[derive(Debug, Clone)]
pub struct Call {
    pub function: Name,
    pub arguments: Vec<Source>,
    /// The first argument, if it is a string constant.
    pub literal: Option<Vec<u8>>,
}

impl Body {
    pub fn of_text(text: &str) -> Self {
        let mut body = Self::default();
        body.read_text(text, 0);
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

    /// Reads up to a semicolon. In PL/pgSQL that may be several openers, such as `IF .. THEN`, and one statement.
    fn read(&mut self, code: &Statement, quoting: usize) {
        if bracket_depth(code) > MAX_BRACKETS {
            self.is_opaque = true;
            return;
        }
        // Whether each open bracket is within a FROM list.
        let mut in_from = vec![false];
        let (mut at, mut is_in_command) = (0, false);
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
    }

    /// Notes what a statement that starts at `at` does, and where to read on if part of it is to be skipped.
    fn read_command(&mut self, code: &Statement, at: usize) -> Option<usize> {
        if is_schema_change(code, at) {
            return Some(self.read_schema_change(code, at));
        }
        let (name, next) = code.qualified_name(at)?;
        if matches!(code.spelling(next), ":=" | "=" | "[") {
            self.assigned.push(dotted(name));
        } else if code.is_any(at, "set reset") {
            self.read_setting(code, at + 1);
        } else if code.is_word(at, "notify") {
            self.effects.notifies = true;
        } else if code.is_any(at, "listen load prepare do") {
            self.is_opaque = true;
        } else if code.is_word(at, "truncate") {
            let list = code.items(code.skip(at + 1, "table")..code.tokens.len());
            list.into_iter().for_each(|item| self.note_write(code, item.start, |_| WriteKind::Truncate));
            return Some(code.tokens.len());
        } else if let Some(view) = code.after(at, "refresh materialized view") {
            self.note_write(code, code.skip(view, "concurrently"), |_| WriteKind::Any);
        } else if code.is_word(at, "copy") {
            self.note_write(code, at + 1, |_| WriteKind::Any);
        } else if code.is_word(at, "return") && !returns_trigger_row(code, at + 1) {
            self.assigned.push("new".into());
        }
        None
    }

    fn read_schema_change(&mut self, code: &Statement, start: usize) -> usize {
        let end = code.tokens.len();
        let is_own_temporary =
            |at| code.name(at).is_some_and(|name| self.temporary_tables.iter().any(|own| *own == name));
        if created_temporary(code, start).is_some() || (start..end).any(is_own_temporary) {
            self.effects.temporary = true;
        } else {
            self.changes_schema = true;
        }
        self.converts_columns |=
            (start..end).any(|at| code.is_word(at, "type")) && (start..end).any(|at| code.is_word(at, "using"));
        let as_at = code.find_outer(start..end, |at| code.is_word(at, "as"));
        let is_filled = code.is_word(start, "create")
            && (start..as_at.min(start + 5)).any(|at| code.is_any(at, "table materialized"));
        if is_filled { as_at } else { end }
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
            let arguments = code.items(list).into_iter().map(|item| Source::of(code, item)).collect();
            self.calls.push(Call { function: name, arguments, literal });
        }
    }

    fn read_keyword(&mut self, code: &Statement, at: usize, quoting: usize) {
        let before = at.wrapping_sub(1);
        if let Some(table) = code.after(at, "insert into") {
            self.note_write(code, table, |next| row_writes::insert(code, next));
        } else if let Some(table) = code.after(at, "delete from") {
            self.note_write(code, table, |_| WriteKind::Delete);
        } else if let Some(table) = code.after(at, "merge into") {
            self.note_write(code, table, |_| WriteKind::Any);
        } else if let Some(list) = code.after(at, "update set") {
            let upsert = self.writes.last().map(|insert| Write {
                table: insert.table.clone(),
                kind: row_writes::update(code, list),
                conditions: Vec::new(),
            });
            self.writes.extend(upsert);
        } else if code.is_word(at, "update") && !code.is_any(before, "for key") {
            self.note_write(code, at + 1, |next| match (next..next + 4).find(|&at| code.is_word(at, "set")) {
                Some(set) => row_writes::update(code, set + 1),
                None => WriteKind::Any,
            });
        } else if code.is_any(at, "into for foreach") && !code.is_any(before, "insert merge") {
            let mut next = code.skip(at + 1, "strict");
            while let Some((name, end)) = code.qualified_name(next) {
                self.assigned.push(dotted(name));
                next = if code.is_symbol(end, ",") { end + 1 } else { usize::MAX };
            }
        } else if code.is_word(at, "execute") {
            self.read_dynamic(code, at + 1, quoting);
        } else if code.after(at, "exception when").is_some() {
            self.catches_errors = true;
        } else if code.is_any(at, CLOCK_WORDS) {
            self.reads_clock = true;
        }
    }

    fn note_write(&mut self, code: &Statement, at: usize, kind: impl FnOnce(usize) -> WriteKind) {
        if let Some((table, next)) = code.qualified_name(code.skip(at, "only")) {
            let kind = kind(next);
            let has_filter = matches!(kind, WriteKind::Update { .. } | WriteKind::Delete);
            let conditions = if has_filter { row_writes::conditions(code, next) } else { Vec::new() };
            self.writes.push(Write { table, kind, conditions });
        }
    }

    /// Reads the expression after `EXECUTE`. A constant is read as code. Of a template, only a schema change is known.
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
    let (name, _) =
        code.is_any(at, "temp temporary").then(|| code.qualified_name(code.skip(at + 2, "if not exists")))??;
    Some(name.name)
}

/// Whether `RETURN` gives nothing but a trigger's own `NEW`, `OLD` or NULL.
fn returns_trigger_row(code: &Statement, start: usize) -> bool {
    let allowed = "new old null coalesce case when then else end tg_op in";
    let is_allowed = |at| code.name(at).is_none() || code.is_any(at, allowed);
    (start..code.tokens.len()).all(is_allowed)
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

fn dotted(name: Name) -> String {
    match name.schema {
        Some(prefix) => format!("{prefix}.{}", name.name),
        None => name.name,
    }
}
