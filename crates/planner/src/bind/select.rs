//! Binds one `SELECT`, and finds how far shards can take it by themselves.

use super::Binder;
use super::expr::{expands, unnested};
use super::graph::{Bound, Typing, Var};
use super::naming::item_name;
use super::notes::{Buckets, Field, Fields, QueryNote, Stage, UseKind};
use super::order::Order;
use super::spread::Spread;
use shardwire_base::type_oid;
use shardwire_sql::lexer::Kind;
use shardwire_sql::parse::{Distinct, Expr, ExprKind, Item, Query, Select};

/// A select list.
#[derive(Default)]
pub struct Outputs {
    pub fields: Fields,
    pub origins: Vec<(usize, Option<Var>)>,
}

impl Outputs {
    /// Each input column that is copied, with its copy.
    pub fn copies(&self) -> impl Iterator<Item = (Var, Var)> {
        self.origins.iter().zip(self.fields.vars()).filter_map(|(origin, output)| Some((origin.1?, output)))
    }
}

/// Which a bare name means first.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Prefer {
    Input,
    Output,
}

impl Binder<'_, '_> {
    pub fn select(&mut self, select: &Select, query: &Query, order: Order) -> QueryNote {
        self.level.input_order = self.input_order(select, query, order);
        let start = self.found.graph.next();
        let rows = self.rows(start, None, &select.from, select.filter.as_ref());
        let own = start..self.found.graph.next();
        let outputs = self.items(&select.items);

        let always = select.group.iter().flat_map(|group| &group.always);
        let grouped_by: Vec<Var> = always.filter_map(|expr| self.clause_item(expr, &outputs, Prefer::Input)).collect();
        let in_sets = select.group.as_ref().map_or(&[][..], |group| &group.in_sets);
        in_sets.iter().for_each(|expr| _ = self.clause_item(expr, &outputs, Prefer::Input));
        self.found.findings.makes_nulls |= !in_sets.is_empty();
        self.exprs(select.having.iter().chain(select.windows.iter().flat_map(|(_, window)| window.exprs())));
        for (var, bound) in select.having.iter().flat_map(|having| self.implied(having)).collect::<Vec<_>>() {
            if own.contains(&var) && grouped_by.contains(&var) && matches!(bound, Bound::Keys(_)) {
                self.found.graph.bound(var, bound);
            }
        }
        query.order.iter().for_each(|sort| _ = self.clause_item(&sort.expr, &outputs, Prefer::Output));
        let distinct_on: Vec<Var> = select
            .distinct
            .exprs()
            .iter()
            .filter_map(|expr| self.clause_item(expr, &outputs, Prefer::Output))
            .collect();

        let is_grouped = self.level.has_aggregates || select.group.is_some() || select.having.is_some();
        let partitions = self.partitions(select);
        let distinct_by = match select.distinct {
            Distinct::No => None,
            Distinct::Rows => Some(outputs.copies().map(|(input, _)| input).collect()),
            Distinct::On(_) => Some(distinct_on),
        };
        // A condition on an output holds for its input, unless other rows of the input bear on the rows that are kept.
        // A position is not relied on, since a plan serves any literals.
        let is_affordable = self.may_search(
            outputs.origins.len() * partitions.iter().chain(&distinct_by).map(|by| by.len() + 1).sum::<usize>(),
        );
        let has_positions = select.distinct.exprs().iter().any(|expr| matches!(expr.kind, ExprKind::Value(_)));
        if is_affordable && !query.limit.is_set() && in_sets.is_empty() && !has_positions {
            for (input, output) in outputs.copies().filter(|(input, _)| own.contains(input)) {
                if partitions.iter().chain(&distinct_by).all(|vars| vars.contains(&input)) {
                    self.found.graph.link(input, output);
                }
            }
        }

        let mut spread = rows.clone().with(std::mem::take(&mut self.level.demands), own);
        if let Spread::Split(keys) = &mut spread {
            keys.iter_mut().for_each(|key| key.is_never_null &= in_sets.is_empty() || grouped_by.contains(&key.var));
        }
        let split_through = if !rows.is_split() {
            Stage::Nothing
        } else if !spread.is_split() {
            Stage::Rows
        } else if !is_grouped.then_some(&grouped_by).into_iter().chain(&partitions).all(|by| spread.keeps_together(by))
        {
            Stage::Subqueries
        } else if distinct_by.as_ref().is_some_and(|by| !spread.keeps_together(by)) {
            Stage::Items
        } else {
            Stage::Distinct
        };
        let is_cut_short = rows.is_split() && split_through < Stage::Distinct;
        let spread = if is_cut_short { Spread::Apart } else { spread.renamed(outputs.copies()) };
        let Outputs { fields, origins } = outputs;
        let buckets = Buckets { grouped_by, partitions, distinct_by };
        QueryNote { origins, rows, split_through, is_grouped, buckets, ..QueryNote::new(self.depth(), fields, spread) }
    }

    pub fn items(&mut self, items: &[Item]) -> Outputs {
        let mut outputs = Outputs::default();
        for (at, item) in items.iter().enumerate() {
            let inputs = match &item.expr.kind {
                ExprKind::Star(qualifiers, span) => self.whole_row(qualifiers, *span, UseKind::Part),
                _ => {
                    self.expr(&item.expr);
                    self.allow_selected_ctid(&item.expr);
                    let name = item_name(item).map(Into::into);
                    outputs.fields.is_open |= expands(&item.expr);
                    let input = self.var(&item.expr);
                    let var = match item.expr.kind {
                        ExprKind::Column(..) => input.map(|input| self.copy(input)),
                        _ => match unnested(&item.expr) {
                            [array] => {
                                // Several sets are padded with NULLs to the longest.
                                self.found.findings.makes_nulls |= items.len() > 1;
                                self.elements_of(array)
                            }
                            _ => self.extreme(&item.expr),
                        },
                    };
                    outputs.fields.list.push(Field { name, var: var.unwrap_or_else(|| self.computed(&[&item.expr])) });
                    outputs.origins.push((at, input));
                    continue;
                }
            };
            outputs.fields.is_open |= inputs.is_open;
            for Field { name, var } in inputs.list {
                outputs.fields.list.push(Field { name, var: self.copy(var) });
                outputs.origins.push((at, Some(var)));
            }
        }
        outputs
    }

    /// A column for `min` or `max` of a column, if that has the column's own type.
    fn extreme(&mut self, expr: &Expr) -> Option<Var> {
        use type_oid::{DATE, INT2, INT4, INT8, NUMERIC, TEXT, TIMESTAMP, TIMESTAMPTZ, VARCHAR};
        let (ExprKind::Call(call), [argument @ Expr { kind: ExprKind::Column(..), .. }]) = (&expr.kind, &expr.args[..])
        else {
            return None;
        };
        let name = ["min", "max"].into_iter().find(|name| call.name.is_built_in(name))?;
        let overloads = self.context.catalog.functions(None, name, self.context.search_path);
        let typing =
            self.found.graph.typing(self.var(argument).filter(|_| overloads.iter().all(|it| it.is_built_in()))?);
        let oid = match typing.oid {
            VARCHAR => TEXT,
            oid @ (TEXT | INT2 | INT4 | INT8 | NUMERIC | DATE | TIMESTAMP | TIMESTAMPTZ) => oid,
            _ => return None,
        };
        Some(self.found.graph.add(Typing { key_type: None, oid, ..typing }))
    }

    fn copy(&mut self, input: Var) -> Var {
        let output = self.found.graph.add(self.found.graph.typing(input));
        self.found.graph.link(output, input);
        output
    }

    /// Binds an item of `GROUP BY`, `ORDER BY` or `DISTINCT ON`, and returns the input column that it is.
    fn clause_item(&mut self, expr: &Expr, outputs: &Outputs, prefer: Prefer) -> Option<Var> {
        if !self.may_search(outputs.fields.list.len() + self.names_in_scope()) {
            return None;
        }
        let named = |name: &str| outputs.fields.list.iter().position(|field| field.name.as_deref() == Some(name));
        let output = match &expr.kind {
            ExprKind::Value(at) if self.statement.kind(*at) == Some(Kind::Integer) => {
                let position = self.statement.spelling(*at).parse::<usize>().ok()?.checked_sub(1)?;
                outputs.fields.at(position)?;
                Some(position)
            }
            ExprKind::Column(parts, span) if parts.len() == 1 => {
                let is_input = prefer == Prefer::Input && self.level.column(&parts[0]).is_some();
                let output = named(&parts[0]).filter(|_| !is_input);
                let is_unsure = match prefer {
                    Prefer::Input => output.is_some() && self.level.may_hide(&parts[0]),
                    Prefer::Output => output.is_none() && outputs.fields.is_open,
                };
                if is_unsure {
                    self.expr(expr);
                    self.note_use(*span, None, self.depth(), UseKind::Unsure);
                    return None;
                }
                output
            }
            _ => None,
        };
        let Some(output) = output else {
            self.expr(expr);
            return self.var(expr);
        };
        self.notes.output_references.insert(expr.span.start, output);
        outputs.origins.get(output)?.1
    }

    /// The plain columns that each window call is partitioned by.
    fn partitions(&mut self, select: &Select) -> Vec<Vec<Var>> {
        let mut named = foldhash::HashMap::<&str, Vec<Var>>::default();
        for (name, window) in &select.windows {
            let inherited = window.base.as_ref().and_then(|base| named.get(base.as_str()).cloned());
            named.insert(name, inherited.unwrap_or_else(|| self.partition(window)));
        }
        let calls = std::mem::take(&mut self.level.windows).into_iter();
        calls.map(|(base, own)| base.and_then(|base| named.get(base.as_str()).cloned()).unwrap_or(own)).collect()
    }
}
