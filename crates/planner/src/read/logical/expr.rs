//! Expressions: the client's text, with a hole for each column, subquery and table in it.

use std::cmp::Reverse;
use std::rc::Rc;

use super::build::Builder;
use super::{Leaf, Query, Vars};
use crate::bind::{Spread, Use, UseKind, Var, within};
use shardwire_base::error::Result;
use shardwire_sql::lexer::Kind;
use shardwire_sql::parse::{self as ast, ExprKind, Span};

const COMPARISONS: [&str; 7] = ["=", "<>", "!=", "<", "<=", ">", ">="];

#[derive(Clone, Default)]
pub struct Expr {
    pub pieces: Vec<Piece>,
    /// The columns that it uses, also inside its subqueries.
    pub columns: Vars,
    /// The column that it is, if it is no more than that.
    pub column: Option<Var>,
    /// It may give another value each time.
    pub is_volatile: bool,
    pub needs_home: bool,
    /// Its text may use columns of its own query that are not in `columns`, so those rows cannot be moved first.
    pub has_unknown_names: bool,
}

#[derive(Clone)]
pub enum Piece {
    Text(String),
    /// With the client's spelling, which holds until the column is renamed.
    Column(Var, String),
    Sublink(Rc<Sublink>),
    Leaf {
        leaf: Rc<Leaf>,
        is_colocated: bool,
    },
    Cte(usize),
}

/// A subquery in an expression.
pub struct Sublink {
    pub query: Query,
    pub kind: ast::Sublink,
    /// Where it can be evaluated as it stands.
    pub spread: Spread,
    /// It is under `CASE`, `COALESCE` or `OR`, so Postgres skips it for some rows.
    pub is_conditional: bool,
    /// It is an `EXISTS` that Postgres can run as a join, if its query is [plain](Query::is_plain).
    pub is_semi_join: bool,
}

/// One of the conditions that `AND` joins.
#[derive(Clone)]
pub struct Conjunct {
    pub expr: Expr,
    /// The columns that it makes equal as keys.
    pub equalities: Vec<(Var, Var)>,
    pub is_equality: bool,
    /// It only compares columns and constants, so it cannot fail on any row.
    pub is_comparison: bool,
}

pub(super) type Holes = Vec<(Span, Piece)>;

impl Expr {
    pub fn text(text: impl Into<String>) -> Self {
        Self { pieces: vec![Piece::Text(text.into())], ..Self::default() }
    }

    /// The columns with these texts before, between and after them.
    pub fn around(texts: &[&str], columns: &[Var]) -> Self {
        let mut pieces = Vec::new();
        for (at, text) in texts.iter().enumerate() {
            pieces.push(Piece::Text((*text).into()));
            pieces.extend(columns.get(at).map(|&var| Piece::Column(var, String::new())));
        }
        Self { pieces, columns: columns.iter().copied().collect(), ..Self::default() }
    }

    pub fn of_column(var: Var, spelling: String) -> Self {
        Self { pieces: vec![Piece::Column(var, spelling)], columns: [var].into(), column: Some(var), ..Self::default() }
    }

    pub fn sublinks(&self) -> impl Iterator<Item = &Sublink> {
        self.pieces.iter().filter_map(|piece| if let Piece::Sublink(sublink) = piece { Some(&**sublink) } else { None })
    }

    pub fn leaves(&self) -> impl Iterator<Item = &Leaf> {
        self.pieces.iter().filter_map(|piece| if let Piece::Leaf { leaf, .. } = piece { Some(&**leaf) } else { None })
    }

    /// Whether any shard can evaluate it, any number of times, from its columns alone.
    pub fn is_simple(&self) -> bool {
        !self.is_volatile && !self.needs_home && !self.has_unknown_names && self.sublinks().next().is_none()
    }
}

impl Conjunct {
    pub fn comparison(expr: Expr) -> Self {
        Self { expr, equalities: Vec::new(), is_equality: false, is_comparison: true }
    }

    /// The same comparison of other columns. `None` if `rename` has none for one of them.
    pub fn renamed(&self, rename: impl Fn(Var) -> Option<Var>) -> Option<Self> {
        let piece = |piece: &Piece| match piece {
            Piece::Column(var, _) => Some(Piece::Column(rename(*var)?, String::new())),
            Piece::Text(_) => Some(piece.clone()),
            _ => None,
        };
        let pieces = self.expr.pieces.iter().map(piece).collect::<Option<_>>()?;
        let columns = self.expr.columns.iter().map(|&var| rename(var)).collect::<Option<_>>()?;
        Some(Self::comparison(Expr { pieces, columns, ..Expr::default() }))
    }
}

impl Builder<'_, '_> {
    pub(super) fn expr(&mut self, expr: &ast::Expr) -> Result<Expr> {
        let mut holes = Holes::new();
        self.holes(expr, false, &mut holes)?;
        let column = self.extracted.get(&expr.span).copied().or_else(|| self.plain_column(expr));
        Ok(Expr { column, ..self.template(expr.span, holes) })
    }

    /// A run of text that holds these expressions.
    pub(super) fn clause<'e>(&mut self, span: Span, exprs: impl IntoIterator<Item = &'e ast::Expr>) -> Result<Expr> {
        let mut holes = Holes::new();
        exprs.into_iter().try_for_each(|expr| self.holes(expr, false, &mut holes))?;
        Ok(self.template(span, holes))
    }

    pub(super) fn conjuncts(&mut self, condition: Option<&ast::Expr>) -> Result<Vec<Conjunct>> {
        self.note_semi_joins(condition);
        let conjunct = |expr: &ast::Expr| {
            let pairs = self.notes.equalities.get(&expr.span).into_iter().flatten();
            Ok(Conjunct {
                equalities: pairs.map(|&(a, b)| (self.equivalent(a), self.equivalent(b))).collect(),
                is_equality: matches!(&expr.kind, ExprKind::Operator(operator) if operator == "="),
                is_comparison: is_comparison(expr),
                expr: self.expr(expr)?,
            })
        };
        condition.into_iter().flat_map(ast::Expr::conjuncts).map(conjunct).collect()
    }

    pub(super) fn equivalent(&self, var: Var) -> Var {
        self.shared.equivalents.get(&var).copied().unwrap_or(var)
    }

    pub(super) fn plain_column(&self, expr: &ast::Expr) -> Option<Var> {
        let ExprKind::Column(_, name) = &expr.kind else { return None };
        self.notes.uses_in(*name).iter().find_map(|used| self.column_of(used))
    }

    /// The one column or whole row that a use surely means.
    pub(super) fn column_of(&self, used: &Use) -> Option<Var> {
        self.row_values.get(&used.span).copied().or(used.var.filter(|_| used.kind == UseKind::Value))
    }

    pub(super) fn holes(&mut self, expr: &ast::Expr, is_conditional: bool, holes: &mut Holes) -> Result<()> {
        if let Some(&var) = self.extracted.get(&expr.span) {
            // The parentheses stay, since a field may follow them, or `ANY` stand before them.
            let (start, end) = (expr.span.start, expr.span.end);
            let keeps = usize::from(self.statement.is_symbol(start, "(") && self.statement.is_symbol(end - 1, ")"));
            holes.push((Span::new(start + keeps, end - keeps), Piece::Column(var, String::new())));
            return Ok(());
        }
        let is_lazy = match &expr.kind {
            ExprKind::Column(_, name) | ExprKind::Star(_, name) => {
                holes.extend(self.notes.uses_in(*name).iter().find_map(|used| self.column_hole(used)));
                false
            }
            ExprKind::Subquery(kind, query) => {
                // An aggregate's argument is met twice: in its call, and by itself for the partial aggregates.
                if !self.sublinks.contains_key(&query.span) {
                    let spread = self.trusted(self.notes.demands.get(&query.span));
                    let sublink = Sublink {
                        query: self.sublink_query(query, *kind)?,
                        kind: *kind,
                        spread,
                        is_conditional,
                        is_semi_join: self.semi_joins.contains(&query.span),
                    };
                    self.sublinks.insert(query.span, Rc::new(sublink));
                }
                holes.push((query.span, Piece::Sublink(Rc::clone(&self.sublinks[&query.span]))));
                false
            }
            ExprKind::Call(call) => call.name.name == "coalesce" || call.filter.is_some(),
            kind => matches!(kind, ExprKind::Case { .. } | ExprKind::Or),
        };
        expr.children().try_for_each(|child| self.holes(child, is_conditional || is_lazy, holes))
    }

    pub(super) fn column_hole(&mut self, used: &Use) -> Option<(Span, Piece)> {
        const TABLE_AND_COLUMN: usize = 3;
        let (var, span) = (self.column_of(used)?, used.span);
        // A schema no longer names a table that is replaced by a subquery.
        let short = Span::new(span.start.max(span.end.saturating_sub(TABLE_AND_COLUMN)), span.end);
        let is_unique = self.statement.name(short.start).is_some_and(|name| self.has_unique_name(&name));
        let spelling = self.slice(if is_unique { short } else { span });
        self.shared.spellings.entry(var).or_insert_with(|| spelling.to_owned());
        Some((span, Piece::Column(var, spelling.to_owned())))
    }

    /// A hole inside another is dropped.
    pub(super) fn template(&self, span: Span, mut holes: Holes) -> Expr {
        holes.extend(
            within(&self.clock, span, |reading| reading.0.start)
                .iter()
                .map(|(span, sql)| (*span, Piece::Text(sql.clone()))),
        );
        holes.sort_by_key(|(span, _)| (span.start, Reverse(span.end)));
        let (mut expr, mut copied) = (Expr::default(), span.start);
        for (hole, piece) in holes {
            if hole.start < copied {
                continue;
            }
            self.copy(Span::new(copied, hole.start), &mut expr);
            match &piece {
                Piece::Column(var, _) => expr.columns.extend([*var]),
                Piece::Sublink(sublink) => {
                    expr.columns.extend(&sublink.query.outer);
                    expr.needs_home |= sublink.query.needs_home;
                    expr.has_unknown_names |= self.has_unknown_names(hole);
                }
                Piece::Leaf { leaf, .. } => expr.columns.extend(leaf.lateral()),
                Piece::Text(_) | Piece::Cte(_) => {}
            }
            expr.pieces.push(piece);
            copied = hole.end;
        }
        self.copy(Span::new(copied, span.end), &mut expr);
        expr.is_volatile = !self.notes.is_repeatable(span);
        expr
    }

    fn copy(&self, span: Span, expr: &mut Expr) {
        if span.start < span.end {
            expr.pieces.push(Piece::Text(self.slice(span).into()));
            expr.needs_home |= self.calls_home(span);
            expr.has_unknown_names |= self.has_unknown_names(span);
        }
    }

    pub(super) fn calls_home(&self, span: Span) -> bool {
        !within(&self.notes.home_calls, span, |&at| at).is_empty()
    }

    fn has_unknown_names(&self, span: Span) -> bool {
        self.notes.uses_in(span).iter().any(|used| used.level <= self.level() && self.column_of(used).is_none())
    }

    /// The same for two expressions that differ only in letter case, qualifiers and outer parentheses.
    pub(super) fn identity(&self, expr: &ast::Expr) -> String {
        let (statement, mut span) = (self.statement, expr.span);
        let inner =
            expr.children().map(|child| child.span).reduce(|a, b| Span::new(a.start.min(b.start), a.end.max(b.end)));
        let is_wrapped = |span: Span| statement.is_symbol(span.start, "(") && statement.is_symbol(span.end - 1, ")");
        while is_wrapped(span) && inner.is_none_or(|inner| span.start < inner.start && inner.end < span.end) {
            span = Span::new(span.start + 1, span.end - 1);
        }
        let is_own = |used: &&Use| used.kind == UseKind::Value && used.var.is_some() && used.level <= self.level();
        let mut uses = self.notes.uses_in(span).iter().filter(is_own).peekable();
        let (mut words, mut at) = (Vec::new(), span.start);
        while at < span.end {
            let used = uses.next_if(|used| used.span.start == at);
            words.push(match (used.and_then(|used| used.var), statement.kind(at)) {
                (Some(var), _) => format!("#{}", var.0),
                (_, Some(Kind::Word)) => statement.spelling(at).to_ascii_lowercase(),
                _ => statement.spelling(at).to_owned(),
            });
            at = used.map_or(at + 1, |used| used.span.end);
        }
        words.join(" ")
    }
}

fn is_comparison(expr: &ast::Expr) -> bool {
    let is_plain = match &expr.kind {
        ExprKind::Operator(operator) => COMPARISONS.contains(&operator.as_str()),
        ExprKind::Cast(_) => expr.args.iter().all(|inner| matches!(inner.kind, ExprKind::Value(_))),
        ExprKind::Column(..) | ExprKind::Value(_) | ExprKind::Null | ExprKind::Boolean => true,
        ExprKind::And | ExprKind::Or | ExprKind::In | ExprKind::Any | ExprKind::Array | ExprKind::Other => true,
        _ => false,
    };
    is_plain && expr.args.iter().all(is_comparison)
}
