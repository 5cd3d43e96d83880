//! Types and collations. Their `sql` names mean the same on every shard and under any `search_path`.

use super::{Catalog, FIRST_USER_OID, Oid};

#[derive(Debug, Clone)]
pub struct Type {
    pub oid: Oid,
    pub schema: String,
    pub name: String,
    /// Quoted and qualified, such as `"pg_catalog"."varchar"`; it implies no length.
    pub sql: String,
    pub kind: TypeKind,
    /// The type of an array of these.
    pub array: Option<Oid>,
    /// Set if the type is collatable.
    pub collation: Option<Oid>,
    /// Whether the type has a binary format of its own. That of a container also depends on what it holds.
    pub has_binary_format: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum TypeKind {
    Base,
    Enum,
    Pseudo,
    Array {
        element: Oid,
    },
    Domain {
        base: Oid,
    },
    /// A composite type, or the row type of a relation.
    Composite {
        relation: Oid,
        /// The types of its fields. Empty for a row type, whose relation has them.
        fields: Vec<Oid>,
    },
    Range {
        element: Oid,
    },
    Multirange {
        range: Oid,
    },
}

#[derive(Debug, Clone)]
pub struct Collation {
    /// Quoted and qualified, to follow `COLLATE`.
    pub sql: String,
    /// Whether strings are equal only when their bytes are.
    pub is_deterministic: bool,
    /// Whether strings sort as their bytes do.
    pub orders_by_bytes: bool,
}

impl Type {
    pub fn is_built_in(&self) -> bool {
        self.oid < FIRST_USER_OID
    }
}

impl Catalog {
    /// Whether the type of each column has the same OID in the other catalog.
    pub fn has_column_types_of(&self, other: &Self) -> bool {
        let mut columns = self.relations().flat_map(|relation| &relation.columns);
        columns.all(|column| {
            let [own, others] =
                [self, other].map(|catalog| catalog.type_by_oid(column.type_oid).map(|found| &found.sql));
            own == others
        })
    }
}

impl Collation {
    pub const DEFAULT_OID: Oid = 100;
}
