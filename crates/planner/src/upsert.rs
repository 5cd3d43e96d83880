//! Recognises an `INSERT .. ON CONFLICT` whose rows may conflict with those of another shard, by a unique index that
//! lacks the shard key.

use crate::Context;
use crate::write_target::Storage;
use shardwire_catalog::{CodeBody, Generated, KeyKind, Relation};
use shardwire_sql::lexer::Statement;
use shardwire_sql::parse::{self, Action, Body, Change, Query};
use shardwire_sql::quote;

pub struct CrossShardUpsert {
    pub table_name: String,
    /// The ids of the unique keys that may be its arbiters.
    pub keys: Vec<String>,
    /// `DO UPDATE`.
    pub updates: bool,
    /// The statement's only write is this one, to the table that stores the rows.
    pub is_direct: bool,
    /// These are computed too late for a row to be diverted by them.
    pub has_generated_columns: bool,
    /// The text before and after the parameter of [`Self::forwarding`].
    forwarding: Result<(String, String), &'static str>,
}

impl CrossShardUpsert {
    pub fn of(statement: &Statement, context: &Context) -> Option<Self> {
        (1..statement.tokens.len()).find(|&at| statement.is_word(at, "conflict") && statement.is_word(at - 1, "on"))?;
        let query = parse::parse(statement).ok()?;
        let queries = query.with.iter().flat_map(|with| &with.ctes).map(|cte| &cte.query).chain([&query]);
        let changes: Vec<_> = queries.filter_map(change_of).collect();
        let is_alone = changes.len() == 1 && change_of(&query).is_some();
        let mut upserts = changes.iter().filter_map(|change| Self::of_change(statement, &query, change, context));
        let mut first = upserts.next()?;
        first.keys.extend(upserts.flat_map(|other| other.keys));
        Some(Self { is_direct: first.is_direct && is_alone, ..first })
    }

    fn of_change(statement: &Statement, query: &Query, change: &Change, context: &Context) -> Option<Self> {
        let (Action::Insert { upsert, .. }, true) = (&change.action, change.clauses.has_conflict_clause) else {
            return None;
        };
        let (catalog, name) = (context.catalog, &change.target.name);
        let target = catalog.relation(name.schema.as_deref(), &name.name, context.search_path)?;
        let table = Storage::of(target, catalog)?.table;
        if target.oid == table.oid && names_column(statement, change.clauses.source.end + 2, &table.key()?.1.name) {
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
            is_direct: keys.iter().all(|key| key.table.oid == target.oid),
            has_generated_columns: table.columns.iter().any(|column| column.generated == Generated::Expression),
            forwarding: forwarding(statement, query, change, table, context),
            keys: keys.into_iter().map(|key| key.id).collect(),
        })
    }

    /// The statement that proposes whole rows on the shard of their conflict, or else what stands in the way. The
    /// parameter of this number is a JSON array of the rows, as text.
    pub fn forwarding(&self, parameter: usize) -> Result<String, &'static str> {
        self.forwarding.as_ref().map(|(before, after)| format!("{before}${parameter}{after}")).map_err(|why| *why)
    }
}

fn change_of(query: &Query) -> Option<&Change> {
    if let Body::Change(change) = &query.body { Some(change) } else { None }
}

/// Whether the conflict target that starts here has this column by itself, so that its index holds the shard key.
fn names_column(statement: &Statement, start: usize, column: &str) -> bool {
    let mut depth = 0;
    for at in start..statement.tokens.len() {
        depth += i32::from(statement.is_symbol(at, "(")) - i32::from(statement.is_symbol(at, ")"));
        let is_item = |before, after| statement.is_symbol(at - 1, before) && statement.is_symbol(at + 1, after);
        let stands_alone = is_item("(", ")") || is_item("(", ",") || is_item(",", ",") || is_item(",", ")");
        match depth {
            ..=0 => return false,
            1 if stands_alone && statement.name(at).is_some_and(|name| name == column) => return true,
            _ => {}
        }
    }
    false
}

fn forwarding(
    statement: &Statement,
    query: &Query,
    change: &Change,
    table: &Relation,
    context: &Context,
) -> Result<(String, String), &'static str> {
    let Action::Insert { upsert: Some(upsert), .. } = &change.action else { return Err("without DO UPDATE") };
    let values = upsert.set.iter().map(|assignment| &assignment.value).chain(&upsert.filter);
    let uses_tables = values.chain(change.returning.iter().map(|item| &item.expr)).any(|expr| {
        let reach = context.catalog.summary(&CodeBody::of_tokens(statement, expr.span.range())).behavior.reach;
        let has_query = expr.span.range().any(|at| statement.is_any(at, "select table"));
        has_query || !reach.touches().is_empty()
    });
    let key = table.key().map(|(_, key)| &key.name);
    if upsert.set.iter().flat_map(|assignment| &assignment.columns).any(|column| Some(column) == key) {
        return Err("if DO UPDATE assigns the shard key");
    } else if uses_tables {
        return Err("if DO UPDATE or RETURNING reads a table");
    } else if context.catalog.has_before_insert_trigger(table) {
        return Err("by DO UPDATE, if the table has a BEFORE INSERT trigger");
    }
    let stored = table.columns.iter().filter(|column| column.generated != Generated::Expression);
    let columns = stored.map(|column| quote::name(&column.name)).collect::<Vec<_>>().join(", ");
    let (target, row_type) = (statement.slice(change.target.span.range()), table.sql());
    Ok((
        format!(
            "INSERT INTO {target} ({columns}) OVERRIDING SYSTEM VALUE SELECT {columns} \
             FROM pg_catalog.unnest(ARRAY(SELECT pg_catalog.json_array_elements_text("
        ),
        format!("::pg_catalog.json)::{row_type})) {}", statement.slice(change.clauses.source.end..query.span.end)),
    ))
}
