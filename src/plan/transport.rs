//! How rows travel from shards into another statement without loss: as one array parameter for each column.
//!
//! Built-in scalars go in binary. `unnest` would flatten an array and expand a composite, so those, and users' types,
//! go as text and are cast back.

use std::ops::RangeInclusive;

use crate::catalog::{Catalog, Oid, Type, TypeKind};
use crate::error::{Error, Result};
use crate::wire::{Column, Format};

const TEXT: Oid = 25;
const TEXT_ARRAY: Oid = 1009;
const VOID: Oid = 2278;
/// Types with a lower OID are written into Postgres's source, and are the same in every version that has them.
const FIRST_GENERATED_OID: Oid = 10_000;
/// The text of these depends on `DateStyle` or `extra_float_digits`: the floats, the geometric types, the times.
const STYLED: [RangeInclusive<Oid>; 3] = [600..=718, 1114..=1114, 1184..=1184];

#[derive(Clone, Debug)]
pub struct Transport {
    columns: Vec<Carried>,
}

#[derive(Clone, Debug)]
struct Carried {
    format: Format,
    element: Oid,
    array: Oid,
    element_sql: String,
    /// The column's own type, and its modifier such as `(10,2)`.
    sql: String,
    modifier: String,
    is_styled: bool,
}

impl Transport {
    pub fn new(columns: &[Column], catalog: &Catalog) -> Result<Self> {
        Ok(Self { columns: columns.iter().map(|column| carry(column, catalog)).collect::<Result<_>>()? })
    }

    /// The formats to fetch the columns in.
    pub fn formats(&self) -> Vec<Format> {
        self.columns.iter().map(|column| column.format).collect()
    }

    pub fn element_types(&self) -> Vec<Oid> {
        self.columns.iter().map(|column| column.element).collect()
    }

    pub fn array_types(&self) -> Vec<Oid> {
        self.columns.iter().map(|column| column.array).collect()
    }

    /// Whether some text is exact only under the default `DateStyle` and `extra_float_digits`.
    pub fn has_styled_text(&self) -> bool {
        self.columns.iter().any(|column| column.is_styled)
    }

    /// A query for the rows, as columns `c1`, `c2` and so on, from the arrays in `$first` and the parameters after it.
    pub fn select(&self, first: usize) -> String {
        self.select_as(first, true, |at| format!("AS c{}", at + 1))
    }

    /// `suffix` gives what follows each value.
    pub fn select_as(&self, first: usize, with_modifiers: bool, suffix: impl Fn(usize) -> String) -> String {
        let list = |text: &dyn Fn(usize, &Carried) -> String| {
            self.columns.iter().enumerate().map(|(at, column)| text(at, column)).collect::<Vec<_>>().join(", ")
        };
        let values = list(&|at, column| {
            let modifier = if with_modifiers { &*column.modifier } else { "" };
            let is_as_sent = column.format == Format::Binary && modifier.is_empty();
            let cast = if is_as_sent { String::new() } else { format!("::{}{modifier}", column.sql) };
            format!("c{}{cast} {}", at + 1, suffix(at)).trim_end().to_owned()
        });
        let arrays = list(&|at, column| format!("${}::{}[]", first + at, column.element_sql));
        format!("SELECT {values} FROM unnest({arrays}) AS u({})", list(&|at, _| format!("c{}", at + 1)))
    }
}

fn carry(column: &Column, catalog: &Catalog) -> Result<Carried> {
    let is_nameable =
        |found: &&Type| found.oid == VOID || !holds(found, catalog, &|inner| inner.kind == TypeKind::Pseudo);
    let found = catalog.type_by_oid(column.type_oid).filter(is_nameable).ok_or_else(|| {
        Error::refused(
            format!("column \"{}\" holds an anonymous record, which cannot be moved between shards", column.name),
            "Select its fields as columns, or cast it to a named type or to jsonb.",
        )
    })?;
    let (sql, modifier) = (type_sql(found), modifier(column));
    // The value of a `regclass` is an OID, which only its text makes the same on every shard.
    let is_scalar = found.oid < FIRST_GENERATED_OID && found.kind == TypeKind::Base && !found.name.starts_with("reg");
    Ok(match found.array.filter(|_| is_scalar && found.has_binary_format && !found.name.ends_with("vector")) {
        Some(array) => {
            let element_sql = sql.clone();
            Carried { format: Format::Binary, element: found.oid, array, element_sql, sql, modifier, is_styled: false }
        }
        None => {
            let is_styled = holds(found, catalog, &|inner| STYLED.iter().any(|oids| oids.contains(&inner.oid)));
            let element_sql = "pg_catalog.text".into();
            Carried { format: Format::Text, element: TEXT, array: TEXT_ARRAY, element_sql, sql, modifier, is_styled }
        }
    })
}

fn type_sql(found: &Type) -> String {
    let is_plain = found.is_built_in() && found.schema == "pg_catalog";
    if is_plain { format!("pg_catalog.{}", found.name) } else { found.sql.clone() }
}

/// Whether the test holds for a type, or for one that it is made of.
pub fn holds(found: &Type, catalog: &Catalog, test: &dyn Fn(&Type) -> bool) -> bool {
    let inside = |oid: Oid| catalog.type_by_oid(oid).is_some_and(|inner| holds(inner, catalog, test));
    test(found)
        || match found.kind {
            TypeKind::Array { element: oid } | TypeKind::Range { element: oid } => inside(oid),
            TypeKind::Domain { base: oid } | TypeKind::Multirange { range: oid } => inside(oid),
            TypeKind::Composite { relation } => catalog
                .relation_by_oid(relation)
                .is_some_and(|relation| relation.columns.iter().any(|column| inside(column.type_oid))),
            _ => false,
        }
}

/// Whether Postgres cannot group by a type: `json`, `xml`, `jsonpath`, the geometric ones, and what is made of them.
pub fn lacks_equality(oid: Oid, catalog: &Catalog) -> bool {
    let lacks = |inner: &Type| matches!(inner.oid, 114 | 142 | 4072 | 600..=604 | 628 | 718);
    catalog.type_by_oid(oid).is_some_and(|found| holds(found, catalog, &lacks))
}

/// The arms of a recursive query must agree on modifiers.
fn modifier(column: &Column) -> String {
    const LENGTH_HEADER: i32 = 4;
    match (column.type_oid, column.type_modifier) {
        (_, ..0) => String::new(),
        (1042 | 1043, modifier) => format!("({})", modifier - LENGTH_HEADER),
        (1700, modifier) => {
            let packed = modifier - LENGTH_HEADER;
            format!("({},{})", packed >> 16, ((packed & 0x7ff) ^ 1024) - 1024)
        }
        (1083 | 1114 | 1184 | 1266 | 1560 | 1562, modifier) => format!("({modifier})"),
        _ => String::new(),
    }
}
