//! Schema changes and other utility statements, planned from their syntax trees.
//!
//! The tree only says where a statement must run. Whether shards can enforce its result is judged afterwards, from the
//! catalog that it leaves.

mod alter_table;
mod concurrent;
mod dump;
mod fill;
mod foreign_keys;
pub(crate) mod introspection;
mod procedure;
mod sequence;
mod sequence_views;
mod server;
mod targets;

pub use self::concurrent::Concurrent;
pub use self::dump::DumpQuery;
pub use self::fill::Fill;
pub use self::foreign_keys::{AlteredKeys, LateValidation};
pub use self::sequence::SetSequence;
use super::splice::Edits;
use super::{Arguments, Context, Destination, Outline, Route, shard_list, unreadable};
use crate::write_target::catalog_write_refusal;
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{Distribution, ShardId, ShardMap, ShardSet};
use shardwire_catalog::{Effects, Oid, Relation, WriteCommand};
use shardwire_sql::lexer::{self, Statement};
use shardwire_sql::parse::{Name, Span};
use shardwire_sql::utility::{self, Kind, Level, Utility};

const COMMANDS: &str = "create alter drop grant revoke comment security reassign import refresh truncate lock \
    vacuum analyze analyse cluster reindex checkpoint load do call";

#[derive(Debug)]
pub struct Ddl {
    pub action: Action,
    pub effects: Effects,
    /// It names something that the catalog lacks, or may.
    unknown_names: bool,
    /// It changes the settings that new connections start with.
    alters_defaults: bool,
}

#[derive(Debug)]
pub enum Action {
    /// The home shard runs it as it is, and the catalog stays the same.
    AtHome(Access),
    Change(Change),
    Fill(Fill),
    /// Of a materialized view that reads a sharded table.
    Refresh {
        view: Oid,
        is_concurrent: bool,
    },
    Concurrent(Concurrent),
    /// `VACUUM` and its kin: each shard by itself, outside a transaction if the client is.
    Maintain {
        text: Text,
        in_transaction: Option<Text>,
    },
    Lock,
    Truncate {
        text: Text,
        /// The parked sequences that it restarts.
        restarted: Vec<Oid>,
    },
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
    /// How to run it if a shard cannot validate a foreign key by itself.
    pub late_validation: Option<LateValidation>,
    pub altered_keys: AlteredKeys,
    /// Parked sequences whose limits it may narrow.
    pub unparks: Vec<Oid>,
    /// Whether it may have to be undone and run again, while the routers are held.
    pub is_repeatable: bool,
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
    statement.is_any(0, COMMANDS) || query(statement, context).is_some()
}

pub fn route(statement: &Statement, context: &Context) -> Result<Route> {
    // A refusal waits for `plan`, so that Postgres can report a syntax error first.
    let mut route = Route::fixed(Destination::Distributed, Access::Write);
    if let Ok(ddl) = plan(statement, context) {
        route = match ddl.action {
            Action::AtHome(access) if !ddl.effects.needs_router() => Route::home(access),
            Action::Lock | Action::Maintain { .. } | Action::Dump(_) => {
                Route::fixed(Destination::Distributed, Access::Read)
            }
            _ => route,
        };
        (route.effects, route.unknown_names) = (ddl.effects, ddl.unknown_names);
        route.alters_defaults = ddl.alters_defaults;
    }
    let has_parameters = statement.tokens.iter().any(|token| token.kind == lexer::Kind::Parameter);
    route.describable = has_parameters || statement.is_any(0, "select with call");
    route.reads_literals = true;
    Ok(route)
}

pub fn plan(statement: &Statement, context: &Context) -> Result<Ddl> {
    if !statement.is_any(0, COMMANDS) {
        return query(statement, context).unwrap_or_else(|| Err(Error::internal("not a utility statement")));
    }
    let utility = parse(statement)?;
    if let Kind::Do { .. } | Kind::Call(_) = utility.kind {
        return procedure::plan(statement, &utility.kind, context);
    }
    if let Some(action) = server::plan(statement, &utility, context)? {
        return Ok(Ddl { alters_defaults: matches!(utility.kind, Kind::SetDefault), ..action.into() });
    }
    let is_temporary = targets::are_temporary(&utility, context)?;
    let tables = || utility.relations.iter().map(|name| resolve(name, context));
    let action = match utility.kind {
        _ if utility.level == Level::LargeObject => Action::AtHome(Access::Write),
        Kind::Refresh => return Ok(fill::refresh(statement, context)),
        Kind::Lock if tables().all(is_at_home) => Action::AtHome(Access::Read),
        Kind::Lock => Action::Lock,
        Kind::Truncate { restarts_identity } => {
            return truncate(statement, tables().collect(), restarts_identity, is_temporary, context);
        }
        Kind::Maintain if is_temporary => Action::AtHome(Access::Write),
        Kind::Maintain => Action::Maintain { text: Text::of(statement), in_transaction: None },
        // It locks catalogs that a server's databases share until the commit, so a shard would wait for its neighbour.
        Kind::AnalyzeAll => Action::Maintain {
            text: Text::of(statement),
            in_transaction: Some(Text::Differs {
                home: statement.sql().into(),
                others: "ANALYZE (SKIP_LOCKED)".into(),
            }),
        },
        _ => change(statement, &utility, context, is_temporary)?,
    };
    Ok(Ddl { effects: Effects { temporary: is_temporary, ..Effects::default() }, ..action.into() })
}

fn parse(statement: &Statement) -> Result<Utility> {
    utility::parse(statement).map_err(|problem| unreadable::utility_refusal(statement, problem))
}

/// The few queries that act on the schema, or on sequences. A look at the tokens spares all others a second parse.
fn query(statement: &Statement, context: &Context) -> Option<Result<Ddl>> {
    let shown =
        || sequence_views::plan(statement, context).or_else(|| introspection::as_users_wrote(statement, context));
    special_query(statement, context).or_else(|| Some(Ok(Action::Dump(shown()?).into())))
}

fn special_query(statement: &Statement, context: &Context) -> Option<Result<Ddl>> {
    let is_special =
        sequence::may_set(statement) || dump::is_known(statement) || procedure::may_call(statement, context);
    if !(statement.is_word(0, "select") && is_special || fill::may_select_into(statement)) {
        return None;
    }
    let utility = match parse(statement) {
        Ok(utility) => utility,
        Err(refusal) => return Some(Err(refusal)),
    };
    match &utility.kind {
        Kind::SelectInto(into) => Some(fill::select_into(statement, into, utility.created.as_ref()?, context)),
        Kind::Select(select) if select.only_calls.as_ref().is_some_and(|to| procedure::changes_schema(to, context)) => {
            Some(procedure::plan(statement, &utility.kind, context))
        }
        Kind::Select(select) => (sequence::plan(statement, select).map(Action::SetSequence))
            .or_else(|| dump::plan(statement, select, context).map(Action::Dump))
            .map(|action| Ok(action.into())),
        _ => None,
    }
}

fn change(statement: &Statement, utility: &Utility, context: &Context, is_temporary: bool) -> Result<Action> {
    let scope = if is_temporary { Scope::Temporary } else { Scope::EveryShard };
    if let (Kind::CreateAs(create), Some(created)) = (&utility.kind, &utility.created) {
        return fill::create_as(statement, create, &created.name, context, scope);
    }
    if !is_temporary && let Some(concurrent) = concurrent::plan(statement, &utility.kind, context) {
        return Ok(Action::Concurrent(concurrent));
    }
    let mut change = Change::new(scope, Text::of(statement));
    if let Some(target) = utility.relations.first().and_then(|name| resolve(name, context)) {
        if let Kind::AlterTable(actions) = &utility.kind {
            change.needs_empty = alter_table::check(statement, target, actions, context);
            change.late_validation = foreign_keys::late_validation(statement, target, actions, context);
            change.altered_keys = foreign_keys::altered(statement, target, context);
            change.key_limit = alter_table::key_limit(target, actions);
        }
        change.unparks = sequence::narrowed(target, &utility.kind, context);
    }
    // An enum's new values can be used early only if they were added outside any savepoint.
    change.is_repeatable = !matches!(utility.kind, Kind::DefineType);
    Ok(Action::Change(change))
}

fn truncate<'a>(
    statement: &Statement,
    mut tables: Vec<Option<&'a Relation>>,
    restarts: bool,
    is_temporary: bool,
    context: &Context<'a>,
) -> Result<Ddl> {
    let mut edits = Edits::default();
    if statement.is_word(statement.tokens.len().saturating_sub(1), "cascade") {
        let has_only = (0..statement.tokens.len()).any(|at| statement.is_word(at, "only"));
        let named: Vec<_> = tables.iter().flatten().copied().collect();
        // Postgres does not follow a stand-in, so the router names the table that has it.
        for (table, has_stand_in) in context.catalog.truncated_with(&named, !has_only) {
            let only = if context.catalog.is_partitioned(table) { "" } else { "ONLY " };
            if has_stand_in {
                edits.insert(if statement.is_word(1, "table") { 2 } else { 1 }, format!("{only}{},", table.sql()));
            }
            tables.push(Some(table));
        }
    }
    let mut effects = Effects { temporary: is_temporary, ..Effects::default() };
    for table in tables.iter().flatten() {
        catalog_write_refusal(table).map_or(Ok(()), Err)?;
        table.write_fault(WriteCommand::Truncate).cloned().map_or(Ok(()), Err)?;
        effects.merge(&table.on_write(WriteCommand::Truncate).effects);
    }
    let cascades_away = tables.iter().flatten().any(|table| {
        let writes = table.on_write(WriteCommand::Truncate).reach.writes;
        writes.sharded || writes.reference
    });
    let action = if tables.iter().all(|table| is_at_home(*table)) && !cascades_away && edits.is_empty() {
        Action::AtHome(Access::Write)
    } else {
        let restarted = sequence::parked_of(tables.into_iter().flatten().filter(|_| restarts), context);
        Action::Truncate { text: Text::Same(edits.apply(statement)), restarted }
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

fn resolve<'a>(name: &Name, context: &Context<'a>) -> Option<&'a Relation> {
    context.catalog.relation(name.schema.as_deref(), &name.name, context.search_path)
}

/// The statement's text with these tokens replaced. An empty span inserts.
fn splice(statement: &Statement, edits: &[(Span, &str)]) -> String {
    let mut all = Edits::default();
    edits.iter().for_each(|&(span, text)| all.replace(span, text));
    all.apply(statement)
}

impl From<Action> for Ddl {
    fn from(action: Action) -> Self {
        Self { action, effects: Effects::default(), unknown_names: false, alters_defaults: false }
    }
}

impl Change {
    fn new(scope: Scope, text: Text) -> Self {
        Self {
            scope,
            text,
            needs_empty: None,
            key_limit: None,
            late_validation: None,
            altered_keys: AlteredKeys::default(),
            unparks: Vec::new(),
            is_repeatable: true,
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
            Action::Refresh { .. } => "Run the view's query, and store its rows on the home shard".into(),
            Action::Concurrent(_) | Action::Maintain { .. } => format!("Run on {all}, one by one"),
            Action::Lock => format!("Lock on {all}"),
            Action::Truncate { .. } => format!("Truncate on {all}, in one transaction"),
            Action::SetSequence(_) => "Set a sequence on each shard that draws from it".into(),
            Action::Dump(_) => "Read the catalog as one Postgres would have it".into(),
        })
    }
}
