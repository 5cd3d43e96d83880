//! Writes values as `COPY TO` does, byte for byte.

use super::binary;
use shardwire_planner::copy::{Format, Options};

pub struct Encoder<'o> {
    options: &'o Options,
    /// For each column, whether CSV quotes it even when it need not.
    always_quoted: Vec<bool>,
}

impl<'o> Encoder<'o> {
    pub fn new<'n>(options: &'o Options, columns: impl Iterator<Item = &'n str>) -> Self {
        Self { options, always_quoted: columns.map(|name| options.force_quote.contains(name)).collect() }
    }

    /// Appends the row whose `DataRow` body is `tuple`.
    pub fn row(&self, tuple: &[u8], out: &mut Vec<u8>) {
        if self.options.format == Format::Binary {
            return out.extend_from_slice(tuple);
        }
        let alone = self.always_quoted.len() == 1;
        for (position, (range, &quoted)) in binary::fields(tuple).zip(&self.always_quoted).enumerate() {
            if position > 0 {
                out.push(self.options.delimiter);
            }
            let value = range.and_then(|range| tuple.get(range));
            put_field(self.options, value, quoted || (alone && value == Some(b"\\.")), out);
        }
        out.push(b'\n');
    }
}

/// Appends one value, without a delimiter.
pub fn put_field(options: &Options, value: Option<&[u8]>, force_quote: bool, out: &mut Vec<u8>) {
    match (options.format, value) {
        (Format::Binary, _) => binary::put_field(value, out),
        (_, None) => out.extend_from_slice(&options.null),
        (Format::Text, Some(value)) => put_text(options.delimiter, value, out),
        (Format::Csv, Some(value)) => put_csv(options, value, force_quote, out),
    }
}

fn put_text(delimiter: u8, value: &[u8], out: &mut Vec<u8>) {
    for &byte in value {
        let escaped = match byte {
            0x08 => b'b',
            0x0c => b'f',
            b'\n' => b'n',
            b'\r' => b'r',
            b'\t' => b't',
            0x0b => b'v',
            _ if byte == b'\\' || byte == delimiter => byte,
            _ => {
                out.push(byte);
                continue;
            }
        };
        out.extend_from_slice(&[b'\\', escaped]);
    }
}

fn put_csv(options: &Options, value: &[u8], force_quote: bool, out: &mut Vec<u8>) {
    let Options { delimiter, quote, escape, .. } = *options;
    let is_special = |byte: &u8| [delimiter, quote, b'\n', b'\r'].contains(byte);
    if !(force_quote || value == options.null || value.iter().any(is_special)) {
        return out.extend_from_slice(value);
    }
    out.push(quote);
    for &byte in value {
        if byte == quote || byte == escape {
            out.push(escape);
        }
        out.push(byte);
    }
    out.push(quote);
}

#[cfg(test)]
mod tests {
    use super::*;
    use shardwire_planner::copy::Columns;

    fn encode(options: &Options, values: &[Option<&str>]) -> String {
        let mut tuple = vec![0, values.len() as u8];
        values.iter().for_each(|value| binary::put_field(value.map(str::as_bytes), &mut tuple));
        let mut out = Vec::new();
        Encoder::new(options, ["a", "b", "c", "d"].into_iter().take(values.len())).row(&tuple, &mut out);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn text_escapes_controls_backslashes_and_the_delimiter() {
        let options = Options { delimiter: b'|', ..Options::of(Format::Text) };
        assert_eq!(encode(&options, &[Some("a|\t\n\\\x01ö"), None, Some("")]), "a\\|\\t\\n\\\\\x01ö|\\N|\n");
    }

    #[test]
    fn csv_quotes_what_would_be_misread() {
        let csv = Options::of(Format::Csv);
        assert_eq!(encode(&csv, &[Some("a\"b"), None, Some(""), Some("\\.")]), "\"a\"\"b\",,\"\",\\.\n");
        assert_eq!(encode(&csv, &[Some("\\.")]), "\"\\.\"\n");
        let forced = Options { force_quote: Columns::Named(vec!["a".into(), "b".into()]), escape: b'\\', ..csv };
        assert_eq!(encode(&forced, &[Some("x\\"), None, Some("y\\")]), "\"x\\\\\",,y\\\n");
    }
}
