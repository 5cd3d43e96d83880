//! Lists what a body in SQL or PL/pgSQL names and does, from its syntax trees. It may list too much, never too little.

use std::ops::Range;

use crate::phrases::{Phrases, QualifiedName};
use crate::{Effects, WriteCommand};
use shardwire_sql::command::Command;
use shardwire_sql::lexer::{Kind as TokenKind, Lexed, OwnedStatement, Statement};
use shardwire_sql::parse::{self, Action, Expr, ExprKind, Name, Part, Query, Table};
use shardwire_sql::plpgsql::{self, Code, Declaration};
use shardwire_sql::utility::{self, Kind, ServerCommand, Utility};

/// How deep SQL may lie in the strings of other SQL.
const MAX_QUOTING: usize = 3;
/// Code that creates more temporary tables counts as changing the schema.
const MAX_TEMPORARY_TABLES: usize = 100;
const CLOCK_WORDS: [&str; 5] = ["current_timestamp", "current_date", "current_time", "localtimestamp", "localtime"];
const QUERY_WORDS: &str = "select with values table insert update delete merge";
const SCHEMA_WORDS: &str = "create alter drop grant revoke comment security reassign import";
const ANY_CHANGE: &[WriteCommand] = &[WriteCommand::Insert, WriteCommand::Update, WriteCommand::Delete];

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
    /// It has an `EXCEPTION` section, so it may go on after a statement that failed on one shard only.
    pub catches_errors: bool,
    /// It runs SQL that could not be read.
    pub is_opaque: bool,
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
    /// Reads a PL/pgSQL block, or else SQL statements.
    pub fn of_text(text: &str) -> Self {
        let mut reader = BodyReader::default();
        let Ok(lexed) = Lexed::new(text) else { return Self { is_opaque: true, ..Self::default() } };
        let is_block = |first: Statement| first.is_any(0, "declare begin") || matches!(first.spelling(0), "<<" | "#");
        if !lexed.statements().next().is_some_and(is_block) {
            reader.statements(text, 0);
        } else if let Ok(program) = plpgsql::parse(text) {
            let declarations =
                program.block.all_blocks().flat_map(|block| &block.declarations).filter_map(Declaration::code);
            declarations
                .chain(program.block.all_steps().flat_map(|step| step.kind.code()))
                .for_each(|code| reader.code(code));
            reader.body.catches_errors = program.block.all_blocks().any(|block| !block.handlers.is_empty());
        } else {
            reader.body.is_opaque = true;
        }
        // Text that is run may have been put together anywhere in the body.
        let mut strings =
            lexed.statements().flat_map(|code| (0..code.tokens.len()).filter_map(move |at| code.string(at)));
        reader.body.changes_schema |= reader.body.is_opaque && strings.any(|text| starts_schema_change(&text));
        reader.finish()
    }

    /// Reads part of a statement as an expression or a query.
    pub fn of_tokens(statement: &Statement, range: Range<usize>) -> Self {
        let mut reader = BodyReader::default();
        let first = range.clone().find(|&at| !statement.is_symbol(at, "(")).unwrap_or(range.start);
        let is_whole =
            first == range.start || statement.inside(range.start).is_some_and(|inner| inner.end + 1 == range.end);
        let sql = statement.slice(range);
        reader.code(if statement.is_any(first, QUERY_WORDS) && is_whole {
            Code::Statement(sql)
        } else {
            Code::Expression(sql)
        });
        reader.finish()
    }
}

#[derive(Default)]
struct BodyReader {
    body: CodeBody,
    /// For each schema change, the relations that it acts on. A body often drops its temporary table before it creates it.
    changed: Vec<Vec<Name>>,
}

impl BodyReader {
    fn finish(mut self) -> CodeBody {
        let is_own = |name: &Name| self.body.temporary_tables.contains(&name.name);
        self.body.changes_schema |= self.changed.iter().any(|names| names.is_empty() || !names.iter().all(is_own));
        self.body
    }

    fn code(&mut self, code: Code) {
        match code {
            Code::Expression(sql) => self.statements(&format!("SELECT {sql}"), 0),
            Code::Statement(sql) => self.statements(sql, 0),
            Code::Dynamic(sql) => {
                let text = OwnedStatement::new(sql).ok().filter(|text| text.statement().tokens.len() == 1);
                match text.as_ref().and_then(|text| text.statement().string(0)) {
                    Some(constant) => self.statements(&String::from_utf8_lossy(&constant), 1),
                    None => {
                        self.body.is_opaque = true;
                        self.code(Code::Expression(sql));
                    }
                }
            }
        }
    }

    fn statements(&mut self, text: &str, quoting: usize) {
        match Lexed::new(text).ok().filter(|_| quoting <= MAX_QUOTING) {
            Some(lexed) => lexed.statements().for_each(|statement| self.statement(&statement, quoting)),
            None => self.body.is_opaque = true,
        }
    }

    fn statement(&mut self, code: &Statement, quoting: usize) {
        let (effects, end) = (&mut self.body.effects, code.tokens.len());
        match Command::parse(code) {
            Some(Command::Set { names, .. }) => effects.settings.extend(names),
            Some(Command::Reset { name: Some(name), .. }) => effects.settings.push(name),
            Some(Command::Reset { name: None, .. }) => effects.unknown_settings = true,
            Some(Command::Notify { .. }) => effects.notifies = true,
            Some(Command::Declare(declare)) => self.statements(code.slice(declare.query), quoting + 1),
            Some(
                Command::Listen(_)
                | Command::Prepare { .. }
                | Command::Execute { .. }
                | Command::Discard(_)
                | Command::Malformed,
            ) => self.body.is_opaque = true,
            Some(_) => {}
            None if code.is_word(0, "call") => self.statements(&format!("SELECT {}", code.slice(1..end)), quoting),
            None if code.is_word(0, "explain") => {
                let start =
                    code.find_outer(1..end, |at| code.is_any(at, QUERY_WORDS) || code.is_any(at, "create execute"));
                self.body.is_opaque |= start == end;
                self.statements(code.slice(start..end), quoting + 1);
            }
            None => match parse::parse(code) {
                Ok(query) => self.query(code, &query),
                Err(_) => match utility::parse(code) {
                    Ok(utility) => self.utility(code, utility, quoting),
                    Err(_) => self.every_name(code),
                },
            },
        }
    }

    fn query(&mut self, code: &Statement, query: &Query) {
        let (root, body) = (Part::Query(query), &mut self.body);
        body.reads.extend(root.tables().map(|table| qualified(&table.name)));
        for change in root.changes() {
            let commands = match change.action {
                Action::Insert { upsert: Some(_), .. } => &ANY_CHANGE[..2],
                Action::Insert { .. } => &[WriteCommand::Insert],
                Action::Update { .. } => &[WriteCommand::Update],
                Action::Delete { .. } => &[WriteCommand::Delete],
                Action::Merge { .. } => ANY_CHANGE,
            };
            body.writes.push(Write { table: qualified(&change.target.name), commands });
        }
        for (query, lock) in root.queries().flat_map(|query| query.locks.iter().map(move |lock| (query, lock))) {
            let called =
                |table: &Table| table.alias.as_ref().and_then(|it| it.name.clone()).unwrap_or(table.name.name.clone());
            let tables = || Part::Query(query).tables();
            // `OF` spares the other tables, if it is sure to name tables and no subquery.
            let is_listed =
                !lock.tables.is_empty() && lock.tables.iter().all(|name| tables().any(|table| called(table) == *name));
            let locked = tables().filter(|table| !is_listed || lock.tables.contains(&called(table)));
            body.locked.extend(locked.map(|table| qualified(&table.name)));
        }
        for expr in root.exprs() {
            match &expr.kind {
                ExprKind::Call(call) if CLOCK_WORDS.iter().any(|word| call.name.is_built_in(word)) => {
                    body.reads_clock = true
                }
                ExprKind::Call(call) => {
                    let literal = expr.args.first().and_then(|first| string_constant(code, first));
                    body.calls.push(CodeCall { function: qualified(&call.name), literal });
                }
                ExprKind::Operator(symbol) => body.operators.extend(symbol.rsplit('.').next().map(String::from)),
                _ => {}
            }
        }
    }

    fn utility(&mut self, code: &Statement, utility: Utility, quoting: usize) {
        let (Utility { kind, created, relations, unproved_names, .. }, end) = (utility, code.tokens.len());
        let write = |commands| relations.iter().map(move |name| Write { table: qualified(name), commands });
        match kind {
            Kind::Select(_) => return self.every_name(code),
            Kind::Do { .. } | Kind::Copy(_) | Kind::Server(ServerCommand::Load) => return self.body.is_opaque = true,
            Kind::Truncate { .. } => return self.body.writes.extend(write(&[WriteCommand::Truncate])),
            Kind::Lock | Kind::Maintain | Kind::AnalyzeAll => {
                return self.body.reads.extend(relations.iter().map(qualified));
            }
            Kind::Refresh => {
                let view = code.qualified_name(code.skip(3, "concurrently"));
                return self.body.writes.extend(view.map(|(table, _)| Write { table, commands: ANY_CHANGE }));
            }
            Kind::SelectInto(_) => self.every_name(code),
            Kind::CreateAs(ref create) => self.statements(code.slice(create.query.range()), quoting + 1),
            // The body may go on to read the view.
            Kind::CreateView => self.body.reads.extend(relations.iter().map(qualified)),
            _ => {}
        }
        self.body.is_opaque |= !unproved_names.is_empty() && code.find_outer(0..end, |at| code.is_word(at, "as")) < end;
        match created.filter(|created| created.is_temporary && self.body.temporary_tables.len() < MAX_TEMPORARY_TABLES)
        {
            Some(created) => {
                self.body.temporary_tables.push(created.name.name);
                self.body.effects.temporary = true;
            }
            None => self.changed.push(if matches!(kind, Kind::CreateAs(_)) { Vec::new() } else { relations }),
        }
    }

    /// For a statement that no parser can read. Any name in it may be a table or a function.
    fn every_name(&mut self, code: &Statement) {
        let (body, tokens) = (&mut self.body, 0..code.tokens.len());
        let has_any = |words| tokens.clone().any(|at| code.is_any(at, words));
        let changes_rows = has_any("insert update delete merge truncate");
        body.changes_schema |= code.is_any(0, SCHEMA_WORDS);
        body.reads_clock |= CLOCK_WORDS.into_iter().any(has_any);
        body.operators.extend(
            tokens.clone().filter(|&at| code.kind(at) == Some(TokenKind::Operator)).map(|at| code.spelling(at).into()),
        );
        for (name, next) in tokens
            .clone()
            .filter(|&at| !code.is_symbol(at.wrapping_sub(1), "."))
            .filter_map(|at| code.qualified_name(at))
        {
            body.calls.extend(code.is_symbol(next, "(").then(|| CodeCall { function: name.clone(), literal: None }));
            body.writes.extend(changes_rows.then(|| Write { table: name.clone(), commands: ANY_CHANGE }));
            body.reads.push(name);
        }
    }
}

fn qualified(name: &Name) -> QualifiedName {
    QualifiedName { schema: name.schema.clone(), name: name.name.clone() }
}

fn string_constant(code: &Statement, expr: &Expr) -> Option<Vec<u8>> {
    match (&expr.kind, &expr.args[..]) {
        (ExprKind::Value(at), _) => code.string(*at).map(Into::into),
        (ExprKind::Cast(target), [inner]) if !target.has_modifier => string_constant(code, inner),
        _ => None,
    }
}

fn starts_schema_change(text: &[u8]) -> bool {
    let mut words = text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    let mut is_next = |choices: &str| {
        words.next().is_some_and(|word| choices.split(' ').any(|it| word.eq_ignore_ascii_case(it.as_bytes())))
    };
    is_next(SCHEMA_WORDS) && !is_next("temp temporary")
}
