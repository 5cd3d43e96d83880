//! Plans a `SELECT`: its rows, its aggregation, and the clauses after those.

use super::aggregate;
use super::exchange::unmovable;
use super::order::{Ordering, Page};
use super::rows::{Demand, Move, Rows};
use super::{Mode, Planner, Reader, Site, Subplan};
use crate::bind::Var;
use crate::read::logical::{Conjunct, Distinct, Expr, Grouping, Item, Limit, Query, RelationKind, Select, Target};
use crate::read::sql::{Sql, sql};
use shardwire_base::error::Result;
use shardwire_sql::quote;

impl Planner<'_, '_> {
    pub(super) fn select(&mut self, select: &Select, query: &Query) -> Result<Subplan> {
        let pushed =
            self.pushed_limits.remove(&select.id).map(|count| Limit { count: Some(count), ..Limit::default() });
        let limit = pushed.as_ref().unwrap_or(&query.limit);
        self.lock_ahead(select, query)?;
        let page = Page::of(select, query, limit);
        self.plan_searches(select, query);
        let clauses = Demand { page: page.as_ref(), ..Demand::of(select.clauses()) };
        let having: Vec<&Conjunct> = select.having.iter().collect();
        let mut rows = match &select.grouping {
            Grouping::Aggregate(aggregation) => {
                let rows = self.input(select, &self.aggregation_demand(aggregation, select.input.is_repeatable))?;
                let groups = self.aggregate(rows, aggregation, &select.buckets.grouped_by)?;
                self.filter(groups, &having, &clauses)?
            }
            _ => self.input(select, &clauses)?,
        };
        let exprs: Vec<&Expr> = select.clauses().collect();
        rows = self.brought_together(rows, select, &exprs, &clauses)?;
        if !matches!(select.grouping, Grouping::AsWritten { .. }) {
            rows = self.prepare(rows, &exprs, &clauses)?;
        } else if !exprs.iter().all(|expr| self.is_local(expr, &rows.site)) {
            // Rows that are looked up would have to join the groups.
            rows = self.gather(rows, &clauses)?;
        }
        if self.mode == Mode::Distribute && rows.site.is_split() && calls_after_limit(select, query, limit) {
            rows = self.gather(rows, &clauses)?;
        }
        rows.site = exprs.iter().fold(rows.site, |site, expr| self.site_after(expr, site));
        let ordering = self.project(&rows, select, query)?;
        self.order(ordering, query, limit)
    }

    /// The rows of `FROM` and `WHERE`.
    pub(super) fn input(&mut self, select: &Select, demand: &Demand) -> Result<Rows> {
        if let Some(nest) = self.nests.remove(&select.id) {
            return self.unnest(nest);
        }
        let pushed = self.pushed_filters.remove(&select.id).unwrap_or_default();
        let (input, pushed) = (&select.input, pushed.iter().collect::<Vec<_>>());
        let plan = |planner: &mut Self| planner.relation(&input.relation, &pushed, demand);
        match Site::of(&input.spread, &input.footprint) {
            _ if self.mode != Mode::Distribute => plan(self),
            Some(site) => {
                let site = if input.is_repeatable { site } else { site.computed_once() };
                Ok(Rows { site, ..self.in_mode(Mode::Colocated, plan)? })
            }
            None if select.is_opaque && input.joined.is_split() => {
                let RelationKind::Inner { items, conjuncts } = &input.relation.kind else { return Err(unmovable()) };
                let from = items.first().ok_or_else(unmovable)?;
                let rows = self.in_mode(Mode::Colocated, |planner| planner.relation(from, &[], demand))?;
                let site = Site::of(&input.joined, &input.footprint).ok_or_else(unmovable)?;
                let unpadded = if from.leaves().len() == 1 { rows.columns.clone() } else { rows.unpadded };
                self.filter(Rows { site, unpadded, ..rows }, &Vec::from_iter(conjuncts), demand)
            }
            None if select.is_opaque => {
                Ok(Rows { site: Site::One, ..self.in_mode(Mode::Collect(Reader::OneShard), plan)? })
            }
            None => plan(self),
        }
    }

    /// Moves rows so that each group and each window's partition is on one shard. Without any, they go where `exprs` need.
    fn brought_together(&mut self, mut rows: Rows, select: &Select, exprs: &[&Expr], demand: &Demand) -> Result<Rows> {
        let buckets = &select.buckets;
        let groups = matches!(select.grouping, Grouping::AsWritten { .. }).then_some(&buckets.grouped_by);
        // Postgres expands a set after `DISTINCT ON`, which could not be redone over the expanded rows.
        let distinct_on =
            buckets.distinct_by.as_ref().filter(|_| select.returns_set && matches!(select.distinct, Distinct::On(_)));
        let lists: Vec<&Vec<Var>> = groups.into_iter().chain(distinct_on).chain(&buckets.partitions).collect();
        if lists.is_empty() {
            return self.sent_to_subqueries(rows, exprs, &[], demand);
        }
        if lists.iter().all(|by| self.keeps_together(&rows.site, by)) {
            return Ok(rows);
        }
        let is_common = |var: &Var| {
            self.graph.key_type(*var).is_some() && rows.columns.contains(var) && lists.iter().all(|by| by.contains(var))
        };
        let to = match lists[0].iter().copied().find(is_common).zip(self.widest_colo()) {
            Some((key, colo)) if distinct_on.is_none() && self.estimate(&mut rows)? > aggregate::MANY_ROWS => {
                Move::Repartition(key, colo)
            }
            _ => Move::Gather,
        };
        self.move_rows(rows, to, demand)
    }

    /// Prints everything before `ORDER BY`.
    fn project<'q>(&mut self, rows: &Rows, select: &'q Select, query: &Query) -> Result<Ordering<'q>> {
        let site = &rows.site;
        let hidden: Vec<Sql> = select.hidden.iter().map(|expr| self.print(expr, site)).collect::<Result<_>>()?;
        let items = select.items.iter().map(|item| self.item(item, site)).collect::<Result<Vec<_>>>()?;
        let mut tail = rows.clauses();
        if let Grouping::AsWritten { group_by, having, dependent } = &select.grouping {
            tail.push_word(self.print(group_by, site)?);
            for dependent in dependent.iter().filter(|_| rows.is_moved) {
                if dependent.cast.is_some() {
                    return Err(unmovable());
                }
                tail.push(sql![", ", self.print(&dependent.column, site)?]);
            }
            tail.push_word(self.print(having, site)?);
        }
        tail.push_word(self.print(&select.windows, site)?);

        let is_distinct_already = select.buckets.distinct_by.as_ref().is_none_or(|by| self.keeps_together(site, by));
        let copies =
            select.items.iter().zip(&query.outputs).filter_map(|(item, &output)| Some((item.expr.column?, output)));
        let copies: Vec<(Var, Var)> =
            copies.flat_map(|(input, output)| self.keys_of(site, input).map(move |key| (key.var, output))).collect();
        let mut site = self.pruned(rows)?;
        if let (Site::Split { keys, .. }, Grouping::AsWritten { .. }) = (&mut site, &select.grouping) {
            keys.retain(|key| select.buckets.grouped_by.contains(&key.var));
        }
        Ok(Ordering {
            head: sql!["SELECT"],
            distinct: &select.distinct,
            is_distinct_already,
            items,
            hidden,
            hidden_columns: select.hidden.iter().map(|expr| expr.column).collect(),
            tail,
            locks: rows.locks.join(" "),
            skips_locked: select.locks.is_some_and(|locks| locks.skips_locked),
            queue: self.queue_read(rows, select, query)?,
            site: site.renamed(copies.into_iter()),
            is_sorted: rows.is_sorted,
        })
    }

    fn item(&mut self, item: &Item, site: &Site) -> Result<Sql> {
        let value = self.print(&item.expr, site)?;
        let Some(name) = item.name.as_deref().map(quote::name) else { return Ok(value) };
        let has_name = item
            .expr
            .column
            .and_then(|var| self.names.get(&var))
            .is_some_and(|column| column.ends_with(&format!("\".{name}")));
        Ok(if has_name { value } else { sql![value, " AS ", name] })
    }
}

/// Whether it has a volatile item, such as `pg_notify(..)`, that Postgres evaluates only until the limit is reached. Each
/// shard would evaluate it for a limit of its own.
fn calls_after_limit(select: &Select, query: &Query, limit: &Limit) -> bool {
    let is_sorted_by = |at| query.order.iter().any(|sort| matches!(sort.target, Target::Output(own) if own == at));
    limit.count.is_some()
        && select.locks.is_none()
        && !select.is_opaque
        && matches!(select.distinct, Distinct::No)
        && select.items.iter().enumerate().any(|(at, item)| item.expr.is_volatile && !is_sorted_by(at))
}

/// The expression that an item of `ORDER BY` stands for, if it is known.
pub fn target_expr<'s>(select: &'s Select, target: &Target) -> Option<&'s Expr> {
    match target {
        Target::Output(at) if !select.items.iter().any(|item| item.expr.has_unknown_names) => {
            Some(&select.items.get(*at)?.expr)
        }
        Target::Hidden(at) => select.hidden.get(*at),
        _ => None,
    }
}
