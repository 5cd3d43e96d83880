//! What a condition says of its columns. Only equality is used, so a bounded column is also known not to be NULL.

use std::collections::BTreeMap;
use std::ops::Range;

use super::expr::{Position, key_type, membership, row_fields};
use super::graph::{Bound, Var};
use super::notes::UseKind;
use super::spread::Product;
use super::{Binder, Literals};
use crate::placement::KeyType;
use crate::plan::footprint::Keys;
use crate::plan::value::{Form, Source, Value};
use crate::sql::lexer::Kind;
use crate::sql::parse::{Expr, ExprKind, Sublink};

impl Binder<'_, '_> {
    /// Binds a condition that removes rows of the columns in `filtered`. It may be applied early to `tables`.
    pub fn condition(&mut self, condition: &Expr, filtered: Range<Var>, tables: &[usize]) -> Product {
        let earlier_demands = std::mem::take(&mut self.level.demands);
        let mut equalities = Vec::new();
        for conjunct in condition.conjuncts() {
            let before = (self.notes.uses.len(), self.notes.unrepeatable.len(), self.level.demands.len());
            self.expr_as(conjunct, Position::Filter);
            if (before.1, before.2) == (self.notes.unrepeatable.len(), self.level.demands.len()) {
                self.offer_filter(conjunct, before.0, tables);
            }
            for (var, bound) in self.implied(conjunct) {
                match bound {
                    Bound::Var(other) if membership(conjunct).is_some() => self.found.graph.link(other, var),
                    Bound::Var(other) if !conjunct.any(&|e| matches!(e.kind, ExprKind::Subquery(..))) => {
                        equalities.push((var, other));
                    }
                    _ => {}
                }
                if filtered.contains(&var) {
                    self.found.graph.bound(var, bound);
                }
            }
        }
        Product { parts: std::mem::replace(&mut self.level.demands, earlier_demands), equalities }
    }

    fn offer_filter(&mut self, conjunct: &Expr, first_use: usize, tables: &[usize]) {
        let uses = &self.notes.uses[first_use..];
        for at in tables.iter().filter(|_| !uses.is_empty()) {
            let Some(table) = self.notes.tables.get_mut(at) else { continue };
            if uses.iter().all(|used| used.kind == UseKind::Value && used.var.is_some_and(|v| table.vars.contains(&v)))
            {
                return table.filters.push(conjunct.span);
            }
        }
    }

    /// The bounds that hold wherever a bound condition is true.
    fn implied(&self, condition: &Expr) -> Vec<(Var, Bound)> {
        if let Some((tested, query)) = membership(condition) {
            let Some(note) = self.notes.queries.get(&query.span) else { return Vec::new() };
            let pairs = row_fields(tested).iter().enumerate();
            let pairs = pairs.filter_map(|(at, field)| self.var(field).zip(note.fields.at(at)));
            return pairs.filter(|&(a, b)| self.is_keyed_pair(a, b)).map(|(a, b)| (a, Bound::Var(b))).collect();
        }
        match (&condition.kind, &condition.args[..]) {
            (ExprKind::And, parts) => parts.iter().flat_map(|part| self.implied(part)).collect(),
            (ExprKind::Or, parts) => either(parts.iter().map(|part| self.implied(part))),
            (ExprKind::In, [tested, list @ ..]) => either(list.iter().map(|item| self.equal(tested, item))),
            (ExprKind::Operator(operator), [left, right]) if operator == "=" => self.equal(left, right),
            _ => Vec::new(),
        }
    }

    fn equal(&self, left: &Expr, right: &Expr) -> Vec<(Var, Bound)> {
        let (left, right) = (row_fields(left), row_fields(right));
        let pairs = left.iter().zip(right).filter(|_| left.len() == right.len());
        let bounded = |(column, by): (&Expr, &Expr)| {
            let var = self.var(column).filter(|&var| self.is_keyed_pair(var, var))?;
            Some((var, self.bound(by, self.found.graph.key_type(var)?)?))
        };
        pairs.flat_map(|(a, b)| [(a, b), (b, a)]).filter_map(bounded).collect()
    }

    /// Whether `=` between the two is equality of keys, which a user's operator could take over.
    pub fn is_keyed_pair(&self, a: Var, b: Var) -> bool {
        let operators = self.context.catalog.operators(None, "=", self.context.search_path);
        self.found.graph.are_comparable(a, b)
            && !operators.iter().any(|found| found.operands.iter().all(|&oid| KeyType::from_oid(oid).is_some()))
    }

    /// The values that an expression can have, read as this key type.
    pub fn bound(&self, expr: &Expr, of: KeyType) -> Option<Bound> {
        let column = match (&expr.kind, &expr.args[..]) {
            (ExprKind::Any, [array]) => return self.elements(array, of),
            (ExprKind::Subquery(Sublink::Scalar, query), _) => self.notes.queries.get(&query.span)?.fields.at(0),
            _ => self.var(expr),
        };
        match column {
            Some(var) => (self.found.graph.key_type(var) == Some(of)).then_some(Bound::Var(var)),
            None => self.constant(expr, of, Form::Plain),
        }
    }

    pub fn elements(&self, array: &Expr, of: KeyType) -> Option<Bound> {
        match (&array.kind, &array.args[..]) {
            (ExprKind::Array, list) => {
                list.iter().map(|item| self.bound(item, of)).collect::<Option<_>>().map(Bound::any_of)
            }
            (ExprKind::Cast(to), [inner]) if to.is_array && key_type(to) == Some(of) => self.elements(inner, of),
            (ExprKind::Value(_), _) => self.constant(array, of, Form::Array),
            _ => None,
        }
    }

    fn constant(&self, expr: &Expr, of: KeyType, form: Form) -> Option<Bound> {
        let at = match (&expr.kind, &expr.args[..], form) {
            (ExprKind::Value(at), ..) => *at,
            (ExprKind::Null, ..) => return Some(Bound::Keys(Keys::Value(Value { source: Source::Null, form }))),
            (ExprKind::Cast(to), [inner], _) if !to.is_array && key_type(to) == Some(of) => {
                return self.constant(inner, of, form);
            }
            (ExprKind::Operator(sign), [inner], Form::Plain) if sign == "-" && of == KeyType::Integer => {
                return self.constant(inner, of, Form::Negated);
            }
            _ => return None,
        };
        let source = match (self.statement.kind(at)?, self.literals) {
            (Kind::Parameter, _) if form != Form::Negated => {
                Source::Parameter(self.statement.parameter(at)?.checked_sub(1)?)
            }
            (Kind::Integer, _) if of != KeyType::Integer => return None,
            (Kind::Integer | Kind::String, Literals::ByPosition(offset)) => Source::Literal(offset + at),
            (Kind::Integer, _) => Source::Constant(self.statement.spelling(at).as_bytes().into()),
            (Kind::String, _) => Source::Constant(self.statement.string(at)?.into()),
            _ => return None,
        };
        Some(Bound::Keys(Keys::Value(Value { source, form })))
    }
}

/// Keeps the columns that every alternative bounds.
fn either(alternatives: impl Iterator<Item = Vec<(Var, Bound)>>) -> Vec<(Var, Bound)> {
    let mut common: Option<BTreeMap<Var, Vec<Bound>>> = None;
    for alternative in alternatives {
        let mut bounds: BTreeMap<Var, Vec<Bound>> = BTreeMap::new();
        alternative.into_iter().for_each(|(var, bound)| bounds.entry(var).or_default().push(bound));
        let common = common.get_or_insert_with(|| bounds.keys().map(|&var| (var, Vec::new())).collect());
        common.retain(|var, choices| bounds.remove(var).map(|all| choices.push(Bound::all_of(all))).is_some());
        if common.is_empty() {
            break;
        }
    }
    common.into_iter().flatten().map(|(var, choices)| (var, Bound::any_of(choices))).collect()
}
