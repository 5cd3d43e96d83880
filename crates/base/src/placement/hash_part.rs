//! A colo's `hash_part`: a regular expression that picks the part of a key to hash, so that related keys share a shard.
//!
//! Stored rows depend on what it matches. So it works on bytes, without Unicode's tables, which change between releases.

use std::borrow::Cow;

use regex::bytes::{Regex, RegexBuilder};
use serde::{Deserialize, Serialize};

use super::{HashFunction, Key};

/// A flag group that mentions `u`, which would turn Unicode on.
const UNICODE_FLAG: &str = r"\(\?[a-zA-Z]*u";

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct HashPart(Regex);

impl HashPart {
    pub fn pattern(&self) -> &str {
        self.0.as_str()
    }

    /// The first group of the first match, or that match if the group took no part in it.
    fn find<'a>(&self, text: &'a [u8]) -> Option<&'a [u8]> {
        let found = match self.0.captures_len() {
            1 => self.0.find(text),
            _ => self.0.captures(text).and_then(|groups| groups.get(1).or(groups.get(0))),
        };
        found.map(|found| found.as_bytes())
    }

    /// The hash of the key's part, as text. An integer or uuid is matched as Postgres prints it.
    pub(super) fn hash(&self, function: HashFunction, key: &Key) -> u64 {
        let text = match key {
            Key::Text(text) => Cow::Borrowed(&**text),
            other => Cow::Owned(other.to_string().into_bytes()),
        };
        match self.find(&text) {
            Some(part) => function.hash(&Key::Text(part.into())),
            None => function.hash(key),
        }
    }
}

impl TryFrom<String> for HashPart {
    type Error = String;

    fn try_from(pattern: String) -> Result<Self, String> {
        // The last line of the library's message is the reason; those before it repeat the pattern.
        let reason = |error: regex::Error| error.to_string().lines().last().unwrap_or_default().replace("error: ", "");
        let compile = |pattern: &str| RegexBuilder::new(pattern).unicode(false).build().map_err(reason);
        if compile(UNICODE_FLAG)?.is_match(pattern.as_bytes()) {
            return Err("the flag u is not allowed".into());
        }
        compile(&pattern).map(Self)
    }
}

impl From<HashPart> for String {
    fn from(part: HashPart) -> Self {
        part.pattern().into()
    }
}

impl PartialEq for HashPart {
    fn eq(&self, other: &Self) -> bool {
        self.pattern() == other.pattern()
    }
}

impl Eq for HashPart {}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(text: &str) -> Key<'_> {
        Key::Text(text.as_bytes().into())
    }

    #[test]
    fn the_group_is_hashed_or_else_the_match_or_else_the_key() {
        let cases = [
            ("^([^:]+):|^[0-9]{3}", text("ácme:1:2"), text("ácme")),
            ("^([^:]+):|^[0-9]{3}", text("12345"), text("123")),
            ("^([^:]+):|^[0-9]{3}", text("other"), text("other")),
            ("[0-9]+", text("order-42-1"), text("42")),
            ("^[0-9]{3}", Key::Integer(12345), text("123")),
            ("^[0-9]{3}", Key::Integer(12), Key::Integer(12)),
            ("^.{8}", Key::Uuid([0xab; 16]), text("abababab")),
        ];
        for (pattern, key, hashed) in cases {
            let (part, function) = (HashPart::try_from(pattern.to_owned()).unwrap(), HashFunction::SipHash);
            assert_eq!(part.hash(function, &key), function.hash(&hashed), "{pattern} on {key}");
        }
    }

    #[test]
    fn a_pattern_cannot_depend_on_unicode_tables() {
        for pattern in [r"(?u)\w+", r"(?iu:a)", r"\p{L}+", "("] {
            assert!(HashPart::try_from(pattern.to_owned()).is_err(), "{pattern}");
        }
    }
}
