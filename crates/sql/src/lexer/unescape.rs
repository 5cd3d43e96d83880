//! The value of a string or quoted name. `None` stands for a spelling that Postgres rejects.

use std::borrow::Cow;

use super::scan;

/// `token` is the whole text of a `String` or `QuotedName` token.
pub fn value(token: &[u8]) -> Option<Cow<'_, [u8]>> {
    match token {
        [b'$', rest @ ..] => {
            let tag = memchr::memchr(b'$', rest)? + 2;
            token.get(tag..token.len().checked_sub(tag)?).map(Cow::Borrowed)
        }
        [quote @ (b'\'' | b'"'), inner @ .., _] if !inner.contains(quote) => Some(Cow::Borrowed(inner)),
        [b'\'' | b'"', ..] => joined(token, 0, Escapes::None).map(|(value, _)| value.into()),
        [b'e' | b'E', ..] => joined(token, 1, Escapes::Backslash).map(|(value, _)| value.into()),
        [b'u' | b'U', ..] => {
            let (raw, end) = joined(token, 2, Escapes::None)?;
            let escape = if end < token.len() { token[token.len() - 2] } else { b'\\' };
            unicode_escapes(&raw, escape).map(Cow::Owned)
        }
        _ => None,
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Escapes {
    None,
    Backslash,
}

/// The quoted pieces from `open` on, decoded and joined, and the offset after the last.
fn joined(token: &[u8], mut open: usize, escapes: Escapes) -> Option<(Vec<u8>, usize)> {
    let quote = *token.get(open)?;
    let mut value = Vec::new();
    loop {
        let end = scan::quoted_end(token, open, escapes == Escapes::Backslash).ok()?;
        let mut rest = &token[open + 1..end - 1];
        while let Some((&byte, after)) = rest.split_first() {
            rest = after;
            if byte == b'\\' && escapes == Escapes::Backslash {
                backslash_escape(&mut rest, &mut value)?;
                continue;
            }
            if byte == quote {
                rest = rest.get(1..)?;
            }
            value.push(byte);
        }
        match scan::continuation(token, end) {
            Some(next) => open = next,
            None => return Some((value, end)),
        }
    }
}

/// Takes between `least` and `most` digits from the front of `rest`.
fn take_digits(rest: &mut &[u8], radix: u32, least: usize, most: usize) -> Option<u32> {
    let digits = rest.iter().take(most).map_while(|&byte| char::from(byte).to_digit(radix));
    let (count, value) = digits.fold((0, 0u32), |(count, value), digit| (count + 1, value * radix + digit));
    (count >= least).then(|| {
        *rest = &rest[count..];
        value
    })
}

fn backslash_escape(rest: &mut &[u8], value: &mut Vec<u8>) -> Option<()> {
    if matches!(rest.first()?, b'u' | b'U') {
        let point = code_point(rest, b'\\', |rest| {
            let width = match rest.split_off_first()? {
                b'u' => 4,
                b'U' => 8,
                _ => return None,
            };
            take_digits(rest, 16, width, width)
        })?;
        value.extend(point.encode_utf8(&mut [0; 4]).bytes());
    } else if let Some(octal) = take_digits(rest, 8, 1, 3) {
        value.push(octal as u8);
    } else {
        value.push(match rest.split_off_first()? {
            b'x' => take_digits(rest, 16, 1, 2).map_or(b'x', |hex| hex as u8),
            b'b' => 0x08,
            b'f' => 0x0c,
            b'n' => b'\n',
            b'r' => b'\r',
            b't' => b'\t',
            // Postgres 15 reads `\v` as "v" and 18 as a vertical tab, so no value is right for both.
            b'v' => return None,
            &other => other,
        });
    }
    Some(())
}

/// One character from one escape, or from the two that spell a surrogate pair.
fn code_point(rest: &mut &[u8], escape: u8, unit: impl Fn(&mut &[u8]) -> Option<u32>) -> Option<char> {
    let first = unit(rest)?;
    if !(0xd800..0xdc00).contains(&first) {
        return char::from_u32(first);
    }
    *rest = rest.strip_prefix(&[escape])?;
    char::decode_utf16([first as u16, u16::try_from(unit(rest)?).ok()?]).next()?.ok()
}

fn unicode_escapes(mut rest: &[u8], escape: u8) -> Option<Vec<u8>> {
    let mut value = Vec::with_capacity(rest.len());
    while let Some(&byte) = rest.split_off_first() {
        if byte != escape {
            value.push(byte);
        } else if let Some(after) = rest.strip_prefix(&[escape]) {
            rest = after;
            value.push(escape);
        } else {
            let point = code_point(&mut rest, escape, |rest| match rest.strip_prefix(b"+") {
                Some(after) => {
                    *rest = after;
                    take_digits(rest, 16, 6, 6)
                }
                None => take_digits(rest, 16, 4, 4),
            })?;
            value.extend(point.encode_utf8(&mut [0; 4]).bytes());
        }
    }
    Some(value)
}
