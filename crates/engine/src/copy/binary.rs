//! The binary `COPY` format: a file header, tuples laid out like the body of a `DataRow`, and a trailer.

use std::ops::Range;

use super::rows::{NextRow, RowBounds, bad_format};
use shardwire_base::error::Result;

const SIGNATURE: &[u8] = b"PGCOPY\n\xff\r\n\0";
/// A file header without flags or extension.
pub const HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
pub const TRAILER: &[u8] = b"\xff\xff";

/// Finds where tuples end. The file header is the first row, and counts as no line.
pub struct Tuples {
    columns: usize,
    place: BinaryPosition,
}

enum BinaryPosition {
    BeforeHeader,
    BeforeTuple,
    InTuple { next_field: usize, fields_left: usize },
}

impl Tuples {
    pub fn new(columns: usize) -> Self {
        Self { columns, place: BinaryPosition::BeforeHeader }
    }

    /// Finds the next row. `data` starts at the current row; `complete` says that the client has sent everything.
    pub fn next(&mut self, data: &[u8], complete: bool) -> Result<NextRow> {
        let (mut next_field, mut fields_left) = match (&self.place, data) {
            (BinaryPosition::BeforeHeader, _) => return self.header(data, complete),
            (&BinaryPosition::InTuple { next_field, fields_left }, _) => (next_field, fields_left),
            (BinaryPosition::BeforeTuple, [] | [_] | [0xff, 0xff]) => {
                return Ok(if complete { NextRow::End } else { NextRow::Incomplete });
            }
            (BinaryPosition::BeforeTuple, [0xff, 0xff, ..]) => {
                return Err(bad_format("received copy data after EOF marker"));
            }
            (BinaryPosition::BeforeTuple, &[high, low, ..]) => match i16::from_be_bytes([high, low]) {
                count if usize::try_from(count) == Ok(self.columns) => (2, self.columns),
                count => return Err(bad_format(format!("row field count is {count}, expected {}", self.columns))),
            },
        };
        while let Some(size) = int32(data, next_field).filter(|_| fields_left > 0) {
            if size < -1 {
                return Err(bad_format("invalid field size"));
            }
            next_field += 4 + usize::try_from(size).unwrap_or(0);
            fields_left -= 1;
        }
        if fields_left == 0 && next_field <= data.len() {
            self.place = BinaryPosition::BeforeTuple;
            return Ok(NextRow::Row(RowBounds { body: next_field, length: next_field, lines: 1 }));
        }
        self.place = BinaryPosition::InTuple { next_field, fields_left };
        if complete { Err(bad_format("unexpected EOF in COPY data")) } else { Ok(NextRow::Incomplete) }
    }

    fn header(&mut self, data: &[u8], complete: bool) -> Result<NextRow> {
        if data.len() < HEADER.len() && !complete {
            return Ok(NextRow::Incomplete);
        }
        if !data.starts_with(SIGNATURE) {
            return Err(bad_format("COPY file signature not recognized"));
        }
        let invalid = |why| bad_format(format!("invalid COPY file header ({why})"));
        int32(data, SIGNATURE.len()).ok_or_else(|| invalid("missing flags"))?;
        let extension = int32(data, SIGNATURE.len() + 4).and_then(|size| usize::try_from(size).ok());
        let length = HEADER.len() + extension.ok_or_else(|| invalid("missing length"))?;
        if data.len() < length {
            return if complete { Err(invalid("wrong length")) } else { Ok(NextRow::Incomplete) };
        }
        self.place = BinaryPosition::BeforeTuple;
        Ok(NextRow::Row(RowBounds { body: length, length, lines: 0 }))
    }

    /// The line that an error belongs to, relative to the rows already found.
    pub fn lines_in_progress(&self) -> u64 {
        u64::from(!matches!(self.place, BinaryPosition::BeforeHeader))
    }
}

fn int32(data: &[u8], at: usize) -> Option<i32> {
    Some(i32::from_be_bytes(*data.get(at..)?.first_chunk()?))
}

/// Where each value of a whole tuple lies; `None` for NULL.
pub fn fields(tuple: &[u8]) -> impl Iterator<Item = Option<Range<usize>>> {
    let mut at = 2;
    std::iter::from_fn(move || {
        let size = usize::try_from(int32(tuple, at)?).ok();
        let start = at + 4;
        at = start + size.unwrap_or(0);
        (at <= tuple.len()).then_some(size.map(|_| start..at))
    })
}

pub fn put_field(value: Option<&[u8]>, out: &mut Vec<u8>) {
    let size = value.and_then(|value| i32::try_from(value.len()).ok());
    out.extend_from_slice(&size.unwrap_or(-1).to_be_bytes());
    out.extend_from_slice(value.unwrap_or_default());
}

/// Changes in place each value of a whole tuple, whose columns have these types.
pub fn rewrite(tuple: &mut [u8], types: &[u32], change: impl Fn(u32, &mut [u8])) {
    for (range, &oid) in fields(tuple).collect::<Vec<_>>().into_iter().zip(types) {
        range.and_then(|range| tuple.get_mut(range)).into_iter().for_each(|value| change(oid, value));
    }
}
