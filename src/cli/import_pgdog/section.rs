//! A table of one of PgDog's files. Reading a setting removes it, so what is left at the end was not carried over.

use std::fmt;
use std::path::Path;

use serde::de::DeserializeOwned;
use toml::{Table, Value};

use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;

pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(sqlstate::CONFIG_FILE_ERROR, message)
}

#[derive(Default)]
pub struct Notes {
    dropped: Vec<String>,
    advice: Vec<String>,
}

impl Notes {
    pub fn dropped(&mut self, what: impl fmt::Display, why: impl fmt::Display) {
        self.dropped.push(format!("{what}: {why}"));
    }

    pub fn advise(&mut self, advice: impl Into<String>) {
        self.advice.push(advice.into());
    }
}

impl fmt::Display for Notes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (title, lines) in [("Not carried over", &self.dropped), ("Before the first start", &self.advice)] {
            if !lines.is_empty() {
                writeln!(f, "{title}:")?;
            }
            lines.iter().try_for_each(|line| writeln!(f, "  {line}"))?;
        }
        Ok(())
    }
}

pub struct Section {
    /// Such as `pgdog.toml [[databases]] 2`.
    place: String,
    settings: Table,
}

impl fmt::Display for Section {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.place)
    }
}

impl Section {
    pub fn load(path: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(path);
        let text = text.map_err(|error| invalid(format!("cannot read {}: {error}", path.display())))?;
        Self::parse(&path.file_name().unwrap_or_default().to_string_lossy(), &text)
    }

    pub fn parse(name: &str, text: &str) -> Result<Self> {
        // The error's own text would quote the line, which may hold a password.
        let settings = toml::from_str(text).map_err(|error| {
            let before = text.bytes().take(error.span().map_or(0, |span| span.start));
            invalid(format!("{name}:{}: {}", 1 + before.filter(|&byte| byte == b'\n').count(), error.message()))
        })?;
        Ok(Self { place: name.into(), settings })
    }

    pub fn take<T: DeserializeOwned>(&mut self, key: &str, expected: &str) -> Result<Option<T>> {
        let value = self.settings.remove(key).map(Value::try_into).transpose();
        value.map_err(|_| invalid(format!("{self}: `{key}` must be {expected}")))
    }

    pub fn text(&mut self, key: &str) -> Result<Option<String>> {
        self.take(key, "a string in quotes")
    }

    pub fn required(&mut self, key: &str) -> Result<String> {
        self.text(key)?.filter(|text| !text.is_empty()).ok_or_else(|| invalid(format!("{self} has no `{key}`")))
    }

    pub fn number<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        self.take(key, "a whole number within its range, without quotes")
    }

    pub fn flag(&mut self, key: &str) -> Result<bool> {
        Ok(self.take(key, "true or false")?.unwrap_or(false))
    }

    pub fn names(&mut self, key: &str) -> Result<Vec<String>> {
        Ok(self.take(key, "a list of strings")?.unwrap_or_default())
    }

    /// The new config may lie in another folder, so the path is made absolute.
    pub fn path(&mut self, key: &str, folder: &Path) -> Result<Option<String>> {
        let path = self.text(key)?.map(|path| std::path::absolute(folder.join(path))).transpose();
        let path = path.map_err(|error| invalid(format!("{self}: `{key}`: {error}")))?;
        Ok(path.map(|path| path.display().to_string()))
    }

    /// Removes a setting if it asks for what the router does anyway.
    pub fn accept(&mut self, key: &str, values: &[&str]) {
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        if self.settings.get(key).is_some_and(|value| values.contains(&&*text(value))) {
            self.settings.remove(key);
        }
    }

    pub fn section(&mut self, key: &str) -> Result<Self> {
        let settings = self.take(key, "one section, in single brackets")?.unwrap_or_default();
        Ok(Self { place: format!("{self} [{key}]"), settings })
    }

    pub fn list(&mut self, key: &str) -> Result<Vec<Self>> {
        let tables: Vec<Table> = self.take(key, "a repeated section, in double brackets")?.unwrap_or_default();
        let entry = |(settings, number)| Self { place: format!("{self} [[{key}]] {number}"), settings };
        Ok(tables.into_iter().zip(1..).map(entry).collect())
    }

    pub fn finish(self, notes: &mut Notes) {
        for (key, value) in &self.settings {
            let inner: Vec<_> = value.as_table().iter().flat_map(|table| table.keys()).cloned().collect();
            let inner = if inner.is_empty() { String::new() } else { format!(" ({})", inner.join(", ")) };
            notes.dropped(format!("{self}: {key}{inner}"), reason(key));
        }
    }
}

fn reason(key: &str) -> &'static str {
    match key {
        "pooler_mode" => "connections are lent for a transaction, and session state follows the client",
        "auth_type" | "passthrough_auth" => "clients log in with SCRAM-SHA-256, as the users of the config",
        "load_balancing_strategy" | "read_write_split" | "read_write_strategy" | "lb_weight" => {
            "every statement runs on a primary"
        }
        "two_phase_commit" | "two_phase_commit_auto" => "a write to several shards always commits in two phases",
        "rewrite" => "inserts of many rows need no setting, and an update that moves a row to another shard is refused",
        "prepared_statements" | "prepared_statements_limit" => "prepared statements always work",
        "statement_timeout" | "query_timeout" => "use ALTER ROLE … SET statement_timeout on the shards",
        "healthcheck_port" => "the health endpoints are served on `metrics_listen`",
        "dry_run" => "use \"shardwire advise\"",
        "pool_size" => "a database has one `pool_size`, for each role and shard",
        "sharded_mapping" | "sharded_mappings" | "sharded_schemas" | "mapping" | "centroids" | "centroids_path" => {
            "rows are placed by hash only, so those placed by this must be dumped and loaded through the router"
        }
        _ => "it has no counterpart",
    }
}
