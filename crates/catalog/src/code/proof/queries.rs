//! Proves that one query uses only this shard's rows. One table, the *driver*, may be left untied (free to have any
//! key) if the keys of all the others are tied to its key.
//!
//! The result is then a `Part`: it has all the rows for each key of this shard, and none for other keys. That is enough
//! if an enclosing query ties it, or if every other shard does the same work for its own keys.

use super::scope::{FromColumn, FromItem, Part, QueryLevel, Scope, Tie, Value};
use super::sources::Constraints;
use super::{Argument, Firing, Invocation, Unproved};
use crate::FunctionKind;
use crate::code::Resolver;
use crate::phrases::QualifiedName;
use shardwire_sql::parse::{Body, Call, Distinct, Expr, ExprKind, Item, Query, Select, SetKind, Sublink, With};

/// Postgres's own limit. Without it, CTEs that each select `*` from the last one twice would double without end.
const MOST_COLUMNS: usize = 1664;

pub type Proof<T> = Result<T, Unproved>;

/// What a query returns.
#[derive(Clone, Default)]
pub struct QueryOutput {
    pub source: FromItem,
    /// Its first column, which may be a whole row.
    pub first: Value,
}

pub struct Prover<'s, 'a> {
    pub scope: Scope<'s, 'a>,
    pub firing: Option<Firing<'a>>,
    /// The CTEs in scope, innermost last.
    pub ctes: Vec<(String, FromItem)>,
    /// The query's calls of functions that use sharded tables, which are still to be proved.
    pub calls: Vec<Invocation>,
    /// A table without `NOT NULL` on its key, into which the query inserts.
    pub nullable_target: Option<String>,
    /// Whether it is correct for each shard to run the statement on its own rows only.
    pub may_share: bool,
    /// How many more views may be read.
    pub views_left: usize,
    /// Whether the innermost query has an aggregate, and whether it has a window function.
    pub folds: Folds,
}

#[derive(Clone, Copy, Default)]
pub struct Folds {
    aggregate: bool,
    window: bool,
}

const MOST_VIEWS: usize = 32;

impl QueryOutput {
    pub fn unknown() -> Self {
        Self { source: FromItem { is_open: true, ..FromItem::default() }, first: Value::Unknown }
    }
}

impl Part {
    pub fn unproved(&self) -> Unproved {
        Unproved::Untied(self.table.clone())
    }
}

impl<'s, 'a> Prover<'s, 'a> {
    pub fn new(scope: Scope<'s, 'a>, firing: Option<Firing<'a>>) -> Self {
        let (ctes, calls, folds) = Default::default();
        Self { scope, firing, ctes, calls, nullable_target: None, may_share: false, views_left: MOST_VIEWS, folds }
    }

    pub fn statement(&mut self, query: &Query, may_share: bool) -> Proof<QueryOutput> {
        self.may_share = may_share;
        let rows = self.query(query)?;
        self.check_shared(rows.source.part.as_ref())?;
        Ok(rows)
    }

    /// Fails for a result that has only this shard's rows, unless the other shards run the statement on the rest.
    pub fn check_shared(&self, part: Option<&Part>) -> Proof<()> {
        part.filter(|part| !(part.is_covered && self.may_share)).map_or(Ok(()), |part| Err(part.unproved()))
    }

    pub fn query(&mut self, query: &Query) -> Proof<QueryOutput> {
        let (ctes, folds) = (self.ctes.len(), std::mem::take(&mut self.folds));
        query.with.iter().try_for_each(|with| self.with(with))?;
        query.limit.exprs().try_for_each(|limit| self.expr(limit))?;
        let calls = self.calls.len();
        self.scope.levels.push(QueryLevel::default());
        let rows = match &query.body {
            Body::Select(select) => self.select(select, query)?,
            Body::Values(rows) => self.values(rows)?,
            Body::Sets { arms, kind } => self.sets(arms, *kind)?,
            Body::Change(change) => self.change(change)?,
        };
        if !matches!(query.body, Body::Select(_)) {
            query.order.iter().try_for_each(|sort| self.expr(&sort.expr))?;
        }
        self.scope.levels.pop();
        self.ctes.truncate(ctes);
        self.folds = folds;
        match &rows.source.part {
            // A function could act on each of the rows before an enclosing query picks some.
            Some(part) if query.limit.is_set() || !part.is_covered && self.calls.len() > calls => Err(part.unproved()),
            _ => Ok(rows),
        }
    }

    fn with(&mut self, with: &With) -> Proof<()> {
        if with.recursive {
            self.ctes.extend(with.ctes.iter().map(|cte| (cte.name.clone(), QueryOutput::unknown().source)));
        }
        for cte in &with.ctes {
            let mut source = self.query(&cte.query)?.source;
            if let Some(part) = source.part.as_ref().filter(|_| with.recursive) {
                return Err(part.unproved());
            }
            source.rename(&cte.columns);
            source.is_open |= cte.tracks_path;
            self.ctes.push((cte.name.clone(), source));
        }
        Ok(())
    }

    fn select(&mut self, select: &Select, query: &Query) -> Proof<QueryOutput> {
        let mut constraints = Constraints::default();
        select.from.iter().try_for_each(|from| self.add_from(from, &mut constraints))?;
        constraints.filter(select.filter.as_ref());
        let part = self.tie(&constraints)?;
        let windows = select.windows.iter().flat_map(|(_, window)| window.exprs());
        let others = select.group.iter().flat_map(|group| group.exprs()).chain(&select.having).chain(windows);
        let mut others = others.chain(select.distinct.exprs()).chain(query.order.iter().map(|sort| &sort.expr));
        others.try_for_each(|expr| self.expr(expr))?;
        let rows = self.items(&select.items, part)?;
        let Some(part) = &rows.source.part else { return Ok(rows) };
        let is_key = |expr: &Expr| {
            let position = matches!(expr.kind, ExprKind::Value(_)).then(|| self.scope.code.slice(expr.span.range()));
            match position.and_then(|text| text.parse::<usize>().ok()) {
                Some(position) => part.keys.contains(&position.wrapping_sub(1)),
                None => matches!(self.scope.value(expr), Value::Key(_, tie) if tie == self.driver()),
            }
        };
        let groups_by_key = match &select.group {
            Some(group) => group.in_sets.is_empty() && group.always.iter().any(is_key),
            None => !self.folds.aggregate && select.having.is_none(),
        };
        let is_distinct_by_key = match select.distinct {
            Distinct::No => true,
            Distinct::Rows => !part.keys.is_empty(),
            Distinct::On(_) => false,
        };
        if groups_by_key && is_distinct_by_key && !self.folds.window { Ok(rows) } else { Err(part.unproved()) }
    }

    pub fn driver(&self) -> Tie {
        Tie::Driver(self.scope.levels.len())
    }

    /// The output columns of the innermost query. `part` is its driver, if it has one.
    pub fn items(&mut self, items: &[Item], part: Option<Part>) -> Proof<QueryOutput> {
        let mut rows = QueryOutput::default();
        for Item { expr, alias } in items {
            self.expr(expr)?;
            self.append(&mut rows.source, expr, alias.clone());
        }
        let is_plain = |item: &&Item| !matches!(item.expr.kind, ExprKind::Star(..) | ExprKind::Field(None));
        rows.first = items.first().filter(is_plain).map(|item| self.scope.value(&item.expr)).unwrap_or_default();
        let driver = Some(self.driver());
        let mut keys = Vec::new();
        for (at, field) in rows.source.fields.iter_mut().enumerate().filter(|(_, field)| field.tie == driver) {
            field.tie = None;
            keys.push(at);
        }
        rows.source.part = part.map(|part| Part { keys, ..part });
        Ok(rows)
    }

    /// Adds the columns that an expression expands to. Once it is not known how many there are, later ones are left
    /// out.
    pub fn append(&self, output: &mut FromItem, expr: &Expr, alias: Option<String>) {
        let rows = match &expr.kind {
            ExprKind::Star(path, _) if path.is_empty() => {
                let sources = self.scope.levels.last().into_iter().flat_map(|level| &level.sources);
                let is_reordered = sources.clone().any(|source| !source.merged.is_empty());
                sources.map(|source| if is_reordered { Value::Unknown } else { source.row() }).collect()
            }
            ExprKind::Star(path, _) => vec![self.scope.row(path).unwrap_or_else(|| self.scope.value(expr))],
            ExprKind::Field(None) => vec![self.scope.value(expr)],
            _ => vec![Value::Row(vec![FromColumn::of(alias.or_else(|| output_name(expr)), &self.scope.value(expr))])],
        };
        for row in rows {
            match row {
                Value::Row(fields) if !output.is_open && output.fields.len() + fields.len() <= MOST_COLUMNS => {
                    output.fields.extend(fields)
                }
                _ => output.is_open = true,
            }
        }
        self.keep_types(output, expr);
    }

    /// A column that is not tied yet may be tied by an enclosing query, which needs to know its type.
    fn keep_types(&self, output: &mut FromItem, expr: &Expr) {
        if let (ExprKind::Column(path, _), Some(field), false) = (&expr.kind, output.fields.last_mut(), output.is_open)
        {
            field.key_type = field.key_type.or_else(|| self.scope.key_type(path));
        }
    }

    fn values(&mut self, rows: &[Vec<Expr>]) -> Proof<QueryOutput> {
        let mut sources = Vec::new();
        for row in rows {
            let mut source = FromItem::default();
            for expr in row {
                self.expr(expr)?;
                self.append(&mut source, expr, None);
            }
            source.fields.iter_mut().zip(1..).for_each(|(field, number)| field.name = Some(format!("column{number}")));
            sources.push(source);
        }
        Ok(QueryOutput {
            source: sources.into_iter().reduce(FromItem::union).unwrap_or_default(),
            first: Value::Unknown,
        })
    }

    fn sets(&mut self, arms: &[Query], kind: SetKind) -> Proof<QueryOutput> {
        let sources = arms.iter().map(|arm| Ok(self.query(arm)?.source)).collect::<Proof<Vec<_>>>()?;
        if let Some(part) = sources.iter().find_map(|source| source.part.as_ref())
            && (kind != SetKind::Appended || sources.iter().any(|source| source.part.is_none()))
        {
            return Err(part.unproved());
        }
        Ok(QueryOutput {
            source: sources.into_iter().reduce(FromItem::union).unwrap_or_default(),
            first: Value::Unknown,
        })
    }

    /// Proves a condition, whose NULL acts like false. So `key IN (SELECT key ..)` needs only this shard's rows.
    pub fn condition(&mut self, condition: &Expr) -> Proof<()> {
        match (&condition.kind, &condition.args[..]) {
            (ExprKind::And | ExprKind::Or, parts) => parts.iter().try_for_each(|part| self.condition(part)),
            (ExprKind::Subquery(Sublink::In, query), [tested]) => {
                self.expr(tested)?;
                let rows = self.query(query)?.source;
                let listed = rows.fields.first().and_then(|field| field.key_type);
                let is_tied = matches!(self.scope.value(tested), Value::Key(key_type, _) if Some(key_type) == listed);
                rows.part
                    .filter(|part| !(is_tied && part.keys.contains(&0)))
                    .map_or(Ok(()), |part| Err(part.unproved()))
            }
            _ => self.expr(condition),
        }
    }

    /// Proves the subqueries of an expression, and notes its calls.
    pub fn expr(&mut self, expr: &Expr) -> Proof<()> {
        let mut pending = vec![expr];
        while let Some(expr) = pending.pop() {
            pending.extend(expr.children());
            match &expr.kind {
                ExprKind::Subquery(_, query) => {
                    self.query(query)?.source.part.map_or(Ok(()), |part| Err(part.unproved()))?;
                }
                ExprKind::Call(call) => self.call(call, &expr.args)?,
                _ => {}
            }
        }
        Ok(())
    }

    fn call(&mut self, call: &Call, args: &[Expr]) -> Proof<()> {
        let name = QualifiedName { schema: call.name.schema.clone(), name: call.name.name.clone() };
        self.folds.window |= call.over.is_some();
        self.folds.aggregate |= matches!(name.name.as_str(), "json_arrayagg" | "json_objectagg");
        for function in Resolver(self.scope.catalog).functions(&name) {
            self.folds.aggregate |= function.kind == FunctionKind::Aggregate;
            let may_be_meant = !call.order.is_empty() || function.argument_counts.contains(&args.len());
            if !may_be_meant || !function.reach.touches().sharded {
                continue;
            }
            if function.is_built_in() || function.kind == FunctionKind::Aggregate {
                return Err(Unproved::Unreadable(format!("function \"{}\"", function.name)));
            }
            let arguments = args.iter().map(|arg| {
                let (code, before) = (&self.scope.code, arg.span.start.wrapping_sub(1));
                let is_named = code.is_symbol(before, "=>") || code.is_symbol(before, ":=");
                let name = code.name(before.wrapping_sub(1)).filter(|_| is_named).map(String::from);
                Argument { name, value: self.scope.value(arg).passed() }
            });
            self.calls.push(Invocation { function: function.oid, arguments: arguments.collect() });
        }
        Ok(())
    }
}

fn output_name(mut expr: &Expr) -> Option<String> {
    loop {
        match (&expr.kind, expr.args.first()) {
            (ExprKind::Column(path, _), _) => return path.last().cloned(),
            (ExprKind::Field(name), _) => return name.clone(),
            (ExprKind::Call(call), _) => return Some(call.name.name.clone()),
            (ExprKind::Cast(_) | ExprKind::Collate(_) | ExprKind::Subscript, Some(inner)) => expr = inner,
            _ => return None,
        }
    }
}
