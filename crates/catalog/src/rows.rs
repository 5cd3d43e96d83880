//! What `objects.sql` and `all_oids.sql` return. One-letter codes are those of Postgres's own catalogs.

use foldhash::HashMap;
use serde::Deserialize;

use super::{Oid, Policy};
use crate::CodeBody;
use crate::uses::Uses;

/// A column's number in Postgres, which counts dropped columns too.
pub type ColumnNumber = i16;

/// The rows of all the objects that were asked for, or those of one object.
#[derive(Debug, Default, Deserialize)]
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
    pub event_triggers: Vec<EventTriggerRow>,
    pub triggers: Vec<TriggerRow>,
    pub key_triggers: Vec<KeyTriggerRow>,
    pub policies: Vec<PolicyRow>,
    pub rules: Vec<RuleRow>,
    pub views: Vec<ViewRow>,
    pub sequences: Vec<SequenceRow>,
    pub functions: Vec<FunctionRow>,
    pub operators: Vec<OperatorRow>,
    pub types: Vec<TypeRow>,
    pub collations: Vec<CollationRow>,
}

#[derive(Debug, Deserialize)]
pub struct ShardOids {
    pub types: Vec<(String, String, Oid)>,
    pub relations: Vec<(String, String, Oid)>,
}

#[derive(Debug, Deserialize)]
pub struct RelationRow {
    pub oid: Oid,
    pub schema: String,
    pub name: String,
    pub kind: char,
    pub file: Oid,
    pub row_security: bool,
    pub awaits_key: bool,
    pub policies: Option<Vec<Policy>>,
}

#[derive(Debug, Deserialize)]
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
    pub has_grants: bool,
    pub uses: Uses,
    pub default: Option<String>,
    /// The sequences and other relations that its default, or its domain's, names.
    pub default_relations: Option<Vec<Oid>>,
}

#[derive(Debug, Deserialize)]
pub struct InheritanceRow {
    pub child: Oid,
    pub parent: Oid,
}

#[derive(Debug, Deserialize)]
pub struct IndexRow {
    pub relation: Oid,
    pub name: String,
    pub is_primary: bool,
    pub is_unique: bool,
    pub is_partial: bool,
    pub is_deferrable: bool,
    pub columns: Vec<ColumnNumber>,
    pub collations: Vec<Oid>,
}

#[derive(Debug, Deserialize)]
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
    pub is_validated: bool,
    pub is_enforced: bool,
    /// Postgres has made it for a partition, from the key of a partitioned table.
    pub is_derived: bool,
    pub has_stand_in: bool,
}

#[derive(Debug, Deserialize, Clone, Copy, PartialEq, Eq)]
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

#[derive(Debug, Deserialize)]
pub struct ExclusionRow {
    pub relation: Oid,
    pub name: String,
    /// The columns that it compares with `=`.
    pub equal_columns: Vec<ColumnNumber>,
}

#[derive(Debug, Deserialize)]
pub struct CheckRow {
    pub relation: Oid,
    pub name: String,
    pub uses: Uses,
}

/// The expressions and the condition of an index.
#[derive(Debug, Deserialize)]
pub struct IndexExpressionRow {
    pub relation: Oid,
    pub uses: Uses,
}

/// A user's cast, or a check of a domain.
#[derive(Debug, Deserialize)]
pub struct ConversionRow {
    pub oid: Oid,
    pub description: String,
    /// The cast's function, or 0 for a domain check.
    pub function: Oid,
    pub uses: Uses,
}

#[derive(Debug, Deserialize)]
pub struct TriggerRow {
    pub relation: Oid,
    pub name: String,
    pub flags: i16,
    /// The names in its `REFERENCING` clause.
    pub transition_tables: [Option<String>; 2],
    pub arguments: Vec<String>,
    /// Those of `UPDATE OF`.
    pub columns: Vec<ColumnNumber>,
    pub enabled: char,
    pub has_condition: bool,
    pub is_deferrable: bool,
    pub function: Oid,
    pub uses: Uses,
}

/// A trigger by which the router enforces a key across shards.
#[derive(Debug, Deserialize)]
pub struct KeyTriggerRow {
    pub relation: Oid,
    /// The key's id.
    pub key: String,
    pub flags: i16,
    pub is_enabled: bool,
}

#[derive(Debug, Deserialize)]
pub struct PolicyRow {
    pub relation: Oid,
    pub name: String,
    pub command: char,
    /// `USING` and `WITH CHECK` as SQL, if they may use a table.
    pub expressions: [Option<String>; 2],
    pub uses: Uses,
}

#[derive(Debug, Deserialize)]
pub struct RuleRow {
    pub relation: Oid,
    pub name: String,
    pub event: char,
    pub is_instead: bool,
    pub uses: Uses,
    /// Its `CREATE RULE`, unless it has just been dropped.
    pub definition: Option<String>,
}

#[derive(Debug, Deserialize)]
pub struct ViewRow {
    pub relation: Oid,
    pub version: String,
    /// The query leaves this and `uses` out if the router has this version, since printing a view takes locks.
    pub definition: Option<String>,
    pub uses: Uses,
    /// The security options that are on.
    pub options: Vec<String>,
}

#[derive(Debug, Deserialize)]
pub struct SequenceRow {
    pub relation: Oid,
    pub increment: i64,
    pub start: i64,
    pub min: i64,
    pub max: i64,
    pub cache: i64,
    pub cycles: bool,
    pub owner: Option<(Oid, ColumnNumber)>,
}

#[derive(Debug, Deserialize)]
pub struct EventTriggerRow {
    pub oid: Oid,
    pub function: Oid,
}

#[derive(Debug, Deserialize)]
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
    /// As its user wrote it.
    pub source: Option<String>,
    /// What the shards have instead, if the router has changed it.
    #[serde(skip)]
    pub stored_source: Option<String>,
    pub library: Option<String>,
    pub uses: Uses,
    /// An aggregate's transition and final functions.
    pub steps: Option<Vec<Oid>>,
    /// What `source` says, if it is in a language that can be read.
    #[serde(skip)]
    pub body: Option<Box<CodeBody>>,
}

#[derive(Debug, Deserialize)]
pub struct OperatorRow {
    pub oid: Oid,
    pub schema: String,
    pub name: String,
    pub operands: [Oid; 2],
    pub function: Oid,
}

#[derive(Debug, Deserialize)]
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

#[derive(Debug, Deserialize)]
pub struct CollationRow {
    pub oid: Oid,
    pub schema: String,
    pub name: String,
    pub is_deterministic: bool,
    pub provider: char,
    pub locale: Option<String>,
}

impl CatalogRows {
    pub fn by_object(self) -> HashMap<Oid, Self> {
        let mut objects: HashMap<Oid, Self> = HashMap::default();
        macro_rules! split {
            ($($object:ident: $($rows:ident),*;)*) => {{
                let Self { $($($rows,)*)* } = self;
                $($(for row in $rows {
                    let own = &mut objects.entry(row.$object).or_default().$rows;
                    own.reserve_exact(usize::from(own.is_empty()));
                    own.push(row);
                })*)*
            }};
        }
        split! {
            oid: relations, conversions, event_triggers, functions, operators, types, collations;
            relation: columns, indexes, foreign_keys, exclusions, checks, index_expressions, triggers, policies, rules,
                views, sequences, key_triggers;
            child: inheritance;
        }
        objects
    }

    /// Fills in what the query leaves out of an object's rows. `known` are the rows that it had until now.
    pub fn completed_from(mut self, known: &Self) -> Self {
        for view in &mut self.views {
            match (&view.definition, known.views.first()) {
                (Some(text), _) => view.definition = Some(text.trim().trim_end_matches(';').to_owned()),
                (None, Some(known)) => (view.definition, view.uses) = (known.definition.clone(), known.uses.clone()),
                (None, None) => {}
            }
        }
        for function in self.functions.iter_mut().filter(|row| matches!(row.language.as_str(), "sql" | "plpgsql")) {
            if let Some(written) = function.source.as_deref().and_then(crate::adapt::as_written) {
                function.stored_source = function.source.replace(written);
            }
            function.body = Some(Box::new(CodeBody::of_text(function.source.as_deref().unwrap_or_default())));
        }
        self
    }

    /// What each stored expression and query uses.
    pub fn all_uses(&self) -> impl Iterator<Item = &Uses> {
        macro_rules! uses {
            ($($rows:ident),*) => { std::iter::empty()$(.chain(self.$rows.iter().map(|row| &row.uses)))* };
        }
        uses!(columns, checks, conversions, index_expressions, triggers, policies, rules, views, functions, types)
    }
}

fn event_flag(command: super::WriteCommand) -> i16 {
    match command {
        super::WriteCommand::Insert => 4,
        super::WriteCommand::Delete => 8,
        super::WriteCommand::Update => 16,
        super::WriteCommand::Truncate => 32,
    }
}

impl KeyTriggerRow {
    pub fn fires_on(&self, command: super::WriteCommand) -> bool {
        self.flags & event_flag(command) != 0
    }
}

impl TriggerRow {
    pub fn fires_on(&self, command: super::WriteCommand) -> bool {
        self.flags & event_flag(command) != 0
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
