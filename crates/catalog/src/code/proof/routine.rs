//! Takes a body in SQL or PL/pgSQL apart into the queries that it runs and the variables that they set.
//!
//! Control flow is dropped, so a proof holds for every order of the steps. An expression becomes a `SELECT`, as it
//! does in Postgres, and a statement that is not understood is kept as it is, for the parser to reject.

use foldhash::{HashMap, HashSet};

use shardwire_sql::lexer::{Lexed, OwnedStatement, Statement};
pub use shardwire_sql::plpgsql::Path;
use shardwire_sql::plpgsql::{self, Code, Declaration, Loop, Program, TypeName, VariableConflict};

/// The variable that stands for what `RETURN` gives.
pub const RESULT: &str = "return value";
/// Bounds the aliases of one routine. Named parameters count as aliases of `$n`, and Postgres allows 100 of those.
const MOST_ALIASES: usize = 200;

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
    /// Whether it opens a cursor that may outlast it.
    pub opens_cursor: bool,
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
        let (mut routine, lexed) = (Self::default(), Lexed::new(text).ok()?);
        for (name, number) in parameters.iter().zip(1..).filter(|(name, _)| !name.is_empty()) {
            routine.add_alias(name.clone(), format!("${number}"));
        }
        if is_plpgsql {
            routine.read_program(&plpgsql::parse(text).ok()?);
            routine.counts_rows =
                lexed.statements().any(|code| (0..code.tokens.len()).any(|at| code.is_any(at, "found row_count")));
        } else {
            lexed.statements().for_each(|code| routine.add(StepKind::Query, as_query(code.sql()), Vec::new()));
        }
        (routine.alias_count <= MOST_ALIASES).then_some(routine)
    }

    fn read_program(&mut self, program: &Program) {
        self.conflict_rule = program.conflict.map(|rule| match rule {
            VariableConflict::Error => "error".into(),
            VariableConflict::UseColumn => "use_column".into(),
            VariableConflict::UseVariable => "use_variable".into(),
        });
        for block in program.block.all_blocks() {
            self.labels.extend(block.label.clone());
            block.declarations.iter().for_each(|declaration| self.read_declaration(declaration));
        }
        program.block.all_steps().for_each(|step| self.read_step(&step.kind));
    }

    fn read_declaration(&mut self, declaration: &Declaration) {
        let name = declaration.name.clone();
        match &declaration.kind {
            plpgsql::Declared::Alias(original) => {
                self.variables.push((name.clone(), Declared::Any));
                let quoted = original
                    .iter()
                    .map(|part| if part.starts_with('$') { part.clone() } else { shardwire_sql::quote::name(part) });
                let (sql, targets) =
                    (format!("SELECT {}", quoted.collect::<Vec<_>>().join(".")), vec![vec![name.clone()]]);
                self.steps.push(RoutineStep { sql, targets, kind: StepKind::Assignment });
                self.add_alias(name, original.last().cloned().unwrap_or_default());
            }
            plpgsql::Declared::Cursor(cursor) => {
                let names = cursor.parameters.iter().map(|(name, _)| name.clone()).chain([name]);
                self.variables.extend(names.map(|name| (name, Declared::Unknown)));
                self.add(StepKind::Query, cursor.query.clone(), Vec::new());
            }
            plpgsql::Declared::Variable { of, collation, default, .. } => {
                self.variables
                    .push((name.clone(), declared(of).filter(|_| collation.is_none()).unwrap_or(Declared::Unknown)));
                if let Some(value) = default.as_ref().filter(|value| !value.eq_ignore_ascii_case("null")) {
                    self.add(StepKind::Assignment, format!("SELECT {value}"), vec![vec![name]]);
                }
            }
        }
    }

    fn read_step(&mut self, step: &plpgsql::StepKind) {
        use plpgsql::StepKind as Step;
        // What the step's first piece of code assigns to, and the variables that get values which are not known.
        let (mut kind, mut targets, mut unknown) = (StepKind::Query, Vec::new(), Vec::new());
        match step {
            Step::Assign { target, selectors, .. } if selectors.is_empty() => {
                (kind, targets) = (StepKind::Assignment, vec![target.clone()])
            }
            Step::Assign { target, .. } => unknown.push(target.clone()),
            Step::Return(Some(value)) if is_trigger_row(value) => return,
            Step::Return(_) | Step::ReturnNext(_) => {
                (kind, targets) = (StepKind::Assignment, vec![vec![RESULT.into()]])
            }
            Step::Run { targets: into, .. } if !into.is_empty() => targets.clone_from(into),
            Step::Run { .. } | Step::Perform(_) => kind = StepKind::Command,
            Step::Call(sql) => {
                (kind, targets) =
                    (StepKind::Call, OwnedStatement::new(sql).map(|it| named(&it.statement())).unwrap_or_default())
            }
            Step::Diagnostics { items, .. } => unknown.extend(items.iter().map(|(target, _)| target.clone())),
            Step::Fetch { targets: into, .. } => unknown.clone_from(into),
            Step::Open { .. } => self.opens_cursor = true,
            Step::Loop { label, kind, .. } => {
                self.labels.extend(label.clone());
                match kind {
                    Loop::Rows { targets: into, .. } => targets.clone_from(into),
                    Loop::Array { targets: into, .. } => unknown.clone_from(into),
                    Loop::Range { name, .. } | Loop::Cursor { name, .. } => unknown.push(vec![name.clone()]),
                    Loop::Forever | Loop::While(_) => {}
                }
            }
            _ => {}
        }
        for code in step.code() {
            let sql = match code {
                Code::Expression(sql) => format!("SELECT {sql}"),
                Code::Statement(sql) => as_query(sql),
                // No query can be made of it, but what it uses can be listed.
                Code::Dynamic(sql) => format!("BEGIN EXECUTE {sql}; END"),
            };
            self.add(std::mem::replace(&mut kind, StepKind::Query), sql, std::mem::take(&mut targets));
        }
        if !unknown.is_empty() {
            self.add(StepKind::Query, String::new(), unknown);
        }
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

/// A `CALL` as the `SELECT` of its procedure, and any other statement as it is.
fn as_query(sql: &str) -> String {
    let call = OwnedStatement::new(sql).ok().filter(|text| text.statement().is_word(0, "call"));
    call.map_or(sql.into(), |text| format!("SELECT {}", text.statement().slice(1..text.statement().tokens.len())))
}

/// Every variable that the arguments of a `CALL` could name.
fn named(code: &Statement) -> Vec<Path> {
    let starts = (2..code.tokens.len()).filter(|&at| !code.is_symbol(at - 1, "."));
    starts.map(|at| path(code, at).0).filter(|path| !path.is_empty()).collect()
}

fn declared(of: &TypeName) -> Option<Declared> {
    use crate::phrases::Phrases;
    let text = match of {
        TypeName::Like { path, is_array } => return (!is_array).then(|| Declared::Like(path.clone())),
        TypeName::Sql(sql) => OwnedStatement::new(sql).ok()?,
    };
    let code = text.statement();
    let (name, next) = path(&code, 0);
    let end = code.skip(next, "varying");
    // A value that is too long for `varchar(n)` is an error, and is not cut short.
    (code.inside(end).map_or(end, |modifier| modifier.end + 1) == code.tokens.len()).then(|| match end > next {
        true if !code.is_word(0, "bit") => Declared::Type(vec!["varchar".into()]),
        _ if code.is_word(0, "record") => Declared::Any,
        _ => Declared::Type(name),
    })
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

/// Whether the expression gives nothing but a trigger's own `NEW`, `OLD` or NULL.
fn is_trigger_row(sql: &str) -> bool {
    let allowed = "new old null coalesce case when then else end tg_op in";
    let is_plain =
        |code: Statement| (0..code.tokens.len()).all(|at| code.name(at).is_none() || code.is_any(at, allowed));
    OwnedStatement::new(sql).is_ok_and(|text| is_plain(text.statement()))
}
