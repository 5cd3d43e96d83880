//! `ctid` and `tableoid` mean something only on their own shard, where other rows and tables have the same values.
//!
//! Each use counts against a plan over several shards, until what is around it shows that it is safe.

use super::{Analysis, Binder, SYSTEM_COLUMNS};
use shardwire_base::error::Error;
use shardwire_sql::lexer::Statement;
use shardwire_sql::parse::{Expr, ExprKind};

impl Analysis<'_> {
    pub fn physical_refusal(&self) -> Option<Error> {
        (self.physical_uses > 0 && (!self.scans.is_empty() || self.findings.writes_reference)).then(|| {
            Error::refused(
                "ctid and tableoid cannot be compared across shards",
                "Use the primary key, pair ctid with the shard key as in (key, ctid) IN (..), or cast tableoid to regclass.",
            )
        })
    }
}

impl Binder<'_, '_> {
    /// For an expression that was just bound.
    pub fn count_physical_uses(&mut self, expr: &Expr) {
        if let ExprKind::Column(parts, span) = &expr.kind
            && SYSTEM_COLUMNS.iter().any(|name| self.is_system_column(expr, name))
            && self.may_search(self.notes.tables.len() * self.names_in_scope())
            && let Some(table) = self.table_of_system_column(&parts[..parts.len() - 1])
        {
            self.notes.system_columns.push((*span, table));
        }
        let is_physical = |expr: &Expr| self.is_system_column(expr, "ctid") || self.is_system_column(expr, "tableoid");
        let is_table = |expr: &Expr| matches!(&expr.kind, ExprKind::Cast(to) if to.name.is_built_in("regclass"));
        let is_key =
            |expr: &Expr| self.var(expr).is_some_and(|var| self.found.scans.iter().any(|scan| scan.key == var));
        let (is_use, inside) = (is_physical(expr), expr.args.iter().filter(|inner| is_physical(inner)).count());
        let is_safe = inside > 0
            && match &expr.kind {
                _ if makes_row_id(expr) || is_null_test(self.statement, expr) => true,
                // Two tables' own columns meet only in a join that shards run by themselves.
                ExprKind::Operator(_) | ExprKind::In => {
                    expr.args.iter().all(|side| is_physical(side) || is_table(side))
                }
                ExprKind::Row => expr.args.iter().any(is_key),
                ExprKind::Call(call) => call.name.is_built_in("count") && !call.distinct,
                _ => is_table(expr),
            };
        let uses = self.found.physical_uses + usize::from(is_use);
        self.found.physical_uses = uses.saturating_sub(if is_safe { inside } else { 0 });
    }

    /// A `ctid` that is only returned does no harm until it is compared with a table's own.
    pub fn allow_selected_ctid(&mut self, item: &Expr) {
        let is_ctid = self.is_system_column(item, "ctid");
        self.found.physical_uses = self.found.physical_uses.saturating_sub(usize::from(is_ctid));
    }

    fn is_system_column(&self, expr: &Expr, name: &str) -> bool {
        matches!(&expr.kind, ExprKind::Column(parts, _) if parts.last().is_some_and(|last| last == name))
            && self.var(expr).is_none()
    }
}

/// Whether it turns a `ctid` into the start of an id that is unique among all shards, or is a row that holds such an id.
pub fn makes_row_id(expr: &Expr) -> bool {
    let is_call = |expr: &Expr| matches!(&expr.kind, ExprKind::Call(call) if call.name.is_built_in("tidsend"));
    is_call(expr) || matches!(expr.kind, ExprKind::Row) && expr.any(&is_call)
}

/// `IS NULL` or `IS NOT NULL`.
pub fn is_null_test(statement: &Statement, expr: &Expr) -> bool {
    matches!((&expr.kind, &expr.args[..]), (ExprKind::Other, [tested]) if statement.is_any(tested.span.end, "is isnull notnull"))
}
