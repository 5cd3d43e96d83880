//! Plans the shards' part of a look-up: the rows that a subquery needs for each of the outer values.
//!
//! A subquery that can stop early, or that belongs on the owner of a value, runs once for each value. Any other is
//! joined to the values, which Postgres can also do without an index.

use super::join::product;
use super::look_up::{Candidate, has_dependent_join};
use super::order::Page;
use super::rows::{Demand, Move, Rows};
use super::{Mode, Planner, Site};
use crate::bind::{Spread, Var};
use crate::read::logical::{AggregateKind, Aggregation, Distinct, Expr, Grouping, Input};
use crate::read::plan::Extent;
use crate::read::sql::{Sql, sql};
use shardwire_base::error::Result;

/// What of its rows a subquery can do with.
struct Wanted<'q> {
    demand: Demand<'q>,
    /// Set if shards may compute partial aggregates.
    aggregation: Option<&'q Aggregation>,
    page: Option<&'q Page<'q>>,
    is_existence: bool,
}

impl Planner<'_, '_> {
    /// `key` is the column that identifies each of `values`. Also returns which other columns of the matches are needed.
    pub(super) fn fetch_matches(
        &mut self,
        values: Rows,
        key: Var,
        candidate: &Candidate,
        page: Option<&Page>,
    ) -> Result<(Rows, Vec<Var>)> {
        let (input, wanted) = (&candidate.select.input, self.wanted(candidate, page));
        let sent = Demand { columns: values.columns.clone(), ..Demand::default() };
        if let Spread::Whole(needs) = &input.spread
            && let [need] = &needs[..]
            && let Some(&var) = need.vars.iter().find(|var| values.columns.contains(var) && !need.is_never_null)
        {
            let values = self.move_rows(values, Move::Repartition(var, need.colo), &sent)?;
            return self.for_each_value(values, input, &wanted);
        }
        let has_lateral_item = has_dependent_join(input)
            || input.relation.leaves().iter().any(|leaf| !leaf.lateral().is_disjoint(&input.outer));
        if input.spread.is_split() && (wanted.may_stop_early() || has_lateral_item) {
            let site = Site::Split { keys: Vec::new(), extent: Extent::Tables(input.footprint.clone()) };
            let values = Rows { site, ..self.move_rows(values, Move::Broadcast, &sent)? };
            return self.for_each_value(values, input, &wanted);
        }
        self.joined_to_values(values, key, input, wanted)
    }

    fn wanted<'q>(&self, candidate: &Candidate<'q>, page: Option<&'q Page<'q>>) -> Wanted<'q> {
        let (select, outer) = (candidate.select, &candidate.query.outer);
        let aggregation =
            if let Grouping::Aggregate(aggregation) = &select.grouping { Some(aggregation) } else { None };
        let mut demand =
            aggregation.map_or_else(|| Demand::of(select.clauses()), |found| self.aggregation_demand(found, false));
        demand.columns = self.sources(&demand.columns, &select.input.relation.columns);
        let is_own = |expr: &&Expr| expr.is_simple() && self.sources(&expr.columns, outer).is_empty();
        let is_safe = |kind: &AggregateKind| matches!(kind, AggregateKind::Plain(plain) if plain.is_safe_early);
        let may_split = |found: &&Aggregation| {
            let cannot_fail = found.aggregates.iter().all(|own| is_safe(&own.kind))
                && found.groups.iter().all(|var| !self.shared.definitions.contains_key(var));
            (cannot_fail || !candidate.is_conditional) && self.aggregation_inputs(found).iter().all(is_own)
        };
        let is_existence = candidate.is_existence
            && demand.columns.is_empty()
            && matches!((&select.grouping, &select.distinct), (Grouping::None, Distinct::No))
            && candidate.query.limit.offset.is_none()
            && !select.returns_set;
        Wanted { demand, aggregation: aggregation.filter(may_split), page, is_existence }
    }

    fn for_each_value(&mut self, mut values: Rows, input: &Input, wanted: &Wanted) -> Result<(Rows, Vec<Var>)> {
        self.look_up_values = Some(values.joinable());
        let inner = self.in_mode(Mode::Colocated, |planner| planner.rows_of_one_value(input, wanted));
        self.look_up_values = None;
        let mut inner = inner?;
        if wanted.is_existence {
            values.filter(sql!["EXISTS (", inner.select(Sql::default()), ")"]);
            return Ok((values, Vec::new()));
        }
        let vars = inner.columns.iter().copied().collect();
        inner.from = vec![sql!["LATERAL ", inner.joinable()]];
        Ok((product(values, Rows { site: Site::Any, ..inner }), vars))
    }

    fn rows_of_one_value(&mut self, input: &Input, wanted: &Wanted) -> Result<Rows> {
        let rows = self.relation(&input.relation, &[], &wanted.demand)?;
        let rows = self.partial_if_possible(rows, wanted, &[])?;
        if wanted.is_existence || rows.partials.is_some() {
            return Ok(rows);
        }
        if let Some(page) = wanted.page {
            return self.page(rows, page, &wanted.demand);
        }
        let outputs = self.outputs(&rows, &self.needed(&rows, &wanted.demand))?;
        self.wrap(rows, outputs, Sql::default())
    }

    fn joined_to_values(
        &mut self,
        values: Rows,
        key: Var,
        input: &Input,
        mut wanted: Wanted,
    ) -> Result<(Rows, Vec<Var>)> {
        wanted.demand.columns.insert(key);
        let rows = self.inner_join(Some(values), &input.relation, &[], &wanted.demand)?;
        let mut rows = self.partial_if_possible(rows, &wanted, &[key])?;
        if wanted.is_existence {
            let outputs = self.outputs(&rows, &[key])?;
            rows = self.wrap(rows, outputs, sql!["GROUP BY 1"])?;
        }
        let vars = if rows.partials.is_some() {
            rows.columns.iter().copied().collect()
        } else {
            self.needed(&rows, &wanted.demand)
        };
        Ok((rows, vars.into_iter().filter(|&var| var != key).collect()))
    }

    /// Groups rows by the subquery's groups and by `more`, if its aggregates can be split.
    fn partial_if_possible(&mut self, rows: Rows, wanted: &Wanted, more: &[Var]) -> Result<Rows> {
        let Some(aggregation) = wanted.aggregation else { return Ok(rows) };
        match self.partial_step(&rows, aggregation)? {
            Some(step) => self.partial(rows, aggregation, more, step),
            None => Ok(rows),
        }
    }
}

impl Wanted<'_> {
    /// Whether the first rows of an index may be enough, which a join could not make use of.
    fn may_stop_early(&self) -> bool {
        let is_extreme =
            |kind: &AggregateKind| matches!(kind, AggregateKind::Plain(plain) if matches!(&*plain.name, "min" | "max"));
        let only_extremes =
            |found: &Aggregation| found.groups.is_empty() && found.aggregates.iter().all(|own| is_extreme(&own.kind));
        self.is_existence || self.page.is_some() || self.aggregation.is_some_and(only_extremes)
    }
}
