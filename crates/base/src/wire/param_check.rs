//! Guesses cheaply whether a bound value is invalid for its type. The guess can be wrong, so only Postgres may reject a
//! value.

use super::{Format, Parameter};
use crate::type_oid;

impl Parameter {
    /// Whether Postgres would probably reject the value. For a type that is not known here, only the text encoding is
    /// checked.
    pub fn looks_invalid(&self, type_oid: u32) -> bool {
        let Some(value) = self.value.as_deref() else { return false };
        if self.format == Format::Binary && !matches!(type_oid, type_oid::TEXT | type_oid::VARCHAR) {
            return binary_length(type_oid).is_some_and(|length| length != value.len());
        }
        let Some(text) = str::from_utf8(value).ok().filter(|text| !text.contains('\0')) else { return true };
        match type_oid {
            type_oid::BOOL => !["t", "f", "true", "false", "1", "0"].iter().any(|word| text.eq_ignore_ascii_case(word)),
            type_oid::INT2 => text.parse::<i16>().is_err(),
            type_oid::INT4 => text.parse::<i32>().is_err(),
            type_oid::INT8 => text.parse::<i64>().is_err(),
            type_oid::FLOAT4 | type_oid::FLOAT8 | type_oid::NUMERIC => text.parse::<f64>().is_err(),
            type_oid::DATE | type_oid::TIMESTAMP | type_oid::TIMESTAMPTZ => {
                !text.starts_with(|first: char| first.is_ascii_digit())
            }
            type_oid::UUID => text.bytes().filter(u8::is_ascii_hexdigit).count() != 32,
            _ => false,
        }
    }
}

fn binary_length(type_oid: u32) -> Option<usize> {
    match type_oid {
        type_oid::BOOL => Some(1),
        type_oid::INT2 => Some(2),
        type_oid::INT4 | type_oid::FLOAT4 | type_oid::DATE => Some(4),
        type_oid::INT8 | type_oid::FLOAT8 | type_oid::TIMESTAMP | type_oid::TIMESTAMPTZ => Some(8),
        type_oid::UUID => Some(16),
        _ => None,
    }
}
