//! Shard keys. Every spelling that Postgres reads as the same value becomes the same key.

use std::borrow::Cow;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::type_oid;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum KeyType {
    Text,
    Integer,
    Uuid,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Key<'a> {
    Text(Cow<'a, [u8]>),
    Integer(i64),
    Uuid([u8; 16]),
}

impl KeyType {
    /// The key type for a built-in type's OID, if that type can be a key.
    pub fn from_oid(oid: u32) -> Option<Self> {
        match oid {
            type_oid::TEXT | type_oid::VARCHAR => Some(Self::Text),
            type_oid::INT8 | type_oid::INT2 | type_oid::INT4 => Some(Self::Integer),
            type_oid::UUID => Some(Self::Uuid),
            _ => None,
        }
    }

    /// Reads a value as the type's input function does. `None` means that Postgres would reject it.
    pub fn read_text(self, text: &[u8]) -> Option<Key<'_>> {
        match self {
            Self::Text => Some(Key::Text(Cow::Borrowed(text))),
            Self::Integer => parse_integer(text).map(Key::Integer),
            Self::Uuid => parse_uuid(text).map(Key::Uuid),
        }
    }

    /// Reads a value in the binary wire format. Integers may have any of the three widths.
    pub fn read_binary(self, bytes: &[u8]) -> Option<Key<'_>> {
        Some(match (self, bytes.len()) {
            (Self::Text, _) => Key::Text(Cow::Borrowed(bytes)),
            (Self::Integer, 2) => Key::Integer(i16::from_be_bytes(bytes.try_into().ok()?).into()),
            (Self::Integer, 4) => Key::Integer(i32::from_be_bytes(bytes.try_into().ok()?).into()),
            (Self::Integer, _) => Key::Integer(i64::from_be_bytes(bytes.try_into().ok()?)),
            (Self::Uuid, _) => Key::Uuid(bytes.try_into().ok()?),
        })
    }
}

impl fmt::Display for KeyType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Text => "text",
            Self::Integer => "integer",
            Self::Uuid => "uuid",
        })
    }
}

impl fmt::Display for Key<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => write!(f, "{:?}", String::from_utf8_lossy(text)),
            Self::Integer(number) => number.fmt(f),
            Self::Uuid(bytes) => bytes.iter().enumerate().try_for_each(|(position, byte)| {
                write!(f, "{}{byte:02x}", if matches!(position, 4 | 6 | 8 | 10) { "-" } else { "" })
            }),
        }
    }
}

/// Accepts the prefixes and underscores of Postgres 16 too. An older shard rejects them itself.
fn parse_integer(text: &[u8]) -> Option<i64> {
    let is_space = |byte: &u8| matches!(byte, b' ' | b'\t'..=b'\r');
    let start = text.iter().position(|byte| !is_space(byte))?;
    let end = text.iter().rposition(|byte| !is_space(byte))?;
    let (negative, unsigned) = match text.get(start..=end)? {
        [b'-', rest @ ..] => (true, rest),
        [b'+', rest @ ..] => (false, rest),
        rest => (false, rest),
    };
    let (radix, digits) = match unsigned {
        [b'0', b'x' | b'X', rest @ ..] => (16, rest.strip_prefix(b"_").unwrap_or(rest)),
        [b'0', b'o' | b'O', rest @ ..] => (8, rest.strip_prefix(b"_").unwrap_or(rest)),
        [b'0', b'b' | b'B', rest @ ..] => (2, rest.strip_prefix(b"_").unwrap_or(rest)),
        rest => (10, rest),
    };
    let mut magnitude = 0u64;
    for group in digits.split(|&byte| byte == b'_') {
        if group.is_empty() {
            return None;
        }
        for &byte in group {
            let digit = char::from(byte).to_digit(radix)?;
            magnitude = magnitude.checked_mul(radix.into())?.checked_add(digit.into())?;
        }
    }
    if negative { 0i64.checked_sub_unsigned(magnitude) } else { magnitude.try_into().ok() }
}

/// Braces are optional, and a hyphen may follow any group of four digits but the last.
fn parse_uuid(text: &[u8]) -> Option<[u8; 16]> {
    let mut rest = match text {
        [b'{', inner @ .., b'}'] => inner,
        bare => bare,
    };
    let mut uuid = [0; 16];
    for (position, pair) in uuid.chunks_exact_mut(2).enumerate() {
        if position > 0 {
            rest = rest.strip_prefix(b"-").unwrap_or(rest);
        }
        let (digits, after) = rest.split_at_checked(4)?;
        hex::decode_to_slice(digits, pair).ok()?;
        rest = after;
    }
    rest.is_empty().then_some(uuid)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_an_integer_is_one_key() {
        for text in ["7", "07", " +7\n", "\x0b7", "0x7", "0b1_11", "0o_7", "0_7"] {
            assert_eq!(KeyType::Integer.read_text(text.as_bytes()), Some(Key::Integer(7)), "{text:?}");
        }
        for bytes in [&(-7i16).to_be_bytes()[..], &(-7i32).to_be_bytes(), &(-7i64).to_be_bytes()] {
            assert_eq!(KeyType::Integer.read_binary(bytes), Some(Key::Integer(-7)));
        }
        assert_eq!(KeyType::Integer.read_text(b"-9223372036854775808"), Some(Key::Integer(i64::MIN)));
    }

    #[test]
    fn what_postgres_rejects_is_no_integer() {
        for text in ["", " ", "-", "- 7", "7.0", "7_", "_7", "1__0", "0x", "1e3", "9223372036854775808"] {
            assert_eq!(KeyType::Integer.read_text(text.as_bytes()), None, "{text:?}");
        }
        assert_eq!(KeyType::Integer.read_binary(&[0; 3]), None);
    }

    #[test]
    fn every_spelling_of_a_uuid_is_one_key() {
        let canonical = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11";
        for text in [canonical, "{A0EEBC999C0B4EF8BB6D6BB9BD380A11}", "a0ee-bc99-9c0b-4ef8-bb6d-6bb9-bd38-0a11"] {
            assert_eq!(KeyType::Uuid.read_text(text.as_bytes()).unwrap().to_string(), canonical);
        }
        for text in [format!("{canonical}-"), format!("-{canonical}"), format!("{{{canonical}"), "a0".into()] {
            assert_eq!(KeyType::Uuid.read_text(text.as_bytes()), None, "{text}");
        }
    }
}
