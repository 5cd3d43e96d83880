//! The syntax tree that the planner reads. It is never printed: every node knows its tokens, and SQL for a shard is
//! spliced from the client's own text.

use std::num::NonZeroU32;
use std::ops::Range;

/// A run of tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Span {
    pub start: usize,
    pub end: usize,
}

impl Span {
    pub fn new(start: usize, end: usize) -> Self {
        Self { start, end }
    }

    pub fn range(self) -> Range<usize> {
        self.start..self.end
    }

    pub fn contains(self, other: Self) -> bool {
        self.start <= other.start && other.end <= self.end
    }
}

/// A query or a data change. The clauses of `(SELECT .. LIMIT 1) ORDER BY x` are one query's, as they are in Postgres.
#[derive(Debug)]
pub struct Query {
    pub span: Span,
    pub with: Option<With>,
    pub body: Body,
    pub body_span: Span,
    pub order: Vec<Sort>,
    pub limit: Limit,
    pub locks: Vec<Lock>,
}

#[derive(Debug)]
pub struct With {
    pub span: Span,
    pub recursive: bool,
    pub ctes: Vec<Cte>,
}

#[derive(Debug)]
pub struct Cte {
    pub span: Span,
    pub name: String,
    pub columns: Vec<String>,
    pub query: Query,
    /// Whether `SEARCH` or `CYCLE` adds columns.
    pub tracks_path: bool,
}

#[derive(Debug)]
pub enum Body {
    Select(Box<Select>),
    Values(Vec<Vec<Expr>>),
    /// Any mix of `UNION`, `INTERSECT` and `EXCEPT`.
    Sets {
        arms: Vec<Query>,
        kind: SetKind,
    },
    Change(Box<Change>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SetKind {
    /// Every operator is `UNION ALL`.
    Appended,
    /// No operator has `ALL`.
    Distinct,
    Other,
}

#[derive(Debug, Default)]
pub struct Select {
    pub distinct: Distinct,
    pub items: Vec<Item>,
    /// The position after the last item.
    pub items_end: usize,
    pub from: Vec<From>,
    pub filter: Option<Expr>,
    /// From the first table through the filter.
    pub rows_span: Span,
    pub group: Option<Group>,
    pub having: Option<Expr>,
    pub windows: Vec<(String, Window)>,
}

#[derive(Debug, Default)]
pub enum Distinct {
    #[default]
    No,
    Rows,
    On(Vec<Expr>),
}

#[derive(Debug)]
pub struct Item {
    pub expr: Expr,
    pub alias: Option<String>,
}

#[derive(Debug, Default)]
pub struct Group {
    /// Expressions that every grouping set holds.
    pub always: Vec<Expr>,
    /// Those under `ROLLUP`, `CUBE` or `GROUPING SETS`.
    pub in_sets: Vec<Expr>,
    /// The first token of each plain column that every grouping set holds, even if it is among `in_sets`.
    pub common_columns: Vec<usize>,
    pub end: usize,
}

#[derive(Debug, Default)]
pub struct Window {
    pub base: Option<String>,
    pub partition: Vec<Expr>,
    /// Its sort expressions and frame offsets.
    pub others: Vec<Expr>,
}

#[derive(Debug)]
pub struct Sort {
    pub expr: Expr,
    /// The tokens after the expression, such as `DESC NULLS LAST`.
    pub options: Span,
    /// `None` with `USING`.
    pub descending: Option<bool>,
    pub nulls_first: Option<bool>,
}

#[derive(Debug, Default)]
pub struct Limit {
    pub count: Option<Count>,
    pub offset: Option<Expr>,
    pub with_ties: bool,
}

#[derive(Debug)]
pub enum Count {
    /// `FETCH FIRST ROW ONLY`.
    One,
    Of(Expr),
}

#[derive(Debug)]
pub struct Lock {
    pub span: Span,
    /// Empty for every table.
    pub tables: Vec<String>,
    pub skips_locked: bool,
}

#[derive(Debug)]
pub enum From {
    Table(Table),
    Subquery { query: Box<Query>, lateral: bool, alias: Option<Alias> },
    Functions { calls: Vec<Expr>, alias: Option<Alias>, span: Span },
    Join(Box<Join>),
}

#[derive(Debug)]
pub struct Table {
    /// The name with its `ONLY` or `*`.
    pub name_span: Span,
    pub name: Name,
    pub alias: Option<Alias>,
    /// The arguments of `TABLESAMPLE`.
    pub sample: Vec<Expr>,
    pub span: Span,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name {
    pub schema: Option<String>,
    pub name: String,
}

#[derive(Debug)]
pub struct Alias {
    pub span: Span,
    pub name: Option<String>,
    pub columns: Vec<String>,
}

#[derive(Debug)]
pub struct Join {
    pub kind: JoinKind,
    pub left: From,
    pub right: From,
    pub condition: Condition,
    pub alias: Option<Alias>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JoinKind {
    Inner,
    Left,
    Right,
    Full,
}

#[derive(Debug)]
pub enum Condition {
    None,
    On(Expr),
    Using { columns: Vec<String>, alias: Option<String> },
    Natural,
}

#[derive(Debug)]
pub struct Change {
    pub target: Table,
    pub action: Action,
    pub returning: Vec<Item>,
    pub clauses: Clauses,
}

/// The parts of a data change that hold no expression, and where the others stand.
#[derive(Debug, Default)]
pub struct Clauses {
    /// The query of an `INSERT`, or its `DEFAULT VALUES`.
    pub source: Span,
    /// The inserted columns of which only an element or a field is given.
    pub partial_columns: Vec<String>,
    /// `OVERRIDING USER VALUE`.
    pub ignores_given_identity: bool,
    /// `ON CONFLICT`, with either action.
    pub has_conflict_clause: bool,
    /// The cursor of `WHERE CURRENT OF`, whose three tokens end at `returning`.
    pub cursor: Option<String>,
    /// The position of `RETURNING`, or the end.
    pub returning: usize,
}

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "a statement has one, already boxed")]
pub enum Action {
    Insert { columns: Vec<String>, source: Option<Query>, upsert: Option<Upsert> },
    Update { set: Vec<Assignment>, from: Vec<From>, filter: Option<Expr> },
    Delete { using: Vec<From>, filter: Option<Expr> },
    Merge { source: From, on: Expr, arms: Vec<MergeArm> },
}

#[derive(Debug)]
pub struct Upsert {
    pub set: Vec<Assignment>,
    pub filter: Option<Expr>,
}

/// An item of `SET`. It has several columns only if one value gives them all, as in `(a, b) = (SELECT ..)`.
#[derive(Debug)]
pub struct Assignment {
    pub columns: Vec<String>,
    pub value: Expr,
}

#[derive(Debug)]
pub struct MergeArm {
    pub is_matched: bool,
    /// `WHEN NOT MATCHED BY SOURCE`.
    pub by_source: bool,
    pub condition: Option<Expr>,
    pub action: MergeAction,
}

#[derive(Debug)]
pub enum MergeAction {
    Insert { columns: Vec<String>, values: Vec<Expr> },
    Update(Vec<Assignment>),
    Delete,
    Nothing,
}

/// An expression; its span includes the parentheses around it.
#[derive(Debug)]
pub struct Expr {
    pub span: Span,
    pub kind: ExprKind,
    pub args: Vec<Expr>,
    pub(super) height: usize,
}

#[derive(Debug)]
pub enum ExprKind {
    /// A column or a whole row, and the tokens of its name.
    Column(Vec<String>, Span),
    /// `*`, after any qualifiers.
    Star(Vec<String>, Span),
    /// A literal or a parameter, and its token.
    Value(usize),
    Null,
    Boolean,
    Default,
    And,
    Or,
    /// A prefix or infix operator.
    Operator(String),
    /// `ANY (..)`, as the right side of an operator.
    Any,
    /// `a IN (b, c)`. The first argument is the tested value, and the others are the list.
    In,
    Row,
    Array,
    Cast(TypeName),
    Collate(Name),
    /// `(..).name`, or `(..).*` without one.
    Field(Option<String>),
    Subscript,
    /// The last argument is the `ELSE` if there is one.
    Case {
        has_else: bool,
    },
    Call(Box<Call>),
    /// With `Sublink::In`, the expression's one argument is the tested value.
    Subquery(Sublink, Box<Query>),
    /// Syntax in which a name may be a label as well as a column, such as `XMLELEMENT`.
    Loose(String),
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sublink {
    Scalar,
    Exists,
    Array,
    In,
    /// The right side of `op ANY` or `op ALL`.
    Quantified,
}

#[derive(Debug)]
pub struct TypeName {
    /// As the catalog spells it: `int4` for `integer`.
    pub name: Name,
    pub has_modifier: bool,
    /// The token position of a modifier that is one number, as in `varchar(10)`. It has 32 bits because the size of
    /// `TypeName` sets the size of every expression node.
    pub length: Option<NonZeroU32>,
    pub is_array: bool,
}

/// A function call, or a keyword such as `CURRENT_DATE`. The expression's `args` are the arguments.
#[derive(Debug)]
pub struct Call {
    pub name: Name,
    /// Without parentheses around the call.
    pub span: Span,
    pub distinct: bool,
    /// `ORDER BY` among the arguments, or `WITHIN GROUP`.
    pub order: Vec<Expr>,
    pub filter: Option<Expr>,
    pub over: Option<Window>,
}

impl From {
    /// A token that belongs to this item's first table, subquery or function, and to no other.
    pub fn position(&self) -> usize {
        match self {
            Self::Table(table) => table.name_span.start,
            Self::Subquery { query, .. } => query.span.start,
            Self::Functions { span, .. } => span.start,
            Self::Join(join) => join.left.position(),
        }
    }
}

impl Expr {
    /// The expressions directly inside this one, without entering subqueries.
    pub fn children(&self) -> impl Iterator<Item = &Expr> {
        let call = match &self.kind {
            ExprKind::Call(call) => Some(call),
            _ => None,
        };
        let clauses = call
            .into_iter()
            .flat_map(|call| call.order.iter().chain(&call.filter).chain(call.over.iter().flat_map(Window::exprs)));
        self.args.iter().chain(clauses)
    }

    pub fn conjuncts(&self) -> &[Expr] {
        match self.kind {
            ExprKind::And => &self.args,
            _ => std::slice::from_ref(self),
        }
    }

    /// Whether the test holds for this expression or one inside it, without entering subqueries.
    pub fn any(&self, test: &dyn Fn(&Expr) -> bool) -> bool {
        test(self) || self.children().any(|child| child.any(test))
    }
}

impl Window {
    pub fn exprs(&self) -> impl Iterator<Item = &Expr> {
        self.partition.iter().chain(&self.others)
    }
}

impl Group {
    pub fn exprs(&self) -> impl Iterator<Item = &Expr> {
        self.always.iter().chain(&self.in_sets)
    }
}

impl Distinct {
    pub fn exprs(&self) -> &[Expr] {
        match self {
            Self::On(exprs) => exprs,
            _ => &[],
        }
    }
}

impl Limit {
    pub fn is_set(&self) -> bool {
        self.count.is_some() || self.offset.is_some()
    }

    pub fn exprs(&self) -> impl Iterator<Item = &Expr> {
        let count = match &self.count {
            Some(Count::Of(count)) => Some(count),
            _ => None,
        };
        count.into_iter().chain(&self.offset)
    }
}

impl Name {
    /// Whether it may mean the built-in object of this name.
    pub fn is_built_in(&self, name: &str) -> bool {
        self.name == name && self.schema.as_deref().is_none_or(|schema| schema == "pg_catalog")
    }
}
