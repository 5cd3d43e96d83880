//! Pins a connection to its client while it holds state that cannot move, such as a temporary table or a lock.
//!
//! A pinned connection serves only its client. It is unpinned when Postgres says that the state is gone, and closed
//! if the client leaves first.

use super::participant::{Participant, PinLevel};
use shardwire_base::error::Error;
use shardwire_base::sqlstate;
use shardwire_catalog::Effects;

/// Whether the session has temporary objects, whether it has other state, and the channels that it listens to.
const IMMOVABLE_STATE: &str = "SELECT EXISTS (SELECT FROM pg_catalog.pg_depend \
      WHERE refclassid = 'pg_catalog.pg_namespace'::pg_catalog.regclass AND refobjid = pg_catalog.pg_my_temp_schema()), \
    EXISTS (SELECT FROM pg_catalog.pg_locks WHERE locktype = 'advisory' AND pid = pg_catalog.pg_backend_pid()) \
      OR EXISTS (SELECT FROM pg_catalog.pg_cursors WHERE is_holdable), \
    (SELECT pg_catalog.json_agg(channel) FROM pg_catalog.pg_listening_channels() channel)";

/// Whether the session has state that no `RESET` undoes, and that would show to the next client. Trying to change
/// `temp_buffers` fails if a temporary table was ever used, even in a transaction that was rolled back.
const LEFTOVER_STATE: &str = "SELECT CASE WHEN pg_catalog.pg_my_temp_schema() <> 0 \
      OR EXISTS (SELECT FROM pg_catalog.pg_prepared_statements WHERE from_sql) \
      OR EXISTS (SELECT FROM pg_catalog.pg_listening_channels()) THEN true \
    ELSE pg_catalog.set_config('temp_buffers', \
      CASE pg_catalog.current_setting('temp_buffers') WHEN '800kB' THEN '101' ELSE '100' END, true) IS NULL END";

/// The error for a lost pinned connection. It is fatal, since the client must not go on as if it still had its locks
/// and temporary tables.
pub fn lost(cause: &str) -> Error {
    let message = "the connection that held this session's temporary tables, advisory locks or cursors is gone";
    Error::new(sqlstate::ADMIN_SHUTDOWN, format!("{message}: {cause}")).with_severity("FATAL")
}

impl Participant {
    /// Takes note of what a statement on this participant may leave behind.
    pub fn expect(&mut self, effects: &Effects) {
        let pins = effects.session_lock || effects.temporary || effects.hidden_state;
        self.has_hidden_state |= effects.hidden_state;
        self.pin_level = self.pin_level.max(if pins { PinLevel::MaybePinned } else { PinLevel::Transaction });
        self.unpreparable |= effects.temporary || effects.notifies || effects.exports_snapshot;
        self.may_have_written |= effects.notifies;
        if effects.unknown_settings || !effects.settings.is_empty() {
            self.settings = None;
            self.expect_settings(effects.settings.iter().cloned());
        }
    }

    /// Takes note of settings that a statement on this participant may make.
    pub fn expect_settings(&mut self, names: impl Iterator<Item = String>) {
        self.unconfirmed_settings.extend(names.map(|name| name.to_ascii_lowercase()));
    }

    /// Asks Postgres whether the connection still holds state that cannot move, and unpins it if not. Returns whether
    /// it has temporary objects. The channels of a `LISTEN` in a function are moved to `channels`.
    pub(crate) async fn review_pin(&mut self, channels: &mut Vec<String>) -> bool {
        let rows = self.ask_between_transactions(IMMOVABLE_STATE).await.unwrap_or_default();
        if let Some(listened) = rows.first().and_then(|row| row.get(2)?.as_deref()) {
            channels.extend(serde_json::from_str::<Vec<String>>(listened).unwrap_or_default());
            _ = self.ask_between_transactions("UNLISTEN *").await;
        }
        // If Postgres could not say, the connection stays pinned.
        let [has_temporary_objects, has_other_state] = [0, 1].map(|at| !is_false(&rows, at));
        if !has_temporary_objects && !has_other_state && !self.has_hidden_state {
            self.unpin().await;
        }
        has_temporary_objects
    }

    /// Lets the connection go back to its pool, or has it closed if the next client could tell what this one did.
    async fn unpin(&mut self) {
        self.pin_level = PinLevel::Transaction;
        // Dynamic SQL may have called `setseed`, which no query reveals, so the seed is replaced with a random one.
        let sql = format!("{LEFTOVER_STATE}, pg_catalog.setseed({})", rand::random::<f64>());
        if !self.ask_between_transactions(&sql).await.is_ok_and(|rows| is_false(&rows, 0)) {
            self.close_after_use();
        }
    }

    /// Takes note that a cursor `WITH HOLD` is declared or closed on this connection.
    pub fn expect_held_cursor(&mut self) {
        self.pin_level = PinLevel::MaybePinned;
    }
}

fn is_false(rows: &[Vec<Option<String>>], column: usize) -> bool {
    rows.first().and_then(|row| row.get(column)?.as_deref()) == Some("f")
}
