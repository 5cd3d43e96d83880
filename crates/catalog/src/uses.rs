//! The functions and relations that a stored expression or query names, read from Postgres's node tree.

use serde::Deserialize;

use crate::Oid;

/// How a node tree begins a call of `set_config`.
const SET_CONFIG_CALL: &str = ":funcid 2078 ";
const CURRENT_SETTING_CALLS: [&str; 2] = [":funcid 2077 ", ":funcid 3294 "];

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(from = "Option<String>")]
pub struct Uses {
    pub functions: Vec<Oid>,
    pub relations: Vec<Oid>,
    /// Whether any of `relations` may be written.
    pub writes: bool,
    /// Whether it holds `CURRENT_TIMESTAMP`, `CURRENT_DATE` or a similar keyword that reads the clock.
    pub reads_clock: bool,
    /// The names that it gives to `set_config`. A computed name is missed.
    pub settings: Vec<String>,
    /// The same for `current_setting`.
    pub settings_read: Vec<String>,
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
                // The higher codes are CURRENT_USER and similar keywords, which do not read the clock.
                ":op" => uses.reads_clock |= word.parse::<u8>().is_ok_and(|code| code <= 8),
                _ => {}
            }
            if word != ":op" || previous.ends_with("{SQLVALUEFUNCTION") {
                previous = word;
            } else {
                previous = "";
            }
        }
        let names = |call| tree.iter().flat_map(move |tree| tree.split(call).skip(1)).filter_map(first_name);
        uses.settings = names(SET_CONFIG_CALL).collect();
        uses.settings_read = CURRENT_SETTING_CALLS.into_iter().flat_map(names).collect();
        for oids in [&mut uses.functions, &mut uses.relations] {
            oids.sort_unstable();
            oids.dedup();
        }
        uses
    }
}

/// The first constant in a node tree, if it could be a setting's name. Postgres prints its bytes as numbers, of which
/// the first four are the length header.
fn first_name(tree: &str) -> Option<String> {
    let bytes = tree.split_once(":constvalue ")?.1.split_once('[')?.1.split_once(']')?.0.split_whitespace().skip(4);
    let bytes = bytes.map(|byte| byte.parse::<u8>().ok().filter(u8::is_ascii_graphic)).collect::<Option<Vec<_>>>()?;
    String::from_utf8(bytes).ok().map(|name| name.to_ascii_lowercase())
}
