//! The parts that stand directly inside a query.

use shardwire_sql::parse::*;

#[derive(Clone, Copy)]
pub enum Part<'q> {
    Table(&'q Table),
    /// A subquery in `FROM`.
    Derived(&'q Query),
    Cte(&'q Cte),
    /// An arm of a set operation or the source of an insert, whose untyped literals take their types from outside.
    Arm(SetKind, &'q Query),
    /// A subquery in an expression.
    Sublink(Sublink, &'q Query),
}

impl<'q> Part<'q> {
    pub fn query(self) -> Option<&'q Query> {
        match self {
            Self::Table(_) => None,
            Self::Cte(cte) => Some(&cte.query),
            Self::Derived(query) | Self::Arm(_, query) | Self::Sublink(_, query) => Some(query),
        }
    }
}

/// Leaves out the CTEs, and the target of a data change.
pub fn parts(query: &Query) -> Vec<Part<'_>> {
    let mut found = Parts::default();
    match &query.body {
        Body::Select(select) => {
            select.from.iter().for_each(|from| found.from(from));
            found.exprs(select.filter.iter().chain(select_exprs(select)));
        }
        Body::Values(rows) => found.exprs(rows.iter().flatten()),
        Body::Sets { arms, kind } => found.0.extend(arms.iter().map(|arm| Part::Arm(*kind, arm))),
        Body::Change(change) => found.change(change),
    }
    found.exprs(query.order.iter().map(|sort| &sort.expr).chain(query.limit.exprs()));
    found.0
}

pub fn ctes(query: &Query) -> &[Cte] {
    query.with.as_ref().map_or(&[], |with| &with.ctes)
}

/// The expressions of a `SELECT` that are evaluated after `FROM` and `WHERE`.
pub fn select_exprs(select: &Select) -> impl Iterator<Item = &Expr> {
    let items = select.items.iter().map(|item| &item.expr);
    let windows = select.windows.iter().flat_map(|(_, window)| window.exprs());
    let groups = select.group.iter().flat_map(Group::exprs);
    select.distinct.exprs().iter().chain(items).chain(groups).chain(&select.having).chain(windows)
}

/// The tables that a `FROM` list names, outside subqueries.
pub fn tables(list: &[From]) -> impl Iterator<Item = &Table> {
    let mut found = Parts::default();
    list.iter().for_each(|from| found.from(from));
    found.0.into_iter().filter_map(|part| if let Part::Table(table) = part { Some(table) } else { None })
}

#[derive(Default)]
struct Parts<'q>(Vec<Part<'q>>);

impl<'q> Parts<'q> {
    fn exprs(&mut self, exprs: impl IntoIterator<Item = &'q Expr>) {
        exprs.into_iter().for_each(|expr| self.expr(expr));
    }

    fn expr(&mut self, expr: &'q Expr) {
        expr.children().for_each(|child| self.expr(child));
        if let ExprKind::Subquery(sublink, query) = &expr.kind {
            self.0.push(Part::Sublink(*sublink, query));
        }
    }

    fn from(&mut self, from: &'q From) {
        match from {
            From::Table(table) => {
                self.0.push(Part::Table(table));
                self.exprs(&table.sample);
            }
            From::Subquery { query, .. } => self.0.push(Part::Derived(query)),
            From::Functions { calls, .. } => self.exprs(calls),
            From::Join(join) => {
                self.from(&join.left);
                self.from(&join.right);
                if let Condition::On(on) = &join.condition {
                    self.expr(on);
                }
            }
        }
    }

    fn assignments(&mut self, set: &'q [Assignment]) {
        self.exprs(set.iter().map(|assignment| &assignment.value));
    }

    fn change(&mut self, change: &'q Change) {
        match &change.action {
            Action::Insert { source, upsert, .. } => {
                self.0.extend(source.iter().map(|source| Part::Arm(SetKind::Appended, source)));
                upsert.iter().for_each(|upsert| self.assignments(&upsert.set));
                self.exprs(upsert.iter().flat_map(|upsert| &upsert.filter));
            }
            Action::Update { set, from, filter } => {
                self.assignments(set);
                from.iter().for_each(|from| self.from(from));
                self.exprs(filter);
            }
            Action::Delete { using, filter } => {
                using.iter().for_each(|from| self.from(from));
                self.exprs(filter);
            }
            Action::Merge { source, on, arms } => {
                self.from(source);
                self.exprs(arms.iter().flat_map(|arm| &arm.condition).chain([on]));
                for arm in arms {
                    match &arm.action {
                        MergeAction::Insert { values, .. } => self.exprs(values),
                        MergeAction::Update(set) => self.assignments(set),
                        MergeAction::Delete | MergeAction::Nothing => {}
                    }
                }
            }
        }
        self.exprs(change.returning.iter().map(|item| &item.expr));
    }
}

/// Calls `visit` for every part at any depth, and goes inside those for which it returns true.
pub fn descend<'q>(query: &'q Query, visit: &mut dyn FnMut(Part<'q>) -> bool) {
    for part in ctes(query).iter().map(Part::Cte).chain(parts(query)) {
        if let (true, Some(inner)) = (visit(part), part.query()) {
            descend(inner, visit);
        }
    }
}
