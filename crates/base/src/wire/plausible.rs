//! A quick look at whether a bound value can be of its type. Only Postgres has the verdict.

use super::{Format, Parameter};

const BOOL: u32 = 16;
const INT8: u32 = 20;
const INT2: u32 = 21;
const INT4: u32 = 23;
const TEXT: u32 = 25;
const FLOAT4: u32 = 700;
const FLOAT8: u32 = 701;
const VARCHAR: u32 = 1043;
const DATE: u32 = 1082;
const TIMESTAMP: u32 = 1114;
const TIMESTAMPTZ: u32 = 1184;
const NUMERIC: u32 = 1700;
const UUID: u32 = 2950;

impl Parameter {
    /// Values of types that are not known here pass.
    pub fn looks_invalid(&self, type_oid: u32) -> bool {
        let Some(value) = self.value.as_deref() else { return false };
        if self.format == Format::Binary && !matches!(type_oid, TEXT | VARCHAR) {
            return binary_length(type_oid).is_some_and(|length| length != value.len());
        }
        let Some(text) = str::from_utf8(value).ok().filter(|text| !text.contains('\0')) else { return true };
        match type_oid {
            BOOL => !["t", "f", "true", "false", "1", "0"].iter().any(|word| text.eq_ignore_ascii_case(word)),
            INT2 => text.parse::<i16>().is_err(),
            INT4 => text.parse::<i32>().is_err(),
            INT8 => text.parse::<i64>().is_err(),
            FLOAT4 | FLOAT8 | NUMERIC => text.parse::<f64>().is_err(),
            DATE | TIMESTAMP | TIMESTAMPTZ => !text.starts_with(|first: char| first.is_ascii_digit()),
            UUID => text.bytes().filter(u8::is_ascii_hexdigit).count() != 32,
            _ => false,
        }
    }
}

fn binary_length(type_oid: u32) -> Option<usize> {
    match type_oid {
        BOOL => Some(1),
        INT2 => Some(2),
        INT4 | FLOAT4 | DATE => Some(4),
        INT8 | FLOAT8 | TIMESTAMP | TIMESTAMPTZ => Some(8),
        UUID => Some(16),
        _ => None,
    }
}
