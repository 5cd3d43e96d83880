//! The `[[databases]]` entries, each with the `[[sharded_tables]]` and `[[colos]]` entries that name it.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use toml::Spanned;

use super::preset::{Preset, PresetRules};
use super::secret::Sources;
use super::{ConfigDocument, Located, Login, Problem, Secret, ShardUrl, file};
use crate::database::roles::DEFAULT_AUTH_QUERY;
use shardwire_base::placement::{
    ColoId, HashFunction, HashPart, KeyType, Layout, Rule, Rules, ShardId, ShardSet, TableName,
};

const MAX_SHARDS: usize = 1024;

/// What becomes of a statement that needs more than one shard, or more than one colo.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Guard {
    #[default]
    Allow,
    Warn,
    Refuse,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DatabaseConfig {
    pub name: String,
    /// Never empty. After a reshard the topology, not this list, says where the shards are.
    pub shards: Vec<ShardUrl>,
    pub pool_size: usize,
    /// How many connections that do no work may be left out of `pool_size`.
    pub pool_overflow: usize,
    pub multi_shard: Guard,
    pub multi_colo: Guard,
    pub replica_reads: bool,
    /// The rules as configured; their colo ids are positions in `colos`. Routing must use the topology's stored rules
    /// instead.
    pub rules: Rules,
    pub colos: Vec<ColoConfig>,
    /// The part of `rules` and `colos` that came from `preset`.
    pub preset: Option<PresetRules>,
    /// The shard roles of the users who may use this database.
    pub logins: Vec<Login>,
    /// Reads a role's stored password. It is set if Postgres's own roles may log in.
    pub auth_query: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ColoConfig {
    pub name: String,
    pub hash: HashFunction,
    pub hash_part: Option<HashPart>,
    pub partitions: Option<u32>,
    pub shards: Option<Vec<ShardId>>,
}

impl ColoConfig {
    /// The layout that this colo gets when it is new.
    pub fn initial_layout(&self, shard_count: usize) -> Option<Layout> {
        let shards = self.shards.clone().unwrap_or_else(|| ShardSet::all(shard_count).iter().collect());
        let partitions = self.partitions.or(match self.hash {
            HashFunction::SipHash => Some(Layout::DEFAULT_PARTITIONS),
            HashFunction::Postgres => Layout::DEFAULT_PARTITIONS.checked_next_multiple_of(shards.len() as u32),
        })?;
        Some(Layout::initial(&self.name, self.hash, partitions, &shards)?.with_hash_part(self.hash_part.clone()))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[databases]] entry")]
pub(super) struct DatabaseEntry {
    name: Spanned<String>,
    shards: Spanned<Vec<Spanned<Secret>>>,
    #[serde(default = "default_pool_size", deserialize_with = "super::server::count::<_, 100_000>")]
    pool_size: usize,
    #[serde(default = "default_pool_overflow")]
    pool_overflow: u16,
    #[serde(default)]
    reference_tables: Vec<Spanned<String>>,
    preset: Option<Spanned<Preset>>,
    preset_schema: Option<Spanned<String>>,
    shard_password_env: Option<Spanned<String>>,
    shard_password_file: Option<Spanned<PathBuf>>,
    shard_password_command: Option<Spanned<Vec<Secret>>>,
    #[serde(default)]
    postgres_roles: bool,
    auth_query: Option<Spanned<String>>,
    #[serde(default)]
    multi_shard: Guard,
    #[serde(default)]
    multi_colo: Guard,
    #[serde(default)]
    replica_reads: bool,
}

fn default_pool_size() -> usize {
    20
}

fn default_pool_overflow() -> u16 {
    100
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[sharded_tables]] entry")]
pub(super) struct RuleEntry {
    database: Spanned<String>,
    colo: Option<Spanned<String>>,
    schema: Option<Spanned<String>>,
    name: Option<Spanned<String>>,
    column: Spanned<String>,
    data_type: Option<Spanned<String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[colos]] entry")]
pub(super) struct ColoEntry {
    database: Spanned<String>,
    name: Spanned<String>,
    shards: Option<Spanned<Vec<u16>>>,
    partitions: Option<Spanned<i64>>,
    #[serde(default)]
    hash: HashFunction,
    hash_part: Option<Spanned<String>>,
}

pub(super) fn validate(
    entries: &[DatabaseEntry],
    rules: &[RuleEntry],
    colos: &[ColoEntry],
    folder: &Path,
) -> Result<Vec<DatabaseConfig>, Problem> {
    if entries.is_empty() {
        return Err(Problem::of_whole_file("there is no database; add a [[databases]] entry with `name` and `shards`"));
    }
    let mut databases = Vec::new();
    for entry in entries {
        databases.push(entry.validate(&databases, folder)?);
    }
    for rule in rules {
        let position = position(&rule.database, &databases)?;
        rule.add_to(&mut databases[position])?;
    }
    let mut laid_out = std::collections::HashSet::new();
    for colo in colos {
        let position = position(&colo.database, &databases)?;
        if !laid_out.insert((position, colo.name.get_ref())) {
            return Err(colo.name.problem("this colo has two [[colos]] entries; remove one"));
        }
        colo.apply_to(&mut databases[position])?;
    }
    Ok(databases)
}

pub(super) fn position(name: &Spanned<String>, databases: &[DatabaseConfig]) -> Result<usize, Problem> {
    databases.iter().position(|database| database.name == *name.get_ref()).ok_or_else(|| {
        let known: Vec<_> = databases.iter().map(|database| &database.name).collect();
        name.problem(format!("there is no [[databases]] entry named {:?}; use one of {known:?}", name.get_ref()))
    })
}

fn table_name(value: &Spanned<String>) -> Result<TableName, Problem> {
    let part = |text: &str| file::name(&Spanned::new(value.span(), text.into()), "the table name").map(String::from);
    Ok(match value.get_ref().split_once('.') {
        Some((schema, table)) => TableName { schema: Some(part(schema)?), table: part(table)? },
        None => TableName { schema: None, table: part(value.get_ref())? },
    })
}

impl DatabaseEntry {
    fn validate(&self, earlier: &[DatabaseConfig], folder: &Path) -> Result<DatabaseConfig, Problem> {
        let name = file::name(&self.name, "the database name")?;
        if earlier.iter().any(|database| database.name == name) {
            return Err(self.name.problem(format!(
                "database {name:?} is listed twice; list all its shards in the `shards` of one entry"
            )));
        }
        let reference = self.reference_tables.iter().map(table_name).collect::<Result<_, _>>()?;
        let mut database = DatabaseConfig {
            name: name.into(),
            shards: self.shards(earlier, folder)?,
            pool_size: self.pool_size,
            pool_overflow: self.pool_overflow.into(),
            multi_shard: self.multi_shard,
            multi_colo: self.multi_colo,
            replica_reads: self.replica_reads,
            rules: Rules { sharded: Vec::new(), reference },
            colos: Vec::new(),
            preset: None,
            logins: Vec::new(),
            auth_query: self.auth_query()?,
        };
        self.add_preset(&mut database)?;
        Ok(database)
    }

    fn add_preset(&self, database: &mut DatabaseConfig) -> Result<(), Problem> {
        let Some(preset) = &self.preset else {
            let needless = |schema: &Spanned<String>| Err(schema.problem("`preset_schema` needs a `preset`; add one"));
            return self.preset_schema.as_ref().map_or(Ok(()), needless);
        };
        let schema = self.preset_schema.as_ref().map(|schema| file::name(schema, "the schema name")).transpose()?;
        let rules = preset.get_ref().rules(&database.name, schema);
        let mut add = || {
            let entries: ConfigDocument = toml::from_str(&rules.entries)?;
            entries.sharded_tables.iter().try_for_each(|rule| rule.add_to(database))?;
            entries.colos.iter().try_for_each(|colo| colo.apply_to(database))
        };
        // These are the first rules, so nothing else can contradict them.
        add()
            .map_err(|_| preset.problem("this preset shards a table that is in `reference_tables`; remove it there"))?;
        database.rules.reference.extend(rules.reference_tables.iter().cloned());
        database.preset = Some(rules);
        Ok(())
    }

    fn auth_query(&self) -> Result<Option<String>, Problem> {
        match (&self.auth_query, self.postgres_roles) {
            (None, is_on) => Ok(is_on.then(|| DEFAULT_AUTH_QUERY.into())),
            (Some(query), false) => Err(query.problem("`auth_query` needs `postgres_roles = true`; add that")),
            (Some(query), true) if query.get_ref().contains("$1") => Ok(Some(query.get_ref().clone())),
            (Some(query), true) => Err(query.problem("`auth_query` must take the role's name as $1")),
        }
    }

    fn shards(&self, earlier: &[DatabaseConfig], folder: &Path) -> Result<Vec<ShardUrl>, Problem> {
        if !(1..=MAX_SHARDS).contains(&self.shards.get_ref().len()) {
            return Err(self.shards.problem(format!("`shards` must list 1 to {MAX_SHARDS} URLs")));
        }
        let (env, file) = (self.shard_password_env.as_ref(), self.shard_password_file.as_ref());
        let password = Sources { key: "shard_password", inline: None, env, file }
            .or_command(self.shard_password_command.as_ref(), folder)?;
        let mut urls: Vec<ShardUrl> = Vec::new();
        for text in self.shards.get_ref() {
            let mut url = ShardUrl::parse(text.get_ref().expose(), folder).map_err(|message| text.problem(message))?;
            url.login.password = url.login.password.or_else(|| password.clone());
            if urls.iter().any(|other| other.same_database(&url)) {
                return Err(text.problem(format!("{url} is listed twice; each shard needs a database of its own")));
            }
            // Listing the same shards in the same order under a second name is an alias. Any other overlap would mix
            // two shard maps.
            let overlaps = |database: &&DatabaseConfig| {
                database.shards.iter().position(|other| other.same_database(&url)).is_some_and(|at| at != urls.len())
            };
            if let Some(other) = earlier.iter().find(overlaps) {
                let message = format!("{url} is already a shard of {:?}; give each its own databases", other.name);
                return Err(text.problem(message));
            }
            urls.push(url);
        }
        Ok(urls)
    }
}

impl RuleEntry {
    fn add_to(&self, database: &mut DatabaseConfig) -> Result<(), Problem> {
        let column = file::name(&self.column, "the column name")?;
        let colo_name = self.colo.as_ref().map_or(Ok(column), |colo| file::name(colo, "the colo name"))?;
        let position = database.colos.iter().position(|colo| colo.name == colo_name).unwrap_or_else(|| {
            database.colos.push(ColoConfig { name: colo_name.into(), ..ColoConfig::default() });
            database.colos.len() - 1
        });
        let colo = ColoId(position.try_into().map_err(|_| self.column.problem("too many colos"))?);
        let (schema, table) = self.schema_and_table()?;
        let rule = Rule { colo, schema, table, column: column.into(), data_type: self.key_type()? };
        self.check_against(&rule, &database.rules)?;
        database.rules.sharded.push(rule);
        Ok(())
    }

    fn schema_and_table(&self) -> Result<(Option<String>, Option<String>), Problem> {
        let Some(schema) = &self.schema else {
            let name = self.name.as_ref().map(table_name).transpose()?;
            return Ok(name.map_or((None, None), |name| (name.schema, Some(name.table))));
        };
        let table = self.name.as_ref().map(|name| file::name(name, "the table name")).transpose()?;
        Ok((Some(file::name(schema, "the schema name")?.into()), table.map(Into::into)))
    }

    fn key_type(&self) -> Result<Option<KeyType>, Problem> {
        let Some(name) = &self.data_type else { return Ok(None) };
        Ok(Some(match name.get_ref().to_lowercase().trim() {
            "varchar" | "text" | "character varying" => KeyType::Text,
            "bigint" | "integer" | "int" | "smallint" | "int8" | "int4" | "int2" => KeyType::Integer,
            "uuid" => KeyType::Uuid,
            other => {
                let fix = "use varchar, text, smallint, integer, bigint or uuid";
                return Err(name.problem(format!("a shard key cannot have the type {other:?}; {fix}")));
            }
        }))
    }

    fn check_against(&self, rule: &Rule, earlier: &Rules) -> Result<(), Problem> {
        let is_table = |name: &TableName| Some(&name.table) == rule.table.as_ref() && name.schema == rule.schema;
        if earlier.reference.iter().any(is_table) {
            return Err(self.column.problem("this table is also in `reference_tables`; remove it from one of the two"));
        }
        for other in &earlier.sharded {
            let same_scope = (&other.schema, &other.table) == (&rule.schema, &rule.table);
            if same_scope && (rule.table.is_some() || other.column == rule.column) {
                return Err(self.column.problem("an earlier rule matches the same tables; remove one of the two"));
            }
            if let (true, Some(ours), Some(theirs)) = (other.colo == rule.colo, rule.data_type, other.data_type)
                && ours != theirs
            {
                return Err(self.column.problem(format!(
                    "this key is {ours}, but its colo has a {theirs} key; give the rule a `colo` of its own"
                )));
            }
        }
        Ok(())
    }
}

impl ColoEntry {
    fn apply_to(&self, database: &mut DatabaseConfig) -> Result<(), Problem> {
        let shard_count = database.shards.len();
        let name = self.name.get_ref();
        let Some(colo) = database.colos.iter_mut().find(|colo| colo.name == *name) else {
            return Err(self.name.problem(format!("no rule is in this colo; add `colo = {name:?}` to its rules")));
        };
        colo.hash = self.hash;
        if let Some(pattern) = &self.hash_part {
            // An empty one takes back a preset's.
            let part = Some(pattern.get_ref().clone()).filter(|text| !text.is_empty()).map(HashPart::try_from);
            let invalid = |reason| pattern.problem(format!("`hash_part` is not a valid regular expression: {reason}"));
            colo.hash_part = part.transpose().map_err(invalid)?;
        }
        if let Some(listed) = &self.shards {
            let shards: Vec<_> = listed.get_ref().iter().copied().map(ShardId).collect();
            let distinct: ShardSet = shards.iter().copied().filter(|shard| shard.index() < shard_count).collect();
            if shards.is_empty() || distinct.len() != shards.len() {
                let last = shard_count - 1;
                return Err(listed.problem(format!("`shards` must list positions from 0 to {last}, each at most once")));
            }
            colo.shards = Some(shards);
        }
        if let Some(partitions) = &self.partitions {
            let most = Layout::MAX_PARTITIONS;
            let count = u32::try_from(*partitions.get_ref()).ok().filter(|count| (1..=most).contains(count));
            colo.partitions =
                Some(count.ok_or_else(|| partitions.problem(format!("`partitions` must be 1 to {most}")))?);
        }
        Ok(())
    }
}
