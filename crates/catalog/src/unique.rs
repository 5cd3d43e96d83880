//! What look-ups and upserts need to know of a table's unique indexes.

use crate::code::Node;
use crate::{Catalog, CrossShardKey, KeyKind, Relation, WriteCommand};
use shardwire_sql::lexer::Statement;
use shardwire_sql::parse::Change;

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

    /// Whether an insert has an `ON CONFLICT` whose arbiter may be a unique index across shards.
    pub fn may_conflict_elsewhere(&self, table: &Relation, code: &Statement, insert: &Change) -> bool {
        let Some((_, column)) = table.key().filter(|_| insert.clauses.has_conflict_clause) else { return false };
        let target = insert.clauses.source.end + 2;
        let constraint = code.name(target + 2).filter(|_| code.is_word(target, "on") && table.children.is_empty());
        let is_arbiter = |key: CrossShardKey| {
            matches!(key.kind, KeyKind::Unique { is_deferrable: false, .. })
                && constraint.as_ref().is_none_or(|name| *name == key.name)
        };
        let family = self.family(table).into_iter().filter_map(|oid| self.relation_by_oid(oid));
        !names_column(code, target, &column.name) && family.flat_map(|it| self.cross_shard_keys(it)).any(is_arbiter)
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

/// Whether the conflict target that starts here has this column by itself, so that its index holds the shard key.
fn names_column(statement: &Statement, start: usize, column: &str) -> bool {
    let mut depth = 0;
    for at in start..statement.tokens.len() {
        depth += i32::from(statement.is_symbol(at, "(")) - i32::from(statement.is_symbol(at, ")"));
        let is_item = |before, after| statement.is_symbol(at - 1, before) && statement.is_symbol(at + 1, after);
        let stands_alone = is_item("(", ")") || is_item("(", ",") || is_item(",", ",") || is_item(",", ")");
        match depth {
            ..=0 => return false,
            1 if stands_alone && statement.name(at).is_some_and(|name| name == column) => return true,
            _ => {}
        }
    }
    false
}
