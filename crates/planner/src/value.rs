//! The literals and parameters that can hold keys, and how a key is read from each.
//!
//! Whatever is not surely the key that Postgres would compare with is [`Found::Unknown`].

use std::borrow::Cow;

use super::Arguments;
use shardwire_base::placement::{Key, KeyType};
use shardwire_base::type_oid;
use shardwire_base::wire::{Format, Reader};
use shardwire_sql::lexer::Kind;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Value {
    pub source: Source,
    pub form: Form,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// The literal at this token of whichever statement has the planned shape.
    Literal(usize),
    Constant(Box<[u8]>),
    Null,
    /// Counted from 0.
    Parameter(usize),
    /// Unknown until a [`crate::SettingRoute`] has replaced it with its value.
    Setting(Box<Setting>),
    /// Stands for any key, unless this column of a [`crate::SettingRoute`]'s checks is false.
    Check(usize),
}

/// A call of `current_setting`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting {
    pub name: Source,
    /// The value that a `NULLIF` around it turns into NULL.
    pub null_if: Option<Source>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Plain,
    Negated,
    Array,
    /// Holds no key itself, and stands for any key if the guard trips.
    Guard(Guard),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guard {
    Null,
    LongerThan(u32),
    /// Than the number at this token.
    LongerThanLiteral(u32),
}

pub enum Found<'a> {
    Key(Key<'a>),
    Null,
    Unknown,
}

impl Value {
    /// Calls `visit` for the value, or for each element of an array.
    pub fn each(&self, key_type: KeyType, arguments: &Arguments, mut visit: impl FnMut(Found)) {
        if let Form::Guard(guard) = self.form {
            return if self.trips(guard, arguments).unwrap_or(true) {
                visit(Found::Unknown)
            };
        }
        let text = match &self.source {
            Source::Null => return visit(Found::Null),
            Source::Constant(text) => Cow::Borrowed(&text[..]),
            Source::Literal(at) if arguments.statement.kind(*at) == Some(Kind::Integer) => {
                Cow::Borrowed(arguments.statement.spelling(*at).as_bytes())
            }
            Source::Literal(at) => match arguments.statement.string(*at) {
                Some(text) => text,
                None => return visit(Found::Unknown),
            },
            Source::Parameter(at) => return self.each_bound(*at, key_type, arguments, visit),
            Source::Setting(_) | Source::Check(_) => return visit(Found::Unknown),
        };
        self.each_in_text(&text, key_type, visit);
    }

    #[cold]
    fn trips(&self, guard: Guard, arguments: &Arguments) -> Option<bool> {
        let statement = arguments.statement;
        let bytes = match &self.source {
            Source::Null => None,
            Source::Constant(text) => Some(text.len()),
            Source::Literal(at) => Some(statement.string(*at).map_or(usize::MAX, |text| text.len())),
            Source::Parameter(at) => arguments.parameters.get(*at)?.value.as_ref().map(|value| value.len()),
            Source::Setting(_) | Source::Check(_) => return None,
        };
        Some(match guard {
            Guard::Null => bytes.is_none(),
            Guard::LongerThan(length) => bytes > Some(length as usize),
            Guard::LongerThanLiteral(at) => bytes > Some(statement.spelling(at as usize).parse().ok()?),
        })
    }

    fn each_bound(&self, at: usize, key_type: KeyType, arguments: &Arguments, mut visit: impl FnMut(Found)) {
        let Some(parameter) = arguments.parameters.get(at) else { return visit(Found::Unknown) };
        let Some(bytes) = &parameter.value else { return visit(Found::Null) };
        // The route has made sure that Postgres infers the key's type for a parameter that has none.
        let declared = declared_type(arguments.types, at).map_or(Some(key_type), |oid| self.form.key_type(oid));
        // A parameter of a text type reaches another key type only through that type's input function.
        let is_text = declared == Some(KeyType::Text) && self.form != Form::Array;
        if declared != Some(key_type) && !is_text {
            visit(Found::Unknown);
        } else if is_text || parameter.format == Format::Text {
            self.each_in_text(bytes, key_type, visit);
        } else if self.form != Form::Array {
            visit(found(key_type.read_binary(bytes)));
        } else if each_binary_element(bytes, key_type, &mut visit).is_none() {
            visit(Found::Unknown);
        }
    }

    fn each_in_text(&self, text: &[u8], key_type: KeyType, mut visit: impl FnMut(Found)) {
        match (self.form, key_type) {
            (Form::Guard(_), _) => visit(Found::Unknown),
            (Form::Plain, _) => visit(found(key_type.read_text(text))),
            (Form::Negated, _) => visit(match key_type.read_text(text) {
                Some(Key::Integer(number)) => found(number.checked_neg().map(Key::Integer)),
                _ => Found::Unknown,
            }),
            (Form::Array, _) => {
                if each_text_element(text, key_type, &mut visit).is_none() {
                    visit(Found::Unknown);
                }
            }
        }
    }
}

impl Form {
    /// The type of the keys that a parameter of this type holds.
    pub fn key_type(self, oid: u32) -> Option<KeyType> {
        if self == Self::Array { element_key_type(oid) } else { KeyType::from_oid(oid) }
    }
}

/// `None` if the client left the parameter's type to Postgres.
pub fn declared_type(types: &[u32], parameter: usize) -> Option<u32> {
    types.get(parameter).copied().filter(|&oid| !matches!(oid, 0 | type_oid::UNKNOWN))
}

fn found(key: Option<Key>) -> Found {
    key.map_or(Found::Unknown, Found::Key)
}

fn element_key_type(array_oid: u32) -> Option<KeyType> {
    match array_oid {
        type_oid::TEXT_ARRAY | type_oid::VARCHAR_ARRAY => Some(KeyType::Text),
        type_oid::INT2_ARRAY | type_oid::INT4_ARRAY | type_oid::INT8_ARRAY => Some(KeyType::Integer),
        2951 => Some(KeyType::Uuid),
        _ => None,
    }
}

fn each_binary_element(bytes: &[u8], key_type: KeyType, visit: &mut impl FnMut(Found)) -> Option<()> {
    let mut reader = Reader(bytes);
    let (dimensions, _flags, element) = (reader.u32().ok()?, reader.u32().ok()?, reader.u32().ok()?);
    KeyType::from_oid(element).filter(|&found| found == key_type)?;
    reader.bytes((dimensions as usize).checked_mul(8)?).ok()?;
    while !reader.0.is_empty() {
        visit(reader.value().ok()?.map_or(Found::Null, |value| found(key_type.read_binary(value))));
    }
    Some(())
}

/// Reads a one-dimensional array without bounds, in which only quoted elements have escapes. `None` for any other.
fn each_text_element(text: &[u8], key_type: KeyType, visit: &mut impl FnMut(Found)) -> Option<()> {
    let mut rest = text.trim_ascii().strip_prefix(b"{")?.strip_suffix(b"}")?.trim_ascii();
    while !rest.is_empty() {
        if let Some(quoted) = rest.strip_prefix(b"\"") {
            let (element, after) = unquote(quoted)?;
            visit(found(key_type.read_text(&element)));
            rest = after.trim_ascii_start();
        } else {
            let (element, after) = rest.split_at(memchr::memchr(b',', rest).unwrap_or(rest.len()));
            // Postgres counts a vertical tab as space, and `trim_ascii` does not.
            if element.iter().any(|byte| b"\"\\{}\x0b".contains(byte)) {
                return None;
            }
            let element = element.trim_ascii();
            visit(if element.eq_ignore_ascii_case(b"null") { Found::Null } else { found(key_type.read_text(element)) });
            rest = after;
        }
        if !rest.is_empty() {
            rest = rest.strip_prefix(b",")?.trim_ascii_start();
        }
    }
    Some(())
}

/// The text up to the closing quote, and what follows it.
fn unquote(text: &[u8]) -> Option<(Cow<'_, [u8]>, &[u8])> {
    let mut at = memchr::memchr2(b'"', b'\\', text)?;
    let mut element = Cow::Borrowed(&text[..at]);
    loop {
        match *text.get(at)? {
            b'"' => return Some((element, &text[at + 1..])),
            b'\\' => at += 1,
            _ => {}
        }
        element.to_mut().push(*text.get(at)?);
        at += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn elements(text: &str) -> Option<Vec<String>> {
        let mut seen = Vec::new();
        each_text_element(text.as_bytes(), KeyType::Text, &mut |found| match found {
            Found::Key(Key::Text(text)) => seen.push(String::from_utf8_lossy(&text).into_owned()),
            _ => seen.push("(null)".into()),
        })?;
        Some(seen)
    }

    #[test]
    fn array_elements_are_read_as_postgres_reads_them() {
        assert_eq!(elements(r#" { a b , "c,\"d" ,NULL,"null"} "#).unwrap(), ["a b", "c,\"d", "(null)", "null"]);
        assert_eq!(elements("{}").unwrap(), [""; 0]);
    }

    #[test]
    fn unusual_arrays_are_not_guessed_at() {
        for text in ["{{a},{b}}", "[0:1]={a,b}", r"{a\,b}", r#"{"a"b}"#, r#"{"a}"#, "a"] {
            assert_eq!(elements(text), None, "{text}");
        }
    }
}
