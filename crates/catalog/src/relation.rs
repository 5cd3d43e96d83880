//! Tables, views and sequences. A partition or an inheritance child always has its parent's distribution.

use std::fmt;

use super::{Behavior, Oid, Policy, names};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ColoId, Distribution, KeyType, Rules};

/// The name of a trigger that never fires. A router puts it on a table that it saw come to lack its configured key while
/// no other shard than the home shard had rows of it. Without it, such a table may have lost its key column directly on
/// the shards, and have rows on all of them.
pub const AWAITS_KEY: &str = "shardwire_0000000000000000_awaits_key";

#[derive(Debug, Clone)]
pub struct Relation {
    pub oid: Oid,
    pub schema: String,
    pub name: String,
    pub kind: RelationKind,
    /// Only a `Table` is ever anything but `Unsharded`. A view is routed as its definition is.
    pub distribution: Distribution,
    /// Set exactly when the table is sharded.
    pub key_type: Option<KeyType>,
    /// In order, without dropped ones. `Distribution::Sharded::column` is a position here.
    pub columns: Vec<TableColumn>,
    /// Positions in `columns`; empty if there is none.
    pub primary_key: Vec<usize>,
    /// The tables that this one is a partition of, or inherits from.
    pub parents: Vec<Oid>,
    /// Its direct partitions and inheritance children.
    pub children: Vec<Oid>,
    /// The tables that its foreign keys refer to.
    pub references: Vec<Oid>,
    /// Whether it has a unique or exclusion constraint that is `DEFERRABLE`.
    pub has_deferrable_key: bool,
    /// Whether it has a trigger or a rule itself, rather than through a cascade or the table under a view.
    pub has_own_triggers: bool,
    /// Whether the router has put triggers on it, for a key across shards.
    pub(super) has_key_triggers: bool,
    /// The commands that its rules rewrite, and whether each rule is an `INSTEAD`.
    pub rules: Vec<(WriteCommand, bool)>,
    /// Whether privileges are granted on single columns of it.
    pub has_column_grants: bool,
    /// Whether it has the trigger [`AWAITS_KEY`].
    pub awaits_key: bool,
    /// Whether row security is on.
    pub has_row_security: bool,
    /// Empty while row security is off.
    pub policies: Vec<Policy>,
    /// What its row security policies may do, whenever it is read or written. For a view, what its definition may do.
    pub on_read: Behavior,
    /// Indexed by `WriteCommand`.
    pub(super) on_write: [OnWrite; 4],
    /// Why every statement on it is refused. A table can get a fault by being created or altered directly on the
    /// shards.
    pub fault: Option<Error>,
    /// Postgres's `relfilenode`, which changes whenever a table is rewritten or a sequence is restarted.
    pub file: Oid,
    pub sequence: Option<Sequence>,
}

/// A sequence's options, as the home shard has them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sequence {
    pub increment: i64,
    pub start: i64,
    pub min: i64,
    pub max: i64,
    /// Whether it has a `CACHE` above 1.
    pub is_cached: bool,
    /// The table and the number of the column that own it.
    pub owner: Option<(Oid, i16)>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum RelationKind {
    /// Plain, partitioned or a partition.
    Table,
    View {
        /// A `SELECT` without a semicolon, in which every name outside `pg_catalog` is qualified.
        definition: String,
        /// Whether its tables are read with the caller's rights, and not the owner's.
        security_invoker: bool,
        security_barrier: bool,
    },
    MaterializedView,
    Sequence {
        /// Whether `nextval` may run on every shard. If not, only the home shard gives out its values, as for a
        /// sequence of an unsharded or reference table.
        is_spread: bool,
    },
    Foreign,
    /// A table or view of `pg_catalog` or `information_schema`.
    System,
    /// A table or sequence of the session's own, on the home shard.
    Temporary,
}

#[derive(Debug, Clone)]
pub struct TableColumn {
    pub name: String,
    /// Postgres's `attnum`, which stays the same when the column is renamed or others are dropped.
    pub number: i16,
    pub type_oid: Oid,
    pub typmod: i32,
    /// SQL for the type with its modifier, such as `character varying(10)` or `wf.urgency`.
    pub type_name: String,
    /// Set if the type is collatable; see `Catalog::collation`.
    pub collation: Option<Oid>,
    pub not_null: bool,
    /// SQL for the value that the column gets when none is given: its default, its domain's, or the `nextval` of its
    /// identity. Every name outside `pg_catalog` is qualified.
    pub default: Option<String>,
    /// What evaluating `default` may do.
    pub default_behavior: Behavior,
    pub generated: Generated,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Generated {
    Never,
    IdentityByDefault,
    IdentityAlways,
    /// Computed from the row's other columns.
    Expression,
}

/// A way to write a table.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum WriteCommand {
    Insert,
    Update,
    Delete,
    Truncate,
}

#[derive(Debug, Clone, Default)]
pub(super) struct OnWrite {
    pub behavior: Behavior,
    pub has_triggers: bool,
    pub fault: Option<Error>,
}

impl WriteCommand {
    pub const ALL: [Self; 4] = [Self::Insert, Self::Update, Self::Delete, Self::Truncate];
}

impl Relation {
    pub(super) fn new(oid: Oid, schema: String, name: String, kind: RelationKind, columns: Vec<TableColumn>) -> Self {
        Self {
            oid,
            schema,
            name,
            kind,
            distribution: Distribution::Unsharded,
            key_type: None,
            columns,
            primary_key: Vec::new(),
            parents: Vec::new(),
            children: Vec::new(),
            references: Vec::new(),
            has_deferrable_key: false,
            has_own_triggers: false,
            has_key_triggers: false,
            rules: Vec::new(),
            has_column_grants: false,
            awaits_key: false,
            has_row_security: false,
            policies: Vec::new(),
            on_read: Behavior::default(),
            on_write: Default::default(),
            fault: None,
            file: 0,
            sequence: None,
        }
    }

    pub fn column_position(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.name == name)
    }

    pub fn position_of_number(&self, number: i16) -> Option<usize> {
        self.columns.binary_search_by_key(&number, |column| column.number).ok()
    }

    /// Whether it is a sequence from which every shard takes values.
    pub fn is_spread(&self) -> bool {
        self.kind == RelationKind::Sequence { is_spread: true }
    }

    /// Whether it is the session's own, which only the home shard has. A temporary view is of the kind `View`.
    pub fn is_temporary(&self) -> bool {
        self.schema == super::TEMPORARY_SCHEMA
    }

    /// Its name, quoted and qualified.
    pub fn sql(&self) -> String {
        names::qualified(&self.schema, &self.name)
    }

    /// The distribution that the rules would give it, if it had no parent.
    pub fn classify(&self, rules: &Rules) -> Result<Distribution> {
        match rules.classify(&self.schema, &self.name, self.columns.iter().map(|column| &column.name)) {
            Err(conflict) if self.awaits_key && conflict.missing_column().is_some() => Ok(Distribution::Unsharded),
            found => found.map_err(|conflict| Error::refused(conflict.to_string(), conflict.hint())),
        }
    }

    /// The key that the rules name for this table, if it has no such column and no parent to take a key from.
    pub fn missing_key(&self, rules: &Rules) -> Option<String> {
        let conflict =
            rules.classify(&self.schema, &self.name, self.columns.iter().map(|column| &column.name)).err()?;
        conflict
            .missing_column()
            .filter(|_| self.kind == RelationKind::Table && self.parents.is_empty())
            .map(Into::into)
    }

    pub fn has_rule(&self, command: WriteCommand) -> bool {
        self.rules.iter().any(|&(rewritten, _)| rewritten == command)
    }

    /// The colo and the key column of a sharded table.
    pub fn key(&self) -> Option<(ColoId, &TableColumn)> {
        match self.distribution {
            Distribution::Sharded { colo, column } => Some((colo, self.columns.get(column)?)),
            _ => None,
        }
    }

    /// What the triggers, rules, checks and cascades of this table and its children may do when it is written.
    /// Defaults are left to `TableColumn::default_behavior`.
    pub fn on_write(&self, command: WriteCommand) -> &Behavior {
        &self.on_write[command as usize].behavior
    }

    /// Whether the command fires a user's trigger or rule, or a foreign key's action.
    pub fn has_triggers(&self, command: WriteCommand) -> bool {
        self.on_write[command as usize].has_triggers
    }

    /// Why the command must be refused, such as a trigger that would put a row on the wrong shard.
    pub fn write_fault(&self, command: WriteCommand) -> Option<&Error> {
        self.fault.as_ref().or(self.on_write[command as usize].fault.as_ref())
    }
}

impl fmt::Display for Relation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let noun = match self.kind {
            RelationKind::View { .. } => "view",
            RelationKind::MaterializedView => "materialized view",
            RelationKind::Sequence { .. } => "sequence",
            RelationKind::Temporary => "temporary relation",
            _ => "table",
        };
        write!(f, "{noun} \"{}\"", self.name)
    }
}
