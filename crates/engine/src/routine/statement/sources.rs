//! Replaces the parts of a statement that have calls and depend on no outer row by their results: functions in `FROM`,
//! `VALUES`, subqueries, CTEs, and repeatable calls with constant arguments.

use super::calls::{Calls, Site, apply_alias, ordinality, returns_set, varies};
use super::expression::Draft;
use super::items::{refers_to_rows, sees_own_rows};
use crate::routine::BoundSql;
use crate::routine::bound_sql::type_sql;
use crate::routine::machine::Machine;
use crate::routine::value::{Table, Value};
use shardwire_base::error::Result;
use shardwire_catalog::Catalog;
use shardwire_catalog::phrases::Phrases;
use shardwire_sql::parse::{Alias, Body, Cte, Expr, ExprKind, From, Part, Query, Span};
use shardwire_sql::quote;

/// A statement, and what has been replaced in it.
struct Replacing<'c> {
    draft: Draft<'c>,
    replaced: Vec<Span>,
}

impl Machine<'_> {
    /// `None` if there is no such part.
    pub(super) async fn replace_sources(&mut self, calls: &Calls) -> Result<Option<BoundSql>> {
        let mut it = Replacing { draft: Draft::new(calls, self.host.state()), replaced: Vec::new() };
        for cte in ctes(calls) {
            let is_used =
                cte.query.change().is_some() || calls.root().tables().any(|table| table.name.name == cte.name);
            if is_used && is_worth_replacing(calls, &cte.query) {
                self.replace_query(&mut it, &cte.query).await?;
            }
        }
        let is_cte = |query: &Query| calls.tree.with.as_ref().is_some_and(|with| with.span.contains(query.span));
        let (mut pending, mut is_first) = (calls.root().children(), true);
        pending.reverse();
        while let Some(part) = pending.pop() {
            match part {
                Part::From(from @ From::Join(_)) => {
                    pending.extend(Part::From(from).children().into_iter().rev());
                    continue;
                }
                Part::From(From::Functions { calls: list, alias, span }) => {
                    let is_constant = |call: &Expr| is_first || !refers_to_rows(call, self.host.txn());
                    if list.iter().all(is_constant)
                        && list.iter().all(|call| is_reducible(calls, call))
                        && list.iter().any(|call| calls.site(call).is_some())
                    {
                        self.replace_functions(&mut it, list, alias.as_ref(), *span).await?;
                    }
                }
                Part::From(From::Subquery { query, lateral: false, .. })
                    if is_worth_replacing(calls, query) && !may_be_filtered(calls, query) =>
                {
                    self.replace_query(&mut it, query).await?;
                }
                Part::Query(query) if is_cte(query) => continue,
                Part::Query(query)
                    if calls.inserted().is_some() && calls.has_any(query.span) && !is_recursive(calls) =>
                {
                    self.replace_inserted(&mut it, query).await?
                }
                Part::Query(arm) if is_worth_replacing(calls, arm) => drop(self.replace_query(&mut it, arm).await?),
                _ => {}
            }
            is_first = false;
        }
        self.replace_values(&mut it, &calls.tree).await?;
        if it.replaced.is_empty() {
            self.replace_constants(&mut it).await?;
        }
        let Replacing { mut draft, replaced } = it;
        let readers = calls.readers(self.txn(), |span| replaced.iter().all(|done| !done.contains(span)));
        self.check_unseen(&draft, &readers)?;
        calls.keep_names(&mut draft.edits, &replaced);
        Ok((!replaced.is_empty()).then(|| draft.statement()))
    }

    async fn replace_inserted(&mut self, it: &mut Replacing<'_>, source: &Query) -> Result<()> {
        let rows = match (self.replace_values(it, source).await?, &source.body) {
            (true, Body::Values(rows)) => rows.len(),
            _ => self.replace_query(it, source).await?,
        };
        if rows > 1 && self.calls_read_targets(it.draft.calls) { Err(sees_own_rows()) } else { Ok(()) }
    }

    /// Each value stays where it is, so that `DEFAULT` and untyped literals keep their meaning.
    async fn replace_values(&mut self, it: &mut Replacing<'_>, query: &Query) -> Result<bool> {
        let (Body::Values(rows), calls) = (&query.body, it.draft.calls) else { return Ok(false) };
        if query.span != query.body_span || !rows.iter().flatten().all(|expr| is_reducible(calls, expr)) {
            return Ok(false);
        }
        for expr in rows.iter().flatten() {
            self.reduce(&mut it.draft, expr).await?;
        }
        it.replaced.extend(calls.within(query.span).iter().map(|site| site.span));
        let subqueries = Part::Query(query).queries().skip(1).filter(|inner| calls.has_any(inner.span));
        it.replaced.extend(subqueries.map(|inner| inner.span));
        Ok(true)
    }

    /// Returns how many rows the query has.
    async fn replace_query(&mut self, it: &mut Replacing<'_>, query: &Query) -> Result<usize> {
        let (calls, catalog) = (it.draft.calls, self.catalog());
        // The CTEs that it reads must not run twice, so they are replaced first.
        let mut needed = vec![query];
        for cte in ctes(calls).iter().rev().filter(|cte| cte.span.end <= query.span.start) {
            if needed.iter().any(|user| Part::Query(user).tables().any(|table| table.name.name == cte.name)) {
                needed.push(&cte.query);
            }
        }
        let mut rows = 0;
        while let Some(next) = needed.pop() {
            if it.replaced.contains(&next.span) {
                continue;
            }
            let is_earlier = |cte: &&Cte| cte.span.end <= next.span.start && it.replaced.contains(&cte.query.span);
            let with: Vec<_> = ctes(calls).iter().filter(is_earlier).map(|cte| it.draft.sql(cte.span)).collect();
            let sql = match (it.draft.sql(next.span), &next.with) {
                (sql, _) if with.is_empty() => sql,
                (sql, None) => format!("WITH {} {sql}", with.join(", ")),
                (sql, Some(_)) => format!("WITH {} SELECT * FROM ({sql}) AS part", with.join(", ")),
            };
            let readers = calls.readers(self.txn(), |span| next.span.contains(span));
            self.check_unseen(&it.draft, &readers)?;
            let table = self.run(&it.draft.arguments.with(sql), 0).await?;
            it.draft.writers.extend(
                calls.within(next.span).iter().filter(|site| !site.is_repeatable).map(|site| site.definition().oid),
            );
            it.draft.writers.extend(next.change().map(|_| calls.targets(self.txn())).unwrap_or_default());
            let sql = with_untyped_items(&mut it.draft, next, &table, &catalog)?;
            it.draft.replace(next.span, sql);
            it.replaced.push(next.span);
            rows = table.rows.len();
        }
        Ok(rows)
    }

    /// One function in `FROM`, or those of a `ROWS FROM`.
    async fn replace_functions(
        &mut self,
        it: &mut Replacing<'_>,
        list: &[Expr],
        alias: Option<&Alias>,
        span: Span,
    ) -> Result<()> {
        let (calls, catalog, draft) = (it.draft.calls, self.catalog(), &mut it.draft);
        let Some(first) = list.iter().find_map(|expr| calls.site(expr)) else { return Ok(()) };
        // The rows of each function, as whole values and by columns.
        let (mut columns, mut whole, mut results) = (Vec::new(), Vec::new(), Vec::new());
        for expr in list {
            let Some(site) = calls.site(expr) else {
                self.reduce(draft, expr).await?;
                let definitions =
                    calls.statement().after(expr.span.end, "as").and_then(|at| calls.statement().inside(at));
                let call =
                    draft.sql(Span::new(expr.span.start, definitions.map_or(expr.span.end, |list| list.end + 1)));
                let table = self.run(&draft.arguments.with(format!("SELECT * FROM ROWS FROM ({call})")), 0).await?;
                results.push((table.columns.len(), table.rows));
                columns.extend(table.columns);
                continue;
            };
            draft.sets.clear();
            let (table, own) =
                (self.call_site(draft, expr, site).await?, site.columns(alias.filter(|_| list.len() == 1)));
            let split = |value: Value| if site.binding.result.fields.is_some() { value.fields() } else { vec![value] };
            results.push((
                own.len(),
                table.values().map(|value| split(value).into_iter().map(|it| it.text).collect()).collect(),
            ));
            columns.extend(own);
            whole = table.rows;
        }
        let numbers = ordinality(&calls.statement(), span);
        columns.extend(numbers.clone());
        let name = apply_alias(&mut columns, alias, first);
        it.replaced.push(span);
        if list.len() == 1 && first.binding.result.fields.is_some() && !first.binding.result.is_anonymous() {
            // A reference to the whole row keeps its type this way.
            let rows = draft.arguments.array(whole.iter().map(|row| row.first()?.as_deref()));
            let row_type = type_sql(catalog.base_type(first.binding.result.oid), &catalog)?;
            let names: Vec<_> = columns.iter().map(|column| quote::name(&column.name)).collect();
            let numbers = if numbers.is_some() { "WITH ORDINALITY" } else { "" };
            draft.edits.replace(
                span,
                format!("pg_catalog.unnest({rows}::{row_type}[]) {numbers} AS {name} ({})", names.join(", ")),
            );
            return Ok(());
        }
        let mut table = Table::new(columns, self.txn());
        for at in 0..results.iter().map(|(_, rows)| rows.len()).max().unwrap_or(0) {
            let parts = results
                .iter()
                .flat_map(|(width, rows)| (0..*width).map(move |column| rows.get(at)?.get(column)?.clone()));
            table.push(parts.chain(numbers.iter().map(|_| Some((at + 1).to_string()))).collect())?;
        }
        let sql = draft.arguments.table(&table, &catalog)?;
        draft.edits.replace(span, format!("({sql}) AS {name}"));
        Ok(())
    }

    /// A value that is known beforehand can pick a shard, as in `WHERE org_id = current_org()`.
    async fn replace_constants(&mut self, it: &mut Replacing<'_>) -> Result<()> {
        let calls = it.draft.calls;
        if self.calls_read_targets(calls) || calls.sites.iter().any(|site| !site.is_repeatable) {
            return Ok(());
        }
        let in_from = calls
            .root()
            .sources()
            .flat_map(|from| if let From::Functions { calls, .. } = from { &calls[..] } else { &[] });
        let in_from: Vec<_> = in_from.map(|call| call.span).collect();
        for expr in calls.root().exprs().filter(|expr| !in_from.contains(&expr.span)).collect::<Vec<_>>() {
            let (Some(site), txn) = (calls.site(expr), &*self.txn()) else { continue };
            let is_open = |part: &Expr| {
                matches!(part.kind, ExprKind::Subquery(..)) || varies(part, txn) || returns_set(part, txn)
            };
            let is_done = it.replaced.iter().any(|done| done.contains(site.span));
            if is_done || site.binding.result.is_anonymous() || refers_to_rows(expr, txn) || expr.any(&is_open) {
                continue;
            }
            // No row may reach the call, so an error is left for the statement to meet.
            self.txn().begin_subtransaction();
            let outcome = self.reduce(&mut it.draft, expr).await;
            it.replaced.extend(self.end_subtransaction(outcome).await?.ok().map(|()| site.span));
        }
        Ok(())
    }
}

/// Those of the statement itself. A recursive `WITH` has no order in which they could be replaced.
fn ctes(calls: &Calls) -> &[Cte] {
    calls.tree.with.as_ref().filter(|with| !with.recursive).map_or(&[], |with| &with.ctes)
}

fn is_recursive(calls: &Calls) -> bool {
    calls.tree.with.as_ref().is_some_and(|with| with.recursive)
}

/// Replacing a query cuts it off from the conditions around it, so it is done only where nothing else is exact.
fn is_worth_replacing(calls: &Calls, query: &Query) -> bool {
    let is_one_row = query.select().is_some_and(|select| select.from.is_empty());
    let may_be_cut_short = calls.tree.limit.is_set() && !(is_one_row && calls.tree.select().is_some());
    let needs_every_call = |site: &Site| (!site.is_repeatable || is_one_row) && !may_be_cut_short;
    !is_recursive(calls) && calls.within(query.span).iter().any(|it| query.change().is_some() || needs_every_call(it))
}

/// Whether Postgres may apply the statement's conditions inside this subquery, and so make fewer calls.
fn may_be_filtered(calls: &Calls, query: &Query) -> bool {
    let has_no_conditions = calls
        .tree
        .select()
        .is_some_and(|select| select.filter.is_none() && !select.from.iter().any(|from| matches!(from, From::Join(_))));
    !has_no_conditions && !query.limit.is_set() && query.select().is_none_or(|select| !select.from.is_empty())
}

/// Whether the expression can be computed apart from the statement's `WITH`.
fn is_reducible(calls: &Calls, expr: &Expr) -> bool {
    calls.tree.with.is_none() || !calls.has_any(expr.span) || Part::Expr(expr).queries().next().is_none()
}

/// A query for these rows of `query`. Its untyped literals stay, since an `INSERT` or a `UNION` gives them their types.
pub fn with_untyped_items(draft: &mut Draft, query: &Query, table: &Table, catalog: &Catalog) -> Result<String> {
    let (statement, items) = (draft.calls.statement(), query.select().map_or(&[][..], |select| &select.items));
    let is_untyped = |expr: &Expr| match expr.kind {
        ExprKind::Value(at) => statement.string(at).is_some(),
        _ => matches!(expr.kind, ExprKind::Null),
    };
    let rows = draft.arguments.table(table, catalog)?;
    if items.len() != table.columns.len() || !items.iter().any(|item| is_untyped(&item.expr)) {
        return Ok(rows);
    }
    let names: Vec<_> = (0..items.len()).map(|at| format!("c{at}")).collect();
    let list = items.iter().zip(&names).zip(&table.columns).map(|((item, name), column)| {
        let sql = if is_untyped(&item.expr) { statement.slice(item.expr.span.range()) } else { name };
        (sql.to_owned(), column.name.as_str())
    });
    Ok(format!(
        "SELECT {} FROM ({rows}) AS part ({})",
        crate::routine::bound_sql::list(list.collect()),
        names.join(", ")
    ))
}
