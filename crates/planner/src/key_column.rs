//! The key column of a table that is written: which shard a value belongs on once the column has stored it.

use shardwire_base::error::Error;
use shardwire_base::placement::{ColoId, Key, KeyType, ShardId, ShardMap};
use shardwire_base::type_oid;
use shardwire_base::wire::Format;
use shardwire_catalog::{Catalog, Oid, Relation, TableColumn};

#[derive(Clone, Debug)]
pub struct KeyColumn {
    pub table: String,
    pub table_oid: Oid,
    pub name: String,
    pub colo: ColoId,
    pub key_type: KeyType,
    /// SQL for its type, without domain or length.
    pub type_sql: String,
    length: KeyLength,
}

/// A `varchar(n)` drops the trailing spaces that do not fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyLength {
    Unlimited,
    Characters(usize),
    /// The domain with this OID hides it.
    Unknown(u32),
}

impl KeyLength {
    /// Whether a column of this length stores every value of the other as it is.
    pub fn holds(self, other: Self) -> bool {
        match (self, other) {
            (Self::Characters(room), Self::Characters(longest)) => longest <= room,
            _ => self == Self::Unlimited || self == other,
        }
    }

    pub fn of(column: &TableColumn, catalog: &Catalog) -> Self {
        match usize::try_from(column.typmod.saturating_sub(4)) {
            _ if catalog.base_type(column.type_oid) != type_oid::VARCHAR => Self::Unlimited,
            _ if column.type_oid != type_oid::VARCHAR => Self::Unknown(column.type_oid),
            Ok(characters) => Self::Characters(characters),
            Err(_) => Self::Unlimited,
        }
    }
}

impl KeyColumn {
    pub fn of(table: &Relation, catalog: &Catalog) -> Option<Self> {
        let (colo, column) = table.key()?;
        let length = KeyLength::of(column, catalog);
        let (name, type_sql) = (column.name.clone(), base_type_sql(column, catalog));
        Some(Self {
            table: table.name.clone(),
            table_oid: table.oid,
            name,
            colo,
            key_type: table.key_type?,
            type_sql,
            length,
        })
    }

    /// `None` where the stored key cannot be told.
    #[inline]
    pub fn shard_of(&self, key: &Key, map: &ShardMap) -> Option<ShardId> {
        let text = match key {
            Key::Text(text) if text.ends_with(b" ") => text,
            _ => return Some(map.shard_of(self.colo, key)),
        };
        let cut = match self.length {
            KeyLength::Unlimited => None,
            KeyLength::Characters(count) => str::from_utf8(text).ok()?.char_indices().nth(count).map(|(at, _)| at),
            KeyLength::Unknown(_) => return None,
        };
        Some(map.shard_of(self.colo, &Key::Text(text.get(..cut.unwrap_or(text.len()))?.into())))
    }

    #[inline]
    pub fn shard_of_value(&self, value: &[u8], format: Format, map: &ShardMap) -> Option<ShardId> {
        let key = match format {
            Format::Text => self.key_type.read_text(value),
            Format::Binary => self.key_type.read_binary(value),
        };
        self.shard_of(&key?, map)
    }

    /// Like [`Self::shard_of_value`], for a value that may be NULL.
    #[inline]
    pub fn shard_of_field(&self, value: Option<&[u8]>, format: Format, map: &ShardMap) -> Option<ShardId> {
        value.map_or(Some(map.shard_of_null(self.colo)), |value| self.shard_of_value(value, format, map))
    }

    /// Where a row without a usable key is sent, so that Postgres can say what is wrong with it.
    pub fn judge(&self, map: &ShardMap) -> ShardId {
        map.shards_of(self.colo).iter().next().unwrap_or(ShardId::HOME)
    }

    /// For when Postgres found nothing wrong with such a row.
    pub fn unplaced(&self) -> Error {
        Error::refused(
            format!("a row of \"{}\" has no usable value for its shard key \"{}\"", self.table, self.name),
            "Give every row a key that its column stores unchanged.",
        )
    }

    pub fn moved(&self) -> Error {
        Error::refused(
            format!("changing the shard key \"{}\" would move a row of \"{}\" to another shard", self.name, self.table),
            "Delete the row and insert it under its new key, in one transaction.",
        )
    }
}

/// A cast to this never cuts a value short, so the column still applies its own length and its domain's checks.
pub fn base_type_sql(column: &TableColumn, catalog: &Catalog) -> String {
    let base = catalog.type_by_oid(catalog.base_type(column.type_oid));
    base.map_or(&column.type_name, |base| &base.sql).clone()
}
