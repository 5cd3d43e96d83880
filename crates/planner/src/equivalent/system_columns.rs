//! Turns system columns into ordinary ones, which can be moved, and whose values mean the same on every shard.
//!
//! A table whose system columns are used becomes a subquery that selects them. The target of a write stays a table.
//!
//! | Column | Its value there |
//! |---|---|
//! | `tableoid` | The home shard's OID of the table, which is the one that clients see. |
//! | `ctid`, if it is compared | A text of the `ctid` and the row's shard key, which sorts as the `ctid` does. |
//! | Any other | Its own. |

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;

use super::shard_values::{ShardValue, ShardValues};
use super::{Resolved, keep_name};
use crate::bind::{TableNote, UseKind, is_null_test, within};
use crate::splice::Edits;
use shardwire_base::placement::Distribution;
use shardwire_base::type_oid;
use shardwire_catalog::{Relation, RelationKind};
use shardwire_sql::parse::{Condition, Expr, ExprKind, From, Item, Part, Query, Span, Sublink, Table};
use shardwire_sql::quote;

/// Each use is compared with each table, and may list all the partitions of them all.
const MOST_USES: usize = 64;
const QUALIFIED_COLUMN: usize = 3;

struct Rewriter<'r> {
    resolved: Resolved<'r>,
    /// The name and the table of each use.
    uses: HashMap<Span, (String, usize)>,
    /// By the first token of the table's name.
    targets: HashMap<usize, &'r Table>,
    compares_rows: bool,
    /// Two arrays of the tables whose `tableoid` may occur: the home shard's OIDs, and those of any shard.
    home_oids: String,
    own_oids: String,
    edits: Edits,
}

pub(super) fn rewrite(resolved: Resolved) -> Option<String> {
    let mut rewriter = Rewriter::new(resolved).filter(Rewriter::keeps_names)?;
    let mut followed = Vec::from_iter(rewriter.compares_rows.then_some(("ctid", ShardValue::Row)));
    followed.extend(rewriter.tables_with("tableoid").next().map(|_| ("tableoid", ShardValue::Table)));
    let values = ShardValues::follow(resolved, &followed)?;
    let whole = Part::Query(resolved.query);
    let mut changed: BTreeSet<usize> = values.as_regclass.iter().map(|name| name.start).collect();
    changed.extend(rewriter.uses.keys().map(|name| name.start));
    whole.tables().try_for_each(|table| rewriter.wrap(table))?;
    for item in whole.queries().flat_map(Query::items) {
        rewriter.expand_star(item)?;
        if changed.range(item.expr.span.range()).next().is_some() {
            keep_name(item, &mut rewriter.edits);
        }
    }
    for expr in whole.exprs() {
        // An expression comes before its operands, so that its edit wins over theirs.
        rewriter.find_by_ctid(expr, &values);
        rewriter.replace_use(expr, &values);
    }
    Some(rewriter.edits.apply(&resolved.statement))
}

impl<'r> Rewriter<'r> {
    fn new(resolved: Resolved<'r>) -> Option<Self> {
        let (Resolved { statement, notes, context, .. }, whole) = (resolved, Part::Query(resolved.query));
        let is_users =
            |table: &usize| notes.tables.get(table).is_some_and(|it| it.relation.kind != RelationKind::System);
        let named = |&(span, table): &(Span, usize)| Some((span, (statement.name(span.end - 1)?.into_owned(), table)));
        let uses: HashMap<_, _> = notes.system_columns.iter().filter(|it| is_users(&it.1)).filter_map(named).collect();
        if uses.is_empty() || uses.len() > MOST_USES {
            return None;
        }
        let is_ctid = |expr: &&Expr| matches!(&expr.kind, ExprKind::Column(_, it) if uses.get(it).is_some_and(|it| it.0 == "ctid"));
        let tested = whole.exprs().filter(|expr| is_null_test(&statement, expr)).flat_map(|expr| &expr.args);
        let shown = resolved.query.items().iter().map(|item| &item.expr).filter(|_| {
            resolved.query.order.is_empty()
                && notes
                    .queries
                    .get(&resolved.query.span)
                    .is_some_and(|it| !it.is_grouped && it.buckets.distinct_by.is_none())
        });
        let compares_rows = tested.chain(shown).filter(is_ctid).count() < whole.exprs().filter(is_ctid).count();
        let targets = whole.changes().map(|change| (change.target.name_span.start, &change.target)).collect();
        let (home_oids, own_oids, edits) = Default::default();
        let mut this = Self { resolved, uses, targets, compares_rows, home_oids, own_oids, edits };

        let family = this.tables_with("tableoid").flat_map(|table| context.catalog.family(table));
        let family: BTreeMap<_, _> =
            family.filter_map(|oid| Some((oid, context.catalog.relation_by_oid(oid)?))).collect();
        let names = family.values().map(|table| quote::literal(&table.sql()));
        this.home_oids = format!("(ARRAY[{}]::pg_catalog.oid[])", list(family.keys().map(ToString::to_string)));
        this.own_oids = format!("(ARRAY[{}]::pg_catalog.regclass[])", list(names));
        // A row has another `ctid` in each copy of a reference table, and one that was stored has lost its shard.
        let has_other_ctids = this.tables_with("ctid").any(|table| table.distribution == Distribution::Reference)
            || notes.tables.values().flat_map(|it| &it.relation.columns).any(|it| it.type_oid == type_oid::TID);
        let is_temporary = family.values().any(|table| table.is_temporary());
        (!(is_temporary || compares_rows && has_other_ctids)).then_some(this)
    }

    fn tables_with(&self, column: &str) -> impl Iterator<Item = &'r Relation> {
        let uses = self.uses.values().filter(move |(name, _)| name == column);
        uses.filter_map(|(_, table)| Some(self.resolved.notes.tables.get(table)?.relation))
    }

    /// Whether every name means the same when tables become subqueries with other columns.
    fn keeps_names(&self) -> bool {
        let Resolved { notes, query, .. } = self.resolved;
        let hides_columns = |from: &From| matches!(from, From::Join(join) if join.alias.is_some() || matches!(join.condition, Condition::Natural));
        let is_plain = |note: &TableNote| {
            // Grouping by a primary key makes the other columns legal, and a subquery has none.
            let key = || note.relation.primary_key.iter().map(|at| note.vars.start.0 + at);
            let groups_by_key = notes.queries.values().any(|query| {
                key().next().is_some() && key().all(|var| query.buckets.grouped_by.iter().any(|by| by.0 == var))
            });
            !groups_by_key
                && notes
                    .uses_of(&note.vars)
                    .all(|it| it.kind != UseKind::Unsure && it.span.range().len() <= QUALIFIED_COLUMN)
        };
        notes.row_values.is_empty() && !Part::Query(query).sources().any(hides_columns) && self.wrapped().all(is_plain)
    }

    fn wrapped(&self) -> impl Iterator<Item = &'r TableNote<'r>> {
        let tables = self.uses.values().map(|(_, table)| table).filter(|table| !self.targets.contains_key(table));
        tables.filter_map(|table| self.resolved.notes.tables.get(table))
    }

    /// SQL for what takes the place of a system column.
    fn value(&self, table: &Relation, alias: &str, column: &str) -> String {
        let (own, Self { home_oids, own_oids, .. }) = (format!("{alias}.{column}"), self);
        match column {
            "tableoid" => format!("({home_oids}[pg_catalog.array_position({own_oids}, {own}::pg_catalog.regclass)])"),
            "ctid" if self.compares_rows => {
                let key = table
                    .key()
                    .map(|(_, key)| format!(" || pg_catalog.quote_nullable({alias}.{})", quote::name(&key.name)));
                format!("(pg_catalog.encode(pg_catalog.tidsend({own}), 'hex'){})", key.unwrap_or_default())
            }
            _ => own,
        }
    }

    fn wrap(&mut self, table: &Table) -> Option<()> {
        let (Resolved { statement, notes, .. }, at) = (self.resolved, table.name_span.start);
        let system: BTreeSet<&str> = self.uses.values().filter(|it| it.1 == at).map(|it| it.0.as_str()).collect();
        let Some(note) = notes.tables.get(&at).filter(|_| !system.is_empty()) else { return Some(()) };
        // Any other column would take a privilege that the statement does not need.
        let used: BTreeSet<_> = notes.uses_of(&note.vars).filter_map(|used| used.var).collect();
        let used = used.into_iter().filter_map(|var| note.column_name(table, var)).map(quote::name);
        let alias = quote::name(note.name(table));
        let system = system.into_iter().map(|name| format!("{} AS {name}", self.value(note.relation, &alias, name)));
        let sql =
            format!("(SELECT {} FROM {}) AS {alias}", list(used.chain(system)), statement.slice(table.span.range()));
        self.edits.replace(table.span, sql);
        table.alias.as_ref().is_none_or(|alias| alias.columns.is_empty()).then_some(())
    }

    /// Lists the columns of a `*` that would take in the system columns.
    fn expand_star(&mut self, item: &Item) -> Option<()> {
        let ExprKind::Star(_, span) = item.expr.kind else { return Some(()) };
        let vars: Vec<_> =
            within(&self.resolved.notes.uses, span, |it| it.span.start).iter().map(|it| it.var).collect();
        if self.wrapped().any(|note| vars.iter().flatten().any(|var| note.vars.contains(var))) {
            let columns =
                vars.into_iter().map(|var| Some(self.resolved.column(var?)?.0)).collect::<Option<Vec<_>>>()?;
            self.edits.replace(item.expr.span, list(columns));
        }
        Some(())
    }

    /// For a system column of a write's target: the column itself, and what takes its place.
    fn of_target(&self, expr: &Expr) -> Option<(String, String)> {
        let ExprKind::Column(_, name) = &expr.kind else { return None };
        let (column, at) = self.uses.get(name)?;
        let (table, note) = (self.targets.get(at)?, self.resolved.notes.tables.get(at)?);
        let alias = quote::name(note.name(table));
        Some((format!("{alias}.{column}"), self.value(note.relation, &alias, column)))
    }

    fn replace_use(&mut self, expr: &Expr, values: &ShardValues) {
        let (ExprKind::Column(_, name), Self { home_oids, own_oids, .. }) = (&expr.kind, &*self) else { return };
        let sql = match (self.of_target(expr), values.as_regclass.contains(name)) {
            (Some((own, _)), true) => format!("{own}::pg_catalog.regclass"),
            (Some((_, value)), false) => value,
            (None, true) if self.uses.contains_key(name) || self.resolved.notes.columns.contains_key(&name.start) => {
                let column = self.resolved.statement.slice(name.range());
                format!("({own_oids}[pg_catalog.array_position({home_oids}, {column})])")
            }
            (None, _) => return,
        };
        self.edits.replace(*name, sql);
    }

    /// Compares the target's own `ctid` as well, so that Postgres can still go straight to the rows.
    fn find_by_ctid(&mut self, expr: &Expr, values: &ShardValues) {
        let both = |side: &Expr| {
            let (own, id) = self.of_target(side).filter(|_| values.kind(side) == Some(ShardValue::Row))?;
            Some(format!("({own}, {id})"))
        };
        match (&expr.kind, &expr.args[..]) {
            (ExprKind::Subquery(Sublink::In, query), [tested]) => {
                let Some(pair) = both(tested) else { return };
                self.edits.replace(tested.span, pair);
                self.edits.insert(query.span.start, format!("SELECT {}, id FROM (", ctid_in("id")));
                self.edits.insert(query.span.end, ") AS ids (id)");
            }
            (ExprKind::Operator(symbol), [left, right]) if symbol == "=" => {
                let found = [(left, right), (right, left)].into_iter().find_map(|(own, other)| {
                    let is_id = matches!(other.kind, ExprKind::Column(..)) && self.of_target(other).is_none();
                    Some((both(own).filter(|_| is_id)?, self.resolved.statement.slice(other.span.range())))
                });
                if let Some((pair, id)) = found {
                    self.edits.replace(expr.span, format!("({pair} = ({}, {id}))", ctid_in(id)));
                }
            }
            _ => {}
        }
    }
}

/// SQL that reads the `ctid` out of a row id.
fn ctid_in(id: &str) -> String {
    let number = |start, digits: usize| {
        format!("('x' || pg_catalog.substr({id}, {start}, {digits}))::bit({})::pg_catalog.int8", 4 * digits)
    };
    format!("('(' || {} || ',' || {} || ')')::pg_catalog.tid", number(1, 8), number(9, 4))
}

fn list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}
