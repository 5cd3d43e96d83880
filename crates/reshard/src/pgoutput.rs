//! Reads version 1 of Postgres's logical replication messages, with values as text. No I/O.

use shardwire_base::error::{Error, Result};
use shardwire_base::wire::{Reader, utf8};

/// A position in a server's WAL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lsn(pub u64);

impl Lsn {
    pub fn parse(text: &str) -> Result<Self> {
        let half = |digits| u32::from_str_radix(digits, 16).ok().map(u64::from);
        let position = text.split_once('/').and_then(|(high, low)| Some(half(high)? << 32 | half(low)?));
        position.map(Self).ok_or_else(|| Error::protocol(format!("{text:?} is no WAL position")))
    }

    fn read(reader: &mut Reader) -> Result<Self> {
        Ok(Self(u64::from(reader.u32()?) << 32 | u64::from(reader.u32()?)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cell<'a> {
    Null,
    /// A large value that an update did not touch, and that is therefore not sent.
    Unchanged,
    Text(&'a str),
}

pub type Tuple<'a> = Vec<Cell<'a>>;

pub enum LogicalMessage<'a> {
    Begin {
        commit: Lsn,
        xid: u32,
    },
    Commit {
        end: Lsn,
    },
    Relation {
        oid: u32,
        schema: &'a str,
        name: &'a str,
        columns: Vec<&'a str>,
    },
    /// An insert has no `old`, and a delete no `new`. An update that leaves its key alone has `old` equal to `new`.
    Change {
        oid: u32,
        old: Option<Tuple<'a>>,
        new: Option<Tuple<'a>>,
    },
    Truncate {
        oids: Vec<u32>,
    },
    Other,
}

impl<'a> LogicalMessage<'a> {
    pub fn decode(bytes: &'a [u8]) -> Result<Self> {
        let reader = &mut Reader(bytes);
        Ok(match reader.u8()? {
            b'B' => Self::Begin { commit: Lsn::read(reader)?, xid: reader.bytes(8).and_then(|_| reader.u32())? },
            b'C' => Self::Commit { end: reader.bytes(9).and_then(|_| Lsn::read(reader))? },
            b'R' => Self::relation(reader)?,
            b'I' => Self::Change { oid: reader.u32()?, old: None, new: Some(tuple(reader)?) },
            b'D' => Self::Change { oid: reader.u32()?, old: Some(tuple(reader)?), new: None },
            b'U' => {
                let (oid, old) = (reader.u32()?, tuple(reader)?);
                let new = if reader.0.is_empty() { old.clone() } else { tuple(reader)? };
                Self::Change { oid, old: Some(old), new: Some(new) }
            }
            b'T' => {
                let (count, _options) = (reader.u32()?, reader.u8()?);
                Self::Truncate { oids: (0..count).map(|_| reader.u32()).collect::<Result<_>>()? }
            }
            _ => Self::Other,
        })
    }

    fn relation(reader: &mut Reader<'a>) -> Result<Self> {
        let (oid, schema, name) = (reader.u32()?, utf8(reader.cstr()?)?, utf8(reader.cstr()?)?);
        let (_identity, count) = (reader.u8()?, reader.u16()?);
        let column = |_| {
            let (_flags, name, _type) = (reader.u8()?, utf8(reader.cstr()?)?, reader.bytes(8)?);
            Ok(name)
        };
        Ok(Self::Relation { oid, schema, name, columns: (0..count).map(column).collect::<Result<_>>()? })
    }
}

fn tuple<'a>(reader: &mut Reader<'a>) -> Result<Tuple<'a>> {
    let (_old_or_new, count) = (reader.u8()?, reader.u16()?);
    let cell = |_| match reader.u8()? {
        b'n' => Ok(Cell::Null),
        b'u' => Ok(Cell::Unchanged),
        b't' => Ok(Cell::Text(utf8(reader.value()?.unwrap_or_default())?)),
        _ => Err(Error::protocol("a replicated value is not text")),
    };
    (0..count).map(cell).collect()
}
