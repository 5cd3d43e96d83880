//! Builds a `SELECT`, and decides whether it is opaque.

use foldhash::{HashMap, HashSet};

use super::build::Builder;
use super::{Conjunct, Distinct, Expr, Grouping, Input, Item, Locks, RelationKind, Select, Sort, Target};
use crate::bind::{QueryNote, SharedColumn, Typing, UseKind, item_name};
use shardwire_base::error::Result;
use shardwire_sql::parse::{self as ast, ExprKind, Span};

/// The items and hidden expressions of a `SELECT`, by their identities.
type Targets = HashMap<String, Target>;

impl Builder<'_, '_> {
    pub(super) fn select(
        &mut self,
        select: &ast::Select,
        query: &ast::Query,
        is_existence: bool,
        order: &mut Vec<Sort>,
    ) -> Result<Select> {
        let note = self.note(query)?;
        let is_opaque = self.is_opaque(select, query, note);
        if let Some(own) = self.opaque.last_mut() {
            *own = is_opaque;
        }
        let span = select.rows_span;
        let relation = self.input(select, query, is_opaque)?;
        let (comparisons, is_flat) = self.comparisons(select)?;
        let mut input = Input {
            relation,
            comparisons,
            is_flat,
            spread: self.trusted(Some(&note.rows)),
            joined: self.trusted(select.filter.as_ref().and_then(|filter| self.notes.joined.get(&filter.span))),
            footprint: self.footprint(span),
            outer: self.outer_columns(span, note.level),
            reads_bound_cte: self.reads_bound_cte(span),
            is_repeatable: self.notes.is_repeatable(span),
        };
        let grouping = self.grouping(select, query, note)?;
        let having = match grouping {
            Grouping::Aggregate(_) => self.conjuncts(select.having.as_ref())?,
            _ => Vec::new(),
        };
        let before_windows =
            select.having.as_ref().map(|having| having.span.end).or(select.group.as_ref().map(|group| group.end));
        let windows = Span::new(before_windows.unwrap_or(span.end), query.body_span.end);
        let windows = self.clause(windows, select.windows.iter().flat_map(|(_, window)| window.exprs()))?;

        let is_trivial =
            |item: &ast::Item| matches!(item.expr.kind, ExprKind::Star(..) | ExprKind::Column(..) | ExprKind::Value(_));
        let needs_no_items = is_existence
            && !is_opaque
            && !note.is_grouped
            && query.order.is_empty()
            && matches!(select.distinct, ast::Distinct::No)
            && select.items.iter().all(is_trivial);
        let mut items = self.items(select, note, is_opaque)?;
        if let (true, RelationKind::Inner { conjuncts, .. }) = (needs_no_items, &mut input.relation.kind) {
            // Postgres still checks the right to read those columns, which it also does for a condition that it drops.
            let own =
                items.drain(..).filter_map(|item| item.expr.column).filter(|var| input.relation.columns.contains(var));
            conjuncts.extend(own.map(|var| Conjunct::comparison(Expr::around(&["true OR", "IS NULL"], &[var]))));
        }

        let (mut targets, mut hidden) = (Targets::default(), Vec::new());
        if !note.fields.is_open && (!query.order.is_empty() || !select.distinct.exprs().is_empty()) {
            for (at, &(item, var)) in note.origins.iter().enumerate().rev() {
                let identity = match (&select.items[item].expr, var) {
                    (ast::Expr { kind: ExprKind::Star(..), .. }, Some(var)) => format!("#{}", var.0),
                    (expr, _) => self.identity(expr),
                };
                targets.insert(identity, Target::Output(at));
            }
        }
        for sort in &query.order {
            let target = self.target(&sort.expr, note, &mut targets, &mut hidden)?;
            order.push(self.sort(sort, target));
        }
        let distinct = match &select.distinct {
            ast::Distinct::No => Distinct::No,
            ast::Distinct::Rows => Distinct::Rows,
            ast::Distinct::On(exprs) => Distinct::On(
                exprs.iter().map(|on| self.target(on, note, &mut targets, &mut hidden)).collect::<Result<_>>()?,
            ),
        };
        let mut computed = select.items.iter().map(|item| &item.expr).chain(query.order.iter().map(|sort| &sort.expr));
        Ok(Select {
            id: self.graph.add(Typing::default()).0,
            input,
            grouping,
            having,
            windows,
            items,
            distinct,
            hidden,
            buckets: note.buckets.clone(),
            returns_set: computed.any(|expr| self.notes.may_return_set(expr.span)),
            is_opaque,
            locks: (!query.locks.is_empty())
                .then(|| Locks { skips_locked: query.locks.iter().all(|lock| lock.skips_locked) }),
        })
    }

    /// Whether any name in it may mean something else than binding found, once its tables are renamed or reordered.
    fn is_opaque(&self, select: &ast::Select, query: &ast::Query, note: &QueryNote) -> bool {
        let stars: HashSet<Span> = select
            .items
            .iter()
            .filter_map(|item| match item.expr.kind {
                ExprKind::Star(_, span) => Some(span),
                _ => None,
            })
            .collect();
        let span =
            Span::new(query.body_span.start, query.order.last().map_or(query.body_span.end, |last| last.options.end));
        let mut uses =
            self.notes.uses_in(span).iter().filter(|used| used.level <= note.level && used.span != Span::default());
        let has_unknown_name = uses.any(|used| match used.level.checked_sub(1).and_then(|at| self.opaque.get(at)) {
            _ if used.level == note.level => {
                self.column_of(used).is_none() && !(used.kind == UseKind::Part && stars.contains(&used.span))
            }
            Some(&is_outer_opaque) => is_outer_opaque || self.column_of(used).is_none(),
            None => true,
        });
        has_unknown_name || note.fields.is_open || select.from.iter().any(|from| self.hides_names(from))
    }

    fn hides_names(&self, from: &ast::From) -> bool {
        match from {
            ast::From::Join(join) => {
                let has_unknown_columns = match join.condition {
                    ast::Condition::Using { alias: Some(_), .. } => true,
                    ast::Condition::Using { .. } | ast::Condition::Natural => {
                        let shared = self.notes.shared_columns.get(&join.right.position());
                        shared.is_none_or(|shared| {
                            join.kind == ast::JoinKind::Inner && !shared.iter().all(|column| self.has_one_value(column))
                        })
                    }
                    ast::Condition::None | ast::Condition::On(_) => false,
                };
                has_unknown_columns
                    || join.alias.is_some()
                    || self.hides_names(&join.left)
                    || self.hides_names(&join.right)
            }
            // A function keeps its name, which may also be that of its column.
            ast::From::Functions { .. } => {
                let name = self.notes.leaves.get(&from.position()).and_then(|leaf| leaf.name.as_ref());
                name.is_none_or(|name| !self.has_unique_name(name))
            }
            ast::From::Table(_) | ast::From::Subquery { .. } => false,
        }
    }

    /// Whether the two sides of a column of `USING` look the same whenever they are equal, as 1.0 and 1.00 do not. Which
    /// side an inner join shows depends on their types' modifiers.
    fn has_one_value(&self, column: &SharedColumn) -> bool {
        let (left, right) = (self.graph.typing(column.left), self.graph.typing(column.right));
        self.notes.keyed_using.contains(&(column.left, column.right)) || (left == right && left.has_exact_equality())
    }

    fn items(&mut self, select: &ast::Select, note: &QueryNote, is_opaque: bool) -> Result<Vec<Item>> {
        let (mut items, mut outputs) = (Vec::new(), note.origins.iter().zip(&note.fields.list).peekable());
        for (at, item) in select.items.iter().enumerate() {
            let own: Vec<_> = std::iter::from_fn(|| outputs.next_if(|(origin, _)| origin.0 == at)).collect();
            match item.expr.kind {
                ExprKind::Star(_, span) if is_opaque => {
                    // `TABLE t` has a star without a token.
                    let text = if span.range().is_empty() { "*" } else { self.slice(span) };
                    items.push(Item { expr: Expr { has_unknown_names: true, ..Expr::text(text) }, name: None });
                }
                ExprKind::Star(..) => items.extend(own.into_iter().filter_map(|(origin, field)| {
                    Some(Item { expr: Expr::of_column(origin.1?, String::new()), name: field.name.clone() })
                })),
                _ => items.push(Item { expr: self.expr(&item.expr)?, name: item_name(item).map(Into::into) }),
            }
        }
        Ok(items)
    }

    fn target(
        &mut self,
        expr: &ast::Expr,
        note: &QueryNote,
        targets: &mut Targets,
        hidden: &mut Vec<Expr>,
    ) -> Result<Target> {
        let is_bare_name = matches!(&expr.kind, ExprKind::Column(parts, _) if parts.len() == 1);
        if self.position(expr).is_some() || (is_bare_name && note.fields.is_open) {
            return Ok(self.output_target(expr));
        }
        if let Some(output) = self.output_reference(expr) {
            return Ok(Target::Output(output));
        }
        // Postgres evaluates an expression once, however many of these clauses have it.
        let identity = self.identity(expr);
        if let Some(known) = targets.get(&identity) {
            return Ok(known.clone());
        }
        hidden.push(self.expr(expr)?);
        targets.insert(identity, Target::Hidden(hidden.len() - 1));
        Ok(Target::Hidden(hidden.len() - 1))
    }

    /// The output that an item of `GROUP BY`, `ORDER BY` or `DISTINCT ON` names.
    pub(super) fn output_reference(&self, expr: &ast::Expr) -> Option<usize> {
        self.notes.output_references.get(&expr.span.start).copied().filter(|_| expr.args.is_empty())
    }
}
