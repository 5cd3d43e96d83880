//! Commit, rollback and failure. Whatever happens, the connections are let go and the client's state is consistent.

use bytes::Bytes;
use futures_util::future::{join_all, try_join_all};

use super::Transaction;
use super::visibility::Seen;
use crate::block::{BlockState, BlockStep, Deferred};
use crate::commit::{commit_one, commit_several, has_vote, use_tickets};
use crate::participant::Participant;
use crate::pinning;
use crate::snapshot::{Isolation, Snapshot};
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::sqlstate;
use shardwire_base::wire::HEADER_BYTES;
use shardwire_base::wire::backend::Status;

/// Postgres 18 leaves a pipeline's transaction open after a simple query, and warns when a `COMMIT` ends it.
fn is_about_own_commit(notice: &[u8]) -> bool {
    Error::from_body(&notice[HEADER_BYTES..]).code() == sqlstate::NO_ACTIVE_SQL_TRANSACTION
}

/// Postgres words the error for such a cancel by itself.
fn is_clients_own(cancel: &Error) -> bool {
    cancel.message().ends_with("user request")
}

impl Transaction {
    /// Whether the transaction is one connection's implicit one, which the client's own Sync can commit.
    pub fn commits_by_sync(&self) -> bool {
        !self.block.is_open() && self.participants.len() == 1 && self.block.deferred.is_empty()
    }

    /// Returns the notices that the commit raised. After an error the transaction is over all the same.
    pub async fn commit(&mut self) -> Result<Vec<Bytes>> {
        let reconnects = self.block.deferred.iter().any(|action| matches!(action, Deferred::Reconnect));
        if let Err(error) = self.commit_participants().await {
            let error = self.explain(error);
            Box::pin(self.roll_back()).await?;
            return Err(error);
        }
        self.learn_from_first_statement(true);
        let notices = self.take_notices().filter(|notice| !is_about_own_commit(notice)).collect();
        if reconnects {
            self.topology().shards.iter().for_each(|shard| shard.pools.discard_all());
        }
        if self.client.unsure_settings.len() + self.client.deferred_settings.len() > 0 || self.client.changed_schema() {
            Box::pin(self.learn_from_commit()).await;
        }
        self.end().await.map(|()| notices)
    }

    async fn commit_participants(&mut self) -> Result<()> {
        if self.participants.len() > 1 {
            Box::pin(self.check_readers()).await?;
            if self.isolation() == Isolation::Serializable {
                Box::pin(use_tickets(&mut self.participants, &self.snapshot.used)).await?;
            }
            if self.client.changed_schema() {
                Box::pin(self.stamp_schema()).await?;
            }
            if self.participants.iter().filter(|participant| has_vote(participant)).count() > 1 {
                return Box::pin(self.commit_writers()).await;
            }
        }
        if !self.block.deferred.is_empty() {
            Box::pin(self.queue_notifications()).await?;
        }
        if let Some(writer) =
            self.participants.iter_mut().find(|participant| participant.may_have_written && !participant.is_idle())
        {
            // Deferred triggers run now, and must see the latest settings.
            writer.catch_up(self.client.settings());
            commit_one(writer).await?;
            self.release_readers().await;
            return Ok(());
        }
        self.participants.iter_mut().for_each(Participant::send_commit);
        self.participants.settle().await
    }

    /// Fails if a shard that was only read has ended its session: it has let go of locks that the writes may count on.
    async fn check_readers(&mut self) -> Result<()> {
        let readers = self.participants.iter_mut().filter(|participant| !participant.may_have_written);
        let checks = readers.map(|participant| {
            if !participant.is_busy() && !participant.is_silent() {
                participant.run("");
            }
            participant.settle()
        });
        try_join_all(checks).await.map(drop)
    }

    async fn commit_writers(&mut self) -> Result<()> {
        let running = self.participants.iter_mut().filter(|participant| participant.is_running());
        try_join_all(running.map(|participant| participant.settle())).await?;
        self.participants.open_blocks();
        self.participants.iter_mut().for_each(|participant| participant.catch_up(self.client.settings()));
        // Only a vote can tell that the transaction has turned read-only.
        let has_set_modes = self.block.modes().iter().any(|step| matches!(step, BlockStep::Mode(_)));
        let Self { participants, cluster, client, snapshots, .. } = self;
        let held = commit_several(participants, cluster, client, snapshots, has_set_modes).await?;
        self.block.deferred.extend(held.into_iter().map(Deferred::Notify));
        // Notifications are sent after the commit, so that a listener that wakes up sees the rows on every shard.
        if let Err(error) = self.queue_notifications().await {
            tracing::warn!(%error, "a committed transaction's NOTIFY was not sent");
        }
        self.release_readers().await;
        Ok(())
    }

    /// Ends the transaction on the shards that were only read. The writes are committed, so errors are ignored.
    async fn release_readers(&mut self) {
        if self.participants.iter().any(|participant| !participant.is_idle()) {
            self.participants.iter_mut().for_each(Participant::send_commit);
            Box::pin(join_all(self.participants.iter_mut().map(|participant| participant.settle()))).await;
        }
    }

    /// Queues the deferred `NOTIFY` statements on a shard that wrote. If none did, the home shard sends them, so that
    /// one client's notifications keep their order.
    async fn queue_notifications(&mut self) -> Result<()> {
        for action in std::mem::take(&mut self.block.deferred) {
            if let Deferred::Notify(sql) = action {
                let writer = self
                    .participants
                    .iter()
                    .find(|participant| participant.may_have_written && participant.loss().is_none());
                let shard = writer.map_or(ShardId::HOME, Participant::shard);
                self.join_for(shard, Access::Write).await?.run(&sql);
            }
        }
        Ok(())
    }

    async fn learn_from_commit(&mut self) {
        if let Err(error) = self.keep_lasting_settings().await {
            tracing::warn!(%error, "could not read back the settings that a function changed");
        }
        if let Some(objects) = self.client.publish_schema_change()
            && let Err(error) = self.database().publish_changes(&objects).await
        {
            tracing::warn!(%error, "could not reload the catalog after a schema change");
        }
    }

    /// Fails only if the client has lost a pinned connection.
    pub async fn roll_back(&mut self) -> Result<()> {
        self.participants.roll_back().await;
        self.learn_from_first_statement(false);
        self.client.roll_back();
        self.end().await
    }

    /// Reacts to a statement's error as Postgres does: locks are let go at once, back to the last savepoint.
    pub async fn fail(&mut self) -> Result<()> {
        let in_block = self.block.is_explicit();
        if self.has_savepoint() {
            join_all(self.participants.iter_mut().map(Participant::force_failure)).await;
        }
        // The savepoints are unusable if a shard was lost, or failed before they were replayed on it.
        let keeps_savepoints =
            |participant: &Participant| participant.status() == Status::Failed && participant.loss().is_none();
        if !(self.has_savepoint() && self.participants.iter().all(keeps_savepoints)) {
            let modes = self.modes();
            self.roll_back().await?;
            if in_block {
                self.chain(modes);
            }
        }
        if in_block {
            self.block.state = BlockState::Failed;
        }
        Ok(())
    }

    /// Closes the connections, whose state is unknown after a panic. Shards then roll back all that is not prepared, so
    /// no savepoint is left. Fails if one of them held something that outlives the transaction.
    pub fn abandon(&mut self) -> Result<()> {
        let was_pinned = self.participants.iter().any(Participant::is_pinned);
        self.participants.iter_mut().for_each(|participant| participant.close_after_use());
        self.participants.release();
        self.block.forget_savepoints();
        if was_pinned { Err(pinning::lost("the router had an internal error")) } else { Ok(()) }
    }

    /// The error that the client should see. A cancel that the router itself sent has a reason, such as a deadlock.
    pub fn explain(&self, error: Error) -> Error {
        match self.cancel_handle().take_reason() {
            Some(reason) if error.code() == sqlstate::QUERY_CANCELED && !is_clients_own(&reason) => reason,
            _ => self.client.sequences.explain(error),
        }
    }

    /// Waits until a cancel that is no longer wanted has reached the shards, so that it cannot hit a later statement.
    pub async fn forget_cancel(&mut self) {
        self.cancel_handle().quiet().await;
        self.cancel_handle().take_reason();
    }

    /// Prepares an open block to wait for the client's next message.
    pub async fn end_batch(&mut self) -> Result<()> {
        self.participants.end_batch().await
    }

    /// Gives back connections that have only changed settings, unless `next` is among them. Waiting for one pool while
    /// holding a connection of another could deadlock with other clients.
    pub async fn release_incidental(&mut self, next: ShardId) -> Result<()> {
        let is_needed = self.participants.position(next.into()).is_ok() || !self.client.unsure_settings.is_empty();
        if self.participants.are_incidental() && !is_needed { self.participants.end_batch().await } else { Ok(()) }
    }

    /// Lets go of everything that belongs to one transaction.
    async fn end(&mut self) -> Result<()> {
        self.participants.stop_watching();
        let mut outcome = Ok(());
        if self.participants.iter().any(Participant::is_pinned) {
            outcome = Box::pin(self.review_pins()).await;
        }
        self.participants.release();
        self.cluster.end_transaction();
        self.block.end();
        (self.snapshot, self.seen) = (Snapshot::default(), Seen::default());
        self.client.end_transaction();
        outcome
    }
}
