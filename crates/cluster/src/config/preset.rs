//! Presets: the rules that shard a well-known schema. They are config text, and are read like the user's own.

use serde::Deserialize;

use shardwire_base::placement::TableName;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Preset {
    /// The system database of the MIT-licensed DBOS SDKs.
    Dbos,
}

/// What a preset stands for in one database.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PresetRules {
    pub reference_tables: Vec<TableName>,
    /// `[[sharded_tables]]` and `[[colos]]` entries.
    pub entries: String,
}

impl Preset {
    pub fn rules(self, database: &str, schema: Option<&str>) -> PresetRules {
        let (default_schema, reference_tables, entries) = match self {
            // Every dequeue reads these two, and must not depend on one shard for that.
            Self::Dbos => ("dbos", ["queues", "application_versions"], include_str!("dbos.toml.in")),
        };
        let schema = schema.unwrap_or(default_schema);
        let filled = |line: &str| match line {
            "database = DATABASE" => format!("database = {}\n", toml::Value::from(database)),
            "schema = SCHEMA" => format!("schema = {}\n", toml::Value::from(schema)),
            line => format!("{line}\n"),
        };
        let in_schema = |table: &str| TableName { schema: Some(schema.into()), table: table.into() };
        PresetRules {
            reference_tables: reference_tables.map(in_schema).into(),
            entries: entries.lines().map(filled).collect(),
        }
    }
}
