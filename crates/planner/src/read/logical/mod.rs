//! The logical tree: a statement as operators, with its names resolved and nothing decided about shards.
//!
//! Postgres evaluates every expression, so an [`Expr`] is the client's own text with holes for columns and subqueries.
//!
//! A `SELECT` whose names are all known is *resolved*: its tables can be joined in any order and its columns renamed.
//! Any other is *opaque*: its `FROM` stays as written, and only the tables in it can be replaced.

mod build;
mod comparison;
mod expr;
mod grouping;
mod key_filter;
mod modify;
mod relation;
mod select;

use std::collections::BTreeSet;
use std::rc::Rc;

use foldhash::HashMap;

pub use self::build::{Trust, build};
pub use self::comparison::Comparison;
pub use self::expr::{Conjunct, Expr, Piece, Sublink};
use super::plan::Number;
use crate::Footprint;
use crate::bind::{Buckets, Graph, SplitKey, Spread, Var};
use shardwire_catalog::Oid;
use shardwire_sql::parse::SetKind;

pub type Vars = BTreeSet<Var>;

pub struct Tree {
    pub root: Query,
    pub shared: Shared,
    pub graph: Graph,
    pub reads_clock: bool,
    pub is_repeatable: bool,
}

/// What the operators refer to by number.
#[derive(Default)]
pub struct Shared {
    pub ctes: Vec<Option<Cte>>,
    /// The columns that are computed from others: a column of `USING`, a grouped expression, an aggregate's operand.
    pub definitions: HashMap<Var, Expr>,
    /// A column of `USING`, and the side whose key it always equals.
    pub equivalents: HashMap<Var, Var>,
    /// The `COLLATE` clause of a grouped expression or an aggregate, which overrides others as a column's would not.
    pub explicit_collations: HashMap<Var, String>,
    /// How the client wrote the columns of opaque queries.
    pub spellings: HashMap<Var, String>,
}

pub struct Query {
    pub body: Body,
    /// The CTEs that it defines, as positions in [`Shared::ctes`].
    pub ctes: Vec<usize>,
    pub order: Vec<Sort>,
    pub limit: Limit,
    /// Empty if their positions are not known.
    pub outputs: Vec<Var>,
    /// Empty unless all are known.
    pub names: Vec<String>,
    /// The outputs that are untyped literals, which take their types from the query around it.
    pub literals: Vec<(usize, String)>,
    /// The columns of enclosing queries that it uses.
    pub outer: Vars,
    /// It cannot run by itself: it uses an enclosing query's row, or a recursive CTE's last step.
    pub is_correlated: bool,
    /// It is correlated, and calls what only the home shard can evaluate.
    pub needs_home: bool,
    pub is_repeatable: bool,
    pub locks_rows: bool,
}

pub enum Body {
    /// The whole query, which shards can run as it stands.
    Local {
        text: Expr,
        spread: Spread,
        footprint: Footprint,
        has_tables: bool,
    },
    Select(Box<Select>),
    Values(Expr),
    /// `operators` has the text before, between and after the arms, such as `UNION ALL` and parentheses.
    Sets {
        arms: Vec<Query>,
        operators: Vec<String>,
        kind: SetKind,
    },
    Modify(Box<Modify>),
}

pub struct Cte {
    /// Unique in the statement, so that the CTE can be defined in any part of the plan.
    pub name: String,
    /// What stands between the name and the query, and after the query.
    pub head: String,
    pub tail: String,
    pub query: Query,
    pub is_recursive: bool,
    /// It is `NOT MATERIALIZED`.
    pub is_inlined: bool,
    /// It or a CTE beside it is correlated, so it must be defined where the client defined it.
    pub stays_in_place: bool,
    pub references: usize,
}

/// The operators of one `SELECT`, in the order that they run.
pub struct Select {
    pub id: usize,
    pub input: Input,
    pub grouping: Grouping,
    /// `HAVING`, as conditions on the rows of [`Grouping::Aggregate`].
    pub having: Vec<Conjunct>,
    /// The `WINDOW` clause.
    pub windows: Expr,
    pub items: Vec<Item>,
    pub distinct: Distinct,
    /// What `ORDER BY` and `DISTINCT ON` use besides the items.
    pub hidden: Vec<Expr>,
    pub buckets: Buckets,
    pub returns_set: bool,
    pub is_opaque: bool,
    pub locks: Option<Locks>,
}

/// `FROM` and `WHERE`.
pub struct Input {
    pub relation: Relation,
    /// Whether shards can compute these rows as they stand, and which shards.
    pub spread: Spread,
    /// The same, without the subqueries and calls of `WHERE`.
    pub joined: Spread,
    pub footprint: Footprint,
    /// The columns of enclosing queries that it uses.
    pub outer: Vars,
    /// It reads a CTE that [`Cte::stays_in_place`], or a recursive one from inside.
    pub reads_bound_cte: bool,
    /// What holds for each of its rows. Each comparison is also listed with its sides swapped.
    pub comparisons: Vec<Comparison>,
    /// It has only inner joins, without aliases, so that each leaf can read the columns of those before it.
    pub is_flat: bool,
    pub is_repeatable: bool,
}

#[derive(Clone, Copy)]
pub struct Locks {
    pub skips_locked: bool,
}

pub enum Grouping {
    None,
    Aggregate(Aggregation),
    /// `GROUP BY` and `HAVING` as the client wrote them, with the aggregates left in the other clauses.
    AsWritten {
        group_by: Expr,
        having: Expr,
        dependent: Vec<Dependent>,
    },
}

/// Gives one row for each group, with a column for each of `groups`, `dependent` and `aggregates`.
pub struct Aggregation {
    pub groups: Vec<Var>,
    /// The `GROUP BY` clause, in which each of `groups` is its position.
    pub clause: String,
    pub has_sets: bool,
    pub dependent: Vec<Dependent>,
    pub aggregates: Vec<Aggregate>,
}

/// A column that is legal only because its table's primary key is grouped. Moved rows have no primary key.
pub struct Dependent {
    pub var: Var,
    pub column: Expr,
    /// Its type, if that has no equality and so is grouped as text.
    pub cast: Option<String>,
}

pub struct Aggregate {
    pub var: Var,
    pub call: Expr,
    pub kind: AggregateKind,
}

pub enum AggregateKind {
    /// A built-in aggregate of at most one value, which shards may be able to compute in parts.
    Plain(PlainAggregate),
    /// Only which values occur matters, so shards can group by them. `call` reads them as these columns.
    Distinct {
        operands: Vec<Var>,
        is_count: bool,
    },
    /// `GROUPING(..)`, which reads only the groups.
    Grouping,
    Other,
}

pub struct PlainAggregate {
    pub name: String,
    pub argument: Option<Expr>,
    pub filter: Option<Expr>,
    /// The argument types of the user's own functions of this name.
    pub overloads: Vec<Vec<Oid>>,
    /// It cannot fail, and ignores a row of NULLs, so it may be given rows that a join then drops or pads.
    pub is_safe_early: bool,
}

pub struct Item {
    pub expr: Expr,
    pub name: Option<String>,
}

pub enum Distinct {
    No,
    Rows,
    On(Vec<Target>),
}

pub struct Sort {
    pub target: Target,
    /// Such as `DESC NULLS LAST`.
    pub options: String,
    /// `None` with `USING`.
    pub descending: Option<bool>,
    pub nulls_first: Option<bool>,
}

/// What an item of `ORDER BY` or `DISTINCT ON` stands for.
#[derive(Clone, PartialEq, Eq)]
pub enum Target {
    Output(usize),
    /// A bare name, in a query whose outputs only Postgres knows.
    Named(String),
    /// A position in [`Select::hidden`].
    Hidden(usize),
}

#[derive(Clone, Default)]
pub struct Limit {
    pub count: Option<Count>,
    pub offset: Option<Count>,
    pub with_ties: bool,
}

#[derive(Clone)]
pub struct Count {
    pub expr: Expr,
    /// Set if the router can read its value.
    pub number: Option<Number>,
}

pub struct Relation {
    pub kind: RelationKind,
    /// Those of its columns that are used.
    pub columns: Vars,
    /// The columns from outside it that it uses.
    pub lateral: Vars,
}

pub enum RelationKind {
    Leaf(Rc<Leaf>),
    /// Inner joins, in no particular order.
    Inner {
        items: Vec<Relation>,
        conjuncts: Vec<Conjunct>,
    },
    /// A right join is a left join with its sides swapped.
    Outer {
        left: Box<Relation>,
        right: Box<Relation>,
        is_full: bool,
        on: Vec<Conjunct>,
    },
    /// The `FROM` list of an opaque query.
    AsWritten(Expr),
}

/// A table, subquery or function in `FROM`.
pub struct Leaf {
    pub source: Source,
    /// Quoted.
    pub name: String,
    /// The clause that gives it that name, if it needs one.
    pub alias: String,
    /// The columns that are used, each with its quoted name.
    pub columns: Vec<(Var, String)>,
    /// All its columns, if their positions are known.
    pub positions: Vec<Var>,
    /// The column that stands for a table's whole row, and the row's type.
    pub row: Option<(Var, String)>,
    /// Conditions that its rows must meet to matter. They are also evaluated where the client wrote them.
    pub filters: Vec<Expr>,
    pub spread: Spread,
    /// The locking clauses that apply to it.
    pub locks: Vec<String>,
    /// A system column that an opaque query may read from it.
    pub system_column: Option<String>,
}

pub enum Source {
    Table {
        name: String,
        label: String,
        sample: Expr,
        footprint: Footprint,
        /// It is not a view, and has neither partitions nor children.
        has_unique_ctids: bool,
    },
    Subquery(Query),
    /// A view that shards cannot compute alone.
    View(View),
    Cte(usize),
    /// With its alias.
    Function(Expr),
}

pub struct View {
    pub schema: String,
    pub name: String,
    pub query: Query,
    pub is_security_invoker: bool,
    pub is_security_barrier: bool,
    pub has_row_security: bool,
    /// A query that reads no row, and takes the rights that the client's use of the view does.
    pub check: String,
}

/// An `INSERT`, `UPDATE`, `DELETE` or `MERGE`, which runs where its target's rows are.
pub struct Modify {
    pub text: Expr,
    /// The keys of a sharded target, and of the tables that are joined to it on those.
    pub keys: Vec<SplitKey>,
    pub footprint: Footprint,
    /// The target's key, if the statement changes only rows that it finds.
    pub searched_key: Option<SplitKey>,
}

impl Query {
    /// Whether it only joins, filters and selects, so that Postgres can make it a part of the query around it.
    pub fn is_plain(&self) -> bool {
        let Body::Select(select) = &self.body else { return false };
        matches!((&select.grouping, &select.distinct), (Grouping::None, Distinct::No))
            && select.buckets.partitions.is_empty()
            && self.ctes.is_empty()
    }
}

impl Limit {
    pub fn is_set(&self) -> bool {
        self.count.is_some() || self.offset.is_some()
    }
}

impl Select {
    /// The expressions that are evaluated after [`Select::having`].
    pub fn clauses(&self) -> impl Iterator<Item = &Expr> {
        let mut as_written = Vec::new();
        if let Grouping::AsWritten { group_by, having, dependent } = &self.grouping {
            as_written.extend([group_by, having].into_iter().chain(dependent.iter().map(|found| &found.column)));
        }
        self.items.iter().map(|item| &item.expr).chain(&self.hidden).chain([&self.windows]).chain(as_written)
    }
}

impl Relation {
    /// Calls `visit` for it and for every relation inside it, short of subqueries.
    pub fn each<'r>(&'r self, visit: &mut dyn FnMut(&'r Self)) {
        visit(self);
        match &self.kind {
            RelationKind::Inner { items, .. } => items.iter().for_each(|item| item.each(visit)),
            RelationKind::Outer { left, right, .. } => [left, right].into_iter().for_each(|side| side.each(visit)),
            RelationKind::Leaf(_) | RelationKind::AsWritten(_) => {}
        }
    }

    pub fn leaves(&self) -> Vec<&Leaf> {
        let mut leaves = Vec::new();
        self.each(&mut |relation| match &relation.kind {
            RelationKind::Leaf(leaf) => leaves.push(&**leaf),
            RelationKind::AsWritten(text) => leaves.extend(text.leaves()),
            _ => {}
        });
        leaves
    }

    pub fn conjuncts(&self) -> Vec<&Conjunct> {
        let mut found = Vec::new();
        self.each(&mut |relation| {
            if let RelationKind::Inner { conjuncts, .. } | RelationKind::Outer { on: conjuncts, .. } = &relation.kind {
                found.extend(conjuncts);
            }
        });
        found
    }
}

impl Leaf {
    /// The columns from outside it that it uses.
    pub fn lateral(&self) -> Vars {
        match &self.source {
            Source::Table { sample: expr, .. } | Source::Function(expr) => expr.columns.clone(),
            Source::Subquery(query) => query.outer.clone(),
            Source::View(_) | Source::Cte(_) => Vars::new(),
        }
    }
}
