//! Plans correlated subqueries as batched look-ups.
//!
//! The outer rows are gathered, and the distinct values that a subquery uses of them go to the shards. Those return the
//! matching rows, or a page or partial aggregates of them. Each outer row is then joined to its matches as arrays, and
//! the subquery reads those in place of its tables. So Postgres still evaluates the subquery, as and when it would.

use super::aggregate::Partials;
use super::order::Page;
use super::rows::{Demand, Move, Rows};
use super::{Mode, Planner, Site};
use crate::bind::{SplitKey, Spread, Var};
use crate::read::logical::{Body, Expr, Grouping, Input, Leaf, Query, RelationKind, Select, Source, Sublink, Vars};
use crate::read::plan::Extent;
use crate::read::sql::{Part, Sql, sql};
use crate::transport::holds;
use shardwire_base::error::Result;
use shardwire_base::placement::KeyType;
use shardwire_sql::parse;

/// A `SELECT` whose rows are looked up.
pub struct Candidate<'q> {
    pub select: &'q Select,
    pub query: &'q Query,
    /// Only whether it has a row matters.
    pub is_existence: bool,
    pub is_conditional: bool,
}

/// The matches of one outer row, as columns of that row.
pub struct Nest {
    arrays: Vec<Var>,
    vars: Vec<Var>,
    /// For each of `vars`, the expression that makes it from an array's element.
    values: Vec<String>,
    partials: Option<Partials>,
}

impl Planner<'_, '_> {
    /// Sends each row to the shard that has all that these expressions and lateral items need for it, if one of its
    /// columns is the key of that. Nothing is then looked up, and all shards share the work.
    pub(super) fn sent_to_subqueries(
        &mut self,
        rows: Rows,
        exprs: &[&Expr],
        lateral: &[&Spread],
        demand: &Demand,
    ) -> Result<Rows> {
        let suits = |site: &Site| {
            exprs.iter().all(|expr| self.is_local(expr, site)) && lateral.iter().all(|spread| self.meets(site, spread))
        };
        let may_move =
            self.mode == Mode::Distribute && rows.locks.is_empty() && !rows.is_sorted && !demand.has_unknown_names;
        if !may_move || !rows.site.is_split() || suits(&rows.site) {
            return Ok(rows);
        }
        let spreads =
            exprs.iter().flat_map(|expr| expr.sublinks()).map(|sublink| &sublink.spread).chain(lateral.iter().copied());
        let needs = spreads.flat_map(|spread| if let Spread::Whole(needs) = spread { &needs[..] } else { &[] });
        let mut keys =
            needs.flat_map(|need| need.vars.iter().map(|&var| SplitKey { var, colo: need.colo, is_never_null: false }));
        // A value of a domain travels as text, from which no key is read.
        let is_plain_key = |var: Var| KeyType::from_oid(self.graph.typing(var).oid).is_some();
        let found = keys.find(|key| {
            rows.columns.contains(&key.var)
                && is_plain_key(key.var)
                && suits(&Site::Split { keys: vec![*key], extent: Extent::Everywhere })
        });
        match found {
            Some(key) => self.move_rows(rows, Move::Repartition(key.var, key.colo), demand),
            None => Ok(rows),
        }
    }

    /// Takes the rows to one shard, with what these subqueries and lateral items need to be evaluated there.
    pub(super) fn look_up(
        &mut self,
        rows: Rows,
        sublinks: &[&Sublink],
        leaves: &[&Leaf],
        demand: &Demand,
    ) -> Result<Rows> {
        let mut candidates = Vec::new();
        self.find(sublinks, leaves, false, &rows.columns, &mut candidates);
        if candidates.is_empty() || demand.has_unknown_names {
            return self.gather(rows, demand);
        }
        let mut outer = self.move_rows(rows, Move::Gather, demand)?;
        self.estimate(&mut outer)?;
        let mut joins = Vec::new();
        for candidate in &candidates {
            if self.can_identify(&outer, &candidate.query.outer)? {
                joins.push(self.on_demand(candidate.query, |planner| planner.matches(&outer, candidate))?);
            }
        }
        // A join would lose the order of the outer rows.
        let position = outer.is_sorted.then(|| self.new_column());
        let mut rows = outer;
        if let Some(position) = position {
            let mut outputs = self.outputs(&rows, &Vec::from_iter(rows.columns.iter().copied()))?;
            outputs.push((position, sql!["pg_catalog.row_number() OVER ()"]));
            rows = self.wrap(rows, outputs, Sql::default())?;
        }
        for (mut nested, key, parameters) in joins {
            let condition = sql![self.column(key, &Site::One)?, " = ", self.identity(&parameters)?];
            rows.from = vec![sql!["(", rows.joinable(), " LEFT JOIN ", nested.joinable(), " ON ", condition, ")"]];
            nested.columns.remove(&key);
            rows.absorb(nested);
        }
        let Some(position) = position else { return Ok(rows) };
        let order = sql!["ORDER BY ", self.column(position, &Site::One)?];
        let outputs = self.outputs(&rows, &Vec::from_iter(rows.columns.iter().copied()))?;
        Ok(Rows { is_sorted: true, ..self.wrap(rows, outputs, order)? })
    }

    /// Finds the outermost `SELECT`s whose rows depend on no other columns than `available`.
    fn find<'q>(
        &self,
        sublinks: &[&'q Sublink],
        leaves: &[&'q Leaf],
        is_conditional: bool,
        available: &Vars,
        found: &mut Vec<Candidate<'q>>,
    ) {
        let of_sublinks = sublinks.iter().map(|sublink| {
            (&sublink.query, sublink.kind == parse::Sublink::Exists, is_conditional || sublink.is_conditional)
        });
        let of_leaves = leaves.iter().filter_map(|leaf| {
            if let Source::Subquery(query) = &leaf.source { Some((query, false, is_conditional)) } else { None }
        });
        let mut pending: Vec<(&Query, bool, bool)> = of_sublinks.chain(of_leaves).rev().collect();
        while let Some((query, is_existence, is_conditional)) = pending.pop() {
            match &query.body {
                _ if !query.is_correlated => {}
                Body::Select(select) => {
                    let candidate = Candidate { select, query, is_existence, is_conditional };
                    if self.is_eligible(&candidate, available) {
                        found.push(candidate);
                        continue;
                    }
                    let conditions = select.input.relation.conjuncts().into_iter().map(|conjunct| &conjunct.expr);
                    let inner: Vec<&Sublink> = conditions.chain(select.clauses()).flat_map(Expr::sublinks).collect();
                    self.find(&inner, &[], true, available, found);
                    self.find(&[], &select.input.relation.leaves(), is_conditional, available, found);
                }
                Body::Sets { arms, .. } => pending.extend(arms.iter().rev().map(|arm| (arm, false, is_conditional))),
                Body::Local { .. } | Body::Values(_) | Body::Modify(_) => {}
            }
        }
    }

    fn is_eligible(&self, candidate: &Candidate, available: &Vars) -> bool {
        let (select, input) = (candidate.select, &candidate.select.input);
        let (leaves, conjuncts) = (input.relation.leaves(), input.relation.conjuncts());
        // What Postgres would skip for some rows is evaluated for all of them, so it must not be able to fail.
        let cannot_fail =
            conjuncts.iter().all(|conjunct| conjunct.is_comparison || conjunct.expr.columns.is_disjoint(&input.outer))
                && leaves.iter().all(|leaf| leaf.lateral().is_disjoint(&input.outer));
        let is_sorted = |leaf: &&Leaf| match &leaf.source {
            Source::Subquery(query) => !query.order.is_empty(),
            Source::View(view) => !view.query.order.is_empty(),
            Source::Cte(cte) => self.shared.ctes[*cte].as_ref().is_some_and(|cte| !cte.query.order.is_empty()),
            _ => false,
        };
        let depends_on_outer =
            |leaf: &&Leaf| matches!(&leaf.source, Source::Subquery(query) if !query.outer.is_disjoint(&input.outer));
        !select.is_opaque
            && select.locks.is_none()
            && input.is_repeatable
            && !input.reads_bound_cte
            && !input.footprint.scans.is_empty()
            && !input.outer.is_empty()
            && input.outer.iter().all(|&var| self.shared.is_computable(var, available))
            && (cannot_fail || !candidate.is_conditional)
            && !(leaves.len() == 1 && leaves.iter().any(is_sorted))
            && (input.spread.is_split() || !(leaves.iter().any(depends_on_outer) || has_dependent_join(input)))
    }

    /// Whether [`Self::identity`] works for those of these columns that the rows have. It takes their binary formats.
    fn can_identify(&mut self, rows: &Rows, vars: &Vars) -> Result<bool> {
        let (mut types, mut computed, catalog) = (Vec::new(), Vec::new(), self.context.catalog);
        for &var in vars.iter().filter(|&&var| self.shared.is_computable(var, &rows.columns)) {
            match self.graph.typing(var).oid {
                0 => computed.push(self.column(var, &rows.site)?),
                oid => types.push(oid),
            }
        }
        if !computed.is_empty() {
            types.extend(self.describe(&rows.select(Sql::list(computed, ", ")))?.iter().map(|column| column.type_oid));
        }
        let mut types = types.into_iter().filter_map(|oid| catalog.type_by_oid(oid));
        Ok(!types.any(|found| holds(found, catalog, &|inner| !inner.has_binary_format)))
    }

    /// A value that is the same for two rows only if these columns are, NULLs included.
    fn identity(&mut self, parameters: &[Var]) -> Result<Sql> {
        let values = parameters.iter().map(|&var| self.column(var, &Site::One)).collect::<Result<Vec<_>>>()?;
        Ok(sql!["pg_catalog.record_send(ROW(", Sql::list(values, ", "), "))"])
    }

    /// Returns one row of arrays for each value that has matches, its column that identifies the value, and the outer
    /// columns that make up the value.
    fn matches(&mut self, outer: &Rows, candidate: &Candidate) -> Result<(Rows, Var, Vec<Var>)> {
        let select = candidate.select;
        let page = Page::of(select, candidate.query, &candidate.query.limit)
            .filter(|_| matches!(select.grouping, Grouping::None));
        let own = &select.input.relation.columns;
        let sorted_by: Vars =
            page.iter().flat_map(Page::columns).filter(|&var| !self.shared.is_computable(var, own)).collect();
        let is_at_hand =
            sorted_by.iter().all(|&var| self.shared.is_computable(var, &outer.columns) && !candidate.is_conditional);
        let page = page.filter(|page| is_at_hand && (page.has_plain_columns() || !candidate.is_conditional));
        let parameters: Vec<Var> = select
            .input
            .outer
            .iter()
            .chain(sorted_by.iter().filter(|_| is_at_hand))
            .copied()
            .collect::<Vars>()
            .into_iter()
            .collect();

        let names: Vec<_> = parameters.iter().map(|var| (*var, self.names.get(var).cloned())).collect();
        let (key, identity) = (self.new_column(), self.identity(&parameters)?);
        let items = [identity].into_iter().chain(self.outputs(outer, &parameters)?.into_iter().map(|output| output.1));
        let distinct = sql!["(", outer.select(sql!["DISTINCT ON (1) ", Sql::list(items, ", ")]), ")"];
        let columns: Vec<Var> = [key].into_iter().chain(parameters.iter().copied()).collect();
        let values =
            Rows { estimate: outer.estimate, unpadded: Vars::new(), ..self.named(distinct, &columns, Site::One) };
        let matches = self.fetch_matches(values, key, candidate, page.as_ref());
        self.restore(names);
        let (matches, vars) = matches?;

        let sent: Vec<Var> = [key].into_iter().chain(vars.iter().copied()).collect();
        let received = self.send(&matches, &sent)?;
        // Rows without columns are counted by their keys.
        let elements = if vars.is_empty() { 1..2 } else { 2..vars.len() + 2 };
        let arrays: Vec<Var> = elements.clone().map(|_| self.new_column()).collect();
        let aggregates = Sql::list(elements.map(|number| format!("pg_catalog.array_agg(c{number})")), ", ");
        let nested = sql!["(SELECT c1, ", aggregates, " FROM ", Part::Input(received.id), " AS u GROUP BY 1)"];
        let nested = self.named(nested, &[&[key], &arrays[..]].concat(), Site::One);
        self.nests.insert(
            select.id,
            Nest { arrays, vars, values: received.values[1..].to_vec(), partials: matches.partials },
        );
        Ok((nested, key, parameters))
    }

    /// The rows of a subquery, from the arrays of its outer row.
    pub(super) fn unnest(&mut self, nest: Nest) -> Result<Rows> {
        let mut elements = Vec::new();
        for (&array, number) in nest.arrays.iter().zip(2..) {
            elements.push(sql!["pg_catalog.unnest(", self.column(array, &Site::One)?, format!(") AS c{number}")]);
        }
        let rows = sql!["(SELECT ", nest.values.join(", "), " FROM (SELECT ", Sql::list(elements, ", "), ") AS u)"];
        Ok(Rows { partials: nest.partials, unpadded: Vars::new(), ..self.named(rows, &nest.vars, Site::Any) })
    }

    /// Gives columns back the names that they had.
    pub(super) fn restore(&mut self, names: Vec<(Var, Option<String>)>) {
        for (var, name) in names {
            match name {
                Some(name) => self.names.insert(var, name),
                None => self.names.remove(&var),
            };
        }
    }
}

/// Whether an outer join's condition uses an outer column. It could not read that from a table beside the join.
pub fn has_dependent_join(input: &Input) -> bool {
    let mut found = false;
    input.relation.each(&mut |part| {
        found |= matches!(part.kind, RelationKind::Outer { .. }) && !part.lateral.is_disjoint(&input.outer)
    });
    found
}
