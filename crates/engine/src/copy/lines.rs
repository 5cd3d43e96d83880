//! Finds where the rows of text and CSV data end, exactly where Postgres would, however the data is cut into chunks.
//!
//! Each byte is scanned once: a row that is not complete yet is resumed where the last chunk ended.

use memchr::{memchr_iter, memchr2, memchr3};

use super::rows::{NextRow, RowBounds, bad_format};
use shardwire_base::error::{Error, Result};
use shardwire_planner::copy::{Format, Options};

/// How `\.` ends the data. Postgres 18 changed the rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EndMarker {
    /// At the end of any line of text, or alone on a line of CSV.
    Before18,
    /// Alone on a line of text. In CSV it is data.
    Since18,
}

/// As in Postgres, every line must end the way that the first one does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum LineEnding {
    Unknown,
    Lf,
    Cr,
    CrLf,
}

enum Marker {
    Undecided,
    Absent,
    Found,
}

pub struct Lines {
    format: Format,
    quote: u8,
    escape: u8,
    end_marker: EndMarker,
    ending: LineEnding,
    /// How many bytes of the current row have been scanned without finding its end.
    scanned: usize,
    quotes: Quotes,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Quotes {
    NoneYet,
    Open,
    Closed,
}

impl Lines {
    pub fn new(options: &Options, end_marker: EndMarker) -> Self {
        let Options { format, quote, escape, .. } = *options;
        Self { format, quote, escape, end_marker, ending: LineEnding::Unknown, scanned: 0, quotes: Quotes::NoneYet }
    }

    /// Finds the next row. `data` starts at the current row; `complete` says that the client has sent everything.
    pub fn next(&mut self, data: &[u8], complete: bool) -> Result<NextRow> {
        let step = match self.format {
            Format::Csv => self.scan_csv(data, complete)?,
            _ => self.scan_text(data, complete)?,
        };
        Ok(match step {
            NextRow::Incomplete if complete && data.is_empty() => NextRow::End,
            NextRow::Incomplete if complete => NextRow::LastRow(self.row(data, data.len(), data.len())),
            step => step,
        })
    }

    fn scan_text(&mut self, data: &[u8], complete: bool) -> Result<NextRow> {
        while let Some(at) = self.skip_to(data, |rest| memchr3(b'\\', b'\r', b'\n', rest)) {
            match data.get(at..).unwrap_or_default() {
                [b'\\'] => break,
                [b'\\', b'.', after @ ..] => {
                    return match (self.marker(after, complete)?, self.end_marker) {
                        (Marker::Undecided, _) => Ok(NextRow::Incomplete),
                        (Marker::Found, _) if at == 0 => Ok(NextRow::End),
                        (Marker::Found, EndMarker::Before18) => Ok(NextRow::LastRow(self.row(data, at, at))),
                        (_, EndMarker::Before18) => Err(bad_format("end-of-copy marker corrupt")),
                        (_, EndMarker::Since18) => Err(bad_format("end-of-copy marker is not alone on its line")),
                    };
                }
                [b'\\', ..] => self.scanned += 2,
                _ => return self.end_line(data, at, complete),
            }
        }
        Ok(NextRow::Incomplete)
    }

    fn scan_csv(&mut self, data: &[u8], complete: bool) -> Result<NextRow> {
        if self.end_marker == EndMarker::Before18 && self.scanned == 0 {
            match data {
                [b'\\'] if !complete => return Ok(NextRow::Incomplete),
                [b'\\', b'.', after @ ..] => match self.marker(after, complete)? {
                    Marker::Undecided => return Ok(NextRow::Incomplete),
                    Marker::Found => return Ok(NextRow::End),
                    Marker::Absent => {}
                },
                _ => {}
            }
        }
        let Self { quote, escape, .. } = *self;
        loop {
            let found = match self.quotes {
                Quotes::Open => self.skip_to(data, |rest| memchr2(quote, escape, rest)),
                _ => self.skip_to(data, |rest| memchr3(quote, b'\r', b'\n', rest)),
            };
            let Some(at) = found else { return Ok(NextRow::Incomplete) };
            match (self.quotes, data.get(at) == Some(&quote)) {
                (Quotes::Open, true) => self.quotes = Quotes::Closed,
                (_, true) => self.quotes = Quotes::Open,
                (Quotes::Open, false) if at + 1 == data.len() => return Ok(NextRow::Incomplete),
                (Quotes::Open, false) => self.scanned += 1,
                (_, false) => return self.end_line(data, at, complete),
            }
            self.scanned += 1;
        }
    }

    fn skip_to(&mut self, data: &[u8], find: impl Fn(&[u8]) -> Option<usize>) -> Option<usize> {
        let found = find(data.get(self.scanned..)?).map(|offset| self.scanned + offset);
        self.scanned = found.unwrap_or(data.len());
        found
    }

    /// Whether the bytes after `\.` make it the end of the data.
    fn marker(&self, after: &[u8], complete: bool) -> Result<Marker> {
        let mismatch = || Err(bad_format("end-of-copy marker does not match previous newline style"));
        match (self.ending, after) {
            (_, []) | (LineEnding::CrLf, [b'\r']) if !complete => Ok(Marker::Undecided),
            (LineEnding::CrLf, [b'\n', ..]) if self.format == Format::Csv => Ok(Marker::Absent),
            (LineEnding::CrLf, [b'\r', b'\n', ..])
            | (LineEnding::Lf | LineEnding::Unknown, [b'\n', ..])
            | (LineEnding::Cr | LineEnding::Unknown, [b'\r', ..]) => Ok(Marker::Found),
            (LineEnding::CrLf, [b'\r', b'\r', ..] | [b'\n', ..])
            | (LineEnding::Lf | LineEnding::Cr, [b'\r' | b'\n', ..]) => mismatch(),
            _ => Ok(Marker::Absent),
        }
    }

    fn end_line(&mut self, data: &[u8], at: usize, complete: bool) -> Result<NextRow> {
        let (ending, width) = match (self.ending, data.get(at..).unwrap_or_default()) {
            (LineEnding::Lf | LineEnding::Unknown, [b'\n', ..]) => (LineEnding::Lf, 1),
            (_, [b'\n', ..]) => return Err(self.stray("newline", "\\n")),
            (LineEnding::CrLf | LineEnding::Unknown, [_]) if !complete => return Ok(NextRow::Incomplete),
            (LineEnding::CrLf | LineEnding::Unknown, [_, b'\n', ..]) => (LineEnding::CrLf, 2),
            (LineEnding::Cr | LineEnding::Unknown, _) => (LineEnding::Cr, 1),
            (LineEnding::Lf | LineEnding::CrLf, _) => return Err(self.stray("carriage return", "\\r")),
        };
        let row = self.row(data, at, at + width);
        self.ending = ending;
        Ok(NextRow::Row(row))
    }

    fn row(&mut self, data: &[u8], body: usize, length: usize) -> RowBounds {
        let lines = self.lines_in(data.get(..body).unwrap_or_default());
        (self.scanned, self.quotes) = (0, Quotes::NoneYet);
        RowBounds { body, length, lines }
    }

    /// The lines that Postgres counts for the row being read, of which `body` is known.
    pub fn lines_in(&self, body: &[u8]) -> u64 {
        match (self.quotes, self.ending) {
            (Quotes::NoneYet, _) => 1,
            (_, LineEnding::Lf) => 1 + memchr_iter(b'\n', body).count() as u64,
            _ => lines_in_first_row(self.format, body),
        }
    }

    pub fn scanned(&self) -> usize {
        self.scanned
    }

    fn stray(&self, what: &str, escaped: &str) -> Error {
        match self.format {
            Format::Csv => bad_format(format!("unquoted {what} found in data"))
                .with_hint(format!("Use quoted CSV field to represent {what}.")),
            _ => bad_format(format!("literal {what} found in data"))
                .with_hint(format!("Use \"{escaped}\" to represent {what}.")),
        }
    }
}

/// Until it has seen a line ending, Postgres counts the carriage returns within quotes as lines.
pub fn lines_in_first_row(format: Format, body: &[u8]) -> u64 {
    match format {
        Format::Csv => 1 + memchr_iter(b'\r', body).count() as u64,
        Format::Text | Format::Binary => 1,
    }
}
