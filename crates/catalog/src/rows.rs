//! What `query.sql` and `oids.sql` return. One-letter codes are those of Postgres's own catalogs.

use serde::Deserialize;

use super::{Oid, Policy};
use crate::uses::Uses;

/// A column's number in Postgres, which counts dropped columns too.
pub type ColumnNumber = i16;

#[derive(Deserialize)]
pub struct CatalogRows {
    pub relations: Vec<RelationRow>,
    pub columns: Vec<ColumnRow>,
    pub inheritance: Vec<InheritanceRow>,
    pub indexes: Vec<IndexRow>,
    pub foreign_keys: Vec<ForeignKeyRow>,
    pub exclusions: Vec<ExclusionRow>,
    pub checks: Vec<CheckRow>,
    pub conversions: Vec<ConversionRow>,
    /// Those of partition keys too, which run on the same writes.
    pub index_expressions: Vec<IndexExpressionRow>,
    /// The functions of event triggers.
    pub event_triggers: Vec<Oid>,
    pub triggers: Vec<TriggerRow>,
    pub policies: Vec<PolicyRow>,
    pub rules: Vec<RuleRow>,
    pub views: Vec<ViewRow>,
    pub sequences: Vec<SequenceRow>,
    pub sequence_users: Vec<SequenceUserRow>,
    pub functions: Vec<FunctionRow>,
    pub operators: Vec<OperatorRow>,
    pub types: Vec<TypeRow>,
    pub collations: Vec<CollationRow>,
}

#[derive(Deserialize)]
pub struct ShardOids {
    pub types: Vec<(String, String, Oid)>,
    pub relations: Vec<(String, String, Oid)>,
}

#[derive(Deserialize)]
pub struct RelationRow {
    pub oid: Oid,
    pub schema: String,
    pub name: String,
    pub kind: char,
    pub file: Oid,
    pub row_security: bool,
    pub policies: Option<Vec<Policy>>,
}

#[derive(Deserialize)]
pub struct ColumnRow {
    pub relation: Oid,
    pub number: ColumnNumber,
    pub name: String,
    pub type_oid: Oid,
    pub typmod: i32,
    pub type_name: String,
    pub collation: Oid,
    pub not_null: bool,
    pub identity: String,
    pub is_computed: bool,
    pub uses: Uses,
    pub default: Option<String>,
}

#[derive(Deserialize)]
pub struct InheritanceRow {
    pub child: Oid,
    pub parent: Oid,
}

/// Unique indexes, and all those of temporary tables.
#[derive(Deserialize)]
pub struct IndexRow {
    pub relation: Oid,
    pub name: String,
    pub is_primary: bool,
    pub is_unique: bool,
    pub is_deferrable: bool,
    pub columns: Vec<ColumnNumber>,
    pub collations: Vec<Oid>,
}

#[derive(Deserialize)]
pub struct ForeignKeyRow {
    pub relation: Oid,
    pub name: String,
    pub columns: Vec<ColumnNumber>,
    pub target: Oid,
    pub target_columns: Vec<ColumnNumber>,
    pub on_update: ForeignKeyAction,
    pub on_delete: ForeignKeyAction,
    /// The columns that `ON DELETE SET` sets.
    pub cleared_columns: Vec<ColumnNumber>,
}

#[derive(Deserialize, Clone, Copy, PartialEq, Eq)]
pub enum ForeignKeyAction {
    #[serde(rename = "a", alias = "r")]
    Nothing,
    #[serde(rename = "c")]
    Cascade,
    #[serde(rename = "n")]
    SetNull,
    #[serde(rename = "d")]
    SetDefault,
}

#[derive(Deserialize)]
pub struct ExclusionRow {
    pub relation: Oid,
    pub name: String,
    /// The columns that it compares with `=`.
    pub equal_columns: Vec<ColumnNumber>,
}

#[derive(Deserialize)]
pub struct CheckRow {
    pub relation: Oid,
    pub name: String,
    pub uses: Uses,
}

/// The expressions and the condition of an index.
#[derive(Deserialize)]
pub struct IndexExpressionRow {
    pub relation: Oid,
    pub uses: Uses,
}

/// A user's cast, or a check of a domain.
#[derive(Deserialize)]
pub struct ConversionRow {
    pub oid: Oid,
    pub description: String,
    /// The cast's function, or 0 for a domain check.
    pub function: Oid,
    pub uses: Uses,
}

#[derive(Deserialize)]
pub struct TriggerRow {
    pub relation: Oid,
    pub name: String,
    pub flags: i16,
    /// The names in its `REFERENCING` clause.
    pub transition_tables: [Option<String>; 2],
    pub function: Oid,
    pub uses: Uses,
}

#[derive(Deserialize)]
pub struct PolicyRow {
    pub relation: Oid,
    pub name: String,
    pub uses: Uses,
}

#[derive(Deserialize)]
pub struct RuleRow {
    pub relation: Oid,
    pub name: String,
    pub event: char,
    pub uses: Uses,
}

#[derive(Deserialize)]
pub struct ViewRow {
    pub relation: Oid,
    pub version: String,
    /// `None`, with `uses` empty, if the router already has this version of the view.
    pub definition: Option<String>,
    pub uses: Uses,
    /// The security options that are on.
    pub options: Vec<String>,
}

#[derive(Deserialize)]
pub struct SequenceRow {
    pub relation: Oid,
    pub increment: i64,
    pub start: i64,
    pub min: i64,
    pub max: i64,
    pub cache: i64,
    pub cycles: bool,
}

/// A column that owns a sequence, or whose default takes values from it.
#[derive(Deserialize)]
pub struct SequenceUserRow {
    pub sequence: Oid,
    pub relation: Oid,
    pub column: ColumnNumber,
    pub owns: bool,
}

#[derive(Deserialize)]
pub struct FunctionRow {
    pub oid: Oid,
    pub schema: String,
    pub name: String,
    pub kind: char,
    pub argument_types: Vec<Oid>,
    pub defaults: usize,
    pub is_variadic: bool,
    pub returns_set: bool,
    pub is_trigger: bool,
    pub volatility: char,
    pub argument_names: Option<Vec<String>>,
    pub argument_modes: Option<Vec<char>>,
    pub language: String,
    pub source: Option<String>,
    pub library: Option<String>,
    pub uses: Uses,
    /// An aggregate's transition and final functions.
    pub steps: Option<Vec<Oid>>,
}

#[derive(Deserialize)]
pub struct OperatorRow {
    pub oid: Oid,
    pub schema: String,
    pub name: String,
    pub operands: [Oid; 2],
    pub function: Oid,
}

#[derive(Deserialize)]
pub struct TypeRow {
    pub oid: Oid,
    pub schema: String,
    pub name: String,
    pub kind: char,
    pub array: Oid,
    pub collation: Oid,
    pub has_binary_format: bool,
    pub is_array: bool,
    /// The element, base type, range or relation that it is made of.
    pub inner: Oid,
    /// The types of the fields of a composite type that is no relation's row type.
    pub fields: Vec<Oid>,
    pub default: Option<String>,
    pub uses: Uses,
}

#[derive(Deserialize)]
pub struct CollationRow {
    pub oid: Oid,
    pub schema: String,
    pub name: String,
    pub is_deterministic: bool,
    pub provider: char,
    pub locale: Option<String>,
}

impl TriggerRow {
    pub fn fires_on(&self, command: super::WriteCommand) -> bool {
        let flag = match command {
            super::WriteCommand::Insert => 4,
            super::WriteCommand::Delete => 8,
            super::WriteCommand::Update => 16,
            super::WriteCommand::Truncate => 32,
        };
        self.flags & flag != 0
    }

    pub fn is_for_each_row(&self) -> bool {
        self.flags & 1 != 0
    }

    /// Whether it is `BEFORE ... FOR EACH ROW`, and so decides which row is stored.
    pub fn stores_row(&self) -> bool {
        self.flags & 3 == 3
            && (self.fires_on(super::WriteCommand::Insert) || self.fires_on(super::WriteCommand::Update))
    }
}

impl RuleRow {
    pub fn command(&self) -> super::WriteCommand {
        match self.event {
            '2' => super::WriteCommand::Update,
            '3' => super::WriteCommand::Insert,
            _ => super::WriteCommand::Delete,
        }
    }
}
