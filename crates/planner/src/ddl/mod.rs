//! Schema changes and other utility statements, classified from their tokens.
//!
//! Tokens only say where a statement must run. Whether shards can enforce its result is judged afterwards, from the
//! catalog that it leaves, so a statement that is misread here is still refused there.

mod alter_table;
mod concurrent;
mod dump;
mod fill;
mod procedure;
mod sequence;
mod server;
mod targets;

use std::ops::Range;

pub use self::concurrent::Concurrent;
pub use self::dump::DumpQuery;
pub use self::fill::Fill;
pub use self::sequence::SetSequence;
use super::splice::Edits;
use super::{Arguments, Context, Destination, Outline, Route, shard_list};
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{Distribution, ShardId, ShardMap, ShardSet};
use shardwire_catalog::phrases::{Phrases, QualifiedName};
use shardwire_catalog::{Effects, Oid, Relation, WriteCommand};
use shardwire_sql::lexer::{Kind, Statement};
use shardwire_sql::parse::Span;

const COMMANDS: &str = "create alter drop grant revoke comment security reassign import refresh truncate lock \
    vacuum analyze analyse cluster reindex checkpoint load do call";

#[derive(Debug)]
pub struct Ddl {
    pub action: Action,
    pub effects: Effects,
    /// It names something that the catalog lacks, or may.
    unknown_names: bool,
}

#[derive(Debug)]
pub enum Action {
    /// The home shard runs it as it is, and the catalog stays the same.
    AtHome(Access),
    Change(Change),
    Fill(Fill),
    Concurrent(Concurrent),
    /// `VACUUM` and its kin: each shard by itself, outside a transaction if the client is.
    Maintain {
        text: Text,
        in_transaction: Option<Text>,
    },
    Lock,
    /// With the parked sequences that it restarts.
    Truncate(Vec<Oid>),
    SetSequence(SetSequence),
    /// `SELECT last_value` from a spread sequence, or from all, and pg_dump's other questions.
    Dump(DumpQuery),
}

/// A statement that changes the catalog, in one transaction over its shards.
#[derive(Debug)]
pub struct Change {
    pub scope: Scope,
    pub text: Text,
    /// A table that must have no rows, and the refusal if it has.
    pub needs_empty: Option<(Oid, Error)>,
    /// A table whose keys it cuts to this many characters.
    pub key_limit: Option<(Oid, usize)>,
    /// Parked sequences whose limits it may narrow.
    pub unparks: Vec<Oid>,
    /// Whether it may have to be undone and run again, while the routers are held.
    pub is_repeatable: bool,
    /// It changes nothing that the router's catalog holds.
    pub is_unseen: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    EveryShard,
    /// One shard of each server, for roles and the like.
    EveryServer,
    /// The home shard, for the session's temporary objects.
    Temporary,
    /// Procedural code: what it does on the home shard shows where else it must run.
    Observed {
        is_opaque: bool,
        converts_columns: bool,
        /// It may do one thing on one shard and another on the next.
        may_diverge: bool,
    },
}

/// What each shard is sent.
#[derive(Debug)]
pub enum Text {
    Same(String),
    Differs {
        home: String,
        others: String,
    },
    /// Each shard puts the name of its own database in between.
    NamesDatabase {
        before: String,
        name: String,
        after: String,
    },
}

pub fn claims(statement: &Statement, context: &Context) -> bool {
    statement.is_any(0, COMMANDS) || statement.is_any(0, "select with") && query(statement, context).is_some()
}

pub fn route(statement: &Statement, context: &Context) -> Result<Route> {
    // A refusal waits for `plan`, so that Postgres can report a syntax error first.
    let mut route = Route::fixed(Destination::Distributed, Access::Write);
    if let Ok(ddl) = plan(statement, context) {
        route = match ddl.action {
            Action::AtHome(access) => Route::home(access),
            Action::Lock | Action::Maintain { .. } | Action::Dump(_) => {
                Route::fixed(Destination::Distributed, Access::Read)
            }
            _ => route,
        };
        (route.effects, route.unknown_names) = (ddl.effects, ddl.unknown_names);
    }
    let has_parameters = statement.tokens.iter().any(|token| token.kind == Kind::Parameter);
    route.describable = has_parameters || statement.is_any(0, "select call");
    route.reads_literals = true;
    route.alters_defaults = statement.is_word(0, "alter")
        && statement.is_any(1, "role user database")
        && (statement.is_any(3, "set reset") || statement.is_any(6, "set reset"));
    Ok(route)
}

pub fn plan(statement: &Statement, context: &Context) -> Result<Ddl> {
    if statement.is_any(0, "select with") {
        return query(statement, context).unwrap_or_else(|| Err(Error::internal("not a utility statement")));
    }
    if statement.is_any(0, "do call") {
        return procedure::plan(statement, context);
    }
    if let Some(action) = server::plan(statement, context)? {
        return Ok(action.into());
    }
    let is_temporary = targets::are_temporary(statement, context)?;
    let action = match statement.name(0).as_deref().unwrap_or_default() {
        "refresh" => Action::AtHome(Access::Write),
        _ if names_large_object(statement) => Action::AtHome(Access::Write),
        "lock" => lock(statement, context),
        "truncate" => return truncate(statement, context, is_temporary),
        "vacuum" | "analyze" | "analyse" | "cluster" | "reindex" | "checkpoint" if is_temporary => {
            Action::AtHome(Access::Write)
        }
        "vacuum" | "analyze" | "analyse" | "cluster" | "reindex" | "checkpoint" => {
            Action::Maintain { text: Text::of(statement), in_transaction: analyze_without_waiting(statement) }
        }
        _ => change(statement, context, is_temporary)?,
    };
    Ok(Ddl { effects: Effects { temporary: is_temporary, ..Effects::default() }, ..action.into() })
}

/// A bare `ANALYZE` locks catalogs that a server's databases share until the commit, so a shard would wait for its
/// neighbour.
fn analyze_without_waiting(statement: &Statement) -> Option<Text> {
    let is_bare = (0..statement.tokens.len()).all(|at| statement.is_any(at, "analyze analyse verbose"));
    is_bare.then(|| Text::Differs { home: statement.sql().into(), others: "ANALYZE (SKIP_LOCKED)".into() })
}

/// The few queries that act on the schema, or on sequences.
fn query(statement: &Statement, context: &Context) -> Option<Result<Ddl>> {
    let plain = || {
        sequence::plan(statement).map(Action::SetSequence).or_else(|| dump::plan(statement, context).map(Action::Dump))
    };
    (plain().map(|action| Ok(action.into())))
        .or_else(|| fill::select_into(statement, context))
        .or_else(|| procedure::changes_schema(statement, context).then(|| procedure::plan(statement, context)))
}

fn change(statement: &Statement, context: &Context, is_temporary: bool) -> Result<Action> {
    let scope = if is_temporary { Scope::Temporary } else { Scope::EveryShard };
    if let Some(action) = fill::create_as(statement, context, scope)? {
        return Ok(action);
    }
    if !is_temporary && let Some(concurrent) = concurrent::plan(statement, context) {
        return Ok(Action::Concurrent(concurrent));
    }
    let mut change = Change::new(scope, Text::of(statement));
    change.needs_empty = alter_table::check(statement, context)?;
    change.key_limit = alter_table::key_limit(statement, context);
    change.unparks = sequence::narrowed(statement, context);
    // An enum's new values can be used early only if they were added outside any savepoint.
    change.is_repeatable = !statement.is_word(1, "type");
    change.is_unseen = !is_temporary && is_unseen(statement);
    Ok(Action::Change(change))
}

fn is_unseen(statement: &Statement) -> bool {
    const PHRASES: [&str; 6] = ["comment on", "grant", "revoke", "create index", "create statistics", "alter default"];
    let end = statement.tokens.len();
    let does_more = |at| statement.is_symbol(at, ",") || statement.is_word(at, "rename");
    let sets_owner = statement.is_word(0, "alter")
        && statement.after(end.saturating_sub(3), "owner to").is_some()
        && statement.find_outer(0..end, does_more) == end;
    // The catalog holds what the expressions and the condition of an index call.
    let indexes_code = statement.after(0, "create index").is_some()
        && (0..end).filter(|&at| statement.is_symbol(at, "(") || statement.is_word(at, "where")).count() > 1;
    sets_owner || (!indexes_code && PHRASES.iter().any(|phrase| statement.after(0, phrase).is_some()))
}

/// Large objects live on the home shard.
fn names_large_object(statement: &Statement) -> bool {
    let on = statement.find_outer(0..usize::MAX, |at| statement.is_word(at, "on"));
    statement.after(0, "alter large object").is_some()
        || statement.is_any(0, "grant revoke comment security") && statement.after(on, "on large object").is_some()
}

fn lock(statement: &Statement, context: &Context) -> Action {
    let is_at_home = targets::listed(statement, 1).iter().all(|name| is_at_home(resolve(name, context)));
    if is_at_home { Action::AtHome(Access::Read) } else { Action::Lock }
}

fn truncate(statement: &Statement, context: &Context, is_temporary: bool) -> Result<Ddl> {
    let tables: Vec<_> = targets::listed(statement, 1).iter().map(|name| resolve(name, context)).collect();
    let mut effects = Effects { temporary: is_temporary, ..Effects::default() };
    for table in tables.iter().flatten() {
        table.write_fault(WriteCommand::Truncate).cloned().map_or(Ok(()), Err)?;
        effects.merge(&table.on_write(WriteCommand::Truncate).effects);
    }
    let restarts = (1..statement.tokens.len()).any(|at| statement.after(at, "restart identity").is_some());
    let action = if tables.iter().all(|table| is_at_home(*table)) {
        Action::AtHome(Access::Write)
    } else {
        Action::Truncate(sequence::parked_of(tables.into_iter().flatten().filter(|_| restarts), context))
    };
    Ok(Ddl { effects, ..action.into() })
}

/// Whether all the rows behind a name are known to lie on the home shard.
fn is_at_home(relation: Option<&Relation>) -> bool {
    relation.is_some_and(|relation| {
        let reads = relation.on_read.reach.reads;
        relation.distribution == Distribution::Unsharded && !reads.sharded && !reads.reference
    })
}

fn resolve<'a>(name: &QualifiedName, context: &Context<'a>) -> Option<&'a Relation> {
    context.catalog.relation(name.schema.as_deref(), &name.name, context.search_path)
}

/// The statement's text with these tokens replaced. An empty range inserts.
fn splice(statement: &Statement, edits: &[(Range<usize>, &str)]) -> String {
    let mut all = Edits::default();
    edits.iter().for_each(|(range, text)| all.replace(Span::new(range.start, range.end), *text));
    all.apply(statement)
}

impl From<Action> for Ddl {
    fn from(action: Action) -> Self {
        Self { action, effects: Effects::default(), unknown_names: false }
    }
}

impl Change {
    fn new(scope: Scope, text: Text) -> Self {
        Self {
            scope,
            text,
            needs_empty: None,
            key_limit: None,
            unparks: Vec::new(),
            is_repeatable: true,
            is_unseen: false,
        }
    }
}

impl Text {
    fn of(statement: &Statement) -> Self {
        Self::Same(statement.sql().into())
    }
}

impl Ddl {
    pub fn shards(&self, _: &Arguments, map: &ShardMap) -> ShardSet {
        match &self.action {
            Action::AtHome(_) | Action::Change(Change { scope: Scope::Temporary, .. }) => ShardSet::one(ShardId::HOME),
            Action::Dump(query) if query.positions.is_empty() => ShardSet::one(ShardId::HOME),
            _ => map.all_shards().clone(),
        }
    }

    pub fn outline(&self, map: &ShardMap) -> Outline {
        let all = shard_list(map.all_shards());
        Outline::new(match &self.action {
            Action::AtHome(_) => "Run on the home shard".into(),
            Action::Change(change) => match change.scope {
                Scope::EveryShard => format!("Change the schema of {all}, in one transaction"),
                Scope::EveryServer => format!("Change the servers of {all}, once each, in one transaction"),
                Scope::Temporary => "Change a temporary object on the home shard".into(),
                Scope::Observed { .. } => format!("Run on the home shard, and on {all} if it changes the schema"),
            },
            Action::Fill(_) => "Create the table empty, then insert the query's rows".into(),
            Action::Concurrent(_) | Action::Maintain { .. } => format!("Run on {all}, one by one"),
            Action::Lock => format!("Lock on {all}, in order"),
            Action::Truncate(_) => format!("Truncate on {all}, in one transaction"),
            Action::SetSequence(_) => "Set a sequence on each shard that draws from it".into(),
            Action::Dump(_) => "Read the catalog as one Postgres would have it".into(),
        })
    }
}
