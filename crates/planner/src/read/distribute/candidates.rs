//! Plans the two queries by which `ORDER BY .. LIMIT .. FOR UPDATE SKIP LOCKED` locks no row beyond its limit.

use super::rows::Rows;
use super::select::target_expr;
use super::{Planner, Site};
use crate::read::logical::{Query, Select, Source};
use crate::read::sql::{Part, Sql, sql};
use shardwire_base::error::Result;

/// The oldest transaction that may be running, as an `xid8`.
const OLDEST: &str = "pg_catalog.pg_snapshot_xmin(pg_catalog.pg_current_snapshot())";

/// The parts of a query that takes rows of one table, as from a job queue.
pub struct QueueRead {
    /// The clauses from `FROM` on, for the rows that no other transaction is known to hold.
    free_rows: Sql,
    /// The same for the rows at [`Part::RowIds`].
    pub chosen_rows: Sql,
    row_id: String,
    sorts: Vec<Sql>,
}

impl Planner<'_, '_> {
    /// `None` unless the rows are one table's, and finding them twice can do no harm.
    pub(super) fn queue_read(&mut self, rows: &Rows, select: &Select, query: &Query) -> Result<Option<QueueRead>> {
        let leaves = select.input.relation.leaves();
        let ([leaf], [lock], Site::Split { .. }) = (&leaves[..], &rows.locks[..], &rows.site) else { return Ok(None) };
        let table = &leaf.name;
        // Only this strength conflicts with every other, so that any running locker makes it skip a row.
        let is_plain = rows.from.len() == 1 && select.input.is_repeatable && query.ctes.is_empty();
        let is_apt = lock.eq_ignore_ascii_case(&format!("FOR UPDATE OF {table} SKIP LOCKED"))
            && matches!(leaf.source, Source::Table { has_unique_ctids: true, .. });
        if !is_apt || !is_plain || rows.is_moved || select.returns_set {
            return Ok(None);
        }
        let mut sorts = Vec::new();
        for sort in &query.order {
            let Some(expr) = target_expr(select, &sort.target).filter(|expr| expr.is_simple()) else { return Ok(None) };
            sorts.push(self.print(expr, &rows.site)?);
        }
        let (mut free, mut chosen) = (rows.clone(), rows.clone());
        free.filter(is_free(table).into());
        // `IS TRUE` keeps Postgres from reading a whole index for the other conditions. The IDs are repeated in it
        // because older releases do not check a TID scan's own condition again after a concurrent update.
        let is_chosen = sql![table, ".ctid = ANY (", Part::RowIds, ")"];
        chosen.filter(is_chosen.clone());
        chosen.filters = vec![is_chosen, sql!["(", Sql::list(&chosen.filters, " AND "), ") IS TRUE"]];
        let row_id = format!("{table}.ctid::pg_catalog.text");
        Ok(Some(QueueRead { free_rows: free.clauses(), chosen_rows: chosen.clauses(), row_id, sorts }))
    }
}

impl QueueRead {
    /// The first free rows, with their `ctid` and then NULLs in place of the query's own `width` columns.
    pub fn search(&self, query: &Query, width: usize) -> Sql {
        let padding = std::iter::repeat_n(sql!["NULL"], width.saturating_sub(1));
        let items = [sql![&self.row_id]].into_iter().chain(padding).chain(self.sorts.iter().cloned());
        let order = query.order.iter().zip(width + 1..).map(|(sort, at)| format!("{at} {}", sort.options));
        let (items, order) = (Sql::list(items, ", "), Sql::list(order, ", "));
        sql!["SELECT ", items, " ", &self.free_rows, " ORDER BY ", order, " LIMIT ", Part::RowCount]
    }
}

/// False for a row whose `xmax` is a running transaction. `age` is positive only for those that began before this one
/// wrote anything, so its own locks do not count.
fn is_free(table: &str) -> String {
    let (age, oldest_age) =
        (format!("pg_catalog.age({table}.xmax)"), format!("pg_catalog.age(pg_catalog.xid({OLDEST}))"));
    let locker = format!("((SELECT {OLDEST}::pg_catalog.text::pg_catalog.int8 + {oldest_age}) - {age})");
    format!(
        "CASE WHEN {age} BETWEEN 1 AND (SELECT {oldest_age}) \
         THEN pg_catalog.pg_xact_status({locker}::pg_catalog.text::pg_catalog.xid8) <> 'in progress' END IS NOT FALSE"
    )
}
