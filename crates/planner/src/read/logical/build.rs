//! Builds the logical tree from a statement's syntax tree and what binding noted about it.

use std::collections::BTreeSet;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};

use super::expr::Holes;
use super::{Body, Count, Cte, Expr, Limit, Piece, Query, Shared, Sort, Sublink, Target, Tree, Vars};
use crate::bind::{Analysis, Graph, Notes, QueryNote, Spread, Typing, Var, constant_token, within};
use crate::read::plan::Number;
use crate::{Context, Footprint, Purpose, clock};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::KeyType;
use shardwire_sql::lexer::{Kind, Statement};
use shardwire_sql::parse::{self as ast, ExprKind, Span};
use shardwire_sql::quote;

/// Whether the tree records which parts shards can compute as they stand.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trust {
    Colocation,
    /// Only tables are left to the shards, for a statement whose other parts give values that cannot be moved.
    TablesOnly,
}

/// Builds the operators of one text: the statement's own, or a view's definition.
pub(super) struct Builder<'a, 'b> {
    pub context: Context<'a>,
    pub statement: Statement<'b>,
    pub notes: &'b Notes<'a>,
    pub graph: &'b mut Graph,
    pub shared: &'b mut Shared,
    pub trust: Trust,
    pub clock: Vec<(Span, String)>,
    pub reads_clock: bool,
    pub changes_rows: bool,
    /// The column that stands for a table's whole row, by each use of that row.
    pub row_values: HashMap<Span, Var>,
    /// The aggregates and grouped expressions, which the clauses after them read as columns.
    pub extracted: HashMap<Span, Var>,
    pub sublinks: HashMap<Span, Rc<Sublink>>,
    pub semi_joins: HashSet<Span>,
    /// For each query that is being built, from the outermost: whether it is opaque.
    pub opaque: Vec<bool>,
    /// The positions of the tables, in order.
    tables: Vec<usize>,
    name_counts: HashMap<&'b str, usize>,
    /// Where this text's CTEs start in [`Shared::ctes`], and each one's place among them.
    first_cte: usize,
    ctes: HashMap<Span, usize>,
    /// The CTEs that cannot be defined outside the query that is being built.
    bound_ctes: BTreeSet<usize>,
}

pub fn build<'a>(
    statement: &Statement,
    query: &ast::Query,
    analysis: &Analysis<'a>,
    context: &Context<'a>,
    trust: Trust,
) -> Result<Tree> {
    let (mut graph, mut shared) = (analysis.graph.clone(), Shared::default());
    let mut builder = Builder::new(*context, *statement, &analysis.notes, &mut graph, &mut shared, trust);
    builder.changes_rows = matches!(query.body, ast::Body::Change(_));
    let root = builder.query(query, false)?;
    let reads_clock = builder.reads_clock;
    Ok(Tree { root, shared, graph, reads_clock, is_repeatable: analysis.notes.unrepeatable.is_empty() })
}

impl<'a, 'b> Builder<'a, 'b> {
    pub fn new(
        context: Context<'a>,
        statement: Statement<'b>,
        notes: &'b Notes<'a>,
        graph: &'b mut Graph,
        shared: &'b mut Shared,
        trust: Trust,
    ) -> Self {
        let mut tables: Vec<usize> = notes.tables.keys().copied().collect();
        tables.sort_unstable();
        let (mut name_counts, mut row_values) = (HashMap::default(), HashMap::default());
        for name in notes.leaves.values().filter_map(|leaf| leaf.name.as_deref()) {
            *name_counts.entry(name).or_default() += 1;
        }
        for at in &tables {
            let Some(name) = notes.leaves.get(at).and_then(|leaf| leaf.name.clone()) else { continue };
            let Some(uses) = notes.row_values.get(&(notes.tables[at].vars.start, name.clone())) else { continue };
            let row = graph.add(Typing::default());
            shared.spellings.insert(row, format!("COALESCE({}.*)", quote::name(&name)));
            row_values.extend(uses.iter().map(|&span| (span, row)));
        }
        let first_cte = shared.ctes.len();
        shared.ctes.resize_with(first_cte + notes.ctes.len(), || None);
        let clock: Vec<_> = clock::readings(&statement, context.parameter_types.len() + 1).collect();
        Self {
            context,
            statement,
            notes,
            graph,
            shared,
            trust,
            reads_clock: !clock.is_empty(),
            changes_rows: false,
            clock,
            row_values,
            extracted: HashMap::default(),
            sublinks: HashMap::default(),
            semi_joins: HashSet::default(),
            opaque: Vec::new(),
            tables,
            name_counts,
            first_cte,
            ctes: notes.ctes.iter().enumerate().map(|(at, cte)| (cte.span, at)).collect(),
            bound_ctes: BTreeSet::new(),
        }
    }

    pub fn slice(&self, span: Span) -> &'b str {
        self.statement.slice(span.range())
    }

    /// That of the query that is being built, as binding counts them.
    pub fn level(&self) -> usize {
        self.opaque.len()
    }

    pub fn has_unique_name(&self, name: &str) -> bool {
        self.name_counts.get(name).is_none_or(|&count| count == 1)
    }

    pub fn note(&self, query: &ast::Query) -> Result<&'b QueryNote> {
        self.notes.queries.get(&query.span).ok_or_else(|| Error::internal("a query was not bound"))
    }

    pub fn trusted(&self, spread: Option<&Spread>) -> Spread {
        spread.filter(|_| self.trust == Trust::Colocation).cloned().unwrap_or(Spread::Apart)
    }

    /// `is_order_unseen` is set if nothing can tell whether the query's `ORDER BY` was followed across shards.
    pub fn query(&mut self, query: &ast::Query, is_order_unseen: bool) -> Result<Query> {
        self.query_as(query, is_order_unseen, false)
    }

    pub fn sublink_query(&mut self, query: &ast::Query, kind: ast::Sublink) -> Result<Query> {
        self.query_as(query, kind != ast::Sublink::Array, kind == ast::Sublink::Exists)
    }

    fn query_as(&mut self, query: &ast::Query, is_order_unseen: bool, is_existence: bool) -> Result<Query> {
        let note = self.note(query)?;
        let outer = self.outer_columns(query.span, note.level);
        let is_correlated = note.is_correlated || self.reads_bound_cte(query.span);
        let is_local = match self.trusted(Some(&note.spread)) {
            // A data change may have to be given the tables of such a subquery.
            _ if self.changes_rows && is_correlated && self.has_tables(query.span) => false,
            Spread::Whole(needs) => needs.is_empty(),
            Spread::Split(_) => !is_correlated && (is_order_unseen || query.order.is_empty()),
            Spread::Apart => false,
        };
        self.opaque.push(false);
        let (mut ctes, mut order, mut limit) = (Vec::new(), Vec::new(), Limit::default());
        // The plan may put a `WITH` of its own before a subquery, and a query takes only one.
        let body =
            if is_local && (query.with.is_none() || note.level == 1) && !matches!(query.body, ast::Body::Change(_)) {
                self.local(query, note)
            } else {
                ctes = self.with(query)?;
                let body = self.body(query, is_existence, &mut order)?;
                limit = self.limit(&query.limit)?;
                body
            };
        self.opaque.pop();
        let has_names = !is_existence && !note.fields.has_unknown_names();
        Ok(Query {
            body,
            ctes,
            order,
            limit,
            outputs: note.fields.vars().filter(|_| !note.fields.is_open && !is_existence).collect(),
            names: note.fields.list.iter().filter(|_| has_names).filter_map(|field| field.name.clone()).collect(),
            literals: self.literals(query, note),
            outer,
            is_correlated,
            needs_home: is_correlated && self.calls_home(query.span),
            is_repeatable: self.notes.is_repeatable(query.span) && !query.limit.is_set(),
            locks_rows: self.notes.locking.iter().any(|at| query.span.range().contains(at)),
        })
    }

    fn body(&mut self, query: &ast::Query, is_existence: bool, order: &mut Vec<Sort>) -> Result<Body> {
        Ok(match &query.body {
            ast::Body::Select(select) => Body::Select(Box::new(self.select(select, query, is_existence, order)?)),
            ast::Body::Change(change) => Body::Modify(Box::new(self.modify(change, query.body_span)?)),
            ast::Body::Values(rows) => {
                // Its `ORDER BY` may hold any expression, so that stays with it.
                let mut values = self.clause(query.body_span, rows.iter().flatten())?;
                if let (Some(first), Some(last)) = (query.order.first(), query.order.last()) {
                    let span = Span::new(first.expr.span.start, last.options.end);
                    let sorts = self.clause(span, query.order.iter().map(|sort| &sort.expr))?;
                    let outer = self.outer_columns(span, self.level());
                    let as_written = |piece| match piece {
                        Piece::Column(var, spelling) if !outer.contains(&var) => Piece::Text(spelling),
                        other => other,
                    };
                    values.pieces.push(Piece::Text("ORDER BY".into()));
                    values.pieces.extend(sorts.pieces.into_iter().map(as_written));
                }
                Body::Values(values)
            }
            ast::Body::Sets { arms, kind } => {
                *order = query.order.iter().map(|sort| self.sort(sort, self.output_target(&sort.expr))).collect();
                let ends = [query.body_span.start].into_iter().chain(arms.iter().map(|arm| arm.span.end));
                let starts = arms.iter().map(|arm| arm.span.start).chain([query.body_span.end]);
                let operators = ends.zip(starts).map(|(end, start)| self.slice(Span::new(end, start)).into()).collect();
                let arms = arms.iter().map(|arm| self.query(arm, false)).collect::<Result<_>>()?;
                Body::Sets { arms, operators, kind: *kind }
            }
        })
    }

    fn local(&mut self, query: &ast::Query, note: &QueryNote) -> Body {
        let mut holes = Holes::new();
        for used in self.notes.uses_in(query.span).iter().filter(|used| used.level < note.level) {
            holes.extend(self.column_hole(used));
        }
        for &(at, cte) in self.notes.cte_uses_in(query.span) {
            let Some(leaf) = self.notes.leaves.get(&at).filter(|_| !query.span.contains(self.notes.ctes[cte].span))
            else {
                continue;
            };
            holes.push((Span::new(at, at + 1), Piece::Cte(self.first_cte + cte)));
            if !leaf.has_alias && !self.statement.is_word(at.wrapping_sub(1), "table") {
                holes.push((Span::new(at + 1, at + 1), Piece::Text(format!("AS {}", self.statement.spelling(at)))));
            }
        }
        let text = Expr { has_unknown_names: false, ..self.template(query.span, holes) };
        let (footprint, has_tables) = (self.footprint(query.span), self.has_tables(query.span));
        Body::Local { text, spread: note.spread.clone(), footprint, has_tables }
    }

    fn has_tables(&self, span: Span) -> bool {
        !within(&self.tables, span, |&at| at).is_empty()
    }

    fn with(&mut self, query: &ast::Query) -> Result<Vec<usize>> {
        let Some(with) = &query.with else { return Ok(Vec::new()) };
        let place =
            |cte: &ast::Cte| self.ctes.get(&cte.span).copied().ok_or_else(|| Error::internal("a CTE was not bound"));
        let places: Vec<usize> = with.ctes.iter().map(place).collect::<Result<_>>()?;
        let is_bound = |cte: &ast::Cte| {
            self.note(&cte.query).is_ok_and(|note| note.is_correlated) || self.reads_bound_cte(cte.span)
        };
        let stays_in_place = with.ctes.iter().any(is_bound);
        self.bound_ctes.extend(places.iter().filter(|_| stays_in_place));
        let mut references = HashMap::<usize, usize>::default();
        self.notes.cte_uses_in(query.span).iter().for_each(|&(_, cte)| *references.entry(cte).or_default() += 1);
        for (cte, &at) in with.ctes.iter().zip(&places) {
            // Postgres prints the marks of a view's `CYCLE` clause with casts, which it cannot read back.
            if (cte.query.span.end..cte.span.end).any(|at| self.statement.is_symbol(at, "::")) {
                return Err(Error::refused(
                    "a view over several shards cannot have CYCLE .. TO .. DEFAULT",
                    "Leave out TO and DEFAULT, so that the mark is a boolean.",
                ));
            }
            let own_uses = self.notes.cte_uses_in(cte.span).iter().filter(|used| used.1 == at).count();
            self.bound_ctes.insert(at);
            let body = self.query(&cte.query, false)?;
            if !stays_in_place {
                self.bound_ctes.remove(&at);
            }
            self.shared.ctes[self.first_cte + at] = Some(Cte {
                name: format!("\"#cte{}\"", self.first_cte + at + 1),
                head: self.slice(Span::new(cte.span.start + 1, cte.query.span.start)).into(),
                tail: self.slice(Span::new(cte.query.span.end, cte.span.end)).into(),
                query: body,
                is_recursive: with.recursive,
                is_inlined: self.statement.is_word(cte.query.span.start.wrapping_sub(3), "not"),
                stays_in_place,
                references: references.get(&at).map_or(0, |count| count - own_uses),
            });
        }
        Ok(places.into_iter().map(|at| self.first_cte + at).collect())
    }

    /// The CTE that the table at this position is, if it is one.
    pub fn cte_at(&self, at: usize) -> Option<usize> {
        self.notes.cte_uses_in(Span::new(at, at + 1)).first().map(|&(_, cte)| self.first_cte + cte)
    }

    pub fn reads_bound_cte(&self, span: Span) -> bool {
        let is_bound = |cte: &usize| self.bound_ctes.contains(cte) && !span.contains(self.notes.ctes[*cte].span);
        self.notes.cte_uses_in(span).iter().any(|(_, cte)| is_bound(cte))
    }

    /// The columns that this part uses of queries outside the one at `level`.
    pub fn outer_columns(&self, span: Span, level: usize) -> Vars {
        self.notes
            .uses_in(span)
            .iter()
            .filter(|used| used.level < level)
            .filter_map(|used| self.column_of(used))
            .collect()
    }

    /// The shards that this part needs, with the CTEs that it reads.
    pub fn footprint(&self, span: Span) -> Footprint {
        let (mut tables, mut seen, mut pending) = (BTreeSet::<usize>::new(), BTreeSet::new(), vec![span]);
        while let Some(span) = pending.pop() {
            tables.extend(within(&self.tables, span, |&at| at));
            let ctes = self.notes.cte_uses_in(span).iter().filter(|used| seen.insert(used.1));
            pending.extend(ctes.map(|used| self.notes.ctes[used.1].span));
        }
        let scans = tables.iter().flat_map(|at| &self.notes.tables[at].scans);
        let scans = scans.filter_map(|&(table, key)| self.graph.confinement(table, key, Purpose::Find)).collect();
        Footprint { needs_home: false, scans }
    }

    fn literals(&self, query: &ast::Query, note: &QueryNote) -> Vec<(usize, String)> {
        let ast::Body::Select(select) = &query.body else { return Vec::new() };
        let literal = |(at, origin): (usize, &(usize, Option<Var>))| {
            let expr = &select.items.get(origin.0)?.expr;
            let is_string = matches!(expr.kind, ExprKind::Value(at) if self.statement.kind(at) == Some(Kind::String));
            (is_string || matches!(expr.kind, ExprKind::Null)).then(|| (at, self.slice(expr.span).to_owned()))
        };
        // `DISTINCT` makes them text, and a grouping set may make them NULL.
        let has_sets = select.group.as_ref().is_some_and(|group| !group.in_sets.is_empty());
        let stay_untyped = !note.fields.is_open && !has_sets && !matches!(select.distinct, ast::Distinct::Rows);
        note.origins.iter().enumerate().filter(|_| stay_untyped).filter_map(literal).collect()
    }

    /// A position or a bare name, which is all that can order a set operation.
    pub fn output_target(&self, expr: &ast::Expr) -> Target {
        match (&expr.kind, self.position(expr)) {
            (_, Some(position)) => Target::Output(position),
            (ExprKind::Column(parts, _), _) => Target::Named(parts.concat()),
            _ => Target::Named(self.slice(expr.span).into()),
        }
    }

    /// The output that a number in `ORDER BY` stands for.
    pub fn position(&self, expr: &ast::Expr) -> Option<usize> {
        let ExprKind::Value(at) = expr.kind else { return None };
        self.statement.spelling(at).parse::<usize>().ok()?.checked_sub(1)
    }

    pub fn sort(&self, sort: &ast::Sort, target: Target) -> Sort {
        Sort {
            target,
            options: self.slice(sort.options).into(),
            descending: sort.descending,
            nulls_first: sort.nulls_first,
        }
    }

    fn limit(&mut self, limit: &ast::Limit) -> Result<Limit> {
        let count = match &limit.count {
            Some(ast::Count::One) => Some(Count { expr: Expr::text("1"), number: Some(Number::Constant(1)) }),
            Some(ast::Count::Of(count)) => self.count(count)?,
            None => None,
        };
        let offset = limit.offset.as_ref().map(|offset| self.count(offset)).transpose()?.flatten();
        Ok(Limit { count, offset, with_ties: limit.with_ties })
    }

    /// `None` for NULL, which is the same as no clause.
    fn count(&mut self, expr: &ast::Expr) -> Result<Option<Count>> {
        if matches!(expr.kind, ExprKind::Null) {
            return Ok(None);
        }
        Ok(Some(Count { number: self.number(expr), expr: self.expr(expr)? }))
    }

    fn number(&self, expr: &ast::Expr) -> Option<Number> {
        let is_other_cast =
            |inner: &ast::Expr| matches!(&inner.kind, ExprKind::Cast(to) if !to.name.name.starts_with("int"));
        let at = constant_token(expr).filter(|_| !expr.any(&is_other_cast))?;
        if self.statement.kind(at)? == Kind::Integer {
            return self.statement.spelling(at).parse().ok().map(Number::Constant);
        }
        let number = self.statement.parameter(at)?.checked_sub(1)?;
        (KeyType::from_oid(*self.context.parameter_types.get(number)?)? == KeyType::Integer)
            .then_some(Number::Parameter(number))
    }
}
