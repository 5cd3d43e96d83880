//! Keeps a custom setting that one client made from existing for another.
//!
//! Once a connection has seen such a name, `current_setting(name, true)` gives `''` there rather than NULL, and nothing
//! undoes that. So a client gets only connections that know no names beyond its own.

use super::Settings;
use crate::participant::Participant;
use shardwire_cluster::connection::Connection;

pub fn is_custom(name: &str) -> bool {
    name.contains('.') && !name.starts_with("shardwire.")
}

/// Notes that a connection knows the custom settings among `names`.
pub fn note_defined<'a>(connection: &mut Connection, names: impl Iterator<Item = &'a str>) {
    for name in names.filter(|name| is_custom(name)) {
        if !connection.custom_settings.contains(name) {
            connection.custom_settings.insert(name.to_owned());
        }
    }
}

impl Participant {
    /// Takes the names that were found to exist after a statement, in place of those that it might have made.
    pub(crate) fn confirm_settings<'a>(&mut self, names: impl Iterator<Item = &'a str>) {
        self.unconfirmed_settings.clear();
        note_defined(self, names);
    }
}

impl Settings {
    /// Whether the connection knows no custom setting that this client has not made.
    #[inline]
    pub fn suit(&self, connection: &Connection) -> bool {
        let is_own = |name: &String| self.baseline.defined.contains(name) || self.baseline.startup.contains_key(name);
        connection.custom_settings.iter().all(is_own)
    }
}
