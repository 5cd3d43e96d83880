//! Replays a client's settings on a connection that another client may have used last.
//!
//! A connection remembers the fingerprint of its settings, so nothing is sent while that matches the client's.

use std::collections::BTreeMap;

use super::{AUTHORIZATION, DEFAULT_ISOLATION, ROLE, SUPERUSER, Settings, encoding, note_defined};
use crate::participant::Participant;
use shardwire_base::error::Result;
use shardwire_cluster::connection::ReplyAction;
use shardwire_sql::quote;

/// These are always replayed, with their values at login unless the client changed them. A connection opened later, or
/// to another shard, may have other defaults.
const HELD_FROM_LOGIN: [&str; 4] = ["datestyle", "intervalstyle", "timezone", DEFAULT_ISOLATION];

/// The first cannot be set, and the router converts to and from the client's encoding by itself.
const NEVER_REPLAYED: [&str; 2] = [SUPERUSER, encoding::SETTING];

/// Which settings a connection is given when it is taken.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SettingsSync {
    /// The client's current settings.
    Current,
    /// The settings under which `BEGIN` gets the transaction's modes. [`Participant::catch_up`] must apply the current
    /// ones afterwards.
    ToBegin,
    /// The connection keeps whatever settings it has.
    Any,
}

impl Participant {
    /// Applies `settings` to the connection's session. It waits for them to commit, so that a later failure of the
    /// client's statement cannot roll them back.
    pub(crate) async fn adopt(&mut self, settings: &Settings) -> Result<()> {
        self.query_between_transactions(&settings.replay().join("; "), ReplyAction::Swallow);
        note_defined(self, settings.replayed().into_iter().map(|(name, _)| name));
        self.settings = None;
        self.settle().await?;
        self.settings = Some(settings.fingerprint);
        self.applied = self.settings;
        Ok(())
    }

    /// Queues what brings a connection in mid-transaction up to `settings`.
    #[inline]
    pub(crate) fn catch_up(&mut self, settings: &Settings) {
        if self.applied != Some(settings.fingerprint) {
            settings.replay().iter().for_each(|sql| self.run(sql));
            note_defined(self, settings.replayed().into_iter().map(|(name, _)| name));
            self.settings = None;
            self.applied = Some(settings.fingerprint);
        }
    }

    /// Notes that a statement changed, or may have changed, the connection's settings.
    pub fn forget_settings(&mut self) {
        self.settings = None;
        self.applied = None;
    }
}

impl Settings {
    /// Statements that give a connection these settings, whatever it had.
    pub fn replay(&self) -> Vec<String> {
        let mut statements = ["RESET ALL", "RESET SESSION AUTHORIZATION", "RESET ROLE"].map(String::from).to_vec();
        let calls: Vec<_> = (self.replayed().into_iter())
            .map(|(name, value)| format!("({}, {})", quote::literal(name), value.map_or("NULL".into(), quote::literal)))
            .collect();
        if !calls.is_empty() {
            let pairs = calls.join(", ");
            statements.push(format!("SELECT pg_catalog.set_config(n, v, false) FROM (VALUES {pairs}) s (n, v)"));
        }
        statements
    }

    /// The names and values to replay, in order; `None` is a setting's default. The role comes last, since it may lack
    /// the right to set the others.
    pub(super) fn replayed(&self) -> Vec<(&str, Option<&str>)> {
        let baseline = &*self.baseline;
        let held = HELD_FROM_LOGIN.into_iter().chain(["search_path"]);
        let mut all: BTreeMap<_, _> = baseline.defined.iter().map(|name| (name.as_str(), None)).collect();
        all.extend(baseline.startup.iter().map(|(name, value)| (name.as_str(), Some(value.as_str()))));
        all.extend(held.filter_map(|name| Some((name, Some(baseline.value_at_login(name)?)))));
        all.extend(self.changed.iter().map(|(name, value)| (name.as_str(), Some(value.as_str()))));
        let mut values: Vec<_> = all.into_iter().filter(|(name, _)| !NEVER_REPLAYED.contains(name)).collect();
        values.sort_by_key(|&(name, _)| (name == ROLE, name == AUTHORIZATION, name));
        values
    }
}
