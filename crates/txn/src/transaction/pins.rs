//! State that cannot move between connections, and the private catalog that knows of it.
//!
//! A pinned connection serves only its client. It is unpinned when Postgres says that the state is gone, and closed
//! if the client leaves first.

use std::sync::Arc;

use futures_util::future::try_join_all;

use super::Transaction;
use super::joining::SettingsSync;
use crate::participant::{Participant, PinLevel};
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::sqlstate;
use shardwire_base::wire::Parameter;
use shardwire_catalog::{self as catalog, Catalog, Effects};
use shardwire_cluster::connection::{ReplyAction, Request};
use shardwire_cluster::pool::Lane;

/// Whether the session has temporary objects, and whether it has other state.
const IMMOVABLE_STATE: &str = "SELECT EXISTS (SELECT FROM pg_catalog.pg_depend \
      WHERE refclassid = 'pg_catalog.pg_namespace'::pg_catalog.regclass AND refobjid = pg_catalog.pg_my_temp_schema()), \
    EXISTS (SELECT FROM pg_catalog.pg_locks WHERE locktype = 'advisory' AND pid = pg_catalog.pg_backend_pid()) \
      OR EXISTS (SELECT FROM pg_catalog.pg_cursors WHERE is_holdable)";

/// Whether the session has state that no `RESET` undoes, and that would show to the next client. Trying to change
/// `temp_buffers` fails if a temporary table was ever used, even in a transaction that was rolled back.
const LEFTOVER_STATE: &str = "SELECT CASE WHEN pg_catalog.pg_my_temp_schema() <> 0 \
      OR EXISTS (SELECT FROM pg_catalog.pg_prepared_statements WHERE from_sql) \
      OR EXISTS (SELECT FROM pg_catalog.pg_listening_channels()) THEN true \
    ELSE pg_catalog.set_config('temp_buffers', \
      CASE pg_catalog.current_setting('temp_buffers') WHEN '800kB' THEN '101' ELSE '100' END, true) IS NULL END";

/// The client cannot go on as if it still had its locks and tables, so this ends its connection.
pub(super) fn lost(cause: &str) -> Error {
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
        }
    }

    /// Lets the connection go back to its pool, or has it closed if the next client could tell what this one did.
    async fn unpin(&mut self) {
        self.pin_level = PinLevel::Transaction;
        // Dynamic SQL may have set a seed, which cannot be asked for.
        self.query(&format!("{LEFTOVER_STATE}, pg_catalog.setseed({})", rand::random::<f64>()), ReplyAction::Keep);
        let answer = self.answer().await;
        if self.settle().await.is_err() || !answer.is_ok_and(|answer| answer.value() == Some("f")) {
            self.spoil();
        }
    }

    /// Takes note that a cursor `WITH HOLD` is declared or closed on this link.
    pub fn expect_held_cursor(&mut self) {
        self.pin_level = PinLevel::MaybePinned;
    }
}

impl Transaction {
    /// Keeps a participant that is pinned, and gives any other back.
    pub(super) fn put_away(&mut self, mut participant: Participant) -> Result<()> {
        if participant.pin_level < PinLevel::Pinned {
            return Ok(());
        }
        if !participant.is_idle() || participant.loss().is_some() {
            return Err(lost(&participant.loss().map(|error| error.message()).unwrap_or_default()));
        }
        participant.pin();
        self.pinned.push(participant);
        Ok(())
    }

    /// Moves the participants that still hold such state to `pinned`, at the end of a transaction.
    pub(super) async fn review_pins(&mut self) -> Result<()> {
        for mut participant in std::mem::take(&mut self.participants) {
            if participant.pin_level == PinLevel::MaybePinned && participant.is_idle() {
                participant.query(IMMOVABLE_STATE, ReplyAction::Keep);
                let answer = participant.answer().await;
                _ = participant.settle().await;
                // If Postgres could not say, the connection stays pinned.
                let has = |at: usize| {
                    let told = answer.as_ref().ok().and_then(|answer| answer.rows.first()?.get(at)?.as_deref());
                    told != Some("f")
                };
                if !has(0) && !has(1) && !participant.has_hidden_state {
                    participant.unpin().await;
                }
                if participant.shard == ShardId::HOME && !has(0) {
                    self.view.private_catalog = None;
                } else if participant.shard == ShardId::HOME && self.view.private_catalog.is_none() {
                    // A generation that no catalog has: the next statement loads the real one.
                    self.view.private_catalog = Some((Arc::clone(&self.shared_catalog), u64::MAX));
                }
            }
            self.put_away(participant)?;
        }
        Ok(())
    }

    /// For `DISCARD ALL`. Only closing a connection ends such state.
    pub fn discard_hidden_state(&mut self) {
        for participant in
            self.pinned.iter_mut().chain(&mut self.participants).filter(|participant| participant.has_hidden_state)
        {
            participant.has_hidden_state = false;
            participant.spoil();
        }
    }

    /// Runs `sql` on each pinned connection, for `DISCARD` and `CLOSE ALL`.
    pub async fn clear_pinned(&mut self, sql: &str) -> Result<()> {
        let pins = self
            .pinned
            .iter()
            .chain(&self.participants)
            .filter(|participant| participant.pin_level >= PinLevel::Pinned);
        for shard in pins.map(|participant| participant.shard).collect::<ShardSet>().iter() {
            let participant = self.join_one(shard, Access::Read).await?;
            participant.pin_level = PinLevel::MaybePinned;
            participant.run(sql);
        }
        self.temporary_objects_changed();
        self.settle_all().await
    }

    /// Has the next statement reload the private catalog, if the home shard may hold temporary objects.
    pub fn temporary_objects_changed(&mut self) {
        if self
            .participants
            .first()
            .is_some_and(|home| home.shard == ShardId::HOME && home.pin_level == PinLevel::MaybePinned)
        {
            self.view.private_catalog = Some((Arc::clone(self.catalog()), u64::MAX));
        }
    }

    /// Makes a schema change that is not yet committed visible to this transaction's later statements.
    pub async fn schema_changed(&mut self) -> Result<()> {
        self.view.changed_schema = true;
        self.load_private_catalog().await
    }

    /// Looks again for names that the catalog lacks.
    pub async fn reload_catalog(&mut self) -> Result<()> {
        if self.view.private_catalog.is_some()
            || self.participants.first().is_some_and(|participant| participant.pin_level >= PinLevel::Pinned)
        {
            return self.load_private_catalog().await;
        }
        self.shared_catalog = self.database.reload_catalog().await?;
        Ok(())
    }

    pub(super) async fn load_private_catalog(&mut self) -> Result<()> {
        let previous = Arc::clone(if self.view.changed_schema { self.catalog() } else { &self.shared_catalog });
        let parameters = [Parameter::text(previous.query_argument())];
        let request = Request { parameters: &parameters, ..Request::new(catalog::QUERY) };
        let mut oids = vec![None; self.topology.shards.len()];
        let home = if self.participants.is_empty() {
            // Between transactions, so that the coming statement is still alone in its own.
            let mut participant = self.take_participant(ShardId::HOME, Lane::Main, SettingsSync::Current).await?;
            let answer = participant.read_catalog(&request).await;
            participant.sync();
            participant.roll_back().await;
            self.put_away(participant).and(answer)?
        } else {
            self.join_one(ShardId::HOME, Access::Read).await?;
            let asked = if self.view.changed_schema { self.participants.len() } else { 1 };
            let (participants, oids_request) = (&mut self.participants[..asked], Request::new(catalog::OIDS_QUERY));
            let requests = std::iter::once(&request).chain(std::iter::repeat(&oids_request));
            let reads: Vec<_> = participants
                .iter_mut()
                .zip(requests)
                .map(|(participant, request)| participant.read_catalog(request))
                .collect();
            let mut answers = try_join_all(reads).await?;
            for (participant, answer) in participants.iter().zip(&answers).skip(1) {
                oids[participant.shard.index()] = answer.value().map(str::to_owned);
            }
            answers.swap_remove(0)
        };
        let (rules, map) = (&self.topology.rules, &self.topology.map);
        let catalog: Arc<Catalog> = Arc::new(previous.rebuild(home.value().unwrap_or_default(), &oids, rules, map)?);
        self.participants.iter_mut().for_each(|participant| participant.translate_by(&catalog));
        self.view.private_catalog = Some((catalog, self.shared_catalog.generation));
        Ok(())
    }
}
