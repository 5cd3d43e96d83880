//! A client's settings, as values that can be replayed on any connection. Names are kept in lower case.

mod check;
mod custom;
pub mod encoding;
mod replay;
mod timeouts;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use self::check::{boolean, check};
pub(crate) use self::custom::{is_custom, note_defined};
use self::encoding::{Encoding, Encodings};
pub(crate) use self::replay::SettingsSync;
pub(crate) use self::timeouts::NAMES as TIMEOUT_NAMES;
pub use self::timeouts::Timeouts;
use crate::snapshot::Isolation;
use shardwire_sql::digest::Digest;
use shardwire_sql::lexer::OwnedStatement;

pub const ROLE: &str = "role";
pub const AUTHORIZATION: &str = "session_authorization";
/// This setting follows from the role. It is kept to be reported to the client, and cannot be set.
pub const SUPERUSER: &str = "is_superuser";
const DEFAULT_ISOLATION: &str = "default_transaction_isolation";
pub const CONSISTENT_READS: &str = "shardwire.consistent_reads";
const REPLICA_READS: &str = "shardwire.replica_reads";
pub const MULTI_SHARD: &str = "shardwire.multi_shard";
pub const MULTI_COLO: &str = "shardwire.multi_colo";

/// The settings that belong to the open transaction. They are never replayed with the session's settings.
pub const MODES: [&str; 3] = ["transaction_isolation", "transaction_read_only", "transaction_deferrable"];

/// How long a `SET` lasts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SettingScope {
    /// To the end of the transaction.
    Local,
    Session,
}

pub type SettingValues = BTreeMap<String, String>;

/// The settings of a client that has changed none since it logged in.
#[derive(Clone, Default)]
pub struct Baseline {
    /// From the startup message. `RESET` goes back to these.
    pub startup: SettingValues,
    /// The `ParameterStatus` values that the server reports with `startup` applied, with the names as it spells them.
    pub reported: Vec<(String, String)>,
    pub search_path: String,
    pub login_role: String,
    /// The value of `default_transaction_isolation`, which may come from the database or the role.
    pub default_isolation: Option<String>,
    /// The values of the [`Timeouts`], which may also come from the database or the role.
    pub timeouts: SettingValues,
    /// Custom settings that the client has ever set. Postgres knows them from then on, if only as `''`.
    pub defined: BTreeSet<String>,
    pub encodings: Arc<Encodings>,
}

impl Baseline {
    fn value_at_login(&self, name: &str) -> Option<&str> {
        if name == DEFAULT_ISOLATION {
            return self.default_isolation.as_deref();
        }
        if name == "search_path" {
            return (!self.reported.is_empty()).then_some(&self.search_path);
        }
        self.reported.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, value)| value.as_str())
    }
}

pub struct Settings {
    baseline: Arc<Baseline>,
    changed: SettingValues,
    /// A hash that is equal for settings that are replayed alike. It is 0 for the settings of a new connection.
    pub fingerprint: u128,
    /// Like `fingerprint`, over the settings that can change what a statement's text means.
    pub meaning: u128,
    /// The schemas of `search_path`, with `$user` resolved.
    pub search_path: Vec<String>,
    pub search_path_digest: u128,
    /// The level of a transaction that names none.
    pub isolation: Isolation,
    /// `None` leaves it to the database's config.
    pub replica_reads: Option<bool>,
    pub timeouts: Timeouts,
}

impl Settings {
    pub fn new(baseline: Arc<Baseline>, changed: SettingValues) -> Arc<Self> {
        let timeouts = Timeouts::read(|name| changed.get(name).or(baseline.timeouts.get(name)).map(String::as_str));
        let mut this = Self {
            baseline,
            changed,
            fingerprint: 0,
            meaning: 0,
            search_path: Vec::new(),
            search_path_digest: 0,
            isolation: Isolation::default(),
            replica_reads: None,
            timeouts,
        };
        let values = this.replayed();
        let fingerprint = if values.is_empty() { 0 } else { Digest::of(&values) };
        // Names with a dot are the application's own, and often differ for each client.
        let meaningful = values.iter().filter(|(name, _)| *name != "application_name" && !name.contains('.'));
        (this.meaning, this.fingerprint) = (Digest::of(meaningful.collect::<Vec<_>>()), fingerprint);
        this.search_path = this.resolve_search_path();
        this.search_path_digest = Digest::of(&this.search_path);
        let level = this.get(DEFAULT_ISOLATION).or(this.baseline.default_isolation.as_deref());
        this.isolation = level.map(Isolation::named).unwrap_or_default();
        this.replica_reads = this.get(REPLICA_READS).and_then(boolean);
        Arc::new(this)
    }

    /// The value that the client gave this setting, if it gave one.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.changed.get(name).or_else(|| self.baseline.startup.get(name)).map(String::as_str)
    }

    /// `None` if the client's text needs no conversion.
    pub fn encoding(&self) -> Option<Arc<Encoding>> {
        self.encodings().get(self.get(encoding::SETTING)?)
    }

    pub(crate) fn encodings(&self) -> &Encodings {
        &self.baseline.encodings
    }

    pub fn wants_consistent_reads(&self) -> bool {
        self.get(CONSISTENT_READS).and_then(boolean) != Some(false)
    }

    /// The value that the client gave this setting, or else the one that the server reported at login.
    pub fn given_or_reported(&self, name: &str) -> Option<&str> {
        let reported = || self.reported().find(|(known, _)| known.eq_ignore_ascii_case(name));
        self.get(&name.to_ascii_lowercase()).or_else(|| Some(reported()?.1))
    }

    /// The major version of Postgres.
    pub fn server_version(&self) -> Option<u32> {
        self.given_or_reported("server_version")?.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
    }

    /// What was set since login.
    pub fn changed(&self) -> &SettingValues {
        &self.changed
    }

    /// The names for which [`Self::get`] has a value.
    pub fn given_names(&self) -> impl Iterator<Item = &String> {
        self.changed.keys().chain(self.baseline.startup.keys())
    }

    pub fn is_as_at_login(&self, name: &str, value: &str) -> bool {
        match self.baseline.value_at_login(name).or(self.baseline.startup.get(name).map(String::as_str)) {
            Some(at_login) => at_login == value,
            None => (name == ROLE && value == "none") || (name.contains('.') && value.is_empty()),
        }
    }

    /// Whether `BEGIN` gives the same transaction modes under both sets of settings.
    pub fn begins_like(&self, other: &Self) -> bool {
        [DEFAULT_ISOLATION, "default_transaction_read_only", "default_transaction_deferrable"]
            .iter()
            .all(|name| self.get(name) == other.get(name))
    }

    /// A baseline that also defines the custom settings among `names`, unless this one does already.
    pub fn defining<'a>(&self, names: impl Iterator<Item = &'a str>) -> Option<Arc<Baseline>> {
        let mut new = names.filter(|name| is_custom(name) && !self.baseline.defined.contains(*name)).peekable();
        new.peek()?;
        let mut baseline = Baseline::clone(&self.baseline);
        baseline.defined.extend(new.map(str::to_owned));
        Some(Arc::new(baseline))
    }

    pub fn over(&self, baseline: &Arc<Baseline>) -> Arc<Self> {
        Self::new(Arc::clone(baseline), self.changed.clone())
    }

    pub fn edited(&self, edit: impl FnOnce(&mut SettingValues)) -> Arc<Self> {
        let mut changed = self.changed.clone();
        edit(&mut changed);
        Self::new(Arc::clone(&self.baseline), changed)
    }

    /// What a client with these settings has been told in `ParameterStatus` messages.
    pub fn reported(&self) -> impl Iterator<Item = (&str, &str)> {
        self.baseline.reported.iter().map(|(name, at_login)| {
            (name.as_str(), self.changed.get(&name.to_ascii_lowercase()).unwrap_or(at_login).as_str())
        })
    }

    fn resolve_search_path(&self) -> Vec<String> {
        let role = self.get(ROLE).filter(|role| *role != "none").or(self.get(AUTHORIZATION));
        let path = self.changed.get("search_path").unwrap_or(&self.baseline.search_path);
        let schema =
            |name: String| if name == "$user" { role.unwrap_or(&self.baseline.login_role).to_owned() } else { name };
        split_names(path).into_iter().map(schema).collect()
    }
}

/// Splits a list that Postgres has accepted. Unlike in SQL, an unquoted name may hold any character but a comma.
fn split_names(list: &str) -> Vec<String> {
    let mut quoted = false;
    let items = list.split(|character| {
        quoted ^= character == '"';
        character == ',' && !quoted
    });
    let name = |item: &str| match item.trim() {
        item if item.starts_with('"') => Some(OwnedStatement::new(item).ok()?.statement().name(0)?.into_owned()),
        item => Some(item.to_ascii_lowercase()),
    };
    items.filter_map(name).filter(|name| !name.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn search_path_resolves_quotes_case_and_the_current_role() {
        let search_path = r#""$user", Wf , "A,""b", """#.to_owned();
        let baseline = Baseline { search_path, login_role: "app".into(), ..Baseline::default() };
        let settings = Settings::new(Arc::new(baseline), SettingValues::new());
        assert_eq!(settings.search_path, ["app", "wf", "A,\"b"]);
        assert_eq!(settings.edited(|values| _ = values.insert(ROLE.into(), "x".into())).search_path[0], "x");
    }
}
