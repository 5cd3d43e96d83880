//! How rows travel from shards into another statement without loss: as one array parameter for each column.
//!
//! Built-in scalars go in binary, and so does whatever else has a text that depends on settings. The rest goes as text
//! and is cast back. So does every array, because `unnest` would flatten an array of arrays.

use foldhash::HashSet;

use crate::splice::Edits;
use shardwire_base::error::{Error, Result};
use shardwire_base::type_oid;
use shardwire_base::wire::{Column, Format};
use shardwire_catalog::{Catalog, Oid, Type, TypeKind};
use shardwire_sql::lexer::{OwnedStatement, Statement};
use shardwire_sql::parse::Span;

/// Types with a lower OID are written into Postgres's source, and are the same in every version that has them.
const FIRST_GENERATED_OID: Oid = 10_000;
const XML_ARRAY: Oid = 143;
const FLOAT_ARRAYS: [Oid; 2] = [type_oid::FLOAT4_ARRAY, type_oid::FLOAT8_ARRAY];

#[derive(Clone, Debug)]
pub struct Transport {
    columns: Vec<Carried>,
}

#[derive(Clone, Debug)]
struct Carried {
    form: Form,
    element: Oid,
    array: Oid,
    element_sql: String,
    /// The column's own type, and its modifier such as `(10,2)`.
    sql: String,
    modifier: String,
    /// `unnest` in `FROM` would turn its fields into columns.
    is_row: bool,
    styles: Styles,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Form {
    Binary,
    Text,
    /// Fetched in binary, and written as text by the router with all its digits.
    FloatArray,
    /// Cast to text by the query, since both output formats of `xml` rewrite its declaration.
    Xml,
    XmlArray,
}

/// Which settings decide whether a text reads back as the same value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Styles {
    /// `DateStyle`.
    pub dates: bool,
    /// `extra_float_digits` and `lc_monetary`.
    pub numbers: bool,
}

impl Transport {
    /// For the columns of a statement that is sent as it is.
    pub fn new(columns: &[Column], catalog: &Catalog) -> Result<Self> {
        let this = Self::with_casts(columns, catalog)?;
        let xml = this.forms().position(|form| matches!(form, Form::Xml | Form::XmlArray));
        xml.map_or(Ok(this), |at| Err(xml_refusal(&columns[at])))
    }

    /// For columns that are fetched through [`Self::source`] or [`Self::output`].
    pub fn with_casts(columns: &[Column], catalog: &Catalog) -> Result<Self> {
        Ok(Self { columns: columns.iter().map(|column| carry(column, catalog)).collect::<Result<_>>()? })
    }

    /// The format in which one value of this type reads back the same under any settings, as far as there is one.
    pub fn exact_format(oid: Oid, catalog: &Catalog) -> Format {
        let needs_binary = catalog.type_by_oid(oid).is_some_and(|found| needs_binary(found, catalog));
        if needs_binary { Format::Binary } else { Format::Text }
    }

    /// The query that fetches the rows of this one.
    pub fn source(&self, sql: &str) -> String {
        let names: Vec<String> = (1..=self.columns.len()).map(|number| format!("c{number}")).collect();
        let outputs: Vec<String> = names.iter().enumerate().map(|(at, name)| self.output(at, name)).collect();
        if outputs == names {
            return sql.to_owned();
        }
        format!("SELECT {} FROM ({sql}) AS part({})", outputs.join(", "), names.join(", "))
    }

    /// The expression that fetches a column, given its name.
    pub fn output(&self, at: usize, name: &str) -> String {
        match self.columns[at].form {
            Form::Xml => format!("{name}::pg_catalog.text"),
            Form::XmlArray => format!("{name}::pg_catalog.text[]"),
            _ => name.to_owned(),
        }
    }

    /// For each column, whether the router must write its binary values as text.
    pub fn float_arrays(&self) -> Vec<bool> {
        self.forms().map(|form| form == Form::FloatArray).collect()
    }

    fn forms(&self) -> impl Iterator<Item = Form> {
        self.columns.iter().map(|column| column.form)
    }

    /// The formats to fetch the columns in.
    pub fn formats(&self) -> Vec<Format> {
        let format = |form| if matches!(form, Form::Binary | Form::FloatArray) { Format::Binary } else { Format::Text };
        self.forms().map(format).collect()
    }

    pub fn element_types(&self) -> Vec<Oid> {
        self.columns.iter().map(|column| column.element).collect()
    }

    pub fn array_types(&self) -> Vec<Oid> {
        self.columns.iter().map(|column| column.array).collect()
    }

    /// Those of the columns that go as the shards' own text.
    pub fn styles(&self) -> Styles {
        let any = |test: fn(&Carried) -> bool| self.columns.iter().any(test);
        Styles { dates: any(|column| column.styles.dates), numbers: any(|column| column.styles.numbers) }
    }

    /// SQL for the type of each array's elements.
    pub fn element_names(&self) -> impl Iterator<Item = &str> {
        self.columns.iter().map(|column| &*column.element_sql)
    }

    /// Whether an element is its column's value as it is.
    pub fn is_as_sent(&self, at: usize) -> bool {
        self.columns[at].form == Form::Binary && self.columns[at].modifier.is_empty()
    }

    /// The expression that turns the element `c1`, `c2` or so back into its column's value.
    pub fn value(&self, at: usize) -> String {
        let column = &self.columns[at];
        let cast = if self.is_as_sent(at) { String::new() } else { format!("::{}{}", column.sql, column.modifier) };
        match column.form {
            // A cast would obey `xmloption`.
            Form::Xml => format!("XMLPARSE(CONTENT c{}){cast}", at + 1),
            _ => format!("c{}{cast}", at + 1),
        }
    }

    /// A query for the rows, as columns `c1`, `c2` and so on, from the arrays in `$first` and the parameters after it.
    pub fn select(&self, first: usize) -> String {
        self.select_as(first, |at| format!("AS c{}", at + 1))
    }

    /// `suffix` gives what follows each value.
    pub fn select_as(&self, first: usize, suffix: impl Fn(usize) -> String) -> String {
        let list = |text: &dyn Fn(usize, &Carried) -> String| {
            self.columns.iter().enumerate().map(|(at, column)| text(at, column)).collect::<Vec<_>>().join(", ")
        };
        let values = list(&|at, _| format!("{} {}", self.value(at), suffix(at)).trim_end().to_owned());
        format!("SELECT {values} FROM {} AS u({})", self.unnested(first), list(&|at, _| format!("c{}", at + 1)))
    }

    /// An item of `FROM` for the arrays in `$first` and the parameters after it.
    fn unnested(&self, first: usize) -> String {
        let arrays = self.element_names().zip(first..).map(|(element, number)| format!("${number}::{element}[]"));
        match self.columns.iter().any(|column| column.is_row) {
            true => {
                let items: Vec<String> = arrays.map(|array| format!("pg_catalog.unnest({array}) AS unnest")).collect();
                format!("(SELECT {})", items.join(", "))
            }
            false => format!("unnest({})", arrays.collect::<Vec<_>>().join(", ")),
        }
    }

    /// Makes SQL that holds [`Self::select`] read `rows`, a parenthesized query, in place of the arrays. The client's own
    /// text cannot be mistaken for that, since its parameters have lower numbers.
    pub fn without_arrays(&self, sql: &str, first: usize, rows: &str) -> Result<String> {
        let (sql, item) = (OwnedStatement::new(sql)?, OwnedStatement::new(&self.unnested(first))?);
        let (sql, item, mut edits) = (sql.statement(), item.statement(), Edits::default());
        let uses =
            |text: &Statement| Vec::from_iter((0..text.tokens.len()).filter(|&at| text.parameter(at) == Some(first)));
        let (before, length) = (uses(&item).pop().unwrap_or(0), item.tokens.len());
        for at in uses(&sql) {
            let start = at.saturating_sub(before);
            let is_same = |token: usize| match item.name(token) {
                None => sql.spelling(start + token) == item.spelling(token),
                name => sql.name(start + token) == name,
            };
            if !(0..length).all(is_same) {
                return Err(Error::refused(
                    "the rows that one part of this write passes to another are too many to be moved in this form",
                    "Write fewer rows at a time, or pass the fields of composite values as columns.",
                ));
            }
            edits.replace(Span::new(start, start + length), rows);
        }
        Ok(edits.apply(&sql))
    }
}

fn carry(column: &Column, catalog: &Catalog) -> Result<Carried> {
    let is_nameable =
        |found: &&Type| found.oid == type_oid::VOID || !holds(found, catalog, &|inner| inner.kind == TypeKind::Pseudo);
    let found = catalog.type_by_oid(column.type_oid).filter(is_nameable).ok_or_else(|| {
        Error::refused(
            format!("column \"{}\" holds an anonymous record, which cannot be moved between shards", column.name),
            "Select its fields as columns, or cast it to a named type or to jsonb.",
        )
    })?;
    let (sql, modifier) = (type_sql(found), modifier(column));
    let base = catalog.type_by_oid(catalog.base_type(found.oid)).unwrap_or(found);
    let form = match base.oid {
        type_oid::XML => Form::Xml,
        XML_ARRAY => Form::XmlArray,
        oid if FLOAT_ARRAYS.contains(&oid) => Form::FloatArray,
        _ if holds(found, catalog, &|inner| inner.oid == type_oid::XML) => return Err(xml_refusal(column)),
        _ => Form::Text,
    };
    let is_scalar = found.oid < FIRST_GENERATED_OID && found.kind == TypeKind::Base && !found.name.ends_with("vector");
    let is_binary = form == Form::Text
        && !matches!(base.kind, TypeKind::Array { .. })
        && if is_scalar { has_portable_binary(found) } else { needs_binary(found, catalog) };
    Ok(match found.array.filter(|_| is_binary) {
        Some(array) => {
            let (element_sql, is_row) = (sql.clone(), matches!(base.kind, TypeKind::Composite { .. }));
            let (form, element, styles) = (Form::Binary, found.oid, Styles::default());
            Carried { form, element, array, element_sql, sql, modifier, is_row, styles }
        }
        None => {
            let styles = if form == Form::Text { styles(found, catalog) } else { Styles::default() };
            let element_sql = "pg_catalog.text".into();
            Carried {
                form,
                element: type_oid::TEXT,
                array: type_oid::TEXT_ARRAY,
                element_sql,
                sql,
                modifier,
                is_row: false,
                styles,
            }
        }
    })
}

fn xml_refusal(column: &Column) -> Error {
    Error::refused(
        format!("the xml in column \"{}\" cannot be moved between shards unchanged", column.name),
        "Cast it to text, and back to xml where it is used.",
    )
}

/// The value of a `regclass` is an OID, which only its text makes the same on every shard.
fn has_portable_binary(found: &Type) -> bool {
    found.has_binary_format && !(found.is_built_in() && found.name.starts_with("reg"))
}

/// Whether the type's text depends on settings, and its binary format can take the place of that.
fn needs_binary(found: &Type, catalog: &Catalog) -> bool {
    styles(found, catalog) != Styles::default() && !holds(found, catalog, &|inner| !has_portable_binary(inner))
}

fn styles(found: &Type, catalog: &Catalog) -> Styles {
    // An extension's type may print floats, as `cube` does, unless it is a kind of string.
    let is_opaque = |inner: &Type| inner.kind == TypeKind::Base && !inner.is_built_in() && inner.collation.is_none();
    let is_number = |inner: &Type| {
        matches!(inner.oid, type_oid::FLOAT4 | type_oid::FLOAT8 | type_oid::MONEY)
            || type_oid::GEOMETRIC.contains(&inner.oid)
            || is_opaque(inner)
    };
    let is_date = |inner: &Type| matches!(inner.oid, type_oid::DATE | type_oid::TIMESTAMP | type_oid::TIMESTAMPTZ);
    Styles { dates: holds(found, catalog, &is_date), numbers: holds(found, catalog, &is_number) }
}

fn type_sql(found: &Type) -> String {
    let is_plain = found.is_built_in() && found.schema == "pg_catalog";
    if is_plain { format!("pg_catalog.{}", found.name) } else { found.sql.clone() }
}

/// Whether the test holds for a type, or for one that it is made of.
pub fn holds(found: &Type, catalog: &Catalog, test: &dyn Fn(&Type) -> bool) -> bool {
    // Types nest without limit and share their parts, so each is visited once and not by recursion.
    let (mut pending, mut seen) = (vec![found], HashSet::default());
    while let Some(next) = pending.pop() {
        if test(next) {
            return true;
        }
        let mut visit = |oid: Oid| pending.extend(catalog.type_by_oid(oid).filter(|_| seen.insert(oid)));
        match next.kind {
            TypeKind::Array { element: oid } | TypeKind::Range { element: oid } => visit(oid),
            TypeKind::Domain { base: oid } | TypeKind::Multirange { range: oid } => visit(oid),
            TypeKind::Composite { relation, ref fields } => {
                let columns = catalog.relation_by_oid(relation).into_iter().flat_map(|relation| &relation.columns);
                columns.map(|column| column.type_oid).chain(fields.iter().copied()).for_each(visit);
            }
            _ => {}
        }
    }
    false
}

/// Whether Postgres cannot group by a type: `json`, `xml`, `jsonpath`, the geometric ones, and what is made of them.
pub fn lacks_equality(oid: Oid, catalog: &Catalog) -> bool {
    let lacks = |inner: &Type| {
        matches!(inner.oid, type_oid::JSON | type_oid::XML | type_oid::JSONPATH)
            || type_oid::GEOMETRIC.contains(&inner.oid)
    };
    catalog.type_by_oid(oid).is_some_and(|found| holds(found, catalog, &lacks))
}

/// The arms of a recursive query must agree on modifiers.
fn modifier(column: &Column) -> String {
    const LENGTH_HEADER: i32 = 4;
    match (column.type_oid, column.type_modifier) {
        (_, ..0) => String::new(),
        (type_oid::BPCHAR | type_oid::VARCHAR, modifier) => format!("({})", modifier - LENGTH_HEADER),
        (type_oid::NUMERIC, modifier) => {
            let packed = modifier - LENGTH_HEADER;
            format!("({},{})", packed >> 16, ((packed & 0x7ff) ^ 1024) - 1024)
        }
        (
            type_oid::TIME
            | type_oid::TIMESTAMP
            | type_oid::TIMESTAMPTZ
            | type_oid::TIMETZ
            | type_oid::BIT
            | type_oid::VARBIT,
            modifier,
        ) => format!("({modifier})"),
        _ => String::new(),
    }
}
