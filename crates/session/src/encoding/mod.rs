//! Converts the frames of a client whose encoding is not UTF-8. Everything behind its socket sees only UTF-8, so its
//! keys hash and its rows merge as any other client's do.

mod binary;

use std::sync::Arc;

use bytes::{BufMut, Bytes, BytesMut};
use foldhash::HashMap;

use self::binary::Values;
use shardwire_base::error::{Error, Result};
use shardwire_base::wire::{Format, HEADER_BYTES, Reader, backend, frame_length, put_frame};
use shardwire_catalog::{Catalog, Oid};
use shardwire_txn::settings::encoding::Encoding;

/// For each column, its type if its values are in binary format.
pub type BinaryColumns = Vec<Option<Oid>>;

/// What is special about the statement at hand.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Exception {
    #[default]
    None,
    /// A `COPY` with an `ENCODING` of its own, whose data is left as it is.
    CopiesRawData,
    /// `SHOW client_encoding`, which a shard answers with its connection's.
    ShowsEncoding,
}

pub struct Converter {
    pub encoding: Arc<Encoding>,
    pub catalog: Arc<Catalog>,
    pub exception: Exception,
    /// Of the rows that come next.
    pub columns: BinaryColumns,
    /// The portals that have binary columns. Their rows may come without a description.
    pub portals: HashMap<Box<[u8]>, BinaryColumns>,
    /// How many bytes at the start of the outbox need no more conversion.
    pub converted: usize,
    /// The start of a character that the next `CopyData` completes.
    incomplete: Vec<u8>,
    /// Why a reply could not be converted. Later replies are dropped until the client has been given this error.
    failure: Option<Error>,
}

impl Converter {
    pub fn new(encoding: Arc<Encoding>, catalog: Arc<Catalog>, converted: usize) -> Self {
        Self {
            encoding,
            catalog,
            exception: Exception::None,
            columns: Vec::new(),
            portals: HashMap::default(),
            converted,
            incomplete: Vec::new(),
            failure: None,
        }
    }

    /// A client's frame in UTF-8. `parameter_types` are those of the statement, if this is a Bind with binary values.
    pub fn request(&self, frame: &Bytes, parameter_types: &[Oid]) -> Result<Bytes> {
        let text = |text: &[u8], out: &mut BytesMut| self.encoding.decode(text, out);
        let (tag, mut rest, mut out) = (frame[0], Reader(&frame[HEADER_BYTES..]), BytesMut::new());
        let strings = match tag {
            _ if frame.is_ascii() => return Ok(frame.clone()),
            b'P' | b'B' => 2,
            b'Q' | b'E' | b'D' | b'C' | b'f' => 1,
            _ => return Ok(frame.clone()),
        };
        try_put_frame(&mut out, tag, |out| {
            for _ in 0..strings {
                text(rest.cstr()?, out)?;
                out.put_u8(0);
            }
            if tag == b'B' {
                let formats: Vec<u16> =
                    (0..copy_count(&mut rest, out)?).map(|_| copy_count(&mut rest, out)).collect::<Result<_>>()?;
                let values = Values { catalog: &self.catalog, text: &text };
                for at in 0..usize::from(copy_count(&mut rest, out)?) {
                    let is_binary = formats.get(if formats.len() == 1 { 0 } else { at }) == Some(&1);
                    let binary_type = is_binary.then(|| parameter_types.get(at).copied().unwrap_or_default());
                    values.put(rest.value()?, binary_type, out)?;
                }
            }
            out.put_slice(rest.0);
            Ok(())
        })?;
        Ok(out.freeze())
    }

    /// The same for a frame that comes during `COPY FROM STDIN`.
    pub fn copy_request(&mut self, frame: Bytes) -> Result<Bytes> {
        let mut out = BytesMut::new();
        match frame[0] {
            b'd' if self.exception != Exception::CopiesRawData => {
                let text = [&std::mem::take(&mut self.incomplete), &frame[HEADER_BYTES..]].concat();
                try_put_frame(&mut out, b'd', |out| {
                    self.encoding.decode_part(&text, out).map(|rest| self.incomplete = rest.to_vec())
                })?;
                Ok(out.freeze())
            }
            b'c' => self.encoding.decode(&std::mem::take(&mut self.incomplete), &mut out).map(|()| frame),
            _ => self.request(&frame, &[]),
        }
    }

    /// Converts the replies that have been queued since the last call. Fails if the statement must.
    pub fn replies(&mut self, outbox: &mut BytesMut) -> Result<()> {
        let mut queued = outbox.split_off(self.converted.min(outbox.len()));
        while let Some(length) = frame_length(&queued)?.filter(|&length| length <= queued.len()) {
            self.reply(&queued.split_to(length), outbox);
        }
        self.converted = outbox.len();
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn reply(&mut self, frame: &[u8], out: &mut BytesMut) {
        let tag = frame[0];
        if let b'E' | b'Z' = tag {
            self.incomplete.clear();
            if let Some(failure) = self.failure.take() {
                backend::error(out, &failure);
                if tag == b'E' {
                    return;
                }
            }
        }
        if self.failure.is_some() && matches!(tag, b'T' | b'D' | b'd' | b'c' | b'C' | b's' | b'N') {
            return;
        }
        let Err(error) = try_put_frame(out, tag, |out| self.reply_body(frame, out)) else { return };
        match tag {
            b'E' => backend::error(out, &error),
            // These may come when there is no statement left to fail.
            b'N' | b'A' | b'S' => backend::notice(out, &error.with_severity("WARNING")),
            _ => self.failure = Some(error),
        }
    }

    fn reply_body(&mut self, frame: &[u8], out: &mut BytesMut) -> Result<()> {
        let text = |text: &[u8], out: &mut BytesMut| self.encoding.encode(text, out);
        let mut rest = Reader(&frame[HEADER_BYTES..]);
        match frame[0] {
            b'T' => {
                self.columns.clear();
                for _ in 0..copy_count(&mut rest, out)? {
                    text(rest.cstr()?, out)?;
                    out.put_u8(0);
                    let field = rest.bytes(18)?;
                    out.put_slice(field);
                    let type_oid = Reader(&field[6..]).u32()?;
                    self.columns.push((field[17] == Format::Binary as u8).then_some(type_oid));
                }
            }
            b'D' => {
                let values = Values { catalog: &self.catalog, text: &text };
                let shown = (self.exception == Exception::ShowsEncoding).then(|| self.encoding.name().as_bytes());
                for at in 0..usize::from(copy_count(&mut rest, out)?) {
                    values.put(shown.or(rest.value()?), self.columns.get(at).copied().flatten(), out)?;
                }
            }
            b'A' => {
                out.put_u32(rest.u32()?);
                text(rest.0, out)?;
            }
            b'd' if self.exception != Exception::CopiesRawData => text(rest.0, out)?,
            b'E' | b'N' | b'S' => text(rest.0, out)?,
            _ => out.put_slice(rest.0),
        }
        Ok(())
    }
}

fn copy_count(rest: &mut Reader<'_>, out: &mut BytesMut) -> Result<u16> {
    rest.u16().inspect(|&count| out.put_u16(count))
}

/// Appends a frame, or nothing if `write` fails.
fn try_put_frame(out: &mut BytesMut, tag: u8, write: impl FnOnce(&mut BytesMut) -> Result<()>) -> Result<()> {
    let (start, mut written) = (out.len(), Ok(()));
    put_frame(out, tag, |out| written = write(out));
    written.inspect_err(|_| out.truncate(start))
}
