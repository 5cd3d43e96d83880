//! How a batch or a transaction ends: Sync, commit, rollback and errors.

use std::sync::Arc;
use std::task::{Context, Waker};

use super::{Phase, Session};
use crate::portal::RunContext;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_base::wire::backend;
use shardwire_engine::keys;
use shardwire_sql::command::Command;
use shardwire_txn::block::BlockState;

impl Session {
    #[inline]
    pub(super) async fn sync(&mut self) -> Result<()> {
        let commits = self.txn.commits_by_sync();
        if let Some(shard) = self.batch.relaying.filter(|_| commits || self.txn.block() == BlockState::Explicit) {
            // The Sync is sent right behind the statement, so that the whole exchange is one round trip.
            let participant = self.txn.participant(shard)?;
            if participant.is_unsynced() {
                participant.sync();
            }
        }
        self.drain().await.map_err(|error| if commits { self.mark_in_doubt(error) } else { error })?;
        self.end_batch().await?;
        self.announce_ready()
    }

    #[inline]
    pub(super) async fn end_batch(&mut self) -> Result<()> {
        self.batch.relaying = None;
        self.stop_statement_timer().await;
        match self.txn.block() {
            BlockState::None | BlockState::Implicit => self.commit().await,
            BlockState::Explicit => {
                self.keep_participants_of_portals()?;
                self.txn.end_batch().await
            }
            BlockState::Failed => Ok(()),
        }
    }

    #[inline]
    pub(super) fn announce_ready(&mut self) -> Result<()> {
        if !Arc::ptr_eq(&self.reported_settings, self.txn.settings()) {
            self.follow_encoding();
            let application = self.txn.settings().get("application_name").unwrap_or_default();
            application.clone_into(&mut self.socket.client_handle().progress.lock().application);
            let before = std::mem::replace(&mut self.reported_settings, Arc::clone(self.txn.settings()));
            for ((name, value), _) in
                self.reported_settings.reported().zip(before.reported()).filter(|(now, then)| now != then)
            {
                backend::parameter_status(self.socket.out(), name, value);
            }
        }
        (self.batch.phase, self.batch.turn, self.batch.is_pipeline) = (Phase::Ready, None, false);
        if self.is_idle() {
            self.batch.signal_targets = None;
            self.listener.queue_notifications(&mut Context::from_waker(Waker::noop()), &mut self.socket)?;
        }
        backend::ready(self.socket.out(), self.txn.status());
        self.meter.end_request(self.txn.status(), &self.socket);
        Ok(())
    }

    /// The commit itself goes on even if the client leaves.
    #[inline]
    pub(super) async fn commit(&mut self) -> Result<()> {
        self.batch.relaying = None;
        self.stop_statement_timer().await;
        if (self.has_deferred_triggers() || keys::has_deferred(&self.txn) || self.portals.has_work_before_commit())
            && let Err(error) = Box::pin(self.do_deferred_work()).await
        {
            let error = self.txn.explain(error);
            return Box::pin(self.roll_back()).await.and(Err(error));
        }
        self.meter.committing(self.txn.participants());
        let committed = if self.listener.is_active() || !self.txn.deferred().is_empty() {
            Box::pin(self.listener.commit(&mut self.txn, &self.service.listeners)).await
        } else {
            self.txn.commit().await
        };
        self.portals.end_transaction(committed.is_ok());
        if let Some(channels) = self.txn.take_listened_channels() {
            Box::pin(self.listener.listen(channels, &self.service.listeners)).await?;
        }
        committed.map(|notices| self.socket.pass(notices))
    }

    /// What must succeed before the shards commit.
    async fn do_deferred_work(&mut self) -> Result<()> {
        if self.has_deferred_triggers() {
            self.fire_deferred(true).await?;
        }
        if keys::has_deferred(&self.txn) {
            keys::check_deferred(None, &mut self.txn).await?;
        }
        if self.portals.has_work_before_commit() {
            self.portals.finish_runs(&mut RunContext::new(&mut self.txn, &mut self.socket)).await?;
        }
        Ok(())
    }

    pub(super) async fn roll_back(&mut self) -> Result<()> {
        self.batch.relaying = None;
        self.portals.end_transaction(false);
        self.txn.roll_back().await
    }

    /// Tells the client of an error and fails its transaction. Returns the error if it is fatal.
    pub(super) async fn fail(&mut self, mut error: Error) -> Result<()> {
        if error.is_fatal() {
            return Err(error);
        }
        // Requests before the one that failed are answered first, and an error among them is the one that counts.
        // An unanswered Parse is among them only if the router itself rejected the Bind that followed. An error from
        // a shard is the Parse's own, or one from before it.
        let is_own = !error.is_from_postgres();
        self.batch.parse_owed &= error.is_refusal()
            || (is_own
                && matches!(
                    &*error.code(),
                    sqlstate::PROTOCOL_VIOLATION | sqlstate::INVALID_PARAMETER_VALUE | sqlstate::DUPLICATE_CURSOR
                ));
        if let Err(earlier) = self.answer_batch().await
            && (earlier.is_fatal() || !self.has_lost_relay())
        {
            error = earlier;
        }
        if error.is_fatal() {
            return Err(error);
        }
        self.socket.pass(self.txn.take_notices());
        let error = self.txn.explain(error);
        self.stop_statement_timer().await;
        self.batch.relaying = None;
        self.applying_policies = None;
        self.txn.fail().await?;
        if self.txn.participants().is_empty() && !self.txn.has_savepoint() {
            match self.txn.block() {
                BlockState::Failed => self.portals.fail_transaction(),
                _ => self.portals.end_transaction(false),
            }
        }
        self.meter.failed(&error);
        backend::error(self.socket.out(), &error);
        Ok(())
    }

    /// In a failed block, Postgres accepts only the commands that end it or roll back to a savepoint.
    #[inline]
    pub(super) fn check_not_failed(&self, command: Option<&Command>) -> Result<()> {
        if self.txn.block() != BlockState::Failed || command.is_some_and(Command::leaves_failure) {
            return Ok(());
        }
        Err(Error::new(
            sqlstate::IN_FAILED_SQL_TRANSACTION,
            "current transaction is aborted, commands ignored until end of transaction block",
        ))
    }
}
