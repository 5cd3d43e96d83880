//! Walks a syntax tree without knowing its clauses.

use super::{Action, Body, Change, Condition, Expr, ExprKind, From, Item, MergeAction, Query, Select, Table};

/// A node that may have others inside it.
#[derive(Clone, Copy)]
pub enum Part<'a> {
    Query(&'a Query),
    From(&'a From),
    Expr(&'a Expr),
}

impl<'a> Part<'a> {
    /// The nodes directly inside this one.
    pub fn children(self) -> Vec<Self> {
        let mut parts = Children(Vec::new());
        match self {
            Self::Query(query) => parts.query(query),
            Self::From(From::Table(table)) => parts.exprs(&table.sample),
            Self::From(From::Subquery { query, .. }) => parts.0.push(Self::Query(query)),
            Self::From(From::Functions { calls, .. }) => parts.exprs(calls),
            Self::From(From::Join(join)) => {
                parts.0.extend([Self::From(&join.left), Self::From(&join.right)]);
                if let Condition::On(condition) = &join.condition {
                    parts.exprs([condition]);
                }
            }
            Self::Expr(expr) => {
                parts.exprs(expr.children());
                if let ExprKind::Subquery(_, query) = &expr.kind {
                    parts.0.push(Self::Query(query));
                }
            }
        }
        parts.0
    }

    /// This node and all inside it. Each comes before its children.
    pub fn walk(self) -> impl Iterator<Item = Self> {
        let mut pending = vec![self];
        std::iter::from_fn(move || {
            let part = pending.pop()?;
            pending.extend(part.children().into_iter().rev());
            Some(part)
        })
    }

    pub fn exprs(self) -> impl Iterator<Item = &'a Expr> {
        self.walk().filter_map(|part| if let Self::Expr(expr) = part { Some(expr) } else { None })
    }

    pub fn queries(self) -> impl Iterator<Item = &'a Query> {
        self.walk().filter_map(|part| if let Self::Query(query) = part { Some(query) } else { None })
    }

    pub fn sources(self) -> impl Iterator<Item = &'a From> {
        self.walk().filter_map(|part| if let Self::From(from) = part { Some(from) } else { None })
    }

    /// The tables, views and CTEs that are read. The target of a data change is not among them.
    pub fn tables(self) -> impl Iterator<Item = &'a Table> {
        self.sources().filter_map(|from| if let From::Table(table) = from { Some(table) } else { None })
    }

    pub fn changes(self) -> impl Iterator<Item = &'a Change> {
        self.queries().filter_map(Query::change)
    }
}

impl Query {
    pub fn change(&self) -> Option<&Change> {
        if let Body::Change(change) = &self.body { Some(change) } else { None }
    }

    pub fn select(&self) -> Option<&Select> {
        if let Body::Select(select) = &self.body { Some(select) } else { None }
    }

    /// Its own select list, or `RETURNING` list.
    pub fn items(&self) -> &[Item] {
        match &self.body {
            Body::Select(select) => &select.items,
            Body::Change(change) => &change.returning,
            Body::Values(_) | Body::Sets { .. } => &[],
        }
    }
}

struct Children<'a>(Vec<Part<'a>>);

impl<'a> Children<'a> {
    fn exprs(&mut self, exprs: impl IntoIterator<Item = &'a Expr>) {
        self.0.extend(exprs.into_iter().map(Part::Expr));
    }

    fn query(&mut self, query: &'a Query) {
        self.0.extend(query.with.iter().flat_map(|with| &with.ctes).map(|cte| Part::Query(&cte.query)));
        match &query.body {
            Body::Select(select) => self.select(select),
            Body::Values(rows) => self.exprs(rows.iter().flatten()),
            Body::Sets { arms, .. } => self.0.extend(arms.iter().map(Part::Query)),
            Body::Change(change) => self.action(&change.action),
        }
        self.exprs(query.items().iter().map(|item| &item.expr));
        self.exprs(query.order.iter().map(|sort| &sort.expr).chain(query.limit.exprs()));
    }

    fn select(&mut self, select: &'a Select) {
        self.0.extend(select.from.iter().map(Part::From));
        self.exprs(select.filter.iter().chain(select.group.iter().flat_map(|group| group.exprs())));
        self.exprs(select.having.iter().chain(select.windows.iter().flat_map(|(_, window)| window.exprs())));
        self.exprs(select.distinct.exprs());
    }

    fn action(&mut self, action: &'a Action) {
        match action {
            Action::Insert { source, upsert, .. } => {
                self.0.extend(source.iter().map(Part::Query));
                self.exprs(upsert.iter().flat_map(|it| it.set.iter().map(|set| &set.value).chain(&it.filter)));
            }
            Action::Update { set, from, filter } => {
                self.0.extend(from.iter().map(Part::From));
                self.exprs(filter.iter().chain(set.iter().map(|set| &set.value)));
            }
            Action::Delete { using, filter } => {
                self.0.extend(using.iter().map(Part::From));
                self.exprs(filter);
            }
            Action::Merge { source, on, arms } => {
                self.0.push(Part::From(source));
                self.exprs([on]);
                for arm in arms {
                    self.exprs(&arm.condition);
                    match &arm.action {
                        MergeAction::Insert { values, .. } => self.exprs(values),
                        MergeAction::Update(set) => self.exprs(set.iter().map(|set| &set.value)),
                        MergeAction::Delete | MergeAction::Nothing => {}
                    }
                }
            }
        }
    }
}
