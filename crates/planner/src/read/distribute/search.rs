//! Plans the moved rows of a correlated subquery that has no look-up, as in a write or a recursion.
//!
//! Moved rows have no index, and the subquery would scan them all for each outer row. If it compares one of their columns
//! with an outer value, the shard sorts them once and [searches](Search) them for each value. The subquery keeps all its
//! conditions, so a search may give too many rows, and any outer value finds its own: also that of a row which another
//! transaction has just updated.

use std::cmp::Ordering;

use super::exchange::Received;
use super::order::Page;
use super::rows::Rows;
use super::{Mode, Planner};
use crate::bind::{Typing, Var};
use crate::read::logical::{AggregateKind, Comparison, Expr, Grouping, Leaf, Query, Select, Source, Vars};
use crate::read::plan::Number;
use crate::read::sql::{Matching, Part, Search, sql};
use shardwire_base::error::Result;
use shardwire_base::placement::KeyType;
use shardwire_base::type_oid;
use shardwire_catalog::Collation;

/// The types, besides integers and text, whose values can be searched for among their own kind.
const ORDERED_TYPES: [u32; 5] =
    [type_oid::UUID, type_oid::DATE, type_oid::TIMESTAMP, type_oid::TIMESTAMPTZ, type_oid::NUMERIC];

pub struct LeafSearch {
    column: Var,
    value: SearchValue,
    matching: Matching,
    /// What stands before and after the column and the value, to give them one type and order.
    cast: [String; 2],
    /// The conditions that its rows must meet before it is known which of them is the nearest.
    filters: Vec<Expr>,
}

#[derive(Clone)]
enum SearchValue {
    Outer(Expr),
    /// A column of an earlier leaf, and its name while that leaf stays as written.
    Beside(Var, String),
}

impl LeafSearch {
    /// Whether it applies the leaf's conditions by itself.
    pub fn has_filters(&self) -> bool {
        !self.filters.is_empty()
    }

    /// What the leaf needs before it in `FROM`.
    pub fn keyword(&self) -> &'static str {
        if matches!(self.value, SearchValue::Beside(..)) { "LATERAL " } else { "" }
    }
}

impl Planner<'_, '_> {
    /// Plans a subquery. If Postgres cannot make a join of it, it runs for each outer row.
    pub(super) fn rescanned_unless<T>(
        &mut self,
        is_joined: bool,
        plan: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let before = self.is_rescanned;
        self.is_rescanned |= !is_joined;
        let planned = plan(self);
        self.is_rescanned = before;
        planned
    }

    /// Decides how each leaf is searched, should its rows be moved.
    pub(super) fn plan_searches(&mut self, select: &Select, query: &Query) {
        let input = &select.input;
        if !self.is_rescanned || !matches!(self.mode, Mode::Collect(_)) || input.outer.is_empty() {
            return;
        }
        let (leaves, mut narrow) = (input.relation.leaves(), Vec::new());
        for (at, &leaf) in leaves.iter().enumerate().filter(|(_, leaf)| leaf.lateral().is_empty()) {
            let search = self.by_equality(leaf, select, &narrow).or_else(|| self.by_nearness(&leaves, select, query));
            let Some(search) = search else { continue };
            // The planner may reorder the joins of a resolved query, but keeps the first leaf first.
            narrow.extend((input.is_flat && (select.is_opaque || at == 0)).then_some(leaf));
            self.searches.insert(std::ptr::from_ref(leaf), search);
        }
    }

    /// `narrow` has the earlier leaves that give few rows for each outer row.
    fn by_equality(&self, leaf: &Leaf, select: &Select, narrow: &[&Leaf]) -> Option<LeafSearch> {
        let input = &select.input;
        let equal_to = |column: Var| {
            let equalities = input.comparisons.iter().filter(move |it| it.order.is_eq() && it.column == column);
            equalities.filter(|it| self.common_cast(it.column, it.other, Matching::Equal).is_some())
        };
        let outer = |it: &Comparison| {
            input.outer.contains(&it.other).then(|| (it.other, SearchValue::Outer(it.spelled.clone())))
        };
        let beside = |it: &Comparison| {
            let name =
                narrow.iter().find_map(|leaf| Some(format!("{}.{}", leaf.name, column_name(leaf, it.other)?)))?;
            Some((it.other, SearchValue::Beside(it.other, name)))
        };
        let through = |it: &Comparison| equal_to(it.other).find_map(outer);
        let ways: [&dyn Fn(&Comparison) -> _; 3] = [&outer, &through, &beside];
        ways.into_iter().find_map(|way| {
            leaf.columns.iter().flat_map(|column| equal_to(column.0)).find_map(|comparison| {
                let ((other, value), column) = (way(comparison)?, comparison.column);
                let cast = self.common_cast(column, other, Matching::Equal)?;
                Some(LeafSearch { column, value, matching: Matching::Equal, cast, filters: Vec::new() })
            })
        })
    }

    /// For a query of one table that wants only the least value above an outer one, or the greatest below it.
    fn by_nearness(&self, leaves: &[&Leaf], select: &Select, query: &Query) -> Option<LeafSearch> {
        let ([leaf @ Leaf { source: Source::Table { .. }, .. }], input) = (leaves, &select.input) else { return None };
        let (column, order) = extreme(select, query)?;
        let is_bound = |it: &&Comparison| it.column == column && it.order == order && input.outer.contains(&it.other);
        let bound = input.comparisons.iter().find(is_bound)?;
        let own: Vars = leaf.columns.iter().map(|column| column.0).collect();
        let (mut filters, mut others) = (Vec::new(), 0);
        for expr in input.relation.conjuncts().into_iter().map(|conjunct| &conjunct.expr) {
            match expr.is_simple() {
                true if expr.columns.is_subset(&input.outer) => {}
                true if expr.columns.is_subset(&own) => filters.push(expr.clone()),
                _ => others += 1,
            }
        }
        let matching = if order.is_gt() { Matching::Next } else { Matching::Previous };
        let cast = self.common_cast(column, bound.other, matching).filter(|_| others == 1 && own.contains(&column))?;
        // The conditions of a resolved query are applied before its rows move in any case.
        filters.retain(|_| select.is_opaque);
        Some(LeafSearch { column, value: SearchValue::Outer(bound.spelled.clone()), matching, cast, filters })
    }

    /// `None` unless the two columns can be put in one order that agrees with their comparison.
    fn common_cast(&self, column: Var, other: Var, matching: Matching) -> Option<[String; 2]> {
        let (catalog, own, other) = (self.context.catalog, self.graph.typing(column), self.graph.typing(other));
        let base = |typing: Typing| catalog.base_type(typing.oid);
        let kinds = [own, other].map(|typing| typing.key_type.or(KeyType::from_oid(base(typing))));
        let is_bytewise = |typing: Typing| {
            typing.key_type.is_some()
                || typing.collation.and_then(|oid| catalog.collation(oid)).is_some_and(|it| it.is_deterministic)
        };
        let (before, after) = match kinds {
            [Some(KeyType::Integer), Some(KeyType::Integer)] => ("(", ")::pg_catalog.int8".into()),
            // Numbers are quicker to sort and to search.
            [Some(KeyType::Text), Some(KeyType::Text)] if matching == Matching::Equal => {
                let after = ")::pg_catalog.text COLLATE pg_catalog.\"C\")";
                (is_bytewise(own) && is_bytewise(other)).then(|| ("pg_catalog.hashtext((", after.into()))?
            }
            [Some(KeyType::Text), Some(KeyType::Text)] => {
                let prevails =
                    |own: &u32| other.collation.is_some_and(|oid| oid == *own || oid == Collation::DEFAULT_OID);
                (
                    "((",
                    format!(")::pg_catalog.text COLLATE {})", catalog.collation(own.collation.filter(prevails)?)?.sql),
                )
            }
            _ if own.oid == other.oid && ORDERED_TYPES.contains(&own.oid) => ("", String::new()),
            _ => return None,
        };
        Some([before.into(), after])
    }

    /// Sorted rows must keep their order.
    pub(super) fn take_search(&mut self, leaf: &Leaf, rows: &Rows) -> Option<LeafSearch> {
        self.searches.remove(&std::ptr::from_ref(leaf)).filter(|_| !rows.is_sorted)
    }

    /// Adds an exchange for these columns of a leaf's rows.
    pub(super) fn send_for_search(
        &mut self,
        leaf: &Leaf,
        mut rows: Rows,
        vars: &[Var],
        search: &LeafSearch,
    ) -> Result<Received> {
        for filter in &search.filters {
            let condition = self.print(filter, &rows.site)?;
            rows.filter(condition);
        }
        rows = self.narrowed(rows)?;
        if search.matching != Matching::Equal && vars == [search.column] {
            rows = self.each_value_once(leaf, rows, search.column)?;
        }
        let mut received = self.send(&rows, vars)?;
        self.read_by_search(&mut received, vars, search)?;
        Ok(received)
    }

    /// With an index, a shard steps from each value to the next, and so never reads the rows that repeat one.
    fn each_value_once(&mut self, leaf: &Leaf, mut rows: Rows, var: Var) -> Result<Rows> {
        let column = self.column(var, &rows.site)?;
        let least = |condition: &str| {
            let mut rows = rows.clone();
            rows.filter(sql![&column, condition]);
            sql![rows.select(column.clone()), " ORDER BY 1 LIMIT 1"]
        };
        let (first, next) = (least(" IS NOT NULL"), least(" > \"#walk\".\"#v\""));
        let values = match self.needs_no_sort(&first)? {
            true => sql![
                "WITH RECURSIVE \"#walk\"(\"#v\") AS (SELECT (",
                first,
                ") UNION ALL SELECT (",
                next,
                ") FROM \"#walk\" WHERE \"#v\" IS NOT NULL) SELECT \"#v\" FROM \"#walk\" WHERE \"#v\" IS NOT NULL"
            ],
            false => rows.select(sql!["DISTINCT ", column]),
        };
        rows.from = vec![sql!["(", values, ") AS ", &leaf.name, "(", column_name(leaf, var).unwrap_or_default(), ")"]];
        (rows.filters, rows.estimate) = (Vec::new(), None);
        Ok(rows)
    }

    /// `vars` are the exchange's columns.
    pub(super) fn read_by_search(&mut self, received: &mut Received, vars: &[Var], search: &LeafSearch) -> Result<()> {
        let value = match &search.value {
            SearchValue::Outer(expr) => self.print(expr, &super::Site::Any)?,
            SearchValue::Beside(var, as_written) => self.names.get(var).unwrap_or(as_written).into(),
        };
        let key = vars.iter().position(|&var| var == search.column).and_then(|at| received.values.get(at));
        if let (Some(key), [Part::Text(value)]) = (key, value.parts()) {
            let [key, value] = [key, value].map(|sql| [&*search.cast[0], sql, &search.cast[1]].concat());
            received.input =
                Part::Search(Box::new(Search { input: received.id, key, value, matching: search.matching }));
        }
        Ok(())
    }
}

fn column_name(leaf: &Leaf, var: Var) -> Option<&str> {
    leaf.columns.iter().find(|column| column.0 == var).map(|column| &*column.1)
}

/// The column of which a query wants only the least or the greatest value, and how the other values stand to that one.
fn extreme(select: &Select, query: &Query) -> Option<(Var, Ordering)> {
    let Grouping::Aggregate(aggregation) = &select.grouping else {
        let ([sort], count) = (&query.order[..], query.limit.count.as_ref()?) else { return None };
        let page = Page::of(select, query, &query.limit).filter(Page::has_plain_columns)?;
        let is_first_row = matches!(count.number, Some(Number::Constant(1))) && query.limit.offset.is_none();
        let column = page.columns().pop_first().filter(|_| is_first_row)?;
        return Some((column, if sort.descending? { Ordering::Less } else { Ordering::Greater }));
    };
    let [aggregate] = &aggregation.aggregates[..] else { return None };
    let AggregateKind::Plain(plain) = &aggregate.kind else { return None };
    let is_bare = aggregation.groups.is_empty() && plain.filter.is_none() && plain.overloads.is_empty();
    let column = plain.argument.as_ref()?.column.filter(|_| is_bare)?;
    match &*plain.name {
        "min" => Some((column, Ordering::Greater)),
        "max" => Some((column, Ordering::Less)),
        _ => None,
    }
}
