//! Finds the conditions that can be applied to one table before its rows are moved to be joined with others.

use std::collections::BTreeMap;

use super::Binder;
use super::notes::{Use, UseKind, within};
use shardwire_sql::parse::{Expr, ExprKind, Span};

const COMPARISONS: [&str; 7] = ["=", "<>", "!=", "<", "<=", ">", ">="];

impl Binder<'_, '_> {
    /// Notes what a condition says of any one of `tables`. Its uses of columns are those from `first_use` on.
    pub(super) fn offer_filter(&mut self, conjunct: &Expr, first_use: usize, tables: &[usize]) {
        let uses = &self.notes.uses[first_use..];
        if let Some(table) = self.only_table(uses, tables).and_then(|at| self.notes.tables.get_mut(&at)) {
            return table.filters.push(conjunct.span);
        }
        if matches!(conjunct.kind, ExprKind::Or) {
            for (at, alternatives) in self.implied_by_or(&conjunct.args, first_use, tables) {
                self.notes.tables.entry(at).and_modify(|table| table.implied_filters.push(alternatives));
            }
        }
    }

    /// `(a.x = 1 AND b.y = 2) OR (a.x = 3 AND b.y = 4)` implies `a.x = 1 OR a.x = 3`, and the like for `b`. Nothing is
    /// implied for a table that some alternative leaves free.
    fn implied_by_or(
        &self,
        alternatives: &[Expr],
        first_use: usize,
        tables: &[usize],
    ) -> BTreeMap<usize, Vec<Vec<Span>>> {
        let mut uses = self.notes.uses[first_use..].to_vec();
        uses.sort_by_key(|used| used.span.start);
        let uses_in = |expr: &Expr| within(&uses, expr.span, |used| used.span.start);
        let mut implied = BTreeMap::<usize, Vec<Vec<Span>>>::new();
        for (earlier, alternative) in alternatives.iter().enumerate() {
            let mut by_table = BTreeMap::<usize, Vec<Span>>::new();
            for part in
                alternative.conjuncts().iter().filter(|part| is_plain_test(part, &|expr| uses_in(expr).is_empty()))
            {
                if let Some(table) = self.only_table(uses_in(part), tables) {
                    by_table.entry(table).or_default().push(part.span);
                }
            }
            by_table.into_iter().for_each(|(table, parts)| implied.entry(table).or_default().push(parts));
            implied.retain(|_, found| found.len() > earlier);
        }
        implied
    }

    /// The one of `tables` that all these uses surely mean.
    fn only_table(&self, uses: &[Use], tables: &[usize]) -> Option<usize> {
        let owns_all = |at: &usize| {
            let Some(table) = self.notes.tables.get(at) else { return false };
            uses.iter().all(|used| used.kind == UseKind::Value && used.var.is_some_and(|var| table.vars.contains(&var)))
        };
        tables.iter().copied().filter(|_| !uses.is_empty()).find(owns_all)
    }
}

/// Whether it only compares columns and constants. Anything more, such as a cast of a column, could fail on rows that
/// the alternative's conditions on other tables rule out.
fn is_plain_test(test: &Expr, is_constant: &dyn Fn(&Expr) -> bool) -> bool {
    let compares = match &test.kind {
        ExprKind::Operator(operator) => COMPARISONS.contains(&operator.as_str()),
        ExprKind::Column(..) | ExprKind::In | ExprKind::Other => true,
        _ => false,
    };
    compares
        && !test.any(&|expr| matches!(expr.kind, ExprKind::Subquery(..)))
        && test.args.iter().all(|operand| matches!(operand.kind, ExprKind::Column(..)) || is_constant(operand))
}
