//! Takes a body in SQL or PL/pgSQL apart into the queries that it runs and the variables that they set.
//!
//! Control flow is dropped, so a proof holds for every order of the steps. An expression becomes a `SELECT`, as it
//! does in Postgres, and a statement that is not understood is kept as it is, for the parser to reject.

use std::ops::Range;

use foldhash::{HashMap, HashSet};

use crate::phrases::Phrases;
use shardwire_sql::lexer::{Kind, Lexed, Statement};

/// The variable that stands for what `RETURN` gives.
pub const RESULT: &str = "return value";
/// Bounds the aliases of one routine. Named parameters count as aliases of `$n`, and Postgres allows 100 of those.
const MOST_ALIASES: usize = 200;

/// A variable, or a field of one, as it is written: `total`, `new.id` or `label.total`.
pub type Path = Vec<String>;

#[derive(Default)]
pub struct Routine {
    pub steps: Vec<RoutineStep>,
    /// Each declaration. A name has several if an inner block hides an outer one's variable.
    pub variables: Vec<(String, Declared)>,
    pub labels: HashSet<String>,
    /// The word after `#variable_conflict`.
    pub conflict_rule: Option<String>,
    /// Whether it asks how many rows a statement found.
    pub counts_rows: bool,
    /// For each name, the other names of the same variable.
    aliases: HashMap<String, Vec<String>>,
    alias_count: usize,
}

pub struct RoutineStep {
    pub sql: String,
    /// The variables that receive its columns. An empty `sql` gives them unknown values.
    pub targets: Vec<Path>,
    pub kind: StepKind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum StepKind {
    /// The routine uses its rows, or stores them as `INTO` does.
    Query,
    /// Its one value is assigned.
    Assignment,
    /// The routine ignores any rows that it returns.
    Command,
    /// `CALL`, which assigns to its targets only if the procedure has output parameters.
    Call,
}

#[derive(Clone, PartialEq)]
pub enum Declared {
    /// The name of a type, or of a table before `%ROWTYPE`.
    Type(Path),
    /// What stands before `%TYPE`.
    Like(Path),
    /// It takes the type of whatever is assigned to it.
    Any,
    Unknown,
}

impl Routine {
    /// `parameters` has the names of `$1`, `$2` and so on; the name of an unnamed one is empty.
    pub fn read(text: &str, is_plpgsql: bool, parameters: &[String]) -> Option<Self> {
        let mut routine = Self::default();
        for (name, number) in parameters.iter().zip(1..).filter(|(name, _)| !name.is_empty()) {
            routine.add_alias(name.clone(), format!("${number}"));
        }
        let mut is_declaring = false;
        for code in Lexed::new(text).ok()?.statements() {
            if !is_plpgsql {
                let start = code.skip(0, "call");
                let sql = if start > 0 { select(&code, start..code.tokens.len()) } else { code.sql().into() };
                routine.push(sql, Vec::new());
                continue;
            }
            routine.counts_rows |= (0..code.tokens.len()).any(|at| code.is_any(at, "found row_count"));
            let mut at = 0;
            while let Some(next) = routine.read_opener(&code, at, &mut is_declaring) {
                at = next;
            }
            match is_declaring {
                _ if at >= code.tokens.len() => {}
                true => routine.read_declaration(&code, at),
                false => routine.read_statement(&code, at),
            }
        }
        (routine.alias_count <= MOST_ALIASES).then_some(routine)
    }

    /// Reads what may come before a statement without a semicolon, such as `IF .. THEN`, and gives the position after.
    fn read_opener(&mut self, code: &Statement, at: usize, is_declaring: &mut bool) -> Option<usize> {
        if code.is_symbol(at, "#") {
            if code.is_word(at + 1, "variable_conflict") {
                self.conflict_rule = code.name(at + 2).map(Into::into);
            }
            return Some(at + 3);
        }
        if code.is_symbol(at, "<<") {
            self.labels.extend(code.name(at + 1).map(String::from));
            return Some(at + 3);
        }
        if code.is_any(at, "declare begin") {
            *is_declaring = code.is_word(at, "declare");
            return Some(at + 1);
        }
        if *is_declaring || assignment(code, at).is_some() {
            return None;
        }
        if code.is_any(at, "else loop exception") {
            return Some(at + 1);
        }
        if code.is_any(at, "for foreach") {
            let (targets, next) = paths(code, at + 1);
            let (start, end) = (find(code, next, "in") + 1, find(code, next, "loop"));
            if code.is_word(at, "for") && (code.is_symbol(start, "(") || is_query(code, start)) {
                self.push(code.slice(start..end).into(), targets);
            } else {
                self.push(select(code, code.skip(code.skip(start, "reverse"), "array")..end), Vec::new());
                self.push(String::new(), targets);
            }
            return Some(end + 1);
        }
        let end = match code.name(at).filter(|_| code.kind(at) == Some(Kind::Word))?.as_ref() {
            "if" | "elsif" | "elseif" | "when" => find(code, at, "then"),
            "while" => find(code, at, "loop"),
            "case" => find(code, at, "when"),
            _ => return None,
        };
        self.push(select(code, at + 1..end), Vec::new());
        Some(if code.is_word(at, "case") { end } else { end + 1 })
    }

    fn read_declaration(&mut self, code: &Statement, at: usize) {
        let (name, end) = (code.name(at).unwrap_or_default().into_owned(), code.tokens.len());
        if let Some(original) = code.after(at + 1, "alias for") {
            self.variables.push((name.clone(), Declared::Any));
            let (sql, targets) = (select(code, original..end), vec![vec![name.clone()]]);
            self.steps.push(RoutineStep { sql, targets, kind: StepKind::Assignment });
            self.add_alias(name, path(code, original).0.pop().unwrap_or_default());
        } else if let Some(next) = code.after(code.skip(code.skip(at + 1, "no"), "scroll"), "cursor") {
            let parameters = code.inside(next).map(|list| code.leading_names(list)).unwrap_or_default();
            self.variables.extend(parameters.into_iter().chain([name]).map(|name| (name, Declared::Unknown)));
            self.push(code.slice(find(code, next, "for is") + 1..end).into(), Vec::new());
        } else {
            let start = code.skip(at + 1, "constant");
            let value = code.find_outer(start..end, |at| is_assignment(code, at) || code.is_word(at, "default"));
            self.variables.push((name.clone(), declared(code, start..find(code, start, "not").min(value))));
            if value < end && code.after(value + 1, "null") != Some(end) {
                self.add(StepKind::Assignment, select(code, value + 1..end), vec![vec![name]]);
            }
        }
    }

    fn read_statement(&mut self, code: &Statement, at: usize) {
        let end = code.tokens.len();
        if let Some((target, next)) = assignment(code, at) {
            if code.is_symbol(next, "[") {
                self.push(select(code, at..end), Vec::new());
                return self.push(String::new(), vec![target]);
            }
            return self.add(StepKind::Assignment, select(code, next + 1..end), vec![target]);
        }
        let rest = match code.name(at).as_deref().unwrap_or_default() {
            "end" => return,
            "perform" => return self.add(StepKind::Command, format!("SELECT {}", code.slice(at + 1..end)), Vec::new()),
            "get" => return self.push(String::new(), named(code, at + 2..end)),
            "call" => return self.add(StepKind::Call, select(code, at + 1..end), named(code, at + 2..end)),
            "return" if code.is_word(at + 1, "query") => return self.push(code.slice(at + 2..end).into(), Vec::new()),
            "return" if !is_trigger_row(code, at + 1) => {
                let value = select(code, code.skip(at + 1, "next")..end);
                return self.add(StepKind::Assignment, value, vec![vec![RESULT.into()]]);
            }
            "return" => return,
            "open" if find(code, at, "for") < end => {
                return self.push(code.slice(find(code, at, "for") + 1..end).into(), Vec::new());
            }
            "raise" if code.is_any(at + 1, "debug log info notice warning exception") => at + 2,
            "raise" | "assert" | "open" => at + 1,
            "exit" | "continue" => find(code, at, "when") + 1,
            _ => return self.read_query(code, at),
        };
        self.push(select(code, code.skip(rest, "using")..end), Vec::new());
    }

    fn read_query(&mut self, code: &Statement, start: usize) {
        let end = code.tokens.len();
        let is_into = |&at: &usize| code.is_word(at, "into") && !code.is_any(at.wrapping_sub(1), "insert merge");
        let Some(into) = (start..end).find(is_into) else {
            return self.add(StepKind::Command, code.slice(start..end).into(), Vec::new());
        };
        let (targets, next) = paths(code, code.skip(into + 1, "strict"));
        self.push(format!("{} {}", code.slice(start..into), code.slice(next..end)), targets);
    }

    fn push(&mut self, sql: String, targets: Vec<Path>) {
        self.add(StepKind::Query, sql, targets);
    }

    /// An assignment also changes the variable under its other names.
    fn add(&mut self, kind: StepKind, sql: String, targets: Vec<Path>) {
        let mut renamed = Vec::new();
        for target in &targets {
            for (at, name) in target.iter().enumerate() {
                let others = self.aliases.get(name).into_iter().flatten();
                renamed.extend(others.map(|other| [std::slice::from_ref(other), &target[at + 1..]].concat()));
            }
        }
        if kind == StepKind::Call {
            return self.steps.push(RoutineStep { sql, targets: [targets, renamed].concat(), kind });
        }
        self.steps.push(RoutineStep { sql, targets, kind });
        self.steps.extend((!renamed.is_empty()).then(|| RoutineStep { sql: String::new(), targets: renamed, kind }));
    }

    fn add_alias(&mut self, name: String, original: String) {
        self.alias_count += 1;
        if self.alias_count > MOST_ALIASES {
            return;
        }
        let mut names: Vec<String> = self.aliases.get(&original).into_iter().flatten().cloned().collect();
        names.push(original);
        names.sort_unstable();
        names.dedup();
        names.iter().for_each(|other| self.aliases.entry(other.clone()).or_default().push(name.clone()));
        self.aliases.entry(name).or_default().extend(names);
    }
}

/// Every variable that these tokens could name.
fn named(code: &Statement, range: Range<usize>) -> Vec<Path> {
    let starts = range.filter(|&at| !code.is_symbol(at.wrapping_sub(1), "."));
    starts.map(|at| path(code, at).0).filter(|path| !path.is_empty()).collect()
}

/// A query for the expressions in this range, which the syntax of `RAISE` or of a loop may separate.
fn select(code: &Statement, range: Range<usize>) -> String {
    let has_join = range.clone().any(|at| code.is_word(at, "join"));
    let is_separator = |at| code.is_symbol(at, "..") || !has_join && code.is_word(at, "using");
    let (mut parts, mut start) = (Vec::new(), range.start);
    while start < range.end {
        let end = code.find_outer(start..range.end, is_separator);
        parts.push(code.slice(start..end));
        start = end + 1;
    }
    format!("SELECT {}", parts.join(", "))
}

fn declared(code: &Statement, range: Range<usize>) -> Declared {
    let (name, mut next) = path(code, range.start);
    if code.is_word(next, "varying") {
        next += 1;
    }
    // A value that is too long for `varchar(n)` is an error, and is not cut short.
    next = code.inside(next).map_or(next, |modifier| modifier.end + 1);
    match range.end.checked_sub(next) {
        Some(0) if code.is_word(range.start, "record") => Declared::Any,
        Some(0) if code.is_word(range.start + 1, "varying") => Declared::Type(vec!["varchar".into()]),
        Some(0) => Declared::Type(name),
        Some(2) if code.is_word(next + 1, "rowtype") => Declared::Type(name),
        Some(2) if code.is_word(next + 1, "type") => Declared::Like(name),
        _ => Declared::Unknown,
    }
}

fn find(code: &Statement, start: usize, words: &str) -> usize {
    code.find_outer(start..usize::MAX, |at| code.is_any(at, words) && !code.is_symbol(at.wrapping_sub(1), "."))
}

fn is_query(code: &Statement, at: usize) -> bool {
    code.is_any(at, "select with values table insert update delete merge")
}

fn is_assignment(code: &Statement, at: usize) -> bool {
    code.is_symbol(at, ":=") || code.is_symbol(at, "=")
}

/// The target of an assignment that starts here, and the position after it.
fn assignment(code: &Statement, at: usize) -> Option<(Path, usize)> {
    let (target, next) = path(code, at);
    (!target.is_empty() && (is_assignment(code, next) || code.is_symbol(next, "["))).then_some((target, next))
}

fn path(code: &Statement, mut at: usize) -> (Path, usize) {
    let mut parts = Vec::new();
    while let Some(part) = code.name(at).map(String::from).or_else(|| code.parameter(at).map(|n| format!("${n}"))) {
        parts.push(part);
        if !code.is_symbol(at + 1, ".") {
            return (parts, at + 1);
        }
        at += 2;
    }
    (parts, at)
}

fn paths(code: &Statement, mut at: usize) -> (Vec<Path>, usize) {
    let mut list = Vec::new();
    loop {
        let (target, next) = path(code, at);
        list.push(target);
        if !code.is_symbol(next, ",") {
            return (list, next);
        }
        at = next + 1;
    }
}

/// Whether the rest of the statement gives nothing but a trigger's own `NEW`, `OLD` or NULL.
fn is_trigger_row(code: &Statement, start: usize) -> bool {
    let allowed = "new old null coalesce case when then else end tg_op in";
    (start..code.tokens.len()).all(|at| code.name(at).is_none() || code.is_any(at, allowed))
}
