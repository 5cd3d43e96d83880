//! Row security policies, as far as they tie a column to a setting. Whatever else a policy says is left out, so the
//! rows that it admits are always among those that its [`PolicyCondition`] admits.
//!
//! The expression is read from Postgres's node tree, since printing it as SQL would lock the table.

use serde::Deserialize;

use shardwire_base::placement::KeyType;

/// What lies deeper in an expression is not read.
const DEEPEST: usize = 16;
/// The OIDs of `current_setting`, without and with `missing_ok`.
const CURRENT_SETTING: [&str; 2] = ["2077", "3294"];
const SCALAR_SUBLINK: &str = "4";

/// A policy that has a `USING` expression.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
pub struct Policy {
    pub name: String,
    pub command: PolicyCommand,
    pub is_permissive: bool,
    /// It applies to every role. Which roles any other applies to is for Postgres to say.
    pub is_public: bool,
    pub condition: PolicyCondition,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
pub enum PolicyCommand {
    #[serde(rename = "*")]
    All,
    #[serde(rename = "r")]
    Select,
    #[serde(rename = "w")]
    Update,
    #[serde(rename = "d")]
    Delete,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(from = "String")]
pub enum PolicyCondition {
    Unknown,
    /// The column with this number holds the setting's value, read as its type.
    Equals(i16, PolicySetting),
    And(Vec<Self>),
    Or(Vec<Self>),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PolicySetting {
    pub name: Vec<u8>,
    /// The value that `NULLIF` turns into NULL.
    pub null_if: Option<Vec<u8>>,
}

impl From<String> for PolicyCondition {
    fn from(tree: String) -> Self {
        Node(&tree).condition(0)
    }
}

/// `{KIND :field value ..}`, a list in parentheses, or a word.
#[derive(Clone, Copy)]
struct Node<'a>(&'a str);

impl<'a> Node<'a> {
    fn items(self) -> impl Iterator<Item = Self> {
        let inside = self.0.strip_prefix(['{', '(']).and_then(|rest| rest.strip_suffix(['}', ')']));
        let (mut depth, mut is_escaped) = (0_usize, false);
        let items = inside.unwrap_or_default().split(move |character| {
            match character {
                _ if std::mem::take(&mut is_escaped) => {}
                '\\' => is_escaped = true,
                '{' | '(' => depth += 1,
                '}' | ')' => depth = depth.saturating_sub(1),
                ' ' => return depth == 0,
                _ => {}
            }
            false
        });
        items.map(Node)
    }

    fn kind(self) -> &'a str {
        self.items().next().map_or("", |kind| kind.0)
    }

    fn after(self, field: &str) -> impl Iterator<Item = Self> {
        self.items().skip_while(move |item| item.0 != field).skip(1)
    }

    fn get(self, field: &str) -> Self {
        self.after(field).next().unwrap_or(Node(""))
    }

    fn pair(self) -> Option<(Self, Self)> {
        let mut arguments = self.get(":args").items();
        arguments.next().zip(arguments.next())
    }

    fn condition(self, depth: usize) -> PolicyCondition {
        let parts = || self.get(":args").items().map(|part| part.condition(depth + 1)).collect();
        match (self.kind(), self.get(":boolop").0) {
            ("BOOLEXPR", "and") if depth < DEEPEST => PolicyCondition::And(parts()),
            ("BOOLEXPR", "or") if depth < DEEPEST => PolicyCondition::Or(parts()),
            ("OPEXPR", _) => self.equality().unwrap_or(PolicyCondition::Unknown),
            _ => PolicyCondition::Unknown,
        }
    }

    /// The type that it compares, if it is one of Postgres's own `=` operators for keys.
    fn compared(self) -> Option<KeyType> {
        match self.get(":opno").0.parse().ok()? {
            15 | 94 | 96 | 410 | 416 | 532 | 533 | 1862 | 1868 => Some(KeyType::Integer),
            98 => Some(KeyType::Text),
            2972 => Some(KeyType::Uuid),
            _ => None,
        }
    }

    fn equality(self) -> Option<PolicyCondition> {
        let (of, (left, right)) = (self.compared()?, self.pair()?);
        let tied = |column: Self, by: Self| Some(PolicyCondition::Equals(column.column(of)?, by.setting(of, 0)?));
        tied(left, right).or_else(|| tied(right, left))
    }

    /// What it casts, if it is a cast to this type.
    fn cast_to(self, of: KeyType) -> Option<Self> {
        let is_cast = matches!(self.kind(), "RELABELTYPE" | "COERCEVIAIO");
        (is_cast && KeyType::from_oid(self.get(":resulttype").0.parse().ok()?) == Some(of)).then(|| self.get(":arg"))
    }

    /// The text of a key reads back as that key, but many texts read as the same number.
    fn column(self, of: KeyType) -> Option<i16> {
        let column = self.cast_to(of).filter(|_| self.kind() == "RELABELTYPE" || of == KeyType::Text).unwrap_or(self);
        column.get(":varattno").0.parse().ok().filter(|_| column.kind() == "VAR")
    }

    /// The setting, if the expression is its value as this type, or NULL.
    fn setting(self, of: KeyType, depth: usize) -> Option<PolicySetting> {
        match self.kind() {
            _ if depth == DEEPEST => None,
            "FUNCEXPR" if CURRENT_SETTING.contains(&self.get(":funcid").0) => {
                Some(PolicySetting { name: self.get(":args").items().next()?.text()?, null_if: None })
            }
            "NULLIFEXPR" if self.compared() == Some(KeyType::Text) => {
                let (value, null_if) = self.pair()?;
                Some(PolicySetting { null_if: Some(null_if.text()?), ..value.setting(KeyType::Text, depth + 1)? })
            }
            "SUBLINK" if self.get(":subLinkType").0 == SCALAR_SUBLINK => {
                self.get(":subselect").get(":targetList").items().next()?.get(":expr").setting(of, depth + 1)
            }
            _ => self.cast_to(of)?.setting(of, depth + 1),
        }
    }

    /// A text constant is printed as its length and then its bytes in brackets, of which four are a header.
    fn text(self) -> Option<Vec<u8>> {
        if self.kind() != "CONST" || self.get(":constisnull").0 != "false" {
            return None;
        }
        let bytes = self.after(":constvalue").skip(2 + 4).take_while(|byte| byte.0 != "]");
        bytes.map(|byte| byte.0.parse::<i16>().ok().map(|byte| byte as u8)).collect()
    }
}
