//! Reads and writes protocol frames. A frame is a tag byte, a length that counts itself, and a body.

use bytes::{BufMut, BytesMut};

use crate::error::{Error, Result};
use crate::sqlstate;

pub const HEADER_BYTES: usize = 5;

/// The whole length of the frame that starts `buffer`, once its header is there.
#[inline]
pub fn frame_length(buffer: &[u8]) -> Result<Option<usize>> {
    let Some(&[_, a, b, c, d]) = buffer.first_chunk() else { return Ok(None) };
    match i32::from_be_bytes([a, b, c, d]) {
        length @ 4.. => Ok(Some(length as usize + 1)),
        _ => Err(Error::protocol("invalid message length")),
    }
}

/// Appends a frame whose body `write` appends.
#[inline]
pub fn put_frame(out: &mut BytesMut, tag: u8, write: impl FnOnce(&mut BytesMut)) {
    let start = out.len() + 1;
    out.put_slice(&[tag, 0, 0, 0, 0]);
    write(out);
    let length = (out.len() - start) as u32;
    out[start..start + 4].copy_from_slice(&length.to_be_bytes());
}

pub(super) fn put_cstr(out: &mut BytesMut, text: &[u8]) {
    out.put_slice(text);
    out.put_u8(0);
}

pub(super) fn put_value(out: &mut BytesMut, value: Option<&[u8]>) {
    out.put_i32(value.map_or(-1, |value| value.len() as i32));
    out.put_slice(value.unwrap_or_default());
}

/// Text from a peer, or Postgres's error for text that is not UTF-8.
pub fn utf8(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(|error| {
        let byte = bytes[error.valid_up_to()];
        Error::new(
            sqlstate::CHARACTER_NOT_IN_REPERTOIRE,
            format!("invalid byte sequence for encoding \"UTF8\": {byte:#04x}"),
        )
    })
}

/// Reads the fields of a body in order.
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    pub fn bytes(&mut self, count: usize) -> Result<&'a [u8]> {
        self.0.split_off(..count).ok_or_else(too_short)
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (head, rest) = self.0.split_first_chunk().ok_or_else(too_short)?;
        self.0 = rest;
        Ok(*head)
    }

    pub fn u8(&mut self) -> Result<u8> {
        self.array().map(u8::from_be_bytes)
    }

    pub fn u16(&mut self) -> Result<u16> {
        self.array().map(u16::from_be_bytes)
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_be_bytes)
    }

    pub fn i32(&mut self) -> Result<i32> {
        self.array().map(i32::from_be_bytes)
    }

    #[inline]
    pub fn cstr(&mut self) -> Result<&'a [u8]> {
        let end = memchr::memchr(0, self.0).ok_or_else(|| Error::protocol("invalid string in message"))?;
        Ok(&self.bytes(end + 1)?[..end])
    }

    /// A length and that many bytes, or NULL.
    #[inline]
    pub fn value(&mut self) -> Result<Option<&'a [u8]>> {
        match self.i32()? {
            -1 => Ok(None),
            length => self.bytes(length as u32 as usize).map(Some),
        }
    }

    /// A count and that many type OIDs.
    pub fn oids(&mut self) -> Result<Vec<u32>> {
        (0..self.u16()?).map(|_| self.u32()).collect()
    }

    pub fn end(self) -> Result<()> {
        if self.0.is_empty() { Ok(()) } else { Err(Error::protocol("invalid message format")) }
    }
}

#[cold]
fn too_short() -> Error {
    Error::protocol("insufficient data left in message")
}
