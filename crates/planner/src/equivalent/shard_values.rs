//! Follows the values of `ctid` and `tableoid` through a statement, to see whether others could take their place.
//!
//! They are followed by name, through the select lists that pass them on. A row id must be compared only with other row
//! ids, and a table's OID only with OIDs.

use foldhash::HashMap;

use super::{Resolved, is_star, output_names};
use crate::bind::{is_null_test, item_name};
use shardwire_base::type_oid;
use shardwire_sql::parse::{Body, Expr, ExprKind, From, Part, Query, Span, Sublink};

const COMPARISONS: [&str; 7] = ["=", "<>", "!=", "<", "<=", ">", ">="];
const REGCLASS: u32 = 2205;
/// How often a value may get a new name on its way.
const MOST_RENAMES: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ShardValue {
    Row,
    Table,
}

pub struct ShardValues<'r> {
    resolved: Resolved<'r>,
    names: HashMap<&'r str, ShardValue>,
    /// The columns with a table's OID that are used as a `regclass`, which each shard has its own numbers for.
    pub as_regclass: Vec<Span>,
}

impl<'r> ShardValues<'r> {
    /// `None` if one of the values may be used in a way that depends on what it really is.
    pub fn follow(resolved: Resolved<'r>, sources: &[(&'static str, ShardValue)]) -> Option<Self> {
        let mut this = Self { resolved, names: sources.iter().copied().collect(), as_regclass: Vec::new() };
        let whole = Part::Query(resolved.query);
        if sources.is_empty() {
            return Some(this);
        }
        let items: Vec<_> = whole.queries().flat_map(Query::items).collect();
        for _ in 0..MOST_RENAMES {
            let passed: Vec<_> = items.iter().filter_map(|it| Some((item_name(it)?, this.kind(&it.expr)?))).collect();
            this.names.extend(passed);
        }
        let is_known = items.iter().all(|item| match item_name(item).and_then(|name| this.names.get(name)) {
            // Casts keep the name of their column, so `tableoid::regclass` may well be called `tableoid`.
            Some(ShardValue::Table) if this.kind(&item.expr).is_none() => {
                resolved.query.items().iter().any(|shown| std::ptr::eq(shown, *item))
            }
            named => named.copied() == this.kind(&item.expr),
        });
        let shows_row = this.outputs(resolved.query, Some(ShardValue::Row));
        let is_followed = is_known && !shows_row && whole.walk().all(|part| this.follows(part));
        is_followed.then_some(this)
    }

    pub fn kind(&self, expr: &Expr) -> Option<ShardValue> {
        match (&expr.kind, &expr.args[..]) {
            (ExprKind::Column(path, _), _) => self.names.get(path.last()?.as_str()).copied(),
            (ExprKind::Call(call), [only]) if call.name.is_built_in("min") || call.name.is_built_in("max") => {
                self.kind(only).filter(|&kind| kind == ShardValue::Row)
            }
            (ExprKind::Any, [only]) => self.kind(only),
            (ExprKind::Row, fields) => fields.iter().find_map(|field| self.kind(field)),
            (ExprKind::Subquery(Sublink::Scalar | Sublink::Array | Sublink::Quantified, query), _) => {
                query.items().iter().find_map(|item| self.kind(&item.expr))
            }
            _ => None,
        }
    }

    /// Whether a column of the query may be such a value, of the given kind or of any.
    fn outputs(&self, query: &Query, wanted: Option<ShardValue>) -> bool {
        let names = output_names(self.resolved.notes, query);
        let mut followed = self.names.iter().filter(|(_, kind)| wanted.is_none_or(|wanted| wanted == **kind));
        followed.any(|(name, _)| names.as_ref().is_none_or(|names| names.contains(name)))
    }

    fn follows(&mut self, part: Part) -> bool {
        match part {
            Part::Expr(expr) => self.is_understood(expr),
            Part::From(From::Subquery { query, alias: Some(alias), .. }) => {
                alias.columns.is_empty() || !self.outputs(query, None)
            }
            Part::From(From::Table(table)) => table.alias.as_ref().is_none_or(|alias| alias.columns.is_empty()),
            Part::From(_) => true,
            Part::Query(query) => {
                let mut ctes = query.with.iter().flat_map(|with| &with.ctes);
                let holds_value = |part: &Part| matches!(part, Part::Expr(expr) if self.kind(expr).is_some());
                ctes.all(|cte| cte.columns.is_empty() || !self.outputs(&cte.query, None))
                    && match &query.body {
                        Body::Select(_) => true,
                        Body::Sets { arms, .. } => !arms.iter().any(|arm| self.outputs(arm, None)),
                        Body::Change(_) | Body::Values(_) => {
                            let stores = |part: &Part| match part {
                                Part::Query(source) => is_source(query, source) && self.outputs(source, None),
                                _ => holds_value(part),
                            };
                            !part.children().iter().any(stores)
                        }
                    }
            }
        }
    }

    /// Whether what the expression does with its own operands gives the same for their replacements.
    fn is_understood(&mut self, expr: &Expr) -> bool {
        if let (ExprKind::Subquery(Sublink::In, query), [tested]) = (&expr.kind, &expr.args[..]) {
            return self.are_comparable(&fields(tested), &selected(query));
        }
        if expr.args.iter().all(|operand| self.kind(operand).is_none()) {
            return true;
        }
        match (&expr.kind, &expr.args[..]) {
            (ExprKind::Operator(symbol), [left, right]) if COMPARISONS.contains(&symbol.as_str()) => {
                self.are_comparable(&fields(left), &fields(right))
            }
            (ExprKind::In, [tested, list @ ..]) => list.iter().all(|item| self.are_comparable(&[tested], &[item])),
            (ExprKind::Cast(to), [inner]) if self.kind(inner) == Some(ShardValue::Table) && !to.is_array => {
                let keeps_number = ["oid", "int4", "int8", "text"].iter().any(|name| to.name.is_built_in(name));
                // The number could be cast again, on a shard where it means another table.
                let is_shown = self.resolved.query.items().iter().any(|item| item.expr.span == expr.span);
                keeps_number && is_shown || to.name.is_built_in("regclass") && self.use_as_regclass(inner)
            }
            (ExprKind::Call(call), _) if call.name.is_built_in("count") => true,
            _ => self.kind(expr).is_some() || is_null_test(&self.resolved.statement, expr),
        }
    }

    fn are_comparable(&mut self, left: &[&Expr], right: &[&Expr]) -> bool {
        if left.len() != right.len() {
            return left.iter().chain(right).all(|side| self.kind(side).is_none());
        }
        left.iter().zip(right).all(|(one, other)| match (self.kind(one), self.kind(other)) {
            (Some(ShardValue::Table), None) => self.meets_oid(one, other),
            (None, Some(ShardValue::Table)) => self.meets_oid(other, one),
            (one, other) => one == other,
        })
    }

    fn meets_oid(&mut self, table: &Expr, other: &Expr) -> bool {
        let Resolved { statement, notes, graph, context, .. } = self.resolved;
        let of_type = match &other.kind {
            ExprKind::Column(_, name) => notes.columns.get(&name.start).map(|&var| graph.typing(var).oid),
            ExprKind::Value(at) => match statement.parameter(*at) {
                Some(number) => context.parameter_types.get(number.wrapping_sub(1)).copied(),
                None => Some(type_oid::OID),
            },
            ExprKind::Cast(to) if to.name.is_built_in("regclass") => Some(REGCLASS),
            _ => None,
        };
        of_type == Some(type_oid::OID) || of_type == Some(REGCLASS) && self.use_as_regclass(table)
    }

    fn use_as_regclass(&mut self, expr: &Expr) -> bool {
        let ExprKind::Column(_, name) = &expr.kind else { return false };
        self.as_regclass.push(*name);
        true
    }
}

/// The values that one side of a comparison is made of.
fn fields(expr: &Expr) -> Vec<&Expr> {
    match (&expr.kind, &expr.args[..]) {
        (ExprKind::Row, fields) => fields.iter().collect(),
        (ExprKind::Any, [inner]) => fields(inner),
        (ExprKind::Subquery(Sublink::Scalar | Sublink::Array | Sublink::Quantified, query), _) => selected(query),
        _ => vec![expr],
    }
}

fn selected(query: &Query) -> Vec<&Expr> {
    query.items().iter().filter(|item| !is_star(item)).map(|item| &item.expr).collect()
}

fn is_source(insert: &Query, query: &Query) -> bool {
    insert.change().is_some_and(|change| change.clauses.source.contains(query.span))
}
