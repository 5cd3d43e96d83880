//! Materialized views. The home shard stores their rows, but cannot compute those that come from sharded tables.

use crate::code::Node;
use crate::{Catalog, EffectSummary, Oid, Relation, RelationKind};

impl Catalog {
    /// What the view's query may do.
    pub fn materialized_query(&self, view: Oid) -> EffectSummary {
        self.graph.total(Node::Implicit(view))
    }

    /// Whether it is a materialized view that `REFRESH` on the home shard would give only a part of its rows.
    pub fn is_filled_by_router(&self, view: &Relation) -> bool {
        view.kind == RelationKind::MaterializedView
            && self.materialized_query(view.oid).behavior.reach.touches().sharded
    }

    /// A query for the rows that the view should have, each as one text.
    pub fn materialized_rows(&self, view: &Relation) -> String {
        let query = self.rows_of(view.oid).views.first().and_then(|row| row.definition.as_deref()).unwrap_or_default();
        let columns = (0..view.columns.len()).map(|at| format!("c{at}")).collect::<Vec<_>>().join(", ");
        let names = if columns.is_empty() { String::new() } else { format!("({columns})") };
        format!("SELECT shardwire.portable_text(ROW({columns})) FROM ({query}) AS computed{names}")
    }
}
