//! Plans a whole query, and brings its rows to the query around it.

use super::exchange::Reduction;
use super::order::Ordering;
use super::{Mode, Planner, Reader, Site, Subplan};
use crate::bind::SplitKey;
use crate::read::logical::{Body, Query, Trust};
use crate::read::plan::Extent;
use crate::read::sql::{Part, Sql, sql};
use shardwire_base::error::Result;
use shardwire_sql::parse::SetKind;

impl Planner<'_, '_> {
    /// Plans a query in the present mode. The router may still have to merge its rows.
    pub(super) fn unmerged_query(&mut self, query: &Query) -> Result<Subplan> {
        let is_change = matches!(query.body, Body::Modify(_));
        if self.mode == Mode::Distribute && !is_change && (query.is_correlated || self.trust == Trust::TablesOnly) {
            let plan = self.in_mode(Mode::Collect(Reader::OneShard), |planner| planner.unmerged_query(query))?;
            return Ok(Subplan { site: Site::One, ..plan });
        }
        let with = self.define_ctes(&query.ctes)?;
        let mut plan = match &query.body {
            Body::Local { text, spread, footprint, has_tables } => {
                let site = Site::of(spread, footprint).filter(|_| self.mode != Mode::Colocated).unwrap_or(Site::Any);
                let text = self.in_mode(Mode::Colocated, |planner| planner.print(text, &Site::Any))?;
                Subplan::new(if *has_tables { sql![Part::Scan, text] } else { text }, site)
            }
            Body::Select(select) => self.select(select, query)?,
            Body::Modify(modify) => self.modify(modify)?,
            Body::Values(rows) => {
                let site = self.site_after(rows, Site::Any);
                let ordering = Ordering::of_rows(self.print(rows, &site)?, site);
                self.order(ordering, query, &query.limit)?
            }
            Body::Sets { arms, operators, kind } => {
                let ordering = self.sets(arms, operators, *kind, query)?;
                self.order(ordering, query, &query.limit)?
            }
        };
        if !with.is_empty() {
            plan.sql = sql![with, " ", plan.sql];
        }
        Ok(plan)
    }

    pub(super) fn query(&mut self, query: &Query) -> Result<Subplan> {
        let plan = self.unmerged_query(query)?;
        if plan.merge.is_none() {
            return Ok(plan);
        }
        self.delivered(plan, query, Reduction::None, Site::Any)
    }

    /// Plans a query for the one around it. One that can run by itself does, wherever that is cheapest.
    pub(super) fn independent(&mut self, query: &Query) -> Result<Subplan> {
        let is_independent = self.mode != Mode::Colocated && !query.is_correlated && self.trust == Trust::Colocation;
        self.in_mode(if is_independent { Mode::Distribute } else { self.mode }, |planner| planner.query(query))
    }

    /// SQL for a subquery, which the shards that the present mode names can evaluate.
    pub(super) fn collected(&mut self, query: &Query, reduction: Reduction) -> Result<Sql> {
        let plan = self.independent(query)?;
        if query.is_correlated || !self.must_collect(&plan.site, [&plan.sql]) {
            return Ok(plan.sql);
        }
        Ok(self.delivered(plan, query, reduction, Site::Any)?.sql)
    }

    /// Passes a query's rows through an exchange.
    pub(super) fn delivered(
        &mut self,
        plan: Subplan,
        query: &Query,
        reduction: Reduction,
        site: Site,
    ) -> Result<Subplan> {
        let is_sorted = plan.is_sorted;
        let received = self.exchange(plan, &query.outputs, reduction)?;
        Ok(Subplan { is_sorted, ..Subplan::new(received.select(&query.literals), site) })
    }

    fn sets(
        &mut self,
        arms: &[Query],
        operators: &[String],
        kind: SetKind,
        query: &Query,
    ) -> Result<Ordering<'static>> {
        let mut plans = arms.iter().map(|arm| self.independent(arm)).collect::<Result<Vec<_>>>()?;
        let keys = self.common_keys(arms, &plans, query);
        let are_split = self.mode == Mode::Distribute && plans.iter().all(|plan| plan.site.is_split());
        let site = if are_split && (kind == SetKind::Appended || keys.iter().any(|key| key.is_never_null)) {
            let extent = |plan: &Subplan| {
                if let Site::Split { extent, .. } = &plan.site { extent.clone() } else { Extent::Everywhere }
            };
            Site::Split { keys, extent: Extent::any_of(plans.iter().map(extent).collect()) }
        } else {
            let site = if plans.iter().all(|plan| plan.site.is_any()) { Site::Any } else { Site::One };
            let reduction = if kind == SetKind::Distinct { Reduction::Distinct } else { Reduction::None };
            let collect = |(plan, arm): (Subplan, &Query)| match plan.site.is_split()
                || (!arm.is_correlated && self.must_collect(&plan.site, [&plan.sql]))
            {
                true => self.delivered(plan, arm, reduction, Site::Any),
                false => Ok(plan),
            };
            plans = plans.into_iter().zip(arms).map(collect).collect::<Result<_>>()?;
            site
        };
        let mut sql = Sql::default();
        for (operator, plan) in operators.iter().zip(plans.into_iter().map(Some).chain([None])) {
            sql.push_word(operator);
            sql.push_word(plan.map(|plan| sql!["(", plan.sql, ")"]).unwrap_or_default());
        }
        Ok(Ordering::of_rows(sql, site))
    }

    /// The outputs that are a key of the same colo in every arm.
    fn common_keys(&self, arms: &[Query], plans: &[Subplan], query: &Query) -> Vec<SplitKey> {
        let common = |(at, &var): (usize, &crate::bind::Var)| {
            let own = |(arm, plan): (&Query, &Subplan)| {
                plan.site.keys().iter().find(|key| Some(&key.var) == arm.outputs.get(at)).copied()
            };
            let keys: Vec<SplitKey> = arms.iter().zip(plans).map(own).collect::<Option<_>>()?;
            let (colo, is_never_null) = (keys.first()?.colo, keys.iter().all(|key| key.is_never_null));
            (self.graph.key_type(var).is_some() && keys.iter().all(|key| key.colo == colo)).then_some(SplitKey {
                var,
                colo,
                is_never_null,
            })
        };
        query.outputs.iter().enumerate().filter_map(common).collect()
    }
}
