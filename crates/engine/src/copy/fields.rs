//! Reads one field of a row of text or CSV, and gives it the value that Postgres would.

use std::borrow::Cow;

use memchr::{memchr, memchr2};

use shardwire_planner::copy::{Format, Options};

#[derive(Debug, PartialEq, Eq)]
pub enum CopyField<'a> {
    Value(Cow<'a, [u8]>),
    Null,
    Default,
}

/// Reads the same column of every row.
pub struct FieldReader<'o> {
    options: &'o Options,
    position: usize,
    force_null: bool,
    force_not_null: bool,
}

impl<'o> FieldReader<'o> {
    pub fn new(options: &'o Options, position: usize, name: &str) -> Self {
        let force_null = options.force_null.contains(name);
        Self { options, position, force_null, force_not_null: options.force_not_null.contains(name) }
    }

    /// The field as it stands in the file. `None` if the row is too short or a quote is left open.
    pub fn raw<'a>(&self, mut row: &'a [u8]) -> Option<&'a [u8]> {
        for _ in 0..self.position {
            row = row.get(self.width(row)? + 1..)?;
        }
        row.get(..self.width(row)?)
    }

    fn width(&self, row: &[u8]) -> Option<usize> {
        let Options { format, delimiter, quote, .. } = *self.options;
        let special = if format == Format::Csv { quote } else { b'\\' };
        let mut at = 0;
        while let Some(offset) = memchr2(delimiter, special, row.get(at..)?) {
            at += offset;
            match (row.get(at) == Some(&delimiter), format) {
                (true, _) => return Some(at),
                (false, Format::Csv) => at += 1 + self.unquote(row.get(at + 1..)?, |_| {})?,
                // A backslash with nothing after it is dropped.
                (false, _) if at + 1 == row.len() => return Some(at),
                (false, _) => at += 2,
            }
        }
        Some(row.len())
    }

    /// Passes the pieces of quoted text to `piece`, and returns the text's length including the closing quote.
    fn unquote(&self, text: &[u8], mut piece: impl FnMut(&[u8])) -> Option<usize> {
        let Options { quote, escape, .. } = *self.options;
        let mut rest = text;
        loop {
            let (plain, special) = rest.split_at(memchr2(quote, escape, rest)?);
            piece(plain);
            let (byte, after) = match special {
                [first, next, after @ ..] if *first == escape && (*next == escape || *next == quote) => (next, after),
                [first, after @ ..] if *first != quote => (first, after),
                _ => return Some(text.len() - special.len() + 1),
            };
            piece(&[*byte]);
            rest = after;
        }
    }

    pub fn decode<'a>(&self, raw: &'a [u8]) -> CopyField<'a> {
        let options = self.options;
        if raw == options.null {
            return if self.force_not_null { CopyField::Value(raw.into()) } else { CopyField::Null };
        }
        if options.default.as_deref() == Some(raw) {
            return CopyField::Default;
        }
        let value = if options.format == Format::Csv { self.csv_value(raw) } else { text_value(raw) };
        if self.force_null && *value == options.null { CopyField::Null } else { CopyField::Value(value) }
    }

    fn csv_value<'a>(&self, raw: &'a [u8]) -> Cow<'a, [u8]> {
        let (mut value, mut rest) = (Vec::new(), raw);
        while let Some(at) = memchr(self.options.quote, rest) {
            let (plain, quoted) = rest.split_at(at);
            value.extend_from_slice(plain);
            let quoted = quoted.get(1..).unwrap_or_default();
            let width = self.unquote(quoted, |piece| value.extend_from_slice(piece));
            rest = width.and_then(|width| quoted.get(width..)).unwrap_or_default();
        }
        finish(value, raw, rest)
    }
}

fn text_value(raw: &[u8]) -> Cow<'_, [u8]> {
    let (mut value, mut rest) = (Vec::new(), raw);
    while let Some(at) = memchr(b'\\', rest) {
        let (plain, escaped) = rest.split_at(at);
        value.extend_from_slice(plain);
        let (byte, after) = match escaped {
            [_, b'0'..=b'7', ..] => number(escaped.get(1..).unwrap_or_default(), 8, 3),
            [_, b'x', digits @ ..] if digits.first().is_some_and(u8::is_ascii_hexdigit) => number(digits, 16, 2),
            [_, b'b', after @ ..] => (0x08, after),
            [_, b'f', after @ ..] => (0x0c, after),
            [_, b'n', after @ ..] => (b'\n', after),
            [_, b'r', after @ ..] => (b'\r', after),
            [_, b't', after @ ..] => (b'\t', after),
            [_, b'v', after @ ..] => (0x0b, after),
            [_, other, after @ ..] => (*other, after),
            _ => return value.into(),
        };
        value.push(byte);
        rest = after;
    }
    finish(value, raw, rest)
}

/// Completes a decoded value. Most fields need no decoding, and are then borrowed from `raw`.
fn finish<'a>(mut decoded: Vec<u8>, raw: &'a [u8], rest: &[u8]) -> Cow<'a, [u8]> {
    if rest.len() == raw.len() {
        return raw.into();
    }
    decoded.extend_from_slice(rest);
    decoded.into()
}

fn number(text: &[u8], radix: u32, max_digits: usize) -> (u8, &[u8]) {
    let digits = text.iter().take(max_digits).map_while(|&byte| char::from(byte).to_digit(radix));
    let (value, width) = digits.fold((0, 0), |(value, width), digit| (value * radix + digit, width + 1));
    (value as u8, text.get(width..).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;
    use shardwire_planner::copy::Columns;

    fn second(options: &Options, row: &str) -> String {
        let reader = FieldReader::new(options, 1, "key");
        match reader.raw(row.as_bytes()).map(|raw| reader.decode(raw)) {
            Some(CopyField::Value(value)) => String::from_utf8(value.into_owned()).unwrap(),
            Some(other) => format!("<{other:?}>"),
            None => "<Missing>".into(),
        }
    }

    #[test]
    fn text_escapes_are_decoded() {
        let text = Options { default: Some(b"\\D".to_vec()), ..Options::of(Format::Text) };
        for (row, key) in [
            ("a\\\tb\tk1\tc", "k1"),
            ("a\t\\153\\0633", "k33"),
            ("a\t\\x6b\\x9z\\xz", "k\tzxz"),
            ("a\t\\b\\f\\n\\r\\t\\v\\\\\\q\\8", "\x08\x0c\n\r\t\x0b\\q8"),
            ("a\t\\303\\266\\501", "öA"),
            ("a\tk\\", "k"),
            ("a\t", ""),
            ("a\t\\N\tb", "<Null>"),
            ("a\t\\\\N", "\\N"),
            ("a\t\\D", "<Default>"),
            ("a", "<Missing>"),
        ] {
            assert_eq!(second(&text, row), key, "{row:?}");
        }
    }

    #[test]
    fn csv_quotes_may_stand_anywhere_in_a_field() {
        let csv = Options::of(Format::Csv);
        for (row, key) in [
            ("\"a,\"\"\",k1,c", "k1"),
            ("a,\"k\"\"1\"", "k\"1"),
            ("a, k\",\"1 ", " k,1 "),
            ("a,,c", "<Null>"),
            ("a,\"\",c", ""),
            ("a,\"k", "<Missing>"),
        ] {
            assert_eq!(second(&csv, row), key, "{row:?}");
        }
        let custom = Options { quote: b'\'', escape: b'\\', delimiter: b';', ..csv };
        assert_eq!(second(&custom, r"'\';';'\\\'\k''1'\"), r"\'\k1\");
    }

    #[test]
    fn force_options_swap_null_and_its_marker() {
        let csv = Options { null: b"NA".to_vec(), ..Options::of(Format::Csv) };
        assert_eq!([second(&csv, "a,NA"), second(&csv, "a,\"NA\"")], ["<Null>", "NA"]);
        let forced = Options { force_null: Columns::All, force_not_null: Columns::Named(vec!["key".into()]), ..csv };
        assert_eq!([second(&forced, "a,NA"), second(&forced, "a,\"NA\"")], ["NA", "<Null>"]);
    }
}
