//! Cuts the data of `COPY FROM` into rows, in any format, and counts lines as one Postgres would.

use super::binary::Tuples;
use super::lines::{EndMarker, Lines};
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_planner::copy::{Format, Options};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowBounds {
    /// Bytes before the line ending.
    pub body: usize,
    pub length: usize,
    /// How many lines the row spans: more than one for CSV with quoted line breaks.
    pub lines: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub enum NextRow {
    Row(RowBounds),
    /// A row that no line ending follows, nor any other row.
    LastRow(RowBounds),
    Incomplete,
    /// Whatever else the client sends is to be ignored.
    End,
}

enum Scanner {
    Lines(Lines),
    Tuples(Tuples),
}

pub struct Splitter {
    scanner: Scanner,
    max_row_bytes: usize,
    line: u64,
}

impl Splitter {
    pub fn new(options: &Options, columns: usize, end_marker: EndMarker, max_row_bytes: usize) -> Self {
        let scanner = match options.format {
            Format::Binary => Scanner::Tuples(Tuples::new(columns)),
            Format::Text | Format::Csv => Scanner::Lines(Lines::new(options, end_marker)),
        };
        Self { scanner, max_row_bytes, line: 0 }
    }

    /// Finds the row at the start of `data`. After `Incomplete`, call again with the same data and more.
    pub fn next(&mut self, data: &[u8], complete: bool) -> Result<NextRow> {
        let step = match &mut self.scanner {
            Scanner::Lines(lines) => lines.next(data, complete),
            Scanner::Tuples(tuples) => tuples.next(data, complete),
        };
        self.line += match (&step, &self.scanner) {
            (Ok(NextRow::Row(row) | NextRow::LastRow(row)), _) => row.lines,
            (Ok(NextRow::Incomplete), _) if data.len() > self.max_row_bytes => return Err(self.too_long()),
            (Ok(_), _) => 0,
            (Err(_), Scanner::Lines(lines)) => lines.lines_in(data.get(..lines.scanned()).unwrap_or_default()),
            (Err(_), Scanner::Tuples(tuples)) => tuples.lines_in_progress(),
        };
        step
    }

    /// The line on which the last row ended, or on which the error was found.
    pub fn line(&self) -> u64 {
        self.line
    }

    fn too_long(&mut self) -> Error {
        self.line += 1;
        Error::new(
            sqlstate::PROGRAM_LIMIT_EXCEEDED,
            format!("a row of COPY data is longer than {} bytes", self.max_row_bytes),
        )
        .with_hint("Look for a quote that is never closed, or raise max_message_bytes.")
    }
}

pub fn bad_format(message: impl Into<String>) -> Error {
    Error::new(sqlstate::BAD_COPY_FILE_FORMAT, message)
}

#[cfg(test)]
mod tests {
    use super::super::binary::{HEADER, TRAILER};
    use super::EndMarker::{Before18, Since18};
    use super::*;

    /// Each row as `line:body`, then any error as `line!message`.
    fn split_in_chunks(options: &Options, marker: EndMarker, data: &[u8], chunk: usize) -> Vec<String> {
        let mut splitter = Splitter::new(options, 2, marker, 64);
        let (mut start, mut end, mut seen) = (0, 0, Vec::new());
        loop {
            let step = splitter.next(&data[start..end.min(data.len())], end > data.len());
            match &step {
                Ok(NextRow::Row(row) | NextRow::LastRow(row)) => {
                    seen.push(format!("{}:{}", splitter.line(), String::from_utf8_lossy(&data[start..][..row.body])));
                    start += row.length;
                }
                Ok(NextRow::Incomplete) => end += chunk,
                Ok(NextRow::End) => {}
                Err(error) => seen.push(format!("{}!{}", splitter.line(), error.message())),
            }
            if !matches!(step, Ok(NextRow::Row(_) | NextRow::Incomplete)) {
                return seen;
            }
        }
    }

    /// Also proves that the way in which the data is cut into chunks changes nothing.
    fn split(options: &Options, marker: EndMarker, data: impl AsRef<[u8]>) -> Vec<String> {
        let data = data.as_ref();
        let whole = split_in_chunks(options, marker, data, data.len().max(1));
        for chunk in 1..data.len() {
            assert_eq!(split_in_chunks(options, marker, data, chunk), whole, "in chunks of {chunk}");
        }
        whole
    }

    fn text(marker: EndMarker, data: &str) -> Vec<String> {
        split(&Options::of(Format::Text), marker, data)
    }

    fn csv(marker: EndMarker, data: &str) -> Vec<String> {
        split(&Options::of(Format::Csv), marker, data)
    }

    #[test]
    fn any_line_ending_works_and_the_last_is_optional() {
        for data in ["a\n\nb\n", "a\r\n\r\nb\r\n", "a\r\rb\r", "a\n\nb"] {
            assert_eq!(text(Since18, data), ["1:a", "2:", "3:b"], "{data:?}");
            assert_eq!(csv(Before18, data), ["1:a", "2:", "3:b"], "{data:?}");
        }
        assert!(text(Since18, "").is_empty());
    }

    #[test]
    fn line_endings_may_not_be_mixed() {
        assert_eq!(text(Since18, "a\nb\r\n"), ["1:a", "2!literal carriage return found in data"]);
        assert_eq!(text(Since18, "a\r\nb\n"), ["1:a", "2!literal newline found in data"]);
        assert_eq!(csv(Since18, "a\r\nb\rc"), ["1:a", "2!unquoted carriage return found in data"]);
        assert_eq!(csv(Since18, "a\rb\r\n"), ["1:a", "2:b", "3!unquoted newline found in data"]);
    }

    #[test]
    fn a_backslash_hides_the_next_byte_of_text() {
        assert_eq!(text(Since18, "a\\\nb\n\\\\.\nc\\"), ["1:a\\\nb", "2:\\\\.", "3:c\\"]);
    }

    #[test]
    fn quoted_line_breaks_are_data_and_count_as_lines_after_the_first_row() {
        assert_eq!(csv(Since18, "\"a\nb\"\n\"c\"\"\nd\"\ne"), ["1:\"a\nb\"", "3:\"c\"\"\nd\"", "4:e"]);
        assert_eq!(csv(Since18, "\"a\r\nb\"\r\nc"), ["2:\"a\r\nb\"", "3:c"]);
    }

    #[test]
    fn an_escape_counts_within_quotes_only() {
        let options = Options { escape: b'\\', ..Options::of(Format::Csv) };
        assert_eq!(split(&options, Since18, "a\\\n\"\\\"\n\\\\\"\nb"), ["1:a\\", "3:\"\\\"\n\\\\\"", "4:b"]);
    }

    #[test]
    fn the_end_marker_of_text_follows_the_server_version() {
        for marker in [Before18, Since18] {
            assert_eq!(text(marker, "a\r\n\\.\r\nb\n"), ["1:a"]);
            assert_eq!(text(marker, "a\r\n\\.\n")[1], "2!end-of-copy marker does not match previous newline style");
        }
        assert_eq!(text(Before18, "a\\.\nb\n"), ["1:a"]);
        assert_eq!(text(Since18, "a\\.\nb\n"), ["1!end-of-copy marker is not alone on its line"]);
        assert_eq!(text(Before18, "a\n\\."), ["1:a", "2!end-of-copy marker corrupt"]);
    }

    #[test]
    fn csv_has_an_end_marker_before_18_only() {
        assert_eq!(csv(Before18, "a\\.\n\\.b\n\"\n\\.\n\"\n\\.\nc\n"), ["1:a\\.", "2:\\.b", "5:\"\n\\.\n\""]);
        assert_eq!(csv(Before18, "a\n\\."), ["1:a", "2:\\."]);
        assert_eq!(csv(Since18, "a\n\\.\nc\n"), ["1:a", "2:\\.", "3:c"]);
    }

    #[test]
    fn an_endless_row_stops_at_the_limit() {
        let data = format!("a\n\"{}", "b\n".repeat(100));
        let seen = split_in_chunks(&Options::of(Format::Csv), Since18, data.as_bytes(), 10);
        assert_eq!(seen, ["1:a", "2!a row of COPY data is longer than 64 bytes"]);
    }

    #[test]
    fn binary_tuples_follow_a_header_and_end_with_or_without_a_trailer() {
        let tuple: &[u8] = b"\0\x02\0\0\0\x01k\xff\xff\xff\xff";
        let last = |parts: &[&[u8]]| split(&Options::of(Format::Binary), Since18, parts.concat()).pop().unwrap();
        let second = format!("2:{}", String::from_utf8_lossy(tuple));
        assert_eq!(last(&[HEADER, tuple, tuple, TRAILER]), second);
        assert_eq!(last(&[&HEADER[..18], b"\x03ext", tuple, tuple]), second);
        assert_eq!(last(&[HEADER, tuple, TRAILER, b"x"]), "2!received copy data after EOF marker");
        assert_eq!(last(&[HEADER, &tuple[..6]]), "1!unexpected EOF in COPY data");
        assert_eq!(last(&[HEADER, b"\0\x03"]), "1!row field count is 3, expected 2");
        assert_eq!(last(&[HEADER, b"\0\x02\xff\xff\xff\xfe"]), "1!invalid field size");
        assert_eq!(last(&[b"k1\t5\n"]), "0!COPY file signature not recognized");
    }
}
