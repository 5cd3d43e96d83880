//! SQL with the values of its parameters. Values always travel as parameters, so that keys among them pick shards.

use foldhash::HashMap;

use super::value::{DataType, Table, Value, array_literal};
use shardwire_base::error::{Error, Result};
use shardwire_base::wire::{Format, Parameter};
use shardwire_base::{sqlstate, type_oid};
use shardwire_catalog::{Catalog, Oid};
use shardwire_planner::Edits;
use shardwire_sql::lexer::OwnedStatement;
use shardwire_sql::parse::Span;
use shardwire_sql::quote;

/// The alias of a subquery whose row is a record.
const ROW: &str = "\"shardwire.row\"";

#[derive(Clone, Default)]
pub struct BoundSql {
    pub sql: String,
    pub arguments: Arguments,
}

#[derive(Clone, Default)]
pub struct Arguments {
    pub types: Vec<Oid>,
    pub values: Vec<Parameter>,
    /// The value behind each piece of SQL that [`Self::value`] has given, which need not be asked of Postgres.
    known: HashMap<String, Value>,
}

impl BoundSql {
    pub fn new(sql: impl Into<String>, types: &[Oid], values: Vec<Parameter>) -> Self {
        Self { sql: sql.into(), arguments: Arguments { types: types.to_vec(), values, known: HashMap::default() } }
    }

    /// The same statement without the parameters that it no longer names.
    pub(super) fn trimmed(&self) -> Result<Self> {
        let text = OwnedStatement::new(&self.sql)?;
        let (statement, Arguments { types, values, .. }) = (text.statement(), &self.arguments);
        let (mut kept, mut numbers, mut edits) = (Arguments::default(), HashMap::default(), Edits::default());
        // In the body of a new function or a prepared statement, `$1` is not this statement's.
        for at in (0..statement.tokens.len()).filter(|_| !types.is_empty()) {
            let Some(old) = statement.parameter(at).and_then(|number| number.checked_sub(1)) else { continue };
            let Some((&oid, value)) = types.get(old).zip(values.get(old)) else {
                return Err(super::postgres_error("42P02", format!("there is no parameter ${}", old + 1)));
            };
            let new = numbers.entry(old).or_insert_with(|| kept.push(oid, value.clone()));
            edits.replace(Span::new(at, at + 1), new.clone());
        }
        if kept.types.len() > u16::MAX.into() {
            return Err(Error::new(sqlstate::PROGRAM_LIMIT_EXCEEDED, "a statement in a routine has too many values"));
        }
        Ok(Self { sql: edits.apply(&statement), arguments: kept })
    }
}

impl Arguments {
    pub(super) fn with(&self, sql: impl Into<String>) -> BoundSql {
        BoundSql { sql: sql.into(), arguments: self.clone() }
    }

    fn push(&mut self, oid: Oid, value: Parameter) -> String {
        self.types.push(oid);
        self.values.push(value);
        format!("${}", self.values.len())
    }

    pub(super) fn text(&mut self, oid: Oid, text: Option<&str>) -> String {
        self.push(oid, text.map_or(Parameter { value: None, format: Format::Text }, Parameter::text))
    }

    pub(super) fn known(&self, sql: &str) -> Option<&Value> {
        self.known.get(sql)
    }

    /// SQL for a value.
    pub(super) fn value(&mut self, value: &Value, catalog: &Catalog) -> Result<String> {
        let DataType { oid, collation, fields, .. } = &value.data_type;
        let sql = match (&value.text, fields) {
            // A NULL may not be a valid value of its domain.
            (None, _) => self.text(catalog.base_type(*oid), None),
            (Some(_), Some(fields)) if value.data_type.is_anonymous() => {
                let values = value.fields().into_iter().zip(fields.iter());
                let items = values.map(|(value, field)| Ok((self.value(&value, catalog)?, field.name.as_str())));
                record_of(items.collect::<Result<_>>()?, "")
            }
            (Some(_), None) if value.data_type.is_anonymous() => return Err(unknown_record()),
            (Some(text), _) => self.text(*oid, Some(text)),
        };
        // From outside the subquery, the collation counts as a column's would, and not as an explicit one.
        let sql = collation.as_ref().map_or(sql.clone(), |collation| format!("(SELECT {sql} COLLATE {collation})"));
        self.known.insert(sql.clone(), value.clone());
        Ok(sql)
    }

    /// SQL for a `text[]`.
    pub(super) fn array<'a>(&mut self, values: impl Iterator<Item = Option<&'a str>>) -> String {
        self.text(type_oid::TEXT_ARRAY, Some(&array_literal(values)))
    }

    /// A query that returns the table's rows, in their order.
    pub(super) fn table(&mut self, table: &Table, catalog: &Catalog) -> Result<String> {
        let (mut arrays, mut items) = (Vec::new(), Vec::new());
        for (at, column) in table.columns.iter().enumerate() {
            let texts: Vec<_> = table.rows.iter().map(|row| row.get(at).and_then(Option::as_deref)).collect();
            items.push((self.column(&column.data_type, &texts, &mut arrays, catalog)?, column.name.as_str()));
        }
        if arrays.is_empty() {
            return Ok(format!("SELECT FROM pg_catalog.generate_series(1, {})", table.rows.len()));
        }
        let names: Vec<_> = (1..=arrays.len()).map(|number| format!("c{number}")).collect();
        Ok(format!("SELECT {} FROM ROWS FROM ({}) AS given ({})", list(items), arrays.join(", "), names.join(", ")))
    }

    /// Adds to `arrays` those that hold a column, and returns SQL for its value in one row.
    fn column(
        &mut self,
        data_type: &DataType,
        texts: &[Option<&str>],
        arrays: &mut Vec<String>,
        catalog: &Catalog,
    ) -> Result<String> {
        arrays.push(format!("pg_catalog.unnest({})", self.array(texts.iter().copied())));
        let own = format!("given.c{}", arrays.len());
        let Some(fields) = data_type.fields.as_ref().filter(|_| data_type.is_anonymous()) else {
            let is_empty = data_type.is_anonymous() && texts.iter().all(Option::is_none);
            return if is_empty { Ok("NULL::pg_catalog.record".into()) } else { from_text(&own, data_type, catalog) };
        };
        let rows: Vec<_> = texts.iter().map(|text| text.map(super::value::record_fields).unwrap_or_default()).collect();
        let mut items = Vec::new();
        for (at, field) in fields.iter().enumerate() {
            let texts: Vec<_> = rows.iter().map(|row| row.get(at).and_then(Option::as_deref)).collect();
            items.push((self.column(&field.data_type, &texts, arrays, catalog)?, field.name.as_str()));
        }
        Ok(record_of(items, &format!("WHERE {own} IS NOT NULL")))
    }
}

pub fn type_sql(oid: Oid, catalog: &Catalog) -> Result<&str> {
    let found = catalog.type_by_oid(oid).map(|found| found.sql.as_str());
    found.ok_or_else(|| Error::new(sqlstate::UNDEFINED_OBJECT, format!("type with OID {oid} does not exist")))
}

/// SQL that reads a value of this type from an expression of type `text`.
pub fn from_text(sql: &str, data_type: &DataType, catalog: &Catalog) -> Result<String> {
    if data_type.is_anonymous() {
        return Err(unknown_record());
    }
    let cast = format!("({sql})::{}", type_sql(catalog.base_type(data_type.oid), catalog)?);
    Ok(data_type.collation.iter().fold(cast, |sql, collation| format!("{sql} COLLATE {collation}")))
}

/// A select list, from each expression and its name.
pub fn list(items: Vec<(String, &str)>) -> String {
    items.iter().map(|(sql, name)| format!("{sql} AS {}", quote::name(name))).collect::<Vec<_>>().join(", ")
}

/// SQL for a record whose fields have names, which those of `ROW(..)` have not.
pub fn record_of(items: Vec<(String, &str)>, clauses: &str) -> String {
    format!("(SELECT {ROW} FROM (SELECT {} {clauses}) AS {ROW})", list(items))
}

pub fn unknown_record() -> Error {
    Error::refused(
        "a record of unknown fields cannot be passed between the statements of a routine that needs several shards",
        "Cast the record to a composite type.",
    )
}
