//! What look-ups and upserts need to know of a table's unique indexes.

use crate::code::Node;
use crate::{Catalog, CrossShardKey, KeyKind, Relation, WriteCommand};

impl Catalog {
    /// The columns in which a value has one row among all shards at any time, each with the id of its key.
    pub fn unique_columns(&self, table: &Relation) -> Vec<(usize, String)> {
        let column = |key: CrossShardKey| {
            let KeyKind::Unique { is_deferrable: false, .. } = key.kind else { return None };
            let index = self.rows_of(table.oid).indexes.iter().find(|index| index.name == key.name)?;
            let (&[number], &[collation]) = (&index.columns[..], &index.collations[..]) else { return None };
            let is_usable = !index.is_partial && self.is_deterministic(Some(collation)) && self.enforces(&key);
            Some((table.position_of_number(number).filter(|_| is_usable)?, key.id))
        };
        self.cross_shard_keys(table).into_iter().filter(|_| table.children.is_empty()).filter_map(column).collect()
    }

    /// Whether only one index can make `ON CONFLICT DO NOTHING` pass over a row.
    pub fn has_one_unique_index(&self, table: &Relation) -> bool {
        let rows = self.rows_of(table.oid);
        rows.indexes.iter().filter(|index| index.is_unique).count() + rows.exclusions.len() == 1
    }

    /// Whether the table's `BEFORE INSERT` triggers only compute the row, and could do so on any shard.
    pub fn only_computes_inserted_rows(&self, table: &Relation) -> bool {
        let triggers = self.rows_of(table.oid).triggers.iter();
        triggers.filter(|trigger| trigger.stores_row() && trigger.fires_on(WriteCommand::Insert)).all(|trigger| {
            let behavior = &self.graph.total(Node::Call(trigger.function)).behavior;
            let reads = behavior.reach.reads;
            behavior.reach.writes.is_empty() && !reads.sharded && !reads.unsharded && behavior.effects.is_empty()
        })
    }
}
