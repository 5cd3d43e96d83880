//! The triggers that the router runs, as a session needs to know them.

use crate::adapt::installed_site;
use crate::code::Node;
use crate::rows::TriggerRow;
use crate::{Catalog, Oid, Relation, WriteCommand};

/// Where a trigger runs, if not simply on the shard of its row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TriggerSite {
    /// On each copy of a reference table, with the transaction's time from the router.
    EachCopy,
    Router,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Timing {
    Before,
    After,
    InsteadOf,
}

impl Timing {
    /// As in `TG_WHEN`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Before => "BEFORE",
            Self::After => "AFTER",
            Self::InsteadOf => "INSTEAD OF",
        }
    }
}

impl WriteCommand {
    /// As in `TG_OP`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Insert => "INSERT",
            Self::Update => "UPDATE",
            Self::Delete => "DELETE",
            Self::Truncate => "TRUNCATE",
        }
    }
}

impl TriggerRow {
    pub fn timing(&self) -> Timing {
        match self.flags & (2 | 64) {
            0 => Timing::After,
            2 => Timing::Before,
            _ => Timing::InsteadOf,
        }
    }

    /// Whether a statement fires it, if any `WHEN` holds. `assigned` are the columns that an update sets, and
    /// `is_replica` is whether `session_replication_role` says so.
    pub fn is_fired_by(&self, table: &Relation, command: WriteCommand, assigned: &[String], is_replica: bool) -> bool {
        let is_assigned = |&number: &i16| {
            table.position_of_number(number).is_some_and(|at| assigned.contains(&table.columns[at].name))
        };
        self.fires_on(command)
            && self.enabled != if is_replica { 'O' } else { 'R' }
            && (command != WriteCommand::Update || self.columns.is_empty() || self.columns.iter().any(is_assigned))
    }

    pub(crate) fn commands(&self) -> impl Iterator<Item = WriteCommand> {
        WriteCommand::ALL.into_iter().filter(|&command| self.fires_on(command))
    }
}

impl Catalog {
    /// The table's triggers that the shards leave to the router, in the order in which they fire.
    pub fn routed_triggers(&self, table: &Relation) -> Vec<&TriggerRow> {
        let is_routed = |trigger: &&TriggerRow| installed_site(self, trigger) == Some(TriggerSite::Router);
        let mut triggers: Vec<_> = self.rows_of(table.oid).triggers.iter().filter(is_routed).collect();
        triggers.sort_by_key(|trigger| &trigger.name);
        triggers
    }

    /// Whether any trigger that the router runs can wait for the commit.
    pub fn has_deferrable_routed_triggers(&self) -> bool {
        self.placed_triggers().any(|(trigger, _, site)| site == TriggerSite::Router && trigger.is_deferrable)
    }

    /// Whether the trigger's function may read or write rows of this table.
    pub fn trigger_uses(&self, trigger: &TriggerRow, table: &Relation) -> bool {
        self.trigger_reaches(trigger, self.family(table).into_iter().map(Node::Open))
    }

    pub fn trigger_writes(&self, trigger: &TriggerRow, table: &Relation) -> bool {
        let writes = |oid| WriteCommand::ALL.map(|command| Node::Write(oid, command));
        self.trigger_reaches(trigger, self.family(table).into_iter().flat_map(writes))
    }

    fn trigger_reaches(&self, trigger: &TriggerRow, nodes: impl Iterator<Item = Node>) -> bool {
        let call = Node::Call(trigger.function);
        self.graph.total(call).is_opaque || self.graph.dependents(nodes).contains(&call)
    }

    /// The triggers that cannot simply run on their rows' shards, each with where it should.
    pub(crate) fn placed_triggers(&self) -> impl Iterator<Item = (&TriggerRow, &Relation, TriggerSite)> {
        let sites = self.faults.trigger_sites.iter();
        sites.filter_map(|((table, name), site)| {
            Some((self.trigger(*table, name)?, self.relation_by_oid(*table)?, *site))
        })
    }

    pub fn trigger(&self, table: Oid, name: &str) -> Option<&TriggerRow> {
        self.rows_of(table).triggers.iter().find(|trigger| trigger.name == name)
    }
}
