//! Merges a view or a subquery into the query that locks or writes its rows, as Postgres's rewriter does.
//!
//! A row can be locked or written only on its own shard, so the plan has to see the table behind the view. The merged
//! statement runs as the client, which must therefore have the owner's rights on the tables as well as its own on the view.

use super::{Resolved, is_star, keep_name};
use crate::Probes;
use crate::bind::Notes;
use crate::footprint::Footprint;
use crate::splice::Edits;
use shardwire_base::error::Result;
use shardwire_catalog::{Relation, RelationKind};
use shardwire_sql::parse::{
    Action, Body, Change, Distinct, Expr, ExprKind, From, Lock, Part, Query, Select, Span, Table,
};
use shardwire_sql::quote;

/// A query that only joins, filters and selects.
struct Inner<'r> {
    text: Resolved<'r>,
    select: &'r Select,
    /// The name that each column has outside, and SQL for it.
    columns: Vec<(&'r str, String)>,
}

/// A rewritten statement, and SQL for whether the client's role may run it in place of its own.
struct Merged {
    edits: Edits,
    allowed: Option<String>,
}

/// Merges one view or subquery.
pub(super) fn rewrite(outer: Resolved, probes: &mut Probes) -> Result<Option<String>> {
    let merge = |query: &Query| match &query.body {
        _ if outer.notes.queries.get(&query.span).is_none_or(|note| note.is_correlated) => None,
        Body::Select(select) if !query.locks.is_empty() => locked(outer, query, select),
        Body::Change(change) => written(outer, query, change),
        _ => None,
    };
    let Some(Merged { edits, allowed }) = Part::Query(outer.query).queries().find_map(merge) else { return Ok(None) };
    if let Some(allowed) = allowed {
        let answer = probes.rows(&format!("SELECT ({allowed})::pg_catalog.text"), &[], None, &Footprint::default())?;
        if answer.concat().pop().flatten().as_deref() != Some("true") {
            return Ok(None);
        }
    }
    Ok(Some(edits.apply(&outer.statement)))
}

fn locked(outer: Resolved, query: &Query, select: &Select) -> Option<Merged> {
    let [from] = &select.from[..] else { return None };
    let leaf = outer.notes.leaves.get(&from.position()).filter(|it| !it.spread.is_split() && !it.fields.is_open)?;
    let names = leaf.fields.list.iter().map(|field| field.name.as_deref()).collect::<Option<_>>()?;
    let (inner, allowed) = match from {
        From::Table(table) => {
            let inner = Inner::of_view(outer, table, names, true)?;
            let allowed = rights(outer.notes, table, &inner, &["SELECT", "UPDATE"], false)?;
            (inner, Some(allowed))
        }
        From::Subquery { query, .. } => (Inner::new(Resolved { query, ..outer }, names)?, None),
        From::Functions { .. } | From::Join(_) => return None,
    };
    let mut edits = inner.substitute(outer, query)?;
    edits.replace(tables_span(select), inner.slice(tables_span(inner.select)));
    inner.add_filter(select.filter.as_ref(), select.rows_span.end, &mut edits);
    query.locks.iter().for_each(|lock| lock_all(outer, lock, &mut edits));
    Some(Merged { edits, allowed })
}

fn written(outer: Resolved, query: &Query, change: &Change) -> Option<Merged> {
    let note = outer.notes.tables.get(&change.target.name_span.start).filter(|it| !it.spread.is_split())?;
    let (view, clauses) = (note.relation, &change.clauses);
    let is_insert = matches!(change.action, Action::Insert { .. });
    let inner = Inner::of_view(outer, &change.target, view.columns.iter().map(|it| &*it.name).collect(), !is_insert)?;
    let [From::Table(table)] = &inner.select.from[..] else { return None };
    let is_automatic = !view.has_own_triggers && view.columns.iter().all(|column| column.default.is_none());
    let renames = table.alias.as_ref().is_some_and(|alias| !alias.columns.is_empty());
    if !is_automatic || renames || clauses.has_conflict_clause || clauses.cursor.is_some() || !table.sample.is_empty() {
        return None;
    }
    let stored = inner.text.notes.tables.get(&table.name_span.start)?;
    let (mut edits, alias) = (inner.substitute(outer, query)?, quote::name(stored.name(table)));
    let mut target = format!("{} AS {alias}", inner.slice(table.name_span));
    let (privilege, given): (_, Vec<&str>) = match &change.action {
        Action::Insert { columns, source, .. } => {
            target = format!("{} AS {alias}", stored.relation.sql());
            let mut given: Vec<&str> = columns.iter().map(String::as_str).collect();
            if let Some(source) = source.as_ref().filter(|_| columns.is_empty()) {
                let fields = &outer.notes.queries.get(&source.span).filter(|it| !it.fields.is_open)?.fields;
                given = inner.columns.iter().take(fields.list.len()).map(|column| column.0).collect();
                target += &format!(" ({})", given.iter().map(|name| quote::name(name)).collect::<Vec<_>>().join(", "));
            }
            ("INSERT", given)
        }
        Action::Update { set, from, filter } if from.is_empty() => {
            // To a view's column without a default, Postgres assigns NULL and not the table's default.
            set.iter().all(|it| !matches!(it.value.kind, ExprKind::Default)).then_some(())?;
            inner.add_filter(filter.as_ref(), clauses.returning, &mut edits);
            ("UPDATE", set.iter().flat_map(|it| &it.columns).map(String::as_str).collect())
        }
        Action::Delete { using, filter } if using.is_empty() => {
            inner.add_filter(filter.as_ref(), clauses.returning, &mut edits);
            ("DELETE", Vec::new())
        }
        _ => return None,
    };
    let is_same = |name: &&str| inner.sql_for(name) == Some(&format!("{alias}.{}", quote::name(name)));
    edits.replace(change.target.span, target);
    let privileges = if is_insert && change.returning.is_empty() { vec![privilege] } else { vec![privilege, "SELECT"] };
    let allowed = rights(outer.notes, &change.target, &inner, &privileges, privilege != "DELETE")?;
    given.iter().all(is_same).then_some(Merged { edits, allowed: Some(allowed) })
}

impl<'r> Inner<'r> {
    /// With `is_filtered`, conditions of the client's will stand beside the view's own, which a barrier does not allow.
    fn of_view(outer: Resolved<'r>, table: &Table, names: Vec<&'r str>, is_filtered: bool) -> Option<Self> {
        let note = outer.notes.tables.get(&table.name_span.start)?;
        let is_barrier = matches!(note.relation.kind, RelationKind::View { security_barrier: true, .. });
        let view = note.view.as_ref().filter(|_| !(is_barrier && is_filtered || note.relation.is_temporary()))?;
        Self::new(Resolved { statement: view.text.statement(), query: &view.query, notes: &view.notes, ..outer }, names)
    }

    fn new(text: Resolved<'r>, names: Vec<&'r str>) -> Option<Self> {
        let Resolved { query, notes, statement, .. } = text;
        let (select, note) = (query.select()?, notes.queries.get(&query.span)?);
        let items = Span::new(query.body_span.start, select.items_end);
        let has_clauses =
            query.with.is_some() || !query.order.is_empty() || query.limit.is_set() || !query.locks.is_empty();
        let folds = note.is_grouped || !note.buckets.partitions.is_empty() || !matches!(select.distinct, Distinct::No);
        // An item may be evaluated more than once.
        if has_clauses || folds || select.from.is_empty() || notes.may_return_set(items) || !notes.is_repeatable(items)
        {
            return None;
        }
        let column = |&(item, var): &(usize, Option<_>)| {
            let item = select.items.get(item)?;
            match &item.expr.kind {
                ExprKind::Star(..) | ExprKind::Column(..) => Some(text.column(var?)?.0),
                // Where it is used, an untyped constant would not be `text`, and a number would be a position.
                ExprKind::Value(_) | ExprKind::Null | ExprKind::Field(None) => None,
                _ => Some(format!("({})", statement.slice(item.expr.span.range()))),
            }
        };
        let columns = names.into_iter().zip(&note.origins).map(|(name, origin)| Some((name, column(origin)?)));
        Some(Self { text, select, columns: columns.collect::<Option<_>>()? })
    }

    fn slice(&self, span: Span) -> &'r str {
        self.text.statement.slice(span.range())
    }

    fn sql_for(&self, name: &str) -> Option<&String> {
        self.columns.iter().find(|column| column.0 == name).map(|column| &column.1)
    }

    /// Replaces the columns in a query whose only source this is. `None` if a subquery uses them.
    fn substitute(&self, outer: Resolved, query: &Query) -> Option<Edits> {
        let (mut edits, mut pending) = (Edits::default(), Vec::<&Expr>::new());
        for item in query.items() {
            keep_name(item, &mut edits);
            if matches!(item.expr.kind, ExprKind::Star(..)) && !item.expr.span.range().is_empty() {
                let all = self.columns.iter().map(|(name, sql)| format!("{sql} AS {}", quote::name(name)));
                edits.replace(item.expr.span, all.collect::<Vec<_>>().join(", "));
            }
        }
        let is_listed = |expr: &Expr| query.items().iter().any(|it| is_star(it) && it.expr.span == expr.span);
        let own = Part::Query(query).children().into_iter();
        pending.extend(own.filter_map(|part| if let Part::Expr(expr) = part { Some(expr) } else { None }));
        while let Some(expr) = pending.pop() {
            pending.extend(expr.children());
            match &expr.kind {
                ExprKind::Column(..) if outer.notes.output_references.contains_key(&expr.span.start) => {}
                ExprKind::Column(path, name) => edits.replace(*name, self.sql_for(path.last()?)?),
                ExprKind::Star(_, span) if is_listed(expr) && !span.range().is_empty() => {}
                ExprKind::Star(..) | ExprKind::Loose(_) => return None,
                ExprKind::Subquery(_, inner) if outer.notes.queries.get(&inner.span)?.is_correlated => return None,
                _ => {}
            }
        }
        Some(edits)
    }

    /// `end` is where the outer query's `WHERE` ends, or would.
    fn add_filter(&self, outer: Option<&Expr>, end: usize, edits: &mut Edits) {
        let Some(own) = self.select.filter.as_ref().map(|filter| self.slice(filter.span)) else { return };
        match outer {
            Some(outer) => {
                edits.insert(outer.span.start, format!("({own}) AND ("));
                edits.insert(end, ")");
            }
            None => edits.insert(end, format!("WHERE {own}")),
        }
    }
}

/// The `FROM` list.
fn tables_span(select: &Select) -> Span {
    Span::new(select.rows_span.start, select.filter.as_ref().map_or(select.rows_span.end, |it| it.span.start - 1))
}

/// Drops a lock's `OF`, whose name is gone.
fn lock_all(outer: Resolved, lock: &Lock, edits: &mut Edits) {
    if let Some(of) = lock.span.range().find(|&at| outer.statement.is_word(at, "of")) {
        edits.replace(Span::new(of, of + 2 * lock.tables.len()), "");
    }
}

/// SQL for whether the client has these privileges on the view and on its own tables, may read all others that it names,
/// and meets the policies that the view would. With `stores_rows`, the view must have no `CHECK OPTION`.
fn rights(notes: &Notes, view: &Table, inner: &Inner, privileges: &[&str], stores_rows: bool) -> Option<String> {
    let note = notes.tables.get(&view.name_span.start)?;
    let granted = |privileges: &[&str]| {
        let each = privileges.iter().map(|it| format!("pg_catalog.has_table_privilege(c.oid, '{it}')"));
        each.collect::<Vec<_>>().join(" AND ")
    };
    let mut of_view = granted(privileges);
    if note.has_row_security && !matches!(note.relation.kind, RelationKind::View { security_invoker: true, .. }) {
        of_view += " AND pg_catalog.pg_get_userbyid(c.relowner) = CURRENT_USER";
    }
    if stores_rows {
        of_view += " AND pg_catalog.concat(c.reloptions) NOT LIKE '%check_option%'";
    }
    let own: Vec<_> =
        inner.select.from.iter().flat_map(|from| Part::From(from).tables()).map(|it| it.name_span.start).collect();
    let mut tests: Vec<String> = (inner.text.notes.tables.iter())
        .map(|(at, it)| holds(it.relation, &granted(if own.contains(at) { privileges } else { &["SELECT"] })))
        .chain([holds(note.relation, &of_view)])
        .collect();
    tests.sort_unstable();
    Some(tests.join(" AND "))
}

/// A name in `has_table_privilege` would be an error for a role that may not use its schema.
fn holds(relation: &Relation, condition: &str) -> String {
    format!(
        "EXISTS (SELECT FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace \
         WHERE n.nspname = {} AND c.relname = {} AND pg_catalog.has_schema_privilege(n.oid, 'USAGE') AND {condition})",
        quote::literal(&relation.schema),
        quote::literal(&relation.name)
    )
}
