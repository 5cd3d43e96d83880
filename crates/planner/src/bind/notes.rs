//! What binding found at each place in a statement's text, for the planners that rewrite it.

use std::ops::Range;

use foldhash::{HashMap, HashSet};

use super::graph::Var;
use super::spread::Spread;
use shardwire_catalog::Relation;
use shardwire_sql::lexer::OwnedStatement;
use shardwire_sql::parse::{Query, Span, Table};

#[derive(Debug, Default)]
pub struct Notes<'a> {
    /// In the order of the text, once binding is over; so are the other lists.
    pub uses: Vec<Use>,
    /// By the first token of the table's name.
    pub tables: HashMap<usize, TableNote<'a>>,
    pub queries: HashMap<Span, QueryNote>,
    pub ctes: Vec<CteNote>,
    /// The token that names a CTE, and which one it is.
    pub cte_uses: Vec<(usize, usize)>,
    /// The calls of aggregates by their first token, and the level of the query that each belongs to.
    pub aggregates: Vec<(usize, usize)>,
    /// The first token of each call that may give a new value every time, or must run on the home shard.
    pub unrepeatable: Vec<usize>,
    /// The first token of each call that may give several rows, or none.
    pub set_returning: Vec<usize>,
    /// Where a relation's row is used as one value, by its first column and its name.
    pub row_values: HashMap<(Var, String), Vec<Span>>,
    /// The columns that a name surely means, by its first token.
    pub columns: HashMap<usize, Var>,
    /// Which output column an item of `GROUP BY`, `ORDER BY` or `DISTINCT ON` stands for, by its first token.
    pub output_references: HashMap<usize, usize>,
    /// The tables, subqueries and functions of `FROM`, by [`From::position`](shardwire_sql::parse::From::position).
    pub leaves: HashMap<usize, LeafNote>,
    /// The columns of `USING` or `NATURAL`, by the position of the join's right side. Missing if they are not known.
    pub shared_columns: HashMap<usize, Vec<SharedColumn>>,
    /// The pairs of columns that a conjunct makes equal as keys.
    pub equalities: HashMap<Span, Vec<(Var, Var)>>,
    /// The same for the two sides of a column of `USING`.
    pub keyed_using: HashSet<(Var, Var)>,
    /// By the span of a `WHERE`: where its query's rows can be computed, but for the subqueries and calls in it.
    pub joined: HashMap<Span, Spread>,
    /// Where each subquery of an expression can be evaluated.
    pub demands: HashMap<Span, Spread>,
    /// The first token of each call that only the home shard can evaluate.
    pub home_calls: Vec<usize>,
    /// The first token of each query that locks rows.
    pub locking: Vec<usize>,
    /// The uses of system columns, each with the key in `tables` of the table that it belongs to.
    pub system_columns: Vec<(Span, usize)>,
    /// `uses`, in the order of their columns.
    uses_by_column: Vec<Use>,
}

/// A reference to a column or a whole row.
#[derive(Clone, Copy, Debug)]
pub struct Use {
    /// Empty where the text does not name it, as under `NATURAL JOIN`.
    pub span: Span,
    /// `None` for a column that the catalog does not list, such as a function's or `ctid`.
    pub var: Option<Var>,
    /// How deep its query is nested.
    pub level: usize,
    pub kind: UseKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UseKind {
    /// The text is one value of that level.
    Value,
    /// One of the columns that a `*` or a whole row stands for.
    Part,
    /// The name may mean something else.
    Unsure,
}

#[derive(Debug)]
pub struct TableNote<'a> {
    pub relation: &'a Relation,
    /// One for each column of the relation.
    pub vars: Range<Var>,
    pub spread: Spread,
    /// Conditions that could be applied to this table alone.
    pub filters: Vec<Span>,
    /// What an `OR` over several tables implies for this one: for each of its alternatives, the conditions that it
    /// puts on this table. The `OR` itself must still be evaluated.
    pub implied_filters: Vec<Vec<Vec<Span>>>,
    pub level: usize,
    /// Whether it, or any table under it, has row security.
    pub has_row_security: bool,
    /// The sharded tables that it reads, each with its key.
    pub scans: Vec<(&'a Relation, Var)>,
    /// Set for a view that reads a sharded table.
    pub view: Option<Box<BoundView<'a>>>,
}

#[derive(Debug)]
pub struct BoundView<'a> {
    pub text: OwnedStatement,
    pub query: Query,
    pub notes: Notes<'a>,
}

#[derive(Debug)]
pub struct LeafNote {
    pub name: Option<String>,
    pub has_alias: bool,
    pub fields: Fields,
    pub spread: Spread,
}

/// A column of `USING`.
#[derive(Clone, Debug)]
pub struct SharedColumn {
    pub name: String,
    pub left: Var,
    pub right: Var,
    pub merged: Var,
}

impl TableNote<'_> {
    /// The name that the query knows it by.
    pub fn name<'n>(&self, table: &'n Table) -> &'n str {
        table.alias.as_ref().and_then(|alias| alias.name.as_ref()).unwrap_or(&table.name.name)
    }

    /// The name of one of its columns under its alias.
    pub fn column_name<'n>(&'n self, table: &'n Table, var: Var) -> Option<&'n str> {
        let position = var.0.checked_sub(self.vars.start.0)?;
        let renamed = table.alias.as_ref().and_then(|alias| alias.columns.get(position));
        renamed.or_else(|| Some(&self.relation.columns.get(position)?.name)).map(String::as_str)
    }
}

#[derive(Clone, Debug)]
pub struct Field {
    /// `None` if it is not known.
    pub name: Option<String>,
    pub var: Var,
}

/// A row of columns. If it is open, there may be more, and positions are not known.
#[derive(Clone, Debug, Default)]
pub struct Fields {
    pub list: Vec<Field>,
    pub is_open: bool,
}

#[derive(Clone, Debug)]
pub struct QueryNote {
    pub level: usize,
    pub fields: Fields,
    /// For each field of a `SELECT`: the item that gives it, and the input column that it copies.
    pub origins: Vec<(usize, Option<Var>)>,
    pub spread: Spread,
    /// That of `FROM` and `WHERE` alone.
    pub rows: Spread,
    pub split_through: Stage,
    /// Whether it refers to an enclosing query.
    pub is_correlated: bool,
    pub is_grouped: bool,
    pub buckets: Buckets,
}

/// The plain columns by which a `SELECT` brings rows together. A shard can take such a step by itself if they hold a
/// key.
#[derive(Clone, Debug, Default)]
pub struct Buckets {
    /// Those that every grouping set holds.
    pub grouped_by: Vec<Var>,
    /// One list for each window call.
    pub partitions: Vec<Vec<Var>>,
    pub distinct_by: Option<Vec<Var>>,
}

/// The steps of a query, in the order that they run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Nothing,
    /// `FROM` and `WHERE`.
    Rows,
    /// The subqueries in the clauses after those.
    Subqueries,
    /// Groups, windows and the select list.
    Items,
    Distinct,
    Limit,
}

#[derive(Debug)]
pub struct CteNote {
    pub span: Span,
    /// Its own definition, or the whole list if that is recursive.
    pub definition: Span,
    pub is_recursive: bool,
    /// Whether evaluating it twice gives the same rows and does nothing more.
    pub is_repeatable: bool,
}

impl Notes<'_> {
    pub(super) fn sort(&mut self) {
        self.uses.sort_by_key(|found| found.span.start);
        self.uses_by_column = self.uses.clone();
        self.uses_by_column.sort_by_key(|found| found.var);
        self.cte_uses.sort_unstable();
        self.aggregates.sort_unstable();
        self.unrepeatable.sort_unstable();
        self.set_returning.sort_unstable();
        self.home_calls.sort_unstable();
    }

    pub fn uses_in(&self, span: Span) -> &[Use] {
        within(&self.uses, span, |found| found.span.start)
    }

    /// In the order of the columns.
    pub fn uses_of(&self, vars: &Range<Var>) -> impl Iterator<Item = &Use> {
        let [start, end] = [vars.start, vars.end].map(|var| self.uses_by_column.partition_point(|u| u.var < Some(var)));
        self.uses_by_column[start..end].iter()
    }

    /// The uses of columns that the catalog does not list.
    pub fn unlisted_uses(&self) -> impl Iterator<Item = &Use> {
        self.uses_by_column.iter().take_while(|found| found.var.is_none())
    }

    pub fn cte_uses_in(&self, span: Span) -> &[(usize, usize)] {
        within(&self.cte_uses, span, |found| found.0)
    }

    pub fn aggregates_in(&self, span: Span) -> &[(usize, usize)] {
        within(&self.aggregates, span, |found| found.0)
    }

    pub fn may_return_set(&self, span: Span) -> bool {
        !within(&self.set_returning, span, |&at| at).is_empty()
    }

    pub fn is_repeatable(&self, span: Span) -> bool {
        within(&self.unrepeatable, span, |&at| at).is_empty()
    }
}

/// The items of a sorted list that begin inside the span.
pub fn within<T>(items: &[T], span: Span, position: impl Fn(&T) -> usize) -> &[T] {
    let rest = &items[items.partition_point(|item| position(item) < span.start)..];
    &rest[..rest.partition_point(|item| position(item) < span.end)]
}

impl Fields {
    pub fn named(&self, name: &str) -> Option<Var> {
        self.list.iter().find(|field| field.name.as_deref() == Some(name)).map(|field| field.var)
    }

    pub fn at(&self, position: usize) -> Option<Var> {
        self.list.get(position).filter(|_| !self.is_open).map(|field| field.var)
    }

    pub fn vars(&self) -> impl Iterator<Item = Var> {
        self.list.iter().map(|field| field.var)
    }

    pub fn extend(&mut self, other: Self) {
        self.list.extend(other.list);
        self.is_open |= other.is_open;
    }

    /// Gives the first columns new names, as an alias's list does.
    pub fn rename(&mut self, names: &[String]) {
        if self.is_open && !names.is_empty() {
            self.list.clear();
        }
        for (field, name) in self.list.iter_mut().zip(names) {
            field.name = Some(name.clone());
        }
    }

    pub fn has_unknown_names(&self) -> bool {
        self.is_open || self.list.iter().any(|field| field.name.is_none())
    }
}
