//! Proves that a trigger, and all that it calls, uses only rows that lie on the shard where it fires.
//!
//! A use of a sharded table is *tied* if its conditions make its key equal to the key of the row that fired the
//! trigger, directly or through joins, variables and arguments. What cannot be read or proved is not tied.

mod changes;
mod keyed;
mod queries;
mod routine;
mod rule;
mod scope;
mod sources;
mod variables;

use std::fmt;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};

use self::queries::{Prover, QueryOutput};
use self::routine::{RESULT, Routine, RoutineStep, StepKind};
use self::scope::{FromColumn, Scope, Tie, Value};
use self::variables::{Shape, VariableConflict, Variables};
use super::{CodeBody, Node, Resolver};
use crate::{Catalog, Oid, Relation, WriteCommand, rows};
use shardwire_sql::lexer::{Lexed, OwnedStatement, Statement};
use shardwire_sql::parse::{self, Query};

/// The most passes that the proof of one trigger may take, over its function and all that this calls.
const MOST_PASSES: usize = 500;

/// Why a trigger is not known to stay on its shard.
#[derive(Debug, Clone)]
pub enum Unproved {
    ChangesKey(String),
    /// It reads, updates or deletes rows of this table under any key.
    Untied(String),
    /// It stores a row of this table under any key.
    Misplaced(String),
    /// It stores a row of this table under the key of `NEW` on a delete, or of `OLD` on an insert, which is NULL.
    NullKey(String),
    /// The code named here uses a sharded table in a way that the proof cannot follow.
    Unreadable(String),
}

/// A call of a function, with what is known of each of its arguments.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Invocation {
    function: Oid,
    arguments: Vec<Argument>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Argument {
    name: Option<String>,
    value: Value,
}

/// The trigger and its table. Only the trigger's own function has this context; the functions that it calls do not.
#[derive(Clone, Copy)]
struct Firing<'a> {
    trigger: &'a rows::TriggerRow,
    table: &'a Relation,
}

/// A function's steps, each parsed if the proof needs that.
struct Parsed {
    routine: Routine,
    steps: Vec<ParsedStep>,
    catches_errors: bool,
}

struct ParsedStep {
    body: CodeBody,
    uses_sharded: bool,
    query: Option<(OwnedStatement, Query)>,
}

/// Proves triggers, and parses each function once however many triggers call it.
pub struct Proofs<'a> {
    catalog: &'a Catalog,
    parsed: HashMap<Oid, Option<Rc<Parsed>>>,
    passes: usize,
    /// A table without `NOT NULL` on its key, into which the present trigger inserts.
    nullable_target: Option<String>,
}

impl<'a> Proofs<'a> {
    pub fn new(catalog: &'a Catalog) -> Self {
        Self { catalog, parsed: HashMap::default(), passes: 0, nullable_target: None }
    }

    /// Proves one trigger. `table` is the sharded or reference table that it is on.
    pub fn prove(&mut self, trigger: &'a rows::TriggerRow, table: &'a Relation) -> Result<(), Unproved> {
        (self.passes, self.nullable_target) = (0, None);
        let first = Invocation { function: trigger.function, arguments: Vec::new() };
        let calls = self.function(&first, Some(Firing { trigger, table }))?;
        self.calls(calls)?;
        match self.nullable_target.take() {
            Some(target) if self.lacks_row(trigger) => Err(Unproved::NullKey(target)),
            _ => Ok(()),
        }
    }

    /// Whether a policy's expression uses only rows that have the key of the row that it judges.
    pub fn prove_policy(&mut self, table: &'a Relation, expression: &str) -> bool {
        const ROW: &str = "#row";
        let sql = format!(
            "SELECT FROM (SELECT \"{ROW}\".*) AS {} WHERE {expression}",
            shardwire_sql::quote::name(&table.name)
        );
        self.prove_for_rows(table, &[ROW], &sql).is_ok()
    }

    /// Proves a statement in which these names stand for rows of the table that lie on this shard.
    fn prove_for_rows(&mut self, table: &'a Relation, rows: &[&str], sql: &str) -> Result<(), Unproved> {
        let (catalog, unreadable) = (self.catalog, || Unproved::Unreadable(format!("\"{}\"", excerpt(sql))));
        let owned = OwnedStatement::new(sql).map_err(|_| unreadable())?;
        let query = parse::parse(&owned.statement()).map_err(|_| unreadable())?;
        let symbols = CodeBody::of_text(sql).operators;
        let mut operators = symbols.iter().flat_map(|symbol| catalog.user.operators.named(symbol));
        if operators.any(|operator| operator.behavior.reach.touches().sharded) {
            return Err(unreadable());
        }
        let (mut fields, key) = (FromColumn::all_of(catalog, table), table.key().map(|(_, key)| &key.name));
        fields.iter_mut().filter(|field| field.name.as_ref() == key).for_each(|key| key.tie = Some(Tie::Row));
        let mut variables = Variables::default();
        for &row in rows {
            variables.declare(row, Shape::Row(table));
            variables.assign(catalog, &[row.to_owned()], Value::Row(fields.clone()));
        }
        let mut prover =
            Prover::new(Scope { catalog, variables: &variables, code: owned.statement(), levels: Vec::new() }, None);
        self.passes = 0;
        prover.statement(&query, false)?;
        self.calls(prover.calls)
    }

    /// Proves these calls, and all that they make.
    fn calls(&mut self, mut pending: Vec<Invocation>) -> Result<(), Unproved> {
        let mut seen = HashSet::default();
        while let Some(call) = pending.pop() {
            if seen.insert(call.clone()) {
                pending.extend(self.function(&call, None)?);
            }
        }
        Ok(())
    }

    /// Whether the trigger fires on an event that has no `NEW`, or no `OLD`, and its function cannot tell.
    fn lacks_row(&self, trigger: &rows::TriggerRow) -> bool {
        let source = self.catalog.function_row(trigger.function).and_then(|row| row.source.as_deref());
        let Some(lexed) = source.and_then(|source| Lexed::new(source).ok()) else { return false };
        let mentions = |words| lexed.statements().any(|code| (0..code.tokens.len()).any(|at| code.is_any(at, words)));
        trigger.is_for_each_row()
            && ((trigger.fires_on(WriteCommand::Delete) && !mentions("old tg_op"))
                || (trigger.fires_on(WriteCommand::Insert) && !mentions("new tg_op")))
    }

    /// Proves a function's own statements, and returns the calls that are left to prove.
    fn function(&mut self, call: &Invocation, firing: Option<Firing<'a>>) -> Result<Vec<Invocation>, Unproved> {
        let catalog = self.catalog;
        let uses_sharded = catalog.graph.total(Node::Call(call.function)).behavior.reach.touches().sharded;
        let Some(row) = catalog.function_row(call.function) else { return Ok(Vec::new()) };
        let unreadable = || Unproved::Unreadable(format!("function \"{}\"", row.name));
        let is_compiled = catalog.graph.total(Resolver(catalog).uses(&row.uses)).behavior.reach.touches().sharded;
        let Some(parsed) = self.parse(row).filter(|_| !is_compiled) else {
            return if uses_sharded { Err(unreadable()) } else { Ok(Vec::new()) };
        };
        let mut variables = self.variables(row, &parsed.routine, call, firing);
        // A pass can only forget facts about variables. Once one forgets none, the result holds for any order of the
        // steps.
        let outcome = loop {
            self.passes += 1;
            if self.passes > MOST_PASSES {
                return Err(unreadable());
            }
            variables.has_changed = false;
            let outcome = self.pass(&parsed, &mut variables, firing);
            if !variables.has_changed {
                break outcome;
            }
        };
        if let Some(Firing { trigger, table }) = firing
            && let Some((_, key)) = table.key().filter(|_| trigger.stores_row())
            && !["new", "old", RESULT].iter().all(|row| variables.holds_key(row, &key.name))
        {
            return Err(Unproved::ChangesKey(key.name.clone()));
        }
        outcome
    }

    fn parse(&mut self, row: &rows::FunctionRow) -> Option<Rc<Parsed>> {
        let catalog = self.catalog;
        let read = || {
            let text = row.source.as_deref().filter(|_| matches!(row.language.as_str(), "sql" | "plpgsql"))?;
            let names: Vec<_> = numbered_parameters(row).map(|(name, _)| name.to_owned()).collect();
            let routine = Routine::read(text, row.language == "plpgsql", &names)?;
            let parse = |step: &RoutineStep| {
                let body = CodeBody::of_text(&step.sql);
                let uses_sharded = catalog.graph.total(Resolver(catalog).body(&body)).behavior.reach.touches().sharded;
                let is_needed = uses_sharded || !step.targets.is_empty() || !body.reads.is_empty();
                let mut operators = body.operators.iter().flat_map(|symbol| catalog.user.operators.named(symbol));
                let is_needed = is_needed && !operators.any(|operator| operator.behavior.reach.touches().sharded);
                let owned = is_needed.then(|| OwnedStatement::new(&step.sql).ok()).flatten();
                // The parser would read `EXECUTE '...'` as a literal of a type named `execute`, and see no table in it.
                let owned = owned.filter(|owned| !has_dynamic_sql(&owned.statement()));
                let query = owned.and_then(|owned| parse::parse(&owned.statement()).ok().map(|query| (owned, query)));
                ParsedStep { body, uses_sharded, query }
            };
            let steps = routine.steps.iter().map(parse).collect();
            Some(Rc::new(Parsed { routine, steps, catches_errors: CodeBody::of_text(text).catches_errors }))
        };
        self.parsed.entry(row.oid).or_insert_with(read).clone()
    }

    fn variables(
        &self,
        row: &rows::FunctionRow,
        routine: &Routine,
        call: &Invocation,
        firing: Option<Firing<'a>>,
    ) -> Variables<'a> {
        let catalog = self.catalog;
        let mut variables = Variables::default();
        variables.conflict = match routine.conflict_rule.as_deref() {
            _ if row.language == "sql" => VariableConflict::Column,
            Some("use_column") => VariableConflict::Column,
            Some("use_variable") => VariableConflict::Variable,
            _ => VariableConflict::Either,
        };
        let mut given = Vec::new();
        if let Some(Firing { trigger, table }) = firing {
            let mut fields = FromColumn::all_of(catalog, table);
            let key = table.key().filter(|_| trigger.is_for_each_row()).map(|(_, key)| &key.name);
            fields.iter_mut().filter(|field| field.name.as_ref() == key).for_each(|key| key.tie = Some(Tie::Row));
            given.extend(
                ["new", "old", RESULT].map(|name| (name.to_owned(), Shape::Row(table), Value::Row(fields.clone()))),
            );
        }
        let mut inputs = row.argument_types.iter().enumerate();
        for ((name, is_input), number) in numbered_parameters(row).zip(1..) {
            let (shape, value) = match is_input.then(|| inputs.next()).flatten() {
                Some((input, &oid)) => {
                    // A procedure's caller passes its output parameters too.
                    let position = if row.kind == 'p' { number - 1 } else { input };
                    let by_name = call.arguments.iter().find(|argument| argument.name.as_deref() == Some(name));
                    let argument = by_name.or(call.arguments.get(position).filter(|argument| argument.name.is_none()));
                    (Shape::of_type(catalog, oid), argument.map(|argument| argument.value.clone()).unwrap_or_default())
                }
                None => (Shape::Other, Value::Unknown),
            };
            given.extend([name.to_owned(), format!("${number}")].map(|name| (name, shape, value.clone())));
        }
        given.iter().for_each(|(name, shape, _)| variables.declare(name, *shape));
        variables.declare_all(catalog, routine);
        given.into_iter().for_each(|(name, _, value)| variables.assign(catalog, &[name], value));
        variables.labels = routine.labels.iter().chain([&row.name]).cloned().collect();
        variables
    }

    fn pass(
        &mut self,
        parsed: &Parsed,
        variables: &mut Variables<'a>,
        firing: Option<Firing<'a>>,
    ) -> Result<Vec<Invocation>, Unproved> {
        let catalog = self.catalog;
        let (mut calls, mut problem) = (Vec::new(), None);
        // If every shard runs its own part of a statement, `FOUND`, `ROW_COUNT` and an exception handler see only that
        // part.
        let may_share = !parsed.routine.counts_rows && !parsed.catches_errors;
        for (step, ParsedStep { body, uses_sharded, query }) in parsed.routine.steps.iter().zip(&parsed.steps) {
            let is_transition = |name: &str| firing.is_some_and(|firing| firing.is_transition_table(name));
            let matters = *uses_sharded || body.reads.iter().any(|table| is_transition(&table.name));
            let outcome = match query {
                Some((owned, query)) => {
                    let scope = Scope { catalog, variables, code: owned.statement(), levels: Vec::new() };
                    let mut prover = Prover::new(scope, firing);
                    let outcome = prover.statement(query, may_share && step.kind == StepKind::Command);
                    calls.append(&mut prover.calls);
                    self.nullable_target = prover.nullable_target.or(self.nullable_target.take());
                    outcome
                }
                None if may_share && firing.is_some_and(Firing::is_on_every_shard) && is_truncate(&step.sql) => {
                    continue;
                }
                None => Err(Unproved::Unreadable(format!("\"{}\"", excerpt(&step.sql)))),
            };
            let rows = outcome.unwrap_or_else(|unproved| {
                problem = problem.take().or(matters.then_some(unproved));
                QueryOutput::unknown()
            });
            match step.kind {
                StepKind::Assignment => {
                    step.targets.iter().for_each(|target| variables.assign(catalog, target, rows.first.clone()));
                }
                StepKind::Call if !self.has_outputs(body) => {}
                StepKind::Call => variables.assign_row(catalog, &step.targets, &Value::Unknown),
                _ => variables.assign_row(catalog, &step.targets, &rows.source.row()),
            }
        }
        problem.map_or(Ok(calls), Err)
    }

    fn has_outputs(&self, call: &CodeBody) -> bool {
        let procedures = call.calls.iter().flat_map(|call| Resolver(self.catalog).functions(&call.function));
        let mut rows = procedures.filter_map(|procedure| self.catalog.function_row(procedure.oid));
        rows.any(|row| row.argument_modes.iter().flatten().any(|mode| matches!(mode, 'o' | 'b')))
    }
}

impl Firing<'_> {
    /// Whether the name is a transition table (`REFERENCING NEW TABLE` or `OLD TABLE`) of a sharded table, and so holds
    /// one shard's rows only.
    fn is_transition_table(self, name: &str) -> bool {
        self.table.key().is_some() && self.trigger.transition_tables.iter().flatten().any(|own| own == name)
    }

    /// Whether every shard fires the trigger whenever one does.
    fn is_on_every_shard(self) -> bool {
        let fires_on_rows =
            [WriteCommand::Insert, WriteCommand::Update, WriteCommand::Delete].map(|on| self.trigger.fires_on(on));
        self.table.key().is_none() || !fires_on_rows.contains(&true)
    }
}

/// The name of each parameter that has a number, and whether it is an input. SQL numbers only the inputs.
fn numbered_parameters(row: &rows::FunctionRow) -> impl Iterator<Item = (&str, bool)> {
    let count = row.argument_modes.as_ref().map_or(row.argument_types.len(), Vec::len);
    let parameters = (0..count).map(|at| {
        let name = row.argument_names.as_ref().and_then(|names| names.get(at));
        let mode = row.argument_modes.as_ref().and_then(|modes| modes.get(at));
        (name.map_or("", String::as_str), !matches!(mode, Some('o' | 't')))
    });
    parameters.filter(|&(_, is_input)| is_input || row.language != "sql")
}

fn has_dynamic_sql(code: &Statement) -> bool {
    (0..code.tokens.len()).any(|at| code.is_word(at, "execute"))
}

fn is_truncate(sql: &str) -> bool {
    OwnedStatement::new(sql).is_ok_and(|owned| owned.statement().is_word(0, "truncate"))
}

fn excerpt(sql: &str) -> String {
    sql.split_whitespace().flat_map(|word| " ".chars().chain(word.chars())).skip(1).take(60).collect()
}

impl fmt::Display for Unproved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ChangesKey(key) => write!(f, "may change the shard key \"{key}\" after the row was routed"),
            Self::Untied(table) => write!(f, "may need rows of \"{table}\" that lie on another shard"),
            Self::Misplaced(table) => write!(f, "may write a row of \"{table}\" whose key belongs to another shard"),
            Self::NullKey(table) => write!(f, "stores a row of \"{table}\" with a NULL key when NEW or OLD is absent"),
            Self::Unreadable(what) => write!(f, "uses a sharded table in {what}, which the router cannot follow"),
        }
    }
}
