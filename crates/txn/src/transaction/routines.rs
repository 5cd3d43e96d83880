//! What a routine that the router steps through does to its transaction: subtransactions, and settings of its own.

use std::sync::Arc;

use futures_util::future::join_all;

use super::Transaction;
use super::control::Modes;
use crate::block::BlockState;
use crate::participant::Participant;
use crate::settings::{self, AUTHORIZATION, ROLE, SettingScope, Settings};
use shardwire_base::error::Result;
use shardwire_base::placement::ShardSet;

/// Subtransactions nest strictly, so the latest of this name is always the one that ends.
const SUBTRANSACTION: &str = "shardwire_block";

/// What a routine's `SET` clauses have replaced.
pub struct OuterSettings {
    names: Vec<String>,
    effective: Arc<Settings>,
    /// For each name, the value that was going to outlast the transaction.
    lasting: Vec<Option<String>>,
}

impl Transaction {
    /// One of the three functions below must follow.
    pub fn begin_subtransaction(&mut self) {
        self.begin_implicit();
        self.participants.iter_mut().for_each(|participant| participant.run(&format!("SAVEPOINT {SUBTRANSACTION}")));
        self.block.add_savepoint(SUBTRANSACTION, self.client.save());
    }

    pub fn commit_subtransaction(&mut self) -> Result<()> {
        self.participants.iter_mut().for_each(|participant| participant.run(&format!("RELEASE {SUBTRANSACTION}")));
        self.block.release_savepoint(SUBTRANSACTION)
    }

    /// For a subtransaction whose error fails the transaction.
    pub fn forget_subtransaction(&mut self) {
        // It is gone already if the transaction has been rolled back.
        _ = self.block.release_savepoint(SUBTRANSACTION);
    }

    /// Stops what the shards are running, and undoes the subtransaction. Portals with a greater serial than the one
    /// that is returned are gone.
    pub async fn roll_back_subtransaction(&mut self) -> Result<u64> {
        let state = self.block.state;
        let (serial, saved) = self.block.roll_back_to(SUBTRANSACTION)?;
        self.block.state = state;
        self.client.restore(saved);
        self.forget_subtransaction();
        join_all(self.participants.iter_mut().map(Participant::interrupt)).await;
        self.cancel_handle().quiet().await;
        self.participants.broadcast(&format!("ROLLBACK TO {SUBTRANSACTION}; RELEASE {SUBTRANSACTION}")).await?;
        // Settings that were replayed since the savepoint are undone too.
        self.participants.iter_mut().filter(|it| it.settings.is_none()).for_each(Participant::forget_settings);
        Ok(serial)
    }

    /// Begins the transaction that follows a procedure's `COMMIT` or `ROLLBACK`, with these modes if it is chained.
    pub fn begin_next_in_procedure(&mut self, modes: Option<Modes>) {
        modes.into_iter().for_each(|modes| self.chain(modes));
        self.block.state = BlockState::Implicit;
    }

    /// Gives a lone read one snapshot for all its queries, unless its isolation level does that or it wants none.
    pub async fn keep_one_snapshot(&mut self, sql: &str, types: &[u32]) -> Result<()> {
        if self.needs_statement_snapshot() {
            self.read_alone(sql, types, &self.reachable_shards(&ShardSet::default())).await?;
        }
        Ok(())
    }

    /// The settings that say as whom statements run, now and after the transaction.
    pub fn roles(&self) -> [[Option<String>; 2]; 2] {
        let roles = |settings: &Settings| [ROLE, AUTHORIZATION].map(|name| settings.get(name).map(str::to_owned));
        [roles(self.settings()), roles(self.client.lasting_settings())]
    }

    /// Applies a routine's settings until [`Self::leave_settings`]. A connection is given them when it is next used.
    pub fn enter_settings(&mut self, values: &[(String, String)]) -> Result<OuterSettings> {
        values.iter().try_for_each(|(name, value)| settings::check(name, value))?;
        let names: Vec<_> = values.iter().map(|(name, _)| name.clone()).collect();
        self.client.define_settings(names.iter().map(String::as_str), self.block.saved_states());
        let lasting = names.iter().map(|name| self.client.lasting_settings().changed().get(name).cloned()).collect();
        let outer = OuterSettings { names, effective: Arc::clone(self.settings()), lasting };
        if !values.is_empty() {
            self.client.edit_settings(SettingScope::Local, |changed| changed.extend(values.iter().cloned()));
        }
        Ok(outer)
    }

    /// After a failure, the rollback that must follow restores the connections.
    pub fn leave_settings(&mut self, outer: OuterSettings, has_succeeded: bool) {
        if outer.names.is_empty() {
            return;
        }
        // A plain `SET` inside the routine outlasts it.
        let restored = outer.names.iter().zip(&outer.lasting).map(|(name, before)| {
            let lasting = self.client.lasting_settings().changed().get(name);
            (name, if lasting == before.as_ref() { outer.effective.changed().get(name) } else { lasting }.cloned())
        });
        let restored: Vec<_> = restored.collect();
        self.client.edit_settings(SettingScope::Local, |changed| {
            for (name, value) in &restored {
                match value {
                    Some(value) => changed.insert((*name).clone(), value.clone()),
                    None => changed.remove(*name),
                };
            }
        });
        // The caller's open portals go on without joining again, and must not run as the routine's owner.
        if has_succeeded {
            self.participants.iter_mut().for_each(|participant| participant.catch_up(self.client.settings()));
        }
    }
}
