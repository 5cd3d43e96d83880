//! The rules that say which tables are sharded, and by which column. Rules that disagree about a table are an error.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{ColoId, KeyType};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Distribution {
    /// `column` is the key's position among the names given to [`Rules::classify`].
    Sharded { colo: ColoId, column: usize },
    /// A whole copy on every shard.
    Reference,
    /// Rows on the home shard only.
    Unsharded,
}

/// A table's name. Without a schema, it matches the tables of that name in every schema.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableName {
    pub schema: Option<String>,
    pub table: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    pub colo: ColoId,
    pub schema: Option<String>,
    /// `None` matches every table that has the column.
    pub table: Option<String>,
    pub column: String,
    pub data_type: Option<KeyType>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rules {
    pub sharded: Vec<Rule>,
    pub reference: Vec<TableName>,
}

/// Why the rules give a table no distribution.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RuleConflict {
    #[error("table {table} matches two sharding rules, by its columns \"{first}\" and \"{second}\"")]
    TwoRules { table: TableName, first: String, second: String },
    #[error("table {table} is configured both as sharded and as a reference table")]
    ShardedAndReference { table: TableName },
    #[error("table {table} has no column \"{column}\", which is its configured shard key")]
    MissingColumn { table: TableName, column: String },
}

impl RuleConflict {
    pub fn missing_column(&self) -> Option<&str> {
        if let Self::MissingColumn { column, .. } = self { Some(column) } else { None }
    }

    pub fn hint(&self) -> &'static str {
        match self {
            Self::TwoRules { .. } => {
                "Add a [[sharded_tables]] rule with the table's `name` to choose its key, or rename one column."
            }
            Self::ShardedAndReference { .. } => "Remove it from [[sharded_tables]] or from `reference_tables`.",
            Self::MissingColumn { .. } => "Give the table that column, or correct its [[sharded_tables]] rule.",
        }
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.schema {
            Some(schema) => write!(f, "\"{schema}.{}\"", self.table),
            None => write!(f, "\"{}\"", self.table),
        }
    }
}

/// How specifically a rule names a table; the most specific rule wins. `None` if the rule does not match the table.
fn closeness(rule_schema: Option<&str>, rule_table: Option<&str>, schema: &str, table: &str) -> Option<u8> {
    let matches = rule_schema.is_none_or(|name| name == schema) && rule_table.is_none_or(|name| name == table);
    matches.then_some(2 * u8::from(rule_table.is_some()) + u8::from(rule_schema.is_some()))
}

impl Rules {
    pub fn classify(
        &self,
        schema: &str,
        table: &str,
        columns: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Distribution, RuleConflict> {
        let columns: Vec<_> = columns.into_iter().collect();
        let position = |rule: &Rule| columns.iter().position(|column| column.as_ref() == rule.column);
        let name = || TableName { schema: Some(schema.into()), table: table.into() };

        let matching: Vec<_> = self
            .rules_for(schema, table)
            .filter(|(_, rule)| rule.table.is_some() || position(rule).is_some())
            .collect();
        let as_sharded = matching.iter().map(|(closeness, _)| *closeness).max();
        let as_reference = (self.reference.iter())
            .filter_map(|name| closeness(name.schema.as_deref(), Some(&name.table), schema, table))
            .max();
        if as_reference > as_sharded {
            return Ok(Distribution::Reference);
        }
        let mut closest = matching.iter().filter(|(closeness, _)| Some(*closeness) == as_sharded).map(|(_, rule)| rule);
        let Some(rule) = closest.next() else { return Ok(Distribution::Unsharded) };
        if as_reference == as_sharded {
            return Err(RuleConflict::ShardedAndReference { table: name() });
        }
        if let Some(other) = closest.find(|other| (other.colo, &other.column) != (rule.colo, &rule.column)) {
            return Err(RuleConflict::TwoRules {
                table: name(),
                first: rule.column.clone(),
                second: other.column.clone(),
            });
        }
        match position(rule) {
            Some(column) => Ok(Distribution::Sharded { colo: rule.colo, column }),
            None => Err(RuleConflict::MissingColumn { table: name(), column: rule.column.clone() }),
        }
    }

    /// The `data_type` that the config promises for this key column.
    pub fn declared_type(&self, schema: &str, table: &str, column: &str) -> Option<KeyType> {
        let rules = self.rules_for(schema, table).filter(|(_, rule)| rule.column == column);
        rules.max_by_key(|(closeness, _)| *closeness)?.1.data_type
    }

    fn rules_for(&self, schema: &str, table: &str) -> impl Iterator<Item = (u8, &Rule)> {
        self.sharded.iter().filter_map(move |rule| {
            Some((closeness(rule.schema.as_deref(), rule.table.as_deref(), schema, table)?, rule))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules() -> Rules {
        let rule = |colo, table: Option<&str>, column: &str| Rule {
            colo: ColoId(colo),
            schema: None,
            table: table.map(Into::into),
            column: column.into(),
            data_type: None,
        };
        Rules {
            sharded: vec![rule(0, None, "shard_key"), rule(1, Some("orgs"), "id"), rule(1, None, "org_id")],
            reference: vec![TableName { schema: Some("public".into()), table: "plans".into() }],
        }
    }

    #[test]
    fn a_name_wins_over_a_column_rule() {
        let by_id = Distribution::Sharded { colo: ColoId(1), column: 1 };
        assert_eq!(rules().classify("public", "orgs", ["shard_key", "id"]), Ok(by_id));
        assert_eq!(rules().classify("public", "plans", ["shard_key"]), Ok(Distribution::Reference));
    }

    #[test]
    fn a_table_that_no_rule_matches_is_unsharded() {
        assert_eq!(rules().classify("other", "plans", ["id"]), Ok(Distribution::Unsharded));
    }

    #[test]
    fn rules_that_disagree_are_an_error() {
        assert!(matches!(rules().classify("public", "t", ["org_id", "shard_key"]), Err(RuleConflict::TwoRules { .. })));
        assert!(matches!(rules().classify("public", "orgs", ["org_id"]), Err(RuleConflict::MissingColumn { .. })));
    }
}
