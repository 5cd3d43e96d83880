//! The functions and relations that a stored expression or query names, read from Postgres's node tree.

use serde::Deserialize;

use crate::catalog::Oid;

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(from = "Option<String>")]
pub struct Uses {
    pub functions: Vec<Oid>,
    pub relations: Vec<Oid>,
    /// Whether any of `relations` may be written.
    pub writes: bool,
    /// Whether it holds `CURRENT_TIMESTAMP` or one of its kin.
    pub reads_clock: bool,
}

impl From<Option<String>> for Uses {
    fn from(tree: Option<String>) -> Self {
        let mut uses = Self::default();
        let mut previous = "";
        for word in tree.iter().flat_map(|tree| tree.split(' ')) {
            match previous {
                ":funcid" | ":opfuncid" | ":aggfnoid" | ":winfnoid" => uses.functions.extend(word.parse::<Oid>()),
                ":relid" => uses.relations.extend(word.parse::<Oid>()),
                ":commandType" => uses.writes |= matches!(word, "2" | "3" | "4" | "5"),
                // The higher codes are CURRENT_USER and its kin.
                ":op" => uses.reads_clock |= word.parse::<u8>().is_ok_and(|code| code <= 8),
                _ => {}
            }
            if word != ":op" || previous.ends_with("{SQLVALUEFUNCTION") {
                previous = word;
            } else {
                previous = "";
            }
        }
        for oids in [&mut uses.functions, &mut uses.relations] {
            oids.sort_unstable();
            oids.dedup();
        }
        uses
    }
}
