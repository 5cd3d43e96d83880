//! Messages that go toward a client: read from shards, written to clients.

use bytes::{BufMut, BytesMut};

use super::frame::{put_cstr, put_value};
use super::{Column, Format, HEADER_BYTES, Reader, put_frame, utf8};
use crate::error::{Error, Result};

pub const PARSE_COMPLETE: &[u8] = b"1\0\0\0\x04";
pub const BIND_COMPLETE: &[u8] = b"2\0\0\0\x04";
pub const CLOSE_COMPLETE: &[u8] = b"3\0\0\0\x04";
pub const NO_DATA: &[u8] = b"n\0\0\0\x04";
pub const PORTAL_SUSPENDED: &[u8] = b"s\0\0\0\x04";
pub const EMPTY_QUERY: &[u8] = b"I\0\0\0\x04";

/// The transaction status in a `ReadyForQuery`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Status {
    Idle = b'I',
    InBlock = b'T',
    Failed = b'E',
}

impl Status {
    pub fn decode(body: &[u8]) -> Result<Self> {
        match body {
            b"I" => Ok(Self::Idle),
            b"T" => Ok(Self::InBlock),
            b"E" => Ok(Self::Failed),
            _ => Err(Error::protocol("invalid transaction status")),
        }
    }
}

pub fn ready(out: &mut BytesMut, status: Status) {
    out.put_slice(&[b'Z', 0, 0, 0, 5, status as u8]);
}

pub fn complete(out: &mut BytesMut, tag: &str) {
    put_frame(out, b'C', |out| put_cstr(out, tag.as_bytes()));
}

pub fn error(out: &mut BytesMut, error: &Error) {
    report(out, b'E', error);
}

/// Sends the fields of `notice` without failing the statement; its severity should say `WARNING` or `NOTICE`.
pub fn notice(out: &mut BytesMut, notice: &Error) {
    report(out, b'N', notice);
}

fn report(out: &mut BytesMut, tag: u8, report: &Error) {
    put_frame(out, tag, |out| {
        for (field, value) in report.fields() {
            out.put_u8(field);
            put_cstr(out, value);
        }
        out.put_u8(0);
    });
}

pub fn parameter_status(out: &mut BytesMut, name: &str, value: &str) {
    put_frame(out, b'S', |out| {
        put_cstr(out, name.as_bytes());
        put_cstr(out, value.as_bytes());
    });
}

pub fn key_data(out: &mut BytesMut, pid: i32, secret: &[u8]) {
    put_frame(out, b'K', |out| {
        out.put_i32(pid);
        out.put_slice(secret);
    });
}

pub fn parameter_description(out: &mut BytesMut, types: &[u32]) {
    put_frame(out, b't', |out| {
        out.put_u16(types.len() as u16);
        types.iter().for_each(|&oid| out.put_u32(oid));
    });
}

pub fn row_description(out: &mut BytesMut, columns: &[Column], formats: &[Format]) {
    put_frame(out, b'T', |out| {
        out.put_u16(columns.len() as u16);
        for (at, column) in columns.iter().enumerate() {
            put_cstr(out, column.name.as_bytes());
            out.put_u32(column.table);
            out.put_i16(column.attribute);
            out.put_u32(column.type_oid);
            out.put_i16(column.type_size);
            out.put_i32(column.type_modifier);
            out.put_u16(Format::at(formats, at) as u16);
        }
    });
}

/// Reads the body of a `RowDescription`.
pub fn columns(body: &[u8]) -> Result<Vec<Column>> {
    let mut body = Reader(body);
    let count = body.u16()?;
    let read_column = |_| {
        let column = Column {
            name: utf8(body.cstr()?)?.to_owned(),
            table: body.u32()?,
            attribute: body.u16()? as i16,
            type_oid: body.u32()?,
            type_size: body.u16()? as i16,
            type_modifier: body.i32()?,
        };
        body.u16().map(|_format| column)
    };
    (0..count).map(read_column).collect()
}

pub fn data_row<'a>(out: &mut BytesMut, values: impl IntoIterator<Item = Option<&'a [u8]>>) {
    put_frame(out, b'D', |out| {
        let count_at = out.len();
        out.put_u16(0);
        let count = values.into_iter().map(|value| put_value(out, value)).count() as u16;
        out[count_at..count_at + 2].copy_from_slice(&count.to_be_bytes());
    });
}

/// The values of a whole `DataRow` frame, in order.
pub fn row_values(frame: &[u8]) -> Result<impl ExactSizeIterator<Item = Result<Option<&[u8]>>>> {
    let mut reader = Reader(frame);
    reader.bytes(HEADER_BYTES)?;
    Ok((0..reader.u16()?).map(move |_| reader.value()))
}

/// The values of a whole `DataRow` frame that is in text format.
pub fn row_text(frame: &[u8]) -> Result<Vec<Option<String>>> {
    row_values(frame)?.map(|value| value?.map(|value| utf8(value).map(str::to_owned)).transpose()).collect()
}
