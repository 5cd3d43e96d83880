//! `FOR UPDATE` through a join of tables that lie apart.
//!
//! A row is locked only by a statement on its own shard, so locked rows cannot be moved to a join. With several locked
//! tables, the join runs once for each. All but the last run lock one table's rows and fetch them, and the later runs
//! read those in the table's place.

use super::exchange::{Received, Reduction};
use super::order::Ordering;
use super::rows::{Demand, Rows};
use super::select::target_expr;
use super::{Mode, Planner, Site};
use crate::bind::{Spread, Var};
use crate::read::logical::{Body, Count, Distinct, Expr, Leaf, Limit, Query, Select, Sort, Source, Target};
use crate::read::plan::Number;
use crate::read::sql::{Sql, sql};
use shardwire_base::error::{Error, Result};

/// What has been done about a locked table while the runs are planned.
pub enum LockedRows {
    /// A later run will lock it.
    Waiting,
    Fetched {
        rows: Sql,
        vars: Vec<Var>,
        estimate: Option<f64>,
    },
}

pub fn refusal() -> Error {
    Error::refused(
        "cannot lock these rows in a query that combines rows of several shards",
        "Select the keys first, then lock those rows in a query of their table alone.",
    )
}

impl Planner<'_, '_> {
    pub(super) fn locks_of(&self, leaf: &Leaf) -> Vec<String> {
        if self.locked.contains_key(&std::ptr::from_ref(leaf)) { Vec::new() } else { leaf.locks.clone() }
    }

    /// The rows of a table that an earlier run has locked.
    pub(super) fn locked_rows(&mut self, leaf: &Leaf) -> Option<Rows> {
        let Some(LockedRows::Fetched { rows, vars, estimate }) = self.locked.get(&std::ptr::from_ref(leaf)) else {
            return None;
        };
        let (rows, vars, estimate) = (rows.clone(), vars.clone(), *estimate);
        Some(Rows { estimate, ..self.named(rows, &vars, Site::One) })
    }

    /// Plans every run but the last.
    pub(super) fn lock_ahead(&mut self, select: &Select, query: &Query) -> Result<()> {
        let (input, Some(locks)) = (&select.input, select.locks) else { return Ok(()) };
        let mut leaves = input.relation.leaves();
        leaves.retain(|leaf| !leaf.locks.is_empty() && !matches!(leaf.spread, Spread::Whole(_)));
        if self.mode != Mode::Distribute
            || select.is_opaque
            || leaves.len() < 2
            || input.spread.is_split()
            || input.footprint.scans.is_empty()
        {
            return Ok(());
        }
        // A row that a later run skips could not be made up for, and a volatile condition could disagree with itself.
        let is_volatile = input.relation.conjuncts().iter().any(|conjunct| conjunct.expr.is_volatile);
        if (locks.skips_locked && query.limit.is_set())
            || is_volatile
            || leaves.iter().any(|leaf| !matches!(leaf.source, Source::Table { .. }))
        {
            return Err(refusal());
        }
        let copies = input.relation.leaves().into_iter().filter(|leaf| matches!(leaf.spread, Spread::Whole(_)));
        let copies: Vec<*const Leaf> = copies.map(std::ptr::from_ref).collect();
        self.locked.extend(
            leaves
                .iter()
                .map(|&leaf| std::ptr::from_ref(leaf))
                .chain(copies.iter().copied())
                .map(|leaf| (leaf, LockedRows::Waiting)),
        );
        for (at, &leaf) in leaves.iter().enumerate() {
            self.locked.remove(&std::ptr::from_ref(leaf));
            if at + 1 < leaves.len() {
                let fetched = self.lock_one(leaf, select, query)?;
                self.locked.insert(std::ptr::from_ref(leaf), fetched);
            }
        }
        copies.iter().for_each(|leaf| drop(self.locked.remove(leaf)));
        Ok(())
    }

    fn lock_one(&mut self, leaf: &Leaf, select: &Select, query: &Query) -> Result<LockedRows> {
        let sorted_by: Vec<&Expr> = query
            .order
            .iter()
            .map(|sort| target_expr(select, &sort.target).filter(|expr| expr.is_simple()))
            .collect::<Option<_>>()
            .ok_or_else(refusal)?;
        let vars: Vec<Var> = leaf.columns.iter().chain(&leaf.row).map(|column| column.0).collect();
        let mut demand = Demand::of(sorted_by.iter().copied());
        demand.columns.extend(&vars);
        let rows = self.input(select, &demand)?;
        // A row that matches several times is fetched as often, and its place tells the copies from equal rows.
        let place = format!(
            "pg_catalog.concat(pg_catalog.pg_postmaster_start_time(), pg_catalog.current_database(), {0}.tableoid, {0}.ctid)",
            leaf.name
        );
        let items = self.outputs(&rows, &vars)?.into_iter().map(|output| output.1).chain([place.into()]).collect();
        let ordering = Ordering {
            head: sql!["SELECT"],
            distinct: &Distinct::No,
            items,
            hidden: sorted_by.iter().map(|expr| self.print(expr, &rows.site)).collect::<Result<_>>()?,
            hidden_columns: sorted_by.iter().map(|expr| expr.column).collect(),
            locks: rows.locks.join(" "),
            skips_locked: select.locks.is_some_and(|locks| locks.skips_locked),
            ..Ordering::of_rows(rows.clauses(), self.pruned(&rows)?)
        };
        let hidden =
            |(at, sort): (usize, &Sort)| Sort { target: Target::Hidden(at), options: sort.options.clone(), ..*sort };
        let run = Query {
            body: Body::Values(Expr::default()),
            order: query.order.iter().enumerate().map(hidden).collect(),
            limit: Limit {
                count: rows_reached(&query.limit).ok_or_else(refusal)?,
                offset: None,
                with_ties: query.limit.with_ties,
            },
            outputs: vars.iter().copied().chain([self.new_column()]).collect(),
            names: Vec::new(),
            ctes: Vec::new(),
            literals: Vec::new(),
            outer: Default::default(),
            ..*query
        };
        let plan = self.order(ordering, &run, &run.limit)?;
        let received: Received = self.exchange(plan, &run.outputs, Reduction::None)?;
        let distinct =
            format!("(SELECT DISTINCT ON (c{}) {} FROM ", vars.len() + 1, received.values[..vars.len()].join(", "));
        self.estimate_exchanges(received.id + 1)?;
        let estimate = self.exchanges[received.id].source.estimated_rows;
        Ok(LockedRows::Fetched {
            rows: sql![distinct, crate::read::Part::Input(received.id), " AS u)"],
            vars,
            estimate,
        })
    }
}

/// How many rows a limit and its offset lock: all for the inner `None`. The outer one means that this is not known.
fn rows_reached(limit: &Limit) -> Option<Option<Count>> {
    let (Some(count), Some(offset)) = (&limit.count, &limit.offset) else { return Some(limit.count.clone()) };
    if let (Some(Number::Constant(count)), Some(Number::Constant(offset))) = (count.number, offset.number) {
        let total = count.checked_add(offset)?;
        return Some(Some(Count { expr: Expr::text(total.to_string()), number: Some(Number::Constant(total)) }));
    }
    let mut expr = Expr::text("(");
    expr.pieces.extend(
        count.expr.pieces.iter().chain(&Expr::text(")::int8 + coalesce((").pieces).chain(&offset.expr.pieces).cloned(),
    );
    expr.pieces.extend(Expr::text(")::int8, 0)").pieces);
    (count.expr.is_simple() && offset.expr.is_simple()).then_some(Some(Count { expr, number: None }))
}
