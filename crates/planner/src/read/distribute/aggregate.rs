//! Plans an aggregation. Shards compute partial aggregates of their own rows, so that only groups are moved.

use super::combine::{self, Operand};
use super::rows::{Demand, Move, Outputs, Rows};
use super::{Mode, Planner, Site, column_name};
use crate::bind::Var;
use crate::read::logical::{AggregateKind, Aggregation, Expr, PlainAggregate, Vars};
use crate::read::sql::{Sql, sql};
use shardwire_base::error::Result;
use shardwire_catalog::Oid;

/// More rows than this are worth spreading over the shards, or aggregating before a join.
pub const MANY_ROWS: f64 = 20_000.0;

/// The aggregates of rows that each stand for several.
#[derive(Clone, Default)]
pub struct Partials {
    /// Each partial aggregate's column, and the function that computed it.
    parts: Vec<(Var, &'static str)>,
    /// For each aggregate, its value from the partial ones. `None` if its own call still gives that.
    finals: Vec<Option<String>>,
}

impl Partials {
    pub fn columns(&self) -> impl Iterator<Item = Var> {
        self.parts.iter().map(|part| part.0)
    }
}

/// The first step of a split aggregation.
pub struct PartialStep {
    pub partials: Partials,
    pub outputs: Outputs,
    /// The values of `DISTINCT` aggregates, which the shards must group by too.
    pub operands: Vec<Var>,
}

impl<'t> Planner<'_, 't> {
    /// Everything that is evaluated for each row that goes into an aggregation.
    pub(super) fn aggregation_inputs<'e>(&self, aggregation: &'e Aggregation) -> Vec<&'e Expr>
    where
        't: 'e,
    {
        let operands = aggregation.aggregates.iter().flat_map(|aggregate| match &aggregate.kind {
            AggregateKind::Distinct { operands, .. } => &operands[..],
            _ => &[],
        });
        let defined = aggregation.groups.iter().chain(operands).filter_map(|var| self.shared.definitions.get(var));
        defined.chain(aggregation.aggregates.iter().map(|aggregate| &aggregate.call)).collect()
    }

    /// What an aggregation needs of its rows. With `may_start_early`, it can be applied to them before a join.
    pub(super) fn aggregation_demand<'d>(&self, aggregation: &'d Aggregation, may_start_early: bool) -> Demand<'d> {
        let mut demand = Demand::of(self.aggregation_inputs(aggregation));
        let is_safe = |kind: &AggregateKind| matches!(kind, AggregateKind::Plain(plain) if plain.is_safe_early);
        if may_start_early
            && !demand.has_unknown_names
            && aggregation.aggregates.iter().all(|aggregate| is_safe(&aggregate.kind))
        {
            demand = Demand { aggregation: Some(aggregation), ..Demand::default() };
        }
        demand.columns.extend(aggregation.groups.iter().chain(aggregation.dependent.iter().map(|found| &found.var)));
        demand
    }

    /// `grouped_by` has the plain columns that every grouping set holds.
    pub(super) fn aggregate(&mut self, rows: Rows, aggregation: &Aggregation, grouped_by: &[Var]) -> Result<Rows> {
        let demand = self.aggregation_demand(aggregation, false);
        let inputs = self.aggregation_inputs(aggregation);
        let rows = self.sent_to_subqueries(rows, &inputs, &[], &demand)?;
        let mut rows = self.prepare(rows, &inputs, &demand)?;
        if self.keeps_together(&rows.site, grouped_by) {
            return self.group(rows, aggregation, grouped_by);
        }
        let step = match rows.partials.clone() {
            Some(partials) => Some(self.combining_step(&rows, partials)?),
            None => self.partial_step(&rows, aggregation)?,
        };
        let (mut demand, mut is_grouped_already) = (demand, false);
        if let Some(step) = step {
            demand = Demand::default();
            demand.columns.extend(self.grouped_columns(aggregation).into_iter().chain(step.operands.iter().copied()));
            (rows, is_grouped_already) = (self.partial(rows, aggregation, &[], step)?, true);
        }
        let is_one_row = is_grouped_already && demand.columns.is_empty();
        let key =
            grouped_by.iter().copied().find(|var| self.graph.key_type(*var).is_some() && rows.columns.contains(var));
        let is_large = !is_one_row && (is_grouped_already || key.is_some()) && self.estimate(&mut rows)? > MANY_ROWS;
        let to = key
            .zip(self.widest_colo())
            .filter(|_| is_large)
            .map_or(Move::Gather, |(key, colo)| Move::Repartition(key, colo));
        let rows = self.move_rows(rows, to, &demand)?;
        if let Some(exchange) = self.exchanges.last_mut() {
            exchange.source.is_likely_small = is_one_row || (is_grouped_already && !is_large && self.is_repeatable);
        }
        self.group(rows, aggregation, grouped_by)
    }

    fn grouped_columns(&self, aggregation: &Aggregation) -> Vec<Var> {
        aggregation.groups.iter().copied().chain(aggregation.dependent.iter().map(|found| found.var)).collect()
    }

    /// The outputs for an aggregation's groups, and what `GROUP BY` must hold for its dependent columns.
    fn group_outputs(&mut self, rows: &Rows, aggregation: &Aggregation) -> Result<(Outputs, Vec<Sql>)> {
        let (mut outputs, mut grouped) = (self.outputs(rows, &aggregation.groups)?, Vec::new());
        for dependent in &aggregation.dependent {
            let column = self.print(&dependent.column, &rows.site)?;
            match &dependent.cast {
                Some(own) => {
                    outputs.push((dependent.var, sql![&column, "::pg_catalog.text::", own]));
                    grouped.push(sql![column, "::pg_catalog.text"]);
                }
                None => {
                    outputs.push((dependent.var, column));
                    grouped.push(outputs.len().to_string().into());
                }
            }
        }
        Ok((outputs, grouped))
    }

    /// The whole aggregation, or its last step, for rows whose groups each lie on one shard.
    fn group(&mut self, mut rows: Rows, aggregation: &Aggregation, grouped_by: &[Var]) -> Result<Rows> {
        let (mut outputs, dependent) = self.group_outputs(&rows, aggregation)?;
        let finals = rows.partials.take().unwrap_or_default().finals;
        for (at, aggregate) in aggregation.aggregates.iter().enumerate() {
            let value = match finals.get(at) {
                Some(Some(last_step)) => last_step.into(),
                _ => self.print(&aggregate.call, &rows.site)?,
            };
            outputs.push((aggregate.var, value));
        }
        let clause = if aggregation.clause.is_empty() && aggregation.aggregates.is_empty() {
            "GROUP BY ()"
        } else {
            &aggregation.clause
        };
        let clause = Sql::list([clause.into()].into_iter().chain(dependent), ", ");
        let mut rows = self.wrap(rows, outputs, clause)?;
        if let Site::Split { keys, .. } = &mut rows.site {
            keys.retain(|key| grouped_by.contains(&key.var));
        }
        Ok(rows)
    }

    /// Groups rows by an aggregation's groups and by `more`, and computes a step of its aggregates.
    pub(super) fn partial(
        &mut self,
        rows: Rows,
        aggregation: &Aggregation,
        more: &[Var],
        step: PartialStep,
    ) -> Result<Rows> {
        let (mut outputs, mut grouped) = self.group_outputs(&rows, aggregation)?;
        grouped.extend((1..=aggregation.groups.len()).map(|position| position.to_string().into()));
        for &var in more.iter().chain(&step.operands) {
            if outputs.iter().all(|output| output.0 != var) {
                outputs.push((var, self.column(var, &rows.site)?));
                grouped.push(outputs.len().to_string().into());
            }
        }
        let clause = match (grouped.is_empty(), step.outputs.is_empty()) {
            (true, true) => sql!["GROUP BY ()"],
            (true, false) => Sql::default(),
            (false, _) => sql!["GROUP BY ", Sql::list(grouped, ", ")],
        };
        outputs.extend(step.outputs);
        Ok(Rows { partials: Some(step.partials), ..self.wrap(rows, outputs, clause)? })
    }

    /// `None` unless every aggregate can be split.
    pub(super) fn partial_step(&mut self, rows: &Rows, aggregation: &Aggregation) -> Result<Option<PartialStep>> {
        if aggregation.aggregates.iter().any(|aggregate| matches!(aggregate.kind, AggregateKind::Other)) {
            return Ok(None);
        }
        let mut arguments = Vec::new();
        for aggregate in &aggregation.aggregates {
            let AggregateKind::Plain(plain) = &aggregate.kind else { continue };
            arguments.push(plain.argument.as_ref().map(|argument| self.print(argument, &rows.site)).transpose()?);
        }
        let mut types = self.argument_types(rows, aggregation, &arguments)?.into_iter().zip(arguments);
        let counts_keys = self.only_counts_distinct_keys(rows, aggregation);
        let (mut step, mut known) =
            (PartialStep { partials: Partials::default(), outputs: Vec::new(), operands: Vec::new() }, Vec::new());
        for aggregate in &aggregation.aggregates {
            let last_step = match &aggregate.kind {
                AggregateKind::Plain(plain) => {
                    let (argument_type, argument) = types.next().unwrap_or_default();
                    let Some(last_step) = self.split(plain, argument_type, argument, rows, &mut step, &mut known)?
                    else {
                        return Ok(None);
                    };
                    Some(last_step)
                }
                AggregateKind::Distinct { .. } if counts_keys => {
                    let (count, var) = (self.print(&aggregate.call, &rows.site)?, self.new_column());
                    step.outputs.push((var, count));
                    step.partials.parts.push((var, "count"));
                    combine::final_step("count", 0, &mut |_, _| column_name(var))
                }
                AggregateKind::Distinct { operands, .. } => {
                    step.operands.extend(operands);
                    None
                }
                AggregateKind::Grouping | AggregateKind::Other => None,
            };
            step.partials.finals.push(last_step);
        }
        Ok(Some(step))
    }

    /// Adds an aggregate's partial steps, and returns its last one. `known` has the SQL of the steps so far.
    fn split(
        &mut self,
        plain: &PlainAggregate,
        argument_type: Oid,
        argument: Option<Sql>,
        rows: &Rows,
        step: &mut PartialStep,
        known: &mut Vec<(String, Var)>,
    ) -> Result<Option<String>> {
        // A user's overload cannot be the one that is called if only a user's type fits it and the argument has none.
        let is_built_in = |oid: &Oid| self.context.catalog.type_by_oid(*oid).is_none_or(|found| found.is_built_in());
        let is_known = argument_type != 0 && is_built_in(&argument_type);
        if plain.overloads.iter().any(|types| !is_known || types.iter().all(is_built_in)) {
            return Ok(None);
        }
        let filter = plain.filter.as_ref().map(|filter| self.print(filter, &rows.site)).transpose()?;
        let filter = filter.map(|filter| sql![" FILTER (WHERE ", filter, ")"]).unwrap_or_default();
        let value = argument.unwrap_or_else(|| sql!["*"]);
        Ok(combine::final_step(&plain.name, argument_type, &mut |function, operand| {
            let operand = match operand {
                Operand::Value => value.clone(),
                Operand::Float => sql!["(", &value, ")::float8"],
                Operand::Square => sql!["(", &value, ")::numeric * (", &value, ")::numeric"],
            };
            let call = sql!["pg_catalog.", function, "(", operand, ")", &filter];
            let text = call.print("", |input, search| format!("<{input} {search:?}>"));
            let var = known.iter().find(|found| found.0 == text).map(|found| found.1).unwrap_or_else(|| {
                let var = self.new_column();
                known.push((text, var));
                step.outputs.push((var, call));
                step.partials.parts.push((var, function));
                var
            });
            column_name(var)
        }))
    }

    /// The type of each plain aggregate's argument; 0 where it does not matter.
    fn argument_types(
        &mut self,
        rows: &Rows,
        aggregation: &Aggregation,
        arguments: &[Option<Sql>],
    ) -> Result<Vec<Oid>> {
        let plain = aggregation
            .aggregates
            .iter()
            .filter_map(|aggregate| if let AggregateKind::Plain(plain) = &aggregate.kind { Some(plain) } else { None });
        let known = |plain: &PlainAggregate| match plain
            .argument
            .as_ref()
            .filter(|_| combine::is_typed(&plain.name) || !plain.overloads.is_empty())
        {
            Some(argument) => argument
                .column
                .map(|var| self.context.catalog.base_type(self.graph.typing(var).oid))
                .filter(|&oid| oid != 0),
            None => Some(0),
        };
        let types: Vec<Option<Oid>> = plain.map(known).collect();
        let unknown: Vec<&Sql> =
            types.iter().zip(arguments).filter(|pair| pair.0.is_none()).filter_map(|pair| pair.1.as_ref()).collect();
        let described =
            if unknown.is_empty() { Vec::new() } else { self.describe_beside(rows, Sql::list(unknown, ", "))? };
        let mut described = described.into_iter().map(|column| column.type_oid);
        Ok(types.into_iter().map(|known| known.or_else(|| described.next()).unwrap_or(0)).collect())
    }

    /// Describes expressions of rows, which may use the columns of the values that are being looked up.
    fn describe_beside(&mut self, rows: &Rows, items: Sql) -> Result<Vec<shardwire_base::wire::Column>> {
        let select = rows.select(items);
        match self.look_up_values.clone() {
            Some(values) => self.describe(&sql!["SELECT part.* FROM ", values, ", LATERAL (", select, ") AS part"]),
            None => self.describe(&select),
        }
    }

    /// A key is on one shard, so counts of distinct keys add up, as long as nothing else divides a shard's groups.
    fn only_counts_distinct_keys(&self, rows: &Rows, aggregation: &Aggregation) -> bool {
        let is_key = |operand: &Var| {
            self.shared
                .definitions
                .get(operand)
                .and_then(|value| value.column)
                .is_some_and(|var| self.keys_of(&rows.site, var).next().is_some())
        };
        let adds_up = |kind: &AggregateKind| match kind {
            AggregateKind::Distinct { operands, is_count } => *is_count && operands.iter().all(is_key),
            _ => true,
        };
        !aggregation.has_sets && aggregation.aggregates.iter().all(|aggregate| adds_up(&aggregate.kind))
    }

    /// The step that adds up partial aggregates to fewer of them.
    fn combining_step(&mut self, rows: &Rows, partials: Partials) -> Result<PartialStep> {
        let mut outputs = Vec::new();
        for &(var, function) in &partials.parts {
            outputs.push((
                var,
                sql![
                    "pg_catalog.",
                    combine::combiner(function).unwrap_or(function),
                    "(",
                    self.column(var, &rows.site)?,
                    ")"
                ],
            ));
        }
        Ok(PartialStep { partials, outputs, operands: Vec::new() })
    }

    /// Groups one side of a join by the columns that the rest of the query needs, if that leaves far fewer rows.
    pub(super) fn aggregated_early(&mut self, mut rows: Rows, demand: &Demand) -> Result<Rows> {
        let Some(aggregation) = demand
            .aggregation
            .filter(|_| self.mode == Mode::Distribute && rows.site.is_split() && rows.partials.is_none())
        else {
            return Ok(rows);
        };
        // `count(*)` would have to count the row of NULLs that an outer join puts in the place of a missing group.
        let is_own = |call: &Expr| {
            call.columns.iter().all(|var| rows.columns.contains(var)) && !(demand.is_padded && call.columns.is_empty())
        };
        let kept: Vec<Var> = self.sources(&demand.columns, &rows.columns).into_iter().collect();
        // Values that are equal must be the same, since one will stand for the others.
        let is_exact = |var: &Var| self.graph.typing(*var).has_exact_equality();
        if kept.is_empty()
            || !kept.iter().all(is_exact)
            || !aggregation.aggregates.iter().all(|aggregate| is_own(&aggregate.call))
            || self.estimate(&mut rows)? < MANY_ROWS
        {
            return Ok(rows);
        }
        let Some(step) = self.partial_step(&rows, aggregation)? else { return Ok(rows) };
        if step.partials.parts.iter().any(|part| combine::combiner(part.1).is_none()) {
            return Ok(rows);
        }
        let names = kept.iter().map(|var| (*var, self.names.get(var).cloned())).collect::<Vec<_>>();
        let mut outputs = self.outputs(&rows, &kept)?;
        outputs.extend(step.outputs);
        let clause = sql!["GROUP BY ", Sql::list((1..=kept.len()).map(|position| position.to_string()), ", ")];
        let unpadded: Vars = kept.iter().copied().filter(|var| rows.unpadded.contains(var)).collect();
        let mut grouped = Rows { partials: Some(step.partials), unpadded, ..self.wrap(rows.clone(), outputs, clause)? };
        if self.estimate(&mut grouped)? * 2.0 < self.estimate(&mut rows)? {
            return Ok(grouped);
        }
        self.restore(names);
        Ok(rows)
    }
}
