//! What a routine that the router steps through does to its transaction: subtransactions, snapshots and settings.

use std::sync::Arc;

use futures_util::future::join_all;

use super::Transaction;
use super::control::Modes;
use super::snapshots::{Upcoming, missing_snapshot};
use crate::block::BlockState;
use crate::participant::Participant;
use crate::settings::{AUTHORIZATION, ROLE, SettingScope, Settings};
use shardwire_base::error::Result;
use shardwire_base::placement::ShardSet;
use shardwire_base::wire::frontend::Subject;
use shardwire_cluster::connection::{Connection, ReplyAction, Request};

/// Subtransactions nest strictly, so the latest of this name is always the one that ends.
const SUBTRANSACTION: &str = "shardwire_block";

/// Each of its rows opens a cursor with the snapshot that it was bound with.
const LENDER: &str = "SELECT shardwire.lend_snapshot(pg_catalog.generate_series(1, 2000000000))";

/// The caller's snapshot that was in force before a statement or a routine began.
pub struct OuterSnapshot(Option<(String, ShardSet)>);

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
        self.set_own_savepoint(SUBTRANSACTION);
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
        let stop = async |txn: &mut Self| {
            join_all(txn.participants.iter_mut().map(Participant::interrupt)).await;
            txn.cancel_handle().quiet().await;
            Ok(())
        };
        self.undo_own_savepoint(SUBTRANSACTION, stop).await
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

    /// Has all queries share one snapshot until [`Self::leave_caller_snapshot`], unless they do already. Under any
    /// isolation level, it does not show the transaction's own later writes, which is needed if it `hides_writes`.
    pub async fn keep_caller_snapshot(&mut self, hides_writes: bool) -> Result<OuterSnapshot> {
        let outer = OuterSnapshot(self.snapshot.of_caller.clone());
        self.snapshot.is_waived = false;
        if outer.0.is_some() || !(hides_writes || self.needs_statement_snapshot()) {
            return Ok(outer);
        }
        let (name, mut shards) = (self.new_portal_name(), self.reachable_shards(&ShardSet::default()));
        if self.keeps_snapshots() {
            self.use_shards(&ShardSet::default(), Upcoming::default()).await?;
            shards = self.snapshot.taken.clone();
        }
        let bind = |_, connection: &mut Connection| {
            connection.open_portal(name.as_bytes(), &Request::new(LENDER));
            Ok(())
        };
        self.bind_together(&shards, &name, bind).await?;
        self.snapshot.of_caller = Some((name, shards));
        Ok(outer)
    }

    /// Has queries take their own snapshots until [`Self::leave_caller_snapshot`].
    pub fn suspend_caller_snapshot(&mut self) -> OuterSnapshot {
        OuterSnapshot(self.snapshot.of_caller.take())
    }

    /// After a failure, the rollback that must follow closes the portals.
    pub fn leave_caller_snapshot(&mut self, OuterSnapshot(outer): OuterSnapshot, has_succeeded: bool) {
        let own = std::mem::replace(&mut self.snapshot.of_caller, outer);
        if let Some((name, shards)) = own.filter(|_| has_succeeded && self.snapshot.of_caller.is_none()) {
            for participant in self.participants.iter_mut().filter(|it| shards.contains(it.shard())) {
                participant.close(Subject::Portal, name.as_bytes(), ReplyAction::Swallow);
            }
        }
    }

    /// The portal that has the caller's snapshot, if queries must borrow it.
    pub fn caller_snapshot(&self) -> Option<&str> {
        self.snapshot.of_caller.as_ref().map(|(name, _)| name.as_str())
    }

    /// Fails if a shard has joined that was down when the caller's snapshot was taken.
    pub fn check_caller_snapshot(&self) -> Result<()> {
        let Some((_, shards)) = &self.snapshot.of_caller else { return Ok(()) };
        self.held().iter().find(|&shard| !shards.contains(shard)).map_or(Ok(()), |shard| Err(missing_snapshot(shard)))
    }

    /// The settings that say as whom statements run, now and after the transaction.
    pub fn roles(&self) -> [[Option<String>; 2]; 2] {
        let roles = |settings: &Settings| [ROLE, AUTHORIZATION].map(|name| settings.get(name).map(str::to_owned));
        [roles(self.settings()), roles(self.client.lasting_settings())]
    }

    /// Applies a routine's settings until [`Self::leave_settings`]. A connection is given them when it is next used.
    pub fn enter_settings(&mut self, values: &[(String, String)]) -> OuterSettings {
        let names: Vec<_> = values.iter().map(|(name, _)| name.clone()).collect();
        self.client.define_settings(names.iter().map(String::as_str), self.block.saved_states());
        let lasting = names.iter().map(|name| self.client.lasting_settings().changed().get(name).cloned()).collect();
        let outer = OuterSettings { names, effective: Arc::clone(self.settings()), lasting };
        if !values.is_empty() {
            self.client.edit_settings(SettingScope::Local, |changed| changed.extend(values.iter().cloned()));
        }
        outer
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
