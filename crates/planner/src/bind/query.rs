//! Binds queries: their CTEs, set operations, `VALUES` and limits.

use super::Binder;
use super::expr::{expands, key_type};
use super::graph::{Bound, Var};
use super::notes::{Buckets, CteNote, Field, Fields, QueryNote, Stage};
use super::order::Order;
use super::scope::{Locked, Namespace};
use super::spread::{KeyColumn, Spread};
use shardwire_base::placement::KeyType;
use shardwire_sql::lexer::Kind;
use shardwire_sql::parse::{Body, Cte, Expr, ExprKind, Query, SetKind, Table, With};

/// A CTE that is in scope.
#[derive(Debug)]
pub struct Named {
    name: String,
    note: usize,
    pub(super) fields: Fields,
    spread: Spread,
    /// The depth of the outermost query that it refers to, if any is around it.
    outermost: usize,
    /// For each reference so far, its own columns.
    references: Vec<Vec<Var>>,
}

impl QueryNote {
    pub(super) fn new(level: usize, fields: Fields, spread: Spread) -> Self {
        let split_through = if spread.is_split() { Stage::Distinct } else { Stage::Nothing };
        let rows = spread.clone();
        Self {
            level,
            fields,
            origins: Vec::new(),
            spread,
            rows,
            split_through,
            is_correlated: false,
            is_grouped: false,
            buckets: Buckets::default(),
        }
    }
}

impl Binder<'_, '_> {
    pub fn query(&mut self, query: &Query) -> QueryNote {
        self.query_in(query, Order::Unseen)
    }

    pub fn query_in(&mut self, query: &Query, order: Order) -> QueryNote {
        self.levels.push(std::mem::take(&mut self.level));
        let is_inherited = self.levels.last_mut().is_some_and(|outer| std::mem::take(&mut outer.locked.next));
        let all = is_inherited || query.locks.iter().any(|lock| lock.tables.is_empty());
        self.level.locked =
            Locked { all, next: false, named: query.locks.iter().flat_map(|lock| lock.tables.clone()).collect() };
        let outermost_beside = std::mem::replace(&mut self.outermost, usize::MAX);
        let (first_cte, unrepeatable, start) =
            (self.ctes.len(), self.notes.unrepeatable.len(), self.found.graph.next());
        if let Some(with) = &query.with {
            self.with(with);
        }
        let mut note = match &query.body {
            Body::Select(select) => self.select(select, query, order),
            Body::Values(rows) => self.values(rows),
            Body::Sets { arms, kind } => self.sets(arms, *kind, query, order),
            Body::Change(change) => self.change(change, query.body_span),
        };
        self.limit(query, &mut note, start);
        self.close_ctes(first_cte);
        if !query.locks.is_empty() {
            self.notes.locking.push(query.span.start);
            self.notes.unrepeatable.push(query.span.start);
        }
        note.is_correlated = self.outermost < self.depth();
        if !query.locks.is_empty() && !query.order.is_empty() && !note.is_correlated && self.depth() > 1 {
            // Shards that ran it as part of the statement around it would lock in shard order.
            note.spread = Spread::Apart;
        }
        let may_differ = query.limit.is_set() || self.notes.unrepeatable.len() > unrepeatable;
        if may_differ && !note.is_correlated && !note.spread.is_split() {
            // Each shard could pick other rows or values, where one Postgres picks once.
            note.spread = Spread::Apart;
        }
        self.outermost = self.outermost.min(outermost_beside);
        self.level = self.levels.pop().unwrap_or_default();
        self.notes.queries.insert(query.span, note.clone());
        note
    }

    /// Binds a query whose rows another one reads.
    pub fn input(&mut self, query: &Query, order: Order) -> QueryNote {
        let note = self.query_in(query, order);
        QueryNote { spread: order.spread(note.spread, !query.order.is_empty()), ..note }
    }

    fn limit(&mut self, query: &Query, note: &mut QueryNote, start: Var) {
        if !matches!(query.body, Body::Select(_)) {
            self.level.namespaces = vec![Namespace::single(None, None, note.fields.clone())];
            self.exprs(query.order.iter().map(|sort| &sort.expr));
        }
        self.level.namespaces.clear();
        self.exprs(query.limit.exprs());
        let demands = std::mem::take(&mut self.level.demands);
        if !demands.is_empty() {
            note.spread = note.spread.clone().with(demands, start..self.found.graph.next());
        }
        match (note.spread.is_split(), query.limit.is_set()) {
            (true, true) => note.spread = Spread::Apart,
            (true, false) => note.split_through = Stage::Limit,
            _ => {}
        }
    }

    fn with(&mut self, with: &With) {
        let first = self.ctes.len();
        let declare = |binder: &mut Self, cte: &Cte| {
            let definition = if with.recursive { with.span } else { cte.span };
            binder.notes.ctes.push(CteNote {
                span: cte.span,
                definition,
                is_recursive: with.recursive,
                is_repeatable: true,
            });
            let field = |name: &String| Field { name: Some(name.clone()), var: binder.untyped() };
            let fields = Fields { list: cte.columns.iter().map(field).collect(), is_open: true };
            let (name, note) = (cte.name.clone(), binder.notes.ctes.len() - 1);
            binder.ctes.push(Named {
                name,
                note,
                fields,
                spread: Spread::Apart,
                outermost: usize::MAX,
                references: vec![],
            });
        };
        with.ctes.iter().filter(|_| with.recursive).for_each(|cte| declare(self, cte));
        for (at, cte) in with.ctes.iter().enumerate() {
            let before = (std::mem::replace(&mut self.outermost, usize::MAX), self.notes.unrepeatable.len());
            self.recursion = (with.recursive && !cte.tracks_path).then_some((cte.query.span, first + at));
            let note = self.query_in(&cte.query, Order::Seen);
            if !with.recursive {
                declare(self, cte);
            }
            let Some(named) = self.ctes.get_mut(first + at) else { continue };
            let picks_rows = cte.query.limit.is_set();
            self.notes.ctes[named.note].is_repeatable = self.notes.unrepeatable.len() == before.1 && !picks_rows;
            named.outermost = if note.is_correlated { self.outermost } else { usize::MAX };
            named.fields = note.fields;
            named.fields.rename(&cte.columns);
            named.fields.is_open |= cte.tracks_path;
            named.spread = Order::Seen.spread(note.spread, !cte.query.order.is_empty());
            self.outermost = self.outermost.min(before.0);
        }
    }

    /// A CTE's row matters only if it matters to one of its references.
    fn close_ctes(&mut self, first: usize) {
        for cte in self.ctes.split_off(first) {
            let note = &self.notes.ctes[cte.note];
            if note.is_recursive || !note.is_repeatable || cte.references.is_empty() {
                continue;
            }
            for (at, var) in cte.fields.vars().enumerate() {
                let readers = cte.references.iter().filter_map(|vars| vars.get(at)).map(|&var| Bound::Var(var));
                self.found.graph.bound(var, Bound::any_of(readers.collect()));
            }
        }
    }

    pub fn cte(&mut self, table: &Table) -> Option<(Fields, Spread)> {
        let at = self.ctes.iter().rposition(|cte| table.name.schema.is_none() && cte.name == table.name.name)?;
        self.spend(self.ctes[at].fields.list.len());
        let is_spent = self.is_spent();
        let (cte, graph) = (&mut self.ctes[at], &mut self.found.graph);
        let mut fields = if is_spent { Fields::default() } else { cte.fields.clone() };
        for field in &mut fields.list {
            let defined = field.var;
            field.var = graph.add(graph.typing(defined));
            graph.link(field.var, defined);
        }
        cte.references.push(fields.vars().collect());
        self.outermost = self.outermost.min(cte.outermost);
        self.notes.cte_uses.push((table.name_span.start, cte.note));
        if !self.notes.ctes[cte.note].is_repeatable {
            self.notes.unrepeatable.push(table.name_span.start);
        }
        let spread = cte.spread.renamed(cte.fields.vars().zip(fields.vars()));
        Some((fields, spread))
    }

    fn values(&mut self, rows: &[Vec<Expr>]) -> QueryNote {
        self.exprs(rows.iter().flatten());
        let is_open = rows.iter().flatten().any(expands);
        let width = rows.first().filter(|_| !is_open).map_or(0, Vec::len);
        let field = |at: usize| Field {
            name: Some(format!("column{}", at + 1)),
            var: self.computed(&rows.iter().map_while(|row| row.get(at)).collect::<Vec<_>>()),
        };
        let fields = Fields { list: (0..width).map(field).collect(), is_open };
        let next = self.found.graph.next();
        let spread = Spread::ANYWHERE.with(std::mem::take(&mut self.level.demands), next..next);
        QueryNote::new(self.depth(), fields, spread)
    }

    /// A column whose values are those of these expressions.
    pub fn computed(&mut self, exprs: &[&Expr]) -> Var {
        let of = self.common_key_type(exprs);
        let bounds = of.and_then(|of| exprs.iter().map(|expr| self.bound(expr, of)).collect());
        let var = self.keyed(bounds.as_ref().and(of));
        if let Some(bounds) = bounds {
            self.found.graph.bound(var, Bound::any_of(bounds));
        }
        var
    }

    pub fn common_key_type(&self, exprs: &[&Expr]) -> Option<KeyType> {
        let is_string =
            |expr: &&Expr| matches!(expr.kind, ExprKind::Value(at) if self.statement.kind(at) == Some(Kind::String));
        let typed = exprs.iter().find(|expr| !is_string(expr));
        let of = typed.map_or(Some(KeyType::Text), |expr| self.own_key_type(expr));
        let agrees = |expr: &&Expr| is_string(expr) || self.own_key_type(expr) == of;
        of.filter(|_| exprs.iter().all(agrees))
    }

    fn own_key_type(&self, expr: &Expr) -> Option<KeyType> {
        match &expr.kind {
            ExprKind::Cast(target) if !target.is_array => key_type(target),
            ExprKind::Value(at) if self.statement.kind(*at) == Some(Kind::Integer) => Some(KeyType::Integer),
            ExprKind::Value(at) => {
                let declared = self.context.parameter_types.get(self.statement.parameter(*at)?.checked_sub(1)?);
                KeyType::from_oid(*declared?)
            }
            _ => self.found.graph.key_type(self.var(expr)?),
        }
    }

    fn sets(&mut self, arms: &[Query], kind: SetKind, query: &Query, order: Order) -> QueryNote {
        let order = if kind == SetKind::Appended { order.through(query) } else { Order::Unseen };
        let arms: Vec<QueryNote> = match (self.recursion.take(), arms) {
            (Some((span, cte)), [first, step]) if span == query.span => self.recursive_arms(cte, first, step).into(),
            _ => arms.iter().map(|arm| self.input(arm, order)).collect(),
        };
        let mut fields = arms.first().map(|arm| arm.fields.clone()).unwrap_or_default();
        let mut keys = Vec::new();
        for (at, field) in fields.list.iter_mut().enumerate() {
            let inputs: Option<Vec<Var>> = arms.iter().map(|arm| arm.fields.at(at)).collect();
            let graph = &mut self.found.graph;
            let inputs = inputs.filter(|inputs| inputs.iter().all(|&input| graph.are_comparable(input, field.var)));
            let key_type = inputs.as_ref().and(graph.key_type(field.var));
            field.var = self.keyed(key_type);
            let Some(inputs) = inputs else { continue };
            inputs.iter().filter(|_| !query.limit.is_set()).for_each(|&input| self.found.graph.link(input, field.var));
            keys.extend(common_key(&arms, &inputs, field.var));
            self.found.graph.bound(field.var, Bound::any_of(inputs.into_iter().map(Bound::Var).collect()));
        }
        let next = self.found.graph.next();
        let spread = if !arms.iter().all(|arm| arm.spread.is_split()) {
            Spread::ANYWHERE.with(arms.into_iter().map(|arm| arm.spread).collect(), next..next)
        } else if kind == SetKind::Appended || keys.iter().any(|key| key.is_never_null) {
            Spread::Split(keys)
        } else {
            Spread::Apart
        };
        QueryNote::new(self.depth(), fields, spread)
    }
}

/// `var` as a key, if each arm's input to it is a key of the same colo.
fn common_key(arms: &[QueryNote], inputs: &[Var], var: Var) -> Option<KeyColumn> {
    let keys: Vec<KeyColumn> =
        arms.iter().zip(inputs).map(|(arm, &input)| arm.spread.key(input)).collect::<Option<_>>()?;
    let colo = keys.first()?.colo;
    let is_never_null = keys.iter().all(|key| key.is_never_null);
    keys.iter().all(|key| key.colo == colo).then_some(KeyColumn { var, colo, is_never_null })
}
