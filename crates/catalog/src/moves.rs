//! Which rows must move to another shard when an `UPDATE` gives a row a key that belongs there.

use crate::build::Link;
use crate::code::Node;
use crate::rows::ForeignKeyAction;
use crate::{Catalog, Relation, WriteCommand};

impl Catalog {
    /// The table, and those to which a cascade passes its new keys. Or else why their rows cannot be deleted from one
    /// shard and inserted on another without anyone noticing.
    pub fn moved_with<'a>(&'a self, table: &'a Relation) -> Result<Vec<&'a Relation>, String> {
        let (mut tables, mut next) = (vec![table], 0);
        while let Some(&parent) = tables.get(next) {
            self.check_movable(parent)?;
            for child in
                self.linked(&Link::References(parent.oid)).into_iter().filter_map(|it| self.relation_by_oid(it))
            {
                let mut keys = self.rows_of(child.oid).foreign_keys.iter();
                let follows = keys.any(|key| {
                    let has_key = child.key().is_some_and(|(_, column)| key.columns.contains(&column.number));
                    key.target == parent.oid
                        && key.on_update == ForeignKeyAction::Cascade
                        && has_key
                        && !self.spans_shards(key)
                });
                let is_listed = |listed: &&Relation| self.family(listed).contains(&child.oid);
                if follows && !tables.iter().any(is_listed) {
                    tables.push(child);
                }
            }
            next += 1;
        }
        Ok(tables)
    }

    fn check_movable(&self, table: &Relation) -> Result<(), String> {
        if !table.parents.is_empty() || !table.children.is_empty() && !self.has_partitioning(table) {
            return Err(format!("{table} is a partition, or takes part in inheritance"));
        }
        if table.has_row_security {
            return Err(format!("{table} has row security"));
        }
        if table.has_rule(WriteCommand::Update) {
            return Err(format!("{table} has a rule for UPDATE"));
        }
        let mut triggers = self.family(table).into_iter().flat_map(|oid| &self.rows_of(oid).triggers);
        let obstacle = triggers.find(|trigger| {
            let reach = self.graph.total(Node::Call(trigger.function)).behavior.reach;
            trigger.fires_on(WriteCommand::Update) && reach.touches().sharded
        });
        obstacle.map_or(Ok(()), |trigger| Err(format!("trigger \"{}\" on {table} uses a sharded table", trigger.name)))
    }

    /// Whether a trigger or a rule of the table would take a move for a delete or an insert.
    pub fn reacts_to_move(&self, table: &Relation) -> bool {
        let (rows, commands) = (self.rows_of(table.oid), [WriteCommand::Insert, WriteCommand::Delete]);
        rows.triggers.iter().any(|trigger| commands.iter().any(|&command| trigger.fires_on(command)))
            || rows.rules.iter().any(|rule| commands.contains(&rule.command()))
    }
}
