//! A router's part in [moving a batch of rows](crate::moves): it obeys holds, and follows the map from batch to batch.
//!
//! Permits are given out only while the router shares their running lock, and has read the map since it took that.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{sleep, timeout};

use super::Database;
use crate::admission::Reason;
use crate::control::ControlSession;
use crate::moves::{READY_LOCK_CLASS, Users};
use crate::store::Stored;
use crate::topology::Topology;
use shardwire_base::error::Result;

/// Nothing notifies a router if the command dies during a hold, or when recovery finishes its commit.
const POLL_WHILE_CLOSED: Duration = Duration::from_millis(50);
const POLL_OLDER_TRANSACTIONS: Duration = Duration::from_millis(1);
const SHARD_PATIENCE: Duration = Duration::from_secs(1);

/// The locks that one registration's session has.
#[derive(Default)]
pub struct BatchLocks {
    /// Indexed by [`Users`].
    running: [bool; 2],
    ready: Option<i64>,
}

impl BatchLocks {
    /// Call it when the router's map is the stored one, or was a moment ago.
    pub async fn follow(&mut self, home: &ControlSession, database: &Database) -> Result<()> {
        let admission = &database.batch_admission;
        if database.topology().stored.document.batch.is_none() {
            Users::ALL.iter().for_each(|&users| admission.of(users).open(Reason::Held));
            admission.is_cut_off.store(false, SeqCst);
            return Ok(());
        }
        let free = self.obey_holds(home, database).await?;
        if free.iter().any(|&users| admission.of(users).is_closed(Reason::Held)) && may_open(home, database).await? {
            free.iter().for_each(|&users| admission.of(users).open(Reason::Held));
        }
        let revision = database.topology().stored.revision;
        if self.ready != Some(revision) && is_open(database) && self.running == [true; 2] && has_settled(database) {
            let unlock = self.ready.map(|old| format!(", pg_advisory_unlock_shared({READY_LOCK_CLASS}, {old})"));
            let lock = format!("SELECT pg_advisory_lock_shared({READY_LOCK_CLASS}, {revision})");
            home.batch_execute(&(lock + &unlock.unwrap_or_default())).await?;
            self.ready = Some(revision);
        }
        Ok(())
    }

    /// Returns the users that are not held, and whose running lock the router has.
    async fn obey_holds(&mut self, home: &ControlSession, database: &Database) -> Result<Vec<Users>> {
        let is_free = Users::ALL.map(|users| {
            let running = match self.running[users as usize] {
                true => "true".to_owned(),
                false => format!("pg_try_advisory_lock_shared({})", users.running_lock()),
            };
            format!("CASE WHEN pg_try_advisory_xact_lock_shared({}) THEN {running} ELSE false END", users.hold_lock())
        });
        let row = home.query_typed_one(&format!("SELECT {}", is_free.join(", ")), &[]).await?;
        let mut free = Vec::new();
        for (users, running) in Users::ALL.into_iter().zip(&mut self.running) {
            if row.try_get(users as usize)? {
                *running = true;
                free.push(users);
                continue;
            }
            let admission = database.batch_admission.of(users);
            admission.close(Reason::Held);
            if *running && admission.drained(Reason::Held).now_or_never().is_some() {
                home.batch_execute(&format!("SELECT pg_advisory_unlock_shared({})", users.running_lock())).await?;
                *running = false;
            }
        }
        Ok(free)
    }

    /// Resolves when [`Self::follow`] may have more to do, though nobody has notified.
    pub async fn changed(&self, database: &Database) {
        let topology = database.topology();
        if is_open(database) {
            if topology.stored.document.batch.is_none() || self.ready == Some(topology.stored.revision) {
                return std::future::pending().await;
            }
            while !has_settled(database) {
                sleep(POLL_OLDER_TRANSACTIONS).await;
            }
            return;
        }
        let drained = async |users: Users| {
            let admission = database.batch_admission.of(users);
            let is_draining = self.running[users as usize]
                && admission.is_closed(Reason::Held)
                && topology.stored.document.batch.as_ref().is_none_or(|batch| batch.commit.is_none());
            if is_draining { admission.drained(Reason::Held).await } else { std::future::pending().await }
        };
        tokio::select! {
            () = drained(Users::Readers) => {}
            () = drained(Users::Writers) => {}
            () = sleep(POLL_WHILE_CLOSED) => {}
        }
    }
}

fn is_open(database: &Database) -> bool {
    Users::ALL.iter().all(|&users| !database.batch_admission.of(users).is_closed(Reason::Held))
}

/// Whether every open transaction began under the present map.
fn has_settled(database: &Database) -> bool {
    let revision = database.topology().stored.revision;
    database.admission.oldest_revision(revision) == revision
}

/// Whether the router has the latest map, and the rows are where that says.
async fn may_open(home: &ControlSession, database: &Database) -> Result<bool> {
    if !database.follow_batches(Stored::read(home).await?).await {
        return Ok(false);
    }
    let topology = database.topology();
    let is_finished = match topology.stored.document.batch.as_ref().and_then(|batch| batch.commit.as_ref()) {
        Some(commit) => timeout(SHARD_PATIENCE, commit.is_finished(&topology)).await.ok().and_then(Result::ok),
        None => Some(true),
    };
    database.batch_admission.is_cut_off.store(is_finished.is_none(), SeqCst);
    Ok(is_finished == Some(true))
}

impl Database {
    /// Takes a map that differs only by moved rows, which needs no new catalog. Returns whether the router now has it.
    pub(super) async fn follow_batches(&self, stored: Stored) -> bool {
        let old = self.topology();
        let (was, is) = (&old.stored.document, &stored.document);
        if stored.revision == old.stored.revision {
            return true;
        }
        let is_same_cluster = (&was.members, &was.rules, was.colos.len()) == (&is.members, &is.rules, is.colos.len());
        if stored.revision < old.stored.revision || !is_same_cluster || was.batch.is_none() && is.batch.is_none() {
            return false;
        }
        self.topology.store(Arc::new(Topology::new(stored, old.shards.clone())));
        self.change_count.fetch_add(1, SeqCst);
        true
    }
}
