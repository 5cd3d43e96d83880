//! Plans joins. Rows that lie together are joined first, at no cost; the rest in the order that moves the fewest.

use super::rows::{Demand, Rows};
use super::strategy::Preserved;
use super::{Mode, Planner, Site};
use crate::bind::{SplitKey, Spread, Var};
use crate::read::logical::{Conjunct, Leaf, Relation, RelationKind, Vars};
use crate::read::plan::Extent;
use crate::read::sql::{Sql, sql};
use shardwire_base::error::Result;

/// Inner joins that are being planned.
struct Region<'r> {
    parts: Vec<Rows>,
    /// The items that use a column of another, as a lateral subquery does.
    dependent: Vec<&'r Relation>,
    pending: Vec<&'r Conjunct>,
}

impl Planner<'_, '_> {
    /// `conjuncts` are conditions on the relation's rows.
    pub(super) fn relation(&mut self, relation: &Relation, conjuncts: &[&Conjunct], demand: &Demand) -> Result<Rows> {
        match &relation.kind {
            RelationKind::Leaf(leaf) => self.leaf(leaf, conjuncts, demand),
            RelationKind::Inner { .. } => self.inner_join(None, relation, conjuncts, demand),
            RelationKind::Outer { left, right, is_full, on } => {
                self.outer_join([left, right], *is_full, on, conjuncts, demand)
            }
            RelationKind::AsWritten(text) => {
                let (from, locks) = self.print_with_leaves(text, &Site::Any)?;
                let rows = Rows::new(vec![from], relation.columns.clone(), Site::Any);
                self.filter(
                    Rows { locks, unpadded: Vars::new(), is_moved: self.mode != Mode::Colocated, ..rows },
                    conjuncts,
                    demand,
                )
            }
        }
    }

    /// Joins the items of a relation to each other and to `first`.
    pub(super) fn inner_join(
        &mut self,
        first: Option<Rows>,
        relation: &Relation,
        more: &[&Conjunct],
        demand: &Demand,
    ) -> Result<Rows> {
        let RelationKind::Inner { items, conjuncts } = &relation.kind else {
            return self.relation(relation, more, demand);
        };
        let mut pending: Vec<&Conjunct> = conjuncts.iter().chain(more.iter().copied()).collect();
        let mut all = relation.columns.clone();
        all.extend(first.iter().flat_map(|rows| &rows.columns));
        let is_dependent = |item: &&Relation| !self.sources(&item.lateral, &all).is_empty();
        let (dependent, independent): (Vec<&Relation>, Vec<_>) = items.iter().partition(is_dependent);
        let mut demand = Demand { page: demand.page.filter(|_| items.len() == 1 && first.is_none()), ..demand.clone() };
        demand.columns.extend(dependent.iter().flat_map(|item| &item.lateral));

        let mut parts = Vec::from_iter(first);
        for item in independent {
            let is_own = |conjunct: &mut &Conjunct| {
                conjunct.expr.sublinks().next().is_none()
                    && !conjunct.expr.needs_home
                    && self.uses_only(conjunct, &item.columns, &all)
            };
            let own: Vec<&Conjunct> = pending.extract_if(.., is_own).collect();
            let rows = self.relation(item, &own, &self.beside(&parts, demand.before(&pending)))?;
            parts.push(rows);
        }
        let mut region = Region { parts, dependent, pending };
        loop {
            self.join_in_place(&mut region, &all)?;
            if self.attach_one(&mut region, &all, &demand)? {
                continue;
            }
            if region.parts.len() <= 1 {
                break;
            }
            self.join_cheapest(&mut region, &demand)?;
        }
        let Region { mut parts, dependent, mut pending } = region;
        let mut rows = parts.pop().unwrap_or_else(|| Rows::new(Vec::new(), Vars::new(), Site::Any));
        for item in dependent {
            let is_ready = |conjunct: &mut &Conjunct| self.uses_only(conjunct, &rows.columns, &all);
            let ready: Vec<&Conjunct> = pending.extract_if(.., is_ready).collect();
            rows = self.filter(rows, &ready, &demand.before(&pending))?;
            rows = self.attach(rows, item, &demand.before(&pending))?;
        }
        self.filter(rows, &pending, &demand)
    }

    /// Whether the condition uses some of `own`, and no other of `all`.
    fn uses_only(&self, conjunct: &Conjunct, own: &Vars, all: &Vars) -> bool {
        let used = self.sources(&conjunct.expr.columns, all);
        !used.is_empty() && used.is_subset(own) && !conjunct.expr.has_unknown_names
    }

    /// Only one of the rows that are joined may be aggregated early.
    fn beside<'d>(&self, others: &[Rows], demand: Demand<'d>) -> Demand<'d> {
        let is_taken = others.iter().any(|rows| rows.partials.is_some());
        Demand { aggregation: demand.aggregation.filter(|_| !is_taken), ..demand }
    }

    /// The parts whose columns a condition uses.
    fn touched(&self, conjunct: &Conjunct, parts: &[Rows]) -> Vec<usize> {
        (0..parts.len()).filter(|&at| !self.sources(&conjunct.expr.columns, &parts[at].columns).is_empty()).collect()
    }

    /// Joins the parts that need not move for it, and applies the conditions that each can evaluate.
    fn join_in_place(&mut self, region: &mut Region, all: &Vars) -> Result<()> {
        loop {
            let Region { parts, pending, dependent } = region;
            let is_alone = parts.len() == 1 && dependent.is_empty();
            let placed = parts.iter().filter(|part| !part.site.is_any()).count();
            let is_free = |conjunct: &Conjunct, a: &Rows, b: &Rows| match (&a.site, &b.site) {
                (Site::One, Site::One) => true,
                (Site::Split { .. }, Site::Split { .. }) => self.tie(&conjunct.equalities, &a.site, &b.site),
                // A copy of a table that is locked must not be moved with the rows that it is joined to.
                _ => conjunct.is_equality && [a, b].iter().any(|part| part.site.is_any() && part.locks.is_empty()),
            };
            let connected = pending.iter().find_map(|conjunct| match self.touched(conjunct, parts)[..] {
                [a, b] if is_free(conjunct, &parts[a], &parts[b]) => Some((a, b)),
                _ => None,
            });
            let pair = if placed <= 1 { (parts.len() > 1).then_some((0, 1)) } else { connected };
            if let Some((a, b)) = pair {
                let second = parts.remove(b);
                let first = parts.remove(a);
                parts.insert(a, product(first, second));
            }
            // A subquery waits until the keys that it may need are known, and a call until the rows are in order.
            for part in parts
                .iter_mut()
                .enumerate()
                .filter(|(at, _)| pair.is_none_or(|pair| pair.0 == *at))
                .map(|found| found.1)
            {
                let is_ready = |conjunct: &mut &Conjunct| {
                    let waits = (pair.is_some() && conjunct.expr.sublinks().next().is_some())
                        || (is_alone && conjunct.expr.needs_home);
                    !waits && self.uses_only(conjunct, &part.columns, all) && self.is_local(&conjunct.expr, &part.site)
                };
                let ready: Vec<&Conjunct> = pending.extract_if(.., is_ready).collect();
                ready.into_iter().try_for_each(|conjunct| self.apply(part, conjunct))?;
            }
            if pair.is_none() {
                return Ok(());
            }
        }
    }

    /// Whether one of the equalities is between keys of the two sites that are in the same colo.
    pub(super) fn tie(&self, equalities: &[(Var, Var)], a: &Site, b: &Site) -> bool {
        let is_tie = |x, y| self.keys_of(a, x).any(|own| self.keys_of(b, y).any(|other| own.colo == other.colo));
        equalities.iter().any(|&(x, y)| is_tie(x, y) || is_tie(y, x))
    }

    /// Adds a dependent item to the part that it depends on, if it can be evaluated there. Returns whether it did.
    fn attach_one(&mut self, region: &mut Region, all: &Vars, demand: &Demand) -> Result<bool> {
        let Some(item) = region.dependent.first() else { return Ok(false) };
        let used = self.sources(&item.lateral, all);
        let is_beside = |part: &Rows| used.is_subset(&part.columns) && self.meets(&part.site, spread_of(item));
        let Some(at) = region.parts.iter().position(is_beside) else { return Ok(false) };
        let (item, part) = (region.dependent.remove(0), region.parts.remove(at));
        let part = self.attach(part, item, &demand.before(&region.pending))?;
        region.parts.insert(at, part);
        Ok(true)
    }

    fn attach(&mut self, rows: Rows, item: &Relation, demand: &Demand) -> Result<Rows> {
        let (rows, lateral) = self.lateral(rows, item, &[], demand)?;
        Ok(Rows { is_sorted: rows.is_sorted, ..product(rows, lateral) })
    }

    /// Plans a relation that uses the columns of `rows`, which may have to move for it.
    fn lateral(
        &mut self,
        mut rows: Rows,
        item: &Relation,
        conjuncts: &[&Conjunct],
        demand: &Demand,
    ) -> Result<(Rows, Rows)> {
        let demand = Demand { aggregation: None, ..demand.clone() }
            .with(demand.aggregation.iter().flat_map(|found| &found.aggregates).map(|found| &found.call));
        if self.mode == Mode::Distribute && rows.locks.is_empty() && !self.is_beside(item, &rows.site) {
            let mut wanted = demand.before(conjuncts);
            wanted.columns.extend(&item.lateral);
            wanted.page = demand.page;
            rows = self.sent_to_subqueries(rows, &[], &[spread_of(item)], &wanted)?;
            if !self.is_beside(item, &rows.site) {
                rows = self.look_up(rows, &[], &item.leaves(), &wanted)?;
            }
        }
        if !self.meets(&Site::Any, spread_of(item)) {
            rows.site = rows.site.computed_once();
        }
        let mode = self.mode_beside(&rows.site, spread_of(item));
        let lateral =
            self.in_mode(mode, |planner| planner.relation(item, conjuncts, &Demand { page: None, ..demand }))?;
        Ok((rows, Rows { site: Site::Any, ..lateral }))
    }

    /// Whether a dependent item can be evaluated where these rows are.
    fn is_beside(&self, item: &Relation, site: &Site) -> bool {
        let is_plain_call = |leaf: &Leaf| matches!(&leaf.source, crate::read::logical::Source::Function(call) if self.is_local(call, site));
        self.meets(site, spread_of(item)) || matches!(&item.kind, RelationKind::Leaf(leaf) if is_plain_call(leaf))
    }

    fn join_cheapest(&mut self, region: &mut Region, demand: &Demand) -> Result<()> {
        let Region { parts, pending, .. } = region;
        let demand = demand.before(pending);
        let mut pairs: Vec<Vec<usize>> =
            pending.iter().map(|conjunct| self.touched(conjunct, parts)).filter(|pair| pair.len() == 2).collect();
        let has_copy = |pair: &Vec<usize>| pair.iter().any(|&at| parts[at].site.is_any());
        let bridge = pairs
            .iter()
            .find(|pair| pair.iter().any(|&at| parts[at].site.is_any() && parts[at].locks.is_empty()))
            .cloned();
        pairs.retain(|pair| !has_copy(pair));
        if pairs.is_empty() {
            let placed = (0..parts.len()).filter(|&at| !parts[at].site.is_any());
            pairs.push(bridge.unwrap_or_else(|| placed.take(2).collect()));
        }
        pairs.sort_unstable();
        pairs.dedup();
        let equalities: Vec<(Var, Var)> =
            pending.iter().flat_map(|conjunct| conjunct.equalities.iter().copied()).collect();
        let mut choices = Vec::new();
        for pair in pairs {
            let Ok([a, b]) = parts.get_disjoint_mut([pair[0], pair[1]]) else { continue };
            choices.extend(
                self.strategy([a, b], &equalities, Preserved::Neither, &demand)?.map(|strategy| (strategy, pair)),
            );
        }
        let (strategy, pair) =
            choices.into_iter().min_by(|a, b| a.0.cost.total_cmp(&b.0.cost)).ok_or_else(super::lock::refusal)?;
        let second = parts.remove(pair[1]);
        let first = parts.remove(pair[0]);
        let demand = self.beside(parts, demand);
        let [first, second] = self.follow(strategy, [first, second], [&demand, &demand])?;
        parts.insert(pair[0], product(first, second));
        Ok(())
    }

    fn outer_join(
        &mut self,
        [left, right]: [&Relation; 2],
        is_full: bool,
        on: &[Conjunct],
        conjuncts: &[&Conjunct],
        demand: &Demand,
    ) -> Result<Rows> {
        let all: Vars = left.columns.union(&right.columns).copied().collect();
        let is_early = |conjunct: &Conjunct, side: &Relation| {
            !is_full
                && conjunct.expr.sublinks().next().is_none()
                && !conjunct.expr.needs_home
                && self.uses_only(conjunct, &side.columns, &all)
        };
        let (on_left, after): (Vec<&Conjunct>, Vec<_>) =
            conjuncts.iter().partition(|conjunct| is_early(conjunct, left));
        let (on_right, on): (Vec<&Conjunct>, Vec<_>) = on.iter().partition(|conjunct| is_early(conjunct, right));

        // Each row of the left side gives at least one of the join's, so a page of those is enough.
        let later = demand.before(&after);
        let page = later.page.filter(|page| !is_full && self.sources(&page.columns(), &all).is_subset(&left.columns));
        let mut of_left = Demand { page, is_padded: demand.is_padded || is_full, ..later.before(&on) };
        of_left.columns.extend(&right.lateral);
        let mut first = self.relation(left, &on_left, &of_left)?;
        let of_right =
            self.beside(std::slice::from_ref(&first), Demand { page: None, is_padded: true, ..of_left.clone() });
        let equalities: Vec<(Var, Var)> = on.iter().flat_map(|conjunct| conjunct.equalities.iter().copied()).collect();

        let is_lateral = !self.sources(&right.lateral, &left.columns).is_empty();
        let (first, second) = if is_lateral {
            self.lateral(first, right, &on_right, &of_left)?
        } else {
            let mut second = self.relation(right, &on_right, &of_right)?;
            let preserved = if is_full { Preserved::Both } else { Preserved::Left };
            let strategy = self
                .strategy([&mut first, &mut second], &equalities, preserved, &of_left)?
                .ok_or_else(super::lock::refusal)?;
            self.follow(strategy, [first, second], [&of_left, &of_right])?.into()
        };
        let (mut first, mut second) = (first, second);
        if on.iter().any(|conjunct| conjunct.expr.needs_home) {
            (first, second) = (self.gather(first, &of_left)?, self.gather(second, &of_right)?);
        }
        if is_full {
            (first, second) = (self.unfiltered(first, &of_left)?, self.unfiltered(second, &of_right)?);
        }
        let site = outer_site(self.pruned(&first)?, second.site.clone(), is_full);
        let site = on.iter().fold(site, |site, conjunct| self.site_after(&conjunct.expr, site));
        let mut conditions = std::mem::take(&mut second.filters);
        for conjunct in on {
            conditions.push(sql!["(", self.print(&conjunct.expr, &site)?, ")"]);
        }
        let condition = if conditions.is_empty() { sql!["true"] } else { Sql::list(conditions, " AND ") };
        first.from = vec![sql![
            "(",
            first.joinable(),
            if is_full { " FULL JOIN " } else { " LEFT JOIN " },
            second.joinable(),
            " ON ",
            condition,
            ")"
        ]];
        let is_sorted = first.is_sorted && is_lateral;
        first.absorb(second);
        first.unpadded.retain(|_| !is_full);
        self.filter(Rows { site, is_sorted, ..first }, &after, demand)
    }

    /// A side of a full join must be filtered before the join.
    fn unfiltered(&mut self, rows: Rows, demand: &Demand) -> Result<Rows> {
        if rows.filters.is_empty() {
            return Ok(rows);
        }
        let outputs = self.outputs(&rows, &self.needed(&rows, demand))?;
        let mut wrapped = self.wrap(rows, outputs, Sql::default())?;
        wrapped.from = vec![sql!["LATERAL ", wrapped.joinable()]];
        Ok(wrapped)
    }
}

/// Where binding found that a dependent item can be evaluated.
fn spread_of(item: &Relation) -> &Spread {
    match &item.kind {
        RelationKind::Leaf(leaf) => &leaf.spread,
        _ => &Spread::Apart,
    }
}

/// Every pair of two sides' rows, which must lie so that the pairs that match are on one shard.
pub fn product(mut first: Rows, mut second: Rows) -> Rows {
    first.site = match (first.site, std::mem::replace(&mut second.site, Site::Any)) {
        (Site::Split { mut keys, extent }, Site::Split { keys: more, extent: other }) => {
            keys.extend(more);
            Site::Split { keys, extent: extent.and(other) }
        }
        (Site::Any, site) | (site, _) => site,
    };
    first.from.append(&mut second.from);
    first.filters.append(&mut second.filters);
    first.unpadded.append(&mut second.unpadded);
    first.absorb(second);
    first
}

fn outer_site(left: Site, right: Site, is_full: bool) -> Site {
    let padded = |key: SplitKey| SplitKey { is_never_null: false, ..key };
    match (left, right) {
        (Site::Split { keys, extent }, Site::Split { keys: more, extent: other }) if is_full => Site::Split {
            keys: keys.into_iter().chain(more).map(padded).collect(),
            extent: Extent::any_of(vec![extent, other]),
        },
        (Site::Split { mut keys, extent }, Site::Split { keys: more, .. }) => {
            keys.extend(more.into_iter().map(padded));
            Site::Split { keys, extent }
        }
        (Site::Any, site) | (site, _) => site,
    }
}
