//! Runs a statement whose calls are all in its select list or its `RETURNING` list.
//!
//! The statement first runs with the values that those items need in their place. Each item is then computed for each
//! row, in the order of the rows, and only for those that pass the `LIMIT`.

use super::calls::{Calls, is_over_rows, returns_set};
use super::expression::Draft;
use crate::routine::machine::Machine;
use crate::routine::value::{DataType, Field, Row, Table, Value};
use shardwire_base::error::{Error, Result};
use shardwire_planner::{Edits, item_name};
use shardwire_sql::parse::{Distinct, Expr, ExprKind, Item, Part, Span, Sublink};
use shardwire_txn::transaction::Transaction;

pub struct ItemPlan<'c> {
    /// The items with calls, each with its tokens through its alias.
    items: Vec<(&'c Item, Span)>,
    /// The parts of those items that the rows supply.
    leaves: Vec<&'c Expr>,
    /// The statement is nothing but a select list.
    pub is_one_row: bool,
}

/// The result of the statement without its calls.
pub struct Staged {
    pub table: Table,
    /// For each output column, which of the plan's items gives it, if one does.
    layout: Vec<Option<usize>>,
}

impl<'c> ItemPlan<'c> {
    pub fn of(calls: &'c Calls, txn: &Transaction) -> Option<Self> {
        let (query, select) = (&calls.tree, calls.tree.select());
        let (all, end) = (query.items(), select.map_or(query.body_span.end, |select| select.items_end));
        let ends = all.iter().skip(1).map(|next| next.expr.span.start - 1).chain([end]);
        let items = all.iter().zip(ends).map(|(item, end)| (item, Span::new(item.expr.span.start, end)));
        let items: Vec<_> = items.filter(|(item, _)| calls.has_any(item.expr.span)).collect();
        let is_one_row = select.is_some() && query.with.is_none() && query.span.end == end;
        let mut plan = Self { items, leaves: Vec::new(), is_one_row };
        let inside: usize = plan.items.iter().map(|(_, span)| calls.within(*span).len()).sum();
        if inside < calls.sites.len()
            || !plan.items.clone().iter().all(|(item, _)| plan.add_leaves(&item.expr, calls, txn))
        {
            return None;
        }
        let has_set = |expr: &Expr| expr.any(&|part| returns_set(part, txn));
        let makes_rows =
            plan.items.iter().any(|(item, _)| item.expr.any(&|it| returns_set(it, txn) && calls.has_any(it.span)));
        let plain = all.iter().map(|item| &item.expr).filter(|expr| !calls.has_any(expr.span));
        let is_repeatable = calls.sites.iter().all(|site| site.is_repeatable);
        let is_blocked = (makes_rows && (query.limit.is_set() || plain.chain(plan.leaves.iter().copied()).any(has_set)))
            // Postgres also computes the rows that an offset skips.
            || (query.limit.offset.is_some() && !is_repeatable)
            || select.is_some_and(|select| matches!(select.distinct, Distinct::Rows))
            || plan.is_referred_to(calls);
        (!is_blocked).then_some(plan)
    }

    /// Whether `ORDER BY`, `GROUP BY` or `DISTINCT ON` may name one of the items.
    fn is_referred_to(&self, calls: &Calls) -> bool {
        let (query, statement) = (&calls.tree, calls.statement());
        let clauses = query
            .select()
            .into_iter()
            .flat_map(|it| it.group.iter().flat_map(|group| group.exprs()).chain(it.distinct.exprs()));
        let has_star =
            query.items().iter().any(|item| matches!(item.expr.kind, ExprKind::Star(..) | ExprKind::Field(None)));
        query.order.iter().map(|sort| &sort.expr).chain(clauses).any(|expr| match &expr.kind {
            ExprKind::Column(parts, _) => {
                self.items.iter().any(|(item, _)| item_name(item).is_some_and(|name| parts[..] == [name]))
            }
            ExprKind::Value(at) => statement.spelling(*at).parse::<usize>().is_ok_and(|number| {
                has_star || query.items().get(number.wrapping_sub(1)).is_some_and(|item| calls.has_any(item.expr.span))
            }),
            _ => false,
        })
    }

    /// Returns false if the expression cannot be computed from values of its row.
    fn add_leaves(&mut self, expr: &'c Expr, calls: &Calls, txn: &Transaction) -> bool {
        let (has_calls, text) = (calls.has_any(expr.span), |expr: &Expr| calls.statement().slice(expr.span.range()));
        let mut grouped =
            calls.tree.select().into_iter().flat_map(|select| &select.group).flat_map(|group| group.exprs());
        // With no row to refer to, a subquery can stay, where it runs only if it is reached.
        let may_stay = self.is_one_row && calls.sites.iter().all(|site| site.is_repeatable);
        let is_leaf = match &expr.kind {
            ExprKind::Subquery(_, query) if self.is_one_row && (may_stay || calls.has_any(query.span)) => false,
            ExprKind::Subquery(Sublink::Quantified, _) | ExprKind::Star(..) => return false,
            ExprKind::Loose(_) if !self.is_one_row => return false,
            ExprKind::Column(..) | ExprKind::Subquery(..) => true,
            ExprKind::Value(_) => false,
            _ => {
                is_over_rows(expr, txn)
                    || (!has_calls && (returns_set(expr, txn) || grouped.any(|key| text(key) == text(expr))))
            }
        };
        if is_leaf {
            self.leaves.push(expr);
            return !has_calls;
        }
        let is_call = matches!(expr.kind, ExprKind::Call(_));
        expr.children().all(|child| match child.kind {
            ExprKind::Star(..) if is_call => {
                self.leaves.push(child);
                true
            }
            _ => self.add_leaves(child, calls, txn),
        })
    }
}

fn placeholder(at: usize) -> String {
    format!("shardwire.item {at}")
}

impl Machine<'_> {
    pub(super) async fn run_items(&mut self, calls: &Calls, plan: &ItemPlan<'_>, max_rows: u32) -> Result<Table> {
        let mut draft = Draft::new(calls, self.host.state());
        let staged = Box::pin(self.stage(&mut draft, plan)).await?;
        let mut result = Table::new(calls.columns.clone(), self.txn());
        for row in &staged.table.rows {
            if max_rows > 0 && result.rows.len() >= max_rows as usize {
                break;
            }
            self.add_rows(&mut draft, plan, &staged, row, &mut result).await?;
        }
        result.tag =
            if calls.tree.change().is_some() { staged.table.tag } else { format!("SELECT {}", result.rows.len()) };
        Ok(result)
    }

    pub(super) async fn stage(&mut self, draft: &mut Draft<'_>, plan: &ItemPlan<'_>) -> Result<Staged> {
        let (calls, statement) = (draft.calls, draft.calls.statement());
        if plan.is_one_row && plan.leaves.is_empty() && plan.items.len() == calls.tree.items().len() {
            let mut table = Table::new(Vec::new(), self.txn());
            return table
                .push(Vec::new())
                .map(|()| Staged { table, layout: (0..plan.items.len()).map(Some).collect() });
        }
        let mut edits = Edits::default();
        for (at, (_, span)) in plan.items.iter().enumerate() {
            edits.replace(*span, format!("NULL AS \"{}\"", placeholder(at)));
        }
        let leaves = plan.leaves.iter().map(|leaf| match (&leaf.kind, statement.slice(leaf.span.range())) {
            (ExprKind::Star(..), row) => format!(", COALESCE({row}) AS \"shardwire.value\""),
            (_, sql) => format!(", {sql} AS \"shardwire.value\""),
        });
        edits.insert(
            calls.tree.select().map_or(calls.tree.body_span.end, |it| it.items_end),
            leaves.collect::<String>(),
        );
        let table = self.run(&calls.arguments.with(edits.apply(&statement)), 0).await?;
        draft.writers = calls.targets(self.txn());
        if table.rows.len() > 1
            && calls.tree.change().is_some()
            && self.catalog().may_see_writes(&calls.volatile(), &draft.writers)
        {
            return Err(sees_own_rows());
        }
        let outputs = table.columns.iter().take(table.columns.len().saturating_sub(plan.leaves.len()));
        let layout = outputs.map(|column| (0..plan.items.len()).find(|&at| column.name == placeholder(at))).collect();
        Ok(Staged { table, layout })
    }

    /// Computes the items for one staged row. That gives several rows, or none, if an item returns a set.
    pub(super) async fn add_rows(
        &mut self,
        draft: &mut Draft<'_>,
        plan: &ItemPlan<'_>,
        staged: &Staged,
        row: &Row,
        result: &mut Table,
    ) -> Result<()> {
        self.check_interrupts().await?;
        draft.clear();
        let (catalog, given) = (self.catalog(), Value::all_of(&staged.table.columns, row.clone()));
        for (leaf, value) in plan.leaves.iter().zip(given.iter().skip(staged.layout.len())) {
            draft.put(leaf.span, value, &catalog)?;
        }
        // Each item's value if it is at hand, and the type that a lone call has given it.
        let (mut values, mut asked) = (Vec::<(Option<Value>, Option<DataType>)>::new(), Vec::new());
        for (item, _) in &plan.items {
            if let Some(site) = draft.calls.site(&item.expr) {
                let table = self.call_site(draft, &item.expr, site).await?;
                let value = Some(table.value()).filter(|_| !site.definition().returns_set);
                if value.is_none() {
                    let texts = draft.arguments.array(table.rows.iter().map(|row| row.first()?.as_deref()));
                    asked.push(format!("pg_catalog.unnest({texts})"));
                }
                values.push((value, Some(table.value().data_type)));
                continue;
            }
            self.reduce(draft, &item.expr).await?;
            let value = draft.known(item.expr.span);
            asked.extend(value.is_none().then(|| draft.sql(item.expr.span)));
            values.push((value, None));
        }
        let computed = match asked.is_empty() {
            true => vec![Vec::new()],
            false => self.run(&draft.arguments.with(format!("SELECT {}", asked.join(", "))), 0).await?.rows,
        };
        for (Field { data_type, .. }, at) in result.columns.iter_mut().zip(&staged.layout) {
            let fields = at.and_then(|at| values.get(at)?.1.as_ref()?.fields.clone());
            data_type.fields = fields.or(data_type.fields.take());
        }
        for computed in computed {
            let mut computed = computed.into_iter();
            let texts: Row = values
                .iter()
                .map(|(value, _)| value.as_ref().map_or_else(|| computed.next().flatten(), |it| it.text.clone()))
                .collect();
            let column = |(at, item): (usize, &Option<usize>)| {
                item.map_or(row.get(at), |item| texts.get(item)).cloned().flatten()
            };
            result.push(staged.layout.iter().enumerate().map(column).collect())?;
        }
        Ok(())
    }
}

/// The refusal of a write of several rows, between which a volatile function would have to run.
pub fn sees_own_rows() -> Error {
    Error::refused(
        "a volatile function that needs several shards reads the table that its statement is changing",
        "Change one row in each statement. If the function should see the rows as they were, declare it STABLE.",
    )
}

/// Whether the expression may depend on a row of a query around it.
pub fn refers_to_rows(expr: &Expr, txn: &Transaction) -> bool {
    Part::Expr(expr)
        .exprs()
        .any(|part| matches!(part.kind, ExprKind::Column(..) | ExprKind::Star(..)) || is_over_rows(part, txn))
}
