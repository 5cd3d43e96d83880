//! Protocol messages as they are on the wire, written without the router's own `wire` module.

use std::fmt;

use bytes::{Buf, BufMut};

pub const TEXT: i16 = 0;
pub const BINARY: i16 = 1;

#[derive(Clone, PartialEq, Eq)]
pub struct Frame {
    pub tag: u8,
    pub body: Vec<u8>,
}

/// One column of a `RowDescription`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Column {
    pub name: String,
    pub table: u32,
    pub type_oid: u32,
    pub type_modifier: i32,
    pub format: i16,
}

pub fn query(sql: &str) -> Frame {
    Frame::new(b'Q', &[]).string(sql)
}

pub fn parse(statement: &str, sql: &str, types: &[u32]) -> Frame {
    Frame::new(b'P', &[]).string(statement).string(sql).list(types, |body, &oid| body.put_u32(oid))
}

/// A `Bind` with text parameters and text results.
pub fn bind(portal: &str, statement: &str, values: &[&str]) -> Frame {
    let values: Vec<_> = values.iter().map(|value| Some(value.as_bytes())).collect();
    bind_with(portal, statement, &[], &values, &[])
}

pub fn bind_with(portal: &str, statement: &str, formats: &[i16], values: &[Option<&[u8]>], results: &[i16]) -> Frame {
    Frame::new(b'B', &[])
        .string(portal)
        .string(statement)
        .list(formats, |body, &format| body.put_i16(format))
        .list(values, |body, value| {
            body.put_i32(value.map_or(-1, |value| value.len() as i32));
            body.put_slice(value.unwrap_or_default());
        })
        .list(results, |body, &format| body.put_i16(format))
}

pub fn describe_statement(name: &str) -> Frame {
    Frame::new(b'D', b"S").string(name)
}

pub fn describe_portal(name: &str) -> Frame {
    Frame::new(b'D', b"P").string(name)
}

/// A limit of 0 asks for every row.
pub fn execute(portal: &str, limit: i32) -> Frame {
    let mut frame = Frame::new(b'E', &[]).string(portal);
    frame.body.put_i32(limit);
    frame
}

pub fn close_statement(name: &str) -> Frame {
    Frame::new(b'C', b"S").string(name)
}

pub fn close_portal(name: &str) -> Frame {
    Frame::new(b'C', b"P").string(name)
}

pub fn sync() -> Frame {
    Frame::new(b'S', &[])
}

pub fn flush() -> Frame {
    Frame::new(b'H', &[])
}

pub fn copy_data(data: &[u8]) -> Frame {
    Frame::new(b'd', data)
}

pub fn copy_done() -> Frame {
    Frame::new(b'c', &[])
}

/// The tags in order, such as `TDDCZ`.
pub fn tags(frames: &[Frame]) -> String {
    frames.iter().map(|frame| char::from(frame.tag)).collect()
}

/// Each `DataRow` as `a|b|NULL`.
pub fn rows(frames: &[Frame]) -> Vec<String> {
    let text = |value: Option<&[u8]>| String::from_utf8_lossy(value.unwrap_or(b"NULL")).into_owned();
    let rows = frames.iter().filter(|frame| frame.tag == b'D');
    rows.map(|row| row.values().into_iter().map(text).collect::<Vec<_>>().join("|")).collect()
}

/// The SQLSTATE of the first error.
pub fn error_code(frames: &[Frame]) -> Option<String> {
    frames.iter().find(|frame| frame.tag == b'E')?.field(b'C')
}

impl Frame {
    pub fn new(tag: u8, body: &[u8]) -> Self {
        Self { tag, body: body.to_vec() }
    }

    /// Appends a string and its zero byte.
    pub fn string(mut self, text: &str) -> Self {
        self.body.put_slice(text.as_bytes());
        self.body.put_u8(0);
        self
    }

    fn list<T>(mut self, items: &[T], put: impl Fn(&mut Vec<u8>, &T)) -> Self {
        self.body.put_u16(items.len().try_into().unwrap());
        items.iter().for_each(|item| put(&mut self.body, item));
        self
    }

    pub fn encode(&self) -> Vec<u8> {
        [&[self.tag][..], &(self.body.len() as u32 + 4).to_be_bytes(), &self.body].concat()
    }

    /// The strings of a `CommandComplete` or a `ParameterStatus`.
    pub fn strings(&self) -> Vec<String> {
        String::from_utf8_lossy(&self.body).split_terminator('\0').map(str::to_owned).collect()
    }

    /// A field of an error or a notice: `C` is its SQLSTATE, `M` its message and `H` its hint.
    pub fn field(&self, tag: u8) -> Option<String> {
        self.strings().iter().find_map(|field| field.strip_prefix(char::from(tag)).map(str::to_owned))
    }

    /// The values of a `DataRow`.
    pub fn values(&self) -> Vec<Option<&[u8]>> {
        self.items(|rest| {
            let length = usize::try_from(rest.get_i32()).ok()?;
            rest.split_off(..length)
        })
    }

    /// The types of a `ParameterDescription`.
    pub fn parameter_types(&self) -> Vec<u32> {
        self.items(|rest| rest.get_u32())
    }

    pub fn columns(&self) -> Vec<Column> {
        self.items(|rest| {
            let end = rest.iter().position(|&byte| byte == 0).unwrap();
            let name = String::from_utf8_lossy(&rest[..end]).into_owned();
            rest.advance(end + 1);
            let (table, _number, type_oid, _size) = (rest.get_u32(), rest.get_i16(), rest.get_u32(), rest.get_i16());
            Column { name, table, type_oid, type_modifier: rest.get_i32(), format: rest.get_i16() }
        })
    }

    fn items<'a, T>(&'a self, read: impl Fn(&mut &'a [u8]) -> T) -> Vec<T> {
        let mut rest = &self.body[..];
        (0..rest.get_u16()).map(|_| read(&mut rest)).collect()
    }
}

impl fmt::Debug for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}({:.300})", char::from(self.tag), self.body.escape_ascii().to_string())
    }
}
