//! Converts the text inside a value that is in binary format.

use bytes::{BufMut, BytesMut};

use shardwire_base::error::{Error, Result};
use shardwire_base::type_oid;
use shardwire_base::wire::Reader;
use shardwire_catalog::{Catalog, Oid, TypeKind};

/// Types whose binary format is their text, after a version byte at most.
const TEXTS: [&str; 12] = [
    "bpchar",
    "citext",
    "cstring",
    "json",
    "jsonb",
    "jsonpath",
    "name",
    "pg_node_tree",
    "refcursor",
    "text",
    "unknown",
    "varchar",
];
/// Built-in types that hold text in a layout of their own.
const OPAQUE: [&str; 3] = ["tsquery", "tsvector", "xml"];
const MAX_NESTING: usize = 100;

pub(super) type ConvertText<'a> = &'a dyn Fn(&[u8], &mut BytesMut) -> Result<()>;

/// One direction of a conversion.
pub(super) struct Values<'a> {
    pub catalog: &'a Catalog,
    pub text: ConvertText<'a>,
}

impl Values<'_> {
    /// Appends a value with its length. `binary_type` is `None` for one in text format.
    pub fn put(&self, value: Option<&[u8]>, binary_type: Option<Oid>, out: &mut BytesMut) -> Result<()> {
        put_sized(value, out, |value, out| match binary_type {
            Some(oid) => self.convert(value, oid, 0, out),
            None => (self.text)(value, out),
        })
    }

    fn convert(&self, value: &[u8], oid: Oid, depth: usize, out: &mut BytesMut) -> Result<()> {
        if value.is_ascii() {
            out.put_slice(value);
            return Ok(());
        }
        let found = self.catalog.type_by_oid(self.catalog.base_type(oid)).filter(|_| depth < MAX_NESTING);
        let Some(found) = found else { return Err(refusal(&oid.to_string())) };
        let (mut rest, depth) = (Reader(value), depth + 1);
        match &found.kind {
            kind if matches!(kind, TypeKind::Array { .. }) || oid == type_oid::RECORD_ARRAY => {
                let dimensions = copy_word(&mut rest, out)?;
                let (_has_nulls, element) = (copy_word(&mut rest, out)?, copy_word(&mut rest, out)?);
                out.put_slice(rest.bytes(dimensions as usize * 8)?);
                self.items(rest, element, depth, out)
            }
            kind if matches!(kind, TypeKind::Composite { .. }) || oid == type_oid::RECORD => {
                for _ in 0..copy_word(&mut rest, out)? {
                    let field = copy_word(&mut rest, out)?;
                    put_sized(rest.value()?, out, |value, out| self.convert(value, field, depth, out))?;
                }
                rest.end()
            }
            TypeKind::Range { element } => {
                out.put_u8(rest.u8()?);
                self.items(rest, *element, depth, out)
            }
            TypeKind::Multirange { range } => {
                copy_word(&mut rest, out)?;
                self.items(rest, *range, depth, out)
            }
            kind if *kind == TypeKind::Enum || TEXTS.contains(&&*found.name) => (self.text)(value, out),
            _ if found.is_built_in() && !OPAQUE.contains(&&*found.name) => {
                out.put_slice(value);
                Ok(())
            }
            _ => Err(refusal(&found.name)),
        }
    }

    fn items(&self, mut rest: Reader<'_>, oid: Oid, depth: usize, out: &mut BytesMut) -> Result<()> {
        while !rest.0.is_empty() {
            put_sized(rest.value()?, out, |value, out| self.convert(value, oid, depth, out))?;
        }
        Ok(())
    }
}

fn refusal(type_name: &str) -> Error {
    let message = format!("a binary value of type {type_name} cannot be converted to or from the client's encoding");
    Error::refused(message, "Use the text format, or set client_encoding to UTF8.")
}

fn copy_word(rest: &mut Reader<'_>, out: &mut BytesMut) -> Result<u32> {
    rest.u32().inspect(|&word| out.put_u32(word))
}

fn put_sized(
    value: Option<&[u8]>,
    out: &mut BytesMut,
    write: impl FnOnce(&[u8], &mut BytesMut) -> Result<()>,
) -> Result<()> {
    out.put_i32(-1);
    let (Some(value), start) = (value, out.len()) else { return Ok(()) };
    write(value, out)?;
    let length = (out.len() - start) as u32;
    out[start - 4..start].copy_from_slice(&length.to_be_bytes());
    Ok(())
}
