//! Binds expressions: every column, call and subquery inside one is noted.

use super::Binder;
use super::change::MOST_COMPARED_TABLES;
use super::graph::Var;
use super::notes::{QueryNote, UseKind};
use super::order::Order;
use super::spread::{Need, Spread};
use shardwire_base::placement::KeyType;
use shardwire_sql::parse::{Call, Expr, ExprKind, Query, Sublink, TypeName, Window};

/// Whether a NULL result of a condition acts like false.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Position {
    Filter,
    Value,
}

impl Binder<'_, '_> {
    pub fn expr(&mut self, expr: &Expr) {
        self.expr_as(expr, Position::Value);
    }

    pub fn exprs<'e>(&mut self, exprs: impl IntoIterator<Item = &'e Expr>) {
        exprs.into_iter().for_each(|expr| self.expr(expr));
    }

    pub fn expr_as(&mut self, expr: &Expr, position: Position) {
        if let Some((tested, query)) = membership(expr) {
            return self.membership(tested, query, position);
        }
        let first_use = self.notes.uses.len();
        self.exprs(expr.children());
        for argument in expr.args.iter().filter(|_| !matches!(expr.kind, ExprKind::Row)) {
            if let ExprKind::Star(qualifiers, span) = &argument.kind {
                self.note_row_value(qualifiers, *span);
            }
        }
        match &expr.kind {
            ExprKind::Column(parts, span) => self.column(parts, *span),
            ExprKind::Star(qualifiers, span) => drop(self.whole_row(qualifiers, *span, UseKind::Unsure)),
            ExprKind::Operator(operator) => self.operator(operator, expr.span.start),
            ExprKind::Field(Some(name)) => self.call_by_name(name, expr.span.start),
            ExprKind::Call(call) => self.call_after_arguments(call, &expr.args, first_use),
            ExprKind::Cast(target) if target.name.name.starts_with("reg") => {
                self.found.home_by_default.push(self.site(expr.span.start));
            }
            ExprKind::Loose(_) => self.notes.uses[first_use..].iter_mut().for_each(|used| used.kind = UseKind::Unsure),
            ExprKind::Subquery(sublink, query) => {
                let note = self.query_in(query, if *sublink == Sublink::Array { Order::Seen } else { Order::Unseen });
                self.demand(query, note, None);
            }
            _ => {}
        }
        self.count_physical_uses(expr);
    }

    fn call_after_arguments(&mut self, call: &Call, args: &[Expr], first_use: usize) {
        // An aggregate belongs to the innermost query that its arguments refer to.
        let depths = self.notes.uses[first_use..].iter().map(|used| used.level);
        let depth = depths.filter(|&depth| depth <= self.depth()).max().unwrap_or(self.depth());
        self.call(call, args, depth);
        if let Some(window) = &call.over {
            self.level.windows.push((window.base.clone(), self.partition(window)));
        }
    }

    pub fn partition(&self, window: &Window) -> Vec<Var> {
        window.partition.iter().filter_map(|expr| self.var(expr)).collect()
    }

    /// `key IN (SELECT key ..)` needs only the rows on the key's own shard.
    fn membership(&mut self, tested: &Expr, query: &Query, position: Position) {
        self.expr(tested);
        let note = self.query(query);
        let is_never_null = position == Position::Value;
        // One NULL among the keys, on whatever shard, turns a `false` into a NULL.
        let scans = &self.found.scans;
        let may_meet_null = is_never_null
            && (scans.len() > MOST_COMPARED_TABLES
                || scans.iter().any(|scan| scan.relation.key().is_some_and(|(_, key)| !key.not_null)));
        let need = row_fields(tested).iter().enumerate().filter(|_| !may_meet_null).find_map(|(at, field)| {
            let (var, key) = (self.var(field)?, note.spread.key(note.fields.at(at)?)?);
            let is_tied = self.found.graph.are_comparable(var, key.var) && (key.is_never_null || !is_never_null);
            is_tied.then(|| Need { vars: vec![var], colo: key.colo, is_never_null })
        });
        self.demand(query, note, need);
    }

    /// `need` is set if the rows on one shard are enough for the subquery.
    fn demand(&mut self, query: &Query, note: QueryNote, need: Option<Need>) {
        let demand = match note.spread {
            Spread::Split(_) => need.map_or(Spread::Apart, |need| Spread::Whole(vec![need])),
            other => other,
        };
        self.notes.demands.insert(query.span, demand.clone());
        self.level.demands.push(demand);
    }

    /// The column that a bound expression is, under any casts that keep it the same key.
    pub fn var(&self, expr: &Expr) -> Option<Var> {
        match (&expr.kind, &expr.args[..]) {
            (ExprKind::Column(_, span), _) => self.notes.columns.get(&span.start).copied(),
            (ExprKind::Cast(target), [inner]) if !target.is_array => self
                .var(inner)
                .filter(|&var| key_type(target).is_some_and(|to| self.found.graph.key_type(var) == Some(to))),
            _ => None,
        }
    }
}

/// The two sides of `x IN (query)` or `x = ANY (query)`.
pub fn membership(expr: &Expr) -> Option<(&Expr, &Query)> {
    match (&expr.kind, &expr.args[..]) {
        (ExprKind::Subquery(Sublink::In, query), [tested]) => Some((tested, query)),
        (ExprKind::Operator(operator), [tested, Expr { kind: ExprKind::Any, args, .. }]) if operator == "=" => {
            match &args.first()?.kind {
                ExprKind::Subquery(Sublink::Quantified, query) => Some((tested, query)),
                _ => None,
            }
        }
        _ => None,
    }
}

/// The fields of a row, or the expression alone. None if a `*` hides their positions.
pub fn row_fields(expr: &Expr) -> &[Expr] {
    match expr.kind {
        ExprKind::Row if expr.args.iter().any(expands) => &[],
        ExprKind::Row => &expr.args,
        _ => std::slice::from_ref(expr),
    }
}

/// The arguments of a call of `unnest`.
pub fn unnested(expr: &Expr) -> &[Expr] {
    match &expr.kind {
        ExprKind::Call(call) if call.name.is_built_in("unnest") => &expr.args,
        _ => &[],
    }
}

pub fn expands(expr: &Expr) -> bool {
    matches!(expr.kind, ExprKind::Star(..) | ExprKind::Field(None))
}

/// The key type of a cast, or of its elements, if it changes no value of that type.
pub fn key_type(target: &TypeName) -> Option<KeyType> {
    let is_any = |names: &[&str]| !target.has_modifier && names.iter().any(|name| target.name.is_built_in(name));
    let types = [
        (KeyType::Text, &["text", "varchar"][..]),
        (KeyType::Integer, &["int2", "int4", "int8"]),
        (KeyType::Uuid, &["uuid"]),
    ];
    types.into_iter().find(|(_, names)| is_any(names)).map(|(key_type, _)| key_type)
}
