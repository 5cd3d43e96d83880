//! Plans `DISTINCT`, `ORDER BY` and `LIMIT`. Each shard applies them to its own rows, and then they are redone: by the
//! router if it can compare the values ([`super::merge`]), or else by the shard that finishes.

use super::candidates::QueueRead;
use super::exchange::Reduction;
use super::rows::{Demand, Rows};
use super::select::target_expr;
use super::{Mode, Planner, Reader, Site, Subplan};
use crate::bind::Var;
use crate::read::logical::{Count, Distinct, Expr, Grouping, Limit, Query, Select, Sort, Target, Vars};
use crate::read::plan::Number;
use crate::read::sql::{Sql, sql};
use shardwire_base::error::Result;
use shardwire_sql::quote;

/// Two counts below this cannot overflow when they are added.
const HUGE: i64 = i64::MAX / 2;

/// A query up to its `ORDER BY`.
pub struct Ordering<'q> {
    /// `SELECT`, or nothing.
    pub head: Sql,
    pub distinct: &'q Distinct,
    /// Rows that `DISTINCT` would merge are on one shard.
    pub is_distinct_already: bool,
    /// A set operation or `VALUES` has no items, and is all in `tail`.
    pub items: Vec<Sql>,
    pub hidden: Vec<Sql>,
    pub hidden_columns: Vec<Option<Var>>,
    pub tail: Sql,
    pub locks: String,
    pub skips_locked: bool,
    pub queue: Option<QueueRead>,
    pub site: Site,
    pub is_sorted: bool,
}

/// A `LIMIT` or `OFFSET` that has one value wherever it is evaluated.
pub struct Bound {
    pub sql: Sql,
    pub number: Option<Number>,
}

/// The first rows in some order, when no others can reach a query's answer.
pub struct Page<'q> {
    order: Vec<(&'q Expr, &'q str)>,
    count: &'q Count,
    offset: Option<&'q Count>,
}

impl<'q> Page<'q> {
    pub fn of(select: &'q Select, query: &'q Query, limit: &'q Limit) -> Option<Self> {
        let keeps_rows = !matches!(select.grouping, Grouping::AsWritten { .. })
            && matches!(select.distinct, Distinct::No)
            && select.buckets.partitions.is_empty()
            && !select.returns_set
            && select.locks.is_none();
        let (count, offset) = (limit.count.as_ref()?, limit.offset.as_ref());
        let is_steady = |count: &Count| count.expr.is_simple() && count.expr.columns.is_empty();
        let sort = |sort: &'q Sort| {
            Some((
                target_expr(select, &sort.target).filter(|expr| expr.is_simple() && !expr.columns.is_empty())?,
                &*sort.options,
            ))
        };
        let order = query.order.iter().map(sort).collect::<Option<_>>()?;
        (keeps_rows && !limit.with_ties && is_steady(count) && offset.is_none_or(is_steady)).then_some(Self {
            order,
            count,
            offset,
        })
    }

    pub fn columns(&self) -> Vars {
        self.order.iter().flat_map(|sort| &sort.0.columns).copied().collect()
    }

    pub fn has_plain_columns(&self) -> bool {
        self.order.iter().all(|sort| sort.0.column.is_some())
    }

    /// The count, if that is all that the page takes.
    pub fn unordered_count(&self) -> Option<&Count> {
        (self.order.is_empty() && self.offset.is_none()).then_some(self.count)
    }

    /// A guess where the numbers are parameters.
    pub fn rows(&self) -> f64 {
        const USUAL_ROWS: f64 = 100.0;
        let rows =
            |count: &Count| if let Some(Number::Constant(rows)) = count.number { rows as f64 } else { USUAL_ROWS };
        rows(self.count) + self.offset.map_or(0.0, rows)
    }
}

impl Ordering<'_> {
    pub fn of_rows(tail: Sql, site: Site) -> Self {
        let (items, hidden, hidden_columns, locks) = Default::default();
        Self {
            head: Sql::default(),
            distinct: &Distinct::No,
            is_distinct_already: true,
            items,
            hidden,
            hidden_columns,
            tail,
            locks,
            skips_locked: false,
            queue: None,
            site,
            is_sorted: false,
        }
    }

    fn target(&self, target: &Target) -> Sql {
        match target {
            Target::Output(at) => (at + 1).to_string().into(),
            Target::Named(name) => quote::name(name).into(),
            Target::Hidden(at) => self.hidden[*at].clone(),
        }
    }

    /// The query, with `more` after its own items.
    pub fn print(&self, more: &[Sql], order: &[Sort], limit: Sql) -> Sql {
        self.print_from(&self.tail, more, order, limit)
    }

    /// The same, with other clauses in place of its `tail`.
    pub fn print_from(&self, tail: &Sql, more: &[Sql], order: &[Sort], limit: Sql) -> Sql {
        let mut sql = self.head.clone();
        match self.distinct {
            Distinct::No => {}
            Distinct::Rows => sql.push(" DISTINCT"),
            Distinct::On(targets) => {
                sql.push(sql![" DISTINCT ON (", Sql::list(targets.iter().map(|on| self.target(on)), ", "), ")"])
            }
        }
        let more = more.iter().zip(1..).map(|(value, number)| sql![value, format!(" AS \"#sort{number}\"")]);
        sql.push_word(Sql::list(self.items.iter().cloned().chain(more), ", "));
        sql.push_word(tail);
        sql.push_word(order_by(order.iter().map(|sort| (self.target(&sort.target), &*sort.options))));
        sql.push_word(limit);
        sql.push_word(&self.locks);
        sql
    }
}

/// The columns that shards return for a query that is ordered again.
pub struct Returned {
    pub width: usize,
    pub names: Vec<String>,
    pub hidden: Vec<Sql>,
    /// The column of the statement that each is, where that is known.
    pub vars: Vec<Option<Var>>,
    /// The position of each item of `ORDER BY`, and of `DISTINCT ON`.
    pub sorts: Vec<usize>,
    pub distinct_on: Vec<usize>,
}

impl Planner<'_, '_> {
    pub(super) fn order(&mut self, ordering: Ordering, query: &Query, limit: &Limit) -> Result<Subplan> {
        let is_sorted = !query.order.is_empty() || ordering.is_sorted;
        if !ordering.site.is_split() || (ordering.is_distinct_already && query.order.is_empty() && !limit.is_set()) {
            // Two shards could pick other rows, or lock different copies of a table.
            let may_differ =
                limit.is_set() || !ordering.locks.is_empty() || matches!(ordering.distinct, Distinct::On(_));
            let site = if may_differ { ordering.site.clone().computed_once() } else { ordering.site.clone() };
            let mut bound =
                |count: &Option<Count>| count.as_ref().map(|count| self.print(&count.expr, &site)).transpose();
            let clause = limit_clause(bound(&limit.count)?, bound(&limit.offset)?, limit.with_ties);
            return Ok(Subplan { sql: ordering.print(&[], &query.order, clause), site, merge: None, is_sorted });
        }
        let needs_number = !ordering.locks.is_empty();
        let mut bound = |count: &Option<Count>| count.as_ref().map(|count| self.bound(count, needs_number)).transpose();
        let bounds = [bound(&limit.count)?, bound(&limit.offset)?];
        let returned = self.returned(&ordering, query)?;
        if let Some(merged) = self.merged(&ordering, query, &returned, &bounds, limit.with_ties)? {
            return Ok(Subplan { is_sorted, ..merged });
        }
        self.order_on_one_shard(ordering, query, returned, bounds, limit.with_ties)
    }

    fn order_on_one_shard(
        &mut self,
        ordering: Ordering,
        query: &Query,
        returned: Returned,
        [count, offset]: [Option<Bound>; 2],
        with_ties: bool,
    ) -> Result<Subplan> {
        let pushed = pushed_limit(count.as_ref(), offset.as_ref(), with_ties);
        let is_order_needed =
            !pushed.is_empty() || matches!(ordering.distinct, Distinct::On(_)) || !ordering.locks.is_empty();
        let is_small = count.as_ref().is_some_and(|count| matches!(count.number, Some(Number::Constant(..=1000))));
        let sql = ordering.print(&returned.hidden, if is_order_needed { &query.order } else { &[] }, pushed);
        let vars: Vec<Var> = returned.vars.iter().map(|var| var.unwrap_or_else(|| self.new_column())).collect();
        let received = self.exchange(Subplan::new(sql, ordering.site), &vars, Reduction::None)?;
        self.exchanges[received.id].source.is_likely_small = is_small && self.is_repeatable;

        let name = |at: &usize| format!("\"#g\".c{}", at + 1);
        let names: Vec<String> = (1..=received.values.len()).map(|number| format!("c{number}")).collect();
        let list = if names.is_empty() { String::new() } else { format!("({})", names.join(", ")) };
        let item = |(at, output): (usize, &String)| {
            let literal = query.literals.iter().find(|literal| literal.0 == at).map(|literal| literal.1.clone());
            format!("{} AS {}", literal.unwrap_or_else(|| name(&at)), quote::name(output))
        };
        let mut sql = match ordering.distinct {
            _ if ordering.is_distinct_already => sql!["SELECT"],
            Distinct::On(_) => {
                sql!["SELECT DISTINCT ON (", Sql::list(returned.distinct_on.iter().map(name), ", "), ")"]
            }
            _ => sql!["SELECT DISTINCT"],
        };
        sql.push_word(Sql::list(received.names.iter().take(returned.width).enumerate().map(item), ", "));
        // Under `DISTINCT`, what is sorted by must be selected.
        let is_plain_distinct = !ordering.is_distinct_already && matches!(ordering.distinct, Distinct::Rows);
        if is_plain_distinct && !returned.hidden.is_empty() {
            return Err(super::exchange::unmovable());
        }
        sql.push(sql![" FROM ", received.relation(), " AS \"#g\"", list]);
        sql.push_word(order_by(
            returned.sorts.iter().zip(&query.order).map(|(at, sort)| (name(at).into(), &*sort.options)),
        ));
        sql.push_word(limit_clause(count.map(|count| count.sql), offset.map(|offset| offset.sql), with_ties));
        Ok(Subplan { sql, site: Site::One, merge: None, is_sorted: !query.order.is_empty() })
    }

    fn returned(&mut self, ordering: &Ordering, query: &Query) -> Result<Returned> {
        let distinct_on = if let Distinct::On(targets) = ordering.distinct { &targets[..] } else { &[] };
        let targets = query.order.iter().map(|sort| &sort.target).chain(distinct_on);
        let mut vars: Vec<Option<Var>> = query.outputs.iter().copied().map(Some).collect();
        let mut names = query.names.clone();
        if names.is_empty() {
            names.extend(
                self.describe(&ordering.print(&[], &[], Sql::default()))?.into_iter().map(|column| column.name),
            );
            vars.resize(names.len(), None);
        }
        let (width, mut hidden) = (vars.len(), ordering.hidden.clone());
        vars.extend(&ordering.hidden_columns);
        let position = |target: &Target| match target {
            Target::Output(at) => *at,
            Target::Hidden(at) => width + at,
            Target::Named(name) => names.iter().position(|output| output == name).unwrap_or_else(|| {
                hidden.push(quote::name(name).into());
                vars.push(None);
                vars.len() - 1
            }),
        };
        let mut sorts: Vec<usize> = targets.map(position).collect();
        let distinct_on = sorts.split_off(query.order.len());
        Ok(Returned { width, names, hidden, vars, sorts, distinct_on })
    }

    /// Computes a count first if shards could disagree on it, or the router needs it and cannot read it.
    fn bound(&mut self, count: &Count, needs_number: bool) -> Result<Bound> {
        let value = self.in_mode(Mode::Collect(Reader::OneShard), |planner| planner.print(&count.expr, &Site::One))?;
        if count.number.is_some() || (count.expr.is_simple() && !needs_number) {
            return Ok(Bound { sql: value, number: count.number });
        }
        let plan = Subplan::new(sql!["SELECT (", value, ")::pg_catalog.int8"], Site::One);
        let received = self.exchange(plan, &[], Reduction::None)?;
        Ok(Bound { sql: sql!["(", received.select(&[]), ")"], number: Some(Number::Input(received.id)) })
    }

    /// Keeps on each shard only the rows that can be on the page that is wanted of them.
    pub(super) fn paged(&mut self, rows: Rows, demand: &Demand) -> Result<Rows> {
        match demand.page {
            Some(page) if rows.site.is_split() => self.page(rows, page, demand),
            _ => Ok(rows),
        }
    }

    /// Puts all rows in the page's order. Postgres passes no later condition down through the `OFFSET`.
    pub(super) fn sorted(&mut self, rows: Rows, page: &Page, demand: &Demand) -> Result<Rows> {
        let mut clauses = self.order_of(page, &rows.site)?;
        clauses.push_word("OFFSET 0");
        let outputs = self.outputs(&rows, &self.needed(&rows, demand))?;
        self.wrap(rows, outputs, clauses)
    }

    fn order_of(&mut self, page: &Page, site: &Site) -> Result<Sql> {
        let sorts = page.order.iter().map(|&(expr, options)| Ok((self.print(expr, site)?, options)));
        Ok(order_by(sorts.collect::<Result<Vec<_>>>()?.into_iter()))
    }

    pub(super) fn page(&mut self, rows: Rows, page: &Page, demand: &Demand) -> Result<Rows> {
        let mut clauses = self.order_of(page, &rows.site)?;
        let mut bound = |count: &Count| {
            Ok::<_, shardwire_base::error::Error>(Bound {
                sql: self.print(&count.expr, &Site::Any)?,
                number: count.number,
            })
        };
        clauses.push_word(pushed_limit(Some(&bound(page.count)?), page.offset.map(bound).transpose()?.as_ref(), false));
        let outputs = self.outputs(&rows, &self.needed(&rows, demand))?;
        self.wrap(rows, outputs, clauses)
    }
}

fn order_by<'o>(sorts: impl Iterator<Item = (Sql, &'o str)>) -> Sql {
    let sort = |(mut value, options): (Sql, &str)| {
        value.push_word(options);
        value
    };
    let list = Sql::list(sorts.map(sort), ", ");
    if list.is_empty() { list } else { sql!["ORDER BY ", list] }
}

fn limit_clause(count: Option<Sql>, offset: Option<Sql>, with_ties: bool) -> Sql {
    let mut clause = offset.map(|offset| sql!["OFFSET ", offset]).unwrap_or_default();
    clause.push_word(match count {
        Some(count) if with_ties => sql!["FETCH FIRST (", count, ") ROWS WITH TIES"],
        Some(count) => sql!["LIMIT ", count],
        None => Sql::default(),
    });
    clause
}

/// The clause that keeps on each shard all the rows that the limit and the offset could reach.
pub fn pushed_limit(count: Option<&Bound>, offset: Option<&Bound>, with_ties: bool) -> Sql {
    let total = count.map(|count| match (count.number, offset) {
        (_, None) => count.sql.clone(),
        (
            Some(Number::Constant(count @ 0..HUGE)),
            Some(&Bound { number: Some(Number::Constant(offset @ 0..HUGE)), .. }),
        ) => (count + offset).to_string().into(),
        (_, Some(offset)) => {
            let (count, offset, huge) =
                (sql!["(", &count.sql, ")::int8"], sql!["(", &offset.sql, ")::int8"], HUGE.to_string());
            sql![
                "CASE WHEN ",
                &count,
                " < 0 THEN 0 WHEN ",
                &count,
                " IS NOT NULL THEN least(",
                &count,
                ", ",
                &huge,
                ")",
                " + least(greatest(",
                offset,
                ", 0), ",
                &huge,
                ") END",
            ]
        }
    });
    limit_clause(total, None, with_ties)
}
