//! Plans rows that the router puts together itself: concatenated or merged in order, and cut to a page.

use super::order::{Bound, Ordering, Returned, pushed_limit};
use super::{Planner, Subplan};
use crate::Transport;
use crate::read::logical::Query;
use crate::read::plan::{Candidates, Locking, Merge, Order, Ranking, SortKey};
use crate::read::sql::{Part, Sql, sql};
use shardwire_base::error::Result;
use shardwire_base::type_oid;
use shardwire_catalog::Oid;
use shardwire_sql::quote;

impl Planner<'_, '_> {
    /// `None` for a query that needs more.
    pub(super) fn merged(
        &mut self,
        ordering: &Ordering,
        query: &Query,
        returned: &Returned,
        [count, offset]: &[Option<Bound>; 2],
        with_ties: bool,
    ) -> Result<Option<Subplan>> {
        if !ordering.is_distinct_already
            || with_ties
            || [count, offset].into_iter().flatten().any(|bound| bound.number.is_none())
        {
            return Ok(None);
        }
        let is_locking = count.is_some() && !ordering.locks.is_empty();
        let limit = if is_locking {
            sql!["LIMIT ", Part::RowCount]
        } else {
            pushed_limit(count.as_ref(), offset.as_ref(), false)
        };
        let own = ordering.print(&returned.hidden, &query.order, limit);

        // The client's own columns come in its formats, so each value that is sorted by is fetched after them.
        let names: Vec<String> = (1..=returned.vars.len()).map(|number| format!("\"#{number}\"")).collect();
        let is_as_wanted = returned.sorts.iter().copied().eq(returned.width..returned.vars.len());
        let shown =
            names.iter().zip(&returned.names).map(|(column, name)| format!("{column} AS {}", quote::name(name)));
        let outputs = Sql::list(shown.chain(returned.sorts.iter().map(|&at| names[at].clone())), ", ");
        let arranged = |own: Sql| match is_as_wanted {
            true => own,
            false => sql!["SELECT ", &outputs, " FROM (", own, ") AS sorted(", names.join(", "), ")"],
        };
        let sql = arranged(own);
        // CTEs are defined later, and only in `sql`.
        let uses_cte = sql.parts().iter().any(|part| matches!(part, Part::Uses(_)));
        let queue = ordering.queue.as_ref().filter(|_| !uses_cte && returned.width > 0 && !query.order.is_empty());
        let candidates = queue.map(|queue| {
            let lock =
                arranged(ordering.print_from(&queue.chosen_rows, &returned.hidden, &query.order, Sql::default()));
            Box::new(Candidates { search: queue.search(query, returned.width), lock })
        });
        let mut merge = Merge {
            keys: Vec::new(),
            width: returned.width,
            hidden: returned.sorts.len(),
            limit: count.as_ref().and_then(|count| count.number),
            offset: offset.as_ref().and_then(|offset| offset.number),
            locking: is_locking.then_some(Locking { skips_locked: ordering.skips_locked, ranking: None, candidates }),
        };
        match (self.sort_keys(&sql, query, returned)?, &mut merge.locking) {
            (Some(keys), _) => merge.keys = keys,
            (None, Some(locking)) => locking.ranking = Some(self.ranking(&sql, query, returned)?),
            (None, None) => return Ok(None),
        }
        Ok(Some(Subplan { sql, site: ordering.site.clone(), merge: Some(merge), is_sorted: false }))
    }

    /// `None` if the router does not know the order of some value.
    fn sort_keys(&mut self, sql: &Sql, query: &Query, returned: &Returned) -> Result<Option<Vec<SortKey>>> {
        let catalog = self.context.catalog;
        let known = |&at: &usize| {
            let typing = self.graph.typing(returned.vars[at]?);
            let is_bytewise = typing
                .collation
                .and_then(|oid| catalog.collation(oid))
                .is_some_and(|collation| collation.orders_by_bytes);
            (typing.oid != 0).then(|| (catalog.base_type(typing.oid), is_bytewise))
        };
        let types: Vec<(Oid, bool)> = match returned.sorts.iter().map(known).collect() {
            Some(types) => types,
            None => {
                let (columns, collations) = self.sorted_columns(sql, returned)?;
                columns
                    .iter()
                    .zip(collations)
                    .map(|(column, collation)| (column.type_oid, collation.orders_by_bytes))
                    .collect()
            }
        };
        let key = |(column, (sort, (type_oid, is_bytewise))): (usize, (&crate::read::logical::Sort, _))| {
            let descending = sort.descending?;
            Some(SortKey {
                column,
                order: order(type_oid, is_bytewise)?,
                descending,
                nulls_first: sort.nulls_first.unwrap_or(descending),
            })
        };
        Ok(query.order.iter().zip(types).enumerate().map(key).collect())
    }

    /// The columns of `sql` that follow the query's own.
    fn sorted_columns(
        &mut self,
        sql: &Sql,
        returned: &Returned,
    ) -> Result<(Vec<shardwire_base::wire::Column>, Vec<super::exchange::Collating>)> {
        let mut columns = self.describe(sql)?;
        // Only the sort values' collations matter, and a column without a type has none to ask about.
        columns.iter_mut().take(returned.width).for_each(|column| column.type_oid = 0);
        let vars: Vec<_> = std::iter::repeat_n(None, returned.width)
            .chain(returned.sorts.iter().map(|&at| returned.vars[at]))
            .collect();
        let mut collations = self.collations(sql, &columns, &vars)?;
        let width = returned.width.min(columns.len());
        Ok((columns.split_off(width), collations.split_off(width)))
    }

    fn ranking(&mut self, sql: &Sql, query: &Query, returned: &Returned) -> Result<Ranking> {
        let (columns, collations) = self.sorted_columns(sql, returned)?;
        let transport = Transport::new(&columns, self.context.catalog)?;
        let sorts = query.order.iter().zip(collations).zip(1..);
        let order: String = sorts
            .map(|((sort, collation), number)| format!("c{number}{} {}, ", collation.clause, sort.options))
            .collect();
        let rows = transport.select(self.types.len() + 1);
        let sql = format!(
            "SELECT n FROM (SELECT *, pg_catalog.row_number() OVER () AS n FROM ({rows}) AS part) AS part ORDER BY {order}n"
        );
        Ok(Ranking { sql, transport })
    }
}

fn order(type_oid: Oid, is_bytewise: bool) -> Option<Order> {
    Some(match type_oid {
        type_oid::INT8
        | type_oid::INT2
        | type_oid::INT4
        | type_oid::DATE
        | type_oid::TIME
        | type_oid::TIMESTAMP
        | type_oid::TIMESTAMPTZ => Order::Signed,
        type_oid::BOOL | type_oid::BYTEA | type_oid::OID | type_oid::UUID => Order::Bytes,
        type_oid::FLOAT4 | type_oid::FLOAT8 => Order::Float,
        type_oid::NUMERIC => Order::Numeric,
        type_oid::INTERVAL => Order::Interval,
        type_oid::TEXT | type_oid::VARCHAR if is_bytewise => Order::Bytes,
        _ => return None,
    })
}
