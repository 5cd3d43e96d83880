//! The Postgres wire protocol's frames and value encodings. Nothing here does I/O, or panics on any input.

pub mod backend;
mod frame;
pub mod frontend;
mod param_check;

use bytes::Bytes;

use crate::type_oid;

pub use self::frame::{HEADER_BYTES, Reader, frame_length, put_frame, utf8};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Format {
    #[default]
    Text,
    Binary,
}

impl Format {
    /// The format of value `at` under the protocol's rule: no formats mean text, and one applies to all.
    pub fn at(formats: &[Format], at: usize) -> Format {
        match formats {
            [only] => *only,
            _ => formats.get(at).copied().unwrap_or_default(),
        }
    }
}

/// The value bound to a `$n`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parameter {
    /// `None` is NULL.
    pub value: Option<Bytes>,
    pub format: Format,
}

impl Parameter {
    pub fn text(value: impl AsRef<[u8]>) -> Self {
        Self { value: Some(Bytes::copy_from_slice(value.as_ref())), format: Format::Text }
    }

    pub fn binary(value: impl Into<Bytes>) -> Self {
        Self { value: Some(value.into()), format: Format::Binary }
    }
}

pub type Parameters = [Parameter];

/// One field of a `RowDescription`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Column {
    pub name: String,
    pub table: u32,
    pub attribute: i16,
    pub type_oid: u32,
    pub type_size: i16,
    pub type_modifier: i32,
}

impl Column {
    /// A column of type `text` that comes from no table.
    pub fn text(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            table: 0,
            attribute: 0,
            type_oid: type_oid::TEXT,
            type_size: -1,
            type_modifier: -1,
        }
    }
}

/// A statement's parameter types and result columns, as Describe returns them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Description {
    pub parameter_types: Vec<u32>,
    /// `None` for a statement that returns no rows.
    pub columns: Option<Vec<Column>>,
}

impl Description {
    /// What must stay the same for a client to go on reading the statement's rows.
    pub fn row_type(&self) -> Vec<(&str, u32, i32)> {
        self.columns.iter().flatten().map(|column| (&*column.name, column.type_oid, column.type_modifier)).collect()
    }
}
