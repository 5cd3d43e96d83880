//! What a condition says of its columns. Only equality is used, so a bounded column is also known not to be NULL.

use std::collections::BTreeMap;
use std::ops::Range;

use super::expr::{Position, key_type, membership, row_fields};
use super::graph::{Bound, Var};
use super::spread::Product;
use super::{Binder, Literals};
use crate::footprint::Keys;
use crate::value::{Form, Guard, Source, Value};
use shardwire_base::placement::KeyType;
use shardwire_sql::lexer::Kind;
use shardwire_sql::parse::{Expr, ExprKind, Sublink};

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
                        self.notes.equalities.entry(conjunct.span).or_default().push((var, other));
                    }
                    _ => {}
                }
                if filtered.contains(&var) {
                    self.bound_kept_sides(var, &bound, &filtered);
                    self.found.graph.bound(var, bound);
                }
            }
        }
        Product { parts: std::mem::replace(&mut self.level.demands, earlier_demands), equalities }
    }

    /// A value on the padded side of an outer join leaves only the rows that found a match.
    fn bound_kept_sides(&mut self, var: Var, bound: &Bound, filtered: &Range<Var>) {
        if !matches!(bound, Bound::Keys(_)) || !self.may_search(self.level.outer_equalities.len()) {
            return;
        }
        for &(kept, padded) in &self.level.outer_equalities {
            if padded == var && filtered.contains(&kept) {
                self.found.graph.bound(kept, bound.clone());
            }
        }
    }

    /// The bounds that hold wherever a bound condition is true.
    pub fn implied(&self, condition: &Expr) -> Vec<(Var, Bound)> {
        if let Some((tested, query)) = membership(condition) {
            let Some(note) = self.notes.queries.get(&query.span) else { return Vec::new() };
            let pairs = row_fields(tested).iter().enumerate();
            let pairs = pairs.filter_map(|(at, field)| self.var(field).zip(note.fields.at(at)));
            return pairs.filter(|&(a, b)| self.is_keyed_pair(a, b)).map(|(a, b)| (a, Bound::Var(b))).collect();
        }
        match (&condition.kind, &condition.args[..]) {
            (ExprKind::And, parts) => parts.iter().flat_map(|part| self.implied(part)).collect(),
            (ExprKind::Or, parts) => self.alternatives(parts),
            (ExprKind::In, [tested, list @ ..]) => either(list.iter().map(|item| self.equal(tested, item))),
            (ExprKind::Operator(operator), [left, right]) if operator == "=" => self.equal(left, right),
            (ExprKind::Other, [inner]) if self.continues(condition, &["is", "true"]) => self.implied(inner),
            (ExprKind::Other, [left, right]) if self.continues(condition, &["is", "not", "distinct", "from"]) => {
                let unless_null = |(var, bound): (Var, Bound)| {
                    let Bound::Keys(Keys::Value(Value { source, .. })) = &bound else { return None };
                    let guard = guard(source.clone(), Guard::Null);
                    Some((var, Bound::any_of(vec![bound, guard])))
                };
                self.equal(left, right).into_iter().filter_map(unless_null).collect()
            }
            _ => Vec::new(),
        }
    }

    /// Whether these words of the expression's own follow its first operand.
    fn continues(&self, expr: &Expr, words: &[&str]) -> bool {
        let Some(start) = expr.args.first().map(|first| first.span.end) else { return false };
        start + words.len() <= expr.span.end && (start..).zip(words).all(|(at, word)| self.statement.is_word(at, word))
    }

    /// An optional filter, `$1 IS NULL OR key = $1`, confines whenever it is given a value.
    fn alternatives(&self, parts: &[Expr]) -> Vec<(Var, Bound)> {
        let (mut guards, mut others) = (Vec::new(), Vec::new());
        for part in parts {
            let tested = match (&part.kind, &part.args[..]) {
                (ExprKind::Boolean, _) if self.statement.is_word(part.span.start, "false") => continue,
                (ExprKind::Other, [tested]) if self.continues(part, &["is", "null"]) => self.uncast_source(tested),
                _ => None,
            };
            match tested {
                Some(source) => guards.push(guard(source, Guard::Null)),
                None => others.push(part),
            }
        }
        let guarded = |(var, bound)| match bound {
            _ if guards.is_empty() => Some((var, bound)),
            Bound::Keys(_) => Some((var, Bound::any_of([bound].into_iter().chain(guards.clone()).collect()))),
            _ => None,
        };
        either(others.into_iter().map(|part| self.implied(part))).into_iter().filter_map(guarded).collect()
    }

    fn uncast_source(&self, expr: &Expr) -> Option<Source> {
        match (&expr.kind, &expr.args[..]) {
            (ExprKind::Value(at), _) => self.source(*at),
            (ExprKind::Cast(to), [inner]) if key_type(to).is_some() => self.uncast_source(inner),
            _ => None,
        }
    }

    fn equal(&self, left: &Expr, right: &Expr) -> Vec<(Var, Bound)> {
        let (left, right) = (row_fields(left), row_fields(right));
        let pairs = left.iter().zip(right).filter(|_| left.len() == right.len());
        let bounded = |(column, by): (&Expr, &Expr)| {
            let (column, by) = (uncollated(column), uncollated(by));
            let Some(var) = self.var(column).filter(|&var| self.is_keyed_pair(var, var)) else {
                return self.text_bound(column, by);
            };
            Some((var, self.bound(by, self.found.graph.key_type(var)?)?))
        };
        pairs.flat_map(|(a, b)| [(a, b), (b, a)]).filter_map(bounded).collect()
    }

    /// Whether `=` between the two is equality of keys, which a user's operator could take over.
    pub fn is_keyed_pair(&self, a: Var, b: Var) -> bool {
        self.found.graph.are_comparable(a, b) && self.is_built_in_equality()
    }

    pub(super) fn is_built_in_equality(&self) -> bool {
        let operators = self.context.catalog.operators(None, "=", self.context.search_path);
        !operators.iter().any(|found| found.operands.iter().all(|&oid| KeyType::from_oid(oid).is_some()))
    }

    /// The values that an expression can have, read as this key type.
    pub fn bound(&self, expr: &Expr, of: KeyType) -> Option<Bound> {
        if let Some(bound) = self.setting_bound(expr, of) {
            return Some(bound);
        }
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
            (ExprKind::Cast(to), [inner], Form::Plain) if !to.is_array && to.name.is_built_in("varchar") => {
                return self.uncut(inner, to.length.filter(|_| of == KeyType::Text)?.get() as usize);
            }
            (ExprKind::Operator(sign), [inner], Form::Plain) if sign == "+" && of == KeyType::Integer => {
                let is_number =
                    matches!(inner.kind, ExprKind::Value(at) if self.statement.kind(at) == Some(Kind::Integer));
                return self.constant(inner, of, form).filter(|_| is_number);
            }
            (ExprKind::Operator(sign), [inner], Form::Plain) if sign == "-" && of == KeyType::Integer => {
                return self.constant(inner, of, Form::Negated);
            }
            _ => return None,
        };
        match self.statement.kind(at)? {
            Kind::Parameter if form == Form::Negated => None,
            Kind::Integer if of != KeyType::Integer => None,
            _ => Some(Bound::Keys(Keys::Value(Value { source: self.source(at)?, form }))),
        }
    }

    /// A constant under a cast to `varchar(n)`, with `n` at the token `length`, is itself unless it is too long.
    fn uncut(&self, inner: &Expr, length: usize) -> Option<Bound> {
        let bound = self.constant(inner, KeyType::Text, Form::Plain)?;
        let Bound::Keys(Keys::Value(Value { source, .. })) = &bound else { return None };
        let is_cut = match self.literals {
            Literals::ByPosition(offset) => Guard::LongerThanLiteral(u32::try_from(offset + length).ok()?),
            Literals::ByValue => Guard::LongerThan(self.statement.spelling(length).parse().ok()?),
        };
        let guard = guard(source.clone(), is_cut);
        Some(Bound::any_of(vec![bound, guard]))
    }

    pub(super) fn source(&self, at: usize) -> Option<Source> {
        Some(match (self.statement.kind(at)?, self.literals) {
            (Kind::Parameter, _) => Source::Parameter(self.statement.parameter(at)?.checked_sub(1)?),
            (Kind::Integer | Kind::String, Literals::ByPosition(offset)) => Source::Literal(offset + at),
            (Kind::Integer, _) => Source::Constant(self.statement.spelling(at).as_bytes().into()),
            (Kind::String, _) => Source::Constant(self.statement.string(at)?.into()),
            _ => return None,
        })
    }
}

fn guard(source: Source, guard: Guard) -> Bound {
    Bound::Keys(Keys::Value(Value { source, form: Form::Guard(guard) }))
}

/// Texts are equal under these collations only if their bytes are.
fn uncollated(expr: &Expr) -> &Expr {
    match (&expr.kind, &expr.args[..]) {
        (ExprKind::Collate(name), [inner]) if ["C", "POSIX", "default"].iter().any(|c| name.is_built_in(c)) => inner,
        _ => expr,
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
