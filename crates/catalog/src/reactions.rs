//! Which tables a write reaches besides its own, through partitions, triggers, rules and cascades.

use foldhash::HashSet;

use crate::code::Node;
use crate::{Catalog, Oid, Relation, WriteCommand};

impl Catalog {
    /// The table, those that it is a part of, and its own parts: all that can share a row with it.
    pub fn family(&self, table: &Relation) -> HashSet<Oid> {
        let mut family = HashSet::from_iter([table.oid]);
        let directions: [fn(&Relation) -> &Vec<Oid>; 2] = [|table| &table.parents, |table| &table.children];
        for next in directions {
            let mut pending = next(table).clone();
            while let Some(oid) = pending.pop() {
                pending.extend(self.relation_by_oid(oid).filter(|_| family.insert(oid)).into_iter().flat_map(next));
            }
        }
        family
    }

    /// Whether these commands on `table` may fire something that writes one of `others`.
    pub fn may_also_write(&self, table: &Relation, commands: &[WriteCommand], others: &HashSet<Oid>) -> bool {
        let writes = others.iter().flat_map(|&oid| WriteCommand::ALL.map(|command| Node::Write(oid, command)));
        self.fires(table, commands, writes)
    }

    /// Whether these commands on `table` may fire a user's trigger or rule that uses a table, and so may wait for a lock.
    pub fn may_wait_in_trigger(&self, table: &Relation, commands: &[WriteCommand]) -> bool {
        let triggers = self.relations().filter(|other| other.has_own_triggers).flat_map(|other| {
            let uses_table = |command: &WriteCommand| !other.on_write(*command).reach.touches().is_empty();
            WriteCommand::ALL.into_iter().filter(uses_table).map(|command| Node::Fire(other.oid, command))
        });
        self.fires(table, commands, triggers)
    }

    fn fires(&self, table: &Relation, commands: &[WriteCommand], nodes: impl Iterator<Item = Node>) -> bool {
        if !commands.iter().any(|&command| table.has_triggers(command)) {
            return false;
        }
        let reaching = self.graph.dependents(nodes);
        let mut fired = commands.iter().map(|&command| Node::Fire(table.oid, command));
        fired.any(|node| reaching.contains(&node) || self.graph.total(node).is_opaque)
    }
}
