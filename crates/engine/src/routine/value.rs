//! Values as Postgres prints them, with their types. A record is its literal, such as `(1,"a b",)`.

use std::sync::Arc;

use crate::budget::Budget;
use shardwire_base::error::Result;
use shardwire_base::type_oid;
use shardwire_base::wire::Column;
use shardwire_catalog::{Catalog, Collation, Oid, TypeKind};
use shardwire_txn::transaction::Transaction;

pub type Row = Vec<Option<String>>;

#[derive(Clone, Debug, PartialEq)]
pub struct DataType {
    pub oid: Oid,
    pub modifier: i32,
    /// SQL for a collation other than the type's own.
    pub collation: Option<String>,
    /// Those of a record or a composite type, once they are known.
    pub fields: Option<Arc<[Field]>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Field {
    pub name: String,
    pub data_type: DataType,
}

#[derive(Clone, Debug)]
pub struct Value {
    pub data_type: DataType,
    pub text: Option<String>,
}

/// The result of a statement or of a call. Its rows count against the router's limits on memory.
pub struct Table {
    pub columns: Vec<Field>,
    pub rows: Vec<Row>,
    pub tag: String,
    /// False for a statement such as `UPDATE` without `RETURNING`.
    pub returns_rows: bool,
    budget: Budget,
}

impl DataType {
    pub const TEXT: Self = Self::of(type_oid::TEXT);

    pub const fn of(oid: Oid) -> Self {
        Self { oid, modifier: -1, collation: None, fields: None }
    }

    pub fn record(fields: impl Into<Arc<[Field]>>) -> Self {
        Self { fields: Some(fields.into()), ..Self::of(type_oid::RECORD) }
    }

    /// Whether it is a record that belongs to no named type. Postgres can print one, but not read it.
    pub fn is_anonymous(&self) -> bool {
        self.oid == type_oid::RECORD
    }

    pub fn is_composite(&self, catalog: &Catalog) -> bool {
        let kind = catalog.type_by_oid(catalog.base_type(self.oid)).map(|found| &found.kind);
        self.is_anonymous() || matches!(kind, Some(TypeKind::Composite { .. }))
    }

    /// Does nothing to a type that has no collation.
    pub fn collate(&mut self, collation: Option<&String>, catalog: &Catalog) {
        self.collation = collation.filter(|_| is_collatable(self.oid, catalog)).cloned();
    }

    pub fn field_list(&self) -> &[Field] {
        self.fields.as_deref().unwrap_or_default()
    }
}

pub fn is_collatable(oid: Oid, catalog: &Catalog) -> bool {
    catalog.type_by_oid(oid).is_some_and(|found| found.collation.is_some())
}

impl Field {
    pub fn of(column: &Column, catalog: &Catalog) -> Self {
        let stored =
            catalog.relation_by_oid(column.table).filter(|table| table.oid >= shardwire_catalog::FIRST_USER_OID);
        let collation =
            stored.and_then(|table| table.columns.get(table.position_of_number(column.attribute)?)?.collation);
        let own = catalog.type_by_oid(column.type_oid).and_then(|found| found.collation);
        let collation = collation.filter(|&oid| oid != Collation::DEFAULT_OID && Some(oid) != own);
        let collation = collation.and_then(|oid| Some(catalog.collation(oid)?.sql.clone()));
        let data_type = DataType { oid: column.type_oid, modifier: column.type_modifier, collation, fields: None };
        Self { name: column.name.clone(), data_type }
    }

    pub fn all_of(columns: Option<&[Column]>, catalog: &Catalog) -> Vec<Self> {
        columns.into_iter().flatten().map(|column| Self::of(column, catalog)).collect()
    }
}

impl Value {
    pub fn new(oid: Oid, text: impl ToString) -> Self {
        Self { data_type: DataType::of(oid), text: Some(text.to_string()) }
    }

    pub fn null(data_type: DataType) -> Self {
        Self { data_type, text: None }
    }

    pub fn boolean(holds: bool) -> Self {
        Self::new(type_oid::BOOL, if holds { "t" } else { "f" })
    }

    pub fn record(columns: &[Field], row: &[Option<String>]) -> Self {
        let values = (0..columns.len()).map(|at| row.get(at).and_then(Option::as_deref));
        Self { data_type: DataType::record(columns), text: Some(record_literal(values)) }
    }

    pub fn is_true(&self) -> bool {
        self.text.as_deref() == Some("t")
    }

    /// The fields of a record. If their types are not known, each is like a string literal without a type.
    pub fn fields(&self) -> Vec<Self> {
        let texts = self.text.as_deref().map(record_fields).unwrap_or_default();
        match &self.data_type.fields {
            Some(fields) => Self::all_of(fields, texts),
            None => texts.into_iter().map(|text| Self { data_type: DataType::of(type_oid::UNKNOWN), text }).collect(),
        }
    }

    /// A value for each column, which is NULL if the row is too short.
    pub fn all_of(columns: &[Field], row: Row) -> Vec<Self> {
        let texts = row.into_iter().chain(std::iter::repeat(None));
        columns.iter().zip(texts).map(|(column, text)| Self { data_type: column.data_type.clone(), text }).collect()
    }

    pub fn field(&self, name: &str) -> Option<Self> {
        let at = self.data_type.field_list().iter().position(|field| field.name == name)?;
        self.fields().into_iter().nth(at)
    }
}

impl Table {
    pub fn new(columns: Vec<Field>, txn: &Transaction) -> Self {
        Self { columns, rows: Vec::new(), tag: String::new(), returns_rows: true, budget: Budget::new(txn) }
    }

    pub fn push(&mut self, row: Row) -> Result<()> {
        let bytes = row.iter().map(|value| size_of_val(value) + value.as_ref().map_or(0, String::len));
        self.budget.charge(size_of::<Row>() + bytes.sum::<usize>())?;
        self.rows.push(row);
        Ok(())
    }

    /// How many rows the statement returned or changed.
    pub fn row_count(&self) -> usize {
        let tagged = self.tag.rsplit_once(' ').and_then(|(_, count)| count.parse().ok());
        if self.returns_rows { self.rows.len() } else { tagged.unwrap_or(0) }
    }

    /// The values of the first column.
    pub fn values(&self) -> impl Iterator<Item = Value> {
        let data_type = self.columns.first().map_or(DataType::TEXT, |column| column.data_type.clone());
        self.rows.iter().map(move |row| Value { data_type: data_type.clone(), text: row.first().cloned().flatten() })
    }

    /// The first column of the first row, or NULL.
    pub fn value(&self) -> Value {
        let null = || Value::null(self.columns.first().map_or(DataType::TEXT, |column| column.data_type.clone()));
        self.values().next().unwrap_or_else(null)
    }
}

/// Prints a record exactly as Postgres does.
pub fn record_literal<'a>(values: impl Iterator<Item = Option<&'a str>>) -> String {
    let print = |value: Option<&str>| match value {
        Some(text) if text.is_empty() || text.contains(|c: char| "\"\\(), \t\n\r\x0b\x0c".contains(c)) => {
            format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\"\""))
        }
        text => text.unwrap_or_default().to_owned(),
    };
    format!("({})", values.map(print).collect::<Vec<_>>().join(","))
}

/// Reads a record that Postgres has printed.
pub fn record_fields(literal: &str) -> Row {
    let inside = literal.strip_prefix('(').and_then(|rest| rest.strip_suffix(')')).unwrap_or(literal);
    let (mut fields, mut field, mut is_quoted) = (Vec::new(), None::<String>, false);
    let mut characters = inside.chars().peekable();
    while let Some(character) = characters.next() {
        match character {
            ',' if !is_quoted => fields.push(field.take()),
            '\\' => field.get_or_insert_default().extend(characters.next()),
            '"' if is_quoted && characters.peek() == Some(&'"') => {
                field.get_or_insert_default().extend(characters.next())
            }
            '"' => (field, is_quoted) = (Some(field.unwrap_or_default()), !is_quoted),
            other => field.get_or_insert_default().push(other),
        }
    }
    fields.push(field);
    fields
}

/// The literal of a `text[]`.
pub fn array_literal<'a>(values: impl Iterator<Item = Option<&'a str>>) -> String {
    let print = |value: Option<&str>| {
        value.map_or("NULL".into(), |text| format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"")))
    };
    format!("{{{}}}", values.map(print).collect::<Vec<_>>().join(","))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_is_printed_and_read_as_postgres_does() {
        let values = [Some("1"), None, Some(""), Some("a b"), Some("\"q\",\\"), Some("(x)")];
        let literal = r#"(1,,"","a b","""q"",\\","(x)")"#;
        assert_eq!(record_literal(values.into_iter()), literal);
        assert_eq!(record_fields(literal), values.map(|value| value.map(String::from)));
    }
}
