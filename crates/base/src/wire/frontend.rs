//! Messages that go toward a server: read from clients, written to shards.

use bytes::{BufMut, Bytes, BytesMut};
use smallvec::SmallVec;

use super::frame::{put_cstr, put_value};
use super::{Format, HEADER_BYTES, Parameter, Parameters, Reader, put_frame, utf8};
use crate::error::{Error, Result};
use crate::sqlstate;

pub const SYNC: &[u8] = b"S\0\0\0\x04";
pub const FLUSH: &[u8] = b"H\0\0\0\x04";
pub const COPY_DONE: &[u8] = b"c\0\0\0\x04";

pub type Formats = SmallVec<[Format; 16]>;

/// What a `Describe` or `Close` is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Subject {
    Statement = b'S',
    Portal = b'P',
}

pub enum Message<'a> {
    Query(&'a str),
    Parse {
        name: &'a [u8],
        sql: &'a str,
        types: Vec<u32>,
    },
    Bind(Bind<'a>),
    Describe(Subject, &'a [u8]),
    Execute {
        portal: &'a [u8],
        max_rows: u32,
    },
    Close(Subject, &'a [u8]),
    Sync,
    Flush,
    FunctionCall,
    /// A `CopyData`, `CopyDone` or `CopyFail` that arrives after its COPY has failed.
    StrayCopy,
}

pub struct Bind<'a> {
    pub portal: &'a [u8],
    pub statement: &'a [u8],
    pub parameters: Vec<Parameter>,
    pub result_formats: Formats,
}

/// Whether a client that has logged in may send a frame with this tag.
pub fn is_known_tag(tag: u8) -> bool {
    matches!(tag, b'Q' | b'P' | b'B' | b'D' | b'E' | b'C' | b'S' | b'H' | b'F' | b'd' | b'c' | b'f' | b'X')
}

impl<'a> Message<'a> {
    pub fn binds_unnamed_statement(&self) -> bool {
        matches!(self, Self::Bind(bind) if bind.statement.is_empty())
    }

    pub fn decode(frame: &'a Bytes) -> Result<Self> {
        let mut body = Reader(frame);
        let message = match body.bytes(HEADER_BYTES)?[0] {
            b'Q' => Self::Query(utf8(body.cstr()?)?),
            b'P' => Self::Parse { name: body.cstr()?, sql: utf8(body.cstr()?)?, types: body.oids()? },
            b'B' => Self::Bind(read_bind(frame, &mut body)?),
            b'D' => Self::Describe(read_subject(&mut body)?, body.cstr()?),
            b'E' => Self::Execute { portal: body.cstr()?, max_rows: body.i32()?.max(0) as u32 },
            b'C' => Self::Close(read_subject(&mut body)?, body.cstr()?),
            b'S' => Self::Sync,
            b'H' => Self::Flush,
            b'F' => return Ok(Self::FunctionCall),
            b'd' | b'c' | b'f' => return Ok(Self::StrayCopy),
            other => return Err(Error::protocol(format!("invalid frontend message type {other}"))),
        };
        body.end().map(|()| message)
    }
}

fn read_subject(body: &mut Reader<'_>) -> Result<Subject> {
    match body.u8()? {
        b'S' => Ok(Subject::Statement),
        b'P' => Ok(Subject::Portal),
        other => Err(Error::protocol(format!("invalid message subtype {other}"))),
    }
}

fn read_formats(body: &mut Reader<'_>) -> Result<Formats> {
    let mut formats = Formats::new();
    for _ in 0..body.u16()? {
        formats.push(match body.u16()? {
            0 => Format::Text,
            1 => Format::Binary,
            other => {
                return Err(Error::new(sqlstate::INVALID_PARAMETER_VALUE, format!("unsupported format code: {other}")));
            }
        });
    }
    Ok(formats)
}

fn read_bind<'a>(frame: &'a Bytes, body: &mut Reader<'a>) -> Result<Bind<'a>> {
    let (portal, statement, formats) = (body.cstr()?, body.cstr()?, read_formats(body)?);
    let count = usize::from(body.u16()?);
    if formats.len() > 1 && formats.len() != count {
        let message = format!("bind message has {} parameter formats but {count} parameters", formats.len());
        return Err(Error::protocol(message));
    }
    let mut parameters = Vec::with_capacity(count.min(body.0.len() / 4));
    for at in 0..count {
        let value = body.value()?.map(|value| frame.slice_ref(value));
        parameters.push(Parameter { value, format: Format::at(&formats, at) });
    }
    Ok(Bind { portal, statement, parameters, result_formats: read_formats(body)? })
}

pub fn query(out: &mut BytesMut, sql: &str) {
    put_frame(out, b'Q', |out| put_cstr(out, sql.as_bytes()));
}

pub fn parse(out: &mut BytesMut, name: &[u8], sql: &str, types: impl ExactSizeIterator<Item = u32>) {
    put_frame(out, b'P', |out| {
        put_cstr(out, name);
        put_cstr(out, sql.as_bytes());
        out.put_u16(types.len() as u16);
        types.for_each(|oid| out.put_u32(oid));
    });
}

/// Appends a Bind. `adjust` gets the position and the copied bytes of each binary parameter, and may change the bytes.
pub fn bind(
    out: &mut BytesMut,
    portal: &[u8],
    statement: &[u8],
    parameters: &Parameters,
    result_formats: &[Format],
    adjust: impl Fn(usize, &mut [u8]),
) {
    put_frame(out, b'B', |out| {
        put_cstr(out, portal);
        put_cstr(out, statement);
        out.put_u16(parameters.len() as u16);
        parameters.iter().for_each(|parameter| out.put_u16(parameter.format as u16));
        out.put_u16(parameters.len() as u16);
        for (at, parameter) in parameters.iter().enumerate() {
            let start = out.len() + 4;
            put_value(out, parameter.value.as_deref());
            if parameter.format == Format::Binary {
                adjust(at, &mut out[start..]);
            }
        }
        out.put_u16(result_formats.len() as u16);
        result_formats.iter().for_each(|&format| out.put_u16(format as u16));
    });
}

pub fn describe(out: &mut BytesMut, subject: Subject, name: &[u8]) {
    about(out, b'D', subject, name);
}

pub fn close(out: &mut BytesMut, subject: Subject, name: &[u8]) {
    about(out, b'C', subject, name);
}

fn about(out: &mut BytesMut, tag: u8, subject: Subject, name: &[u8]) {
    put_frame(out, tag, |out| {
        out.put_u8(subject as u8);
        put_cstr(out, name);
    });
}

pub fn execute(out: &mut BytesMut, portal: &[u8], max_rows: u32) {
    put_frame(out, b'E', |out| {
        put_cstr(out, portal);
        out.put_u32(max_rows);
    });
}

pub fn copy_fail(out: &mut BytesMut, reason: &str) {
    put_frame(out, b'f', |out| put_cstr(out, reason.as_bytes()));
}
