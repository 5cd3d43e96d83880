//! What the router must know of a statement to run its tables' triggers before it.

mod proposal;

pub use self::proposal::{Fields, Proposal, ProposedRow};
use crate::Context;
use crate::write_target::Storage;
use shardwire_catalog::{Oid, Relation, WriteCommand};
use shardwire_sql::lexer::Statement;
use shardwire_sql::parse::{self, Action, Assignment, Change, MergeAction, Name, Part};
use shardwire_sql::utility::{self, Copy, CopyDirection, CopySubject, Kind};

/// One kind of change that a statement makes to a table.
pub struct Target<'a> {
    pub table: &'a Relation,
    pub command: WriteCommand,
    /// The columns that an update sets.
    pub assigned: Vec<String>,
}

/// In the order in which their `BEFORE` triggers fire. A view that Postgres updates by itself stands for its table.
pub fn targets<'a>(statement: &Statement, context: &Context<'a>) -> Vec<Target<'a>> {
    let whole = |name: &Name, command| Some(Target { table: resolve(name, context)?, command, assigned: Vec::new() });
    if !statement.is_any(0, "copy truncate") {
        let query = parse::parse(statement).ok();
        let changes = query.iter().flat_map(|query| Part::Query(query).changes());
        return changes.flat_map(|change| of_change(change, context)).collect();
    }
    let Ok(utility) = utility::parse(statement) else { return Vec::new() };
    match &utility.kind {
        Kind::Copy(Copy { direction: CopyDirection::In, subject: CopySubject::Table { name, .. }, .. }) => {
            Vec::from_iter(whole(name, WriteCommand::Insert))
        }
        Kind::Truncate { .. } => {
            utility.relations.iter().filter_map(|name| whole(name, WriteCommand::Truncate)).collect()
        }
        _ => Vec::new(),
    }
}

/// The relation that each name in the statement could stand for, if it does not qualify another.
pub fn named_relations<'a>(statement: &Statement, context: &Context<'a>) -> Vec<&'a Relation> {
    let named = |at: usize| {
        let schema = statement.qualifier(at);
        context.catalog.relation(schema.as_deref(), &statement.name(at)?, context.search_path)
    };
    (0..statement.tokens.len()).filter(|at| !statement.is_symbol(at + 1, ".")).filter_map(named).collect()
}

fn resolve<'a>(name: &Name, context: &Context<'a>) -> Option<&'a Relation> {
    context.catalog.relation(name.schema.as_deref(), &name.name, context.search_path)
}

fn of_change<'a>(change: &Change, context: &Context<'a>) -> Vec<Target<'a>> {
    let Some(named) = resolve(&change.target.name, context) else { return Vec::new() };
    let (mut commands, mut set) = (Vec::new(), Vec::<&Assignment>::new());
    match &change.action {
        Action::Insert { upsert, .. } => {
            set.extend(upsert.iter().flat_map(|upsert| &upsert.set));
            commands.push(WriteCommand::Insert);
        }
        Action::Update { set: own, .. } => set.extend(own),
        Action::Delete { .. } => commands.push(WriteCommand::Delete),
        Action::Merge { arms, .. } => {
            for arm in arms {
                match &arm.action {
                    MergeAction::Insert { .. } => commands.push(WriteCommand::Insert),
                    MergeAction::Update(own) => set.extend(own),
                    MergeAction::Delete => commands.push(WriteCommand::Delete),
                    MergeAction::Nothing => {}
                }
            }
        }
    }
    commands.extend((!set.is_empty()).then_some(WriteCommand::Update));
    let is_set =
        |at: usize| set.iter().any(|it| named.columns.get(at).is_some_and(|own| it.columns.contains(&own.name)));
    let storage = Storage::of(named, context.catalog);
    let table = storage.as_ref().map_or(named, |storage| storage.table);
    let is_assigned = |at: usize| storage.as_ref().map_or_else(|| is_set(at), |storage| storage.shown(at).any(is_set));
    let assigned = table.columns.iter().enumerate().filter(|(at, _)| is_assigned(*at));
    let assigned: Vec<String> = assigned.map(|(_, column)| column.name.clone()).collect();
    let made = WriteCommand::ALL.into_iter().filter(|command| commands.contains(command));
    made.map(|command| Target { table, command, assigned: assigned.clone() }).collect()
}

impl Target<'_> {
    pub fn is(&self, table: Oid, command: WriteCommand) -> bool {
        (self.table.oid, self.command) == (table, command)
    }
}
