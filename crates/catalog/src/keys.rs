//! The unique indexes and foreign keys that no shard can enforce alone, because the rows that they compare may lie on
//! different shards. The router enforces them, through triggers that it installs on their tables.

use foldhash::HashSet;

use crate::build::Link;
use crate::rows::{ForeignKeyAction, ForeignKeyRow, IndexRow};
use crate::{Catalog, Oid, Relation, RelationKind};
use shardwire_base::placement::Distribution::{Reference, Sharded, Unsharded};
use shardwire_base::placement::{HashFunction, Key, ShardId};

#[derive(Debug)]
pub struct CrossShardKey<'a> {
    /// Names its objects on the shards. It is a hash of the names of the key and its table.
    pub id: String,
    pub name: &'a str,
    pub table: &'a Relation,
    pub kind: KeyKind<'a>,
}

#[derive(Debug)]
pub enum KeyKind<'a> {
    Unique {
        is_primary: bool,
        is_deferrable: bool,
    },
    Foreign {
        parent: &'a Relation,
        /// Positions in the parent's columns.
        parent_columns: Vec<usize>,
        /// Positions in the table's own columns.
        columns: Vec<usize>,
        is_validated: bool,
        /// The shards store it as a trigger, since the router's role may not keep Postgres from enforcing it there.
        has_stand_in: bool,
    },
}

impl Catalog {
    /// The keys of this table that several shards cannot enforce by themselves, even if there is only one now.
    pub fn cross_shard_keys<'a>(&'a self, table: &'a Relation) -> Vec<CrossShardKey<'a>> {
        let rows = self.rows_of(table.oid);
        // The index of a partitioned table holds the partition key, so those of its partitions are enough.
        let indexes = rows.indexes.iter().filter(|index| !self.is_partitioned(table) && self.lacks_key(table, index));
        let unique = indexes.map(|index| {
            let kind = KeyKind::Unique { is_primary: index.is_primary, is_deferrable: index.is_deferrable };
            CrossShardKey::new(table, &index.name, kind)
        });
        let foreign =
            rows.foreign_keys.iter().filter(|key| !key.is_derived && self.spans_shards(key)).filter_map(|key| {
                let parent = self.relation_by_oid(key.target)?;
                let parent_columns =
                    key.target_columns.iter().filter_map(|&at| parent.position_of_number(at)).collect();
                let columns = key.columns.iter().filter_map(|&at| table.position_of_number(at)).collect();
                let ForeignKeyRow { is_validated, has_stand_in, .. } = *key;
                let kind = KeyKind::Foreign { parent, parent_columns, columns, is_validated, has_stand_in };
                Some(CrossShardKey::new(table, &key.name, kind))
            });
        unique.chain(foreign).collect()
    }

    /// The table's own such keys, and those of other tables that refer to it. For a partition, also those of the tables
    /// above it.
    pub fn cross_shard_keys_around<'a>(&'a self, table: &'a Relation) -> Vec<CrossShardKey<'a>> {
        let mut keys = Vec::new();
        for table in self.lineage(table).into_iter().filter(|it| it.oid == table.oid || self.is_partitioned(it)) {
            let children = self.linked(&Link::References(table.oid)).into_iter().filter(|&oid| oid != table.oid);
            let theirs = children.filter_map(|oid| self.relation_by_oid(oid)).flat_map(|it| self.cross_shard_keys(it));
            let refers_here = |key: &CrossShardKey| key.parent().is_some_and(|parent| parent.oid == table.oid);
            keys.extend(self.cross_shard_keys(table).into_iter().chain(theirs.filter(refers_here)));
        }
        keys
    }

    /// The table, and then those that it is a partition of or inherits from, at any distance.
    pub fn lineage<'a>(&'a self, table: &'a Relation) -> Vec<&'a Relation> {
        self.reachable(table, |it| &it.parents)
    }

    /// The table and its partitions, at any depth.
    pub fn partitions<'a>(&'a self, table: &'a Relation) -> Vec<&'a Relation> {
        if self.is_partitioned(table) { self.reachable(table, |it| &it.children) } else { vec![table] }
    }

    fn reachable<'a>(&'a self, table: &'a Relation, next: fn(&Relation) -> &Vec<Oid>) -> Vec<&'a Relation> {
        let (mut found, mut seen, mut pending) = (Vec::new(), HashSet::default(), vec![table]);
        while let Some(table) = pending.pop() {
            pending.extend(
                next(table).iter().filter(|&&oid| seen.insert(oid)).filter_map(|&oid| self.relation_by_oid(oid)),
            );
            found.push(table);
        }
        found
    }

    /// The tables that `TRUNCATE .. CASCADE` adds to the `named` ones, each with whether a stand-in leads to it.
    pub fn truncated_with<'a>(&'a self, named: &[&'a Relation], with_heirs: bool) -> Vec<(&'a Relation, bool)> {
        let with_its_heirs = |&table| if with_heirs { self.reachable(table, |it| &it.children) } else { vec![table] };
        let mut pending: Vec<_> = named.iter().flat_map(with_its_heirs).collect();
        let (mut seen, mut found) = (pending.iter().map(|table| table.oid).collect::<HashSet<_>>(), Vec::new());
        while let Some(table) = pending.pop() {
            let above = self.lineage(table).into_iter().filter(|it| self.is_partitioned(it));
            for parent in above.chain(self.partitions(table)) {
                for child in self.linked(&Link::References(parent.oid)).into_iter().filter(|&oid| seen.insert(oid)) {
                    let has_stand_in = self.rows_of(child).foreign_keys.iter().any(|key| key.has_stand_in);
                    found.extend(self.relation_by_oid(child).map(|child| (child, has_stand_in)));
                    pending.extend(self.relation_by_oid(child));
                }
            }
        }
        found
    }

    pub fn has_stand_ins(&self) -> bool {
        self.relations().any(|table| self.rows_of(table.oid).foreign_keys.iter().any(|key| key.has_stand_in))
    }

    pub fn cross_shard_key(&self, id: &str) -> Option<CrossShardKey<'_>> {
        let tables = self.links.get(&Link::KeyTrigger(id.to_owned())).filter_map(|&oid| self.relation_by_oid(oid));
        tables.flat_map(|table| self.cross_shard_keys(table)).find(|key| key.id == id)
    }

    /// The ids of the keys that have a trigger on this table.
    pub fn key_triggers(&self, table: &Relation) -> impl Iterator<Item = &str> {
        self.rows_of(table.oid).key_triggers.iter().map(|trigger| trigger.key.as_str())
    }

    pub fn has_key_triggers(&self) -> bool {
        self.tally.has_key_triggers()
    }

    /// Whether the triggers that enforce the key are in place.
    pub fn enforces(&self, key: &CrossShardKey) -> bool {
        let watches = |table: &Relation| {
            self.rows_of(table.oid).key_triggers.iter().any(|trigger| trigger.key == key.id && trigger.is_enabled)
        };
        watches(key.table) && key.parent().is_none_or(watches)
    }

    /// Whether an `UPDATE` that assigns these columns of the table can change no key, by itself or through what it fires.
    pub fn spares_keys(&self, table: &Relation, mut assigned: impl Iterator<Item = impl AsRef<str>>) -> bool {
        let rows = self.rows_of(table.oid);
        let is_plain = table.kind == RelationKind::Table && table.children.is_empty() && !table.has_own_triggers;
        let is_in_key = |number: &i16| {
            rows.indexes.iter().any(|index| index.is_unique && index.columns.contains(number))
                || rows.foreign_keys.iter().any(|key| key.columns.contains(number))
        };
        is_plain
            && rows.index_expressions.is_empty()
            && rows.columns.iter().all(|column| !column.is_computed)
            && assigned.all(|name| rows.columns.iter().any(|it| it.name == name.as_ref() && !is_in_key(&it.number)))
    }

    /// The names of the table's foreign keys that are `NOT VALID`.
    pub fn unvalidated_foreign_keys(&self, table: Oid) -> impl Iterator<Item = &str> {
        let keys = self.rows_of(table).foreign_keys.iter();
        keys.filter(|key| key.is_enforced && !key.is_derived && !key.is_validated).map(|key| key.name.as_str())
    }

    /// Whether a user's trigger sees, and may change, each row before it is inserted.
    pub fn has_before_insert_trigger(&self, table: &Relation) -> bool {
        let triggers = &self.rows_of(table.oid).triggers;
        triggers.iter().any(|trigger| trigger.stores_row() && trigger.fires_on(crate::WriteCommand::Insert))
    }

    /// Whether it is a partitioned table or a partition.
    pub fn has_partitioning(&self, table: &Relation) -> bool {
        let mut parents = table.parents.iter().filter_map(|&oid| self.relation_by_oid(oid));
        self.is_partitioned(table) || parents.any(|parent| self.is_partitioned(parent))
    }

    pub fn is_partitioned(&self, table: &Relation) -> bool {
        self.rows_of(table.oid).relations.iter().any(|row| row.kind == 'p')
    }

    pub(crate) fn foreign_keys_to(&self, parent: Oid) -> impl Iterator<Item = &ForeignKeyRow> {
        let children = self.linked(&Link::References(parent)).into_iter();
        children.flat_map(|oid| &self.rows_of(oid).foreign_keys).filter(move |key| key.target == parent)
    }

    /// The table and the columns that a foreign key refers to, if Postgres enforces it from shard key to shard key.
    pub fn parent_under_same_key(&self, table: &Relation, name: &str) -> Option<(&Relation, Vec<&str>)> {
        let key =
            self.rows_of(table.oid).foreign_keys.iter().find(|key| key.name == name && !self.spans_shards(key))?;
        let parent = self.relation_by_oid(key.target).filter(|parent| parent.key().is_some())?;
        let column = |&number: &i16| Some(parent.columns.get(parent.position_of_number(number)?)?.name.as_str());
        Some((parent, key.target_columns.iter().map(column).collect::<Option<_>>()?))
    }

    /// The tables in which Postgres itself looks for children as soon as rows of this one are deleted.
    pub fn tables_checked_on_delete(&self, table: &Relation) -> HashSet<Oid> {
        let (mut checked, mut seen, mut pending) = (HashSet::default(), HashSet::default(), vec![table.oid]);
        while let Some(parent) = pending.pop() {
            for key in self.foreign_keys_to(parent).filter(|key| !self.spans_shards(key)) {
                match key.on_delete {
                    ForeignKeyAction::Nothing => _ = checked.insert(key.relation),
                    ForeignKeyAction::Cascade if seen.insert(key.relation) => pending.push(key.relation),
                    _ => {}
                }
            }
        }
        checked
    }

    fn lacks_key(&self, table: &Relation, index: &IndexRow) -> bool {
        let Some((_, key)) = table.key().filter(|_| index.is_unique) else { return false };
        let mut columns = index.columns.iter().zip(&index.collations);
        !columns.any(|(&number, &collation)| number == key.number && self.is_deterministic(Some(collation)))
    }

    /// Whether a row's parent may be on another shard than the row, or an action may take the row there.
    pub(crate) fn spans_shards(&self, key: &ForeignKeyRow) -> bool {
        let tables = self.relation_by_oid(key.relation).zip(self.relation_by_oid(key.target));
        let Some((table, parent)) = tables.filter(|_| key.is_enforced) else { return false };
        match (table.distribution, parent.distribution) {
            // Nothing but the router enforces it, even if its tables have come to lie together.
            _ if key.has_stand_in => true,
            (_, Reference) | (Unsharded, Unsharded) => false,
            (Sharded { colo, .. }, Sharded { colo: parent_colo, .. }) if colo == parent_colo => {
                let numbers = table.key().zip(parent.key()).map(|(own, parent)| (&own.1.number, &parent.1.number));
                !key.columns.iter().zip(&key.target_columns).any(|pair| Some(pair) == numbers) || key.resets_key(table)
            }
            _ => true,
        }
    }
}

impl ForeignKeyRow {
    /// Whether `SET NULL` or `SET DEFAULT` may change the shard key of its table.
    pub(crate) fn resets_key(&self, table: &Relation) -> bool {
        let resets = |action, columns: &[i16]| {
            table.key().is_some_and(|(_, key)| {
                columns.contains(&key.number)
                    && (action == ForeignKeyAction::SetDefault || action == ForeignKeyAction::SetNull && !key.not_null)
            })
        };
        resets(self.on_update, &self.columns) || resets(self.on_delete, &self.cleared_columns)
    }
}

impl<'a> CrossShardKey<'a> {
    fn new(table: &'a Relation, name: &'a str, kind: KeyKind<'a>) -> Self {
        let class = if matches!(kind, KeyKind::Unique { .. }) { "unique" } else { "foreign" };
        let names = [class, &table.schema, &table.name, name].join("\0");
        let hash = HashFunction::SipHash.hash(&Key::Text(names.as_bytes().into()));
        Self { id: format!("{hash:016x}"), name, table, kind }
    }

    /// The function of the `shardwire` schema that installs it on one of so many shards, and the arguments that follow
    /// the secret. With `rebuilds`, a unique index gets an empty table of claims even if nothing has changed.
    pub fn installation(&self, shard: ShardId, shards: usize, rebuilds: bool) -> (&'static str, Vec<String>) {
        let Self { id, name, table, .. } = self;
        let (function, rest) = match self.kind {
            KeyKind::Unique { .. } => {
                ("install_unique", vec![name.to_string(), shard.to_string(), shards.to_string(), rebuilds.to_string()])
            }
            KeyKind::Foreign { .. } => {
                let shard_key = table.key().map(|(_, column)| column.name.clone()).unwrap_or_default();
                ("install_foreign_key", vec![table.name.clone(), name.to_string(), shard_key])
            }
        };
        (function, [id.clone(), table.schema.clone()].into_iter().chain(rest).collect())
    }

    pub fn has_stand_in(&self) -> bool {
        matches!(self.kind, KeyKind::Foreign { has_stand_in: true, .. })
    }

    pub fn parent(&self) -> Option<&'a Relation> {
        match self.kind {
            KeyKind::Unique { .. } => None,
            KeyKind::Foreign { parent, .. } => Some(parent),
        }
    }
}

impl std::fmt::Display for CrossShardKey<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { name, table, .. } = self;
        match self.kind {
            KeyKind::Unique { is_primary: true, .. } => write!(f, "primary key \"{name}\" of {table}"),
            KeyKind::Unique { .. } => write!(f, "unique index \"{name}\" of {table}"),
            KeyKind::Foreign { parent, .. } => write!(f, "foreign key \"{name}\" from {table} to {parent}"),
        }
    }
}
