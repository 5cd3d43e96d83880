//! Recognises an `INSERT .. ON CONFLICT` whose rows may conflict with those of another shard, by a unique index that
//! lacks the shard key.

use crate::bind::{self, Literals};
use crate::write_target::Storage;
use crate::{Context, KeyColumn};
use shardwire_catalog::{CodeBody, Generated, KeyKind, Relation};
use shardwire_sql::lexer::Statement;
use shardwire_sql::parse::{self, Action, Body, Change, Query};
use shardwire_sql::quote;

#[derive(Debug)]
pub struct CrossShardUpsert {
    pub table_name: String,
    /// The ids of the unique keys that may be its arbiters.
    pub keys: Vec<String>,
    /// `DO UPDATE`.
    pub updates: bool,
    /// Why its rows cannot be diverted.
    pub obstacle: Option<&'static str>,
    /// These are computed too late for a row to be diverted by them.
    pub has_generated_columns: bool,
    pub has_one_unique_index: bool,
    /// Or else what stands in the way.
    pub forwarding: Result<Forwarding, &'static str>,
}

/// The statement that proposes whole rows on the shard of their conflict.
#[derive(Debug)]
pub struct Forwarding {
    /// The text before and after its parameter.
    text: (String, String),
    /// The upsert is a `WITH` query, so this is the whole statement, and its rows replace those of the first run.
    pub is_whole_statement: bool,
    /// Set if it may change the shard key, which it then returns after the client's columns.
    pub assigned_key: Option<KeyColumn>,
    pub has_before_trigger: bool,
}

impl CrossShardUpsert {
    pub fn of(statement: &Statement, context: &Context) -> Option<Self> {
        (1..statement.tokens.len()).find(|&at| statement.is_word(at, "conflict") && statement.is_word(at - 1, "on"))?;
        let query = parse::parse(statement).ok()?;
        let queries = query.with.iter().flat_map(|with| &with.ctes).map(|cte| &cte.query).chain([&query]);
        let changes: Vec<_> = queries.filter_map(change_of).collect();
        let mut upserts = changes.iter().filter_map(|change| Self::of_change(statement, &query, change, context));
        let mut first = upserts.next()?;
        first.keys.extend(upserts.flat_map(|other| other.keys));
        // Diversion is by table, and the arbiters are known only of a statement's one upsert.
        let inserted = |change: &Change| {
            let (catalog, name) = (context.catalog, &change.target.name);
            let target = catalog.relation(name.schema.as_deref(), &name.name, context.search_path)?;
            Some(Storage::of(target, catalog)?.table.to_string())
        };
        let inserts =
            changes.iter().filter(|change| matches!(change.action, Action::Insert { .. } | Action::Merge { .. }));
        let is_rival = |change: &&&Change| {
            change.clauses.has_conflict_clause || inserted(change).is_none_or(|table| table == first.table_name)
        };
        if inserts.filter(is_rival).count() > 1 {
            first.obstacle = Some("beside another upsert, or another insert into that table");
        } else if changes.len() > 1 {
            first.forwarding = Err("by DO UPDATE, beside another write of the same statement");
        }
        Some(first)
    }

    fn of_change(statement: &Statement, query: &Query, change: &Change, context: &Context) -> Option<Self> {
        let (Action::Insert { upsert, .. }, true) = (&change.action, change.clauses.has_conflict_clause) else {
            return None;
        };
        let (catalog, name) = (context.catalog, &change.target.name);
        let target = catalog.relation(name.schema.as_deref(), &name.name, context.search_path)?;
        let table = Storage::of(target, catalog)?.table;
        if target.oid == table.oid && !catalog.may_conflict_elsewhere(table, statement, change) {
            return None;
        }
        let family = catalog.family(table).into_iter().filter_map(|oid| catalog.relation_by_oid(oid));
        let is_arbiter = |kind: &KeyKind| matches!(kind, KeyKind::Unique { is_deferrable: false, .. });
        let keys: Vec<_> = family
            .flat_map(|member| catalog.cross_shard_keys(member))
            .filter(|key| is_arbiter(&key.kind) && catalog.enforces(key))
            .collect();
        (!keys.is_empty()).then(|| Self {
            table_name: table.to_string(),
            updates: upsert.is_some(),
            obstacle: keys.iter().any(|key| key.table.oid != table.oid).then_some("through a partitioned table"),
            has_generated_columns: table.columns.iter().any(|column| column.generated == Generated::Expression),
            has_one_unique_index: catalog.has_one_unique_index(table),
            forwarding: match target.oid == table.oid {
                true => forwarding(statement, query, change, table, context),
                false => Err("by DO UPDATE through a view"),
            },
            keys: keys.into_iter().map(|key| key.id).collect(),
        })
    }
}

impl Forwarding {
    /// The parameter of this number is a JSON array of the rows, as text.
    pub fn sql(&self, parameter: usize) -> String {
        format!("{}${parameter}{}", self.text.0, self.text.1)
    }
}

fn change_of(query: &Query) -> Option<&Change> {
    if let Body::Change(change) = &query.body { Some(change) } else { None }
}

fn forwarding(
    statement: &Statement,
    query: &Query,
    change: &Change,
    table: &Relation,
    context: &Context,
) -> Result<Forwarding, &'static str> {
    let Action::Insert { upsert: Some(upsert), .. } = &change.action else { return Err("without DO UPDATE") };
    let values = upsert.set.iter().map(|assignment| &assignment.value).chain(&upsert.filter);
    let uses_tables = values.chain(change.returning.iter().map(|item| &item.expr)).any(|expr| {
        let reach = context.catalog.summary(&CodeBody::of_tokens(statement, expr.span.range())).behavior.reach;
        let has_query = expr.span.range().any(|at| statement.is_any(at, "select table"));
        has_query || !reach.touches().is_empty()
    });
    let (catalog, is_whole_statement) = (context.catalog, change_of(query).is_none());
    let is_assigned = |key: &KeyColumn| upsert.set.iter().any(|assignment| assignment.columns.contains(&key.name));
    let assigned_key = KeyColumn::of(table, catalog).filter(is_assigned);
    let (target, source) = (change.target.span, change.clauses.source);
    let is_replaced = |at: usize| (target.start..source.end).contains(&at);
    let reads_only_upsert = || {
        bind::analyze(statement, query, context, Literals::ByValue).is_ok_and(|analysis| {
            analysis.scans.iter().map(|scan| scan.at).chain(analysis.home.iter().copied()).all(is_replaced)
        })
    };
    if uses_tables {
        return Err("if DO UPDATE or RETURNING reads a table");
    } else if !catalog.only_computes_inserted_rows(table) {
        return Err("by DO UPDATE, if a BEFORE INSERT trigger does more than compute the row");
    } else if is_whole_statement && (assigned_key.is_some() || !reads_only_upsert()) {
        return Err("by DO UPDATE in a WITH query, if that assigns the shard key or the statement reads another table");
    }
    let stored = table.columns.iter().filter(|column| column.generated != Generated::Expression);
    let columns = stored.map(|column| quote::name(&column.name)).collect::<Vec<_>>().join(", ");
    let opening = if is_whole_statement { statement.slice(0..target.start) } else { "INSERT INTO" };
    let before = format!(
        "{opening} {} ({columns}) OVERRIDING SYSTEM VALUE SELECT {columns} \
         FROM pg_catalog.unnest(ARRAY(SELECT pg_catalog.json_array_elements_text(",
        statement.slice(target.range())
    );
    let mut after = format!("::pg_catalog.json)::{})) {}", table.sql(), statement.slice(source.end..query.span.end));
    if let Some(key) = &assigned_key {
        after +=
            &format!("{} {}", if change.returning.is_empty() { " RETURNING" } else { "," }, quote::name(&key.name));
    }
    let has_before_trigger = catalog.has_before_insert_trigger(table);
    Ok(Forwarding { text: (before, after), is_whole_statement, assigned_key, has_before_trigger })
}
