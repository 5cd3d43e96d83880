//! Rewrites a statement so that any shard connection answers it as the client's own session would.

use crate::bind::{self, Literals, Notes};
use crate::splice::Edits;
use crate::write_target::{Storage, reads_clock};
use crate::{Context, clock, system_views};
use shardwire_base::error::Result;
use shardwire_catalog::RelationKind;
use shardwire_sql::lexer::{Kind, Statement};
use shardwire_sql::parse::{self, Span};
use shardwire_sql::quote;

/// What a statement needs of its client's session, from the names in it. It may claim too much, never too little.
#[derive(Clone, Copy, Debug, Default)]
pub struct SessionNeeds {
    /// Its expressions are evaluated, and not stored as those of a schema change are.
    pub evaluates: bool,
    /// It reads the clock in its text, a default or a view.
    pub clock: bool,
    pub clock_in_views: bool,
    /// Its text calls `currval` or `lastval`.
    pub currval: bool,
    /// It calls `set_config` with a computed name.
    pub setting_names: bool,
    /// Its text calls `pg_notify`, and the database has several shards.
    pub notify: bool,
    /// It reads one of the [`Listings`].
    pub listings: bool,
    /// It uses a system view or function that has a [stand-in](system_views).
    pub system_views: bool,
}

impl SessionNeeds {
    pub(crate) fn of(statement: &Statement, context: &Context) -> Self {
        let is_run = statement.is_any(0, "select with insert update delete merge values table call copy");
        if !is_run && !statement.is_symbol(0, "(") {
            let clock = clock::fix_new_values(statement, &Default::default(), context).is_some();
            return Self { clock, ..Self::default() };
        }
        let (Context { catalog, search_path, .. }, tokens) = (context, 0..statement.tokens.len());
        let named = |at: usize| {
            let schema = statement.qualifier(at);
            catalog.relation(schema.as_deref(), &statement.name(at)?, search_path)
        };
        let mut relations: Vec<_> = tokens.clone().filter_map(named).collect();
        relations.sort_unstable_by_key(|relation| relation.oid);
        relations.dedup_by_key(|relation| relation.oid);
        let takes_defaults = tokens.clone().any(|at| statement.is_any(at, "insert default copy"));
        let mut stored = relations.iter().filter(|_| takes_defaults).filter_map(|target| Storage::of(target, catalog));
        let clock_in_views = relations.iter().any(|relation| clock::view_reads_clock(relation, catalog));
        // A user's function of the same name may be the one that is meant.
        let is_built_in = |name| catalog.functions(None, name, search_path).iter().all(|found| found.is_built_in());
        Self {
            evaluates: true,
            clock: clock_in_views
                || clock::is_read_by(statement)
                || stored.any(|storage| storage.defaults.into_iter().any(reads_clock)),
            clock_in_views,
            currval: calls(statement, &CURRVAL).next().is_some() && CURRVAL.into_iter().all(is_built_in),
            setting_names: computed_settings(statement).next().is_some() && is_built_in("set_config"),
            notify: context.map.shard_count() > 1
                && calls(statement, &[NOTIFY]).next().is_some()
                && is_built_in(NOTIFY),
            listings: calls(statement, &[CHANNELS]).next().is_some() && is_built_in(CHANNELS)
                || relations.iter().any(|it| it.kind == RelationKind::System && LISTED.contains(&&*it.name)),
            system_views: system_views::are_used_by(statement, context),
        }
    }
}

const CURRVAL: [&str; 2] = ["currval", "lastval"];
const NOTIFY: &str = "pg_notify";
const CHANNELS: &str = "pg_listening_channels";
const LISTED: [&str; 2] = ["pg_prepared_statements", "pg_cursors"];

/// What the router keeps for a client, each as a JSON array. A row's time is in `seconds` since 1970.
pub struct Listings {
    pub statements: String,
    pub cursors: String,
    pub channels: String,
}

/// The name of each call of one of these built-in functions, with its schema if it has one.
fn calls<'s>(statement: &'s Statement, names: &'s [&str]) -> impl Iterator<Item = Span> + 's {
    let is_call = |&at: &usize| {
        // After these words it is the name of a table or an alias, with a list of columns.
        statement.is_symbol(at + 1, "(")
            && !statement.is_any(at.wrapping_sub(1), "into as with copy")
            && statement.name(at).is_some_and(|name| names.contains(&&*name))
    };
    (0..statement.tokens.len()).filter(is_call).filter_map(|at| {
        if !statement.is_symbol(at.wrapping_sub(1), ".") {
            return Some(Span::new(at, at + 1));
        }
        let schema = at.checked_sub(2).filter(|&schema| statement.name(schema).is_some_and(|it| it == "pg_catalog"))?;
        Some(Span::new(schema, at + 1))
    })
}

/// Gives `currval` and `lastval` the values that the client drew on other connections. Both are SQL for a text.
pub fn with_sequence_values(statement: &Statement, currvals: &str, lastval: &str) -> String {
    let mut edits = Edits::default();
    for name in calls(statement, &["currval"]) {
        edits.replace(name, "shardwire.currval");
        edits.insert(name.end + 1, format!("elsewhere => {currvals}::pg_catalog.jsonb, sequence =>"));
    }
    for name in calls(statement, &["lastval"]) {
        edits.replace(name, "shardwire.lastval");
        edits.insert(name.end + 1, lastval);
    }
    edits.apply(statement)
}

/// The calls of `set_config` whose first argument is not a plain string or parameter.
fn computed_settings<'s>(statement: &'s Statement) -> impl Iterator<Item = Span> + 's {
    calls(statement, &["set_config"]).filter(|name| {
        let is_constant = matches!(statement.kind(name.end + 1), Some(Kind::String | Kind::Parameter));
        let cast = if statement.is_symbol(name.end + 2, "::") { 2 } else { 0 };
        !(is_constant && statement.is_symbol(name.end + 2 + cast, ","))
    })
}

/// Has each call of `set_config` with a computed name note that name in the setting `shardwire.set_names`.
pub fn noting_setting_names(statement: &Statement) -> String {
    let mut edits = Edits::default();
    computed_settings(statement).for_each(|name| edits.replace(name, "shardwire.set_config"));
    edits.apply(statement)
}

/// Has each call of `pg_notify` hold its notification until the commit, so that the transaction can be prepared.
pub fn holding_notifications(statement: &Statement) -> String {
    let mut edits = Edits::default();
    calls(statement, &[NOTIFY]).for_each(|name| edits.replace(name, format!("shardwire.{NOTIFY}")));
    edits.apply(statement)
}

/// The statement with other SQL in place of these tokens.
pub fn replacing(statement: &Statement, tokens: impl Iterator<Item = (usize, String)>) -> String {
    let mut edits = Edits::default();
    tokens.for_each(|(at, sql)| edits.replace(Span::new(at, at + 1), sql));
    edits.apply(statement)
}

/// Has the statement read the client's listings in place of its connection's. Each is SQL for a text.
pub fn with_listings(statement: &Statement, listings: &Listings, context: &Context) -> Result<String> {
    let mut edits = Edits::default();
    for name in calls(statement, &[CHANNELS]) {
        edits.replace(name, format!("shardwire.{CHANNELS}"));
        edits.insert(name.end + 1, format!("{}::pg_catalog.json", listings.channels));
    }
    let Ok(query) = parse::parse(statement) else { return Ok(edits.apply(statement)) };
    let notes = bind::analyze(statement, &query, context, Literals::ByValue)?.notes;
    for (&at, note) in notes.tables.iter().filter(|(_, note)| note.relation.kind == RelationKind::System) {
        let (json, time, others) = match note.relation.name.as_str() {
            "pg_prepared_statements" => (&listings.statements, "prepare_time", ""),
            "pg_cursors" => (&listings.cursors, "creation_time", HOME_CURSORS),
            _ => continue,
        };
        let rows = format!(
            "(SELECT listed.* FROM pg_catalog.jsonb_array_elements({json}::pg_catalog.jsonb) item, \
             pg_catalog.jsonb_populate_record(NULL::{}, item || pg_catalog.jsonb_build_object('{time}', \
             pg_catalog.to_timestamp((item ->> 'seconds')::pg_catalog.float8))) listed{others})",
            note.relation.sql()
        );
        replace_relation(&mut edits, statement, &notes, at, &rows);
    }
    Ok(edits.apply(statement))
}

/// Adds the cursors of the home shard's connection, where the statement runs, but for the router's own.
const HOME_CURSORS: &str = " UNION ALL SELECT * FROM pg_catalog.pg_cursors WHERE name !~ '^shardwire[._]'";

/// Puts a subquery in place of the relation that is named at this token.
pub(crate) fn replace_relation(edits: &mut Edits, statement: &Statement, notes: &Notes, at: usize, rows: &str) {
    let Some(relation) = notes.tables.get(&at).map(|note| note.relation) else { return };
    let mut end = at + usize::from(statement.is_word(at, "only")) + 1;
    while statement.is_symbol(end, ".") {
        end += 2;
    }
    let has_alias = notes.leaves.get(&at).is_some_and(|leaf| leaf.has_alias);
    let alias = if has_alias { String::new() } else { quote::name(&relation.name) };
    match statement.is_word(at.wrapping_sub(1), "table") {
        true => edits.replace(Span::new(at - 1, end), format!("SELECT * FROM {rows} {alias}")),
        false => edits.replace(Span::new(at, end), format!("{rows} {alias}")),
    }
    // A subquery's columns cannot be named with a schema.
    let is_named =
        |at: usize, name: &str| statement.name(at).is_some_and(|it| it == name) && statement.is_symbol(at + 1, ".");
    for schema in (0..statement.tokens.len()).filter(|_| !has_alias) {
        if is_named(schema, &relation.schema) && is_named(schema + 2, &relation.name) {
            edits.replace(Span::new(schema, schema + 2), "");
        }
    }
}
