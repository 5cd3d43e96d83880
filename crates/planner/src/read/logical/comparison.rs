//! The conditions of a query that compare one column with another.

use std::cmp::Ordering;

use super::Expr;
use super::build::Builder;
use crate::bind::Var;
use shardwire_base::error::Result;
use shardwire_sql::parse::{self as ast, ExprKind, JoinKind};

pub struct Comparison {
    pub column: Var,
    /// How `column` stands to `other`. `Less` and `Greater` may also allow equal values.
    pub order: Ordering,
    pub other: Var,
    /// `other`, as this condition spells it.
    pub spelled: Expr,
}

impl Builder<'_, '_> {
    /// Also returns whether the joins are [flat](super::Input::is_flat).
    pub(super) fn comparisons(&mut self, select: &ast::Select) -> Result<(Vec<Comparison>, bool)> {
        let (mut pending, mut conditions, mut is_flat) =
            (Vec::from_iter(&select.from), Vec::from_iter(&select.filter), true);
        while let Some(from) = pending.pop() {
            match from {
                ast::From::Join(join) if join.kind == JoinKind::Inner && join.alias.is_none() => {
                    pending.extend([&join.left, &join.right]);
                    conditions.extend(if let ast::Condition::On(on) = &join.condition { Some(on) } else { None });
                }
                ast::From::Join(_) => is_flat = false,
                _ => {}
            }
        }
        let mut found = Vec::new();
        for conjunct in conditions.into_iter().flat_map(ast::Expr::conjuncts) {
            let (ExprKind::Operator(operator), [left, right]) = (&conjunct.kind, &conjunct.args[..]) else { continue };
            let order = match operator.as_str() {
                "=" => Ordering::Equal,
                "<" | "<=" => Ordering::Less,
                ">" | ">=" => Ordering::Greater,
                _ => continue,
            };
            let (Some(a), Some(b)) = (self.plain_column(left), self.plain_column(right)) else { continue };
            if self.is_built_in_operator(operator, [a, b]) {
                found.push(Comparison { column: a, order, other: b, spelled: self.expr(right)? });
                found.push(Comparison { column: b, order: order.reverse(), other: a, spelled: self.expr(left)? });
            }
        }
        Ok((found, is_flat))
    }

    /// A user's operator can take the place of Postgres's only if it takes built-in types, or these columns' own.
    fn is_built_in_operator(&self, symbol: &str, columns: [Var; 2]) -> bool {
        let catalog = self.context.catalog;
        let may_fit = |oid: &u32| {
            columns.iter().any(|&var| self.graph.typing(var).oid == *oid)
                || catalog.type_by_oid(*oid).is_none_or(|found| found.is_built_in())
        };
        !catalog
            .operators(None, symbol, self.context.search_path)
            .iter()
            .any(|found| found.operands.iter().all(may_fit))
    }

    /// Notes the `EXISTS` and `NOT EXISTS` among a condition's conjuncts, which Postgres can run as joins.
    pub(super) fn note_semi_joins(&mut self, condition: Option<&ast::Expr>) {
        for conjunct in condition.into_iter().flat_map(ast::Expr::conjuncts) {
            let tested = match &conjunct.args[..] {
                [inner] if self.statement.is_word(inner.span.start.wrapping_sub(1), "not") => inner,
                _ => conjunct,
            };
            if let ExprKind::Subquery(ast::Sublink::Exists, query) = &tested.kind {
                self.semi_joins.insert(query.span);
            }
        }
    }
}
