//! Whether a query can see the order of a sorted subquery, view or CTE. SQL promises no such order, but Postgres keeps
//! it and applications rely on it, as in `SELECT json_agg(t) FROM (SELECT .. ORDER BY ..) t`.

use super::Binder;
use super::spread::Spread;
use shardwire_catalog::FunctionKind;
use shardwire_sql::parse::{Call, Distinct, Expr, ExprKind, From, Query, Select};

/// Whether the order of a query's rows counts for whatever reads them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Order {
    Seen,
    #[default]
    Unseen,
}

impl Order {
    /// That of the rows that a query passes on, if this is that of its own.
    pub fn through(self, query: &Query) -> Self {
        if query.order.is_empty() && (self == Self::Seen || query.limit.is_set()) { Self::Seen } else { Self::Unseen }
    }

    /// Shards cannot each take their own part of rows that must arrive sorted.
    pub fn spread(self, spread: Spread, is_sorted: bool) -> Spread {
        if self == Self::Seen && is_sorted && spread.is_split() { Spread::Apart } else { spread }
    }
}

impl Binder<'_, '_> {
    /// That of the rows in `FROM`. Postgres itself keeps no order through a join.
    pub fn input_order(&self, select: &Select, query: &Query, own: Order) -> Order {
        if !matches!(select.from[..], [From::Table(_) | From::Subquery { .. }]) {
            return Order::Unseen;
        }
        let has_call = |test: &dyn Fn(&Call) -> bool| {
            let mut exprs = select.items.iter().map(|item| &item.expr).chain(&select.having);
            exprs.any(|expr| expr.any(&|inner: &Expr| matches!(&inner.kind, ExprKind::Call(call) if test(call))))
        };
        match select.distinct {
            _ if has_call(&|call| self.depends_on_order(call)) => Order::Seen,
            _ if select.group.is_some() || has_call(&|call| self.is_aggregate(call)) => Order::Unseen,
            Distinct::No => own.through(query),
            Distinct::On(_) => Order::Seen.through(query),
            Distinct::Rows => Order::Unseen,
        }
    }

    fn depends_on_order(&self, call: &Call) -> bool {
        let name = call.name.name.as_str();
        let ignores_order = matches!(name, "count" | "sum" | "avg" | "min" | "max" | "every" | "corr")
            || ["bool_", "bit_", "var", "stddev", "regr_", "covar_"].iter().any(|prefix| name.starts_with(prefix));
        match &call.over {
            Some(window) => window.others.is_empty() && !ignores_order,
            None => !ignores_order && !call.distinct && call.order.is_empty() && self.is_aggregate(call),
        }
    }

    fn is_aggregate(&self, call: &Call) -> bool {
        let (catalog, name) = (self.context.catalog, &call.name);
        let overloads = catalog.functions(name.schema.as_deref(), &name.name, self.context.search_path);
        let is_listed = overloads.iter().any(|function| function.kind == FunctionKind::Aggregate);
        call.over.is_none() && (is_listed || name.is_built_in("json_arrayagg") || name.is_built_in("json_objectagg"))
    }
}
