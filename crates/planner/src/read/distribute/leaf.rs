//! Plans a table, subquery, view, CTE or function in `FROM`.

use super::exchange::Reduction;
use super::rows::{Demand, Move, Rows};
use super::search::LeafSearch;
use super::{Mode, Planner, Reader, Site, Subplan, lock};
use crate::bind::Var;
use crate::read::logical::{Body, Conjunct, Distinct, Expr, Grouping, Leaf, Piece, Query, Source, Vars};
use crate::read::sql::{Part, Sql, sql};
use shardwire_base::error::{Error, Result};
use shardwire_catalog::TEMPORARY_SCHEMA;

impl Planner<'_, '_> {
    /// A leaf of a resolved query, with the conditions that use it alone.
    pub(super) fn leaf(&mut self, leaf: &Leaf, conjuncts: &[&Conjunct], demand: &Demand) -> Result<Rows> {
        let mut rows = match self.locked_rows(leaf) {
            Some(locked) => locked,
            None => {
                let rows = self.scan(leaf, conjuncts, demand)?;
                self.names.extend(leaf.columns.iter().map(|(var, name)| (*var, format!("{}.{name}", leaf.name))));
                self.names.extend(
                    leaf.row
                        .iter()
                        .map(|(var, of)| (*var, row_value(leaf, of, matches!(leaf.source, Source::Table { .. })))),
                );
                rows
            }
        };
        let may_move = self.mode != Mode::Colocated;
        for filter in leaf.filters.iter().filter(|_| may_move) {
            let condition = self.print(filter, &rows.site)?;
            rows.filter(condition);
        }
        if !self.must_collect(&rows.site, &rows.from) {
            return self.filter(rows, conjuncts, demand);
        }
        let is_early = |conjunct: &&Conjunct| {
            conjunct.expr.is_simple()
                && conjunct.expr.columns.iter().all(|&var| self.shared.is_computable(var, &rows.columns))
        };
        let (early, late): (Vec<&Conjunct>, Vec<_>) = conjuncts.iter().partition(|conjunct| is_early(conjunct));
        early.into_iter().try_for_each(|conjunct| self.apply(&mut rows, conjunct))?;
        self.check_can_collect(leaf)?;
        let wanted = Demand { page: None, ..demand.before(&late) };
        let rows = match self.take_search(leaf, &rows).filter(|_| !wanted.has_unknown_names) {
            Some(search) => {
                let vars = self.needed(&rows, &wanted);
                let received = self.send_for_search(leaf, rows, &vars, &search)?;
                self.named(sql![search.keyword(), received.relation()], &vars, Site::Any)
            }
            None => self.move_rows(rows, Move::Broadcast, &wanted)?,
        };
        self.filter(rows, &late, demand)
    }

    /// Prints text whose leaves must keep their names and places. Returns the leaves' locking clauses too.
    pub(super) fn print_with_leaves(&mut self, text: &Expr, site: &Site) -> Result<(Sql, Vec<String>)> {
        let mut leaves: Vec<(usize, &Leaf, bool)> = Vec::new();
        for piece in &text.pieces {
            if let Piece::Leaf { leaf, is_colocated } = piece {
                leaves.push((leaves.len(), leaf, *is_colocated));
            }
        }
        let (mut printed, locks) =
            (vec![Sql::default(); leaves.len()], leaves.iter().flat_map(|leaf| leaf.1.locks.clone()).collect());
        // Those that are likely small go first, so that their values can narrow the others.
        let is_keyed = |leaf: &Leaf| matches!(&leaf.source, Source::Table { footprint, .. } if footprint.is_keyed());
        leaves.sort_by_key(|(_, leaf, _)| (!leaf.lateral().is_empty(), !is_keyed(leaf), leaf.filters.is_empty()));
        for (at, leaf, is_colocated) in leaves {
            let mode =
                if is_colocated && !self.is_late { Mode::Colocated } else { self.mode_beside(site, &leaf.spread) };
            printed[at] = self.in_mode(mode, |planner| planner.leaf_in_place(leaf))?;
        }
        printed.reverse();
        Ok((self.print_pieces(text, site, &mut printed)?, locks))
    }

    fn leaf_in_place(&mut self, leaf: &Leaf) -> Result<Sql> {
        let mut rows = self.scan(leaf, &[], &Demand::default())?;
        let is_table = matches!(leaf.source, Source::Table { .. });
        let is_replaced = !is_table || self.must_collect(&rows.site, &rows.from);
        self.names.extend(leaf.row.iter().filter(|_| is_replaced).map(|(var, of)| (*var, row_value(leaf, of, false))));
        if !self.must_collect(&rows.site, &rows.from) {
            return Ok(rows.joinable());
        }
        self.check_can_collect(leaf)?;
        let search = self.take_search(leaf, &rows);
        let keyword = search.as_ref().map_or("", LeafSearch::keyword);
        if !is_table {
            let plan = Subplan::new(rows.select(sql![&leaf.name, ".*"]), rows.site);
            let mut received = self.exchange(plan, &leaf.positions, Reduction::None)?;
            search.iter().try_for_each(|search| self.read_by_search(&mut received, &leaf.positions, search))?;
            return Ok(sql![keyword, "(", received.select(&[]), ") AS ", &leaf.name]);
        }
        let vars: Vec<Var> = leaf.columns.iter().map(|column| column.0).collect();
        self.names.extend(leaf.columns.iter().map(|(var, name)| (*var, format!("{}.{name}", leaf.name))));
        for filter in leaf.filters.iter().filter(|_| search.as_ref().is_none_or(|search| !search.has_filters())) {
            let condition = self.print(filter, &rows.site)?;
            rows.filter(condition);
        }
        let received = match &search {
            Some(search) => self.send_for_search(leaf, rows, &vars, search)?,
            None => self.narrowed(rows).and_then(|rows| self.send(&rows, &vars))?,
        };
        vars.iter().for_each(|var| drop(self.names.remove(var)));
        Ok(sql![keyword, "(", received.select(&[]), ") AS ", &leaf.name])
    }

    /// Whether the rows of this SQL, at this site, must be moved to be read in the present mode.
    pub(super) fn must_collect<'s>(&self, site: &Site, sql: impl IntoIterator<Item = &'s Sql>) -> bool {
        match (self.mode, site) {
            (Mode::Collect(_), Site::Split { .. }) | (Mode::Collect(Reader::EachShard), Site::One) => true,
            _ => self.is_late && sql.into_iter().any(Sql::has_scan),
        }
    }

    fn check_can_collect(&self, leaf: &Leaf) -> Result<()> {
        let label = if let Source::Table { label, .. } = &leaf.source { label } else { &leaf.name };
        if let Some(name) = &leaf.system_column {
            let message =
                format!("system column {name} cannot be used where rows of \"{label}\" are moved between shards");
            return Err(Error::refused(message, "Use the table's primary key."));
        }
        if !leaf.lateral().is_empty() {
            let message =
                format!("rows of \"{label}\" must be moved between shards, and their sample depends on another table");
            return Err(Error::refused(message, "Give TABLESAMPLE constants."));
        }
        if leaf.locks.is_empty() { Ok(()) } else { Err(lock::refusal()) }
    }

    fn scan(&mut self, leaf: &Leaf, conjuncts: &[&Conjunct], demand: &Demand) -> Result<Rows> {
        let aliased = |mut relation: Sql| {
            relation.push_word(&leaf.alias);
            relation
        };
        let is_lateral = !leaf.lateral().is_empty();
        let plan = match &leaf.source {
            Source::Table { name, sample, footprint, .. } => {
                let site = Site::of(&leaf.spread, footprint).unwrap_or(Site::One);
                let mut table = aliased(sql![Part::Scan, name]);
                table.push_word(self.print(sample, &site)?);
                Subplan::new(table, self.site_after(sample, site))
            }
            Source::Function(call) => {
                // A function that reads a row of its query is evaluated where that row is.
                let site = if is_lateral { Site::Any } else { self.site_after(call, Site::Any) };
                let mode = if is_lateral || self.mode == Mode::Colocated {
                    self.mode
                } else {
                    Mode::Collect(Reader::OneShard)
                };
                Subplan::new(self.in_mode(mode, |planner| planner.print(call, &site))?, site)
            }
            Source::Cte(cte) => {
                let plan = self.cte(*cte)?;
                let outputs = self.shared.ctes[*cte].iter().flat_map(|cte| cte.query.outputs.iter().copied());
                Subplan {
                    sql: aliased(plan.sql),
                    site: plan.site.renamed(outputs.zip(leaf.positions.iter().copied())),
                    ..plan
                }
            }
            Source::Subquery(query) => {
                self.check_can_lock(leaf, query)?;
                self.push_down(leaf, query, conjuncts, demand);
                let is_joined = query.is_plain() && !query.limit.is_set();
                let plan = self.rescanned_unless(is_joined, |planner| planner.independent(query))?;
                let is_lateral = is_lateral || query.is_correlated;
                let site = if is_lateral { Site::Any } else { plan.site };
                Subplan { sql: aliased(sql![if is_lateral { "LATERAL (" } else { "(" }, plan.sql, ")"]), site, ..plan }
            }
            Source::View(view) => {
                self.check_can_lock(leaf, &view.query)?;
                let mut plan = self.view(view, |planner| planner.push_down(leaf, &view.query, conjuncts, demand))?;
                // The row type of a temporary view exists on the home shard alone.
                if leaf.row.is_some() && view.schema == TEMPORARY_SCHEMA && plan.site.is_split() {
                    plan = self.delivered(plan, &view.query, Reduction::None, Site::One)?;
                }
                let site = plan.site.renamed(view.query.outputs.iter().copied().zip(leaf.positions.iter().copied()));
                Subplan { sql: aliased(sql!["(", plan.sql, ")"]), site, ..plan }
            }
        };
        let columns: Vars = leaf.columns.iter().chain(&leaf.row).map(|column| column.0).collect();
        let site = if self.mode == Mode::Colocated { Site::Any } else { plan.site };
        Ok(Rows { locks: self.locks_of(leaf), is_sorted: plan.is_sorted, ..Rows::new(vec![plan.sql], columns, site) })
    }

    /// A lock on a subquery reaches its tables only if it is still one query.
    fn check_can_lock(&self, leaf: &Leaf, query: &Query) -> Result<()> {
        let reads_shards = match &query.body {
            Body::Select(select) => !select.input.footprint.scans.is_empty(),
            Body::Local { .. } | Body::Values(_) => false,
            Body::Sets { .. } | Body::Modify(_) => true,
        };
        if !leaf.locks.is_empty() && reads_shards && self.mode != Mode::Colocated {
            Err(lock::refusal())
        } else {
            Ok(())
        }
    }

    /// Postgres passes a condition or a limit down into a subquery, but not through an exchange in that.
    fn push_down(&mut self, leaf: &Leaf, query: &Query, conjuncts: &[&Conjunct], demand: &Demand) {
        let Body::Select(select) = &query.body else { return };
        if query.is_correlated || query.limit.is_set() || self.mode == Mode::Colocated {
            return;
        }
        if let Some(count) = demand
            .page
            .filter(|_| conjuncts.is_empty() && select.locks.is_none())
            .and_then(|page| page.unordered_count())
        {
            self.pushed_limits.insert(select.id, count.clone());
        }
        let keeps_rows_apart =
            select.buckets.partitions.is_empty() && !matches!(select.distinct, Distinct::On(_)) && !select.returns_set;
        let input = |var: Var| {
            let column = select.items.get(leaf.positions.iter().position(|&output| output == var)?)?.expr.column?;
            let is_kept = matches!(select.grouping, Grouping::None) || select.buckets.grouped_by.contains(&column);
            (is_kept && self.shared.is_computable(column, &select.input.relation.columns)).then_some(column)
        };
        let comparisons =
            conjuncts.iter().filter(|conjunct| conjunct.is_comparison && keeps_rows_apart && !select.is_opaque);
        let pushed = comparisons.filter_map(|conjunct| conjunct.renamed(input)).collect();
        self.pushed_filters.insert(select.id, pushed);
    }
}

/// A table's whole row as one value.
fn row_value(leaf: &Leaf, row_type: &str, is_table: bool) -> String {
    let row = format!("({}.*)", leaf.name);
    // `COALESCE` keeps a select list from expanding the star. A subquery's row is an anonymous record, and a cast alone
    // would turn a NULL one into a row of NULLs.
    match is_table {
        true => format!("(COALESCE{row})"),
        false => format!("(CASE WHEN {row} IS NOT DISTINCT FROM NULL THEN NULL ELSE {row}::{row_type} END)"),
    }
}
