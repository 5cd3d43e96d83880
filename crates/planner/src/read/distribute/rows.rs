//! Rows that are being planned: a `FROM` list and its conditions, which can be filtered, wrapped and moved.

use super::aggregate::Partials;
use super::exchange::{Received, Reduction, unmovable};
use super::order::Page;
use super::{Mode, Planner, Site, Subplan, column_name, lock};
use crate::bind::{SplitKey, Var};
use crate::read::logical::{Aggregation, Conjunct, Expr, Vars};
use crate::read::plan::Delivery;
use crate::read::sql::{Part, Sql, sql};
use shardwire_base::error::Result;
use shardwire_base::placement::ColoId;

/// Rows are filtered by another exchange's values if sending those to every shard costs this much less.
const NARROWING_GAIN: f64 = 2.0;

/// The items of a select list, each with the column that it gives.
pub type Outputs = Vec<(Var, Sql)>;

#[derive(Clone)]
pub struct Rows {
    pub from: Vec<Sql>,
    pub filters: Vec<Sql>,
    /// The columns that can be selected.
    pub columns: Vars,
    pub site: Site,
    /// The columns that no outer join pads, so that a condition on one removes rows of its table.
    pub unpadded: Vars,
    /// The locking clauses of its tables, which keep the rows where they are.
    pub locks: Vec<String>,
    /// Set once each row stands for several.
    pub partials: Option<Partials>,
    pub estimate: Option<f64>,
    pub is_sorted: bool,
    /// Some of its tables are now subqueries, which have no primary key.
    pub is_moved: bool,
}

/// What the operators after some rows need of them.
#[derive(Clone, Default)]
pub struct Demand<'d> {
    pub columns: Vars,
    pub has_unknown_names: bool,
    /// The aggregation that they go to, if that could start before a join. Its arguments are not in `columns`.
    pub aggregation: Option<&'d Aggregation>,
    pub is_padded: bool,
    /// Only the first of them in this order can reach the answer.
    pub page: Option<&'d Page<'d>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Move {
    Gather,
    Broadcast,
    Repartition(Var, ColoId),
}

impl Rows {
    pub fn new(from: Vec<Sql>, columns: Vars, site: Site) -> Self {
        let (unpadded, filters, locks) = (columns.clone(), Vec::new(), Vec::new());
        Self {
            from,
            filters,
            columns,
            site,
            unpadded,
            locks,
            partials: None,
            estimate: None,
            is_sorted: false,
            is_moved: false,
        }
    }

    pub fn select(&self, items: Sql) -> Sql {
        let mut sql = sql!["SELECT"];
        sql.push_word(items);
        sql.push_word(self.clauses());
        sql
    }

    /// `FROM` and `WHERE`.
    pub fn clauses(&self) -> Sql {
        let mut sql = Sql::default();
        for (keyword, list, separator) in [("FROM ", &self.from, ", "), ("WHERE ", &self.filters, " AND ")] {
            if !list.is_empty() {
                sql.push_word(sql![keyword, Sql::list(list, separator)]);
            }
        }
        sql
    }

    /// Its `FROM` list as one side of a join.
    pub fn joinable(&self) -> Sql {
        match &self.from[..] {
            [only] => only.clone(),
            all => sql!["(", Sql::list(all, " CROSS JOIN "), ")"],
        }
    }

    /// Takes in all of `other` but its SQL and its site.
    pub fn absorb(&mut self, other: Self) {
        self.columns.extend(other.columns);
        self.locks.extend(other.locks);
        self.partials = self.partials.take().or(other.partials);
        (self.estimate, self.is_sorted, self.is_moved) = (None, false, self.is_moved || other.is_moved);
    }

    pub fn filter(&mut self, condition: Sql) {
        self.filters.push(sql!["(", condition, ")"]);
        self.estimate = None;
    }
}

impl<'d> Demand<'d> {
    pub fn of<'e>(exprs: impl IntoIterator<Item = &'e Expr>) -> Self {
        Self::default().with(exprs)
    }

    pub fn with<'e>(mut self, exprs: impl IntoIterator<Item = &'e Expr>) -> Self {
        for expr in exprs {
            self.columns.extend(&expr.columns);
            self.has_unknown_names |= expr.has_unknown_names;
        }
        self
    }

    /// That of rows which these conditions are yet to filter.
    pub fn before(&self, conjuncts: &[&Conjunct]) -> Self {
        let page = self.page.filter(|_| conjuncts.is_empty());
        Self { page, ..self.clone() }.with(conjuncts.iter().map(|conjunct| &conjunct.expr))
    }
}

impl Planner<'_, '_> {
    /// Applies conditions, wherever the rows must go for that.
    pub(super) fn filter(&mut self, mut rows: Rows, conjuncts: &[&Conjunct], demand: &Demand) -> Result<Rows> {
        let is_early = |expr: &Expr| self.is_local(expr, &rows.site) && !(expr.needs_home && demand.page.is_some());
        let (local, others): (Vec<&Conjunct>, Vec<_>) = conjuncts.iter().partition(|conjunct| is_early(&conjunct.expr));
        local.into_iter().try_for_each(|conjunct| self.apply(&mut rows, conjunct))?;
        let exprs: Vec<&Expr> = others.iter().map(|conjunct| &conjunct.expr).collect();
        let (page, demand) = (demand.page, demand.before(&others));
        let rows = self.sent_to_subqueries(rows, &exprs, &[], &demand)?;
        let mut rows = self.prepare(rows, &exprs, &demand)?;
        // A condition such as `pg_try_advisory_lock(id)` then stops at the limit, as it does after a scan of an index.
        let is_moved = !rows.site.is_split() && rows.from.iter().any(|from| from.inputs().next().is_some());
        if let Some(page) = page.filter(|_| is_moved && exprs.iter().any(|expr| expr.needs_home)) {
            rows = self.sorted(rows, page, &demand)?;
        }
        others.into_iter().try_for_each(|conjunct| self.apply(&mut rows, conjunct))?;
        Ok(rows)
    }

    /// Applies a condition where the rows are.
    pub(super) fn apply(&mut self, rows: &mut Rows, conjunct: &Conjunct) -> Result<()> {
        rows.site = self.site_after(&conjunct.expr, std::mem::replace(&mut rows.site, Site::Any));
        let condition = self.print(&conjunct.expr, &rows.site)?;
        rows.filter(condition);
        let Site::Split { keys, .. } = &mut rows.site else { return Ok(()) };
        // A column that equals a key is a key too, and neither is NULL.
        for (a, b) in conjunct.equalities.iter().flat_map(|&(a, b)| [(a, b), (b, a)]) {
            let colos: Vec<ColoId> = keys.iter().filter(|key| key.var == a).map(|key| key.colo).collect();
            keys.retain(|key| !(colos.contains(&key.colo) && [a, b].contains(&key.var)));
            keys.extend(
                colos.into_iter().flat_map(|colo| [a, b].map(|var| SplitKey { var, colo, is_never_null: true })),
            );
        }
        Ok(())
    }

    /// Takes the rows to where these expressions can be evaluated for them.
    pub(super) fn prepare(&mut self, mut rows: Rows, exprs: &[&Expr], demand: &Demand) -> Result<Rows> {
        if self.mode == Mode::Distribute
            && rows.locks.is_empty()
            && !exprs.iter().all(|expr| self.is_local(expr, &rows.site))
        {
            let sublinks: Vec<_> = exprs.iter().flat_map(|expr| expr.sublinks()).collect();
            return self.look_up(rows, &sublinks, &[], demand);
        }
        rows.site = exprs.iter().fold(rows.site, |site, expr| self.site_after(expr, site));
        Ok(rows)
    }

    /// The columns of these rows that are still needed.
    pub(super) fn needed(&self, rows: &Rows, demand: &Demand) -> Vec<Var> {
        let mut wanted = demand.columns.clone();
        wanted.extend(
            demand.aggregation.iter().flat_map(|found| &found.aggregates).flat_map(|aggregate| &aggregate.call.columns),
        );
        wanted.extend(rows.partials.iter().flat_map(Partials::columns));
        self.sources(&wanted, &rows.columns).into_iter().collect()
    }

    pub(super) fn outputs(&mut self, rows: &Rows, vars: &[Var]) -> Result<Outputs> {
        vars.iter().map(|&var| Ok((var, self.column(var, &rows.site)?))).collect()
    }

    /// Wraps the rows in a subquery that has these outputs, and `clauses` after its `WHERE`.
    pub(super) fn wrap(&mut self, rows: Rows, outputs: Outputs, clauses: Sql) -> Result<Rows> {
        let (vars, items): (Vec<Var>, Vec<Sql>) = outputs.into_iter().unzip();
        let mut query = rows.select(Sql::list(items, ", "));
        query.push_word(clauses);
        let site = self.pruned(&rows)?;
        let equivalents: Vec<_> =
            vars.iter().filter_map(|&var| Some((*self.shared.equivalents.get(&var)?, var))).collect();
        let site = site.renamed(vars.iter().map(|&var| (var, var)).chain(equivalents));
        let wrapped = self.named(sql!["(", query, ")"], &vars, site);
        Ok(Rows { partials: rows.partials, unpadded: Vars::new(), ..wrapped })
    }

    /// Gives an item of `FROM` an alias, under which it has these columns.
    pub(super) fn named(&mut self, relation: Sql, vars: &[Var], site: Site) -> Rows {
        let alias = self.alias();
        let names: Vec<String> = vars.iter().map(|&var| column_name(var)).collect();
        self.names.extend(vars.iter().zip(&names).map(|(&var, name)| (var, format!("{alias}.{name}"))));
        let list = if names.is_empty() { String::new() } else { format!("({})", names.join(", ")) };
        Rows {
            is_moved: true,
            ..Rows::new(vec![sql![relation, " AS ", alias, list]], vars.iter().copied().collect(), site)
        }
    }

    /// Takes split rows to the one shard, and keeps any others there.
    pub(super) fn gather(&mut self, rows: Rows, demand: &Demand) -> Result<Rows> {
        match rows.site {
            Site::Split { .. } => self.move_rows(rows, Move::Gather, demand),
            _ => Ok(Rows { site: Site::One, ..rows }),
        }
    }

    pub(super) fn move_rows(&mut self, rows: Rows, to: Move, demand: &Demand) -> Result<Rows> {
        if demand.has_unknown_names {
            return Err(unmovable());
        }
        let mut demand = demand.clone();
        demand.columns.extend(if let Move::Repartition(var, _) = to { Some(var) } else { None });
        let rows = self.narrowed(rows)?;
        let rows = self.paged(rows, &demand)?;
        let rows = self.aggregated_early(rows, &demand)?;
        let vars = self.needed(&rows, &demand);
        let received = self.send(&rows, &vars)?;
        let site = match to {
            Move::Gather => Site::One,
            Move::Broadcast => Site::Any,
            Move::Repartition(var, colo) => {
                let column = vars.iter().position(|&sent| sent == var).ok_or_else(unmovable)?;
                let (key, extent) = self.owners(received.id, column, colo)?;
                self.exchanges[received.id].delivery = Delivery::ByKey(key);
                let is_never_null = rows.site.keys().iter().any(|key| key.var == var && key.is_never_null);
                Site::Split { keys: vec![SplitKey { var, colo, is_never_null }], extent }
            }
        };
        let moved = self.named(received.relation(), &vars, site);
        let unpadded = rows.unpadded.intersection(&moved.columns).copied().collect();
        Ok(Rows { partials: rows.partials, estimate: rows.estimate, is_sorted: rows.is_sorted, unpadded, ..moved })
    }

    /// Adds an exchange for these columns of the rows.
    pub(super) fn send(&mut self, rows: &Rows, vars: &[Var]) -> Result<Received> {
        if !rows.locks.is_empty() {
            return Err(lock::refusal());
        }
        let items = self.outputs(rows, vars)?.into_iter().map(|output| output.1);
        let plan = Subplan::new(rows.select(Sql::list(items, ", ")), self.pruned(rows)?);
        let received = self.exchange(plan, vars, Reduction::None)?;
        self.exchanges[received.id].source.estimated_rows = rows.estimate;
        Ok(received)
    }

    /// The rows' site, without the shards that own none of the keys which an earlier exchange has found.
    pub(super) fn pruned(&mut self, rows: &Rows) -> Result<Site> {
        let Site::Split { keys, mut extent } = rows.site.clone() else { return Ok(rows.site.clone()) };
        let mut seen = Vec::new();
        extent.each(&mut |part| {
            seen.extend(if let crate::read::Extent::Owners { exchange, .. } = part { Some(*exchange) } else { None })
        });
        for key in keys.iter().filter(|key| rows.unpadded.contains(&key.var)) {
            for (exchange, column) in self.providers_of(key.var) {
                if !seen.contains(&exchange) {
                    seen.push(exchange);
                    extent = extent.and(self.owners(exchange, column, key.colo)?.1);
                }
            }
        }
        Ok(Site::Split { keys, extent })
    }

    /// Keeps only the rows that match the values of a much smaller exchange. This makes a join a batched look-up.
    pub(super) fn narrowed(&mut self, mut rows: Rows) -> Result<Rows> {
        let mut read: Vec<usize> = rows.from.iter().chain(&rows.filters).flat_map(Sql::inputs).collect();
        for var in rows.unpadded.clone().into_iter().filter(|_| !rows.site.is_any()).collect::<Vec<_>>() {
            for (exchange, column) in self.providers_of(var) {
                if read.contains(&exchange) || self.exchanges[exchange].delivery != Delivery::All {
                    continue;
                }
                self.estimate_exchanges(exchange + 1)?;
                let values = self.exchanges[exchange].source.estimated_rows.unwrap_or(f64::INFINITY);
                if values * NARROWING_GAIN * (self.context.map.shard_count() as f64) < self.estimate(&mut rows)? {
                    let name = self.column(var, &rows.site)?;
                    rows.filter(sql![
                        name,
                        format!(" IN (SELECT c{} FROM ", column + 1),
                        Part::Input(exchange),
                        " AS u)"
                    ]);
                    read.push(exchange);
                }
            }
        }
        Ok(rows)
    }
}
