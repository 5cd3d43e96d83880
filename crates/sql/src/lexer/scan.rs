//! Finds where one token ends, by the rules of Postgres's scanner with `standard_conforming_strings` on.

use memchr::{memchr, memchr2, memmem};

use super::Kind;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;

/// Postgres rejects operators of 64 characters, so looking further would only make `+-+-…` quadratic.
const LONGEST_OPERATOR: usize = 128;
/// Postgres's scanner takes quadratic time over `/*/*/*…`, and cannot be cancelled meanwhile.
const DEEPEST_COMMENT: usize = 1000;

pub fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\n' | b'\r' | 0x0b | 0x0c)
}

fn starts_word(byte: u8) -> bool {
    byte.is_ascii_alphabetic() || byte == b'_' || byte >= 0x80
}

fn continues_word(byte: u8) -> bool {
    const TABLE: [bool; 256] = {
        let mut table = [true; 256];
        let mut byte = 0u8;
        while byte < 0x80 {
            table[byte as usize] = byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'$';
            byte += 1;
        }
        table
    };
    TABLE[usize::from(byte)]
}

fn is_operator(byte: u8) -> bool {
    matches!(byte, b'+' | b'-' | b'*' | b'/' | b'<' | b'>' | b'=') || is_exotic_operator(byte)
}

fn is_exotic_operator(byte: u8) -> bool {
    matches!(byte, b'~' | b'!' | b'@' | b'#' | b'^' | b'&' | b'|' | b'`' | b'?' | b'%')
}

fn peek(text: &[u8], at: usize) -> u8 {
    text.get(at).copied().unwrap_or(0)
}

fn skip(text: &[u8], mut at: usize, wanted: impl Fn(u8) -> bool) -> usize {
    while text.get(at).is_some_and(|&byte| wanted(byte)) {
        at += 1;
    }
    at
}

fn unterminated(what: &str) -> Error {
    Error::new(sqlstate::SYNTAX_ERROR, format!("unterminated {what}"))
}

/// The kind and end of what starts at `at`, which is not white space. A comment has no kind.
#[inline]
pub fn next(text: &[u8], at: usize) -> Result<(Option<Kind>, usize)> {
    let (kind, end) = match (peek(text, at), peek(text, at + 1)) {
        (b'e' | b'E', b'\'') => (Kind::String, string_end(text, at + 1, true)?),
        (b'b' | b'B' | b'x' | b'X', b'\'') => (Kind::BitString, bit_string_end(text, at + 1)?),
        (b'u' | b'U', b'&') if peek(text, at + 2) == b'\'' => {
            (Kind::String, with_uescape(text, string_end(text, at + 2, false)?))
        }
        (b'u' | b'U', b'&') if peek(text, at + 2) == b'"' => {
            (Kind::QuotedName, with_uescape(text, quoted_end(text, at + 2, false)?))
        }
        (first, _) if starts_word(first) => (Kind::Word, skip(text, at + 1, continues_word)),
        (b'\'', _) => (Kind::String, string_end(text, at, false)?),
        (b'"', _) => (Kind::QuotedName, quoted_end(text, at, false)?),
        (b'0'..=b'9', _) | (b'.', b'0'..=b'9') => number(text, at),
        (b'$', b'0'..=b'9') => (Kind::Parameter, skip(text, at + 1, |byte| byte.is_ascii_digit())),
        (b'$', _) => dollar_quoted(text, at)?,
        (b'-', b'-') => return Ok((None, line_end(text, at))),
        (b'/', b'*') => return Ok((None, block_comment_end(text, at)?)),
        (b':', b':' | b'=') | (b'.', b'.') => (Kind::Punctuation, at + 2),
        (first, _) if is_operator(first) => (Kind::Operator, operator_end(text, at)),
        _ => (Kind::Punctuation, at + 1),
    };
    Ok((Some(kind), end))
}

fn line_end(text: &[u8], at: usize) -> usize {
    memchr2(b'\n', b'\r', &text[at..]).map_or(text.len(), |found| at + found)
}

fn block_comment_end(text: &[u8], mut at: usize) -> Result<usize> {
    let mut depth = 0usize;
    while let Some(pair) = text.get(at..at + 2) {
        match pair {
            b"/*" if depth == DEEPEST_COMMENT => {
                return Err(Error::new(
                    sqlstate::STATEMENT_TOO_COMPLEX,
                    format!("comments are nested more than {DEEPEST_COMMENT} deep"),
                ));
            }
            b"/*" => (depth, at) = (depth + 1, at + 2),
            b"*/" if depth == 1 => return Ok(at + 2),
            b"*/" => (depth, at) = (depth - 1, at + 2),
            _ => at += 1,
        }
    }
    Err(unterminated("/* comment"))
}

/// The offset after the quote that closes the one at `open`.
pub fn quoted_end(text: &[u8], open: usize, backslashes: bool) -> Result<usize> {
    let quote = peek(text, open);
    let mut at = open + 1;
    loop {
        let rest = text.get(at..).unwrap_or_default();
        let found = if backslashes { memchr2(quote, b'\\', rest) } else { memchr(quote, rest) };
        let what = if quote == b'"' { "quoted identifier" } else { "quoted string" };
        at += found.ok_or_else(|| unterminated(what))?;
        if text[at] == quote && peek(text, at + 1) != quote {
            return Ok(at + 1);
        }
        at += 2;
    }
}

/// The quote that continues a string which closed at `at`: strings join across a line break.
pub fn continuation(text: &[u8], mut at: usize) -> Option<usize> {
    let mut broke_line = false;
    loop {
        match (peek(text, at), peek(text, at + 1)) {
            (b'\'', _) => return broke_line.then_some(at),
            (b'-', b'-') => at = line_end(text, at),
            (byte, _) if is_space(byte) => {
                broke_line |= matches!(byte, b'\n' | b'\r');
                at += 1;
            }
            _ => return None,
        }
    }
}

fn string_end(text: &[u8], open: usize, backslashes: bool) -> Result<usize> {
    let mut end = quoted_end(text, open, backslashes)?;
    while let Some(open) = continuation(text, end) {
        end = quoted_end(text, open, backslashes)?;
    }
    Ok(end)
}

/// The end of a bit string, in which a doubled quote is not an escape.
fn bit_string_end(text: &[u8], mut open: usize) -> Result<usize> {
    loop {
        let end = open + 2 + memchr(b'\'', &text[open + 1..]).ok_or_else(|| unterminated("bit string literal"))?;
        match continuation(text, end) {
            Some(next) => open = next,
            None => return Ok(end),
        }
    }
}

fn skip_blanks(text: &[u8], mut at: usize) -> usize {
    loop {
        at = skip(text, at, is_space);
        match text.get(at..at + 2) {
            Some(b"--") => at = line_end(text, at),
            Some(b"/*") => at = block_comment_end(text, at).unwrap_or(text.len()),
            _ => return at,
        }
    }
}

/// Extends a Unicode literal over its `UESCAPE 'c'` clause, if it has one.
fn with_uescape(text: &[u8], end: usize) -> usize {
    let word = skip_blanks(text, end);
    let word_end = skip(text, word, continues_word);
    if !text[word..word_end].eq_ignore_ascii_case(b"uescape") {
        return end;
    }
    let open = skip_blanks(text, word_end);
    match text.get(open..open + 3) {
        Some([b'\'', _, b'\'']) => open + 3,
        _ => end,
    }
}

fn dollar_quoted(text: &[u8], at: usize) -> Result<(Kind, usize)> {
    let tag_end = skip(text, at + 1, |byte| byte != b'$' && continues_word(byte));
    if peek(text, tag_end) != b'$' {
        return Ok((Kind::Punctuation, at + 1));
    }
    let tag = &text[at..=tag_end];
    let body = memmem::find(&text[tag_end + 1..], tag).ok_or_else(|| unterminated("dollar-quoted string"))?;
    Ok((Kind::String, tag_end + 1 + body + tag.len()))
}

fn digits(text: &[u8], mut at: usize, radix: u32) -> usize {
    let is_digit = |at| char::from(peek(text, at)).is_digit(radix);
    while is_digit(at) || (peek(text, at) == b'_' && is_digit(at + 1)) {
        at += 1;
    }
    at
}

fn number(text: &[u8], at: usize) -> (Kind, usize) {
    let radix = match (peek(text, at), peek(text, at + 1)) {
        (b'0', b'x' | b'X') => Some(16),
        (b'0', b'o' | b'O') => Some(8),
        (b'0', b'b' | b'B') => Some(2),
        _ => None,
    };
    if let Some(radix) = radix {
        return (Kind::Integer, digits(text, at + 2, radix));
    }
    let (mut kind, mut end) = (Kind::Integer, digits(text, at, 10));
    if peek(text, end) == b'.' && peek(text, end + 1) != b'.' {
        (kind, end) = (Kind::Decimal, digits(text, end + 1, 10));
    }
    let exponent = end + 1 + usize::from(matches!(peek(text, end + 1), b'+' | b'-'));
    if matches!(peek(text, end), b'e' | b'E') && peek(text, exponent).is_ascii_digit() {
        (kind, end) = (Kind::Decimal, digits(text, exponent, 10));
    }
    (kind, end)
}

/// An operator stops before a comment, and gives a trailing sign to the next token: `>-1` is `>` and `-1`.
fn operator_end(text: &[u8], at: usize) -> usize {
    let mut end = at + 1;
    while end - at < LONGEST_OPERATOR
        && is_operator(peek(text, end))
        && !matches!(text.get(end..end + 2), Some(b"--" | b"/*"))
    {
        end += 1;
    }
    if !text[at..end].iter().copied().any(is_exotic_operator) {
        while end - at > 1 && matches!(text[end - 1], b'+' | b'-') {
            end -= 1;
        }
    }
    end
}
