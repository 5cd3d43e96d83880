//! Client encodings other than UTF-8. Their tables are read from Postgres, so every character converts as it does there.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::{BufMut, BytesMut};
use parking_lot::Mutex;

use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_cluster::shard::Shard;

/// The setting that names a client's encoding. Shard connections always have UTF-8.
pub const SETTING: &str = "client_encoding";

/// How the first byte of a character that is not ASCII tells its length.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Widths {
    One,
    Two,
    /// Two, but one for half-width katakana.
    ShiftJis,
    /// Two, but three for the characters of JIS X 0212.
    EucJp,
}

pub struct Encoding {
    name: String,
    widths: Widths,
    /// `None` for a character that Unicode lacks.
    to_unicode: HashMap<Vec<u8>, Option<char>>,
    from_unicode: HashMap<char, Vec<u8>>,
}

/// The encodings that the router's clients have used.
#[derive(Default)]
pub struct Encodings {
    known: Mutex<Vec<Arc<Encoding>>>,
    loading: tokio::sync::Mutex<()>,
}

/// Whether a client's bytes mean what they do on a shard connection. `name` is as Postgres shows it.
pub fn needs_no_conversion(name: &str) -> bool {
    matches!(name, "UTF8" | "UNICODE" | "SQL_ASCII")
}

impl Widths {
    fn of(name: &str) -> Result<Self> {
        match name {
            "SJIS" => Ok(Self::ShiftJis),
            "EUC_JP" => Ok(Self::EucJp),
            "BIG5" | "EUC_CN" | "EUC_KR" | "GBK" | "UHC" => Ok(Self::Two),
            _ if ["LATIN", "ISO_8859_", "WIN", "KOI8"].iter().any(|family| name.starts_with(family)) => Ok(Self::One),
            _ => Err(Error::refused(format!("client_encoding \"{name}\" is not supported"), "Use UTF8.")),
        }
    }

    fn after(self, first: u8) -> usize {
        match (self, first) {
            (Self::One, _) | (Self::ShiftJis, 0xa1..=0xdf) => 1,
            (Self::EucJp, 0x8f) => 3,
            _ => 2,
        }
    }

    /// Every run of bytes that may be a character.
    fn candidates(self) -> Vec<Vec<u8>> {
        let starting = |first: u8| match self.after(first) {
            1 => vec![vec![first]],
            2 => (0x40..=0xfe).map(|second| vec![first, second]).collect(),
            _ => (0xa1..=0xfe).flat_map(|second| (0xa1..=0xfe).map(move |third| vec![first, second, third])).collect(),
        };
        (0x80..=0xff).flat_map(starting).collect()
    }
}

impl Encodings {
    /// `None` if the encoding needs no conversion, or has not been loaded.
    pub fn get(&self, name: &str) -> Option<Arc<Encoding>> {
        self.known.lock().iter().find(|known| known.name == name).cloned()
    }

    /// Makes sure that a client can be given this encoding, whose name is as Postgres shows it.
    pub async fn load(&self, name: &str, shard: &Shard) -> Result<()> {
        if needs_no_conversion(name) || self.get(name).is_some() {
            return Ok(());
        }
        let (widths, _alone) = (Widths::of(name)?, self.loading.lock().await);
        if self.get(name).is_none() {
            let encoding = Encoding::read(name, widths, shard).await?;
            self.known.lock().push(Arc::new(encoding));
        }
        Ok(())
    }
}

/// The valid ones among `characters`, each with its equivalent. That is empty if there is none.
async fn convert(characters: Vec<Vec<u8>>, from: &str, to: &str, shard: &Shard) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
    let sql = "SELECT given, found FROM unnest($1::bytea[]) given, shardwire.converted(given, $2, $3) found
               WHERE found IS NOT NULL";
    shard.migrate().await?;
    let rows = shard.control().await?.query(sql, &[&characters, &from, &to]).await;
    let rows = rows.map_err(|error| shard.tag_error(error))?;
    rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?))).collect()
}

fn character(utf8: &[u8]) -> Option<char> {
    str::from_utf8(utf8).ok()?.parse().ok()
}

fn in_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:#04x}")).collect::<Vec<_>>().join(" ")
}

fn untranslatable(bytes: &[u8], from: &str, to: &str) -> Error {
    let bytes = in_hex(bytes);
    let message =
        format!("character with byte sequence {bytes} in encoding \"{from}\" has no equivalent in encoding \"{to}\"");
    Error::new(sqlstate::UNTRANSLATABLE_CHARACTER, message)
}

impl Encoding {
    async fn read(name: &str, widths: Widths, shard: &Shard) -> Result<Self> {
        let decoded = convert(widths.candidates(), name, "UTF8", shard).await?;
        let to_unicode: HashMap<_, _> = decoded.into_iter().map(|(own, utf8)| (own, character(&utf8))).collect();
        // Only a multibyte encoding maps some characters one way.
        let unicode: Vec<char> = match widths {
            Widths::One => to_unicode.values().flatten().copied().collect(),
            _ => ('\u{80}'..='\u{ffff}').collect(),
        };
        let encoded = convert(unicode.iter().map(|it| it.to_string().into()).collect(), "UTF8", name, shard).await?;
        let encoded = encoded.into_iter().filter(|(_, own)| !own.is_empty());
        let from_unicode = encoded.filter_map(|(utf8, own)| Some((character(&utf8)?, own))).collect();
        Ok(Self { name: name.to_owned(), widths, to_unicode, from_unicode })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Appends a client's text as UTF-8.
    pub fn decode(&self, text: &[u8], out: &mut BytesMut) -> Result<()> {
        match self.decode_part(text, out)? {
            [] => Ok(()),
            cut => Err(self.invalid(cut)),
        }
    }

    /// The same for a piece of a text. Returns the start of its last character, if that is incomplete.
    pub fn decode_part<'a>(&self, mut text: &'a [u8], out: &mut BytesMut) -> Result<&'a [u8]> {
        loop {
            text = copy_ascii(text, out);
            let split = text.first().and_then(|&first| text.split_at_checked(self.widths.after(first)));
            let Some((own, rest)) = split else { return Ok(text) };
            let found = self.to_unicode.get(own).ok_or_else(|| self.invalid(own))?;
            let found = found.ok_or_else(|| untranslatable(own, &self.name, "UTF8"))?;
            out.put_slice(found.encode_utf8(&mut [0; 4]).as_bytes());
            text = rest;
        }
    }

    /// Appends UTF-8 text in the client's encoding.
    pub fn encode(&self, text: &[u8], out: &mut BytesMut) -> Result<()> {
        for found in shardwire_base::wire::utf8(copy_ascii(text, out))?.chars() {
            match self.from_unicode.get(&found) {
                Some(own) => out.put_slice(own),
                None if found.is_ascii() => out.put_u8(found as u8),
                None => return Err(untranslatable(found.to_string().as_bytes(), "UTF8", &self.name)),
            }
        }
        Ok(())
    }

    fn invalid(&self, bytes: &[u8]) -> Error {
        let message = format!("invalid byte sequence for encoding \"{}\": {}", self.name, in_hex(bytes));
        Error::new(sqlstate::CHARACTER_NOT_IN_REPERTOIRE, message)
    }
}

/// Copies the ASCII at the start of a text, and returns the rest.
fn copy_ascii<'a>(text: &'a [u8], out: &mut BytesMut) -> &'a [u8] {
    let (ascii, rest) = text.split_at(text.iter().position(|byte| !byte.is_ascii()).unwrap_or(text.len()));
    out.put_slice(ascii);
    rest
}
