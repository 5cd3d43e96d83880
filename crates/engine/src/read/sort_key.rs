//! Turns a row's binary sort values into bytes that compare exactly as Postgres orders the values.

use bytes::{BufMut, Bytes, BytesMut};
use smallvec::SmallVec;

use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_base::wire::{HEADER_BYTES, Reader, put_frame};
use shardwire_planner::read::{Order, SortKey};

/// Rows are cut from one buffer of about this size, and not allocated one by one.
const CHUNK_BYTES: usize = 16 << 10;

/// Writes the row's sort key to `key`, and returns the row with its first `width` columns only.
pub fn split(frame: &[u8], width: usize, keys: &[SortKey], key: &mut Vec<u8>, out: &mut BytesMut) -> Result<Bytes> {
    let mut reader = Reader(frame);
    reader.bytes(HEADER_BYTES)?;
    let columns = usize::from(reader.u16()?);
    let values = reader.0;
    for _ in 0..width {
        reader.value()?;
    }
    let visible = &values[..values.len() - reader.0.len()];
    let hidden: SmallVec<[Option<&[u8]>; 8]> = (width..columns).map(|_| reader.value()).collect::<Result<_>>()?;
    key.clear();
    for sort in keys {
        let encoded =
            hidden.get(sort.column).filter(|_| hidden.len() == keys.len()).and_then(|&value| encode(sort, value, key));
        encoded.ok_or_else(|| {
            Error::new(sqlstate::T_R_SERIALIZATION_FAILURE, "a table changed while the statement was planned")
                .with_hint("Try again.")
        })?;
    }
    if out.capacity() < frame.len() {
        out.reserve(frame.len().max(CHUNK_BYTES));
    }
    put_frame(out, b'D', |out| {
        out.put_u16(width as u16);
        out.put_slice(visible);
    });
    Ok(out.split().freeze())
}

/// No value's bytes are a prefix of another's, so keys can follow one another and be inverted.
fn encode(sort: &SortKey, value: Option<&[u8]>, key: &mut Vec<u8>) -> Option<()> {
    key.push(u8::from(value.is_none() != sort.nulls_first));
    let (Some(value), start) = (value, key.len()) else { return Some(()) };
    match sort.order {
        Order::Signed => signed(value, key)?,
        Order::Bytes => {
            for piece in value.split_inclusive(|&byte| byte == 0) {
                key.extend_from_slice(piece);
                key.extend(piece.ends_with(&[0]).then_some(u8::MAX));
            }
            key.extend([0, 0]);
        }
        Order::Float => float(value, key)?,
        Order::Numeric => numeric(value, key)?,
        Order::Interval => interval(value, key)?,
    }
    if sort.descending {
        invert(&mut key[start..]);
    }
    Some(())
}

fn invert(bytes: &mut [u8]) {
    bytes.iter_mut().for_each(|byte| *byte = !*byte);
}

fn signed(big_endian: &[u8], key: &mut Vec<u8>) -> Option<()> {
    let (first, rest) = big_endian.split_first()?;
    key.push(first ^ 0x80);
    key.extend_from_slice(rest);
    Some(())
}

/// Encodes a float in Postgres's order: all NaNs are equal and above infinity, and the two zeros are equal.
fn float(value: &[u8], key: &mut Vec<u8>) -> Option<()> {
    let number = match value.try_into() {
        Ok(single) => f64::from(f32::from_be_bytes(single)),
        Err(_) => f64::from_be_bytes(value.try_into().ok()?),
    };
    let magnitude = if number.is_nan() { i64::MAX } else { number.abs().to_bits() as i64 };
    signed(&(if number < 0.0 { -magnitude } else { magnitude }).to_be_bytes(), key)
}

/// Encodes a binary `numeric`, whose digits are in base 10,000 with no zero at either end.
fn numeric(value: &[u8], key: &mut Vec<u8>) -> Option<()> {
    let (header, digits) = value.split_first_chunk::<8>()?;
    let (rank, is_negative) = match u16::from_be_bytes([header[4], header[5]]) {
        0xF000 => (0, None),
        0x0000 | 0x4000 if digits.is_empty() => (2, None),
        0x4000 => (1, Some(true)),
        0x0000 => (3, Some(false)),
        0xD000 => (4, None),
        _ => (5, None),
    };
    key.push(rank);
    let (Some(is_negative), start) = (is_negative, key.len()) else { return Some(()) };
    signed(&header[2..4], key)?;
    for digit in digits.chunks_exact(2) {
        key.extend([digit[0].checked_add(1)?, digit[1]]);
    }
    key.push(0);
    if is_negative {
        invert(&mut key[start..]);
    }
    Some(())
}

/// A month counts as 30 days, and a day as 24 hours.
fn interval(value: &[u8], key: &mut Vec<u8>) -> Option<()> {
    const MICROSECONDS_PER_DAY: i128 = 86_400_000_000;
    let (time, rest) = value.split_first_chunk()?;
    let (days, months) = rest.split_first_chunk()?;
    let days = i128::from(i32::from_be_bytes(*days)) + 30 * i128::from(i32::from_be_bytes(months.try_into().ok()?));
    signed(&(days * MICROSECONDS_PER_DAY + i128::from(i64::from_be_bytes(*time))).to_be_bytes(), key)
}
