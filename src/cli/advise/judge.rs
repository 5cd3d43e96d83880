//! Gives each statement the cost that the router's own planner would. Each shape is planned once, and each call is
//! routed by its own values. Where those were not recorded, different parameters are taken to hold different keys.

use std::collections::BTreeMap;

use foldhash::HashMap;
use serde::Serialize;

use super::Sample;
use super::source::{MARKER, SourceDatabase};
use crate::cli::explain::{describe, plan_by};
use shardwire_base::error::{Error, Result};
use shardwire_base::wire::{Format, Parameter};
use shardwire_base::{sqlstate, type_oid};
use shardwire_catalog::RelationKind;
use shardwire_planner::{self as planner, Arguments, Context, Destination, Kind, Route};
use shardwire_sql::command::Command;
use shardwire_sql::lexer::{Lexed, OwnedStatement, Statement};
use shardwire_sql::redact::without_values;

/// How many sets of made-up keys are routed. Two keys share a shard at most half the time, so they are unlikely to do
/// so in every trial.
const TRIALS: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cost {
    SingleShard,
    Merged,
    Gathered,
    DistributedWrite,
    SchemaChange,
    Refused,
    /// Postgres itself rejects the text, or the source lacks something that it names.
    NotPlanned,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Tally {
    pub calls: u64,
    pub millis: f64,
}

/// The calls of one shape that have one cost.
#[derive(Clone, Serialize)]
pub struct Finding {
    pub cost: Cost,
    #[serde(flatten)]
    pub tally: Tally,
    /// The statement's text, without its values.
    pub sql: String,
    pub reasons: Vec<String>,
}

#[derive(Default)]
pub struct Workload {
    pub costs: BTreeMap<Cost, Tally>,
    /// `BEGIN`, `SET`, catalog queries and all else that uses none of the application's objects.
    pub housekeeping: Tally,
    /// The findings by shape and cost, leaving out calls that need only one shard.
    pub findings: HashMap<(u128, Cost), Finding>,
}

pub struct Judge<'s> {
    source: &'s SourceDatabase,
    routes: HashMap<u128, Result<Route>>,
    /// The cost of each shape when it needs several shards.
    verdicts: HashMap<u128, Cost>,
    workload: Workload,
}

impl Tally {
    pub fn add(&mut self, other: Self) {
        (self.calls, self.millis) = (self.calls.saturating_add(other.calls), self.millis + other.millis);
    }
}

impl<'s> Judge<'s> {
    pub fn new(source: &'s SourceDatabase) -> Self {
        Self { source, routes: HashMap::default(), verdicts: HashMap::default(), workload: Workload::default() }
    }

    pub fn into_workload(self) -> Workload {
        self.workload
    }

    pub async fn add(&mut self, sample: &Sample) -> Result<()> {
        let Ok(lexed) = Lexed::new(&sample.sql) else {
            self.workload
                .costs
                .entry(Cost::NotPlanned)
                .or_default()
                .add(Tally { calls: sample.calls, millis: sample.millis });
            return Ok(());
        };
        let tally = Tally { calls: sample.calls, millis: sample.millis / lexed.statements().len() as f64 };
        let parameter =
            |value: &Option<String>| Parameter { value: value.clone().map(Into::into), format: Format::Text };
        let parameters: Vec<_> = sample.parameters.iter().map(parameter).collect();
        for statement in lexed.statements() {
            let body = match Command::parse(&statement) {
                None => 0..statement.tokens.len(),
                Some(Command::Prepare { body, .. }) => body,
                Some(Command::Declare(declare)) => declare.query,
                Some(Command::TwoPhase) => {
                    let why = "the router commits in two phases by itself";
                    self.note(&statement, Cost::Refused, tally, vec![why.into()]);
                    continue;
                }
                Some(_) => {
                    self.workload.housekeeping.add(tally);
                    continue;
                }
            };
            self.judge(&OwnedStatement::new(statement.slice(body))?.statement(), &parameters, tally).await;
        }
        match self.source.session.is_closed() {
            true => Err(Error::new(sqlstate::CONNECTION_FAILURE, "lost the connection to the source")),
            false => Ok(()),
        }
    }

    async fn judge(&mut self, statement: &Statement<'_>, parameters: &[Parameter], tally: Tally) {
        let context = self.source.context();
        let known =
            self.routes.remove(&statement.shape).filter(|known| !known.as_ref().is_ok_and(|r| r.reads_literals));
        let routed = known.unwrap_or_else(|| planner::route(statement, &context));
        match &routed {
            Ok(route) if route.describable && route.unknown_names => {
                self.note(statement, Cost::NotPlanned, tally, vec!["it names something that the source lacks".into()]);
            }
            Ok(route) if is_single_shard(route, statement, parameters, &context) => {
                match route.describable && route.colos == 0 && is_housekeeping(statement, &context) {
                    true => self.workload.housekeeping.add(tally),
                    false => self.workload.costs.entry(Cost::SingleShard).or_default().add(tally),
                }
            }
            Ok(route) => {
                let (cost, reasons) = match self.verdicts.get(&statement.shape) {
                    Some(&cost) => (cost, Vec::new()),
                    None => self.plan(statement, route).await.unwrap_or_else(|error| verdict_of(&error)),
                };
                self.verdicts.insert(statement.shape, cost);
                self.note(statement, cost, tally, reasons);
            }
            Err(error) => {
                let (cost, reasons) = verdict_of(error);
                self.note(statement, cost, tally, reasons);
            }
        }
        self.routes.insert(statement.shape, routed);
    }

    async fn plan(&self, statement: &Statement<'_>, route: &Route) -> Result<(Cost, Vec<String>)> {
        if route.calls_routines {
            return Ok((Cost::Gathered, vec!["the router steps through a routine that needs several shards".into()]));
        }
        let types = if route.describable { self.parameter_types(statement).await? } else { Vec::new() };
        let cost =
            match plan_by(self.source.planning(statement, types), &[], &self.source.session, MARKER).await?.kind() {
                Kind::Merge | Kind::Explain => Cost::Merged,
                Kind::Gather => Cost::Gathered,
                Kind::Write | Kind::Copy => Cost::DistributedWrite,
                Kind::Ddl => Cost::SchemaChange,
            };
        Ok((cost, reasons(route, cost)))
    }

    /// Asks Postgres for the parameter types. A constant that `pg_stat_statements` made a parameter may have lost its
    /// type, and is then taken for text.
    async fn parameter_types(&self, statement: &Statement<'_>) -> Result<Vec<u32>> {
        let mut types = vec![0; parameter_count(statement)];
        loop {
            let error = match describe(statement.sql(), &types, &self.source.session).await {
                Ok(description) => return Ok(description.parameter_types),
                Err(error) => error,
            };
            let number = error.message().rsplit_once('$').and_then(|(_, number)| number.parse::<usize>().ok());
            match number
                .filter(|_| error.code() == sqlstate::INDETERMINATE_DATATYPE)
                .and_then(|number| types.get_mut(number.checked_sub(1)?))
            {
                Some(untyped @ 0) => *untyped = type_oid::TEXT,
                _ => return Err(error),
            }
        }
    }

    fn note(&mut self, statement: &Statement<'_>, cost: Cost, tally: Tally, reasons: Vec<String>) {
        self.workload.costs.entry(cost).or_default().add(tally);
        let new = || Finding { cost, tally: Tally::default(), sql: without_values(statement), reasons };
        self.workload.findings.entry((statement.shape, cost)).or_insert_with(new).tally.add(tally);
    }
}

fn verdict_of(error: &Error) -> (Cost, Vec<String>) {
    // Class 54 is that of the router's limits.
    let is_refusal = error.code() == sqlstate::FEATURE_NOT_SUPPORTED || error.code().starts_with("54");
    let reasons = [b'M', b'H'].iter().filter_map(|&field| Some(error.field(field)?.into_owned()));
    (if is_refusal { Cost::Refused } else { Cost::NotPlanned }, reasons.collect())
}

fn reasons(route: &Route, cost: Cost) -> Vec<String> {
    let Some(footprint) = route.footprint() else {
        return Vec::from_iter(
            (cost == Cost::DistributedWrite).then(|| "it is a COPY, or writes a reference table".into()),
        );
    };
    let unkeyed = footprint.scans.iter().filter(|scan| scan.keys == planner::Keys::All);
    let mut reasons = Vec::from_iter(unkeyed.map(|scan| match scan.purpose {
        planner::Purpose::Find => format!("{} has no condition on its key", scan.table),
        planner::Purpose::Store => format!("{} is given computed keys", scan.table),
    }));
    reasons.dedup();
    reasons.extend(footprint.needs_home.then(|| "it also uses something that only shard 0 has".into()));
    reasons.extend((footprint.colos() > 1).then(|| "its tables are in different colos".into()));
    if reasons.is_empty() {
        reasons.push("it names several keys; a call needs one shard only if they all lie on it".into());
    }
    reasons
}

/// Whether the statement reads system tables, as drivers and this command do, or uses none of the application's
/// objects.
fn is_housekeeping(statement: &Statement<'_>, Context { catalog, search_path, .. }: &Context<'_>) -> bool {
    let mut uses_own_objects = false;
    for (at, name) in (0..statement.tokens.len()).filter_map(|at| Some((at, statement.name(at)?))) {
        let schema = statement.qualifier(at);
        let relation = catalog.relation(schema.as_deref(), &name, search_path);
        if name.starts_with("pg_stat_statements") || relation.is_some_and(|found| found.kind == RelationKind::System) {
            return true;
        }
        let functions = catalog.functions(schema.as_deref(), &name, search_path);
        uses_own_objects |= relation.is_some() || functions.iter().any(|found| !found.is_built_in());
    }
    !uses_own_objects
}

fn parameter_count(statement: &Statement<'_>) -> usize {
    (0..statement.tokens.len()).filter_map(|at| statement.parameter(at)).max().unwrap_or(0).min(u16::MAX.into())
}

fn is_single_shard(route: &Route, statement: &Statement<'_>, recorded: &[Parameter], context: &Context<'_>) -> bool {
    let fits = |parameters: &[Parameter]| {
        route.destination(&Arguments { statement, parameters, types: &[] }, context.map) != Destination::Distributed
    };
    let count = parameter_count(statement);
    // A string of 32 digits is valid as a text, integer or uuid key. The keys in an array are unknown, so it may need
    // any shard.
    let made_up = |trial| Vec::from_iter((0..count).map(|at| Parameter::text(format!("{:032}", trial * count + at))));
    if count <= recorded.len() { fits(recorded) } else { (0..TRIALS).all(|trial| fits(&made_up(trial))) }
}
